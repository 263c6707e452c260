"""PyTorch's memory statistics: a device's inside its block, and the process's outside.

Each function stands in for one of PyTorch's, which it gets as `original`.

To PyTorch, reserved memory is what `mem_get_info` no longer calls free, and code that sizes itself
adds `reserved - allocated` to the free figure. So the idle part of a cap is not reserved here.

A graph's or a MemPool's memory counts whole. Outside a block, the peak may miss one of CuPy's
arrays or of Buffers, and a tensor from before the hooks that went between two readings.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gpustream.interop.torch import earlier, private
from gpustream.runtime.core import core

__all__: list[str] = []

_Function = Callable[..., Any]
_Tally = dict[str, int]
_SMALL_BYTES = 1 << 20


def stats(torch: Any, original: _Function, gpu: int) -> dict[str, Any]:
    if (usage := core.torch_block_usage(gpu)) is not None:
        figures = _zeroed(_blank(original, gpu)) | {"max_split_size": -1}
        _set(figures, usage["bytes"], "reserved_bytes")
        _set(figures, usage["allocations"], "segment")
    else:
        figures, usage = original(gpu), core.torch_process_usage(gpu)
        earlier.add_to(usage, torch, figures, gpu)
        _set(figures, _reserved(figures["reserved_bytes"]["all"], usage), "reserved_bytes")
    _set(figures, usage["bytes"], "allocated_bytes", "active_bytes", "requested_bytes")
    _set(figures, usage["allocations"], "allocation", "active")
    figures["num_ooms"] = figures.get("num_ooms", 0) + usage["refusals"]
    return figures


def reset(peaks: bool, original: _Function, gpu: int) -> None:
    if core.torch_block_usage(gpu) is None:
        original(gpu)
        if peaks:
            earlier.reset_peaks(gpu)
    core.torch_reset_usage(gpu, peaks)


def memory_info(original: _Function, gpu: int) -> tuple[int, int]:
    free_bytes, total_bytes = original(gpu)
    if (usage := core.torch_block_usage(gpu)) is None:
        return free_bytes, total_bytes
    # A growing device cannot have more than the card has left, or would have after swapping.
    free_bytes += core.torch_swappable_by_others(gpu)
    left_bytes = usage["limit_bytes"] - usage["bytes"]["current"]
    left_bytes = min(left_bytes, free_bytes + usage["idle_bytes"])
    return left_bytes, private.total_to_report(usage["limit_bytes"], total_bytes)


def snapshot(original: _Function, pool: Any = None) -> dict[str, Any]:
    """With a segment for each capped tensor, unless one pool is asked for."""
    taken: dict[str, Any] = original(pool)
    if not any((pool or ())[:2]):
        taken["segments"] += [_as_segment(*each) for each in core.torch_list_tensors()]
    return taken


def uncapped(torch: Any, gpu: int, is_hooked: bool) -> dict[str, int]:
    """See `uncapped_memory_stats`. PyTorch's own figures include the segments under caps."""
    own_stats = private.unwrapped_stats(torch, gpu) if torch else {}
    usage = core.torch_process_usage(gpu)
    if own_stats and is_hooked:
        earlier.add_to(usage, torch, own_stats, gpu)
    elif own_stats:
        usage["uncapped_bytes"] = own_stats["allocated_bytes"]["all"]
        usage["uncapped_allocations"] = own_stats["allocation"]["all"]
    in_use, segments = usage["uncapped_bytes"], usage["segment_bytes"]
    own = own_stats["reserved_bytes"]["all"] if own_stats else in_use
    reserved_bytes = max(own["current"] - segments["current"], in_use["current"])
    return {
        "in_use_bytes": in_use["current"],
        "reserved_bytes": reserved_bytes,
        "peak_in_use_bytes": in_use["peak"],
        "peak_reserved_bytes": max(own["peak"] - segments["peak"], reserved_bytes, in_use["peak"]),
        "allocations": usage["uncapped_allocations"]["allocated"],
    }


@functools.cache  # PyTorch takes its allocator's lock, under which another device may be waiting
def _blank(original: _Function, gpu: int) -> dict[str, Any]:
    """This release's keys."""
    return _zeroed(original(gpu))


def _reserved(own: _Tally, usage: dict[str, Any]) -> _Tally:
    """PyTorch's own cache, and what is in use under the caps outside it."""
    capped = {
        key: usage["bytes"][key] - usage["uncapped_bytes"][key] - usage["segment_bytes"][key]
        for key in ("current", "allocated", "freed")
    }
    reserved = {key: own[key] + amount for key, amount in capped.items()}
    return reserved | {"peak": max(own["peak"], usage["bytes"]["peak"], reserved["current"])}


def _set(figures: dict[str, Any], tally: _Tally, *names: str) -> None:
    for name in names:  # a device has no pool of small allocations
        figures[name] = {
            "all": dict(tally),
            "small_pool": _zeroed(tally),
            "large_pool": dict(tally),
        }


def _zeroed(figures: dict[Any, Any]) -> dict[Any, Any]:
    return {key: _zeroed(each) if isinstance(each, dict) else 0 for key, each in figures.items()}


def _as_segment(gpu: int, address: int, size: int, requested: int, stream: int) -> dict[str, Any]:
    shared = {"address": address, "requested_size": requested}
    return shared | {
        "device": gpu,
        "total_size": size,
        "allocated_size": size,
        "active_size": size,
        "stream": stream,
        "segment_type": "small" if size <= _SMALL_BYTES else "large",
        "segment_pool_id": (0, 0),
        "is_expandable": False,
        "frames": [],
        "blocks": [shared | {"size": size, "state": "active_allocated", "frames": []}],
    }
