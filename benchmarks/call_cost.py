"""What a call from Python costs, beside cuda.core and cuda.bindings on a driver that does nothing.

    python benchmarks/call_cost.py

Each figure is the best of many short rounds, taken in turn with the peers, in a process that has
had a second thread. Creating an object includes releasing it. The exit code is 1 if gpustream is
slower than the faster peer.

A real driver adds its own time, and gpustream makes more calls than the one asked for: two to read
the current context and relax the capture mode, and up to three to change them and put them back.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
import tempfile
import threading
import timeit
from pathlib import Path
from typing import Any

import gpustream

ROUNDS, CALLS = 200, 2000
NAMES = ("gpustream", "cuda.core", "cuda.bindings")
# None: the library has no such call. Creating includes releasing.
STATEMENTS: dict[str, tuple[str, str | None, str]] = {
    "record": ("stream.record(event)", "stream.record(event)", "cuEventRecord(event, stream)"),
    "is_done": ("event.is_done()", "event.is_done", "cuEventQuery(event)"),
    "is_idle": ("stream.is_idle()", None, "cuStreamQuery(stream)"),
    "wait": ("stream.wait(event)", "stream.wait(event)", "cuStreamWaitEvent(stream, event, 0)"),
    "synchronize": ("stream.synchronize()", "stream.sync()", "cuStreamSynchronize(stream)"),
    "create an event": (
        "device.create_event()",
        "device.create_event()",
        "cuEventDestroy(cuEventCreate(2)[1])",
    ),
    "create a stream": (
        "device.create_stream()",
        "device.create_stream()",
        "cuStreamDestroy(cuStreamCreateWithPriority(1, 0)[1])",
    ),
}


def compile_with_cuda(name: str, output: object, *options: str) -> None:
    """Builds a source file of this folder, which may include CUDA's headers."""
    includes = [f"-I{folder}/nvidia/cu13/include" for folder in sys.path]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", *options, *includes]
    subprocess.run([*command, Path(__file__).with_name(name), "-o", output], check=True)


def load_null_driver() -> None:
    """Once it is loaded, every library that asks for libcuda.so.1 gets it."""
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/libcuda.so.1"
        compile_with_cuda(
            "null_driver.cpp", library, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"
        )
        ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)


def objects_of(device: Any) -> dict[str, Any]:
    return {"device": device, "stream": device.create_stream(), "event": device.create_event()}


def namespaces() -> list[dict[str, Any]]:
    from cuda.bindings import driver
    from cuda.core import Device

    os.environ["GPUSTREAM_ALLOCATOR"] = "regions"  # the null driver maps no pages
    ours = objects_of(gpustream.Runtime().devices[0])
    Device().set_current()
    handles = {"stream": driver.cuStreamCreateWithPriority(1, 0)[1]}
    handles["event"] = driver.cuEventCreate(2)[1]
    return [ours, objects_of(Device()), vars(driver) | handles]


def main() -> int:
    load_null_driver()
    # Until a process has had a second thread, locks and reference counts skip their atomics.
    threading.Thread().start()
    spaces, missed = namespaces(), 0
    print(f"{'ns a call':<16}" + "".join(f"{name:>15}" for name in NAMES) + "   to the faster peer")
    for what, statements in STATEMENTS.items():
        timers = {
            name: timeit.Timer(statement, globals=space)
            for name, statement, space in zip(NAMES, statements, spaces, strict=True)
            if statement
        }
        rounds = [{name: t.timeit(CALLS) for name, t in timers.items()} for _ in range(ROUNDS)]
        best = {name: min(times[name] for times in rounds) / CALLS * 1e9 for name in timers}
        cells = "".join(f"{best[name]:15.0f}" if name in best else f"{'-':>15}" for name in NAMES)
        ratio = best.pop("gpustream") / min(best.values())
        missed += ratio > 1
        print(f"{what:<16}{cells}   {ratio:.2f} {'MISSED' if ratio > 1 else 'ok'}")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
