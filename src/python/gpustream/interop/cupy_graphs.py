"""Following CuPy's graphs from capture to collection, so that their memory can be given back."""

from __future__ import annotations

import functools
from typing import Any

from gpustream.interop import captures
from gpustream.interop.streams import with_protocol

__all__: list[str] = []


@functools.cache
def watch(cupy: Any) -> None:
    """Wrap the capture methods of CuPy's streams. A second call does nothing."""
    owning_graph = _owning_graph_type(cupy)
    for kind in (cupy.cuda.Stream, cupy.cuda.ExternalStream):
        _watch_streams(cupy, kind, owning_graph)


def _watch_streams(cupy: Any, kind: Any, owning_graph: Any) -> None:
    begin, end = kind.begin_capture, kind.end_capture

    @functools.wraps(begin)
    def begin_capture(stream: Any, *args: Any, **kwargs: Any) -> Any:
        captures.before_capture(cupy.cuda.runtime.getDevice(), with_protocol(stream), stacklevel=2)
        return begin(stream, *args, **kwargs)

    @functools.wraps(end)
    def end_capture(stream: Any, *args: Any, **kwargs: Any) -> Any:
        graph, arenas = captures.end_capture(
            with_protocol(stream), lambda: end(stream, *args, **kwargs)
        )
        return owning_graph(graph, arenas) if arenas else graph

    kind.begin_capture, kind.end_capture = begin_capture, end_capture


def _owning_graph_type(cupy: Any) -> Any:
    """CuPy's Graph takes no attribute and no weak reference, so a subclass stands in for it."""

    class Graph(cupy.cuda.Graph):  # type: ignore[misc]
        def __init__(self, graph: Any, arenas: list[captures.Arena]) -> None:
            self._captured, self._arenas = graph, arenas

        def launch(self, stream: Any = None) -> None:
            self._captured.launch(stream)
            on_stream = with_protocol(stream or cupy.cuda.get_current_stream())
            for arena in self._arenas:
                arena.note_launch(on_stream)

    def forward(name: str) -> property:
        return property(lambda self: getattr(self._captured, name))

    for name in dir(cupy.cuda.Graph):
        if not name.startswith("_") and name != "launch":
            setattr(Graph, name, forward(name))
    return Graph
