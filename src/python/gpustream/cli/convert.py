"""`gpustream convert`: a config from any form to any other."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from gpustream._proto.descriptors import has_unknown_fields
from gpustream._util.files import check_output, decode_text, read_bytes, write_atomically
from gpustream.cli.output import print_warning
from gpustream.config.editing import set_field
from gpustream.config.form_names import DEVICE_FORMS, READ_FORMS, WRITE_FORMS, known_form
from gpustream.config.limits import MAX_LOG_BYTES
from gpustream.config.notices import FIELD_CODES, ReadConfig
from gpustream.config.schema import ConfigProto
from gpustream.config.writing import CODE_FORMS, is_written_code
from gpustream.errors import InputError
from gpustream.loading import as_config, dump_config, read_config


def command(
    to: Annotated[
        str, typer.Option(metavar="FORM", help=f"One of {', '.join(WRITE_FORMS + DEVICE_FORMS)}.")
    ],
    source: Annotated[
        str | None,
        typer.Argument(metavar="CONFIG", help="A file, or - for stdin. Default: an empty config."),
    ] = None,
    form: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="FORM",
            help=f"One of {', '.join(READ_FORMS)}. Default: told from the content.",
        ),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="PATH=VALUE", help="Set a field. May be repeated."),
    ] = None,
    gpu: Annotated[
        list[str] | None,
        typer.Option(
            "--gpu",
            metavar="SPEC",
            help="A GPU of the host, for sizes that depend on the card. Repeatable.",
        ),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The identifier in source code.")
    ] = None,
    output: Annotated[
        str,
        typer.Option("--output", "-o", metavar="FILE", help="Replace this file. Default: stdout."),
    ] = "-",
) -> None:
    """Write a config in another form, changing fields on the way if asked."""
    if source is None and form is not None:
        raise InputError("--from needs a CONFIG; give - to read stdin")
    read = read_config(ConfigProto()) if source is None else _read(source, form)
    if assignments:
        config = as_config(read, gpu or None)
        for assignment in assignments:
            set_field(config, assignment)
        read = replace(read_config(config), env=read.env)
    data = _as_file(dump_config(read, to, name=name, gpus=gpu or None))
    to = known_form(to, (*WRITE_FORMS, *DEVICE_FORMS))
    is_kind = partial(_holds_only, to, has_unknown_fields(read.config))
    check_output(output, f"just a config as {to}", is_kind, [source, *(gpu or ())])
    write_atomically(output, data)


def _as_file(written: str | bytes) -> bytes:
    return written if isinstance(written, bytes) else (written.rstrip("\n") + "\n").encode()


def _read(source: str, form: str | None) -> ReadConfig:
    read = read_config(source, form=form)
    for notice in read.notices:
        if notice.code not in FIELD_CODES:  # dump_config says what becomes of these
            print_warning(f"{read.source}: {notice}")
    if read.left_out:
        others = ", ".join(read.left_out)
        print_warning(f"{read.source}: only the session config is converted, not {others}")
    if read.form in ("text", "json", "binary") and not read.config.ByteSize():
        print_warning(f"{read.source}: the file sets nothing, so the result is an empty config")
    return replace(read, notices=tuple(n for n in read.notices if n.code in FIELD_CODES))


def _holds_only(form: str, expects_unknown: bool, path: str) -> bool:
    data = read_bytes(path, MAX_LOG_BYTES)
    if form in CODE_FORMS:
        return is_written_code(decode_text(data, path), form)
    old = read_config(path, form=form)
    # Many other bytes pass for unknown fields, which are believed only if the new config has some.
    is_odd = has_unknown_fields(old.config) and not expects_unknown
    is_inside = old.left_out or (old.line and not old.slices)
    is_notes = b"#" in data and not (old.config.ByteSize() or old.slices)  # all are comments
    return old.form == form and not (is_odd or is_inside or is_notes)
