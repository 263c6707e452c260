"""What the figures allow one to say: the verdict and the caveats.

The verdict compares the priority arm with the equal arm. Priority helps if its p99 is over 5%
better and the difference is beyond noise. It will not help if the interval rules such a gain out,
or if there is no delay to remove. The run is inconclusive if the interval allows both answers.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpustream.bench.results import stats
from gpustream.bench.results.arm_result import ArmResult
from gpustream.bench.results.gates import AIM, ONLY_HOST_TIME, Objective, gate, too_few
from gpustream.bench.results.report import HOST_TIME_ONLY, Note, ReportData, has_note

_Arms = Mapping[str, ArmResult]  # those of one load

# A smaller change in a p99 is not worth acting on, however certain it is.
_MARGIN = 1.05
_LEVERS = ("priority", "paced", "partition", "peer")


class _Effect(enum.Enum):
    """What priority does under one load, and the clause that says why."""

    HELPS = ""
    NOTHING_TO_FIX = "the background hardly delays requests even at equal priority"
    NO_GAIN = "its difference from equal priority is within noise or under 5%"
    HURTS = "it is slower than equal priority"
    STILL_OVERLOADED = "requests overload the device with it as well"
    WITHIN_NOISE = "the difference between priority and equal is within noise; run for longer"
    TOO_SHORT = "requests queue too much for so short a run; run for longer"
    OVERLOADED_ALONE = "requests overload the device even alone; lower the rate"
    ARM_FAILED = "the priority arm or the equal arm failed"


_UNDECIDED = (_Effect.WITHIN_NOISE, _Effect.TOO_SHORT, _Effect.OVERLOADED_ALONE, _Effect.ARM_FAILED)


def concluded(report: ReportData, arm: str, objective: Objective | None) -> ReportData:
    """`report` with its verdict and caveats and, given an objective, whether `arm` meets it."""
    return dataclasses.replace(
        report,
        verdict=verdict(report, objective),
        notes=(*report.notes, *caveats(report)),
        gate=gate(report, arm, objective) if objective else None,
    )


def verdict(report: ReportData, objective: Objective | None = None) -> str:
    """Whether priority helps, and which arms meet the objective or else the aim, in a sentence."""
    if cause := why_nothing_can_be_said(report):
        return sentence(report, f"inconclusive: {cause}")
    loads = report.loads
    if not any(map(_can_be_compared, loads.values())):
        effect = f"inconclusive: {_Effect.ARM_FAILED.value}"
    elif len(loads) == 1:
        effect = _about_one_load(*loads.values())
    else:
        effect = _about_several_loads(loads)
    return sentence(report, f"{effect}; {_about_the_aim(report, objective)}")


def why_nothing_can_be_said(report: ReportData) -> str | None:
    alone = [arms["alone"] for arms in report.loads.values()]
    if has_note(report, HOST_TIME_ONLY):
        return ONLY_HOST_TIME
    if all(arm.overloaded for arm in alone):
        return _Effect.OVERLOADED_ALONE.value
    if alone[0].samples < stats.FEWEST_FOR_P99:
        return too_few(alone[0].samples)
    return None if any(arm.p99_us_interval for arm in alone) else _Effect.TOO_SHORT.value


def sentence(report: ReportData, text: str) -> str:
    text = f"on the simulated GPU, {text}" if report.simulated else text
    return f"{text[0].upper()}{text[1:]}."


def _can_be_compared(arms: _Arms) -> bool:
    return "equal" in arms and "priority" in arms


def _effect(arms: _Arms) -> _Effect:
    if not _can_be_compared(arms):
        return _Effect.ARM_FAILED
    equal, priority = arms["equal"], arms["priority"]
    if arms["alone"].overloaded:
        return _Effect.OVERLOADED_ALONE
    if priority.overloaded:
        return _Effect.STILL_OVERLOADED
    if not (priority.p99_ratio_interval and (equal.p99_ratio_interval or equal.overloaded)):
        return _Effect.TOO_SHORT
    if not equal.p99_ratio_interval:
        return _Effect.HELPS if equal.p99_us > _MARGIN * priority.p99_us else _Effect.WITHIN_NOISE
    if equal.p99_ratio_interval[1] <= _MARGIN:
        return _Effect.NOTHING_TO_FIX
    worth = equal.independent_samples, priority.independent_samples
    interval = stats.p99_ratio_interval(equal.latencies_us, priority.latencies_us, worth)
    assert interval
    low, high = interval
    if low > 1 and equal.p99_us > _MARGIN * priority.p99_us:
        return _Effect.HELPS
    if high < 1 / _MARGIN:
        return _Effect.HURTS
    return _Effect.NO_GAIN if high <= _MARGIN or low > 1 else _Effect.WITHIN_NOISE


def outcome(arm: ArmResult) -> str:
    return (
        f"p99 is {arm.p99_ratio:.2f} times alone and the background keeps "
        f"{arm.background_throughput_ratio:.0%} of its throughput"
    )


def _about_one_load(arms: _Arms) -> str:
    equal, priority = arms["equal"], arms["priority"]
    if priority.urgent_priority == priority.background_priority:
        return f"priority will not help you while both devices have the same: {outcome(priority)}"
    if (effect := _effect(arms)) in _UNDECIDED:
        return f"inconclusive: {effect.value}"
    if effect is not _Effect.HELPS:
        return f"priority will not help you, as {effect.value}: {outcome(priority)}"
    without = "overload" if equal.overloaded else f"{equal.p99_ratio:.2f} times"
    return f"priority helps: {outcome(priority)}, against {without} at equal priority"


def _about_several_loads(loads: Mapping[str, _Arms]) -> str:
    effects = {load: _effect(arms) for load, arms in loads.items()}
    helped = [load for load, effect in effects.items() if effect is _Effect.HELPS]
    undecided = [load for load, effect in effects.items() if effect in _UNDECIDED]
    rest = [load for load in loads if load not in helped + undecided]
    groups = (("helps", helped), ("will not help you", rest), ("is inconclusive", undecided))
    clauses = ", and ".join(f"{says} under {listed(names)}" for says, names in groups if names)
    measured = [arms["priority"] for arms in loads.values() if "priority" in arms]
    worst = max(measured, key=lambda arm: arm.p99_ratio)
    return f"priority {clauses}; at its worst, under {worst.load}, {outcome(worst)}"


def _about_the_aim(report: ReportData, objective: Objective | None) -> str:
    aim = f"the objective of {objective}" if objective else f"the aim of {AIM}"
    aim += " under every load" if len(report.loads) > 1 else ""
    gates = [gate(report, name, objective or AIM) for name in _LEVERS]
    if meeting := [each.arm for each in gates if each.passed]:
        return f"{listed(meeting)} meet{'s' if len(meeting) == 1 else ''} {aim}"
    return f"no arm is shown to meet {aim}"


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def caveats(report: ReportData) -> Iterator[Note]:
    """What a reader of the figures could otherwise miss."""

    def titles(arms: Iterable[ArmResult]) -> str:
        named = [f"{a.name} ({a.load})" if len(report.loads) > 1 else a.name for a in arms]
        return listed(named) if named else ""

    def matters(arm: ArmResult, delay_us: float | None) -> bool:
        return (delay_us or 0) > (_MARGIN - 1) * report.loads[arm.load]["alone"].p99_us

    if (samples := report.arms[0].samples) < stats.FEWEST_FOR_P99:
        # The advice has a margin of a fifth, as the count of Poisson arrivals varies.
        enough_s = math.ceil(1.2 * stats.FEWEST_FOR_P99 / report.traffic["rate_per_s"])
        message = f"There are {too_few(samples)}. At this rate, that is {enough_s:,} s of traffic."
        yield Note("too-few-samples", message)
    elif queued := [arm for arm in report.arms if not (arm.overloaded or arm.p99_us_interval)]:
        fewest = max(1, min(arm.independent_samples or 0 for arm in queued))
        enough_s = math.ceil(1.2 * stats.FEWEST_INDEPENDENT / fewest * report.traffic["duration_s"])
        yield Note(
            "too-much-queueing",
            f"In {titles(queued)}, the p99 rests on a few long queues, so it has no interval. "
            f"That takes about {enough_s:,} s of traffic.",
        )
    if named := titles(arm for arm in report.arms if arm.overloaded):
        yield Note(
            "overloaded",
            f"Overload in {named}: for all or part of the run, requests came as fast as they were "
            "served or faster. Their latencies show how long that lasted, and no more.",
        )
    if named := titles(arm for arm in report.arms if matters(arm, arm.gil_wait_p99_us)):
        yield Note("gil-wait", f"In {named}, waiting for the GIL adds over 5% to the p99.")
    late = (a for a in report.arms if matters(a, a.launch_delay_p99_us - (a.gil_wait_p99_us or 0)))
    if named := titles(late):
        yield Note("host-late", f"In {named}, the host was late with requests. Is it busy?")
