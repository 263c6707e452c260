import io
import json
import sys
from pathlib import Path

import pytest

from gpustream.errors import NoDriverError

EXAMPLE = Path(__file__).parents[2] / "examples/serve-and-batch.pbtxt"
WARNED = 'device_count { key: "gpu" value: 0 }'
REFUSED = 'gpu_options { allocator_type: "best" }'


@pytest.fixture
def config(tmp_path):
    def write(text, name="config.pbtxt"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.fixture
def no_gpu(monkeypatch):
    def absent(*_arguments, **_options):
        raise NoDriverError("no driver here")

    monkeypatch.setattr("gpustream.runtime.this_host.list_gpus", absent)
    monkeypatch.setattr("gpustream.runtime.hardware.list_gpus", absent)
    monkeypatch.setattr("gpustream.runtime.live.prove", absent)


def results(outcome):
    report = json.loads(outcome.stdout)
    assert report["format_version"] == 1
    return report["results"]


def test_table(cli):
    outcome = cli("validate", EXAMPLE, "--gpu", "h100-80gb", "--sms", "/GPU:0=32")
    rows = [line.split() for line in outcome.stdout.splitlines()]
    assert ["/device:GPU:0", "0", "4,096", "MiB", "-1", "no", "32"] in rows
    assert ["/device:GPU:1", "0", "8,192", "MiB", "0", "no", "shared"] in rows
    assert "an estimated 80,559 MiB free" in outcome.stdout
    assert outcome.stdout.endswith(": ok (TensorFlow accepts it)\n")
    assert (outcome.code, outcome.stderr) == (0, "")


def test_json(cli):
    (result,) = results(cli("validate", EXAMPLE, "--gpu", "t4", "--json"))
    assert (result["source"], result["ok"], result["tensorflow_accepts"]) == (
        str(EXAMPLE),
        True,
        True,
    )
    assert result["devices"][0] == {
        "name": "/device:GPU:0",
        "label": None,
        "gpu": 0,
        "memory_limit_bytes": 4 << 30,
        "priority": -1,
        "tensorflow_priority": -1,
        "grow": False,
        "sms": None,
        "limit_from_fraction": False,
    }
    assert "live" not in result


def test_every_config_gets_a_result_and_the_highest_code_wins(cli, config):
    paths = [config(REFUSED), "missing.pbtxt", EXAMPLE]
    outcome = cli("validate", *paths, "--gpu", "t4", "--json")
    assert outcome.code == 2
    assert [(each["ok"], each["tensorflow_accepts"]) for each in results(outcome)] == [
        (False, False),
        (False, None),
        (True, True),
    ]
    text = cli("validate", *paths, "--gpu", "t4")
    assert "error [allocator-unknown] gpu_options.allocator_type" in text.stdout
    assert "Fix: Remove it" in text.stdout
    assert "missing.pbtxt: FAILED" in text.stdout
    assert "missing.pbtxt: cannot be read" in text.stderr


@pytest.mark.parametrize(
    ("text", "options", "code"),
    [
        (WARNED, [], 0),
        (WARNED, ["--strict"], 1),
        (WARNED, ["--strict", "--ignore", "device-count-ignored"], 0),
        (WARNED, ["--strict", "--ignore", "no-gpu"], 1),
        ("intra_op_parallelism_threads: 2", ["--strict"], 0),
        (REFUSED, ["--ignore", "allocator-unknown"], 1),
        ("\N{BYTE ORDER MARK}allow_soft_placement: true", ["--strict"], 1),
        (
            "\N{BYTE ORDER MARK}allow_soft_placement: true",
            ["--strict", "--ignore=text-encoding"],
            0,
        ),
        ("allow_soft_placement: true", ["--from", "json"], 2),
    ],
)
def test_exit_codes(cli, config, text, options, code):
    assert cli("validate", config(text), "--gpu", "t4", *options).code == code


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--gpu", "t5"], "neither a GPU preset nor a file"),
        (["--gpu", "t4", "--ignore", "no-gpus"], "did you mean 'no-gpu'"),
        (["--gpu", "t4", "--env", "A"], "NAME=VALUE"),
        (["--gpu", "t4", "--sms", "32"], "DEVICE=COUNT"),
        (["--gpu", "t4", "--sms", "/GPU:0=many"], "whole number"),
        (["--gpu", "t4", "--sms", "/GPU:0=8,/GPU:0=16"], "two different"),
        (["--gpu", "t4", "--live"], "use --simulate"),
        (["--gpu", "t4", "--simulate", "t4"], "only one"),
        (["--live", "--env", "A=1"], "in the shell"),
    ],
)
def test_calls_that_cannot_be_understood(cli, options, cause):
    outcome = cli("validate", EXAMPLE, *options)
    assert (outcome.code, outcome.stdout) == (2, "")
    assert cause in outcome.stderr


