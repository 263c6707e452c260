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
    taken = 0
    for device in devices:
        granted = -(-(device.sms or 0) // multiple) * multiple
        taken += granted
        if device.sms and granted != device.sms:
            message = f"{short_name(device)}: {device.sms} SMs become {granted}."
            fix = f"On this GPU, ask for a multiple of {multiple}."
            findings.add("sms-rounded", _FIELD, message, fix)
    sharing = sum(device.sms is None for device in devices)
    room = (gpu.sm_count - bool(sharing)) // multiple * multiple
    asked = f"The partitions take {taken} of GPU {ordinal}'s {gpu.sm_count} SMs"
    if taken > room:
        starved = f", which leaves none for {counted(sharing, 'other device')}" if sharing else ""
        message = f"{asked}, in multiples of {multiple}{starved}."
        findings.add("sms-exceed-gpu", _FIELD, message, f"Ask for {room} or fewer in all.")
    elif gpu.compute_major >= 9 and taken > (sure := (gpu.sm_count // multiple - 1) * multiple):
        message = (
            f"{asked}, and the driver may form fewer groups of {multiple} than division gives."
        )
        fix = f"Ask for {sure} or fewer in all, or test it with `validate --live` on the card."
        findings.add("sms-may-not-fit", _FIELD, message, fix)
