"""`gpustream settings`: each process-level setting, its origin, and conflicts between configs."""

from __future__ import annotations

import dataclasses
from typing import Annotated

import typer

from gpustream._util import files
from gpustream._util.wording import counted, visible
from gpustream.cli import options, output, verdicts
from gpustream.config.notices import ReadConfig
from gpustream.config.schema import ConfigProto
from gpustream.errors import InputError
from gpustream.loading import read_config
from gpustream.planning import Finding
from gpustream.planning.fleet import unreadable
from gpustream.planning.gpus import any_simulated
from gpustream.planning.model import Host, Setting
from gpustream.planning.planner import plan_config
from gpustream.planning.process import Session, Threads, open_in_turn
from gpustream.planning.settings import DEFINITIONS
from gpustream.planning.waivers import Policy

_NO_CONFIG = "<no config>"
_ONE_THREAD = (
    "To keep computation on one thread, set intra_op_parallelism_threads: 1 and "
    "inter_op_parallelism_threads: -1 in the process's first config, with no pools of the "
    "session's own; or set TF_NUM_INTRAOP_THREADS=1 and TF_NUM_INTEROP_THREADS=-1."
)
# The table says what gpustream acts on, and the rest is for `validate`.
_LEFT_TO_VALIDATE = (
    "not-acted-on",
    "checks-skipped",
    "fraction-serving-flag",
    "threads-serving-flag",
)


def command(
    configs: Annotated[
        list[str] | None,
        typer.Argument(metavar="CONFIG", help="Configs, in the order that a process opens them."),
    ] = None,
    gpu: options.GpuOption = None,
    env: options.EnvOption = None,
    strict: verdicts.StrictOption = False,
    ignore: verdicts.IgnoreOption = None,
    form: verdicts.FormOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Show each process-level setting with its origin, and TensorFlow's real thread counts.

    With several configs, say what TensorFlow would ignore or reject of each later one.
    """
    policy, host = Policy(strict, ignore), options.host_from_options(gpu, env)
    by_path = {path: _read(path, form, host) for path in dict.fromkeys(configs or ())}
    reads = [(files.source_name(path), by_path[path]) for path in configs or ()]
    reads = reads or [(_NO_CONFIG, ReadConfig(ConfigProto(), "text", _NO_CONFIG))]
    sessions = iter(open_in_turn([read for _, read in reads if isinstance(read, ReadConfig)], host))

    simulated = any_simulated(host.gpus)
    reports, exit_code = [], output.EXIT_OK
    said_of_variables: set[Finding] = set()
    for index, (source, read) in enumerate(reads):
        if isinstance(read, InputError):
            session, findings = None, policy.keep([unreadable(read)])
            exit_code = max(exit_code, output.exit_code_for(read))
        else:
            session = next(sessions)
            own = (each for each in session.plan.findings if each.code not in _LEFT_TO_VALIDATE)
            findings = policy.keep((*session.conflicts, *own))
            exit_code = max(exit_code, output.EXIT_FAILED * policy.fails(findings))
        if as_json:
            reports.append({**_to_json(source, session, findings), "simulated": simulated})
        else:
            heading = visible(source) + (" (on simulated GPUs)" if simulated else "")
            output.print_text(("\n" if index else "") + heading)
            _print(session, [each for each in findings if each not in said_of_variables])
            said_of_variables |= {each for each in findings if each.field in host.env}
    if as_json:
        output.print_json({"results": reports, "one_thread": _ONE_THREAD})
    else:
        output.print_text()
        output.print_wrapped(_ONE_THREAD)
    raise typer.Exit(exit_code)


def _read(path: str, form: str | None, host: Host) -> ReadConfig | InputError:
    try:
        read = read_config(path, form=form, whole=False)
        plan_config(read, host)  # raises if this host's GPUs give the config too many devices
    except InputError as error:
        return error
    return read


def _to_json(
    source: str, session: Session | None, findings: tuple[Finding, ...]
) -> dict[str, object]:
    threads = session and session.threads
    return {
        "source": source,
        "ok": all(finding.severity != "error" for finding in findings),
        "settings": [dataclasses.asdict(each) for each in session.plan.settings] if session else [],
        "threads": threads
        and {**dataclasses.asdict(threads), "single_threaded": threads.single_threaded},
        "findings": [dataclasses.asdict(finding) for finding in findings],
    }


def _print(session: Session | None, findings: list[Finding]) -> None:
    if session:
        output.print_table(
            ("SETTING", "VALUE", "ORIGIN", "STEERS"), map(_row, session.plan.settings)
        )
    if session and session.threads:
        output.print_text()
        output.print_wrapped(_describe(session.threads))
    verdicts.print_findings(findings)


def _row(setting: Setting) -> tuple[str, ...]:
    definition, value = DEFINITIONS[setting.name], setting.value
    if value is None:
        shown = f"({definition.default_means})"
    else:
        shown = str(value).lower() if isinstance(value, bool) else str(value) or '""'
    is_ours = definition.variable and definition.variable.name.startswith("GPUSTREAM_")
    steers = "gpustream" if is_ours else "both" if definition.runtime else "TensorFlow"
    return setting.name, shown, setting.origin, steers


def _describe(threads: Threads) -> str:
    def size(count: int | None) -> str:
        return "one thread a CPU" if count is None else counted(count, "thread")

    pools = " and ".join(map(size, threads.inter_op_pools))
    inter = {
        "process": f"{pools}, shared by the process",
        "session": f"{pools}, the session's own",
        "caller": "the calling thread",
    }[threads.inter_op_owner]
    single = " Computation stays on one thread." if threads.single_threaded else ""
    return f"TensorFlow really uses: intra-op {size(threads.intra_op)}; inter-op {inter}.{single}"
