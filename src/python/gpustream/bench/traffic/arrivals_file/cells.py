"""One cell as a number, a time of day or a date and time."""

from __future__ import annotations

import re
from datetime import datetime, timedelta, timezone
from decimal import Decimal

from gpustream._util.wording import quote
from gpustream.bench.traffic.arrivals_file.words import NS_PER_S, UNITS_NS

FORMS = "a number of seconds, such as 0.25, or a time such as 2025-06-01T12:00:00.25"
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NUMBER = re.compile(
    r"([+-]?(?:\d{1,30}(?:[.,]\d{0,60})?|[.,]\d{1,60})(?:e[+-]?\d{1,2})?) *([^\W\d]*)", re.I
)
DAY = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](?:\d\d?|[a-z]{3})[-/. ]\d{4}", re.I)
MOMENT = re.compile(
    rf"(?:(?P<day>{DAY.pattern})(?:[T:]|,? +))?"
    r"(?P<hour>\d\d?):(?P<minute>\d\d):(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?"
    r"(?: ?(?P<half>[AP])M)? ?(?:Z|UTC|GMT|(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?",
    re.I,
)
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


class Fault(Exception):
    """What is wrong with a file of arrivals. The file's name is added later."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}" if line else cause)


def not_a_time(line: int, text: str) -> Fault:
    return Fault(line, f"{quote(text)} is not a time. Each arrival is {FORMS}.")


def is_time(cell: str) -> bool:
    return bool(number_of(cell) or MOMENT.fullmatch(cell))


def number_of(cell: str) -> tuple[Decimal, int | None] | None:
    """Its value, and the nanoseconds in its unit if it has one."""
    number = _NUMBER.fullmatch(cell)
    if not number or (number[2] and number[2].lower() not in UNITS_NS):
        return None
    return Decimal(number[1].replace(",", ".")), UNITS_NS.get(number[2].lower())


def unit_since_1970(value: Decimal) -> int | None:
    """The unit, if any, in which this is a date from 2001 to 2039."""
    units_ns = (NS_PER_S, 10**6, 10**3, 1)
    return next((unit for unit in units_ns if 10**18 <= value * unit < 22 * 10**17), None)


def moment_ns(moment: re.Match[str], month_first: bool) -> int:
    """Since 1970, or since midnight if it has no day. Raises ValueError if it does not exist."""
    year, month, day = _day_of(moment["day"] or "1970-1-1", month_first)
    hour = int(moment["hour"])
    if moment["half"]:
        hour = hour % 12 + 12 * (moment["half"].upper() == "P")
    offset = timedelta(hours=int(moment["hours"] or 0), minutes=int(moment["minutes"] or 0))
    zone = timezone(-offset if moment["sign"] == "-" else offset)
    whole = datetime(year, month, day, hour, int(moment["minute"]), int(moment["second"]), 0, zone)
    seconds = (whole - _EPOCH) // timedelta(seconds=1)
    return seconds * NS_PER_S + int((moment["fraction"] or "").ljust(9, "0"))


def could_swap_day_and_month(moment: re.Match[str]) -> bool:
    """Not with dots, where the day always comes first."""
    return bool(re.match(r"\d\d?[-/ ]\d", moment["day"] or ""))


def _day_of(text: str, month_first: bool) -> tuple[int, int, int]:
    first, middle, last = re.split(r"[-/. ]", text)
    if len(first) == 4:
        return int(first), int(middle), int(last)
    if middle.isalpha():
        return int(last), _MONTHS.index(middle.lower()) + 1, int(first)
    month, day = (first, middle) if month_first else (middle, first)
    return int(last), int(month), int(day)
