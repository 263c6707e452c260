import dataclasses
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import gpustream

EXAMPLE = Path(__file__).parents[2] / "examples" / "serve-and-batch.pbtxt"
SIMULATED = ("bench", "--simulate", "t4")
BRIEF = (*SIMULATED, "--duration", 0.05)
CONCLUSIVE = (*SIMULATED, "--arrivals", "uniform", "--rate", 500, "--duration", 1)
WORK = """
print("loading")
number = 3

def fill(device):
    buffer = device.allocate(16)
    return lambda: buffer.fill(1)

def broken(device):
    return lambda: helper()

def helper():
    return 1 / 0

def greedy(device):
    device.allocate(1 << 40)
"""


@pytest.fixture
def work(tmp_path, monkeypatch, no_libraries):
    (tmp_path / "my_work.py").write_text(WORK)
    (tmp_path / "json.py").write_text(WORK)
    (tmp_path / "folder.png").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_work", None)


def test_the_table_says_what_was_measured_and_that_it_is_simulated(cli):
    outcome = cli(*BRIEF, EXAMPLE, "--arrivals", "uniform", "--sms", "/GPU:0=8")
    lines = outcome.stdout.splitlines()
    assert (outcome.code, outcome.stderr) == (0, "")
    assert lines[0] == "SIMULATED: these figures are a model's, not a GPU's."
    assert lines[1].endswith("T4 (simulated), 40 SMs, CUDA 13.0 driver")
    assert lines[3].startswith("10 samples an arm: uniform arrivals, 200 a second for 0.05 s")
    row = next(" ".join(line.split()) for line in lines if line.startswith("partition"))
    assert row == "partition 8 : 32 SMs 1.000 1.000 1.000 1.00 (uncertain) 75%"
    assert lines[-1].startswith("On the simulated GPU, inconclusive: too few samples")


def test_the_json_keys_are_kept_for_good(cli):
    outcome = cli(*CONCLUSIVE, "--json", "--arm", "partition", "--max-p99-ratio", 1.05)
    report = json.loads(outcome.stdout)
    assert (outcome.code, report["simulated"], report["format_version"]) == (0, True, 1)
    assert report["arms"][-1] == {
        **{"name": "partition", "load": "compute-100us", "samples": 500},
        **{"p50_us": 1000, "p99_us": 1000, "max_us": 1000},
        **{"p99_ratio": 1, "p99_ratio_interval": [1, 1]},
        "background_throughput_ratio": pytest.approx(0.75),
        "background_throughput_ratio_interval": pytest.approx([0.75, 0.75]),
        **{"overloaded": False, "unfinished": 0, "launch_delay_p99_us": 0},
        **{"gil_wait_p50_us": None, "gil_wait_p99_us": None},
        **{"urgent_priority": -5, "urgent_sm_count": 8},
        **{"background_priority": 0, "background_sm_count": 32},
        **{"p99_us_interval": [1000, 1000], "independent_samples": 500, "pace_depth": None},
    }
    assert {key: " ".join(value) for key, value in report.items() if isinstance(value, dict)} == {
        "gpu": "name ordinal sm_count compute_capability driver_cuda_version",
        "devices": "urgent background",
        "traffic": "arrivals file rate_per_s duration_s seed repeats spread_over_s",
        "gate": "arm max_p99_ratio min_throughput_ratio passed reason max_p99_ms inconclusive",
    }
    assert report["verdict"].startswith("On the simulated GPU, priority helps")
    assert report["left_out"] == []


def test_a_gate_that_fails_or_is_inconclusive_exits_1(cli):
    failed = cli(*CONCLUSIVE, "--min-throughput-ratio", 0.99)
    assert failed.code == 1
    assert failed.stdout.splitlines()[-1].startswith("FAIL priority: the throughput ratio under")
    unsure = cli(*BRIEF, "--max-p99-ratio", 1000, "--json")
    assert (unsure.code, json.loads(unsure.stdout)["gate"]["inconclusive"]) == (1, True)


def test_the_seed_decides_the_traffic(cli):
    first, again, other = (cli(*BRIEF, "--seed", seed).stdout for seed in (1, 1, 2))
    assert first == again != other


