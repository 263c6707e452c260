"""PyTorch's side of the Adapter protocol."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from gpustream.errors import ConfigError
from gpustream.interop.adapter import refuse_simulated
from gpustream.interop.streams import DEFAULT_STREAMS, with_protocol
from gpustream.interop.torch.allocator import has_cuda, is_installed, new_pool
from gpustream.interop.torch.pools import Pools, keep_for_good
from gpustream.runtime.device import VirtualDevice, resources_of

if TYPE_CHECKING:
    from gpustream._core import Stream, _AnyStream

__all__ = ["MODULE", "bind", "find_stream", "has_cuda", "record_use"]

MODULE = "torch"

_pools = keep_for_good(Pools())


def bind(torch: Any, device: VirtualDevice, stream: Stream, undo: ExitStack) -> _AnyStream:
    """Put this thread's PyTorch on `stream`, and return the stream that it had on that GPU."""
    if not is_installed():
        _pools.warn_once()  # before CUDA starts, so that a caller who is stopped can still install
    cuda = torch.cuda
    outer_stream = cuda.current_stream(device.gpu)
    undo.enter_context(cuda.device(device.gpu))
    undo.callback(cuda.set_stream, outer_stream)
    cuda.set_stream(wrap_stream(torch, stream, device.gpu))
    if not is_installed():
        undo.enter_context(_pools.use(torch, device, lambda: new_pool(torch)))
        # A pool routes one thread, so backward() has to run in this one.
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
    outer: _AnyStream = with_protocol(outer_stream)
    return outer


def record_use(torch: Any, device: VirtualDevice, array: Any, stream: _AnyStream) -> bool:
    if not isinstance(array, getattr(torch, "Tensor", ())):
        return False
    tensor: Any = array
    if not tensor.is_cuda:
        raise ConfigError(f"record_use takes a CUDA tensor, and this one is on {tensor.device}")
    if not resources_of(device).lender.record_use(tensor.data_ptr(), stream):
        # PyTorch's own allocator has it, from a MemPool's segment or from outside any block.
        refuse_simulated(device, "PyTorch")
        tensor.record_stream(wrap_stream(torch, stream, device.gpu))
    return True


def find_stream(_torch: Any, _handle: int, _gpu: int) -> object:
    """None: PyTorch never destroys its streams."""
    return None


def wrap_stream(torch: Any, stream: _AnyStream, gpu: int) -> Any:
    if isinstance(stream, torch.cuda.Stream):
        return stream
    handle = stream.__cuda_stream__()[1]
    if handle in DEFAULT_STREAMS:  # ExternalStream(0) would be a new stream from PyTorch's pool
        return torch.cuda.default_stream(gpu)
    return torch.cuda.ExternalStream(handle, device=gpu)
