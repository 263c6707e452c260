"""Being a tenant: admission, a record that stays current, and answers to `gpustream limit`.

A tenant that exits leaves the ledger a moment before the driver has its memory back, so a card
that is promised to the last MiB can still run out.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from gpustream._util.sizes import format_size
from gpustream._util.wording import counted, excerpt, visible
from gpustream.errors import Error, OutOfMemoryError
from gpustream.host.cards import Gpu
from gpustream.host.entry import Entry
from gpustream.host.ledger import PATIENCE_S, Ledger
from gpustream.host.ledger_path import ledger_path
from gpustream.host.records import Record, Usage
from gpustream.runtime.core import core

#: Gives a card's free bytes, or None if they cannot be read now.
ReadFree = Callable[[Gpu], "int | None"]

TICK_S = 0.1
_READINGS = 8
_log = logging.getLogger("gpustream")


class _MayPassError(OutOfMemoryError):
    """A refusal whose cause may be gone in a moment."""


class HeldOutsideError(_MayPassError):
    """There would be room, but for what processes outside the ledger hold."""


class Owner(Protocol):
    """What enforces a tenant's limits."""

    def measure(self) -> Mapping[Gpu, Usage]:
        """It is called with the tenant's lock held, and must not wait."""

    def tick(self) -> None:
        """The tenant's thread calls this ten times a second, with no lock held."""

    def resize(self, size: str) -> None:
        """Take on a new limit, or raise an Error that says why not. No lock is held."""


