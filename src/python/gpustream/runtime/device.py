"""A virtual device: a priority, a memory cap and, if asked for, SMs of its own."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from typing import TYPE_CHECKING

from gpustream._util.sizes import format_size
from gpustream.errors import ClosedError, Error
from gpustream.runtime.claims import device_title
from gpustream.runtime.core import Buffer, Event, HostBuffer, Stream, core
from gpustream.runtime.pacing import DEPTH, MAX_WAIT_S, MIN_SHARE
from gpustream.runtime.urgency import in_sections

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Mapping

    from gpustream._core import Urgent, _AnyStream
    from gpustream.interop.scope import Scope
    from gpustream.runtime.resources import Resources
    from gpustream.runtime.snapshot import LiveBlock

_log = logging.getLogger("gpustream")


class VirtualDevice:
    """A share of one GPU, made by a Runtime. Every method may be called from any thread.

    Everywhere, `stream=None` means the device's `stream`.
    """

    def __init__(self, resources: Resources) -> None:
        # These can still be read once it is closed.
        self._planned = resources.planned
        self._simulated = resources.card.description.simulated
        self._sm_count = resources.context.sm_count
        self._limit_bytes = resources.planned.memory_limit_bytes or 0

        self._lock = threading.RLock()
        self._resizing = threading.RLock()
        self._resources: Resources | None = resources
        # The core's own methods go in front of ours, which spares each call a Python frame. They
        # are set one by one, because touching __dict__ would slow every attribute of the object.
        setattr(self, "allocate", resources.memory.allocate)  # noqa: B010
        setattr(self, "create_event", resources.streams.create_event)  # noqa: B010
        setattr(self, "create_stream", resources.streams.create_stream)  # noqa: B010

    def __repr__(self) -> str:
        state = (", simulated" if self._simulated else "") + (
            ", closed" if self._resources is None else ""
        )
        return (
            f"<VirtualDevice {device_title(self._planned)} on GPU {self.gpu}, "
            f"priority {self.priority}, {self.memory_limit_bytes} bytes{state}>"
        )

    @property
    def name(self) -> str:
        """TensorFlow's name for it, such as "/device:GPU:0"."""
        return self._planned.name

    @property
    def label(self) -> str | None:
        """Its Slice's name."""
        return self._planned.label

    @property
    def gpu(self) -> int:
        """The CUDA ordinal of its GPU."""
        return self._planned.gpu

    @property
    def priority(self) -> int:
        """Its streams' priority; lower is more urgent."""
        return self._planned.priority or 0

    @property
    def memory_limit_bytes(self) -> int:
        """The cap on the memory that it takes from the driver."""
        return self._limit_bytes

    @property
    def grow(self) -> bool:
        """Whether it takes memory on demand, instead of holding its limit from the start."""
        return self._planned.grow

    @property
    def sm_count(self) -> int:
        """The SMs that its kernels can run on, as the driver granted them."""
        return self._sm_count

    @property
    def stream(self) -> Stream:
        """The stream for its kernels."""
        return resources_of(self).stream

    @property
    def upload_stream(self) -> Stream:
        """A stream for copies to the device, made on first use."""
        return resources_of(self).copy_stream("upload")

    @property
    def download_stream(self) -> Stream:
        """A stream for copies to the host, made on first use."""
        return resources_of(self).copy_stream("download")

    @property
    def copy_streams(self) -> tuple[Stream, ...]:
        """Streams for copies within the device (`num_dev_to_dev_copy_streams`, or one)."""
        resources = resources_of(self)
        return tuple(map(resources.copy_stream, range(resources.card.copy_stream_count)))

    def create_stream(self, priority: int | None = None) -> Stream:
        """A new stream, at the device's priority unless another is given."""
        return resources_of(self).streams.create_stream(priority)

    def create_event(self, timing: bool = False) -> Event:
        """A new event; `timing` allows `elapsed_ms()`."""
        return resources_of(self).streams.create_event(timing)

    def allocate(self, nbytes: int, stream: _AnyStream | None = None) -> Buffer:
        """Device memory under the cap, ready for work on `stream`, which must not be capturing."""
        return resources_of(self).memory.allocate(nbytes, stream)

    def allocate_host(self, nbytes: int) -> HostBuffer:
        """Pinned host memory, for copies that only enqueue. It is outside the cap."""
        return resources_of(self).memory.allocate_host(nbytes)

    def memory_stats(self) -> dict[str, int]:
        """The limit, the bytes in use and reserved with their peaks, and counts."""
        return resources_of(self).memory.stats()

    def reset_peak_stats(self) -> None:
        """Set the peaks of `memory_stats()` to the present figures."""
        resources_of(self).memory.reset_peaks()

    def snapshot(self) -> list[LiveBlock]:
        """Its allocations, largest first, libraries' arrays among them."""
        return resources_of(self).tracer.live_allocations()

    def trace_allocations(self, enabled: bool = True) -> None:
        """Have `snapshot()` show the Python line that makes each allocation from now on."""
        resources = resources_of(self)
        resources.tracer.switch(enabled, while_alive=resources)

    def trim(self) -> int:
        """Give back a growing device's unused pages, and cached host memory.

        Returns the device bytes released. A device that does not grow keeps its guarantee.
        """
        return resources_of(self).memory.trim()

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait until the work queued on all of its streams has finished.

        Raises TimeoutError after `timeout` seconds, and the work goes on.
        """
        resources_of(self).streams.synchronize(timeout)

    def is_idle(self) -> bool:
        """Whether none of its streams has work. It does not wait."""
        return resources_of(self).streams.is_idle()

    def use(
        self,
        *libraries: str,
        stream: Stream | None = None,
        after: object = None,
        join: bool = False,
        default: bool = False,
        wait: bool = True,
        swappable: bool = False,
    ) -> Scope:
        """Put CuPy and PyTorch on this device's stream and budget, in a `with` or as a decorator.

        It binds the libraries that are named, or else those already imported, for this thread and
        for the tasks that it hands to pools. The block's work comes after what the thread queued
        before it, and before what it queues next. Without `wait` it orders only what is asked for:
        it follows `after`, any library's stream or event, and with `join` the outer stream follows
        it. With `default` the device also pays for threads that are in no block. What a `swappable`
        block allocates may leave the card between the device's blocks, and each brings it back.
        """
        return _scope_type()(self, libraries, stream, after, join, default, wait, swappable)

    @property
    def is_asleep(self) -> bool:
        """Whether any of its swappable memory has left the card."""
        return self.memory_stats()["swapped_bytes"] > 0

    def sleep(self) -> None:
        """Move its swappable memory to the host, once it has no open block and no work."""
        core.sleep(resources_of(self).memory)

    def wake(self) -> None:
        """Bring back all of its swappable memory, or raise and bring back none."""
        core.wake(resources_of(self).memory)

    def record_use(self, array: object, stream: _AnyStream | None = None) -> None:
        """Note that `array` is used on `stream`, so that its memory is not reused under it."""
        from gpustream.interop.arrays import record_use

        record_use(self, array, stream)

    def pace(
        self, depth: int = DEPTH, max_wait_s: float = MAX_WAIT_S, min_share: float = MIN_SHARE
    ) -> float:
        """Call between a batch job's steps: keeps at most `depth` of them queued, and gives way.

        It waits, for up to `max_wait_s`, while a more urgent device on this GPU is inside
        `urgent()` or that section's work is unfinished. However many steps the job has, it may run
        for at least `min_share` of the time. Returns the seconds waited.
        """
        return resources_of(self).pacer.pace(depth, max_wait_s, min_share)

    def urgent(self) -> Urgent:
        """A section during which less urgent devices wait in `pace()`. It never waits.

        Use it in a `with`, or as a decorator of a plain or async function.
        """
        return resources_of(self).pacer.urgent(functools.partial(in_sections, self.urgent))


@functools.cache  # an import statement would be a sixth of what a block costs
def _scope_type() -> type[Scope]:
    from gpustream.interop.scope import Scope

    return Scope


def resources_of(device: VirtualDevice) -> Resources:
    """What an open device runs on. Raises ClosedError once its Runtime is closed."""
    if (resources := device._resources) is None:
        raise ClosedError(f"{device_title(device._planned)} is closed, as its Runtime is")
    return resources


@contextlib.contextmanager
def resizing(devices: Iterable[VirtualDevice]) -> Iterator[None]:
    """Resizes take turns device by device, since one may wait long for its devices' work."""
    with contextlib.ExitStack() as turns:
        for device in sorted(devices, key=id):
            turns.enter_context(device._resizing)
        yield


