"""JSON whose long lists and objects stay text, and are parsed a batch of items at a time.

As Python's objects, small values take 10 to 25 times their text. A long list or object is a `list`
or a `dict` that holds next to nothing, and parses its items each time that it is iterated over.
That is all that protobuf asks of one.
"""

from __future__ import annotations

import json
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import Any

_BATCH_CHARACTERS = 1 << 13
_FEW_COMMAS = 1000
_BATCHED_DEPTH = 6  # an item that is nested deeper is parsed by itself
_BLANKS = re.compile(r"[ \t\n\r]*")


class RepeatedKeyError(Exception):
    """An object has the key `args[0]` twice."""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        _check_repeats(key for key, _ in pairs)
    return found


def _check_repeats(keys: Iterable[str]) -> None:
    for key, count in Counter(keys).items():
        if count > 1:
            raise RepeatedKeyError(key)


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


class Long:
    """Each part is the slice of the text that holds a batch, or a batch that is parsed."""

    brackets: str

    def __init__(self, text: str) -> None:
        self.text, self.length = text, 0
        self.parts: list[Any] = []

    def __len__(self) -> int:
        return self.length

    def __repr__(self) -> str:
        return f"{next(self.batches())!r}"[:-1] + ", ..." + self.brackets[1]

    def batches(self) -> Iterator[Any]:
        for part in self.parts:
            yield json.loads(self.source(part)) if isinstance(part, slice) else part

    def source(self, part: slice) -> str:
        return self.text[part].join(self.brackets)


class _LongList(Long, list[Any]):
    brackets = "[]"

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.batches())


class _LongObject(Long, dict[str, Any]):
    brackets = "{}"
    _batch: dict[str, Any] = {}  # noqa: RUF012 (the one that is being iterated over)

    def __iter__(self) -> Iterator[str]:
        for batch in self.batches():
            self._batch = batch
            yield from batch

    def __getitem__(self, key: str) -> Any:
        return self._batch[key] if key in self._batch else dict(self.items())[key]

    def items(self) -> Any:
        return chain.from_iterable(map(dict.items, self.batches()))

    def values(self) -> Any:
        return chain.from_iterable(map(dict.values, self.batches()))

    def get(self, key: str, default: Any = None) -> Any:
        return next((value for each, value in self.items() if each == key), default)


def is_long(text: str) -> bool:
    """Whether `text` has so many values that it is worth parsing in batches."""
    if len(text) < 8 * _BATCH_CHARACTERS:
        return False
    offset = 0
    return all(offset := text.find(",", offset) + 1 for _ in range(_FEW_COMMAS))


def loads(text: str) -> Any:
    """As `json.loads`, but a key that is given twice raises RepeatedKeyError."""
    if not is_long(text):
        return _DECODER.decode(text)
    value, end = _value(text, _skip(text, 0))
    if (end := _skip(text, end)) < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def _value(text: str, start: int) -> tuple[Any, int]:
    if not text.startswith(("[", "{"), start):
        return _DECODER.raw_decode(text, start)
    with suppress(json.JSONDecodeError):
        value, length = _DECODER.raw_decode(text[start : start + _BATCH_CHARACTERS])
        return value, start + length
    return _long_value(text, start)


def _long_value(text: str, start: int) -> tuple[Any, int]:
    """Reads all of it once, for its faults and for where its batches lie."""
    long = _LongList(text) if text[start] == "[" else _LongObject(text)
    hashes: dict[int, array[int]] = defaultdict(lambda: array("q"))  # the keys would be too large
    end = _skip(text, start + 1)
    if text.startswith(long.brackets[1], end):
        return json.loads(long.brackets), end + 1
    while not long.parts or text.startswith(",", end):
        start = _skip(text, end + bool(long.parts))
        if text.startswith(long.brackets[1], start):
            _refuse_trailing_comma(long, slice(end, start))
        batch, end = _batch(long, start) or _one_item(long, start)
        is_short = end - start <= _BATCH_CHARACTERS
        long.parts.append(slice(start, end) if is_short else batch)
        long.length += len(batch)
        for code in map(hash, batch) if isinstance(batch, dict) else ():
            hashes[code & 63].append(code)
        end = _skip(text, end)
    if not text.startswith(long.brackets[1], end):
        raise json.JSONDecodeError("Expecting ',' delimiter", text, end)
    if any(len(set(each)) < len(each) for each in hashes.values()):
        twice = {code for each in hashes.values() for code, n in Counter(each).items() if n > 1}
        _check_repeats(key for key in long if hash(key) in twice)
    return long, end + 1


def _refuse_trailing_comma(long: Long, comma: slice) -> None:
    """In Python's own words and at its own place, which differ between its releases."""
    head = "[0" if isinstance(long, list) else '{"":0'
    try:
        json.loads(head + long.text[comma] + long.brackets[1])
    except json.JSONDecodeError as error:
        offset = comma.start + error.pos - len(head)
        raise json.JSONDecodeError(error.msg, long.text, offset) from None


def _batch(long: Long, start: int) -> tuple[Any, int] | None:
    """The items before some comma, and its offset. If they parse, the comma is between items."""
    text, limit = long.text, start + _BATCH_CHARACTERS

    def ends() -> Iterator[int]:
        yield text.rfind("},", start, limit) + 1 or text.rfind(",", start, limit)
        if items := _items_pattern().match(text, start, limit):
            yield items.end() - 1

    for attempt, end in enumerate(ends()):
        try:
            if end > start:
                return _DECODER.decode(long.source(slice(start, end))), end
        except json.JSONDecodeError as error:
            if attempt:
                raise json.JSONDecodeError(error.msg, text, start + error.pos - 1) from None
    return None


@cache
def _items_pattern() -> re.Pattern[str]:
    """Matches whole items with their commas, by their quotes and brackets alone."""
    string = part = r'"[^"\\]*(?:\\.[^"\\]*)*"'
    for _ in range(_BATCHED_DEPTH):
        part = rf'{string}|[\[{{][^][{{}}"]*(?:(?:{part})[^][{{}}"]*)*[]}}]'
    return re.compile(rf'(?:[^][{{}}",]*(?:(?:{part})[^][{{}}",]*)*,)+')


def _one_item(long: Long, start: int) -> tuple[Any, int]:
    text = long.text
    if isinstance(long, list):
        value, end = _value(text, start)
        return [value], end
    if not text.startswith('"', start):
        raise json.JSONDecodeError("Expecting property name enclosed in double quotes", text, start)
    key, end = _DECODER.raw_decode(text, start)
    if not text.startswith(":", end := _skip(text, end)):
        raise json.JSONDecodeError("Expecting ':' delimiter", text, end)
    value, end = _value(text, _skip(text, end + 1))
    return {key: value}, end


def _skip(text: str, start: int) -> int:
    return _BLANKS.match(text, start).end()  # type: ignore[union-attr]
