"""What `VirtualDevice.use()` returns."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from gpustream.errors import ConfigError
from gpustream.interop import crossing, suspending, threads
from gpustream.interop.adapter import refuse_simulated
from gpustream.interop.blocks import Block
from gpustream.interop.entry import Entry, Library
from gpustream.interop.libraries import ADAPTERS, is_half_imported
from gpustream.runtime.device import VirtualDevice, resources_of

if TYPE_CHECKING:
    from gpustream._core import Stream

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_BINDERS = (
    (inspect.iscoroutinefunction, suspending.bind_coroutine),
    (inspect.isasyncgenfunction, suspending.bind_async_generator),
    (inspect.isgeneratorfunction, suspending.bind_generator),
)


class Scope(Entry):
    """A context manager that gives the stream in use, and a decorator.

    One may be entered any number of times, by any number of threads at once.
    """

    def __init__(
        self,
        device: VirtualDevice,
        libraries: Sequence[str],
        stream: Stream | None,
        after: object,
        join: bool,
        default: bool,
        wait: bool,
        swappable: bool,
    ) -> None:
        lender = resources_of(device).lender
        if stream is not None and not lender.owns(stream):
            raise ConfigError(
                f"the stream is not one of {device.name}'s: use its create_stream(), and after= "
                "to wait for another's"
            )
        named = [_import_named(each, device) for each in _checked(libraries)] if libraries else ()
        Entry.__init__(self, device, named, stream, wait, after, join, default, swappable)
        threads.watch()

    def __del__(self) -> None:
        if not self.was_used and hasattr(self, "device"):  # which it lacks if use() raised
            warnings.warn(
                f"{self.device.label or self.device.name}.use() was never entered, so it bound "
                "nothing. Write `with device.use():`, or decorate a function with it.",
                RuntimeWarning,
                stacklevel=2,
            )

    def __call__(self, function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        """Run each call of `function` in this block, or each step of a generator or coroutine."""
        self.was_used = True
        for is_of_kind, bind in _BINDERS:
            if is_of_kind(function) or is_of_kind(type(function).__call__):
                return functools.wraps(function)(bind(function, self))

        @functools.wraps(function)
        def on_device(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            with self:
                result = function(*args, **kwargs)
            return suspending.bind_result(result, self)

        return on_device

    def _begun(self, block: Block) -> None:
        if (caller := sys._getframe(2)).f_code.co_flags & crossing.SUSPENDS:
            crossing.refuse_crossing(caller)
        if block.loop is not None:
            crossing.probe_loop(block)
            suspending.pass_on_to_tasks(block)


def _checked(libraries: Sequence[str]) -> Sequence[str]:
    for name in libraries:
        if not isinstance(name, str):
            raise TypeError(
                f"use() takes the names of libraries, not {type(name).__name__}. As a decorator "
                "it needs its parentheses: @device.use()"
            )
        if name not in ADAPTERS:
            raise ConfigError(f"use() binds {' and '.join(map(repr, ADAPTERS))}, not {name!r}")
    return libraries


def _import_named(name: str, device: VirtualDevice) -> Library:
    refuse_simulated(device, name)
    library = sys.modules.get(name)
    if library is None or is_half_imported(library):
        library = importlib.import_module(name)
    if not ADAPTERS[name].has_cuda(library):
        raise ConfigError(f"{name} {library.__version__} was built without CUDA")
    return ADAPTERS[name], library


def suspends(function: object) -> bool:
    return any(is_of_kind(function) for is_of_kind, _ in _BINDERS)