def test_arrivals_from_a_file_whose_name_stays_text(cli, tmp_path):
    path = tmp_path / "[red]\x1b[2J.csv"
    path.write_text("time_ms\n0\n0\n0\n30\n")
    stdout = cli(*SIMULATED, "--arrivals", path).stdout
    assert "4 samples an arm" in stdout
    assert "[red]\\x1b[2J.csv arrivals" in stdout
    assert "no background 1.000 3.000 3.000" in " ".join(stdout.split())


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (("--arm", "pace"), 2, "paced"),
        (("--max-p99-ratio", "nan"), 2, "a ratio such as 1.05"),
        (("--min-throughput-ratio", 70), 2, "from 0 to 1"),
        (("--max-p99-ms", 0), 2, "a time above 0"),
        (("--arm", "level-9", "--sweep"), 2, "priority levels are -5 to 0"),
        (("--arm", "level-2"), 2, "only a sweep runs every level"),
        (("--arm", "alone", "--min-throughput-ratio", 0.5), 2, "has no background"),
        (("--load", "bandwith"), 2, "mean 'bandwidth'"),
        (("--load", "copy", "--background", "my_work:fill"), 2, "that or your own"),
        (("--load", "compute-wide", "--urgent", "my_work:fill"), 2, "only in its request"),
        (("--pace-depth", 0), 2, "from 1 to 1,024, not 0"),
        (("--rate", -1), 2, "the rate must be"),
        (("--plot", "out.gif"), 2, ".png, .svg or .pdf"),
        (("--plot", "nowhere/out.png"), 2, "no folder nowhere"),
        (("-", "--arrivals", "-"), 2, "both come from stdin"),
        (("missing.pbtxt",), 2, "missing.pbtxt"),
        (("--plot", "folder.png"), 2, "it names a folder"),
        (("--sms", "/GPU:0=400"), 1, "error: [sms-exceed-gpu] sms: The partitions take 400"),
        (("--cupy",), 2, "cannot run on the simulator"),
        (("--cupy", "--urgent", "a:b"), 2, "gives both workloads"),
        (("--urgent", "my_work"), 2, "module:function"),
        (("--urgent", "absent:fill"), 2, "No module named 'absent'"),
        (("--urgent", "other/my_work.py:fill"), 2, "no such file"),
        (("--urgent", "json.py:fill"), 2, "another module is called 'json'"),
        (("--urgent", "my_work:fil"), 2, "fill"),
        (("--urgent", "my_work:number"), 2, "is 3, not a function"),
        (("--background", "my_work:broken"), 2, "my_work.py:13: ZeroDivisionError"),
        (("--urgent", "my_work:greedy"), 1, "All arms are set up at once"),
    ],
)
def test_bad_calls(cli, work, arguments, code, cause):
    outcome = cli(*BRIEF, *arguments)
    assert (outcome.code, outcome.stdout) == (code, "")
    assert cause in outcome.stderr


def test_what_a_workload_prints_stays_out_of_the_json(cli, work):
    outcome = cli(*BRIEF, "--json", "--urgent", "my_work:fill", "--background", "my_work.py:fill")
    assert json.loads(outcome.stdout)["arms"][0]["gil_wait_p99_us"] >= 0
    assert "loading" in outcome.stderr


def test_a_terminal_shows_progress_and_ctrl_c_ends_the_run_quietly():
    terminal, stderr = pty.openpty()
    program = (  # a background job inherits an ignored SIGINT
        "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "runpy.run_module('gpustream', run_name='__main__')"
    )
    command = [sys.executable, "-c", program, *SIMULATED, "--duration", "300"]
    env = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, env=env) as process:
        os.close(stderr)
        shown = b""
        while b"compute-100us: " not in shown:
            shown += os.read(terminal, 4096)
        process.send_signal(signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == (b"", 130)
    os.close(terminal)


def test_the_plot_is_written(cli, tmp_path):
    pytest.importorskip("matplotlib")
    assert cli(*BRIEF, "--plot", tmp_path / "out.PNG").code == 0
    assert (tmp_path / "out.PNG").read_bytes().startswith(b"\x89PNG")


def test_the_plot_shows_the_figures_and_names_stay_text(sim_runtime, tmp_path):
    pytest.importorskip("matplotlib")
    from gpustream.bench.plot import draw

    report = gpustream.bench.run(sim_runtime, duration_s=0.05)
    report = dataclasses.replace(report, gpu={**report.gpu, "name": "<b>$\\oops$\x1b\udcff"})
    figure = draw(report)
    tails, trade_off = figure.axes
    assert figure.texts[0].get_text().startswith("SIMULATED")
    for arm, line, point in zip(report.arms, tails.lines, trade_off.containers, strict=False):
        assert line.get_xydata()[0].tolist() == [arm.max_us / 1000, 100 / arm.samples]
        expected = [100 * arm.background_throughput_ratio, arm.p99_ratio]
        assert point.lines[0].get_xydata()[0].tolist() == expected
    assert len(trade_off.containers) == len(report.arms)
    report.plot(tmp_path / "out.svg")
    assert r"&lt;b&gt;$\oops$\x1b\udcff" in (tmp_path / "out.svg").read_text()


def test_a_read_only_folder_for_the_plot_is_refused_before_the_run(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    outcome = cli(*BRIEF, "--plot", tmp_path / "out.png")
    assert (outcome.code, outcome.stdout) == (2, "")
    assert "its folder is read-only" in outcome.stderr
