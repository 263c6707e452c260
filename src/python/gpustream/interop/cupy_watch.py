"""Following what CuPy allocates in all threads, for as long as any `use()` block is open."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpustream.interop.streams import with_protocol
from gpustream.runtime.core import core

if TYPE_CHECKING:
    from gpustream._core import _AnyStream
    from gpustream.interop.blocks import Block
    from gpustream.runtime.device import VirtualDevice

__all__: list[str] = []

_ALIGNMENT = 512


class _Hook(functools.partial[Any]):
    """Stands in front of the program's allocator, which is its one argument."""


class Watch:
    """It takes the place of CuPy's allocator, but the program gets and sets its own as before."""

    #: CuPy's own function, which shows the hook. It is there once a block has been added.
    get_allocator: Callable[[], Any]

    def __init__(self, charge: Callable[[Any, VirtualDevice, int, _AnyStream], Any]) -> None:
        self._charge = charge
        self._lock = threading.RLock()
        self._blocks = 0
        self._cupy: Any = None
        self._driver: Any = None
        self._defaults: list[Block] = []  # other threads read it without the lock
        self._counts: list[object] = []  # of arrays whose end cannot be seen

    def add(self, cupy: Any, block: Block, pays: bool) -> None:
        with self._lock:
            if not self._blocks:
                if self._cupy is None:
                    self._wrap_functions(cupy)
                self._driver = block.resources.card.driver
                self._hook_up(True)
            self._blocks += 1
            if pays:
                self._defaults = [*self._defaults, block]

    def remove(self, block: Block, pays: bool) -> None:
        with self._lock:
            self._blocks -= 1
            if pays:
                self._defaults = [each for each in self._defaults if each is not block]
            if self._blocks:
                return
            self._counts.clear()
            if self._hook_up(False):
                return
        logging.getLogger("gpustream").warning(
            "CuPy's allocator was replaced while a use() block was open, so other threads' "
            "arrays were neither charged nor counted from then on. Set it before the block."
        )

    def default_of(self, gpu: int) -> Block | None:
        return next((block for block in self._defaults if block.device.gpu == gpu), None)

    def use_in_this_thread(self, block: Block, allocator: Callable[[int], Any]) -> None:
        """Until the block ends. `using_allocator` would be a third of what binding CuPy costs."""
        if self._set_threads_own is None:
            block.enter(self._cupy.cuda.using_allocator(allocator))
        else:
            block.on_exit(self._set_threads_own, self._get_threads_own())
            self._set_threads_own(allocator)

    def _wrap_functions(self, cupy: Any) -> None:
        cuda, memory = cupy.cuda, cupy.cuda.memory
        self.get_allocator, self._set_allocator = cuda.get_allocator, cuda.set_allocator
        try:
            self._get_threads_own: Any = memory._get_thread_local_allocator
            self._set_threads_own: Any = memory._set_thread_local_allocator
        except AttributeError:  # they are private
            self._get_threads_own, self._set_threads_own = lambda: None, None
        self._cupy = cupy

        @functools.wraps(cuda.get_allocator)
        def get_allocator() -> Any:
            found = self.get_allocator()
            return found.args[0] if type(found) is _Hook else found

        @functools.wraps(cuda.set_allocator)
        def set_allocator(allocator: Any = None) -> None:
            with self._lock:
                self._set_allocator(allocator)
                if self._blocks:
                    self._hook_up(True)

        cuda.get_allocator = memory.get_allocator = get_allocator
        cuda.set_allocator = memory.set_allocator = set_allocator

    def _hook_up(self, wanted: bool) -> bool:
        """Put the hook in, or take it out. Returns whether it was in."""
        # Inside using_allocator(), CuPy hides the process's allocator and refuses to change it.
        if (own := self._get_threads_own()) is not None:
            self._set_threads_own(None)
            try:
                return self._hook_up(wanted)
            finally:
                self._set_threads_own(own)
        found = self.get_allocator()
        was_in = type(found) is _Hook
        try:
            if was_in != wanted:
                self._set_allocator(_Hook(self._allocate, found) if wanted else found.args[0])
        except ValueError:  # there, a release that lacks the private functions goes unwatched
            pass
        return was_in

    def _allocate(self, outer: Callable[[int], Any], nbytes: int) -> Any:
        cuda = self._cupy.cuda
        gpu = cuda.runtime.getDevice()
        if self._defaults and (payer := self.default_of(gpu)) is not None:
            stream = with_protocol(cuda.get_current_stream(gpu))
            if payer.resources.lender.made(stream) is not False:  # which is another device's
                return self._charge(self._cupy, payer.device, nbytes, stream)
        pointer = outer(nbytes)
        if not self._blocks or not nbytes:
            return pointer
        if core.torch_is_capped(pointer.ptr):  # the program's allocator may be PyTorch's
            return pointer
        if count := core.note_escape(self._driver, gpu, max(nbytes, _ALIGNMENT)):
            try:
                pointer.mem.gpustream_count = count
            except AttributeError:  # only a pool's memory takes one
                self._counts.append(count)
        return pointer
