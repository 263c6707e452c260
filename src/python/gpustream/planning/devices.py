"""The virtual devices that a ConfigProto gives."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

from gpustream._util.limits import MAX_DEVICES
from gpustream._util.unreadable import Unreadable
from gpustream._util.wording import counted
from gpustream.planning import limits, priorities
from gpustream.planning.findings import Findings
from gpustream.planning.limits import FRACTION
from gpustream.planning.model import Host, PlannedDevice, device_name
from gpustream.planning.selection import ENTRIES, gpus_filtered_out, select_gpus
from gpustream.planning.settings import EXPERIMENTAL, Settings

if TYPE_CHECKING:
    from gpustream.config.schema import ConfigProto

_EVEN_SPLIT = f"{EXPERIMENTAL}.num_virtual_devices_per_gpu"


@dataclass(frozen=True)
class _Draft:
    """A device in written order, before it has a name."""

    gpu: int
    limit_bytes: int | None
    limit_field: str
    limit_is_sound: bool  # if not, a finding says so already
    priority: int = 0
    device_ordinal: int = 0


def uses_unified_memory(config: ConfigProto) -> bool:
    options = config.gpu_options
    return bool(
        options.per_process_gpu_memory_fraction > 1 or options.experimental.use_unified_memory
    )


def plan_devices(
    config: ConfigProto, host: Host, settings: Settings, findings: Findings
) -> list[PlannedDevice] | None:
    """The devices in TensorFlow's order, or None if the config turns GPUs off.

    After a refusal they are a best guess, which serves to find the config's other faults.
    """
    entries = config.gpu_options.experimental.virtual_devices
    if gpus_filtered_out(config, host, findings):
        return None
    ordinals = select_gpus(config, host, settings, findings)
    _check_fraction(config, findings)
    _check_lengths(entries, "priority", "priority-count-mismatch", findings)
    _check_lengths(entries, "device_ordinal", "ordinal-count-mismatch", findings)
    if not ordinals and not entries:
        turned_off = config.device_count.get("GPU") == 0 or config.gpu_options.visible_device_list
        return None if turned_off and not findings.refused_with_a_gpu else []
    # An entry with no GPU to go on is still checked; a negative ordinal stands for no card.
    ordinals += range(-1, len(ordinals) - len(entries) - 1, -1)

    drafts: list[_Draft] = []
    for index, gpu in enumerate(ordinals):
        if index < len(entries) and entries[index].memory_limit_mb:
            drafts += _sliced(entries[index], f"{ENTRIES}[{index}]", gpu, host, findings)
        else:
            drafts += _whole(config, gpu, host, settings, findings)
        if len(drafts) > MAX_DEVICES:
            cause = f"the config gives more than the limit of {MAX_DEVICES:,} devices"
            raise Unreadable("too-many-devices", cause)
    drafts.sort(key=lambda draft: draft.device_ordinal)

    dealt = chain((priority for entry in entries for priority in entry.priority), repeat(0))
    devices = [
        PlannedDevice(
            name=device_name(index),
            label=None,
            gpu=draft.gpu,
            memory_limit_bytes=draft.limit_bytes,
            priority=draft.priority,
            tensorflow_priority=next(dealt),
            grow=settings.value("allow_growth"),
            limit_from_fraction=draft.limit_field == FRACTION,
        )
        for index, draft in enumerate(drafts)
    ]
    sound = [
        (device, draft.limit_field)
        for device, draft in zip(devices, drafts, strict=True)
        if draft.limit_is_sound and draft.gpu >= 0
    ]
    limits.check_fit(sound, host, findings, unified_memory=uses_unified_memory(config))
    for index, entry in enumerate(entries):
        if len(entry.priority) == len(entry.memory_limit_mb) > 0 and ordinals[index] >= 0:
            on_gpu = [device for device in devices if device.gpu == ordinals[index]]
            priorities.check_spread(on_gpu, f"{ENTRIES}[{index}].priority", findings)
    if not findings.refused_with_a_gpu:
        priorities.check_dealing(devices, f"{ENTRIES}[0].priority", findings)
    if entries and all(entry.memory_limit_mb for entry in entries):
        _report_unused(config, settings, findings)
    return devices


def _check_fraction(config: ConfigProto, findings: Findings) -> None:
    fraction = config.gpu_options.per_process_gpu_memory_fraction
    if fraction > 0 and config.gpu_options.experimental.virtual_devices:
        message = "A fraction cannot be combined with virtual_devices."
        fix = "Remove the fraction; memory_limit_mb sets each device's size."
        findings.refuse("fraction-with-virtual-devices", FRACTION, message, fix)
    # A few times the card's size can be meant, for unified memory. More is a percentage by mistake.
    is_too_large = fraction >= (100 if config.gpu_options.experimental.use_unified_memory else 5)
    if is_too_large or not fraction >= 0:
        fix = "Use a share from 0 to 1, like 0.5."
        if is_too_large and fraction <= 100:
            fix = f"For {fraction:g}% write {fraction / 100:g}."
        message = f"{fraction:g} times the card's memory is no usable limit."
        findings.add("fraction-invalid", FRACTION, message, fix)
    elif fraction > 1:
        message = (
            f"{fraction:g} is more than the whole card: TensorFlow turns to unified memory, and "
            "gpustream's Runtime refuses it."
        )
        findings.add("limits-oversubscribed", FRACTION, message, "Use 1 or less.")


def _check_lengths(entries: Any, name: str, code: str, findings: Findings) -> None:
    """Priorities and ordinals go with every limit or with none; the first entry decides which."""
    in_use = bool(entries and getattr(entries[0], name))
    for index, entry in enumerate(entries):
        given, needed = len(getattr(entry, name)), len(entry.memory_limit_mb)
        fix = f"Give each memory_limit_mb of every entry one {name}, or give none."
        if given and not in_use:
            message = "It is set here but not in the first entry."
        elif in_use and given != needed:
            message = f"It has {counted(given, 'value')} for {counted(needed, 'memory limit')}."
        elif in_use and not given and name == "device_ordinal":
            message = "Ordinals cannot be combined with an empty entry."
        else:
            continue
        findings.refuse(code, f"{ENTRIES}[{index}].{name}", message, fix)


def _sliced(entry: Any, path: str, gpu: int, host: Host, findings: Findings) -> Iterator[_Draft]:
    for index, priority in enumerate(entry.priority[:MAX_DEVICES]):
        priorities.check_range(priority, host.gpu(gpu), f"{path}.priority[{index}]", findings)
    written = zip(
        entry.memory_limit_mb,
        chain(entry.priority, repeat(0)),
        chain(entry.device_ordinal, repeat(0)),
        strict=False,
    )
    for index, (limit_mb, priority, device_ordinal) in enumerate(written):
        field = f"{path}.memory_limit_mb[{index}]"
        limit = limits.explicit_limit(limit_mb, field, findings)
        yield _Draft(gpu, limit, field, limits.is_plausible(limit_mb), priority, device_ordinal)


def _whole(
    config: ConfigProto, ordinal: int, host: Host, settings: Settings, findings: Findings
) -> list[_Draft]:
    """A GPU with no limits of its own: one device, or an even split."""
    fraction = config.gpu_options.per_process_gpu_memory_fraction
    parts = min(
        max(config.gpu_options.experimental.num_virtual_devices_per_gpu, 1), MAX_DEVICES + 1
    )
    # A fraction above 1 has its finding whatever the card.
    draft = _Draft(ordinal, None, FRACTION if fraction else "gpu_options", 0 <= fraction <= 1)
    reserve = next(iter(settings.given("memory_reserve_mb")), None)
    if gpu := host.gpu(ordinal):
        if uses_unified_memory(config) and gpu.compute_major < 6:
            field = FRACTION if fraction > 1 else f"{EXPERIMENTAL}.use_unified_memory"
            message = f"Unified memory needs compute capability 6.0, and GPU {ordinal} is older."
            findings.refuse("unified-memory-unsupported", field, message, "Remove it.")
        limit, reserve = limits.whole_gpu_limit(gpu, ordinal, fraction, settings, findings)
        share = abs(limit) // parts * (-1 if limit < 0 else 1)  # C++ divides toward zero
        draft = dataclasses.replace(draft, limit_bytes=share)
    if reserve:
        draft = dataclasses.replace(draft, limit_field=reserve.origin, limit_is_sound=True)
        if fraction:
            message = (
                f"It has no effect: with {reserve.origin} set, the limit is the free memory less "
                f"{reserve.value:,} MiB."
            )
            findings.add("fraction-overridden", FRACTION, message, "Keep only one of the two.")
    return [draft] * parts


def _report_unused(config: ConfigProto, settings: Settings, findings: Findings) -> None:
    unused = [reserve.origin for reserve in settings.given("memory_reserve_mb")]
    if config.gpu_options.experimental.num_virtual_devices_per_gpu > 1:
        unused.append(_EVEN_SPLIT)
    for field in unused:
        message = "It has no effect, because every GPU has its own memory_limit_mb."
        findings.add("setting-unused", field, message, "Remove it.")
