"""Builds the C++ side of the allocator benchmark, and drives it."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

from allocator_workloads import Workload

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "benchmarks"


def tensorflow_folder() -> str:
    """Empty if TensorFlow is not installed. It is not imported."""
    spec = importlib.util.find_spec("tensorflow")
    return str(Path(spec.origin).parent) if spec and spec.origin else ""


def build(names: list[str]) -> None:
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    cmake = shutil.which("cmake", path=search_path)
    if cmake is None:
        sys.exit("the benchmark needs CMake: pip install cmake")
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "GPUSTREAM_BENCHMARKS": "ON",
        "GPUSTREAM_PYTHON": "OFF",
        "GPUSTREAM_TENSORFLOW_DIR": tensorflow_folder(),
        "Python_EXECUTABLE": sys.executable,
    }
    targets = [f"replay_{name}" for name in names]
    for command in (
        [cmake, "-S", ROOT, "-B", BUILD, *(f"-D{key}={value}" for key, value in options.items())],
        [cmake, "--build", BUILD, f"-j{os.cpu_count()}", "--target", *targets],
    ):
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode != 0:
            sys.exit(done.stdout)


def load(name: str) -> ctypes.CDLL:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    library = ctypes.CDLL(str(BUILD / "benchmarks" / f"libreplay_{name}.so"))
    library.replay_open.argtypes = [c_char_p, c_size_t, c_bool, c_int]
    library.replay_open.restype = c_void_p
    library.replay_run.argtypes = [c_void_p, c_void_p, c_size_t, c_size_t, c_int]
    library.replay_run.restype = c_int64
    library.replay_close.argtypes = [c_void_p]
    return library


class Replayer:
    """One allocator on GPU 0 of `driver`."""

    def __init__(
        self, name: str, driver: str, limit_bytes: int, *, grow: bool = False, streams: int = 1
    ) -> None:
        self._library = load(name)
        self._handle = self._library.replay_open(driver.encode(), limit_bytes, grow, streams)
        if not self._handle:
            raise RuntimeError(f"cannot open {name} with {limit_bytes} bytes")

    def __enter__(self) -> Replayer:
        return self

    def __exit__(self, *_: object) -> None:
        self._library.replay_close(self._handle)

    def try_run(self, workload: Workload, repeats: int = 1) -> float | None:
        """Nanoseconds for an allocation and a free, or None if memory ran out."""
        address, _ = workload.packed.buffer_info()
        elapsed_ns: int = self._library.replay_run(
            self._handle, address, len(workload.steps), workload.slots, repeats
        )
        return None if elapsed_ns < 0 else elapsed_ns / workload.pairs / repeats

    def run(self, workload: Workload, repeats: int = 1) -> float:
        pair_ns = self.try_run(workload, repeats)
        if pair_ns is None:
            raise MemoryError(f"{workload.name} did not fit")
        return pair_ns
