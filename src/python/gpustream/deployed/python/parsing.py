"""From source text to a syntax tree, for programs as people really keep them."""

from __future__ import annotations

import ast
import re
import textwrap
import warnings

from gpustream._util.unreadable import Unreadable
from gpustream._util.wording import excerpt

_CONFIGURES = re.compile(r"\bConfigProto\(|\bconfig\.(\w+\.)?set_\w+\(|tf_session_args")
_IMPORTS = re.compile(r"(?m)^(import|from) (tensorflow|ray)\b")
_OTHER_FILE = re.compile(r"(?m)^ *(```|~~~|>>> |In \[|apiVersion:|FROM )|<<-? ?['\"]?[A-Z]{2}")
_MENDS = (
    (r"(?m)^[%!][a-z%].*", ""),  # a notebook's commands
    (r", \.\.\.\)", ")"),  # a snippet that is cut short
    (r"(?m)(^|[:;])([ \t]*)print[ \t]+(>>)?(?=[^\s=.])", r"\1\2_ = "),  # Python 2, as is the next
    (r"(?m)^([ \t]*except [\w.]+), *(\w+):", r"\1 as \2:"),
)


def parse(text: str) -> ast.Module | None:
    """None if the text is not Python. Raises Unreadable if it is plainly meant to be."""
    mended = textwrap.dedent(text.replace("\xa0", " ").expandtabs())
    for pattern, replacement in _MENDS:
        mended = re.sub(pattern, replacement, mended)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the code's own escapes
        for source in dict.fromkeys((text, mended)):
            try:
                return ast.parse(source)
            except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
                line, cause = getattr(error, "lineno", 1), getattr(error, "msg", "it is too deep")
    if _IMPORTS.search(text) and _CONFIGURES.search(text) and not _OTHER_FILE.search(text):
        cause = f"this is not valid Python: {excerpt(cause, 120)}"
        raise Unreadable("not-python", cause, line or 1)
    return None
