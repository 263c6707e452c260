"""The driver's own functions, called and timed with nothing of gpustream's in between."""

from __future__ import annotations

import contextlib
import ctypes
import time
from collections.abc import Iterator
from ctypes import byref, c_int, c_uint64

from gpustream import Runtime

# CUmemAllocationProp: pinned, no export, on device 0. CUmemAccessDesc: device 0, read and write.
PROPERTIES = (c_int * 8)(1, 0, 1, 0)
ACCESS = (c_int * 3)(1, 0, 3)

Call = tuple[object, ...]  # a name without its "cu", and the arguments


class RawDriver:
    """At the ABI of CUDA 12.0, with the primary context current inside a `with`."""

    def __init__(self, runtime: Runtime) -> None:
        path = runtime.simulator.library_path if runtime.simulator else "libcuda.so.1"
        self._look_up = ctypes.CDLL(path).cuGetProcAddress_v2

    def __enter__(self) -> RawDriver:
        self.call("CtxSetCurrent", self.make("DevicePrimaryCtxRetain", 0))
        return self

    def __exit__(self, *exception: object) -> None:
        self.call("CtxSetCurrent", 0)
        self.call("DevicePrimaryCtxRelease", 0)

    def call(self, name: str, *arguments: object, version: int = 12000) -> float:
        """Returns the microseconds that it took."""
        address = ctypes.c_void_p()
        self._look_up(f"cu{name}".encode(), byref(address), version, c_uint64(1), None)
        if address.value is None:
            raise RuntimeError(f"this driver has no cu{name}")
        function = ctypes.CFUNCTYPE(c_int)(address.value)
        words = [c_uint64(each) if isinstance(each, int) else each for each in arguments]
        start = time.perf_counter()
        if code := function(*words):
            raise RuntimeError(f"cu{name} returned {code}")
        return (time.perf_counter() - start) * 1e6

    def make(self, name: str, *arguments: object) -> int:
        result = c_uint64()
        self.call(name, byref(result), *arguments)
        return result.value

    def map(self, address: int, nbytes: int, handle: int) -> None:
        self.call("MemMap", address, nbytes, 0, handle, 0)
        self.call("MemSetAccess", address, nbytes, ACCESS, 1)

    @contextlib.contextmanager
    def pages(self, count: int, page_bytes: int) -> Iterator[int]:
        """The address of `count` mapped pages, each with a handle of its own."""
        with contextlib.ExitStack() as undo:
            base = self.make("MemAddressReserve", (count + 1) * page_bytes, 0, 0, 0)
            undo.callback(self.call, "MemAddressFree", base, (count + 1) * page_bytes)
            for address in range(base, base + count * page_bytes, page_bytes):
                handle = self.make("MemCreate", page_bytes, PROPERTIES, 0)
                undo.callback(self.call, "MemRelease", handle)
                self.map(address, page_bytes, handle)
                undo.callback(self.call, "MemUnmap", address, page_bytes)
            yield base


def life_of_a_page(nbytes: int) -> list[Call]:
    base, handle = c_uint64(), c_uint64()
    return [
        ("MemAddressReserve", byref(base), nbytes, 0, 0, 0),
        ("MemCreate", byref(handle), nbytes, PROPERTIES, 0),
        ("MemMap", base, nbytes, 0, handle, 0),
        ("MemSetAccess", base, nbytes, ACCESS, 1),
        ("MemUnmap", base, nbytes),
        ("MemRelease", handle),
        ("MemAddressFree", base, nbytes),
    ]


def lives_of_other_objects(nbytes: int) -> list[Call]:
    made = c_uint64()
    return [
        ("MemAlloc", byref(made), nbytes),
        ("MemFree", made),
        ("MemHostAlloc", byref(made), nbytes, 1),
        ("MemFreeHost", made),
        ("StreamCreateWithPriority", byref(made), 1, 0),
        ("StreamDestroy", made),
    ]
