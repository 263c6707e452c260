"""The memory limit that NVIDIA's Multi-Process Service puts on a process.

It holds only while the MPS daemon runs, which a plan cannot know, so it changes no device. Under it
CUDA reports less free memory and the same total.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence

from gpustream._util.sizes import MIB, format_size
from gpustream._util.wording import quote
from gpustream.planning.findings import Findings
from gpustream.planning.gpus import GpuDescription
from gpustream.planning.model import Host, Plan
from gpustream.planning.variables import MPS_LIMIT
from gpustream.planning.visibility import with_uuid

_ENTRY = re.compile(r"([0-9]{1,3}|(?:GPU|MIG)-[0-9a-fA-F-]+)=([0-9]{1,9})([MG])B?")
_ONLY_UNDER_MPS = "The limit holds only while the MPS daemon runs."


def with_limit_checked(make_plan: Callable[[Host], Plan], host: Host) -> Plan:
    """The plan for `host`, with what would become of it under MPS."""
    plan = make_plan(host)
    if not (text := host.env.get(MPS_LIMIT)):
        return plan
    findings = Findings(plan.findings)
    if limits := _read(text, plan.gpus or (), findings):
        gpus = tuple(
            dataclasses.replace(gpu, free_bytes=min(gpu.free_bytes, limits.get(i, gpu.free_bytes)))
            for i, gpu in enumerate(plan.gpus or ())
        )
        _compare(
            plan, make_plan(dataclasses.replace(host, gpus=gpus, masked=True)), limits, findings
        )
    return dataclasses.replace(plan, findings=findings.by_severity())


def _read(text: str, gpus: Sequence[GpuDescription], findings: Findings) -> dict[int, int]:
    limits = {}
    for entry in text.strip("'\" ").split(",", 64):
        if not (match := _ENTRY.fullmatch(entry.strip())):
            message = f"{quote(entry)} is not in MPS's form, so no limit was checked for it."
            findings.add("mps-limit", MPS_LIMIT, message, 'Write it like "0=8G,1=512M".')
            continue
        size = int(match[2]) * MIB * (1024 if match[3] == "G" else 1)
        named = [int(match[1])] if match[1].isdigit() else with_uuid(match[1], gpus)
        if not named and len(gpus) == 1 and not gpus[0].uuid:
            named = [0]
        if len(named) == 1 and named[0] < len(gpus):
            limits[named[0]] = size
        else:
            message = f"{quote(entry)} names none of the described GPUs, so it was not checked."
            fix = "Describe the host, and count from 0 among the GPUs that the process sees."
            findings.add("mps-limit", MPS_LIMIT, message, fix)
    return limits


def _compare(plan: Plan, under_mps: Plan, limits: Mapping[int, int], findings: Findings) -> None:
    for ordinal, limit in limits.items():
        devices = [device for device in under_mps.devices if device.gpu == ordinal]
        if not devices:
            continue
        asked = sum(device.memory_limit_bytes or 0 for device in devices)
        held = sum(device.memory_limit_bytes or 0 for device in devices if not device.grow)
        planned = sum(each.memory_limit_bytes or 0 for each in plan.devices if each.gpu == ordinal)
        allowed = f"MPS allows this process {format_size(limit)} of GPU {ordinal}"
        fix = "Keep the limits under MPS's, with room for libraries, or raise it."
        if held > limit:
            message = f"{allowed}, and its devices take {format_size(held)} as they start."
            findings.add("mps-limit-exceeded", MPS_LIMIT, message, fix)
            continue
        if asked > limit:
            message = f"{allowed}, so devices cannot grow to their {format_size(asked)}."
        elif asked != planned:
            message = (
                f"{allowed}, so the devices get about {format_size(asked)} and not as planned."
            )
            fix = "Give them limits of their own, if that is too little."
        else:
            message = f"{allowed}, libraries included, and the devices take {format_size(asked)}."
        findings.add("mps-limit", MPS_LIMIT, f"{message} {_ONLY_UNDER_MPS}", fix)
