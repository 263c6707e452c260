"""The figure: for each load, the latency distributions and p99 against throughput."""

from __future__ import annotations

import importlib.util
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from gpustream._util import files
from gpustream._util.wording import visible
from gpustream.bench.arm_result import AIM_P99_RATIO, AIM_THROUGHPUT_RATIO, ArmResult
from gpustream.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

_FORMATS = ("png", "svg", "pdf")
# Okabe and Ito's colours, which colour-blind readers can tell apart. Arms often coincide, so each
# has a dash and a marker of its own too.
_STYLES = {
    "alone": ("#000000", "-", "o"),
    "equal": ("#E69F00", "-", "s"),
    "priority": ("#0072B2", "-", "D"),
    "inverted": ("#D55E00", "-", "v"),
    "paced": ("#CC79A7", "--", "^"),
    "partition": ("#009E73", ":", "P"),
}
_LEVEL_STYLE = ("#999999", "-.", ".")
_MOST_POINTS = 2000


class Results(Protocol):
    """What the figure takes from a report."""

    @property
    def simulated(self) -> bool: ...
    @property
    def gpu(self) -> Mapping[str, Any]: ...
    @property
    def arms(self) -> Sequence[ArmResult]: ...
    @property
    def loads(self) -> Mapping[str, Mapping[str, ArmResult]]: ...


def plot_format(path: str | os.PathLike[str]) -> str:
    """The format that `path` asks for. Raises if saving is sure to fail, so ask before a run."""
    name, form = os.fspath(path), Path(path).suffix.lower().removeprefix(".")
    if form not in _FORMATS:
        raise InputError(f"{name}: a plot's name ends in .png, .svg or .pdf")
    if not Path(path).parent.is_dir():
        raise InputError(f"{name}: cannot be written: there is no folder {Path(path).parent}")
    if Path(path).is_dir():
        raise InputError(f"{name}: cannot be written: it is a folder")
    if not Path(path).exists() and not os.access(Path(path).resolve().parent, os.W_OK):
        raise InputError(f"{name}: cannot be written: its folder is read-only")
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("a plot needs matplotlib: pip install 'gpustream[plot]'")
    return form


def save_plot(report: Results, path: str | os.PathLike[str]) -> None:
    form, content = plot_format(path), io.BytesIO()
    draw(report).savefig(content, format=form, dpi=120)
    files.write_atomically(path, content.getvalue())


def draw(report: Results) -> Figure:
    from matplotlib.figure import Figure

    loads, gpu = report.loads, report.gpu
    figure = Figure(figsize=(12, 0.6 + 3.9 * len(loads)), layout="constrained")
    source = "SIMULATED: a model's figures, not a GPU's\n" * report.simulated
    figure.suptitle(
        f"{source}{visible(gpu['name'])}, CUDA {gpu['driver_cuda_version']} driver, "
        f"{report.arms[0].samples:,} requests an arm",
        parse_math=False,
    )
    rows: Any = figure.subplots(len(loads), 2, squeeze=False)
    for (tails, trade_off), (load, arms) in zip(rows, loads.items(), strict=True):
        _draw_tails(tails, arms)
        _draw_trade_off(trade_off, arms)
        tails.set_title(f"Latency under {load} load", loc="left")
        trade_off.set_title("p99 against throughput, with 95% intervals", loc="left")
        for axes in (tails, trade_off):
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_tails(axes: Axes, arms: Mapping[str, ArmResult]) -> None:
    for arm in arms.values():
        colour, dash, _ = _STYLES.get(arm.name, _LEVEL_STYLE)
        slowest_first = sorted(arm.latencies_us, reverse=True)
        # Evenly spaced on the logarithmic axis.
        ranks = sorted({round(arm.samples ** (i / _MOST_POINTS)) for i in range(_MOST_POINTS + 1)})
        axes.plot(
            [slowest_first[rank - 1] / 1000 for rank in ranks],
            [100 * rank / arm.samples for rank in ranks],
            color=colour,
            linestyle=dash,
            label=arm.name,
            zorder=2 if arm.name in _STYLES else 1,
        )
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.annotate("p99", (1, 1), xycoords=("axes fraction", "data"), ha="right", va="bottom")
    axes.set(
        xscale="log", yscale="log", xlabel="latency (ms)", ylabel="requests this slow or slower"
    )
    _label_plainly(axes.xaxis, "{x:g}")
    axes.yaxis.set_major_formatter("{x:g}%")


def _draw_trade_off(axes: Axes, arms: Mapping[str, ArmResult]) -> None:
    floor = 0.9 * min(arm.p99_ratio for arm in arms.values())
    aim = f"aim: {AIM_P99_RATIO}x with {AIM_THROUGHPUT_RATIO:.0%}"
    span = (100 * AIM_THROUGHPUT_RATIO, 105)
    axes.fill_between(span, floor, AIM_P99_RATIO, color="#009E73", alpha=0.12, lw=0, label=aim)
    for arm in arms.values():
        colour, _, marker = _STYLES.get(arm.name, _LEVEL_STYLE)
        x, y = 100 * arm.background_throughput_ratio, arm.p99_ratio
        left, right = (100 * end for end in arm.background_throughput_ratio_interval)
        low, high = arm.p99_ratio_interval or (y, y)
        axes.errorbar(
            x,
            y,
            xerr=[[x - left], [right - x]],
            yerr=[[y - low], [high - y]],
            fmt=marker,
            color=colour,
            fillstyle="full" if arm.p99_ratio_interval else "none",
            label=arm.name + _doubt(arm),
            zorder=3 if arm.name in _STYLES else 2,
        )
    ceiling = max(1.5, 1.3 * max(arm.p99_ratio for arm in arms.values()))
    axes.set(yscale="log", xlabel="background throughput kept", ylabel="p99, relative to alone")
    axes.set(ylim=(floor, ceiling))
    axes.xaxis.set_major_formatter("{x:g}%")
    _label_plainly(axes.yaxis, "{x:g}x")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _doubt(arm: ArmResult) -> str:
    return " (overloaded)" if arm.overloaded else "" if arm.p99_ratio_interval else " (uncertain)"


def _label_plainly(axis: Axis, template: str) -> None:
    """Labels such as 1, 2 and 5 on a logarithmic axis, in place of powers of ten."""
    from matplotlib import ticker

    low, high = axis.get_view_interval()
    steps = (1,) if high > 300 * low else (1, 2, 5) if high > 12 * low else (1, 1.5, 2, 3, 5, 7)
    axis.set_major_locator(ticker.LogLocator(subs=steps))
    axis.set_major_formatter(template)
    axis.set_minor_formatter(ticker.NullFormatter())
