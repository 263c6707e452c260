"""Requests for SMs of a device's own, checked against the rules of green contexts."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from gpustream._util.wording import counted, quote
from gpustream.errors import InputError
from gpustream.planning.findings import Findings
from gpustream.planning.gpus import MAX_SM_COUNT, GpuDescription, whole_number
from gpustream.planning.model import Host, PlannedDevice, named_index, short_name

_FIELD = "sms"
# From compute capability 9.0 on, a split may form fewer groups than division suggests. These counts
# are from public logs, by capability and SMs: an H100 SXM's, and a GB10's.
_GROUPS_SEEN = {("9.0", 132): 15, ("12.1", 48): 4}
_LOWEST_SHARE_SEEN = min(groups * 8 / sms for (_, sms), groups in _GROUPS_SEEN.items())


def group_size(gpu: GpuDescription) -> int:
    """The driver's smallest group of SMs. Partitions are made of whole groups of one split."""
    return 8 if gpu.compute_major >= 9 else 4 if gpu.compute_major == 8 else 2


def read_requests(sms: object) -> dict[Any, int]:
    """The `sms` argument, with its counts checked."""
    if sms is None:
        return {}
    if not isinstance(sms, Mapping):
        raise InputError(f'sms maps devices to counts, like {{"/GPU:0": 32}}, not {quote(sms)}')
    return {key: whole_number(f"sms[{quote(key)}]", n, 1, MAX_SM_COUNT) for key, n in sms.items()}


def assign(
    requests: Mapping[Any, int], devices: Sequence[PlannedDevice], findings: Findings
) -> list[PlannedDevice]:
    """`devices` with the counts that `requests` gives by name or label."""
    assigned = list(devices)
    for key, count in requests.items():
        if (index := _find(key, devices)) is None:
            names = ", ".join(map(short_name, devices[:8])) or "none"
            message = f"{quote(key)} is not one of the devices, which are: {names}."
            fix = 'Name a device like "/GPU:0", or by its label.'
            findings.add("sms-device-unknown", _FIELD, message, fix)
        elif (earlier := assigned[index].sms) not in (None, count):
            raise InputError(f"{devices[index].name} is given both {earlier} and {count} SMs")
        else:
            assigned[index] = dataclasses.replace(assigned[index], sms=count)
    return assigned


def _find(key: Any, devices: Sequence[PlannedDevice]) -> int | None:
    for index, device in enumerate(devices):
        if key is not None and key == device.label:
            return index
    named = named_index(key)
    return named if named in range(len(devices)) else None


def check(devices: Sequence[PlannedDevice], host: Host, findings: Findings) -> None:
    for ordinal in dict.fromkeys(device.gpu for device in devices if device.sms):
        if gpu := host.gpu(ordinal):
            _check_gpu([device for device in devices if device.gpu == ordinal], gpu, findings)


def _check_gpu(devices: Sequence[PlannedDevice], gpu: GpuDescription, findings: Findings) -> None:
    ordinal, multiple = devices[0].gpu, group_size(gpu)
    if gpu.compute_major < 6:
        message = (
            f"GPU {ordinal} has compute capability {gpu.compute_capability}; partitions need 6.0."
        )
        findings.add("sms-unsupported", _FIELD, message, "Remove the SM counts.")
        return
    granted = []
    for device in (device for device in devices if device.sms):
        granted.append(-(-(device.sms or 0) // multiple) * multiple)
        if granted[-1] != device.sms:
            message = f"{short_name(device)}: {device.sms} SMs become {granted[-1]}."
            fix = f"On this GPU, ask for a multiple of {multiple}."
            findings.add("sms-rounded", _FIELD, message, fix)
    if gpu.sm_count_is_estimate:
        message = f"The description of GPU {ordinal} lacks its SMs, so nothing was checked."
        fix = "Describe it with `gpustream gpus --json`."
        findings.add("sms-may-not-fit", _FIELD, message, fix)
    else:
        _check_room(granted, len(devices) - len(granted), gpu, ordinal, findings)


def _check_room(
    granted: Sequence[int], sharing: int, gpu: GpuDescription, ordinal: int, findings: Findings
) -> None:
    """`granted` are the partitions' sizes, and `sharing` devices need some of the rest."""
    multiple, taken = group_size(gpu), sum(granted)
    room = (gpu.sm_count - bool(sharing)) // multiple * multiple
    seen = _GROUPS_SEEN.get((gpu.compute_capability, gpu.sm_count))
    less_one_group = max(gpu.sm_count // multiple - 1, 1) * multiple
    sure = room if gpu.compute_major < 9 else min(room, seen * multiple if seen else less_one_group)
    asked = f"The partitions take {taken} of GPU {ordinal}'s {gpu.sm_count} SMs"
    fix = _counts_that_fit(granted, sure, multiple)
    if taken > room:
        starved = f", which leaves none for {counted(sharing, 'other device')}" if sharing else ""
        message = f"{asked}, in multiples of {multiple}{starved}."
        findings.add("sms-exceed-gpu", _FIELD, message, f"{fix}.")
    elif taken > sure:
        forms = f"forms only {seen}" if seen else f"may form fewer than {gpu.sm_count // multiple}"
        message = f"{asked}, and on this card the driver {forms} groups of {multiple}."
        # What the groups leave can be the last partition, if no other device needs it.
        fits_the_rest = not sharing and taken - granted[-1] == sure and taken <= less_one_group
        code = "sms-near-limit" if fits_the_rest else "sms-may-not-fit"
        findings.add(code, _FIELD, message, f"{fix}, or test it with `validate --live`.")
    elif gpu.compute_major >= 9 and not seen and taken > max(gpu.sm_count * _LOWEST_SHARE_SEEN, 8):
        message = (
            f"{asked}. How many groups of {multiple} this card forms is not known, and some cards "
            "leave a third of their SMs out of them."
        )
        findings.add("sms-near-limit", _FIELD, message, "Test it with `validate --live`.")


def _counts_that_fit(granted: Sequence[int], room: int, multiple: int) -> str:
    if room < multiple * len(granted):
        most = f"Give at most {counted(room // multiple, 'device')} {multiple} SMs each"
        return most if room else "Remove the SM counts"
    if len(granted) == 1:
        return f"Ask for {room} or fewer"
    counts = [min(count, room) for count in granted]
    while sum(counts) > room:
        counts[counts.index(max(counts))] -= multiple
    example = " + ".join(map(str, counts))
    return f"Ask for {room} or fewer in all, in multiples of {multiple}, such as {example}"
