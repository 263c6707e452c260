"""Virtual devices described in Python, without protobuf."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from gpustream._util.limits import MAX_DEVICES
from gpustream._util.sizes import absolute_size, format_size, parse_size
from gpustream._util.wording import counted, quote
from gpustream.errors import InputError
from gpustream.planning import limits, priorities
from gpustream.planning.findings import Findings
from gpustream.planning.gpus import MAX_GPUS, MAX_SM_COUNT, whole_number
from gpustream.planning.model import Host, PlannedDevice, device_name, named_index
from gpustream.planning.settings import Settings


@dataclass(frozen=True)
class Slice:
    """One virtual device.

    `memory` is bytes, text such as "8GiB" (2^30) or "8GB" (10^9), a percentage of the card's total,
    or None for what the others leave. Percentages of up to 100 in all are scaled, if need be, to
    fit an idle card. `gpu` is the CUDA ordinal. A lower `priority` is more urgent; "high" is the
    card's most urgent, "normal" is the default, and "low" is less urgent than that. `sms` asks for
    SMs of the device's own. A device that does not `grow` holds its whole limit from the start.
    `name` is its label.
    """

    memory: int | str | None = None
    _: KW_ONLY
    gpu: int = 0
    priority: int | str = 0
    sms: int | None = None
    grow: bool = False
    name: str | None = None

    def __post_init__(self) -> None:
        if self.memory is not None:
            absolute_size(self.memory)
        object.__setattr__(self, "gpu", whole_number("gpu", self.gpu, 0, MAX_GPUS - 1))
        if self.sms is not None:
            object.__setattr__(self, "sms", whole_number("sms", self.sms, 1, MAX_SM_COUNT))
        if self.priority not in priorities.WORDS:
            key = 'priority, unless "high", "normal" or "low",'
            priority = whole_number(key, self.priority, -(2**31), 2**31 - 1)
            object.__setattr__(self, "priority", priority)
        if not isinstance(self.grow, bool):
            raise InputError(f"grow must be true or false, not {quote(self.grow)}")
        if self.name is not None and not (isinstance(self.name, str) and self.name):
            raise InputError(f"name must be text that is not empty, not {quote(self.name)}")


def as_slices(config: object) -> list[Slice] | None:
    """`config` if it is Slices, or None if it is something for the config reader."""
    if isinstance(config, Slice):
        return [config]
    if not isinstance(config, list | tuple):
        return None
    if not config:
        raise InputError("the list of Slices is empty; pass None for one device a GPU")
    if len(config) > MAX_DEVICES:
        raise InputError(f"more Slices than the limit of {MAX_DEVICES:,} devices")
    for index, item in enumerate(config):
        if not isinstance(item, Slice):
            raise InputError(f"slices[{index}] is {quote(item)}, not a Slice")
    return list(config)


def plan_slices(
    slices: Sequence[Slice], host: Host, settings: Settings, findings: Findings
) -> list[PlannedDevice]:
    _check_labels(slices, findings)
    devices, sizes = [], _limits(slices, host, settings, findings)
    resolved = {}
    for ordinal in dict.fromkeys(piece.gpu for piece in slices):
        written = [piece.priority for piece in slices if piece.gpu == ordinal]
        resolved[ordinal] = iter(priorities.resolve(written, host.gpu(ordinal), findings))
    for index, (piece, limit) in enumerate(zip(slices, sizes, strict=True)):
        gpu, priority = host.gpu(piece.gpu), next(resolved[piece.gpu])
        if host.gpus is not None and gpu is None:
            message = f"There is no GPU {piece.gpu}: CUDA shows {counted(len(host.gpus), 'GPU')}."
            fix = "Count from 0, among the GPUs that CUDA_VISIBLE_DEVICES leaves."
            findings.refuse("gpu-missing", f"slices[{index}].gpu", message, fix)
        if isinstance(piece.priority, int):
            priorities.check_range(piece.priority, gpu, f"slices[{index}].priority", findings)
        devices.append(
            PlannedDevice(
                device_name(index),
                piece.name,
                piece.gpu,
                limit,
                priority,
                priority,
                piece.grow,
                piece.sms,
            )
        )
    fields = (f"slices[{index}].memory" for index in range(len(slices)))
    limits.check_fit(list(zip(devices, fields, strict=True)), host, findings, may_swap=True)
    favoured = (piece for piece in slices if piece.priority not in (0, "normal", "low"))
    for ordinal in dict.fromkeys(piece.gpu for piece in favoured):
        priorities.check_spread([d for d in devices if d.gpu == ordinal], "slices", findings)
    all_sized = all(p.memory is not None for p in slices) and not findings.has("shares-scaled")
    for name in ("allow_growth", "min_sm_count", *(["memory_reserve_mb"] if all_sized else [])):
        for setting in settings.given(name):
            message = "It has no effect on these Slices, which have their own gpu, memory and grow."
            findings.add("setting-unused", setting.origin, message, "Say it in the Slices.")
    return devices


def _check_labels(slices: Sequence[Slice], findings: Findings) -> None:
    taken: set[str] = set()
    for index, piece in enumerate(slices):
        if piece.name is None:
            continue
        if piece.name in taken or named_index(piece.name) not in (None, index):
            message = f"{quote(piece.name)} already names another device."
            findings.add("label-repeated", f"slices[{index}].name", message, "Choose another name.")
        taken.add(piece.name)


def _limits(
    slices: Sequence[Slice], host: Host, settings: Settings, findings: Findings
) -> list[int | None]:
    """Each limit in bytes. Slices with no size share what a whole-GPU device would have left."""
    sizes: list[int | None] = []
    taken: Counter[int] = Counter()
    for piece in slices:
        if piece.memory is None:
            size = None
        elif gpu := host.gpu(piece.gpu):
            size = parse_size(piece.memory, gpu.total_bytes)
        else:
            size = absolute_size(piece.memory)
        sizes.append(size)
        taken[piece.gpu] += size or 0
    sharing = Counter(piece.gpu for piece in slices if piece.memory is None)
    for ordinal in [ordinal for ordinal in taken if not sharing[ordinal]]:
        fixed = [i for i, piece in enumerate(slices) if piece.gpu == ordinal and not piece.grow]
        for index, size in _scaled(slices, fixed, host, settings, findings).items():
            sizes[index] = size
    for index, piece in enumerate(slices):
        if piece.memory is None and (gpu := host.gpu(piece.gpu)):
            whole, _ = limits.whole_gpu_limit(gpu, piece.gpu, 0, settings, findings)
            sizes[index] = max(whole - taken[piece.gpu], 0) // sharing[piece.gpu]
    return sizes


def _scaled(
    slices: Sequence[Slice],
    fixed: Sequence[int],
    host: Host,
    settings: Settings,
    findings: Findings,
) -> dict[int, int]:
    """New sizes for one GPU's `fixed` percentages, if they fit its total but not beside a context.

    Other processes do not count, so that a busy card fails loudly and shrinks nothing.
    """
    if not fixed or not (gpu := host.gpu(ordinal := slices[fixed[0]].gpu)):
        return {}
    sizes = {index: parse_size(slices[index].memory, gpu.total_bytes) for index in fixed}
    shares = {i: size for i, size in sizes.items() if absolute_size(slices[i].memory) is None}
    idle, held, asked = limits.as_if_idle(gpu), sum(sizes.values()), sum(shares.values())
    if not asked or not idle.free_bytes < held <= gpu.total_bytes:
        return {}
    room = limits.whole_gpu_limit(idle, ordinal, 0, settings, findings)[0] - (held - asked)
    if room <= 0:
        return {}
    scaled = {index: size * room // asked for index, size in shares.items()}
    scaled = {index: size - size % limits.PAGE_BYTES or size for index, size in scaled.items()}
    message = (
        f"The percentages come to {format_size(asked)} of GPU {ordinal}, more than is free beside "
        f"a context. They are scaled to {format_size(sum(scaled.values()))} in all, which leaves "
        "room for libraries."
    )
    fix = "For exact sizes, give smaller percentages or bytes."
    findings.add("shares-scaled", f"slices[{min(shares)}].memory", message, fix)
    return scaled
