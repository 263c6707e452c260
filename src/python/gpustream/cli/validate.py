"""`gpustream validate`: the devices that configs give, and what is wrong with them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from itertools import chain, takewhile
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from gpustream._util.wording import quote
from gpustream.cli import options, output, verdicts
from gpustream.cli.reports import github, text
from gpustream.cli.reports.outcome import Outcome
from gpustream.errors import Error, InputError
from gpustream.loading import read_configs
from gpustream.planning.fleet import Hosts, Result, check_all
from gpustream.planning.gpus import describe_host
from gpustream.planning.waivers import Policy

_FORMATS = ("text", "json", "github")
_FROM_THE_FILE = (
    "gpus-unchecked",
    "gpu-shared",
    "limit-lost",
    "setting-ignored",
    "setting-rejected",
)


def command(
    configs: Annotated[
        list[str], typer.Argument(metavar="CONFIG", help="Configs in any form; - is stdin.")
    ],
    gpu: options.GpuOption = None,
    each: Annotated[
        list[str] | None,
        typer.Option(
            "--each",
            metavar="SPEC...",
            help="Check on several hosts, each described as for --gpu: --each t4 l4,l4 node.json.",
        ),
    ] = None,
    ray: Annotated[
        str | None,
        typer.Option("--ray", metavar="ADDRESS", help="Check on every GPU node of a Ray cluster."),
    ] = None,
    env: options.EnvOption = None,
    live: Annotated[
        bool, typer.Option("--live", help="Open the devices on this machine and test them.")
    ] = False,
    simulate: options.SimulateOption = None,
    sms: options.SmsOption = None,
    strict: verdicts.StrictOption = False,
    ignore: verdicts.IgnoreOption = None,
    form: verdicts.FormOption = None,
    report: Annotated[
        str | None,
        typer.Option(
            "--format", metavar="FORMAT", help="text, json, or github for annotations in Actions."
        ),
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Show the devices that each config gives, and all that is wrong with it.

    Without --gpu, --each, --ray or --simulate it uses this machine's GPUs. If there are none, it
    runs the checks that need no hardware.
    """
    if each and (gpu or simulate or live):
        raise InputError("--each describes the hosts, and takes no --gpu, --simulate or --live")
    if ray is not None and (each or gpu or simulate or live):
        raise InputError("--ray finds the hosts, and takes no --each, --gpu, --simulate or --live")
    if live and gpu:
        raise InputError("--live cannot build on a host that --gpu describes; use --simulate SPEC")
    if live and env:
        raise InputError("--live runs in this process: set variables in the shell, not with --env")
    report = _choose_format(report, as_json)
    policy, counts = Policy(strict, ignore), options.parse_sms(sms)
    hosts: Hosts
    if ray is not None:
        hosts = _ask_ray(ray, env)
    elif each:
        hosts = {spec: options.host_from_options([spec], env) for spec in each}
    else:
        hosts = {"": options.host_from_options(gpu, env, simulate)}
    is_fleet = "" not in hosts

    by_path: dict[str, list[list[Outcome]]] = {path: [] for path in configs}
    rows: list[list[Outcome]] = []
    for path in by_path:
        for results in check_all(read_configs(path, form=form), hosts, counts):
            row = [
                _test_live(result, policy, simulate, counts) if live else Outcome.of(result, policy)
                for result in results
            ]
            if report == "github":
                github.print_annotations(row)
            elif report == "text" and not is_fleet:
                text.print_outcome(row[0], first=not rows)
            by_path[path].append(row)
            rows.append(row)
    if report == "json":
        outcomes = chain.from_iterable(row for path in configs for row in by_path[path])
        output.print_json({"results": [outcome.to_json(live) for outcome in outcomes]})
    elif report == "text" and is_fleet:
        text.print_fleet(rows)
    raise typer.Exit(max(outcome.exit_code for row in rows for outcome in row))


def _ask_ray(address: str, env: Sequence[str] | None) -> Hosts:
    from gpustream.host.ray_cluster import Cluster

    given = options.host_from_options(["none"], env).env
    with contextlib.closing(Cluster(address)) as cluster:
        return cluster.hosts(given)


def _choose_format(report: str | None, as_json: bool) -> str:
    if report not in (None, *_FORMATS):
        raise InputError(f"--format is one of {', '.join(_FORMATS)}, not {quote(report)}")
    if as_json and report not in (None, "json"):
        raise InputError(f"--json and --format {report} ask for different reports; give one")
    return "json" if as_json else report or "text"


def _test_live(
    offline: Result, policy: Policy, simulate: Sequence[str] | None, sms: dict[str, int] | None
) -> Outcome:
    from gpustream.runtime.live import prove

    if failure := offline.failure or (offline.read and offline.read.refusal):
        return Outcome.of(dataclasses.replace(offline, failure=failure), policy)
    try:
        report = prove(offline.read, simulate=simulate or None, sms=sms)
    except Error as error:
        return Outcome.of(dataclasses.replace(offline, failure=error), policy)
    # The live checks open one config alone, and know nothing of its file or its process.
    others = (each for each in offline.plan.findings if each.code in _FROM_THE_FILE)
    findings = tuple(dict.fromkeys((*report.plan.findings, *others)))
    plan = dataclasses.replace(report.plan, findings=findings)
    return Outcome.of(dataclasses.replace(offline, plan=plan), policy, report)


class Command(TyperCommand):
    """Lets --each take several words, which the parser's options cannot."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {
            flag
            for parameter in self.params
            if not getattr(parameter, "is_flag", True)
            for flag in parameter.opts
        }
        return super().parse_args(ctx, _repeat_each(args, takes_value))


def _repeat_each(words: list[str], takes_value: set[str]) -> list[str]:
    """`--each a b` as `--each a --each b`.

    If that would leave no config, as when pre-commit appends the files, the configs begin at the
    first of the last words that describes no host.
    """
    more_hosts: list[int] = []
    last_run: list[int] = []
    has_config = in_each = False
    numbered = enumerate(words)
    for index, word in numbered:
        if word == "--":
            has_config |= index + 1 < len(words)
            break
        if word.startswith("-") and word != "-":
            if in_each := word.partition("=")[0] == "--each":
                last_run = []
            if word in takes_value:
                next(numbered, None)
        elif in_each:
            more_hosts.append(index)
            last_run.append(index)
        else:
            has_config = True
    spread = set(more_hosts)
    if not has_config:
        hosts = list(takewhile(lambda index: _is_host(words[index]), last_run))
        spread -= set(last_run[len(hosts) :])
    return [f"--each={word}" if index in spread else word for index, word in enumerate(words)]


def _is_host(word: str) -> bool:
    if word == "-" or word.startswith("/dev/"):  # a pipe can be read only once
        return False
    try:
        describe_host(word)
    except InputError:
        return False
    if all(isinstance(found, InputError) for found in read_configs(word)):
        return True
    raise InputError(f"{quote(word)} reads as a host and as a config; put -- before the configs")
