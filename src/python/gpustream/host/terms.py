"""What `gpustream run` or Ray asks for a job."""

from __future__ import annotations

import json
from typing import NamedTuple

from gpustream._util.sizes import MIB, absolute_size, parse_size
from gpustream._util.wording import quote
from gpustream.errors import InputError
from gpustream.runtime.pacing import MIN_SHARE

#: Places on an UrgencyBoard, where lower is more urgent. Stream priorities lie above "normal".
RANKS = {"high": 0, "normal": 8, "low": 9}
MAX_NAME_CHARACTERS = 100
PAGE_BYTES = 2 * MIB

_FORMAT_VERSION = 1


class Terms(NamedTuple):
    name: str
    priority: str = "normal"
    #: The cap on each GPU, as a Slice takes it. None is no cap, unless there is a share.
    memory: str | None = None
    #: Ray's fraction of each GPU.
    share: float | None = None
    #: What it is promised. By default that is its cap, or nothing if it has none.
    reserve: str | None = None
    min_share: float = MIN_SHARE

    @property
    def has_cap(self) -> bool:
        return self.memory is not None or self.share is not None

    def cap_bytes(self, total_bytes: int, context_bytes: int) -> int:
        if self.memory is not None:
            return _bytes_of(self.memory, total_bytes, context_bytes)
        if self.share is not None:
            return _less_context(int(self.share * total_bytes), context_bytes)
        return total_bytes

    def reserve_bytes(self, total_bytes: int, context_bytes: int) -> int:
        cap_bytes = self.cap_bytes(total_bytes, context_bytes)
        if self.reserve is None:
            return cap_bytes if self.has_cap else 0
        if is_nothing(self.reserve):
            return 0
        return min(cap_bytes, _bytes_of(self.reserve, total_bytes, context_bytes))

    def encode(self) -> str:
        return json.dumps({"format_version": _FORMAT_VERSION, **self._asdict()})

    @classmethod
    def decode(cls, text: str) -> Terms:
        """Ray's driver may have another release, with more fields or fewer."""
        return cls(**{key: value for key, value in json.loads(text).items() if key in cls._fields})


def is_nothing(size: str) -> bool:
    """A reserve may be 0, which is no size elsewhere."""
    return size.strip().rstrip("%KMGTiBb ") == "0"


def _bytes_of(size: str, total_bytes: int, context_bytes: int) -> int:
    """A share of the card includes a context, so that four quarters fit."""
    return absolute_size(size) or _less_context(parse_size(size, total_bytes), context_bytes)


def _less_context(share_bytes: int, context_bytes: int) -> int:
    return max(0, (share_bytes - context_bytes) // MIB * MIB)


def check_name(name: object) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_CHARACTERS:
        raise InputError(
            f"a tenant's name is text of 1 to {MAX_NAME_CHARACTERS} characters, not {quote(name)}"
        )


def check_size(size: int | str) -> None:
    nbytes = absolute_size(size)
    if nbytes is not None and nbytes < PAGE_BYTES:
        raise InputError(
            f"{quote(size)} is less than one 2 MiB page, so nothing could be allocated. A bare "
            "number is bytes: write a unit, as in 8GiB."
        )
