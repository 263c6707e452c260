"""Asking each GPU node of a Ray cluster about itself.

Ray's client runs in a child process: it prints, it can wait for minutes on a dead address, and it
ends its process when it loses the cluster.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from gpustream._util.wording import excerpt, quote
from gpustream.errors import Error, InputError, NoDriverError
from gpustream.planning.gpus import describe_host
from gpustream.planning.model import Host

TIMEOUT_VARIABLE = "GPUSTREAM_RAY_TIMEOUT_S"
_DEFAULT_TIMEOUT_S = 30.0
_MARGIN_S = 5.0
_MASK = "CUDA_VISIBLE_DEVICES"


class Cluster:
    """A connection. It has the time-out to be made, and the nodes have it for each answer."""

    def __init__(self, address: str) -> None:
        if find_spec("ray") is None:
            raise InputError("--ray needs Ray: pip install 'gpustream[ray]'")
        if not address.strip() or address.strip() == "local":  # either would start a cluster
            raise InputError(
                f"--ray takes HOST:PORT, ray://HOST:PORT or auto, not {quote(address)}"
            )
        self._address, self.timeout_s = address.strip(), _read_timeout()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._child = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, self._address, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for this process, which then closes the pipe
        )
        try:
            self._read_answer(self.timeout_s)
        except BaseException:
            self._child.kill()
            self.close()
            raise

    def close(self) -> None:
        with self._log, self._child:
            try:
                self._child.communicate(timeout=_MARGIN_S)
            except subprocess.TimeoutExpired:
                self._child.kill()

    def survey(self) -> dict[str, Any]:
        """`top --ray --json`: every node's tenants, and the rest of each node's report."""
        tenants, nodes = [], []
        for name, answer in self._ask("tenants").items():
            tenants += [{**tenant, "node": name} for tenant in answer.pop("tenants", ())]
            nodes.append({"node": name, "error": None, **answer})
        return {"tenants": tenants, "nodes": nodes}

    def hosts(self, given: Mapping[str, str]) -> dict[str, Host | Error]:
        """Each node as a host to plan for, with `given` on top of its variables."""
        hosts: dict[str, Host | Error] = {}
        for name, answer in self._ask("host").items():
            if "error" in answer:
                hosts[name] = NoDriverError(answer["error"])
            elif _MASK in given and _MASK in answer["env"]:
                hosts[name] = InputError(f"--env {_MASK} cannot be applied: the node sets it")
            else:
                gpus, env = describe_host(answer["gpus"]), {**answer["env"], **given}
                hosts[name] = Host(gpus, env, masked=_MASK not in given, cpus=answer["cpus"])
        return hosts

    def _ask(self, question: str) -> dict[str, dict[str, Any]]:
        assert self._child.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # the missing answer then says why
            self._child.stdin.write(f"{question} {self.timeout_s}\n".encode())
        answers: dict[str, dict[str, Any]] = self._read_answer(self.timeout_s + _MARGIN_S)
        if not answers:
            raise NoDriverError(f"the Ray cluster at {quote(self._address)} has no node with a GPU")
        return answers

    def _read_answer(self, timeout_s: float) -> Any:
        assert self._child.stdout is not None
        deadline, line = time.monotonic() + timeout_s, b""
        while not line.endswith(b"\n"):
            if not select.select([self._child.stdout], [], [], max(deadline - time.monotonic(), 0))[
                0
            ]:
                raise self._unreachable(
                    f"it did not answer within {self.timeout_s:g} s ({TIMEOUT_VARIABLE})"
                )
            if not (more := self._child.stdout.read(1 << 16)):
                self._log.seek(0)
                said = self._log.read().decode(errors="replace").strip().splitlines()
                raise self._unreachable(excerpt(said[-1], 500) if said else "its client ended")
            line += more
        answer = json.loads(line)
        if "error" in answer:
            raise self._unreachable(excerpt(" ".join(answer["error"].split()), 500))
        return answer["nodes"]

    def _unreachable(self, cause: str) -> NoDriverError:
        return NoDriverError(f"the Ray cluster at {quote(self._address)} cannot be asked: {cause}")


_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; from gpustream.host.ray_client import serve; "
    "serve(sys.argv[1])"
)


def _read_timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_DEFAULT_TIMEOUT_S)
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 3600:
            return float(text)
    raise InputError(f"{TIMEOUT_VARIABLE} is seconds, above 0 and up to 3600, not {quote(text)}")
