"""The GPU check's own workings, since a fault in them wastes a GPU's minutes."""

import importlib
import math
import os
import shlex
import sys
import textwrap
import time
from pathlib import Path

import pytest

from support import ROOT


@pytest.fixture
def check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("gpu_check")


def run(check, arguments, limit_s=60, deadline=math.inf):
    step = check.Step("step", arguments, limit_s)
    return check.run(step, [sys.executable], deadline, check.environment(ROOT / "nowhere"))


@pytest.fixture
def run_tests(check, tmp_path, monkeypatch):
    def run_file(text, options=""):
        (tmp_path / "test_it.py").write_text(textwrap.dedent(text))
        return run(check, f"{check.PYTEST} {options} test_it.py")

    monkeypatch.chdir(tmp_path)
    return run_file


def test_a_failure_is_reported_though_pytest_never_reaches_its_summary(run_tests):
    outcome = run_tests("""
        import os
        def test_wrong(): print("WHAT IT", "SAID"); raise ValueError("THE " + "CAUSE")
        def test_dies(): os._exit(9)
    """)
    assert outcome.verdict == "FAILED: exit code 9"
    for text in ("test_it.py::test_wrong", "THE CAUSE", "WHAT IT SAID"):
        assert text in outcome.output


def test_a_finished_run_gives_each_traceback_once(run_tests):
    outcome = run_tests("def test_wrong(): assert 1 == 2")
    assert outcome.verdict == "FAILED: exit code 1"
    assert outcome.output.count("test_it.py:1: in test_wrong") == 1


def test_a_step_that_hangs_shows_its_stack_and_its_childs_and_both_end(check, tmp_path):
    (script := tmp_path / "hang.py").write_text(
        textwrap.dedent("""
            import os, time
            def child_is_stuck(): print("child", os.getpid()); time.sleep(100)
            def parent_is_stuck(): time.sleep(100)
            parent_is_stuck() if os.fork() else child_is_stuck()
        """)
    )
    outcome = run(check, shlex.quote(str(script)), limit_s=3)
    assert outcome.verdict == "FAILED: timed out"
    assert "child_is_stuck" in outcome.output
    assert "parent_is_stuck" in outcome.output
    child = Path("/proc", outcome.output.split()[1], "status")
    assert not child.exists() or "zombie" in child.read_text()


def test_output_is_shown_while_the_step_runs(check, tmp_path, monkeypatch):
    shown = tmp_path / "shown"
    program = (
        f"import time; print('ear' + 'ly')\nwhile 'early' not in open({str(shown)!r}).read(): "
        "time.sleep(0.01)"
    )
    with shown.open("w") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        assert run(check, shlex.join(["-c", program]), limit_s=20).verdict == "ok"


def test_the_time_limit_cuts_one_step_short_and_starts_no_other(check):
    sleep, deadline = "-c 'import time; time.sleep(100)'", time.monotonic() + 2.5
    first, second = (run(check, sleep, deadline=deadline) for _ in range(2))
    assert (first.verdict, second.verdict) == ("FAILED: timed out", "NOT RUN: out of time")
    assert first.seconds < 30
    assert second.has_failed


def test_a_step_that_lacks_its_library_is_neither_ok_nor_a_failure(check):
    outcome = run(check, "-c 'raise SystemExit(77)'")
    assert (outcome.verdict, outcome.has_failed) == ("left out", False)


