"""CuPy 13 and 14 on a virtual device's stream and budget."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from typing import TYPE_CHECKING, Any

from gpustream.errors import OutOfMemoryError
from gpustream.interop import captures, cupy_frees, cupy_graphs, garbage
from gpustream.interop.adapter import record_lent, refuse_simulated
from gpustream.interop.cupy_watch import Watch
from gpustream.interop.refusals import also_a
from gpustream.interop.streams import with_protocol
from gpustream.runtime.device import VirtualDevice, resources_of

if TYPE_CHECKING:
    from gpustream._core import Buffer, Stream, _AnyStream
    from gpustream.interop.blocks import Block

    _Owner = Buffer | captures.Piece

__all__ = [
    "MODULE",
    "bind",
    "current_handle",
    "find_stream",
    "has_cuda",
    "record_use",
    "uncapped_bytes",
    "wait",
    "watch",
]

MODULE = "cupy"
_SPARSE_PARTS = ("data", "indices", "indptr", "row", "col", "offsets")
# CuPy's objects for the main stream of each open device.
_main_streams: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()


def has_cuda(cupy: Any) -> bool:
    return not cupy.cuda.runtime.is_hip


def bind(cupy: Any, block: Block) -> None:
    device, stream, resources = block.device, block.stream, block.resources
    cuda, gpu = cupy.cuda, device.gpu
    if (outer_gpu := cuda.runtime.getDevice()) != gpu:
        block.on_exit(cuda.runtime.setDevice, outer_gpu)
    block.on_exit(_use_stream, cuda, gpu, cuda.get_current_stream(gpu))
    cuda.runtime.setDevice(gpu)  # first: a wrapped stream belongs to the current device
    if stream is not resources.stream:
        wrapped = wrap_stream(cupy, stream, gpu)
    elif (wrapped := _main_streams.get(resources)) is None:
        wrapped = _main_streams[resources] = wrap_stream(cupy, stream, gpu)
    if not block.stays_in_capture:
        # Before 14.3, the end of a stream's `with` returns to the last `with`, and forgets a use().
        # Python looks for Ctrl-C after a call, so none may come between these two lines.
        block.steps += [(wrapped.__exit__, (None, None, None))]
        wrapped.__enter__()
    cupy_frees.follow(cupy)
    outer_allocator = _watch.get_allocator()

    def hook(nbytes: int) -> Any:
        if cuda.runtime.getDevice() != gpu:
            return outer_allocator(nbytes)
        current = cuda.get_current_stream(gpu)
        return allocate(
            cupy, device, nbytes, stream if current is wrapped else with_protocol(current)
        )

    _watch.use_in_this_thread(block, hook)
    if block.swappable:
        block.on_exit(_keep_fft_plans, cupy, block)


def _keep_fft_plans(cupy: Any, block: Block) -> None:
    """CuPy caches them for each thread, and uses them again in any block or none."""
    with cupy.cuda.Device(block.device.gpu):
        plans = [node.plan for _, node in cupy.fft.config.get_plan_cache()]
    for plan in plans:
        if isinstance(plan.work_area, cupy.cuda.MemoryPointer):
            block.resources.lender.keep_on_card(plan.work_area.ptr)


def current_handle(cupy: Any, gpu: int) -> int:
    _prepare(cupy)
    return int(cupy.cuda.get_current_stream(gpu).ptr)


def uncapped_bytes(cupy: Any, gpu: int) -> int:
    def read() -> None:
        pool = getattr(cupy.cuda.get_allocator(), "__self__", None)
        if isinstance(pool, cupy.cuda.MemoryPool):
            with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):  # as after a fault
                cupy.cuda.runtime.setDevice(gpu)
                found.append(pool.used_bytes())

    # This thread may have an allocator of its own, and going back to its GPU would open that one.
    found: list[int] = []
    (thread := threading.Thread(target=read)).start()
    thread.join()
    return sum(found)


def watch(cupy: Any, block: Block, pays: bool) -> None:
    if pays:
        _prepare(cupy)
    block.on_exit(_watch.remove, block)
    _watch.add(cupy, block, pays)


def wait(cupy: Any, device: VirtualDevice, stream: Stream, work: Any) -> bool:
    if not isinstance(work, getattr(getattr(cupy, "cuda", None), "Event", ())):
        return False
    refuse_simulated(device, "CuPy")
    with cupy.cuda.Device(device.gpu):
        wrap_stream(cupy, stream, device.gpu).wait_event(work)
    return True


def wrap_stream(cupy: Any, stream: Stream, gpu: int) -> Any:
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(stream)
    return cupy.cuda.ExternalStream(stream.__cuda_stream__()[1], gpu)


def allocate(cupy: Any, device: VirtualDevice, nbytes: int, stream: _AnyStream) -> Any:
    """A MemoryPointer that owns memory under the device's cap."""
    memory = cupy.cuda.memory
    owner = _lend(cupy, device, nbytes, stream)
    if isinstance(owner, OutOfMemoryError):
        owner = _lend_after_collecting(cupy, device, nbytes, stream, owner)
    return memory.MemoryPointer(memory.UnownedMemory(owner.ptr, nbytes, owner, device.gpu), 0)


