"""`gpustream run`: an unchanged Python program under a memory cap."""

from __future__ import annotations

from typing import Annotated

import typer
from typer.core import TyperCommand

from gpustream.cli.launch import start


class Command(TyperCommand):
    """What follows the first word of COMMAND is COMMAND's, with or without `--`."""

    allow_interspersed_args = False


def command(
    arguments: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="The program, and its arguments.")
    ],
    memory: Annotated[
        str,
        typer.Option(metavar="SIZE", help="The cap on each GPU that is used: 8GiB, 500MB or 25%."),
    ],
    name: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="For `top` and `limit`. By default, the script's name."),
    ] = None,
    priority: Annotated[
        str,
        typer.Option(
            metavar="high|normal|low",
            help="A low PyTorch program gives way, before each module, to others' urgent work. A "
            "high one's forward passes are urgent.",
        ),
    ] = "normal",
) -> None:
    """Run a Python program with a cap on its GPU memory, as a tenant of this host.

    PyTorch, CuPy, TensorFlow, JAX and gpustream's own Runtimes share the cap. Each Python child
    process that uses a GPU is a tenant of its own, with the same limit: four workers can take four
    times SIZE. A tenant for which the card has no room gets an OutOfMemoryError at its first use of
    the GPU. It is for programs that cooperate, and is no security boundary.

    This process becomes COMMAND, so signals reach it and the exit code is its own.
    """
    start(arguments, memory, name, priority)
