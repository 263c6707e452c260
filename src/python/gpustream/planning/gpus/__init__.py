"""Descriptions of GPUs: the built-in cards, and a host's cards as users give them."""

from gpustream.planning.gpus.cards import PRESETS
from gpustream.planning.gpus.description import (
    MAX_GPUS,
    MAX_SM_COUNT,
    GpuDescription,
    any_simulated,
    estimate_context_bytes,
    tensorflow_reserve_bytes,
    typical_priority_range,
    whole_number,
)
from gpustream.planning.gpus.hosts import HostSpec, describe_host

__all__ = [
    "MAX_GPUS",
    "MAX_SM_COUNT",
    "PRESETS",
    "GpuDescription",
    "HostSpec",
    "any_simulated",
    "describe_host",
    "estimate_context_bytes",
    "tensorflow_reserve_bytes",
    "typical_priority_range",
    "whole_number",
]
