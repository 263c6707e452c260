"""What `VirtualDevice.use()` returns."""

from __future__ import annotations

import functools
import importlib
import inspect
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, ParamSpec, TypeVar

from gpustream.errors import ConfigError, ConflictError
from gpustream.interop.adapter import refuse_simulated
from gpustream.interop.libraries import ADAPTERS, imported
from gpustream.interop.streams import LEGACY_STREAM, StreamHandle, with_protocol
from gpustream.runtime.core import core
from gpustream.runtime.device import VirtualDevice, resources_of

if TYPE_CHECKING:
    from gpustream._core import Event, Stream, _AnyStream

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class _Block(NamedTuple):
    scope: Scope
    stream: Stream
    held: object  # after a close() elsewhere, the stream stays ours and so refuses to allocate
    undo: ExitStack


class _Thread(threading.local):
    def __init__(self) -> None:
        self.blocks: list[_Block] = []


_thread = _Thread()


class Scope:
    """A context manager that gives the stream in use, and a decorator.

    One may be entered any number of times, by any number of threads at once.
    """

    def __init__(
        self,
        device: VirtualDevice,
        libraries: Sequence[str],
        stream: Stream | None,
        after: _AnyStream | Event | None,
        join: bool,
    ) -> None:
        lender = resources_of(device).lender
        if stream is not None and not lender.owns(stream):
            raise ConfigError(
                f"the stream is not one of {device.name}'s: use its create_stream(), and after= "
                "to wait for another's"
            )
        self._named = {name: _import_named(name, device) for name in _checked(libraries)}
        self._device, self._stream, self._join = device, stream, join
        self._after = with_protocol(after)

    def __enter__(self) -> Stream:
        device = self._device
        held = resources_of(device)
        stream = self._stream or held.stream
        libraries = self._named or self._imported_libraries()
        if self._after is not None:
            stream.wait(self._after)
        with ExitStack() as undo:
            outer_streams = []
            for name, library in libraries.items():
                outer_streams.append(ADAPTERS[name].bind(library, device, stream, undo))
            if self._join:
                for outer in outer_streams + self._enclosing() or [StreamHandle(LEGACY_STREAM)]:
                    undo.callback(core.join_streams, outer, stream)
            _thread.blocks.append(_Block(self, stream, held, undo.pop_all()))
        return stream

    def __exit__(self, *exception: object) -> None:
        if not any(block.scope is self for block in _thread.blocks):
            raise ConflictError("a use() block has to end in the thread that began it")
        # The libraries keep stacks too, so the innermost block is the only one that can end.
        block = _thread.blocks.pop()
        if block.scope is not self:
            _hand_over(block.scope, self)
        block.undo.close()
        if block.scope is not self:
            warnings.warn(
                "use() blocks of one thread overlapped, so some work ran on the wrong device. Do "
                "not await or yield inside one.",
                RuntimeWarning,
                stacklevel=2,
            )

    def __call__(self, function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        """Run each call of `function` inside this block."""
        if suspends(function) or suspends(type(function).__call__):
            raise TypeError(
                "use() cannot decorate an async def or a generator: it binds a thread, and other "
                "code runs in that thread at each await or yield. Put a `with` between those "
                "points, or decorate a plain function and run it with asyncio.to_thread()."
            )

        @functools.wraps(function)
        def on_device(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            with self:
                return function(*args, **kwargs)

        return on_device

    def _imported_libraries(self) -> dict[str, ModuleType]:
        found = {adapter.MODULE: library for adapter, library in imported()}
        if found and resources_of(self._device).card.description.simulated:
            warnings.warn(
                f"{self._device.name} is simulated, so use() leaves {' and '.join(found)} alone",
                RuntimeWarning,
                stacklevel=3,
            )
            return {}
        return {name: each for name, each in found.items() if ADAPTERS[name].has_cuda(each)}

    def _enclosing(self) -> list[_AnyStream]:
        return [block.stream for block in _thread.blocks[-1:]]


def _hand_over(remaining: Scope, ended: Scope) -> None:
    """The block that `ended` began is now the one for `remaining` to end."""
    blocks = _thread.blocks
    last = max(index for index, block in enumerate(blocks) if block.scope is ended)
    blocks[last] = blocks[last]._replace(scope=remaining)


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


def _import_named(name: str, device: VirtualDevice) -> ModuleType:
    refuse_simulated(device, name)
    library = importlib.import_module(name)
    if not ADAPTERS[name].has_cuda(library):
        raise ConfigError(f"{name} {library.__version__} was built without CUDA")
    return library


def suspends(function: object) -> bool:
    return (
        inspect.iscoroutinefunction(function)
        or inspect.isasyncgenfunction(function)
        or inspect.isgeneratorfunction(function)
    )
