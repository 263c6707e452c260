"""The entry point: picks the command and turns errors into messages and exit codes."""

from __future__ import annotations

import sys

import gpustream
from gpustream.cli.output import checked_stdout, exit_code_for, log_to_stderr, print_error


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        # Importing only the command that runs keeps start-up short.
        if arguments[:1] == ["run"]:
            from gpustream.cli.launch import start_if_well_formed

            start_if_well_formed(arguments[1:])
        from gpustream.cli.app import COMMANDS, build_app

        named = tuple(name for name in arguments[:1] if name in COMMANDS)
        with log_to_stderr(), checked_stdout():
            build_app(named or COMMANDS)(arguments, prog_name="gpustream")
    except gpustream.Error as error:
        print_error(error)
        sys.exit(exit_code_for(error))
