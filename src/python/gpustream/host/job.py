"""A job's memory: one tenant of the ledger, for all the processes that a command starts.

On each card the job is granted what its place in the ledger covers. Up to that, its processes
count for themselves in the shared page. Only beyond it do they come here.
"""

from __future__ import annotations

import contextlib
import shlex
import threading
import time
from collections.abc import Iterable, Iterator, Sequence

from gpustream._util.sizes import MIB, format_size
from gpustream._util.wording import excerpt
from gpustream.errors import ConfigError, OutOfMemoryError
from gpustream.host.cards import Gpu
from gpustream.host.members import Member, ask_all
from gpustream.host.part import Report
from gpustream.host.records import Usage
from gpustream.host.tenant import ReadFree, Tenant
from gpustream.host.terms import PAGE_BYTES, RANKS, Terms
from gpustream.runtime.core import core

# Above its reserve a job claims this much ahead, so that not every allocation reads the ledger.
_STEP_BYTES = 256 * MIB
_STEP_KEPT_S = 5.0


class Card:
    def __init__(self, gpu: Gpu, index: int) -> None:
        self.gpu, self.index = gpu, index
        self.is_admitted = False
        self.keeps_step_until = 0.0
        # Both are replaced and never changed, so that they can be read without the lock.
        self.members: frozenset[Member] = frozenset()
        self.reports: dict[tuple[Member, str], Report] = {}

    @property
    def further_contexts_bytes(self) -> int:
        """The ledger counts one context for a tenant. The others come out of its limit there."""
        return max(len(self.members) - 1, 0) * self.gpu.context_bytes


