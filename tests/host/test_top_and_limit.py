import json
import os
import pty
import signal
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import pytest

import gpustream
from gpustream import Slice
from gpustream.host import limit
from support import MIB, fresh_host, run_python, simulator_as_the_driver
from tenants import eventually, listed

GIB = 1024 * MIB
NOBODY = 65534

pytestmark = pytest.mark.usefixtures("_time_for_a_busy_machine")


@pytest.fixture
def join(ledger, open_simulated):
    def open_tenant(name, *sizes):
        slices = [Slice(size, grow=True) for size in sizes]
        return open_simulated(slices, simulate=fresh_host(), tenant=name)

    return open_tenant


def test_top_lists_each_tenant(cli, join):
    assert "No tenants" in cli("top").stdout
    runtime = join("train", GIB)
    held = runtime[0].allocate(3 * MIB)
    eventually(lambda: listed("used_bytes")["train"])
    report = json.loads(cli("top", "--json").stdout)
    (tenant,) = report["tenants"]
    assert report["format_version"] == 1
    assert tenant == {
        "id": tenant["id"],
        "name": "train",
        "pid": os.getpid(),
        "gpu": runtime.plan.gpus[0].uuid,
        "limit_bytes": GIB,
        "used_bytes": held.nbytes,
        "reserved_bytes": 4 * MIB,
        "priority": "normal",
        "pids": [os.getpid()],
        "reserve_bytes": GIB,
        "peak_bytes": 4 * MIB,
        "uncounted_bytes": None,
        "swapped_bytes": 0,
        "swap_outs": 0,
        "paused_s": 0,
    }
    text = cli("top").stdout
    assert "(simulated)" in text
    assert f"{tenant['id']}  train  {os.getpid()}" in text
    assert "normal    1,024 MiB  3 MiB  4 MiB" in text


@pytest.mark.parametrize("name", ["007", "\x1b[2J[red]x\nforged", "1e3", "名前 \udcff", "null"])
def test_names_stay_text(cli, join, name):
    join(name, GIB)
    assert json.loads(cli("top", "--json").stdout)["tenants"][0]["name"] == name
    for outcome in (cli("top"), cli("limit", name, "2GiB")):
        assert outcome.code == 0
        assert name.split()[0].replace("\x1b", r"\x1b") in outcome.stdout
        assert "\x1b" not in outcome.stdout
        assert "\nforged" not in outcome.stdout


def test_top_loads_no_driver(join, tmp_path):
    join("train", GIB)
    program = """
        import atexit
        from gpustream.cli.main import main
        atexit.register(lambda: print("gpustream_sim" in open("/proc/self/maps").read()))
        main(["top"])
    """
    stdout = run_python(program, env=simulator_as_the_driver(tmp_path)).stdout
    assert ("train" in stdout, stdout.split()[-1]) == (True, "False")


