"""Options that several commands share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from gpustream._util.wording import quote
from gpustream.errors import InputError
from gpustream.planning.gpus import describe_host
from gpustream.planning.model import Host

GpuOption = Annotated[
    list[str] | None,
    typer.Option(
        "--gpu",
        metavar="SPEC",
        help="A GPU of another host: a card's name, none, or a file with `gpus --json`, "
        "nvidia-smi's output or TensorFlow's log. Repeat it for more cards of that one host. This "
        "machine's environment is then ignored.",
    ),
]
EnvOption = Annotated[
    list[str] | None,
    typer.Option("--env", metavar="NAME=VALUE", help="A variable of the host. Repeatable."),
]
SimulateOption = Annotated[
    list[str] | None,
    typer.Option(
        "--simulate", metavar="SPEC", help="Use simulated GPUs, described as for --gpu. Repeatable."
    ),
]
SmsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--sms",
        metavar="DEVICE=COUNT",
        help="Give a device SMs of its own, such as /GPU:0=32. Repeatable.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def parse_sms(sms: Sequence[str] | None) -> dict[str, int] | None:
    """--sms as the `sms` argument of `plan` and `Runtime`."""
    from gpustream.planning.partitions import read_requests

    parts = [part for option in sms or () for part in option.split(",")]
    counts: dict[str, str] = {}
    for device, count in _pairs(parts, "--sms takes DEVICE=COUNT, like /GPU:0=32"):
        if counts.setdefault(device, count) != count:
            raise InputError(f"--sms gives {quote(device)} two different counts")
    return read_requests(counts) or None


def host_from_options(
    gpu: Sequence[str] | None, env: Sequence[str] | None, simulate: Sequence[str] | None = None
) -> Host:
    """The host that --gpu and --env describe, or else this machine. Its `gpus` may be unknown."""
    given = dict(_pairs(env or (), "--env takes NAME=VALUE"))
    if gpu and simulate:
        raise InputError("--gpu and --simulate each describe the host; give only one of them")
    if gpu:
        return Host(describe_host(gpu), given)
    from gpustream.runtime.this_host import this_host

    return this_host(given, simulate)


def _pairs(options: Sequence[str], usage: str) -> Iterator[tuple[str, str]]:
    for option in options:
        name, equals, value = option.partition("=")
        if not name.strip() or not equals:
            raise InputError(f"{usage}, not {quote(option)}")
        yield name.strip(), value
