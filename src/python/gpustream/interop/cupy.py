"""CuPy 13 and 14 on a virtual device's stream and budget."""

from __future__ import annotations

import gc
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from gpustream.errors import OutOfMemoryError
from gpustream.interop.adapter import record_lent
from gpustream.interop.streams import with_protocol
from gpustream.runtime.device import VirtualDevice, resources_of

if TYPE_CHECKING:
    from gpustream._core import Stream, _AnyStream

__all__ = ["MODULE", "bind", "find_stream", "has_cuda", "record_use"]

MODULE = "cupy"


def has_cuda(cupy: Any) -> bool:
    return not cupy.cuda.runtime.is_hip


def bind(cupy: Any, device: VirtualDevice, stream: Stream, undo: ExitStack) -> _AnyStream:
    """Put this thread's CuPy on `stream`, and return the stream that it had on that GPU."""
    cuda, gpu = cupy.cuda, device.gpu
    # Leaving one of CuPy's blocks restores the enclosing block's device or stream, and forgets a
    # Device.use(), a Stream.use() or torch.cuda.set_device(). So both are put back by hand.
    undo.callback(cuda.runtime.setDevice, cuda.runtime.getDevice())
    undo.enter_context(cuda.Device(gpu))  # first: a wrapped stream belongs to the current device
    outer_stream = cuda.get_current_stream()
    undo.callback(outer_stream.use)
    wrapped = undo.enter_context(wrap_stream(cupy, stream, gpu))
    outer_allocator = cuda.get_allocator()

    def hook(nbytes: int) -> Any:
        if cuda.runtime.getDevice() != gpu:
            return outer_allocator(nbytes)
        current = cuda.get_current_stream(gpu)
        on_stream = stream if current is wrapped else with_protocol(current)
        return allocate(cupy, device, nbytes, on_stream)

    undo.enter_context(cuda.using_allocator(hook))
    outer: _AnyStream = with_protocol(outer_stream)
    return outer


def wrap_stream(cupy: Any, stream: Stream, gpu: int) -> Any:
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(stream)
    return cupy.cuda.ExternalStream(stream.__cuda_stream__()[1], gpu)


def allocate(cupy: Any, device: VirtualDevice, nbytes: int, stream: _AnyStream) -> Any:
    """A MemoryPointer that owns a Buffer under the device's cap."""
    memory, lender = cupy.cuda.memory, resources_of(device).lender
    try:
        buffer = lender.lend(nbytes, stream)
    except OutOfMemoryError:
        buffer = None
    if buffer is None:
        gc.collect()  # as CuPy's own pool does: arrays in reference cycles may hold the room
        try:
            buffer = lender.lend(nbytes, stream)
        except OutOfMemoryError as ours:
            raise _as_cupy_error(memory, device, nbytes, str(ours)) from None
    return memory.MemoryPointer(memory.UnownedMemory(buffer.ptr, nbytes, buffer, device.gpu), 0)


def record_use(cupy: Any, device: VirtualDevice, array: Any, stream: _AnyStream) -> bool:
    is_ours = isinstance(array, getattr(cupy, "ndarray", ()))
    if is_ours:
        record_lent(device, int(array.data.ptr) if array.size else 0, stream)
    return is_ours


def find_stream(cupy: Any, handle: int, gpu: int) -> object:
    """CuPy's current stream if it has this handle, or else None."""
    try:
        current = cupy.cuda.get_current_stream(gpu)
    except (RuntimeError, IndexError):  # CuPy sees no such GPU, as under the simulator
        return None
    return current if current.ptr == handle else None


def _as_cupy_error(memory: Any, device: VirtualDevice, nbytes: int, message: str) -> MemoryError:
    stats = device.memory_stats()
    error: MemoryError = memory.OutOfMemoryError(
        nbytes, stats["in_use_bytes"], stats["limit_bytes"]
    )
    error.args = (message,)
    return error
