"""A GPU as the ledger sees it, and the rule for what fits on one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpustream._util.sizes import format_size
from gpustream._util.wording import excerpt
from gpustream.host.records import Holding, Record
from gpustream.planning.gpus import estimate_context_bytes
from gpustream.runtime.core import core

if TYPE_CHECKING:
    from gpustream.planning import GpuDescription

_MOST_HOLDERS_NAMED = 8


class Gpu(NamedTuple):
    uuid: str
    #: In this process.
    ordinal: int
    total_bytes: int
    #: An estimate: what a context takes cannot be told apart from others' use of a shared card.
    context_bytes: int
    simulated: bool

    @classmethod
    def described(cls, ordinal: int, gpu: GpuDescription) -> Gpu:
        context_bytes = estimate_context_bytes(gpu.compute_capability)
        return cls(str(gpu.uuid), ordinal, gpu.total_bytes, context_bytes, gpu.simulated)

    def holding(self, limit_bytes: int, used_bytes: int, reserved_bytes: int) -> Holding:
        sizes = self.total_bytes, self.context_bytes, limit_bytes, used_bytes, reserved_bytes
        return Holding(self.uuid, *sizes, self.simulated)

    def room_beside(self, others: Sequence[Record]) -> int:
        """The largest limit that one more tenant can have."""
        promised_bytes = sum(holding.promised_bytes for _, holding in self._holders(others))
        return max(0, self.total_bytes - promised_bytes - self.context_bytes)

    def explain_refusal(self, name: str, limit_bytes: int, others: Sequence[Record]) -> str:
        holders = sorted(self._holders(others), key=lambda pair: -pair[1].limit_bytes)
        named = [
            f"{excerpt(record.name)} (id {record.id}, pid {record.pid}) has "
            f"{format_size(holding.limit_bytes)}"
            for record, holding in holders[:_MOST_HOLDERS_NAMED]
        ]
        if len(holders) > len(named):
            named.append(f"{len(holders) - len(named)} more have the rest")
        text = (
            f"{excerpt(name)} cannot have {format_size(limit_bytes)} of GPU {self.ordinal}: there "
            f"is room for {format_size(self.room_beside(others))}. The card has "
            f"{format_size(self.total_bytes)}, and each tenant's context takes "
            f"{format_size(self.context_bytes)} beside its limit."
        )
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
            estimate_context_bytes(f"{info.major}.{info.minor}"),
            info.name.endswith(" (simulated)"),
        )
        for ordinal, info in enumerate(core.load_driver().describe_gpus())
    ]
