"""gpustream in front of PyTorch's allocator, or as the source of one MemPool."""

from __future__ import annotations

import ctypes
import functools
import importlib
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

from gpustream.errors import ConfigError, ConflictError
from gpustream.interop.adapter import release_of, warn_too_old
from gpustream.interop.blocks import block_on
from gpustream.interop.torch import errors, graphs, private, statistics
from gpustream.interop.torch.pools import keep_for_good
from gpustream.runtime.core import core

__all__: list[str] = []

_installing = threading.RLock()
_installed = False
_hooked = False


def install() -> None:
    """Put gpustream in front of PyTorch's allocator, for good. A second call does nothing.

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
        core.refuse_in_forked_child()  # which also explains a build that has no core
        backend = torch.cuda.get_allocator_backend()
        if torch.cuda.is_initialized() or backend == "pluggable":
            raise _too_late()
        warn_if_too_old(torch)
        missing = list(private.missing_native_pieces(torch))
        if not hook(torch, installed=True):
            _replace_allocator(torch)
        missing += [piece for piece, it in _wrappers(torch) if not private.wrap(torch, piece, it)]
        errors.add_fields(torch)
        _installed = True
    if missing and release_of(torch) >= private.OLDEST:
        which = torch.__version__ + ("" if backend == "native" else f" and backend:{backend}")
        lost = "; ".join(private.LOST[piece] for piece in missing)
        warnings.warn(f"With PyTorch {which}, {lost}.", RuntimeWarning, stacklevel=2)


def uncapped_memory_stats(gpu: int = 0) -> dict[str, int]:
    """What PyTorch has taken through gpustream on streams that belong to no virtual device.

    The keys are `in_use_bytes`, `reserved_bytes`, a peak of each, and `allocations`.
    """
    if _installed and _hooked:
        return statistics.uncapped(private.unwrapped_stats(sys.modules["torch"], gpu), gpu)
    return core.torch_uncapped_stats(gpu)


def has_cuda(torch: Any) -> bool:
    return torch.version.cuda is not None


def is_installed() -> bool:
    return _installed


def warn_if_too_old(torch: Any) -> None:
    if release_of(torch) < private.OLDEST:
        warn_too_old(
            "PyTorch",
            str(torch.__version__),
            "{}.{}".format(*private.OLDEST),
            "Tensors are capped, but nothing has been tested on it, and after install() memory "
            "statistics, cudnn.benchmark and CUDA graphs raise.",
        )


def hook(torch: Any, installed: bool = False) -> bool:
    """Hook PyTorch's own allocator, if this release allows it. Returns whether it is hooked."""
    global _hooked
    if _hooked and not installed:
        return True
    with _installing:
        if "allocator" in private.missing_native_pieces(torch):
            return False
        if installed or not _hooked:
            core.hook_torch(installed)
        if not _hooked:
            graphs.watch(torch)
            errors.add_fields(torch)
            if not installed:
                private.wrap(torch, "share", _share)
        _hooked = True
    return True


@functools.cache
def follow_configured_fraction(torch: Any, gpu: int) -> None:
    """PYTORCH_CUDA_ALLOC_CONF can set a fraction too, which is known once CUDA has started."""
    if _installed and _hooked and (fraction := torch.cuda.get_per_process_memory_fraction(gpu)) < 1:
        _limit(torch, fraction, gpu)


def new_pool(torch: Any) -> Any:
    pool = torch.cuda.MemPool(_segment_allocator(torch).allocator())
    if _hooked:
        core.torch_mark_device_pool((torch.cuda.current_device(), pool.id))
    return pool


def _wrappers(torch: Any) -> list[tuple[str, Callable[..., Any]]]:
    always: dict[str, Callable[..., Any]] = {
        "memory_info": statistics.memory_info,
        "empty_cache": functools.partial(_empty_cache, torch),
        "fraction": functools.partial(_set_fraction, torch),
        "share": _share,
    }
    if_hooked: dict[str, Callable[..., Any]] = {
        "stats": statistics.stats,
        "reset_peaks": functools.partial(statistics.reset, True),
        "reset_totals": functools.partial(statistics.reset, False),
        "snapshot": statistics.snapshot,
        "history": _record_history,
        "change_allocator": _change_allocator,
        "enter_pool": _enter_pool,
    }
    return list((always | if_hooked if _hooked else always).items())


def _empty_cache(torch: Any, original: Callable[[], None]) -> None:
    original()
    if torch.cuda.is_initialized():
        core.torch_trim(torch.cuda.current_device())


def _set_fraction(torch: Any, original: Callable[..., None], fraction: float, gpu: int) -> None:
    original(fraction, gpu)
    _limit(torch, fraction, gpu)


def _limit(torch: Any, fraction: float, gpu: int) -> None:
    core.torch_set_limit(gpu, int(fraction * torch.cuda.get_device_properties(gpu).total_memory))


def _share(original: Callable[..., Any], storage: Any, *args: Any) -> Any:
    if storage.is_cuda and storage.nbytes() and core.torch_is_capped(storage.data_ptr()):
        raise ConfigError(
            "memory under a cap cannot be sent to another process by CUDA IPC. Send tensor.cpu(), "
            "or a clone that was made outside use()."
        )
    return original(storage, *args)


def _enter_pool(original: Callable[..., None], gpu: int, pool: tuple[int, int]) -> None:
    if (block := block_on(gpu)) is not None and core.torch_is_foreign_pool((gpu, pool)):
        raise ConfigError(
            "this MemPool has an allocator of its own, whose memory cannot be charged to "
            f"{block.device.label or block.device.name}. Make the pool without an allocator, or "
            "allocate from it outside use(), where it is under no cap."
        )
    original(gpu, pool)


def _record_history(original: Callable[..., None], enabled: object, *args: Any) -> None:
    original(enabled, *args)
    if enabled:
        warnings.warn(
            "PyTorch's memory history does not follow tensors under a cap. Snapshots list the live "
            "ones, and device.snapshot() says where they were allocated.",
            RuntimeWarning,
            stacklevel=5,
        )


def _change_allocator(_original: Callable[..., None], _allocator: object) -> None:
    raise ConflictError(
        "another allocator would take PyTorch out of gpustream's caps. Leave out install(), or "
        "give that allocator a torch.cuda.MemPool, outside use()."
    )


def _too_late() -> ConflictError:
    return ConflictError(
        "PyTorch has started CUDA or been given another allocator, and cannot change now. "
        "Call gpustream.interop.torch.install() before the first CUDA tensor, the first "
        "use() and any torch.cuda call that needs a device."
    )


def _replace_allocator(torch: Any) -> None:
    """With nothing but PyTorch's public interface for allocators, which has no room for more."""
    allocator = _pluggable_allocator(torch, "gpustream_torch_allocate")
    allocator.allocator().set_record_stream_fn(_address("gpustream_torch_record_stream"))
    allocator.allocator().set_reset_fn(_address("gpustream_torch_empty_cache"))
    try:
        torch.cuda.memory.change_current_allocator(allocator)
    except RuntimeError as error:
        raise _too_late() from error


@functools.cache  # it has to outlive every segment, and some releases keep only a bare pointer
def _segment_allocator(torch: Any) -> Any:
    return keep_for_good(_pluggable_allocator(torch, "gpustream_torch_allocate_segment"))


def _pluggable_allocator(torch: Any, allocate: str) -> Any:
    return torch.cuda.memory.CUDAPluggableAllocator(core.__file__, allocate, "gpustream_torch_free")


def _address(callback: str) -> int | None:
    return ctypes.cast(getattr(ctypes.CDLL(core.__file__), callback), ctypes.c_void_p).value
