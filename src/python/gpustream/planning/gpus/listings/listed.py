"""What a listing says of one GPU, and the description that follows from it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass

from gpustream._util.sizes import MIB, format_size
from gpustream._util.wording import quote
from gpustream.errors import InputError
from gpustream.planning.gpus.cards import Card, find_card, find_cut_short
from gpustream.planning.gpus.description import (
    GpuDescription,
    checked_capability,
    estimate_context_bytes,
    typical_priority_range,
)

QUERY = "`nvidia-smi --query-gpu=name,uuid,memory.total,memory.free,compute_cap --format=csv`"
_NOT_AVAILABLE = re.compile(r"\[.*\]|N/A|Insufficient Permissions|Not Supported|", re.IGNORECASE)
_MIB = re.compile(r"([0-9]{1,3}(?:[,. ][0-9]{3})|[0-9]{1,8})(?:[.,]0{1,2})?\s*(?:MiB)?", re.I)


@dataclass(frozen=True)
class Listed:
    """Sizes are in bytes, and `total` is nvidia-smi's. None is what the listing does not say."""

    name: str
    uuid: str | None = None
    total: int | None = None
    reserved: int | None = None
    used: int | None = None
    free: int | None = None
    compute_capability: str | None = None
    sm_count: int | None = None
    free_beside_context: int | None = None
    in_mig_mode: bool = False
    in_cuda_order: bool = False
    #: What the reader had to assume.
    doubts: tuple[str, ...] = ()

    def doubting(self, doubt: str) -> Listed:
        return dataclasses.replace(self, doubts=(*self.doubts, doubt))

    def card(self) -> Card | None:
        if self.name.endswith("...") and self.total:
            return find_cut_short(self.name.removesuffix("..."), self.total)
        return find_card(self.name)

    def describe(self) -> GpuDescription:
        if self.in_mig_mode:
            raise InputError(
                f"{quote(self.name)} is in MIG mode, where a process sees an instance and not the "
                "card; give the output of `nvidia-smi -L`, or the profile's name"
            )
        card = self.card()
        idle = self._known(card) if card else self._unknown()
        context = idle.total_bytes - idle.free_bytes
        total = idle.total_bytes
        if self.total is not None and self.reserved is not None:
            total = self.total - self.reserved
        for what, size in (("free", self.free), ("used", self.used)):
            if size is not None and size > (self.total or total * 1.1):
                raise InputError(
                    f"{quote(self.name)} has {format_size(size)} {what}, over its total"
                )
        free = total - (self.used or 0) if self.free is None else self.free
        beside_context = self.free_beside_context or max(free - context, 0)
        return dataclasses.replace(
            idle,
            total_bytes=max(total, free, beside_context),
            free_bytes=beside_context,
            name=idle.name if self.name.endswith("...") else self.name,
            uuid=self.uuid,
        )

    def _known(self, card: Card) -> GpuDescription:
        total = usual = card.gpu.total_bytes
        if self.total is not None:
            # Old drivers print CUDA's own total, and with ECC off a card has more than is usual.
            reserved = card.nvidia_smi_total_bytes - usual
            total = min(self.total, max(usual, self.total - reserved))
        return dataclasses.replace(
            card.gpu,
            total_bytes=total,
            free_bytes=max(total - card.context_bytes, 0),
            sm_count=self.sm_count or card.gpu.sm_count,
            compute_capability=self.compute_capability or card.gpu.compute_capability,
            priority_range_is_estimate=True,
        )

    def _unknown(self) -> GpuDescription:
        if self.total is None or self.compute_capability is None:
            cause = "is cut short" if self.name.endswith("...") else "is no built-in card"
            missing = "memory" if self.total is None else "compute capability"
            raise InputError(
                f"{quote(self.name)} {cause}, and this listing lacks its {missing}; on its host, "
                f"save `gpustream gpus --idle --json` or {QUERY}"
            )
        capability = checked_capability(self.compute_capability)
        total_mib = self.total // MIB
        # The built-in cards' drivers keep up to 3%, and under 900 MiB.
        usual = min(total_mib * 3 // 100, 900) * MIB
        total = self.total - (usual if self.reserved is None else self.reserved)
        return GpuDescription(
            total_bytes=total,
            free_bytes=max(total - estimate_context_bytes(capability), 0),
            # No listing has a whole card's SMs. Cards have about two for each GiB, up to 132.
            sm_count=self.sm_count or min(max(total_mib // 1024 * 2, 8), 132),
            compute_capability=capability,
            priority_range=typical_priority_range(capability),
            free_is_estimate=True,
            priority_range_is_estimate=True,
            sm_count_is_estimate=self.sm_count is None,
        )


def text_of(value: str | None) -> str | None:
    """None for each of nvidia-smi's ways to say that it does not know."""
    value = (value or "").strip()
    return None if _NOT_AVAILABLE.fullmatch(value) else value


def size_of(value: str | None) -> int | None:
    """Such as "15360 MiB", in bytes."""
    if (value := text_of(value)) is None:
        return None
    if not (match := _MIB.fullmatch(value)):
        raise InputError(f"{quote(value)} is not a number of MiB")
    return int(re.sub(r"\D", "", match[1])) * MIB


def in_order(numbered: Iterable[tuple[int, Listed]]) -> list[Listed]:
    """One for each index. A listing that was printed again and again gives its last state."""
    by_index: dict[int, Listed] = {}
    for index, gpu in numbered:
        earlier = by_index.get(index, gpu)
        if (earlier.name, earlier.uuid) != (gpu.name, gpu.uuid):
            raise InputError(f"two different cards are GPU {index}; keep one host to a file")
        by_index[index] = gpu
    gpus = [by_index[index] for index in sorted(by_index)]
    if gpus and max(by_index) >= len(gpus):
        listed = ", ".join(map(str, sorted(by_index)))
        doubt = f"it has only GPU {listed} of its host, and they are numbered from 0 here"
        gpus[0] = gpus[0].doubting(doubt)
    return gpus
