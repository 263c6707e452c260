"""Tells apart the files that hold configs among other things, and hands each to its reader."""

from __future__ import annotations

import re
from collections.abc import Iterator

from gpustream._util.unreadable import Unreadable
from gpustream.config.embedded.parts import TextReader
from gpustream.config.limits import MAX_DOCUMENT_CHARACTERS, check_length
from gpustream.config.notices import Found, NoConfig

# In the order in which they are tried. A reader that finds nothing leaves the file to the next.
# Each sign starts with a fixed character, and is searched for alone, which is many times quicker.
_SIGNS = {
    "python": (
        *("ConfigProto", "GPUOptions", "tf_session_args", r"set_(?<!\wset_)\w{3,40}\s*\("),
        *(r"_options\b", "platform_configs", "_parallelism_threads", r"_placement\b"),
        *("device_count", r"\[\[slice", "tensorflow_"),
    ),
    "markdown": (r"\n {0,3}(?:```|~~~)",),
    "manifest": (
        r"""\n(?:- | {2})?["']?(?:apiVersion|services|containers|spec)["']?:""",
        r"""\n[ -]{0,40}["']?(?:tf_session_args|containers|image|args)["']?:""",
        r'\{\s*"apiVersion"',
    ),
    "dockerfile": (r"\n(?i:FROM) +(?:--\S+ +)*\S+(?: +(?i:AS) +\S+)? *$", r"\n(?:CMD|ENTRYPOINT) "),
    "triton": (
        r"""\n(?:name: *"[^"\n]*" +)?(?:(?:platform|backend) *: *["']|max_batch_size *: *\d"""
        r"|(?:instance_group|input|parameters) *:? *[\[{])",
        r'\n {1,40}(?:platform|backend) *: *"tensorflow',
    ),
    "shell": (
        *("tensorflow(?:_model_server|[/-]serving)", "tf[_-]?serving", "tritonserver"),
        *(r"-tensorflow_\w{1,20}_(?:parallelism|file)", "-per_process_gpu_memory_fraction"),
        *("-platform_config_file", r"""<<-? ?['"]?[A-Z]{3}"""),
    ),
    "indented markdown": (r"\n[ >]{0,12}(?:[-*+] |[0-9]{1,3}[.)] )?(?:```|~~~)",),
}
_NO_SCRIPT = re.compile(
    r"\A(?:\s*(?:#|//).*\n)*\s*(?:import |from \S+ import |package |\"\"\")|^ +```", re.M
)


def read_document(text: str, form: str | None, reader: TextReader) -> list[Found]:
    """Each config in `text`, in order. None, if it is no such file or holds none."""
    if re.match(r'\s*\{\s*"cells"', text):
        raise NoConfig(
            "this is a notebook, whose cells may run in any order; pass the script that "
            "`jupyter nbconvert --to script` makes of it"
        )
    nothing = None
    for kind in [form] if form else _possible_kinds(text[:MAX_DOCUMENT_CHARACTERS]):
        try:
            if found := _read(kind, text, reader):
                return sorted(found, key=_line)
        except NoConfig as error:
            nothing = nothing or error
    if nothing:
        raise nothing
    return []


def _possible_kinds(text: str) -> Iterator[str]:
    if re.match(r"#!.*sh\b", text):
        yield "shell"  # whatever its here-documents look like
        return
    lines = "\n" + text
    for kind, signs in _SIGNS.items():
        if any(re.search(sign, lines, re.MULTILINE) for sign in signs) and not (
            kind == "shell" and _NO_SCRIPT.search(text)
        ):
            yield kind
            if kind == "markdown":
                return


def _read(kind: str, text: str, reader: TextReader) -> list[Found]:
    if kind == "python":
        from gpustream.config.embedded.python.reading import read_python

        return read_python(text, reader)
    if kind == "manifest":
        from gpustream.config.embedded.servers.manifests import read_manifests

        return read_manifests(text, reader)
    if kind == "triton":
        from gpustream.config.embedded.servers.triton import read_model_config

        return read_model_config(text)
    if len(text) > MAX_DOCUMENT_CHARACTERS and not text.startswith("#"):
        return []  # a log, most likely
    check_length(len(text), "a script or a page")
    if kind == "dockerfile":
        from gpustream.config.embedded.servers.dockerfile import read_dockerfile

        return read_dockerfile(text, reader)
    if kind == "shell":
        from gpustream.config.embedded.servers.commands import read_script

        return read_script(text, reader)
    from gpustream.config.embedded.markdown import read_markdown

    return read_markdown(text, reader)


def _line(found: Found) -> int:
    if isinstance(found, Unreadable):
        number = re.match(r"line (\d+)", str(found))
        return int(number[1]) if number else 0
    return found.line or 0
