"""`load_config` and its kin. This module alone picks the reader for a source.

Each reader is imported when it is needed. A config in text format then costs none of the others,
and a plan for Slices does not import protobuf.
"""

from __future__ import annotations

import codecs
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

from gpustream._util import files
from gpustream._util.unreadable import Unreadable
from gpustream._util.wording import excerpt
from gpustream.config.form_names import (
    DEVICE_FORMS,
    DOCUMENT_FORMS,
    FORMS_BY_FIELD_NAME,
    LANGUAGES,
    READ_FORMS,
    WRAPPER_FORMS,
    WRITE_FORMS,
    known_form,
)
from gpustream.config.limits import MAX_CONFIG_BYTES, MAX_LOG_BYTES, check_device_count, too_large
from gpustream.config.notices import FIELD_CODES, Found, NoConfig, ReadConfig, several_configs
from gpustream.config.pasted import tidied, with_encoding_notice
from gpustream.errors import InputError

if TYPE_CHECKING:
    from gpustream.config.schema import ConfigProto
    from gpustream.deployed.parts import TextReader
    from gpustream.planning import Plan
    from gpustream.planning.gpus import HostSpec

_LOG = logging.getLogger("gpustream")
_MESSAGE_FORMS = {"tensorflow.ConfigProto": "binary", "tensorflow.ServerDef": "server"}
_OPEN_FORMS = (None, *WRAPPER_FORMS)  # these leave open whether the content is text or bytes
_MAX_DOCUMENT_DEPTH = 4


def load_config(source: Any, *, form: str | None = None) -> ConfigProto:
    """The config in a file ("-" is stdin), bytes, a dict, any ConfigProto or a list of Slices.

    The form is told from the content unless `form` names it. The result is always a new message.
    Raises InputError if it cannot be read; warnings go to the "gpustream" logger.
    """
    read = read_config(source, form=form)
    for notice in read.notices:
        _LOG.warning("%s: %s", read.source, notice)
    return as_config(read)


def parse_config(content: str | bytes, *, form: str | None = None) -> ConfigProto:
    """As `load_config`, but a string is the content itself and never a path."""
    if isinstance(content, str):
        content = content.removeprefix("\ufeff").encode(errors="surrogatepass")
    elif not isinstance(content, bytes | bytearray | memoryview):
        raise InputError(f"parse_config takes text or bytes, not {type(content).__name__}")
    return load_config(content, form=form)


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
        is_lost = form in (*FORMS_BY_FIELD_NAME, *DEVICE_FORMS) and notice.code in FIELD_CODES
        _LOG.warning(
            "%s%s", notice, f"; {form} cannot hold it, so it is left out" if is_lost else ""
        )
    if form == "slices":
        from gpustream.planning.slices_file import to_toml
        from gpustream.planning.translation import to_slices

        return to_toml(read.slices or to_slices(read, gpus), read.pace_depth)
    if form == "tf2":
        from gpustream.planning.tf2 import to_tf_config_calls

        return to_tf_config_calls(read, gpus)
    from gpustream.config.writing import write

    if read.env:
        _LOG.warning("%s cannot hold the variables %s", form, ", ".join(map(excerpt, read.env)))
    return write(as_config(read, gpus), form, name)


def plan(
    config: Any,
    gpus: HostSpec | None = None,
    env: Mapping[str, str] | None = None,
    *,
    sms: Mapping[str, int] | None = None,
) -> Plan:
    """The devices that `config` gives, and all that is wrong with it. Needs no GPU.

    `config` is what `load_config` takes, a list of Slices, or None for one growing device a GPU.
    `gpus` describes one host; with None, the checks that need hardware are left out. `env` is that
    host's environment. None reads `os.environ`, whose CUDA_VISIBLE_DEVICES is not applied to `gpus`
    again. `sms` gives devices, by name or label, SMs of their own.
    """
    from gpustream.planning.planner import host_from, plan_for_slices
    from gpustream.planning.process import plan_in_process
    from gpustream.planning.slices import as_slices

    host, slices = host_from(gpus, env), as_slices(config)
    if config is None or slices:
        return plan_for_slices(slices, host, sms)
    return plan_in_process(read_config(config, whole=False), host, sms)


