"""One device's streams are held for good, and the other still finishes whatever it does."""

import contextlib
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from gpustream import ConflictError, OutOfMemoryError, Slice
from gpustream.runtime.device import resources_of
from gpustream.runtime.simulator import Simulator
from memory.raw_work import fill_unrecorded
from support import MIB, contents, fresh_host, leaks, run_python
from tenants import eventually, listed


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


def device_mib(runtime):
    return runtime.simulator.live_handles()["device_bytes"] // MIB


def fill_the_card(runtime):
    runtime.simulator.set_foreign_bytes(runtime.memory_stats()[0]["free_bytes"])


@pytest.mark.parametrize("grow", [False, True])
def test_shrinking_is_at_once_and_lent_pages_go_when_the_work_has_run(open_pair, grow):
    serve, batch = runtime = open_pair(grow)
    buffer = lent(serve, 32 * MIB)
    with slipping(runtime, batch.stream, buffer):
        buffer.free()
        runtime.set_memory_limits({serve: 8 * MIB, batch: 64 * MIB})
        assert serve.memory_stats()["reserved_bytes"] == 8 * MIB
        assert device_mib(runtime) == 8 + 64 + 24
        whole = serve.allocate(8 * MIB)
        with pytest.raises(OutOfMemoryError, match="its cap ran out"):
            serve.allocate(1)
    eventually(lambda: device_mib(runtime) == 8 + 64)  # nobody calls the allocator
    whole.fill(1)


def test_allocations_get_in_between_the_pages_that_go(open_pair):
    serve, batch = runtime = open_pair()
    for _ in range(30):  # on a busy machine this thread may miss them all
        runtime.set_memory_limits({serve: 520 * MIB})
        buffer, seen = lent(serve, 520 * MIB), set()
        with slipping(runtime, batch.stream, buffer):
            buffer.free()
            runtime.set_memory_limits({serve: 8 * MIB})
        while surplus_bytes := resources_of(serve).memory.peek_stats()["surplus_bytes"]:
            seen.add(surplus_bytes)
            serve.allocate(8)
        if seen - {512 * MIB}:
            return
    pytest.fail("they all went under one hold of the lock")


def test_a_failing_driver_call_only_delays_the_pages(open_pair):
    serve, batch = runtime = open_pair()
    for call in ("cuEventQuery", "cuMemUnmap", "cuMemRelease"):
        buffer = lent(serve, 64 * MIB)
        with runtime.simulator.hold(batch.stream):
            batch.allocate(8).fill(1)
            buffer.free()
            runtime.set_memory_limits({serve: 8 * MIB})
            runtime.simulator.fail(call, nth=2, times=2)
        eventually(lambda: device_mib(runtime) == 8 + 8)
        runtime.simulator.cancel_failures()
        runtime.set_memory_limits({serve: 64 * MIB})


def test_a_shrink_on_a_full_card_gets_the_end_of_its_limit_later(open_simulated):
    """Its pages have 34 MiB, and the card has no room for the granules that make up the rest."""
    serve, batch = runtime = open_simulated([Slice("70GiB"), Slice(8 * MIB)], simulate=fresh_host())
    buffer = lent(serve, 70 * 1024 * MIB)
    fill_the_card(runtime)
    with slipping(runtime, batch.stream, buffer):
        buffer.free()
        runtime.set_memory_limits({serve: 1000 * MIB})
        assert 966 * MIB < serve.memory_stats()["reserved_bytes"] < 1000 * MIB
    eventually(lambda: device_mib(runtime) == 1000 + 8)
    assert serve.memory_stats()["reserved_bytes"] == 1000 * MIB
    serve.allocate(1000 * MIB)


@pytest.mark.parametrize("tenant", [None, "both"])
def test_a_resize_that_waits_holds_up_no_other_devices(
    open_simulated, tenant, tmp_path, monkeypatch
):
    monkeypatch.setenv("GPUSTREAM_LEDGER", str(tmp_path / "ledger"))
    slices = [Slice(64 * MIB), Slice(64 * MIB)]
    serve, batch = runtime = open_simulated(slices, simulate=fresh_host(), tenant=tenant)
    with ThreadPoolExecutor(2) as pool, runtime.simulator.hold(batch.stream):
        batch.allocate(64 * MIB).fill(1)
        shrink = pool.submit(runtime.set_memory_limits, {batch: 8 * MIB})
        eventually(lambda: runtime.simulator.call_counts().get("cuEventQuery"))
        pool.submit(runtime.set_memory_limits, {serve: 80 * MIB}).result(60)
        assert not shrink.done()
        assert listed() == ({tenant: 144 * MIB} if tenant else {})
    shrink.result()
    assert listed() == ({tenant: 88 * MIB} if tenant else {})


def test_the_process_exits_while_pages_go_in_the_background():
    done = run_python("""
        from gpustream import Runtime, Slice

        serve, batch = runtime = Runtime([Slice("4GiB"), Slice("8MiB")], simulate="t4")
        serve.allocate(4 << 30).__dlpack__(stream=-1)
        with runtime.simulator.hold(batch.stream):
            batch.allocate(8).fill(1)
            runtime.set_memory_limits({serve: "8MiB"})
        while runtime.memory_stats()[0]["outside_caps_bytes"] > 4 << 30:
            pass
    """)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("grow", [False, True])
