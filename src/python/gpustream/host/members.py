"""A job's processes as their keeper sees them, and the questions that it can put to them."""

from __future__ import annotations

import select
import socket
import threading
import time
from collections.abc import Iterable

#: The longest wait for an answer. A process may be stopped, or its Python busy.
PATIENCE_S = 1.0

_asking = threading.Lock()


class Member:
    """A process of the job that has used the driver."""

    def __init__(self, pid: int, place: int, questions: socket.socket) -> None:
        self.pid = pid
        #: Where it counts its bytes in the job's page.
        self.place = place
        self.has_started = False
        self._questions = questions
        self._owes_an_answer = False

    def close(self) -> None:
        with _asking:
            self._questions.close()

    def _put(self, question: str) -> bool:
        """One that has not answered the last question is not waited for again."""
        if self._owes_an_answer and self._hear(0) is None:
            return False
        try:
            self._questions.send(question.encode(errors="backslashreplace"))
        except OSError:
            return False
        self._owes_an_answer = True
        return True

    def _hear(self, timeout_s: float) -> str | None:
        try:
            if not select.select([self._questions], [], [], max(timeout_s, 0))[0]:
                return None
            answer = self._questions.recv(1024)
        except (OSError, ValueError):  # it has gone
            return None
        self._owes_an_answer = False
        return answer[1:].decode()


def ask_all(members: Iterable[Member], question: str) -> list[str]:
    """The answers that come in time, without the empty ones."""
    with _asking:
        deadline = time.monotonic() + PATIENCE_S
        asked = [member for member in members if member._put(question)]
        return list(filter(None, [each._hear(deadline - time.monotonic()) for each in asked]))
