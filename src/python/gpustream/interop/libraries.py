"""The libraries that have an adapter."""

from __future__ import annotations

import sys
from types import ModuleType

from gpustream.interop import cupy
from gpustream.interop.adapter import Adapter
from gpustream.interop.torch import adapter as torch
from gpustream.runtime.snapshot import PASSED_OVER

__all__: list[str] = []

_ALL: list[Adapter] = [cupy, torch]
ADAPTERS = {adapter.MODULE: adapter for adapter in _ALL}
PASSED_OVER.update(ADAPTERS)

_Libraries = list[tuple[Adapter, ModuleType]]
_surveys: dict[tuple[ModuleType | None, ...], tuple[_Libraries, _Libraries]] = {}


def imported() -> _Libraries:
    """Each library that the program has imported, after its adapter."""
    return [(each, library) for each in _ALL if (library := sys.modules.get(each.MODULE))]


def survey() -> tuple[_Libraries, _Libraries]:
    """Those that are wholly imported, and those of them that were built for CUDA."""
    modules = tuple(map(sys.modules.get, ADAPTERS))
    if (known := _surveys.get(modules)) is not None:
        return known
    present = [(each, library) for each, library in zip(_ALL, modules, strict=True) if library]
    whole = [each for each in present if not is_half_imported(each[1])]
    result = whole, [each for each in whole if _has_cuda(*each)]
    if whole == present:
        _surveys[modules] = result
    return result


def _has_cuda(adapter: Adapter, library: ModuleType) -> bool:
    try:
        return adapter.has_cuda(library)
    except AttributeError:  # a stub, which a program puts there to spare itself the import
        return False


def is_half_imported(library: ModuleType) -> bool:
    """Another thread may be importing it."""
    return getattr(library.__spec__, "_initializing", False)


def find_stream(handle: int, gpu: int) -> object:
    """The object that keeps a library's stream with this handle alive, or else None."""
    owners = (adapter.find_stream(library, handle, gpu) for adapter, library in imported())
    return next((owner for owner in owners if owner is not None), None)
