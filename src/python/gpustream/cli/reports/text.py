"""The report for people: one config on one host in full, or a table of configs against hosts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpustream._util.sizes import format_size
from gpustream._util.wording import counted, visible
from gpustream.cli import output, verdicts
from gpustream.cli.reports.outcome import Outcome, hosts_by_finding
from gpustream.planning import Plan
from gpustream.planning.gpus import any_simulated

if TYPE_CHECKING:
    from gpustream.runtime.live import LiveReport

_MOST_HOST_COLUMNS = 6


def print_outcome(outcome: Outcome, *, first: bool) -> None:
    result, title = outcome.result, visible(outcome.result.title)
    if not first:
        output.print_text()
    if outcome.has("unreadable"):
        output.print_error(result.failure)
        output.print_text(f"{title}: {outcome.verdict}")
        return
    output.print_text(title)
    _print_gpus(result.plan)
    if result.plan.devices:
        output.print_text()
        _print_devices(result.plan)
    verdicts.print_findings(result.plan.findings)
    if outcome.live and outcome.live.checks:
        _print_checks(outcome.live)
    if result.failure and not (outcome.has("code-fails") and result.read is None):
        output.print_error(result.failure)
    output.print_text()
    output.print_text(f"{title}: {outcome.verdict}")


def print_fleet(rows: Sequence[Sequence[Outcome]]) -> None:
    """Each config's findings, then the table. A row is one config on every host."""
    for row in rows:
        if all(outcome.has("unreadable") for outcome in row):
            output.print_error(row[0].result.failure)
        elif where := hosts_by_finding(row):
            output.print_text(visible(row[0].result.title))
            verdicts.print_findings(where, where)
            output.print_text()
    hosts = [
        each.result.host + (" (simulated)" if any_simulated(each.result.plan.gpus) else "")
        for each in rows[0]
    ]
    table = [["CONFIG", *hosts], *([row[0].result.title, *map(_cell, row)] for row in rows)]
    if len(hosts) > max(_MOST_HOST_COLUMNS, len(rows)):
        table = [list(column) for column in zip(*table, strict=True)]
        table[0][0] = "HOST"
    output.print_table(table[0], table[1:])
    failed = sum(bool(outcome.exit_code) for row in rows for outcome in row)
    scope = f"{counted(len(rows), 'config')} on {counted(len(hosts), 'host')}"
    output.print_text()
    output.print_text(f"{scope}: {f'{failed} FAILED' if failed else 'ok'}")


def _cell(outcome: Outcome) -> str:
    findings = outcome.result.plan.findings
    if outcome.exit_code:
        return f"FAILED ({findings[0].code})"
    warnings = verdicts.tally(each for each in findings if each.severity == "warning")
    return f"ok ({warnings})" if warnings else "ok"


def _print_gpus(plan: Plan) -> None:
    for ordinal, gpu in enumerate(plan.gpus or ()):
        free = f"{'an estimated ' if gpu.free_is_estimate else ''}{format_size(gpu.free_bytes)}"
        sms = "SMs unknown" if gpu.sm_count_is_estimate else f"{gpu.sm_count} SMs"
        output.print_wrapped(
            f"GPU {ordinal}: {gpu.name}{' (simulated)' if gpu.simulated else ''}, {sms}, "
            f"{format_size(gpu.total_bytes)} with {free} free"
        )


def _print_devices(plan: Plan) -> None:
    devices, unknown = plan.devices, "not known" if plan.gpus else "by the card"
    limits = [device.memory_limit_bytes for device in devices]
    columns: dict[str, Sequence[object]] = {
        "DEVICE": [device.name for device in devices],
        "GPU": [device.gpu for device in devices],
        "MEMORY LIMIT": [unknown if limit is None else format_size(limit) for limit in limits],
        "PRIORITY": [device.priority for device in devices],
    }
    if any(device.priority != device.tensorflow_priority for device in devices):
        columns["IN TENSORFLOW"] = [device.tensorflow_priority for device in devices]
    columns["GROWS"] = ["yes" if device.grow else "no" for device in devices]
    if any(f.code == "setting-unchecked" and "growth" in f.field for f in plan.findings):
        columns["GROWS"] = ["not known"] * len(devices)
    if any(device.sms for device in devices):
        columns["SMS"] = [device.sms or "shared" for device in devices]
    output.print_table(list(columns), zip(*columns.values(), strict=True))


def _print_checks(report: LiveReport) -> None:
    output.print_text()
    output.print_text(f"Live checks{' (simulated)' if report.simulated else ''}")
    rows = (
        ("ok" if check.ok else "FAILED", check.name, check.device or "", check.detail)
        for check in report.checks
    )
    output.print_table(("RESULT", "CHECK", "DEVICE", "DETAIL"), rows)
