"""From Slices to a ConfigProto and back, with a warning for all that is lost."""

from __future__ import annotations

import logging
import warnings
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from gpustream._util.sizes import MIB
from gpustream.config.notices import ReadConfig
from gpustream.config.schema import ConfigProto
from gpustream.errors import ConfigError
from gpustream.planning import priorities
from gpustream.planning.findings import Findings, raise_errors
from gpustream.planning.gpus import HostSpec, describe_host
from gpustream.planning.model import Host, Plan, PlannedDevice
from gpustream.planning.planner import plan_config
from gpustream.planning.settings import Settings
from gpustream.planning.slices import Slice, as_slices, plan_slices

# gpustream acts on these, but a Slice has no argument for them.
_NOT_IN_SLICES = (
    "allow_soft_placement",
    "log_device_placement",
    "gpu_options.experimental.num_dev_to_dev_copy_streams",
)


def to_config(read: ReadConfig, gpus: Any = None) -> ConfigProto:
    """The nearest ConfigProto to Slices or tf.config calls."""
    if read.on_host and gpus is not None:
        return read.for_gpu_count(len(plan_for_writing(read, gpus).gpus or ())).config
    if read.on_host:
        if read.on_host(1).config != read.on_host(8).config:
            logging.getLogger("gpustream").warning(
                "the code's config differs with the number of GPUs, and this is for the fewest "
                "that it needs; describe another host with --gpu or gpus="
            )
        return read.config
    config = slices_to_config(read.slices or (), gpus)
    if read.pace_depth is not None:
        warnings.warn("a ConfigProto cannot express pace_depth", stacklevel=2)
    return config


def plan_for_writing(read: ReadConfig, gpus: Any) -> Plan:
    """The devices of `read`, on one GPU if neither it nor `gpus` says more. Raises if it fails."""
    host = Host(None if gpus is None else describe_host(gpus), {}, assumed_gpu_count=1)
    plan = plan_config(read, host)
    raise_errors(plan.findings)
    if plan.unified_memory:
        raise ConfigError("only a ConfigProto can ask for unified memory")
    return plan


def whole_gpus(read: ReadConfig, plan: Plan) -> set[int]:
    """The GPUs that `read` leaves in one piece with the default limit, on any card."""
    ordinals = Counter(device.gpu for device in plan.devices)
    if read.slices:
        return {s.gpu for s in read.slices if s.memory is None and ordinals[s.gpu] == 1}
    options = read.config.gpu_options
    if options.per_process_gpu_memory_fraction or options.experimental.gpu_system_memory_size_in_mb:
        return set()
    if not options.experimental.virtual_devices:
        return {ordinal for ordinal, count in ordinals.items() if count == 1}
    anywhere = plan_for_writing(read, None).devices
    return {d.gpu for d in anywhere if d.memory_limit_bytes is None and ordinals[d.gpu] == 1}


def to_slices(read: ReadConfig, gpus: Any = None) -> list[Slice]:
    """Slices that give the devices of a ConfigProto, with a warning for all that is lost."""
    plan, options = plan_for_writing(read, gpus), read.config.gpu_options
    if not plan.devices:
        raise ConfigError("the config gives no GPU device, and a Slices file needs one")
    entries = options.experimental.virtual_devices
    ordinals = list(dict.fromkeys(device.gpu for device in plan.devices))
    bare = plan_for_writing(read, None) if gpus is not None and entries else plan
    fraction, slices = options.per_process_gpu_memory_fraction, []
    for device, anywhere in zip(plan.devices, bare.devices, strict=True):
        memory = None
        if options.experimental.gpu_system_memory_size_in_mb > 0:
            memory = _size(writable_limit(device, device.name))
        elif fraction:
            parts = sum(other.gpu == device.gpu for other in plan.devices)
            memory = f"{100 * fraction / parts:.10f}".rstrip("0").rstrip(".") + "%"
        elif entries and anywhere.memory_limit_bytes is not None:
            memory = _size(anywhere.memory_limit_bytes)
        slices.append(
            Slice(memory, gpu=device.gpu, priority=device.priority or 0, grow=device.grow)
        )
    lost = [f.field for f in plan.findings if f.code == "not-acted-on"]
    lost += [name for name in _NOT_IN_SLICES if attrgetter(name)(read.config)]
    if lost:
        warnings.warn(f"Slices cannot express {', '.join(dict.fromkeys(lost))}", stacklevel=2)
    if not (entries or options.visible_device_list or read.config.device_count.get("GPU") == 1):
        shown = ", ".join(map(str, ordinals))
        message = f"the config takes every GPU of its host, and the Slices only GPU {shown}"
        warnings.warn(message, stacklevel=2)
    return slices


