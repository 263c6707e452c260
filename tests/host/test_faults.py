"""Tenants that are killed, stopped or forked, and folders that are damaged or cannot be written."""

import fcntl
import json
import os
import random
import shutil
import signal
import subprocess
import sys

import pytest

import gpustream
from gpustream import Slice
from gpustream.host import ledger as ledgers
from gpustream.host import tenant as tenant_module
from gpustream.host.survey import survey
from support import MIB, fresh_host
from tenants import eventually, listed

GIB = 1024 * MIB

# Eight workers at a time join, resize, are urgent and leave, until they are killed. Each writes
# what it believes it has into shared memory, so the sum is checked without the ledger's word.
KILLS = """
import mmap, os, random, signal, sys, time
from gpustream import OutOfMemoryError, Runtime, Slice
import gpustream.host.membership
from gpustream.host.ledger import visiting

WORKERS, TOTAL, CONTEXT = 8, 81079, 520
shared = memoryview(mmap.mmap(-1, 8 * (WORKERS + 3))).cast("q")
ADMITTED, REFUSED, WRONG = WORKERS, WORKERS + 1, WORKERS + 2

def believe(slot, mib):
    shared[slot] = mib + CONTEXT
    snapshot = bytes(shared[:WORKERS])
    if sum(memoryview(snapshot).cast("q")) > TOTAL and snapshot == bytes(shared[:WORKERS]):
        shared[WRONG] += 1

def work(slot, dice):
    while True:
        mib = dice.randrange(2, 30_000)
        try:
            piece = Slice(mib << 20, grow=True, priority="high")
            runtime = Runtime([piece], simulate="h100-80gb", tenant=str(slot))
        except OutOfMemoryError:
            shared[REFUSED] += 1
            continue
        shared[ADMITTED] += 1
        believe(slot, mib)
        with runtime[0].urgent():
            time.sleep(dice.random() / 50)
        wanted = dice.randrange(2, 30_000)
        believe(slot, min(mib, wanted))
        try:
            runtime.set_memory_limits({0: wanted << 20})
            believe(slot, wanted)
        except OutOfMemoryError:
            pass
        shared[slot] = 0
        runtime.close()

def start(slot):
    seed = dice.random()
    if (pid := os.fork()) == 0:
        try:
            work(slot, random.Random(seed))
        finally:
            sys.excepthook(*sys.exc_info())
            shared[WRONG] += 1
            os._exit(1)
    return pid

def kill(slot):
    os.kill(pids[slot], signal.SIGSTOP)
    os.waitpid(pids[slot], os.WUNTRACED)
    shared[slot] = 0  # before its room can go to another
    os.kill(pids[slot], signal.SIGKILL)
    os.waitpid(pids[slot], 0)

dice = random.Random(16)
pids = [start(slot) for slot in range(WORKERS)]
try:
    for _ in range(int(sys.argv[1])):
        attempts = shared[ADMITTED] + shared[REFUSED]
        while shared[ADMITTED] + shared[REFUSED] < attempts + 3 and not shared[WRONG]:
            time.sleep(0.001)
        time.sleep(dice.random() / 200)
        kill(slot := dice.randrange(WORKERS))
        pids[slot] = start(slot)
finally:
    for slot in range(WORKERS):
        kill(slot)
print(shared[ADMITTED], shared[REFUSED], shared[WRONG])
"""


@pytest.fixture
def join(ledger, open_simulated):
    def open_tenant(name, size):
        return open_simulated([Slice(size, grow=True)], simulate=fresh_host(), tenant=name)

    return open_tenant


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(ledgers, "PATIENCE_S", 0.05)
    monkeypatch.setattr(tenant_module, "PATIENCE_S", 0.05)


def locks_on(folder):
    inodes = [f":{path.stat().st_ino} " for path in (folder, *folder.iterdir())]
    with open("/proc/locks") as locks:  # noqa: PTH123
        return [line for line in locks if any(inode in line for inode in inodes)]


