"""Who leaves a full card, who waits, and for how long."""

import asyncio
import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpustream import OutOfMemoryError, Slice
from models import Model, OpenBlock, in_thread, is_waiting, swapped_mib
from support import MIB, busy, contents, fresh_host


def test_five_models_take_turns_on_a_card_with_room_for_two(card):
    runtime = card(90, *[0] * 5)
    models = [Model(device, 30, 0.5, 9) for device in runtime]
    draw = random.Random(0)
    for model in draw.choices(models, k=12):
        model.check()
        with model.device.use():
            model.rewrite()
    assert all(device.memory_stats()["swap_outs"] for device in runtime)
    for model in models:
        model.check()


def test_only_the_shortfall_leaves_the_least_urgent_and_least_recent_first(card):
    runtime = card(160, "high", 0, 0, "low", 0)
    models = [Model(device, *[2] * 16) for device in runtime.devices[:4]]
    models[1].check()
    taken = [runtime[4].allocate(42 * MIB)]
    assert swapped_mib(runtime) == [0, 0, 0, 10, 0]
    taken.append(runtime[4].allocate(26 * MIB))
    assert swapped_mib(runtime) == [0, 0, 4, 32, 0]
    taken.append(runtime[4].allocate(62 * MIB))
    assert swapped_mib(runtime) == [2, 32, 32, 32, 0]


def test_idle_pages_go_before_a_model_does(card):
    a, b, c = runtime = card(100, 0, 0, 0)
    first, second = Model(a, 40), Model(b, 40)
    a.sleep()
    c.allocate(60 * MIB).free()
    first.check()
    assert swapped_mib(runtime) == [0, 0, 0]
    second.check()


def test_nothing_leaves_for_a_request_that_can_never_fit(card):
    a, b = runtime = card(100, 0, 0)
    model = Model(a, 40)
    with pytest.raises(OutOfMemoryError, match="would not make enough room"):
        b.allocate(120 * MIB)
    assert swapped_mib(runtime) == [0, 0]
    model.check()


def test_a_full_swap_space_is_named(card):
    a, b = card(100, 0, 0, swap_space="32MiB")
    model = Model(a, 80)
    with pytest.raises(OutOfMemoryError, match=r"the card ran out.*swap_space of 32\.00 MiB"):
        b.allocate(80 * MIB)
    assert not a.is_asleep
    model.check()


def test_a_fixed_device_that_is_enlarged_takes_a_models_room(open_simulated):
    slices = [Slice("256MiB", grow=True), Slice("16MiB")]
    a, fixed = runtime = open_simulated(slices, simulate=fresh_host())
    model = Model(a, *[2] * 16)
    runtime.simulator.set_foreign_bytes(runtime.memory_stats()[0]["free_bytes"])
    runtime.set_memory_limits({fixed: "24MiB"})
    assert swapped_mib(runtime) == [8, 0]
    runtime.set_memory_limits({fixed: "16MiB"})
    model.check()


def test_a_busy_model_is_passed_over_and_then_waited_for(card):
    a, b, c = runtime = card(80, "low", 0, 0)
    models = [Model(a, 40), Model(b, 40)]
    with busy(runtime, a.stream):
        taken = c.allocate(40 * MIB)
        assert swapped_mib(runtime) == [0, 40, 0]
        woken = in_thread(b.wake)
        assert is_waiting(woken)
    woken.result()
    assert swapped_mib(runtime) == [40, 0, 0]
    taken.free()
    for model in models:
        model.check()


def test_the_wait_ends_at_the_stated_time_and_names_the_block(card):
    a, b = card(40, 0, 0, swap_wait_s=0.1)
    models, block = [Model(a, 40), Model(b, 40)], OpenBlock(b)
    start = time.monotonic()
    with pytest.raises(OutOfMemoryError, match=r"waited 0\.1 s .* blocks of /device:GPU:1 \(b\)"):
        models[0].check()
    assert time.monotonic() - start >= 0.1
    block.end()
    models[0].check()