def set_limits(limits: Mapping[VirtualDevice, int]) -> None:
    """All of them, or none. Call it inside `resizing`."""
    core.set_limits([(resources_of(device).memory, size) for device, size in limits.items()])
    for device, size in limits.items():
        before, device._limit_bytes = device._limit_bytes, size
        title = device_title(device._planned)
        _log.info("resized %s from %s to %s", title, format_size(before), format_size(size))


def detach(device: VirtualDevice) -> Resources | None:
    """Make a device refuse all further use, and return what it ran on unless that was done."""
    with device._lock:
        resources, device._resources = device._resources, None
    if resources is not None:
        del device.allocate, device.create_event, device.create_stream
    return resources


def leave_work_running(device: VirtualDevice) -> None:
    """Until the work that it has queued is done, releases on its GPU run in the background."""
    with contextlib.suppress(Error):  # it is closed, or its work is lost
        resources_of(device).streams.leave_work_running()


def close_device(device: VirtualDevice) -> None:
    """Close its streams and release its unused memory, after the work that is queued."""
    if (resources := detach(device)) is None:
        return
    streams, memory = resources.streams, resources.memory
    try:
        del resources  # libraries' pools go with it, and give their segments back
        streams.close()
        memory.close()
    finally:
        # A traceback would otherwise hold on to them, and keep their SMs from the next Runtime.
        del streams, memory
