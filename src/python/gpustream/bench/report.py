"""The results of a benchmark. Saved JSON outlives releases: keys may be added, never changed."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

from gpustream.bench.arm_result import ArmResult


@dataclass(frozen=True)
class LeftOut:
    """An arm or a load that could not run. None stands for all of them."""

    name: str | None
    load: str | None
    reason: str


@dataclass(frozen=True)
class Note:
    """Something to know when reading the figures. `code` is stable."""

    code: str
    message: str


@dataclass(frozen=True)
class Report:
    """What `run` measured. If `simulated`, every figure is a model's and none is a GPU's.

    `gpu`, `devices` and `traffic` are the objects of those names in the JSON.
    """

    simulated: bool
    verdict: str
    gpu: dict[str, Any]
    devices: dict[str, str]
    traffic: dict[str, Any]
    arms: tuple[ArmResult, ...]
    left_out: tuple[LeftOut, ...]
    notes: tuple[Note, ...]

    @property
    def loads(self) -> dict[str, dict[str, ArmResult]]:
        """The arms by load, and then by name."""
        loads: dict[str, dict[str, ArmResult]] = {}
        for arm in self.arms:
            loads.setdefault(arm.load, {})[arm.name] = arm
        return loads

    def to_json(self) -> dict[str, Any]:
        """The report as `gpustream bench --json` prints it, less `format_version` and `gate`."""
        return {
            **vars(self),
            "arms": [_arm_to_json(arm) for arm in self.arms],
            "left_out": list(map(dataclasses.asdict, self.left_out)),
            "notes": list(map(dataclasses.asdict, self.notes)),
        }

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the latency distributions, and p99 against throughput. Needs matplotlib."""
        from gpustream.bench.plot import save_plot

        save_plot(self, path)


def _arm_to_json(arm: ArmResult) -> dict[str, Any]:
    kept = {key: value for key, value in vars(arm).items() if key != "latencies_us"}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in kept.items()}
