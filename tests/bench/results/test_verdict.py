"""Verdicts, notes and gates, from traces that are written down here."""

import dataclasses
import itertools
import random
from types import SimpleNamespace

import pytest

from gpustream.bench.arms import Arm
from gpustream.bench.measuring.players import Trace
from gpustream.bench.measuring.summary import summarize
from gpustream.bench.results import verdict
from gpustream.bench.results.gates import Objective, gate
from gpustream.bench.results.report import HOST_TIME_ONLY, LeftOut, ReportData
from gpustream.bench.traffic.schedule import Window

MS = 1_000_000
# A gate's `passed` and `inconclusive`.
MET, MISSED, UNSURE = (True, False), (False, False), (False, True)
TRAFFIC = {"rate_per_s": 100, "duration_s": 10}


def noisy(seed):
    generator = random.Random(seed)
    return lambda: 1 + generator.expovariate(2)


def arms(load="compute", samples=1000, step_ms=1.25, late_ms=0, gil_ms=0, level=-1, **latencies):
    """Requests come every 10 ms and take 1 ms unless given by arm. A step alone takes 1 ms."""
    window = Window([10 * MS * index for index in range(samples)], 10 * MS * samples)
    urgent, background = (SimpleNamespace(priority=p, sm_count=1) for p in (level, 0))

    def steps(ms):
        return list(range(-MS, window.length_ns + 2 * MS, round(ms * MS)))

    traces = {Arm("background", None, background): [Trace(steps_ns=steps(1))]}
    for name, ms in {"alone": 1, "equal": 1, "priority": 1, **latencies}.items():
        finishes = [t + round(MS * (ms() if callable(ms) else ms)) for t in window.arrivals_ns]
        trace = Trace(finishes, [late_ms * MS], steps(step_ms), [gil_ms * MS])
        traces[Arm(name, urgent, None if name == "alone" else background)] = [trace]
    return summarize(load, {arm: [(window, *each)] for arm, each in traces.items()})


def report(*loads, left_out=()):
    return ReportData(False, "", {}, {}, TRAFFIC, sum(map(tuple, loads), ()), left_out, ())


def test_a_whole_verdict():
    assert verdict.verdict(report(arms(equal=3, priority=1.5, partition=1.02))) == (
        "Priority helps: p99 is 1.50 times alone and the background keeps 80% of its throughput, "
        "against 3.00 times at equal priority; partition meets the aim of 1.05 times with 70%."
    )


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"equal": 2, "priority": 2}, "will not help you, as its difference from equal priority"),
        ({"equal": 2, "priority": 1.95}, "will not help you, as its difference from equal"),
        ({"equal": 2, "priority": 3}, "will not help you, as it is slower"),
        ({"equal": 1.03}, "will not help you, as the background hardly delays"),
        ({"equal": 10, "priority": 10}, "will not help you, as requests overload the device with"),
        ({"equal": 2, "priority": 2, "level": 0}, "will not help you while both devices have"),
        ({"equal": 10}, "against overload at equal priority"),
        ({"equal": noisy(1), "priority": noisy(2)}, "Inconclusive: the difference between"),
        ({"equal": 3, "samples": 499}, "Inconclusive: too few samples for a p99, 499 an arm"),
        ({"alone": 10}, "Inconclusive: requests overload the device even alone"),
        ({"equal": 3, "step_ms": 2}, "no arm is shown to meet the aim"),
    ],
)
def test_what_is_said_of_one_load(given, said):
    measured = report(arms(**given))
    assert said in verdict.verdict(measured)
    assert ("inconclusive" in verdict.verdict(measured).lower()) == ("Inconclusive" in said)


def test_host_time_gives_no_verdict_and_passes_no_gate():
    measured = report(arms(equal=3))
    assert gate(measured, "priority", Objective(1.05)).passed
    on_the_host = dataclasses.replace(measured, notes=(HOST_TIME_ONLY,))
    assert verdict.verdict(on_the_host).startswith("Inconclusive: only the host's time")
    found = gate(on_the_host, "priority", Objective(1000))
    assert (found.passed, found.inconclusive) == UNSURE


def test_an_arm_that_queues_too_much_for_the_run_has_no_interval_and_gives_no_verdict():
    bursts = itertools.cycle([15, 14, 13, 12, 11, 1, 1, 1, 1, 1]).__next__
    few, many = (report(arms(equal=bursts, samples=samples)) for samples in (500, 1000))
    assert verdict.verdict(few).startswith("Inconclusive: requests queue too much")
    assert [note.code for note in verdict.caveats(few)] == ["too-much-queueing"]
    found = gate(few, "equal", Objective(max_p99_ms=1000))
    assert (found.passed, found.inconclusive) == UNSURE
    assert verdict.verdict(many).startswith("Priority helps")


