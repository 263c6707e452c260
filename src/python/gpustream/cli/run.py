"""`gpustream run`: an unchanged program under a memory cap."""

from __future__ import annotations

from collections.abc import Iterator
from inspect import Parameter, Signature
from typing import Any

import typer
from typer.core import TyperCommand

from gpustream.cli.launch import OPTIONS, start


class Command(TyperCommand):
    """What follows the first word of COMMAND is COMMAND's, with or without `--`."""

    allow_interspersed_args = False


def command(**given: Any) -> None:
    """Run any program with a cap on its GPU memory, as a job of this host.

    The command and all its children share the cap, and see it as the size of the card. A job for
    which the card has no room is refused at its first allocation, unless it queues with --wait. It
    is for programs that cooperate, and is no security boundary.

    Signals reach COMMAND, and the exit code is its own.
    """
    start(**given)


def _parameters() -> Iterator[Parameter]:
    """What typer would otherwise read from the definition of `command`."""
    program = typer.Argument(metavar="COMMAND", help="The program, and its arguments.")
    yield Parameter("arguments", Parameter.KEYWORD_ONLY, default=program, annotation=list[str])
    for name, option in OPTIONS.items():
        flag, kind = "--" + name.replace("_", "-"), str if option.metavar else bool
        declared = typer.Option(option.default, flag, metavar=option.metavar, help=option.help)
        yield Parameter(name, Parameter.KEYWORD_ONLY, default=declared, annotation=kind)


vars(command)["__signature__"] = Signature(list(_parameters()))
