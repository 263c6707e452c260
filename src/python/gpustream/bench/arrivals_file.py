"""Arrival times from a file: a list of times, or a table with a column of them."""

from __future__ import annotations

import contextlib
import csv
import itertools
import os
import re
import unicodedata
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path

from gpustream._util import files
from gpustream._util.wording import did_you_mean, quote
from gpustream.errors import InputError

NS_PER_S = 10**9
MOST_REQUESTS = 1_000_000
LONGEST_S = 3600

_LIMIT_BYTES = 64 << 20
_UNITS_NS = {
    name: 1000**power
    for power, names in enumerate(
        (
            "ns nanos nanosecond nanoseconds",
            "us \N{GREEK SMALL LETTER MU}s usec micros microsecond microseconds",
            "ms msec millis millisecond milliseconds",
            "s sec secs second seconds",
        )
    )
    for name in names.split()
}
_TIME_WORDS = {"t", "ts", "time", "times", "timestamp", "datetime", "arrival", "arrivals", "offset"}
_GAP_WORDS = {"gap", "gaps", "interval", "delta", "inter", "interarrival"}
_NUMBER = re.compile(
    r"([+-]?(?:\d{1,30}(?:[.,]\d{0,60})?|[.,]\d{1,60})(?:e[+-]?\d{1,2})?) *([^\W\d]*)", re.I
)
_DATE = re.compile(
    r"(\d{4}[-/]\d\d[-/]\d\d[T ])?(\d\d:\d\d:\d\d)(?:[.,](\d{1,9}))? ?"
    r"(?:Z|UTC|([+-]\d\d):?(\d\d)?)?"
)
# Not the # of a spreadsheet's #N/A or #DIV/0!, nor one inside a cell.
_COMMENT = re.compile(r"(?<!\S)(?:#(?!N/A|[A-Z/0]{3,5}[!?])|//|```)")
# A first time that is damaged or missing must not pass for a title.
_FAILED_TIME = re.compile(r"[+-]?\.?\d\S*|[+-]?(?:nan|inf|infinity)|n/?a|null|none|#\S+", re.I)
_FORMS = "a number of seconds, such as 0.25, or a time such as 2025-06-01T12:00:00.25"

_Row = tuple[int, list[str]]  # a line's number and its cells


class _Fault(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}" if line else cause)


def read_arrivals(path: str | os.PathLike[str], first_s: float | None = None) -> list[int]:
    """The times in nanoseconds from the earliest, ascending; with `first_s`, those before it."""
    name = files.source_name(path)
    if name.isalpha() and not Path(name).exists():
        hint = did_you_mean(name, ("poisson", "uniform"))
        raise InputError(f"the arrivals are poisson, uniform or a file, not {quote(name)}{hint}")
    text = files.decode_text(files.read_bytes(path, _LIMIT_BYTES), name)
    try:
        times = _ascending(list(_times(_rows(text))))
    except _Fault as fault:
        raise InputError(f"{name}: {fault}") from None
    if first_s is not None:
        return [time for time in times if time < round(first_s * NS_PER_S)]
    if times[-1] > LONGEST_S * NS_PER_S:
        raise InputError(
            f"{name}: the times span {times[-1] / NS_PER_S:,.0f} s, and the limit is {LONGEST_S:,}."
            " Give a duration to play the start, or a heading like time_ms if they are not seconds."
        )
    return times


def _rows(text: str) -> list[_Row]:
    if text.count("\n") > 4 * MOST_REQUESTS:
        raise _too_many()
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    text = re.sub("[\x1a\u200b\ufeff]", "", text)
    numbered = enumerate(map(_without_comment, text.split("\n")), 1)
    lines = [(number, line) for number, line in numbered if line.strip(' \t,;"')]
    if not lines:
        raise _Fault(0, f"has no arrival times. Each line is {_FORMS}.")
    if lines[0][1].lstrip().startswith("[") or (len(lines) == 1 and _is_list(lines[0][1])):
        return _list_items(lines)
    last = lines[-1][1]
    delimiter = next((mark for mark in "\t;," if mark in last), ";")
    if delimiter == "," and _has_decimal_commas(lines):
        delimiter = ";"
    if len(lines) > MOST_REQUESTS + 100:
        raise _too_many()
    return [(number, _cells(number, line, delimiter)) for number, line in lines]


def _without_comment(line: str) -> str:
    """A comment that only names the column, as numpy.savetxt writes one, is a heading."""
    if not (mark := _COMMENT.search(line)):
        return line
    content, comment = line[: mark.start()], line[mark.end() :]
    return comment if not content.strip() and _says_how_to_read(comment) else content


def _says_how_to_read(text: str) -> bool:
    """Whether this is a heading, with a unit or a word for gaps, and nothing else."""
    words, meaningful = _words(text) - {"in"}, {*_GAP_WORDS, *_UNITS_NS}
    is_wordy = not words <= meaningful | _TIME_WORDS or any(map(str.isdigit, text))
    return bool(words & meaningful) and not is_wordy


def _not_a_time(line: int, text: str) -> _Fault:
    return _Fault(line, f"{quote(text)} is not a time. Each line is {_FORMS}.")


def _too_many() -> _Fault:
    return _Fault(0, f"has more than the limit of {MOST_REQUESTS:,} arrivals")


def _is_list(line: str) -> bool:
    return len(re.findall(r"\d[,;\s]+[\d.]", line[:200])) > 1 or ", " in line


def _list_items(lines: list[tuple[int, str]]) -> list[_Row]:
    """Times side by side, as JSON and Python print them."""
    items = (
        (number, [item[0].strip("\"'")])
        for number, line in lines
        for item in re.finditer(r'"[^"]*"|[^\s,;\[\]]+', line)
    )
    return list(itertools.islice(items, MOST_REQUESTS + 1))


