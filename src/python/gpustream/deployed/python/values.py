"""What a name can hold, besides numbers, text, None, lists and dicts."""

from __future__ import annotations

import ast
from collections import ChainMap
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpustream._util.unreadable import Unreadable
from gpustream._util.wording import excerpt

MAX_ITEMS = 4096


@dataclass(frozen=True)
class Unknown:
    """`path` says how the code got it, as `tensorflow.keras.Sequential().fit` does."""

    path: str = ""

    def refusal(self, subject: str, line: int) -> Unreadable:
        name = ".".join(self.path.strip("(.").split(".")[-2:]).rstrip("()")
        source = f" (it comes from {excerpt(name)})" if name else ""
        cause = f"{excerpt(subject, 120)} is not known without running the code{source}"
        return Unreadable("not-known", cause, line)


@dataclass(frozen=True, eq=False)
class Function:
    node: ast.FunctionDef | ast.AsyncFunctionDef
    scope: ChainMap[str, Any] = field(repr=False)
    owner: str = ""  # for a method, the path of its class or instance
    given: Call | None = None  # the arguments that a thread or a process starts it with


class Call(NamedTuple):
    values: list[Any]
    keywords: dict[str, Any]
    line: int
    rest: Unknown | None = None  # what `*` or `**` unpacks, if that is not known

    def named(self, *names: str) -> list[Any]:
        """The values of these parameters, with None for those not given."""
        given = dict(zip(names, self.values, strict=False)) | self.keywords
        return [given.get(name, self.rest) for name in names]


class Raised(Exception):
    """The code raises. With a `cause`, TensorFlow does or a GPU that it names is missing."""

    def __init__(self, kind: str, line: int, cause: str = "") -> None:
        self.kind, self.line, self.cause = kind, line, cause


def within(value: Any) -> list[Any]:
    """`value` and all that it holds. A list that holds itself, or too much, ends in an Unknown."""
    found = [value]
    for each in found:
        if len(found) > 4 * MAX_ITEMS:
            return [*found, Unknown()]
        if isinstance(each, dict | list | tuple):
            found += each.values() if isinstance(each, dict) else each
    return found


def first_unknown(value: Any) -> Unknown | None:
    found = next((each for each in within(value) if isinstance(each, Unknown | Function)), None)
    return Unknown() if isinstance(found, Function) else found
