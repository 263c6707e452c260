"""Follows statements in order, into the file's own functions and classes."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from typing import Any

from gpustream.deployed.python.calls import Calls
from gpustream.deployed.python.effects import in_tensorflow
from gpustream.deployed.python.survey import Definition
from gpustream.deployed.python.values import Call, Function, Raised, Unknown

_MAX_CALL_DEPTH = 12
_ANY_ERROR = {"Exception", "BaseException"}


class Statements(Calls):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.drafts, self.targets, self.called = [], [], set[ast.AST]()
        #: The functions and loops that are running.
        self._inside: list[ast.stmt] = []

    def run(self, body: Sequence[ast.stmt]) -> ast.stmt | None:
        """Gives the `return`, `break` or `continue` that left `body`, if one did."""
        return next(filter(None, map(self._statement, body)), None)

    def _statement(self, node: ast.stmt) -> ast.stmt | None:
        match node:
            case ast.Expr() if not isinstance(node.value, ast.Constant):  # a docstring is no config
                self.discarded = node.value
                self.value(node.value)
            case ast.Assign() | ast.AnnAssign() if node.value:
                value = self.value(node.value)
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self.assign(target, value)
            case ast.AugAssign():
                both = ast.copy_location(ast.BinOp(node.target, node.op, node.value), node)
                self.assign(node.target, self.value(both))
            case ast.Import() | ast.ImportFrom():
                module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    name = alias.asname or alias.name.partition(".")[0]
                    path = module + (alias.name if alias.asname else name)
                    self.scope[name] = self.attributes.get(path, Unknown(path))
                    if name == "*" and in_tensorflow(path):
                        self.star = module
            case ast.Global() | ast.Nonlocal():
                self.scope["<global>"] = (*self.scope.maps[0].get("<global>", ()), *node.names)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                for each in (*node.decorator_list, *node.args.defaults):
                    self.value(each)  # it may declare an option, or make devices
                self.scope[node.name] = Function(node, self.scope)
            case ast.ClassDef():
                self._class(node)
            case ast.Return():
                value, own = self.value(node.value), self.scope.maps[0]
                if "<result>" in own or not self.is_sure:
                    self.process.hand_on(value)
                own["<result>"] = value if self.is_sure and "<result>" not in own else Unknown()
                return node
            case ast.Break() | ast.Continue():
                return node
            case ast.Assert() if self.holds(node.test, False) is False:
                raise Raised("AssertionError", node.lineno)
            case ast.Raise():
                raise Raised(ast.unparse(getattr(node.exc, "func", node.exc) or node), node.lineno)
            case ast.If():
                around = self._inside[-1] if self._inside else node
                if (holds := self.holds(node.test, self.survey.decides(node, around))) is not None:
                    return self.run(node.body if holds else node.orelse)
                self._perhaps(node.body, node.orelse)
            case ast.Match():
                self._perhaps(*(case.body for case in node.cases))
            case ast.For() | ast.AsyncFor() | ast.While():
                return self._loop(node)
            case ast.With() | ast.AsyncWith():
                return self._with(node)
            case ast.Try():
                return self._try(node)
        return None

    def _perhaps(self, *arms: Sequence[ast.stmt]) -> None:
        for arm in arms:
            with self.perhaps():
                self.run(arm)

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While) -> ast.stmt | None:
        items, jump = None if isinstance(node, ast.While) else self.value(node.iter), None
        if not (isinstance(items, list | tuple | dict) and self.may_repeat(node, len(items))):
            if not self.survey.matters(node):
                self.assign(getattr(node, "target", None), Unknown())
                self._perhaps(node.body, node.orelse)
                return None
            # One pass stands for all, but two servers may not fit where one does.
            items = [Unknown()] * (2 if self.survey.starts_a_server(node) else 1)
            self.forget(node)
        self._inside.append(node)
        try:
            for item in list(items):
                self.assign(getattr(node, "target", None), item)
                if isinstance(jump := self.run(node.body), ast.Break | ast.Return):
                    return jump if isinstance(jump, ast.Return) else None
        finally:
            self._inside.pop()
        return self.run(node.orelse)

    def _with(self, node: ast.With | ast.AsyncWith) -> ast.stmt | None:
        was_eager, builds_a_graph = self.process.is_eager, False
        for item in node.items:
            path = getattr(self.value(item.context_expr), "path", "")
            if path.endswith(("Session()", "as_default()")) and "writer" not in path:
                self.process.is_eager, builds_a_graph = False, True
            value = Unknown(path)
            if isinstance(enter := self.attributes.get(f"{path}.__enter__"), Function):
                value = self.run_function(enter, Call([], {}, node.lineno))
            self.assign(item.optional_vars, value)
        jump = self.run(node.body)
        self.process.is_eager = was_eager if builds_a_graph else self.process.is_eager
        return jump

    def _try(self, node: ast.Try) -> ast.stmt | None:
        try:
            jump = self.run(node.body)
        except Raised as raised:
            kinds = set() if raised.kind == "SystemExit" else {raised.kind, *_ANY_ERROR}
            if not (handlers := [each for each in node.handlers if kinds & _kinds(each)]):
                raise
            # Code that names IndexError expects hosts without that GPU.
            is_expected = raised.kind == "IndexError" and raised.kind in _kinds(handlers[0])
            if raised.cause and self.process.gpu_count and not is_expected:
                self.process.fail(raised, f"catches {raised.kind} and runs on without the setting")
            jump = self.run(handlers[0].body)
        else:
            self.forget(*node.handlers)  # an import or a call may fail for reasons not known here
            jump = jump or self.run(node.orelse)
        return self.run(node.finalbody) or jump

    def _class(self, node: ast.ClassDef) -> None:
        base = getattr(self.value(node.bases[0]), "path", "") if node.bases else "object"
        outer, inherited = self.scope, self.members(base)
        own: dict[str, Any] = {"<library>": base, **inherited}
        self.scope = outer.new_child(own)
        self.run(node.body)
        self.scope, inner = outer, outer.new_child({"<base>": inherited})
        for name, value in own.items():
            if isinstance(value, Function):
                scope = inner if value.node in node.body else value.scope
                value = Function(value.node, scope, node.name)
            self.attributes[f"{node.name}.{name}"] = value
        outer[node.name] = Unknown(node.name)

    def run_function(self, function: Function, call: Call) -> Any:
        """A call with no line comes from outside, so the defaults that it gets are worth a note."""
        node, outer = function.node, self.scope
        is_deep = sum(isinstance(each, Definition) for each in self._inside) >= _MAX_CALL_DEPTH
        if is_deep or node in self._inside or not self.may_repeat(node):
            self.process.hand_on(call)
            return Unknown(f"{node.name}()")
        self.called.update([node] if self.is_sure else [])
        self._inside.append(node)
        try:
            self.scope = function.scope
            self.scope = function.scope.new_child(self._parameters(function, call))
            self.run(node.body)
            return self.scope.maps[0].get("<result>")
        finally:
            self.scope = outer
            self._inside.pop()

    def _parameters(self, function: Function, call: Call) -> dict[str, Any]:
        parameters, marks = function.node.args, function.node.decorator_list
        names = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
        defaults: dict[str, Any] = dict(zip(names[::-1], parameters.defaults[::-1], strict=False))
        defaults |= zip((p.arg for p in parameters.kwonlyargs), parameters.kw_defaults, strict=True)
        own: dict[str, Any] = {
            p.arg: Unknown(p.arg) for p in ast.walk(parameters) if isinstance(p, ast.arg)
        }
        takes_self = function.owner and names[:1] in (["self"], ["cls"])
        values = [Unknown(function.owner), *call.values] if takes_self else call.values
        given = dict(zip(names, values, strict=False)) | call.keywords
        if parameters.kwarg and call.line and not call.rest:
            own[parameters.kwarg.arg] = {k: v for k, v in given.items() if k not in own}
        for name in own:
            is_wanted = name in self.survey.wanted
            if name in given:
                own[name] = given[name]
            elif marks and name in self.options:  # as with click
                own[name] = self.default(name, self.options[name], is_wanted)
            elif defaults.get(name) and not call.rest:
                value = self.value(defaults[name])
                own[name] = value if call.line else self.default(name, value, is_wanted)
        return own


def _kinds(handler: ast.ExceptHandler) -> set[str]:
    return set(re.findall(r"[\w.]+", ast.unparse(handler.type))) if handler.type else _ANY_ERROR
