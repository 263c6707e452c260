"""One GPU's description, and what is usual for its generation."""

from __future__ import annotations

import dataclasses
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gpustream._util.sizes import MIB
from gpustream._util.wording import quote
from gpustream.errors import InputError

MAX_GPUS = 64
_MAX_TOTAL_BYTES = 1 << 46
MAX_SM_COUNT = 4096
_MOST_URGENT_PRIORITY = -1000
_FLAGS = ("free_is_estimate", "priority_range_is_estimate", "simulated", "sm_count_is_estimate")


@dataclass(frozen=True)
class GpuDescription:
    """One GPU, as a process sees it once its context exists.

    `priority_range` is (most urgent, least urgent), such as (-5, 0). The `_is_estimate` flags mark
    figures that were not read from a driver, and `simulated` a card of the simulated driver.
    Figures that no GPU could have raise ConfigError.
    """

    total_bytes: int
    free_bytes: int
    sm_count: int
    compute_capability: str
    priority_range: tuple[int, int]
    name: str = "GPU"
    uuid: str | None = None
    free_is_estimate: bool = False
    priority_range_is_estimate: bool = False
    simulated: bool = False
    sm_count_is_estimate: bool = False

    def __post_init__(self) -> None:
        total = whole_number("total_bytes", self.total_bytes, 0, _MAX_TOTAL_BYTES)
        if total < 2 * MIB:
            raise InputError(f"total_bytes is {total}, too small for a GPU: give bytes, not MiB")
        checked = {
            "total_bytes": total,
            "free_bytes": whole_number("free_bytes", self.free_bytes, 0, total),
            "sm_count": whole_number("sm_count", self.sm_count, 1, MAX_SM_COUNT),
            "compute_capability": checked_capability(self.compute_capability),
            "priority_range": _priority_range(self.priority_range),
        }
        for key, value in checked.items():
            object.__setattr__(self, key, value)
        if not isinstance(self.name, str) or not isinstance(self.uuid, str | None):
            raise InputError("name and uuid must be text")
        for key in _FLAGS:
            if not isinstance(getattr(self, key), bool):
                raise InputError(f"{key} must be true or false, not {quote(getattr(self, key))}")

    @property
    def compute_major(self) -> int:
        """The 9 of compute capability 9.0."""
        return _major(self.compute_capability)

    def to_json(self) -> dict[str, object]:
        """The description as `gpustream gpus --json` prints it."""
        return {**dataclasses.asdict(self), "priority_range": list(self.priority_range)}


def whole_number(key: str, value: Any, lowest: int, highest: int) -> int:
    """`value`, which may be 8e10 or "132" as some tools write JSON, if it is in range."""
    is_digits = isinstance(value, str) and re.fullmatch(r"\s*-?[0-9]{1,20}\s*", value, re.ASCII)
    if is_digits or (isinstance(value, float) and value.is_integer()):
        value = int(value)
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise InputError(f"{key} must be a whole number, not {quote(value)}")
    if not lowest <= number <= highest:
        raise InputError(f"{key} must be from {lowest} to {highest}, not {quote(number)}")
    return number


def checked_capability(value: object) -> str:
    text = value.strip() if isinstance(value, str) else quote(value)
    if not (match := re.fullmatch(r"([1-9][0-9]?)\.([0-9])0?|([1-9])", text)):
        raise InputError(f'compute_capability must look like "9.0", not {quote(value)}')
    return f"{match[1] or match[3]}.{match[2] or 0}"


def _priority_range(value: object) -> tuple[int, int]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise InputError(f"priority_range must be a pair like [-5, 0], not {quote(value)}")
    # The driver reports the two ends in the other order, and either can mean only one thing.
    greatest, least = sorted(
        whole_number("priority_range", end, _MOST_URGENT_PRIORITY, 0) for end in value
    )
    if least != 0:
        raise InputError(f"priority_range must include 0, the default priority: {quote(value)}")
    return greatest, least


def _major(compute_capability: str) -> int:
    return int(compute_capability.partition(".")[0])


def typical_priority_range(compute_capability: str) -> tuple[int, int]:
    """The usual stream priorities of a generation; only a context can ask the driver."""
    return (-5, 0) if _major(compute_capability) >= 7 else (-2, 0)


def estimate_context_bytes(compute_capability: str) -> int:
    """Roughly what an empty context takes from a card of this generation."""
    known_mib = {"7.0": 300, "7.5": 100, "8.0": 420, "8.6": 260, "8.9": 390}
    otherwise_mib = 520 if _major(compute_capability) >= 9 else 300
    return known_mib.get(compute_capability, otherwise_mib) * MIB


def tensorflow_reserve_bytes(compute_capability: str) -> int:
    """What TensorFlow leaves to the driver and libraries, on a card with 2 GiB or more free."""
    generation = min(max(_major(compute_capability), 6), 9)
    return {6: 500, 7: 1050, 8: 1536, 9: 1800}[generation] * MIB


def any_simulated(gpus: Iterable[GpuDescription] | None) -> bool:
    return any(gpu.simulated for gpu in gpus or ())
