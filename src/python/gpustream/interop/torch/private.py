"""All that the package assumes of PyTorch's private side, which may change in any release.

Its C++ pieces are in the core's `interop/torch_private.cpp`. Each piece is looked for before it is
used. A release that lacks one loses what `LOST` says, and `install()` warns.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable
from typing import Any

from gpustream.interop.adapter import release_of
from gpustream.runtime.core import core

__all__: list[str] = []

OLDEST = (2, 11)
_WARM_UP_MARGIN_BYTES = 1.2 * 2**30

# PyTorch's public functions look these up at each call, so names imported earlier follow too.
_FUNCTIONS = {
    "stats": ("_C._cuda_memoryStats", "_C._accelerator_getDeviceStats"),
    "reset_peaks": ("_C._cuda_resetPeakMemoryStats", "_C._accelerator_resetPeakStats"),
    "reset_totals": (
        "_C._cuda_resetAccumulatedMemoryStats",
        "_C._accelerator_resetAccumulatedStats",
    ),
    "memory_info": ("_C._cudart.cudaMemGetInfo", "_C._accelerator_getMemoryInfo"),
    "empty_cache": ("_C._cuda_emptyCache", "_C._accelerator_emptyCache"),
    "snapshot": ("_C._cuda_memorySnapshot",),
    "history": ("_C._cuda_record_memory_history",),
    "fraction": ("_C._cuda_setMemoryFraction",),
    "share": ("UntypedStorage._share_cuda_",),
    "change_allocator": ("_C._cuda_changeCurrentAllocator",),
    "enter_pool": ("cuda.memory._cuda_beginAllocateCurrentThreadToPool",),
    # `stream_switch` does without these.
    "get_stream": ("_C._cuda_getCurrentStream",),
    "set_stream": ("_C._cuda_setStream",),
    # Only `gpustream run` needs these.
    "start": ("_C._cuda_init",),
    "set_device": ("_C._cuda_setDevice",),
    "read_fraction": ("_C._cuda_getMemoryFraction",),
    "watch_out_of_memory": ("_C._cuda_attach_out_of_memory_observer",),
}

LOST = {
    "allocator": (
        "its own allocator cannot be extended, so gpustream replaces it: tensors are capped, but "
        "memory statistics, cudnn.benchmark, CUDA graphs that allocate, MemPools and CUDA IPC raise"
    ),
    "out_of_memory": "passing a cap raises RuntimeError, and not torch.OutOfMemoryError",
    "cache_info": "cudnn.benchmark may try workspaces that do not fit under a cap",
    "copy_async": "capped memory cannot be copied between GPUs that are not peers",
    "profiler": "the profiler does not see capped memory",
    "workspaces": "cuBLAS's workspaces stay after close(), and keep a partition's SMs",
    "stats": "memory statistics may leave capped memory out; read device.memory_stats()",
    "reset_peaks": "peaks may not be reset; call device.reset_peak_stats()",
    "reset_totals": "accumulated statistics may not be reset",
    "memory_info": "mem_get_info() may describe the card and not the cap",
    "empty_cache": "empty_cache() may not shrink a growing device; call device.trim()",
    "snapshot": "memory snapshots leave capped tensors out",
    "history": "the memory history leaves capped tensors out",
    "fraction": "set_per_process_memory_fraction() does not count capped tensors",
    "share": "sending a capped tensor to another process fails with PyTorch's own error",
    "change_allocator": "a later change_current_allocator() would remove the caps",
    "enter_pool": "a MemPool with an allocator of its own is not refused inside a block",
}

#: Tests set it to a part of a symbol's name, to stand for a release that lacks the symbol.
hidden_symbol = ""


@functools.cache
def missing_native_pieces(torch: Any) -> list[str]:
    """The keys of `LOST` for what this release's C++ side lacks. CUDA is not started."""
    if release_of(torch) < OLDEST:
        return ["allocator"]
    return core.inspect_torch("{}.{}".format(*release_of(torch)), hidden_symbol)


def wrap(torch: Any, piece: str, wrapper: Callable[..., Any]) -> bool:
    """Have `wrapper(original, ...)` called for a piece's functions. False if one is gone."""
    found = [_wrap_function(torch, path, wrapper) for path in _FUNCTIONS[piece]]
    return all(found)


def unwrapped(torch: Any, piece: str) -> Any:
    """A piece's first function as PyTorch made it, or None. Calling it does not start CUDA."""
    return inspect.unwrap(_find(torch, _FUNCTIONS[piece][0]))


@functools.cache
def stream_switch(torch: Any) -> tuple[Callable[[int], Any], Callable[[int, int, int], None]]:
    """To get a GPU's current stream and to set one, as its `stream_id`, GPU and `device_type`.

    The public functions make a Stream each time, which is half of what a block would cost.
    """

    def get_slowly(gpu: int) -> tuple[int, int, int]:
        return (stream := torch.cuda.current_stream(gpu)).stream_id, gpu, stream.device_type

    def set_slowly(stream_id: int, gpu: int, kind: int) -> None:
        torch.cuda.set_stream(torch.Stream(stream_id, gpu, kind))

    get, put = unwrapped(torch, "get_stream"), unwrapped(torch, "set_stream")
    with contextlib.suppress(TypeError):
        if get(gpu := torch.cuda.current_device()) == (current := get_slowly(gpu)):
            put(*current)
            return get, put
    return get_slowly, set_slowly


def report_totals(torch: Any, gpu_count: int, total_bytes_of: Callable[[int], int]) -> None:
    """Change `total_memory` in each GPU's properties. The "start" piece must have run."""
    gpus = [torch.cuda._get_device_properties(gpu) for gpu in range(gpu_count)]
    kind, real = type(gpus[0]), type(gpus[0]).total_memory

    def total_memory(properties: Any) -> Any:
        gpu = next((index for index, each in enumerate(gpus) if each is properties), None)
        return real.fget(properties) if gpu is None else total_bytes_of(gpu)

    kind.total_memory = property(total_memory)


def unwrapped_stats(torch: Any, gpu: int) -> dict[str, Any]:
    """PyTorch's own allocator's statistics. Empty before CUDA starts, and if there are none."""
    function = unwrapped(torch, "stats")
    if function is None or not torch.cuda.is_initialized():
        return {}
    stats: dict[str, Any] = function(gpu)
    return stats


def total_to_report(cap_bytes: int, card_bytes: int) -> int:
    """What `mem_get_info` calls the total: the cap, unless that would break the caller.

    transformers' warm-up allocates as much as the weights, but at most the total less 1.2 GiB, and
    fails on a negative size. It would on a card that small too. No total suits both it and the
    code that sizes itself, so it is known by its name.
    """
    if cap_bytes >= _WARM_UP_MARGIN_BYTES:
        return cap_bytes
    callers = itertools.islice(traceback.walk_stack(sys._getframe(1)), 6)
    is_warm_up = any(frame.f_code.co_name == "caching_allocator_warmup" for frame, _ in callers)
    return card_bytes if is_warm_up else cap_bytes


def sparse_coo_parts(tensor: Any) -> tuple[Any, Any]:
    """The public accessors refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()


def _wrap_function(torch: Any, path: str, wrapper: Callable[..., Any]) -> bool:
    original = _find(torch, path)
    if original is None:
        return False

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    owner, _, name = path.rpartition(".")
    setattr(_find(torch, owner), name, wrapped)
    return True


def _find(torch: Any, path: str) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), torch)
