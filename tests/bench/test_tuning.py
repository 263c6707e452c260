"""The search on figures that are written down here, and whole tunings on the simulator's model."""

import json
import math
import random
import shutil
import weakref
from pathlib import Path

import pytest

import gpustream
from gpustream import Slice
from gpustream.bench import ArmResult
from gpustream.bench.arms import Setting
from gpustream.bench.measuring import runner
from gpustream.bench.measuring.experiment import Experiment
from gpustream.bench.results.gates import Objective
from gpustream.bench.traffic import schedule
from gpustream.bench.tuning.search import PACE_DEPTHS, Search, all_settings
from gpustream.bench.tuning.trials import tune
from gpustream.loading import read_config
from support import fresh_host, leaks

SETTINGS = all_settings(range(8, 128, 8), PACE_DEPTHS, has_levels=True)
EXAMPLE = Path(__file__).parents[2] / "examples" / "serve-and-batch.pbtxt"
# Just enough requests for a verdict, under a load that is cheap to simulate.
TUNE = ("bench", "--tune", "--simulate", "t4", "--load", "compute-2ms")
TUNE += ("--arrivals", "uniform", "--rate", 500, "--duration", 1)


def result(setting, ratio, kept):
    figures = (1000, 1, 1000 * ratio, 1, ratio, (ratio, ratio), kept, (kept, kept), False, 0, 0)
    return ArmResult(setting.name, "own", *figures, None, None, -1, 1, 0, 1, ())


def random_card(seed):
    """Requests are slowed by too few SMs, by the background's thread groups, and by its queue."""
    draw = random.Random(seed).uniform
    width, groups, queue, idling = draw(8, 100), draw(0, 1), draw(0, 0.1), draw(0, 0.3)

    def measure(setting):
        depth = setting.pace_depth or 16
        delay = max(0, width / setting.sms - 1) if setting.sms else groups / 2**setting.has_priority
        kept = (1 - (setting.sms or 0) / 132) * (1 - idling / depth)
        return result(setting, 1 + delay + queue * math.log2(depth), kept)

    return measure


def test_the_search_finds_what_trying_everything_would_in_a_quarter_of_the_runs():
    kinds = set()
    for seed in range(40):
        measure = random_card(seed)
        passing = [arm for arm in map(measure, SETTINGS) if arm.p99_ratio <= 1.15]
        search = Search(SETTINGS, Objective(1.15), measure, measure)
        winner = search.find_winner()
        best = max(arm.background_throughput_ratio for arm in passing)
        assert measure(winner).background_throughput_ratio >= 0.98 * best
        assert 2 + len(search.tried) + 3 <= (2 + len(SETTINGS) + 3) / 4
        kinds.add((bool(winner.sms), bool(winner.pace_depth)))
    assert len(kinds) == 4


def test_a_winner_that_fails_on_fresh_traffic_gives_way_to_the_next():
    def measure(setting):
        kept = 0.5 if setting.sms else 0.9 - 0.1 / (setting.pace_depth or math.inf)
        return result(setting, 1 if setting.has_priority else 2, kept)

    def confirm(setting):
        return measure(setting) if setting.pace_depth else result(setting, 2, 0.9)

    search = Search(SETTINGS, Objective(1.05), measure, confirm)
    assert search.find_winner() == Setting(pace_depth=8)
    assert not search.passed(Setting())

    hopeless = Search(SETTINGS, Objective(1.05), measure, lambda each: result(each, 2, 0.9))
    assert (hopeless.find_winner(), len(hopeless.retried)) == (None, 3)
    assert not hopeless.passed(hopeless.closest())


def test_the_frontier_is_what_nothing_beats_on_both_counts():
    figures = {8: (2, 0.9), 16: (1.5, 0.8), 24: (1.5, 0.7), 32: (1, 0.6), 40: (2.5, 0.85)}
    search = Search(SETTINGS, Objective(1.4, 0.75), None, None)
    search.tried = {Setting(sms=n): result(Setting(sms=n), *both) for n, both in figures.items()}
    assert [each.sms for each in search.tried if search.is_on_frontier(each)] == [8, 16, 32]
    assert search.closest().sms == 16


@pytest.mark.filterwarnings("default:Slices cannot express")
def test_the_winner_is_written_and_the_file_passes_the_same_test(cli, tmp_path):
    path = tmp_path / "tuned.toml"
    outcome = cli(*TUNE, EXAMPLE, "--write", path, "--json")
    assert "cannot express allow_soft_placement" in outcome.stderr
    report = json.loads(outcome.stdout)
    tuning = report["tuning"]
    assert (outcome.code, tuning["chosen"], report["gate"]["passed"]) == (0, "partition-10", True)
    assert tuning["runs"] == len(tuning["trials"]) + 5 <= tuning["settings"] / 4
    assert [arm["name"] for arm in report["arms"]] == ["alone", "partition-10"]
    written, original = (gpustream.plan(each, "t4").devices for each in (path, EXAMPLE))
    assert [(device.priority, device.sms) for device in written] == [(-1, 10), (0, None)]
    assert [d.memory_limit_bytes for d in written] == [d.memory_limit_bytes for d in original]
    assert path.read_text().startswith("# From gpustream bench --tune. On the simulated GPU")
    assert cli("bench", path, *TUNE[2:], "--arm", "partition", "--max-p99-ms", 1).code == 0


