"""The `use()` blocks that are open: each thread's, and each GPU's default."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpustream.errors import ConflictError
from gpustream.runtime.device import VirtualDevice, resources_of

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from gpustream._core import Stream
    from gpustream.runtime.resources import Resources

__all__: list[str] = []


class Block:
    """One entry into `use()`, with the steps that undo it. An ExitStack costs five times more."""

    __slots__ = ("_steps", "device", "resources", "scope", "stream")

    def __init__(self, scope: object, device: VirtualDevice, stream: Stream | None) -> None:
        self.scope = scope
        self.device = device
        # Held, so that after a close() elsewhere the stream stays ours and refuses to allocate.
        self.resources: Resources = resources_of(device)
        self.stream = stream or self.resources.stream
        self._steps: list[tuple[Callable[..., object], tuple[Any, ...]]] = []

    def on_exit(self, function: Callable[..., object], *args: Any) -> None:
        self._steps.append((function, args))

    def enter(self, context: AbstractContextManager[Any]) -> None:
        context.__enter__()
        self._steps.append((context.__exit__, (None, None, None)))

    def undo(self) -> None:
        """Run every step, the last first, whichever fails."""
        try:
            while self._steps:
                function, args = self._steps.pop()
                function(*args)
        finally:
            if self._steps:
                self.undo()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.blocks: list[Block] = []


this_thread = _Thread()
_lock = threading.RLock()
_defaults: dict[tuple[object, int], list[VirtualDevice]] = {}


def block_on(gpu: int) -> Block | None:
    """This thread's innermost block on that GPU."""
    return next((each for each in reversed(this_thread.blocks) if each.device.gpu == gpu), None)


def claim_default(block: Block) -> None:
    """Make the block's device its GPU's default until the block ends. That device may be twice."""
    device = block.device
    with _lock:
        holders = _defaults.setdefault((block.resources.card.driver, device.gpu), [])
        if holders and holders[0] is not device:
            raise ConflictError(
                f"{device.label or device.name} cannot be the default of GPU {device.gpu}: "
                f"{holders[0].label or holders[0].name} is inside use(default=True), and memory "
                "can be charged to only one. End that block first."
            )
        holders.append(device)
    block.on_exit(_release_default, holders)


def _release_default(holders: list[VirtualDevice]) -> None:
    with _lock:
        holders.pop()
