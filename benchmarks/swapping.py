"""How long a switch between two models takes, and what it copies, beside torch_memory_saver.

    build/libraries/torch-newest/bin/python tests/standin/run.py benchmarks/swapping.py [GIB...]

It runs on a GPU where there is one, and otherwise on the stand-in. There, the time of a switch is
that of the simulator's model, in which copies move 25 GB/s each way and driver calls take no time.
Each case has a process of its own. A switch is timed after both models have been to the host once,
and the peer is told to keep its pinned memory too. The exit code is 1 if a target is missed.
"""

from __future__ import annotations

import contextlib
import importlib.util
import math
import multiprocessing
import resource
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import gpustream

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import standin

MIB, GIB = 1 << 20, 1 << 30
LAYER_MIB = (96, 32, 64, 64)  # the weights of a transformer's layer, which also has two norms
HAS_PEER = importlib.util.find_spec("torch_memory_saver") is not None
MOST_SWITCH, MOST_COPIED, MOST_USE = 1.1, 1.02, 1.05  # the last allows for noise


def empty(nbytes: int) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


def make_weights(gib: int) -> list[torch.Tensor]:
    sizes = [mib * MIB - 8192 for mib in LAYER_MIB] + [16384] * 2
    return [empty(nbytes) for _ in range(4 * gib) for nbytes in sizes]


def fill_the_card(room_bytes: int) -> torch.Tensor:
    return empty((torch.cuda.mem_get_info()[0] - room_bytes) // (2 * MIB) * 2 * MIB)


@contextlib.contextmanager
def modelled_time() -> Iterator[None]:
    """The stand-in's pinned memory is then never written, so it may exceed the host's."""
    if not standin.ACTIVE:
        yield
        return
    resource.setrlimit(resource.RLIMIT_DATA, (resource.getrlimit(resource.RLIMIT_DATA)[1],) * 2)
    with standin.simulator().manual_clock(move_data=False):
        yield


def time_s(call: Callable[[], object], meanwhile: Callable[[], object] = lambda: None) -> float:
    """The simulator's clock moves only when the call has queued all that it can, and is polling."""
    simulator = standin.simulator()
    now_ns = simulator.now_ns if simulator else time.perf_counter_ns

    def timed() -> float:
        start_ns = now_ns()
        call()
        return (now_ns() - start_ns) / 1e9

    def count_calls() -> tuple[int, int]:
        counts = simulator.call_counts()
        return counts.get("cuEventQuery", 0), sum(n for name, n in counts.items() if "Mem" in name)

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(timed)
        meanwhile()
        seen = count_calls() if simulator else None
        while seen and not result.done():
            time.sleep(0.0002)
            polls, others = count_calls()
            if others == seen[1] and polls >= seen[0] + 6:
                simulator._control.wait_ns(now_ns() + 10**9)
            if others != seen[1] or polls >= seen[0] + 6:
                seen = count_calls()
        return result.result()


def time_one_copy(gib: int) -> float:
    with gpustream.Runtime([gpustream.Slice(GIB)]) as (device,), modelled_time():
        host, target = device.allocate_host(GIB), device.allocate(GIB)

        def copy() -> None:
            for _ in range(gib):
                target.copy_from(host)
            device.synchronize()

        return min(time_s(copy) for _ in range(2))


def time_our_switch(gib: int) -> tuple[float, int, float]:
    """Also how many requests a third device queued during one switch, and its longest."""
    slices = [gpustream.Slice((gib + 1) * GIB, grow=True) for _ in range(3)]
    swap_space = (2 * gib + 1) * GIB
    with gpustream.Runtime(slices, swap_space=swap_space) as (a, b, third), modelled_time():

        def request() -> float:
            start = time.perf_counter()
            with third.use(wait=False):
                empty(4 * MIB).fill_(1)
            return time.perf_counter() - start

        request()  # which loads its kernel
        time_s(third.synchronize)
        # The card has room for one model and no more, so all of it has to move.
        kept = [third.allocate(4 * MIB), fill_the_card(gib * GIB + 2 * MIB)]
        for device in (a, b):
            time_s(device.use(swappable=True)(lambda: kept.append(make_weights(gib))))
        del kept[0]  # which kept the loading from taking the third device's page
        times = [time_s(device.wake) for device in (a, b, a, b, a)][2:]
        assert b.memory_stats()["swapped_bytes"] >= 0.99 * gib * GIB
        requests = []

        def serve() -> None:
            while a.memory_stats()["swapped_bytes"] < GIB // 2 and b.is_asleep:
                time.sleep(0)
            while b.is_asleep and len(requests) < 200:
                requests.append(request())

        request()
        time_s(third.synchronize)
        time_s(b.wake, serve)
        time_s(third.synchronize)
        return statistics.median(times), len(requests), max(requests, default=math.inf)


def open_peer() -> Any:
    from torch_memory_saver import torch_memory_saver as saver

    saver.hook_mode = "torch"
    saver.retain_cpu_backup = True
    return saver


def time_peers_switch(gib: int) -> float:
    saver, kept = open_peer(), []
    with modelled_time():
        for tag in "ab":
            with saver.region(tag=tag, enable_cpu_backup=True):
                kept.append(make_weights(gib))
            saver.pause(tag)
        saver.resume("b")
        times = [
            time_s(lambda out=out, back=back: (saver.pause(out), saver.resume(back)))
            for out, back in ("ba", "ab", "ba")
        ]
        return statistics.median(times)


def make_tensors(trains: bool) -> list[torch.Tensor]:
    """All that is left of a small transformer that is loaded, or that has taken three steps."""
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 8).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3 if trains else 0):
        optimizer.zero_grad()
        model(torch.randn(8, 256, 768, device="cuda")).sum().backward()
        optimizer.step()
    tensors = [each for weight in model.parameters() for each in (weight, weight.grad)]
    tensors += [each for state in optimizer.state.values() for each in state.values()]
    return [each for each in tensors if each is not None and each.is_cuda]