def test_the_most_urgent_waiter_is_served_first(card):
    runtime = card(40, "low", 0, "high", 0)
    models, served = [Model(device, 40) for device in runtime], []
    block = OpenBlock(runtime[3])

    def serve(device):
        with device.use():
            served.append(device.label)

    waiters = []
    for device in runtime.devices[:3]:
        waiters.append(in_thread(serve, device))
        assert is_waiting(waiters[-1])
    block.end()
    for waiter in waiters:
        waiter.result()
    assert served == ["c", "b", "a"]
    models[3].check()


def test_a_thread_does_not_wait_for_its_own_block(card):
    a, b = card(40, 0, 0, swap_wait_s=1e6)
    models = [Model(a, 40), Model(b, 40)]
    with b.use(), pytest.raises(OutOfMemoryError, match=r"\(b\) is in a use"):
        models[0].check()


def test_of_two_blocks_that_need_each_others_room_the_less_urgent_fails(card):
    runtime = card(80, "high", 0, swap_wait_s=1e6)
    models, both_open = [Model(device, 40) for device in runtime], threading.Barrier(2)

    def grow(device):
        with device.use():
            both_open.wait()
            device.allocate(20 * MIB)

    urgent, other = (in_thread(grow, device) for device in runtime)
    assert "waiting for room themselves" in str(other.exception())
    urgent.result()
    del other
    models[1].check()


def test_an_allocation_stops_waiting_once_its_own_device_has_freed_enough(card):
    a, b = card(60, 0, 0, swap_wait_s=1e6)
    model, block, temporary = Model(a, 40), OpenBlock(a), b.allocate(20 * MIB)
    waiter = in_thread(b.allocate, 20 * MIB)
    assert is_waiting(waiter)
    temporary.free()
    waiter.result()
    block.end()
    model.check()


def test_blocks_that_keep_overlapping_do_not_starve_a_waiter(card):
    a, b = card(40, 0, 0, swap_wait_s=1e6)
    models, block = [Model(a, 40), Model(b, 40)], OpenBlock(b)
    waiter = in_thread(models[0].check)
    assert is_waiting(waiter)
    newcomer = in_thread(models[1].check)
    assert is_waiting(newcomer)
    block.end()
    waiter.result()
    newcomer.result()


def test_an_urgent_device_never_gives_way_to_a_less_urgent_waiter(card):
    a, b = card(40, 0, "high", swap_wait_s=1e6)
    models, block = [Model(a, 40), Model(b, 40)], OpenBlock(b)
    waiter = in_thread(models[0].check)
    assert is_waiting(waiter)
    models[1].check()
    block.end()
    waiter.result()


def test_a_third_device_serves_during_a_switch(card):
    a, b, third = runtime = card(48, 0, 0, 0)
    small = Model(third, 2)
    with third.use():
        kept = [third.allocate(MIB)]
    models = [Model(a, 40), Model(b, 40)]

    def request():
        with third.use(wait=False):
            third.allocate(3 * MIB).fill(1)
            kept[0].fill(2)

    small.check()
    request()
    third.synchronize()
    with runtime.simulator.hold():
        switch = in_thread(a.wake)
        assert is_waiting(switch)
        assert b.is_asleep
        request()
        assert not switch.done()
    switch.result()
    assert contents(kept[0]) == b"\2" * MIB
    models[1].check()


def test_a_switch_gets_more_room_if_another_process_takes_some(card):
    a, b, c = runtime = card(128, 0, 0, 0)
    models = [Model(a, 64), Model(b, 64), Model(c, 64)]
    taken_bytes = runtime.memory_stats()[0]["outside_caps_bytes"]
    runtime.simulator.fail("cuMemCreate", code=2, times=3)
    models[0].check()
    assert swapped_mib(runtime)[:2] == [0, 64]
    assert runtime.memory_stats()[0]["outside_caps_bytes"] == taken_bytes
    for model in models:
        model.check()


