"""All that the package assumes of PyTorch's private side, which may change in any release.

Its C++ pieces are in the core's `interop/torch_private.cpp`. Each piece is looked for before any
is used, and a release that lacks one is refused.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from gpustream.errors import ConfigError
from gpustream.interop.adapter import release_of
from gpustream.interop.wrapping import wrapped
from gpustream.runtime.core import core

__all__: list[str] = []

OLDEST = (2, 11)
TESTED = "2.11 and 2.16"
WARM_UP_MARGIN_BYTES = 1.2 * 2**30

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
    "get_device": ("_C._cuda_getDevice",),
    "get_handle": ("_C._cuda_getCurrentRawStream",),
    "get_stream": ("_C._cuda_getCurrentStream",),
    "set_stream": ("_C._cuda_setStream",),
}


class StreamCalls(NamedTuple):
    """The public functions make a Stream each time, which is half of what a block would cost."""

    get_device: Callable[[], int]
    get_handle: Callable[[int], int]
    #: A stream is its `stream_id`, GPU and `device_type`.
    get_stream: Callable[[int], tuple[int, int, int]]
    set_stream: Callable[[int, int, int], None]


def refuse_unknown(torch: Any, pieces: Iterable[str]) -> None:
    """Raise unless the hooks and these pieces can all be had. CUDA is not started."""
    paths = [path for piece in (*pieces, *StreamCalls._fields) for path in _FUNCTIONS[piece]]
    if release_of(torch) < OLDEST:
        cause = "it is too old"
    elif (backend := torch.cuda.get_allocator_backend()) != "native":
        cause = f"its allocator is backend:{backend}, and only backend:native can be capped"
    elif missing := (
        next((f"torch.{path}" for path in paths if _find(torch, path) is None), None)
        or core.inspect_torch("{}.{}".format(*release_of(torch)))
    ):
        cause = f"gpustream cannot find {missing}"
    else:
        return
    raise ConfigError(
        f"PyTorch {torch.__version__} cannot be put on a virtual device: {cause}. The releases "
        f"that are tested are {TESTED}. To cap a whole program on any release, start it with "
        "`gpustream run --memory SIZE`."
    )


def wrap(torch: Any, piece: str, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(original, ...)` called for those of a piece's functions that are there."""
    for path in _FUNCTIONS[piece]:
        if (original := _find(torch, path)) is not None:
            owner, _, name = path.rpartition(".")
            setattr(_find(torch, owner), name, wrapped(original, wrapper))


def unwrapped(torch: Any, piece: str) -> Any:
    """A piece's first function as PyTorch made it, or None. Calling it does not start CUDA."""
    return inspect.unwrap(_find(torch, _FUNCTIONS[piece][0]))


def stream_calls(torch: Any) -> StreamCalls:
    return StreamCalls(*(unwrapped(torch, piece) for piece in StreamCalls._fields))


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
    if cap_bytes >= WARM_UP_MARGIN_BYTES:
        return cap_bytes
    callers = itertools.islice(traceback.walk_stack(sys._getframe(1)), 6)
    is_warm_up = any(frame.f_code.co_name == "caching_allocator_warmup" for frame, _ in callers)
    return card_bytes if is_warm_up else cap_bytes


def sparse_coo_parts(tensor: Any) -> tuple[Any, Any]:
    """The public accessors refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()


def _find(torch: Any, path: str) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), torch)