class Tenant:
    """One row of `top` for each GPU on which it has a limit.

    The owner enforces the limits, so a ledger that cannot be used costs a warning and no cap.
    """

    def __init__(self, name: str, priority: str, owner: Owner) -> None:
        self.name, self.priority = name, priority
        #: The process that stands for the tenant, and those that use a GPU.
        self.pid = os.getpid()
        self.pids: Sequence[int] = [self.pid]
        #: Called when the folder has been opened, and again if it has been replaced.
        self.on_ledger_opened: Callable[[], None] = lambda: None
        self._owner = owner
        self._own_pid, self._path = os.getpid(), ledger_path()
        self._lock = threading.RLock()  # reentrant: a finalizer may leave() under it
        self._limits: dict[Gpu, int] = {}
        self._known_outside_bytes: dict[Gpu, int] = {}
        self._queued_ms = 0
        self._awaited: Sequence[Gpu] = ()
        self._folder_changed_ns = self._looks_left = 0
        self._answer = "", ""
        self._ledger: Ledger | None = None
        self.entry = Entry()
        self._boards: dict[Gpu, core.UrgencyBoard] = {}
        self._warned = False
        self._left = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="gpustream-tenant", daemon=True)
        self._thread.start()
        atexit.register(self._leave_at_exit)

    def limit_bytes(self, gpu: Gpu) -> int:
        return self._limits.get(gpu, 0)

    def room(self, gpu: Gpu, read_free: ReadFree) -> int:
        """The largest limit that it could have now."""
        outside_bytes = gpu.total_bytes
        # What a tenant has just allocated looks like an outsider's, so a rise is read again.
        for _ in range(_READINGS):
            others = self.others()
            reading = gpu.room_beside(others) and self._outside_bytes(gpu, others, read_free)
            outside_bytes = min(outside_bytes, reading)
            if outside_bytes <= self._known_outside_bytes.get(gpu, 0):
                break
            time.sleep(TICK_S / 2)
        self._known_outside_bytes[gpu] = outside_bytes
        return max(gpu.room_beside(others, outside_bytes), self.limit_bytes(gpu))

    def claim(
        self, limits: Mapping[Gpu, int], read_free: ReadFree = lambda _: None, patient: bool = True
    ) -> None:
        """Set these GPUs' limits, all or none; 0 gives one up. Raises OutOfMemoryError.

        What a tenant has just allocated looks like an outsider's for a moment, and a job stays
        listed for a moment after its end. With patience it waits for those to pass.
        """
        deadline = time.monotonic() + PATIENCE_S * patient
        while True:
            try:
                return self._claim_now(limits, read_free)
            except _MayPassError as error:
                if time.monotonic() >= deadline:
                    raise OutOfMemoryError(*error.args) if patient else error from None
            time.sleep(TICK_S)

    @contextlib.contextmanager
    def queueing(self, gpus: Sequence[Gpu], since_ms: int) -> Iterator[Callable[[], list[Record]]]:
        """Shows that it waits for these GPUs. It gives a function for those that are ahead."""

        def ahead() -> list[Record]:
            return [
                other
                for other in self.others()
                if other.queued_ms
                and (other.queued_ms, other.id) < (since_ms, self.entry.id)
                and {held.gpu for held in other.holdings} & {gpu.uuid for gpu in gpus}
            ]

        self._set_queue(gpus, since_ms)
        try:
            yield ahead
        finally:
            self._set_queue((), 0)

    @contextlib.contextmanager
    def sharing_entry(self) -> Iterator[list[int]]:
        """The descriptor of its file, if it has one. Whoever has a copy keeps the tenant listed."""
        with self._lock:
            yield self.entry.descriptors()

    def others(self, patient: bool = False) -> list[Record]:
        """With patience it sweeps, and gives tenants whose files are damaged time for repairs."""
        deadline = time.monotonic() + PATIENCE_S * patient
        with self._lock, self._surviving():
            if (ledger := self._open_ledger()) is None:
                return []
            if patient:
                ledger.sweep()
            while True:
                records, unreadable = ledger.read()
                unreadable = [each for each in unreadable if each != self.entry.id]
                if not unreadable or time.monotonic() >= deadline:
                    break
                time.sleep(TICK_S / 4)
            if unreadable and patient:
                _log.warning(
                    "the ledger %s has %s that cannot be read, and whose memory is not counted",
                    visible(self._path),
                    counted(len(unreadable), "live tenant"),
                )
            return [record for record in records if record.id != self.entry.id]
        return []

    def board(self, gpu: Gpu) -> core.UrgencyBoard:
        """Where the tenants of `gpu` show their urgent sections."""
        with self._lock:
            if gpu not in self._boards:
                ledger = self._open_ledger()
                self._boards[gpu] = core.UrgencyBoard(gpu.board_number)
                if ledger is not None:
                    with self._surviving():
                        self._boards[gpu].move_to(ledger.fileno())
            return self._boards[gpu]

    def leave(self) -> None:
        """A second call does nothing, and neither does one in a forked child."""
        if os.getpid() != self._own_pid or self._left.is_set():
            return
        self._left.set()
        atexit.unregister(self._leave_at_exit)
        with self._lock:
            for board in self._boards.values():
                board.close()
            if (ledger := self._ledger) is not None:
                self._ledger = None
                self.entry.remove(ledger)
                ledger.close()

    def _claim_now(self, limits: Mapping[Gpu, int], read_free: ReadFree) -> None:
        with self._lock:
            before = self._limits
            raised = {gpu: size for gpu, size in limits.items() if size > before.get(gpu, 0)}
            after = {gpu: size for gpu, size in {**before, **limits}.items() if size > 0}
            ledger = self._open_ledger() if raised else None
            with ledger.turn() if ledger else contextlib.nullcontext():
                self._check(raised, read_free)
                try:
                    self._limits = after
                    self._publish()
                    # Of two that ask at once, at least one sees the other here. So the sum holds
                    # even if the turn was not waited for.
                    self._check(raised, None)
                except BaseException:
                    self._limits = before
                    self._publish()
                    raise

    def _check(self, limits: Mapping[Gpu, int], read_free: ReadFree | None) -> None:
        others = self.others(patient=read_free is not None) if limits else []
        for gpu, size in limits.items():
            if size > gpu.room_beside(others):
                is_leaving = any(not Path(f"/proc/{other.pid}").exists() for other in others)
                kind = _MayPassError if is_leaving else OutOfMemoryError
                raise kind(gpu.explain_refusal(self.name, size, others))
        # Only now, since reading may take a context, for which a full card has no room.
        for gpu, size in limits.items():
            outside_bytes = self._outside_bytes(gpu, others, read_free) if read_free else 0
            if size > gpu.room_beside(others, outside_bytes):
                raise HeldOutsideError(gpu.explain_refusal(self.name, size, others, outside_bytes))

    def _outside_bytes(self, gpu: Gpu, others: Sequence[Record], read_free: ReadFree) -> int:
        if (free_bytes := read_free(gpu)) is None:
            return 0
        return gpu.outside_bytes(free_bytes, self._owner.measure().get(gpu, Usage()), others)

    def _set_queue(self, gpus: Sequence[Gpu], since_ms: int) -> None:
        with self._lock:
            self._awaited, self._queued_ms = gpus, since_ms
            self._publish()

    def _leave_at_exit(self) -> None:
        if os.getpid() == self._own_pid:
            self._left.set()
            self._thread.join(PATIENCE_S)  # it must not be inside a library as that shuts down
            self._left.clear()
            self.leave()

    def _open_ledger(self) -> Ledger | None:
        if self._left.is_set():
            return None
        if self._ledger is None or not self._ledger.is_in_place():
            with self._surviving():
                self._ledger = ledger = Ledger(self._path, create=True)
                for board in self._boards.values():
                    board.move_to(ledger.fileno())
                self.on_ledger_opened()
        return self._ledger

    def _publish(self) -> None:
        if (ledger := self._open_ledger()) is None:
            return
        usage = self._owner.measure()
        holdings = [
            gpu.holding(size, usage.get(gpu, Usage())) for gpu, size in self._limits.items()
        ]
        for gpu in self._awaited if not holdings else ():
            holdings.append(dataclasses.replace(gpu.holding(0, usage[gpu]), context_bytes=0))
        fields = self.name, self.pid, self.priority, *self._answer, tuple(holdings)
        record = Record("", *fields, tuple(self.pids), self._queued_ms)
        with self._surviving():
            if holdings:
                self.entry.write(ledger, record)
            else:
                self.entry.remove(ledger)

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._warned:
                self._warned = True
                _log.warning(
                    "%s keeps its cap, but other tenants cannot see it: the ledger %s cannot be "
                    "used (%s). GPUSTREAM_LEDGER names another folder.",
                    excerpt(self.name),
                    visible(self._path),
                    error.strerror,
                )

    def _watch(self) -> None:
        failed = False
        while not self._left.wait(TICK_S):
            try:
                self._answer_request()
                self._owner.tick()
            except Exception:  # the record must outlast a library's or the driver's failure
                if not failed and not self._left.is_set():
                    _log.warning("%s cannot report its memory", excerpt(self.name), exc_info=True)
                failed = True
            with self._lock:
                if self._limits or self._awaited:
                    self._publish()
                    self._look_for_double_promises()

    def _look_for_double_promises(self) -> None:
        """They come about when a tenant was missing from the folder, and writes its file again."""
        with self._surviving():
            changed_ns = os.fstat(self._ledger.fileno()).st_mtime_ns if self._ledger else 0
            if changed_ns != self._folder_changed_ns:
                self._folder_changed_ns, self._looks_left = changed_ns, 3
        if not self._looks_left:
            return
        others = self.others()
        crowded = [gpu for gpu, size in self._limits.items() if size > gpu.room_beside(others)]
        # One that is about to be refused is listed for an instant, so it takes several looks.
        self._looks_left = self._looks_left - 1 if crowded else 0
        for gpu in crowded if self._looks_left == 0 else ():
            promised_bytes = gpu.promised_bytes(others) + self._limits[gpu] + gpu.context_bytes
            _log.warning(
                "GPU %d has %s, and %s of it is promised to tenants, as after the ledger was "
                "removed. %s may run out of memory below its limit: see `gpustream top`.",
                *(gpu.ordinal, format_size(gpu.total_bytes), format_size(promised_bytes)),
                excerpt(self.name),
            )

    def _answer_request(self) -> None:
        request = None
        with self._lock, self._surviving():
            request = self.entry.read_request()
        if request is None or request.token == self._answer[0]:
            return
        try:
            self._owner.resize(request.size)
        except (Error, RuntimeError) as error:  # the second is a library's
            self._answer = request.token, str(error) or type(error).__name__
        else:
            self._answer = request.token, ""
