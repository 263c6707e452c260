"""Descriptions of GPUs: the built-in presets, and a host's cards as users give them."""

from __future__ import annotations

import dataclasses
import json
import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from gpustream._util import files
from gpustream._util.loose_json import to_strict_json
from gpustream._util.sizes import MIB
from gpustream._util.wording import did_you_mean, quote
from gpustream.errors import InputError

MAX_GPUS = 64
MAX_FILE_BYTES = 1 << 20
_MAX_TOTAL_BYTES = 1 << 46
MAX_SM_COUNT = 4096
_MOST_URGENT_PRIORITY = -1000
_FORMAT_VERSION = 1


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

    def __post_init__(self) -> None:
        total = whole_number("total_bytes", self.total_bytes, 0, _MAX_TOTAL_BYTES)
        if total < 2 * MIB:
            raise InputError(f"total_bytes is {total}, too small for a GPU: give bytes, not MiB")
        checked = {
            "total_bytes": total,
            "free_bytes": whole_number("free_bytes", self.free_bytes, 0, total),
            "sm_count": whole_number("sm_count", self.sm_count, 1, MAX_SM_COUNT),
            "compute_capability": _capability(self.compute_capability),
            "priority_range": _priority_range(self.priority_range),
        }
        for key, value in checked.items():
            object.__setattr__(self, key, value)
        if not isinstance(self.name, str) or not isinstance(self.uuid, str | None):
            raise InputError("name and uuid must be text")
        for key in ("free_is_estimate", "priority_range_is_estimate", "simulated"):
            if not isinstance(getattr(self, key), bool):
                raise InputError(f"{key} must be true or false, not {quote(getattr(self, key))}")

    @property
    def compute_major(self) -> int:
        """The 9 of compute capability 9.0."""
        return _major(self.compute_capability)

    def to_json(self) -> dict[str, object]:
        """The description as `gpustream gpus --json` prints it."""
        return {**dataclasses.asdict(self), "priority_range": list(self.priority_range)}


_OneSpec: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | GpuDescription
HostSpec: TypeAlias = _OneSpec | Sequence[_OneSpec]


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


def _capability(value: object) -> str:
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


def _preset(name: str, capability: str, sms: int, total_mib: int, used_mib: int) -> GpuDescription:
    total, free = total_mib * MIB, (total_mib - used_mib) * MIB
    priorities = typical_priority_range(capability)
    return GpuDescription(total, free, sms, capability, priorities, name, free_is_estimate=True)


# Totals are CUDA's, a little under nvidia-smi's; where drivers differ, the lowest.
PRESETS: Mapping[str, GpuDescription] = {
    "t4": _preset("Tesla T4", "7.5", 40, 14930, 100),
    "v100-16gb": _preset("Tesla V100 16GB", "7.0", 80, 16130, 300),
    "a10g": _preset("NVIDIA A10G", "8.6", 80, 22587, 250),
    "l4": _preset("NVIDIA L4", "8.9", 58, 22518, 190),
    "a100-40gb": _preset("NVIDIA A100 40GB", "8.0", 108, 40326, 420),
    "a100-80gb": _preset("NVIDIA A100 80GB", "8.0", 108, 81151, 420),
    "h100-80gb": _preset("NVIDIA H100 80GB", "9.0", 132, 81079, 520),
    "h200": _preset("NVIDIA H200", "9.0", 132, 143156, 520),
    "rtx3090": _preset("GeForce RTX 3090", "8.6", 82, 24259, 260),
    "rtx4090": _preset("GeForce RTX 4090", "8.9", 128, 24200, 390),
}


def any_simulated(gpus: Iterable[GpuDescription] | None) -> bool:
    return any(gpu.simulated for gpu in gpus or ())


def describe_host(spec: HostSpec) -> tuple[GpuDescription, ...]:
    """The GPUs of one host, in CUDA's order.

    `spec` is a preset's name, names joined by commas, "none", the path of a saved `gpus --json`,
    a dict, a GpuDescription, or a list of these.
    """
    gpus: list[GpuDescription] = []
    for part in spec if isinstance(spec, list | tuple) else [spec]:
        for gpu in _describe(part):
            gpus.append(gpu)
            if len(gpus) > MAX_GPUS:
                raise InputError(f"a host can be described with at most {MAX_GPUS} GPUs")
    return tuple(gpus)


