"""One cap for all the GPU libraries of a process under `gpustream run` or Ray.

CuPy, TensorFlow, JAX and Runtimes are each assigned a part. PyTorch cannot be asked before it
allocates, so it is told at each change how much the parts leave it.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Protocol

from gpustream._util.sizes import MIB, format_size, parse_size
from gpustream._util.wording import excerpt
from gpustream.errors import ConfigError, OutOfMemoryError
from gpustream.host.cards import Gpu
from gpustream.host.tenant import Tenant
from gpustream.host.terms import Terms

_TICKS_BETWEEN_OFFERS = 10
_log = logging.getLogger("gpustream")


class Part:
    """A user of an amount that it was assigned. This one cannot measure or change it."""

    #: Whether the process's limit can change while it runs.
    resizable = False
    #: Ends the refusal of a lower limit, if it keeps more than it uses.
    advice = ""

    def __init__(self, title: str) -> None:
        self.title = title

    def usage(self, gpu: Gpu, assigned_bytes: int) -> tuple[int, int]:
        """The bytes in use and reserved."""
        return assigned_bytes, assigned_bytes

    def shrink(self, gpu: Gpu, assigned_bytes: int) -> int:
        """Give up what it does not need, and return what it keeps."""
        return assigned_bytes

    def settle(self) -> None:
        """Called at each tick, with no lock held, to give up what it could not at once."""


class Remainder(Protocol):
    """The user of what the parts leave, which may begin to use any of `gpus` unannounced."""

    gpus: list[Gpu]

    def allow(self, gpu: Gpu, nbytes: int) -> None: ...
    def measure(self, gpu: Gpu) -> tuple[int, int]: ...
    def release_cache(self) -> None: ...


class Budget:
    """The limit applies to each GPU, and is claimed on each when that GPU is first used."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.remainder: Remainder | None = None
        self._lock = threading.Lock()  # before the tenant's; finalizers must not wait for it
        self._caps: dict[Gpu, int] = {}
        self._parts: dict[Gpu, dict[Part, int]] = {}
        self._refused: set[Gpu] = set()
        self._overdue: set[tuple[Part, Gpu]] = set()
        self._ticks = 0
        self.tenant = Tenant(terms.name, terms.priority, self)  # last: its thread calls back

    def cap(self, gpu: Gpu) -> int:
        return self._caps.get(gpu) or _cap_under(self.terms, gpu)

    def is_entered(self, gpu: Gpu) -> bool:
        return bool(self._caps.get(gpu))

    def enter(self, gpu: Gpu) -> None:
        """Be admitted to `gpu`, or raise OutOfMemoryError."""
        with self._lock:
            self._enter(gpu)

    def check(self, gpu: Gpu) -> None:
        """Raise OutOfMemoryError unless `enter` would succeed now."""
        if not self.is_entered(gpu):
            self.tenant.check({gpu: self._wanted(gpu)})

    def room(self, gpu: Gpu, part: Part | None = None, squeeze: bool = True) -> int:
        """The most that `part` could be assigned; with `squeeze`, once others drop their caches."""
        with self._lock:
            self._enter(gpu)
            if squeeze:
                self._squeeze(gpu, part)
            return max(0, self._caps[gpu] - self._held(gpu, part))

    @contextlib.contextmanager
    def assigning(self, part: Part, sizes: Mapping[Gpu, int]) -> Iterator[None]:
        """Around the step that gives `part` these amounts. Raises OutOfMemoryError before it."""
        with self._lock:
            for gpu in sizes:
                self._enter(gpu)
            before = {gpu: self._parts[gpu].get(part, 0) for gpu in sizes}
            try:
                for gpu, size in sizes.items():
                    self._set(part, gpu, max(size, before[gpu]))
                    if size > before[gpu] and not self._make_fit(gpu, part):
                        raise OutOfMemoryError(
                            f"{part.title} cannot have {format_size(size)}: "
                            f"{self._explain(gpu, part)}"
                        )
                yield
                before = dict(sizes)
            finally:
                for gpu, size in before.items():
                    self._set(part, gpu, size)

    def try_shrink(self, part: Part, gpu: Gpu) -> None:
        """Have `part` give back what it does not need, now or at the next tick."""
        if not self._lock.acquire(blocking=False):
            self._overdue.add((part, gpu))
            return
        try:
            self._shrink(part, gpu)
        finally:
            self._lock.release()

    def try_shrink_all(self, gpu: Gpu) -> None:
        for part in list(self._parts.get(gpu, ())):
            self.try_shrink(part, gpu)

    def set_remainder(self, remainder: Remainder) -> None:
        with self._lock:
            self.remainder = remainder
            for gpu in remainder.gpus:
                for part in list(self._parts.get(gpu, ())):
                    self._shrink(part, gpu)
                self._offer(gpu)

    def explain(self, gpu: Gpu) -> str:
        with self._lock:
            return self._explain(gpu, None)

    def offer(self, gpu: Gpu) -> None:
        with self._lock:
            self._offer(gpu)

    def assigned(self, gpu: Gpu, part: Part) -> int:
        return self._parts.get(gpu, {}).get(part, 0)

    def memory_info(self, gpu: Gpu, card_free_bytes: int) -> tuple[int, int]:
        """The free and total bytes of a card that is as large as the cap."""
        return max(0, min(card_free_bytes, self.cap(gpu) - self._measure(gpu)[1])), self.cap(gpu)

    def measure(self) -> dict[Gpu, tuple[int, int]]:
        self._ticks += 1
        for _ in range(len(self._overdue)):
            self.try_shrink(*self._overdue.pop())
        for part in {part for parts in list(self._parts.values()) for part in parts}:
            part.settle()
        for gpu in self.remainder.gpus if self.remainder else ():
            if gpu not in self._caps:
                self._watch_for_use(gpu)
        return {gpu: self._measure(gpu) for gpu in list(self._caps)}

    def resize(self, size: str) -> None:
        self.change_terms(self.terms._replace(memory=size))

    def change_terms(self, terms: Terms, keep_what_is_held: bool = False) -> None:
        """All GPUs' limits or none. With `keep_what_is_held`, the limit is what is still in use."""
        with self._lock:
            before = self._caps
            after = {gpu: _cap_under(terms, gpu) for gpu in before}
            for gpu in before if keep_what_is_held else ():
                self._squeeze(gpu, None)
                # Scraps, such as cuBLAS's workspace, would keep out the last of four quarters.
                held_bytes = self._held(gpu, None)
                after[gpu] = held_bytes if held_bytes > gpu.context_bytes else 0
            for gpu in [gpu for gpu in before if after[gpu] != before[gpu]]:
                if fixed := [part.title for part in self._parts[gpu] if not part.resizable]:
                    raise ConfigError(
                        f"{fixed[0]} took its limit when it started, and cannot change it"
                    )
            self.tenant.name = terms.name
            with self.tenant.changing(after):
                self._apply(before, after)
            self.terms = terms
            for gpu in self.remainder.gpus if self.remainder else ():
                self._offer(gpu)

    def _apply(self, before: dict[Gpu, int], after: dict[Gpu, int]) -> None:
        self._caps = after
        try:
            for gpu in after:
                self._offer(gpu)
                if after[gpu] and not self._make_fit(gpu, None):
                    raise ConfigError(
                        f"it holds {format_size(self._held(gpu, None))} of GPU {gpu.ordinal} even "
                        f"with its caches emptied, which is more than {format_size(after[gpu])}"
                        + "".join({part.advice for part in self._parts[gpu]})
                    )
        except BaseException:
            self._caps = before
            for gpu in before:
                self._offer(gpu)
            raise

    def _wanted(self, gpu: Gpu) -> int:
        if (cap := _cap_under(self.terms, gpu)) > 0:
            return cap
        if self.terms.memory is not None or self.terms.share > 0:
            raise OutOfMemoryError(
                f"{excerpt(self.terms.name)} has too small a share of GPU {gpu.ordinal} for "
                f"anything but its context, which takes {format_size(gpu.context_bytes)}"
            )
        raise OutOfMemoryError(
            f"{excerpt(self.terms.name)} has no share of a GPU, so it may use none. Give the task "
            "or actor num_gpus, or hide the GPUs from it with CUDA_VISIBLE_DEVICES=''."
        )

    def _enter(self, gpu: Gpu) -> None:
        if not self.is_entered(gpu):
            cap = self._wanted(gpu)
            self.tenant.claim({gpu: cap})
            self._parts.setdefault(gpu, {})
            self._caps = {**self._caps, gpu: cap}
            self._offer(gpu)

    def _watch_for_use(self, gpu: Gpu) -> None:
        assert self.remainder is not None
        with self._lock:
            if self.remainder.measure(gpu)[1] and gpu not in self._refused:
                try:
                    self._enter(gpu)
                except OutOfMemoryError as error:
                    self._refused.add(gpu)
                    self._offer(gpu)
                    _log.warning("%s It can take no more memory there.", error)
            elif self._ticks % _TICKS_BETWEEN_OFFERS == 0 and self._offer(gpu):
                self._refused.discard(gpu)

    def _offer(self, gpu: Gpu) -> int:
        """Tell the remainder what it may have: on a GPU not yet entered, what would be admitted."""
        if self.remainder is None or gpu not in self.remainder.gpus:
            return 0
        if gpu in self._caps:
            nbytes = max(0, self._caps[gpu] - sum(self._parts[gpu].values()))
        else:
            nbytes = _cap_under(self.terms, gpu)
            nbytes *= nbytes <= gpu.room_beside(self.tenant.others())
        self.remainder.allow(gpu, nbytes)
        return nbytes

    def _set(self, part: Part, gpu: Gpu, nbytes: int) -> None:
        parts = {**self._parts[gpu], part: nbytes}  # a new one, so that readers need no lock
        self._parts[gpu] = {each: size for each, size in parts.items() if size > 0}
        self._offer(gpu)

    def _shrink(self, part: Part, gpu: Gpu) -> None:
        if assigned_bytes := self.assigned(gpu, part):
            self._set(part, gpu, part.shrink(gpu, assigned_bytes))

    def _make_fit(self, gpu: Gpu, spared: Part | None) -> bool:
        """Measured after the remainder has been told, so that it cannot grow unseen."""
        if self._held(gpu, None) > self._caps[gpu]:
            self._squeeze(gpu, spared)
        return self._held(gpu, None) <= self._caps[gpu]

    def _squeeze(self, gpu: Gpu, spared: Part | None) -> None:
        for part in self._parts[gpu].keys() - {spared}:
            self._shrink(part, gpu)
        used_bytes, reserved_bytes = self._measure_remainder(gpu)
        if self.remainder is not None and reserved_bytes > used_bytes:
            self.remainder.release_cache()

    def _held(self, gpu: Gpu, but_for: Part | None) -> int:
        assigned = (size for part, size in self._parts[gpu].items() if part is not but_for)
        return sum(assigned) + self._measure_remainder(gpu)[1]

    def _measure_remainder(self, gpu: Gpu) -> tuple[int, int]:
        has_one = self.remainder is not None and gpu in self.remainder.gpus
        return self.remainder.measure(gpu) if self.remainder and has_one else (0, 0)

    def _measure(self, gpu: Gpu) -> tuple[int, int]:
        each = [part.usage(gpu, size) for part, size in self._parts.get(gpu, {}).items()]
        used, reserved = zip(self._measure_remainder(gpu), *each, strict=True)
        return sum(used), sum(reserved)

    def _explain(self, gpu: Gpu, but_for: Part | None) -> str:
        held = [(part.title, size) for part, size in self._parts[gpu].items() if part != but_for]
        held.append(("PyTorch", self._measure_remainder(gpu)[1]))
        holders = "".join(f", {title} holds {format_size(size)}" for title, size in held if size)
        limit = format_size(self._caps[gpu])
        return f"{excerpt(self.terms.name)} is limited to {limit} of GPU {gpu.ordinal}{holders}."


def _cap_under(terms: Terms, gpu: Gpu) -> int:
    if terms.memory is not None:
        return parse_size(terms.memory, gpu.total_bytes)
    return max(0, (int(terms.share * gpu.total_bytes) - gpu.context_bytes) // MIB * MIB)


_budgets: dict[int, Budget] = {}
_making = threading.Lock()


def existing_budget() -> Budget | None:
    """This process's. A forked child does not inherit its parent's."""
    return _budgets.get(os.getpid())


def the_budget() -> Budget:
    """Made at the first use of a GPU, so that until then the process may fork."""
    if (budget := existing_budget()) is None:
        with _making:
            budget = _budgets[os.getpid()] = existing_budget() or Budget(Terms.of_this_process())
    return budget
