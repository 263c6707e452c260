"""sleep(), wake(), and what is swappable."""

import concurrent.futures
import os
import threading

import pytest

from gpustream import ConfigError, ConflictError, DriverError, OutOfMemoryError, Slice
from gpustream.runtime.swap_space import swap_space_bytes
from models import Model, OpenBlock, in_thread, is_waiting, swapped_mib
from support import MIB, busy, contents, fresh_host


def stats_mib(device, *keys):
    return [device.memory_stats()[f"{key}_bytes"] / MIB for key in keys]


def test_a_model_leaves_and_comes_back_with_its_writes(open_runtime):
    runtime = open_runtime([Slice("256MiB", grow=True)])
    model = Model(device := runtime[0], 40, 0.25, 3, 30)
    with device.use():
        result = device.allocate(5)
        result.copy_from(b"stays")
    free_bytes = runtime.memory_stats()[0]["free_bytes"]
    for round_ in (1, 2):
        device.sleep()
        assert device.is_asleep
        assert stats_mib(device, "swapped", "reserved") == [73.25, 2]
        assert runtime.memory_stats()[0]["free_bytes"] >= free_bytes + 73 * MIB
        assert contents(result) == b"stays"
        assert device.is_asleep
        model.check()
        assert not device.is_asleep
        assert device.memory_stats()["swap_outs"] == round_
        model.rewrite()
    device.sleep()
    device.wake()
    assert stats_mib(device, "swapped") == [0]


def test_a_device_without_swappable_memory_has_nothing_to_do(sim_runtime):
    device = sim_runtime[0]
    device.sleep()
    device.wake()
    assert not device.is_asleep


@pytest.mark.parametrize(
    ("grow", "host", "cause"),
    [(False, {}, "grow=True"), (True, {"integrated": True}, "memory of its own")],
)
def test_a_device_that_cannot_swap_says_why(open_simulated, grow, host, cause):
    (device,) = open_simulated([Slice("64MiB", grow=grow)], simulate=fresh_host(**host))
    with pytest.raises(ConfigError, match=cause), device.use(swappable=True):
        pass


def test_the_innermost_block_of_the_device_decides(card):
    a, b = runtime = card(256, 0, 0)
    with a.use(swappable=True), concurrent.futures.ThreadPoolExecutor(1) as pool:
        kept = [a.allocate(MIB), pool.submit(a.allocate, 2 * MIB).result()]
        kept.append(in_thread(a.allocate, 4 * MIB).result())  # a bare thread is in no block
        with a.use():
            kept.append(a.allocate(8 * MIB))
        with b.use():
            kept += [a.allocate(16 * MIB), b.allocate(32 * MIB)]
    a.sleep()
    b.sleep()
    assert swapped_mib(runtime) == [1 + 2 + 16, 0]


def test_swappable_memory_counts_against_the_cap_even_asleep(card):
    (device,) = card(1024, 0)
    model = Model(device, 200)
    device.sleep()
    with pytest.raises(OutOfMemoryError, match="its cap ran out"):
        device.allocate(58 * MIB)
    rest = device.allocate(56 * MIB)
    assert stats_mib(device, "in_use", "peak_in_use", "peak_reserved") == [256, 256, 256]
    with pytest.raises(OutOfMemoryError, match="its cap ran out"), device.use(swappable=True):
        device.allocate(1)
    model.check()
    assert [each.nbytes for each in device.snapshot()] == [200 * MIB, rest.nbytes]


def test_each_kind_of_memory_can_have_the_whole_cap_in_turn(card):
    (device,) = card(1024, 0)
    for swappable in (True, False, True):
        with device.use(swappable=swappable):
            device.allocate(256 * MIB).fill(1)


