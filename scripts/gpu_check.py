"""A check on a GPU in two calls of under ten minutes: "right" for the results, "fast" for times.

    make gpu-check [GPU_CHECK="--only fast --out FOLDER"]

It needs no network, so this Python must have the build and test requirements. Every step is a
process of its own with a time limit, and only a failed build or a missing GPU stops the rest.

To add a step, yield it from `is_it_right` or `how_fast`. It passes with exit code 0, and 77 says
that the machine lacks a library for it.
"""

from __future__ import annotations

import argparse
import dataclasses
import math
import os
import re
import resource
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gpu_check_build
from gpu_check_step import OK, Outcome, Step, run

ROOT = Path(__file__).resolve().parent.parent
EXAMPLE = "examples/serve-and-batch.pbtxt"
TIME_LIMIT_S = 540
REHEARSAL_PATIENCE = 6  # its machine may have a tenth of the cores
# A test that is stuck in the driver ignores --timeout, and faulthandler still shows its stack.
PYTEST = (
    f"{shlex.quote(str(ROOT / 'scripts/pytest_at_once.py'))} -q --tb short -p no:cacheprovider "
    "--timeout 60 -o faulthandler_timeout=45"
)
ON_HARDWARE = "-m 'hardware and not soak'"

GPUS = Step("gpus", "-m gpustream gpus --json", 20)
HARDWARE_TESTS = Step("hardware-tests", f"-m pytest -q --collect-only {ON_HARDWARE}", 40)


def is_it_right() -> Iterator[Step]:
    """The most telling first, in case time runs out."""
    yield Step("live-checks", f"-m gpustream validate {EXAMPLE} --live", 30)
    # Only NVIDIA's own runtime and libraries can show that they work behind the wrappers of `run`.
    yield Step("torch-cap", "benchmarks/library_caps.py torch", 40)
    yield Step("jax-cap", "benchmarks/library_caps.py jax", 40)
    # Only these check the values that PyTorch and CuPy compute under gpustream's hooks.
    yield Step("libraries", f"{PYTEST} -m 'not soak' tests/libraries", 240)
    yield Step("partitions", f"-m gpustream validate {EXAMPLE} --live --sms /GPU:0=32", 30)
    yield Step("driver-facts", "benchmarks/driver_facts.py", 40)
    yield Step("library-facts", "benchmarks/library_facts.py", 90)
    yield Step("first-launch", "benchmarks/library_facts.py first_launch", 30)
    yield HARDWARE_TESTS


def how_fast(out: Path, rehearse: bool) -> Iterator[Step]:
    def saved(name: str) -> str:
        return shlex.quote(str(out / name))

    bench = f"-m gpustream bench {EXAMPLE} --json"
    models = "-m gpustream bench --torch"
    # Enough requests for an interval, of the one load that is quick enough to serve that many.
    real = f"--load resnet50-graph --rate 150 --duration 5 --plot {saved('models.png')}"
    # The limit leaves bench the 90 s in which it gives up on an arm that hangs.
    yield Step("real-models", f"{models} {real} -o {saved('models.json')}", 200)
    yield Step("latency", f"{bench} --duration 4 --plot {saved('latency.png')}", 60)
    yield Step("swapping", "benchmarks/swapping.py", 120)
    yield Step("page-moves", "benchmarks/allocator_gpu.py", 20)
    yield Step("two-processes", "benchmarks/two_processes.py", 30)
    yield Step("two-jobs", "benchmarks/two_jobs.py", 60)
    yield Step("every-model", f"{models} --duration 0.5 -o {saved('all-models.json')}", 90)
    yield Step("cupy-latency", f"{bench} --cupy --duration 2", 40)
    if not rehearse:  # its peer is cuMemAllocAsync, which the stand-in lacks
        yield Step("allocator", "benchmarks/allocator.py --quick --only gpu", 120)  # it compiles
    yield Step("sweep", f"{bench} --sweep --duration 0.5 --plot {saved('sweep.png')}", 90)


def choose(calls: dict[str, list[Step]], only: Sequence[str], skip: Sequence[str]) -> list[Step]:
    """The steps in their usual order. A name is a step's, or a call's for all of its steps."""
    steps = [step for call in calls.values() for step in call]
    named = calls | {step.name: [step] for step in steps}
    if unknown := [name for name in (*only, *skip) if name not in named]:
        raise ValueError(f"there is no {unknown[0]!r}; choose from {', '.join(named)}")
    chosen = {step for name in only for step in named[name]}
    chosen -= {step for name in skip for step in named[name]}
    if not chosen:
        raise ValueError("that leaves no step to run")
    return [step for step in steps if step in chosen]


