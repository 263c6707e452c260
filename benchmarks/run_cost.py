"""What `gpustream run` adds to a program's calls, on a driver that does nothing.

    python benchmarks/run_cost.py

Each figure is the median of 5 runs of run_cost.cpp, less that of the same program without `run`. An
allocation includes its free, with 1,000 others held. The targets are 50 ns for a launch while
nobody is urgent, and 1,000 ns for an allocation. The exit code is 1 if one is missed.

A real driver adds its own time to the calls that the library makes for itself: three cheap ones for
an allocation, and for a low job beside a high one, an event every 100 us.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from call_cost import compile_with_cuda

RUNS, LAUNCH_NS, ALLOCATION_NS = 5, 50, 1000
RUN = [sys.executable, "-m", "gpustream", "run"]
CAPPED = [*RUN, "--memory", "16GiB"]
IDLE_SERVER = """
import ctypes, sys
ask = ctypes.CDLL(None).gpustream_ask
ask(b"card GPU-00000000-0000-0000-0000-000000000000 0 85899345920 9.0 0")
print(flush=True), sys.stdin.read()
"""


def nanoseconds(command: list[object]) -> list[float]:
    runs = [subprocess.run(command, capture_output=True, check=True) for _ in range(RUNS)]
    figures = [map(float, run.stdout.split()) for run in runs]
    return [statistics.median(each) for each in zip(*figures, strict=True)]


def main(folder: Path) -> int:
    compile_with_cuda(
        "null_driver.cpp", folder / "libcuda.so.1", "-shared", "-fPIC", "-Wl,-Bsymbolic"
    )
    compile_with_cuda("run_cost.cpp", program := folder / "run_cost")
    os.environ.update(LD_LIBRARY_PATH=str(folder), GPUSTREAM_LEDGER=str(folder / "ledger"))
    plain, missed = nanoseconds([program]), False
    print("| job | ns more a launch | ns more an allocation | |\n|---|---|---|---|")

    def report(title: str, *command: object, is_urgent: bool = False) -> None:
        nonlocal missed
        figures = zip(nanoseconds([*command, program]), plain, strict=True)
        launch_ns, allocation_ns = (under_run - without for under_run, without in figures)
        is_met = (is_urgent or launch_ns < LAUNCH_NS) and allocation_ns < ALLOCATION_NS
        missed |= not is_met
        print(
            f"| {title} | {launch_ns:.0f} | {allocation_ns:.0f} | {'met' if is_met else 'MISSED'} |"
        )

    report("normal", *CAPPED)
    report("no cap", *RUN)
    report("high", *CAPPED, "--priority", "high", is_urgent=True)
    report("low, alone", *CAPPED, "--priority", "low")
    server = [*CAPPED, "--priority", "high", sys.executable, "-c", IDLE_SERVER]
    with subprocess.Popen(server, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as idle:
        idle.stdout.readline()
        report("low, beside an idle high job", *CAPPED, "--priority", "low")
    return int(missed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        code = main(Path(name))
    sys.exit(code)
