"""What -o does with the places that shells and scripts give it."""

import subprocess
import sys

import pytest

CONVERT = "convert --set allow_soft_placement=true --to hex"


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
