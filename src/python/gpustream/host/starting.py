"""Starting a job: its page, and its keeper."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable

from gpustream.errors import Error, NoDriverError, OutOfMemoryError
from gpustream.host.ledger_path import ledger_path
from gpustream.host.preload import VARIABLE
from gpustream.host.terms import RANKS, Terms
from gpustream.runtime.core import core

#: Carries the keeper's arguments. On its command line, `pkill -f` would find the job's name there.
SETTINGS = "GPUSTREAM_KEEPER"

# JobPage::Pacing's values.
_PACING = {"normal": 0, "high": 1, "low": 2}
# TensorFlow would leave up to 1,800 MiB for the context and kernels, which are beside the cap.
# What cuBLAS and cuDNN allocate for themselves does count, so it must leave a little.
_TENSORFLOW_RESERVE = {"TF_DEVICE_MIN_SYS_MEMORY_IN_MB": "128"}


def start_job(terms: Terms, while_waiting: Callable[[str], None] | None = None) -> core.JobPage:
    """Make this process the first of a new job, as far as its environment can.

    With `while_waiting`, which is told why, it returns only when the job has been admitted.
    """
    try:
        page = core.JobPage.create(
            os.urandom(24).hex(),
            os.fsencode(ledger_path()),
            RANKS[terms.priority],
            _PACING[terms.priority],
            terms.min_share,
        )
    except OSError as error:
        raise Error(f"a job needs System V shared memory: {error.strerror}") from None
    queued_ms = time.time_ns() // 10**6 if while_waiting else 0
    with _start_keeper(page, terms, queued_ms) as keeper:
        if while_waiting is not None:
            _wait_for_admission(keeper, while_waiting)
    os.environ[VARIABLE] = page.name
    for name, value in _TENSORFLOW_RESERVE.items() if terms.has_cap else ():
        os.environ.setdefault(name, value)
    return page


def _start_keeper(page: core.JobPage, terms: Terms, queued_ms: int) -> subprocess.Popen[bytes]:
    # It listens from now, so the program need not wait for the keeper until it uses a GPU.
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(page.address)
        listener.listen(page.PLACES)
        settings = page.name, listener.fileno(), os.getpid(), queued_ms, terms.encode()
        environment = os.environ | {
            SETTINGS: " ".join(map(str, settings)),
            "GPUSTREAM_LEDGER": ledger_path(),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        environment.pop(VARIABLE, None)
        return subprocess.Popen(
            [sys.executable, "-m", "gpustream.host.keeper"],
            cwd="/",
            env=environment,
            pass_fds=[listener.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if queued_ms else subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=_leave_an_orphan,
        )


def _leave_an_orphan() -> None:
    """A command that waits for all its children must not wait for the keeper."""
    if os.fork() != 0:
        os._exit(0)


def _wait_for_admission(keeper: subprocess.Popen[bytes], tell: Callable[[str], None]) -> None:
    for line in keeper.stdout or ():
        kind, text = json.loads(line)
        if kind == "admitted":
            return
        if kind != "waiting":
            raise NoDriverError(text) if kind == "no GPU" else OutOfMemoryError(text)
        tell(text)
    raise Error("the job's keeper ended while the job waited for room")
