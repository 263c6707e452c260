"""What the words of a heading mean."""

from __future__ import annotations

import re

NS_PER_S = 10**9
UNITS_NS = {
    name: length_ns
    for length_ns, names in {
        1: "ns nsec nano nanos nanosecond nanoseconds",
        10**3: "us \N{GREEK SMALL LETTER MU}s usec micro micros microsecond microseconds",
        10**6: "ms msec msecs milli millis millisecond milliseconds",
        NS_PER_S: "s sec secs second seconds",
        60 * NS_PER_S: "min mins minute minutes",
        3600 * NS_PER_S: "h hr hrs hour hours",
        86400 * NS_PER_S: "d day days",
    }.items()
    for name in names.split()
}


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


ARRIVAL = _set("arrival arrivals arrive arrived")
START = ARRIVAL | _set("start started begin send sent received submit submitted created scheduled")
TIME = START | _set("t ts time times timestamp timestamps stamp datetime date offset epoch unix")
GAP = _set("gap gaps interval intervals delta inter interarrival iat between")
END = _set("end ended finish finished done complete completed completion stop stopped responded")
DURATION = _set("duration latency elapsed took")
#: A column with one of these holds something else, whatever its other words.
OTHER = DURATION | _set(
    "latencies durations response service processing execution wait rtt ttft rate per count rps qps"
)
ODD_UNITS = _set("m ticks cycles frames steps slots jiffies")
_COUNT = _set("count requests reqs hits calls invocations queries rps qps tps rpm rate throughput")
_AROUND_COUNT = _set("total sum num number n of per request req query arrival http current m")
_FILLER = _set("at in of on since utc local iso relative data")


def words_of(heading: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower()))


def names_times(heading: str) -> bool:
    """Whether it speaks of arrivals or gaps and of nothing else, unlike response_time."""
    words = words_of(heading) - _FILLER - UNITS_NS.keys()
    if words & (START | GAP | {"timestamp"}):  # request_time alone is nginx's name for a latency
        words -= {"request", "requests", "req"}
    return bool(words) and words <= TIME | GAP


def names_counts(heading: str) -> bool:
    """Whether it speaks of how many requests came, as Requests/s does and token_count does not."""
    words = words_of(heading) - _AROUND_COUNT - UNITS_NS.keys()
    return heading.lower() == "arrivals" or (bool(words) and words <= _COUNT)


def says_how_to_read(text: str) -> bool:
    """Whether this is a heading, with a unit or a word for gaps, and nothing else."""
    words, meaningful = words_of(text) - {"in"}, GAP | UNITS_NS.keys()
    is_wordy = not words <= meaningful | TIME or any(map(str.isdigit, text))
    return bool(words & meaningful) and not is_wordy


def units_in(heading: str) -> set[int]:
    words = words_of(re.sub(r"(?i)time.of.day|\b(?=\w+:)[hms:.]+\b", "", heading))
    if words & {"milli", "micro", "nano"}:  # as in milliSeconds
        words -= {"second", "seconds"}
    return {UNITS_NS[word] for word in words if word in UNITS_NS}
