"""A loop's body runs again, when a variable may hold something else."""

from __future__ import annotations

from dataclasses import dataclass, field

_MAX_DEPTH = 16
_MAX_VALUES = 16


@dataclass
class _Body:
    number: int
    is_loop: bool
    read_names: set[str] = field(default_factory=set)
    own_names: set[str] = field(default_factory=set)


class Reruns:
    """One pass over a script fills `later_values`, and the next one is given them."""

    def __init__(self) -> None:
        #: By a loop's number, and the name of a variable that it reads before it sets it.
        self.later_values: dict[tuple[int, str], list[str]] = {}
        self._open: list[_Body] = []
        self._count = 0

    def open(self, *, is_loop: bool) -> None:
        self._count += 1
        self._open.append(_Body(self._count, is_loop))

    def close(self) -> None:
        self._open.pop()

    def read(self, name: str) -> list[str]:
        """What else `name` may hold when this command runs."""
        later: list[str] = []
        for body in self._open[:_MAX_DEPTH]:
            if body.is_loop and name not in body.own_names:
                body.read_names.add(name)
                later += self.later_values.get((body.number, name), [])
        return later

    def assigned(self, name: str, value: str, *, is_change: bool) -> None:
        for body in self._open[:_MAX_DEPTH]:
            body.own_names.add(name)
            if is_change and name in body.read_names:
                values = self.later_values.setdefault((body.number, name), [])
                values += [value] * (len(values) < _MAX_VALUES)
