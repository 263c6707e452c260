"""The fallback without `install()`: PyTorch's own allocator, on segments from a device's budget."""

from __future__ import annotations

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from gpustream.runtime.core import core
from gpustream.runtime.device import VirtualDevice, resources_of

__all__: list[str] = []

_T = TypeVar("_T")


def keep_for_good(value: _T) -> _T:
    """Spare `value` the interpreter's teardown, when daemon threads may still be using it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


class Pools:
    """The MemPools of all devices.

    PyTorch lets one thread at a time into a pool, so a block borrows an idle one of its device.
    Destroying a pool while any other is in use aborts some releases, so a closed device's pools
    wait for such a moment.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # reentrant: a collection may retire a device under it
        self._idle: dict[int, list[Any]] = {}
        self._retired: list[Any] = []
        self._in_use = 0
        self._thread = threading.local()

    @contextlib.contextmanager
    def use(self, torch: Any, device: VirtualDevice, new_pool: Callable[[], Any]) -> Iterator[None]:
        """Route this thread's allocations to a pool of `device`, whose GPU must be current."""
        lender = resources_of(device).lender
        outer = getattr(self._thread, "lender", None)
        if outer is lender:
            yield
            return
        with self._borrow(lender, new_pool) as pool, torch.cuda.use_mem_pool(pool, device.gpu):
            self._thread.lender = lender
            try:
                yield
            finally:
                self._thread.lender = outer

    @contextlib.contextmanager
    def _borrow(self, owner: object, new_pool: Callable[[], Any]) -> Iterator[Any]:
        key = id(owner)
        with self._lock:
            if key not in self._idle:
                self._idle[key] = []
                weakref.finalize(owner, self._retire, key).atexit = False
            idle = self._idle[key]
            lent = [idle.pop() if idle else new_pool()]
            self._in_use += 1
        try:
            yield lent[0]
        finally:
            with self._lock:
                idle.append(lent.pop())
                self._in_use -= 1
                self._destroy_retired()

    def _retire(self, key: int) -> None:
        if core.in_forked_child():
            return
        with self._lock:
            self._retired += self._idle.pop(key)
            self._destroy_retired()

    def _destroy_retired(self) -> None:
        if self._in_use == 0:
            self._retired.clear()
