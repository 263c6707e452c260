"""What `run --priority` does for a PyTorch server beside a batch job, on this machine's GPU.

    python benchmarks/two_jobs.py [SECONDS_FOR_EACH_ARM]

Neither program knows of gpustream. A request is a small network's graph replay, and they come 20 ms
apart on average. The batch job multiplies matrices without a pause. The aim is a p99 within 1.05 of
the server's alone, with 70% of the batch job's throughput kept. It reports and does not judge.
"""

from __future__ import annotations

import contextlib
import os
import random
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

MEAN_GAP_S = 0.02


def make_server(torch) -> Callable[[], float]:
    model = torch.nn.Sequential(*[torch.nn.Linear(4096, 4096) for _ in range(16)]).half().cuda()
    data, graph = torch.ones(256, 4096, device="cuda").half(), torch.cuda.CUDAGraph()
    model(data)
    with torch.cuda.graph(graph):
        model(data)

    def serve() -> float:
        latencies_ms, gaps = [], random.Random(0)
        while not has_input() or len(latencies_ms) < 2:
            time.sleep(gaps.expovariate(1 / MEAN_GAP_S))
            start = time.perf_counter()
            graph.replay()
            torch.cuda.synchronize(data.device)
            latencies_ms.append((time.perf_counter() - start) * 1000)
        return statistics.quantiles(latencies_ms, n=100, method="inclusive")[98]

    serve.model = model  # the graph uses its weights
    return serve


def make_batch_job(torch) -> Callable[[], float]:
    matrix = torch.ones(4096, 4096, device="cuda").half()

    def multiply() -> float:
        steps, start = 0, time.monotonic()
        while not has_input():
            for _ in range(50):
                matrix @ matrix
            torch.cuda.synchronize()
            steps += 50
        return steps / (time.monotonic() - start)

    matrix @ matrix
    return multiply


def has_input() -> bool:
    return bool(select.select([0], [], [], 0)[0])


def work(role: str) -> None:
    """Works from one byte of input to the next, and then prints its figure."""
    import torch

    torch.set_grad_enabled(False)
    once = {"server": make_server, "batch": make_batch_job}[role](torch)
    print("ready", flush=True)
    while os.read(0, 1):
        print(once(), flush=True)
        os.read(0, 1)


def start(role: str, priority: str) -> subprocess.Popen[bytes]:
    run = [sys.executable, "-m", "gpustream", "run", "--memory", "2GiB", "--priority", priority]
    command = [*run, "--", sys.executable, __file__, role]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def measure(seconds: float, *programs: subprocess.Popen[bytes]) -> list[float]:
    for pause_s in (seconds, 0):
        for program in programs:
            program.stdin.write(b".")
        time.sleep(pause_s)
    return [float(program.stdout.readline()) for program in programs]


def main(seconds: float) -> None:
    print("On the stand-in these figures mean nothing.\n")
    print("| priorities | p99 ms | of alone | batch throughput kept |\n|---|---|---|---|")
    alone: list[float] = []
    for priorities in [("normal", "normal"), ("high", "low")]:
        with contextlib.ExitStack() as stack:
            pair = [stack.enter_context(p) for p in map(start, ("server", "batch"), priorities)]
            [program.stdout.readline() for program in pair]
            alone = alone or [measure(seconds, program)[0] for program in pair]
            p99_ms, rate = measure(seconds, *pair)
        cells = " and ".join(priorities), f"{p99_ms:.2f}", f"{p99_ms / alone[0]:.2f}"
        print("|", " | ".join([*cells, f"{rate / alone[1]:.0%}"]), "|")


if __name__ == "__main__":
    if sys.argv[1:] in (["server"], ["batch"]):
        work(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as os.environ["GPUSTREAM_LEDGER"]:
            main(float(sys.argv[1]) if sys.argv[1:] else 6.0)
