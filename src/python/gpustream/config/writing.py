"""From a config to each form."""

from __future__ import annotations

import base64
import re

from google.protobuf import text_format

from gpustream.config.form_names import LANGUAGES
from gpustream.config.formats.json_mapping import to_json
from gpustream.config.formats.snippets import snippet
from gpustream.config.formats.wire import serialize
from gpustream.config.formats.wrappers import serving_text
from gpustream.config.schema import ConfigProto

CODE_FORMS = (*LANGUAGES, "tf2")

# A declaration of bytes, which in C has its length after it.
_SNIPPET = (
    r"(?://|#) A serialized tensorflow.ConfigProto.\n[^\n=]+= (?:\[\]byte|&)?[{\[(]"
    r"""[\s\da-fx,"\\]*(?:\(byte\)[\s\da-fx,]*)*[}\])];?(?:\n[\w ]+_len = \d+;)?\s*"""
)
# A heading, and then only the kinds of line that `convert --to tf2` writes.
_TF2 = (
    r"# Run this before TensorFlow first uses a device.(?:\n *(?:import os|import tensorflow as tf"
    r"|(?:gpus\[\d+)?[][),]*|(?:# TensorFlow|os.environ\[|for gpu in"
    r"|(?:[cg]pus = )?tf.(?:config|debugging)).*))*"
)


def is_written_code(text: str, form: str) -> bool:
    """Whether `text` is such code as is written for one of CODE_FORMS, with nothing added."""
    return bool(re.fullmatch(_TF2 if form == "tf2" else _SNIPPET, text))


def write(config: ConfigProto, form: str, name: str | None) -> str | bytes:
    """`config` in one of WRITE_FORMS. `name` is the identifier in source code."""
    if form == "text":
        return text_format.MessageToString(config, as_utf8=False)
    if form == "json":
        return to_json(config)
    if form == "serving":
        return serving_text(config)
    data = serialize(config)
    if form in LANGUAGES:
        return snippet(data, form, name)
    if form == "binary":
        return data
    return data.hex() if form == "hex" else base64.b64encode(data).decode()
