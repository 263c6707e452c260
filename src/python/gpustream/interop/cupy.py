"""CuPy 13 and 14 on a virtual device's stream and budget."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from gpustream.errors import OutOfMemoryError
from gpustream.interop import captures, cupy_graphs, garbage
from gpustream.interop.adapter import record_lent, refuse_simulated, release_of, warn_too_old
from gpustream.interop.streams import with_protocol
from gpustream.runtime.device import VirtualDevice, resources_of

if TYPE_CHECKING:
    from gpustream._core import Buffer, Stream, _AnyStream
    from gpustream.interop.blocks import Block

    _Owner = Buffer | captures.Piece

__all__ = ["MODULE", "bind", "charge_by_default", "find_stream", "has_cuda", "record_use", "wait"]

MODULE = "cupy"
_SPARSE_PARTS = ("data", "indices", "indptr", "row", "col", "offsets")


class _Defaults:
    """CuPy's allocator for the whole process, while any GPU has a default device."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._devices: list[VirtualDevice] = []
        self._outer: Any = None
        self._hook: Any = None

    def add(self, cupy: Any, device: VirtualDevice) -> None:
        def put_hook() -> None:
            self._outer = cupy.cuda.get_allocator()
            self._hook = functools.partial(self._allocate, cupy, self._outer)
            cupy.cuda.set_allocator(self._hook)

        with self._lock:
            if not self._devices:
                _outside_blocks(cupy, put_hook)
            self._devices = [*self._devices, device]  # other threads read it without the lock

    def remove(self, cupy: Any, device: VirtualDevice) -> None:
        def remove_hook() -> None:
            if cupy.cuda.get_allocator() is self._hook:  # else the program has set its own since
                cupy.cuda.set_allocator(self._outer)

        with self._lock:
            index = self._devices.index(device)
            self._devices = self._devices[:index] + self._devices[index + 1 :]
            if not self._devices:
                _outside_blocks(cupy, remove_hook)

    def payer_of(self, gpu: int, stream: _AnyStream) -> VirtualDevice | None:
        for device in self._devices:
            if device.gpu == gpu and resources_of(device).lender.made(stream) is None:
                return device
        return None

    def _allocate(self, cupy: Any, outer: Callable[[int], Any], nbytes: int) -> Any:
        gpu = cupy.cuda.runtime.getDevice()
        stream = with_protocol(cupy.cuda.get_current_stream(gpu))
        payer = self.payer_of(gpu, stream)
        return outer(nbytes) if payer is None else _allocate_by_default(cupy, payer, nbytes, stream)


_defaults = _Defaults()


def has_cuda(cupy: Any) -> bool:
    return not cupy.cuda.runtime.is_hip


def bind(cupy: Any, block: Block) -> _AnyStream:
    _prepare(cupy)
    device, stream = block.device, block.stream
    cuda, gpu = cupy.cuda, device.gpu
    # Leaving one of CuPy's blocks restores the enclosing block's device or stream, and forgets a
    # Device.use(), a Stream.use() or torch.cuda.set_device(). So both are put back by hand.
    block.on_exit(cuda.runtime.setDevice, cuda.runtime.getDevice())
    block.enter(cuda.Device(gpu))  # first: a wrapped stream belongs to the current device
    outer_stream: Any = cuda.get_current_stream()
    block.on_exit(outer_stream.use)
    wrapped = wrap_stream(cupy, stream, gpu)
    block.enter(wrapped)
    outer_allocator = cuda.get_allocator()

    def hook(nbytes: int) -> Any:
        if cuda.runtime.getDevice() != gpu:
            return outer_allocator(nbytes)
        current = cuda.get_current_stream(gpu)
        if current is wrapped:
            return allocate(cupy, device, nbytes, stream)
        other = with_protocol(current)
        if (payer := _defaults.payer_of(gpu, other)) is not None:
            return _allocate_by_default(cupy, payer, nbytes, other)
        return allocate(cupy, device, nbytes, other)

    block.enter(cuda.using_allocator(hook))
    pool = cupy.get_default_memory_pool()
    block.on_exit(_note_escape, cupy, block, pool, pool.used_bytes(), pool.total_bytes())
    outer: _AnyStream = outer_stream
    return outer


def charge_by_default(cupy: Any, block: Block) -> None:
    _prepare(cupy)
    _defaults.add(cupy, block.device)
    block.on_exit(_defaults.remove, cupy, block.device)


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
    owner = _lend(device, nbytes, stream)
    if isinstance(owner, OutOfMemoryError):
        owner = _lend_after_collecting(memory, device, nbytes, stream, owner)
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
    if release_of(cupy) < (13, 0):
        warn_too_old("CuPy", cupy.__version__, "13", "Nothing has been tested on it.")
    garbage.watch()
    cupy_graphs.watch(cupy)


def _lend(device: VirtualDevice, nbytes: int, stream: _AnyStream) -> _Owner | OutOfMemoryError:
    lender = resources_of(device).lender
    try:
        buffer = lender.lend(nbytes, stream)
        return captures.lend(lender, nbytes, stream) if buffer is None else buffer
    except OutOfMemoryError as refusal:
        return refusal.with_traceback(None)


def _lend_after_collecting(
    memory: Any, device: VirtualDevice, nbytes: int, stream: _AnyStream, refusal: OutOfMemoryError
) -> _Owner:
    lender, heap = resources_of(device).lender, resources_of(device).memory
    for _ in garbage.collections(lender, heap, nbytes, device.memory_limit_bytes):
        # Asking again with nothing freed would count and log one refusal three times.
        if device.memory_stats()["in_use_bytes"] != refusal.in_use_bytes:
            owner = _lend(device, nbytes, stream)
            if not isinstance(owner, OutOfMemoryError):
                return owner
            refusal = owner
    kind = _keeping_fields(memory.OutOfMemoryError)
    error = kind(nbytes, refusal.in_use_bytes or 0, device.memory_limit_bytes)
    error.args = refusal.args
    vars(error).update(vars(refusal))  # device, requested_bytes, in_use_bytes and limit_bytes
    raise error


@functools.cache
def _keeping_fields(kind: Any) -> Any:
    """CuPy's error pickles as its three sizes alone, which would lose our message and fields."""

    def reduce(error: Exception) -> tuple[Any, ...]:
        return kind, kind.__reduce__(error)[1], {**vars(error), "args": error.args}

    return type(kind.__name__, (kind,), {"__module__": kind.__module__, "__reduce__": reduce})


def _allocate_by_default(cupy: Any, device: VirtualDevice, nbytes: int, stream: _AnyStream) -> Any:
    pointer = allocate(cupy, device, nbytes, stream)
    # What a library loads on a stream of its own is meant for the device's, and it tells nobody.
    record_lent(device, pointer.ptr, device.stream)
    return pointer


def _note_escape(cupy: Any, block: Block, pool: Any, used_bytes: int, total_bytes: int) -> None:
    """Other threads allocate from CuPy's own pool, which tells nobody, so it is read at the end."""
    if cupy.cuda.runtime.getDevice() == block.device.gpu:
        grown_bytes = max(pool.used_bytes() - used_bytes, pool.total_bytes() - total_bytes)
        if grown_bytes > 0:
            block.resources.lender.note_escape(grown_bytes)


def _outside_blocks(cupy: Any, change: Callable[[], None]) -> None:
    """Inside `using_allocator` CuPy hides the process's allocator, so a new thread has to do it."""
    try:
        cupy.cuda.set_allocator(cupy.cuda.get_allocator())
    except ValueError:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(change).result()
    else:
        change()
