"""The limit is never exceeded, and nearly all of it can be used."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpustream
from gpustream import OutOfMemoryError, Slice
from support import MIB, contents, fresh_host, leaks

GIB = 1 << 30


def churn(device, seed, largest, steps=200, streams=(None,)):
    rng, live = random.Random(seed), []
    for _ in range(steps):
        with contextlib.suppress(OutOfMemoryError):
            live.append(device.allocate(1 + rng.randrange(largest), rng.choice(streams)))
        if live and rng.random() < 0.45:
            live.pop(rng.randrange(len(live))).free()
        stats = device.memory_stats()
        assert stats["in_use_bytes"] <= stats["reserved_bytes"] <= stats["limit_bytes"]


@pytest.mark.parametrize("grow", [False, True])
def test_the_whole_limit_is_one_allocation_before_and_after_a_workload(backing, open_runtime, grow):
    (device,) = open_runtime([Slice(65 * MIB, grow=grow)])
    streams = [None, device.create_stream()]
    for seed in range(2):
        device.allocate(64 * MIB, streams[seed]).fill(1, streams[seed])
        with pytest.raises(OutOfMemoryError):
            device.allocate(64 * MIB + 1)
        churn(device, seed, 9 * MIB, streams=streams)
    assert device.allocate(64 * MIB).nbytes == 64 * MIB


@pytest.mark.parametrize("grow", [False, True])
def test_a_limit_that_is_no_whole_number_of_pages_is_one_allocation(open_simulated, grow):
    limit = 17 * GIB + 6 * MIB  # pages of 8 MiB
    (device,) = open_simulated([Slice(limit, grow=grow)])
    for seed in range(3):
        churn(device, seed, 5 * GIB, steps=12)
        device.allocate(limit).fill(1)


def test_a_limit_below_the_granularity_holds_only_empty_buffers(backing, open_runtime):
    (device,) = open_runtime([Slice(MIB)])
    assert device.allocate(0).ptr == 0
    with pytest.raises(
        OutOfMemoryError, match=r"its cap ran out.*rounded down to a multiple of 2.00 MiB"
    ):
        device.allocate(1)


def test_allocations_are_aligned_and_apart(backing, runtime):
    sizes = [1, 255, 256, 257, 1000, MIB - 1, 3 * MIB + 1]
    buffers = [runtime["batch"].allocate(size) for size in sizes]
    for tag, buffer in enumerate(buffers):
        buffer.fill(tag)
    assert [buffer.ptr % 256 for buffer in buffers] == [0] * len(sizes)
    for tag, buffer in enumerate(buffers):
        assert contents(buffer) == bytes([tag]) * buffer.nbytes


def test_the_statistics_count_aligned_bytes(backing, runtime):
    device = runtime["serve"]
    kept, _ = device.allocate(1), device.allocate(0)
    device.allocate(MIB).free()
    assert device.memory_stats() == {
        "limit_bytes": 64 * MIB,
        "in_use_bytes": 256,
        "reserved_bytes": 64 * MIB,
        "peak_in_use_bytes": MIB + 256,
        "peak_reserved_bytes": 64 * MIB,
        "allocations": 3,
        "remaps": 0,
        "swapped_bytes": 0,
        "swap_outs": 0,
    }
    del kept
    assert device.memory_stats()["in_use_bytes"] == 0


def test_pages_move_from_holes_to_an_allocation_that_fits_in_none(runtime):
    device = runtime["serve"]
    buffers = [device.allocate(2 * MIB) for _ in range(32)]
    for tag, buffer in enumerate(buffers):
        buffer.fill(tag)
    del buffers[1::2], buffer
    large = device.allocate(32 * MIB)
    large.fill(255)
    assert device.memory_stats()["remaps"] >= 15
    assert contents(large) == b"\xff" * 32 * MIB
    assert [contents(kept)[::MIB] for kept in buffers] == [bytes([t, t]) for t in range(0, 32, 2)]


@pytest.mark.parametrize("grow", [False, True])
def test_threads_cannot_exceed_the_limit(backing, open_runtime, grow):
    (device,) = open_runtime([Slice(32 * MIB, grow=grow)])
    streams = [device.create_stream() for _ in range(3)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda seed: churn(device, seed, 6 * MIB, 60, streams), range(6)))
    stats = device.memory_stats()
    assert stats["in_use_bytes"] == 0
    assert 16 * MIB < stats["peak_in_use_bytes"] <= stats["peak_reserved_bytes"] <= 32 * MIB


@pytest.mark.parametrize("lack", ["attribute", "entry point", "mapping", "addresses"])
def test_regions_take_over_where_virtual_memory_is_missing(lack):
    host = fresh_host(
        virtual_memory=lack != "attribute",
        missing=["cuMemSetAccess"] if lack == "entry point" else [],
        reservable_bytes=62 * MIB if lack == "addresses" else None,
    )
    if lack == "mapping":
        host.fail("cuMemMap", code=801, times=2)
    with pytest.warns(RuntimeWarning, match="cuMemAlloc regions") as caught:
        runtime = gpustream.Runtime([Slice(64 * MIB)], simulate=host)
    assert caught[0].filename == __file__
    with runtime:
        runtime[0].allocate(64 * MIB).fill(1)
        handles = host.live_handles()
        assert (handles["allocations"], handles["device_bytes"]) == (1, 64 * MIB)
        assert "reservations" not in handles
    assert (leaks(host), host.take_violations()) == ({}, [])


@pytest.mark.parametrize(("call", "code"), [("cuMemCreate", 101), ("cuMemSetAccess", 999)])
def test_a_driver_that_reports_rdma_and_refuses_it_still_maps_pages(open_simulated, call, code):
    host = fresh_host()
    host.fail(call, code=code)
    open_simulated([Slice(64 * MIB)], simulate=host)
    assert host.cancel_failures() == 0
    assert (host.live_handles()["mappings"], host.live_handles()["reservations"]) == (32, 1)


def test_asking_for_pages_where_there_are_none_is_an_error(open_simulated, monkeypatch):
    monkeypatch.setenv("GPUSTREAM_ALLOCATOR", "vmm")
    with pytest.raises(gpustream.ConfigError, match="no virtual memory"):
        open_simulated([Slice(64 * MIB)], simulate=fresh_host(virtual_memory=False))


@pytest.mark.parametrize("nbytes", [100_000, 3 * MIB, 9 * MIB + 1, 100 * MIB, 1000 * MIB])
def test_growing_regions_take_about_what_pytorch_would(open_simulated, monkeypatch, nbytes):
    monkeypatch.setenv("GPUSTREAM_ALLOCATOR", "regions")
    (device,) = open_simulated([Slice(32 * GIB, grow=True)])
    buffers = [device.allocate(nbytes) for _ in range(min(5000, 17 * GIB // nbytes))]
    segment = 2 * MIB if nbytes <= MIB else 20 * MIB if nbytes < 10 * MIB else nbytes
    pytorch_bytes = segment * len(buffers) / (segment // nbytes)
    assert device.memory_stats()["reserved_bytes"] <= 1.05 * pytorch_bytes
