"""A column's cells as nanoseconds."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal

from gpustream._util.wording import quote
from gpustream.bench.traffic.arrivals_file import cells, words
from gpustream.bench.traffic.arrivals_file.cells import Fault, not_a_time
from gpustream.bench.traffic.arrivals_file.columns import Column
from gpustream.bench.traffic.arrivals_file.words import NS_PER_S

_DAY_NS = words.UNITS_NS["d"]
# Bare numbers that are further apart than this, on average, are hardly seconds of traffic.
_WIDEST_GAP = 10
_LONGEST_UPTIME_S = 10**8
_SPREADSHEET_DAYS = (36526, 51136)  # the years 2000 to 2039


def times_of(column: Column, unit_ns: int | None) -> list[int]:
    """In the file's order. `unit_ns` is the user's, and comes before a heading's."""
    if ":" in column.cells[0][1]:
        times = _moments(column)
    else:
        times = _numbers(column, unit_ns)
        if words.words_of(column.name) & words.GAP:
            return list(itertools.accumulate(times))
        _refuse_what_may_be_gaps(column, times)
    if column.durations:
        pairs = zip(times, _numbers(column.durations, None), strict=True)
        return [end - duration for end, duration in pairs]
    return times


def _unlike_the_first(column: Column, line: int, text: str) -> Fault:
    if not cells.is_time(text):
        return not_a_time(line, text)
    return Fault(line, f"{quote(text)} has another form than {quote(column.cells[0][1])}")


def _moments(column: Column) -> list[int]:
    line, text = column.cells[0]
    if not (first := cells.MOMENT.fullmatch(text)):
        raise not_a_time(line, text)
    readings, faults = [], []
    for month_first in (False, True)[: 1 + cells.could_swap_day_and_month(first)]:
        try:
            times = list(_moments_ns(column, bool(first["day"]), month_first))
            readings.append([time - times[0] for time in times])
        except Fault as fault:
            faults.append(fault)
    if not readings:
        raise faults[0]
    if readings[0] != readings[-1]:
        raise Fault(line, f"{quote(text)} may have the day or the month first; put the year first")
    return readings[0] if first["day"] else list(itertools.accumulate(readings[0], _nearest_day))


def _moments_ns(column: Column, has_day: bool, month_first: bool) -> Iterator[int]:
    for line, text in column.cells:
        if not (moment := cells.MOMENT.fullmatch(text)) or bool(moment["day"]) != has_day:
            raise _unlike_the_first(column, line, text)
        try:
            yield cells.moment_ns(moment, month_first)
        except ValueError:
            raise not_a_time(line, text) from None


def _nearest_day(before: int, time_of_day: int) -> int:
    """A clock that jumps by over half a day has passed midnight."""
    return before + (time_of_day - before + _DAY_NS // 2) % _DAY_NS - _DAY_NS // 2


def _numbers(column: Column, unit_ns: int | None) -> list[int]:
    _refuse_ambiguous_commas(column)
    numbers: list[Decimal | int] = []  # one that has its own unit is an int, in nanoseconds
    for line, text in column.cells:
        if not (number := cells.number_of(text)):
            raise _unlike_the_first(column, line, text)
        if number[0] < 0:
            raise Fault(line, f"{text} is negative")
        numbers.append(round(number[0] * number[1]) if number[1] else number[0])
    bare = [each for each in numbers if isinstance(each, Decimal)]
    usual = unit_ns or (_unit_of(column, bare) if any(bare) else NS_PER_S)
    return [each if isinstance(each, int) else round(each * usual) for each in numbers]


def _unit_of(column: Column, values: Sequence[Decimal]) -> int:
    if column.is_published:
        return NS_PER_S
    name, low, high = column.name, min(values), max(values)
    said, units = words.words_of(name), words.units_in(name)
    is_title = len(said) > 4 or re.search(r"\d\s*[^\W\d]", name)  # "the first 10 minutes"
    if len(units) == 1 and not is_title:
        return units.pop()
    if (unit := cells.unit_since_1970(low)) and unit == cells.unit_since_1970(high):
        return unit
    span = sum(values) if said & words.GAP else high - low
    if units or said & words.ODD_UNITS or (words.TIME & said and re.search(r"[(\[]", name)):
        doubt = f"the heading {quote(name)} gives no clear unit"
    elif high > _LONGEST_UPTIME_S:
        doubt = f"{high} is too large for seconds, and the numbers are not all dates since 1970"
    elif not column.is_alone and all(value == value.to_integral_value() for value in values):
        doubt = "whole numbers in a table may be seconds, milliseconds or less"
    elif len(values) > 2 and span > _WIDEST_GAP * (len(values) - 1):
        doubt = f"as seconds, the arrivals would be {span / (len(values) - 1):,.0f} s apart"
    elif _SPREADSHEET_DAYS[0] < low < _SPREADSHEET_DAYS[1] and 0 < span < 1:
        doubt = f"{low} may be a spreadsheet's date, which counts days (d)"
    else:
        return NS_PER_S
    raise Fault(column.cells[0][0], f"{doubt}. Give --time-unit, such as s or ms.")


def _refuse_ambiguous_commas(column: Column) -> None:
    with_comma = [(line, text) for line, text in column.cells if "," in text]
    if with_comma and all(re.fullmatch(r"[1-9]\d{0,2},\d{3}\D*", text) for _, text in with_comma):
        line, text = with_comma[0]
        raise Fault(line, f"the comma in {quote(text)} may mark thousands or decimals; use a dot")


def _refuse_what_may_be_gaps(column: Column, times: Sequence[int]) -> None:
    """Logs are a little out of order, or newest first. Gaps and latencies go up and down."""
    is_sure = column.is_chosen or column.durations or words.words_of(column.name) & words.START
    if is_sure or min(times) > 10**18:  # these count from 1970
        return
    steps = [after - before for before, after in itertools.pairwise(times)]
    falls = [line for (line, _), step in zip(column.cells[1:], steps, strict=True) if step < 0]
    if min(len(falls), sum(step > 0 for step in steps)) > max(1, len(steps) // 4):
        raise Fault(
            falls[0],
            "the times go down about as often as up. If they are arrivals, name their column with "
            "--time-column. If they are gaps between arrivals, head them gap_s or gap_ms.",
        )
