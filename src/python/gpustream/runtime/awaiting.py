"""Awaiting an Event under asyncio. The core polls without the GIL, and wakes the loop."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Generator
from typing import Any

from gpustream.runtime.core import Event, core


class _Waits:
    """One loop's waits. Only that loop's thread uses it, and it goes with its last wait."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waits = core.open_event_waits()
        self._descriptor = self._waits.fileno()
        self._futures: dict[int, asyncio.Future[None]] = {}

    def wait_for(self, event: Event) -> Generator[Any, None, None]:
        future = self._loop.create_future()
        key = self._waits.add(event)
        try:
            self._futures[key] = future
            if len(self._futures) == 1:
                self._loop.add_reader(self._descriptor, self._wake)
            yield from future.__await__()
        finally:
            self._futures.pop(key, None)
            if not core.in_forked_child():  # which shares its parent's selector
                self._waits.remove(key)
                if not self._futures and not self._loop.is_closed():
                    self._loop.remove_reader(self._descriptor)

    def _wake(self) -> None:
        for key, error in self._waits.take_ended():
            if (future := self._futures.get(key)) is None or future.done():
                continue  # cancelled
            if error is None:
                future.set_result(None)
            else:
                future.set_exception(error)


# By the loop's id, so that a loop that is dropped with waits in it can be collected.
_waits_by_loop: weakref.WeakValueDictionary[int, _Waits] = weakref.WeakValueDictionary()


def wait_for(event: Event) -> Generator[Any, None, None]:
    """`Event.__await__`."""
    if event.is_done():
        return
    loop = asyncio.get_running_loop()
    if (waits := _waits_by_loop.get(id(loop))) is None:
        waits = _waits_by_loop[id(loop)] = _Waits(loop)
    yield from waits.wait_for(event)
