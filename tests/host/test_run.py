"""`gpustream run` itself. What it does to PyTorch and CuPy is in tests/libraries."""

import os
import shutil
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest

import gpustream
import standin
from gpustream.cli import launch
from gpustream.cli.app import build_app
from gpustream.host.program import Program
from support import MIB
from tenants import DRIVER_CALLS, Failed, eventually, keepers, listed

ARMED = "import sys; print('gpustream.host.arming' in sys.modules)"
CARD_MIB = """
import ctypes
cuda, total = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t()
cuda.cuInit(0), cuda.cuDeviceTotalMem_v2(ctypes.byref(total), 0)
print(total.value >> 20)
"""
START_UP_FILE = Path(__file__).parents[2] / "src/python/gpustream_run.pth"

pytestmark = pytest.mark.usefixtures("ledger")


def run(*command, env=None, **options):
    words = [sys.executable, "-m", "gpustream", "run", "--memory", "64MiB", *map(str, command)]
    return subprocess.run(words, capture_output=True, text=True, env=env, **options)


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """Another installation, which lacks gpustream."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def other_python(tmp_path_factory):
    """Another installation, which has gpustream and its start-up file."""
    folder = tmp_path_factory.mktemp("other")
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "gpustream").symlink_to(Path(gpustream.__file__).parent)
    (packages / START_UP_FILE.name).write_bytes(START_UP_FILE.read_bytes())
    return folder / "bin/python"


@pytest.fixture
def no_path(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def test_arguments_input_and_the_exit_code_pass_through(ledger):
    program = "import sys; print(sys.argv[1:], input()); sys.exit(7)"
    done = run(sys.executable, "-c", program, "--memory", "--", "-h", "", input="fed")
    assert (done.returncode, done.stderr) == (7, "")
    assert done.stdout == "['--memory', '--', '-h', ''] fed\n"
    assert not ledger.exists()


def test_the_command_takes_over_the_process_and_its_signals(tenants):
    process = tenants.run("--memory", "1GiB")
    assert process("import os; os.getpid()") == process.pid
    process.popen.terminate()
    assert process.popen.wait() == -signal.SIGTERM
    assert run("sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


def test_it_loads_no_driver_and_forked_workers_share_the_cap(tenants, standin_card):
    server = tenants.run("--memory", "64MiB", "--name", "w")
    server(DRIVER_CALLS)
    pids, outcomes = server("""
        import multiprocessing
        from gpustream.host.survey import survey
        assert "libcuda.so" not in open("/proc/self/maps").read()
        fork = multiprocessing.get_context("fork")
        asked, seen, outcomes = fork.Barrier(4), fork.Event(), fork.Queue()
        def work():
            start()
            outcomes.put(bool(take(30))), asked.wait(), seen.wait()
        workers = [fork.Process(target=work) for _ in range(3)]
        [worker.start() for worker in workers], asked.wait(100)
        [worker.pid for worker in workers], sorted(outcomes.get() for _ in workers)
    """)
    assert outcomes == [False, True, True]
    eventually(lambda: listed("used_bytes") == {"w": 60 * MIB} and len(listed("pids")["w"]) == 2)
    assert (set(listed("pids")["w"]) < set(pids), listed("pid")) == (True, {"w": server.pid})
    server("seen.set(); [worker.join() for worker in workers]; None")
    eventually(lambda: listed("used_bytes") == {"w": 0})


def test_a_job_lasts_until_its_last_process_and_then_leaves_nothing(ledger, standin_card, tmp_path):
    os.mkfifo(go := tmp_path / "go")
    (tmp_path / "late.py").write_text(f"open({str(go)!r}).read()" + CARD_MIB)
    script = f"echo $GPUSTREAM_TENANT; {sys.executable} late.py > out 2>&1 &"
    memory_id = run("sh", "-c", script, cwd=tmp_path).stdout.partition("-")[0]
    time.sleep(0.5)  # in which a keeper that minded only the command would end
    go.write_text("")
    eventually(lambda: (tmp_path / "out").read_text() == "64\n")
    eventually(lambda: not keepers(ledger))
    listing = Path("/proc/sysvipc/shm")  # in which the keeper's memory goes a moment after its name
    eventually(
        lambda: memory_id not in [row.split()[1] for row in listing.read_text().splitlines()]
    )


def test_the_command_has_no_child_and_no_descriptor_of_ours():
    program = """if True:
        import os
        print(os.listdir("/proc/self/fd"), open(f"/proc/self/task/{os.getpid()}/children").read())
    """
    assert run(sys.executable, "-c", program).stdout == "['0', '1', '2', '3'] \n"


@pytest.mark.parametrize(
    ("ending", "code"), [("sys.exit(7)", 7), ("os.kill(os.getppid(), 15); time.sleep(99)", -15)]
)
def test_without_a_cap_it_prints_the_peak(standin_card, ending, code):
    program = (
        DRIVER_CALLS + f"start(); free(take(700)); take(2); print(info()[1], flush=1); {ending}"
    )
    words = [sys.executable, "-m", "gpustream", "run", "--name", "m", sys.executable, "-c", program]
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (code, "81079\n")
    assert done.stderr == "gpustream: m held 700 MiB of GPU memory at its peak\n"


def test_killing_a_run_that_only_measures_kills_the_command(tenants):
    process = tenants.run()
    command = Path("/proc", str(process("import os; os.getpid()")))
    process.kill()
    eventually(lambda: not command.exists() or "zombie" in (command / "status").read_text())


def test_neither_the_working_folder_nor_the_locale_gets_in_the_way(standin_card, tmp_path):
    (tmp_path / "hmac.py").write_text("raise SystemExit")
    assert run(sys.executable, "-Ic", CARD_MIB, cwd=tmp_path).stdout == "64\n"
    plain = {key: value for key, value in os.environ.items() if not key.startswith(("LC_", "LANG"))}
    assert "LC_CTYPE" not in run("env", env=plain).stdout


def test_a_runtime_counts_against_the_cap(tenants, cli, monkeypatch):
    monkeypatch.setattr("gpustream.host.limit.TIMEOUT_S", 60)
    process = tenants.run("--memory", "64MiB", "--name", "app", "--priority", "low")
    process("""
        from gpustream import Runtime, Slice
        start = lambda *sizes: Runtime([Slice(size) for size in sizes], simulate="t4")
    """)
    with pytest.raises(Failed, match=r"OutOfMemoryError.*app is limited to 64 MiB.*66 MiB"):
        process("start('32MiB', '34MiB')")
    process("runtime = start('32MiB', '16MiB')")
    with pytest.raises(Failed, match="app is limited"):
        process("runtime.set_memory_limits({0: '50MiB'})")
    refusal = cli("limit", "app", "40MiB").stderr
    assert "it holds 48 MiB" in refusal
    assert "set_memory_limits()" in refusal
    assert cli("limit", "app", "128MiB").code == 0
    process("runtime.set_memory_limits({0: '100MiB'}); kept = runtime[0].allocate(1)")
    with pytest.raises(Failed, match="It holds 2 MiB"):
        process("runtime.close(); start('128MiB')")
    process("del kept; start('128MiB').close()")
    assert (listed(), listed("priority")) == ({"app": 128 * MIB}, {"app": "low"})


def test_a_jobs_row_shows_what_its_runtime_has_swapped(tenants):
    tenants.run("--memory", "64MiB", "--name", "app")("""
        from gpustream import Runtime, Slice
        (device,) = Runtime([Slice("64MiB", grow=True)], simulate="t4")
        with device.use(swappable=True):
            weights = device.allocate(4 << 20)
        device.sleep()
    """)
    eventually(lambda: listed("swapped_bytes") == {"app": 4 * MIB})
    assert (listed("swap_outs"), listed("reserved_bytes")) == ({"app": 1}, {"app": 0})


@pytest.mark.parametrize("flags", [(), ("-I",), ("-uE",)])
def test_another_installation_that_has_gpustream_is_armed(other_python, flags, no_path):
    assert run("--", other_python, *flags, "-c", ARMED).stdout == "True\n"


@pytest.mark.skipif("site-packages" not in gpustream.__file__, reason="needs an installed wheel")
def test_the_start_up_file_is_installed_with_the_package():
    assert run("--", sys.executable, "-I", "-c", ARMED).stdout == "True\n"


def test_a_process_that_did_not_ask_imports_nothing(other_python, no_path):
    program = "import sys; print([name for name in sys.modules if 'gpustream' in name])"
    assert subprocess.check_output([other_python, "-c", program]) == b"[]\n"


@pytest.mark.parametrize("flags", ["", "-S"])
def test_a_python_without_gpustream_is_capped(bare_python, standin_card, no_path, flags):
    done = run("sh", "-c", f'{bare_python} {flags} -c "$0"', CARD_MIB)
    assert (done.stdout, done.stderr) == ("64\n", "")


def test_a_python_is_capped_though_its_script_replaces_the_preloaded_libraries(standin_card):
    program = CARD_MIB + "import os; print(os.environ['LD_PRELOAD'].split(':')[0], input())"
    done = run("env", "LD_PRELOAD=libm.so.6", sys.executable, "-c", program, input="fed")
    assert (done.stdout, done.stderr) == ("64\nlibm.so.6 fed\n", "")


def test_an_installation_whose_path_has_a_space_works(standin_card, tmp_path):
    (folder := tmp_path / "my packages").mkdir()
    (folder / "gpustream").symlink_to(Path(gpustream.__file__).parent)
    program = CARD_MIB + "import os; print(os.environ['LD_PRELOAD'])"
    done = run(sys.executable, "-c", program, env=os.environ | {"PYTHONPATH": str(folder)})
    size, link = done.stdout.split()
    assert (size, done.stderr, Path(link).readlink().parents[1]) == ("64", "", folder)
    shutil.rmtree(Path(link).parent)


def test_a_program_that_it_cannot_enter_is_refused(tmp_path, standin_card):
    def built(name, *options):
        source = '#include <stdio.h>\nint main() { puts("ran"); }'
        command = ["gcc", "-xc", "-", "-o", tmp_path / name, *options]
        subprocess.run(command, input=source, text=True, check=True)
        return tmp_path / name

    def written(name, content):
        (tmp_path / name).write_bytes(content)
        (tmp_path / name).chmod(0o755)
        return tmp_path / name

    cases = [
        (static := built("static", "-static"), "linked statically"),
        (written("script", f"#!/usr/bin/env {static}\n".encode()), "linked statically"),
        (written("bare", b"echo ran"), "nor a script"),
        (written("short", static.read_bytes()[:30]), "would run with no cap"),
        (built("foreign", "-Wl,--dynamic-linker=/bin/false"), "its loader says"),
    ]
    if os.geteuid() == 0:
        os.chown(privileged := built("privileged"), 1, 1)
        privileged.chmod(0o4755)
        cases.append((privileged, "privileged program"))
    for program, cause in cases:
        done = run(program)
        assert (done.returncode, done.stdout, cause in done.stderr) == (2, "", True), done
    assert run("env", static).stdout == run(built("plain")).stdout == "ran\n"


def test_a_program_with_address_sanitizer_starts(tmp_path, standin_card):
    source = "#include <cuda.h>\nint main() { size_t n; cuInit(0); cuDeviceTotalMem(&n, 0);"
    program = standin.compile_c(source + "return n >> 20; }", tmp_path / "a", "-fsanitize=address")
    assert run(program, env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}).returncode == 64


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("train.py -S", "train.py"),
        ("-u -W ignore -X dev -I jobs/train.py", "train.py"),
        ("-Sm http.server -E", "http.server"),
        ("-mvllm -S", "vllm"),
        ("-WIgnore -c -S", Path(sys.executable).name),
        ("- -S", Path(sys.executable).name),
    ],
)
def test_pythons_options_are_told_from_the_programs(words, name):
    program = Program.find([sys.executable, *words.split()])
    assert program.default_name == name


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--memory", "8G", "python"), "write GiB"),
        (("--memory", "8", "python"), "write a unit"),
        (("--memory", "0%", "python"), "above 0"),
        (("--memory", "8GiB", "--priority", "urgent", "python"), "high, normal or low"),
        (("--memory", "8GiB", "--name", "", sys.executable), "1 to 100 characters"),
        (("--memory", "8GiB", "no-such-program"), "is not found"),
        (("--memory", "8GiB", __file__), "put `python` before it"),
        (("--memory", "8GiB"), "COMMAND"),
        (("--memory", "8GiB", "--reserve", "9GiB", "python"), "more than --memory"),
        (("--memory", "10%", "--reserve", "11%", "python"), "more than --memory"),
        (("--reserve", "8", "python"), "write a unit"),
        (("--wait", "python"), "nothing to wait for"),
        (("--wait", "--memory", "1GiB", "--reserve", "0", "python"), "nothing to wait for"),
        (("--min-share", "10%", sys.executable), "from 0 to 1"),
        (("--min-share", "nan", sys.executable), "from 0 to 1"),
    ],
)
def test_a_bad_call_is_refused(cli, monkeypatch, arguments, cause):
    monkeypatch.delattr(os, "execve")
    outcome = cli("run", *arguments)
    assert (outcome.code, cause in outcome.stderr) == (2, True), outcome


@pytest.mark.parametrize(
    "words",
    [
        "--memory 1GiB -- python -- -c",
        "--name=a=b --priority low --memory=1GiB python --memory 2GiB",
        "--name --memory --memory 1GiB --memory 2GiB -- -x",
        "--memory 1GiB --nmae x python",
        "--memory 1GiB --help python",
        "--memory 1GiB --",
        "--wait --reserve=0 --min-share 0.5 python --wait",
        "--wait=yes python",
        "--min_share 0.5 python",
        "python",
        "--memory",
    ],
)
def test_the_quick_parser_reads_a_call_as_typer_does(monkeypatch, words):
    calls = []

    def note(arguments, **options):
        calls.append((arguments, options))

    monkeypatch.setattr("gpustream.cli.run.start", note)
    monkeypatch.setattr(launch, "start", note)
    launch.start_if_well_formed(words.split())
    quickly, calls = calls, []
    with pytest.raises(SystemExit):
        build_app(("run",))(["run", *words.split()])
    assert quickly == calls


def test_the_help_says_that_children_share_the_cap(cli):
    assert "all its children share the cap" in " ".join(cli("run", "--help").stdout.split())


@pytest.mark.parametrize("value", ["1", "{", '{"name": "a"}', "[]"])
def test_a_variable_that_names_no_job_is_an_error_and_not_no_cap(monkeypatch, ledger, value):
    monkeypatch.setenv("GPUSTREAM_TENANT", value)
    with pytest.raises(gpustream.InputError, match="GPUSTREAM_TENANT"):
        gpustream.Runtime(simulate="t4")
