"""`run --priority`: pacing at launches, between jobs and with a Runtime's urgent() and pace()."""

import shutil

import pytest

from gpustream import Slice
from support import fresh_host
from tenants import eventually, listed

LAUNCHING = """
import standin
take(2)
kernel = ok(cu.cuModuleGetFunction(ok(cu.cuModuleLoadData(b" ")), b"any"))
stream = ok(cu.cuStreamCreate(1))

def launch(on=stream):
    ok(cu.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, on, 0, 0))

def capture():
    ok(cu.cuStreamBeginCapture(stream, 0))
    [launch() for _ in range(50)]
    return ok(cu.cuGraphInstantiate(ok(cu.cuStreamEndCapture(stream)), 0))

def seconds(work, times=1):
    time.sleep(0.001)
    start = time.monotonic()
    [work() for _ in range(times)]
    return time.monotonic() - start

def hold():
    global held
    held = standin.simulator().hold()
    held.__enter__()

def release():
    held.__exit__(None, None, None)

graph = capture()
replay = lambda: ok(cu.cuGraphLaunch(graph, stream))
"""


@pytest.fixture
def job(tenants, standin_driver, monkeypatch):
    """Its card has the UUID that `simulate=` gives, so to the ledger they are the same."""
    for name, value in standin_driver.items():
        monkeypatch.setenv(name, value)
    started = []

    def start(priority, *options):
        process = tenants.job(
            "--memory", "1GiB", "--priority", priority, "--name", priority, *options
        )
        process(LAUNCHING)
        started.append(process)
        return process

    yield start
    for process in started:
        if process.popen.poll() is None:
            assert process("standin.take_complaints()") == []
            assert process.finish() == 0


@pytest.fixture
def device(ledger, open_simulated):
    def open_device(priority):
        return open_simulated(
            [Slice("8MiB", priority=priority)], simulate=fresh_host(), tenant="r"
        )[0]

    return open_device


def is_urgent(batch):
    return all(batch.pace(max_wait_s=0.1, min_share=0) >= 0.1 for _ in range(2))


def goes_on(batch):
    return batch.pace(max_wait_s=100, min_share=0) < 100


def is_held(low, work="launch"):
    return low(f"min(seconds({work}) for _ in range(3))") >= 0.1


def test_a_high_job_is_urgent_for_as_long_as_it_has_unfinished_work(job, device):
    high, batch = job("high"), device(0)
    for work in ("launch()", "launch(0)", "launch(cu.CU_STREAM_PER_THREAD)", "replay()"):
        assert goes_on(batch)
        high(f"hold(); {work}")
        assert is_urgent(batch), work
        high("release()")
    high("hold(); launch()")
    assert batch.pace(max_wait_s=1.2, min_share=0) >= 1.2  # longer than a lock lasts by itself
    high.stop()
    assert goes_on(batch)
    high.resume()
    eventually(lambda: is_urgent(batch))
    high.kill()
    assert goes_on(batch)


def test_a_normal_job_is_neither_urgent_nor_held(job, device):
    normal, batch = job("normal"), device("low")
    normal("hold(); launch()")
    assert goes_on(batch)
    with device("high").urgent():
        assert normal("release(); seconds(lambda: time.sleep(0.001) or launch(), 100)") < 5
    assert listed("paused_s")["normal"] == 0


def test_a_high_job_may_destroy_and_capture_the_streams_that_are_watched(job, device):
    high, batch = job("high"), device(0)
    high("""
        for _ in range(200):
            launch(short_lived := ok(cu.cuStreamCreate(1)))
            ok(cu.cuStreamDestroy(short_lived))
        with standin.kernels_take(0.002):
            for _ in range(10):
                launch()
                ok(cu.cuStreamBeginCapture(stream, 0))
                time.sleep(0.003)
                ok(cu.cuStreamEndCapture(stream))
        launch(0), ok(cu.cuCtxSynchronize()), ok(cu.cuDevicePrimaryCtxReset(0))
    """)
    assert goes_on(batch)


def test_a_low_job_holds_launches_and_replays_but_never_in_a_capture(job, ledger):
    low, high = job("low", "--min-share", "0"), job("high")
    high("hold(); launch()")
    low("ok(cu.cuStreamBeginCapture(lost := ok(cu.cuStreamCreate(1)), 2))")
    low("ok(cu.cuStreamDestroy(lost))")
    eventually(lambda: is_held(low))
    assert is_held(low, "replay")
    assert low("seconds(capture)") < 50 * 0.1
    assert listed("paused_s")["low"] > 0.3
    shutil.rmtree(ledger, ignore_errors=True)
    eventually(lambda: len(listed()) == 2 and is_held(low))
    high("release()")
    eventually(lambda: not is_held(low))


def test_a_low_job_gives_way_to_a_runtime_and_keeps_its_share(job, device):
    low = job("low", "--min-share", "0.5")
    with device("high").urgent():
        low("step = lambda: time.sleep(0.005) or launch()")
        eventually(lambda: low("step()") or listed("paused_s")["low"])
        before_s = listed("paused_s")["low"]
        total_s = low("seconds(step, 100)")
    eventually(lambda: listed("paused_s")["low"] - before_s > 0.3 * total_s, timeout_s=5)
    assert listed("paused_s")["low"] - before_s < 0.7 * total_s


def test_a_low_job_keeps_a_short_queue_only_beside_a_more_urgent_tenant(job):
    def seconds_to_queue():
        return low("""
            with standin.kernels_take(0.02):
                taken = seconds(lambda: time.sleep(0.001) or launch(), 20)
            ok(cu.cuCtxSynchronize())
            taken
        """)

    low = job("low")
    eventually(lambda: seconds_to_queue() < 0.2)
    high = job("high")
    eventually(lambda: seconds_to_queue() >= 18 * 0.02)
    assert listed("paused_s")["low"] == 0
    high.kill()
    eventually(lambda: seconds_to_queue() < 0.2)


def test_a_low_job_whose_work_waits_for_a_later_launch_goes_on(job):
    low, _ = job("low"), job("high")
    assert low("hold(); taken = seconds(lambda: time.sleep(0.2) or launch(), 3); release(); taken")


def test_a_low_program_that_calls_pace_is_held_there_and_not_twice(job, device):
    low = job("low", "--min-share", "0")
    low("import gpustream; (own,) = gpustream.Runtime([gpustream.Slice('8MiB', priority='high')])")
    with device(0).urgent():
        eventually(lambda: is_held(low))
        assert low("own.pace(max_wait_s=0.1, min_share=0)") >= 0.1
        assert not is_held(low)
