"""`gpustream limit`: a new cap for a running tenant."""

from __future__ import annotations

from typing import Annotated

import typer

from gpustream._util.sizes import format_size
from gpustream._util.wording import visible
from gpustream.cli import options, output


def command(
    tenant: Annotated[str, typer.Argument(metavar="NAME_OR_ID", help="As `top` shows it.")],
    size: Annotated[str, typer.Argument(metavar="SIZE", help="8GiB, 500MB or 25%.")],
    as_json: options.JsonOption = False,
) -> None:
    """Change the cap of a running tenant of yours.

    Exits with 0 once the tenant has applied it, and with 1 and the reason if it cannot.
    """
    from gpustream.host.limit import change_limit
    from gpustream.host.survey import describe_tenant

    record = change_limit(tenant, size)
    rows = describe_tenant(record)
    if as_json:
        output.print_json({"tenants": rows})
        return
    limits = " and ".join(dict.fromkeys(format_size(row["limit_bytes"]) for row in rows))
    output.print_text(f"{visible(record.name)} (pid {record.pid}) is now limited to {limits}.")
