import contextlib
import threading

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import gpustream
from gpustream import Slice
from gpustream.runtime.core import core
from gpustream.runtime.device import resources_of
from gpustream.runtime.live import read_sm_ids
from support import contents, fresh_host, leaks


def sm_ids(device):
    return read_sm_ids(device, core.load_kernels(resources_of(device).context))


def test_partitions_are_disjoint_and_the_others_share_the_rest(open_runtime):
    slices = [Slice("8MiB", sms=16, priority="high"), Slice("8MiB"), Slice("8MiB")]
    runtime = open_runtime(slices)
    serve, first, second = runtime.devices
    assert serve.stream.priority == serve.priority < 0
    assert (serve.sm_count, first.sm_count) == (16, runtime.plan.gpus[0].sm_count - 16)
    assert len(sm_ids(serve)) == 16
    assert sm_ids(first) == sm_ids(second)
    assert not sm_ids(serve) & sm_ids(first)


def test_data_and_waits_cross_partitions(open_runtime):
    serve, batch = open_runtime([Slice("8MiB", sms=8), Slice("8MiB")]).devices
    buffer = batch.allocate(16)
    buffer.fill(3)
    serve.stream.wait(batch.stream.record(batch.create_event()))
    assert contents(buffer, serve.stream) == b"\3" * 16


def test_events_stay_in_their_partition(open_runtime):
    serve, batch = open_runtime([Slice("8MiB", sms=8), Slice("8MiB")]).devices
    start, end = (each.stream.record(each.create_event(timing=True)) for each in (serve, batch))
    with pytest.raises(gpustream.ConfigError, match="make it on the stream's device"):
        serve.stream.record(end)
    with pytest.raises(gpustream.ConfigError, match="one GPU and SM partition"):
        start.elapsed_ms(end)


def test_a_partition_outlasts_its_work_and_waits_without_the_gil(open_simulated):
    host = fresh_host()
    runtime = open_simulated([Slice("8MiB", sms=8)], simulate=host)
    last_reference = [resources_of(runtime[0]).context]
    kernels = core.load_kernels(resources_of(runtime[0]).card.context)
    with contextlib.ExitStack() as held:
        held.enter_context(host.hold())
        kernels.spin(runtime[0].stream, 1)
        runtime.close()
        assert "green_contexts" in host.live_handles()
        ended = []
        threading.Timer(0.05, lambda: (ended.append(True), held.close())).start()
        last_reference.clear()  # here: without a GIL, the thread that made an object destroys it
        assert ended
    assert "green_contexts" not in host.live_handles()


@pytest.mark.parametrize(
    ("asked", "granted"),
    [
        ([32, None], [32, 100]),
        ([9, None, 24, None], [16, 92, 24, 92]),
        ([120, None], [120, 12]),
        ([120, 8], [120, 12]),
    ],
)
@pytest.mark.parametrize("version", [12050, 13000, 13010])
def test_no_sm_is_lost_whether_or_not_a_remainder_can_join_groups(
    open_simulated, version, asked, granted
):
    slices = [Slice("8MiB", sms=count) for count in asked]
    runtime = open_simulated(slices, simulate=fresh_host(driver_version=version))
    assert [device.sm_count for device in runtime] == granted
    partitions = {frozenset(sm_ids(device)) for device in runtime}
    assert sorted(sm for partition in partitions for sm in partition) == list(range(132))


def test_a_remainder_that_stands_alone_is_still_kept_from_survivors(open_simulated):
    host = fresh_host(driver_version=13010)
    with pytest.raises(gpustream.ConfigError, match=r"cannot give 64 \+ 64 SMs"):
        open_simulated([Slice("8MiB", sms=64), Slice("8MiB", sms=64)], simulate=host)
    with open_simulated([Slice("8MiB", sms=64)], simulate=host) as runtime:
        survivor, old_sms = runtime[0].stream, sm_ids(runtime[0])
    with open_simulated([Slice("8MiB", sms=32)], simulate=host) as runtime:
        assert not old_sms & sm_ids(runtime[0])
    with pytest.raises(gpustream.ConflictError, match="64 still belong to"):
        open_simulated([Slice("8MiB", sms=64), Slice("8MiB")], simulate=host)
    survivor.close()
    runtime = open_simulated([Slice("8MiB", sms=32), Slice("8MiB")], simulate=host)
    assert [device.sm_count for device in runtime] == [32, 100]


