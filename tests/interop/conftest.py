import contextlib
import gc
from ctypes import CDLL, CFUNCTYPE, byref, c_int, c_uint64, c_void_p

import pytest

from gpustream.interop.streams import StreamHandle
from gpustream.runtime.core import core
from support import fresh_host, simulator_as_the_driver, two_slices


@pytest.fixture(scope="session")
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def client_environment(simulate, tmp_path):
    """For a process whose libraries are to find the simulator under the driver's name."""
    return simulator_as_the_driver(tmp_path) if simulate else None


class OtherLibrary:
    """Somebody else's use of a simulated host."""

    def __init__(self, runtime):
        self._library = CDLL(runtime.simulator.library_path)
        self._context = c_void_p()
        self._streams = []
        self._call("cuDevicePrimaryCtxRetain", 7000, byref(self._context), 0)
        self._call("cuCtxPushCurrent", 4000, self._context)

    def _call(self, name, version, *arguments):
        address = c_void_p()
        self._library.cuGetProcAddress_v2(name.encode(), byref(address), version, c_uint64(), None)
        assert CFUNCTYPE(c_int)(address.value)(*arguments) == 0, name

    def stream(self):
        handle = c_void_p()
        self._call("cuStreamCreateWithPriority", 5050, byref(handle), 1, 0)
        self._streams.append(handle)
        return ForeignStream(handle.value)

    def fill(self, address, byte, nbytes, handle):
        arguments = c_uint64(address), byte, c_uint64(nbytes), c_void_p(handle)
        self._call("cuMemsetD8Async", 3020, *arguments)

    def is_idle(self, handle):
        address = c_void_p()
        self._library.cuGetProcAddress_v2(b"cuStreamQuery", byref(address), 2000, c_uint64(), None)
        query = CFUNCTYPE(c_int, c_void_p)(address.value)
        return any(query(handle) == 0 for _ in range(2))  # the first query runs the work

    @contextlib.contextmanager
    def capturing(self, stream):
        graph = c_void_p()
        self._call("cuStreamBeginCapture", 10010, c_void_p(stream.handle), 0)
        yield
        self._call("cuStreamEndCapture", 10000, c_void_p(stream.handle), byref(graph))

    def close(self):
        for handle in self._streams:
            self._call("cuStreamDestroy", 4000, handle)
        self._call("cuCtxPopCurrent", 4000, byref(c_void_p()))
        self._call("cuDevicePrimaryCtxRelease", 11000, 0)


class ForeignStream(StreamHandle):
    @property
    def handle(self):
        return self._handle


@pytest.fixture
def lending(open_simulated):
    """A Runtime on a host of its own, since lent streams stay on their host for good."""
    return open_simulated(two_slices(), simulate=fresh_host())


@pytest.fixture
def other(lending):
    library = OtherLibrary(lending)
    yield library
    gc.collect(1)
    core.run_deferred()
    library.close()
