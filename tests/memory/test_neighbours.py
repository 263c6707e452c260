"""One device's streams are held for good, and the other still finishes whatever it does."""

import contextlib

import pytest

from gpustream import ConflictError, Slice
from gpustream.runtime.simulator import Simulator
from memory.raw_work import fill_unrecorded
from support import MIB, contents, fresh_host, leaks


def lent(device, nbytes):
    """A buffer that a library has had, so that any stream may have work on it."""
    buffer = device.allocate(nbytes)
    buffer.__dlpack__(stream=-1)
    return buffer


@contextlib.contextmanager
def slipping(runtime, stream, buffer, gpu=0):
    """The held stream writes to the buffer, and nobody has recorded that."""
    with runtime.simulator.hold(stream):
        fill_unrecorded(runtime, buffer.ptr, 9, stream, gpu)
        yield
    stream.synchronize()


@pytest.fixture
def open_pair(open_simulated):
    return lambda grow=False: open_simulated(
        [Slice(64 * MIB, grow=grow), Slice(8 * MIB)], simulate=fresh_host()
    )


@pytest.mark.parametrize("grow", [False, True])
def test_lent_pages_move_without_a_wait_and_a_slip_is_no_fault(open_pair, grow):
    serve, batch = runtime = open_pair(grow)
    hole, _wall = lent(serve, 30 * MIB), lent(serve, MIB)
    with slipping(runtime, batch.stream, hole):
        hole.free()
        moved = serve.allocate(62 * MIB)
        moved.fill(1)
        serve.synchronize()
        assert serve.memory_stats()["remaps"] > 0
        assert runtime.simulator.live_handles()["device_bytes"] <= 72 * MIB
    assert contents(moved).count(9) == 8


@pytest.mark.parametrize("slips_on", [0, 1], ids=["this GPU", "a peer"])
def test_trim_leaves_lent_pages_for_next_time(open_simulated, slips_on):
    slices = [Slice(64 * MIB, grow=True), Slice(8 * MIB, gpu=slips_on)]
    serve, batch = runtime = open_simulated(slices, simulate=Simulator(["t4", "t4"]))
    buffer, unlent = lent(serve, 8 * MIB), serve.allocate(4 * MIB)
    with slipping(runtime, batch.stream, buffer, gpu=slips_on):
        buffer.free()
        unlent.free()
        assert serve.trim() == 4 * MIB
    with runtime.simulator.hold(batch.stream):  # later work does not count
        batch.allocate(8).fill(1)
        assert serve.trim() == 8 * MIB


def test_pages_that_trim_left_are_used_before_new_ones(open_pair):
    serve, batch = runtime = open_pair(grow=True)
    buffer = lent(serve, 40 * MIB)
    with slipping(runtime, batch.stream, buffer):
        buffer.free()
        assert serve.trim() == 0
        serve.allocate(40 * MIB).fill(1)
        assert serve.memory_stats()["reserved_bytes"] == 40 * MIB


def test_shrinking_takes_other_pages_or_gives_up_until_the_work_has_run(open_pair):
    serve, batch = runtime = open_pair()
    buffer = lent(serve, 32 * MIB)
    with slipping(runtime, batch.stream, buffer):
        buffer.free()
        runtime.set_memory_limits({serve: 32 * MIB})
        with pytest.raises(ConflictError, match=r"cannot shrink to 8.00 MiB .* yet.*Try again"):
            runtime.set_memory_limits({serve: 8 * MIB})
        assert serve.memory_stats()["reserved_bytes"] == 32 * MIB
    runtime.set_memory_limits({serve: 8 * MIB})
    serve.allocate(8 * MIB).fill(1)


def test_memory_that_a_neighbour_was_given_is_the_last_to_be_taken(open_pair):
    serve, batch = runtime = open_pair()
    other = serve.create_stream()
    shared, own = serve.allocate(32 * MIB), serve.allocate(32 * MIB, other)
    with runtime.simulator.hold(batch.stream):
        with runtime.simulator.hold(other):
            shared.fill(1, batch.stream)
            own.fill(1, other)
            del shared, own
            serve.allocate(32 * MIB).fill(2)
        serve.synchronize()


def test_pinned_memory_is_not_unpinned_beside_running_work(open_pair):
    serve, batch = runtime = open_pair()
    with runtime.simulator.hold(batch.stream):
        batch.allocate(8).fill(1)
        for size in (200, 300, 400):
            serve.allocate_host(size * MIB).free()
        serve.trim()
        assert "cuMemFreeHost" not in runtime.simulator.call_counts()
    serve.trim()
    assert "pinned_bytes" not in leaks(runtime.simulator)


def test_pinned_memory_is_unpinned_when_the_host_runs_out(open_pair):
    serve, _ = runtime = open_pair()
    serve.allocate_host(8 * MIB).free()
    runtime.simulator.fail("cuMemHostAlloc", code=2)
    kept = serve.allocate_host(MIB)
    assert leaks(runtime.simulator)["pinned_bytes"] == kept.nbytes


def test_memory_that_outlives_its_runtime_goes_once_the_work_has_run(open_simulated):
    host = fresh_host()
    earlier = open_simulated([Slice(64 * MIB)], simulate=host)
    buffer = lent(earlier[0], 32 * MIB)
    earlier.close()
    (batch,) = runtime = open_simulated([Slice(8 * MIB)], simulate=host)
    with slipping(runtime, batch.stream, buffer):
        buffer.free()
        del buffer, earlier
        assert host.live_handles()["device_bytes"] == 40 * MIB
    batch.trim()
    assert host.live_handles()["device_bytes"] == 8 * MIB
