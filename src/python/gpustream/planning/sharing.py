"""Whether the servers that one file runs at the same time fit on their cards together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from gpustream._util.sizes import MIB, format_size
from gpustream.config.notices import ReadConfig, Together
from gpustream.errors import InputError
from gpustream.planning.findings import Finding, Findings
from gpustream.planning.model import Host
from gpustream.planning.planner import host_of, plan_config
from gpustream.planning.visibility import shown_gpus


class Sharing:
    """Each server is planned on idle cards, and this adds up what they take of one host's."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._taken: dict[int, Counter[int]] = {}
        self._faults: dict[Together, dict[int, Finding]] = {}

    def findings(self, read: ReadConfig) -> list[Finding]:
        """The worst that there is to say of the cards that `read` shares."""
        found: list[Finding] = []
        for together in reversed(read.together if self._host.gpus else ()):
            if together not in self._faults:
                self._faults[together] = dict(self._overfull(together))
            faults = self._faults[together]
            found += (faults[card] for card in self._cards(read) if card in faults)
        return ([each for each in found if each.severity == "error"] or found)[:1]

    def _cards(self, read: ReadConfig) -> Counter[int]:
        """The bytes that it takes at once, by the card's index in the host."""
        if id(read) not in self._taken:
            cards = self._taken[id(read)] = Counter()
            shown = shown_gpus(host_of(read, self._host, Findings()), Findings())
            try:
                devices = plan_config(read, self._host).devices
            except InputError:  # its own result says why
                devices = ()
            # A container that asks for no GPU and sets no limit most likely runs on the CPU.
            asks_for_none = read.gpu_request and not read.gpu_request.count
            for device in devices:
                is_idle = device.grow or (asks_for_none and not _has_limit(read))
                if not is_idle and 0 <= device.gpu < len(shown):
                    cards[shown[device.gpu]] += device.memory_limit_bytes or 0
        return self._taken[id(read)]

    def _overfull(self, together: Together) -> Iterator[tuple[int, Finding]]:
        for card, gpu in enumerate(self._host.gpus or ()):
            users = [read for read in together.servers if card in self._cards(read)]
            sizes = [self._cards(read)[card] for read in users]
            if len(sizes) < 2 or sum(sizes) <= gpu.free_bytes:
                continue
            # One server with no limit makes do with what is left, if it happens to start last.
            limits = [size for size, read in zip(sizes, users, strict=True) if _has_limit(read)]
            unlimited = [read for read in users if not (_has_limit(read) or _is_open(read))]
            cannot_fit = len(unlimited) > 1 or sum(limits) > gpu.total_bytes + MIB
            is_sure = together.is_certain and cannot_fit
            message = (
                f"{len(sizes)} servers of this file {'run' if together.is_certain else 'may run'} "
                f"at once on GPU {card}. They ask for {format_size(sum(sizes))} together, and it "
                f"has {format_size(gpu.free_bytes)} free."
            )
            fix = "Give them fractions that add up to less than 1, or give each a card of its own."
            code = "gpu-shared" if is_sure else "limits-exceed-free"
            yield card, Finding(code, "error" if is_sure else "warning", "", message, fix)


def _is_open(read: ReadConfig) -> bool:
    """Whether it has flags or variables from elsewhere, such as an env_file, which may limit it."""
    return any(notice.code == "value-unknown" and notice.field for notice in read.notices)


def _has_limit(read: ReadConfig) -> bool:
    options = read.config.gpu_options
    return bool(options.per_process_gpu_memory_fraction or options.experimental.virtual_devices)
