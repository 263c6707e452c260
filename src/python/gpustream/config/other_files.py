"""Tells a broken config from a file that is plainly something else, and says what that is."""

from __future__ import annotations

import re
from functools import cache

from gpustream._proto import field_hints
from gpustream._util.unreadable import Unreadable
from gpustream._util.wording import nearest
from gpustream.config.notices import NoConfig
from gpustream.config.schema import ConfigProto

_KINDS = {
    "Python": r"^(import [\w.]+( as \w+|(, \w+)*)$|from [\w.]+ import |def \w+\(.*:$)",
    "source code": r"^(#include |package [\w.]+;?$|using [\w.]+;|import [\w.*]+;|use \w+::)",
    "a Markdown page": r"\A(?=[^`]*\w)[^`]*^ *```",
    "XML or HTML": r"\A\s*<[?!a-zA-Z]",
    "TOML or INI": r"""^\[+[a-zA-Z][\w." -]*\]+\n+[\w-]+ *=""",
    "a server's deployment, of a kind that is not read": (
        r"tensorflow_model_server|tensorflow/serving|tritonserver|--per_process_gpu_memory"
    ),
}
_GUESS = re.compile(
    r"line \d+: (unknown field|expected (?!the offset)|not valid JSON|\S+ (belongs|takes|must))"
)
_KNOWS_THE_FILE = re.compile(r"TF Serving's|looks like a graph|remove the block")
_WRAPPERS = ("platform_configs", "default_session_config", "job_name", "task_index", "memory_limit")
_HEAD = 1 << 16
_MAX_WORDS = 200


def without_guesses(fault: Unreadable, text: str) -> Unreadable:
    """`fault`, unless it speaks of fields and syntax where `text` is no config at all."""
    is_guess = _GUESS.match(str(fault)) and not _KNOWS_THE_FILE.search(str(fault))
    if not (is_guess or isinstance(fault, NoConfig)) or "nothing shows" in str(fault):
        return fault
    head = text[:_HEAD]
    for kind, sign in _KINDS.items():
        if re.search(sign, head, re.MULTILINE):
            return NoConfig(
                f"no config was found: this looks like {kind}, and nothing shows one in it"
            )
    if isinstance(fault, NoConfig) or _names_a_field(head):
        return fault
    return NoConfig(
        "no config was found: this names none of a config's fields; name the form with --from to "
        "learn what is wrong"
    )


def _names_a_field(text: str) -> bool:
    """Whether a word is a field of a config or a slip for one. Short names are too common."""
    words = list(dict.fromkeys(re.findall(r"[A-Za-z][\w-]{7,60}", text)))[:_MAX_WORDS]
    compound = [word for word in words if re.search(r"[_-]|[a-z][A-Z]", word)]
    compound += [word for word in words[:1] if text.lstrip().startswith(word)]
    return any(field_hints.has_field(ConfigProto.DESCRIPTOR, word) for word in compound) or any(
        nearest(word, _common_fields(), 0.8) for word in words
    )


@cache
def _common_fields() -> list[str]:
    options = ConfigProto().gpu_options
    messages = (ConfigProto(), options, options.experimental)
    return [*_WRAPPERS, *(field.name for each in messages for field in each.DESCRIPTOR.fields)]