def as_config(read: ReadConfig, gpus: Any = None) -> ConfigProto:
    """The ConfigProto that `read` is, or comes to on `gpus` if it is Slices or tf.config calls."""
    if read.slices is None and read.on_host is None:
        return read.config
    from gpustream.planning.translation import to_config

    return to_config(read, gpus)


def read_config(source: Any, *, form: str | None = None, whole: bool = True) -> ReadConfig:
    """As `load_config`, but gives all that was read, and logs nothing.

    Unless it must be `whole`, a config may have fields that its file leaves open.
    """
    reads = []
    for found in read_configs(source, form=form):
        if isinstance(found, Unreadable):
            raise found
        if whole and found.refusal:
            raise found.refusal.replace(source=found.source)
        reads.append(found)
    reads = [read for read in reads if read.form != "variables"] or reads
    if any(_meaning(read) != _meaning(reads[0]) for read in reads[1:]):
        fault = several_configs([read.line for read in reads if read.line])
        cause = f"{fault.cause}, or check them all with `gpustream validate`"
        raise fault.replace(cause=cause, source=reads[0].source)
    return reads[0]


def _meaning(read: ReadConfig) -> object:
    return read.config, read.env, read.gpu_request, read.slices, read.pace_depth


def read_configs(source: Any, *, form: str | None = None) -> list[Found]:
    """Each config in `source`, or why it cannot be read. There is at least one."""
    if isinstance(source, ReadConfig):
        return [source]
    name = files.source_name(source) if isinstance(source, str | os.PathLike) else "<config>"
    try:
        found = _read_source(source, None if form is None else known_form(form, READ_FORMS))
    except Unreadable as fault:
        found = [fault]
    return [_named(each, name) for each in found]


def _named(found: Found, name: str) -> Found:
    if isinstance(found, Unreadable):
        return found.replace(source=name)
    try:
        check_device_count(found.config)
    except Unreadable as fault:
        return fault.replace(source=name)
    return replace(found, source=name)


def _read_source(source: Any, form: str | None) -> Sequence[Found]:
    if isinstance(source, str | os.PathLike):
        return _read_bytes(_content_of(source), form)
    if isinstance(source, bytes | bytearray | memoryview):
        return _read_bytes(bytes(source), form)
    if isinstance(source, Mapping):
        from gpustream.config.formats.named_fields import read_dict

        return [read_dict(source, form)]
    type_name = getattr(getattr(source, "DESCRIPTOR", None), "full_name", type(source).__name__)
    if type_name in _MESSAGE_FORMS and not isinstance(source, type):
        return [_read_binary(source.SerializeToString(), _MESSAGE_FORMS[type_name])]
    from gpustream.config.schema import ConfigProto
    from gpustream.planning.slices import as_slices

    if slices := as_slices(source):
        return [ReadConfig(ConfigProto(), "slices", slices=tuple(slices))]
    cause = f"expected a path, bytes, a dict, a ConfigProto or a list of Slices, not {type_name}"
    raise Unreadable("not-a-source", cause)


def _content_of(path: str | os.PathLike[str]) -> bytes:
    try:
        return files.read_bytes(path, MAX_LOG_BYTES)
    except Unreadable as fault:
        if fault.code == "too-large":
            raise too_large() from None
        if isinstance(path, str) and any(sign in path for sign in ("\n", "{", ": ")):
            cause = f'"{excerpt(path)}" is not a file; parse_config reads the content itself'
            raise InputError(cause) from None
        raise


