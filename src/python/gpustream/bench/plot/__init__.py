"""Figures of results. matplotlib is imported only when one is drawn."""

from __future__ import annotations

import importlib.util
import io
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpustream._util import files
from gpustream._util.wording import visible
from gpustream.bench.plot import panels, side_by_side, style
from gpustream.bench.plot.goal import Goal
from gpustream.bench.results.comparison import Comparison
from gpustream.bench.results.report import ReportData
from gpustream.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = ("png", "svg", "pdf")
_ROW_INCHES = 3.8
_LIMIT_BYTES = 256 << 20


def plot_format(path: str | os.PathLike[str]) -> str:
    """The format that `path` asks for. Raises if saving is sure to fail, so ask before a run."""
    name, form = os.fspath(path), Path(path).suffix.lower().removeprefix(".")
    if form not in _FORMATS:
        raise InputError(f"{name}: a plot's name ends in .png, .svg or .pdf")
    files.check_output(path, "a plot", _is_plot)
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("a plot needs matplotlib: pip install 'gpustream[plot]'")
    return form


def _is_plot(path: str) -> object:
    """matplotlib signs each format, which tells its figures from a photograph or a paper."""
    return re.search(rb"Matplotlib v\S+, https://matplotlib", files.read_bytes(path, _LIMIT_BYTES))


def save_plot(report: ReportData, path: str | os.PathLike[str]) -> None:
    form = plot_format(path)
    _save(draw(report), path, form)


def save_comparison(comparison: Comparison, path: str | os.PathLike[str]) -> None:
    form = plot_format(path)
    _save(side_by_side.draw(comparison), path, form)


def _save(figure: Figure, path: str | os.PathLike[str], form: str) -> None:
    content = io.BytesIO()
    figure.savefig(content, format=form, dpi=120)
    files.write_atomically(path, content.getvalue())


def draw(report: ReportData) -> Figure:
    """A row for each load, under a row that sums up a tuning, several loads or the levels."""
    from matplotlib.figure import Figure

    loads, gpu, goal = report.loads, report.gpu, Goal(report)
    levels = [arm for arm in report.arms if style.is_level(arm)]
    has_levels = len(levels) > 1
    rows: list[Any] = [[f"tails {load}", f"trade-off {load}"] for load in loads]
    if report.tuning:
        rows.insert(0, ["frontier"] * 2)
    if has_levels:
        rows.insert(0, ["levels"] * 2)
    if len(loads) > 1:
        rows.insert(0, ["summary"] * 2)
    heights = [{"frontier": 1.5, "levels": 0.7, "summary": 1.1}.get(row[0], 1) for row in rows]
    figure = Figure(
        figsize=(13 if len(rows) == 1 else 16, 1 + _ROW_INCHES * sum(heights)), layout="constrained"
    )
    figure.suptitle(
        f"{style.SIMULATED * report.simulated}{visible(gpu['name'])}, "
        f"CUDA {gpu['driver_cuda_version']} driver, {report.arms[0].samples:,} requests an arm\n"
        f"{goal.outcome()}",
        parse_math=False,
    )
    axes = figure.subplot_mosaic(rows, height_ratios=heights)
    for load, by_name in loads.items():
        arms = [arm for arm in by_name.values() if not (has_levels and style.is_level(arm))]
        panels.draw_tails(axes[f"tails {load}"], arms, goal)
        panels.draw_trade_off(axes[f"trade-off {load}"], arms, goal)
    if report.tuning:
        panels.draw_frontier(axes["frontier"], report.tuning, goal)
    if has_levels:
        panels.draw_levels(axes["levels"], levels, goal)
    if len(loads) > 1:
        panels.draw_summary(axes["summary"], loads, goal)
    for each in axes.values():
        style.tidy(each)
    return figure
