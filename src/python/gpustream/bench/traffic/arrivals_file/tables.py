"""From a file to a heading and rows, whatever its layout.

The layout is told from the first lines. The rows are never kept, as they would take twenty times
the size of the file. They are read again for each column that is needed.
"""

from __future__ import annotations

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice, pairwise

from gpustream._util.files import text_encoding
from gpustream._util.wording import quote
from gpustream.bench.traffic.arrivals_file import cells, words
from gpustream.bench.traffic.arrivals_file.cells import DAY, MOMENT, Fault, is_time, not_a_time

Row = tuple[int, list[str]]  # a line's number and its cells
_Line = tuple[int, str]
_Rows = Callable[[], Iterator[Row]]

# Not the # of a spreadsheet's #N/A or #DIV/0!, nor one inside a cell.
_COMMENT = re.compile(r"(?<!\S)(?:#(?!N/A|[A-Z/0]{3,5}[!?])|//|```)")
# A first time that is damaged or missing must not pass for a title.
_FAILED_TIME = re.compile(r"[+-]?\.?\d\S*|[+-]?(?:nan|inf|infinity)|n/?a|null|none|#\S+", re.I)
_LOGGED_REQUEST = re.compile(r'"(?:(?:GET|POST|PUT|PATCH|DELETE|HEAD|OPTIONS) \S+ HTTP/|-" \d{3} )')
_LOGGED_TIME = re.compile(rf"(?=(?:{DAY.pattern})){MOMENT.pattern}", re.I)
_SAMPLED_LINES = 200
_MOST_FIELDS = 1000


class Table:
    """`names` and `first`, the first row, are filled with blanks to the same length."""

    def __init__(self, names: list[str], rows: _Rows, is_json: bool = False) -> None:
        self.rows, self.is_json = rows, is_json
        self.line, first = next(rows())
        self.names = names + [""] * (len(first) - len(names))
        self.first = [*map(_bare, first), *[""] * (len(names) - len(first))]

    def cells(self, column: int) -> Iterator[_Line]:
        for line, row in self.rows():
            yield line, _bare(row[column]) if column < len(row) else ""


def read_table(data: bytes, most_rows: int, wanted_column: str | None) -> Table:
    too_many = Fault(0, f"has more than the limit of {most_rows:,} arrivals")
    if max(data.count(b"\n"), data.count(b"\r")) > 4 * most_rows:
        raise too_many
    table = _layout(partial(_lines, data), wanted_column)

    def rows() -> Iterator[Row]:
        yield from islice(rest := table.rows(), most_rows)
        if next(rest, None):
            raise too_many

    return Table(table.names, rows, table.is_json)


def _layout(lines: Callable[[], Iterator[_Line]], wanted_column: str | None) -> Table:
    sample = [line for _, line in islice(lines(), _SAMPLED_LINES)]
    if not sample:
        raise Fault(0, f"has no arrival times. Each line is {cells.FORMS}.")
    first = sample[0].lstrip()
    if re.match(r"\[?\s*\{", "".join(sample[:2]).lstrip()):
        return _of_json(lines())
    if _is_access_log(sample[:20]):
        return Table([], lambda: ((at, [_logged_time(at, line)]) for at, line in lines()))
    if first.startswith("[") or (len(sample) == 1 and _is_list(first)):
        return _split_heading(lambda: _list_items(lines()))
    rows = partial(_delimited, lines, _delimiter(sample))
    return _with_pandas_heading(rows, wanted_column) or _split_heading(rows)


def _lines(data: bytes) -> Iterator[_Line]:
    """The lines that hold something, without comments and with plain characters."""
    for number, line in enumerate(io.TextIOWrapper(io.BytesIO(data), text_encoding(data)), 1):
        if not line.isascii() or "\x1a" in line:
            line = unicodedata.normalize("NFKC", line).replace("\N{MINUS SIGN}", "-")
            line = re.sub("[\x1a\u200b\ufeff]", "", line)
        if "#" in line or "//" in line or "```" in line:
            line = _without_comment(line)
        if line.strip(" \t\n,;"):
            yield number, line.strip(" \n")


