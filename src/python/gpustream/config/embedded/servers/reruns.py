"""A loop's body runs again and a function's runs later, when a variable may hold something else."""

from __future__ import annotations

from dataclasses import dataclass, field

_MAX_DEPTH = 16
_MAX_VALUES = 16


@dataclass
class _Body:
    number: int
    is_loop: bool
    is_function: bool
    is_open: bool = True
    own_names: set[str] = field(default_factory=set)


class Reruns:
    """One pass over a script fills `later_values`, and the next one is given them."""

    def __init__(self) -> None:
        #: By a body's number, and the name of a variable that it reads before it sets it.
        self.later_values: dict[tuple[int, str], list[str]] = {}
        self._open: list[_Body] = []
        self._readers: dict[str, dict[int, _Body]] = {}
        self._count = 0

    def open(self, *, is_loop: bool, is_function: bool) -> None:
        self._count += 1
        self._open.append(_Body(self._count, is_loop, is_function))

    def close(self) -> None:
        self._open.pop().is_open = False

    def read(self, name: str) -> list[str]:
        """What else `name` may hold when this command runs."""
        later: list[str] = []
        for body in self._open[:_MAX_DEPTH]:
            if (body.is_loop or body.is_function) and name not in body.own_names:
                self._readers.setdefault(name, {})[body.number] = body
                later += self.later_values.get((body.number, name), [])
        return later

    def assigned(self, name: str, value: str, *, is_change: bool) -> None:
        for body in self._open[:_MAX_DEPTH]:
            body.own_names.add(name)
        readers = self._readers.get(name, {})
        for number, body in list(readers.items()) if is_change else ():
            if body.is_open == body.is_loop:
                self.later_values.setdefault((number, name), []).append(value)
            is_over = body.is_loop and not body.is_open
            if is_over or len(self.later_values.get((number, name), [])) >= _MAX_VALUES:
                del readers[number]
