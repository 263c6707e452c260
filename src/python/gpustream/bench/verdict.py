"""What the figures allow one to say: the verdict, the caveats, and whether thresholds hold."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpustream.bench import stats
from gpustream.bench.arm_result import AIM_P99_RATIO, AIM_THROUGHPUT_RATIO, ArmResult
from gpustream.bench.report import Note, Report

_Arms = Mapping[str, ArmResult]  # those of one load

# A smaller change in a p99 is not worth acting on, however certain it is.
_MARGIN = 1.05
_LEVERS = ("priority", "paced", "partition")


class _Effect(enum.Enum):
    """What priority does under one load, and the clause that says why."""

    HELPS = ""
    NOTHING_TO_FIX = "the background hardly delays requests even at equal priority"
    NO_GAIN = "its difference from equal priority is within noise or under 5%"
    HURTS = "it is slower than equal priority"
    STILL_OVERLOADED = "requests overload the device with it as well"
    WITHIN_NOISE = "the difference between priority and equal is within noise; run for longer"
    OVERLOADED_ALONE = "requests overload the device even alone; lower the rate"


_UNDECIDED = (_Effect.WITHIN_NOISE, _Effect.OVERLOADED_ALONE)


def verdict(report: Report) -> str:
    """Whether priority helps, and which arms meet the aim, in a sentence."""
    loads, samples = report.loads, report.arms[0].samples
    if all(arms["alone"].overloaded for arms in loads.values()):
        sentence = f"inconclusive: {_Effect.OVERLOADED_ALONE.value}"
    elif samples < stats.FEWEST_FOR_P99:
        sentence = f"inconclusive: {_too_few(samples)}"
    elif len(loads) == 1:
        sentence = f"{_about_one_load(*loads.values())}; {_about_the_aim(report)}"
    else:
        sentence = f"{_about_several_loads(loads)}; {_about_the_aim(report)}"
    if report.simulated:
        sentence = f"on the simulated GPU, {sentence}"
    return f"{sentence[0].upper()}{sentence[1:]}."


def _too_few(samples: int) -> str:
    return f"too few samples for a p99, {samples} an arm where it takes {stats.FEWEST_FOR_P99}"


def _effect(arms: _Arms) -> _Effect:
    equal, priority = arms["equal"], arms["priority"]
    if arms["alone"].overloaded:
        return _Effect.OVERLOADED_ALONE
    if priority.overloaded:
        return _Effect.STILL_OVERLOADED
    if equal.p99_ratio_interval and equal.p99_ratio_interval[1] <= _MARGIN:
        return _Effect.NOTHING_TO_FIX
    interval = stats.p99_ratio_interval(equal.latencies_us, priority.latencies_us)
    assert interval
    low, high = interval
    if low > 1 and equal.p99_us > _MARGIN * priority.p99_us:
        return _Effect.HELPS
    if high < 1 / _MARGIN:
        return _Effect.HURTS
    return _Effect.NO_GAIN if high <= _MARGIN or low > 1 else _Effect.WITHIN_NOISE


def _outcome(arm: ArmResult) -> str:
    return (
        f"p99 is {arm.p99_ratio:.2f} times alone and the background keeps "
        f"{arm.background_throughput_ratio:.0%} of its throughput"
    )


def _about_one_load(arms: _Arms) -> str:
    equal, priority = arms["equal"], arms["priority"]
    if priority.urgent_priority == priority.background_priority:
        return f"priority will not help you while both devices have the same: {_outcome(priority)}"
    if (effect := _effect(arms)) in _UNDECIDED:
        return f"inconclusive: {effect.value}"
    if effect is not _Effect.HELPS:
        return f"priority will not help you, as {effect.value}: {_outcome(priority)}"
    without = "overload" if equal.overloaded else f"{equal.p99_ratio:.2f} times"
    return f"priority helps: {_outcome(priority)}, against {without} at equal priority"


def _about_several_loads(loads: Mapping[str, _Arms]) -> str:
    effects = {load: _effect(arms) for load, arms in loads.items()}
    helped = [load for load, effect in effects.items() if effect is _Effect.HELPS]
    undecided = [load for load, effect in effects.items() if effect in _UNDECIDED]
    rest = [load for load in loads if load not in helped + undecided]
    groups = (("helps", helped), ("will not help you", rest), ("is inconclusive", undecided))
    clauses = ", and ".join(f"{says} under {_listed(names)}" for says, names in groups if names)
    worst = max((arms["priority"] for arms in loads.values()), key=lambda arm: arm.p99_ratio)
    return f"priority {clauses}; at its worst, under {worst.load}, {_outcome(worst)}"


def _about_the_aim(report: Report) -> str:
    aim = f"the aim of {AIM_P99_RATIO} times with {AIM_THROUGHPUT_RATIO:.0%}"
    aim += " under every load" * (len(report.loads) > 1)
    gates = [gate(report, name, AIM_P99_RATIO, AIM_THROUGHPUT_RATIO) for name in _LEVERS]
    if meeting := [each.arm for each in gates if each.passed]:
        return f"{_listed(meeting)} meet{'s' * (len(meeting) == 1)} {aim}"
    return f"no arm is shown to meet {aim}"


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def caveats(report: Report) -> Iterator[Note]:
    """What a reader of the figures could otherwise miss."""

    def titles(arms: Iterable[ArmResult]) -> str:
        named = [f"{a.name} ({a.load})" if len(report.loads) > 1 else a.name for a in arms]
        return _listed(named) if named else ""

    def matters(arm: ArmResult, delay_us: float | None) -> bool:
        return (delay_us or 0) > (_MARGIN - 1) * report.loads[arm.load]["alone"].p99_us

    if (samples := report.arms[0].samples) < stats.FEWEST_FOR_P99:
        # A fifth more, as the count of Poisson arrivals varies.
        enough_s = math.ceil(1.2 * stats.FEWEST_FOR_P99 / report.traffic["rate_per_s"])
        message = f"There are {_too_few(samples)}. At this rate, that is {enough_s:,} s of traffic."
        yield Note("too-few-samples", message)
    if named := titles(arm for arm in report.arms if arm.overloaded):
        yield Note(
            "overloaded",
            f"Overload in {named}: requests come as fast as they are served or faster, so the "
            "latencies would grow in a longer run.",
        )
    if named := titles(arm for arm in report.arms if matters(arm, arm.gil_wait_p99_us)):
        yield Note("gil-wait", f"In {named}, waiting for the GIL adds over 5% to the p99.")
    late = (a for a in report.arms if matters(a, a.launch_delay_p99_us - (a.gil_wait_p99_us or 0)))
    if named := titles(late):
        yield Note("host-late", f"In {named}, the host was late with requests. Is it busy?")


@dataclass(frozen=True)
class Gate:
    """Whether an arm holds to the thresholds under every load, with its whole interval."""

    arm: str
    max_p99_ratio: float | None
    min_throughput_ratio: float | None
    passed: bool
    reason: str


def gate(
    report: Report, name: str, max_p99_ratio: float | None, min_throughput_ratio: float | None
) -> Gate:
    arms = [arm for arm in report.arms if arm.name == name]
    findings: list[tuple[bool, str]] = []
    if max_p99_ratio is not None and arms:
        findings.append(_hold_p99(arms, max_p99_ratio))
    if min_throughput_ratio is not None and arms:
        findings.append(_hold_throughput(arms, min_throughput_ratio))
    for left in report.left_out:
        if left.name in (name, None):
            what = left.load or "the arm"
            findings.append((False, f"inconclusive, as {what} was left out: {left.reason}"))
    findings = findings or [(False, "inconclusive, as this run has no such arm")]
    passed = all(holds for holds, _ in findings)
    reason = "; ".join(text for holds, text in findings if holds == passed)
    return Gate(name, max_p99_ratio, min_throughput_ratio, passed, reason)


def _hold_p99(arms: Sequence[ArmResult], limit: float) -> tuple[bool, str]:
    worst = max(arms, key=lambda arm: (arm.p99_ratio_interval or (0, float("inf")))[1])
    if worst.p99_ratio_interval is None:
        too_few = worst.samples < stats.FEWEST_FOR_P99 and not worst.overloaded
        cause = _too_few(worst.samples) if too_few else "requests overload the device"
        return False, f"inconclusive under {worst.load}: {cause}"
    low, high = worst.p99_ratio_interval
    figure = f"the p99 ratio under {worst.load} is {worst.p99_ratio:.3f} ({low:.3f} to {high:.3f})"
    if high <= limit:
        return True, f"{figure}, within {limit:g}"
    return False, f"{figure}, above {limit:g}" if low > limit else _straddles(figure, limit)


def _hold_throughput(arms: Sequence[ArmResult], limit: float) -> tuple[bool, str]:
    worst = min(arms, key=lambda arm: arm.background_throughput_ratio_interval[0])
    ratio, (low, high) = (
        worst.background_throughput_ratio,
        worst.background_throughput_ratio_interval,
    )
    figure = f"the throughput ratio under {worst.load} is {ratio:.3f} ({low:.3f} to {high:.3f})"
    if high < limit:
        return False, f"{figure}, below {limit:g}"
    if unsteady := [arm for arm in arms if arm.p99_ratio_interval is None]:
        return _hold_p99(unsteady, limit)  # a starved or barely loaded arm costs the batch nothing
    return (
        (True, f"{figure}, at least {limit:g}")
        if low >= limit
        else (False, _straddles(figure, limit))
    )


def _straddles(figure: str, limit: float) -> str:
    return f"inconclusive: {figure}, so {limit:g} is within noise"