def test_the_search_path_is_extended(check, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/carried:/too")
    assert check.environment(Path("/site"))["PYTHONPATH"] == "/site:/carried:/too"
    monkeypatch.delenv("PYTHONPATH")
    assert check.environment(Path("/site"))["PYTHONPATH"] == "/site"


@pytest.fixture
def main(check, monkeypatch, tmp_path):
    """The command with steps that only report: its exit code, and each step's time left."""

    def call(*arguments, failing=""):
        ran = {}

        def pretend(step, _python, deadline, _env):
            ran[step.name] = deadline - time.monotonic()
            verdict = "FAILED: exit code 1" if step.name == failing else "ok"
            return check.Outcome(step, verdict, output="tests/a.py::x\ntests/a.py::y\n")

        monkeypatch.setattr(check, "run", pretend)
        monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--out", str(tmp_path), *arguments])
        return check.main(), ran

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(check.resource, "setrlimit", lambda *_: None)
    monkeypatch.setattr(
        check.gpu_check_build, "build", lambda _, run: run(check.Step("build", "", 1))
    )
    return call


def test_the_first_call_is_the_default_and_has_the_library_tests_early(main, tmp_path):
    code, ran = main()
    assert code == 0
    assert list(ran)[:6] == ["build", "gpus", "live-checks", "torch-cap", "jax-cap", "libraries"]
    assert list(ran)[-2:] == ["hardware-tests", "tests/a.py"]
    assert ran["build"] < 600
    assert set(ran) & set(main("--only", "fast")[1]) == {"build", "gpus"}
    assert "| libraries | ok |" in (tmp_path / "right.md").read_text()
    assert "| real-models | ok |" in (tmp_path / "fast.md").read_text()


def test_steps_and_the_time_limit_can_be_chosen(main):
    _, ran = main("--only", "sweep,jax-cap", "--only=libraries", "--time-limit=30")
    assert list(ran) == ["build", "gpus", "jax-cap", "libraries", "sweep"]
    assert 20 < ran["sweep"] <= 30
    assert set(main()[1]) - set(main("--skip", "libraries,jax-cap")[1]) == {"libraries", "jax-cap"}


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("--only=librarys", "choose from right, fast, live-checks"),
        ("--skip=build", "there is no 'build'"),
        ("--skip=right", "no step to run"),
        ("--time-limit=0", "invalid seconds"),
        ("--time-limit=nan", "invalid seconds"),
    ],
)
def test_a_mistaken_option_runs_nothing(main, capsys, option, said):
    with pytest.raises(SystemExit, match="2"):
        main(option)
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("failing", "last"), [("build", "build"), ("gpus", "gpus"), ("libraries", "tests/a.py")]
)
def test_only_the_build_and_the_gpu_stop_the_rest(main, failing, last):
    code, ran = main(failing=failing)
    assert (code, list(ran)[-1]) == (1, last)


@pytest.fixture
def build(check, tmp_path):
    """Builds a small tree. Returns what pip found of the last build, or None if it did not run."""
    builds = check.gpu_check_build
    for name in ("pyproject.toml", "CMakeLists.txt", "src/cpp/a.cpp", "src/python/a.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("old")

    def again(verdict="ok"):
        found = []

        def pip(step):
            folders = [tmp_path / builds.SITE, tmp_path / builds.OBJECTS]
            found.append([folder.name for folder in folders if folder.exists()])
            for folder in folders:
                folder.mkdir(parents=True, exist_ok=True)
            return check.Outcome(step, verdict)

        assert builds.build(tmp_path, pip).verdict == verdict
        return found[0] if found else None

    assert again() == []
    return again


def test_a_build_is_reused_whatever_the_times_on_its_sources(build, tmp_path):
    os.utime(tmp_path / "src/cpp/a.cpp", (2e9, 2e9))
    (tmp_path / "src/python/__pycache__").mkdir()
    (tmp_path / "src/python/__pycache__/a.pyc").touch()
    assert build() is None


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("src/python/a.py", ["cmake"]),
        ("src/python/new.txt", ["cmake"]),
        ("src/cpp/a.cpp", []),
        ("CMakeLists.txt", []),
        ("pyproject.toml", []),
    ],
)
def test_a_change_is_built_though_the_file_looks_old(build, tmp_path, name, kept):
    (tmp_path / name).write_text("new")
    os.utime(tmp_path / name, (0, 0))
    assert (build(), build()) == (kept, None)


def test_a_renamed_file_and_other_tools_are_changes(build, tmp_path, monkeypatch):
    (tmp_path / "src/python/a.py").rename(tmp_path / "src/python/b.py")
    assert build() == ["cmake"]
    monkeypatch.setenv("CXXFLAGS", "-DOTHER")
    assert build() == []
    monkeypatch.setattr(sys, "version", "another")
    assert build() == []


def test_a_failed_build_is_never_reused(build, tmp_path):
    (tmp_path / "src/cpp/a.cpp").write_text("new")
    assert build("FAILED: timed out") == []
    assert build("FAILED: timed out") == []
    (tmp_path / "src/cpp/a.cpp").write_text("old")
    assert build() == []
