"""`gpustream validate`: the devices that configs give, and what is wrong with them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from gpustream._util import files
from gpustream._util.sizes import format_size
from gpustream._util.wording import visible
from gpustream.cli import options, output, verdicts
from gpustream.config import ReadConfig, read_config
from gpustream.errors import Error, InputError
from gpustream.planning import Plan, PlannedDevice
from gpustream.planning.gpus import any_simulated
from gpustream.planning.model import Host
from gpustream.planning.planner import plan_config
from gpustream.planning.waivers import Policy

if TYPE_CHECKING:
    from gpustream.runtime.live import LiveReport


@dataclass(frozen=True)
class _Result:
    source: str
    plan: Plan
    live: LiveReport | None = None
    failure: Error | None = None  # what stopped the reading, or the live checks


def command(
    configs: Annotated[
        list[str], typer.Argument(metavar="CONFIG", help="Configs in any form; - is stdin.")
    ],
    gpu: options.GpuOption = None,
    env: options.EnvOption = None,
    live: Annotated[
        bool, typer.Option("--live", help="Build the devices on this machine and prove them.")
    ] = False,
    simulate: options.SimulateOption = None,
    sms: options.SmsOption = None,
    strict: verdicts.StrictOption = False,
    ignore: verdicts.IgnoreOption = None,
    form: verdicts.FormOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Show the devices that each config gives, and all that is wrong with it.

    Without --gpu or --simulate it uses this machine's GPUs. If there are none, it runs the checks
    that need no hardware.
    """
    if live and gpu:
        raise InputError("--live cannot build on a host that --gpu describes; use --simulate SPEC")
    if live and env:
        raise InputError("--live runs in this process: set variables in the shell, not with --env")
    policy, counts = Policy(strict, ignore), options.parse_sms(sms)
    host = options.host_from_options(gpu, env, simulate)

    results: dict[str, _Result] = {}
    for path in dict.fromkeys(configs):
        try:
            read = read_config(path, form=form)
            result = _Result(files.source_name(path), plan_config(read, host, counts))
        except InputError as error:
            result = _unreadable(path, host, error)
        else:
            result = _prove(result, read, simulate, counts) if live else result
        plan = dataclasses.replace(result.plan, findings=policy.keep(result.plan.findings))
        results[path] = dataclasses.replace(result, plan=plan)
        if not as_json:
            _print(results[path], policy, first=len(results) == 1)
    if as_json:
        output.print_json({"results": [_to_json(results[path], live) for path in configs]})
    raise typer.Exit(max(_exit_code(result, policy) for result in results.values()))


def _unreadable(path: str, host: Host, error: InputError) -> _Result:
    plan = Plan(None, (), (verdicts.unreadable(error),), host.gpus, ())
    return _Result(files.source_name(path), plan, failure=error)


def _prove(
    offline: _Result, read: ReadConfig, simulate: Sequence[str] | None, sms: dict[str, int] | None
) -> _Result:
    from gpustream.runtime.live import prove

    try:
        report = prove(read, simulate=simulate or None, sms=sms)
    except Error as error:
        return dataclasses.replace(offline, failure=error)
    return _Result(offline.source, report.plan, report)


def _exit_code(result: _Result, policy: Policy) -> int:
    if result.failure:
        return output.exit_code_for(result.failure)
    if result.live and not result.live.ok:
        return output.EXIT_FAILED
    return output.EXIT_FAILED if policy.fails(result.plan.findings) else output.EXIT_OK


def _to_json(result: _Result, live: bool) -> dict[str, object]:
    report = {"source": result.source, **result.plan.to_json()}
    report["simulated"] = any_simulated(result.plan.gpus)
    if result.live:
        report["live"] = result.live.to_json()
    elif live:
        error = str(result.failure)
        report["live"] = {
            "simulated": report["simulated"],
            "ok": False,
            "checks": [],
            "error": error,
        }
    return report


def _print(result: _Result, policy: Policy, *, first: bool) -> None:
    plan, source = result.plan, visible(result.source)
    if not first:
        output.print_text()
    if any(finding.code == "unreadable" for finding in plan.findings):
        output.print_error(result.failure)
        output.print_text(f"{source}: FAILED (cannot be read)")
        return
    output.print_text(source)
    _print_gpus(plan)
    if plan.devices:
        output.print_text()
        _print_devices(plan.devices)
    verdicts.print_findings(plan.findings)
    if result.live and result.live.checks:
        _print_checks(result.live)
    if result.failure:
        output.print_error(result.failure)
    output.print_text()
    output.print_text(f"{source}: {_verdict(result, policy)}")


def _print_gpus(plan: Plan) -> None:
    for ordinal, gpu in enumerate(plan.gpus or ()):
        free = f"{'an estimated ' * gpu.free_is_estimate}{format_size(gpu.free_bytes)}"
        output.print_wrapped(
            f"GPU {ordinal}: {gpu.name}{' (simulated)' * gpu.simulated}, {gpu.sm_count} SMs, "
            f"{format_size(gpu.total_bytes)} with {free} free"
        )


def _print_devices(devices: Sequence[PlannedDevice]) -> None:
    limits = [device.memory_limit_bytes for device in devices]
    columns: dict[str, Sequence[object]] = {
        "DEVICE": [device.name for device in devices],
        "GPU": [device.gpu for device in devices],
        "MEMORY LIMIT": [
            "by the card" if limit is None else format_size(limit) for limit in limits
        ],
        "PRIORITY": [device.priority for device in devices],
    }
    if any(device.priority != device.tensorflow_priority for device in devices):
        columns["IN TENSORFLOW"] = [device.tensorflow_priority for device in devices]
    columns["GROWS"] = ["yes" if device.grow else "no" for device in devices]
    if any(device.sms for device in devices):
        columns["SMS"] = [device.sms or "shared" for device in devices]
    output.print_table(list(columns), zip(*columns.values(), strict=True))


def _print_checks(report: LiveReport) -> None:
    output.print_text()
    output.print_text(f"Live checks{' (simulated)' * report.simulated}")
    rows = (
        ("ok" if check.ok else "FAILED", check.name, check.device or "", check.detail)
        for check in report.checks
    )
    output.print_table(("RESULT", "CHECK", "DEVICE", "DETAIL"), rows)


def _verdict(result: _Result, policy: Policy) -> str:
    accepts = result.plan.tensorflow_accepts
    parts = [verdicts.tally(result.plan.findings)]
    if accepts is not None:
        parts.append(f"TensorFlow {'accepts' if accepts else 'refuses'} it")
    if result.live and (checks := result.live.checks):
        passed = sum(check.ok for check in checks)
        where = " on simulated GPUs" * result.live.simulated
        parts.append(f"{passed} of {len(checks)} live checks passed{where}")
    elif result.live or result.failure:
        parts.append("live checks did not run")
    details = "; ".join(filter(None, parts))
    return ("FAILED" if _exit_code(result, policy) else "ok") + f" ({details})" * bool(details)
