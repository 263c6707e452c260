"""A Runtime's part of the job that its process is in."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

from gpustream.errors import OutOfMemoryError
from gpustream.host.cards import Gpu
from gpustream.host.preload import ask
from gpustream.host.tenant import Owner, ReadFree, Tenant
from gpustream.host.terms import Terms


class Report(NamedTuple):
    """What a Runtime says of its part, all of which the page counts as held."""

    unmapped_bytes: int
    unused_bytes: int
    paused_ms: int
    swapped_bytes: int
    swap_outs: int


class JobPart(Tenant):
    """Its limits are claimed from the job's keeper, and it has no file of its own in the ledger."""

    def __init__(self, owner: Owner) -> None:
        self._reported: dict[Gpu, Report] = {}
        super().__init__("a Runtime", Terms.decode(ask("terms")).priority, owner)

    def room(self, gpu: Gpu, read_free: ReadFree) -> int:
        read_free(gpu)
        return int(ask("room", gpu.encode())) + self.limit_bytes(gpu)

    def claim(
        self, limits: Mapping[Gpu, int], read_free: ReadFree = lambda _: None, patient: bool = True
    ) -> None:
        with self._lock, contextlib.ExitStack() as undo:
            growth = {gpu: size - self.limit_bytes(gpu) for gpu, size in limits.items()}
            for gpu in (gpu for gpu in growth if growth[gpu] > 0):
                read_free(gpu)  # which makes the context that the keeper has the card read in
                ask("take", gpu.encode(), growth[gpu])
                undo.callback(ask, "give", gpu.encode(), growth[gpu])
            undo.pop_all()
            for gpu in (gpu for gpu in growth if growth[gpu] < 0):
                with contextlib.suppress(OutOfMemoryError):  # the keeper has gone
                    ask("give", gpu.encode(), -growth[gpu])
            self._limits = {**self._limits, **limits}
            self._publish()

    def _publish(self) -> None:
        self._open_ledger()  # for the boards
        for gpu, usage in self._owner.measure().items():
            limit_bytes = self.limit_bytes(gpu)
            report = Report(
                unmapped_bytes=max(0, limit_bytes - usage.reserved_bytes),
                unused_bytes=max(0, limit_bytes - usage.used_bytes),
                paused_ms=usage.paused_ms,
                swapped_bytes=usage.swapped_bytes,
                swap_outs=usage.swap_outs,
            )
            if self._reported.get(gpu) != report:
                self._reported[gpu] = report
                with contextlib.suppress(OutOfMemoryError):
                    ask("report", gpu.encode(), self.entry.id, *report)

    def _look_for_double_promises(self) -> None:
        """The keeper does."""
