"""What `VirtualDevice.use()` returns."""

from __future__ import annotations

import functools
import importlib
import inspect
import logging
import sys
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from gpustream.errors import ConfigError, ConflictError
from gpustream.interop.adapter import Adapter, refuse_simulated
from gpustream.interop.blocks import Block, claim_default, this_thread
from gpustream.interop.libraries import ADAPTERS, imported, is_half_imported, survey
from gpustream.interop.streams import LEGACY_STREAM, StreamHandle, with_protocol
from gpustream.runtime.core import core
from gpustream.runtime.device import VirtualDevice, resources_of

if TYPE_CHECKING:
    from gpustream._core import Stream

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Library = tuple[Adapter, ModuleType]
_log = logging.getLogger("gpustream")


class Scope:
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
    ) -> None:
        lender = resources_of(device).lender
        if stream is not None and not lender.owns(stream):
            raise ConfigError(
                f"the stream is not one of {device.name}'s: use its create_stream(), and after= "
                "to wait for another's"
            )
        self._named = (
            [_import_named(each, device) for each in _checked(libraries)] if libraries else []
        )
        self._device, self._stream = device, stream
        self._after, self._join, self._default = after, join, default

    def __enter__(self) -> Stream:
        block = Block(self, self._device, self._stream)
        watched = _imported_libraries(block)
        try:
            if self._default:
                _become_default(block)
            for adapter, library in watched:
                adapter.watch(library, block, self._default)
            if self._after is not None:
                _wait(block, self._after)
            bound = self._named or watched
            outer_streams = _current_streams(block, bound) if self._join else ()
            for adapter, library in bound:
                adapter.bind(library, block)
            for outer in outer_streams:
                block.on_exit(core.join_streams, with_protocol(outer), block.stream)
        except BaseException:
            block.undo()
            raise
        this_thread.blocks.append(block)
        return block.stream

    def __exit__(self, *exception: object) -> None:
        blocks = this_thread.blocks
        if blocks and blocks[-1].scope is self:
            blocks.pop().undo()
            return
        mine = [block for block in blocks if block.scope is self]
        if not mine:
            raise ConflictError("a use() block has to end in the thread that began it")
        # The libraries keep stacks too, so the innermost block is the only one that can end. The
        # one that this scope began is left for that block's scope to end.
        innermost = blocks.pop()
        mine[-1].scope = innermost.scope
        innermost.undo()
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


def _imported_libraries(block: Block) -> list[_Library]:
    found, for_cuda = survey()
    if not block.resources.card.description.simulated:
        if len(found) < len(ADAPTERS):
            block.on_exit(_warn_of_late_imports, block.device, found)
        return for_cuda
    if found:
        names = " and ".join(adapter.MODULE for adapter, _ in found)
        warnings.warn(
            f"{block.device.name} is simulated, so use() leaves {names} alone",
            RuntimeWarning,
            stacklevel=3,
        )
    return []


def _warn_of_late_imports(device: VirtualDevice, at_entry: Sequence[_Library]) -> None:
    if sum(map(sys.modules.__contains__, ADAPTERS)) == len(at_entry):
        return
    for name in [each[0].MODULE for each in survey()[1] if each not in at_entry]:
        _log.warning(
            "%s was imported while a use() block of %s was open, so what it did there was on no "
            "virtual device and under no cap. Import it before the block.",
            name,
            device.name,
        )


def _current_streams(block: Block, libraries: Sequence[_Library]) -> list[object]:
    streams = [adapter.current_stream(library, block.device.gpu) for adapter, library in libraries]
    streams += [enclosing.stream for enclosing in this_thread.blocks[-1:]]
    return streams or [StreamHandle(LEGACY_STREAM)]


def _become_default(block: Block) -> None:
    claim_default(block)
    for stream in {block.stream, block.resources.stream}:
        block.on_exit(stream.wait, StreamHandle(LEGACY_STREAM))


def _wait(block: Block, work: object) -> None:
    if not any(
        each.wait(library, block.device, block.stream, work) for each, library in imported()
    ):
        block.stream.wait(with_protocol(work))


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


def _import_named(name: str, device: VirtualDevice) -> _Library:
    refuse_simulated(device, name)
    library = sys.modules.get(name)
    if library is None or is_half_imported(library):
        library = importlib.import_module(name)
    if not ADAPTERS[name].has_cuda(library):
        raise ConfigError(f"{name} {library.__version__} was built without CUDA")
    return ADAPTERS[name], library


def suspends(function: object) -> bool:
    return (
        inspect.iscoroutinefunction(function)
        or inspect.isasyncgenfunction(function)
        or inspect.isgeneratorfunction(function)
    )
