"""From an arm's traces to its figures."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence

from gpustream.bench import stats
from gpustream.bench.arm_result import ArmResult
from gpustream.bench.arms import Arm
from gpustream.bench.players import GRACE_NS, Trace
from gpustream.bench.traffic import Window

# A queue that is empty for less of the time grows, or drains too seldom for a window to show it.
_OVERLOADED_FROM_BUSY_SHARE = 0.95
_SLICES_PER_WINDOW = 8

_Played = list[tuple[Window, Trace]]


def summarize(
    load: str, windows: Sequence[Window], traces: Mapping[Arm, Sequence[Trace]]
) -> list[ArmResult]:
    """The results of a load's arms, two of which are "alone" and "background"."""
    played = {arm.name: list(zip(windows, each, strict=True)) for arm, each in traces.items()}
    baselines = played["alone"], played["background"]
    return [_result(arm, load, played[arm.name], *baselines) for arm in traces if arm.urgent]


def _result(arm: Arm, load: str, played: _Played, alone: _Played, background: _Played) -> ArmResult:
    assert arm.urgent
    latencies, baseline = _latencies_us(played), _latencies_us(alone)
    unfinished, overloaded = _unfinished(played), _is_overloaded(played)
    p99_us, is_steady = stats.percentile(latencies, 99), not (overloaded or _is_overloaded(alone))
    unhindered = list(_steps_done(background))
    steps = list(_steps_done(played)) if arm.background else [0.0] * len(unhindered)
    delays = [ns / 1000 for _, trace in played for ns in trace.launch_delays_ns]
    gil_waits = [ns / 1000 for _, trace in played for ns in trace.gil_waits_ns]
    return ArmResult(
        name=arm.name,
        load=load,
        samples=len(latencies),
        p50_us=stats.percentile(latencies, 50),
        p99_us=p99_us,
        max_us=max(latencies),
        p99_ratio=p99_us / stats.percentile(baseline, 99),
        p99_ratio_interval=stats.p99_ratio_interval(latencies, baseline) if is_steady else None,
        background_throughput_ratio=sum(steps) / sum(unhindered),
        background_throughput_ratio_interval=stats.sum_ratio_interval(steps, unhindered),
        overloaded=overloaded,
        unfinished=unfinished,
        launch_delay_p99_us=stats.percentile(delays or [0.0], 99),
        gil_wait_p50_us=stats.percentile(gil_waits, 50) if gil_waits else None,
        gil_wait_p99_us=stats.percentile(gil_waits, 99) if gil_waits else None,
        urgent_priority=arm.urgent.priority,
        urgent_sm_count=arm.urgent.sm_count,
        background_priority=arm.background.priority if arm.background else None,
        background_sm_count=arm.background.sm_count if arm.background else None,
        latencies_us=tuple(latencies),
    )


def _spans_ns(window: Window, trace: Trace) -> Iterator[tuple[int, int]]:
    """Each request's arrival, and when it finished or was given up."""
    ends = itertools.chain(trace.finishes_ns, itertools.repeat(window.length_ns + GRACE_NS))
    return zip(window.arrivals_ns, ends, strict=False)


def _latencies_us(played: _Played) -> list[float]:
    return [(end - arrival) / 1000 for each in played for arrival, end in _spans_ns(*each)]


def _unfinished(played: _Played) -> int:
    return sum(len(window.arrivals_ns) - len(trace.finishes_ns) for window, trace in played)


def _is_overloaded(played: _Played) -> bool:
    busy_ns = total_ns = 0
    for window, trace in played:
        free_from_ns = 0
        for arrival_ns, end_ns in _spans_ns(window, trace):
            busy_ns += end_ns - max(arrival_ns, free_from_ns)
            free_from_ns = end_ns
        total_ns += window.length_ns
    return _unfinished(played) > 0 or busy_ns >= _OVERLOADED_FROM_BUSY_SHARE * total_ns


def _steps_done(played: _Played) -> Iterator[float]:
    """The background's progress in each slice of each window."""
    for window, trace in played:
        edges = (window.length_ns * i / _SLICES_PER_WINDOW for i in range(_SLICES_PER_WINDOW + 1))
        progress = (_progress(trace.steps_ns, edge) for edge in edges)
        yield from (after - before for before, after in itertools.pairwise(progress))


def _progress(steps_ns: Sequence[int], time_ns: float) -> float:
    """The steps let in by then. The one under way counts in part, so long steps lose nothing."""
    after = min(max(1, bisect.bisect_right(steps_ns, time_ns)), len(steps_ns) - 1)
    start, end = steps_ns[after - 1], steps_ns[after]
    return after + (time_ns - start) / max(1, end - start)