def test_the_verdict_speaks_of_the_users_objective():
    said = verdict.verdict(report(arms(equal=3, priority=2)), Objective(max_p99_ms=2.5))
    assert said.endswith("priority meets the objective of 2.5 ms.")


def test_several_loads_are_grouped_and_the_worst_is_named():
    loads = arms("a", equal=2), arms("b", equal=3), arms("copy", equal=4, priority=4)
    assert verdict.verdict(report(*loads)).startswith(
        "Priority helps under a and b, and will not help you under copy; at its worst, under copy, "
        "p99 is 4.00 times alone"
    )


@pytest.mark.parametrize(
    ("given", "codes"),
    [
        ({}, []),
        ({"samples": 100}, ["too-few-samples"]),
        ({"equal": 9.6}, ["overloaded"]),
        ({"equal": 9.4}, []),
        ({"late_ms": 0.06}, ["host-late"]),
        ({"late_ms": 0.06, "gil_ms": 0.06}, ["gil-wait"]),
    ],
)
def test_caveats(given, codes):
    assert [note.code for note in verdict.caveats(report(arms(**given)))] == codes


def test_a_step_longer_than_the_window_counts_in_part():
    window, device = Window([0], 100), SimpleNamespace(priority=0, sm_count=1)
    traces = {
        Arm("background", None, device): [Trace(steps_ns=[-50, 150])],
        Arm("alone", device, None): [Trace([1])],
        Arm("equal", device, device): [Trace([1], steps_ns=[-10, 790])],
    }
    played = {arm: [(window, *each)] for arm, each in traces.items()}
    assert summarize("own", played)[1].background_throughput_ratio == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("given", "limits", "outcome", "reason"),
    [
        ({"priority": 1.04}, (1.05, 0.7), MET, "is 1.040 (1.040 to 1.040), within 1.05; the thr"),
        ({"priority": 1.06}, (1.05, 0.7), MISSED, "above 1.05"),
        ({}, (1.05, 0.9), MISSED, "is 0.800 (0.800 to 0.800), below 0.9"),
        ({"alone": noisy(1), "priority": noisy(2)}, (1.05, None), UNSURE, "1.05 is within noise"),
        ({"priority": 2}, (None, None, 2.5), MET, "is 2.000 ms (2.000 to 2.000), within 2.5 ms"),
        ({"priority": 2}, (3, None, 1.5), MISSED, "is 2.000 ms (2.000 to 2.000), above 1.5 ms"),
        ({"priority": noisy(2)}, (None, None, 3.3), UNSURE, "3.3 ms is within noise"),
        ({"priority": 10}, (None, None, 100), UNSURE, "requests overload"),
        ({"samples": 499}, (100, None), UNSURE, "under compute: too few samples"),
        ({"samples": 499}, (None, 0.1), UNSURE, "under compute: too few samples"),
        ({"priority": 10}, (100, None), UNSURE, "under compute: requests overload"),
        ({"priority": 10}, (None, 0.1), UNSURE, "under compute: requests overload"),
    ],
)
def test_gates(given, limits, outcome, reason):
    found = gate(report(arms(**given)), "priority", Objective(*limits))
    assert (found.passed, found.inconclusive) == outcome
    assert reason in found.reason


def test_a_limit_that_is_surely_missed_is_conclusive_whatever_the_others_show():
    measured = report(arms(alone=noisy(1), priority=noisy(2)))
    assert gate(measured, "priority", Objective(1.05)).inconclusive
    assert not gate(measured, "priority", Objective(1.05, 0.9)).inconclusive


def test_a_gate_takes_the_worst_load_for_each_threshold():
    both = report(arms("a", priority=2), arms("b", step_ms=2), arms("c"))
    assert gate(both, "priority", Objective(1.5, 0.6)).reason == (
        "the p99 ratio under a is 2.000 (2.000 to 2.000), above 1.5; "
        "the throughput ratio under b is 0.500 (0.500 to 0.500), below 0.6"
    )


def test_a_gate_fails_on_what_did_not_run():
    assert not gate(report(arms()), "level-2", Objective(100)).passed
    partial = report(arms(), left_out=(LeftOut(None, "copy", "no room"),))
    found = gate(partial, "priority", Objective(100))
    assert (found.passed, found.reason) == (False, "inconclusive, as copy was left out: no room")
