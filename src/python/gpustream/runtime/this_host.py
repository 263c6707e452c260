"""This machine as a host to plan for."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from gpustream.errors import InputError, NoDriverError
from gpustream.planning.gpus import GpuDescription
from gpustream.planning.model import Host
from gpustream.runtime.hardware import list_gpus

_MASK = "CUDA_VISIBLE_DEVICES"


def this_host(given: Mapping[str, str], simulate: Sequence[str] | None = None) -> Host:
    """Its GPUs, if any, its CPUs, and its variables with `given` on top."""
    if _MASK in given and _MASK in os.environ:
        raise InputError(f"--env {_MASK} needs --gpu here, since this shell sets {_MASK} already")
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    variables = {**os.environ, **given}
    return Host(_local_gpus(simulate), variables, masked=_MASK not in given, cpus=cpus)


def _local_gpus(simulate: Sequence[str] | None) -> tuple[GpuDescription, ...] | None:
    try:
        return tuple(list_gpus(simulate=simulate or None)) or None
    except NoDriverError:
        if simulate:
            raise
        return None
