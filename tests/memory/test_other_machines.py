"""Integrated GPUs, few addresses, WSL2 and hosts with several GPUs."""

import pytest

from gpustream import OutOfMemoryError, Slice
from gpustream.runtime.simulator import Simulator
from memory.raw_work import fill_unrecorded
from support import MIB, contents, fresh_host


@pytest.mark.parametrize("grow", [False, True])
def test_an_integrated_gpus_free_figure_is_no_gate(backing, open_simulated, grow):
    host = Simulator("t4", integrated=True)
    runtime = open_simulated([Slice("8GiB", grow=grow)], simulate=host)
    runtime[0].allocate(8192 * MIB).free()
    assert runtime.memory_stats()[0]["free_bytes"] < 4096 * MIB
    runtime.set_memory_limits({0: "12GiB"})
    assert runtime[0].allocate(12288 * MIB).nbytes == 12288 * MIB


def test_an_integrated_gpu_that_is_full_refuses_and_keeps_nothing(backing, open_simulated):
    host = Simulator("t4", integrated=True)
    (device,) = open_simulated([Slice("8GiB", grow=True)], simulate=host)
    host.set_foreign_bytes(12288 * MIB)
    with pytest.raises(OutOfMemoryError, match="the card ran out"):
        device.allocate(4096 * MIB)
    assert "device_bytes" not in host.live_handles()


@pytest.mark.parametrize("reservable", [64, 80, 127])
def test_a_refused_reservation_is_tried_smaller(open_simulated, reservable):
    host = fresh_host(reservable_bytes=reservable * MIB)
    (device,) = open_simulated([Slice(64 * MIB)], simulate=host)
    device.allocate(64 * MIB).fill(1)
    assert host.live_handles()["mappings"] == 32


def test_with_few_addresses_old_aliases_make_way(open_simulated):
    host = fresh_host(reservable_bytes=192 * MIB)
    (device,) = open_simulated([Slice(64 * MIB)], simulate=host)
    hole, _wall = device.allocate(30 * MIB), device.allocate(2 * MIB)
    hole.free()
    for size in (40, 50, 60):
        device.allocate(size * MIB).fill(size)
    assert contents(device.allocate(60 * MIB))[::MIB] == bytes([60] * 60)


def test_running_out_of_addresses_is_named(open_simulated):
    (device,) = open_simulated([Slice(64 * MIB)], simulate=fresh_host(reservable_bytes=64 * MIB))
    hole, _wall = device.allocate(30 * MIB), device.allocate(2 * MIB)
    hole.free()
    with pytest.raises(OutOfMemoryError, match="the driver's addresses ran out"):
        device.allocate(40 * MIB)


def test_a_limit_is_not_raised_beyond_the_addresses(open_simulated):
    runtime = open_simulated([Slice(64 * MIB)], simulate=fresh_host(reservable_bytes=128 * MIB))
    with pytest.raises(OutOfMemoryError, match="the driver's addresses ran out"):
        runtime.set_memory_limits({0: 256 * MIB})
    assert runtime[0].memory_stats()["reserved_bytes"] == 64 * MIB
    runtime[0].allocate(64 * MIB).fill(1)


def test_addresses_that_a_trim_gave_up_are_used_again(open_simulated):
    host = fresh_host(reservable_bytes=128 * MIB)
    (device,) = open_simulated([Slice(64 * MIB, grow=True)], simulate=host)
    for _ in range(10):
        large, _survivor = device.allocate(30 * MIB), device.allocate(2 * MIB)
        large.free()
        device.trim()
    assert host.live_handles()["reservations"] == 1


@pytest.mark.parametrize("call", ["cuMemCreate", "cuMemMap", "cuMemSetAccess"])
def test_not_ready_from_a_mapping_call_is_a_full_card(open_simulated, call):
    host = fresh_host()
    (device,) = open_simulated([Slice(64 * MIB, grow=True)], simulate=host)
    host.fail(call, code=600, times=1000)
    with pytest.raises(OutOfMemoryError, match="the card ran out"):
        device.allocate(MIB)
    host.cancel_failures()
    device.allocate(64 * MIB).fill(1)


def test_wsl2_runs_out_of_memory_like_any_other(backing, open_simulated):
    host = Simulator("t4", wsl2=True, integrated=True)  # so that the free figure stops nothing
    (device,) = open_simulated([Slice("8GiB", grow=True)], simulate=host)
    host.set_foreign_bytes(12288 * MIB)
    with pytest.raises(OutOfMemoryError, match="the card ran out"):
        device.allocate(4096 * MIB)


@pytest.mark.parametrize("moved", [False, True])
def test_a_peer_can_write_to_capped_memory(open_simulated, moved):
    slices = [Slice(8 * MIB), Slice(8 * MIB, gpu=1)]
    here, there = runtime = open_simulated(slices, simulate=Simulator(["t4", "t4"]))
    hole, _wall = here.allocate(2 * MIB), here.allocate(2 * MIB)
    hole.free()
    buffer = here.allocate(6 * MIB if moved else MIB)
    assert (here.memory_stats()["remaps"] > 0) == moved
    fill_unrecorded(runtime, buffer.ptr, 7, there.stream, gpu=1)
    there.synchronize()
    assert contents(buffer)[:8] == b"\7" * 8


def test_reuse_follows_a_peers_stream(open_simulated):
    slices = [Slice(8 * MIB), Slice(8 * MIB, gpu=1)]
    here, there = runtime = open_simulated(slices, simulate=Simulator(["t4", "t4"]))
    with runtime.simulator.hold(there.stream):
        buffer = here.allocate(8 * MIB)
        fill_unrecorded(runtime, buffer.ptr, 1, there.stream, gpu=1)
        buffer.record_stream(there.stream)
        buffer.free()
        again = here.allocate(8 * MIB)
        again.fill(2)
        assert not any(here.is_idle() for _ in range(3))
    assert set(contents(again)) == {2}


def test_a_peer_that_the_driver_refuses_costs_only_its_access(open_simulated):
    host = Simulator(["t4", "t4"])
    host.fail("cuMemSetAccess", code=101)
    (device,) = open_simulated([Slice(8 * MIB)], simulate=host)
    device.allocate(8 * MIB).fill(1)
    assert host.live_handles()["mappings"] == 4
