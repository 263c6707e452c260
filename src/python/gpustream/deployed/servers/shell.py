"""The commands of a shell script, with the variables that it sets filled in. Nothing is run.

`shlex` makes the words. It knows neither lines, variables nor where a command ends, so this cuts
the script into words first, and expands them.
"""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpustream._util.unreadable import Unreadable
from gpustream.deployed.parts import Part
from gpustream.deployed.servers.launch import (
    SETTING_FLAG,
    Launch,
    Word,
    assumed,
    is_known,
    unknown,
    unknown_in_turn,
)
from gpustream.deployed.servers.shell_state import Compound, State, Values, differing
from gpustream.deployed.servers.shell_syntax import (
    COUNTED,
    FUNCTION,
    LOOPS,
    MAX_TURNS,
    PIECE,
    UNSET,
    function_end,
    heredoc_end,
)

_NAME = re.compile(r"[A-Za-z_]\w*")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?|\[[^]]*\]\+?)=(.*)", re.DOTALL)
_SIMPLE_WORD = re.compile(r"""([^\s'"\\]+)|'([^']*)'""")
_OPENERS = ("if", "case", "{", *LOOPS)
_CLOSERS = ("fi", "done", "esac", "}")
_KEYWORDS = (*_OPENERS, *_CLOSERS, "then", "else", "elif", "do", "!", "$")
_CHAINS, _PIPES = ("&&", "||"), ("|", "|&")
_CHOICES = ("if", "case", *_CHAINS)
_DECLARERS = ("export", "local", "readonly", "declare", "typeset")
_READERS = ("read", "getopts", "mapfile", "readarray", "let")
_SUBSTITUTED = re.compile(rf'\A"?(\$\(|`)(?!echo|cat|printf|p?grep|ps)[^`]*?{SETTING_FLAG.pattern}')
_IN_PLACE = re.compile(r"(?<!\S)(-[a-zA-Z]*i|--in-place)")
_MAX_REPEATED_CHARACTERS = 1 << 20
_MAX_IN_A_ROW = 64


def _split(written: str) -> list[str]:
    """shlex is slow, and most words need none of it."""
    if simple := _SIMPLE_WORD.fullmatch(written):
        return [simple[1] or simple[2]]
    return shlex.split(written) if written else []


