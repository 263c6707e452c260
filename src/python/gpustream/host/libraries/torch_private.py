from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

_FUNCTIONS = {
    "memory_info": ("_C._cudart.cudaMemGetInfo", "_C._accelerator_getMemoryInfo"),
    "fraction": ("_C._cuda_setMemoryFraction",),
    "read_fraction": ("_C._cuda_getMemoryFraction",),
    "stats": ("_C._cuda_memoryStats",),
    "empty_cache": ("_C._cuda_emptyCache",),
    "start": ("_C._cuda_init",),
    "set_device": ("_C._cuda_setDevice",),
    "watch_out_of_memory": ("_C._cuda_attach_out_of_memory_observer",),
}


def wrap(torch: Any, piece: str, wrapper: Callable[..., Any]) -> bool:
    found = [_wrap_function(torch, path, wrapper) for path in _FUNCTIONS[piece]]
    return all(found)


def unwrapped(torch: Any, piece: str) -> Any:
    """A piece's first function as PyTorch made it, or None. It does not start CUDA."""
    return inspect.unwrap(_find(torch, _FUNCTIONS[piece][0]))


def report_totals(torch: Any, total_bytes_of: Callable[[int], int]) -> None:
    """Change `total_memory` in each GPU's properties, once CUDA has started."""
    gpus = [
        torch.cuda._get_device_properties(gpu) for gpu in range(torch._C._cuda_getDeviceCount())
    ]
    kind, real = type(gpus[0]), type(gpus[0]).total_memory

    def total_memory(properties: Any) -> Any:
        gpu = next((index for index, each in enumerate(gpus) if each is properties), None)
        return real.fget(properties) if gpu is None else total_bytes_of(gpu)

    kind.total_memory = property(total_memory)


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
