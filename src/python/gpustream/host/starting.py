"""Starting a job's keeper, and hearing from it whether the job may begin."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from gpustream.errors import Error, NoDriverError, OutOfMemoryError
from gpustream.host.ledger_path import ledger_path
from gpustream.host.preload import VARIABLE
from gpustream.host.terms import Terms

#: Carries the keeper's arguments. On its command line, `pkill -f` would find the job's name there.
SETTINGS = "GPUSTREAM_KEEPER"

_FAILURES = {"no GPU": NoDriverError, "refused": OutOfMemoryError}
# TensorFlow would leave up to 1,800 MiB for the context and kernels, which are beside the cap.
# What cuBLAS and cuDNN allocate for themselves does count, so it must leave a little.
_TENSORFLOW_RESERVE = {"TF_DEVICE_MIN_SYS_MEMORY_IN_MB": "128"}


def start_job(terms: Terms, while_waiting: Callable[[str], None] | None = None) -> None:
    """Make this process the first of a new job, as far as its environment can.

    With `while_waiting`, which is told why, it returns only when the job has been admitted.
    """
    queued_ms = time.time_ns() // 10**6 if while_waiting else 0
    said = "it said nothing"
    with _start_keeper(terms, queued_ms) as keeper:
        for line in keeper.stdout or ():
            kind, said = json.loads(line) if line.startswith(b'["') else ("", os.fsdecode(line))
            if kind == "started":
                break
            if kind in _FAILURES:
                raise _FAILURES[kind](said)
            if kind == "waiting" and while_waiting:
                while_waiting(said)
        else:
            raise Error(f"the job's keeper has ended: {said.strip()}")
    os.environ[VARIABLE] = said
    for name, value in _TENSORFLOW_RESERVE.items() if terms.has_cap else ():
        os.environ.setdefault(name, value)


def _start_keeper(terms: Terms, queued_ms: int) -> subprocess.Popen[bytes]:
    # The working folder comes last, since a file of the user's may have a standard module's name.
    folders = sorted(map(os.path.abspath, sys.path), key=os.path.abspath("").__eq__)  # noqa: PTH100
    environment = os.environ | {
        SETTINGS: f"{os.getpid()} {queued_ms} {terms.encode()}",
        "GPUSTREAM_LEDGER": ledger_path(),
        "PYTHONPATH": os.pathsep.join(folders),
    }
    environment.pop(VARIABLE, None)
    return subprocess.Popen(
        [sys.executable, "-m", "gpustream.host.keeper_main"],
        cwd="/",
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        preexec_fn=_detach,
    )


def _detach() -> None:
    # A service manager signals every process, and the job may take long to shut down.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # A command that waits for all its children must not wait for the keeper.
    if os.fork() != 0:
        os._exit(0)