def _describe(spec: object) -> Iterator[GpuDescription]:
    if isinstance(spec, GpuDescription):
        yield spec
    elif isinstance(spec, Mapping):
        yield from _from_json(spec, "GPU description")
    elif isinstance(spec, os.PathLike):
        yield from _from_file(spec)
    elif isinstance(spec, str):
        yield from _from_text(spec)
    else:
        raise InputError(f"a GPU is described by a preset, a file or a dict, not {quote(spec)}")


def _from_text(spec: str) -> Iterator[GpuDescription]:
    names = [_squash(name) for name in spec.split(",", MAX_GPUS + 1)]
    presets = {_squash(name): gpu for name, gpu in PRESETS.items()}
    if names == ["none"]:
        return
    if all(name in presets for name in names):
        yield from (presets[name] for name in names)
    elif spec.lstrip().startswith(("{", "[")):
        yield from _from_json(_parse_json(spec, "GPU description"), "GPU description")
    elif spec == "-" or Path(spec).suffix or os.sep in spec or os.path.lexists(spec):
        yield from _from_file(spec)
    else:
        unknown = next(name for name in spec.split(",") if _squash(name) not in presets)
        raise InputError(
            f"{quote(unknown)} is neither a GPU preset nor a file"
            f"{did_you_mean(unknown.strip(), PRESETS)}; the presets are {', '.join(PRESETS)}"
        )


def _squash(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def _from_file(path: str | os.PathLike[str]) -> Iterator[GpuDescription]:
    name = files.source_name(path)
    text = files.decode_text(files.read_bytes(path, MAX_FILE_BYTES), name)
    return _from_json(_parse_json(text, name), name)


def _parse_json(text: str, name: str) -> object:
    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        found: dict[str, object] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise InputError(f"{name}: {quote(key)} is given twice, with different values")
            found[key] = value
        return found

    try:
        return json.loads(to_strict_json(text), object_pairs_hook=without_repeats)
    except InputError:
        raise
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name}: line {error.lineno}: not JSON ({error.msg}); "
            "save a host's GPUs with `gpustream gpus --json`"
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{name}: nested too deeply, or has a number far too long") from None


def _from_json(content: object, name: str) -> Iterator[GpuDescription]:
    if isinstance(content, Mapping) and ("gpus" in content or "format_version" in content):
        version = content.get("format_version", _FORMAT_VERSION)
        if version not in (_FORMAT_VERSION, str(_FORMAT_VERSION)):
            raise InputError(
                f"{name}: format_version is {quote(version)}, and this gpustream reads "
                f"{_FORMAT_VERSION}"
            )
        if not isinstance(content := content.get("gpus"), list | tuple):
            raise InputError(
                f'{name}: has no list of "gpus"; save one with `gpustream gpus --json`'
            )
    if isinstance(content, list | tuple):
        for index, entry in enumerate(content):
            yield _from_entry(entry, f"{name}: gpus[{index}]")
    else:
        yield _from_entry(content, name)


def _from_entry(entry: object, place: str) -> GpuDescription:
    if isinstance(entry, str) and entry in PRESETS:
        return PRESETS[entry]
    if not isinstance(entry, Mapping):
        raise InputError(f"{place}: expected a GPU's description, found {quote(entry)}")
    fields = dataclasses.fields(GpuDescription)
    given = {field.name: entry[field.name] for field in fields if entry.get(field.name) is not None}
    for field in fields:
        if field.default is dataclasses.MISSING and field.name not in given:
            others = [key for key in entry if isinstance(key, str) and key not in given]
            near = did_you_mean(field.name, set(others) - {field.name}, " (it has {})")
            raise InputError(f"{place}: {field.name} is missing{near}")
    try:
        return GpuDescription(**given)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
