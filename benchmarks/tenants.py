"""What it costs to be a tenant, beside the same thing without the ledger.

    python benchmarks/tenants.py

Calls are timed by the wall clock on the simulator, as the median of 60 rounds taken in turn. A
round is 100 calls, or one call after a pause of 5 ms. The cost of `run` is the median of 11 pairs
of processes that import PyTorch, which must be installed.

The targets are 10 us more for a call, a tenth more for the start, and a second for `top` and
`limit`. The exit code is 1 if one is missed.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple

from gpustream import Runtime, Slice
from gpustream.host.cards import Gpu
from gpustream.host.entry import Entry
from gpustream.host.ledger import Ledger
from gpustream.host.ledger_path import ledger_path
from gpustream.host.limit import change_limit
from gpustream.host.records import Record, Usage
from gpustream.host.survey import survey
from gpustream.runtime.simulator import Simulator

ROUNDS, CALLS, STARTS, TENANTS = 60, 100, 11, 200
PAUSE_S = 0.005
COMMAND = [sys.executable, "-m", "gpustream"]
WITH_WORK = "with device.urgent(): buffer.fill(0)"
# Each statement, and how many times it runs between two pauses.
STATEMENTS = {
    "urgent()": ("with device.urgent(): pass", CALLS),
    "urgent() that leaves work queued, back to back": (WITH_WORK, CALLS),
    "the same after a pause": (WITH_WORK, 1),
    "unopposed pace()": ("device.pace()", CALLS),
}


class Row(NamedTuple):
    what: str
    without: str
    as_tenant: str
    target: str
    met: bool


def call_costs() -> Iterator[Row]:
    runtimes = [
        Runtime([Slice("8MiB")], simulate=Simulator("h100-80gb"), tenant=name)
        for name in (None, "timed")
    ]
    spaces = [{"device": each[0], "buffer": each[0].allocate(8)} for each in runtimes]
    for what, (statement, calls) in STATEMENTS.items():
        timers = [timeit.Timer(statement, globals=space) for space in spaces]
        rounds: list[list[float]] = [[] for _ in range(ROUNDS)]
        for times_us in rounds:
            for timer, runtime in zip(timers, runtimes, strict=True):
                time.sleep(PAUSE_S)
                times_us.append(timer.timeit(calls) / calls * 1e6)
                runtime[0].synchronize()
        plain, joined = map(statistics.median, zip(*rounds, strict=True))
        yield Row(what, f"{plain:.2f} µs", f"{joined:.2f} µs", "+10 µs", joined - plain < 10)

    waits = []
    for size in ["16MiB", "8MiB"] * 5:
        start = time.perf_counter()
        change_limit("timed", size)
        waits.append(time.perf_counter() - start)
    yield Row("limit, slowest of 10", "", f"{max(waits):.2f} s", "1 s", max(waits) < 1)
    for runtime in runtimes:
        runtime.close()


def seconds_of(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def start_up_cost() -> Row:
    what = 'python -c "import torch"'
    if not find_spec("torch"):
        return Row(what, "", "not measured: no PyTorch", "1.10 x", False)
    plain = [sys.executable, "-c", "import torch"]
    commands = plain, [*COMMAND, "run", "--memory", "1GiB", "--", *plain]
    pairs = [[seconds_of(command) for command in commands] for _ in range(STARTS + 1)][1:]
    without, under_run = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(second / first for first, second in pairs)
    return Row(what, f"{without:.2f} s", f"{under_run:.2f} s, {ratio:.3f} x", "1.10 x", ratio < 1.1)


def seconds_of_top(tenant_count: int) -> float:
    assert len(survey()["tenants"]) == tenant_count
    return min(seconds_of([*COMMAND, "top"]) for _ in range(3))


def top_cost() -> Row:
    empty = seconds_of_top(0)
    ledger, entries = Ledger(ledger_path()), [Entry() for _ in range(TENANTS)]
    for index, entry in enumerate(entries):
        holding = Gpu(f"GPU-{index % 8}", 0, 80 << 30, "9.0", True).holding(1 << 30, Usage())
        entry.write(ledger, Record("", f"worker {index}", index, "normal", holdings=(holding,)))
    full = seconds_of_top(TENANTS)
    what = f"top with none and {TENANTS}"
    return Row(what, f"{empty:.2f} s", f"{full:.2f} s", "1 s", full < 1)


def main() -> int:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    rows = [*call_costs(), top_cost(), start_up_cost()]
    print("| what | without | as a tenant | target | |\n|---|---|---|---|---|")
    for *cells, met in rows:
        print("|", " | ".join([*cells, "met" if met else "MISSED"]), "|")
    return int(not all(row.met for row in rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["GPUSTREAM_LEDGER"]:
        code = main()
    sys.exit(code)
