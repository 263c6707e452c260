"""What gpustream needs of an array library. Each library has one module that provides it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from gpustream.errors import ConfigError
from gpustream.runtime.device import resources_of

if TYPE_CHECKING:
    from contextlib import ExitStack

    from gpustream._core import Stream, _AnyStream
    from gpustream.runtime.device import VirtualDevice

__all__: list[str] = []


class Adapter(Protocol):
    """An adapter never imports its library: it is handed the module, as `library`."""

    #: The library's name, as `import` and `use()` take it.
    MODULE: str

    def has_cuda(self, library: Any, /) -> bool:
        """Whether this build of the library is for CUDA."""

    def bind(
        self, library: Any, device: VirtualDevice, stream: Stream, undo: ExitStack, /
    ) -> _AnyStream:
        """Put this thread's work on `stream`, and return the stream that it had on that GPU."""

    def record_use(
        self, library: Any, device: VirtualDevice, array: Any, stream: _AnyStream, /
    ) -> bool:
        """Note that `array` is used on `stream`. False if it is not one of this library's."""

    def find_stream(self, library: Any, handle: int, gpu: int, /) -> object:
        """The object that keeps the library's stream with this handle alive, if one has to."""


def refuse_simulated(device: VirtualDevice, library: str) -> None:
    if resources_of(device).card.description.simulated:
        raise ConfigError(
            f"{library} cannot run on a simulated device: it would pass the simulator's streams "
            "and addresses to the real driver"
        )


def record_lent(device: VirtualDevice, address: int, stream: _AnyStream) -> None:
    """Note that the lent array at `address` is used on `stream`. An empty array's address is 0."""
    lender = resources_of(device).lender
    if address and not lender.record_use(address, stream):
        raise ConfigError(
            "this array's memory is not gpustream's to hold back. Allocate it inside use(), or "
            "keep a reference to it until the stream has finished with it."
        )