def _bare(cell: str) -> str:
    return cell.strip().strip("'")


def _without_comment(line: str) -> str:
    """A comment that only names the column, as numpy.savetxt writes one, is a heading."""
    if not (mark := _COMMENT.search(line)):
        return line
    content, comment = line[: mark.start()], line[mark.end() :]
    if content.count('"') % 2 or content.lstrip().startswith("{"):
        return line
    return comment if not content.strip() and words.says_how_to_read(comment) else content


def _of_json(lines: Iterator[_Line]) -> Table:
    text, last = io.StringIO(), 1
    for number, line in lines:
        text.write("\n" * (number - last) + line)
        last = number
    records = partial(_json_records, text.getvalue())
    sample = chain.from_iterable(fields for _, fields in islice(records(), _SAMPLED_LINES))
    if not (names := list(dict.fromkeys(sample))[:_MOST_FIELDS]):
        raise Fault(0, "has no field with a time. Give each arrival an object of its own.")
    return Table(names, lambda: ((at, [f.get(n, "") for n in names]) for at, f in records()), True)


def _json_records(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Objects one after another, on one line each or on several, and in a list or not."""
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
    between = re.compile(r"[^\s,\[\]]")
    number, start, end = 1, 0, 0
    while found := between.search(text, end):
        number += text.count("\n", start, found.start())
        start = found.start()
        try:
            record, end = decoder.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError):
            record = None
        if not isinstance(record, dict):
            line = text[start : start + 100].partition("\n")[0]
            raise Fault(number, f"{quote(line)} does not begin a whole JSON object")
        yield number, dict(_fields(record))


def _fields(record: dict[str, object]) -> Iterator[tuple[str, str]]:
    """Its numbers and strings, and those of the objects directly in it, named like data.time."""
    for key, value in record.items():
        if isinstance(value, str):
            yield key, value
        elif isinstance(value, dict):
            yield from ((f"{key}.{k}", v) for k, v in value.items() if isinstance(v, str))


def _is_access_log(sample: list[str]) -> bool:
    # In a table that quotes requests, a delimiter comes before the quote.
    starts = (line[: found.start()] for line in sample if (found := _LOGGED_REQUEST.search(line)))
    return any(re.search(r"[^,;] $", start[-2:]) and _LOGGED_TIME.search(start) for start in starts)


def _logged_time(number: int, line: str) -> str:
    start, quoted, _ = line.partition(' "')
    if not quoted or not (found := _LOGGED_TIME.search(start)) or "[error]" in start:
        raise Fault(number, f"{quote(line)} is not a request, as an access log's lines are")
    return found[0].strip()


def _is_list(line: str) -> bool:
    has_several = len(re.findall(r"\d[,;\s]+[\d.]", line[:200])) > 1 or ", " in line
    return has_several and not is_time(line)


def _list_items(lines: Iterator[_Line]) -> Iterator[Row]:
    """Times side by side, as JSON and Python print them."""
    for index, (number, line) in enumerate(lines):
        if line.count("[") > (index == 0):
            raise Fault(number, "has several lists. Give one list of times, or a table.")
        for item in re.finditer(r'"[^"]*"|[^\s,;\[\]]+', line):
            yield number, [item[0].strip("\"'")]


def _delimited(lines: Callable[[], Iterator[_Line]], delimiter: str) -> Iterator[Row]:
    numbers: list[int] = []  # a quoted cell can have several lines

    def tidied() -> Iterator[str]:
        for number, line in lines():
            numbers.append(number)
            yield re.sub(f'" +(?={delimiter})', '"', line) if '" ' in line else line

    try:
        for row in csv.reader(tidied(), delimiter=delimiter, skipinitialspace=True, strict=True):
            if any(row):
                yield numbers[0], row
            numbers.clear()
    except csv.Error as error:
        raise Fault(numbers[0], f"its quotes or its length are at fault: {error}") from None


def _delimiter(sample: list[str]) -> str:
    last = [re.sub(r'"[^"]*"', "", line) for line in sample[-20:]]
    usual = [mark for mark in "\t;," if 2 * sum(mark in line for line in last) > len(last)]
    delimiter = next(iter(usual or [mark for mark in "\t;," if mark in last[-1]]), ";")
    return ";" if delimiter == "," and _has_decimal_commas(sample) else delimiter


def _has_decimal_commas(lines: list[str]) -> bool:
    """Whether commas are not between columns: a heading has none, or some numbers have none."""
    if all(MOMENT.fullmatch(line) and line.count(",") == 1 for line in lines[1:]):
        return "," not in lines[0] or bool(re.search(r":\d\d,\d{3}$", lines[0]))
    is_plain = all(re.fullmatch(r'\s*"?[+-]?\d+(,\d+)?"?\s*', line) for line in lines[1:])
    return is_plain and {line.count(",") for line in lines} == {0, 1}


def _sampled(rows: _Rows) -> list[Row]:
    return [(line, list(map(_bare, row))) for line, row in islice(rows(), _SAMPLED_LINES)]


def _with_pandas_heading(rows: _Rows, wanted: str | None) -> Table | None:
    """pandas names columns 0, 1 and so on, and leaves the index unnamed."""
    if len(sample := _sampled(rows)) < 2:
        return None
    (line, first), texts = sample[0], [row[0] for _, row in sample[1:]]
    named = first[1:] if not first[0] and texts[0] else first
    if named != [str(index) for index in range(len(named))]:
        return None
    table = Table(first, lambda: islice(rows(), 1, None))
    if len(named) < len(first) or wanted == "0":
        return table
    values = [number[0] for number in map(cells.number_of, texts) if number and not number[1]]
    if len(values) < len(texts):
        return table if all(map(MOMENT.fullmatch, texts)) else None
    is_apart = len(values) > 2 and min(values) > 10 * (max(values) - min(values)) > 0
    # What writes 100.0 would have written an arrival at zero as 0.0.
    has_points = all("." in text for text in texts) and any(text.endswith(".0") for text in texts)
    if cells.unit_since_1970(values[0]) or (has_points and (is_apart or values[0] == 0)):
        return table
    if is_apart and wanted is None:
        raise Fault(
            line,
            "this 0, far from the other times, may be the heading that pandas writes. If so, give "
            "--time-column 0, and if it is an arrival, --time-column 1.",
        )
    return None


def _is_unit_or_blank(cell: str) -> bool:
    return not cell.strip("-") or cell.strip("()[]").lower() in words.UNITS_NS


def _split_heading(rows: _Rows) -> Table:
    sample = _sampled(rows)
    start = next((i for i, (_, row) in enumerate(sample) if any(map(is_time, row))), None)
    if start is None:
        line, row = sample[-1] if sample else (1, [""])
        raise not_a_time(line, row[0])
    was_heading = False
    for line, row in sample[:start]:
        is_heading = bool(words.words_of(row[0]) & words.TIME)
        if _FAILED_TIME.fullmatch(row[0]) or (was_heading and not is_heading):
            raise not_a_time(line, row[0])
        was_heading = len(row) == 1 and words.says_how_to_read(row[0])
    above, heading = [[], [], *(row for _, row in sample[:start])][-2:]
    names = heading
    if len(above) == len(heading) > 1 and all(map(_is_unit_or_blank, heading)):
        pairs = zip(above, heading, strict=True)
        names = [f"{name} ({unit})" if words.units_in(unit) else name for name, unit in pairs]

    def body() -> Iterator[Row]:
        """Without the heading, which joined files repeat, and without a last row of sums."""
        rest = rows()
        top = [row for _, row in islice(rest, start)][-1:]
        kept = (row for row in rest if row[1] not in top)
        yield next(kept)
        for row, after in pairwise(chain(kept, [None])):
            if row and (after or _bare(row[1][0]).lower().rstrip(":") not in ("total", "sum")):
                yield row

    # A line with fewer cells than there are columns is a title.
    return Table([] if len(names) < sum(map(bool, sample[start][1])) else names, body)