@pytest.mark.parametrize("kills", [30, pytest.param(1000, marks=pytest.mark.soak)])
def test_random_kills_leave_no_overcommit_and_nothing_held(ledger, join, kills):
    done = subprocess.run([sys.executable, "-c", KILLS, str(kills)], capture_output=True, text=True)
    assert done.stderr == ""
    admitted, refused, wrong = map(int, done.stdout.split())
    assert (admitted > 0, refused > 0, wrong) == (True, True, 0)
    assert locks_on(ledger) == []
    join("whole card", (81079 - 520) * MIB)
    assert len(list(ledger.iterdir())) == 1


def test_one_that_goes_ahead_without_its_turn_is_seen(join, ledger, impatient, monkeypatch):
    """The second arrives after the first has found room, and before it has written that down."""
    publish = tenant_module.Tenant._publish

    def overtaken(self):
        monkeypatch.setattr(tenant_module.Tenant, "_publish", publish)
        join("second", 50 * GIB)
        publish(self)

    monkeypatch.setattr(tenant_module.Tenant, "_publish", overtaken)
    with pytest.raises(gpustream.OutOfMemoryError, match="second"):
        join("first", 50 * GIB)
    assert listed() == {"second": 50 * GIB}


def test_a_tenant_stopped_in_its_turn_keeps_its_memory_and_stalls_nobody(tenants, join, impatient):
    stopped = tenants.runtime("stopped", "50GiB")
    stopped("""
        import fcntl, os
        fcntl.flock(os.open(os.environ["GPUSTREAM_LEDGER"], os.O_RDONLY), fcntl.LOCK_EX)
    """)
    stopped.stop()
    with pytest.raises(gpustream.OutOfMemoryError, match="stopped"):
        join("large", 50 * GIB)
    join("small", GIB)
    assert listed().keys() == {"stopped", "small"}


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_a_forked_child_keeps_no_dead_parent_alive(tenants, ledger, fork):
    parent = tenants.runtime("parent", priority="high")
    child = parent(f"""
        import ctypes, os, time
        device.urgent().__enter__()
        ready, say = os.pipe()
        if (child := {fork}()) == 0:
            os.write(say, b".")
            time.sleep(300)
        os.read(ready, 1) and child
    """)
    try:
        assert listed().keys() == {"parent"}
        parent.kill()
        assert listed() == {}
        assert locks_on(ledger) == []
    finally:
        os.kill(child, signal.SIGKILL)


def test_neither_a_childs_exit_nor_reading_its_own_file_unlists_a_tenant(tenants):
    parent = tenants.runtime("parent")
    code = parent("""
        import os, pathlib, sys
        [path.read_bytes() for path in pathlib.Path(os.environ["GPUSTREAM_LEDGER"]).iterdir()]
        if (child := os.fork()) == 0:
            runtime.close()
            sys.exit(0)
        os.waitpid(child, 0)[1]
    """)
    parent.stop()
    assert (code, listed().keys()) == (0, {"parent"})


def test_a_card_that_is_promised_twice_is_reported(tenants, join, ledger, cli, caplog):
    stopped = tenants.runtime("stopped", "60GiB")
    stopped.stop()
    shutil.rmtree(ledger)
    join("next", 60 * GIB)
    assert "warning" not in cli("top").stdout
    stopped.resume()
    eventually(lambda: "123,920 MiB of it is promised" in caplog.text)
    assert "is promised 42,841 MiB more than it has" in cli("top").stdout


def raise_the_limit(path):
    record, _ = path.read_text().split("\n", 1)
    record = json.loads(record)
    record["holdings"][0]["limit_bytes"] = 70 * GIB
    request = {"format_version": 1, "token": "left behind", "size": "70GiB"}
    path.write_text(json.dumps(record).ljust(15 * 1024) + json.dumps(request))


