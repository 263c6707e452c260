"""Arithmetic and the built-in functions, on values that are known. Each is bounded in size."""

from __future__ import annotations

import ast
import base64
import copy
import math
import operator
import re
import textwrap
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import Any

from gpustream.deployed.python.values import MAX_ITEMS, Unknown, first_unknown, within

_MAX_CHARACTERS = 1 << 20
OPERATORS: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    **{ast.Pow: operator.pow, ast.LShift: operator.lshift, ast.RShift: operator.rshift},
    **{ast.BitOr: operator.or_, ast.USub: operator.neg, ast.Not: operator.not_},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_},
    **{ast.IsNot: operator.is_not, ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b},
}
# These only arrange the items of a list or a dict, which need not be known.
_ARRANGE: Any = (len, list, tuple, dict, enumerate, zip, reversed)
_SHALLOW = (*_ARRANGE, copy.copy, operator.add, operator.getitem, operator.is_, operator.is_not)
_NUMERIC: Any = (int, float, str, bool, abs, min, max, sum, sorted, any, all)
FUNCTIONS: dict[str, Any] = {
    **{each.__name__: each for each in (*_ARRANGE, *_NUMERIC)},
    **{"math.floor": math.floor, "math.ceil": math.ceil, "textwrap.dedent": textwrap.dedent},
    **{"bytes.fromhex": bytes.fromhex, "base64.b64decode": base64.b64decode},
    **{"copy.copy": copy.copy, "copy.deepcopy": copy.deepcopy},
    "round": lambda number, digits=None: round(number, digits and max(digits, -40)),
    "range": lambda *given: range(*given)[: MAX_ITEMS + 1],
    "bytes": lambda given, *more: bytes(given[:], *more),
}
CHANGERS = re.compile(r"append|extend|insert|update|pop|remove|clear|setdefault|__setitem__")
METHODS = re.compile(
    r"format|join|[lr]?strip|lower|upper|replace|split|(starts|ends)with|isdigit|(en|de)code"
    rf"|get|items|keys|values|copy|{CHANGERS.pattern}"
)
_WIDE_OR_NESTED = re.compile(r"%[-+ #0.]*(\d{4}|\*)|\{[^{}]*(:[^{}]*(\d{4}|\{)|\.\D)")


def compute(function: Any, values: list[Any], keywords: dict[str, Any]) -> Any:
    """What the call gives, or an Unknown if an operand is not known or Python would raise."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    needed: list[Any] = [values, keywords]
    if isinstance(owner, list | dict) or function in _SHALLOW:
        keys = values[: name != "append"] if isinstance(owner, list | dict) else values
        needed = [each for each in keys if not isinstance(each, list | tuple | dict)]
    if unknown := first_unknown(needed):
        return Unknown(f"({unknown.path})"[:200])
    try:
        if _is_too_costly(name, [owner, *values] if isinstance(owner, str) else values, needed):
            return Unknown()
        result = function(*values, **keywords)
        if isinstance(result, Iterator | KeysView | ValuesView | ItemsView | range):
            result = list(result)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return Unknown()
    is_long = any(isinstance(v, list | tuple) and len(v) > MAX_ITEMS for v in (result, owner))
    return Unknown() if is_long or (isinstance(result, int) and abs(result) >> 128) else result


def _is_too_costly(name: str, values: list[Any], needed: list[Any]) -> bool:
    numbers = [abs(each) for each in values if isinstance(each, int)]
    sizes = [len(each) for each in values if isinstance(each, str | bytes | list | tuple)]
    characters = sum(len(each) + 1 for each in within(needed) if isinstance(each, str | bytes))
    if name in ("pow", "lshift"):
        return bool(values[1] > 128)
    if name == "mul" and numbers and sizes:
        return numbers[0] * sizes[0] > MAX_ITEMS
    if name in ("mod", "format", "replace", "join") and isinstance(values[0], str | bytes):
        is_wide = _WIDE_OR_NESTED.search(str(values[0]).replace("{{", "").replace("}}", ""))
        return bool(is_wide) or sizes[0] * characters > 16 * _MAX_CHARACTERS
    return characters > _MAX_CHARACTERS
