"""What `gpustream run` does, with no typer: importing that would cost more than all the rest."""

from __future__ import annotations

import sys
from typing import NoReturn

from gpustream._util.wording import quote
from gpustream.cli import output
from gpustream.errors import InputError
from gpustream.host.launcher import Program, launch
from gpustream.host.terms import PRIORITIES, Terms, check_name, check_size

_OPTIONS = ("--memory", "--name", "--priority")


def start(
    arguments: list[str], memory: str, name: str | None = None, priority: str = "normal"
) -> NoReturn:
    if sys.platform != "linux":
        raise InputError("`gpustream run` needs Linux")
    check_size(memory)
    if priority not in PRIORITIES:
        raise InputError(f"--priority is high, normal or low, not {quote(priority)}")
    program = Program.find(arguments)
    terms = Terms(program.default_name if name is None else name, priority, memory)
    check_name(terms.name)
    if program.python is None:
        output.print_warning(
            f"{quote(arguments[0])} is not Python. Only the Python programs that it starts are "
            "capped, and only if it leaves them its environment."
        )
    launch(program, terms)


def start_if_well_formed(words: list[str]) -> None:
    """Returns if it is --help or a mistake, which are for typer to answer."""
    given = {}
    while words and words[0].startswith("-"):
        word, *words = words
        if word == "--":
            break
        option, equals, value = word.partition("=")
        if option not in _OPTIONS or not (equals or words):
            return
        given[option.removeprefix("--")] = value if equals else words.pop(0)
    if words and "memory" in given:
        start(words, **given)
