"""The configs of a file against several hosts: one result for each pair."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gpustream._util.unreadable import Unreadable
from gpustream._util.wording import counted
from gpustream.config.notices import Fails, Found, ReadConfig
from gpustream.errors import Error, InputError
from gpustream.planning.findings import Finding, Findings
from gpustream.planning.model import Host, Plan
from gpustream.planning.planner import host_of, with_lines
from gpustream.planning.process import plan_in_process
from gpustream.planning.sharing import Sharing
from gpustream.planning.visibility import shown_gpus

#: Each host by its name, or why it could not be described. A lone host's name is empty.
Hosts: TypeAlias = Mapping[str, Host | Error]
_Checked: TypeAlias = tuple[Plan, Error | None]


@dataclass(frozen=True)
class Result:
    """One config on one host. With a `failure`, the plan has no devices and one finding."""

    source: str
    #: The source, with what tells this config from the file's others.
    title: str
    host: str
    plan: Plan
    read: ReadConfig | None = None
    failure: Error | None = None


def check_all(
    reads: Sequence[Found], hosts: Hosts, sms: Mapping[str, int] | None = None
) -> Iterator[list[Result]]:
    """For each config of one file, its result on each host."""
    source = reads[0].source
    titles = [read.title if isinstance(read, ReadConfig) else source for read in reads]
    uses = Counter(titles)
    by_host = {name: _check_each(reads, host, sms) for name, host in hosts.items()}
    for index, (read, title) in enumerate(zip(reads, titles, strict=True)):
        known = read if isinstance(read, ReadConfig) else None
        is_vague = len(reads) > 1 and (title == source or uses[title] > 1)
        if is_vague and read.line:
            title += f" at line {read.line}"
        checked = ((name, *column[index]) for name, column in by_host.items())
        yield [Result(source, title, name, plan, known, error) for name, plan, error in checked]


def unreadable(error: InputError) -> Finding:
    line = error.line if isinstance(error, Unreadable) else None
    if isinstance(error, Fails):
        fix = "Mend that line. Nothing else was checked."
        return Finding("code-fails", "error", "", str(error), fix, line)
    fix = "Mend the file, or name its form with --from."
    return Finding("unreadable", "error", "", str(error), fix, line)


def _check(read: Found, host: Host | Error, sms: Mapping[str, int] | None) -> _Checked:
    def failed(error: Error, finding: Finding) -> tuple[Plan, Error]:
        return Plan(None, (), (finding,), host.gpus if isinstance(host, Host) else None, ()), error

    if isinstance(read, Unreadable):
        return failed(read, unreadable(read))
    if isinstance(host, Error):
        message = f"Nothing was checked: {str(host).rstrip('.')}."
        fix = "Mend the host, or take it out of the fleet."
        return failed(host, Finding("host-unavailable", "error", "", message, fix))
    try:
        plan = plan_in_process(read, host, sms)
    except InputError as error:
        return failed(error, unreadable(error))
    findings = (*plan.findings, *_unchecked(plan, host_of(read, host, Findings())))
    return dataclasses.replace(plan, findings=findings), None


def _check_each(
    reads: Sequence[Found], host: Host | Error, sms: Mapping[str, int] | None
) -> list[_Checked]:
    checked = [_check(read, host, sms) for read in reads]
    sharing = Sharing(host) if isinstance(host, Host) else None
    for index, (read, (plan, error)) in enumerate(zip(reads, checked, strict=True)):
        if sharing and isinstance(read, ReadConfig):
            findings = (*plan.findings, *with_lines(sharing.findings(read), read))
            checked[index] = dataclasses.replace(plan, findings=findings), error
    return checked


def _unchecked(plan: Plan, host: Host) -> Iterator[Finding]:
    """Several cards are easily taken for several hosts, each of which has passed."""
    if len(gpus := host.gpus or ()) < 2:
        return
    shown = shown_gpus(host, Findings())
    used = {shown[device.gpu] for device in plan.devices if 0 <= device.gpu < len(shown)}
    if not (unused := [index for index in range(len(gpus)) if index not in used]):
        return
    by_name: dict[str, list[str]] = {}
    for index in unused:
        by_name.setdefault(gpus[index].name, []).append(str(index))
    cards = "; ".join(f"GPU {', '.join(each)} ({name})" for name, each in by_name.items())
    message = (
        f"The {counted(len(gpus), 'GPU')} are taken as one host. Not checked, since the config "
        f"gives no device there: {cards}."
    )
    fix = "To check each kind of card as a host of its own, use --each with one card to a SPEC."
    yield Finding("gpus-unchecked", "note", "", message, fix)
