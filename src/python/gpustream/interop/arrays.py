"""Telling the allocator that a library's array is used on another stream."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gpustream.interop.adapter import record_lent
from gpustream.interop.libraries import imported
from gpustream.interop.streams import with_protocol
from gpustream.interop.views import BufferView
from gpustream.runtime.core import Buffer
from gpustream.runtime.device import VirtualDevice, resources_of

if TYPE_CHECKING:
    from gpustream._core import _AnyStream

__all__: list[str] = []


def record_use(device: VirtualDevice, array: Any, stream: _AnyStream | None) -> None:
    """See `VirtualDevice.record_use`."""
    own_stream = resources_of(device).stream
    user = own_stream if stream is None else with_protocol(stream)
    if isinstance(array, Buffer):
        array.record_stream(user)
    elif isinstance(array, BufferView):
        array._pin.record_stream(user)
    elif not any(each.record_use(library, device, array, user) for each, library in imported()):
        record_lent(device, _address(array), user)


def _address(array: Any) -> int:
    if (interface := getattr(array, "__cuda_array_interface__", None)) is None:
        raise TypeError(
            "expected a Buffer, a tensor or an array with __cuda_array_interface__, "
            f"not {type(array).__name__}"
        )
    return int(interface["data"][0])
