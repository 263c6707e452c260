"""Tells a broken config from a file that is plainly something else, and says what that is."""

from __future__ import annotations

import re
from functools import cache
from itertools import islice

from gpustream._proto import field_hints
from gpustream._proto.text_lines import whole_code
from gpustream._util.unreadable import Unreadable, line_at
from gpustream._util.wording import nearest
from gpustream.config.notices import NoConfig
from gpustream.config.schema import ConfigProto
from gpustream.deployed import builders
from gpustream.deployed.python.parsing import parse

_KINDS = {
    "Python": r"^(import [\w.]+( as \w+|(, \w+)*)$|from [\w.]+ import |def \w+\(.*:$)",
    "source code": r"^(#include |package [\w.]+;?$|using [\w.]+;|import [\w.*]+;|use \w+::)",
    "a Markdown page": r"\A(?=[^`]*\w)[^`]*^ *```",
    "XML or HTML": r"\A\s*<[?!a-zA-Z]",
    "TOML or INI": r"""^\[+[a-zA-Z][\w." -]*\]+\n+[\w-]+ *=""",
    "a server's deployment, of a kind that is not read": (
        r"tensorflow_model_server|tensorflow/serving|tritonserver|--per_process_gpu_memory"
    ),
}
# Any text at all can have these faults, once it is read as a config.
_GUESSES = ("unknown-field", "misplaced-field", "syntax", "not-json", "wrong-type", "no-config")
_COMMENTED = re.compile(r"(?<!\S)(#(?!define)|//)")
_WRAPPERS = ("platform_configs", "default_session_config", "job_name", "task_index", "memory_limit")
_JAVA = re.compile(r"(?m);$|\.newBuilder")
_HEAD = 1 << 16
_MAX_WORDS = 200
_MAX_CALLS = 100


def kind_of(text: str) -> str | None:
    """What `text` is, in words, if it is plainly neither a config nor a log."""
    signs = _KINDS.items()
    return next((kind for kind, sign in signs if re.search(sign, text[:_HEAD], re.M)), None)


def without_guesses(fault: Unreadable, text: str) -> Unreadable:
    """`fault`, unless it speaks of fields and syntax where `text` is no config at all."""
    # Python's reader has found no config in valid Python. A line of Java can pass for Python.
    is_python = fault.code == "built-by-code" and not _JAVA.search(text) and parse(text)
    if not (is_python or fault.code in _GUESSES):
        return fault
    if kind := "Python" if is_python else kind_of(text):
        cause = f"no config was found: this looks like {kind}, and nothing shows one in it"
        return NoConfig("other-kind", cause)
    if isinstance(fault, NoConfig) or _names_a_field(text[:_HEAD]):
        return fault
    return NoConfig(
        "no-field-named",
        "no config was found: this names none of a config's fields; name the form with --from to "
        "learn what is wrong",
    )


def refuse_unless_text_format(text: str, code: str) -> None:
    """No reader found a config. Raise, unless the text parser will have something exact to say."""
    calls = re.finditer(r"\b(?:ConfigProto|GPUOptions)\s*(?:\(|\.newBuilder)", text)
    for call in islice(calls, _MAX_CALLS):
        if _COMMENTED.search(text, text.rfind("\n", 0, call.start()) + 1, call.start()):
            continue
        language = "c" if "::" in text else "java" if _JAVA.search(text) else "python"
        raise builders.refusal(line_at(text, call.start()), language)
    words = re.findall(r"\w{8,}", whole_code(text[:_HEAD]))
    has_fields = any(field_hints.has_field(ConfigProto.DESCRIPTOR, word) for word in words)
    if not has_fields and not re.match(r"[a-z][\w.-]*\s*[:={<]", code):
        raise NoConfig(
            "no-config",
            "no config was found: this is not text format, JSON, hex, base64, a byte array or a "
            "log with a config in it; name the form with --from to learn what is wrong",
        )


def _names_a_field(text: str) -> bool:
    """Whether a word is a field of a config or a slip for one. Short names are too common."""
    words = list(dict.fromkeys(re.findall(r"[A-Za-z][\w-]{7,60}", text)))[:_MAX_WORDS]
    compound = [word for word in words if re.search(r"[_-]|[a-z][A-Z]", word)]
    compound += [word for word in words[:1] if text.lstrip().startswith(word)]
    return any(field_hints.has_field(ConfigProto.DESCRIPTOR, word) for word in compound) or any(
        nearest(word, _common_fields(), 0.8) for word in words
    )


@cache
def _common_fields() -> list[str]:
    options = ConfigProto().gpu_options
    messages = (ConfigProto(), options, options.experimental)
    return [*_WRAPPERS, *(field.name for each in messages for field in each.DESCRIPTOR.fields)]
