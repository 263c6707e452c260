"""What a virtual device runs on. The rest of the package works on a device through this alone."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
import threading
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gpustream._util.wording import visible
from gpustream.errors import OutOfMemoryError
from gpustream.runtime.claims import Claim, device_title
from gpustream.runtime.core import core
from gpustream.runtime.snapshot import Tracer

if TYPE_CHECKING:
    from gpustream._core import Context, Driver, Memory, PacerGroup, Stream, StreamSet, Swapper
    from gpustream.planning import GpuDescription, PlannedDevice

_DEFAULT_HARDWARE_QUEUES = 8
_DEFAULT_HARDWARE_QUEUES_UNDER_MPS = 2
_FELL_BACK = (
    "GPU {gpu} cannot map pages, or has too few addresses for this limit, so memory comes from "
    "cuMemAlloc regions. The caps hold, but less of them can be used, and freeing a region can "
    "stall every device. GPUSTREAM_ALLOCATOR=regions accepts that without a warning."
)


@dataclass(frozen=True, eq=False)
class Card:
    """What the devices on one GPU share."""

    description: GpuDescription
    driver: Driver
    #: The whole GPU, whatever its partitions.
    context: Context
    #: The GPU stays taken while one of its open devices is reachable.
    claim: Claim
    copy_stream_count: int
    #: With this, a new Runtime can be built around devices that outlived theirs, to close them.
    claimed_plan: object
    swapper: Swapper
    pacers: PacerGroup = field(default_factory=lambda: core.PacerGroup())


class Resources:
    """An open device's streams, memory and pacer. `resources_of(device)` gives them.

    Look them up at each use: holding them past `close()` keeps a partition's SMs taken.
    """

    def __init__(
        self,
        planned: PlannedDevice,
        card: Card,
        context: Context,
        streams: StreamSet,
        memory: Memory,
        stream: Stream,
        is_low: bool = False,
    ) -> None:
        #: As it was opened. Its limit does not follow a resize.
        self.planned = planned
        self.card = card
        #: The device's partition, or else the card's context.
        self.context = context
        self.streams = streams
        self.stream = stream
        #: Allocates on `stream` unless it is given another.
        self.memory = memory
        self.lender = core.open_lender(memory, streams)
        self.pacer = card.pacers.add(streams, _rank(planned, is_low))
        self.tracer = Tracer(memory)
        self._copy_streams: dict[str | int, Stream] = {}
        self._lock = threading.RLock()

    @classmethod
    def open(
        cls, planned: PlannedDevice, card: Card, context: Context, backing: str, is_low: bool
    ) -> Resources:
        """Streams and memory of their own, as planned."""
        queues = count_hardware_queues(card.context)
        streams = core.open_streams(context, planned.priority or 0, queues, _stream_name(planned))
        stream = streams.create_stream()
        planned, memory = _open_memory(
            planned, stream, backing, card.swapper, _rank(planned, is_low)
        )
        if backing == "auto" and not memory.uses_virtual_memory:
            warnings.warn(_FELL_BACK.format(gpu=planned.gpu), RuntimeWarning, stacklevel=5)
        card.claim.remember(planned, memory)
        return cls(planned, card, context, streams, memory, stream, is_low)

    def derive(self, context: Context, priority: int) -> Resources:
        """The same memory and cap, under new streams at another priority or in another partition.

        The caller closes its `streams`. It is for work that takes turns with the original's, so its
        streams are not counted against the hardware queues.
        """
        streams = core.open_streams(context, priority, sys.maxsize, _stream_name(self.planned))
        stream = streams.create_stream()
        planned = dataclasses.replace(self.planned, priority=priority)
        # The lender is given the original memory, because that is the object through which a later
        # Runtime finds the leftovers that libraries hold.
        derived = Resources(planned, self.card, context, streams, self.memory, stream)
        derived.memory = core.share_memory(self.memory, stream)
        return derived

    def copy_stream(self, purpose: str | int) -> Stream:
        """The stream for one kind of copy, made on first use."""
        core.refuse_in_forked_child()
        with self._lock:
            if purpose not in self._copy_streams:
                stream = self._copy_streams[purpose] = self.streams.create_stream()
                role = f"copy {purpose}" if isinstance(purpose, int) else purpose
                core.name_stream(stream, f"{_stream_name(self.planned)} {role}")
            return self._copy_streams[purpose]


def _rank(planned: PlannedDevice, is_low: bool) -> int:
    """A "low" device gives way to the default even on a card with no stream priority to spare."""
    return 1 if is_low else planned.priority or 0


def _open_memory(
    planned: PlannedDevice, stream: Stream, backing: str, swapper: Swapper, rank: int
) -> tuple[PlannedDevice, Memory]:
    """The device as it could be opened, and its memory."""
    limit_bytes, label = planned.memory_limit_bytes, visible(planned.label or "")
    assert limit_bytes is not None
    open_memory = functools.partial(core.open_memory, stream, planned.name, limit_bytes)
    try:
        return planned, open_memory(planned.grow, backing, label, swapper, rank)
    except OutOfMemoryError as error:
        if planned.grow or not planned.limit_from_fraction:
            raise
        warnings.warn(
            f"{device_title(planned)} opens as a growing device, so its memory is not guaranteed: "
            f"the limit from per_process_gpu_memory_fraction is not free. ({error})",
            RuntimeWarning,
            stacklevel=6,
        )
    growing = dataclasses.replace(planned, grow=True)
    return growing, open_memory(growing.grow, backing, label, swapper, rank)


def _stream_name(planned: PlannedDevice) -> str:
    """What a profiler shows."""
    return visible(planned.label) if planned.label else planned.name


def count_hardware_queues(gpu: Context) -> int:
    """The driver does not tell, so this is what was asked for or else NVIDIA's stated default."""
    setting = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "")
    asked = int(setting) if setting.isdecimal() and len(setting) < 10 else 0
    if asked:
        return min(asked, 32)
    if gpu.is_shared_through_mps():
        return _DEFAULT_HARDWARE_QUEUES_UNDER_MPS
    return _DEFAULT_HARDWARE_QUEUES
