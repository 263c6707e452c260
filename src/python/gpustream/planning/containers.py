"""The part of a host that a container gets for its request."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from gpustream._util.wording import counted
from gpustream.planning.findings import Findings
from gpustream.planning.gpus import GpuDescription
from gpustream.planning.gpus.cards import find_card
from gpustream.planning.model import Host

if TYPE_CHECKING:
    from gpustream.config.notices import GpuRequest


def granted(request: GpuRequest | None, host: Host, findings: Findings) -> Host:
    """`host` with the GPUs that the container gets. The file does not say which, so the first."""
    if request and request.is_cpu_build:
        fix = "To use a GPU, take a tag that ends in -gpu."
        findings.add("cpu-image", "", f"{request.field} is built for CPUs and sees no GPU.", fix)
        if request.count:
            message = "The file asks for a GPU or sets GPU options, which this image cannot use."
            findings.add("gpu-missing", "", message, "Take a GPU image, or remove those.")
        return dataclasses.replace(host, gpus=())
    if request is None or host.gpus is None:
        return host
    gpus = host.gpus
    if not request.count:
        message = (
            "The container asks for no GPU. It gets none, unless NVIDIA's runtime is the host's "
            "default and gives it all, as the plan assumes."
        )
        fix = "Give it an nvidia.com/gpu limit, a device reservation or --gpus."
        if gpus:
            findings.add("gpus-assumed", "", message, fix)
        return host
    if request.mig_profile and gpus:
        if not (instances := tuple(_instances(request.mig_profile, gpus))):
            message = (
                f"No card of this host is known to offer {request.mig_profile}, so the plan is for "
                "the GPUs as they are described."
            )
            fix = "Describe a host that does, as with its `nvidia-smi -L`."
            if not any(_may_have_mig(gpu) for gpu in gpus):
                message = "No card of this host has MIG, so the container does not start there."
                findings.add("gpu-missing", request.field, message, fix)
                return host
            findings.add("gpus-assumed", request.field, message, fix)
            return host
        return dataclasses.replace(host, gpus=instances[:1])  # all that one process can use
    if (needed := request.count + request.others_in_pod) > len(gpus):
        asked = f"GPU {needed - 1}" if request.is_by_index else counted(needed, "GPU")
        message = (
            f"The {'pod' if request.others_in_pod else 'container'} asks for {asked} and the host "
            f"has {counted(len(gpus), 'GPU')}, so it does not start there."
        )
        fix = "Describe all of the host's GPUs, as with --gpu t4,t4, or ask for fewer."
        findings.add("gpu-missing", request.field, message, fix)
    elif request.is_by_index:
        return host
    elif request.count < len(gpus):
        message = (
            f"The container gets {request.count} of the host's {len(gpus)} GPUs, numbered from 0. "
            "The file does not say which, and the plan starts from the host's GPU 0."
        )
        fix = "If the cards differ, give each kind to --each."
        findings.add("gpus-assumed", request.field, message, fix)
    return dataclasses.replace(host, gpus=gpus[: request.count])


def _may_have_mig(gpu: GpuDescription) -> bool:
    """MIG came with the A100, and the other cards of its generation and the next lack it."""
    return gpu.compute_capability == "8.0" or gpu.compute_major >= 9


def _instances(profile: str, gpus: Sequence[GpuDescription]) -> Iterator[GpuDescription]:
    for gpu in gpus:
        if gpu.name.endswith(f" MIG {profile}"):
            yield gpu
        elif card := find_card(f"{gpu.name} MIG {profile}"):
            yield dataclasses.replace(card.gpu, uuid=gpu.uuid, simulated=gpu.simulated)
