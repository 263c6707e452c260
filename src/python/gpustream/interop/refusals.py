"""A refusal that both a library's users and ours can catch."""

from __future__ import annotations

import functools
import sys
from typing import Any

from gpustream.errors import OutOfMemoryError


def also_a(kind: Any, error: OutOfMemoryError) -> Exception:
    """A copy of `error` that is an instance of the library's class `kind` too."""
    combined = _combined(kind)(*error.args)
    vars(combined).update(vars(error))
    return combined


@functools.cache
def _combined(kind: Any) -> type[Exception]:
    def reduce(error: Exception) -> tuple[Any, ...]:
        return _unpickle, (kind.__module__, kind.__name__, error.args), vars(error)

    members = {
        "__module__": OutOfMemoryError.__module__,
        # Exception.__new__ has kept the arguments, and CuPy's class would ask for three sizes.
        "__init__": lambda *_: None,
        "__reduce__": reduce,
    }
    return type(OutOfMemoryError.__name__, (kind, OutOfMemoryError), members)


def _unpickle(module: str, name: str, args: tuple[object, ...]) -> Exception:
    """A process that has not imported the library, such as Ray's driver, gets only our class."""
    kind = getattr(sys.modules.get(module), name, None)
    return OutOfMemoryError(*args) if kind is None else _combined(kind)(*args)
