"""Following PyTorch's graphs. The core charges their memory, but sees no replay or failure."""

from __future__ import annotations

import contextlib
import functools
import logging
import weakref
from collections.abc import Iterator
from typing import Any

from gpustream.errors import ConfigError
from gpustream.interop import captures
from gpustream.interop.blocks import block_on
from gpustream.interop.streams import StreamHandle
from gpustream.runtime.core import core

__all__: list[str] = []

_warned: weakref.WeakSet[object] = weakref.WeakSet()


def watch(torch: Any) -> None:
    """Wrap the public methods of PyTorch's graph classes. Call it once."""
    for kind in (torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None)):
        if kind is not None:
            _watch_graphs(torch, kind)


def refuse_foreign_pool(gpu: int, pool: tuple[int, int]) -> None:
    if (block := block_on(gpu)) is not None and core.torch_is_foreign_pool((gpu, pool)):
        raise ConfigError(
            "this pool has an allocator of its own, or is older than the first use(), so it "
            f"cannot be charged to {block.device.label or block.device.name}. Make it later and "
            "without an allocator, or allocate from it outside use(), where it is under no cap."
        )


def _watch_graphs(torch: Any, kind: Any) -> None:
    begin, end, launch, clear = kind.capture_begin, kind.capture_end, kind.replay, kind.reset

    def current_stream() -> StreamHandle:
        return StreamHandle(torch.cuda.current_stream().cuda_stream)

    @functools.wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(pool := kwargs.get("pool", args[0] if args else None), tuple):
            refuse_foreign_pool(torch.cuda.current_device(), pool)
        captures.before_capture(torch.cuda.current_device(), current_stream(), stacklevel=3)
        _warn_if_priority_is_lost(torch)
        with _nothing_swappable(torch.cuda.current_device()):
            begin(graph, *args, **kwargs)
        graph._gpustream_capture = _Capture(current_stream())

    @functools.wraps(end)
    def capture_end(graph: Any) -> None:
        capture = getattr(graph, "_gpustream_capture", None)
        if capture is None:  # it began before the first use()
            return end(graph)  # type: ignore[no-any-return]
        try:
            _, capture.arenas = captures.end_capture(capture.stream, lambda: end(graph))
        except Exception:
            capture.abandon_if_over(torch)
            raise

    @functools.wraps(launch)
    def replay(graph: Any) -> None:
        launch(graph)
        if (capture := getattr(graph, "_gpustream_capture", None)) is not None:
            core.torch_note_replay(capture.pool)
            for arena in capture.arenas:
                arena.note_launch(current_stream())

    @functools.wraps(clear)
    def reset(graph: Any) -> None:
        clear(graph)
        graph._gpustream_capture = None

    kind.capture_begin, kind.capture_end = capture_begin, capture_end
    kind.replay, kind.reset = replay, reset


@contextlib.contextmanager
def _nothing_swappable(gpu: int) -> Iterator[None]:
    """The first capture makes the random generator's tensors, which every device's graphs use."""
    with contextlib.ExitStack() as undo:
        if (block := block_on(gpu)) is not None:
            undo.callback(block.core.set_swappable, block.swappable)
            block.core.set_swappable(False)
        yield


def _warn_if_priority_is_lost(torch: Any) -> None:
    """Once for a device. PyTorch asks for CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY.

    By NVIDIA's guide, CUDA_GRAPHS_USE_NODE_PRIORITY=0 overrides that, which has not been tried.
    """
    block = block_on(torch.cuda.current_device())
    if block is None or block.resources.lender in _warned:
        return
    if (priority := torch.cuda.current_stream().priority) > block.stream.priority:
        _warned.add(block.resources.lender)
        logging.getLogger("gpustream").warning(
            "A graph of %s is captured on a stream of priority %d, and keeps that in place of %d "
            "wherever it is replayed. Capture on the block's stream: "
            "torch.cuda.graph(graph, stream=torch.cuda.current_stream()).",
            block.device.label or block.device.name,
            priority,
            block.stream.priority,
        )


class _Capture:
    def __init__(self, stream: StreamHandle) -> None:
        self._gpu, self.pool = core.torch_pool_begun_last() or (0, (0, 0))
        self.stream = stream
        #: What CuPy allocated during it.
        self.arenas: list[captures.Arena] = []

    def abandon_if_over(self, torch: Any) -> None:
        """A pool that stayed open would keep PyTorch from ever releasing another."""
        with contextlib.suppress(RuntimeError):
            is_current = torch.cuda.current_stream().cuda_stream == self.stream.__cuda_stream__()[1]
            if is_current and not torch.cuda.is_current_stream_capturing():
                core.torch_abandon_pool((self._gpu, self.pool))
