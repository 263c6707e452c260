"""What goes into planning and what comes out."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpustream._util.wording import visible
from gpustream.device_name import DeviceName
from gpustream.errors import InputError
from gpustream.planning.findings import Finding
from gpustream.planning.gpus import GpuDescription


@dataclass(frozen=True)
class Host:
    """Where a config would run."""

    gpus: tuple[GpuDescription, ...] | None
    env: Mapping[str, str]
    # Whether `gpus` is what CUDA_VISIBLE_DEVICES has already left, as with a driver's own list.
    masked: bool = False
    cpus: int | None = None
    # With unknown GPUs: how many to plan for when the config does not say.
    assumed_gpu_count: int = 0

    def gpu(self, ordinal: int) -> GpuDescription | None:
        return self.gpus[ordinal] if self.gpus and 0 <= ordinal < len(self.gpus) else None


@dataclass(frozen=True)
class Setting:
    """A process-level setting. Two are equal if they have the same value, wherever it came from.

    `origin` is the config field or the variable that decided it, or "default".
    """

    name: str
    value: int | float | str | None
    origin: str = field(compare=False)


@dataclass(frozen=True)
class PlannedDevice:
    """A virtual device that a config gives. What depends on an unknown GPU is None.

    `gpu` is the CUDA ordinal. `priority` is the one written beside the limit, and
    `tensorflow_priority` the one that TensorFlow would really give. `sms` is the count asked for.
    """

    name: str
    label: str | None
    gpu: int
    memory_limit_bytes: int | None
    priority: int | None
    tensorflow_priority: int | None
    grow: bool
    sms: int | None = None
    limit_from_fraction: bool = False


def short_name(device: PlannedDevice) -> str:
    """What a message calls a device: its label if it has one."""
    return visible(device.label or device.name)


def device_name(index: int) -> str:
    return f"/device:GPU:{index}"


def named_index(text: str) -> int | None:
    """The 1 of "/GPU:1" in any spelling, or None if `text` is not the name of one GPU device."""
    try:
        name = DeviceName.parse(text)
    except InputError:
        return None
    return name.device_index if name.device_type == "GPU" else None


@dataclass(frozen=True)
class Plan:
    """The devices that a config gives on a host, and all that is wrong with it.

    `tensorflow_accepts` and `gpus` are None when the host's GPUs are unknown. `gpus` is indexed by
    a device's `gpu`. `devices` is empty when TensorFlow would refuse the config.
    """

    tensorflow_accepts: bool | None
    devices: tuple[PlannedDevice, ...]
    findings: tuple[Finding, ...]
    gpus: tuple[GpuDescription, ...] | None
    settings: tuple[Setting, ...]
    unified_memory: bool = False
    cpu_count: int = 1
    allow_soft_placement: bool = False
    log_device_placement: bool = False
    copy_stream_count: int = 1
    # The config's GraphOptions, serialized, which sway how functions are placed.
    _graph_options: bytes = dataclasses.field(default=b"", init=False, repr=False, compare=False)

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def setting(self, name: str) -> Setting:
        """The entry of `settings` with this name."""
        return {setting.name: setting for setting in self.settings}[name]

    def to_json(self) -> dict[str, object]:
        """The plan as `gpustream validate --json` prints it."""
        return {
            "ok": self.ok,
            "tensorflow_accepts": self.tensorflow_accepts,
            "devices": [dataclasses.asdict(device) for device in self.devices],
            "findings": [dataclasses.asdict(finding) for finding in self.findings],
            "gpus": None if self.gpus is None else [gpu.to_json() for gpu in self.gpus],
        }
