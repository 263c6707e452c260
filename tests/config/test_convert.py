import io
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from gpustream import parse_config
from gpustream.config.editing import set_field
from refusals import Refusal

SAMPLES = Path(__file__).parents[1] / "data" / "configs"
DEVICES = "gpu_options.experimental.virtual_devices"
OPTIMIZERS = "graph_options.rewrite_options.custom_optimizers"


def settings(*assignments):
    return [word for assignment in assignments for word in ("--set", assignment)]


def devices(text):
    return f"gpu_options {{ experimental {{ virtual_devices: [{text}] }} }}"


def test_builds_bytes_from_nothing(cli):
    assignments = settings(
        "gpu_options.per_process_gpu_memory_fraction=0.1",
        "gpu_options.allow_growth=true",
        "allow_soft_placement=true",
    )
    outcome = cli("convert", *assignments, "--to", "hex")
    assert (outcome.code, outcome.stdout) == (0, "320b099a9999999999b93f20013801\n")
    assert outcome.stderr == ""


@pytest.mark.parametrize(
    ("assignments", "expected"),
    [
        (["allow_soft_placement=true", "allow_soft_placement=false"], ""),
        (["gpuOptions.allowGrowth = True"], "gpu_options { allow_growth: true }"),
        (["gpu_options.visible_device_list=0,1"], 'gpu_options { visible_device_list: "0,1" }'),
        (['gpu_options.visible_device_list="0"'], 'gpu_options { visible_device_list: "0" }'),
        (['gpu_options.allocator_type=a=" }\\'], r'gpu_options { allocator_type: "a=\" }\\" }'),
        (["gpu_options={allow_growth: true}"], "gpu_options { allow_growth: true }"),
        (["device_filters=/job:a, /job:b"], 'device_filters: ["/job:a", "/job:b"]'),
        (["device_filters=a", "device_filters=[]"], ""),
        (["device_count[GPU]=0"], 'device_count { key: "GPU" value: 0 }'),
        (["device_count.GPU=1", 'device_count["GPU"]=2'], 'device_count { key: "GPU" value: 2 }'),
        (["cluster_def.job.tasks[1]=a:2"], 'cluster_def { job { tasks { key: 1 value: "a:2" } } }'),
        ([f"{DEVICES}.memory_limit_mb=1,2"], devices("{ memory_limit_mb: [1, 2] }")),
        (
            [f"{DEVICES}[0].priority=[-1, 0]", f"{DEVICES}[0].priority[0]=-2", f"{DEVICES}.1={{}}"],
            devices("{ priority: [-2, 0] }, {}"),
        ),
        (
            ["graph_options.optimizer_options.global_jit_level=ON_1"],
            "graph_options { optimizer_options { global_jit_level: 1 } }",
        ),
        (
            [f"{OPTIMIZERS}.parameter_map[a].i=0"],
            "graph_options { rewrite_options { custom_optimizers {"
            'parameter_map { key: "a" value { i: 0 } } } } }',
        ),
    ],
)
def test_set(cli, assignments, expected):
    outcome = cli("convert", *settings(*assignments), "--to", "text")
    assert (outcome.code, parse_config(outcome.stdout)) == (0, parse_config(expected))


GROWTH_FIELD = "gpu_options.allow_growth"


@pytest.mark.parametrize(
    ("assignment", "refusal"),
    [
        ("allow_growth=true", Refusal("misplaced-field", suggestion=GROWTH_FIELD)),
        ("gpu_options.alow_growth=true", Refusal("unknown-field", suggestion=GROWTH_FIELD)),
        ("allow_soft_placement", Refusal("not-an-assignment")),
        ("allow_soft_placement=maybe", Refusal("wrong-type", says="true or false")),
        ("placement_period=", Refusal("wrong-type", says="32-bit")),
        ("placement_period=1 allow_soft_placement: true", Refusal("wrong-type", says="32-bit")),
        ("placement_period.x=1", Refusal("no-such-member")),
        ("a..b=1", Refusal("not-a-path")),
        (f"{DEVICES}[3].priority=0", Refusal("index-out-of-range", says="0 to 2")),
        (f"{DEVICES}.priority=0", Refusal("index-needed")),
    ],
)
def test_an_assignment_that_cannot_be_applied(assignment, refusal):
    config = parse_config("gpu_options { experimental { virtual_devices: [{}, {}] } }")
    error = refusal.check(assignment, partial(set_field, config))
    assert (error.source, error.line) == (f"--set {assignment}", None)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (settings("allow_growth=true"), "--set allow_growth=true: "),
        (settings("device_count[CPU]=2000"), "limit of 1,024"),
        (["--name", "x"], "only for source code"),
        (["--from", "hex"], "--from needs a CONFIG"),
        ([SAMPLES / "broken_pbtxt_typo.pbtxt"], "broken_pbtxt_typo.pbtxt: line 1"),
    ],
)
def test_a_failure_exits_2_and_leaves_the_output_alone(cli, tmp_path, arguments, cause):
    (output := tmp_path / "out").write_text("old")
    outcome = cli("convert", *arguments, "--to", "hex", "-o", output)
    assert (outcome.code, outcome.stdout, output.read_text()) == (2, "", "old")
    assert cause in outcome.stderr


def test_reads_stdin_and_writes_binary(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"OAE=\n")))
    outcome = cli("convert", "-", "--from", "base64", "--to", "binary", "-o", tmp_path / "out")
    assert (outcome.code, (tmp_path / "out").read_bytes()) == (0, b"8\x01")


def test_an_input_is_not_replaced_in_its_own_form(cli, tmp_path):
    (path := tmp_path / "config").write_text(content := "# Why.\nplacement_period: 1\n")
    outcome = cli("convert", path, "--set", "placement_period=3", "--to", "text", "-o", path)
    assert (outcome.code, path.read_text()) == (2, content)
    assert "this is an input" in outcome.stderr


def test_a_file_of_comments_is_no_config_to_replace(cli, tmp_path):
    (path := tmp_path / "notes.md").write_text("# To do\n")
    assert (cli("convert", "--to", "text", "-o", path).code, path.read_text()) == (2, "# To do\n")


def test_what_surrounds_a_config_is_not_dropped_in_silence(cli, tmp_path):
    path, content = tmp_path / "server.pbtxt", (SAMPLES / "serverdef.pbtxt").read_bytes()
    path.write_bytes(content)
    assert "not cluster, job_name, protocol" in cli("convert", path, "--to", "text").stderr
    assert (cli("convert", path, "--to", "text", "-o", path).code, path.read_bytes()) == (
        2,
        content,
    )


def test_a_lost_field_is_reported_once(cli):
    outcome = cli("convert", SAMPLES / "hex_removed_field.hex", "--to", "json")
    [warning] = outcome.stderr.splitlines()
    assert "client_handles_error_formatting" in warning
    assert "json cannot hold it" in warning


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    ("redirection", "message"),
    [
        ("convert --set placement_period=1 --to hex >/dev/full", "<stdout>: cannot be written: No"),
        ("gpus --presets >/dev/full", "<stdout>: cannot be written: No space"),
        ("convert - --to hex <&-", "<stdin>: cannot be read: it is closed"),
    ],
)
def test_a_full_disk_or_a_closed_stream_gets_one_line(redirection, message):
    command = f"PYTHONUNBUFFERED= {shlex.quote(sys.executable)} -m gpustream {redirection}"
    result = subprocess.run(command, shell=True, capture_output=True, text=True)
    [line] = result.stderr.splitlines()
    assert (result.returncode, line[: len(message) + 7]) == (2, f"error: {message}")
