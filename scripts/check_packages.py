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

async def main():
    with gpustream.Runtime(sys.argv[1], simulate="h100-80gb") as runtime:
        runtime[0].allocate(8).fill(1)
        await runtime[0].stream.record()

asyncio.run(main())
assert gpustream._core.CAN_NAME_STREAMS
assert not (sysconfig.get_config_var("Py_GIL_DISABLED") and sys._is_gil_enabled())
"""


def without_cuda() -> dict[str, str]:
    env = {k: v for k, v in os.environ.items() if not k.startswith(("CUDA", "LD_", "PYTHON"))}
    folders = env["PATH"].split(os.pathsep)
    return env | {"PATH": os.pathsep.join(f for f in folders if not Path(f, "nvcc").exists())}


def run(*command: object, cwd: Path = ROOT) -> None:
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=cwd, env=without_cuda(), capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")


def oldest_requirements() -> list[str]:
    project = (ROOT / "pyproject.toml").read_text()
    listed = re.search(r"^dependencies = \[(.*?)\]", project, re.MULTILINE | re.DOTALL)
    assert listed
    return [pin.replace(">=", "==", 1) for pin in re.findall(r'"(.*?)"', listed[1])]


def check(python: str, what: str, source: object, folder: Path, oldest: bool) -> None:
    venv = folder / f"venv-{what}"
    run(python, "-m", "venv", venv)
    ages = {"newest": [source]} | ({"oldest": oldest_requirements()} if oldest else {})
    for age, packages in ages.items():
        run(venv / "bin/pip", "install", *packages, cwd=folder)
        for arguments in MAIN_JOB:
            run(venv / "bin/gpustream", *arguments.split(), cwd=folder)
        run(venv / "bin/python", "-c", PROGRAM, CONFIG, cwd=folder)
        print(f"ok: {python}, {what}, {age} requirements", flush=True)


def build_wheel(python: str, sdist: Path, folder: Path) -> Path:
    run(python, "-m", "venv", folder / "builder")
    run(folder / "builder/bin/pip", "wheel", "--no-deps", "--wheel-dir", folder / "plain", sdist)
    (plain,) = (folder / "plain").glob("*.whl")
    run(sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", folder / "repaired", plain)
    (wheel,) = (folder / "repaired").glob("*manylinux*.whl")
    return Path(shutil.copy(wheel, DIST))


def check_python(python: str, sdist: Path, is_first: bool) -> None:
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
