"""What -o does with the places that shells and scripts give it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpustream.config.form_names import DEVICE_FORMS, WRITE_FORMS

CONVERT = "convert --set allow_soft_placement=true --to hex"
BENCH = "bench --simulate t4 --duration 0.02"
EXAMPLES = Path(__file__).parents[1] / "examples"
PROGRAM = """import tensorflow as tf
config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
serve(tf.compat.v1.Session(config=config))
"""


def shell(script, folder):
    script = script.replace("gpustream", f"{sys.executable} -m gpustream")
    return subprocess.run(script, shell=True, cwd=folder, capture_output=True, text=True)


def test_a_log_behind_stdout_keeps_its_lines(tmp_path):
    shell(f"echo 1 > log; {{ gpustream {CONVERT} -o /dev/stdout; echo 2; }} >> log", tmp_path)
    assert (tmp_path / "log").read_text() == "1\n3801\n2\n"


@pytest.mark.parametrize("name", ["/dev/fd/{}", "/proc/self/fd/{}", "link"])
def test_an_open_descriptor_is_written_where_it_stands(cli, tmp_path, name):
    with (tmp_path / "log").open("wb", buffering=0) as log:
        (tmp_path / "link").symlink_to(f"/dev/fd/{log.fileno()}")
        log.write(b"1\n")
        assert cli(*CONVERT.split(), "-o", tmp_path / name.format(log.fileno())).code == 0
        log.write(b"2\n")
    assert (tmp_path / "log").read_text() == "1\n3801\n2\n"


def test_a_read_only_file_is_kept(cli, tmp_path):
    (path := tmp_path / "kept").write_text("old")
    path.chmod(0o444)
    result = cli(*CONVERT.split(), "-o", path)
    assert (result.code, path.read_text()) == (2, "old")
    assert "read-only" in result.stderr


@pytest.mark.parametrize("name", ["new/", "new/.", "old/", ""])
def test_the_name_of_a_folder_makes_no_file(cli, tmp_path, name):
    (tmp_path / "old").write_text("old")
    result = cli(*CONVERT.split(), "-o", f"{tmp_path}/{name}")
    assert (result.code, list(tmp_path.iterdir())) == (2, [tmp_path / "old"])
    assert "names a folder" in result.stderr
    assert (tmp_path / "old").read_text() == "old"


def test_closed_stdout_is_an_error_only_for_what_prints(tmp_path):
    result = shell("gpustream gpus --presets >&-", tmp_path)
    assert result.returncode == 2
    assert result.stderr == "error: <stdout>: cannot be written: it is closed\n"
    assert shell(f"gpustream {CONVERT} -o out >&-", tmp_path).returncode == 0
    assert (tmp_path / "out").read_text() == "3801\n"


def test_closed_stderr_sends_no_warning_to_stdout(tmp_path):
    assert shell(": > empty; gpustream convert empty --to hex 2>&-", tmp_path).stdout == "\n"


@pytest.mark.parametrize("content", ["", "\n", "# nothing yet\n", "{}"])
def test_converting_an_empty_file_warns(cli, tmp_path, content):
    (tmp_path / "empty").write_text(content)
    result = cli("convert", tmp_path / "empty", "--to", "hex")
    assert result.code == 0
    assert "sets nothing" in result.stderr


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLES / "ranker.pbtxt", "graph.pbtxt")
    shutil.copy(EXAMPLES / "serve-and-batch.pbtxt", "config.pbtxt")
    Path("slices.toml").write_text('[[slice]]\nmemory = "1GiB"\n' * 2)
    Path("times.csv").write_text("0\n0.01\n")
    return tmp_path


def assert_refused(cli, command, path, cause):
    before = Path(path).read_bytes()
    outcome = cli(*command.split(), path)
    assert (outcome.code, outcome.stdout, Path(path).read_bytes()) == (2, "", before)
    assert cause in outcome.stderr


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
@pytest.mark.parametrize(
    ("command", "source"),
    [
        (f"{BENCH} slices.toml --tune --write", "slices.toml"),
        (f"{BENCH} - --tune --write", "slices.toml"),
        (f"{BENCH} config.pbtxt -o", "config.pbtxt"),
        (f"{BENCH} --arrivals times.csv -o", "times.csv"),
        ("convert - --to text -o", "config.pbtxt"),
        ("strip - --clear-devices -o", "graph.pbtxt"),
    ],
)
def test_no_input_is_replaced(cli, folder, monkeypatch, command, source, link):
    if link:
        link(source, "link")
    with Path(source).open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert_refused(cli, command, "link" if link else source, "this is an input")


@pytest.mark.parametrize("content", [PROGRAM, '{"name": "app"}', "[project]", "\x89PNG\r\n\x1a\n"])
@pytest.mark.parametrize(
    "command",
    [
        f"{BENCH} -o",
        f"{BENCH} --tune --write",
        f"{BENCH} --plot",
        "compare a.json b.json --plot",
        "strip graph.pbtxt --clear-devices -o",
        "place graph.pbtxt --gpu t4 --config config.pbtxt --spread-variables -o",
        *(f"convert slices.toml --gpu t4 --to {form} -o" for form in WRITE_FORMS + DEVICE_FORMS),
    ],
)
def test_no_file_of_another_kind_is_replaced(cli, folder, command, content):
    Path("mine.png").write_text(content, encoding="latin-1")
    assert_refused(cli, command, "mine.png", "exists and is not")


@pytest.mark.filterwarnings("ignore:.*cannot express")
@pytest.mark.parametrize("form", WRITE_FORMS + DEVICE_FORMS)
def test_convert_replaces_only_what_it_wrote_in_that_form(cli, folder, form):
    Path("out").touch()
    command = f"convert slices.toml --gpu t4 --to {form} -o"
    assert cli(*f"convert config.pbtxt --gpu t4 --to {form} -o out".split()).code == 0
    before = Path("out").read_bytes()
    assert cli(*command.split(), "out").code == 0
    assert Path("out").read_bytes() != before
    other = "json" if form == "text" else "text"
    assert_refused(cli, f"convert config.pbtxt --to {other} -o", "out", "exists and is not")
    assert_refused(cli, f"convert out --gpu t4 --to {form} -o", "out", "this is an input")
    Path("out").write_bytes(before + b"\nserve(config)\n")
    assert_refused(cli, command, "out", "exists and is not")


@pytest.mark.parametrize(
    "command",
    [f"{BENCH} -o out", "strip graph.pbtxt --clear-devices -o out", f"{BENCH} --plot out.svg"],
)
def test_a_command_replaces_its_earlier_output(cli, folder, command):
    assert [cli(*command.split()).code for _ in range(2)] == [0, 0]
    assert not list(folder.glob(".*"))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner_and_its_mode(cli, folder):
    (path := Path("out")).write_text("3800")
    os.chown(path, 61001, 61002)
    path.chmod(0o640)
    assert cli(*CONVERT.split(), "-o", path).code == 0
    status = path.stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (61001, 61002, 0o640)
    assert path.read_text() == "3801\n"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_failed_save_costs_neither_the_report_nor_the_other_files(cli, folder):
    outcome = cli(*BENCH.split(), "-o", "/dev/full", "--plot", "out.svg")
    assert (outcome.code, "p99 / alone" in outcome.stdout) == (2, True)
    assert "<svg" in Path("out.svg").read_text()
    assert shell(f"gpustream {BENCH} -o out.json > /dev/full", folder).returncode == 2
    assert cli("compare", "out.json", "out.json").code == 0


@pytest.mark.parametrize("name", ["loop", "/dev/fd/999", "/proc/out.json", "x" * 300, ""])
def test_bench_refuses_a_bad_path_before_it_measures(cli, folder, name):
    Path("loop").symlink_to("loop")
    outcome = cli(*BENCH.split(), "-o", name)
    assert (outcome.code, outcome.stdout) == (2, "")
    assert "cannot be written" in outcome.stderr
