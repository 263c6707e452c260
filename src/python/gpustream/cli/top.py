"""`gpustream top`: who holds what, on this host or on a Ray cluster."""

from __future__ import annotations

import contextlib
import io
import shutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import typer

from gpustream._util.sizes import format_size
from gpustream._util.wording import counted, excerpt, visible
from gpustream.cli import options, output

_REFRESH_S = 1.0
_UUID_CHARACTERS = len("GPU-12345678")
_OWN_SCREEN, _USUAL_SCREEN, _CLEAR = "\x1b[?1049h", "\x1b[?1049l", "\x1b[H\x1b[2J"

_Report = Mapping[str, Any]


def command(
    ray: Annotated[
        str | None,
        typer.Option("--ray", metavar="ADDRESS", help="Every GPU node of a Ray cluster, or auto."),
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Show this host's tenants, their limits and their use, without creating a context.

    On a terminal it refreshes until Ctrl-C; piped, or with --json, it prints once. With
    nvidia-ml-py it also shows the processes that use a GPU and are no tenants.
    """
    if ray is None:
        from gpustream.host.survey import survey

        _show(survey, as_json)
        return
    from gpustream.host.ray_cluster import Cluster

    with contextlib.closing(Cluster(ray)) as cluster:
        report = _show(cluster.survey, as_json)
    if any(node["error"] for node in report.get("nodes", ())):
        raise typer.Exit(output.EXIT_FAILED)


def _show(read: Callable[[], _Report], as_json: bool) -> _Report:
    report = read()
    if as_json:
        output.print_json(report)
    elif not sys.stdout.isatty():
        _print_report(report)
    else:
        try:
            print(end=_OWN_SCREEN)
            while True:
                print(end=_CLEAR + _one_screen(report), flush=True)
                time.sleep(_REFRESH_S)
                report = read()
        except KeyboardInterrupt:
            return {}
        finally:
            print(end=_USUAL_SCREEN)
    return report


def _one_screen(report: _Report) -> str:
    page = io.TextIOWrapper(io.BytesIO(), sys.stdout.encoding)
    with contextlib.redirect_stdout(page):
        _print_report(report)
    page.seek(0)
    lines, room = page.read().splitlines(), max(shutil.get_terminal_size().lines - 1, 1)
    if len(lines) > room:
        lines[room:] = [f"... and {counted(len(lines) - room, 'more line')}: pipe it to see all"]
    return "\n".join(lines)


def _print_report(report: _Report) -> None:
    if "nodes" not in report:
        _print_host(report)
    for index, node in enumerate(report.get("nodes", ())):
        output.print_text(("\n" if index > 0 else "") + f"Node {visible(node['node'])}")
        if node["error"]:
            output.print_wrapped(f"error: {node['error']}")
        else:
            tenants = [each for each in report["tenants"] if each["node"] == node["node"]]
            _print_host({**node, "tenants": tenants})


def _print_host(host: _Report) -> None:
    if host["gpus"]:
        headers = ("GPU", "NAME", "TOTAL", "PROMISED", "USED")
        output.print_table(headers, map(_gpu_cells, host["gpus"]))
        output.print_text()
    for gpu in host["gpus"]:
        if (excess_bytes := gpu["promised_bytes"] - gpu["total_bytes"]) > 0:
            output.print_wrapped(
                f"warning: {_short(gpu['gpu'])} is promised {format_size(excess_bytes)} more than "
                "it has, as after the ledger was removed. Lower a tenant with `gpustream limit`."
            )
    if host["tenants"]:
        _print_tenants(host["tenants"])
    else:
        output.print_text(f"No tenants in {visible(host['ledger'])}.")
    if host.get("waiting"):  # a node of a cluster may have an older release
        output.print_text("\nWaiting for room, first in line first:")
        queue = [(*_names(job), _size(job["reserve_bytes"])) for job in host["waiting"]]
        output.print_table(("ID", "NAME", "PID", "GPU", "WANTS"), queue)
    if host["outside"]:
        output.print_text("\nOutside the ledger, with no cap:")
        rows = [(p["pid"], _short(p["gpu"]), _size(p["used_bytes"])) for p in host["outside"]]
        output.print_table(("PID", "GPU", "USED"), rows)
    elif host["outside"] is None:
        output.print_text("\nOther processes are not shown: that needs nvidia-ml-py and a driver.")
    if host["unreadable"]:
        output.print_text(f"\nLive tenants with damaged files: {', '.join(host['unreadable'])}")


def _gpu_cells(gpu: _Report) -> Sequence[object]:
    name = "(simulated)" if gpu["simulated"] else gpu["name"] or "-"
    sizes = (_size(gpu[key]) for key in ("total_bytes", "promised_bytes", "used_bytes"))
    return _short(gpu["gpu"]), name, *sizes


def _print_tenants(tenants: Sequence[_Report]) -> None:
    """A column that would say nothing is left out."""
    columns = {"LIMIT": "limit_bytes", "USED": "used_bytes", "RESERVED": "reserved_bytes"}
    if any(each.get("reserve_bytes", 0) != each["limit_bytes"] for each in tenants):
        columns["PROMISED"] = "reserve_bytes"
    for key in ("peak_bytes", "uncounted_bytes", "swapped_bytes", "paused_s"):
        if any(each.get(key) for each in tenants):
            columns[key.partition("_")[0].upper()] = key

    def cells(tenant: _Report) -> Sequence[object]:
        figures = (
            f"{tenant.get(key, 0):.1f} s" if key == "paused_s" else _size(tenant.get(key))
            for key in columns.values()
        )
        return *_names(tenant), excerpt(tenant["priority"], 10), *figures

    output.print_table(("ID", "NAME", "PID", "GPU", "PRIORITY", *columns), map(cells, tenants))


def _names(tenant: _Report) -> Sequence[object]:
    return tenant["id"], excerpt(tenant["name"], 100), tenant["pid"], _short(tenant["gpu"])


def _short(uuid: str) -> str:
    """Enough to tell cards apart. The simulator's made-up UUIDs differ only at the end."""
    return f"{uuid[:_UUID_CHARACTERS]}..{uuid[-2:]}"


def _size(nbytes: int | None) -> str:
    return "-" if nbytes is None else format_size(nbytes)
