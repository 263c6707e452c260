"""The arms: which priorities and SMs the urgent and the background device have in each."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpustream.bench.report import LeftOut, Note
from gpustream.errors import ConfigError, ConflictError, DriverError
from gpustream.runtime.claims import device_title
from gpustream.runtime.device import VirtualDevice, detach, resources_of

if TYPE_CHECKING:
    from gpustream._core import Context
    from gpustream.runtime.resources import Resources
    from gpustream.runtime.runtime import Runtime

NAMES = ("alone", "equal", "priority", "inverted", "paced", "partition")
#: How much of the card a built-in request fills, and so how much the partition arm sets aside.
REQUEST_SHARE = 0.2


class ArmDevice(VirtualDevice):
    """A device as one arm has it: its own memory and cap, with the arm's priority and SMs."""

    def __init__(self, resources: Resources, original: VirtualDevice, paced: bool) -> None:
        super().__init__(resources)
        self._original, self._paced = original, paced

    @property
    def memory_limit_bytes(self) -> int:
        """That of the device whose memory it has."""
        return self._original.memory_limit_bytes

    def pace(self, depth: int = 2, max_wait_s: float = 0.1) -> float:
        """As on any device in the paced arm, and nothing in the others."""
        return super().pace(depth, max_wait_s) if self._paced else 0.0


@dataclass(frozen=True, eq=False)
class Arm:
    """Either device is None if it runs nothing."""

    name: str
    urgent: ArmDevice | None
    background: ArmDevice | None
    paced: bool = False

    @property
    def devices(self) -> list[ArmDevice]:
        return [device for device in (self.urgent, self.background) if device]


class Arms:
    """The arms for a Runtime's most and least urgent devices on one GPU.

    Arms share streams where they can, so that each stream has a hardware queue to itself.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.notes: list[Note] = []
        self.left_out: list[LeftOut] = []
        self._neighbours = self._choose_gpu(runtime)
        self.urgent = min(self._neighbours, key=lambda device: device.priority)
        self.background = max(reversed(self._neighbours), key=lambda device: device.priority)
        self.urgent.synchronize()  # which also refuses a closed Runtime
        self.background.synchronize()
        self.gpu = resources_of(self.urgent).card.context
        self._derived: list[Resources] = []
        self._devices: list[ArmDevice] = []

    def open(self, levels: bool) -> tuple[list[Arm], list[Arm]]:
        """The background alone and the usual arms; and if asked, an arm for each priority level."""
        greatest, least = self.gpu.priority_range
        high, low = self.urgent.priority, self.background.priority
        if self.urgent is self.background:
            high, low = greatest, least
            self._note("one-device", f"The one device plays both parts, at {high} and {low}.")
        behind = self._streams(self.background, self.gpu, low)
        ahead = self._streams(self.urgent, self.gpu, high)
        beside = ahead if high == low else self._streams(self.urgent, self.gpu, low, new=True)
        if ahead is behind:  # one device, on a card with one priority
            ahead = beside = self._streams(self.urgent, self.gpu, low, new=True)
        arms = [
            self._arm("background", None, behind),
            self._arm("alone", ahead, None),
            self._arm("equal", beside, behind),
            self._arm("priority", ahead, behind),
        ]
        if high == low:
            arms += self._instead_of_priorities(low, behind, levels)
        else:
            above = self._streams(self.background, self.gpu, high, new=True)
            arms.append(self._arm("inverted", beside, above))
            arms.append(self._arm("paced", ahead, behind, paced=True))
        arms += self._partition(high, low)
        return arms, [self._level(level, low) for level in range(greatest, least + 1) if levels]

    def close(self) -> None:
        for device in self._devices:
            detach(device)
        for resources in self._derived:
            resources.streams.close()
        self._devices.clear()
        self._derived.clear()

    def _choose_gpu(self, runtime: Runtime) -> list[VirtualDevice]:
        by_gpu: dict[int, list[VirtualDevice]] = {}
        for device in runtime.devices:
            by_gpu.setdefault(device.gpu, []).append(device)
        if not by_gpu:
            raise ConfigError("the config gives no GPU device, so there is nothing to measure")
        chosen = max(
            by_gpu.values(),
            key=lambda devices: (len({d.priority for d in devices}) > 1, len(devices) > 1),
        )
        if len(by_gpu) > 1:
            self._note("one-gpu", f"Devices compete within a GPU; this is GPU {chosen[0].gpu}.")
        if len(chosen) > 2:
            message = f"Of {len(chosen)} devices, only the most and the least urgent run work."
            self._note("idle-devices", message)
        return chosen

    def _instead_of_priorities(self, priority: int, behind: Resources, levels: bool) -> list[Arm]:
        reason = f"both devices have priority {priority}"
        self.left_out += [LeftOut(name, None, reason) for name in ("inverted", "paced")]
        greatest = self.gpu.priority_range[0]
        hint = f" level{greatest} is what the most urgent priority would give." * (
            greatest < priority
        )
        self._note("equal-priorities", f"The priority arm is the equal arm: {reason}.{hint}")
        if levels or not hint:
            return []
        ahead = self._streams(self.urgent, self.gpu, greatest)
        return [self._arm(f"level{greatest}", ahead, behind)]

    def _partition(self, high: int, low: int) -> list[Arm]:
        try:
            own, rest = self._partitions()
            ahead = self._streams(self.urgent, own, high)
            behind = self._streams(self.background, rest, low)
        except (ConfigError, ConflictError, DriverError) as error:
            reason = str(error).removesuffix(" Upgrade it, or leave out sms.").rstrip(".")
            self.left_out.append(LeftOut("partition", None, reason))
            return []
        return [self._arm("partition", ahead, behind)]

    def _partitions(self) -> list[Context]:
        if not any(resources_of(device).planned.sms for device in self._neighbours):
            return self.gpu.partition([math.ceil(self.gpu.sm_count * REQUEST_SHARE), 0])
        message = "Only the partition arm uses the given SM counts; the others have the whole card."
        self._note("own-partitions", message)
        contexts = [resources_of(self.urgent).context, resources_of(self.background).context]
        if contexts[0] is contexts[1]:
            title = device_title(resources_of(self.urgent).planned)
            raise ConfigError(f"{title} has no SMs that the background lacks")
        return contexts

    def _level(self, level: int, low: int) -> Arm:
        # These outnumber the hardware queues, which the driver deals out in turn: two streams that
        # are made one after the other do not share one.
        ahead = self._streams(self.urgent, self.gpu, level, new=True)
        behind = self._streams(self.background, self.gpu, low, new=True)
        return self._arm(f"level{level}", ahead, behind)

    def _streams(
        self, device: VirtualDevice, context: Context, priority: int, new: bool = False
    ) -> Resources:
        """The device's own streams if they suit, or else new ones on its memory."""
        own = resources_of(device)
        if not new and own.context is context and device.priority == priority:
            return own
        self._derived.append(own.derive(context, priority))
        return self._derived[-1]

    def _arm(
        self,
        name: str,
        urgent: Resources | None,
        background: Resources | None,
        paced: bool = False,
    ) -> Arm:
        arm = Arm(
            name,
            ArmDevice(urgent, self.urgent, paced) if urgent else None,
            ArmDevice(background, self.background, paced) if background else None,
            paced,
        )
        self._devices += arm.devices
        return arm

    def _note(self, code: str, message: str) -> None:
        self.notes.append(Note(code, message))
