"""From a config to each form."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any, Literal, overload

from google.protobuf import text_format

from gpustream._util.wording import excerpt
from gpustream.config.form_names import DEVICE_FORMS, LANGUAGES, WRITE_FORMS
from gpustream.config.notices import FIELD_CODES
from gpustream.config.reading import as_config, known_form, read_config
from gpustream.config.schema import ConfigProto
from gpustream.errors import InputError

_FORMS_BY_FIELD_NAME = ("text", "json", "serving")


@overload
def dump_config(
    config: Any, form: Literal["binary"], *, name: str | None = None, gpus: Any = None
) -> bytes: ...
@overload
def dump_config(config: Any, form: str, *, name: str | None = None, gpus: Any = None) -> str: ...
def dump_config(
    config: Any, form: str, *, name: str | None = None, gpus: Any = None
) -> str | bytes:
    """`config`, which is anything that `load_config` takes, in one of the forms of `convert --to`.

    "binary" gives bytes and the others a string. `name` is the identifier in source code. `gpus`
    describes the host, for Slices that give a percentage or a "high" priority. What the form
    cannot hold is reported to the "gpustream" logger, and what Slices lose as a UserWarning.
    """
    form = known_form(form, (*WRITE_FORMS, *DEVICE_FORMS))
    if name is not None and form not in LANGUAGES:
        raise InputError(f"a name is only for source code ({', '.join(LANGUAGES)}), not for {form}")
    read = read_config(config)
    if read.on_host and form in DEVICE_FORMS:
        read = replace(read, config=as_config(read, gpus), on_host=None)
    for notice in read.notices:
        is_lost = form in (*_FORMS_BY_FIELD_NAME, *DEVICE_FORMS) and notice.code in FIELD_CODES
        loss = f"; {form} cannot hold it, so it is left out" if is_lost else ""
        logging.getLogger("gpustream").warning("%s%s", notice.message, loss)
    if form == "slices":
        from gpustream.config.formats.slices import to_slices, to_toml

        return to_toml(read.slices or to_slices(read, gpus), read.pace_depth)
    if form == "tf2":
        from gpustream.config.formats.tf2 import to_tf_config_calls

        return to_tf_config_calls(read, gpus)
    if read.env:
        names = ", ".join(map(excerpt, read.env))
        logging.getLogger("gpustream").warning("%s cannot hold the variables %s", form, names)
    if form in _FORMS_BY_FIELD_NAME:
        return _by_field_name(as_config(read, gpus), form)
    return _from_bytes(as_config(read, gpus), form, name)


def _by_field_name(config: ConfigProto, form: str) -> str:
    if form == "text":
        return text_format.MessageToString(config, as_utf8=False)
    if form == "json":
        from gpustream.config.formats.json_mapping import to_json

        return to_json(config)
    from gpustream.config.formats.wrappers import serving_text

    return serving_text(config)


def _from_bytes(config: ConfigProto, form: str, name: str | None) -> str | bytes:
    import base64

    from gpustream.config.formats.snippets import snippet
    from gpustream.config.formats.wire import serialize

    data = serialize(config)
    if form in LANGUAGES:
        return snippet(data, form, name)
    if form == "binary":
        return data
    return data.hex() if form == "hex" else base64.b64encode(data).decode()
