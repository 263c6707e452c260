"""The value of an expression, as far as constants and declared defaults give it."""

from __future__ import annotations

import ast
import operator
import re
from abc import ABC, abstractmethod
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from gpustream._util.unreadable import Unreadable
from gpustream._util.wording import excerpt
from gpustream.deployed.python import constants, effects, messages
from gpustream.deployed.python.process import Process
from gpustream.deployed.python.survey import Survey
from gpustream.deployed.python.texts import Texts
from gpustream.deployed.python.tf_config import Physical
from gpustream.deployed.python.values import (
    MAX_ITEMS,
    Call,
    Function,
    Raised,
    Unknown,
    first_unknown,
)

_MAX_STEPS = 2_000_000
_HOLDS_OPTIONS = re.compile(r"(parse_(known_)?args\(\)(\[\])?|\bFLAGS|^(args|opts?))$")


class Expressions(ABC):
    """`given_choices` says which way unknown conditions go, by their text. Others are true."""

    def __init__(self, process: Process, survey: Survey, given_choices: Mapping[str, bool]) -> None:
        self.process, self.survey, self.given_choices = process, survey, given_choices
        self.choices, self.texts, self.environ = dict[str, bool](), Texts(), dict[str, Any]()
        self.scope: ChainMap[str, Any] = ChainMap({"__name__": "__main__"})
        #: What is stored in classes and in unknown objects, by path.
        self.attributes: dict[str, Any] = {"os.environ": self.environ}
        #: The defaults of the command line, and the defaults that a setting may rest on.
        self.options, self.defaults = dict[str, Any](), dict[str, Any]()
        self.session_arguments: dict[int, tuple[Any, int]] = {}  # RLlib's, by identity
        self.star = ""  # the module of TensorFlow whose names were all imported
        self.is_sure, self._passes = True, Counter[ast.AST]()
        self.wants_more_gpus = self.has_empty_default = False

    @abstractmethod
    def call(self, node: ast.Call) -> Any: ...
    @abstractmethod
    def assign(self, target: ast.expr, value: Any) -> None: ...
    @abstractmethod
    def run_function(self, function: Function, call: Call) -> Any: ...

    def value(self, node: ast.expr | None) -> Any:
        self.survey.steps += 1
        if self.survey.steps > _MAX_STEPS:
            raise Unreadable("too-many-steps", f"this code takes more than {_MAX_STEPS:,} steps")
        match node:
            case None:
                return None
            case ast.Constant(value=constant):
                self.texts.add(constant, node.lineno, node.end_lineno or 0)
                return constant
            case ast.Name(id=name):
                module = self.star if name[0].isupper() else ""
                return self.scope.get(name, Unknown(module + name))
            case ast.Attribute():
                return self.attribute(self.value(node.value), node.attr)
            case ast.Subscript():
                return self._item(self.value(node.value), self.value(node.slice), node.lineno)
            case ast.Slice():
                return self._operate(slice, [node.lower, node.upper, node.step], node)
            case ast.Call():
                return self.call(node)
            case ast.List() | ast.Tuple():
                items, rest = self.unpacked(node.elts)
                return rest or (items if isinstance(node, ast.List) else tuple(items))
            case ast.Dict():
                keys = [self.value(key) if key else ... for key in node.keys]
                made, rest = self.entries(keys, node.values)
                return rest or made
            case ast.BinOp(op=op, left=a, right=b) | ast.Compare(ops=[op], left=a, comparators=[b]):
                return self._operate(constants.OPERATORS.get(type(op)), [a, b], node)
            case ast.Compare(left=a, ops=[op, *ops], comparators=[b, *others]):
                both = [ast.Compare(a, [op], [b]), ast.Compare(b, ops, others)]
                return self.value(ast.BoolOp(ast.And(), [ast.copy_location(n, node) for n in both]))
            case ast.UnaryOp():
                return self._operate(constants.OPERATORS.get(type(node.op)), [node.operand], node)
            case ast.BoolOp():
                for value in map(self.value, node.values):
                    if isinstance(value, Unknown) or bool(value) == isinstance(node.op, ast.Or):
                        break
                return value
            case ast.IfExp():
                if (holds := self.holds(node.test, self.survey.matters(node))) is not None:
                    return self.value(node.body if holds else node.orelse)
            case ast.Lambda():
                return Function(self.survey.lambdas[node], self.scope)
            case ast.JoinedStr():
                return self._f_string(node)
            case ast.NamedExpr():
                self.assign(node.target, value := self.value(node.value))
                return value
            case ast.ListComp(generators=[loop]) | ast.GeneratorExp(generators=[loop]):
                return self._comprehension(node, loop)
            case ast.Await():
                return self.value(node.value)
            case _ if hasattr(node, "generators"):
                self.value(node.generators[0].iter)
        with self.perhaps():
            inner = (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
            self.process.hand_on(list(map(self.value, inner)))
        return Unknown()

    @contextmanager
    def perhaps(self) -> Iterator[None]:
        """Follow code that may not run, or may run many times. What it assigns is not known."""
        was_sure, self.is_sure = self.is_sure, False
        with suppress(Raised):
            yield
        self.is_sure = was_sure

    def holds(self, test: ast.expr, must_choose: bool) -> bool | None:
        """Whether a condition is true. If that is not known, it is None or one of the choices."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return None if (inner := self.holds(test.operand, must_choose)) is None else not inner
        if isinstance(test, ast.BoolOp) and must_choose and self.is_sure:
            combine = any if isinstance(test.op, ast.Or) else all
            return combine(self.holds(each, must_choose) for each in test.values)
        if must_choose:
            self.survey.want(test)
        if not isinstance(value := self.value(test), Unknown):
            return bool(value)
        if not (must_choose and self.is_sure):
            return None
        text = ast.unparse(test)
        return self.choices.setdefault(text, self.given_choices.get(text, True))

    def may_repeat(self, node: ast.stmt | ast.expr, times: int = 1) -> bool:
        """Whether a loop or a function is worth following so many more times."""
        is_first = times == 1 and not self._passes[node]
        self._passes[node] += times * ((node.end_lineno or 0) - node.lineno + 1)
        return is_first or self._passes[node] <= (4000 if self.survey.matters(node) else 200)

    def default(self, name: str, value: Any, matters: bool) -> Any:
        """`value` as the declared default of `name`."""
        self.has_empty_default |= not value
        if not (value or self.survey.trusts_empty_defaults):
            return Unknown(name)
        if matters and not first_unknown(value):
            self.defaults[excerpt(name)] = value
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, messages.Message):
            return owner.field(name)
        if not isinstance(owner, Unknown):
            is_known = isinstance(owner, Physical) and name in ("device_type", "name")
            return getattr(owner, name) if is_known else Unknown()
        if (path := f"{owner.path}.{name}") in self.attributes:
            found = self.attributes[path]
            marks = found.node.decorator_list if isinstance(found, Function) else []
            if any(ast.unparse(mark).endswith("property") for mark in marks):
                return self.run_function(found, Call([], {}, found.node.lineno))
            return found
        if name in self.options and _HOLDS_OPTIONS.search(owner.path):
            return self.default(name, self.options[name], name in self.survey.wanted)
        is_version = effects.in_tensorflow(path) == "__version__" and self.process.is_eager
        return "2.21.0" if is_version else messages.enum_number(path)

    def _item(self, owner: Any, key: Any, line: int) -> Any:
        if isinstance(owner, Unknown) and isinstance(key, str):
            self.survey.wanted.update([key] if line in self.survey.wanted_lines else [])
            return self.attribute(owner, key)
        if isinstance(owner, Unknown):
            return Unknown(f"{owner.path}[]")
        is_listing = isinstance(owner, list) and self.process.counts_gpus
        if is_listing and all(isinstance(each, Physical) for each in owner):
            if isinstance(key, slice) and isinstance(key.start, int):
                self.wants_more_gpus |= key.start >= len(owner)
            if isinstance(key, int) and not -len(owner) <= key < len(owner):
                raise Raised("IndexError", line, f"there is no device [{key}]")
        return constants.compute(operator.getitem, [owner, key], {})

    def _operate(self, function: Any, nodes: list[Any], node: ast.expr) -> Any:
        values = [self.value(each) for each in nodes]
        if any(each is self.environ for each in values):  # it holds only what the code has set
            return Unknown()
        return self.texts.derive(values, constants.compute(function, values, {}), node.lineno)

    def unpacked(self, nodes: list[ast.expr]) -> tuple[list[Any], Unknown | None]:
        """The items of a list or a call with each `*` spread, up to one that is not known."""
        items: list[Any] = []
        for node in nodes:
            spread = self.value(node.value) if isinstance(node, ast.Starred) else [self.value(node)]
            if not isinstance(spread, list | tuple) or len(items) > MAX_ITEMS:
                return items, Unknown()
            items += spread
        return items, None

    def entries(self, keys: list[Any], nodes: list[ast.expr]) -> tuple[Any, Unknown | None]:
        """Those of a dict or a call, and any `**` that is not known. Its key is an ellipsis."""
        made, rest = {}, None
        for key, node in zip(keys, nodes, strict=True):
            value = self.value(node)
            if key == "tf_session_args":
                self.session_arguments[id(value)] = (value, node.lineno)
            if isinstance(key, str | int):
                made[key] = value
            elif key is ... and isinstance(value, dict):
                made |= value
            else:
                rest = value if isinstance(value, Unknown) else Unknown()
        return made, rest

    def _f_string(self, node: ast.JoinedStr) -> Any:
        template, values = "", []
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                conversion = f"!{chr(part.conversion)}" if part.conversion > 0 else ""
                template += f"{{{conversion}:{self.value(part.format_spec) or ''}}}"
                values.append(self.value(part.value))
            elif isinstance(part, ast.Constant):
                template += str(part.value).replace("{", "{{").replace("}", "}}")
        self.texts.add(template, node.lineno, node.end_lineno or 0)
        text = constants.compute(template.format, values, {})
        return self.texts.derive([template, values], text, node.lineno)

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp, loop: ast.comprehension) -> Any:
        items, made, outer = self.value(loop.iter), [], self.scope
        is_known = isinstance(items, list | tuple | dict) and self.may_repeat(node, len(items))
        self.scope = outer.new_child()
        try:
            for item in list(items) if is_known else [Unknown()]:
                self.assign(loop.target, item)
                tests = [self.holds(test, False) for test in loop.ifs]
                is_known &= None not in tests
                made += [] if False in tests else [self.value(node.elt)]
        finally:
            self.scope = outer
        return made if is_known else Unknown()
