"""The start of each Python in a job: it hands libraries to `libraries` as they are imported.

The cap needs none of this. It runs before the program does, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys

from gpustream.host.preload import FILE_NAME, with_preload

TYPE_CHECKING = False  # spares the cost of importing typing
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# The module to wait for, and the function in `libraries` that is given it.
_ADAPTERS = {
    "torch": "adapt_torch",
    "cupy": "adapt_cupy",
    "tensorflow.python.framework.errors_impl": "adapt_tensorflow",
    "jax._src.xla_bridge": "adapt_jax",
    "transformers.modeling_utils": "adapt_transformers",
}


def arm() -> None:
    """A second call does nothing."""
    if FILE_NAME not in os.environ.get("LD_PRELOAD", ""):
        _start_again()
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def _start_again() -> None:
    """For a Ray worker, and for a program whose script has set LD_PRELOAD to something else."""
    if sys.orig_argv and os.path.samefile("/proc/self/exe", sys.executable):  # noqa: PTH121
        os.execve(sys.executable, sys.orig_argv, with_preload(os.environ))
    print(f"gpustream: this program has no cap: LD_PRELOAD lacks {FILE_NAME}", file=sys.stderr)


class _Finder:
    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _ADAPTERS or name in self._asking or name in sys.modules:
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
        from gpustream.host import libraries

        libraries.adapt(_ADAPTERS[self._spec.name], module)
