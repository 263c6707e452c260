"""The pieces of a shell script, where its bodies end, and how `$NAME` is filled in."""

from __future__ import annotations

import re
from collections.abc import Mapping

from gpustream.deployed.servers.launch import Word, assumed, is_known, shown, unknown

_EXPANSION = (
    r"\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`|\$\{\{[^}]*\}\}|\$\{(?:[^{}]|\{[^{}]*\})*\}"
    r"|\$\[[^]\n]*\]|\$(?:[A-Za-z_]\w*|[0-9@*#?!])"
)
PIECE = re.compile(
    r"(?P<blank>[^\S\n]+|(?<![^\s;(])#[^\n]*)|(?P<continued>\\\n)"
    r"""|<<(?P<tabs>-?)[ \t]*(?P<quote>["'\\]?)(?P<heredoc>\w+)["']?"""
    r"|(?P<arithmetic>\(\((?:[^()\n]|\([^()\n]*\))*\)\))"
    r"|(?P<redirect>(?:(?<!\S)[0-9]|&)?>>?&?|<+)|(?P<end>;;?&?|&&?|\|[|&]?|[\n()])"
    rf"""|(?P<word>'[^']*'|"[^"\\]*(?:\\.[^"\\]*)*"|\\.|{_EXPANSION}|[^\s;&|()<>'"\\$`]+|[$`\\])"""
    r"|(?P<stray>.)",
    re.DOTALL,
)
_PARAMETER = re.compile(r"\$\{?(\w+|[@*])(?:\[[@*]\])?(?:(:?)([-=?])(.*))?\}?", re.DOTALL)
FUNCTION = re.compile(
    r"(?:function[ \t]+([\w:.-]{1,99})(?:[ \t]*\([ \t]*\))?|([\w:.-]{1,99})[ \t]*\([ \t]*\))"
    r"\s{0,99}\{(?=\s)"
)
# What arithmetic assigns to.
COUNTED = re.compile(r"\b([A-Za-z_]\w*) ?(?:[-+*/%]?=(?!=)|\+\+|--)|(?:\+\+|--)([A-Za-z_]\w*)")
_COUNTING = re.compile(r"\(\( *(\w+) *= *([0-9]{1,5}) *; *\1 *(<=?) *(\w+) *; *\1\+\+")
MAX_TURNS = 256
LOOPS = ("for", "while", "until", "select")
MAX_VALUE_CHARACTERS = 1 << 16
UNSET = Word("", -1)


class Variables:
    """Values by name, and `$NAME` filled in from them as the shell and Docker do it."""

    def __init__(self, values: Mapping[str, Word]) -> None:
        self.values = dict(values)

    def expand(self, text: str) -> str:
        """`text` as between double quotes."""
        expanded = re.sub(rf"\\([$`])|{_EXPANSION}", lambda m: m[1] or self.value_of(m[0]), text)
        return expanded if len(expanded) <= MAX_VALUE_CHARACTERS else unknown("...", expanded)

    def value_of(self, expansion: str) -> str:
        written = expansion.removesuffix("}")
        for before, after in COUNTED.findall(expansion) if expansion.startswith("$((") else ():
            self.values = self.values | {before or after: Word(unknown(before or after), 0)}
        if (inner := re.fullmatch(r"(?:\$\(|`)seq (.*)[)`]", expansion)) and (
            ends := re.fullmatch(r"(?:([0-9]{1,5}) +)?([0-9]{1,5}) *", shown(self.expand(inner[1])))
        ):
            return " ".join(_numbers(int(ends[1] or 1), int(ends[2])) or [unknown(expansion)])
        if not (parameter := _PARAMETER.fullmatch(written)):
            source = re.match(r"\$\{(\w+)", written)
            old = self.values.get(source[1]) if source else None
            return unknown(expansion, expansion, old.marked if old else "")
        name, colon, operator, default = parameter.groups()
        word = self.values.get(name)
        if operator not in ("-", "=") or (word and word != UNSET and (word.marked or not colon)):
            return word.marked if word else unknown(name)
        value = self.expand(default.strip("\"'"))
        value = value if word else assumed(name, value)
        if operator == "=":
            self.values = self.values | {name: Word(value, 0)}
        return value

    def loop_of(self, header: list[Word]) -> tuple[str, list[Word] | None]:
        """The variable of a `for`, and what it goes through if that is known."""
        first, texts = header[0], list[str]()
        if count := _COUNTING.match(first.text):
            limit = shown(self.value_of(f"${count[4]}")) if count[4].isidentifier() else count[4]
            if re.fullmatch(r"[0-9]{1,5}", limit):
                texts = _numbers(int(count[2]), int(limit) - (count[3] == "<"))
            return count[1], [Word(text, first.line) for text in texts] or None
        for word in header[2:]:
            ends = re.fullmatch(r"\{([0-9]{1,5})\.\.([0-9]{1,5})\}", word.text)
            texts += (ends and _numbers(int(ends[1]), int(ends[2]))) or [word.marked]
        is_open = any(not is_known(text) or re.search(r"[*?{]", text) for text in texts)
        is_counted = 0 < len(texts) <= MAX_TURNS and not is_open
        return first.text, [Word(text, first.line) for text in texts] if is_counted else None


def _numbers(first: int, last: int) -> list[str]:
    return [str(each) for each in range(first, last + 1)] if last - first < MAX_TURNS else []


def heredoc_end(opening: re.Match[str], text: str, offset: int) -> re.Match[str]:
    closing = re.compile(rf"^[ \t]*{opening['heredoc']}$\n?|\Z", re.MULTILINE)
    end = closing.search(text, offset)
    assert end is not None
    return end


def function_end(text: str, offset: int) -> int:
    """Where the `}` stands that closes a body."""
    depth, heredocs = 1, []
    while piece := PIECE.match(text, offset):
        offset = piece.end()
        depth += (piece[0] == "{") - (piece[0] == "}")
        if not depth:
            return piece.start()
        if piece["heredoc"]:
            heredocs.append(piece)
        while piece[0] == "\n" and heredocs:
            offset = heredoc_end(heredocs.pop(0), text, offset).end()
    return len(text)