def test_many_threads_share_a_card_with_room_for_two(card):
    runtime = card(28, "high", 0, 0, 0, "low")
    models = [Model(device, 6, 0.5, 3) for device in runtime]

    def client(seed):
        for model in random.Random(seed).choices(models, k=15):
            model.check()

    for each in [in_thread(client, seed) for seed in range(6)]:
        each.result()


def test_coroutines_await_room_and_the_copy(card):
    a, b = runtime = card(40, 0, 0)
    models, order = [Model(a, 40), Model(b, 40)], []

    async def handle(model, name, until=None):
        order.append(name)
        if until is not None:
            await until.wait()
        model.check()

    async def main():
        go = asyncio.Event()
        holder = asyncio.create_task(b.use()(handle)(models[1], "b", go))
        waiters = [asyncio.create_task(a.use()(handle)(models[0], "a")) for _ in range(20)]
        await asyncio.sleep(0.1)
        assert (order, threading.active_count()) == (["b"], threads + 1)
        waiters.pop().cancel()
        go.set()
        await holder
        with runtime.simulator.hold():
            await asyncio.sleep(0.1)  # the loop runs, though the copy cannot
        await asyncio.gather(*waiters)
        a.sleep()

    threads = threading.active_count()
    asyncio.run(main())
    assert order == ["b"] + ["a"] * 19
    assert b.memory_stats()["swap_outs"] == 1


def test_a_coroutine_gets_the_refusal(card):
    a, b = card(40, 0, 0, swap_wait_s=0.05)
    models = [Model(a, 40), Model(b, 40)]

    async def main():
        holder = asyncio.create_task(b.use()(asyncio.sleep)(60))
        await asyncio.sleep(0)
        with pytest.raises(OutOfMemoryError, match="waited"):
            await a.use()(asyncio.sleep)(0)
        holder.cancel()

    asyncio.run(main())
    models[0].check()


def test_the_loop_takes_the_room_of_a_coroutine_that_it_cannot_wait_for(card):
    a, b = card(80, 0, 0, swap_wait_s=1e6)
    models = [Model(a, 40), Model(b, 40)]

    @b.use()
    async def suspended():
        try:
            await asyncio.sleep(60)
        finally:
            assert not b.is_asleep
            models[1].check()

    @a.use()
    async def grow():
        temporary = a.allocate(20 * MIB)
        assert b.is_asleep
        other.cancel()
        await asyncio.sleep(0.1)
        other.cancel()
        await asyncio.sleep(0.1)
        assert not other.done()
        temporary.free()

    async def main():
        await asyncio.sleep(0)
        await grow()
        await asyncio.wait([other])

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        other = loop.create_task(suspended())
        loop.run_until_complete(main())
    assert other.cancelled()


def test_a_pools_task_does_not_wait_for_a_coroutine_whose_task_is_queued_behind_it(card):
    a, b = card(80, 0, 0, swap_wait_s=1e6)
    models, go = [Model(a, 40), Model(b, 40)], threading.Event()

    async def handle(work):
        await asyncio.to_thread(work)

    def grow():
        go.wait()
        a.allocate(20 * MIB).free()

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        both = asyncio.gather(a.use()(handle)(grow), b.use()(handle)(models[1].check))
        await asyncio.sleep(0.05)
        go.set()
        await both

    asyncio.run(main())
    assert b.memory_stats()["swap_outs"] == 1


def test_a_model_does_not_come_back_while_that_would_leave_no_room_for_temporaries(card):
    a, b = runtime = card(84, 0, 0, swap_wait_s=1e6)
    models = [Model(a, 40), Model(b, 40)]
    for device in runtime:
        with device.use():
            device.allocate(10 * MIB).free()
        device.trim()
    assert a.is_asleep
    block = OpenBlock(b)
    waiter = in_thread(models[0].check)
    assert is_waiting(waiter)
    block.end()
    waiter.result()


