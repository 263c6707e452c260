"""The `use()` blocks that are open: each thread's, and each GPU's default."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from gpustream.errors import ConflictError
from gpustream.runtime.core import core
from gpustream.runtime.device import VirtualDevice, resources_of

if TYPE_CHECKING:
    from gpustream._core import BlockHandle, Event, Stream
    from gpustream.runtime.resources import Resources

__all__: list[str] = []

Steps = list[tuple[Callable[..., object], tuple[Any, ...]]]


class Life:
    """Whether a block, or a decorated coroutine, has ended. The work that it handed on asks."""

    is_over = False


class Block:
    """One entry into `use()`."""

    #: The core's part of it.
    core: BlockHandle
    #: The handles of the streams that were current before it.
    outers: set[int]
    #: It began inside a graph capture, and leaves the libraries' streams as they were.
    stays_in_capture = False
    #: The event loop that was running in its thread.
    loop: Any = None
    life: Life | None = None
    swappable = False

    def __init__(
        self,
        owner: object,
        device: VirtualDevice,
        named: Sequence[tuple[Any, ModuleType]],
        stream: Stream | None,
        waits: bool,
        steps: Steps,
    ) -> None:
        self.owner, self.device, self.named, self.waits = owner, device, named, waits
        # Held, so that after a close() elsewhere the stream stays ours and refuses to allocate.
        self.resources: Resources = resources_of(device)
        self.stream = stream or self.resources.stream
        self.handle = self.stream.handle
        self.steps = steps

    def on_exit(self, function: Callable[..., object], *args: Any) -> None:
        """Ctrl-C can come at any point, so add a step before what it undoes. It may run twice."""
        self.steps.append((function, args))

    def share_life(self) -> Life:
        if self.life is None:
            self.life = Life()
            self.on_exit(setattr, self.life, "is_over", True)
        return self.life

    def mark(self) -> Event | None:
        """An event after the work on its stream, if there is any."""
        return self.core.mark(self.handle)

    def follow(self, handle: int, on_host: bool = False) -> None:
        """Order its later work after that of a stream."""
        if handle != self.handle and (event := self.core.mark(handle)) is not None:
            if on_host:
                event.synchronize()
            else:
                self.core.make_wait(self.handle, event)

    def join(self, event: Event) -> None:
        """Have the streams that were current before it wait for `event`."""
        for handle in self.outers - {self.handle}:
            self.core.make_wait(handle, event)


def would_delay(source: VirtualDevice, device: VirtualDevice) -> bool:
    """Whether `device`'s stream must not wait for `source`: other threads' requests are on it."""
    return source is not device and source.priority >= device.priority


class _Thread(threading.local):
    def __init__(self) -> None:
        self.blocks: list[Block] = []


this_thread = _Thread()
os.register_at_fork(after_in_child=lambda: this_thread.blocks.clear())
_lock = threading.RLock()
_defaults: dict[tuple[object, int], dict[Block, None]] = {}


def block_on(gpu: int) -> Block | None:
    """This thread's innermost block on that GPU."""
    for block in reversed(this_thread.blocks):
        if block.device.gpu == gpu:
            return block
    return None


def innermost_blocks() -> list[Block]:
    """This thread's, one for each GPU. The last is the innermost of all."""
    by_gpu: dict[int, Block] = {}
    for block in reversed(this_thread.blocks):
        by_gpu.setdefault(block.device.gpu, block)
    return list(reversed(by_gpu.values()))


def end_blocks_from(depth: int) -> None:
    """Unbind the blocks that this thread was left with. Their own ends then raise."""
    while len(this_thread.blocks) > depth:
        core.undo_block(this_thread.blocks[-1].steps)


def claim_default(block: Block) -> None:
    """Make the block's device its GPU's default until the block ends. That device may be twice."""
    device = block.device
    with _lock:
        holders = _defaults.setdefault((block.resources.card.driver, device.gpu), {})
        holder = next((each.device for each in list(holders) if each.device is not device), None)
        if holder is not None:
            raise ConflictError(
                f"{device.label or device.name} cannot be the default of GPU {device.gpu}: "
                f"{holder.label or holder.name} is inside use(default=True), and memory "
                "can be charged to only one. End that block first."
            )
        block.on_exit(holders.pop, block, None)
        holders[block] = None
