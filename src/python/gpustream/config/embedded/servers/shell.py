"""The commands of a shell script, with the variables that it sets filled in. Nothing is run.

`shlex` makes the words. It knows neither lines, variables nor where a command ends, so this cuts
the script into words first, and expands them.
"""

from __future__ import annotations

import posixpath
import re
import shlex
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpustream._util.unreadable import Unreadable
from gpustream.config.embedded.parts import Part
from gpustream.config.embedded.servers.launch import Launch, Word, unknown
from gpustream.config.embedded.servers.reruns import Reruns
from gpustream.config.embedded.servers.shell_syntax import (
    FUNCTION,
    MAX_VALUE_CHARACTERS,
    PIECE,
    Variables,
    function_end,
    heredoc_end,
)

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_SIMPLE_WORD = re.compile(r"""([^\s'"\\]+)|'([^']*)'""")
_LOOPS = ("for", "while", "until", "select")
_OPENERS = ("if", "case", "{", *_LOOPS)
_CLOSERS = ("fi", "done", "esac", "}")
_IN_PLACE = re.compile(r"(?<!\S)(-[a-zA-Z]*i|--in-place)")
_MAX_CALL_DEPTH = 32
_MAX_CALLED_CHARACTERS = 1 << 20


def _positional(arguments: Sequence[Word]) -> dict[str, Word]:
    everything = Word(shlex.join(word.marked for word in arguments), 0)
    return {"@": everything, **{str(index): word for index, word in enumerate(arguments, 1)}}


@dataclass
class _Call:
    body: Part
    depth: int  # of the blocks around it
    #: What its arguments and local variables hide.
    hidden: dict[str, Word | None] = field(default_factory=dict)
    may_have_returned: bool = False


def _split(written: str) -> list[str]:
    """shlex is slow, and most words need none of it."""
    if simple := _SIMPLE_WORD.fullmatch(written):
        return [simple[1] or simple[2]]
    return shlex.split(written) if written else []