def crowded_pair(card, **options):
    """Both models are on the card, which holds the temporaries of only one."""
    runtime = card(94, 0, 0, **options)
    models = [Model(device, 40) for device in runtime]
    for device in runtime:
        with device.use():
            device.allocate(10 * MIB).free()
    assert swapped_mib(runtime) == [0, 0]
    return runtime, models


def test_an_awake_model_waits_too_while_there_is_no_room_for_its_temporaries(card):
    (_, b), models = crowded_pair(card, swap_wait_s=1e6)
    block = OpenBlock(b)
    waiter = in_thread(models[0].check)
    assert is_waiting(waiter)
    b.allocate(30 * MIB).free()  # which takes the waiter's room, and does not wait behind it
    block.end()
    waiter.result()


def test_a_block_that_has_long_been_open_is_not_waited_for(card):
    (a, b), _models = crowded_pair(card, swap_wait_s=1)
    block = OpenBlock(b)
    time.sleep(0.5)
    start = time.monotonic()
    for _ in range(20):
        with a.use():
            pass
    assert time.monotonic() - start < 5  # half of what waiting would take
    block.end()


def test_models_that_each_fit_with_their_temporaries_do_not_run_out(card):
    runtime = card(20, "high", 0, 0, 0, 0)
    _models = [Model(device, 6) for device in runtime]

    def serve(device, count):
        for _ in range(count):
            with device.use():
                temporaries = []
                for _ in range(3):
                    temporaries.append(device.allocate(2 * MIB))
                    time.sleep(0.002)
                temporaries.clear()

    for device in runtime:
        serve(device, 1)
    for worker in [in_thread(serve, device, 10) for device in runtime]:
        worker.result()


def test_a_running_batch_job_does_not_take_the_room_that_was_made_for_a_model(card):
    serve, batch = card(220, "high", 0)
    model, stop = Model(serve, 200), threading.Event()

    def run():
        with batch.use():
            while not stop.is_set():
                temporary = batch.allocate(200 * MIB)
                time.sleep(0.002)
                temporary.free()
                time.sleep(0.002)

    job = in_thread(run)
    try:
        for _ in range(3):
            while not serve.is_asleep:
                assert is_waiting(job)
            model.check()
    finally:
        stop.set()
    job.result()


def test_the_loop_does_not_wait_behind_a_wake_that_waits_for_the_loop(card):
    a, b, c, _ = runtime = card(84, 0, 0, 0, "low", swap_wait_s=1e6)
    models = [Model(device, 20) for device in runtime]
    for device in (a, b):
        with device.use():
            device.allocate(40 * MIB).free()
        device.trim()
    a.sleep()
    for model in models[1:]:
        model.check()

    @c.use()
    async def grow():
        await asyncio.sleep(0.1)
        assert a.is_asleep  # since it and b would have no room for their temporaries
        c.allocate(30 * MIB).free()

    async def main():
        calls = b.use()(asyncio.sleep)(0.2), grow(), a.use()(asyncio.sleep)(0)
        await asyncio.gather(*calls)

    asyncio.run(main())


def test_a_streamed_response_keeps_its_model_and_a_leftover_task_awaits_it(card):
    a, b = card(40, 0, 0)
    models = [Model(a, 40), Model(b, 40)]

    async def later(go):
        await go.wait()
        models[0].check()

    @a.use()
    async def items(go):
        yield asyncio.create_task(later(go))
        yield None

    async def main():
        go, end = asyncio.Event(), asyncio.Event()
        task = await anext(response := items(go))
        other = asyncio.create_task(b.use()(end.wait)())
        await asyncio.sleep(0.1)
        assert not a.is_asleep
        await response.aclose()
        while b.is_asleep:
            await asyncio.sleep(0.01)
        go.set()
        await asyncio.sleep(0.1)
        assert not task.done()
        end.set()
        await asyncio.gather(task, other)

    asyncio.run(main())
