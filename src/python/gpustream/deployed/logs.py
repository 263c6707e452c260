"""A config that a program printed into its log."""

from __future__ import annotations

import itertools
import re

from gpustream._proto.text import parse_text
from gpustream._proto.text_scanner import Scanner
from gpustream._util.loose_json import STRING
from gpustream._util.unreadable import Unreadable, line_at
from gpustream.config.formats import wire
from gpustream.config.notices import ReadConfig, several_configs
from gpustream.config.schema import MESSAGE_FIELDS, SCALAR_FIELDS, ConfigProto
from gpustream.deployed.parts import Part

_FIELDS = ConfigProto.DESCRIPTOR.fields
_ANY_FIELD = re.compile(r"[a-z][a-z0-9]*_[a-z0-9_]+ ?[:{]")
_KNOWN_FIELD = rf"(?:{MESSAGE_FIELDS}):? ?\{{|(?:{SCALAR_FIELDS}): ?[\w\"\\-]"

# The keys under which an Estimator prints a config among its settings.
_ESTIMATOR_KEY = re.compile(r"""'_(?:session|tf)_config': ?(?!None)(?! )""")
_START = re.compile(rf"{_ESTIMATOR_KEY.pattern}|(?<![\w.])(?={_KNOWN_FIELD})")
_PIECE = re.compile(r"\d+|[^\W\d]+|\s+|.")
_MAX_CONFIGS = 1000
_WINDOW = 1 << 16  # characters; no logged config is near this size


def is_estimator_log(text: str) -> bool:
    return "'" in text and ("'_session_config':" in text or "'_tf_config':" in text)


def has_unquoted_config(text: str) -> bool:
    """Whether some field of a config stands outside all strings and comments."""
    code = re.sub(rf"{STRING}|\(`[^`]*`|(?<!:)//[^\n]*|#[^\n]*|/\*(?s:.*?)(?:\*/|\Z)", "", text)
    return bool(re.search(rf"\S[^\S\n]*(?<![\w.])(?:{_KNOWN_FIELD})", code))


def read_log(text: str) -> ReadConfig | None:
    """The config in `text`, or None if there is none. It may be printed many times."""
    found: dict[bytes, tuple[int, ConfigProto]] = {}
    if not is_estimator_log(text) and not any(field.name in text for field in _FIELDS):
        return None  # many times quicker than the search
    offset, stray = 0, None
    for count in itertools.count():
        if not (match := _START.search(text, offset)):
            break
        if count == _MAX_CONFIGS:
            cause = f"a log is limited to {_MAX_CONFIGS:,} printed configs; keep one"
            raise Unreadable("too-many-configs", cause)
        start = match.end()
        line_start = text.rfind("\n", 0, start) + 1
        head = text[line_start:start]
        if _introduces_config(head, text[max(0, line_start - 200) : line_start]):
            config, offset = _read_at(text, start, head, is_estimator=bool(match[0]))
            found.setdefault(wire.serialize(config), (start, config))
        else:
            stray = stray or (None if head else start)
            offset = text.find("\n", start) + 1 or len(text)
    if len(found) > 1:
        raise several_configs([line_at(text, start) for start, _ in list(found.values())[:10]])
    if found and stray:
        cause = "this field is cut off from the printed config; remove the lines between them"
        raise Unreadable("field-cut-off", cause, line_at(text, stray))
    if not found and is_estimator_log(text):
        cause = "the log shows None for the session config"
        raise Unreadable("logged-none", cause, line_at(text, text.find("_config':")))
    return next((ReadConfig(config, "log") for _, config in found.values()), None)


def _introduces_config(head: str, earlier: str) -> bool:
    """Whether a field after `head` was logged, and is not in a comment or in a broken file."""
    if not head:
        return bool(re.search(r"[:=]\s*\Z|(>>>|In \[).*\s*\Z", earlier))
    return bool(re.search(r"\w", head)) and not re.match(r"\s*(#|//|/?\*)", head)


def _read_at(text: str, start: int, head: str, is_estimator: bool) -> tuple[ConfigProto, int]:
    """The config that starts at `start`, and where to look for the next."""
    lines = text[start : start + _WINDOW].split("\n")
    first, prefix = lines[0], _prefix_pattern(head)
    # Escapes outside strings come from a logger that keeps each record on one line.
    if any(re.findall(rf'(\\[n"]|#012)|{STRING}', first)):
        first = re.sub(r'\\n|#012|\\(["\\])', lambda escape: escape[1] or " ", first)
    cleaned = [first]
    for line in lines[1:]:
        rest = prefix.sub("", line, count=1)
        if re.search(r"(?i)config\w*\W*$", line[: len(line) - len(rest)]):
            break  # the same statement prints again
        cleaned.append(rest)
    window = "\n".join(cleaned)
    try:
        length = _config_length(window, is_estimator)
        parse_text(window[:length], config := ConfigProto())
    except Unreadable as fault:
        raise Part(window, line_at(text, start)).placed(fault) from None
    used = [len(line) + 1 for line in lines[: window.count("\n", 0, length) + 1]]
    if len(used) == len(lines) and start + _WINDOW < len(text):
        cause = f"a config in a log is limited to {_WINDOW >> 10} KiB"
        raise Unreadable("logged-too-long", cause, line_at(text, start))
    # Another config may follow in the same record, but only under a key of its own.
    key = _ESTIMATOR_KEY.search(text, start + sum(used[:-1]), start + sum(used))
    return config, key.start() if key else start + sum(used)


def _config_length(window: str, is_estimator: bool) -> int:
    """An Estimator's record goes on to its closing brace. Another ends with the known fields."""
    scanner, end = Scanner(window), 0
    while scanner.token in ConfigProto.DESCRIPTOR.fields_by_name or (
        is_estimator and _ANY_FIELD.match(window, scanner.start)
    ):
        end = scanner.entry().end
    if not end and scanner.token not in (",", "}"):
        end = scanner.entry().end
    return end


def _prefix_pattern(head: str) -> re.Pattern[str]:
    """Matches as much of a line as repeats the first line's `head`, whatever its numbers."""
    pattern = ""
    for piece in reversed(_PIECE.findall(head[:400])[:80]):
        if piece.isdigit() or piece.isspace():
            piece_pattern = r"\d+" if piece.isdigit() else r"\s+"
        else:
            piece_pattern = re.escape(piece) + (r"(?![^\W\d])" if piece.isalpha() else "")
        pattern = f"(?:{piece_pattern}{pattern})?"
    return re.compile(f"^{pattern}")
