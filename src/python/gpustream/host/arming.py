"""Putting a process's GPU libraries under its budget, as each is imported.

This runs as Python starts, in every process under `gpustream run`, so it imports next to nothing.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # spares the cost of importing typing
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

VARIABLE = "GPUSTREAM_TENANT"

# The module to wait for, and the function in host/libraries that is given it.
_CAPS = {
    "torch": ("torch", "cap"),
    "cupy": ("cupy", "cap"),
    "tensorflow.python.eager.context": ("tensorflow", "cap_eager"),
    "tensorflow.python.client.session": ("tensorflow", "cap_sessions"),
    "jax._src.xla_bridge": ("jax", "cap"),
}
_armed = False


def arm() -> None:
    """A second call does nothing."""
    global _armed
    if _armed:
        return
    _armed = True
    sys.meta_path.insert(0, _Finder())
    for name in [name for name in _CAPS if sys.modules.get(name) is not None]:
        _cap(name)


def _cap(name: str) -> None:
    from importlib import import_module

    library, function = _CAPS[name]
    getattr(import_module(f"gpustream.host.libraries.{library}"), function)(sys.modules[name])


class _Finder:
    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _CAPS or name in self._asking or name in sys.modules:
            return None
        from importlib.util import find_spec

        self._asking.add(name)  # the import system lets one thread ask at a time
        try:
            spec = find_spec(name)
        finally:
            self._asking.remove(name)
        # A folder that only has the library's name is a namespace package, with no origin.
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until it runs, and leaves no trace in the module."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        _cap(self._spec.name)