def test_a_files_sm_counts_are_replaced_and_a_pacing_depth_is_written(cli, tmp_path):
    path = tmp_path / "tuned.toml"
    path.write_text('[[slice]]\nname = "batch"\n[[slice]]\nname = "api"\npriority = -2\nsms = 20\n')
    options = ("--simulate", "h100-80gb", "--load", "compute-2ms", "--duration", 3)
    source = shutil.copy(path, tmp_path / "source.toml")
    outcome = cli("bench", source, "--tune", *options, "--max-p99-ratio", 2, "--write", path)
    read = read_config(path)
    assert [(s.name, s.priority, s.sms) for s in read.slices] == [
        ("batch", 0, None),
        ("api", -2, None),
    ]
    assert f"pacing at depth {read.pace_depth}" in " ".join(outcome.stdout.split())
    again = json.loads(cli("bench", path, "--simulate", "t4", "--duration", 0.02, "--json").stdout)
    assert [arm["pace_depth"] for arm in again["arms"] if arm["name"] == "paced"] == [1]


def test_a_low_background_stays_behind_the_default_in_the_written_file(cli, tmp_path):
    source, path = tmp_path / "source.toml", tmp_path / "tuned.toml"
    source.write_text('[[slice]]\npriority = "high"\n[[slice]]\n[[slice]]\npriority = "low"\n')
    options = ("--simulate", "h100-80gb", "--load", "compute-2ms", "--duration", 3)
    assert cli("bench", source, "--tune", *options, "--max-p99-ratio", 2, "--write", path).code == 0
    assert [device.priority for device in gpustream.plan(path, "h100-80gb").devices] == [-5, -1, 0]


def test_with_no_winner_the_closest_is_named_and_the_file_is_left(cli, tmp_path):
    (path := tmp_path / "tuned.toml").write_text("[[slice]]")
    outcome = cli(*TUNE, "--min-throughput-ratio", 0.9, "--write", path)
    said = " ".join(outcome.stdout.split())
    assert (outcome.code, path.read_text()) == (1, "[[slice]]")
    assert "nothing is shown to meet the objective of 1.05 times with 90%; the closest is" in said
    assert "partition-10 * 1.000 1.00 (1.00-1.00) 75% -" in said
    assert "was not written" in outcome.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--tune", "--sweep"), "leave out --sweep"),
        (("--tune", "--arm", "paced"), "leave out --arm"),
        (("--tune", "--sms", "urgent=8"), "leave out --sms"),
        (("--write", "out.toml"), "add --tune"),
        (("--tune", "--write", "nowhere/out.toml"), "no folder nowhere"),
        (("--tune", "--write", "-"), "the name of a file"),
        (("--tune", "--write", "out.toml", "one.toml"), "add a device"),
        (("--tune", "--arrivals", "early.txt", "--duration", 9), "halves has no request"),
    ],
)
def test_bad_calls(cli, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    Path("one.toml").write_text("[[slice]]\n")
    Path("early.txt").write_text("0\n0.5\n")
    outcome = cli("bench", "--simulate", "t4", *arguments)
    assert (outcome.code, outcome.stdout) == (2, "")
    assert cause in outcome.stderr


@pytest.mark.parametrize("arrivals", ["poisson", "uniform"])
def test_each_confirmation_has_traffic_of_its_own(arrivals):
    made = schedule.Traffic(arrivals, 200, 1, 0)
    assert len({tuple(made.windows(fresh)[0].arrivals_ns) for fresh in range(4)}) == 4


def test_a_files_second_half_is_kept_for_the_confirmation(tmp_path):
    (path := tmp_path / "times.txt").write_text("0\n0.25\n2.5\n3.75\n")
    made = schedule.Traffic(path, None, 4, 0)
    made.hold_back_half()
    halves = [[window.arrivals_ns for window in made.windows(fresh)] for fresh in (0, 1)]
    assert halves == [[[0, 250_000_000], []], [[500_000_000], [750_000_000]]]


def test_slow_requests_lengthen_the_default_traffic_alone():
    default, given = (
        schedule.Traffic("poisson", 20, None, 0),
        schedule.Traffic("poisson", 20, 12, 0),
    )
    for each in (default, given):
        each.lengthen_to(700)
    assert (default.duration_s, given.duration_s) == (35, 12)


def test_a_driver_without_partitions_leaves_the_other_settings(open_simulated):
    host = fresh_host("t4", driver_version=12040)
    runtime = open_simulated([Slice("8MiB"), Slice("8MiB")], simulate=host)
    experiment = Experiment(load="compute-2ms", arrivals="uniform", rate=250, duration_s=2)
    report = tune(runtime, experiment, Objective(max_p99_ms=5))
    assert (report.gate.passed, report.arms[1].urgent_priority) == (True, -5)
    assert ["12.5" in left.reason for left in report.left_out] == [True]
    runtime.close()
    assert leaks(host) == {}


@pytest.mark.usefixtures("no_libraries")
def test_own_work_is_set_up_for_each_trial_and_host_time_picks_no_winner(sim_runtime, monkeypatch):
    monkeypatch.setattr(runner, "_WARM_UP", schedule.Window([0], 1))
    steps, sm_counts = weakref.WeakSet(), set()

    def work(device):
        assert len(steps) <= 3  # those of the first trial and its baselines
        buffer = device.allocate(16)
        sm_counts.add(device.sm_count)
        steps.add(step := lambda: buffer.fill(1))
        return step

    experiment = Experiment(urgent=work, background=work, arrivals="uniform", duration_s=0.01)
    report = tune(sim_runtime, experiment, Objective(1000))
    assert len(sm_counts) > 4
    assert not any("still" in left.reason for left in report.left_out)
    assert "inconclusive: only the host's time was measured" in report.verdict
    assert report.gate.inconclusive
    assert not any(trial.passed for trial in (report.gate, *report.tuning.trials))
    assert [device.memory_stats()["in_use_bytes"] for device in sim_runtime] == [0, 0]