class Job:
    def __init__(self, page: core.JobPage, terms: Terms, pid: int) -> None:
        self.terms = terms
        self.members: frozenset[Member] = frozenset()
        self._page = page
        self._cards: dict[str, Card] = {}
        self._lock = threading.RLock()  # before the tenant's
        self.tenant = Tenant(terms.name, terms.priority, self)  # last: its thread calls back
        self.tenant.pid, self.tenant.pids = pid, []
        self.tenant.on_ledger_opened = page.note_ledger_opened

    def card(self, gpu: Gpu) -> Card:
        """This claims nothing."""
        with self._lock:
            if gpu.uuid not in self._cards:
                if len(self._cards) == self._page.CARDS:
                    raise OutOfMemoryError(f"a job can use at most {self._page.CARDS} GPUs")
                card = Card(gpu, len(self._cards))
                self._cards = {**self._cards, gpu.uuid: card}
                self._grant(card)
                if self.terms.priority == "high":
                    self.tenant.board(gpu).enrol(RANKS["high"])
                self._look_for_urgent_tenants()
            return self._cards[gpu.uuid]

    @contextlib.contextmanager
    def joining(self) -> Iterator[int]:
        """Gives a free place in the page, for the Member that is added to `members` meanwhile."""
        with self._lock:
            free = set(range(self._page.PLACES)) - {member.place for member in self.members}
            if not free:
                raise OutOfMemoryError(f"at most {self._page.PLACES} processes of a job use GPUs")
            self._page.clear_place(min(free))
            yield min(free)

    def part_with(self, member: Member) -> None:
        """Its process has ended, or has become another program, so its memory is free."""
        with self._lock:
            self._page.clear_place(member.place)
            self.members -= {member}
            for card in self._cards.values():
                card.reports = {key: it for key, it in card.reports.items() if key[0] != member}
                self._set_members(card, card.members - {member})
                self._trim(card)

    def take(self, member: Member, card: Card, nbytes: int) -> None:
        """Count `nbytes` more for `member`, or raise OutOfMemoryError and leave all as it was."""
        try:
            return self._take(member, card, nbytes)
        except OutOfMemoryError:
            if nbytes > self._cap(card) or not self._page.held_bytes(card.index):
                raise
        ask_all(card.members, "empty")
        return self._take(member, card, nbytes)

    def give(self, member: Member, card: Card, nbytes: int) -> None:
        self._page.subtract(card.index, member.place, nbytes)

    def note_report(self, member: Member, card: Card, runtime_id: str, report: Report) -> None:
        with self._lock:
            card.reports = {**card.reports, (member, runtime_id): report}

    def room(self, member: Member, card: Card) -> int:
        """How much more the job could hold now."""
        most_bytes = self._cap(card)
        if self._reserve(card) < most_bytes:
            room_bytes = self.tenant.room(card.gpu, _reader([member]))
            most_bytes = min(most_bytes, room_bytes - card.further_contexts_bytes)
        return max(0, most_bytes - self._page.held_bytes(card.index))

    def admit(self, cards: Sequence[Card], read_free: ReadFree) -> None:
        """Claim the reserves before any process asks."""
        with self._lock:
            self.tenant.claim(self.reserves(cards), read_free, patient=False)
            for card in cards:
                card.is_admitted = True
                self._grant(card)

    def reserves(self, cards: Sequence[Card]) -> dict[Gpu, int]:
        return {card.gpu: max(self._reserve(card), PAGE_BYTES) for card in cards}

    def withdraw(self) -> None:
        """Give up all promises. A process that comes later is admitted anew."""
        with self._lock:
            for card in self._cards.values() if not self.members else ():
                card.is_admitted = False
                self._trim(card)

    def change_terms(self, terms: Terms) -> None:
        """On all cards or none. Raises an Error that says why not."""
        cards = [card for card in self._cards.values() if card.is_admitted]
        if any(self._page.held_bytes(card.index) > _cap_of(terms, card) for card in cards):
            ask_all(self.members, "empty")
        with self._lock:
            before, self.terms = self.terms, terms
            try:
                self.tenant.name = terms.name
                for card in cards:
                    self._grant(card)  # first, so that it cannot grow unseen
                    self._refuse_cap_below_use(card)
                needs = {card.gpu: self._needed(card) for card in cards}
                raised = {gpu: n for gpu, n in needs.items() if n > self.tenant.limit_bytes(gpu)}
                self.tenant.claim(raised, _reader(self.members))
            except BaseException:
                self.terms, self.tenant.name = before, before.name
                raise
            finally:
                for card in self._cards.values():
                    self._trim(card)

    def resize(self, size: str) -> None:
        self.change_terms(self.terms._replace(memory=size))

    def tick(self) -> None:
        self._look_for_urgent_tenants()
        # A request may be waiting with the lock held, and the record must stay current meanwhile.
        if self._lock.acquire(blocking=False):
            try:
                for card in self._cards.values():
                    self._trim(card, _STEP_BYTES if time.monotonic() < card.keeps_step_until else 0)
            finally:
                self._lock.release()

    def measure(self) -> dict[Gpu, Usage]:
        return {card.gpu: self._measure(card) for card in self._cards.values()}

    def describe_limit(self, card: Card | None = None) -> str:
        cards = [card] if card else [each for each in self._cards.values() if each.is_admitted]
        limits = [f"{format_size(self._cap(each))} of GPU {each.gpu.ordinal}" for each in cards]
        if not limits or not self.terms.has_cap:
            return ""
        command = f"gpustream limit {shlex.quote(self.terms.name)} SIZE"
        return f"{excerpt(self.terms.name)} is limited to {' and '.join(limits)} (`{command}`)."

    def _take(self, member: Member, card: Card, nbytes: int) -> None:
        with self._lock:
            members = card.members
            self._set_members(card, members | {member})
            try:
                while not (card.is_admitted and self._try_add(member, card, nbytes)):
                    self._claim_for(member, card, nbytes)
            except OutOfMemoryError:
                self._set_members(card, members)
                raise

    def _try_add(self, member: Member, card: Card, nbytes: int) -> bool:
        return nbytes <= self._cap(card) and self._page.try_add(card.index, member.place, nbytes)

    def _claim_for(self, member: Member, card: Card, nbytes: int) -> None:
        cap_bytes, held_bytes = self._cap(card), self._page.held_bytes(card.index)
        if held_bytes + nbytes > cap_bytes or cap_bytes < PAGE_BYTES:
            raise OutOfMemoryError(self._explain_refusal(card, held_bytes, nbytes))
        least_bytes = self._needed(card, nbytes)
        ahead_bytes = min(least_bytes + _STEP_BYTES, cap_bytes + card.further_contexts_bytes)
        if least_bytes > self.tenant.limit_bytes(card.gpu):
            try:
                wanted_bytes = ahead_bytes if least_bytes > self._reserve(card) else least_bytes
                self.tenant.claim({card.gpu: wanted_bytes}, _reader([member]), patient=False)
            except OutOfMemoryError:
                self.tenant.claim({card.gpu: least_bytes}, _reader([member]))
            card.keeps_step_until = time.monotonic() + _STEP_KEPT_S
        card.is_admitted = True
        self._grant(card)

    def _needed(self, card: Card, more_bytes: int = 0) -> int:
        """The limit that the job must have in the ledger."""
        held_bytes = self._page.held_bytes(card.index) + more_bytes
        if self._cap(card) == 0:
            # Between Ray's tasks, scraps like cuBLAS's workspace must not keep out a quarter.
            return held_bytes if held_bytes > card.gpu.context_bytes else 0
        return max(self._reserve(card), held_bytes + card.further_contexts_bytes, PAGE_BYTES)

    def _trim(self, card: Card, spare_bytes: int = 0) -> None:
        """Give back what was claimed above the reserve and is no longer held."""

        def count_needed() -> int:
            return self._needed(card, spare_bytes) if card.is_admitted else 0

        limit_bytes = self.tenant.limit_bytes(card.gpu)
        if (needed_bytes := count_needed()) < limit_bytes:
            self._grant(card, needed_bytes)  # first, so that it cannot grow unseen
            needed_bytes = max(needed_bytes, count_needed())
            self.tenant.claim({card.gpu: min(needed_bytes, limit_bytes)})
        self._grant(card)

    def _grant(self, card: Card, limit_bytes: int | None = None) -> None:
        if limit_bytes is None:
            limit_bytes = self.tenant.limit_bytes(card.gpu)
        cap_bytes = self._cap(card)
        granted_bytes = min(cap_bytes, max(0, limit_bytes - card.further_contexts_bytes))
        self._page.grant(card.index, cap_bytes, granted_bytes)

    def _set_members(self, card: Card, members: frozenset[Member]) -> None:
        card.members = members
        everywhere = {member.pid for each in self._cards.values() for member in each.members}
        self.tenant.pids = sorted(everywhere)
        self._grant(card)

    def _cap(self, card: Card) -> int:
        return _cap_of(self.terms, card)

    def _reserve(self, card: Card) -> int:
        return self.terms.reserve_bytes(card.gpu.total_bytes, card.gpu.context_bytes)

    def _look_for_urgent_tenants(self) -> None:
        if self.terms.priority == "low":
            boards = {card.index: self.tenant.board(card.gpu) for card in self._cards.values()}
            contested = [i for i, board in boards.items() if board.has_member_above(RANKS["low"])]
            self._page.set_contested(sum(1 << index for index in contested))

    def _measure(self, card: Card) -> Usage:
        held_bytes = self._page.held_bytes(card.index)
        runtimes = Report(
            *map(sum, zip(Report(0, 0, 0, 0, 0), *card.reports.values(), strict=True))
        )
        return Usage(
            used_bytes=max(0, held_bytes - runtimes.unused_bytes),
            reserved_bytes=max(0, held_bytes - runtimes.unmapped_bytes),
            cap_bytes=self._cap(card),
            reserve_bytes=self._reserve(card),
            processes=len(card.members),
            peak_bytes=self._page.peak_bytes(card.index),
            paused_ms=self._page.paused_ns(card.index) // 10**6 + runtimes.paused_ms,
            swapped_bytes=runtimes.swapped_bytes,
            swap_outs=runtimes.swap_outs,
        )

    def _refuse_cap_below_use(self, card: Card) -> None:
        cap_bytes, held_bytes = self._cap(card), self._page.held_bytes(card.index)
        if self.terms.memory is None and self.terms.share == 0:
            return
        if cap_bytes < PAGE_BYTES:
            raise ConfigError(self._explain_refusal(card, held_bytes, 0))
        if held_bytes > cap_bytes:
            raise ConfigError(
                f"it holds {format_size(held_bytes)} of GPU {card.gpu.ordinal} even with its "
                f"caches emptied, which is more than {format_size(cap_bytes)}.{_advice(card)}"
            )

    def _explain_refusal(self, card: Card, held_bytes: int, nbytes: int) -> str:
        name, gpu = excerpt(self.terms.name), card.gpu
        if self.terms.memory is None and self.terms.share == 0:
            return (
                "this Ray worker has no share of a GPU, so it may use none. Give the task or actor "
                "num_gpus, or hide the GPUs from it with CUDA_VISIBLE_DEVICES=''."
            )
        if self._cap(card) < PAGE_BYTES:
            return (
                f"{name} has too small a share of GPU {gpu.ordinal} for anything but its context, "
                f"which takes {format_size(gpu.context_bytes)}."
            )
        limit = self.describe_limit(card) or f"{name} has no more than GPU {gpu.ordinal}."
        processes = f" in {len(card.members)} processes" if len(card.members) > 1 else ""
        if nbytes == 0:  # a pool or a graph has taken more, and gives it back when it hears this
            return f"{limit} It would hold {format_size(held_bytes)}{processes}."
        return (
            f"{limit} It holds {format_size(held_bytes)}{processes}, and cannot have "
            f"{format_size(nbytes)} more.{_advice(card)}"
        )


def _cap_of(terms: Terms, card: Card) -> int:
    return terms.cap_bytes(card.gpu.total_bytes, card.gpu.context_bytes)


def _advice(card: Card) -> str:
    if not any(report.unused_bytes for report in card.reports.values()):
        return ""
    return (
        " A Runtime holds its devices' whole limits, used or not, until the program lowers them "
        "with set_memory_limits()."
    )


def _reader(members: Iterable[Member]) -> ReadFree:
    """The keeper has no context, so it has the card read by processes that have one."""

    def read_free(gpu: Gpu) -> int | None:
        return min(map(int, ask_all(members, f"free {gpu.uuid}")), default=None)

    return read_free
