"""gpustream as the allocator of all of PyTorch, or of one MemPool."""

from __future__ import annotations

import ctypes
import functools
import importlib
import threading
from typing import Any

from gpustream.errors import ConfigError, ConflictError
from gpustream.interop.torch.pools import keep_for_good
from gpustream.runtime.core import core

__all__: list[str] = []

_installing = threading.Lock()
_installed = False


def install() -> None:
    """Make gpustream PyTorch's allocator for the rest of the process. A second call does nothing.

    A tensor is then charged to the virtual device whose stream it is allocated on, in any thread.
    Tensors on other streams are uncapped. Raises ConflictError if PyTorch has started CUDA.
    """
    global _installed
    torch = importlib.import_module("torch")
    with _installing:
        if _installed:
            return
        if not has_cuda(torch):
            raise ConfigError(f"PyTorch {torch.__version__} was built without CUDA")
        allocator = _pluggable_allocator(torch, "gpustream_torch_allocate")
        allocator.allocator().set_record_stream_fn(_address("gpustream_torch_record_stream"))
        allocator.allocator().set_reset_fn(_address("gpustream_torch_empty_cache"))
        try:
            torch.cuda.memory.change_current_allocator(allocator)
        except RuntimeError as error:
            raise ConflictError(
                "PyTorch has started CUDA or been given another allocator, and cannot change now. "
                "Call gpustream.interop.torch.install() before the first CUDA tensor, the first "
                "use() and any torch.cuda call that needs a device."
            ) from error
        _installed = True


def uncapped_memory_stats(gpu: int = 0) -> dict[str, int]:
    """What PyTorch has taken through gpustream on streams that belong to no virtual device.

    The keys are those of `VirtualDevice.memory_stats()`, less `limit_bytes` and `remaps`.
    """
    return core.torch_uncapped_stats(gpu)


def has_cuda(torch: Any) -> bool:
    return torch.version.cuda is not None


def is_installed() -> bool:
    return _installed


def new_pool(torch: Any) -> Any:
    return torch.cuda.MemPool(_segment_allocator(torch).allocator())


@functools.cache  # it has to outlive every segment, and some releases keep only a bare pointer
def _segment_allocator(torch: Any) -> Any:
    return keep_for_good(_pluggable_allocator(torch, "gpustream_torch_allocate_segment"))


def _pluggable_allocator(torch: Any, allocate: str) -> Any:
    return torch.cuda.memory.CUDAPluggableAllocator(_core_file(), allocate, "gpustream_torch_free")


def _address(callback: str) -> int | None:
    return ctypes.cast(getattr(ctypes.CDLL(_core_file()), callback), ctypes.c_void_p).value


def _core_file() -> str:
    core.refuse_in_forked_child()  # which also explains a build that has no core
    return core.__file__
