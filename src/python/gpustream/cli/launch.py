"""What `gpustream run` does, with no typer: importing that would cost more than all the rest."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple, NoReturn

from gpustream._util.sizes import parse_size
from gpustream._util.wording import quote
from gpustream.errors import InputError
from gpustream.host.launcher import launch
from gpustream.host.program import Program
from gpustream.host.terms import RANKS, Terms, check_name, check_size, is_nothing
from gpustream.runtime.pacing import MIN_SHARE

_ANY_CARD_BYTES = 1 << 40


class Option(NamedTuple):
    #: None for an option that takes no value.
    metavar: str | None
    help: str
    default: object = None


#: Both parsers read this: the quick one below, and typer's, which gives the help and the errors.
OPTIONS = {
    "memory": Option(
        "SIZE",
        "The cap for all its processes together, on each GPU: 8GiB, 500MB or 25%. Without it, the "
        "peak is printed at the end.",
    ),
    "reserve": Option(
        "SIZE",
        "What it is promised; by default all of --memory. Above this it may take what is promised "
        "to nobody.",
    ),
    "wait": Option(None, "Queue until every visible GPU has room for the reserve.", False),
    "name": Option("TEXT", "For `top` and `limit`. By default, the script's name."),
    "priority": Option(
        "|".join(RANKS),
        "A low job holds its launches while a high one has unfinished work.",
        "normal",
    ),
    "min_share": Option(
        "F", "The least share of the time for which a low job may run.", str(MIN_SHARE)
    ),
}


def start(
    arguments: list[str],
    memory: str | None,
    reserve: str | None,
    wait: bool,
    name: str | None,
    priority: str,
    min_share: str,
) -> NoReturn:
    if sys.platform != "linux":
        raise InputError("`gpustream run` needs Linux")
    _check_sizes(memory, reserve)
    if wait and (is_nothing(reserve) if reserve is not None else memory is None):
        raise InputError("--wait has nothing to wait for: give --memory, or a --reserve above 0")
    if priority not in RANKS:
        raise InputError(f"--priority is high, normal or low, not {quote(priority)}")
    program = Program.find(arguments)
    name = program.default_name if name is None else name
    check_name(name)
    launch(program, Terms(name, priority, memory, None, reserve, _share(min_share)), wait)


def start_if_well_formed(words: list[str]) -> None:
    """Start the program. This returns only for --help or a mistake, which typer then answers."""
    given: dict[str, Any] = {name: option.default for name, option in OPTIONS.items()}
    names = {"--" + name.replace("_", "-"): name for name in OPTIONS}
    while words and words[0].startswith("-"):
        word, *words = words
        if word == "--":
            break
        flag, equals, value = word.partition("=")
        if (name := names.get(flag)) is None:
            return
        if OPTIONS[name].metavar is None and not equals:
            given[name] = True
        elif OPTIONS[name].metavar is not None and (equals or words):
            given[name] = value if equals else words.pop(0)
        else:
            return
    if words:
        start(words, **given)


def _check_sizes(memory: str | None, reserve: str | None) -> None:
    if memory is not None:
        check_size(memory)
    if reserve is None or is_nothing(reserve):
        return
    check_size(reserve)
    # A percentage can be compared with bytes only on a card, where the smaller of them counts.
    is_comparable = memory is not None and ("%" in memory) == ("%" in reserve)
    if is_comparable and parse_size(reserve, _ANY_CARD_BYTES) > parse_size(memory, _ANY_CARD_BYTES):
        raise InputError(f"--reserve {quote(reserve)} is more than --memory {quote(memory)}")


def _share(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise InputError(f"--min-share is a share of the time, from 0 to 1, not {quote(text)}")
