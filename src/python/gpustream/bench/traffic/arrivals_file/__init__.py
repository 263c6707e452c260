"""Arrival times from a file: a list of times, a table or JSON with a column of them, or a log.

A column and a unit are taken only where the file leaves no doubt. Otherwise the error names the
option that settles it.
"""

from __future__ import annotations

import os
from pathlib import Path

from gpustream._util import files
from gpustream._util.wording import did_you_mean, quote
from gpustream.bench.traffic.arrivals_file.cells import Fault
from gpustream.bench.traffic.arrivals_file.columns import find_column
from gpustream.bench.traffic.arrivals_file.tables import read_table
from gpustream.bench.traffic.arrivals_file.times import times_of
from gpustream.bench.traffic.arrivals_file.words import NS_PER_S, UNITS_NS
from gpustream.errors import InputError

__all__ = ["LONGEST_S", "MOST_REQUESTS", "NS_PER_S", "read_arrivals"]

MOST_REQUESTS = 1_000_000
LONGEST_S = 3600

_LIMIT_BYTES = 64 << 20


def read_arrivals(
    path: str | os.PathLike[str],
    first_s: float | None = None,
    time_column: str | None = None,
    time_unit: str | None = None,
) -> list[int]:
    """The times in nanoseconds from the earliest, ascending; with `first_s`, those before it."""
    name, unit = files.source_name(path), str(time_unit).strip().casefold()
    if time_unit is not None and unit not in UNITS_NS:
        raise InputError(f"--time-unit is ns, us, ms, s, min, h or d, not {quote(time_unit)}")
    if name.isalpha() and not Path(name).exists():
        hint = did_you_mean(name, ("poisson", "uniform"))
        raise InputError(f"the arrivals are poisson, uniform or a file, not {quote(name)}{hint}")
    data = files.read_bytes(path, _LIMIT_BYTES)
    files.decode_text(data, name)  # only to refuse what is not text
    wanted = None if time_column is None else str(time_column).strip()
    try:
        column = find_column(read_table(data, MOST_REQUESTS, wanted), wanted)
        ordered = sorted(times_of(column, UNITS_NS.get(unit)))
    except Fault as fault:
        raise InputError(f"{name}: {fault}") from None
    except MemoryError:  # one JSON object or one row can be most of the file
        raise InputError(f"{name}: there is not enough memory to read it") from None
    times = [time - ordered[0] for time in ordered]
    if first_s is not None:
        return [time for time in times if time < round(first_s * NS_PER_S)]
    if times[-1] > LONGEST_S * NS_PER_S:
        raise InputError(
            f"{name}: the times span {times[-1] / NS_PER_S:,.0f} s, and the limit is {LONGEST_S:,}."
            " Give --duration to play the start, or --time-unit if they are in a smaller unit."
        )
    return times
