"""Which column of a table has the arrivals, and which rows are requests."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from gpustream._util.wording import did_you_mean, quote
from gpustream.bench.traffic.arrivals_file import cells, words
from gpustream.bench.traffic.arrivals_file.cells import DAY, MOMENT, Fault, is_time, number_of
from gpustream.bench.traffic.arrivals_file.tables import Row, Table
from gpustream.bench.traffic.arrivals_file.words import words_of

# Published layouts in seconds, by the columns that tell them. The times are in the first two.
_LAYOUTS = (
    ("timestamp", "request tokens", "response tokens"),  # BurstGPT
    ("arrived_at", "num_prefill_tokens"),  # Vidur
    ("end_timestamp", "duration", "app", "func"),  # Azure Functions
)
_METRIC_NAMES = ("metric_name", "metric")
_K6_REQUESTS = "http_reqs"
_ID_WORDS = ({"request", "id"}, {"req", "id"}, {"trace", "id"})
_MOST_LISTED = 12


@dataclass(frozen=True)
class Column:
    """The cells that hold the times, each with its line."""

    name: str
    cells: list[tuple[int, str]]
    #: Whether it is all that the file holds. Such a file is in seconds unless it says otherwise.
    is_alone: bool
    #: Whether it is part of a published layout, which is in seconds.
    is_published: bool
    #: Whether the user chose it.
    is_chosen: bool = False
    #: If the cells are the times at which requests ended, how long each took.
    durations: Column | None = None


def find_column(table: Table, wanted: str | None) -> Column:
    table = _one_row_a_request(table)
    if wanted is not None:
        return replace(_column(table, _index_of(table, wanted)), is_chosen=True)
    _refuse_other_rows_than_requests(table)
    for indices in _candidates(table):
        if len(indices) == 1:
            return _column(table, indices[0])
        if indices:
            cause = f"any of {len(indices)} columns could be the times"
            raise _ask_for_column(table, cause, indices)
    return _from_end_times(table)


def _column(table: Table, index: int) -> Column:
    texts, first = list(table.cells(index)), table.first
    days = [i for i, cell in enumerate(first) if DAY.fullmatch(cell)]
    if len(days) == 1 and (moment := MOMENT.fullmatch(texts[0][1])) and not moment["day"]:
        pairs = zip(table.cells(days[0]), texts, strict=True)
        texts = [(line, f"{day} {clock}") for (_, day), (line, clock) in pairs]
    name, names = table.names[index], {name.lower() for name in table.names}
    is_published = any(name.lower() in keys[:2] and names >= {*keys} for keys in _LAYOUTS)
    return Column(name, texts, _filled(table) == [index] and not table.is_json, is_published)


def _filled(table: Table) -> list[int]:
    """The columns with a name or a first value, less the row numbers that pandas writes."""
    filled = [index for index, name in enumerate(table.names) if name or table.first[index]]
    is_unnamed = any(table.names) and table.names[0] in ("", "Unnamed: 0") and filled[:1] == [0]
    is_index = is_unnamed and all(text.isdecimal() for _, text in islice(table.cells(0), 100))
    return filled[1:] if is_index and len(filled) > 1 else filled


def _candidates(table: Table) -> Iterable[list[int]]:
    """Columns that could be the times, the surest kind first."""
    first, filled = table.first, _filled(table)
    said = {index: words_of(table.names[index]) for index in filled}
    times = [index for index in filled if is_time(first[index])]
    named = [i for i in filled if words.names_times(table.names[i]) and not DAY.fullmatch(first[i])]
    possible = [index for index in times if not said[index] & (words.END | words.OTHER)]
    dated = [index for index in possible if _is_dated(first[index], said[index])]
    moments = sorted({*named, *dated})
    yield [index for index in moments if said[index] & words.ARRIVAL]
    yield [index for index in moments if said[index] & words.START]
    yield moments
    if len(filled) == 1 or not any(said.values()):
        yield possible


def _is_dated(cell: str, said: set[str]) -> bool:
    """A number that could be a date could be an id as well, unless its heading says otherwise."""
    number = number_of(cell)
    if number is None:
        return True
    return bool(
        cells.unit_since_1970(number[0]) and (said & (words.TIME | {"at", "msec"}) or not said)
    )


def _from_end_times(table: Table) -> Column:
    said = dict(enumerate(map(words_of, table.names)))
    ends = [index for index, each in said.items() if each & words.END and not each & words.OTHER]
    lasting = [index for index, each in said.items() if each & words.DURATION]
    if not ends:
        raise _ask_for_column(table, "no column is clearly the arrival times", _filled(table))
    if len(ends) == len(lasting) == 1:
        durations = _column(table, lasting[0])
        if durations.is_published or words.units_in(durations.name):
            return replace(_column(table, ends[0]), durations=durations)
    raise Fault(
        table.line,
        f"{quote(table.names[ends[0]])} has end times, not arrivals. Add one column such as "
        "duration_ms, or name it with --time-column to play the end times as they are.",
    )


def _index_of(table: Table, wanted: str) -> int:
    for fold in (str, str.lower):
        found = [index for index, name in enumerate(table.names) if fold(name) == fold(wanted)]
        if len(found) == 1:
            return found[0]
        if found:
            raise Fault(
                0, f"{len(found)} columns are named {quote(wanted)}; give the number of one"
            )
    if wanted in map(str, range(1, len(table.names) + 1)):
        return int(wanted) - 1
    cause = f"there is no column {quote(wanted)}{did_you_mean(wanted, table.names)}"
    raise _ask_for_column(table, cause, range(len(table.names)))


def _ask_for_column(table: Table, cause: str, indices: Iterable[int]) -> Fault:
    titles = [quote(table.names[i]) if table.names[i] else str(i + 1) for i in indices]
    listed = ", ".join(titles[:_MOST_LISTED]) + (", ..." if len(titles) > _MOST_LISTED else "")
    commas = " If the commas are decimal commas, put the heading time_s above the numbers."
    is_pairs = not any(table.names) and len(titles) == 2
    return Fault(
        table.line, f"{cause}. Choose with --time-column from: {listed}.{commas * is_pairs}"
    )


def _one_row_a_request(table: Table) -> Table:
    """k6 writes a row for each metric of a request, and in JSON one more to declare the metric."""
    index = next((i for i, name in enumerate(table.names) if name in _METRIC_NAMES), None)
    if index is None:
        return table

    def requests() -> Iterator[Row]:
        for line, row in table.rows():
            if "".join(row[index : index + 1]).strip() == _K6_REQUESTS and "Metric" not in row:
                yield line, row

    if next(requests(), None):
        return Table(table.names, requests, table.is_json)
    if len({metric for _, metric in table.cells(index)}) > 1:
        raise Fault(0, "has a row for each metric, so several a request. Keep one metric's rows.")
    return table


def _refuse_other_rows_than_requests(table: Table) -> None:
    anyway = "To play each row as one request all the same, give --time-column."
    for index, name in enumerate(table.names):
        texts = (text for _, text in table.cells(index) if text.strip("-"))
        if words_of(name) in _ID_WORDS:
            for text, count in Counter(texts).most_common(1):
                if count > 1:
                    raise Fault(0, f"has {count} rows with the {name} {quote(text)}. {anyway}")
        elif words.names_counts(name) and len(_filled(table)) > 1:
            counts = set(filter(number_of, texts))
            # Under this heading, numbers that are not whole are the times themselves.
            if counts - {"1"} and (name.lower() != "arrivals" or all(map(str.isdecimal, counts))):
                raise Fault(0, f"its rows seem to count requests, in {quote(name)}. {anyway}")
