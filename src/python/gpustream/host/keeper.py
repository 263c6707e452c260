"""A job's keeper: the process beside the command that is the job's tenant in the ledger.

Keeping the ledger outside the program means that no thread of ours needs the program's locks, and
that a stopped or killed process holds nobody up. The keeper ends with the job's last process.

A process connects, sends the job's name, and gets a second socket for the keeper's questions. Then
it sends these requests. GPU is five words, and a reply is + or - and then text.

    card GPU              its index in the page, the process's place, and its board's number
    take GPU BYTES        count them, or say why not
    give GPU BYTES        for a Runtime, which does not write to the page
    report GPU ID ...     a Runtime's Report
    room GPU              how many more bytes the job could hold
    limit                 a sentence about the job's cap
    started               not empty if the process has asked about any card
    terms [JSON]          the job's Terms; Ray's workers give new ones for each task
"""

from __future__ import annotations

import contextlib
import hmac
import logging
import os
import socket
import struct
import threading
from pathlib import Path

from gpustream.errors import Error
from gpustream.host.cards import Gpu
from gpustream.host.job import Job
from gpustream.host.members import Member, ask_all
from gpustream.host.part import Report
from gpustream.host.preload import VARIABLE
from gpustream.host.tenant import TICK_S
from gpustream.host.terms import Terms
from gpustream.runtime.core import core

_MOST_BYTES = 16 << 10
_CREDENTIALS = struct.Struct("iII")
_PF_EXITING = 4


class Keeper(logging.Handler):
    def __init__(
        self, page: core.JobPage, terms: Terms, command_pid: int, listener: socket.socket
    ) -> None:
        super().__init__()
        self.job = Job(page, terms, command_pid)
        self._page = page
        self._parted = threading.Event()
        self._unsaid: list[str] = []
        self._command: int | None = None
        with contextlib.suppress(OSError):  # an open file cannot come to mean another process
            self._command = os.open(f"/proc/{command_pid}/stat", os.O_RDONLY)
        logging.getLogger("gpustream").addHandler(self)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        """A process of the job prints it. Holding their stderr would hold up whoever reads it."""
        self._unsaid.append(record.getMessage())

    def _accept(self, listener: socket.socket) -> None:
        while True:
            connection, _ = listener.accept()
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def wait_for_the_end(self) -> None:
        seemed_over = False
        while True:
            # A process in the middle of an exec shows neither sign, so it takes two looks.
            if (is_over := self._is_over()) and seemed_over:
                return
            if seemed_over := is_over:
                self.job.withdraw()
            self._say_the_unsaid()
            self._parted.wait(TICK_S)
            self._parted.clear()

    def command_has_ended(self) -> bool:
        try:
            fields = os.pread(self._command or -1, 1024, 0).rpartition(b")")[2].split()
        except OSError:
            return True
        return bool(int(fields[6]) & _PF_EXITING)

    def _is_over(self) -> bool:
        if self.job.members or not self.command_has_ended() or self._page.count_attached() > 1:
            return False
        # A static program, or one that is still being loaded, has only the variable.
        setting = f"{VARIABLE}={self._page.name}\0".encode()
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if setting in path.read_bytes():
                    return False
        return True

    def _say_the_unsaid(self) -> None:
        for member in sorted(self.job.members, key=lambda each: each.place)[:1]:
            unsaid, self._unsaid = self._unsaid, []
            for text in unsaid:
                ask_all([member], f"say {text}")

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, Error):
            if not hmac.compare_digest(connection.recv(_MOST_BYTES), self._page.name.encode()):
                return
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with self.job.joining() as place:
                member = Member(_CREDENTIALS.unpack(credentials)[0], place, ours)
                self.job.members |= {member}
            try:
                with theirs:
                    socket.send_fds(connection, [b"+"], [theirs.fileno()])
                while request := connection.recv(_MOST_BYTES):
                    reply = self._reply(member, request.decode()).encode(errors="backslashreplace")
                    self._say_the_unsaid()
                    with self.job.tenant.sharing_entry() as descriptors:
                        socket.send_fds(connection, [reply], descriptors)
            finally:
                self.job.part_with(member)
                member.close()
                self._parted.set()

    def _reply(self, member: Member, request: str) -> str:
        try:
            return "+" + self._answer(member, request)
        except Error as error:
            return f"-{error}"
        except Exception as error:  # hanging up would stop its memory from being counted
            return f"-the job's keeper failed: {error!r}"

    def _answer(self, member: Member, request: str) -> str:
        job, (verb, _, rest) = self.job, request.partition(" ")
        if verb == "limit":
            return job.describe_limit()
        if verb == "started":
            return "yes" if member.has_started else ""
        if verb == "terms":
            if rest:
                job.change_terms(Terms.decode(rest))
            return job.terms.encode()
        member.has_started, words = True, rest.split()
        card, more = job.card(Gpu.decode(words[:5])), words[5:]
        if verb == "card":
            return f"{card.index} {member.place} {card.gpu.board_number}"
        if verb == "room":
            return str(job.room(member, card))
        if verb == "report":
            job.note_report(member, card, more[0], Report(*map(int, more[1:])))
        else:
            {"take": job.take, "give": job.give}[verb](member, card, int(more[0]))
        return ""
