"""Streams of libraries that do not speak `__cuda_stream__`, and bare handles."""

from __future__ import annotations

from typing import Any

LEGACY_STREAM = 1
DEFAULT_STREAMS = (0, LEGACY_STREAM, 2)  # 2 is the per-thread stream


class StreamHandle:
    """A CUstream under the stream protocol. It keeps `owner` alive for as long as it is used."""

    __slots__ = ("_handle", "_owner")

    def __init__(self, handle: int, owner: object = None) -> None:
        self._handle, self._owner = handle, owner

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


def with_protocol(stream: Any) -> Any:
    """Wraps a stream of CuPy 13, an older PyTorch or `torch.accelerator`.

    All else is left for the core to judge.
    """
    if hasattr(stream, "__cuda_stream__") or not hasattr(stream, "wait_event"):
        return stream
    if getattr(getattr(stream, "device", None), "type", "cuda") == "cuda":
        for name in ("cuda_stream", "ptr", "native_handle"):
            if hasattr(stream, name):
                return StreamHandle(getattr(stream, name), stream)
    return stream
