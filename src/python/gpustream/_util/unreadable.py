"""A fault in some content, before the name of its file is known."""

from __future__ import annotations

from gpustream.errors import InputError


class Unreadable(InputError):
    """The place and the cause of a fault. Whoever knows the file's name puts it in front."""


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def unreadable_at(text: str, offset: int, cause: str) -> Unreadable:
    return Unreadable(f"line {line_at(text, offset)}: {cause}")