class Script(Variables):
    """`launches()` gives each command with the variables that it would get."""

    def __init__(self, outer: Launch, arguments: Sequence[Word] | None = None) -> None:
        super().__init__(outer.env)
        self._outer, self._arguments = outer, arguments
        self._reruns = Reruns()
        self._exports_all = False
        self.files = outer.files
        self._exported = set(outer.env)
        # What each variable was before the open block set it.
        self._blocks: list[dict[str, Word | None]] = []
        self._chain: dict[str, Word | None] | None = None  # the same, after && or ||
        self._unset: dict[str, Word] = {}
        self._functions: dict[str, Part] = {}
        self._defined: list[Part] = []
        self._calls: list[_Call] = []
        self._called_characters = 0
        self._set_arguments(arguments)

    def launches(self, part: Part) -> Iterator[Launch]:
        if re.search(r"\bdo\b", part.text):  # a first pass learns what changes later
            trial = Script(replace(self._outer, files=dict(self.files)), self._arguments)
            deque(trial._with_uncalled(part), maxlen=0)
            self._reruns.later_values = trial._reruns.later_values
        return self._with_uncalled(part)

    def value_of(self, expansion: str) -> str:
        value, name = super().value_of(expansion), re.match(r"\$\{?(\w+)", expansion)
        later = self._reruns.read(name[1]) if name else None
        return unknown(name[1], value, *later) if name and later else value

    def _with_uncalled(self, part: Part) -> Iterator[Launch]:
        """A function that nothing is seen to call is followed last, with unknown arguments."""
        yield from self._launches(part)
        while self._defined:
            if not (body := self._defined.pop()).is_read:
                self._open_block()
                yield from self._call(body, None, {})
                self._end_branch()
                self._close_blocks(0)

    def _launches(self, part: Part) -> Iterator[Launch]:
        subshells: list[tuple[dict[str, Word], set[str]]] = []  # what each started with
        for words, end in self._commands(part):
            words = self._without_keywords(words)
            launch = self._run(words)
            if launch and (body := self._functions.get(launch.words[0].text)):
                before = dict(self.values), set(self._exported)
                yield from self._call(body, launch.words[1:], launch.env)
                if end in ("|", "&"):  # it ran in a subshell
                    self.values, self._exported = before
            elif launch:
                yield launch
            if end == "(":
                subshells.append((dict(self.values), set(self._exported)))
            elif end == ")" and subshells:
                self.values, self._exported = subshells.pop()
            if len(subshells) > _MAX_CALL_DEPTH:
                raise Unreadable(f"line {part.line}: parentheses are nested too deeply")
            if end == "||" or (end == "&&" and launch and launch.words[0].text != "cd"):
                self._chain = self._chain or {}
            elif end != "&&" and words and self._chain is not None:
                self._forget(self._chain)
                self._chain = None
            if end == ";;":
                self._end_branch()

    def _call(
        self, body: Part, arguments: Sequence[Word] | None, env: Mapping[str, Word]
    ) -> Iterator[Launch]:
        if any(call.body is body for call in self._calls):
            return
        self._called_characters += len(body.text) + 50
        if len(self._calls) > _MAX_CALL_DEPTH or self._called_characters > _MAX_CALLED_CHARACTERS:
            raise Unreadable(f"line {body.line}: the script has too many calls to follow")
        given = {name: word for name, word in env.items() if word is not self.values.get(name)}
        hidden = {name: self.values.get(name) for name in given}
        exported, depth, chain = set(self._exported), len(self._blocks), self._chain
        body.is_read, self._chain = True, None
        self._calls.append(call := _Call(body, depth, hidden | self._set_arguments(arguments)))
        self.values |= given
        self._exported.update(env)
        changed = self._open_block()
        yield from self._launches(body)
        self._forget(changed if call.may_have_returned else {})
        self._close_blocks(depth)
        self._set_arguments(None)
        for name, old in self._calls.pop().hidden.items():
            self.values.pop(name, None)
            self.values |= {name: old} if old else {}
            self._exported -= {name} - exported
        self._chain = None if chain is None else changed | chain

    def _set_arguments(self, arguments: Sequence[Word] | None) -> dict[str, Word | None]:
        """Gives the former ones. They are not known if any stands for the script's own."""
        names = [name for name in self.values if name == "@" or name.isdigit()]
        former: dict[str, Word | None] = {name: self.values.pop(name) for name in names}
        if arguments is not None and not any(word.text == "$@" for word in arguments):
            self.values |= _positional(arguments)
        return former

    def _shift(self, count: str) -> None:
        former = self._set_arguments(None)
        rest = [word for name, word in former.items() if word and name != "@"]
        is_exact = "@" in former and re.fullmatch(r"[0-9]{1,4}", count)
        new = _positional(rest[int(count) :]) if is_exact else {}
        for name, old in former.items():
            self.values[name] = old or Word("", 0)
            self._assign(name, new.get(name, Word("" if is_exact else unknown(name), 0)))

    def _commands(self, part: Part) -> Iterator[tuple[list[Word], str]]:
        """The words of each command, and what ended it. Keeps the files that the script writes."""
        text, offset, line = part.text + "\n", 0, 1
        words: list[Word] = []
        written, start, redirect, target, array = "", 1, "", "", None
        heredocs: list[tuple[re.Match[str], str]] = []
        while piece := PIECE.match(text, offset):
            if not (words or written) and (head := FUNCTION.match(text, offset)):
                line, end = line + head[0].count("\n"), function_end(text, head.end())
                code = Part(text[head.end() : end], part.line_in_file(line), "", part.keeps_lines)
                self._functions[head[1] or head[2]] = code
                self._defined.append(code)
                line, offset = line + code.text.count("\n"), end + 1
                continue
            offset = piece.end()
            if piece["stray"]:
                raise Unreadable(f"line {part.line_in_file(line)}: a quote is never closed")
            if piece["word"]:
                start, written = start if written else line, written + self._quoted(piece[0])
            elif not piece["continued"]:
                new = [Word(each, part.line_in_file(start)) for each in _split(written)]
                if new and redirect:
                    target = new.pop(0).text if redirect in (">", ">>") else target
                    new, redirect = [], ""
                words += new
                if piece[0] == "(" and written.endswith("="):
                    array = len(words)
                elif piece[0] == ")" and array is not None:
                    items = shlex.join(word.marked for word in words[array:])
                    name = words[array - 1]
                    words[array - 1 :], array = [Word(f"{name.marked} {items}", name.line)], None
                elif piece["redirect"]:
                    redirect = piece[0]
                elif piece["heredoc"]:
                    heredocs.append((piece, ""))
                elif array is None and piece["end"]:
                    if words[:1] and words[0].text == "tee":
                        target = words[-1].text
                    heredocs = [(opening, name or target) for opening, name in heredocs]
                    self._keep_echo(words, target)
                    yield words, piece[0]
                    words, target, redirect = [], "", ""
                written = ""
            line += piece[0].count("\n")
            while piece[0] == "\n" and heredocs:
                body, end = self._heredoc(heredocs[0][0], text, offset)
                path = heredocs.pop(0)[1] or f"<<{line}"
                self._keep(path, Part(body, part.line_in_file(line), "", part.keeps_lines))
                line, offset = line + text.count("\n", offset, end), end

    def _quoted(self, piece: str) -> str:
        """A piece of a word for shlex, with its variables filled in."""
        if "$" in piece and re.fullmatch(r'"?\$(\{?@\}?|\{\w+\[@\]\})"?', piece):
            return self.value_of(piece.strip('"'))  # a list, whose items are quoted already
        if piece.startswith('"'):
            inner = re.sub(r'\\(["\\])|\\\n', lambda escape: escape[1] or " ", piece[1:-1])
            return shlex.quote(self.expand(inner))
        if piece.startswith(("$", "`")) and len(piece) > 1:
            return re.sub(r"\S+", lambda word: shlex.quote(word[0]), self.value_of(piece))
        return "\\\\" if piece == "\\" else piece

    def _heredoc(self, opening: re.Match[str], text: str, offset: int) -> tuple[str, int]:
        end = heredoc_end(opening, text, offset)
        body = text[offset : end.start()]
        return body if opening["quote"] else self.expand(body), end.end()

    def _keep_echo(self, words: list[Word], target: str) -> None:
        if target and words[1:] and words[0].text in ("echo", "printf"):
            text = " ".join(word.marked for word in words[1:] if word.text not in ("-e", "-n"))
            text = text.replace("\\\n", "").replace("\\n", "\n")
            self._keep(target, Part(text, words[0].line, keeps_lines=False))

    def _keep(self, path: str, part: Part) -> None:
        path = posixpath.normpath(path)
        if path in self.files:  # written twice, or added to: which text it ends with is not known
            self.files[f"{path}<<{part.line}"] = part
            self.files[f"{path}<<"] = self.files[path]
            part = Part(unknown(path), part.line)
        self.files[path] = part

    def _without_keywords(self, words: list[Word]) -> list[Word]:
        while words:
            first = words[0].marked
            if first in _OPENERS:
                self._open_block(is_loop=first in _LOOPS)
            elif first in ("else", "elif", *_CLOSERS):
                self._end_branch()
                self._close_blocks(max(len(self._blocks) - (first in _CLOSERS), 0))
            elif first not in ("then", "do", "!", "$"):
                break
            if first in ("for", "select") and words[1:]:
                possible = (word.marked for word in words)
                self._assign(words[1].text, Word(unknown(words[1].text, *possible), words[1].line))
                return []
            words = words[1:]
        return words

    def _open_block(self, *, is_loop: bool = False) -> dict[str, Word | None]:
        self._blocks.append({})
        self._reruns.open(is_loop=is_loop)
        return self._blocks[-1]

    def _close_blocks(self, depth: int) -> None:
        while len(self._blocks) > depth:
            self._blocks.pop()
            self._reruns.close()

    def _end_branch(self) -> None:
        """After a branch, what it set may or may not have been set."""
        self._forget(self._blocks[-1] if self._blocks else {})

    def _forget(self, changed: Mapping[str, Word | None]) -> None:
        for name, old in changed.items():
            new = self.values.get(name, Word("", 0))
            if old is None or old.marked != new.marked:
                mark = unknown(name, new.marked, old.marked if old else "")
                self.values[name] = Word(mark, new.line)

    def _assign(self, name: str, word: Word) -> None:
        old = self.values.get(name)
        for block in self._changes():
            block.setdefault(name, old)
        if len(word.marked) > MAX_VALUE_CHARACTERS:
            word = Word(unknown(name, word.marked, old.marked if old else ""), word.line)
        self.values[name] = word
        self._reruns.assigned(name, word.marked, is_change=not old or old.marked != word.marked)
        if self._exports_all:
            self._exported.add(name)

    def _declare(self, command: str, names: list[str]) -> None:
        exports = command == "export" or any(re.match(r"-\w*x", name) for name in names)
        call = self._calls[-1] if self._calls and "-g" not in names else None
        for name in names:
            if call and command not in ("export", "readonly"):
                old = self.values.get(name)
                if len(self._blocks) > call.depth + 1 or self._chain is not None:
                    old = Word(unknown(name, old.marked if old else ""), 0)  # perhaps not local
                call.hidden.setdefault(name, old)
            if exports and name not in self._exported:
                self._exported.add(name)
                for block in self._changes():  # whether it is exported depends on the branch too
                    block[name] = None

    def _changes(self) -> list[dict[str, Word | None]]:
        return self._blocks if self._chain is None else [*self._blocks, self._chain]

    def _run(self, words: list[Word]) -> Launch | None:
        command = words[0].marked if words else ""
        if command in ("unset", "read"):
            for name, line in words[1:]:
                self._assign(name, Word("" if command == "unset" else unknown(name), line))
                if command == "unset":
                    self._unset[name] = self.values[name]
                    self._exported -= set() if self._blocks else {name}
            return None
        if command == "shift":
            self._shift(words[1].text if words[1:] else "1")
        if command == "return" and self._calls:
            self._calls[-1].may_have_returned = True
        if command in ("source", ".") and not any("activate" in word.text for word in words):
            self._forget(dict.fromkeys(name for name in self.values if name.isidentifier()))
        options = " ".join(word.text for word in words[1:])
        if command == "set" and (sign := re.search(r"(?<!\S)([-+])(\w*a|\w*o allexport)", options)):
            self._exports_all = sign[1] == "-"
        if command in ("cp", "mv") or (command in ("sed", "perl") and _IN_PLACE.search(options)):
            for word in words[-1:] if command in ("cp", "mv") else words[1:]:
                if posixpath.normpath(word.text) in self.files:
                    self._keep(word.text, Part("", word.line))
        declares = command in ("export", "local", "readonly", "declare", "typeset")
        if declares:
            names = [word.marked.partition("=")[0] for word in words[1:]]
            self._declare(command, names)
            words = [word for word in words[1:] if _ASSIGNMENT.match(word.marked)]
        given = {}
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0].marked)):
            name, adds, value = assignment.groups()
            old = self.values[name].marked if adds and name in self.values else ""
            given[name], words = Word(old + value, words[0].line), words[1:]
        if not words:
            for name, word in given.items():
                self._assign(name, word)
            return None
        env = {
            name: word
            for name, word in self.values.items()
            if name in self._exported and word is not self._unset.get(name)
        }
        outer = self._outer
        return replace(outer, words=words, line=words[0].line, env=env | given, image="")
