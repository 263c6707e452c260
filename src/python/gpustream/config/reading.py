"""From a path, bytes, a dict or a message to a ConfigProto."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpustream._util import files
from gpustream._util.unreadable import Unreadable
from gpustream._util.wording import excerpt
from gpustream.config import detection
from gpustream.config.form_names import READ_FORMS
from gpustream.config.formats.named_fields import read_dict
from gpustream.config.limits import MAX_INPUT_BYTES, check_device_count
from gpustream.config.notices import ReadConfig
from gpustream.config.schema import ConfigProto
from gpustream.errors import InputError

_FORM_ALIASES = {"pbtxt": "text", "pb": "binary", "cpp": "c", "c++": "c", "c#": "csharp"}
_MESSAGE_FORMS = {"tensorflow.ConfigProto": "binary", "tensorflow.ServerDef": "server"}


def load_config(source: Any, *, form: str | None = None) -> ConfigProto:
    """The config in a file ("-" is stdin), bytes, a dict, any ConfigProto or a list of Slices.

    The form is told from the content unless `form` names it. The result is always a new message.
    Raises InputError if it cannot be read; warnings go to the "gpustream" logger.
    """
    read = read_config(source, form=form)
    for notice in read.notices:
        logging.getLogger("gpustream").warning("%s: %s", read.source, notice.message)
    return read.config


def parse_config(content: str | bytes, *, form: str | None = None) -> ConfigProto:
    """As `load_config`, but a string is the content itself and never a path."""
    if isinstance(content, str):
        content = content.removeprefix("\ufeff").encode(errors="surrogatepass")
    elif not isinstance(content, bytes | bytearray | memoryview):
        raise InputError(f"parse_config takes text or bytes, not {type(content).__name__}")
    return load_config(content, form=form)


def read_config(source: Any, *, form: str | None = None) -> ReadConfig:
    """As `load_config`, but gives the form and the notices too, and logs nothing."""
    form = None if form is None else known_form(form, READ_FORMS)
    name = "<config>"
    if isinstance(source, str | os.PathLike):
        name, source = files.source_name(source), _read_file(source)
    try:
        read = _read(source, form)
    except Unreadable as fault:
        raise InputError(f"{name}: {fault}") from None
    check_device_count(read.config, name)
    return replace(read, source=name)


def known_form(form: object, known: tuple[str, ...]) -> str:
    """The name in `known` that `form` stands for."""
    name = _FORM_ALIASES.get(str(form).lower(), str(form).lower())
    if name not in known:
        raise InputError(f'unknown form "{excerpt(str(form))}"; choose from {", ".join(known)}')
    return name


def from_slices(source: object, gpus: Any = None) -> ConfigProto | None:
    """The config for a Slice or a list of them, or None if `source` is something else."""
    if isinstance(source, ConfigProto):
        return None
    from gpustream.planning.slices import as_slices, slices_to_config

    slices = as_slices(source)
    return None if slices is None else slices_to_config(slices, gpus)


def _read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        return files.read_bytes(path, MAX_INPUT_BYTES)
    except InputError:
        if isinstance(path, str) and any(sign in path for sign in ("\n", "{", ": ")):
            raise InputError(
                f'"{excerpt(path)}" is not a file; parse_config reads the content itself'
            ) from None
        raise


def _read(source: Any, form: str | None) -> ReadConfig:
    if isinstance(source, bytes | bytearray | memoryview):
        if memoryview(source).nbytes > MAX_INPUT_BYTES:
            raise Unreadable(f"larger than the limit of {MAX_INPUT_BYTES >> 20} MiB")
        return detection.read_bytes(bytes(source), form)
    if isinstance(source, Mapping):
        return read_dict(source, form)
    type_name = getattr(getattr(source, "DESCRIPTOR", None), "full_name", type(source).__name__)
    if type_name in _MESSAGE_FORMS and not isinstance(source, type):
        from gpustream.config.formats.binary import read_serialized

        return read_serialized(source.SerializeToString(), "binary", _MESSAGE_FORMS[type_name])
    if (config := from_slices(source)) is not None:
        return ReadConfig(config, "slices")
    raise Unreadable(
        f"expected a path, bytes, a dict, a ConfigProto or a list of Slices, not {type_name}"
    )
