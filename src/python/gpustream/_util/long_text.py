"""Work on text without an object for each of its pieces, which would take 50 bytes a piece."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

RUN_CHARACTERS = 1 << 13

_NOT_BLANK = re.compile(r"\S")

_T = TypeVar("_T")


def batches(items: Iterable[_T], size: int = 1000) -> Iterator[list[_T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def joined(pieces: Iterable[str], separator: str = "") -> str:
    """As `str.join`, which would first make a list of all the pieces."""
    return separator.join(map(separator.join, batches(pieces)))


def replaced(
    pattern: str | re.Pattern[str], new: str | Callable[[re.Match[str]], str], text: str
) -> str:
    """As `re.sub`, but a string in `new` is taken as it is."""

    def pieces() -> Iterator[str]:
        end = 0
        for match in re.finditer(pattern, text):
            if (piece := new if isinstance(new, str) else new(match)) != match[0]:
                yield text[end : match.start()] + piece
                end = match.end()
        yield text[end:]

    return joined(pieces())


def runs_of_lines(text: str) -> Iterator[str]:
    """`text` in parts that end with a line."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + RUN_CHARACTERS) + 1 or len(text)
        yield text[start:end]
        start = end


def lines_of(text: str) -> Iterator[str]:
    """As splitting at each newline, but a last one starts no line."""
    for run in runs_of_lines(text):
        yield from run.removesuffix("\n").split("\n")


def after_blanks(text: str, start: int = 0) -> int:
    """The offset of the next character that is not blank, or else the length of `text`."""
    spaces = " " * RUN_CHARACTERS
    while text.startswith(spaces, start):  # many times quicker than a search
        start += RUN_CHARACTERS
    found = _NOT_BLANK.search(text, start)
    return found.start() if found else len(text)


def head_of(text: str, length: int, start: int = 0) -> str:
    """As `text[start:].lstrip()[:length]`, with no copy of the rest."""
    start = after_blanks(text, start)
    return text[start : start + length]
