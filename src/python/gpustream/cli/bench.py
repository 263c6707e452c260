"""`gpustream bench`: what priorities, pacing and partitions do to tail latency and throughput."""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from gpustream._util import files
from gpustream._util.wording import did_you_mean, quote, visible
from gpustream.cli import options, output
from gpustream.errors import InputError

if TYPE_CHECKING:
    from gpustream.bench.results.gates import Objective
    from gpustream.bench.results.report import LeftOut


def command(
    config: Annotated[
        str | None,
        typer.Argument(
            metavar="CONFIG",
            help="A config in any form; - is stdin. Without one: two devices on the first GPU.",
        ),
    ] = None,
    simulate: options.SimulateOption = None,
    sms: options.SmsOption = None,
    sweep: Annotated[
        bool,
        typer.Option(
            "--sweep", help="Add the other loads and every priority level: 12 minutes on a GPU."
        ),
    ] = False,
    load: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The built-in background.  [default: compute-100us]"),
    ] = None,
    pace_depth: Annotated[
        int | None,
        typer.Option(metavar="N", help="Steps that a paced background queues.  [default: 2]"),
    ] = None,
    rate: Annotated[
        float | None, typer.Option(metavar="N", help="Requests a second.  [default: 200]")
    ] = None,
    duration: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Traffic for each arm.  [default: 12]")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The seed for random arrivals.")] = 0,
    arrivals: Annotated[
        str, typer.Option(metavar="FILE", help="A file of times or a log, uniform, or poisson.")
    ] = "poisson",
    time_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The file's column of times, or its number.")
    ] = None,
    time_unit: Annotated[
        str | None,
        typer.Option(metavar="UNIT", help="The unit of those times: ns, us, ms, s, min, h or d."),
    ] = None,
    urgent: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:FN", help="Your request: fn(device) returns the step to time."
        ),
    ] = None,
    background: Annotated[
        str | None, typer.Option(metavar="MODULE:FN", help="Your batch job, in the same way.")
    ] = None,
    cupy: Annotated[
        bool, typer.Option("--cupy", help="Use the built-in pair of CuPy matrix workloads.")
    ] = False,
    torch: Annotated[
        bool,
        typer.Option(
            "--torch", help="Serve ResNet-50 and BERT beside training, with and without gpustream."
        ),
    ] = False,
    max_p99_ratio: Annotated[
        float | None,
        typer.Option(metavar="RATIO", help="Fail unless p99 is surely at most this, over alone."),
    ] = None,
    max_p99_ms: Annotated[
        float | None,
        typer.Option(metavar="MS", help="Fail unless p99 is surely at most this long."),
    ] = None,
    min_throughput_ratio: Annotated[
        float | None,
        typer.Option(metavar="RATIO", help="Fail unless the background surely keeps this much."),
    ] = None,
    arm: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The arm that thresholds apply to.  [default: priority]"),
    ] = None,
    tune: Annotated[
        bool,
        typer.Option(
            "--tune",
            help="Find the setting that meets the thresholds and keeps the most throughput.",
        ),
    ] = False,
    write: Annotated[
        str | None, typer.Option(metavar="FILE", help="Save what --tune finds as a Slices file.")
    ] = None,
    result: Annotated[
        str | None,
        typer.Option("-o", "--output", metavar="FILE", help="Save the result, for `compare`."),
    ] = None,
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="Draw the results: .png, .svg or .pdf.")
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Measure what priorities, pacing and partitions do to tail latency and throughput.

    Requests run on the most urgent device while the least urgent one saturates the card. It takes
    about a minute and a half on a GPU.
    """
    from gpustream.bench.from_config import Benchmark
    from gpustream.bench.measuring.experiment import Experiment
    from gpustream.bench.plot import plot_format, save_plot
    from gpustream.bench.results import saved
    from gpustream.bench.workloads import libraries, own
    from gpustream.cli import bench_text
    from gpustream.loading import read_config

    objective = _objective(max_p99_ratio, min_throughput_ratio, max_p99_ms)
    _check_arm(arm, objective)
    _check_tuning(tune, write, {"--sweep": sweep, "--arm": arm, "--sms": sms})
    _check_names({"-o": result, "--write": write, "--plot": plot})
    inputs = [config, None if arrivals in ("poisson", "uniform") else arrivals, *(simulate or ())]
    if result is not None:
        files.check_output(result, "a result of bench", saved.load, inputs)
    if write is not None:
        files.check_output(write, "a Slices file", partial(read_config, form="slices"), inputs)
    if plot is not None:
        plot_format(plot)
    if torch and tune and load is None:
        raise InputError("--tune is for one load; choose it with --load, such as resnet50-graph")
    if torch + cupy + bool(urgent or background) > 1:
        flag = "--torch" if torch else "--cupy"
        raise InputError(f"{flag} gives both workloads, so leave out the other workloads")
    if config == arrivals == "-":
        raise InputError("the config and the arrivals cannot both come from stdin")
    simulate = simulate or None
    if torch:
        libraries.prepare_torch(simulate)
    if cupy:
        urgent, background = libraries.cupy_pair(simulate)
    # What a user's code prints must not get into the results.
    with contextlib.redirect_stdout(sys.stderr):
        experiment = Experiment(
            urgent=own.load_workload("--urgent", urgent),
            background=own.load_workload("--background", background),
            sweep=sweep,
            arrivals=arrivals,
            time_column=time_column,
            time_unit=time_unit,
            rate=rate,
            duration_s=duration,
            seed=seed,
            load=load,
            torch=torch,
            pace_depth=pace_depth,
        )
        counts = options.parse_sms(sms)
        bench = Benchmark(experiment, objective, config, simulate, counts, _progress_bar)
        outcome = bench.tune(write is not None) if tune else bench.measure(arm, _warn_of_failure)

    report = outcome.report
    # The run was long, so each file is saved even if the printing or another file fails.
    with contextlib.ExitStack() as afterwards:
        if plot is not None:
            afterwards.callback(save_plot, report, plot)
        if write is not None and outcome.tuned_toml:
            afterwards.callback(files.write_atomically, write, outcome.tuned_toml.encode())
        if result is not None:
            afterwards.callback(saved.save, report, saved.describe_run(urgent, background), result)
        if as_json:
            output.print_json(report.to_json())
        else:
            bench_text.print_report(report)
        sys.stdout.flush()
    if write is not None and not outcome.tuned_toml:
        output.print_warning(f"{visible(write)} was not written, as there is no winner")
    failed = outcome.has_lost_an_arm or (report.gate and not report.gate.passed)
    raise typer.Exit(output.EXIT_FAILED if failed else output.EXIT_OK)


def _warn_of_failure(failure: LeftOut) -> None:
    output.print_warning(f"going on without {failure.title}: {visible(failure.reason)}")


def _objective(
    max_p99_ratio: float | None, min_throughput_ratio: float | None, max_p99_ms: float | None
) -> Objective | None:
    from gpustream.bench.results.gates import Objective

    if max_p99_ratio is not None and not 0 < max_p99_ratio < math.inf:
        raise InputError(f"--max-p99-ratio is a ratio such as 1.05, not {max_p99_ratio:g}")
    if max_p99_ms is not None and not 0 < max_p99_ms < math.inf:
        raise InputError(f"--max-p99-ms is a time above 0 such as 2.5, not {max_p99_ms:g}")
    if min_throughput_ratio is not None and not 0 <= min_throughput_ratio <= 1:
        raise InputError(f"--min-throughput-ratio is from 0 to 1, not {min_throughput_ratio:g}")
    objective = Objective(max_p99_ratio, min_throughput_ratio, max_p99_ms)
    return None if objective == Objective() else objective


def _check_arm(arm: str | None, objective: Objective | None) -> None:
    from gpustream.bench.arms import NAMES

    if arm is not None and arm not in NAMES and not re.fullmatch(r"level(0|-\d+)", arm):
        known = f"{', '.join(NAMES)} or a level of --sweep such as level-2"
        raise InputError(f"--arm is {known}, not {quote(arm)}{did_you_mean(arm, NAMES)}")
    if arm == "alone" and objective and objective.min_throughput_ratio:
        raise InputError("the alone arm has no background, so --min-throughput-ratio cannot be met")


def _check_tuning(tune: bool, write: str | None, clashing: dict[str, object]) -> None:
    if tune and (given := [flag for flag, value in clashing.items() if value]):
        raise InputError(f"--tune chooses the settings for one load, so leave out {given[0]}")
    if write is not None and not tune:
        raise InputError("--write saves what --tune finds; add --tune")


def _check_names(outputs: dict[str, str | None]) -> None:
    taken: dict[str, str] = {}
    for flag, path in outputs.items():
        if path == "-":
            raise InputError(f"{flag} takes the name of a file, as the report goes to stdout")
        if path and (other := taken.setdefault(os.path.realpath(path), flag)) != flag:
            raise InputError(f"{other} and {flag} both name {visible(path)}")


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[float, str], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    left = progress.TimeRemainingColumn()
    columns = progress.BarColumn(), progress.TaskProgressColumn(), left, "{task.description}"
    # No thread redraws it, since that would compete with what is being timed.
    with progress.Progress(
        *columns, console=console.Console(stderr=True), auto_refresh=False, transient=True
    ) as bar:
        task = bar.add_task("", total=1)
        yield lambda done, what: bar.update(task, completed=done, description=what, refresh=True)