def record_use(cupy: Any, device: VirtualDevice, array: Any, stream: _AnyStream) -> bool:
    dense = getattr(cupy, "ndarray", ())
    if isinstance(array, dense):
        parts = [array]
    elif any(each.__module__.startswith("cupyx.scipy.sparse") for each in type(array).__mro__):
        parts = [each for name in _SPARSE_PARTS if isinstance(each := vars(array).get(name), dense)]
    else:
        return False
    for part in parts:
        record_lent(device, int(part.data.ptr) if part.size else 0, stream)
    return True


def find_stream(cupy: Any, handle: int, gpu: int) -> object:
    """CuPy's current stream if it has this handle, or else None."""
    try:
        current = cupy.cuda.get_current_stream(gpu)
    except (RuntimeError, IndexError):  # CuPy sees no such GPU, as under the simulator
        return None
    return current if current.ptr == handle else None


@functools.cache
def _prepare(cupy: Any) -> None:
    garbage.watch()
    cupy_graphs.watch(cupy)


def _use_stream(cuda: Any, gpu: int, stream: Any) -> None:
    """A stream can only be made current on the current device, which the block may have changed."""
    cuda.runtime.setDevice(gpu)
    stream.use()


def _lend(
    cupy: Any, device: VirtualDevice, nbytes: int, stream: _AnyStream
) -> _Owner | OutOfMemoryError:
    lender = resources_of(device).lender
    try:
        buffer = lender.lend(
            nbytes, stream, None if device._simulated else cupy.cuda.get_current_stream
        )
        return captures.lend(lender, nbytes, stream) if buffer is None else buffer
    except OutOfMemoryError as refusal:
        return refusal.with_traceback(None)


def _lend_after_collecting(
    cupy: Any, device: VirtualDevice, nbytes: int, stream: _AnyStream, refusal: OutOfMemoryError
) -> _Owner:
    lender, heap = resources_of(device).lender, resources_of(device).memory
    for _ in garbage.collections(lender, heap, nbytes, device.memory_limit_bytes):
        # Asking again with nothing freed would count and log one refusal three times.
        if device.memory_stats()["in_use_bytes"] != refusal.in_use_bytes:
            owner = _lend(cupy, device, nbytes, stream)
            if not isinstance(owner, OutOfMemoryError):
                return owner
            refusal = owner
    raise also_a(cupy.cuda.memory.OutOfMemoryError, refusal)


def _allocate_by_default(cupy: Any, device: VirtualDevice, nbytes: int, stream: _AnyStream) -> Any:
    pointer = allocate(cupy, device, nbytes, stream)
    # What a library loads on a stream of its own is meant for the device's, and it tells nobody.
    record_lent(device, pointer.ptr, device.stream)
    return pointer


_watch = Watch(_allocate_by_default)
