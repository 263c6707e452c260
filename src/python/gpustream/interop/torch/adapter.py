"""PyTorch's side of the Adapter protocol."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gpustream.errors import ConfigError
from gpustream.interop.adapter import refuse_simulated, release_of
from gpustream.interop.streams import DEFAULT_STREAMS
from gpustream.interop.torch import allocator, private
from gpustream.interop.torch.allocator import has_cuda, is_installed
from gpustream.interop.torch.pools import Pools, keep_for_good
from gpustream.runtime.device import VirtualDevice, resources_of

if TYPE_CHECKING:
    from gpustream._core import Stream, _AnyStream
    from gpustream.interop.blocks import Block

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

MODULE = "torch"
_INSTALL = "Call gpustream.interop.torch.install() before PyTorch starts CUDA"

_pools = keep_for_good(Pools())
_warned = False


def bind(torch: Any, block: Block) -> None:
    installed = is_installed()
    if not installed:
        _prepare_for_pools(torch)
    cuda, gpu, lender = torch.cuda, block.device.gpu, block.resources.lender
    if cuda.current_device() != gpu:
        block.enter(cuda.device(gpu))  # unlike set_device, it leaves no context on the outer GPU
    allocator.follow_configured_fraction(torch, gpu)
    get_stream, set_stream = private.stream_switch(torch)
    block.on_exit(set_stream, *get_stream(gpu))  # which also makes its GPU current
    stream = _stream_with_handle(torch, block.stream.__cuda_stream__()[1], gpu)
    set_stream(stream.stream_id, gpu, stream.device_type)
    lender.enter_torch(block.stream)
    block.on_exit(lender.leave_torch)
    if not installed:
        block.enter(_pools.use(torch, block.device, lambda: allocator.new_pool(torch)))
        # A pool routes one thread, so backward() has to run in this one.
        block.enter(torch.autograd.set_multithreading_enabled(False))


def current_stream(torch: Any, gpu: int) -> Any:
    return torch.cuda.current_stream(gpu)


def watch(torch: Any, block: Block, pays: bool) -> None:
    lender = block.resources.lender
    is_reached = is_installed() or allocator.hook(torch)
    if pays:
        if not is_reached:
            raise ConfigError(
                f"default=True cannot reach this PyTorch's other threads. {_INSTALL}."
            )
        lender.begin_torch_default()
        block.on_exit(lender.end_torch_default)
    lender.begin_watch()
    block.on_exit(lender.end_watch)


def wait(torch: Any, device: VirtualDevice, stream: Stream, work: Any) -> bool:
    if not hasattr(torch, "cuda"):  # it is still being imported
        return False
    is_stream = isinstance(work, torch.Stream)
    if not is_stream and not isinstance(work, (getattr(torch, "Event", ()), torch.cuda.Event)):
        return False
    if work.device is not None and work.device.type != "cuda":
        raise ConfigError(
            f"after= takes CUDA's streams and events, and this one is on {work.device}"
        )
    if is_stream and work.device.index == device.gpu:
        return False
    # The handle of another GPU's default stream does not say which GPU, so PyTorch has to record.
    refuse_simulated(device, "PyTorch")
    (work.record_event() if is_stream else work).wait(wrap_stream(torch, stream, device.gpu))
    return True


def record_use(torch: Any, device: VirtualDevice, array: Any, stream: _AnyStream) -> bool:
    if not isinstance(array, getattr(torch, "Tensor", ())):
        return False
    tensor: Any = array
    if not tensor.is_cuda:
        raise ConfigError(f"record_use takes a CUDA tensor, and this one is on {tensor.device}")
    for part in _dense_parts(torch, tensor):
        if not resources_of(device).lender.record_use(part.data_ptr(), stream):
            # PyTorch's own allocator has it, from a pool's segment or from outside any block.
            refuse_simulated(device, "PyTorch")
            part.record_stream(wrap_stream(torch, stream, device.gpu))
    return True


def find_stream(_torch: Any, _handle: int, _gpu: int) -> object:
    """None: PyTorch never destroys its streams."""
    return None


def wrap_stream(torch: Any, stream: _AnyStream, gpu: int) -> Any:
    if isinstance(stream, torch.cuda.Stream):
        return stream
    return _stream_with_handle(torch, stream.__cuda_stream__()[1], gpu)


@functools.lru_cache(maxsize=256)  # these own nothing, so one stays right when a handle is reused
def _stream_with_handle(torch: Any, handle: int, gpu: int) -> Any:
    if handle in DEFAULT_STREAMS:  # ExternalStream(0) would be a new stream from PyTorch's pool
        return torch.cuda.default_stream(gpu)
    return torch.cuda.ExternalStream(handle, device=gpu)


def _dense_parts(torch: Any, tensor: Any) -> Iterator[Any]:
    """The plain tensors that hold the memory of a sparse, nested or wrapping one."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if getattr(inner := getattr(tensor, name), "is_cuda", False):
                yield from _dense_parts(torch, inner)
    elif tensor.layout == torch.sparse_coo:
        yield from private.sparse_coo_parts(tensor)
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        yield from (tensor.crow_indices(), tensor.col_indices(), tensor.detach().values())
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        yield from (tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values())
    else:
        yield tensor.detach().values() if tensor.is_nested else tensor


def _prepare_for_pools(torch: Any) -> None:
    """Refuse or warn before CUDA starts, so that the caller can still install."""
    global _warned
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        raise ConfigError(
            "with PYTORCH_NO_CUDA_MEMORY_CACHING=1 PyTorch bypasses its MemPools, so nothing would "
            f"be capped. {_INSTALL}, or unset the variable."
        )
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise ConfigError(
            f"PyTorch's allocator is backend:{backend}, which has no MemPools, so nothing would be "
            f"capped. {_INSTALL}, or go back to the native allocator (PYTORCH_CUDA_ALLOC_CONF)."
        )
    if not hasattr(torch.cuda, "MemPool"):
        raise ConfigError(
            f"gpustream supports PyTorch 2.11 and later, and {torch.__version__} has no MemPool."
        )
    allocator.warn_if_too_old(torch)
    if not _warned:
        _warned = True
        warnings.warn(_describe_pools(torch), RuntimeWarning, stacklevel=4)


def _describe_pools(torch: Any) -> str:
    text = (
        "PyTorch runs on a MemPool, which caps only the threads that are inside use() and never "
        "gives freed memory back to the device, so tensors can fail well below the cap. "
    )
    if release_of(torch) <= (2, 11):
        text += (
            f"While a block is open, PyTorch {torch.__version__} also stops reusing memory in "
            "other threads, and in this one: it releases no cached memory, even when the card is "
            "full, and reuses none that record_stream() was called on. "
        )
    if "allocator" in private.missing_native_pieces(torch):
        text += (
            "This release may abort the process if a MemPool is destroyed, as close() does, while "
            "any thread is capturing a graph or is inside use() or use_mem_pool(). "
        )
    return f"{text}{_INSTALL}."
