"""Every driver call of a scenario that uses each feature is made to fail in turn."""

import contextlib
import threading

import numpy as np
import pytest

import gpustream
from gpustream import Runtime, Slice
from gpustream.runtime.live import prove
from support import MIB, fresh_host, leaks

pytestmark = pytest.mark.usefixtures("no_libraries")

SLICES = [
    Slice("8MiB", priority="high", sms=16, name="serve"),
    Slice("8MiB", grow=True, name="batch"),
]


def use_every_feature(host):
    with Runtime(SLICES, simulate=host) as runtime:
        serve, batch = runtime.devices
        pinned, result = serve.allocate_host(64), bytearray(64)
        np.frombuffer(pinned, np.uint8)[:] = 7
        request, copy = serve.allocate(64), batch.allocate(64)
        with serve.urgent():
            request.copy_from(pinned, serve.upload_stream)
            serve.stream.wait(serve.upload_stream)
            start = serve.stream.record(serve.create_event(timing=True))
        batch.pace(max_wait_s=0)
        batch.stream.wait(start)
        copy.copy_from(request)
        copy.copy_to(result)
        assert result == b"\7" * 64
        end = serve.stream.record(serve.create_event(timing=True))
        end.synchronize()
        start.elapsed_ms(end)

        side = batch.create_stream(-1)
        first, second = batch.allocate(2 * MIB, side), batch.allocate(2 * MIB)
        first.fill(1, side)
        first.free()
        with batch.use(after=side):
            large = batch.allocate(3 * MIB)  # fits only once a page has moved
        large.view("float32", (-1, 4)).__dlpack__(stream=side.handle)
        second.fill(2, side)
        side.close()
        del large, second, request
        batch.trim()
        runtime.set_memory_limits({serve: "4MiB", batch: "12MiB"})
        runtime.set_memory_limits({serve: "10MiB"})
        runtime.memory_stats()
        batch.synchronize()
        assert batch.is_idle()
        assert serve.stream.priority == -5
    copy.fill(3)  # a survivor


def check_live(host):
    prove(SLICES, simulate=host)


def count_calls(host, scenario):
    before = sum(host.call_counts().values())
    scenario(host)
    assert leaks(host) == {}
    return sum(host.call_counts().values()) - before


@pytest.mark.usefixtures("quick_collection")
@pytest.mark.parametrize(
    ("scenario", "gpu_has_virtual_memory", "code"),
    [
        (use_every_feature, True, 999),
        (use_every_feature, False, 999),
        pytest.param(use_every_feature, True, 2, marks=pytest.mark.soak),
        pytest.param(use_every_feature, False, 2, marks=pytest.mark.soak),
        pytest.param(check_live, True, 999, marks=pytest.mark.soak),
    ],
)
@pytest.mark.filterwarnings("ignore:GPU 0 cannot map pages")
def test_any_one_call_can_fail(scenario, gpu_has_virtual_memory, code):
    host = fresh_host(virtual_memory=gpu_has_virtual_memory)
    count_calls(host, scenario)  # the first run loads the driver too
    calls, raised = count_calls(host, scenario), 0
    for nth in range(1, calls + 1):
        host.fail(nth=nth, code=code)
        try:
            scenario(host)
        except gpustream.Error:
            raised += 1
        assert leaks(host) == {}, nth
        assert host.cancel_failures() == 0, nth
        assert host.take_violations() == [], nth
        Runtime(SLICES, simulate=host).close()
    assert scenario is check_live or raised > calls // 3
    scenario(host)


def test_any_call_of_loading_the_driver_can_fail():
    for nth in range(1, 20):
        host = fresh_host()
        host.fail(nth=nth)
        with contextlib.suppress(gpustream.Error):
            Runtime(SLICES, simulate=host).close()
        assert (host.cancel_failures(), leaks(host)) == (0, {})
        Runtime(SLICES, simulate=host).close()


WAITS = {
    "stream": lambda device, _: device.stream.synchronize(),
    "event": lambda device, _: device.stream.record().synchronize(),
    "device": lambda device, _: device.synchronize(),
    "copy": lambda device, buffer: buffer.copy_to(bytearray(buffer.nbytes)),
    "pace": lambda device, _: [device.pace(depth=1) for _ in range(3)],
    "allocate": lambda device, buffer: (buffer.free(), device.allocate(8 * MIB)),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_sticky_error_ends_a_wait(wait):
    host, codes = fresh_host(), []
    runtime = Runtime([Slice("8MiB")], simulate=host)
    device = runtime[0]
    side = device.create_stream()
    buffer = device.allocate(64, side)

    def record_failure(device, buffer):
        try:
            wait(device, buffer)
            device.synchronize()
        except gpustream.DriverError as error:
            codes.append(error.code)

    with host.hold():
        buffer.fill(1)
        buffer.fill(1, side)
        queries = host.call_counts().get("cuEventQuery", 0)
        waiter = threading.Thread(target=record_failure, args=[device, buffer])
        waiter.start()
        while wait is not WAITS["copy"] and host.call_counts().get("cuEventQuery", 0) < queries + 5:
            assert waiter.is_alive()
        host.raise_sticky_error(700)
        waiter.join()
    assert codes == [700]
    with contextlib.suppress(gpustream.DriverError):
        runtime.close()
    del runtime, device, side, buffer
    # After a fault the driver unmaps nothing any more.
    assert set(leaks(host)) <= {"device_bytes", "mappings", "memory_handles", "reservations"}