def run_steps(steps: Iterable[Step], run_one: Callable[[Step], Outcome]) -> Iterator[Outcome]:
    for step in steps:
        yield (outcome := run_one(step))
        if step is GPUS and outcome.verdict != OK:
            return
        if step is HARDWARE_TESTS:
            # Each file gets a process, since a faulting kernel ends all CUDA work in one.
            for path in dict.fromkeys(re.findall(r"^(tests/\S+\.py)::", outcome.output, re.M)):
                yield run_one(Step(path, f"{PYTEST} {ON_HARDWARE} {path}", 60))


def environment(site: Path) -> dict[str, str]:
    """This process's, with the build in front of any gpustream that is installed."""
    search_path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1"}
    env.pop("GPUSTREAM_SIMULATE", None)
    return env


def describe_machine(rehearse: bool) -> str:
    if rehearse:
        return "A rehearsal on the stand-in. Nothing below ran on a GPU."
    query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=20).stdout.strip()
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"nvidia-smi did not answer: {error}"


def format_table(outcomes: Sequence[Outcome]) -> str:
    rows = [f"| {each.step.name} | {each.verdict} | {each.seconds:.0f} |" for each in outcomes]
    return "\n".join(["| step | result | seconds |", "|---|---|---|", *rows])


def format_report(machine: str, outcomes: Sequence[Outcome]) -> str:
    lines = ["# GPU check", "", machine, "", format_table(outcomes)]
    for each in outcomes:
        lines += ["", f"## {each.step.name}", "", "````", f"$ python {each.step.arguments}"]
        lines += [each.output.rstrip(), "````"]
    return "\n".join(lines) + "\n"


def make_parser() -> argparse.ArgumentParser:
    def names(text: str) -> list[str]:
        return text.split(",")

    def seconds(text: str) -> float:
        if not 0 < float(text) < math.inf:
            raise ValueError(text)
        return float(text)

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    several: dict[str, Any] = {
        "type": names,
        "action": "extend",
        "default": [],
        "metavar": "NAME,...",
    }
    parser.add_argument("--only", **several, help="calls or steps (right; in a rehearsal, both)")
    parser.add_argument("--skip", **several, help="calls or steps to leave out")
    limit_help = f"({TIME_LIMIT_S}); a step that is not reached counts as failed"
    parser.add_argument("--time-limit", type=seconds, metavar="SECONDS", help=limit_help)
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT", ROOT / "build/gpu-check"))
    parser.add_argument("--rehearse", metavar="PYTHON", help="of an environment for the stand-in")
    return parser


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    out, rehearse = options.out.resolve(), options.rehearse is not None
    calls = {"right": list(is_it_right()), "fast": list(how_fast(out, rehearse))}
    try:
        steps = choose(
            calls, options.only or (list(calls) if rehearse else ["right"]), options.skip
        )
    except ValueError as error:
        parser.error(str(error))
    report = out / f"{'-'.join(name for name in calls if set(calls[name]) & set(steps))}.md"
    out.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a step that hangs is aborted for its stack

    python = [options.rehearse, "tests/standin/run.py"] if rehearse else [sys.executable]
    patience = REHEARSAL_PATIENCE if rehearse else 1
    deadline = time.monotonic() + (options.time_limit or TIME_LIMIT_S * patience)
    machine, env = describe_machine(rehearse), environment(ROOT / gpu_check_build.SITE)

    def run_with(python: Sequence[str], step: Step) -> Outcome:
        return run(
            dataclasses.replace(step, limit_s=step.limit_s * patience), python, deadline, env
        )

    outcomes = [gpu_check_build.build(ROOT, lambda step: run_with([sys.executable], step))]
    report.write_text(format_report(machine, outcomes))
    if outcomes[0].verdict == OK:
        for outcome in run_steps([GPUS, *steps], lambda step: run_with(python, step)):
            outcomes.append(outcome)
            report.write_text(format_report(machine, outcomes))
    print(f"\n{format_table(outcomes)}\n\nThe report is {report}")
    return int(any(each.has_failed for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
