"""A stand-in for CUDA's driver, runtime and libraries, so that real programs run on the simulator.

Copies and fills move real bytes, and a kernel only takes its turn on its stream. It shows routing,
charging, ordering and lifetimes, and nothing about arithmetic, timing or SMs. This module is what
a test may ask of it. On a GPU `ACTIVE` is false, and the settings here do nothing.
"""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys

from gpustream.runtime.simulator import Simulator, _Control, library_file
from standin.build import DRIVER, HEADERS, RUNTIME, build_driver, build_for_tensorflow

ACTIVE = "STANDIN_SIMULATOR" in os.environ


def driver_variables(tensorflow=False):
    """What a child process needs in its environment to find the stand-in's driver.

    With `tensorflow` it also finds the runtime and the libraries that TensorFlow opens.
    """
    folders = build_driver(), tensorflow and build_for_tensorflow(), os.getenv("LD_LIBRARY_PATH")
    path = os.pathsep.join(str(folder) for folder in folders if folder)
    return {"STANDIN_SIMULATOR": str(library_file()), "LD_LIBRARY_PATH": path}


def compile_c(text, program, *options):
    """Makes `program` from C source that includes cuda.h. It is linked with -lcuda."""
    command = ["gcc", "-isystem", HEADERS, "-xc", "-", "-xnone", "-o", program, *options]
    subprocess.run([*command, f"-L{build_driver()}", "-lcuda"], input=text, text=True, check=True)
    return program


def ignore_computed_values():
    """The one difference between a test here and on a GPU: no kernel computes anything.

    So tests and examples compare computed values with these two functions and no other. Bytes
    that were only copied are compared with `==`, and count here too.
    """
    if not ACTIVE:
        return
    import numpy.testing

    numpy.testing.assert_allclose = lambda *_, **__: None
    if "torch" in sys.modules:
        sys.modules["torch"].testing.assert_close = lambda *_, **__: None


def scalars_read_as(value):
    """What `.item()` and the like give in this block. It is 0 outside; None gives the bytes."""
    return _setting(RUNTIME, "standin_exchange_scalar", -1 if value is None else value)


def cudnn_workspace(nbytes):
    """The workspace that a convolution's first engine wants. Its second wants none."""
    return _setting(RUNTIME, "standin_exchange_cudnn_workspace", nbytes)


def kernels_take(seconds):
    """The real time that each of the libraries' kernels takes, if launched or captured inside."""
    return _setting(DRIVER, "standin_exchange_kernel_us", round(seconds * 1e6))


def count_launches(handle):
    """The libraries' kernels that have been queued on a stream. Not on a GPU."""
    return _function("standin_count_launches", ctypes.c_longlong)(ctypes.c_void_p(handle))


def take_complaints():
    """The misuses of the driver, and the functions found missing, since the last call."""
    if not ACTIVE:
        return []
    missing = _function("standin_take_missing", ctypes.c_char_p)().decode().split()
    # PyTorch asks this before cuInit, to learn whether the driver has started.
    probe = "cuDeviceGetCount: cuInit has not succeeded"
    misuses = [text for text in simulator().take_violations() if text != probe]
    return misuses + [f"the stand-in lacks {name}" for name in missing]


class _SimulatorUnderneath(Simulator):
    def __init__(self):
        self.library_path = DRIVER
        self._control = _function("gpustream_sim_control", ctypes.POINTER(_Control))().contents
        self._manual_clocks = []


@functools.cache
def simulator():
    """The controls of the simulator under the stand-in, or None on a GPU."""
    return _SimulatorUnderneath() if ACTIVE else None


@contextlib.contextmanager
def _setting(library, name, value):
    exchange = _function(name, ctypes.c_longlong, library) if ACTIVE else lambda _: 0
    before = exchange(ctypes.c_longlong(value))
    try:
        yield
    finally:
        exchange(ctypes.c_longlong(before))


def _function(name, result, library=DRIVER):
    function = ctypes.CDLL(library)[name]
    function.restype = result
    return function