def test_top_shows_what_nvml_sees_outside_the_ledger(cli, join, monkeypatch):
    uuid = join("train", GIB).plan.gpus[0].uuid
    record = types.SimpleNamespace
    running = [(os.getpid(), GIB), (77, 5 * GIB), (78, None)]
    nvml = record(
        NVMLError=LookupError,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 1,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetMaxMigDeviceCount=lambda _: 7,
        nvmlDeviceGetMigDeviceHandleByIndex=lambda _, slot: {}[slot],
        nvmlDeviceGetUUID=lambda _: uuid,
        nvmlDeviceGetName=lambda _: "NVIDIA H100",
        nvmlDeviceGetMemoryInfo=lambda _: record(total=80 * GIB, used=6 * GIB),
        nvmlDeviceGetComputeRunningProcesses=lambda _: [
            record(pid=pid, usedGpuMemory=used) for pid, used in running
        ],
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    report = json.loads(cli("top", "--json").stdout)
    assert [(p["pid"], p["used_bytes"]) for p in report["outside"]] == running[1:]
    assert report["gpus"][0]["used_bytes"] == 6 * GIB
    assert report["tenants"][0]["uncounted_bytes"] == GIB
    assert "UNCOUNTED" in cli("top").stdout
    assert "5,120 MiB" in cli("top").stdout.partition("Outside the ledger")[2]

    nvml.nvmlInit = lambda: {}["no driver"]
    assert json.loads(cli("top", "--json").stdout)["outside"] is None
    assert "Other processes are not shown" in cli("top").stdout


def test_top_refreshes_on_a_terminal_until_ctrl_c(join, interruptible):
    ours, theirs = pty.openpty()
    with subprocess.Popen([sys.executable, "-m", "gpustream", "top"], stdout=theirs) as top:
        try:
            shown = b""
            while b"No tenants" not in shown:
                shown += os.read(ours, 4096)
            join("latecomer", GIB)
            while b"latecomer" not in shown:
                shown += os.read(ours, 4096)
        finally:
            top.send_signal(signal.SIGINT)
    os.close(ours), os.close(theirs)
    assert top.returncode == 0


def test_limit_returns_once_the_cap_holds(cli, join):
    device = join("train", GIB)[0]
    assert cli("limit", "train", "64MiB").stdout.endswith("is now limited to 64 MiB.\n")
    with pytest.raises(gpustream.OutOfMemoryError):
        device.allocate(65 * MIB)
    report = json.loads(cli("limit", listed("id")["train"], "50%", "--json").stdout)
    assert report["tenants"][0]["limit_bytes"] == device.memory_limit_bytes == 81079 * MIB // 2


def test_limit_says_why_not(cli, join):
    held = join("train", GIB)[0].allocate(100 * MIB)
    join("large", 70 * GIB), join("divided", GIB, GIB), join("twin", GIB), join("twin", GIB)
    before = listed()
    for arguments, code, cause in [
        (("train", "50MiB"), 1, f"({held.nbytes} bytes) in use"),
        (("train", "20GiB"), 1, "large (id"),
        (("divided", "1GiB"), 1, "2 virtual devices"),
        (("twin", "2GiB"), 2, "Give an id"),
        (("trian", "2GiB"), 2, "did you mean 'train'"),
        (("train", "4G"), 2, "write GiB"),
        (("train", "4"), 2, "write a unit"),
    ]:
        outcome = cli("limit", *arguments)
        assert (outcome.code, cause in outcome.stderr) == (code, True), outcome
    assert listed() == before


def test_a_request_that_a_stopped_tenant_missed_is_never_applied(cli, tenants, monkeypatch):
    sleeper = tenants.runtime("sleeper")
    sleeper.stop()
    monkeypatch.setattr(limit, "TIMEOUT_S", 0.05)
    outcome = cli("limit", "sleeper", "2GiB")
    assert (outcome.code, "did not answer" in outcome.stderr) == (1, True)
    sleeper.resume()
    sleeper("held = device.allocate(1)")
    eventually(lambda: listed("used_bytes")["sleeper"])
    assert listed() == {"sleeper": GIB}


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to act as another user")
def test_users_of_a_shared_folder_count_each_other_and_change_only_their_own(tenants, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o1777)
        monkeypatch.setenv("GPUSTREAM_LEDGER", folder)
        tenants.runtime("roots", "50GiB")
        other = tenants.runtime("warm-up")  # the other user may not be able to read the package
        other(f"""
            import os
            from gpustream.host.limit import change_limit
            runtime.close()
            os.setgid({NOBODY}), os.setuid({NOBODY}), os.umask(0o077)
            join = lambda size: Runtime([Slice(size, grow=True)], simulate="h100-80gb", tenant="me")
        """)
        with pytest.raises(Exception, match=r"OutOfMemoryError.*roots"):
            other("join('50GiB')")
        other("runtime = join('1GiB')")
        with pytest.raises(Exception, match="another user's"):
            other("change_limit('roots', '1GiB')")
        assert listed() == {"roots": 50 * GIB, "me": GIB}
        assert {path.stat().st_mode & 0o777 for path in Path(folder).iterdir()} == {0o644}
        tenants.close()
