"""What a text looks like, judged without parsing it. `loading` picks a reader by these signs."""

from __future__ import annotations

import re
from collections.abc import Iterator

from gpustream._proto import field_hints
from gpustream._proto.text_lines import whole_code
from gpustream.config.formats.named_fields import SERVER_FIELDS
from gpustream.config.schema import ConfigProto
from gpustream.deployed.variables import TENSORFLOWS

_KEYS = "|".join(name.replace("_", "_?") for name in ConfigProto.DESCRIPTOR.fields_by_name)
_PLAIN_START = re.compile(
    rf"""(?i)(\{{\s*["'])?({_KEYS}|platform_?configs)["']?\s*[:{{<]|\[\[slice|pace_depth|\Z"""
)
_TEXT_START = re.compile(
    r"\s*(?:[a-z_]\w*[\s:]*\{\s*(?:\}|[a-z_]\w*\s*[:{])"  # any field with braces
    rf"|(?:{SERVER_FIELDS})\s*:"
    # A value with nothing odd after it, unless its name says that it is a whole config.
    r"|(?!\w*(?:config|cfg|proto))[a-z]\w+\s*:\s*"
    r"""[\w.'"+-]+[\s,;]+(?:\Z|[a-z_]+\s*[:{]))"""
)
_HOLDS_BYTES = re.compile(r"""\s*\w+\s*:?=[\s(]*(b["']|byte|\[\]byte)""")
_JSON_START = re.compile(r"""(\[\s*)?\{\s*(\}|"[^"\n]*"\s*:|'[^'\n]*'\s*:|"[A-Za-z_]{5})""")
_SLICES = re.compile(r"""(?im)^[ \t]*(\[\[?[ \t]*["']?slices?["']?[ \t]*\]|slice *= *\[\s*\{)""")
_FIRST_CODE = re.compile(r"(?m)^[^\S\n]*[^#\s]")
_COMMENTS = re.compile(r"(?m)^[ \t]*(?://|#)[^\n]*|\A\s*/\*(?s:.*?)\*/")
_ODD_CHARACTER = re.compile("[\0-\x08\x0e-\x1f\x7f\ufffd]")
_CONTROL = re.compile("[\0-\x08\x0e-\x1f\x7f]")

SETS_VARIABLE = (
    r"(?:\n[ \t$]{0,40}(?:\w{1,80}=\S{0,200} ){0,8}"
    r"""|(?:export|env|-e|--env|Environment)[ =]["']?)"""
    rf"{TENSORFLOWS.pattern}="
)

# The kinds of document, in the order in which they are tried.
# Each sign starts with a fixed character, and is searched for alone, which is many times quicker.
_SIGNS = {
    "python": (
        *("ConfigProto", "GPUOptions", "tf_session_args", r"set_(?<!\wset_)\w{3,40}\s*\("),
        *(r"_options\b", "platform_configs", "_parallelism_threads", r"_placement\b"),
        *("device_count", r"\[\[slice", "tensorflow_", "tritonserver"),
        *(r"environ\b", "putenv"),
    ),
    "markdown": (r"\n {0,3}(?:```|~~~)",),
    "manifest": (
        r"""\n(?:- | {2})?["']?(?:apiVersion|services|containers|spec)["']?:""",
        r"""\n[ -]{0,40}["']?(?:tf_session_args|containers|image|args)["']?:""",
        r'\{\s*"apiVersion"',
        rf"""\n[ -]{{0,40}}(?:name: )?["']?{TENSORFLOWS.pattern}["']?(?::|$)""",
        rf"""\n {{0,40}}- ["']?{TENSORFLOWS.pattern}=""",
    ),
    "dockerfile": (r"\n(?i:FROM) +(?:--\S+ +)*\S+(?: +(?i:AS) +\S+)? *$", r"\n(?:CMD|ENTRYPOINT) "),
    "triton": (
        r"""\n(?:name: *"[^"\n]*" +)?(?:(?:platform|backend) *: *["']|max_batch_size *: *\d"""
        r"|(?:instance_group|input|parameters) *:? *[\[{])",
        r'\n {1,40}(?:platform|backend) *: *"tensorflow',
    ),
    "shell": (
        *("tensorflow(?:_model_server|[/-]serving|_serving:)", "tf[_-]?serving", "tritonserver"),
        " tensorflow/tensorflow",
        *(r"-tensorflow_\w{1,20}_(?:parallelism|file)", "-per_process_gpu_memory_fraction"),
        *("-platform_config_file", r"""<<-? ?['"]?[A-Z]{3}""", SETS_VARIABLE),
    ),
    "indented markdown": (r"\n[ >]{0,12}(?:[-*+] |[0-9]{1,3}[.)] )?(?:```|~~~)",),
}
_NO_SCRIPT = re.compile(
    r"\A(?:\s*(?:#|//).*\n)*\s*(?:import |from \S+ import |package |\"\"\")|^ +```", re.M
)


