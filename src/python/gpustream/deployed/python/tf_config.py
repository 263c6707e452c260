"""What TensorFlow 2.21's `tf.config` calls come to, on a host with a given number of GPUs."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from gpustream.config.schema import ConfigProto
from gpustream.deployed.python.messages import CONFIG, ENTRIES, Message
from gpustream.deployed.python.values import Raised, first_unknown

_GROWTH, _VISIBLE = "gpu_options.allow_growth", "gpu_options.visible_device_list"
_REWRITERS = "graph_options.rewrite_options"
_JIT = "graph_options.optimizer_options.global_jit_level"
#: The field that each function sets, and the names of its parameters.
SETTERS = {
    "set_visible_devices": (_VISIBLE, "devices", "device_type"),
    "set_memory_growth": (_GROWTH, "device", "enable"),
    "set_logical_device_configuration": (ENTRIES, "device", "logical_devices"),
    "set_virtual_device_configuration": (ENTRIES, "device", "logical_devices", "virtual_devices"),
    "set_intra_op_parallelism_threads": ("intra_op_parallelism_threads", "num_threads"),
    "set_inter_op_parallelism_threads": ("inter_op_parallelism_threads", "num_threads"),
    "set_soft_device_placement": ("allow_soft_placement", "enabled"),
    "set_log_device_placement": ("log_device_placement", "enabled"),
    "set_jit": (_JIT, "enabled"),
    "set_experimental_options": (_REWRITERS, "options"),
    "set_per_process_memory_fraction": ("", "fraction"),  # these never reached a release
    "set_per_process_memory_growth": ("", "enabled"),
}
#: A LogicalDeviceConfiguration is kept as the tuple of these.
LOGICAL = ("memory_limit", "experimental_priority", "experimental_device_ordinal")


@dataclass(frozen=True)
class Physical:
    device_type: str
    index: int

    @property
    def name(self) -> str:
        return f"/physical_device:{self.device_type}:{self.index}"


class TfConfig:
    def __init__(self, gpu_count: int) -> None:
        self.physical = [Physical("CPU", 0), *(Physical("GPU", n) for n in range(gpu_count))]
        self.visible, self.growth = self.physical, dict[Physical, bool]()
        self.logical: dict[Physical, Any] = {}
        #: The other fields, those that are not known, and the line of each call, by path.
        self.fields: dict[str, Any] = {}
        self.lines: dict[str, int] = {}

    def apply(self, name: str, first: Any, second: Any, line: int) -> None:
        """Raises Raised where TensorFlow does."""
        self.lines[path := SETTERS[name][0]] = line
        if not path:
            raise Raised("AttributeError", line, f"TensorFlow 2 has no {name}")
        if unknown := first_unknown([first, second]):
            self.fields[path] = unknown
        elif path == _VISIBLE:
            devices = first if isinstance(first, list) else [first]
            if any(device not in of_type(self.physical, second) for device in devices):
                raise Raised("ValueError", line, f"{name} takes physical devices of its type")
            others = [each for each in self.visible if second not in (None, each.device_type)]
            self.visible = others + devices
        elif path in (_GROWTH, ENTRIES) and not isinstance(first, Physical):
            raise Raised("ValueError", line, f"{name} takes one physical device")
        elif path == _GROWTH and (first in self.logical or first.device_type != "GPU"):
            raise Raised("ValueError", line, "memory growth needs a GPU without logical devices")
        elif path == _GROWTH:
            self.growth[first] = bool(second)
        elif path == ENTRIES:
            parts: Any = second if isinstance(second, list | tuple) else [None]
            if not all(isinstance(part, tuple) and len(part) == len(LOGICAL) for part in parts):
                raise Raised("TypeError", line, f"{name} takes a list of logical devices")
            if any((limit is None) == (first.device_type == "GPU") for limit, _, _ in parts):
                cause = "a GPU's logical devices need limits, and a CPU's none"
                raise Raised("ValueError", line, cause)
            self.logical[first] = list(parts)
        elif path == _REWRITERS:
            known = ConfigProto().graph_options.rewrite_options.DESCRIPTOR.fields_by_name
            for key in filter(known.get, first if isinstance(first, dict) else ()):
                toggle = 1 if first[key] else 2
                self.fields[f"{path}.{key}"] = toggle if known[key].enum_type else first[key]
        elif path == _JIT:
            self.fields[path] = 1 if first in (True, "autoclustering") else -1
        else:
            self.fields[path] = bool(first) if "placement" in path else first

    def fixed(self) -> object:
        """What TensorFlow refuses to change once it has made its devices."""
        fields = {path: v for path, v in self.fields.items() if path.startswith(("gpu", "int"))}
        return deepcopy((self.visible, self.growth, self.logical, fields))

    def config(self) -> Message:
        """What the calls come to. Raises Raised if TensorFlow would as it starts."""
        gpus = [gpu for gpu in of_type(self.physical, "GPU") if gpu in self.visible]
        fields: dict[str, Any] = {}
        if _VISIBLE in self.lines and gpus and _VISIBLE not in self.fields:
            fields[_VISIBLE] = ",".join(str(gpu.index) for gpu in gpus)
        counts = {"GPU": 0} if _VISIBLE in self.lines and not gpus else {}
        if (cpu := self.physical[0]) in self.logical or cpu not in self.visible:
            counts["CPU"] = len(self.logical[cpu]) if cpu in self.visible else 0
        growths = {self.growth.get(gpu) for gpu in gpus}
        if any(gpu in self.logical for gpu in gpus) or (self.logical and self.growth):
            fields[ENTRIES] = [self._entry(self.logical.get(gpu, [])) for gpu in gpus]
        elif len(growths) > 1 and not {_VISIBLE, _GROWTH} & self.fields.keys():
            cause = "memory growth cannot differ between GPUs; set it on each visible one"
            raise Raised("ValueError", self.lines[_GROWTH], cause)
        elif True in growths:
            fields[_GROWTH] = True
        config = Message(CONFIG, next(iter(self.lines.values()), 0))
        for path, value in {"device_count": counts, **fields, **self.fields}.items():
            message, (*outer, name) = config, path.split(".")
            for step in outer:
                message = message.field(step)
            message[name], message.lines[name] = value, self.lines.get(path, config.line)
        return config

    def _entry(self, parts: list[tuple[Any, ...]]) -> dict[str, list[Any]]:
        columns = [[part[at] for part in parts if part[at] is not None] for at in range(3)]
        if any(0 < len(column) < len(parts) for column in columns):
            cause = "a priority or an ordinal is needed on all logical devices or on none"
            raise Raised("ValueError", self.lines[ENTRIES], cause)
        return dict(zip(("memory_limit_mb", "priority", "device_ordinal"), columns, strict=True))


def of_type(devices: list[Physical], device_type: Any) -> list[Physical]:
    return [device for device in devices if device_type in (None, device.device_type)]