def _read_bytes(data: bytes, form: str | None) -> list[Found]:
    from gpustream.deployed import signs

    if len(data) > MAX_CONFIG_BYTES:
        return [_read_long_log(data, form)]
    if form == "binary":
        return [_read_binary(data, form)]
    text = _decoded(data)
    is_damaged = "\ufffd" in text and "\ufffd".encode() not in data
    is_odd = is_damaged or signs.has_controls(text)
    # Serialized bytes with a zero near their start can pass for UTF-16, so they are tried first.
    if form in _OPEN_FORMS and (is_odd or b"\0" in data):
        try:
            return [_read_binary(data, form)]
        except Unreadable:
            if is_odd and not signs.is_mostly_text(text):
                raise
    found: list[Found] = []

    def as_text() -> ReadConfig | None:
        found.extend(_read_text(text, form))
        configs = (read.config for read in found if isinstance(read, ReadConfig))
        if is_damaged and any("\ufffd".encode() in each.SerializeToString() for each in configs):
            cause = f"a string is not {files.text_encoding(data)} text; save the file as UTF-8"
            raise Unreadable("not-text", cause)
        if isinstance(first := found[0], Unreadable) or first.line:
            return None  # a document, which TensorFlow does not read itself
        return with_encoding_notice(first, data, is_text=True)

    def as_binary() -> ReadConfig | None:
        is_document = found and (isinstance(found[0], Unreadable) or found[0].line)
        return None if is_document else _read_binary(data, None)

    # Printable bytes can be a serialized config, but then they start with one of its tags.
    if form is None and re.match(rb'[\n"(28@HRXbjrx]', data):
        from gpustream.config.formats.ambiguity import choose

        read = choose([as_text, as_binary])
    else:
        read = as_text()
    return [read] if read else found


def _decoded(data: bytes) -> str:
    """The text without padding at its end or a terminal's colours. A comment may be in Latin-1."""
    text = files.decode_text(data, "", errors="replace").rstrip("\0\x1a")
    return re.sub(r"\x1b\[[0-9;]*[mK]", "", text)


def _read_binary(data: bytes, form: str | None) -> ReadConfig:
    from gpustream.config.formats.binary import read_serialized

    read = read_serialized(data.removeprefix(codecs.BOM_UTF8), "binary", form)
    return with_encoding_notice(read, data, is_text=False)


def _read_long_log(data: bytes, form: str | None) -> ReadConfig:
    """Content past the limit of a config, which is read only if it is a log that prints one."""
    from gpustream.deployed import assignments, logs, other_files, signs

    if len(data) > MAX_LOG_BYTES or form not in (None, "log"):
        raise too_large()
    text = _decoded(data)
    head = text[:MAX_CONFIG_BYTES]
    if form is None and (signs.is_no_log(head) or other_files.kind_of(head)):
        raise too_large()
    if read := logs.read_log(text) or assignments.read_named_object(text):
        return read
    raise too_large()


def _read_text(text: str, form: str | None, depth: int = 0) -> list[Found]:
    """The configs in decoded text. `depth` counts the documents that it is inside."""
    from gpustream.deployed import signs

    if len(text) > MAX_CONFIG_BYTES:  # a script can build a text that is longer than itself
        raise too_large()
    is_guess = form is None and not signs.is_plain(text)
    found: list[Found] = []
    if is_guess or form in ("python", *DOCUMENT_FORMS):
        found = _read_documents(text, form, depth)
        # A log or source code may set a variable and also hold a config, which matters more.
        if found and (form or any(getattr(each, "form", "") != "variables" for each in found)):
            return found
        if form in DOCUMENT_FORMS:
            raise NoConfig("no-config", f"no config was found, reading it as {form}")
    if form == "slices" or (form is None and signs.is_slices(text)):
        from gpustream.planning.slices_file import read_toml

        return [read_toml(tidied(text)[0])]
    try:
        return [_read_one(text, form)]
    except Unreadable as fault:
        from gpustream.deployed.other_files import without_guesses

        if found:
            return found
        is_guess |= form == "python" and fault.code == "built-by-code"
        raise (without_guesses(fault, text) if is_guess else fault) from None


