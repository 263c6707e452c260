"""A Runtime's figures for Prometheus. Needs prometheus-client, which is the `metrics` extra."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from gpustream.errors import ClosedError
from gpustream.interop.libraries import survey
from gpustream.runtime.device import VirtualDevice, resources_of
from gpustream.runtime.runtime import Runtime

if TYPE_CHECKING:
    from prometheus_client import Metric

__all__ = ["Collector"]

_LABELS = ("device", "gpu")
# By the key of the figure. Prometheus's counters end in _total, and the rest are gauges.
_METRICS = {
    "limit_bytes": ("memory_limit_bytes", "The cap on the device's memory."),
    "in_use_bytes": ("memory_in_use_bytes", "Memory in the device's allocations."),
    "peak_in_use_bytes": (
        "memory_peak_in_use_bytes",
        "The most that was in use since the device was opened or its peaks were reset.",
    ),
    "reserved_bytes": ("memory_reserved_bytes", "Memory that the device holds from the driver."),
    "refusals": ("allocation_refusals_total", "Allocations that ran out of memory."),
    "remaps": ("page_moves_total", "Pages that were mapped anew to make room for an allocation."),
    "swapped_bytes": ("memory_swapped_bytes", "Memory in use that has left the card for the host."),
    "swap_outs": ("swap_outs_total", "Times that the device's swappable memory has left the card."),
    "pacing_s": ("pacing_seconds_total", "Time that the device has waited in pace()."),
}


class Collector:
    """Register it with prometheus-client: `REGISTRY.register(Collector(runtime))`.

    A scrape reads counters alone: it waits for no device's lock or work. A closed Runtime has no
    samples.
    """

    def __init__(self, runtime: Runtime) -> None:
        if importlib.util.find_spec("prometheus_client") is None:
            raise ImportError("metrics need prometheus-client: pip install 'gpustream[metrics]'")
        if not isinstance(runtime, Runtime):
            raise TypeError(f"Collector takes a Runtime, not {type(runtime).__name__}")
        self._runtime = runtime

    def collect(self) -> Iterator[Metric]:
        """Each metric, with a sample for each device."""
        figures, uncapped = {}, {}
        for device in self._runtime:
            with contextlib.suppress(ClosedError):
                figures[device.label or device.name, str(device.gpu)] = _read_figures(device)
                if device.gpu not in uncapped:
                    uncapped[device.gpu] = _read_uncapped_bytes(device)
        return _as_metrics(figures, uncapped)

    def describe(self) -> Iterator[Metric]:
        """The metrics without samples, by which a registry refuses a second of the same name."""
        return _as_metrics({}, {})


def _read_figures(device: VirtualDevice) -> Mapping[str, float]:
    resources = resources_of(device)
    return {**resources.memory.peek_stats(), "pacing_s": resources.pacer.waited_s}


def _read_uncapped_bytes(device: VirtualDevice) -> int:
    if resources_of(device).card.description.simulated:
        return 0
    return sum(adapter.uncapped_bytes(library, device.gpu) for adapter, library in survey()[1])


def _as_metrics(
    figures: Mapping[tuple[str, str], Mapping[str, float]], uncapped: Mapping[int, int]
) -> Iterator[Metric]:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    for key, (name, meaning) in _METRICS.items():
        family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        metric = family(f"gpustream_{name}", meaning, labels=_LABELS)
        for labels, values in figures.items():
            metric.add_metric(labels, values[key])
        yield metric
    meaning = "Memory in PyTorch's tensors and CuPy's pooled arrays that is under no device's cap."
    metric = GaugeMetricFamily("gpustream_memory_uncapped_bytes", meaning, labels=["gpu"])
    for gpu, nbytes in uncapped.items():
        metric.add_metric([str(gpu)], nbytes)
    yield metric
