"""What `VirtualDevice.urgent()` returns."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Urgent:
    """A context manager and a decorator. Any number of threads and tasks may be inside at once."""

    __slots__ = ("_another", "_section")

    def __init__(
        self,
        section: AbstractContextManager[None],
        another: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._section, self._another = section, another

    def __enter__(self) -> None:
        self._section.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._section.__exit__(*exception)

    def __call__(self, function: _Function) -> _Function:
        """Make each call of a plain or async function a section."""
        if not callable(function):
            raise TypeError(f"urgent() decorates a function, not {type(function).__name__}")
        forms = (function, type(function).__call__)
        if any(inspect.isgeneratorfunction(f) or inspect.isasyncgenfunction(f) for f in forms):
            raise TypeError(
                "urgent() cannot decorate a generator: other devices would wait for as long as "
                "its consumer does. Put a `with` around the work between two yields."
            )
        # Not this section: a function outlives its Runtime, and must not hold on to its GPU.
        another = self._another

        def plain(*args: Any, **kwargs: Any) -> Any:
            with another():
                return function(*args, **kwargs)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with another():
                return await function(*args, **kwargs)

        wrapper = awaited if any(map(inspect.iscoroutinefunction, forms)) else plain
        return cast("_Function", functools.wraps(function)(wrapper))