def test_growing_again_takes_the_same_pages_back(open_pair, grow):
    serve, batch = runtime = open_pair(grow)
    buffer = lent(serve, 64 * MIB)
    fill_the_card(runtime)
    with slipping(runtime, batch.stream, buffer):
        for _ in range(3):
            buffer.free()
            runtime.set_memory_limits({serve: 8 * MIB})
            runtime.set_memory_limits({serve: 64 * MIB})
            buffer = lent(serve, 64 * MIB)
            assert device_mib(runtime) == 64 + 8


@pytest.mark.parametrize("calls", [1, 2])
def test_a_device_that_needs_those_very_pages_waits_for_its_own_work(open_pair, calls):
    """For longer than the second that other devices' work is given."""
    serve, batch = runtime = open_pair()
    buffer = lent(serve, 64 * MIB)
    batch.allocate(8)
    fill_the_card(runtime)
    with ThreadPoolExecutor(1) as pool:
        with slipping(runtime, batch.stream, buffer):
            buffer.free()
            if calls == 2:
                runtime.set_memory_limits({serve: 8 * MIB})
            resize = pool.submit(runtime.set_memory_limits, {serve: 8 * MIB, batch: 64 * MIB})
            assert not wait([resize], timeout=1.2 if calls == 1 else 0.1).done
        resize.result()
    assert batch.memory_stats()["reserved_bytes"] == 64 * MIB


def test_a_move_on_a_full_card_gives_up_on_a_third_device(open_simulated):
    slices = [Slice(64 * MIB), Slice(8 * MIB), Slice(8 * MIB)]
    giver, taker, third = runtime = open_simulated(slices, simulate=fresh_host())
    buffer, move = lent(giver, 64 * MIB), {giver: 8 * MIB, taker: 64 * MIB}
    fill_the_card(runtime)
    with slipping(runtime, third.stream, buffer):
        buffer.free()
        with pytest.raises(ConflictError, match=r"cannot shrink to 8.00 MiB .* yet.*Try again"):
            runtime.set_memory_limits(move)
        assert giver.memory_stats()["reserved_bytes"] == 64 * MIB
    runtime.set_memory_limits(move)
    taker.allocate(64 * MIB).fill(1)


def test_growth_that_could_never_fit_waits_for_nobody(open_pair):
    serve, batch = runtime = open_pair()
    buffer = lent(serve, 64 * MIB)
    batch.allocate(8)
    fill_the_card(runtime)
    with slipping(runtime, batch.stream, buffer):
        buffer.free()
        with pytest.raises(OutOfMemoryError, match="the card ran out"):
            runtime.set_memory_limits({serve: 8 * MIB, batch: 66 * MIB})


def test_a_growing_device_gets_what_a_shrink_left_for_it_after_its_own_work(open_simulated):
    slices = [Slice(64 * MIB), Slice(128 * MIB, grow=True)]
    giver, taker = runtime = open_simulated(slices, simulate=fresh_host())
    buffer = lent(giver, 64 * MIB)
    taker.allocate(8)
    fill_the_card(runtime)
    with ThreadPoolExecutor(1) as pool:
        with slipping(runtime, taker.stream, buffer):
            buffer.free()
            runtime.set_memory_limits({giver: 8 * MIB})
            with pytest.raises(OutOfMemoryError, match="the card ran out"):
                taker.allocate(60 * MIB)  # waiting could not help
            allocation = pool.submit(taker.allocate, 56 * MIB)
            assert not wait([allocation], timeout=0.1).done
        allocation.result().fill(1)


def test_a_refusal_names_the_pages_that_are_on_their_way_back(open_simulated):
    slices = [Slice(64 * MIB), Slice(64 * MIB, grow=True), Slice(8 * MIB)]
    giver, taker, third = runtime = open_simulated(slices, simulate=fresh_host())
    buffer = lent(giver, 64 * MIB)
    fill_the_card(runtime)
    with slipping(runtime, third.stream, buffer):
        buffer.free()
        runtime.set_memory_limits({giver: 8 * MIB})
        for _ in range(200):  # only the first waits
            with pytest.raises(OutOfMemoryError, match=r"shrunk give back 56.00 MiB"):
                taker.allocate(56 * MIB)
    taker.allocate(56 * MIB)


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


@pytest.mark.parametrize("trims", [False, True])
def test_memory_that_outlives_its_runtime_goes_once_the_work_has_run(open_simulated, trims):
    host = fresh_host()
    earlier = open_simulated([Slice(64 * MIB)], simulate=host)
    buffer = lent(earlier[0], 32 * MIB)
    earlier.close()
    (batch,) = runtime = open_simulated([Slice(8 * MIB)], simulate=host)
    with slipping(runtime, batch.stream, buffer):
        buffer.free()
        del buffer, earlier
        assert host.live_handles()["device_bytes"] == 40 * MIB
    if trims:
        batch.trim()
        assert device_mib(runtime) == 8
    eventually(lambda: device_mib(runtime) == 8)
