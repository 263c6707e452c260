"""Builds an sdist and manylinux wheels, and runs the main job from each way of installing.

    make test-packages [PYTHONS="python3.10 python3.14t"]

Each Python, by default each supported one on the path, gets a wheel that is built from the sdist.
The first also installs the sdist and the checkout's git URL, and tries the oldest requirements,
which the later Pythons cannot run. All runs from an empty folder, with no CUDA toolkit on any path.
The packages end up in dist/.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DIST = ROOT / "dist"
CONFIG = "serve-and-batch.pbtxt"
MAIN_JOB = (
    "--version",
    f"validate {CONFIG} --gpu h100-80gb",
    f"validate {CONFIG} --live --simulate h100-80gb",
    f"bench {CONFIG} --simulate h100-80gb --duration 2",
    f"convert {CONFIG} --to json",
    f"settings {CONFIG}",
    f"place ranker.pbtxt --config {CONFIG} --gpu h100-80gb",
)
SUPPORTED = [f"python3.{minor}" for minor in (10, 11, 12, 13, 14, 15, "14t")]
PROGRAM = """
import asyncio, sys, sysconfig, gpustream

async def check_python(python: str, sdist: Path, is_first: bool) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for example in (ROOT / "examples").glob("*.pbtxt"):
            shutil.copy(example, folder)
        check(python, "wheel", build_wheel(python, sdist, folder), folder, oldest=is_first)
        if is_first:
            check(python, "sdist", sdist, folder, oldest=False)
            check(python, "git", f"git+{ROOT.as_uri()}", folder, oldest=False)


def pythons_at_hand() -> list[str]:
    def runs(python: str) -> bool:  # a version manager's shim may not
        return subprocess.run(["env", python, "-V"], capture_output=True).returncode == 0

    found = list(filter(runs, SUPPORTED))
    if missing := [python for python in SUPPORTED if python not in found]:
        print(f"SKIPPED, as they are not on the path: {', '.join(missing)}")
    return found or [sys.executable]


def main(pythons: list[str]) -> None:
    shutil.rmtree(DIST, ignore_errors=True)
    run(sys.executable, "-m", "build", "--sdist", "--outdir", DIST)
    (sdist,) = DIST.glob("*.tar.gz")
    for index, python in enumerate(pythons or pythons_at_hand()):
        check_python(python, sdist, is_first=index == 0)
    print(*sorted(DIST.iterdir()), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
