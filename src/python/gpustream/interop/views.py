"""A Buffer as a typed array, under `__cuda_array_interface__` and DLPack."""

from __future__ import annotations

import contextlib
import math
import operator
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

from gpustream.errors import ConfigError
from gpustream.interop.libraries import ADAPTERS, find_stream
from gpustream.interop.streams import DEFAULT_STREAMS, LEGACY_STREAM, StreamHandle
from gpustream.runtime.core import core

if TYPE_CHECKING:
    from gpustream._core import Buffer

_DLPACK_CUDA = 2
_NO_ORDERING = -1


class _Type(NamedTuple):
    name: str
    itemsize: int
    typestr: str
    dlpack_code: int


_TYPES = [
    _Type(f"{family}{8 * size}", size, f"{'|' if size == 1 else '<'}{letter}{size}", code)
    for family, letter, code, sizes in [
        ("int", "i", 0, (1, 2, 4, 8)),
        ("uint", "u", 1, (1, 2, 4, 8)),
        ("float", "f", 2, (2, 4, 8)),
        ("bfloat", "V", 4, (2,)),  # NumPy has no letter for it, and PyTorch exports it as this
        ("complex", "c", 5, (8, 16)),
    ]
    for size in sizes
] + [_Type("bool", 1, "|b1", 6)]
_SPELLINGS = {
    spelling: each
    for each in _TYPES
    for spelling in (each.name, *(f"{library}.{each.name}" for library in ADAPTERS))
    + (() if "V" in each.typestr else (each.typestr, each.typestr[1:]))
}
_BUILTINS = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}


class BufferView:
    """The start of a Buffer as a C-contiguous array. It keeps the whole Buffer's memory alive."""

    __slots__ = ("__weakref__", "_pin", "_shape", "_type")

    def __init__(
        self, buffer: Buffer, dtype: object, shape: SupportsIndex | Iterable[SupportsIndex] | None
    ) -> None:
        self._type = _parse_type(dtype)
        self._shape = _fit_shape(-1 if shape is None else shape, self._type, buffer.nbytes)
        self._pin = core.pin(buffer)  # last, or a refusal's traceback would hold the memory

    def __repr__(self) -> str:
        return f"<BufferView of {self.dtype} {self.shape} at {self.ptr:#x}>"

    @property
    def ptr(self) -> int:
        """The device address."""
        return self._pin.ptr

    @property
    def nbytes(self) -> int:
        """The size of the elements, which may be less than the buffer's."""
        return math.prod(self._shape) * self._type.itemsize

    @property
    def dtype(self) -> str:
        """The element type's name, such as "float32"."""
        return self._type.name

    @property
    def shape(self) -> tuple[int, ...]:
        """The extents, with no -1 among them."""
        return self._shape

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Version 3. Its `stream` follows all the work that is queued on the buffer."""
        return {
            "version": 3,
            "shape": self._shape,
            "typestr": self._type.typestr,
            "strides": None,
            "data": (self.ptr if self.nbytes else 0, False),
            "stream": self._pin.gather() if self.nbytes else None,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        """DLPack's name for the GPU."""
        return _DLPACK_CUDA, self._pin.gpu

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A capsule. The consumer's `stream` waits for the buffer's work, and is recorded."""
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(
                f"a Buffer is exported in place, on GPU {self._pin.gpu}: copy with copy_to()"
            )
        handle = LEGACY_STREAM if stream is None else operator.index(stream)
        if handle == 0 or handle < _NO_ORDERING:
            raise ConfigError(
                f"DLPack has no CUDA stream {handle}: pass a handle, 1 or None for the legacy "
                "stream, 2 for the per-thread stream, or -1 for no ordering"
            )
        if handle != _NO_ORDERING:
            # The stream is next touched when the buffer is freed, and has to live until then.
            owner = None if handle in DEFAULT_STREAMS else find_stream(handle, self._pin.gpu)
            self._pin.hand_to(StreamHandle(handle, owner))
        versioned = max_version is not None and max_version[0] >= 1
        code, bits = self._type.dlpack_code, 8 * self._type.itemsize
        return self._pin.to_dlpack(code, bits, self._shape, versioned)


def _parse_type(dtype: Any) -> _Type:
    name = str(dtype)
    if isinstance(dtype, type):
        numpy = sys.modules.get("numpy")
        name = _BUILTINS.get(dtype, name)
        if numpy and dtype not in _BUILTINS:
            with contextlib.suppress(TypeError, DeprecationWarning):  # an abstract type
                name = str(numpy.dtype(dtype))
    if name not in _SPELLINGS:
        known = ", ".join(each.name for each in _TYPES)
        raise ConfigError(f"a view cannot have the type {dtype!r}. It takes {known}.")
    return _SPELLINGS[name]


def _fit_shape(shape: Any, element: _Type, nbytes: int) -> tuple[int, ...]:
    asked = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if asked.count(-1) > 1 or min(asked, default=0) < -1:
        raise ConfigError(f"the shape {asked} may have one -1, and no other negative extent")
    if math.prod(filter(None, map(abs, asked))) > sys.maxsize:
        raise ConfigError(f"the shape {asked} is too large for 64-bit strides")
    known_bytes = abs(math.prod(asked)) * element.itemsize
    if -1 not in asked:
        if known_bytes > nbytes:
            raise ConfigError(
                f"{element.name} of shape {asked} needs {known_bytes} bytes, and the buffer has "
                f"{nbytes}"
            )
        return asked
    inferred = nbytes // max(known_bytes, 1)
    if inferred * known_bytes != nbytes:
        raise ConfigError(
            f"{nbytes} bytes do not divide into {element.name} of shape {asked}: give every "
            "extent to view only the start of the buffer"
        )
    return tuple(inferred if each == -1 else each for each in asked)
