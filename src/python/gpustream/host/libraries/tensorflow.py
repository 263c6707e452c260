"""TensorFlow under `gpustream run`: logical devices with memory limits, set as it starts."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Sequence
from typing import Any

from gpustream._util.sizes import MIB
from gpustream.host.budget import Part, the_budget
from gpustream.host.cards import drivers_gpus

_part = Part("TensorFlow")
_lock = threading.RLock()


def cap_eager(context: Any) -> None:
    """The program may configure devices until its first operation, so this waits until then."""
    initialize, set_growth = context.Context.ensure_initialized, context.Context.set_memory_growth
    capped = threading.Event()

    @functools.wraps(initialize)
    def ensure_initialized(self: Any) -> None:
        if not capped.is_set():
            with _lock:
                if not capped.is_set():
                    _set_logical_devices(context, self)
                    capped.set()
        initialize(self)

    # TensorFlow lets a program repeat this after it has started, but not on a logical device.
    @functools.wraps(set_growth)
    def set_memory_growth(self: Any, dev: Any, enable: bool) -> None:
        if not capped.is_set() or self.get_memory_growth(dev) != enable:
            set_growth(self, dev, enable)

    context.Context.ensure_initialized = ensure_initialized
    context.Context.set_memory_growth = set_memory_growth


def cap_sessions(session: Any) -> None:
    """A version 1 session has a config of its own."""
    initialize = session.BaseSession.__init__

    @functools.wraps(initialize)
    def __init__(self: Any, target: Any = "", graph: Any = None, config: Any = None) -> None:
        eager = session.context.context()
        given = eager.config if config is None else config
        if not target and isinstance(given, session.config_pb2.ConfigProto):
            config = _with_limits(given, len(eager.list_physical_devices("GPU")))
        initialize(self, target, graph, config)

    session.BaseSession.__init__ = __init__


def _set_logical_devices(context: Any, eager: Any) -> None:
    physical = eager.list_physical_devices("GPU")
    for device in eager.get_visible_devices("GPU"):
        own = eager.get_logical_device_configuration(device) or []
        limits = _fit(physical.index(device), [each.memory_limit for each in own])
        base = own or [context.LogicalDeviceConfiguration()]
        capped = [each._replace(memory_limit=mib) for each, mib in zip(base, limits, strict=True)]
        eager.set_logical_device_configuration(device, capped)


def _with_limits(given: Any, gpu_count: int) -> Any:
    config = type(given)()
    config.CopyFrom(given)
    options = config.gpu_options
    visible = options.visible_device_list.split(",") if options.visible_device_list else []
    ordinals = [int(each) for each in visible] or list(range(gpu_count))
    ordinals = ordinals[: config.device_count.get("GPU", gpu_count)]
    if not ordinals or not all(0 <= ordinal < gpu_count for ordinal in ordinals):
        return given  # no GPU is used, or TensorFlow is about to refuse the list
    entries = options.experimental.virtual_devices
    fraction, options.per_process_gpu_memory_fraction = options.per_process_gpu_memory_fraction, 0
    for index, ordinal in enumerate(ordinals):
        entry = entries[index] if index < len(entries) else entries.add()
        if fraction and not entry.memory_limit_mb:
            entry.memory_limit_mb.append(fraction * drivers_gpus()[ordinal].total_bytes // MIB)
        entry.memory_limit_mb[:] = _fit(ordinal, list(entry.memory_limit_mb))
    return config


def _fit(ordinal: int, own_mib: Sequence[float]) -> list[float]:
    """The program's own limits, scaled down if they pass the cap, or else one of all the room."""
    budget, gpu = the_budget(), drivers_gpus()[ordinal]
    room_mib = max(budget.room(gpu, _part) // MIB, 1)
    limits = list(own_mib) or [room_mib]
    if (total_mib := sum(limits)) > room_mib:
        limits = [max(mib * room_mib // total_mib, 1) for mib in limits]
        logging.getLogger("gpustream").warning(
            "TensorFlow's limits on GPU %d come to %d MiB, and are scaled down to the cap: %d MiB",
            *(ordinal, total_mib, room_mib),
        )
    # Its allocators last as long as the process, whatever a later session asks for.
    with budget.assigning(_part, {gpu: max(int(sum(limits) * MIB), budget.assigned(gpu, _part))}):
        return limits