def replace_with_a_link(path):
    path.unlink()
    path.symlink_to(path.parent.with_name("precious"))


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "garbage": lambda path: path.write_bytes(random.Random(0).randbytes(20_000)),
    "nested": lambda path: path.write_bytes(b"[" * 15_000),
    "huge": lambda path: (path.write_bytes(b"{"), os.truncate(path, 1 << 36)),
    "forged": raise_the_limit,
    "removed": lambda path: path.unlink(),
    "linked": replace_with_a_link,
    "no folder": lambda path: shutil.rmtree(path.parent, ignore_errors=True),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_tenant_keeps_its_cap_and_repairs_its_file(join, ledger, damage):
    precious = ledger.with_name("precious")
    precious.write_text("kept")
    device = join("victim", 64 * MIB)[0]
    DAMAGE[damage](*ledger.iterdir())
    eventually(lambda: listed() == {"victim": 64 * MIB})
    with pytest.raises(gpustream.OutOfMemoryError):
        device.allocate(65 * MIB)
    assert precious.read_text() == "kept"


def test_a_damaged_file_of_a_stopped_tenant_is_reported(tenants, join, ledger, impatient, caplog):
    tenants.runtime("stopped").stop()
    (path,) = ledger.iterdir()
    path.write_text('{"format_version": 1, "holdings": [{"limit_bytes": -1}]}')
    join("next", GIB)
    assert "1 live tenant that cannot be read" in caplog.text
    assert survey()["unreadable"] == [path.stem]


def test_foreign_files_and_links_are_neither_counted_nor_touched(join, ledger):
    join("real", 30 * GIB)
    (real,) = ledger.iterdir()
    (ledger / "notes.txt").write_text("mine")
    (ledger / os.fsdecode(b"\xff.tenant")).touch()
    (ledger / "00000001.tenant").symlink_to(real)
    (ledger / "00000002.tenant").symlink_to("/dev/zero")
    (ledger / "00000003.tenant").symlink_to("00000003.tenant")
    (ledger / "00000004.tenant").mkdir()
    os.mkfifo(ledger / "00000005.tenant")
    os.link(real, ledger / "00000006.tenant")
    before = set(ledger.iterdir())
    shutil.copy(real, ledger / "00000007.tenant")
    with (ledger / "00000007.tenant").open() as reader:
        fcntl.lockf(reader, fcntl.LOCK_SH)  # anyone who can read a file can do that
        join("next", 40 * GIB)
        assert sorted(tenant["name"] for tenant in survey()["tenants"]) == ["next", "real"]
    assert survey()["unreadable"] == []
    assert before < set(ledger.iterdir())


ON_A_BAD_DISK = """
import os, subprocess, sys, time
from gpustream import OutOfMemoryError, Runtime, Slice
from gpustream.host.survey import survey

folder = os.environ["GPUSTREAM_LEDGER"]
mount = lambda *words: subprocess.run(["mount", *words, folder], check=True)
mount("-t", "tmpfs", "-o", sys.argv[1], "none")
device = Runtime([Slice("64MiB")], simulate="t4", tenant="unlisted")[0]
with device.urgent():
    device.pace()
try:
    device.allocate(65 << 20)
except OutOfMemoryError:
    print("capped", os.listdir(folder))
mount("-t", "tmpfs", "-o", "size=1m", "none")
while not survey()["tenants"]:
    time.sleep(0.01)
"""


@pytest.mark.parametrize(("options", "cause"), [("size=4k", "No space"), ("ro", "Read-only")])
def test_a_full_or_read_only_disk_costs_a_warning_until_it_is_mended(ledger, options, cause):
    ledger.mkdir()
    private_mounts = ["unshare", "--map-root-user", "--mount"]
    trial = [*private_mounts, "mount", "-t", "tmpfs", "none", ledger]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    command = [*private_mounts, sys.executable, "-c", ON_A_BAD_DISK, options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.split()[0]) == (0, "capped")
    (warning,) = done.stderr.splitlines()
    assert "unlisted keeps its cap" in warning
    assert cause in warning


def test_a_ledger_that_is_no_folder_costs_a_warning(join, ledger, caplog, cli):
    ledger.write_text("a file")
    assert join("alone", GIB)[0].memory_limit_bytes == GIB
    assert "Not a directory" in caplog.text
    outcome = cli("top")
    assert (outcome.code, "Not a directory" in outcome.stderr) == (2, True)
