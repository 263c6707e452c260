"""The Slices file, which is TOML."""

from __future__ import annotations

import dataclasses
import json
import re
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from gpustream._util.limits import MAX_DEVICES, MAX_PACE_DEPTH
from gpustream._util.unreadable import Unreadable, line_at
from gpustream._util.wording import did_you_mean, excerpt, quote
from gpustream.config.field_lines import FieldLines
from gpustream.config.limits import too_many_devices
from gpustream.config.notices import ReadConfig
from gpustream.config.schema import ConfigProto
from gpustream.errors import InputError
from gpustream.planning.slices import Slice

_ARGUMENTS = ("name", "gpu", "memory", "priority", "sms", "grow")
_FILE_KEYS = ("slice", "pace_depth", "format_version")
# A Slices file needs no dotted key, and the parser's cost grows with the square of one's length.
_KEY_PART = r"""[ \t]*(?:[\w-]+|'[^'\n]*'|"[^"\\\n]*(?:\\.[^"\\\n]*)*")[ \t]*\."""
_LONG_KEY = rf"(?m)(?:^|[\[{{,])(?:{_KEY_PART}){{8}}"


def to_toml(slices: Sequence[Slice], pace_depth: int | None = None) -> str:
    """A Slices file. What is at its default is left out."""
    tables = [] if pace_depth is None else [f"pace_depth = {pace_depth}\n"]
    default = dataclasses.asdict(Slice())
    for piece in slices:
        given = {key: getattr(piece, key) for key in _ARGUMENTS}
        lines = (f"{key} = {_toml(v)}\n" for key, v in given.items() if v != default[key])
        tables.append("[[slice]]\n" + "".join(lines))
    return "\n".join(tables)


def _toml(value: Any) -> str:
    if not isinstance(value, str):
        return json.dumps(value) if isinstance(value, bool) else str(int(value))
    escaped = (c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in value)
    return f'"{"".join(escaped)}"'


def read_toml(text: str) -> ReadConfig:
    """The Slices in a file's text."""
    document, lines = _load(text), FieldLines(partial(_places, text))

    def refusal(code: str, path: str, cause: str) -> Unreadable:
        return Unreadable(code, cause, lines.find(path), field=path)

    for key in document:
        if key in _ARGUMENTS:
            raise refusal("misplaced-key", key, f"{key} belongs under a line that says [[slice]]")
        if key not in _FILE_KEYS:
            raise refusal(
                "unknown-key", key, f"unknown key {quote(key)}{did_you_mean(key, _FILE_KEYS)}"
            )
    if (version := document.get("format_version", 1)) != 1:
        raise refusal(
            "later-version",
            "format_version",
            f"format_version {quote(version)} needs a later gpustream",
        )
    depth, tables = document.get("pace_depth"), document.get("slice")
    if depth is not None and not (type(depth) is int and 1 <= depth <= MAX_PACE_DEPTH):
        cause = f"pace_depth is a whole number from 1 to {MAX_PACE_DEPTH:,}, not {quote(depth)}"
        raise refusal("wrong-value", "pace_depth", cause)
    if not (tables and isinstance(tables, list) and all(isinstance(t, dict) for t in tables)):
        raise refusal("no-slice", "slices", "start each Slice with a line that says [[slice]]")
    if len(tables) > MAX_DEVICES:
        raise too_many_devices("the file", len(tables))
    slices = []
    for index, table in enumerate(tables):
        for key, value in table.items():
            path = f"slices[{index}].{key}"
            if key in _FILE_KEYS:
                raise refusal("misplaced-key", path, f"{key} belongs above the first [[slice]]")
            if key not in _ARGUMENTS:
                hint = did_you_mean(key, _ARGUMENTS) or f"; a Slice has {', '.join(_ARGUMENTS)}"
                raise refusal("unknown-key", path, f"unknown key {quote(key)}{hint}")
            try:
                Slice(**{key: value})
            except InputError as error:
                raise refusal("wrong-value", path, str(error)) from None
        slices.append(Slice(**table))
    first = lines.find("slices")
    return ReadConfig(
        ConfigProto(), "slices", line=first, lines=lines, slices=tuple(slices), pace_depth=depth
    )


def _load(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    if key := re.search(_LONG_KEY, text):
        cause = "a dotted key has more than the limit of 8 parts"
        raise Unreadable("too-deep", cause, line_at(text, key.start()))
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise Unreadable("too-deep", "not valid TOML: it is nested too deeply") from None
    except ValueError as error:
        # Before Python 3.14, the parser's error has its line only in its text.
        cause, _, place = str(error).partition(" (at ")
        number = re.match(r"line (\d+)", place)
        line = int(number[1]) if number else text.rstrip().count("\n") + 1
        written = text.split("\n")[line - 1].strip()
        is_bare = re.fullmatch(r"""\w+\s*=\s*[^"'\s].*""", written) and "overwrite" not in cause
        cause = f"not valid TOML: {excerpt(cause, 120)}, in {excerpt(written)}"
        if is_bare:
            cause += '; text needs quotes, as in memory = "8GiB", and true is lower-case'
        raise Unreadable("not-toml", cause, line) from None


def _places(text: str) -> Iterator[tuple[str, int]]:
    index, table = -1, ""
    for number, line in enumerate(text.removesuffix("\n").split("\n"), 1):
        if header := re.match(r"""\s*\[+\s*["']?(\w+)""", line):
            index += 1
            table = f"slices[{index}]." if header[1] == "slice" else f"{header[1]}."
            yield table, number
        elif key := re.match(r"""\s*["']?([\w-]+)["']?\s*=""", line):
            yield table + ("slices" if key[1] == "slice" else key[1]), number
