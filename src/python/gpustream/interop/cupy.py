"""CuPy 13 and 14 on a virtual device's stream and budget."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from gpustream.errors import OutOfMemoryError
from gpustream.interop import captures, cupy_graphs, garbage
from gpustream.interop.adapter import record_lent, refuse_simulated, release_of, warn_too_old
from gpustream.interop.streams import with_protocol
from gpustream.runtime.core import core
from gpustream.runtime.device import VirtualDevice, resources_of

if TYPE_CHECKING:
    from gpustream._core import Buffer, Stream, _AnyStream
    from gpustream.interop.blocks import Block

    _Owner = Buffer | captures.Piece

__all__ = [
    "MODULE",
    "bind",
    "current_stream",
    "find_stream",
    "has_cuda",
    "record_use",
    "wait",
    "watch",
]

MODULE = "cupy"
_SPARSE_PARTS = ("data", "indices", "indptr", "row", "col", "offsets")


class _Watch:
    """CuPy's allocator for the whole process, while any block is open."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._blocks = 0
        self._driver: Any = None
        self._defaults: list[Block] = []  # other threads read it without the lock
        self._outer: Any = None
        self._hook: Any = None
        self._counts: list[object] = []  # of arrays whose end cannot be seen

    def add(self, cupy: Any, block: Block, pays: bool) -> None:
        with self._lock:
            if not self._blocks:
                self._driver = block.resources.card.driver
                _outside_blocks(cupy, self._put_hook)
            self._blocks += 1
            if pays:
                self._defaults = [*self._defaults, block]

    def remove(self, cupy: Any, block: Block, pays: bool) -> None:
        with self._lock:
            self._blocks -= 1
            if pays:
                self._defaults = [each for each in self._defaults if each is not block]
            if not self._blocks:
                self._counts.clear()
                _outside_blocks(cupy, self._remove_hook)

    def payer_of(self, gpu: int, stream: _AnyStream) -> VirtualDevice | None:
        for block in self._defaults:
            if block.device.gpu == gpu and block.resources.lender.made(stream) is None:
                return block.device
        return None

    def _put_hook(self, cupy: Any) -> None:
        if (found := cupy.cuda.get_allocator()) is self._hook:  # the program has put it back
            return
        if found is not self._outer:
            self._outer, self._hook = found, functools.partial(self._allocate, cupy, found)
        cupy.cuda.set_allocator(self._hook)

    def _remove_hook(self, cupy: Any) -> None:
        if cupy.cuda.get_allocator() is self._hook:
            cupy.cuda.set_allocator(self._outer)
        else:
            logging.getLogger("gpustream").warning(
                "CuPy's allocator was replaced while a use() block was open, so other threads' "
                "arrays were neither charged nor counted from then on. Set it before the block."
            )

    def _allocate(self, cupy: Any, outer: Callable[[int], Any], nbytes: int) -> Any:
        gpu = cupy.cuda.runtime.getDevice()
        if self._defaults:
            stream = with_protocol(cupy.cuda.get_current_stream(gpu))
            if (payer := self.payer_of(gpu, stream)) is not None:
                return _allocate_by_default(cupy, payer, nbytes, stream)
        pointer = outer(nbytes)
        if self._blocks and nbytes and (count := core.note_escape(self._driver, gpu, nbytes)):
            try:
                pointer.mem.gpustream_count = count
            except AttributeError:  # only a pool's memory takes one
                self._counts.append(count)
        return pointer


_watch = _Watch()


def has_cuda(cupy: Any) -> bool:
    return not cupy.cuda.runtime.is_hip


def bind(cupy: Any, block: Block) -> None:
    _prepare(cupy)
    device, stream = block.device, block.stream
    cuda, gpu = cupy.cuda, device.gpu
    # Leaving one of CuPy's blocks restores the enclosing block's device or stream, and forgets a
    # Device.use(), a Stream.use() or torch.cuda.set_device(). So both are put back by hand.
    block.on_exit(cuda.runtime.setDevice, cuda.runtime.getDevice())
    block.enter(cuda.Device(gpu))  # first: a wrapped stream belongs to the current device
    block.on_exit(cuda.get_current_stream().use)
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
        if (payer := _watch.payer_of(gpu, other)) is not None:
            return _allocate_by_default(cupy, payer, nbytes, other)
        return allocate(cupy, device, nbytes, other)

    block.enter(cuda.using_allocator(hook))


def current_stream(cupy: Any, gpu: int) -> Any:
    return cupy.cuda.get_current_stream(gpu)


def watch(cupy: Any, block: Block, pays: bool) -> None:
    if pays:
        _prepare(cupy)
    _watch.add(cupy, block, pays)
    block.on_exit(_watch.remove, cupy, block, pays)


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


def _outside_blocks(cupy: Any, change: Callable[[Any], None]) -> None:
    """Inside `using_allocator` CuPy hides the process's allocator, so a new thread has to do it."""
    try:
        cupy.cuda.set_allocator(cupy.cuda.get_allocator())
    except ValueError:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(change, cupy).result()
    else:
        change(cupy)