def test_another_host_has_its_own_environment(cli, config, monkeypatch):
    monkeypatch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    call = ["validate", config(""), "--gpu", "t4", "--gpu", "l4", "--json"]
    assert [device["grow"] for device in results(cli(*call))[0]["devices"]] == [False, False]
    (masked,) = results(cli(*call, "--env", "CUDA_VISIBLE_DEVICES=1"))
    assert [gpu["name"] for gpu in masked["gpus"]] == ["NVIDIA L4"]


def test_stdin_named_twice_is_the_same_config(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(REFUSED.encode())))
    found = results(cli("validate", "-", "-", "--gpu", "t4", "--json"))
    assert [(each["source"], each["ok"]) for each in found] == [("<stdin>", False)] * 2


def test_a_files_text_cannot_drive_the_terminal_or_forge_a_line(cli, config):
    text = r'device_count { key: "\033[2J\nforged: ok" value: 1 }'
    card = config(cli("gpus", "--presets", "--json").stdout.replace("Tesla", r"\nforged"), "a.json")
    stdout = cli("validate", config(text), "--gpu", card).stdout
    assert "\033" not in stdout
    assert "\nforged" not in stdout


def test_without_a_gpu_it_says_what_it_left_out(cli, no_gpu):
    outcome = cli("validate", EXAMPLE, "--strict", "--json")
    (result,) = results(outcome)
    assert (outcome.code, result["tensorflow_accepts"], len(result["devices"])) == (0, None, 2)
    assert [finding["code"] for finding in result["findings"]] == ["checks-skipped"]


def test_without_a_gpu_live_and_gpus_exit_with_3(cli, no_gpu):
    outcome = cli("validate", EXAMPLE, "--live", "--json")
    assert (outcome.code, results(outcome)[0]["live"]["error"]) == (3, "no driver here")
    assert "live checks did not run" in cli("validate", EXAMPLE, "--live").stdout
    assert cli("gpus").code == 3


def test_live_on_the_simulator(cli):
    call = ["validate", EXAMPLE, "--live", "--simulate", "h100-80gb"]
    outcome = cli(*call, "--json")
    (result,) = results(outcome)
    assert (outcome.code, result["simulated"], result["live"]["ok"]) == (0, True, True)
    checks = len(result["live"]["checks"])
    assert checks > 4
    assert f"{checks} of {checks} live checks passed on simulated GPUs" in cli(*call).stdout


def test_live_builds_nothing_from_a_config_with_errors(cli, config):
    outcome = cli("validate", config(REFUSED), "--live", "--simulate", "t4", "--json")
    assert (outcome.code, results(outcome)[0]["live"]["checks"]) == (1, [])


def test_a_saved_listing_stands_for_its_host(cli, config, monkeypatch):
    monkeypatch.setenv("GPUSTREAM_SIMULATE", "t4,l4")
    assert cli("gpus").stdout.count("(simulated)") == 2
    saved, empty = config(cli("gpus", "--json").stdout, "host.json"), config("")
    here = results(cli("validate", empty, "--json"))
    assert here == results(cli("validate", empty, "--gpu", saved, "--json"))
    assert (len(here[0]["devices"]), here[0]["simulated"]) == (2, True)
