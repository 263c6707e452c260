"""Answers requests on an urgent device, beside a batch job that runs into its cap and recovers.

Both pick each user's best item. It needs CuPy and a GPU with 2 GiB free:

    python examples/recommend_with_cupy.py
"""

import time
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np

import gpustream

random = np.random.default_rng(0)
ITEMS = random.standard_normal((16_384, 64), np.float32)
USERS = random.standard_normal((1_000_000, 64), np.float32)


def best_items(users: np.ndarray, items: cupy.ndarray) -> np.ndarray:
    scores = cupy.asarray(users) @ items.T
    return scores.argmax(axis=1).get()  # waits for this device's stream, and for no other


def check_on_cpu(users: np.ndarray, chosen: np.ndarray) -> None:
    scores = (users * ITEMS.take(chosen, axis=0, mode="clip")).sum(axis=1)
    np.testing.assert_allclose(scores, (users @ ITEMS.T).max(axis=1), 1e-4)


def score_everyone(batch: gpustream.VirtualDevice) -> np.ndarray:
    chosen = np.empty(len(USERS), np.int64)
    start, rows = 0, 131_072
    with batch.use():
        items = cupy.asarray(ITEMS)
        while start < len(USERS):
            batch.pace()  # gives way while a request is in progress
            try:
                chosen[start : start + rows] = best_items(USERS[start : start + rows], items)
                start += rows
            except cupy.cuda.memory.OutOfMemoryError:
                print(f"batch: {rows} rows are over the cap")
                rows //= 2
    return chosen


def main() -> None:
    slices = [gpustream.Slice("256MiB", priority="high"), gpustream.Slice("1GiB")]
    with gpustream.Runtime(slices) as runtime, ThreadPoolExecutor(1) as pool:
        serve, batch = runtime.devices
        with serve.use():
            items = cupy.asarray(ITEMS)
            best_items(USERS[:8], items)  # compiles the kernels

        job, latencies_ms = pool.submit(score_everyone, batch), []
        while not job.done():
            users = USERS[random.integers(len(USERS), size=8)]
            start = time.perf_counter()
            with serve.use(), serve.urgent():
                chosen = best_items(users, items)
            latencies_ms.append((time.perf_counter() - start) * 1e3)
            check_on_cpu(users, chosen)
            time.sleep(0.002)

        check_on_cpu(USERS[::1000], job.result()[::1000])
        peak_mib = batch.memory_stats()["peak_in_use_bytes"] >> 20
        print(f"batch: scored {len(USERS)} users in at most {peak_mib} MiB")
        p50, p99 = np.percentile(latencies_ms, [50, 99])
        print(f"serve: {len(latencies_ms)} requests meanwhile, p50 {p50:.2f} ms, p99 {p99:.2f} ms")


if __name__ == "__main__":
    main()