def count_our_copy(trains: bool) -> float:
    with gpustream.Runtime([gpustream.Slice(8 * GIB, grow=True)]) as (device,):
        with device.use():
            make_tensors(trains)  # cuBLAS's workspaces, where PyTorch keeps any, are made here
        with device.use(swappable=True):
            tensors = make_tensors(trains)
        device.sleep()
        return device.memory_stats()["swapped_bytes"] / sum(each.nbytes for each in tensors)


def count_peers_copy(trains: bool) -> float:
    """It copies its segments whole. It misses backward() unless that stays in this thread."""
    saver = open_peer()
    with torch.autograd.set_multithreading_enabled(False):
        make_tensors(trains)
        with saver.region(enable_cpu_backup=True):
            tensors = make_tensors(trains)
    segments = [each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"])]
    return sum(each["total_size"] for each in segments) / sum(each.nbytes for each in tensors)


def compare_blocks() -> float:
    """use() on a device with an awake model, over use() on a fixed one, in CPU time."""
    slices = [gpustream.Slice(GIB, grow=True), gpustream.Slice(64 * MIB)]
    with gpustream.Runtime(slices) as runtime:
        with runtime[0].use(swappable=True):
            _weights = empty(MIB)
        timers = [
            timeit.Timer("with use(): pass", timer=time.thread_time, globals={"use": device.use})
            for device in runtime
        ]
        return statistics.median(timers[0].timeit(500) / timers[1].timeit(500) for _ in range(101))


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def report(name: str, ours: float, most: float, peer: float | None = None) -> bool:
    beside = "" if peer is None else f", torch_memory_saver {peer:.3f} x"
    print(f"{name:52} {ours:.3f} x{beside}, target {most}{'' if ours <= most else ': MISSED'}")
    return ours <= most


def main(sizes_gib: list[int]) -> int:
    where = "the stand-in, with the simulator's timing model" if standin.ACTIVE else "a GPU"
    print(f"PyTorch {torch.__version__} on {where}")
    if not HAS_PEER:
        print("There is no peer: pip install --no-deps torch-memory-saver")
    met = []
    for gib in sizes_gib:
        copy_s = apart(time_one_copy, gib)
        switch_s, requests, longest_s = apart(time_our_switch, gib)
        peer = apart(time_peers_switch, gib) / copy_s if HAS_PEER else None
        name = f"a switch of {gib} GiB, over one copy in ({copy_s * 1e3:.0f} ms)"
        met.append(report(name, switch_s / copy_s, MOST_SWITCH, peer))
        # The model's clock stands still meanwhile, so a request that waited would never end.
        met.append(requests > 0 and (standin.ACTIVE or longest_s < switch_s / 10))
        print(
            f"  a third device queued {requests} requests meanwhile, the longest in "
            f"{longest_s * 1e3:.2f} ms of the host's time{'' if met[-1] else ': MISSED'}"
        )
    for name, trains in (("weights", False), ("a trainer", True)):
        peer = apart(count_peers_copy, trains) if HAS_PEER else None
        ours = apart(count_our_copy, trains)
        met.append(report(f"bytes copied over live bytes, for {name}", ours, MOST_COPIED, peer))
    met.append(
        report("use() when awake, over use() without swapping", apart(compare_blocks), MOST_USE)
    )
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main([int(each) for each in sys.argv[1:]] or [1, 16]))
