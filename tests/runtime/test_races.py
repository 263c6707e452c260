"""Threads that use, free and close the same objects, and what they may do with the GIL.

These matter most on a free-threaded build, and under ThreadSanitizer. That sees a thread's start
and end but not the interpreter's own ordering, so what is shared is made before the threads start,
and kept until they have ended.
"""

import asyncio
import contextlib
import itertools
import os
import sys
import sysconfig
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpustream
from gpustream import Runtime, Slice
from gpustream.metrics import Collector
from gpustream.runtime.core import core
from gpustream.runtime.device import resources_of
from support import MIB, fresh_host, run_python

FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))

pytestmark = pytest.mark.filterwarnings("ignore:.*hardware queues")


def race(objects, *actions):
    """A thread for each action takes it through all the objects, starting every tenth together."""
    together, errors = threading.Barrier(len(actions)), []

    def run(action):
        try:
            for index, each in enumerate(objects):
                if index % 10 == 0:
                    together.wait()
                with contextlib.suppress(gpustream.ClosedError):
                    action(each)
        except BaseException as error:
            errors.append(error)
            together.abort()

    threads = [threading.Thread(target=run, args=[action]) for action in actions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert errors == []


@pytest.fixture(params=[100, pytest.param(5000, marks=pytest.mark.soak)])
def count(request):
    return request.param


@pytest.fixture
def host():
    simulator = fresh_host()
    yield simulator
    assert simulator.take_violations() == []


@pytest.fixture
def device(host):
    with Runtime([Slice("64MiB")], simulate=host) as runtime:
        yield runtime[0]


def test_a_buffer_goes_back_once_whoever_has_it_pinned(device, count):
    buffers = [device.allocate(64) for _ in range(count)]
    free = gpustream.Buffer.free
    race(buffers, lambda b: b.fill(1), lambda b: b.view("u1"), lambda b: b.ptr, repr, free, free)
    assert (device.memory_stats()["in_use_bytes"], device.snapshot()) == (0, [])


def test_exports_race_each_other_and_a_free(device, count):
    buffers = [device.allocate(64) for _ in range(count)]

    def export(buffer):
        view = buffer.view("u1")
        interface = view.__cuda_array_interface__
        device.record_use(types.SimpleNamespace(__cuda_array_interface__=interface))

    race(buffers, export, export, lambda b: b.__dlpack__(), gpustream.Buffer.free)
    assert device.memory_stats()["in_use_bytes"] == 0


def test_a_host_buffer_outlasts_its_views(device, host, count):
    def write(pinned):
        with memoryview(pinned) as view:
            view[0] = 1

    buffers = [device.allocate_host(8) for _ in range(count)]
    free = gpustream.HostBuffer.free
    race(buffers, write, lambda b: memoryview(b).nbytes, lambda b: b.ptr, free, free)
    device.trim()
    assert "pinned_bytes" not in host.live_handles()


def test_streams_and_events_outlast_the_calls_on_them(device, host, count):
    before = host.live_handles()
    streams = [device.create_stream() for _ in range(count)]
    events = [stream.record() for stream in streams]
    stream, event = gpustream.Stream, gpustream.Event
    race(events, event.is_done, event.synchronize, device.stream.wait, event.close, event.close)
    race(streams, stream.is_idle, stream.record, lambda s: s.handle, stream.close, stream.close)
    device.synchronize()
    assert device.is_idle()
    assert host.live_handles() == before


def test_what_a_device_makes_on_first_use_is_made_once(host, count):
    def first_use(device):
        seen.append(device.upload_stream)

    for _ in range(count // 10):
        with Runtime([Slice("8MiB")], simulate=host) as runtime:
            seen = []
            race(runtime.devices, first_use, first_use, first_use)
            assert len(set(map(id, seen))) == 1


def test_a_dropped_export_makes_room_for_its_own_threads_next_allocation(device, count):
    """The free is put off, and another thread may be the one that runs it."""
    race(range(count), lambda _: device.allocate(64 * MIB).__dlpack__(), *[stats_of(device)] * 2)


def test_loans_race_their_records_tracing_and_snapshots(device, count):
    lender = resources_of(device).lender

    def borrow(_):
        lent = lend(device)
        assert lender.record_use(lent.ptr, device.stream)
        lender.lend_to_graph(256).record_stream(device.stream)

    def trace(index):
        device.trace_allocations(index % 2 == 0)

    def watch(_):
        return device.snapshot(), device.reset_peak_stats(), lender.sum_loans(0, 2**62)

    race(range(count), borrow, borrow, trace, watch)
    assert device.snapshot() == []


def test_pacing_waits_scrapes_and_resizes_race_a_close(host, count, tmp_path):
    async def finish(event):
        await event

    def request(runtime):
        serve = runtime[0]
        with serve.urgent():
            serve.allocate(64).fill(1)
            asyncio.run(finish(serve.stream.record()))

    def step(runtime):
        runtime[1].allocate(64).fill(1)
        runtime[1].pace(max_wait_s=0.001)

    def scrape(runtime):
        return list(Collector(runtime).collect())

    def resize(runtime):
        runtime.set_memory_limits({1: next(sizes)})

    def close_midway(runtime):
        if next(turns) % 10 == 9:
            runtime.close()

    # As a tenant has it, but without the tenant's thread, which starts before its files are made.
    board, folder = core.UrgencyBoard(0), os.open(tmp_path, os.O_RDONLY)
    board.move_to(folder)
    os.close(folder)
    sizes, turns = itertools.cycle(["16MiB", "8MiB"]), itertools.count()
    for _ in range(count // 50):
        slices = [Slice("8MiB", priority="high"), Slice("8MiB")]
        with Runtime(slices, simulate=host) as runtime:
            kept = list(map(resources_of, runtime))
            for rank in range(2):
                board.add(kept[rank].pacer, rank)
            race([runtime] * 20, request, request, step, step, scrape, resize, close_midway)
            del kept
    board.close()
    assert host.live_handles() == {}


def stats_of(device):
    return lambda _: [device.memory_stats() for _ in range(10)]


@pytest.mark.skipif(not FREE_THREADED, reason="needs a free-threaded Python")
def test_the_gil_stays_off():
    done = run_python("""
        import sys, gpustream

        with gpustream.Runtime({"gpu_options": {"allow_growth": True}}, simulate="t4") as runtime:
            runtime[0].allocate(8).view("u1")
        print(sys._is_gil_enabled())
    """)
    assert (done.stdout, done.stderr) == ("False\n", "")


@pytest.fixture
def no_preemption():
    """A thread keeps the GIL until it lets go."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    yield
    sys.setswitchinterval(usual)


UNDER_THE_HEAPS_LOCK = {
    "record_use of an array": lambda device, buffer, array: device.record_use(array),
    "record_use of a view": lambda device, buffer, array: device.record_use(buffer.view("u1")),
    "DLPack": lambda device, buffer, array: buffer.__dlpack__(),
    "the array interface": lambda device, buffer, array: buffer.__cuda_array_interface__,
    "a library's allocation": lambda device, buffer, array: lend(device),
    "free": lambda device, buffer, array: buffer.free(),
    "snapshot": lambda device, buffer, array: device.snapshot(),
    "reset_peak_stats": lambda device, buffer, array: device.reset_peak_stats(),
}


def lend(device):
    return resources_of(device).lender.lend(256, device.stream)


@pytest.mark.skipif(FREE_THREADED, reason="there is no GIL to hold")
@pytest.mark.usefixtures("no_preemption")
@pytest.mark.parametrize("call", UNDER_THE_HEAPS_LOCK)
def test_a_call_that_waits_for_a_resize_lets_other_threads_run(host, call):
    def pages_made():
        return host.call_counts().get("cuMemCreate", 0)

    def ran_during_a_resize(runtime, pool):
        device, calling = runtime[0], threading.Event()
        buffer, lent = device.allocate(256), lend(device)
        array = types.SimpleNamespace(__cuda_array_interface__={"data": (lent.ptr, False)})
        buffer.__dlpack_device__()  # imports, which let go of the GIL
        device.record_use(array)
        at_start = pages_made()
        # It has to outlast a time slice of the scheduler.
        resize = pool.submit(runtime.set_memory_limits, {device: "70GiB"})
        while pages_made() == at_start:
            pass
        used = pool.submit(
            lambda: (calling.set(), UNDER_THE_HEAPS_LOCK[call](device, buffer, array))
        )
        calling.wait()
        meanwhile = pages_made()
        resize.result(), used.result()
        return meanwhile < pages_made()

    # With the GIL held it never does. On a busy machine it may miss its turn.
    for _ in range(30):
        with Runtime([Slice("8MiB")], simulate=host) as runtime, ThreadPoolExecutor(2) as pool:
            if ran_during_a_resize(runtime, pool):
                return
    pytest.fail("no other thread ran until the resize was over")
