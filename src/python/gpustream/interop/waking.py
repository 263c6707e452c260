"""Swapping under asyncio. A thread waits for room and copies, while the loop goes on."""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading
import time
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

_LOOK_AGAIN_S = 0.005
# The tasks of one loop that wait for one device, from inside the same blocks, share a thread.
_wakings: weakref.WeakValueDictionary[tuple[object, ...], _Waking] = weakref.WeakValueDictionary()


async def keep_awake(device: VirtualDevice) -> list[Hold]:
    """Once it is awake, the device stays so between a coroutine's steps, until the list is cleared.

    A device that waits for its room goes first.
    """
    try:
        memory = resources_of(device).memory
    except ClosedError:  # which the first step reports
        return []
    gives_way = not this_thread.blocks and asyncio._get_running_loop() is not None
    since = time.monotonic() if gives_way else -math.inf
    while (hold := core.try_hold_softly(memory, time.monotonic() - since)) is None:
        await asyncio.sleep(_LOOK_AGAIN_S)
    return [hold]


@types.coroutine
def until_awake(memory: Memory, loop: asyncio.AbstractEventLoop) -> Generator[Any, Any, None]:
    enclosing = [block.resources.memory for block in this_thread.blocks]
    key = (id(loop), memory, *enclosing)
    _hold = core.try_hold_softly(memory, math.inf)  # or it might leave before this task runs again
    try:
        if (waking := _wakings.get(key)) is None:
            waking = _Waking(key, loop)
            threading.Thread(target=waking.run, args=(memory, enclosing), daemon=True).start()
            _wakings[key] = waking
        waking.futures.append(future := loop.create_future())
        yield from future.__await__()
    finally:
        del _hold  # which a traceback would keep


class _Waking:
    def __init__(self, key: tuple[object, ...], loop: asyncio.AbstractEventLoop) -> None:
        self._key, self._loop = key, loop
        self.futures: list[asyncio.Future[None]] = []

    def run(self, memory: Memory, enclosing: list[Memory]) -> None:
        failure = None
        try:
            core.wake_for_coroutine(memory, enclosing)
        except Exception as error:
            failure = error.with_traceback(None)
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self._tell, failure)

    def _tell(self, failure: Exception | None) -> None:
        del _wakings[self._key]
        for future in self.futures:
            if future.cancelled():
                continue
            if failure is None:
                future.set_result(None)
            else:
                future.set_exception(failure)
        self.futures.clear()
