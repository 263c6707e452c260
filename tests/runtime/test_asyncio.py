"""Awaiting events, and synchronize(timeout=)."""

import asyncio
import gc
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gpustream
from support import busy, contents, fresh_host, leaks, run_python, two_slices


async def wait(event):
    await event


async def started(*events):
    tasks = [asyncio.ensure_future(wait(event)) for event in events]
    await asyncio.sleep(0.01)
    return tasks


def queued(device, stream=None):
    """An event behind some work."""
    stream = stream or device.stream
    device.allocate(64, stream).fill(1, stream)
    return stream.record()


def test_a_wait_ends_with_its_work_and_the_loop_runs_meanwhile(runtime):
    device = runtime["serve"]

    async def main():
        with busy(runtime, device.stream):
            event = device.stream.record()
            (task,) = await started(event)
            assert not task.done()
        await task
        return event.is_done()

    assert asyncio.run(main())


def test_an_event_that_is_done_needs_no_loop(runtime):
    with pytest.raises(StopIteration):
        wait(runtime["serve"].create_event()).send(None)


def test_a_thousand_waits_hold_no_thread_and_do_not_delay_another_devices(sim_runtime):
    serve, batch = sim_runtime

    async def main():
        threads = threading.active_count()
        with sim_runtime.simulator.hold(batch.stream):
            tasks = await started(*(queued(batch) for _ in range(1000)))
            await queued(serve)
            assert threading.active_count() == threads
            assert not any(task.done() for task in tasks)
        await asyncio.gather(*tasks)

    asyncio.run(main())


def test_cancelled_waits_leave_nothing_and_spare_the_others():
    host = fresh_host()

    async def main():
        with gpustream.Runtime(two_slices(), simulate=host) as runtime:
            device = runtime["serve"]
            descriptors = set(Path("/proc/self/fd").iterdir())
            with host.hold():
                event = queued(device)
                cancelled, kept = await started(event, event)
                cancelled.cancel()
                with pytest.raises(asyncio.TimeoutError):
                    await asyncio.wait_for(queued(device), 0.01)
                assert (cancelled.cancelled(), kept.done()) == (True, False)
                event.close()
            await kept
            del cancelled, kept
            await asyncio.sleep(0)
            gc.collect()
            assert len(set(Path("/proc/self/fd").iterdir())) <= len(descriptors)

    asyncio.run(main())
    assert (leaks(host), host.take_violations()) == ({}, [])


def test_every_wait_raises_the_drivers_error(open_simulated):
    runtime = open_simulated(two_slices(), simulate=fresh_host())

    async def main():
        with runtime.simulator.hold():
            tasks = await started(*map(queued, runtime))
            runtime.simulator.raise_sticky_error()
            return await asyncio.gather(*tasks, return_exceptions=True)

    errors = asyncio.run(main())
    assert [(type(error), error.code) for error in errors] == [(gpustream.DriverError, 700)] * 2


def test_a_closed_event_cannot_be_awaited(sim_runtime):
    event = sim_runtime["serve"].create_event()
    event.close()
    with pytest.raises(gpustream.ClosedError):
        asyncio.run(wait(event))


def test_loops_in_several_threads_wait_at_once(sim_runtime):
    async def main(device, byte):
        buffer, pinned = device.allocate(64), device.allocate_host(64)
        for _ in range(50):
            buffer.fill(byte)
            buffer.copy_to(pinned)
            await device.stream.record()
        return set(bytes(pinned))

    with ThreadPoolExecutor(4) as pool:
        seen = pool.map(lambda n: asyncio.run(main(sim_runtime[n % 2], n + 1)), range(4))
        assert list(seen) == [{1}, {2}, {3}, {4}]


def test_a_process_exits_cleanly_in_the_middle_of_a_wait():
    done = run_python("""
        import asyncio, threading, time, gpustream

        runtime = gpustream.Runtime(simulate="t4")
        device, hold = runtime[0], runtime.simulator.hold()
        hold.__enter__()
        buffer = device.allocate(64)
        buffer.fill(1)

        async def main():
            await device.stream.record()

        threading.Thread(target=asyncio.run, args=[main()], daemon=True).start()
        time.sleep(0.05)
    """)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("timeout", [0, 0.02])
@pytest.mark.parametrize("kind", ["device", "stream", "event"])
def test_synchronize_gives_up_at_its_timeout_and_the_work_goes_on(runtime, kind, timeout):
    device = runtime["serve"]
    buffer = device.allocate(4)
    with busy(runtime, device.stream):
        buffer.fill(7)
        thing = {"device": device, "stream": device.stream, "event": device.stream.record()}[kind]
        start = time.monotonic()
        with pytest.raises(TimeoutError):
            thing.synchronize(timeout=timeout)
        assert time.monotonic() - start >= timeout
    thing.synchronize(math.inf)
    thing.synchronize(timeout=0)
    assert contents(buffer) == b"\7" * 4


@pytest.mark.parametrize(
    ("timeout", "error"),
    [(-1, gpustream.ConfigError), (math.nan, gpustream.ConfigError), ("1", TypeError)],
)
def test_a_bad_timeout_is_refused_even_with_nothing_to_wait_for(sim_runtime, timeout, error):
    device = sim_runtime["serve"]
    for thing in (device, device.stream, device.create_event()):
        with pytest.raises(error):
            thing.synchronize(timeout=timeout)
