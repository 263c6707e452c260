"""The built-in work: background loads that saturate the card, and the request that each one meets.

A request lasts about a millisecond and fills a fifth of the card's block slots, or all of them in
the wide case. Under the bandwidth and the copy load it also uses what the load saturates, or it
could not feel that load.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpustream._util.sizes import MIB, format_size
from gpustream.bench.arms import REQUEST_SHARE
from gpustream.errors import OutOfMemoryError
from gpustream.runtime.core import core

if TYPE_CHECKING:
    from gpustream._core import Buffer, Context, HostBuffer
    from gpustream.runtime.device import VirtualDevice

#: The default background, against a request that a partition has no room for.
WIDE = "compute-wide"

_BLOCK_US = {"compute-100us": 100, "compute-20us": 20, "compute-500us": 500, "compute-2ms": 2000}
#: The default comes first.
LOADS = (*_BLOCK_US, WIDE, "bandwidth", "copy")

# Each half of a bandwidth step, best first. Together even the smallest outgrow an H100's L2 cache.
_BANDWIDTH_BYTES = (256 * MIB, 128 * MIB, 64 * MIB)
_COPY_BYTES = 32 * MIB
_INPUT_BYTES = 256 << 10
_US = 1000


class BuiltIn:
    """Work, and the memory that it uses. Let it finish before this is dropped."""

    def __init__(self, gpu: Context, device: VirtualDevice) -> None:
        self.work = core.Work(gpu)
        self.slots = gpu.sm_count * self.work.blocks_per_sm
        self._device = device
        self._memory: list[Buffer | HostBuffer] = []

    def add_bandwidth(self, nbytes: int) -> None:
        target = self._allocate(2 * nbytes)
        self.work.add_bandwidth(target, target + nbytes, nbytes)

    def add_upload(self, nbytes: int) -> None:
        target, source = self._allocate(nbytes), self._device.allocate_host(nbytes)
        self._memory.append(source)
        self.work.add_upload(target, source.ptr, nbytes)

    def _allocate(self, nbytes: int) -> int:
        try:
            buffer = self._device.allocate(nbytes)
        except OutOfMemoryError:
            message = f"it needs {format_size(nbytes)} free on {self._device.name}"
            raise OutOfMemoryError(message) from None
        self._memory.append(buffer)
        self._device.synchronize()  # the arms use it on other streams
        return buffer.ptr


def request(load: str, gpu: Context, device: VirtualDevice) -> BuiltIn:
    """A chain of four kernels, as a model's layers are: each has to win its slots anew."""
    built = BuiltIn(gpu, device)
    blocks = built.slots if load == WIDE else max(1, int(built.slots * REQUEST_SHARE))
    if load == "bandwidth":
        for _ in range(2):
            built.work.add_spin(blocks, 400 * _US)
            built.add_bandwidth(blocks * core.BANDWIDTH_BLOCK_BYTES)
        return built
    if load == "copy":
        built.add_upload(_INPUT_BYTES)
    for _ in range(4):
        built.work.add_spin(blocks, 250 * _US)
    return built


def step(load: str, gpu: Context, device: VirtualDevice) -> BuiltIn:
    """One step of the background."""
    built = BuiltIn(gpu, device)
    if load == "copy":
        built.add_upload(_COPY_BYTES)
    elif load == "bandwidth":
        stats = device.memory_stats()
        room = (stats["limit_bytes"] - stats["in_use_bytes"]) // 2
        built.add_bandwidth(next((n for n in _BANDWIDTH_BYTES if n <= room), _BANDWIDTH_BYTES[-1]))
    else:
        # Kernels long enough to hide their launches. As real grids do, one ends on a ragged wave.
        block_us = _BLOCK_US[LOADS[0] if load == WIDE else load]
        waves, block_ns = max(3, 300 // block_us), block_us * _US
        built.work.add_spin(waves * built.slots, block_ns)
        built.work.add_spin(waves * built.slots - built.slots // 4, block_ns)
    return built
