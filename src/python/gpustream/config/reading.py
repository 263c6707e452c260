"""From a path, bytes, a dict or a message to a ConfigProto."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpustream._util import files
from gpustream._util.unreadable import Unreadable
from gpustream._util.wording import excerpt
from gpustream.config import detection
from gpustream.config.form_names import READ_FORMS
from gpustream.config.formats.named_fields import read_dict
from gpustream.config.limits import MAX_INPUT_BYTES, device_count_problem
from gpustream.config.notices import Fails, Found, ReadConfig
from gpustream.config.schema import ConfigProto
from gpustream.errors import InputError

_FORM_ALIASES = {
    "pbtxt": "text",
    "pb": "binary",
    "cpp": "c",
    "c++": "c",
    "c#": "csharp",
    "toml": "slices",
}
_MESSAGE_FORMS = {"tensorflow.ConfigProto": "binary", "tensorflow.ServerDef": "server"}


def load_config(source: Any, *, form: str | None = None) -> ConfigProto:
    """The config in a file ("-" is stdin), bytes, a dict, any ConfigProto or a list of Slices.

    The form is told from the content unless `form` names it. The result is always a new message.
    Raises InputError if it cannot be read; warnings go to the "gpustream" logger.
    """
    read = read_config(source, form=form)
    for notice in read.notices:
        logging.getLogger("gpustream").warning("%s: %s", read.source, notice.message)
    return as_config(read)


def parse_config(content: str | bytes, *, form: str | None = None) -> ConfigProto:
    """As `load_config`, but a string is the content itself and never a path."""
    if isinstance(content, str):
        content = content.removeprefix("\ufeff").encode(errors="surrogatepass")
    elif not isinstance(content, bytes | bytearray | memoryview):
        raise InputError(f"parse_config takes text or bytes, not {type(content).__name__}")
    return load_config(content, form=form)


def read_config(source: Any, *, form: str | None = None) -> ReadConfig:
    """As `load_config`, but gives all that was read, and logs nothing."""
    found = read_configs(source, form=form)
    reads = [each for each in found if isinstance(each, ReadConfig)]
    if len(reads) < len(found):
        raise next(each for each in found if isinstance(each, InputError))
    if any(_meaning(read) != _meaning(reads[0]) for read in reads[1:]):
        lines = excerpt(", ".join(str(read.line) for read in reads))
        raise InputError(
            f"{reads[0].source}: holds more than one config (lines {lines}); keep the one that is "
            "meant, or check them all with `gpustream validate`"
        )
    return reads[0]


def read_configs(source: Any, *, form: str | None = None) -> list[ReadConfig | InputError]:
    """Every config in `source`, or for one of several why it is refused. There is at least one."""
    form = None if form is None else known_form(form, READ_FORMS)
    if isinstance(source, ReadConfig):
        return [source]
    name = "<config>"
    if isinstance(source, str | os.PathLike):
        name = files.source_name(source)
    try:
        found = [_named(each, name) for each in _read(source, form)]
    except Unreadable as fault:
        found = [_named(fault, name)]
    if len(found) == 1 and isinstance(found[0], InputError):
        raise found[0]
    return found


def error_line(error: InputError) -> int | None:
    """The line of the file that an error from reading names."""
    match = re.search(r"(?:: |\()lines? (\d+)[:,]", str(error))
    return int(match[1]) if match else None


def as_config(read: ReadConfig, gpus: Any = None) -> ConfigProto:
    """The ConfigProto that `read` is, or comes to on `gpus` if it is Slices or tf.config calls."""
    if read.slices is None and read.on_host is None:
        return read.config
    from gpustream.config.formats.slices import to_config

    return to_config(read, gpus)


def _named(found: Found, name: str) -> ReadConfig | InputError:
    if isinstance(found, Unreadable):
        return (Fails if isinstance(found, Fails) else InputError)(f"{name}: {found}")
    if problem := device_count_problem(found.config):
        return InputError(f"{name}: {problem}")
    return replace(found, source=name)


def _meaning(read: ReadConfig) -> object:
    return read.config, read.env, read.gpu_request, read.slices, read.pace_depth


def known_form(form: object, known: tuple[str, ...]) -> str:
    """The name in `known` that `form` stands for."""
    name = _FORM_ALIASES.get(str(form).lower(), str(form).lower())
    if name not in known:
        raise InputError(f'unknown form "{excerpt(str(form))}"; choose from {", ".join(known)}')
    return name


def _read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        return files.read_bytes(path, MAX_INPUT_BYTES)
    except InputError:
        if isinstance(path, str) and any(sign in path for sign in ("\n", "{", ": ")):
            raise InputError(
                f'"{excerpt(path)}" is not a file; parse_config reads the content itself'
            ) from None
        raise


def _read(source: Any, form: str | None) -> Sequence[Found]:
    if isinstance(source, str | os.PathLike):
        return detection.read_bytes(lambda: _read_file(source), form)
    if isinstance(source, bytes | bytearray | memoryview):
        if memoryview(source).nbytes > MAX_INPUT_BYTES:
            raise Unreadable(f"larger than the limit of {MAX_INPUT_BYTES >> 20} MiB")
        return detection.read_bytes(lambda: bytes(source), form)
    if isinstance(source, Mapping):
        return [read_dict(source, form)]
    type_name = getattr(getattr(source, "DESCRIPTOR", None), "full_name", type(source).__name__)
    if type_name in _MESSAGE_FORMS and not isinstance(source, type):
        from gpustream.config.formats.binary import read_serialized

        return [read_serialized(source.SerializeToString(), "binary", _MESSAGE_FORMS[type_name])]
    from gpustream.config.formats.slices import from_objects

    if read := from_objects(source):
        return [read]
    raise Unreadable(
        f"expected a path, bytes, a dict, a ConfigProto or a list of Slices, not {type_name}"
    )
