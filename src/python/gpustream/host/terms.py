"""What `gpustream run` or Ray asks of a process, passed down in one variable."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

from gpustream._util.sizes import MIB, absolute_size
from gpustream._util.wording import quote
from gpustream.errors import InputError
from gpustream.host.arming import VARIABLE

PRIORITIES = ("high", "normal", "low")
MAX_NAME_CHARACTERS = 100

_FORMAT_VERSION = 1
_PAGE_BYTES = 2 * MIB


class Terms(NamedTuple):
    name: str
    priority: str = "normal"
    #: A size as a Slice takes it, for each GPU that the process uses.
    memory: str | None = None
    #: Or else Ray's fraction of each GPU, out of which the context comes too.
    share: float = 0.0

    def encode(self) -> str:
        return json.dumps({"format_version": _FORMAT_VERSION, **self._asdict()})

    @classmethod
    def of_this_process(cls) -> Terms:
        text = os.environ.get(VARIABLE, "")
        try:
            fields = json.loads(text)
            terms = cls(*(fields[key] for key in cls._fields))
            if terms.priority in PRIORITIES and 0 <= terms.share <= 1:
                check_name(terms.name)
                if terms.memory is not None:
                    check_size(terms.memory)
                return terms
        except (ValueError, LookupError, TypeError):
            pass
        raise InputError(f"{VARIABLE} is for `gpustream run` to set, and cannot be {quote(text)}")


def check_name(name: object) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_CHARACTERS:
        raise InputError(
            f"a tenant's name is text of 1 to {MAX_NAME_CHARACTERS} characters, not {quote(name)}"
        )


def check_size(size: str) -> None:
    nbytes = absolute_size(size)
    if nbytes is not None and nbytes < _PAGE_BYTES:
        raise InputError(
            f"{quote(size)} is less than one 2 MiB page, so nothing could be allocated. A bare "
            "number is bytes: write a unit, as in 8GiB."
        )
