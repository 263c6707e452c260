"""Awaiting a device that is asleep. A thread waits for room and copies, while the loop goes on."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import types
import weakref
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from gpustream.errors import ClosedError
from gpustream.interop.blocks import this_thread
from gpustream.runtime.core import core
from gpustream.runtime.device import VirtualDevice, resources_of

if TYPE_CHECKING:
    from gpustream._core import Hold, Memory

__all__: list[str] = []

# The tasks of one loop that wait for one device, from inside the same blocks, share a thread.
_wakings: weakref.WeakValueDictionary[tuple[object, ...], _Waking] = weakref.WeakValueDictionary()


@types.coroutine
def keep_awake(device: VirtualDevice, gives_way: bool) -> Generator[Any, Any, list[Hold]]:
    """The device stays awake until the list is cleared. A traceback would keep a plain name."""
    try:
        memory = resources_of(device).memory
    except ClosedError:  # which the next step reports
        return []
    if hold := core.try_hold(memory, gives_way and not this_thread.blocks):
        return [hold]
    if (loop := asyncio._get_running_loop()) is None:  # so the block's own entry waits
        return []
    enclosing = [block.resources.memory for block in this_thread.blocks]
    key = (id(loop), memory, gives_way, *enclosing)
    if (waking := _wakings.get(key)) is None:
        waking = _Waking(key, loop, memory)
        threading.Thread(target=waking.run, args=(enclosing, gives_way), daemon=True).start()
        _wakings[key] = waking
    waking.futures.append(future := loop.create_future())
    holds: list[Hold] = yield from future.__await__()
    return holds


class _Waking:
    def __init__(self, key: tuple[object, ...], loop: Any, memory: Memory) -> None:
        self._key, self._loop, self._memory = key, loop, memory
        self._outcome: Hold | Exception | None = None
        self.futures: list[asyncio.Future[Any]] = []

    def run(self, enclosing: list[Memory], gives_way: bool) -> None:
        try:
            self._outcome = core.wake_for_coroutine(self._memory, enclosing, gives_way)
        except Exception as error:
            self._outcome = error.with_traceback(None)
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self._tell)

    def _tell(self) -> None:
        del _wakings[self._key]
        outcome, self._outcome = self._outcome, None
        while self.futures:
            if (future := self.futures.pop(0)).cancelled():
                continue
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result([core.try_hold(self._memory, False)])
