"""The keeper's program. The launcher reads its lines of JSON, each with a kind and a text."""

from __future__ import annotations

import contextlib
import json
import os
import socket

from gpustream.errors import DriverError, Error
from gpustream.host.ledger_path import ledger_path
from gpustream.host.starting import SETTINGS
from gpustream.host.terms import RANKS, Terms
from gpustream.runtime.core import core

# JobPage::Pacing's values.
_PACING = {"normal": 0, "high": 1, "low": 2}


def main() -> None:
    command_pid, queued_ms, encoded = os.environ[SETTINGS].split(" ", 2)
    terms = Terms.decode(encoded)
    pacing = RANKS[terms.priority], _PACING[terms.priority], terms.min_share
    page = core.JobPage.create(os.urandom(24).hex(), os.fsencode(ledger_path()), *pacing)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(page.address)
    listener.listen(page.PLACES)
    if not int(queued_ms):
        _tell("started", page.name)

    # The command starts while these load, since it needs no answer until it uses a GPU.
    from gpustream.host.keeper import Keeper
    from gpustream.host.waiting import wait_for_room

    keeper = Keeper(page, terms, int(command_pid), listener)
    if int(queued_ms):
        try:
            wait_for_room(keeper, int(queued_ms), lambda why: _tell("waiting", why))
        except Error as error:
            _tell("no GPU" if isinstance(error, DriverError) else "refused", str(error))
            return
        _tell("started", page.name)
    keeper.wait_for_the_end()


def _tell(kind: str, text: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, json.dumps([kind, text]).encode() + b"\n")


if __name__ == "__main__":
    main()