def _has_decimal_commas(lines: list[tuple[int, str]]) -> bool:
    """Whether commas are not between columns: a heading has none, or some numbers have none."""
    counts = {line.count(",") for _, line in lines}
    is_plain = all(re.fullmatch(r'\s*"?[+-]?\d+(,\d+)?"?\s*', line) for _, line in lines[1:])
    return is_plain and counts == {0, 1}


def _cells(number: int, line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise _Fault(number, str(error)) from None
    return [cell.strip().strip("'") for cell in cells]


def _times(rows: list[_Row]) -> Iterator[tuple[int, int]]:
    """Each arrival's line and time."""
    start = next((i for i, (_, cells) in enumerate(rows) if any(map(_is_time, cells))), None)
    if start is None:
        line, cells = rows[-1] if rows else (1, [""])
        raise _not_a_time(line, cells[0])
    if len(rows) - start > MOST_REQUESTS:
        raise _too_many()
    heading = rows[start - 1] if start else (0, [])
    was_heading = False
    for line, cells in rows[:start]:
        if _FAILED_TIME.fullmatch(cells[0]) or (was_heading and not _words(cells[0]) & _TIME_WORDS):
            raise _not_a_time(line, cells[0])
        was_heading = len(cells) == 1 and _says_how_to_read(cells[0])
    column = _time_column(heading, rows[start])
    words = _words(heading[1][column]) if column < len(heading[1]) else set()
    unit_ns = next((_UNITS_NS[word] for word in sorted(words) if word in _UNITS_NS), None)
    body = [(line, cells) for line, cells in rows[start:] if cells != heading[1]]
    if len(body) > 1 and body[-1][1][0].lower().rstrip(":") in ("total", "sum"):
        body.pop()
    texts = [(line, cells[column] if column < len(cells) else "") for line, cells in body]
    _refuse_ambiguous_commas(texts)
    total, has_clock = 0, ":" in texts[0][1]
    for line, text in texts:
        time = _time_ns(line, text, unit_ns)
        if (":" in text) != has_clock:
            raise _Fault(line, f"{quote(text)} has another form than {quote(texts[0][1])}")
        total = total + time if words & _GAP_WORDS else time
        yield line, total


def _is_time(cell: str) -> bool:
    number = _NUMBER.fullmatch(cell)
    return bool(_DATE.fullmatch(cell) or (number and number[2].lower() in ("", *_UNITS_NS)))


def _words(heading: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower()))


def _time_column(heading: _Row, first: _Row) -> int:
    filled = [index for index, cell in enumerate(first[1]) if cell]
    # A line with fewer cells than there are columns is a title.
    names = [_words(cell) for cell in heading[1]] if len(heading[1]) >= len(filled) else []
    for candidates in (
        [index for index, words in enumerate(names) if words & {"arrival", "arrivals"}],
        [index for index, words in enumerate(names) if words & (_TIME_WORDS | _GAP_WORDS)],
        [index for index in filled if _is_time(first[1][index])],
    ):
        if len(candidates) == 1:
            return candidates[0]
    raise _Fault(
        first[0],
        f"any of {len(filled)} columns could be the times. Put the heading arrival_s or "
        "arrival_ms above the right one, or above them all if the commas are decimal commas.",
    )


def _refuse_ambiguous_commas(texts: list[tuple[int, str]]) -> None:
    with_comma = [(line, text) for line, text in texts if "," in text]
    if with_comma and all(re.fullmatch(r"[1-9]\d{0,2},\d{3}\D*", text) for _, text in with_comma):
        line, text = with_comma[0]
        raise _Fault(line, f"the comma in {quote(text)} may mark thousands or decimals; use a dot")


def _time_ns(line: int, text: str, unit_ns: int | None) -> int:
    if date := _DATE.fullmatch(text):
        day, clock, fraction, hours, minutes = date.groups()
        with contextlib.suppress(ValueError):
            zone = f"{hours or '+00'}:{minutes or '00'}"
            moment = datetime.fromisoformat(
                f"{day or '1970-01-01T'}{clock}{zone}".replace("/", "-")
            )
            seconds = (moment - datetime(1970, 1, 1, tzinfo=timezone.utc)) // timedelta(seconds=1)
            return seconds * NS_PER_S + int((fraction or "").ljust(9, "0"))
    elif _is_time(text) and (number := _NUMBER.fullmatch(text)):
        value, unit_ns = (
            Decimal(number[1].replace(",", ".")),
            _UNITS_NS.get(number[2].lower(), unit_ns),
        )
        if value < 0:
            raise _Fault(line, f"{text} is negative")
        if unit_ns is None and value > 10**11:  # as seconds since 1970, thousands of years off
            raise _Fault(line, f"{text} is too large for seconds; add a heading such as time_ms")
        return round(value * (unit_ns or NS_PER_S))
    raise _not_a_time(line, text)


def _ascending(times: list[tuple[int, int]]) -> list[int]:
    """Logs are a little out of order, or newest first. Gaps go up and down throughout."""
    pairs = list(itertools.pairwise(times))
    falls = [line for (_, before), (line, time) in pairs if time < before]
    rises = sum(time > before for (_, before), (_, time) in pairs)
    if min(len(falls), rises) > max(1, len(pairs) // 4):
        raise _Fault(
            falls[0],
            "the times go down about as often as up. Sort them, or if they are the gaps between "
            "arrivals, put the heading gap_s or gap_ms above them.",
        )
    ordered = sorted(time for _, time in times)
    return [time - ordered[0] for time in ordered]
