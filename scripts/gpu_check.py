"""First contact with a GPU: a build, the tests, the driver's facts and benchmarks in one report.

    make gpu-check [GPU_CHECK="--out FOLDER"]

It needs no network, so this Python must have the build and test requirements. Every step is a
process of its own with a time limit, and only a failed build or a missing GPU stops the rest.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SITE = "build/gpu-check/site"
EXAMPLE = "examples/serve-and-batch.pbtxt"
TIME_LIMIT_S = 465
PYTEST = "-m pytest -q --timeout 60 --tb short -p no:cacheprovider"
REHEARSAL_PATIENCE = 6  # its machine may have a tenth of the cores


@dataclass(frozen=True)
class Step:
    name: str
    arguments: str  # to Python
    limit_s: int


@dataclass(frozen=True)
class Outcome:
    step: Step
    verdict: str
    seconds: float = 0
    output: str = ""


BUILD = Step(
    "build",
    f"-m pip install --no-build-isolation --no-deps --no-index --upgrade --target {SITE} "
    "--config-settings build-dir=build/gpu-check/cmake .",
    240,
)


def hardware_test_steps(python: Sequence[str], env: dict[str, str]) -> Iterator[Step]:
    """A process for each file that has any, since a faulting kernel ends all CUDA work in one."""
    wanted = "-m 'hardware and not soak'"
    listing = Step("collection", f"-m pytest -q --collect-only {wanted}", 40)
    found = run(listing, python, math.inf, env).output
    files = dict.fromkeys(re.findall(r"^(tests/\S+\.py)::", found, re.MULTILINE))
    if not files or re.search(r"^ERROR ", found, re.MULTILINE):
        yield listing  # again, for the report to show what is wrong
    for path in files:
        yield Step(path, f"{PYTEST} {wanted} {path}", 60)


def steps(out: Path, hardware_tests: Iterable[Step], rehearse: bool) -> Iterator[Step]:
    """The most telling first, in case time runs out."""

    def saved(name: str) -> str:
        return shlex.quote(str(out / name))

    bench = f"-m gpustream bench {EXAMPLE} --json"
    models = "-m gpustream bench --torch"
    libraries = f"{PYTEST} -m 'not soak' tests/libraries"
    yield Step("GPUs", "-m gpustream gpus --json", 20)
    yield Step("live checks", f"-m gpustream validate {EXAMPLE} --live", 30)
    yield Step("partitions", f"-m gpustream validate {EXAMPLE} --live --sms /GPU:0=32", 30)
    yield Step("driver facts", "benchmarks/driver_facts.py", 30)
    yield Step("a neighbour during page moves", "benchmarks/allocator_gpu.py", 20)
    yield Step("library facts", "benchmarks/library_facts.py", 60)
    # Enough requests for an interval, of the one load that is quick enough to serve that many.
    real = f"--load resnet50-graph --rate 150 --duration 5 --plot {saved('models.png')}"
    yield Step("real models", f"{models} {real} -o {saved('models.json')}", 100)
    yield Step("latency", f"{bench} --duration 4 --plot {saved('latency.png')}", 60)
    yield Step("two processes", "benchmarks/two_processes.py", 30)
    yield from hardware_tests
    yield Step("libraries with install()", f"{libraries} --route install", 150)
    yield Step("libraries on a MemPool", f"{libraries} --route pool", 60)
    yield Step("every real model", f"{models} --duration 0.5 -o {saved('all-models.json')}", 90)
    yield Step("latency with CuPy", f"{bench} --cupy --duration 2", 40)
    if not rehearse:  # its peer is cuMemAllocAsync, which the stand-in lacks
        yield Step("allocator", "benchmarks/allocator.py --quick --only gpu", 120)  # it compiles
    yield Step("latency sweep", f"{bench} --sweep --duration 0.5 --plot {saved('sweep.png')}", 90)


def run(step: Step, python: Sequence[str], deadline: float, env: dict[str, str]) -> Outcome:
    start = time.monotonic()
    if deadline - start < 2:
        return Outcome(step, "NOT RUN: out of time")
    with subprocess.Popen(
        [*python, *shlex.split(step.arguments)],
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=min(step.limit_s, deadline - start))
            code = process.returncode
            verdict = "ok" if code == 0 else f"FAILED: exit code {code}"
        except subprocess.TimeoutExpired:
            verdict = "FAILED: timed out"
            output = ""
        finally:
            with contextlib.suppress(ProcessLookupError):  # its children may hold the GPU
                os.killpg(process.pid, signal.SIGKILL)
        output = output or process.communicate()[0]
    return Outcome(step, verdict, time.monotonic() - start, output)


def describe_machine(rehearse: bool) -> str:
    if rehearse:
        return "A rehearsal on the stand-in. Nothing below ran on a GPU."
    query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=20).stdout.strip()
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"nvidia-smi did not answer: {error}"


def format_report(machine: str, outcomes: Sequence[Outcome]) -> str:
    lines = ["# GPU check", "", machine, "", "| step | result | seconds |", "|---|---|---|"]
    lines += [f"| {each.step.name} | {each.verdict} | {each.seconds:.0f} |" for each in outcomes]
    for each in outcomes:
        lines += ["", f"## {each.step.name}", "", "````", f"$ python {each.step.arguments}"]
        lines += [each.output.rstrip(), "````"]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT", ROOT / "build/gpu-check"))
    parser.add_argument("--rehearse", metavar="PYTHON", help="of an environment for the stand-in")
    options = parser.parse_args()
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)

    rehearse = options.rehearse is not None
    python = [options.rehearse, "tests/standin/run.py"] if rehearse else [sys.executable]
    patience = REHEARSAL_PATIENCE if rehearse else 1
    deadline = time.monotonic() + TIME_LIMIT_S * patience
    env = os.environ | {"PYTHONPATH": str(ROOT / SITE), "PYTHONUNBUFFERED": "1"}
    env.pop("GPUSTREAM_SIMULATE", None)
    machine, outcomes = describe_machine(rehearse), []
    for step in itertools.chain([BUILD], steps(out, hardware_test_steps(python, env), rehearse)):
        allowed = dataclasses.replace(step, limit_s=step.limit_s * patience)
        outcome = run(allowed, [sys.executable] if step is BUILD else python, deadline, env)
        outcomes.append(outcome)
        print(f"{step.name}: {outcome.verdict} ({outcome.seconds:.0f} s)", flush=True)
        (out / "report.md").write_text(format_report(machine, outcomes))
        if outcome.verdict != "ok" and step.name in ("build", "GPUs"):
            print(outcome.output[-4000:])
            break
    print(f"The report is {out / 'report.md'}")
    return int(any(each.verdict != "ok" for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
