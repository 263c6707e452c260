"""CPU time and memory of reading the largest configs, beside protobuf's own parser.

Usage: python benchmarks/config_reading.py [--mib N] [CASE...]. Exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from google.protobuf import json_format, text_format

from gpustream.config import ConfigProto, read_config

MAX_TIME_RATIO = 2
MAX_MEMORY_RATIO = 10

# Each is a start, a piece to repeat with its number in it, and an end.
CASES = {
    "text-spaces": ("", " " * 64, "allow_soft_placement: true"),
    "text-newlines": ("", "\n" * 64, "allow_soft_placement: true"),
    "text-comments": ("", "# line %d\n", "allow_soft_placement: true"),
    "text-list": ("", 'device_filters: "/job:a/task:%d"\n', ""),
    "text-one-line": ("device_filters: [", '"/job:a/task:%d", ', '"/job:a"]'),
    "text-map": ("", 'device_count { key: "K%d" value: 1 }\n', ""),
    "text-string": ('device_filters: "', "a" * 64, '"'),
    "text-escapes": ('device_filters: "', "\\001a" * 16, '"'),
    "json-spaces": ("{", " " * 64, '"allowSoftPlacement": true}'),
    "json-list": ('{"deviceFilters": [', '"/job:a/task:%d", ', '"/job:a"]}'),
    "json-map": ('{"deviceCount": {', '"DEVICE_TYPE_%d": 1, ', '"CPU": 1}}'),
    "json-objects": ('{"clusterDef": {"job": [', '{"name": "worker-%d"}, ', "{}]}}"),
    "json-escapes": ('{"deviceFilters": ["', "\\ta" * 16, '"]}'),
}


def write(case: str, path: Path, size: int) -> None:
    start, piece, end = CASES[case]
    with path.open("w") as file:
        written, number = file.write(start), 0
        while written < size - 200:
            written += file.write(piece.replace("%d", str(number)))
            number += 1
        file.write(end)


def status_bytes(name: str) -> int:
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def read_once(reader: str, path: Path) -> None:
    for small in (b"allow_soft_placement: true", b"{}"):  # imports are not counted
        read_config(small)
    before, start = status_bytes("VmRSS"), time.process_time()
    if reader == "gpustream":
        read_config(path)
    else:
        parser = json_format if path.name.startswith("json") else text_format
        parser.Parse(path.read_text(), ConfigProto())
    print(time.process_time() - start, status_bytes("VmHWM") - before)


def measure(reader: str, path: Path) -> tuple[float, float]:
    command = [sys.executable, __file__, "--child", reader, str(path)]
    seconds, grown = map(float, subprocess.check_output(command).split())
    return seconds, grown / path.stat().st_size


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE")
    parser.add_argument("--mib", type=int, default=16)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        read_once(arguments.child, Path(arguments.cases[0]))
        return 0
    print(f"{'CASE':14} {'CPU S':>6} {'PROTOBUF':>8} {'RATIO':>6} {'X FILE':>7} {'PROTOBUF':>8}")
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        for case in arguments.cases:
            write(case, path := Path(folder, case), arguments.mib << 20)
            (ours, memory), (theirs, their_memory) = (
                measure(reader, path) for reader in ("gpustream", "protobuf")
            )
            path.unlink()
            misses = "  MISSED: time" * (ours > MAX_TIME_RATIO * theirs)
            misses += "  MISSED: memory" * (memory > MAX_MEMORY_RATIO)
            missed |= bool(misses)
            print(
                f"{case:14} {ours:6.2f} {theirs:8.2f} {ours / theirs:6.2f} {memory:7.1f} "
                f"{their_memory:8.1f}{misses}",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