@pytest.mark.parametrize(
    ("card", "asked", "granted"),
    [("h100-80gb", 1, 8), ("h100-80gb", 33, 40), ("a100-40gb", 5, 8), ("t4", 3, 4)],
)
def test_the_count_really_granted_is_reported(open_simulated, card, asked, granted):
    runtime = open_simulated([Slice("8MiB"), Slice("8MiB")], simulate=card, sms={"/GPU:1": asked})
    assert runtime[1].sm_count == len(sm_ids(runtime[1])) == granted


def test_a_new_partition_avoids_one_that_survives(open_simulated):
    host = fresh_host()
    with open_simulated([Slice("8MiB", sms=64)], simulate=host) as runtime:
        survivor, old_sms = runtime[0].stream, sm_ids(runtime[0])
    with open_simulated([Slice("8MiB", sms=32), Slice("8MiB")], simulate=host) as runtime:
        assert not old_sms & (sm_ids(runtime[0]) | sm_ids(runtime[1]))
    with pytest.raises(gpustream.ConflictError, match="64 still belong to"):
        open_simulated([Slice("8MiB", sms=96)], simulate=host)
    survivor.close()
    open_simulated([Slice("8MiB", sms=96)], simulate=host).close()
    assert leaks(host) == {}


def test_one_sized_partition_is_one_split_at_its_size(open_simulated):
    host = fresh_host()
    # The model forms only 15 groups of 8, so 128 SMs cannot be merged from those.
    runtime = open_simulated([Slice("8MiB", sms=121), Slice("8MiB")], simulate=host)
    assert [len(sm_ids(device)) for device in runtime] == [128, 4]
    assert host.call_counts()["cuDevResourceGenerateDesc"] == 2  # no trial of a merge


def test_runtimes_can_follow_each_other_while_each_leaves_a_survivor(open_simulated):
    host, survivor, old_sms = fresh_host(), None, set()
    for _ in range(8):
        with open_simulated([Slice("8MiB", sms=32), Slice("8MiB")], simulate=host) as runtime:
            own, rest = map(sm_ids, runtime)
            assert len(own) == 32
            assert len(own | rest | old_sms) == len(own) + len(rest) + len(old_sms)
            if survivor:
                survivor.close()
            survivor, old_sms = runtime[0].stream, own
    survivor.close()
    assert leaks(host) == {}


def test_a_close_that_fails_gives_up_its_sms_while_its_error_is_kept(open_simulated):
    host, slices = fresh_host(), [Slice("8MiB", sms=96)]
    runtime = open_simulated(slices, simulate=host)
    host.fail("cuMemUnmap")
    with pytest.raises(gpustream.DriverError) as kept:
        runtime.close()
    assert open_simulated(slices, simulate=host)[0].sm_count == 96
    assert kept.value.call == "cuMemUnmap"


@pytest.mark.parametrize("version", [13000, 13010])
def test_recycled_streams_neither_hold_sms_nor_pile_up(open_simulated, version):
    host = fresh_host(driver_version=version)
    for sms in (96, 96, 104, 96):
        with open_simulated([Slice("8MiB", sms=sms)], simulate=host) as runtime:
            runtime[0].stream.__cuda_stream__()
            assert runtime[0].sm_count == sms
    assert host.call_counts()["cuGreenCtxCreate"] == 2


@pytest.mark.parametrize("version", [12000, 12040])
def test_an_old_driver_is_an_error_only_for_partitions(open_simulated, version):
    host = fresh_host(driver_version=version)
    with pytest.raises(gpustream.DriverError, match=r"need a driver with CUDA 12\.5"):
        open_simulated([Slice("8MiB", sms=8)], simulate=host)
    assert open_simulated([Slice("8MiB")], simulate=host)[0].sm_count == 132


@pytest.mark.parametrize("preset", ["t4", "a100-40gb", "rtx3090", "h100-80gb"])
@given(counts=st.lists(st.none() | st.integers(1, 70), min_size=1, max_size=3))
@example(counts=[54, 54])
@settings(max_examples=25)
def test_what_plan_accepts_opens_with_the_counts_that_it_announced(preset, counts):
    slices = [Slice("2MiB", sms=count) for count in counts]
    planned = gpustream.plan(slices, preset, {})
    codes = [finding.code for finding in planned.findings]
    if planned.ok and "sms-may-not-fit" not in codes:
        with gpustream.Runtime(slices, simulate=preset) as runtime:
            granted = [device.sm_count for device in runtime]
        rounded = [count not in (None, got) for count, got in zip(counts, granted, strict=True)]
        assert sum(rounded) == codes.count("sms-rounded")
