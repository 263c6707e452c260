"""Following PyTorch's graphs. The core charges their memory, but sees no replay or failure."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from gpustream.interop import captures
from gpustream.interop.streams import StreamHandle
from gpustream.runtime.core import core

__all__: list[str] = []


def watch(torch: Any) -> None:
    """Wrap the public methods of PyTorch's graph classes. Call it once."""
    for kind in (torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None)):
        if kind is not None:
            _watch_graphs(torch, kind)


def _watch_graphs(torch: Any, kind: Any) -> None:
    begin, end, launch, clear = kind.capture_begin, kind.capture_end, kind.replay, kind.reset

    def current_stream() -> StreamHandle:
        return StreamHandle(torch.cuda.current_stream().cuda_stream)

    @functools.wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        captures.before_capture(torch.cuda.current_device(), current_stream(), stacklevel=3)
        begin(graph, *args, **kwargs)
        graph._gpustream_capture = _Capture(current_stream())

    @functools.wraps(end)
    def capture_end(graph: Any) -> None:
        capture = getattr(graph, "_gpustream_capture", None)
        if capture is None:  # it began before the first use()
            return end(graph)  # type: ignore[no-any-return]
        try:
            _, capture.arenas = captures.end_capture(lambda: end(graph))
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


class _Capture:
    def __init__(self, stream: StreamHandle) -> None:
        self._gpu, self.pool = core.torch_pool_begun_last() or (0, (0, 0))
        self._handle = stream.__cuda_stream__()[1]
        #: What CuPy allocated during it.
        self.arenas: list[captures.Arena] = []

    def abandon_if_over(self, torch: Any) -> None:
        """A pool that stayed open would keep PyTorch from ever releasing another."""
        with contextlib.suppress(RuntimeError):
            is_current = torch.cuda.current_stream().cuda_stream == self._handle
            if is_current and not torch.cuda.is_current_stream_capturing():
                core.torch_abandon_pool((self._gpu, self.pool))
