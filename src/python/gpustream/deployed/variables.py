"""The variables that a file sets for its process."""

from __future__ import annotations

import re
from collections.abc import Mapping

from gpustream._util.wording import excerpt
from gpustream.config.notices import Notice

# Wide enough for misspelt and invented names. The rest, secrets among them, is not kept.
_MATTERS = re.compile(r"(?i)^(TF|OMP|KMP|MKL|XLA|TENSORFLOW)_|CUDA|NVIDIA|GPU")
#: The names that show a TensorFlow process. Terraform's variables begin with TF_ too.
TENSORFLOWS = re.compile(
    r"TF_(?!VAR_)[A-Z_]{0,40}?(?:GPU|CUD|THREAD|MEM|GROWTH|DEVICE|CPP_|XLA|ONEDNN|DETERMINISTIC)"
    r"[A-Z_]{0,60}"
)


def known_variables(values: Mapping[str, str | None]) -> tuple[dict[str, str], list[Notice]]:
    """The variables that may matter to TensorFlow, and a notice for each with no known value."""
    kept = {name: value for name, value in values.items() if _MATTERS.search(name)}
    notices = [
        value_unknown(name, "so it was not checked", "Give its value with --env.")
        for name, value in kept.items()
        if value is None
    ]
    return {name: value for name, value in kept.items() if value is not None}, notices


def value_unknown(name: str, effect: str, fix: str = "Check it once it is filled in.") -> Notice:
    message = f"The file does not say what {excerpt(name)} holds, {effect}."
    return Notice("value-unknown", message, fix, excerpt(name))
