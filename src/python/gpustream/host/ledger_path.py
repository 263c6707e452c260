"""Where the ledger is. The launcher needs no more of it than this."""

from __future__ import annotations

import os

VARIABLE = "GPUSTREAM_LEDGER"


def ledger_path() -> str:
    return os.path.abspath(os.environ.get(VARIABLE) or default_path())  # noqa: PTH100


def default_path() -> str:
    # Not from TMPDIR or XDG_RUNTIME_DIR, which differ between one user's shells and services.
    parent = "/dev/shm" if os.path.isdir("/dev/shm") else "/tmp"  # noqa: PTH112
    return f"{parent}/gpustream-{os.geteuid()}"
