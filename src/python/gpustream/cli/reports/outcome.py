"""A result as the command judges it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpustream.cli import output, verdicts
from gpustream.config.notices import NoConfig
from gpustream.planning import Finding
from gpustream.planning.findings import by_severity
from gpustream.planning.fleet import Result
from gpustream.planning.gpus import any_simulated
from gpustream.planning.waivers import Policy

if TYPE_CHECKING:
    from gpustream.runtime.live import LiveReport

# A config in a file of its own may be meant for gpustream's runtime. The rest are TensorFlow's.
_ALONE = ("text", "json", "binary", "hex", "base64")


@dataclass(frozen=True)
class Outcome:
    result: Result
    exit_code: int
    live: LiveReport | None = None

    @classmethod
    def of(cls, result: Result, policy: Policy, live: LiveReport | None = None) -> Outcome:
        findings, read = policy.keep(result.plan.findings), result.read
        if read and not live and read.slices is None and (read.line or read.form not in _ALONE):
            findings = tuple(each for each in findings if each.code != "not-acted-on")
        plan = dataclasses.replace(result.plan, findings=findings)
        if result.failure:
            code = output.exit_code_for(result.failure)
        elif policy.fails(plan.findings) or (live and not live.ok):
            code = output.EXIT_FAILED
        else:
            code = output.EXIT_OK
        return cls(dataclasses.replace(result, plan=plan), code, live)

    def has(self, code: str) -> bool:
        return any(finding.code == code for finding in self.result.plan.findings)

    @property
    def verdict(self) -> str:
        """Such as "ok (1 note; TensorFlow accepts it)"."""
        plan = self.result.plan
        if isinstance(self.result.failure, NoConfig):
            return "FAILED (no config was found)"
        if self.has("unreadable") or self.has("host-unavailable"):
            return "FAILED (not checked)"
        parts = [verdicts.tally(plan.findings)]
        if self.exit_code and plan.ok and not self.result.failure and not self.live:
            parts[0] += ", under --strict"
        # That TensorFlow accepts a config which fails is no comfort, so it is left to the JSON.
        if self.result.read and self.result.read.slices is None:
            if plan.tensorflow_accepts is False:
                parts.append("TensorFlow refuses it")
            elif self.has("setting-unchecked"):
                parts.append("not everything was checked")
            elif plan.tensorflow_accepts and not self.exit_code:
                parts.append("TensorFlow accepts it")
        if self.has("gpus-unchecked") and not self.exit_code:
            parts.append("not every GPU was checked")
        if self.live and (checks := self.live.checks):
            passed = sum(check.ok for check in checks)
            where = " on simulated GPUs" if self.live.simulated else ""
            parts.append(f"{passed} of {len(checks)} live checks passed{where}")
        elif self.live or (self.result.failure and self.result.read):
            parts.append("live checks did not run")
        details = "; ".join(filter(None, parts))
        return ("FAILED" if self.exit_code else "ok") + (f" ({details})" if details else "")

    def to_json(self, live_was_asked: bool) -> dict[str, object]:
        result, read = self.result, self.result.read
        report: dict[str, object] = {"source": result.source}
        report |= {"place": read.place if read else "", "line": read and read.line}
        if result.host:
            report["host"] = result.host
        report |= {**result.plan.to_json(), "simulated": any_simulated(result.plan.gpus)}
        if self.live:
            report["live"] = self.live.to_json()
        elif live_was_asked:
            report["live"] = {
                "simulated": report["simulated"],
                "ok": False,
                "checks": [],
                "error": str(result.failure),
            }
        return report


def hosts_by_finding(row: Sequence[Outcome]) -> dict[Finding, str]:
    """One config's findings, each once, with " on t4, l4" or the like where hosts have names."""
    hosts: dict[Finding, list[str]] = {}
    for outcome in row:
        for finding in outcome.result.plan.findings:
            hosts.setdefault(finding, []).append(outcome.result.host)

    def where(names: list[str]) -> str:
        if len(names) == len(row) > 1:
            return " on every host"
        return f" on {'; '.join(names)}" if any(names) else ""

    return {finding: where(hosts[finding]) for finding in by_severity(hosts)}
