"""An arm that fails under supervision costs only itself. The loads are the simulator's."""

import dataclasses
import json

import pytest

from gpustream import Slice
from gpustream.bench.measuring.experiment import Experiment
from gpustream.bench.measuring.journal import Journal
from gpustream.bench.measuring.runner import measure
from gpustream.bench.plot import save_plot
from gpustream.bench.plot.goal import Goal
from gpustream.bench.results import saved, verdict
from gpustream.bench.results.gates import Objective
from gpustream.bench.results.report import LeftOut
from support import run_python

ARMS = ["alone", "equal", "priority", "inverted", "paced", "partition"]
LOADS = ["compute-100us", "compute-20us"]
# A process of its own, since the supervisor forks and so must not have started a driver.
PROGRAM = """
    import os, sys, time
    import gpustream
    from gpustream.bench.measuring import experiment, players, runner, supervisor
    from gpustream.bench.results import saved

    path, how, failing_arm, *failing_loads = sys.argv[1:]
    experiment.LOADS = ("compute-100us", "compute-20us")
    supervisor._LONGEST_TURN_S = 3 if how == "hang" else 90
    play = players.NativePlayer.play

    def measure(journal):
        slices = [gpustream.Slice("8MiB", priority=-1), gpustream.Slice("8MiB")]
        runtime = gpustream.Runtime(slices, simulate="t4")

        def play_or_fail(player, arm, window):
            load = journal.turn[0]
            print(load, flush=True)
            if arm.name == failing_arm and load in failing_loads and window != runner._WARM_UP:
                if how == "raise":
                    raise gpustream.OutOfMemoryError("no room.\\nAdvice.")
                if how == "fault":
                    runtime.simulator.raise_sticky_error()
                if how == "crash":
                    os.kill(os.getpid(), 9)
                if how == "hang":
                    time.sleep(100)
            return play(player, arm, window)

        players.NativePlayer.play = play_or_fail
        options = dict(sweep=True, arrivals="uniform", duration_s=0.02)
        return runner.measure(runtime, experiment.Experiment(**options), journal=journal)

    report, has_failed = supervisor.supervise(measure, lambda it: print(it.title, file=sys.stderr))
    saved.save(report, {}, path)
    sys.exit(7 * has_failed)
"""


def names(report):
    return {load: [name for name in arms if name in ARMS] for load, arms in report.loads.items()}


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("raise", "no room"),
        ("fault", "CUDA_ERROR_ILLEGAL_ADDRESS"),
        ("crash", "ended with signal 9"),
        ("hang", "did not finish in 3 s"),
    ],
)
def test_the_other_arms_are_measured_and_saved(tmp_path, how, reason):
    done = run_python(PROGRAM, path := tmp_path / "result.json", how, "partition", LOADS[1])
    assert done.returncode == 7, done.stderr
    assert "partition under compute-20us" in done.stderr
    played = done.stdout.split()
    assert played == sorted(played, key=LOADS.index)  # a finished load is not played again
    assert json.loads(path.read_text())["format_version"] == 1
    report = saved.load(path).report
    assert names(report) == {LOADS[0]: ARMS, LOADS[1]: ARMS[:-1]}
    (left,) = report.left_out
    assert (left.name, left.load) == ("partition", LOADS[1])
    assert reason in left.reason


def test_a_run_without_a_failure_reports_none(tmp_path):
    done = run_python(PROGRAM, path := tmp_path / "result.json", "raise", "partition")
    assert (done.returncode, done.stderr) == (0, "")
    assert names(saved.load(path).report) == dict.fromkeys(LOADS, ARMS)


@pytest.mark.parametrize("baseline", ["alone", "background"])
def test_a_failed_baseline_costs_its_load(tmp_path, baseline):
    done = run_python(PROGRAM, path := tmp_path / "result.json", "raise", baseline, LOADS[0])
    assert done.returncode == 7, done.stderr
    report = saved.load(path).report
    assert names(report) == {LOADS[1]: ARMS}
    assert report.left_out == (LeftOut(None, LOADS[0], f"in its {baseline} arm, no room"),)


def test_it_is_an_error_if_no_load_is_left(tmp_path):
    done = run_python(PROGRAM, tmp_path / "result.json", "raise", "alone", *LOADS)
    assert "no load could be measured. compute-20us: in its alone arm, no room" in done.stderr
    assert done.returncode == 1


@pytest.mark.parametrize("arm", ["priority", "equal"])
def test_no_verdict_gate_or_plot_vouches_for_a_failed_arm(open_simulated, tmp_path, arm):
    runtime = open_simulated([Slice("8MiB", priority=-1), Slice("8MiB")], simulate="t4")
    objective = Objective(max_p99_ratio=1000)

    def under(load, *failures):
        experiment = Experiment(load=load, arrivals="uniform", duration_s=3)
        return measure(runtime, experiment, arm, objective, Journal(failures=failures))

    whole, without = under(LOADS[0]), under(LOADS[1], LeftOut(arm, LOADS[1], "it broke"))
    assert whole.gate.passed
    assert "inconclusive: the priority arm or the equal arm failed" in without.verdict
    both = dataclasses.replace(without, arms=whole.arms + without.arms)
    both = verdict.concluded(both, arm, objective)
    assert "inconclusive" not in whole.verdict.lower()
    assert f"is inconclusive under {LOADS[1]}" in both.verdict
    assert (both.gate.passed, both.gate.inconclusive) == (False, True)
    assert f"{arm} under {LOADS[1]} was left out: it broke" in both.gate.reason
    save_plot(both, tmp_path / "plot.png")

    perfect = {"p99_ratio_interval": (1, 1), "background_throughput_ratio_interval": (1, 1)}
    arms = tuple(dataclasses.replace(each, **perfect) for each in both.arms)
    meeting = Goal(dataclasses.replace(both, arms=arms, gate=None)).outcome()
    assert "paced" in meeting
    assert arm not in meeting
