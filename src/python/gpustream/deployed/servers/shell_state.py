"""What a script's variables hold at each command, whichever way its branches go.

One dict has it all, so that a branch, a loop or a subshell treats it all alike: the values, under
`export NAME` whether each is exported, and under `DEPTH NAME` what a call hides until it returns.
The dict is replaced and never changed, so keeping a former one costs nothing.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from gpustream._util.unreadable import Unreadable
from gpustream.deployed.servers.launch import Launch, Word, is_known, unknown
from gpustream.deployed.servers.shell_syntax import (
    MAX_VALUE_CHARACTERS,
    UNSET,
    Variables,
)

_EXPORT = "export "
_YES, _ABSENT = Word("yes", 0), Word("\0", 0)
_MAX_COMPOUNDS = 64
_MAX_WORK = 2_000_000

Values = dict[str, Word]


@dataclass(eq=False)
class Compound:
    kind: str  # its keyword, "(", "&&", "||" or "call"
    line: int
    before: Values
    settled: Values  # before the present list of commands
    ways: Values | None  # what holds on all the ways to its end so far
    way: int = 0  # which of its branches this is, or which of a loop's turns
    items: list[Word] | None = None  # what a `for` goes through, if that is known
    first_of_list: int = 0  # the number of commands that came before the present list
    first_of_turn: int = 0


def either(one: Values | None, other: Values) -> Values:
    """What holds after one of two ways."""
    if one is None or one is other:
        return other
    return other | {name: _doubted(name, other, one) for name in differing(one, other)}


def differing(one: Values, other: Values) -> list[str]:
    pairs = {name: (one.get(name), other.get(name)) for name, _ in one.items() ^ other.items()}
    return [
        name
        for name, (a, b) in pairs.items()
        if not (a and b) or a.marked != b.marked or UNSET in (a, b)
    ]


def _doubted(name: str, *ways: Values) -> Word:
    words = [each[name] for each in ways if name in each]
    mark = unknown(name.rpartition(" ")[2], *(word.marked for word in words))
    return Word(mark, max([0, *(word.line for word in words)]))


def _is_positional(name: str) -> bool:
    return name == "@" or name.isdigit()


class State(Variables):
    def __init__(self, env: Mapping[str, Word]) -> None:
        self._values: Values = {}
        self._environment: Values | None = None
        self._work = 0
        super().__init__({**env, **{_EXPORT + name: _YES for name in env}})
        self.exports_all = False
        self.compounds = [Compound("", 0, self.values, self.values, None)]
        self.launches: list[Launch] = []

    @property
    def values(self) -> Values:
        return self._values

    @values.setter
    def values(self, values: Values) -> None:
        """A change takes time in proportion to their number, so all changes have a budget."""
        if values is not self._values:
            self._values, self._environment = values, None
            self._work += len(values)
        if self._work > _MAX_WORK:
            cause = "the script changes too many variables to follow"
            raise Unreadable("too-many-variables", cause)

    def environment(self) -> Values:
        if self._environment is None:
            values = self.values
            names = (key.removeprefix(_EXPORT) for key in values if key.startswith(_EXPORT))
            self._environment = {
                name: values[name] if values[_EXPORT + name] == _YES else _doubted(name, values)
                for name in names
                if values.get(name, UNSET) != UNSET
            }
        return self._environment

    def assign(self, name: str, word: Word) -> None:
        if len(word.marked) > MAX_VALUE_CHARACTERS:
            word = _doubted(name, {name: word}, self.values)
        self.values = self.values | {name: word}
        if self.exports_all:
            self.export(name)

    def doubt(self, names: Iterable[str]) -> None:
        if doubted := {name: _doubted(name, self.values) for name in names}:
            self.values = self.values | doubted

    def export(self, name: str) -> None:
        self.values = self.values | {_EXPORT + name: _YES}

    def forget(self, name: str) -> None:
        """Neither its value nor whether it is exported is known any more."""
        self.doubt([name, _EXPORT + name])

    def unset(self, name: str) -> None:
        self._drop([_EXPORT + name])
        self.values = self.values | {name: UNSET}
        if any(key.endswith(f" {name}") and key[0].isdigit() for key in self.values):
            self.forget(name)  # shells differ on whether this uncovers what a call hides

    def hide(self, name: str) -> None:
        """Make `name` the innermost call's own."""
        keys = (name, _EXPORT + name)
        kept = {f"{len(self.calls())} {key}": self.values.get(key, _ABSENT) for key in keys}
        self.values = kept | self.values

    def _drop(self, names: Iterable[str]) -> None:
        dropped = set(names)
        self.values = {name: word for name, word in self.values.items() if name not in dropped}

    def set_arguments(self, arguments: Sequence[Word] | None) -> None:
        """They are not known if any stands for the script's own."""
        self._drop(filter(_is_positional, self.values))
        if arguments is not None and not any(word.text == "$@" for word in arguments):
            everything = Word(shlex.join(word.marked for word in arguments), 0)
            numbered = {str(index): word for index, word in enumerate(arguments, 1)}
            self.values = self.values | numbered | {"@": everything}

    def shift(self, is_by_one: bool) -> None:
        names = sorted(filter(str.isdigit, self.values), key=int)
        if is_by_one and names and is_known(self.values.get("@", UNSET).marked[:1]):
            self.set_arguments([self.values[name] for name in names[1:]])
        else:
            self.doubt(filter(_is_positional, self.values))

    def calls(self) -> list[Compound]:
        return [compound for compound in self.compounds if compound.kind == "call"]

    def open(self, kind: str, line: int) -> None:
        if len(self.compounds) > _MAX_COMPOUNDS:
            raise Unreadable("too-deep", "compound commands and calls are nested too deeply", line)
        ways = None if kind == "call" else self.values
        self.compounds.append(Compound(kind, line, self.values, self.values, ways))
        self.compounds[-1].first_of_list = self.compounds[-1].first_of_turn = len(self.launches)

    def may_leave(self, compounds: Iterable[Compound]) -> None:
        """The end of each of these may be reached from here."""
        for compound in compounds:
            compound.ways = either(compound.ways, self.values)

    def end_branch(self) -> None:
        compound = self.compounds[-1]
        self.values = compound.settled = compound.ways = either(compound.ways, self.values)
        compound.way += 1

    def close(self) -> None:
        self.end_branch()
        prefix, compound = f"{len(self.calls())} ", self.compounds.pop()
        if compound.kind == "(":
            self.values = compound.before
        elif compound.kind == "call":
            now = self.values
            hidden = {key.removeprefix(prefix): now[key] for key in now if key.startswith(prefix)}
            self._drop([*hidden, *(prefix + key for key in hidden), *filter(_is_positional, now)])
            arguments = {k: word for k, word in compound.before.items() if _is_positional(k)}
            restored = {
                name: word if is_known(word.marked) else _doubted(name, hidden, now)
                for name, word in hidden.items()
                if word != _ABSENT
            }
            self.values = self.values | arguments | restored
