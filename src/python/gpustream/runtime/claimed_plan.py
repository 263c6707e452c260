"""From a config to a plan for the GPUs as they really are, with those GPUs claimed."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpustream._util.wording import quote
from gpustream.errors import InputError
from gpustream.loading import plan, read_config
from gpustream.planning import GpuDescription, Plan, Slice
from gpustream.planning.model import Host
from gpustream.planning.planner import other_masks, plan_config
from gpustream.planning.slices import as_slices
from gpustream.runtime.claims import Claim
from gpustream.runtime.machine import Machine, SimulatedHost
from gpustream.runtime.resources import Card

if TYPE_CHECKING:
    from gpustream._core import Context, Driver, Swapper
    from gpustream.host.membership import Membership


class ClaimedPlan:
    """A plan, and the claim on its GPUs, from which devices can be made. The plan may have errors.

    Free memory and the priority range can be read only through a context, which costs hundreds of
    MiB. So a first plan, on estimates, picks the GPUs, and only those are opened and measured.
    """

    def __init__(
        self,
        config: Any,
        simulate: SimulatedHost | None,
        sms: Mapping[str, int] | None,
        opened_at: str,
        tenant: str | None = None,
    ) -> None:
        self.config, self._sms = _read_once(config), sms
        self.machine = Machine(simulate)
        self.contexts: dict[int, Context] = {}
        #: Its place in the host's ledger, if it has one.
        self.membership = _membership(tenant, self.machine.driver)
        try:
            self._claim(opened_at)
        except BaseException:
            if self.membership:
                self.membership.leave()
            raise

    def _claim(self, opened_at: str) -> None:
        gpus = list(self.machine.idle_gpus)
        if self.membership and self.config is None:
            self.config = self.membership.default_config(gpus)
        draft = self._plan_for(gpus)
        if not draft.devices and any(f.code == "priority-out-of-range" for f in draft.findings):
            draft = self._plan_for([self._measure(ordinal) for ordinal in range(len(gpus))])

        self.claim = Claim(self.machine.driver, draft, opened_at)
        try:
            self.leftovers = self.claim.reclaim()
            # Ask the ledger before making a context, since a full card has no room for one.
            if self.membership:
                self.membership.admit(draft)
            used = sorted({device.gpu for device in draft.devices})
            for ordinal in used:
                gpus[ordinal] = self._measure(ordinal)
            self.contexts = {ordinal: self.contexts[ordinal] for ordinal in used}
            self.plan = self._plan_for(gpus) if used else draft
            if self.membership:
                self.membership.admit(self.plan)
        except BaseException:
            self.abandon()
            raise

    def written_priorities(self) -> list[int | str]:
        """Each device's priority as written, since "low" may get the default stream priority."""
        slices: Sequence[Slice] | None = (
            self.config if isinstance(self.config, Sequence) else getattr(self.config, "slices", ())
        )
        return [each.priority or 0 for each in slices or self.plan.devices]

    def card(self, ordinal: int, swapper: Swapper) -> Card:
        """What the plan's devices on one GPU are to share."""
        assert self.plan.gpus is not None
        return Card(
            self.plan.gpus[ordinal],
            self.machine.driver,
            self.contexts[ordinal],
            self.claim,
            self.plan.copy_stream_count,
            self,
            swapper,
        )

    def abandon(self, releases_are_running: bool = False) -> None:
        self.contexts.clear()
        self.claim.release()
        if self.membership and releases_are_running:
            self.membership.leave_after_releases()
        elif self.membership:
            self.membership.leave()

    def _measure(self, ordinal: int) -> GpuDescription:
        self.contexts[ordinal] = self.machine.driver.open_gpu(ordinal)
        return self.machine.measure(self.contexts[ordinal])

    def _plan_for(self, gpus: Sequence[GpuDescription]) -> Plan:
        if self.config is None or isinstance(self.config, Sequence):
            return plan(self.config, gpus, sms=self._sms)
        return plan_config(self.config, Host(tuple(gpus), os.environ, masked=True), self._sms)


def _membership(tenant: str | None, driver: Driver) -> Membership | None:
    """Under `gpustream run` or Ray every Runtime counts against the job's cap."""
    if tenant is None and not os.environ.get("GPUSTREAM_TENANT"):
        return None
    from gpustream.host.membership import Membership

    return Membership(tenant, driver)


def _read_once(config: Any) -> Any:
    """None, Slices or a ReadConfig. A pipe cannot be read twice, and a file may change."""
    if config is None or (slices := as_slices(config)):
        return config and slices
    read = read_config(config)
    for name in other_masks(read, os.environ):  # the plan would count other GPUs than the driver
        raise InputError(
            f"{read.title} sets {name} to {quote(read.env[name])}, which only the driver can "
            "apply; start this process with the same value"
        )
    return read