def test_a_limit_cannot_go_below_a_sleeping_model(card):
    (device,) = runtime = card(1024, 0)
    model = Model(device, 64, 64)
    device.sleep()
    with pytest.raises(ConfigError, match="cannot shrink"):
        runtime.set_memory_limits({device: "100MiB"})
    model.weights.pop()
    runtime.set_memory_limits({device: "64MiB"})
    model.check()


def test_what_is_freed_while_asleep_does_not_come_back(card):
    (device,) = card(256, 0)
    model = Model(device, 64, 10, 64)
    device.sleep()
    del model.weights[0]
    assert stats_mib(device, "swapped") == [74]
    model.check()
    assert stats_mib(device, "reserved") == [74]
    device.sleep()
    model.weights.clear()
    assert not device.is_asleep
    Model(device, 256).check()


def test_sleep_waits_for_blocks_and_work(card):
    (device,) = runtime = card(256, 0)
    model = Model(device, 8)
    with pytest.raises(ConflictError, match="inside one of its own"), device.use():
        device.sleep()
    block = OpenBlock(device)
    with busy(runtime, device.create_stream()):
        asleep = in_thread(device.sleep)
        assert is_waiting(asleep)
        block.end()
        assert is_waiting(asleep)
    asleep.result()
    assert device.is_asleep
    model.check()


def test_sleep_gives_up_on_a_block_that_stays_open(card):
    (device,) = card(256, 0, swap_wait_s=0.05)
    model, block = Model(device, 8), OpenBlock(device)
    with pytest.raises(ConflictError, match=r"after 0\.05 s"):
        device.sleep()
    block.end()
    model.check()


def test_a_wake_is_all_or_nothing(card):
    a, b = runtime = card(100, 0, 0)
    model = Model(a, 80)
    a.sleep()
    other = b.allocate(40 * MIB)
    with pytest.raises(OutOfMemoryError, match=r"cannot bring back 80\.00 MiB") as refusal:
        a.wake()
    assert (refusal.value.device, refusal.value.requested_bytes) == (a.name, 80 * MIB)
    assert swapped_mib(runtime) == [80, 0]
    assert stats_mib(a, "reserved") == [0]
    other.free()
    model.check()


def test_pinned_memory_is_kept_and_stays_under_the_budget(card):
    a, b = runtime = card(256, 0, 0, swap_space="100MiB")
    first, second = Model(a, 70), Model(b, 40)
    for _ in range(3):
        a.sleep()
        a.wake()
    assert runtime.simulator.call_counts()["cuMemHostAlloc"] == 3
    a.sleep()
    with pytest.raises(OutOfMemoryError, match=r"\(b\) cannot sleep.*swap_space of 100\.00 MiB"):
        b.sleep()
    assert swapped_mib(runtime) == [70, 0]
    assert runtime.simulator.live_handles()["pinned_bytes"] == 96 * MIB
    first.check()
    second.check()
    a.trim()
    assert "pinned_bytes" not in runtime.simulator.live_handles()


def test_a_host_that_cannot_pin_leaves_the_model_on_the_card(card):
    (device,) = runtime = card(256, 0)
    model = Model(device, 70)
    runtime.simulator.fail("cuMemHostAlloc", nth=2, code=2, times=2)
    with pytest.raises(OutOfMemoryError, match="the host cannot pin"):
        device.sleep()
    assert stats_mib(device, "swapped", "reserved") == [0, 70]
    model.check()


@pytest.mark.parametrize(
    "call", ["cuMemcpyDtoHAsync", "cuEventRecord", "cuMemUnmap", "cuMemRelease"]
)
def test_a_failed_sleep_leaves_the_model_on_the_card(card, call):
    (device,) = runtime = card(256, 0)
    model = Model(device, 70)
    runtime.simulator.fail(call, nth=2)
    with pytest.raises(DriverError, match=call):
        device.sleep()
    assert stats_mib(device, "swapped", "reserved") == [0, 70]
    model.check()


