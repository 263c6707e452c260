"""The Runtime: a config's virtual devices, open on a driver."""

from __future__ import annotations

import contextlib
import logging
import traceback
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from gpustream._util.sizes import parse_size
from gpustream.device_name import DeviceName
from gpustream.errors import ConfigError, InputError, OutOfMemoryError
from gpustream.planning import Plan
from gpustream.planning.findings import describe_finding, raise_errors
from gpustream.runtime.claimed_plan import ClaimedPlan
from gpustream.runtime.core import core
from gpustream.runtime.device import (
    VirtualDevice,
    close_device,
    leave_work_running,
    resizing,
    resources_of,
    set_limits,
)
from gpustream.runtime.machine import SimulatedHost
from gpustream.runtime.resources import Resources
from gpustream.runtime.simulator import Simulator
from gpustream.runtime.snapshot import calling_line
from gpustream.runtime.swap_space import WAIT_S, swap_space_bytes

_log = logging.getLogger("gpustream")


class Runtime:
    """Opens the virtual devices of `config`: what `load_config` takes, or a list of Slices.

    With no config there is one growing device a GPU. `simulate` describes a host, as `plan` takes
    it, to use in place of the real driver; so does GPUSTREAM_SIMULATE. `sms` gives devices, by name
    or label, SMs of their own. A GPU belongs to one open Runtime at a time. With `tenant`, a
    name, it joins this host's ledger, and opens only if its limits fit beside other processes'.
    `swap_space` is the most host memory that sleeping models may pin, and `swap_wait_s` is how long
    a device waits for room that other devices' blocks hold.
    """

    def __init__(
        self,
        config: Any = None,
        *,
        simulate: SimulatedHost | None = None,
        sms: Mapping[str, int] | None = None,
        tenant: str | None = None,
        swap_space: int | str | None = None,
        swap_wait_s: float = WAIT_S,
    ) -> None:
        opened_at = calling_line() or "an unknown line"
        claimed = ClaimedPlan(config, simulate, sms, opened_at, tenant)
        self._start(claimed, True, swap_space, swap_wait_s)

    def __enter__(self) -> Runtime:
        return self

    def __exit__(self, *exception: object) -> None:
        # Ctrl-C, an exit or a cancellation means "now", so closing does not wait for the GPU.
        if any(isinstance(e, BaseException) and not isinstance(e, Exception) for e in exception):
            self._left_work_running = True
            for device in self._devices:
                leave_work_running(device)
        self.close()

    def __repr__(self) -> str:
        return f"<Runtime of {self._devices}>"

    def __len__(self) -> int:
        return len(self._devices)

    def __iter__(self) -> Iterator[VirtualDevice]:
        return iter(self._devices)

    def __contains__(self, key: VirtualDevice | str) -> bool:
        return len(self._matching(key)) == 1

    def __getitem__(self, key: VirtualDevice | str | int) -> VirtualDevice:
        """A device by label, by TensorFlow's name in any form ("/GPU:1"), or by position."""
        if isinstance(key, int):
            return self._devices[key]
        if len(found := self._matching(key)) != 1:
            known = ", ".join(device.label or device.name for device in self._devices)
            raise KeyError(f"{key!r} names {len(found)} of this Runtime's devices: {known}")
        return found[0]

    @property
    def devices(self) -> tuple[VirtualDevice, ...]:
        """The devices, in the plan's order."""
        return tuple(self._devices)

    @property
    def plan(self) -> Plan:
        """The plan that was opened, made for the GPUs as they were then."""
        return self._claimed.plan

    @property
    def simulator(self) -> Simulator | None:
        """The simulated driver, or None on hardware."""
        return self._claimed.machine.simulator

    def set_memory_limits(self, limits: Mapping[Any, int | str]) -> None:
        """Give devices new limits, as a Slice takes them: all of them, or none if one cannot be.

        Keys are devices, labels or names. A limit below what is in use raises ConfigError, and one
        that the card cannot guarantee OutOfMemoryError.
        """
        core.refuse_in_forked_child()
        wanted = {self[key]: size for key, size in limits.items()}
        if len(wanted) < len(limits):
            raise ConfigError(f"two of these keys name the same device: {list(limits)}")
        sizes = {}
        for device, size in wanted.items():
            total_bytes = resources_of(device).card.description.total_bytes
            sizes[device] = parse_size(size, total_bytes)
            if sizes[device] > total_bytes:
                raise OutOfMemoryError(
                    f"{device.name} cannot have {sizes[device]} bytes: its GPU has {total_bytes}",
                    device=device.name,
                    requested_bytes=sizes[device],
                    in_use_bytes=device.memory_stats()["in_use_bytes"],
                    limit_bytes=device.memory_limit_bytes,
                )
        membership = self._claimed.membership
        with resizing(sizes):
            (membership.set_limits if membership else set_limits)(sizes)

    def memory_stats(self) -> dict[int, dict[str, int]]:
        """Each GPU's `total_bytes`, by CUDA ordinal, and its three parts.

        They are `free_bytes`, this Runtime's `reserved_bytes`, and `outside_caps_bytes`: contexts,
        libraries' own memory and other processes, which nvidia-smi counts and no limit does.
        """
        stats = {}
        for gpu, first in {device.gpu: device for device in self._devices}.items():
            card = resources_of(first).card
            total, free = card.description.total_bytes, card.context.read_free_bytes()
            memories = (resources_of(d).memory for d in self if d.gpu == gpu)
            reserved = sum(memory.peek_stats()["reserved_bytes"] for memory in memories)
            stats[gpu] = {
                "total_bytes": total,
                "free_bytes": free,
                "reserved_bytes": reserved,
                "outside_caps_bytes": total - free - reserved,
            }
        return stats

    def close(self) -> None:
        """Release all that is unused, after the work queued on it, and give up the GPUs.

        Buffers, arrays and streams that are still held keep working. A second call does nothing.
        Ctrl-C ends the wait, and the releases then finish in the background.
        """
        if core.in_forked_child():
            return
        with contextlib.ExitStack() as steps:  # every step runs, whichever fails
            steps.callback(core.run_deferred)
            steps.push(self._give_up_gpus)
            for device in self._devices:
                steps.callback(close_device, device)

    def _give_up_gpus(self, failure: type[BaseException] | None, *_: object) -> None:
        # A signal's handler may raise anything, so any failure may have ended a wait.
        self._claimed.abandon(releases_are_running=self._left_work_running or failure is not None)

    def _start(
        self,
        claimed: ClaimedPlan,
        log_findings: bool,
        swap_space: int | str | None = None,
        swap_wait_s: float = WAIT_S,
    ) -> None:
        self._claimed = claimed
        self._devices: list[VirtualDevice] = []
        self._left_work_running = False
        try:
            _accept(self.plan)
            if log_findings:
                _log_findings(self.plan)
            self._open_devices(swap_space_bytes(swap_space), swap_wait_s)
            if claimed.membership:
                claimed.membership.join(self._devices, claimed.written_priorities())
            _make_findable(self)
        except BaseException as error:
            # The traceback's frames would otherwise keep the contexts and their memory alive.
            traceback.clear_frames(error.__traceback__)
            self.close()
            if isinstance(error, OutOfMemoryError | ConfigError) and claimed.leftovers:
                held = ", ".join(claimed.leftovers)
                error.args = (f"{error} Buffers of closed Runtimes still hold {held}.",)
            raise

    def _open_devices(self, space_bytes: int, swap_wait_s: float) -> None:
        plan, gpus = self.plan, self._claimed.contexts
        swappers = core.open_swappers(list(gpus.values()), space_bytes, swap_wait_s)
        cards = {
            gpu: self._claimed.card(gpu, each) for gpu, each in zip(gpus, swappers, strict=True)
        }
        contexts = {device: cards[device.gpu].context for device in plan.devices}
        for ordinal, card in cards.items():
            sharing = [device for device in plan.devices if device.gpu == ordinal]
            if any(device.sms for device in sharing):
                partitions = card.context.partition([device.sms or 0 for device in sharing])
                contexts.update(zip(sharing, partitions, strict=True))
        backing = str(plan.setting("allocator").value)
        written = self._claimed.written_priorities()
        for (planned, context), priority in zip(contexts.items(), written, strict=True):
            card, is_low = cards[planned.gpu], priority == "low"
            resources = Resources.open(planned, card, context, backing, is_low)
            self._devices.append(VirtualDevice(resources))
            _log.info("opened %r", self._devices[-1])

    def _matching(self, key: object) -> list[VirtualDevice]:
        found = [d for d in self._devices if key is d or (d.label is not None and key == d.label)]
        if found or not isinstance(key, str):
            return found
        try:
            pattern = DeviceName.parse(key)
        except InputError:
            return []
        local = "/job:localhost/replica:0/task:0"
        return [d for d in self._devices if pattern.matches(DeviceName.parse(local + d.name))]


