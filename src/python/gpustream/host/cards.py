"""A GPU as the ledger sees it, and the rule for what fits on one."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpustream._util.sizes import format_size
from gpustream._util.wording import excerpt
from gpustream.host.records import Holding, Record, Usage
from gpustream.planning.gpus import estimate_context_bytes
from gpustream.runtime.core import core

if TYPE_CHECKING:
    from gpustream.planning import GpuDescription

_MOST_HOLDERS_NAMED = 8


class Gpu(NamedTuple):
    uuid: str
    #: In the process that named it.
    ordinal: int
    total_bytes: int
    compute_capability: str
    simulated: bool

    @classmethod
    def described(cls, ordinal: int, gpu: GpuDescription) -> Gpu:
        return cls(str(gpu.uuid), ordinal, gpu.total_bytes, gpu.compute_capability, gpu.simulated)

    @classmethod
    def decode(cls, words: Sequence[str]) -> Gpu:
        uuid, ordinal, total_bytes, compute_capability, simulated = words
        return cls(uuid, int(ordinal), int(total_bytes), compute_capability, simulated == "1")

    def encode(self) -> str:
        """As a job's processes write it to their keeper."""
        return " ".join(map(str, [*self[:-1], int(self.simulated)]))

    @property
    def context_bytes(self) -> int:
        """An estimate: what a context takes cannot be told apart from others' use of a card."""
        return estimate_context_bytes(self.compute_capability)

    @property
    def board_number(self) -> int:
        return zlib.crc32(self.uuid.encode())

    def holding(self, limit_bytes: int, usage: Usage) -> Holding:
        sizes = self.total_bytes, self.context_bytes, limit_bytes
        return Holding(self.uuid, *sizes, self.simulated, **vars(usage))

    def promised_bytes(self, records: Sequence[Record]) -> int:
        return sum(holding.promised_bytes for _, holding in self._holders(records))

    def room_beside(self, others: Sequence[Record], outside_bytes: int = 0) -> int:
        """The largest limit that one more tenant can have."""
        taken_bytes = self.promised_bytes(others) + outside_bytes + self.context_bytes
        return max(0, self.total_bytes - taken_bytes)

    def outside_bytes(self, free_bytes: int, own: Usage, others: Sequence[Record]) -> int:
        """What processes that are no tenants hold: the use that the ledger does not explain."""
        holdings = [holding for _, holding in self._holders(others)]
        processes = max(own.processes, 1) + sum(each.processes for each in holdings)
        held_bytes = own.reserved_bytes + sum(each.reserved_bytes for each in holdings)
        contexts_bytes = processes * self.context_bytes
        unexplained_bytes = self.total_bytes - free_bytes - held_bytes - contexts_bytes
        # Libraries' kernels can double a context, and that must not keep out a fourth quarter.
        return unexplained_bytes if unexplained_bytes > contexts_bytes else 0

    def explain_refusal(
        self, name: str, limit_bytes: int, others: Sequence[Record], outside_bytes: int = 0
    ) -> str:
        holders = [pair for pair in self._holders(others) if pair[1].limit_bytes]
        holders.sort(key=lambda pair: -pair[1].limit_bytes)
        named = [
            f"{excerpt(record.name)} (id {record.id}, pid {record.pid}) has "
            f"{format_size(holding.limit_bytes)}"
            for record, holding in holders[:_MOST_HOLDERS_NAMED]
        ]
        if len(holders) > len(named):
            named.append(f"{len(holders) - len(named)} more have the rest")
        text = (
            f"{excerpt(name)} cannot have {format_size(limit_bytes)} of GPU {self.ordinal}: there "
            f"is room for {format_size(self.room_beside(others, outside_bytes))}. The card has "
            f"{format_size(self.total_bytes)}, and each process's context takes "
            f"{format_size(self.context_bytes)} beside its limit."
        )
        if outside_bytes:
            text += f" Processes outside the ledger hold {format_size(outside_bytes)}."
        if not named:
            return text
        return f"{text} {'; '.join(named)}. Ask for less, or lower one with `gpustream limit`."

    def _holders(self, records: Sequence[Record]) -> list[tuple[Record, Holding]]:
        return [(each, held) for each in records for held in each.holdings if held.gpu == self.uuid]


def drivers_gpus() -> list[Gpu]:
    """What libraries see, whatever GPUSTREAM_SIMULATE says. It makes no context."""
    return [
        Gpu(
            f"GPU-{info.uuid}",
            ordinal,
            info.total_bytes,
            f"{info.major}.{info.minor}",
            info.name.endswith(" (simulated)"),
        )
        for ordinal, info in enumerate(core.load_driver().describe_gpus())
    ]
