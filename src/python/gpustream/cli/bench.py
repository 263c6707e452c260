"""`gpustream bench`: what priorities, pacing and partitions do to tail latency and throughput."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import math
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

import gpustream
from gpustream._util.wording import counted, did_you_mean, quote, visible
from gpustream.cli import options, output, workloads
from gpustream.errors import InputError

if TYPE_CHECKING:
    from gpustream.bench import ArmResult, Report

_CUPY_PAIR = "gpustream.bench.matmul"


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
    rate: Annotated[
        float | None, typer.Option(metavar="N", help="Requests a second.  [default: 200]")
    ] = None,
    duration: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Traffic for each arm.  [default: 12]")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Of the Poisson arrivals.")] = 0,
    arrivals: Annotated[
        str, typer.Option(metavar="FILE", help="A file of times in seconds, uniform, or poisson.")
    ] = "poisson",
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
    max_p99_ratio: Annotated[
        float | None,
        typer.Option(metavar="RATIO", help="Fail unless p99 is surely at most this, over alone."),
    ] = None,
    min_throughput_ratio: Annotated[
        float | None,
        typer.Option(metavar="RATIO", help="Fail unless the background surely keeps this much."),
    ] = None,
    arm: Annotated[
        str, typer.Option(metavar="NAME", help="The arm that the two thresholds apply to.")
    ] = "priority",
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="Draw the results: .png, .svg or .pdf.")
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Measure what priorities, pacing and partitions do to tail latency and throughput.

    Requests run on the most urgent device while the least urgent one saturates the card. It takes
    about a minute and a half on a GPU.
    """
    from gpustream import bench
    from gpustream.bench.plot import plot_format
    from gpustream.bench.verdict import gate

    _check_gate(arm, max_p99_ratio, min_throughput_ratio)
    if plot is not None:
        plot_format(plot)
    if config == arrivals == "-":
        raise InputError("the config and the arrivals cannot both come from stdin")
    if cupy:
        urgent, background = _cupy_pair(urgent or background, simulate)
    # What a user's code prints must not get into the results.
    with contextlib.redirect_stdout(sys.stderr):
        request = workloads.load_workload("--urgent", urgent)
        step = workloads.load_workload("--background", background)
        with (
            _open(config, simulate, sms) as runtime,
            _progress_bar() as progress,
            workloads.explained("the workload") if request or step else contextlib.nullcontext(),
        ):
            report = bench.run(
                runtime,
                urgent=request,
                background=step,
                sweep=sweep,
                arrivals=arrivals,
                rate=rate,
                duration_s=duration,
                seed=seed,
                progress=progress,
            )

    is_gated = max_p99_ratio is not None or min_throughput_ratio is not None
    outcome = gate(report, arm, max_p99_ratio, min_throughput_ratio) if is_gated else None
    if as_json:
        output.print_json({**report.to_json(), "gate": outcome and dataclasses.asdict(outcome)})
    else:
        _print(report)
        if outcome:
            output.print_wrapped(f"{'PASS' if outcome.passed else 'FAIL'} {arm}: {outcome.reason}.")
    if plot is not None:
        report.plot(plot)
    raise typer.Exit(output.EXIT_FAILED if outcome and not outcome.passed else output.EXIT_OK)


def _check_gate(arm: str, max_p99_ratio: float | None, min_throughput_ratio: float | None) -> None:
    from gpustream.bench.arms import NAMES

    if arm not in NAMES and not re.fullmatch(r"level(0|-\d+)", arm):
        known = f"{', '.join(NAMES)} or a level of --sweep such as level-2"
        raise InputError(f"--arm is {known}, not {quote(arm)}{did_you_mean(arm, NAMES)}")
    if max_p99_ratio is not None and not 0 < max_p99_ratio < math.inf:
        raise InputError(f"--max-p99-ratio is a ratio such as 1.05, not {max_p99_ratio:g}")
    if min_throughput_ratio is not None and not 0 <= min_throughput_ratio <= 1:
        raise InputError(f"--min-throughput-ratio is from 0 to 1, not {min_throughput_ratio:g}")


def _cupy_pair(other: str | None, simulate: list[str] | None) -> tuple[str, str]:
    from gpustream.runtime.machine import simulated_host

    if other:
        raise InputError("--cupy gives both workloads, so leave out --urgent and --background")
    if simulated_host(simulate or None) is not None:
        raise InputError("CuPy cannot run on the simulator; leave out --cupy, or use a GPU")
    if importlib.util.find_spec("cupy") is None:
        raise InputError("--cupy needs CuPy: pip install cupy-cuda13x, or cupy-cuda12x")
    return f"{_CUPY_PAIR}:urgent", f"{_CUPY_PAIR}:background"


def _open(
    config: str | None, simulate: list[str] | None, sms: list[str] | None
) -> gpustream.Runtime:
    pair = [
        gpustream.Slice(priority="high", grow=True, name="urgent"),
        gpustream.Slice(grow=True, name="background"),
    ]
    described = pair if config is None else config
    return gpustream.Runtime(described, simulate=simulate or None, sms=options.parse_sms(sms))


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


def _print(report: Report) -> None:
    gpu, traffic, devices = report.gpu, report.traffic, report.devices
    if report.simulated:
        output.print_text("SIMULATED: these figures are a model's, not a GPU's.")
    output.print_text(
        f"{visible(gpu['name'])}{' (simulated)' * report.simulated}, {gpu['sm_count']} SMs, "
        f"CUDA {gpu['driver_cuda_version']} driver\n"
        f"Requests on {devices['urgent']}, background on {devices['background']}\n"
        f"{counted(report.arms[0].samples, 'sample')} an arm: "
        f"{visible(traffic['file'] or traffic['arrivals'])} arrivals, "
        f"{traffic['rate_per_s']:,.6g} a second "
        f"for {traffic['duration_s']:.6g} s, in {traffic['repeats']} repeats"
    )
    has_gil = report.arms[0].gil_wait_p99_us is not None
    headers = ["arm", "setup", "p50 ms", "p99 ms", "max ms", "p99 / alone (95%)", "background kept"]
    for load, arms in report.loads.items():
        output.print_text(f"\nLoad: {load}")
        output.print_table(
            headers + ["GIL wait p99 ms"] * has_gil, (_row(arm, has_gil) for arm in arms.values())
        )
    output.print_text()
    for left in report.left_out:
        output.print_wrapped(f"Left out {left.name or left.load}: {left.reason}.")
    for note in report.notes:
        output.print_wrapped(f"Note: {note.message}")
    output.print_wrapped(report.verdict)


def _row(arm: ArmResult, has_gil: bool) -> list[str]:
    if arm.background_priority is None:
        setup = "no background"
    elif arm.name == "partition":
        setup = f"{arm.urgent_sm_count} : {arm.background_sm_count} SMs"
    else:
        setup = f"priority {arm.urgent_priority} : {arm.background_priority}"
    if arm.overloaded:
        doubt = " (overloaded)"
    elif arm.name == "alone":
        doubt = ""
    else:
        doubt = " ({:.2f}-{:.2f})".format(*i) if (i := arm.p99_ratio_interval) else " (uncertain)"
    return [
        arm.name,
        setup,
        *(f"{us / 1000:.3f}" for us in (arm.p50_us, arm.p99_us, arm.max_us)),
        f"{arm.p99_ratio:.2f}{doubt}",
        "-" if arm.background_priority is None else f"{arm.background_throughput_ratio:.0%}",
        *[f"{(arm.gil_wait_p99_us or 0) / 1000:.3f}"] * has_gil,
    ]