class Script(State):
    """`launches` has each command of the script, with the variables that it would get."""

    def __init__(self, outer: Launch, part: Part, arguments: Sequence[Word] | None = None) -> None:
        super().__init__(outer.env)
        self._outer, self.files = outer, outer.files
        self._functions: dict[str, dict[str, Part]] = {}  # by name, and then by text
        self._defined: list[Part] = []
        self._running: list[Part] = []
        self._repeated_characters = self._counted_turns = 0
        self.set_arguments(arguments)
        self.compounds[0].settled = self.values
        self._run(part)
        # A function that nothing is seen to call is followed last, with unknown arguments.
        uncalled = Compound("if", part.line, self.values, self.values, self.values)
        self.compounds.append(uncalled)
        while self._defined:
            if not (body := self._defined.pop()).is_read:
                self._call(body, None)
                self.end_branch()

    def _run(self, part: Part) -> None:
        depth, previous = len(self.compounds), ""
        for words, end in self._commands(part):
            if not words and end == "\n" and previous in (*_CHAINS, *_PIPES):
                continue
            before, compound = self.values, self.compounds[-1]
            given, command = self._assignments(words)
            if not end:
                self._keyword(words[0], depth)
            elif compound.kind in ("for", "select") and previous in (compound.kind, "again"):
                self._start_turn(compound, words)
            elif not command:
                for name, word in given.items():
                    self.assign(name, word)
            elif end == ")" and compound.kind == "case":
                pass  # a pattern
            elif bodies := self._functions.get(command[0].text):
                self._call_any(list(bodies.values()), command[1:], given)
            else:
                self._builtin(command[0].marked, command[1:])
                self._launch(command, given)
            if words and end and (end in _PIPES or previous in _PIPES):  # it ran in a subshell
                self.values = before
            cannot_fail = bool(words) and (
                words[0].text in ("cd", *_DECLARERS)
                or (not command and all(is_known(word.marked) for word in words))
            )
            if end != "&&" or not cannot_fail or compound.kind in _CHAINS:
                self._end_command(end, words[0].line if words else part.line)
            previous = end or words[0].text
        while len(self.compounds) > depth:
            self.close()

    def _launch(self, words: list[Word], given: Values) -> None:
        ways = {each: each.way for each in self.compounds if each.kind in _CHOICES}
        launch = replace(self._outer, line=words[0].line, is_in_shell=True)
        launch.words = words[:1] if words[0].text in (*_DECLARERS, *_READERS) else words
        launch.env = self.environment() | given if given else self.environment()
        launch.branch = launch.branch | ways
        self.launches.append(launch)

    def _start_turn(self, loop: Compound, header: list[Word]) -> None:
        name, items = self.loop_of(header) if header else ("", None)
        if not loop.way and items and self._counted_turns + len(items) <= MAX_TURNS:
            self._counted_turns += len(items)
            loop.items, loop.ways = items, None
        if loop.items:
            self.assign(name, loop.items[loop.way])
        elif header:
            mark = unknown_in_turn(name, loop.way, *(word.marked for word in header))
            self.assign(name, Word(mark, header[0].line))

    def _turns_again(self, loop: Compound, characters: int) -> bool:
        """With an unknown number of turns, the second one stands for all the later ones."""
        if loop.items:
            if loop.ways:  # after `break` or `continue`
                self.may_leave([loop])
                self.values = loop.ways
            loop.way += 1
            is_again = loop.way < len(loop.items)
        else:
            self.end_branch()
            is_again = loop.way < 2 or bool(differing(loop.before, self.values))
            for launch in self.launches[loop.first_of_turn :]:
                launch.is_repeated = True
            if is_again and loop.way >= 2:
                del self.launches[loop.first_of_turn :]
        loop.before = loop.settled = self.values
        loop.first_of_list = loop.first_of_turn = len(self.launches)
        self._repeat(characters if is_again else 0, loop.line)
        return is_again

    def _repeat(self, characters: int, line: int) -> None:
        self._repeated_characters += characters
        if self._repeated_characters > _MAX_REPEATED_CHARACTERS:
            cause = "the script has too many calls and loops to follow"
            raise Unreadable("too-many-calls", cause, line)

    def _keyword(self, keyword: Word, depth: int) -> None:
        if keyword.text in _OPENERS:
            self.open(keyword.text, keyword.line)
        elif keyword.text in ("else", "elif"):
            self.end_branch()
        elif keyword.text == "do" and not self.compounds[-1].items:
            self.may_leave(self.compounds[-1:])  # the loop ends here when its condition fails
        elif keyword.text in _CLOSERS and len(self.compounds) > depth:
            self.close()

    def _end_command(self, end: str, line: int) -> None:
        compound = self.compounds[-1]
        if end == "(" or (end in _CHAINS and compound.kind not in _CHAINS):
            self.open(end, line)
        elif end == compound.kind == "&&":
            self.may_leave([compound])
        elif end in _CHAINS:
            self.end_branch()
            compound.kind = end
        elif end and end not in _PIPES:
            if compound.kind in _CHAINS:
                self.close()
            compound = self.compounds[-1]
            if end == ")" and compound.kind == "(":
                self.close()
                return
            if end == "&":
                self.values, job = compound.settled, object()
                for launch in self.launches[compound.first_of_list :]:
                    launch.job = job if launch.job is self._outer.job else launch.job
            elif end.startswith(";") and end != ";":
                self.end_branch()
            compound.settled, compound.first_of_list = self.values, len(self.launches)

    def _define(self, name: str, body: Part) -> None:
        others = self._functions.get(name, {}) if len(self.compounds) > 1 else {}
        self._functions[name] = others | {body.text: body}
        self._defined.append(body)

    def _call_any(self, bodies: list[Part], words: list[Word], given: Values) -> None:
        """There are several if branches define the function differently."""
        for name, word in given.items():
            self.assign(name, word)
            self.export(name)
        if bodies[1:]:
            self.open("if", bodies[0].line)
            for body in bodies:
                self._call(body, words)
                self.end_branch()
            self.close()
        else:
            self._call(bodies[0], words)
        for name in given:  # shells differ on what is left of these
            self.forget(name)

    def _call(self, body: Part, arguments: list[Word] | None) -> None:
        if body in self._running:
            return
        self._repeat(len(body.text) + 200, body.line)
        body.is_read = True
        self._running.append(body)
        self.open("call", body.line)
        self.set_arguments(arguments)
        self.compounds[-1].settled = self.values
        self._run(body)
        self.close()
        self._running.pop()

    def _commands(self, part: Part) -> Iterator[tuple[list[Word], str]]:
        """The words of each command, and what ended it. Keeps the files that the script writes.

        A keyword comes by itself, with no end, since it decides what the next words hold.
        """
        text, offset, line = part.text + "\n", 0, 1
        words: list[Word] = []
        written, start, redirect, target, array = "", 1, "", "", None
        heredocs: list[tuple[re.Match[str], str]] = []
        loops: dict[Compound, tuple[int, int]] = {}  # the offset and the line after each's keyword
        while piece := PIECE.match(text, offset):
            if not (words or written) and (head := FUNCTION.match(text, offset)):
                line, end = line + head[0].count("\n"), function_end(text, head.end())
                code = Part(text[head.end() : end], part.line_in_file(line), "", part.keeps_lines)
                self._define(head[1] or head[2], code)
                line, offset = line + code.text.count("\n"), end + 1
                continue
            offset = piece.end()
            if piece["stray"]:
                raise Unreadable("quote-open", "a quote is never closed", part.line_in_file(line))
            if piece["word"] and not piece[0].startswith("'") and _SUBSTITUTED.search(piece[0]):
                cause = "a server that starts inside $(...) is not read"
                raise Unreadable("server-in-substitution", cause, part.line_in_file(line))
            if piece["word"]:
                if "$" in piece[0] and _ASSIGNMENT.match(written):
                    written += self._after_assignments(words, piece[0])
                else:
                    start, written = start if written else line, written + self._quoted(piece[0])
            elif piece["arithmetic"]:
                self.doubt(map("".join, COUNTED.findall(piece[0])))
                words, written = [Word(self.expand(piece[0]), part.line_in_file(line))], ""
            elif not piece["continued"]:
                new = [Word(each, part.line_in_file(start)) for each in _split(written)]
                if new and redirect:
                    target = new.pop(0).text if redirect in (">", ">>") else target
                    new, redirect = [], ""
                if new and not words and written in _KEYWORDS:
                    loop = self.compounds[-1]
                    is_done = written == "done" and loop in loops
                    if is_done and self._turns_again(loop, offset - loops[loop][0]):
                        (offset, line), written = loops[loop], ""
                        yield [Word("again", 0)], ""
                        continue
                    yield [new.pop()], ""
                    if written in LOOPS:
                        loops[self.compounds[-1]] = piece.start(), line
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

    def _after_assignments(self, words: list[Word], piece: str) -> str:
        """In `A=1 B=$A` the second sees the first."""
        if len(words) > _MAX_IN_A_ROW and _ASSIGNMENT.match(words[0].marked):
            return unknown(piece, self._quoted(piece))
        given, command = self._assignments(words)
        if command or not given:
            return self._quoted(piece)
        before, self.values = self.values, self.values | given
        quoted, self.values = self._quoted(piece), before
        return quoted

    def _quoted(self, piece: str) -> str:
        """A piece of a word for shlex, with its variables filled in."""
        if "$" in piece and re.fullmatch(r'"?\$(\{?@\}?|\{\w+\[@\]\})"?', piece):
            items = self.value_of(piece.strip('"'))  # a list, whose items are quoted already
            return items if piece.startswith('"') else shlex.join(items.replace("'", "").split())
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
        old = self.files.get(path)
        if old and (old.line, old.text) != (part.line, part.text):  # so its text is not known
            self.files[f"{path}<<{part.line}"] = part
            self.files[f"{path}<<"] = self.files[path]
            part = Part(unknown(path), part.line)
        self.files[path] = part

    def _assignments(self, words: list[Word]) -> tuple[Values, list[Word]]:
        """The assignments that a command starts with, and the rest of it."""
        given: Values = {}
        for index, word in enumerate(words):
            if not (assignment := _ASSIGNMENT.fullmatch(word.marked)):
                return given, words[index:]
            name, how, value = assignment.groups()
            old = (given.get(name) or self.values.get(name, UNSET)).marked if how else ""
            value = unknown(name, old, value) if how.startswith("[") else old + value
            given[name] = Word(value, word.line)
        return given, []

    def _declare(self, command: str, words: list[Word]) -> None:
        options = "".join(word.text for word in words if word.text.startswith(("-", "+")))
        is_local = self._running and command not in ("export", "readonly") and "g" not in options
        for word in words:
            given = self._assignments([word])[0]
            if not _NAME.fullmatch(name := next(iter(given), word.text)):
                continue
            if is_local:
                self.hide(name)
            if given:
                self.assign(name, given[name])
            if is_local and not given:
                self.doubt([name])
            if re.search("[+ilun]", options):  # these change the value, or take the export back
                self.forget(name)
            elif command == "export" or "x" in options:
                self.export(name)

    def _builtin(self, command: str, words: list[Word]) -> None:
        """Apply what a command does to the script."""
        texts = [word.text for word in words]
        options = " ".join(texts)
        if command in _DECLARERS:
            self._declare(command, words)
        elif command == "unset":
            if "-f" not in texts:  # with -f it removes functions, not variables
                for name in filter(_NAME.fullmatch, texts):
                    self.unset(name)
        elif command in _READERS or (command == "printf" and "-v" in texts[:1]):
            self.doubt(_NAME.findall(texts[1] if command == "printf" and texts[1:] else options))
        elif command == "shift" or (command == "set" and "--" in texts):
            self.shift(is_by_one=command == "shift" and not words)
        elif command == "return":
            self.may_leave(self.calls()[-1:])
        elif command in ("break", "continue"):
            self.may_leave(compound for compound in self.compounds if compound.kind in LOOPS)
        elif command == "set":
            if sign := re.search(r"(?<!\S)([-+])(\w*a|\w*o allexport)", options):
                self.exports_all = sign[1] == "-"
        elif command in ("source", ".") and "activate" not in options:
            # Such a file mostly sets up paths, so the variables for the GPU are taken to stay.
            known = {
                n: w for n, w in self.values.items() if n.isidentifier() and is_known(w.marked)
            }
            kept = {n: w for n, w in known.items() if n.startswith(("TF_", "CUDA_", "NVIDIA_"))}
            self.doubt(known)
            self.values = self.values | {
                n: w._replace(marked=assumed(n, w.text)) for n, w in kept.items() if w != UNSET
            }
        elif command == "eval":
            for name in re.findall(r"(?<![\w-])([A-Za-z_]\w*)\+?=", options):
                self.forget(name)
        elif command in ("cp", "mv") or (command in ("sed", "perl") and _IN_PLACE.search(options)):
            for word in words[-1:] if command in ("cp", "mv") else words:
                if posixpath.normpath(word.text) in self.files:
                    self._keep(word.text, Part("", word.line))
