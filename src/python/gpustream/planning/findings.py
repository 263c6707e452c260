"""What planning has to say about a config."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gpustream.config.notices import Severity
from gpustream.errors import ConfigError

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")

_CODES_BY_SEVERITY: Mapping[Severity, str] = {
    "error": """
        allocator-unknown  device-filter-invalid  entry-count-mismatch  fraction-invalid
        fraction-with-virtual-devices  gpu-missing  gpu-shared  host-unavailable  label-repeated
        limit-in-bytes  limit-invalid  limit-lost  limits-exceed-gpu  no-cpu-device  no-memory-left
        ordinal-count-mismatch  priority-count-mismatch  priority-out-of-range  session-refused
        setting-rejected  sms-device-unknown  sms-exceed-gpu  sms-unsupported
        thread-count-invalid  unified-memory-unsupported  unreadable  variable-fatal
        visible-list-invalid
    """,
    "warning": """
        allocator-uncapped  copy-streams-invalid  device-count-ignored  fraction-overridden
        gpu-dropped  gpus-filtered-out  growth-overridden  limit-below-page  limits-exceed-free
        limits-oversubscribed  mps-limit-exceeded  no-gpu  priorities-equal
        priority-misassigned  priority-unlikely  reserve-ignored  setting-ignored
        sms-may-not-fit  value-ignored  variable-malformed  variable-misspelt
    """,
    "note": """
        checks-skipped  cpu-image  cpu-only  empty-config  fewer-gpus-than-asked
        fraction-serving-flag  gpus-assumed  gpus-unchecked  headroom-low  limit-truncated
        mps-limit  not-acted-on  setting-inherited  setting-unused  shares-scaled  sms-near-limit
        sms-rounded  threads-serving-flag  unified-memory  variable-unknown
    """,
}
CODES: Mapping[str, Severity] = {
    code: severity for severity, codes in _CODES_BY_SEVERITY.items() for code in codes.split()
}


@dataclass(frozen=True)
class Finding:
    """One thing to know about a config.

    `code` is stable. `field` is a path in the config, a variable's name, or empty. `line` is
    where the config's file sets it, counted from 1, or None if that is not known.
    """

    code: str
    severity: Severity
    field: str
    message: str
    fix: str
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.severity} {describe_finding(self)}"


def raise_errors(findings: Iterable[Finding]) -> None:
    if errors := [finding for finding in findings if finding.severity == "error"]:
        raise ConfigError("\n".join(map(describe_finding, errors)), errors)


def describe_finding(finding: Finding) -> str:
    """Without its severity, which an exception or a log record gives in its own way."""
    place = f"{finding.field}: " if finding.field else ""
    return f"[{finding.code}] {place}{finding.message} Fix: {finding.fix}"


class Findings:
    """Collects findings, and with them TensorFlow's verdict."""

    def __init__(self, found: Iterable[Finding] = ()) -> None:
        self._found = dict.fromkeys(found)
        self.refused_with_a_gpu = False
        self.refused_anywhere = False

    def add(self, code: str, field: str, message: str, fix: str) -> None:
        self._found[Finding(code, CODES[code], field, message, fix)] = None

    def refuse(
        self, code: str, field: str, message: str, fix: str, *, anywhere: bool = False
    ) -> None:
        """An error of TensorFlow's own. It makes most checks only on a host that has a GPU."""
        self.add(code, field, message, fix)
        self.refused_with_a_gpu = True
        self.refused_anywhere |= anywhere

    def has(self, code: str) -> bool:
        return any(found.code == code for found in self._found)

    def by_severity(self) -> tuple[Finding, ...]:
        return by_severity(self._found)


def by_severity(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda found: SEVERITIES.index(found.severity)))