@pytest.mark.parametrize("call", ["cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemcpyHtoDAsync"])
def test_a_failed_wake_leaves_the_model_on_the_host(card, call):
    (device,) = runtime = card(256, 0)
    model = Model(device, 70)
    device.sleep()
    runtime.simulator.fail(call, nth=2)
    with pytest.raises(DriverError, match=call):
        device.wake()
    assert stats_mib(device, "swapped", "reserved") == [70, 0]
    model.check()


@pytest.mark.parametrize(
    "use",
    [
        lambda device, buffer: buffer.fill(1),
        lambda device, buffer: contents(buffer),
        lambda device, buffer: buffer.copy_from(bytes(MIB)),
        lambda device, buffer: device.allocate(MIB).copy_from(buffer),
        lambda device, buffer: device.record_use(buffer),
        lambda device, buffer: device.record_use(buffer.view("uint8")),
        lambda device, buffer: buffer.__dlpack__(),
        lambda device, buffer: buffer.__dlpack__(stream=-1),
        lambda device, buffer: buffer.__cuda_array_interface__,
    ],
)
def test_our_own_calls_wake_a_buffer(card, use):
    a, b = card(256, 0, 0)
    model = Model(a, 1)
    a.sleep()
    use(b, model.weights[0])
    assert not a.is_asleep


def test_record_use_keeps_a_model_for_the_rest_of_the_block_and_its_work(card):
    a, b = runtime = card(100, 0, 0, swap_wait_s=0.05)
    model = Model(a, 80)
    with b.use():
        b.record_use(model.weights[0])
        with pytest.raises(OutOfMemoryError, match=r"\(a\) is in a use"):
            b.allocate(40 * MIB)
    with busy(runtime, b.stream), pytest.raises(ConflictError, match="unfinished work"):
        a.sleep()
    a.sleep()


def test_a_buffer_can_be_read_after_close(card):
    (device,) = runtime = card(256, 0)
    with device.use(swappable=True):
        buffer = device.allocate(5)
        buffer.copy_from(b"hello")
    device.sleep()
    runtime.close()
    assert contents(buffer) == b"hello"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_refuses_and_harms_nothing(card):
    (device,) = card(256, 0)
    model = Model(device, 8)
    device.sleep()
    if (child := os.fork()) == 0:
        try:
            model.weights.clear()
            device.wake()
        except DriverError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    model.check()


def test_ctrl_c_in_the_middle_of_a_wake_loses_nothing(card, interruptible):
    (device,) = runtime = card(256, 0)
    model = Model(device, 200)
    device.sleep()
    (held := runtime.simulator.hold()).__enter__()
    threading.Timer(0.05, os.kill, (os.getpid(), 2)).start()
    threading.Timer(0.4, held.__exit__, (None, None, None)).start()
    with pytest.raises(KeyboardInterrupt):
        device.wake()
    assert stats_mib(device, "swapped", "reserved") == [200, 0]
    model.check()


@pytest.mark.parametrize(
    ("group", "files", "half_gib"),
    [
        ("0::/", {"memory.max": "max"}, 32),
        ("0::/a/b", {"a/memory.max": 12 << 30, "a/memory.stat": f"anon {2 << 30}\nfile 9"}, 5),
        ("4:memory:/docker/1", {"memory/memory.limit_in_bytes": 8 << 30}, 4),
    ],
)
def test_the_default_swap_space_is_half_of_what_is_left(tmp_path, group, files, half_gib):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": group, "proc/meminfo": f"MemAvailable:   {64 << 20} kB"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert swap_space_bytes(None, tmp_path) == half_gib << 30


@pytest.mark.parametrize("options", [{"swap_space": "lots"}, {"swap_wait_s": -1}])
def test_a_bad_option_is_refused(open_simulated, options):
    with pytest.raises(ConfigError, match=r"'lots' is not a size|swap_wait_s must be"):
        open_simulated([Slice("64MiB")], **options)
    open_simulated([Slice("64MiB")])
