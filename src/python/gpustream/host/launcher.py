"""Becoming the first process of a job."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from gpustream._util.sizes import format_size
from gpustream._util.wording import excerpt, visible
from gpustream.errors import InputError
from gpustream.host.preload import VARIABLE, with_preload
from gpustream.host.program import Program
from gpustream.host.starting import start_job
from gpustream.host.terms import Terms

_SI_KERNEL = 0x80
_PR_SET_PDEATHSIG = 1


def launch(program: Program, terms: Terms, wait: bool) -> NoReturn:
    """Raises an Error if the program would run with no cap, or could never be admitted."""
    program.refuse_unless_entered(with_preload(os.environ))
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C in the queue needs no traceback
    start_job(terms, (lambda why: _say(f"waiting for room. {why}")) if wait else None)
    sys.stdout.flush()
    if terms.has_cap:
        _become(program)
    _measure(program, terms)


def _become(program: Program) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    # Python sets this for itself in the C locale.
    if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
        os.environ.pop("LC_CTYPE", None)
    try:
        os.execve(program.path, list(program.arguments), with_preload(os.environ))
    except OSError as error:
        raise InputError(f"{visible(program.path)} cannot be executed: {error.strerror}") from None


def _measure(program: Program, terms: Terms) -> NoReturn:
    """Stay as its parent, as `time` does, to print the peak before the shell's prompt."""
    import ctypes
    import resource

    from gpustream.runtime.core import core

    page = core.JobPage.attach(os.environ[VARIABLE])
    assert page is not None
    names = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGCHLD")
    awaited = {getattr(signal, name) for name in names}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    if (child := os.fork()) == 0:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # which cannot be passed on
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        _become(program)
    while (ended := os.waitpid(child, os.WNOHANG))[0] == 0:
        came = signal.sigwaitinfo(awaited)
        # The terminal sends its signals to the command too.
        if came.si_signo != signal.SIGCHLD and came.si_code != _SI_KERNEL:
            os.kill(child, came.si_signo)
    peak_bytes = max(page.peak_bytes(card) for card in range(page.CARDS))
    _say(f"{excerpt(terms.name)} held {format_size(peak_bytes)} of GPU memory at its peak")
    if (code := os.waitstatus_to_exitcode(ended[1])) < 0:
        # Dying of the same signal tells a shell to leave its loop after Ctrl-C.
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the command's
        signal.raise_signal(-code)
    sys.exit(code)


def _say(text: str) -> None:
    print(f"gpustream: {visible(text)}", file=sys.stderr, flush=True)