def _read_documents(text: str, form: str | None, depth: int) -> list[Found]:
    """The configs that stand among other things, by the first reader that finds any."""
    from gpustream.deployed import signs

    if depth > _MAX_DOCUMENT_DEPTH:
        cause = f"files stand in one another more than {_MAX_DOCUMENT_DEPTH} deep"
        raise Unreadable("too-deep", cause)
    if signs.is_notebook(text):
        raise NoConfig(
            "notebook",
            "this is a notebook, whose cells may run in any order; pass the script that "
            "`jupyter nbconvert --to script` makes of it",
        )
    nothing = None
    for kind in [form] if form else signs.document_kinds(text):
        try:
            if found := _read_document(kind, text, partial(_read_text, depth=depth + 1)):
                return sorted(found, key=lambda each: each.line or 0)
        except NoConfig as error:
            nothing = nothing or error
    if nothing:
        raise nothing
    return []


def _read_document(kind: str, text: str, reader: TextReader) -> list[Found]:
    """`reader` is for the files that stand inside this one, such as a ConfigMap's entries."""
    if kind == "python":
        from gpustream.deployed.python.reading import read_python

        return read_python(text, reader)
    if kind == "manifest":
        from gpustream.deployed.servers.manifests import read_manifests

        return read_manifests(text, reader)
    if kind == "triton":
        from gpustream.deployed.servers.triton import read_model_config

        return read_model_config(text)
    if kind == "dockerfile":
        from gpustream.deployed.servers.dockerfile import read_dockerfile

        return read_dockerfile(text, reader)
    if kind == "shell":
        from gpustream.deployed.servers.scripts import read_script

        return read_script(text, reader)
    from gpustream.deployed.markdown import read_markdown

    return read_markdown(text, reader)


def _read_one(text: str, form: str | None) -> ReadConfig:
    """The config in a text that holds only one."""
    from gpustream.config.formats.named_fields import read_text_format
    from gpustream.deployed import signs

    text, notices = tidied(text)
    if form == "text" or (form in _OPEN_FORMS and signs.is_text_format(text)):
        read = read_text_format(text, form)
        return replace(read, notices=(*notices, *read.notices))
    if form is not None and form not in WRAPPER_FORMS:
        return _read_named_form(text, form)
    # What no other reader knows is best explained as text format with a fault in it.
    return _read_other_forms(text, form) or read_text_format(text, form)


def _read_named_form(text: str, form: str) -> ReadConfig:
    from gpustream.config.formats import hex_base64, json_mapping, named_fields
    from gpustream.deployed import literals, logs

    if form == "json":
        return named_fields.read_dict(json_mapping.load_json(text), form, text)
    if form in hex_base64.DECODERS:
        return hex_base64.read_encoded(text, form, form)
    if read := literals.read_source(text, form, form) if form in LANGUAGES else logs.read_log(text):
        return read
    wanted = "byte array or string" if form in LANGUAGES else "printed config"
    raise Unreadable("form-not-found", f"no {wanted} was found")


def _read_other_forms(text: str, form: str | None) -> ReadConfig | None:
    from gpustream.config.formats import hex_base64, json_mapping, named_fields
    from gpustream.config.formats.ambiguity import Reader, choose
    from gpustream.deployed import assignments, literals, logs, other_files, signs

    code = signs.after_comments(text)
    if logs.is_estimator_log(text) and not code.startswith(("//", "/*")):
        return logs.read_log(text)
    if signs.is_json(code):
        try:
            return named_fields.read_dict(json_mapping.load_json(text), form, text)
        except Unreadable:  # it may be a log that is written as JSON
            read = assignments.read_named_object(text)
            if read is None and not assignments.has_config_keys(text):
                read = logs.read_log(text) or assignments.read_assignment(text, form)
            if read is None:
                raise
            return read
    if signs.starts_with_inner_field(code):
        return None
    if read := assignments.read_named_object(text):
        return read
    readers: list[Reader] = []
    if hex_base64.looks_like_hex(text):
        readers.append(partial(hex_base64.read_encoded, text, "hex", form))
    if hex_base64.looks_like_base64(text):
        return choose([*readers, partial(hex_base64.read_word, text, form)])
    try:
        read = choose([*readers, partial(literals.read_source, text, None, form)])
    except Unreadable:
        if not logs.has_unquoted_config(text):  # otherwise the arrays are other output in a log
            raise
    read = read or assignments.read_assignment(text, form) or logs.read_log(text)
    if read is None:
        other_files.refuse_unless_text_format(text, code)
    return read
