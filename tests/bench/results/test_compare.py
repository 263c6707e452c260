"""`bench -o`, `compare`, and what `bench --torch` refuses."""

import dataclasses
import json
from pathlib import Path

import pytest

import gpustream
from gpustream.bench.results import saved
from gpustream.bench.results.comparison import compare

FIRST_RELEASE = Path(__file__).parents[2] / "data" / "results" / "first-release.json"
BRIEF = ("bench", "--simulate", "t4", "--duration", 0.05)


def with_latencies(scale, count=1000):
    """The first release's sample as a later one would save it, with every latency scaled."""
    first = saved.load(FIRST_RELEASE)
    latencies = tuple(scale * (1000.0 + 37 * index % 100) for index in range(count))
    figures = {"p99_us": scale * 1098.0, "p99_us_interval": (scale * 1090.0, scale * 1099.0)}
    arms = tuple(
        dataclasses.replace(arm, samples=count, latencies_us=latencies, **figures)
        for arm in first.report.arms
    )
    return dataclasses.replace(first, report=dataclasses.replace(first.report, arms=arms))


def test_a_saved_report_opens_whole(sim_runtime, tmp_path):
    report = gpustream.bench.run(sim_runtime, duration_s=0.05)
    saved.save(report, {"urgent": None}, tmp_path / "a.json")
    assert vars(saved.load(tmp_path / "a.json").report) == vars(report)


def test_the_first_releases_json_opens_whole(cli):
    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items())
        if isinstance(old, list):
            return all(holds(*pair) for pair in zip(new, old, strict=True))
        return new == old

    compared = json.loads(cli("compare", FIRST_RELEASE, FIRST_RELEASE, "--json").stdout)
    assert holds({"format_version": 1, **compared["a"]}, json.loads(FIRST_RELEASE.read_text()))
    assert compared["differences"] == []
    assert {arm["p99_ratio_change"] for arm in compared["arms"][1:]} == {"within noise"}


def test_what_differs_in_the_set_up_is_listed(cli, tmp_path):
    printed = cli(*BRIEF, "--pace-depth", 4, "--json", "-o", tmp_path / "b.json").stdout
    assert "latencies_us" not in printed
    outcome = cli("compare", FIRST_RELEASE, tmp_path / "b.json")
    lines = [" ".join(line.split()) for line in outcome.stdout.splitlines()]
    assert outcome.code == 0
    assert "SIMULATED" in lines[0]
    assert {"gpu.sm_count 132 40", "traffic.duration_s 3.0 0.05"} < set(lines)
    assert {"pace_depth in paced 2 4", "urgent_sm_count in partition 32 8"} < set(lines)
    assert not any(line.startswith("traffic.seed") for line in lines)


@pytest.mark.parametrize("count", [1000, 900], ids=["paired", "other arrivals"])
@pytest.mark.parametrize(("scale", "change"), [(1, "within noise"), (2, "higher"), (0.5, "lower")])
def test_a_change_in_the_p99_comes_with_an_interval(scale, change, count):
    a, b = with_latencies(1), with_latencies(scale, count)
    b = dataclasses.replace(b, report=dataclasses.replace(b.report, arms=b.report.arms[:1]))
    both, only_a = compare(a, b).pairs[:2]
    low, high = both.p99_b_over_a_interval
    assert 0.99 * scale < low <= both.p99_b_over_a == scale <= high < 1.01 * scale
    assert (both.p99_change, only_a.b, only_a.p99_change) == (change, None, None)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("{", "", "is not JSON"),
        ('"arms"', '"legs"', "has no arms"),
        ('"format_version": 1', '"format_version": 2', "upgrade gpustream"),
        ('"p50_us"', '"p51_us"', "arms[0].p50_us is missing"),
        ('"p50_us": 1000.0', '"p50_us": NaN', "arms[0].p50_us cannot be nan"),
        ('"samples": 585', '"samples": "many"', "arms[0].samples cannot be 'many'"),
        ('"samples": 585', '"samples": 585, "latencies_us": [1]', "585 samples and 1 latencies"),
        ('"p99_ratio": 1.0', '"p99_ratio": 0', "not above 0"),
    ],
)
def test_a_damaged_result_names_its_fault(cli, tmp_path, old, new, cause):
    (tmp_path / "b.json").write_text(FIRST_RELEASE.read_text().replace(old, new, 1))
    outcome = cli("compare", FIRST_RELEASE, tmp_path / "b.json")
    assert (outcome.code, outcome.stdout) == (2, "")
    assert cause in outcome.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("-o", "nowhere/a.json"), "no folder nowhere"),
        (("-o", "a.png", "--plot", "./a.png"), "-o and --plot both name"),
        (("--torch",), "cannot run on the simulator"),
        (("--torch", "--cupy"), "gives both workloads"),
        (("--torch", "--tune"), "choose it with --load"),
        (("--load", "bert-graph"), "add --torch"),
        (("--arm", "peer"), "only --torch has one"),
    ],
)
def test_what_is_refused_before_the_run(cli, arguments, cause):
    outcome = cli(*BRIEF, *arguments)
    assert (outcome.code, outcome.stdout) == (2, "")
    assert cause in outcome.stderr
