"""A job in the ledger: what it is promised, what it may take beyond that, and its queue."""

import contextlib
import json
import mmap
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import standin
from gpustream.host.survey import survey
from support import MIB
from tenants import DRIVER_CALLS, Failed, eventually, keepers, listed

GIB = 1024 * MIB
TOTAL_MIB, CONTEXT_MIB = 81079, 520

pytestmark = pytest.mark.usefixtures("standin_card", "_time_for_a_busy_machine")


def promised_mib():
    return sum(gpu["promised_bytes"] for gpu in survey()["gpus"]) // MIB


def waiting():
    return [job["name"] for job in survey()["waiting"]]


def outsider(tenants, mib):
    process = tenants.python()
    assert process(DRIVER_CALLS + f"start(); bool(take({mib}))")
    return process


def test_the_processes_of_a_job_share_its_cap_and_its_row(tenants, cli):
    first = tenants.job("--memory", "2GiB", "--name", "notebooks")
    second = tenants.sibling(first)
    assert (first("info()"), listed()) == ((2048, 2048), {})
    assert first("bool(take(1500))")
    assert second("take(600), info(), bool(take(500))") == (None, (548, 2048), True)
    assert second("take(50)") is None
    assert "It holds 2,000 MiB in 2 processes" in second("refusal()")
    eventually(lambda: listed("used_bytes") == {"notebooks": 2000 * MIB})
    assert listed("pids") == {"notebooks": sorted([first.pid, second.pid])}
    eventually(lambda: promised_mib() == 2000 + 2 * CONTEXT_MIB)

    assert "it holds 2,000 MiB" in cli("limit", "notebooks", "1GiB").stderr
    first.kill()
    eventually(lambda: second("info()") == (1548, 2048))
    assert cli("limit", "notebooks", "1GiB").stdout.endswith("now limited to 1,024 MiB.\n")
    assert (second("info(), take(526)"), promised_mib()) == (((524, 1024), None), 1544)
    assert cli("limit", "notebooks", "50%").code == 0
    assert second("bool(take(30_000)), info()[1]") == (True, TOTAL_MIB // 2 - CONTEXT_MIB)
    second.kill()
    eventually(lambda: listed() == {})


def test_four_quarters_fit_and_a_fifth_job_keeps_nothing(tenants):
    jobs = [tenants.job("--memory", "25%", "--name", f"shard {n}") for n in range(5)]
    jobs[4]("ok(cu.cuDevicePrimaryCtxRelease(0))")
    assert [job("bool(take(19_000))") for job in jobs[:4]] == [True] * 4
    assert jobs[4]("start(); take(2)") is None
    assert "shard 0 (id " in jobs[4]("refusal()")
    assert listed() == {f"shard {n}": (TOTAL_MIB // 4 - CONTEXT_MIB) * MIB for n in range(4)}
    jobs[0].kill()
    eventually(lambda: jobs[4]("take(19_000)"))


def test_above_its_reserve_a_job_takes_only_what_is_promised_to_nobody(tenants):
    bursty = tenants.job("--memory", "60GiB", "--reserve", "10GiB", "--name", "bursty")
    steady = tenants.job("--memory", "40GiB", "--name", "steady")
    assert bursty("burst = take(50 << 10); bool(burst)")
    assert steady("take(2)") is None
    bursty("free(burst)")
    eventually(lambda: steady("take(2)"))
    room_mib = TOTAL_MIB - (40 << 10) - 2 * CONTEXT_MIB
    assert bursty("info()") == (room_mib, 60 << 10)
    assert bursty(f"take({room_mib + 1}), bool(take({room_mib - 1}))") == (None, True)
    assert steady("bool(take((40 << 10) - 2))")
    assert listed("reserve_bytes") == {"bursty": 10 * GIB, "steady": 40 * GIB}
    assert listed() == {"bursty": 60 * GIB, "steady": 40 * GIB}


def test_a_job_without_a_cap_is_listed_and_leaves_others_their_promises(tenants, cli):
    steady = tenants.job("--memory", "70GiB", "--name", "steady")
    measured = tenants.job("--name", "measured")
    try:
        assert steady("bool(take(2))")
        assert measured("take(20 << 10), bool(take(1024))") == (None, True)
        eventually(lambda: promised_mib() == (71 << 10) + 2 * CONTEXT_MIB)
        assert "PROMISED" in cli("top").stdout.partition("PRIORITY")[2]
    finally:
        assert measured.finish() == 0


def test_admission_and_limit_count_what_outsiders_hold(tenants, cli):
    outsider(tenants, 30 << 10)
    large = tenants.job("--memory", "70GiB")
    assert (large("take(2)"), listed()) == (None, {})
    assert "Processes outside the ledger hold" in large("refusal()")
    assert tenants.job("--memory", "40GiB", "--name", "small")("bool(take(2))")
    assert "Processes outside the ledger hold" in cli("limit", "small", "70GiB").stderr
    assert listed() == {"small": 40 * GIB}


def test_between_rays_tasks_a_worker_claims_only_what_is_worth_counting(tenants):
    worker = tenants.job("--memory", "2MiB")
    worker("""
        from gpustream.host import ray_worker
        from gpustream.host.terms import Terms
        worker = ray_worker._Worker(None)
        def begin(share):
            ray_worker._terms_of_task = lambda _: Terms("task", share=share)
            worker.begin_task()
    """)
    assert worker("begin(0.25); take(20), worker.end_task(); take(2)") is None
    assert listed() == {}
    assert worker("begin(0.5); model = take(30_000); worker.end_task(); bool(model)")
    assert listed() == {"idle ray worker": 30_020 * MIB}
    with pytest.raises(Failed, match=r"ConfigError: task cannot start.*it holds 30,020 MiB"):
        worker("begin(0.25)")


def test_a_share_that_leaves_nothing_beside_the_context_says_so(tenants):
    job = tenants.job("--memory", "0.5%")
    assert job("take(0.001)") is None
    assert "too small a share" in job("refusal()")


def test_each_gpu_has_the_cap_and_only_those_in_use_are_claimed(tenants, monkeypatch):
    monkeypatch.setenv("GPUSTREAM_SIM_GPUS", ";".join(["15636365312 15531507712 40 7.5 -5 T4"] * 3))
    monkeypatch.delenv("GPUSTREAM_SIM_HOST")  # so that each UUID ends in its card's number
    job = tenants.job("--memory", "1GiB")
    assert job("[(start(n), bool(take(1024)), take(2))[1:] for n in (2, 1)]") == [(True, None)] * 2
    assert sorted(tenant["gpu"][-1] for tenant in survey()["tenants"]) == ["1", "2"]


def test_jobs_that_wait_start_in_the_order_in_which_they_came(tenants, cli):
    holder = tenants.job("--memory", "60GiB", "--name", "holder")
    holder("take(2)")
    queue = {}
    for name, size in [("large", "70GiB"), ("impatient", "5GiB"), ("small", "5GiB")]:
        queue[name] = tenants.run("--wait", "--memory", size, "--name", name)
        eventually(lambda: waiting() == list(queue))
    assert listed().keys() == {"holder"}
    assert "71,680 MiB" in cli("top").stdout.partition("Waiting for room")[2]
    assert "still waiting" in cli("limit", "large", "200GiB").stderr
    queue["impatient"].popen.send_signal(signal.SIGTERM)
    eventually(lambda: waiting() == ["large", "small"])
    holder.kill()
    assert [queue[name]("'started'") for name in ("large", "small")] == ["started"] * 2
    assert (listed(), waiting()) == ({"large": 70 * GIB, "small": 5 * GIB}, [])


def test_a_job_is_not_refused_for_one_that_has_just_ended(tenants, ledger):
    ended = tenants.job("--memory", "70GiB")
    ended("take(2)")
    (slow,) = keepers(ledger)
    job = tenants.job("--memory", "70GiB")
    os.kill(slow, signal.SIGSTOP)
    try:
        ended.kill()
        job.send("bool(take(2))")
        time.sleep(0.2)
    finally:
        os.kill(slow, signal.SIGCONT)
    assert job.receive()


def test_a_neighbours_fresh_memory_is_not_taken_for_an_outsiders(tenants):
    steady, bursty = (
        tenants.job("--memory", "50GiB"),
        tenants.job("--memory", "25GiB", "--reserve", "0"),
    )
    steady("""
        import threading
        def churn():
            start()
            while True:
                block = take(25 << 10)
                time.sleep(0.007), free(block), time.sleep(0.03)
        threading.Thread(target=churn, daemon=True).start()
    """)
    eventually(listed)
    assert bursty("{time.sleep(0.003) or info()[0] for _ in range(30)}") == {25 << 10}


def test_a_job_waits_for_an_outsider_too(tenants):
    server = outsider(tenants, 30 << 10)
    job = tenants.run("--wait", "--memory", "70GiB", "--name", "job")
    eventually(waiting)
    time.sleep(0.5)
    assert (waiting(), listed()) == (["job"], {})
    server.kill()
    assert job(DRIVER_CALLS + "start(); bool(take(70 << 10))")


@pytest.mark.parametrize(
    ("gpus", "code", "cause"), [({}, 1, "there is room for 80,559 MiB"), (None, 3, "driver")]
)
def test_a_wait_that_could_never_end_is_refused(ledger, gpus, code, cause, tmp_path):
    (tmp_path / "libcuda.so.1").write_text("broken")
    env = os.environ | ({"LD_LIBRARY_PATH": str(tmp_path)} if gpus is None else {})
    words = ["-m", "gpustream", "run", "--wait", "--memory", "100GiB", "echo", "ran"]
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, env=env)
    assert (done.returncode, done.stdout, cause in done.stderr) == (code, "", True), done


def test_a_job_whose_keeper_is_killed_keeps_its_cap_and_its_room(tenants, ledger):
    job = tenants.job("--memory", "60GiB", "--name", "job")
    job("take(2)")
    (keeper,) = keepers(ledger)
    os.kill(keeper, signal.SIGKILL)
    eventually(lambda: not keepers(ledger))
    assert tenants.job("--memory", "60GiB")("take(2)") is None
    assert job("bool(take(50 << 10)), take(20 << 10)") == (True, None)
    late = tenants.sibling(job)
    assert late("take(2)") is None
    assert "cannot reach its job's keeper" in late("refusal()")
    job.kill()
    assert "job" not in listed()


def test_a_stopped_process_holds_up_neither_its_job_nor_limit(tenants, cli):
    stopped = tenants.job("--memory", "1GiB", "--name", "job")
    running = tenants.sibling(stopped)
    stopped("take(600)")
    stopped.stop()
    assert running("[take(600) for _ in range(20)], bool(take(200))") == ([None] * 20, True)
    assert cli("limit", "job", "800MiB").code == 0
    stopped.resume()
    assert stopped("take(2)") is None


def test_a_forked_child_keeps_no_dead_parents_memory_counted(tenants):
    parent = tenants.job("--memory", "1GiB")
    other = tenants.sibling(parent)
    child = parent("take(1024); os.fork() or time.sleep(300)")
    try:
        parent.kill()
        eventually(lambda: other("take(1024)"))
    finally:
        os.kill(child, signal.SIGKILL)


def test_the_program_hears_of_a_ledger_that_cannot_be_used(ledger):
    ledger.write_text("a file")
    program = DRIVER_CALLS + "start(); print(bool(take(64)), take(2))"
    words = ["-m", "gpustream", "run", "--memory", "64MiB", sys.executable, "-c", program]
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert (done.stdout, "Not a directory" in done.stderr) == ("True None\n", True)


def test_a_job_writes_a_removed_ledger_again_as_the_first_release_reads_it(tenants, ledger):
    tenants.job("--memory", "8GiB", "--reserve", "1GiB")("take(2048)")
    shutil.rmtree(ledger, ignore_errors=True)
    eventually(lambda: promised_mib() == 2048 + CONTEXT_MIB)
    (path,) = ledger.iterdir()
    (holding,) = json.loads(path.read_text().splitlines()[0])["holdings"]
    assert (holding["limit_bytes"], holding["context_bytes"]) == (2 * GIB, CONTEXT_MIB * MIB)


# Workers take and free until they are killed. Each writes what it holds into a shared file, so the
# sums are checked without the ledger's word.
WORKERS = """
#include <cuda.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
struct { volatile long held, pid, taken, refused; } *slots;
int main(int count, char** words) {
  slots = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, open(words[1], O_RDWR), 0);
  int slot = atoi(words[2]);
  CUcontext context; CUdeviceptr address;
  srand(atoi(words[3]));
  cuInit(0); cuDevicePrimaryCtxRetain(&context, 0); cuCtxSetCurrent(context);
  for (slots[slot].pid = getpid();; usleep(2000)) {
    long mib = 2 * (1 + rand() % 15000);
    if (cuMemAlloc(&address, mib << 20)) { ++slots[slot].refused; continue; }
    slots[slot].held = mib, ++slots[slot].taken;
    usleep(rand() % 20000);
    slots[slot].held = 0;
    cuMemFree(address);
  }
}
"""


@pytest.mark.parametrize("kills", [12, pytest.param(1000, marks=pytest.mark.soak)])
def test_random_kills_leave_no_overcommit_and_nothing_held(ledger, tmp_path, kills, monkeypatch):
    """Four jobs of two processes. Each has a card of its own, so only the ledger can refuse."""
    monkeypatch.delenv("GPUSTREAM_SIM_HOST")
    worker, dice = standin.compile_c(WORKERS, tmp_path / "worker"), random.Random(26)
    (board := tmp_path / "board").write_bytes(bytes(4096))
    with board.open("r+b") as file:
        slots = memoryview(mmap.mmap(file.fileno(), 4096)).cast("q")

    def start(job):
        both = (f"{worker} {board} {2 * job + n} {dice.randrange(10**6)} &" for n in (0, 1))
        options = "--memory", "40GiB", "--reserve", dice.choice(["0", "10GiB", "30GiB"])
        command = ["-m", "gpustream", "run", *options, "sh", "-c", " ".join(both) + " wait"]
        quiet = {"stderr": subprocess.DEVNULL, "start_new_session": True}
        return subprocess.Popen([sys.executable, *command], **quiet)

    def kill(slot):
        if pid := slots[4 * slot + 1]:
            os.kill(pid, signal.SIGSTOP)
            eventually(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text())
            slots[4 * slot] = slots[4 * slot + 1] = 0  # before its room can go to another
            os.kill(pid, signal.SIGKILL)
        return bool(pid)

    def watch(seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if (held := slots[0:32:4].tolist()) == slots[0:32:4].tolist():
                assert sum(mib + CONTEXT_MIB for mib in held if mib) <= TOTAL_MIB
                assert max(held[n] + held[n + 1] for n in range(0, 8, 2)) <= 40 << 10
            time.sleep(0.001)

    jobs = [start(job) for job in range(4)]
    try:
        while kills > 0:
            watch(dice.random() / 5)
            if dice.random() < 0.1 and (alive := keepers(ledger)):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(dice.choice(alive), signal.SIGKILL)
            kills -= kill(dice.randrange(8))
            jobs = [each if each.poll() is None else start(n) for n, each in enumerate(jobs)]
    finally:
        for each in jobs:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(each.pid, signal.SIGKILL)
            each.wait()
    assert (sum(slots[2:32:4]) > 0, sum(slots[3:32:4]) > 0) == (True, True)
    eventually(lambda: not keepers(ledger) and survey()["tenants"] == [])