def has_controls(text: str) -> bool:
    return bool(_CONTROL.search(text))


def is_mostly_text(text: str) -> bool:
    """Whether it is text with a few bad characters, and not bytes that were decoded."""
    return (
        len(_ODD_CHARACTER.findall(text)) * 10 < len(text)
        and bool(re.search(r"\w{4}\s*[:{=]", text))
        and not has_controls(text[:8])
    )


def is_plain(text: str) -> bool:
    """Whether it starts as a config with nothing around it does, in text format, JSON or TOML."""
    first = _FIRST_CODE.search(text)
    return not first or bool(_PLAIN_START.match(text, first.end() - 1))


def is_slices(text: str) -> bool:
    return bool(_SLICES.search(text))


def is_notebook(text: str) -> bool:
    return bool(re.match(r'\s*\{\s*"cells"', text))


def is_text_format(text: str) -> bool:
    """Whether it has only comments, or starts as text format does."""
    if not (code := whole_code(text).lstrip()[:4096]):
        return "#define" not in text
    if _HOLDS_BYTES.match(code):
        return False
    first = re.split(r"\W", code, maxsplit=1)[0]
    return first in ConfigProto.DESCRIPTOR.fields_by_name or bool(_TEXT_START.match(code))


def after_comments(text: str) -> str:
    """The text without the lines that are comments in any language."""
    return _COMMENTS.sub("", text).lstrip()


def is_json(code: str) -> bool:
    return bool(_JSON_START.match(code))


def starts_with_inner_field(code: str) -> bool:
    first = re.match(r"([A-Za-z][\w.]{7,})\s*[:={](?!=?[\s(]*(\[\])?b)", code)
    return first is not None and field_hints.has_field(
        ConfigProto.DESCRIPTOR, first[1].split(".")[0]
    )


def document_kinds(text: str) -> Iterator[str]:
    """The kinds of file that hold configs among other things, of which this may be one."""
    if re.match(r"#!.*sh\b", text):
        yield "shell"  # whatever its here-documents look like
        return
    if re.match(r'\s*\{\s*"', text) and '"tf_session_args"' in text:
        yield "manifest"  # RLlib's params.json, which Python's parser would take too
    lines = "\n" + text
    for kind, signs in _SIGNS.items():
        if any(re.search(sign, lines, re.MULTILINE) for sign in signs) and not (
            kind == "shell" and _NO_SCRIPT.search(text)
        ):
            yield kind
            if kind == "markdown":
                return


def is_no_log(text: str) -> bool:
    """Whether it shows that it is a config, a script or a manifest, or is not text at all."""
    is_deployed = re.search(r"(?m)\A#!|^(apiVersion:|services:|FROM \S+$)", text)
    return bool(is_deployed) or is_plain(text) or is_text_format(text) or has_controls(text[:8])
