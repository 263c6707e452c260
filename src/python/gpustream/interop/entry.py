"""Entering and leaving a block: what is bound, and who waits for whom at each end.

The default stream is shared by all threads, and every block starts after it. So it never gets to
wait for a device, but for the most urgent one: each request would then wait for the batch job.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

from gpustream.errors import ClosedError, ConflictError
from gpustream.interop.adapter import Adapter
from gpustream.interop.blocks import (
    Block,
    Life,
    Steps,
    block_on,
    claim_default,
    this_thread,
    would_delay,
)
from gpustream.interop.libraries import ADAPTERS, imported, survey
from gpustream.interop.streams import LEGACY_STREAM, with_protocol
from gpustream.runtime.core import core
from gpustream.runtime.device import VirtualDevice

if TYPE_CHECKING:
    from gpustream._core import Stream

__all__: list[str] = []

Library = tuple[Adapter, ModuleType]
_Kind = TypeVar("_Kind", bound="Entry")
_TIMEOUTS = (TimeoutError, asyncio.TimeoutError, concurrent.futures.TimeoutError)
LEFT_OPEN = (
    "a use() block cannot stay open across an await, or a yield to another thread: it binds the "
    "thread, which goes on to run other code. Decorate the function that does the GPU's work, such "
    "as a request's handler, with @device.use() instead."
)
_ONLY_LEGACY = {LEGACY_STREAM}
_NEVER, _TO_OPEN_BLOCKS, _TO_WAITERS_TOO = range(3)  # the core's GivesWay
_log = logging.getLogger("gpustream")


class Entry:
    """A context manager. One may be entered any number of times, by many threads at once."""

    was_used = False

    def __init__(
        self,
        device: VirtualDevice,
        named: Sequence[Library],
        stream: Stream | None,
        wait: bool,
        after: object = None,
        join: bool = False,
        default: bool = False,
        swappable: bool = False,
        parent: Life | None = None,
    ) -> None:
        self.device, self.named, self.stream = device, named, stream
        self.wait, self.after, self.join, self.default = wait, after, join, default
        self.swappable = swappable
        #: Of the block that handed this work on. While that is open, its end covers this one's.
        self.parent = parent

    if TYPE_CHECKING:

        def __enter__(self) -> Stream: ...
        def __exit__(self, *exception: object) -> None: ...

    else:  # they call the methods below, in a way that Ctrl-C cannot leave half done
        __enter__, __exit__ = core.enter_block, core.leave_block

    def again(self, kind: type[_Kind]) -> _Kind:
        """Another with the same terms."""
        return kind(
            self.device,
            self.named,
            self.stream,
            self.wait,
            self.after,
            self.join,
            self.default,
            self.swappable,
        )

    def _begin(self, steps: Steps) -> Stream:
        """If it fails, the core runs the steps."""
        self.was_used = True
        device, blocks = self.device, this_thread.blocks
        block = Block(self, device, self.named, self.stream, self.wait, steps)
        block.loop = asyncio._get_running_loop()
        watched = _imported_libraries(block)
        bound = self.named or watched
        gpu, binds_torch, outers = device.gpu, False, set()
        for adapter, library in bound:
            outers.add(adapter.current_handle(library, gpu) or LEGACY_STREAM)
            binds_torch |= adapter.MODULE == "torch"
        # Whoever waits for this device's room may also be waiting for this thread or its parent.
        if blocks or block.loop is not None:
            gives_way = _NEVER
        else:
            gives_way = _TO_WAITERS_TOO if self.parent is None else _TO_OPEN_BLOCKS
        self._announce(block, watched, binds_torch, gives_way)

        in_capture = outers != _ONLY_LEGACY and any(map(block.core.is_capturing, outers))
        enclosing = block_on(gpu) if blocks else None
        if enclosing is not None and not in_capture:
            outers.add(enclosing.handle)
        block.outers = outers or _ONLY_LEGACY
        if self.after is not None:
            _wait(block, self.after)
        elif in_capture:
            block.stays_in_capture = True
        if self.wait and not block.stays_in_capture:
            self._follow(block, enclosing is not None and would_delay(enclosing.device, device))
        for adapter, library in bound:
            adapter.bind(library, block)
        steps.append((blocks.__delitem__, (slice(len(blocks), None),)))
        blocks.append(block)
        self._begun(block)
        return block.stream

    @contextlib.contextmanager
    def present(self) -> Iterator[None]:
        """All that a block does for other threads, without binding this one."""
        steps: Steps = []
        try:
            with contextlib.suppress(ClosedError):  # which the next step reports
                block = Block(self, self.device, self.named, self.stream, self.wait, steps)
                is_simulated = block.resources.card.description.simulated
                self._announce(block, [] if is_simulated else survey()[1], None, _NEVER)
            yield
        finally:
            core.undo_block(steps)

    def _announce(
        self, block: Block, watched: Sequence[Library], binds_torch: bool | None, gives_way: int
    ) -> None:
        if self.default:
            claim_default(block)
        for adapter, library in watched:
            adapter.watch(library, block, self.default)
        block.swappable = self.swappable
        block.core = block.resources.lender.open_block(
            block.stream, binds_torch, self.default, self.swappable, gives_way
        )
        block.steps.append((block.core.close, ()))

    def _follow(self, block: Block, on_host: bool) -> None:
        for handle in block.outers:
            block.follow(handle, on_host and handle != LEGACY_STREAM)

    def _begun(self, block: Block) -> None:
        """The block is bound, and the program's code comes next."""

    def _find_block(self, error: BaseException | None) -> Block | None:
        """The block to undo, if any."""
        blocks = this_thread.blocks
        if blocks and blocks[-1].owner is self:
            return blocks[-1]
        mine = next((each for each in reversed(blocks) if each.owner is self), None)
        if mine is not None:
            _leave_to_the_next(mine)
        elif not isinstance(error, GeneratorExit):
            raise ConflictError(LEFT_OPEN)
        return None

    def _finish(self, block: Block, error: BaseException | None) -> None:
        """The program's code has ended, and the core runs the steps next."""
        if block.life is not None:
            block.life.is_over = True
        self._follow_unbound_threads(block)
        if not self._must_order(block) or self.is_covered() or (event := block.mark()) is None:
            return
        lender = block.resources.lender
        is_hurried = error is not None and gives_up(error) and not isinstance(error, GeneratorExit)
        may_join = self.join or lender.is_most_urgent()
        if not self.wait or (may_join and (is_hurried or block.loop is not None)):
            block.join(event)
        elif not is_hurried:
            event.synchronize()

    def _follow_unbound_threads(self, block: Block) -> None:
        """The end of a default block covers their work too, which is on the default stream."""
        if self.default and not block.stays_in_capture:
            block.follow(LEGACY_STREAM)

    def _must_order(self, block: Block) -> bool:
        if block.stays_in_capture or (len(block.outers) == 1 and block.handle in block.outers):
            return False
        return self.wait or self.join

    def is_covered(self) -> bool:
        """Whether the block that handed this work on is yet to wait for it."""
        return self.parent is not None and not self.parent.is_over