def _size(nbytes: int) -> str:
    return f"{nbytes >> 30}GiB" if nbytes % (1 << 30) == 0 else f"{nbytes // MIB}MiB"


def writable_limit(device: PlannedDevice, name: str) -> int:
    """The device's limit in bytes, for a form that holds MiB."""
    if device.memory_limit_bytes is None:
        raise ConfigError(
            f"the limit of {name} depends on the card, and this form needs it in MiB; pass "
            'gpus="h100-80gb", --gpu h100-80gb or the like'
        )
    if device.memory_limit_bytes < MIB:
        raise ConfigError(f"{name}: this form cannot hold a limit under 1 MiB")
    return device.memory_limit_bytes


def writable_priority(device: PlannedDevice) -> int:
    """The device's priority as a number. Without a card, "high" gets the usual one."""
    return priorities.USUAL_MOST_URGENT if device.priority is None else device.priority


def slices_to_config(slices: Sequence[Slice], gpus: HostSpec | None = None) -> ConfigProto:
    """The nearest ConfigProto, with a warning for each thing that it cannot express.

    A percentage, or a size of None beside other Slices, needs `gpus`.
    """
    slices = as_slices(slices) or []
    host, findings = Host(None if gpus is None else describe_host(gpus), {}), Findings()
    devices = plan_slices(slices, host, Settings(None, host, findings), findings)
    raise_errors(findings.by_severity())

    ordinals = list(dict.fromkeys(device.gpu for device in devices))
    grouped = sorted(range(len(devices)), key=lambda index: ordinals.index(devices[index].gpu))
    prioritized = any(device.priority != 0 for device in devices)
    config, lost = ConfigProto(), []
    config.gpu_options.visible_device_list = ",".join(map(str, ordinals))
    config.gpu_options.allow_growth = all(device.grow for device in devices)
    entries = {gpu: config.gpu_options.experimental.virtual_devices.add() for gpu in ordinals}
    # Ordinals would keep the order, but TensorFlow would then give priorities to the wrong devices.
    reordered = grouped != sorted(grouped)
    if reordered and prioritized:
        lost.append("the Slices' order beside priorities: the devices are grouped by GPU")
    for index in grouped:
        piece, device, entry = slices[index], devices[index], entries[devices[index].gpu]
        alone = sum(other.gpu == device.gpu for other in devices) == 1
        if piece.memory is None and alone and not prioritized and not reordered:
            continue  # an empty entry is the whole GPU, on any host
        limit_mb, rest = divmod(writable_limit(device, f"slices[{index}]"), MIB)
        entry.memory_limit_mb.append(limit_mb)
        if rest:
            lost.append(f"part of a MiB: slices[{index}] is cut to {limit_mb} MiB")
        if device.priority is None:
            lost.append(f'priority "high": slices[{index}] gets {priorities.USUAL_MOST_URGENT}')
        if prioritized:
            entry.priority.append(writable_priority(device))
        elif reordered:
            entry.device_ordinal.append(index)
    if any(piece.sms for piece in slices):
        lost.append("sms: pass sms= or --sms beside the config")
    if any(piece.name for piece in slices):
        lost.append('names: the devices are known as "/GPU:0" and so on')
    if len({piece.grow for piece in slices}) > 1:
        lost.append("grow for only some devices: none grows")
    for what in lost:
        warnings.warn(f"a ConfigProto cannot express {what}", stacklevel=2)
    return config
