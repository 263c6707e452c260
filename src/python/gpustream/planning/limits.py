"""Memory limits: how TensorFlow computes them, and whether they fit."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from gpustream._util.sizes import MIB, format_size
from gpustream.planning.findings import Findings
from gpustream.planning.gpus import GpuDescription, estimate_context_bytes, tensorflow_reserve_bytes
from gpustream.planning.gpus.cards import find_card
from gpustream.planning.model import Host, PlannedDevice, Setting, short_name
from gpustream.planning.settings import Settings

FRACTION = "gpu_options.per_process_gpu_memory_fraction"
PAGE_BYTES = 2 * MIB
_INT64_MIN = -(1 << 63)
_TIB_IN_MIB = 1 << 20


def _to_int64(number: float) -> int:
    """C++'s cast as x86-64 does it, so that even absurd limits come out as TensorFlow's."""
    return int(number) if abs(number) < -_INT64_MIN else _INT64_MIN


def _mib_to_bytes(mib: int) -> int:
    return (mib * MIB - _INT64_MIN) % (1 << 64) + _INT64_MIN


def explicit_limit(limit_mb: float, field: str, findings: Findings) -> int:
    """A `memory_limit_mb` in bytes."""
    if not 1 <= limit_mb < float("inf"):
        cause = "is cut to 0 MiB" if 0 < limit_mb < 1 else "is not a positive number of MiB"
        fix = "Give the limit in MiB, like 4096. An entry with no limits takes the whole GPU."
        findings.add(
            "limit-invalid", field, f"{limit_mb:g} {cause}: nothing can be allocated.", fix
        )
    elif limit_mb >= _TIB_IN_MIB:
        message = f"{limit_mb:,.0f} MiB is more than any GPU has; it looks like bytes."
        fix = f"The unit is MiB: for that many bytes, write {limit_mb / MIB:.0f}."
        findings.add("limit-in-bytes", field, message, fix)
    elif limit_mb % 1:
        message = f"{limit_mb:g} is cut to {int(limit_mb)} MiB."
        findings.add("limit-truncated", field, message, "Write a whole number.")
    return _mib_to_bytes(_to_int64(limit_mb))


def is_plausible(limit_mb: float) -> bool:
    return 1 <= limit_mb < _TIB_IN_MIB


def _default_limit(gpu: GpuDescription) -> int:
    """The free memory, less what TensorFlow leaves to the driver and libraries."""
    is_small = gpu.free_bytes < 2048 * MIB
    reserve = 225 * MIB if is_small else tensorflow_reserve_bytes(gpu.compute_capability)
    return gpu.free_bytes - reserve if reserve < gpu.free_bytes else gpu.free_bytes


def whole_gpu_limit(
    gpu: GpuDescription, ordinal: int, fraction: float, settings: Settings, findings: Findings
) -> tuple[int, Setting | None]:
    """The limit of a GPU with no `memory_limit_mb`, and the reserve that decided it, if one did."""
    for reserve in settings.given("memory_reserve_mb"):
        assert isinstance(reserve.value, int)
        if (reserve_bytes := _mib_to_bytes(reserve.value)) <= gpu.free_bytes:
            return gpu.free_bytes - reserve_bytes, reserve
        message = (
            f"A reserve of {reserve.value:,} MiB is ignored: GPU {ordinal} has only "
            f"{_free(gpu)} free."
        )
        fix = "Give the MiB to leave free, not the MiB to use."
        findings.add("reserve-ignored", reserve.origin, message, fix)
    if fraction:
        return _to_int64(gpu.total_bytes * fraction), None
    return _default_limit(gpu), None


def as_if_idle(gpu: GpuDescription) -> GpuDescription:
    """`gpu` without other processes. A little that is missing may be the context's own."""
    card = find_card(gpu.name)
    context = card.context_bytes if card else estimate_context_bytes(gpu.compute_capability)
    idle = dataclasses.replace(gpu, free_bytes=max(gpu.total_bytes - context, 0))
    return gpu if gpu.free_bytes >= _default_limit(idle) else idle


def check_fit(
    limits: Sequence[tuple[PlannedDevice, str]],
    host: Host,
    findings: Findings,
    *,
    unified_memory: bool = False,
    may_swap: bool = False,
) -> None:
    """Check each GPU's devices against the card. Each comes with the field that set its limit.

    With `may_swap`, the growing devices need only fit one at a time.
    """
    by_gpu: dict[int, dict[PlannedDevice, str]] = {}
    for device, field in limits:
        limit = device.memory_limit_bytes
        if limit is not None and limit <= 0:
            message = f"No memory is left for {short_name(device)} on GPU {device.gpu}."
            fix = "Raise the limit, lower the reserve or the other limits, or free the GPU."
            findings.add("no-memory-left", field, message, fix)
        elif limit is not None:
            by_gpu.setdefault(device.gpu, {})[device] = field
            if limit < PAGE_BYTES:
                message = (
                    f"A limit of {format_size(limit)} is less than one 2 MiB page, so gpustream "
                    "can allocate nothing on the device."
                )
                fix = "Check the unit: a Slice's integer is bytes, and memory_limit_mb is MiB."
                findings.add("limit-below-page", field, message, fix)
    for ordinal, devices in by_gpu.items():
        if gpu := host.gpu(ordinal):
            _check_sum(devices, gpu, ordinal, unified_memory, may_swap, findings)


def _check_sum(
    devices: Mapping[PlannedDevice, str],
    gpu: GpuDescription,
    ordinal: int,
    unified_memory: bool,
    may_swap: bool,
    findings: Findings,
) -> None:
    total = sum(device.memory_limit_bytes or 0 for device in devices)
    held = sum(device.memory_limit_bytes or 0 for device in devices if not device.grow)
    fields = set(devices.values())
    field = min(fields) if len(fields) == 1 else min(fields).rpartition("[")[0]
    asked = (
        f"GPU {ordinal} is asked for {format_size(total)}{' in all' if len(devices) > 1 else ''}"
    )
    capacity = f"{asked}, and the card has {format_size(gpu.total_bytes)}"
    fix = f"Use at most {_default_limit(gpu) // MIB:,} MiB in all, which leaves room for libraries."
    if total > gpu.total_bytes and unified_memory:
        message = f"{capacity}: unified memory pages the rest to the host, slowly."
        findings.add("limits-oversubscribed", field, message, fix)
    elif held > gpu.total_bytes:
        findings.add("limits-exceed-gpu", field, f"{capacity}.", fix)
    elif total > gpu.total_bytes:
        largest = max(device.memory_limit_bytes or 0 for device in devices if device.grow)
        if not may_swap or held + largest > gpu.total_bytes:
            message = f"{capacity}: growing devices will run out below their limits."
            findings.add("limits-oversubscribed", field, message, fix)
    elif total > gpu.free_bytes:
        findings.add("limits-exceed-free", field, f"{asked}, and only {_free(gpu)} is free.", fix)
    elif total > _default_limit(gpu):
        left = gpu.free_bytes - total
        message = (
            f"{asked}, which leaves {'about ' if gpu.free_is_estimate else ''}"
            f"{format_size(left)} for "
            "libraries and kernels, less than TensorFlow does by default."
        )
        findings.add("headroom-low", field, message, fix)


def _free(gpu: GpuDescription) -> str:
    return ("an estimated " if gpu.free_is_estimate else "") + format_size(gpu.free_bytes)