def open_claimed(claimed: ClaimedPlan) -> Runtime:
    """The Runtime of a plan, for a caller who shows its findings itself."""
    runtime = Runtime.__new__(Runtime)
    runtime._start(claimed, log_findings=False)
    return runtime


def _make_findable(runtime: Runtime) -> None:
    """Let the error about a second Runtime carry this one.

    Every reference is weak, so that a Runtime and devices that are dropped free their GPU at once.
    """
    itself, claimed_plan = weakref.ref(runtime), weakref.ref(runtime._claimed)
    devices = [weakref.ref(device) for device in runtime]

    def find() -> Runtime | None:
        if (found := itself()) is None and (claimed := claimed_plan()) is not None:
            # The program kept only devices, as after `serve, batch = Runtime(...)`.
            found = Runtime.__new__(Runtime)
            found._claimed, found._left_work_running = claimed, False
            found._devices = [device for each in devices if (device := each()) is not None]
            _make_findable(found)
        return found

    runtime._claimed.claim.find_runtime = find


def _accept(plan: Plan) -> None:
    """Apply the plan's log level, and raise its errors."""
    if (level := plan.setting("log_level").value) is not None:
        _log.setLevel(str(level).upper())
    raise_errors(plan.findings)
    if plan.unified_memory:
        raise ConfigError(
            "a Runtime cannot cap unified memory. Remove use_unified_memory, and keep "
            "per_process_gpu_memory_fraction at or below 1."
        )


def _log_findings(plan: Plan) -> None:
    for finding in plan.findings:
        _log.log(
            logging.WARNING if finding.severity == "warning" else logging.INFO,
            "%s",
            describe_finding(finding),
        )
