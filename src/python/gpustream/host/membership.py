"""A Runtime as a tenant: one of its own, or a part of the job that its process is in."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from gpustream._util.sizes import parse_size
from gpustream._util.wording import counted
from gpustream.errors import ClosedError, ConfigError
from gpustream.host.cards import Gpu
from gpustream.host.part import JobPart
from gpustream.host.preload import VARIABLE
from gpustream.host.records import Usage
from gpustream.host.tenant import Tenant
from gpustream.host.terms import PAGE_BYTES, RANKS, check_name
from gpustream.loading import plan
from gpustream.planning import GpuDescription, Plan, Slice
from gpustream.runtime.core import core
from gpustream.runtime.device import VirtualDevice, resizing, resources_of, set_limits

if TYPE_CHECKING:
    from gpustream._core import Context, Driver

# The threads that wait for the memory of Runtimes whose close() did not.
_departures: weakref.WeakKeyDictionary[threading.Thread, Driver] = weakref.WeakKeyDictionary()
# In a job, the closed Runtimes whose buffers still count.
_closed: weakref.WeakSet[Membership] = weakref.WeakSet()


class Membership:
    """It keeps no device alive, so a Runtime that is dropped leaves as one that is closed does."""

    def __init__(self, name: str | None, driver: Driver) -> None:
        if name is not None:
            check_name(name)
        for departure, its_driver in list(_departures.items()):
            if its_driver is driver:  # or it would be refused for its own forerunner's sake
                departure.join()
        for closed in list(_closed):
            closed.tick()
        self._driver = driver
        self._is_in_job = bool(os.environ.get(VARIABLE))
        self._pid = os.getpid()
        # Those that were opened to read the free memory, until the Runtime has its own.
        self._contexts: dict[int, Context] = {}
        self._gpus: dict[int, Gpu] = {}
        self._devices: list[weakref.ref[VirtualDevice]] = []
        self._memories: list[tuple[int, weakref.ref[core.Memory]]] = []
        # Never held across a resize, which may wait long for one device's work.
        self._accounting = threading.RLock()
        self._limits: dict[tuple[int, str], int] = {}  # by GPU and device
        self._growths: dict[object, Counter[int]] = {}  # of the resizes that are under way
        self._claims: Counter[int] = Counter()
        self._has_left = False
        self._is_departing = False
        # Last, since its thread calls back.
        self._tenant = JobPart(self) if self._is_in_job else Tenant(name or "", "normal", self)

    def default_config(self, gpus: Sequence[GpuDescription]) -> list[Slice] | None:
        """As with no config, a growing device a GPU, but no larger than there is room for."""
        slices = []
        for device in plan(None, gpus).devices:
            gpu = Gpu.described(device.gpu, gpus[device.gpu])
            room_bytes = self._tenant.room(gpu, self._read_free)
            limit_bytes = max(min(device.memory_limit_bytes or 0, room_bytes), PAGE_BYTES)
            slices.append(Slice(limit_bytes, gpu=device.gpu, grow=True))
        return slices or None

    def admit(self, wanted: Plan) -> None:
        """Claim the plan's limits, or raise OutOfMemoryError. A plan's own errors come first."""
        if not wanted.ok or wanted.gpus is None:
            return
        self._gpus = {d.gpu: Gpu.described(d.gpu, wanted.gpus[d.gpu]) for d in wanted.devices}
        with self._accounting:
            self._limits = {(d.gpu, d.name): d.memory_limit_bytes or 0 for d in wanted.devices}
            self._claim(self._promised())

    def join(self, devices: Sequence[VirtualDevice], priorities: Sequence[int | str]) -> None:
        """Begin to report the open devices' memory, and to pace with other tenants."""
        self._devices = [weakref.ref(device) for device in devices]
        self._memories = [(d.gpu, weakref.ref(resources_of(d).memory)) for d in devices]
        self._contexts.clear()
        ranks = [self._rank(*pair) for pair in zip(devices, priorities, strict=True)]
        for device, rank in zip(devices, ranks, strict=True):
            self._tenant.board(self._gpus[device.gpu]).add(resources_of(device).pacer, rank)
        if not self._is_in_job and ranks:
            first = min(ranks) - RANKS["normal"]
            self._tenant.priority = "high" if first < 0 else "low" if first > 0 else "normal"
            self._tenant.claim({})
        if devices:
            weakref.finalize(resources_of(devices[0]).card.claim, self.leave).atexit = False

    def set_limits(self, sizes: Mapping[VirtualDevice, int]) -> None:
        """Call it inside `resizing`."""
        resize, growth = object(), Counter[int]()
        for device, size in sizes.items():
            growth[device.gpu] += size - device.memory_limit_bytes
        try:
            with self._accounting:
                self._claim(self._claims | self._promised() + +growth)
                self._growths[resize] = +growth
            set_limits(sizes)
        finally:
            with self._accounting:
                self._limits.update({(d.gpu, d.name): d.memory_limit_bytes for d in sizes})
                self._growths.pop(resize, None)
                self.settle()

    def settle(self) -> None:
        """Pages that a shrink has left on the card stay claimed until they have gone."""
        with self._accounting:
            needed = Counter[int]() if self._has_left else self._promised()
            for ordinal, stats in self._peek():
                needed[ordinal] += stats["surplus_bytes"] + stats["reserved_bytes"] * self._has_left
            if self._claims - needed:
                self._claim(self._claims & needed)
            if self._has_left and not self._claims:
                self._tenant.leave()

    def resize(self, size: str) -> None:
        if not (devices := self._open_devices()):
            raise ConfigError("its Runtime is not open")
        if len({device.gpu for device in devices}) < len(devices):
            raise ConfigError(
                f"it has {counted(len(devices), 'virtual device')}, and only the program can say "
                "how to divide a limit between them, with set_memory_limits()"
            )
        with resizing(devices):
            self.set_limits({d: parse_size(size, self._gpus[d.gpu].total_bytes) for d in devices})

    def tick(self) -> None:
        if os.getpid() == self._pid:
            core.run_deferred()
            self.settle()

    def measure(self) -> dict[Gpu, Usage]:
        by_gpu = defaultdict[int, Counter[str]](Counter)
        for ordinal, stats in self._peek():
            by_gpu[ordinal].update(stats)
        usage, open_devices = {}, self._open_devices()
        for ordinal, gpu in self._gpus.items():
            sums, devices = by_gpu[ordinal], [d for d in open_devices if d.gpu == ordinal]
            usage[gpu] = Usage(
                used_bytes=sums["in_use_bytes"],
                reserved_bytes=sums["reserved_bytes"] + sums["surplus_bytes"],
                peak_bytes=sums["peak_reserved_bytes"],
                paused_ms=int(sum(_waited_s(device) for device in devices) * 1000),
                swapped_bytes=sums["swapped_bytes"],
                swap_outs=sums["swap_outs"],
            )
        return usage

    def leave(self) -> None:
        if not self._is_departing:
            self._leave_now()

    def leave_after_releases(self) -> None:
        """Keep the limits until the releases that were left running have given the memory back."""
        if self._is_departing or self._has_left:
            return
        departure = threading.Thread(target=self._depart, name="gpustream-leaving", daemon=True)
        departure.start()
        self._is_departing, _departures[departure] = True, self._driver

    def _depart(self) -> None:
        for ordinal in self._gpus:
            self._driver.wait_for_releases(ordinal)
        self._leave_now()

    def _leave_now(self) -> None:
        self._has_left = True
        self._contexts.clear()
        if not self._is_in_job:
            self._tenant.leave()
        elif os.getpid() == self._pid:
            _closed.add(self)
            # This may be a finalizer, which must not wait. The next tick then settles.
            if self._accounting.acquire(blocking=False):
                try:
                    self.settle()
                finally:
                    self._accounting.release()

    def _read_free(self, gpu: Gpu) -> int:
        context = self._driver.open_gpu(gpu.ordinal)
        if not self._devices:
            self._contexts[gpu.ordinal] = context
        return context.read_free_bytes()

    def _open_devices(self) -> list[VirtualDevice]:
        return [device for each in self._devices if (device := each()) is not None]

    def _peek(self) -> list[tuple[int, dict[str, int]]]:
        return [(gpu, memory.peek_stats()) for gpu, each in self._memories if (memory := each())]

    def _promised(self) -> Counter[int]:
        sums = sum(self._growths.values(), Counter[int]())
        for (ordinal, _), nbytes in self._limits.items():
            sums[ordinal] += nbytes
        return sums

    def _claim(self, claims: Counter[int]) -> None:
        # The caps of devices that swap may add up to more than the card, but they hold no more.
        sums = {gpu: min(claims[n], gpu.room_beside([])) for n, gpu in self._gpus.items()}
        self._tenant.claim(sums, self._read_free)
        self._claims = claims

    def _rank(self, device: VirtualDevice, written: int | str) -> int:
        """By what was written: a default that moved up beside "low" outranks no other tenant."""
        if self._is_in_job and self._tenant.priority != "normal":
            return RANKS[self._tenant.priority]
        if isinstance(written, str):
            return RANKS[written]
        if 0 > written == resources_of(device).card.description.priority_range[0]:
            return RANKS["high"]
        return max(RANKS["high"], RANKS["normal"] + written)


def _waited_s(device: VirtualDevice) -> float:
    with contextlib.suppress(ClosedError):
        return resources_of(device).pacer.waited_s
    return 0
