"""The fields of gpustream's OutOfMemoryError, on PyTorch's.

PyTorch makes its error from the text of a C++ exception, and keeps nothing else. So the fields are
read from that text, which also carries them through pickling.
"""

from __future__ import annotations

import re
from typing import Any

__all__: list[str] = []


def _size(name: str) -> str:
    return rf"(?:[\d.]+ .iB \()?(?P<{name}>\d+) bytes?\)?"


_REFUSAL = re.compile(
    rf"CUDA out of memory\. (?P<device>/\S+) .*?cannot allocate {_size('requested_bytes')}: "
    rf"[^.]+\. It has {_size('in_use_bytes')} in use and .*? its limit is {_size('limit_bytes')}",
    re.DOTALL,
)


class _Field:
    """None if no device refused. Unlike a property, it lets an error have a value of its own."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, error: BaseException | None, _kind: type) -> object:
        if error is None:
            return self
        if (refusal := _REFUSAL.search(str(error))) is None:
            return None
        return refusal["device"] if self._name == "device" else int(refusal[self._name])


def add_fields(torch: Any) -> None:
    kind = torch.cuda.OutOfMemoryError
    for name in _REFUSAL.groupindex:
        if not hasattr(kind, name):
            setattr(kind, name, _Field(name))
