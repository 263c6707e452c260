"""Configs in the code fences of a Markdown page."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from markdown_it import MarkdownIt

from gpustream._util.limits import MAX_DEPTH, TOO_DEEP
from gpustream._util.unreadable import Unreadable
from gpustream.config.form_names import WRAPPER_FORMS
from gpustream.config.notices import Found, ReadConfig
from gpustream.deployed.parts import Part, TextReader, configs_in
from gpustream.deployed.variables import TENSORFLOWS

# Only the rules that find a fence. Indented code is left out, so an indented fence is a fence too.
_PARSER = MarkdownIt("zero", {"maxNesting": MAX_DEPTH})
_PARSER.enable(["fence", "list", "blockquote"]).disable("inline")
# End a quotation at the first line without a ">". Markdown lets a paragraph run on past that line,
# but never a fence, and the parser's search for such lines can take quadratic time.
_PARSER.block.ruler.push("end_of_quotation", lambda *_: True, {"alt": ["blockquote"]})


def _fences(text: str) -> Iterator[Part]:
    """It raises wherever the parser would pass over some of the page without a word."""
    for token in _PARSER.parse(text):
        if token.nesting > 0 and token.level >= MAX_DEPTH - 1:
            raise Unreadable("too-deep", TOO_DEEP)
        if token.type != "fence" or not token.map:
            continue
        first, end = token.map  # counted from 0, and with the fence's own lines
        if token.level > 0 and end - first < token.content.count("\n") + 2:
            cause = "this fence does not end inside its list or quotation: indent all of its lines"
            raise Unreadable("open-fence", cause, first + 1)
        yield Part(textwrap.dedent(token.content.removesuffix("\n")), first + 2)


def read_markdown(text: str, reader: TextReader) -> list[Found]:
    fences = list(_fences(text))
    found = configs_in(fences, reader)
    # Logs and all kinds of code name TensorFlow's variables, so a fault there means nothing.
    for fence in (each for each in fences if not each.is_read and TENSORFLOWS.search(each.text)):
        found += (each for each in fence.read(reader) if isinstance(each, ReadConfig))
    is_fenced = text.strip().startswith("```") and text.strip().endswith("```")
    is_one_fence = is_fenced and len(fences) == 1
    is_bare = all(
        isinstance(each, ReadConfig) and each.form in ("text", *WRAPPER_FORMS) and not each.place
        for each in found
    )
    if is_one_fence and is_bare:
        # This is no page but a config pasted with its fence, and the text reader warns of that.
        return []
    return found