def gives_up(error: BaseException) -> bool:
    """After Ctrl-C, a cancellation or a timeout, a program must not be held up by its work."""
    return not isinstance(error, Exception) or isinstance(error, _TIMEOUTS)


def _leave_to_the_next(block: Block) -> None:
    """A block that ends before a later one is undone with that one, whose binding has to stay."""
    blocks = this_thread.blocks
    later = next(each for each in blocks[blocks.index(block) + 1 :] if each.owner is not None)
    later.steps[:0], block.steps[:], block.owner = block.steps, [], None
    later.outers = later.outers | block.outers
    warnings.warn(
        "use() blocks of one thread overlapped, so some work ran on the wrong device. Decorate a "
        "generator with @device.use(), and do not yield inside a `with`.",
        RuntimeWarning,
        stacklevel=3,
    )
    if block.waits and (event := block.mark()) is not None:
        event.synchronize()


def _imported_libraries(block: Block) -> list[Library]:
    found, for_cuda = survey()
    if not block.resources.card.description.simulated:
        if len(found) < len(ADAPTERS):
            block.on_exit(_warn_of_late_imports, block.device, found)
        return for_cuda
    if found:
        names = " and ".join(adapter.MODULE for adapter, _ in found)
        warnings.warn(
            f"{block.device.name} is simulated, so use() leaves {names} alone",
            RuntimeWarning,
            stacklevel=3,
        )
    return []


def _warn_of_late_imports(device: VirtualDevice, at_entry: Sequence[Library]) -> None:
    if sum(map(sys.modules.__contains__, ADAPTERS)) == len(at_entry):
        return
    for name in [each[0].MODULE for each in survey()[1] if each not in at_entry]:
        _log.warning(
            "%s was imported while a use() block of %s was open, so what it did there was on no "
            "virtual device and under no cap. Import it before the block.",
            name,
            device.name,
        )


def _wait(block: Block, work: object) -> None:
    if not any(
        each.wait(library, block.device, block.stream, work) for each, library in imported()
    ):
        block.stream.wait(with_protocol(work))
