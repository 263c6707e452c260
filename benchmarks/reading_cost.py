"""What the benchmarks of large files share: the targets, and how a job is measured."""

from __future__ import annotations

import ctypes
import gc
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

MAX_TIME = 2  # times the parser's
MAX_MEMORY = 10  # times the file
MAX_MEMORY_TO_PARSER = 1.25  # where what the parser returns is itself past MAX_MEMORY
ROUNDS = 3


class Cost(NamedTuple):
    seconds: float
    memory: int


def report(job: Callable[[], object]) -> None:
    """In a child: print the CPU time of `job`, and how far it raised the resident size."""

    def resident(kind: str) -> int:
        return int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # what the imports freed would be used again unseen
    Path("/proc/self/clear_refs").write_text("5")  # the peak so far is that of the imports
    before, start = resident("VmRSS"), time.process_time()
    result = job()  # noqa: F841 (freeing it is not timed)
    print(json.dumps([time.process_time() - start, resident("VmHWM") - before]))


def measure(script: str, *arguments: object) -> Cost:
    command = [sys.executable, script, "--child", *map(str, arguments)]
    return Cost(*json.loads(subprocess.check_output(command).splitlines()[-1]))


def compare(ours: Callable[[], Cost], theirs: Callable[[], Cost]) -> tuple[Cost, Cost]:
    """The best of each. Times are noisy, so both run again while the ratio is past its target."""
    rounds = []
    for _ in range(ROUNDS):
        rounds.append((ours(), theirs()))
        our_best, their_best = map(min, zip(*rounds, strict=True))
        if our_best.seconds <= MAX_TIME * their_best.seconds:
            break
    return our_best, their_best
