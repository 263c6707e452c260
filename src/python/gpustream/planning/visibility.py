"""Which of a host's GPUs a process sees: the container runtime picks first, and then CUDA."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

from gpustream._util.wording import counted, quote
from gpustream.planning.findings import Findings
from gpustream.planning.gpus import GpuDescription
from gpustream.planning.model import Host
from gpustream.planning.variables import parse_integer

CUDA_MASK = "CUDA_VISIBLE_DEVICES"
CONTAINER_MASK = "NVIDIA_VISIBLE_DEVICES"
_UUID = re.compile(r"(GPU|MIG)-[0-9a-fA-F][0-9a-fA-F-]*|MIG-GPU-[0-9a-fA-F-]+/[0-9]+/[0-9]+")
_DESCRIBE_HOST = "To check it, give --gpu the host's `nvidia-smi -L`."


def apply_masks(host: Host, findings: Findings) -> Host:
    """The host as the driver shows it to the process."""
    shown = shown_gpus(host, findings)
    if host.gpus is None or host.masked:
        return host
    return dataclasses.replace(host, gpus=tuple(host.gpus[index] for index in shown), masked=True)


def shown_gpus(host: Host, findings: Findings) -> list[int]:
    """For each CUDA ordinal, its index among the host's GPUs."""
    gpus = host.gpus or ()
    shown = _in_container(host, findings)
    if host.gpus is None or host.masked:
        return shown
    if (mask := host.env.get(CUDA_MASK)) is not None:
        shown = [shown[index] for index in _under_mask(mask, [gpus[i] for i in shown], findings)]
    if len(shown) > 1 and any(_is_mig(gpus[index]) for index in shown):
        message = (
            f"All {len(shown)} devices are planned, but under MIG a process usually sees one "
            "instance."
        )
        fix = f"Name the instance in {CUDA_MASK}, or give --each the profiles."
        findings.add("gpus-assumed", "", message, fix)
    return shown


def with_uuid(entry: str, gpus: Sequence[GpuDescription]) -> list[int]:
    """The GPUs whose UUID begins as `entry` does. A description may call a MIG one's "GPU-"."""
    if not entry.startswith(("GPU-", "MIG-")):
        return []
    start = entry[4:].lower()
    return [i for i, gpu in enumerate(gpus) if gpu.uuid and gpu.uuid[4:].lower().startswith(start)]


def _is_mig(gpu: GpuDescription) -> bool:
    return " MIG " in gpu.name


def _under_mask(mask: str, gpus: Sequence[GpuDescription], findings: Findings) -> list[int]:
    shown: dict[str, int] = {}
    for entry in map(str.strip, mask.split(",", len(gpus) + 1)):
        index = shown.get(entry, _find(entry, gpus))
        if index is None and (unnamed := _might_be(entry, gpus)):
            index = _assume(entry, unnamed, shown, gpus, CUDA_MASK, findings)
            if index is None:
                break
        if index is None or index in shown.values():
            if entry not in ("-1", ""):  # the usual ways to hide the rest on purpose
                cause = "names no GPU of this host" if index is None else "repeats a GPU"
                hidden = "it and all after it" if index is None else "every GPU"
                message = f"{quote(entry)} {cause}, so CUDA hides {hidden}."
                fix = "List indices or UUIDs of the host's GPUs, each once."
                findings.add("variable-malformed", CUDA_MASK, message, fix)
            return list(shown.values()) if index is None else []
        shown[entry] = index
    return list(shown.values())


def _find(entry: str, gpus: Sequence[GpuDescription]) -> int | None:
    if (index := parse_integer(entry)) is None:
        found = with_uuid(entry, gpus)
        return found[0] if len(found) == 1 else None
    return index if 0 <= index < len(gpus) else None


def _might_be(entry: str, gpus: Sequence[GpuDescription]) -> list[int]:
    """The GPUs whose descriptions cannot rule out that the UUID `entry` is theirs."""
    if not _UUID.fullmatch(entry) or with_uuid(entry, gpus):
        return []
    return [
        index
        for index, gpu in enumerate(gpus)
        if not gpu.uuid or (entry.startswith("MIG-") and not _is_mig(gpu))
    ]


def _assume(
    entry: str,
    candidates: Sequence[int],
    shown: dict[str, int],
    gpus: Sequence[GpuDescription],
    variable: str,
    findings: Findings,
) -> int | None:
    index = next((each for each in candidates if each not in shown.values()), None)
    message, fix = f"{quote(entry)} cannot be checked against this description", _DESCRIBE_HOST
    if index is None:
        message += f", which has only {counted(len(gpus), 'GPU')}, so it is left out."
    elif entry.startswith("MIG-") and not _is_mig(gpus[index]):
        message += f". It is planned as the whole {gpus[index].name}, and an instance is smaller."
        fix = "Describe the instance, as with --gpu a100-40gb-mig-3g.20gb."
    else:
        message += f", so it is taken for GPU {index}, {gpus[index].name}."
    findings.add("gpus-assumed", variable, message, fix)
    return index


def _in_container(host: Host, findings: Findings) -> list[int]:
    gpus = host.gpus or ()
    everything = list(range(len(gpus)))
    if (value := host.env.get(CONTAINER_MASK, "all").strip()) == "all":
        return everything
    shown = None if host.masked or host.gpus is None else _chosen(value, gpus, findings)
    if shown is None:
        message = (
            f"The container runtime picks the container's GPUs by {quote(value)}. That could not "
            "be applied here, so the plan is for the GPUs as they are described."
        )
        fix = "Check against the GPUs that the container gets: run `gpustream gpus --json` in it."
    else:
        kept = f"only GPU {', '.join(map(str, shown))}" if shown else "no GPU"
        kept = "every GPU" if shown and shown == everything else kept
        message = f"The plan is for a container, which {quote(value)} gives {kept} of this host."
        fix = f"Outside a container it has no effect: use {CUDA_MASK} there."
    findings.add("gpus-assumed", CONTAINER_MASK, message, fix)
    return everything if shown is None else shown


def _chosen(value: str, gpus: Sequence[GpuDescription], findings: Findings) -> list[int] | None:
    """None where the value does not tell: "void" is also what a container with CDI's GPUs sees."""
    if value == "none":
        return []
    shown: dict[str, int] = {}
    for entry in value.split(",", len(gpus) + 1):
        entry = entry.strip().removeprefix("nvidia.com/gpu=")
        index = shown.get(entry, _find(entry, gpus))
        if entry.isdigit() and any(map(_is_mig, gpus)):
            return None  # it counts whole cards, which such a description does not list
        if index is None and (unnamed := _might_be(entry, gpus)):
            index = _assume(entry, unnamed, shown, gpus, CONTAINER_MASK, findings)
        if index is None:
            return None
        shown[entry] = index
    return sorted(set(shown.values()))  # CUDA numbers them its own way, whatever the list's order
