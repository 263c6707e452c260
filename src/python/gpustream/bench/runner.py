"""Running the benchmark: each load's arms are warmed up, and then take turns at the traffic."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from gpustream._util.wording import quote
from gpustream.bench import loads, verdict
from gpustream.bench.arm_result import ArmResult
from gpustream.bench.arms import REQUEST_SHARE, Arm, Arms
from gpustream.bench.players import NativePlayer, PythonPlayer, Trace, Workload
from gpustream.bench.report import LeftOut, Note, Report
from gpustream.bench.summary import summarize
from gpustream.bench.traffic import DEFAULT_DURATION_S, DEFAULT_RATE, Traffic, Window
from gpustream.errors import InputError, OutOfMemoryError
from gpustream.runtime.device import resources_of

if TYPE_CHECKING:
    from gpustream.runtime.runtime import Runtime

_Player = NativePlayer | PythonPlayer

_WARM_UP = Window(list(range(0, 50_000_000, 5_000_000)), 50_000_000)
_BACK_TO_BACK = Window([0] * 20, 1)
_DRY_RUN_S = 1.0


def run(
    runtime: Runtime,
    *,
    urgent: Workload | None = None,
    background: Workload | None = None,
    sweep: bool = False,
    arrivals: str | os.PathLike[str] = "poisson",
    rate: float | None = None,
    duration_s: float | None = None,
    seed: int = 0,
    progress: Callable[[float, str], object] | None = None,
) -> Report:
    """Time requests on the most urgent device while the least urgent one on its GPU is kept busy.

    `urgent` and `background` replace the built-in work. Each is called with a device once an arm,
    untimed and inside `use()`, and returns the step to time, which ends when its stream does.

    `arrivals` is "poisson", "uniform" or a file of times. Each arm gets `duration_s` (12) of them
    at `rate` a second (200, or less if `urgent` would then be busy over a fifth of the time).
    `sweep` adds the other built-in loads and every priority level. `progress` is called between
    timed stretches with the share that is done and what runs next.
    """
    for name, workload in (("urgent", urgent), ("background", background)):
        if workload is not None and not callable(workload):
            raise InputError(f"{name} must be a function of a device, not {quote(workload)}")
    is_dry_run = bool(runtime.simulator and (urgent or background))
    default_s = _DRY_RUN_S if is_dry_run else DEFAULT_DURATION_S
    traffic = Traffic(arrivals, rate, duration_s, seed, default_s)
    with (
        contextlib.closing(Arms(runtime)) as arms,
        ThreadPoolExecutor(1, "gpustream-background") as worker,
    ):
        runner = _Runner(runtime, arms, traffic, urgent, background, worker, progress)
        results = runner.measure(sweep)
    if is_dry_run:
        message = "Your steps ran on the host's clock, where simulated GPU work takes no time."
        arms.notes.append(Note("host-time-only", message))
    report = Report(
        simulated=resources_of(arms.urgent).card.description.simulated,
        verdict="",
        gpu=_describe_gpu(arms),
        devices={"urgent": arms.urgent.name, "background": arms.background.name},
        traffic=traffic.to_json(),
        arms=tuple(results),
        left_out=tuple(arms.left_out),
        notes=(),
    )
    notes = (*arms.notes, *verdict.caveats(report))
    return dataclasses.replace(report, verdict=verdict.verdict(report), notes=notes)


@dataclasses.dataclass
class _Runner:
    runtime: Runtime
    arms: Arms
    traffic: Traffic
    urgent: Workload | None
    background: Workload | None
    worker: ThreadPoolExecutor
    progress: Callable[[float, str], object] | None
    turns_left: int = 0
    turns: int = 0

    def measure(self, sweep: bool) -> list[ArmResult]:
        usual, levels = self.arms.open(levels=sweep)
        names = self._loads(sweep)
        schedule = {load: usual if index else usual + levels for index, load in enumerate(names)}
        self.turns = self.turns_left = self.traffic.repeats * sum(map(len, schedule.values()))
        return [result for each in schedule.items() for result in self._measure_load(*each)]

    def _loads(self, sweep: bool) -> Sequence[str]:
        if self.background:
            return ["own"]
        if not sweep:
            return loads.LOADS[:1]
        return [load for load in loads.LOADS if not (self.urgent and load == loads.WIDE)]

    def _measure_load(self, load: str, arms: Sequence[Arm]) -> list[ArmResult]:
        self._announce(f"{load}: warming up")
        try:
            player = self._player(load)
        except OutOfMemoryError as error:
            self.arms.left_out.append(LeftOut(None, load, str(error)))
            self.turns_left -= self.traffic.repeats * len(arms)
            return []
        with _finished_afterwards(arms):
            # All is loaded before anything runs beside it: a first load waits for running kernels.
            for arm in arms:
                player.prepare(arm)
            for arm in arms:
                player.play(arm, _WARM_UP)
            if self.traffic.rate is None:
                self.traffic.rate = self._choose_rate(player, arms)
            windows = self.traffic.windows()
            return summarize(load, windows, self._take_turns(player, load, arms, windows))

    def _player(self, load: str) -> _Player:
        arms = self.arms
        urgent = self.urgent or loads.request(load, arms.gpu, arms.urgent)
        background = self.background or loads.step(load, arms.gpu, arms.background)
        if isinstance(urgent, loads.BuiltIn) and isinstance(background, loads.BuiltIn):
            return NativePlayer(urgent, background, self.runtime.simulator)
        return PythonPlayer(urgent, background, self.worker)

    def _choose_rate(self, player: _Player, arms: Sequence[Arm]) -> float:
        if self.urgent is None:
            return DEFAULT_RATE
        alone = next(arm for arm in arms if arm.background is None)
        finishes_ns = player.play(alone, _BACK_TO_BACK).finishes_ns
        rate = REQUEST_SHARE * len(finishes_ns) * 1e9 / finishes_ns[-1]
        return min(DEFAULT_RATE, float(f"{rate:.2g}"))

    def _take_turns(
        self, player: _Player, load: str, arms: Sequence[Arm], windows: Sequence[Window]
    ) -> dict[Arm, list[Trace]]:
        """In a new order each repeat, so that drift in clocks or heat favours no arm."""
        traces: dict[Arm, list[Trace]] = {arm: [] for arm in arms}
        shuffler = random.Random(self.traffic.seed)
        for window in windows:
            for arm in shuffler.sample(arms, len(arms)):
                self._announce(f"{load}: {arm.name}")
                traces[arm].append(player.play(arm, window))
                self.turns_left -= 1
        return traces

    def _announce(self, what: str) -> None:
        if self.progress:
            self.progress(1 - self.turns_left / self.turns, what)


@contextlib.contextmanager
def _finished_afterwards(arms: Sequence[Arm]) -> Iterator[None]:
    """After a failure too, queued work must run before its kernels and memory are let go."""
    try:
        yield
    finally:
        for arm in arms:
            for device in arm.devices:
                device.synchronize()


def _describe_gpu(arms: Arms) -> dict[str, Any]:
    card = resources_of(arms.urgent).card
    gpu, version = card.description, card.driver.version
    return {
        "name": gpu.name,
        "ordinal": arms.urgent.gpu,
        "sm_count": gpu.sm_count,
        "compute_capability": gpu.compute_capability,
        "driver_cuda_version": f"{version // 1000}.{version % 1000 // 10}",
    }
