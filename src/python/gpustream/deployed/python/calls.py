"""Calls and assignments: all that can change a config, a variable, a list or a dict."""

from __future__ import annotations

import ast
import re
from dataclasses import replace
from typing import Any

from gpustream.deployed.python import constants, effects, messages
from gpustream.deployed.python.expressions import Expressions
from gpustream.deployed.python.messages import CONFIG, OPTIONS, Message
from gpustream.deployed.python.tf_config import Physical
from gpustream.deployed.python.values import Call, Function, Raised, Unknown, within

_ONLY_LOOKS = re.compile(r"(.*\.)?(p?print|repr|type|isinstance|info|debug|warn(ing)?|error|log)")
_DECLARES_OPTION = re.compile(r".*\b(add_argument|add_option|option|DEFINE_\w+)")
_CALLS_MAIN = re.compile(r".*\b(app\.run|Fire|typer\.run)")
_CHANGES_MESSAGE = re.compile(r"(Copy|Merge|Parse)From(String)?|Clear")
_PARSES = re.compile(r".*(text|json)_format\.(Parse|Merge|ParseDict)")
_POOL, _ENTRY = "tensorflow.ThreadPoolOptionProto", f"{OPTIONS}.Experimental.VirtualDevices"
_STARTS_PROCESS = re.compile(r"subprocess\.[\w().]+|os\.(system|popen|(exec|spawn)v\w*)")


class Calls(Expressions):
    drafts: list[Message]
    targets: list[Function]  # of threads and processes
    discarded: ast.expr | None = None  # the call that is a statement by itself

    def call(self, node: ast.Call) -> Any:
        owner, method = Unknown(), ""
        if isinstance(node.func, ast.Attribute):
            owner, method = self.value(node.func.value), node.func.attr
        function = self.attribute(owner, method) if method else self.value(node.func)
        values, rest = self.unpacked(node.args)
        names, given = [k.arg or ... for k in node.keywords], [k.value for k in node.keywords]
        keywords, more = self.entries(names, given)
        call = Call(values, {str(k): v for k, v in keywords.items()}, node.lineno, rest or more)
        if isinstance(node.func, ast.Attribute) and not isinstance(owner, Unknown):
            return self._call_method(node.func.value, owner, method, call)
        path = function.path if isinstance(function, Unknown) else ""
        if path in self.survey.classes or path.endswith("Namespace"):
            return self.instance(path, call)
        if isinstance(function := self.attributes.get(f"{path}.__call__", function), Function):
            return self.run_function(function, function.given or call)
        if path.startswith("super()") and (inherited := self.scope.get("<base>", {}).get(method)):
            instance = getattr(self.scope.get("self"), "path", "")
            if isinstance(inherited, Function):
                return self.run_function(replace(inherited, owner=instance), call)
        return self._call_library(path, call, node)

    def members(self, owner: str) -> dict[str, Any]:
        paths = (path for path in self.attributes if path.rpartition(".")[0] == owner)
        return {path.rpartition(".")[2]: self.attributes[path] for path in paths}

    def instance(self, kind: str, call: Call) -> Unknown:
        """Its members are stored under a path of its own, such as `Model#12`."""
        path, members = f"{kind}#{len(self.attributes)}", self.members(kind)
        if not isinstance(start := members.get("__init__"), Function):  # as with a dataclass
            members = ({} if call.values or call.rest else members) | call.keywords
            self.process.hand_on(call)
            start = members.get("__post_init__")
        for name, value in members.items():
            is_method = isinstance(value, Function)
            self.attributes[f"{path}.{name}"] = replace(value, owner=path) if is_method else value
        if "keras" in (base := members.get("<library>", "")):
            self.process.call(base, Call([], {}, call.line), self.is_sure)
        if isinstance(start, Function):
            self.run_function(replace(start, owner=path), call)
        return Unknown(path)

    def _call_method(self, node: ast.expr, owner: Any, name: str, call: Call) -> Any:
        if isinstance(owner, Message) and _CHANGES_MESSAGE.fullmatch(name):
            self.process.receive(call)
            return owner.call(name, call if self.is_sure else Call([], {}, call.line, Unknown()))
        if isinstance(owner, list) and name == "add":  # only protobuf's lists have that
            kind = _POOL if "thread_pool" in ast.unparse(node) else _ENTRY
            owner.append(Message(kind, call.line).call("", call))
            return owner[-1]
        if owner is self.environ:
            return self._call_environ(node, name, call)
        self.process.hand_on(owner if name.startswith("Serialize") else None)
        is_change = isinstance(owner, list | dict) and constants.CHANGERS.fullmatch(name)
        may_not_run = is_change and not self.is_sure and name != "__setitem__"
        result = Unknown()
        if constants.METHODS.fullmatch(name) and not (call.rest or may_not_run):
            result = constants.compute(getattr(owner, name, None), call.values, call.keywords)
        if is_change and isinstance(result, Unknown):
            self._forget_content(node, owner, call)
        if isinstance(owner, str):
            self.texts.derive([owner, call], result, call.line)
        return result

    def _call_environ(self, node: ast.expr, name: str, call: Call) -> Any:
        (key, value), before = call.named("key", "default"), dict(self.environ)
        if name == "get" and str(key) not in before:
            return self.default(str(key), value, node.lineno in self.survey.wanted_lines)
        result = constants.compute(getattr(self.environ, name, None), call.values, call.keywords)
        for variable in before.keys() - self.environ.keys():
            self.process.env.pop(variable, None)
        for variable, value in self.environ.items():
            if variable not in before or value != before[variable]:
                self.process.set_variable(str(variable), value, call.line)
        return result

    def _forget_content(self, node: ast.expr, container: Any, call: Call) -> None:
        self.process.hand_on([container, call])
        if isinstance(container, dict):
            container.update(dict.fromkeys(container, Unknown()))
        else:
            container[:] = [Unknown()]
        if isinstance(node, ast.Name):
            self.scope[node.id] = Unknown(node.id)

    def _call_library(self, path: str, call: Call, node: ast.Call) -> Any:
        owner, _, last = path.rpartition(".")
        first, second, third, *_ = *call.values, None, None, None
        if descriptor := messages.message_type(owner if last == "FromString" else path):
            self.process.receive(call)
            self.drafts.append(made := Message(descriptor.full_name, call.line).call("", call))
            made.lines |= {each.arg: each.lineno for each in node.keywords if each.arg}
            return made
        if _PARSES.fullmatch(path) and isinstance(second, Message):
            self.texts.written.pop(str(first), None)
            text = first.decode(errors="replace") if isinstance(first, bytes) else first
            return second.call(last, Call([text], {}, call.line))
        if path in constants.FUNCTIONS and not call.rest:
            result = constants.compute(constants.FUNCTIONS[path], call.values, call.keywords)
            return self.texts.derive(call.values, result, call.line) if last == "dedent" else result
        if path in ("os.getenv", "os.putenv"):
            return self._call_environ(node, "get" if last == "getenv" else "__setitem__", call)
        if path == "vars" or (path == "getattr" and isinstance(second, str)):
            return first if path == "vars" else self.attribute(first, str(second))
        if path == "setattr":
            return self._set_attribute(first, second, third, call.line)
        if path in ("sys.exit", "exit", "quit", "os._exit"):
            raise Raised("SystemExit", call.line)
        if re.fullmatch(r"(hvd|horovod[\w.]+)\.local_rank", path):
            return self.default("local_rank()", 0, self.survey.matters(node))
        if path == "map" and isinstance(first, Function) and isinstance(second, list):
            return [self.run_function(first, Call([each], {}, call.line)) for each in second[:]]
        if isinstance(target := call.keywords.get("target"), Function):
            path = self._keep_target(target, path, call)
        if _CALLS_MAIN.fullmatch(path):
            if isinstance(main := call.named("main")[0] or self.scope.get("main"), Function):
                return self.run_function(main, Call([], {}, 0))
        elif _DECLARES_OPTION.fullmatch(path):
            self._declare_option(call, is_flag="DEFINE_" in path)
        elif last == "set_defaults":
            self.options |= call.keywords
        elif last in ("parse_args", "parse_known_args") and isinstance(first, list) and first:
            self.options.clear()
        elif _STARTS_PROCESS.fullmatch(path):
            self.texts.start(last, call, call.keywords.get("env", self.environ))
        elif _ONLY_LOOKS.fullmatch(path):
            return Unknown()
        elif not effects.in_tensorflow(path):
            self._lend(path, call, node)
        return self.process.call(path, call, self.is_sure)

    def _keep_target(self, target: Function, path: str, call: Call) -> str:
        """A thread runs it here once it is started. A process is followed in a run of its own."""
        given = Call(call.keywords.get("args", []), call.keywords.get("kwargs", {}), call.line)
        if not (isinstance(given.values, list | tuple) and isinstance(given.keywords, dict)):
            given = Call([], {}, call.line, Unknown())
        self.targets.append(replace(target, given=given))
        if path.endswith("Thread"):
            path += f"#{len(self.targets)}"
            self.attributes[f"{path}().start"] = self.targets[-1]
        return path

    def _lend(self, path: str, call: Call, node: ast.Call) -> None:
        """Code in another file may change what it gets, or call a function that changes globals."""
        for given, value in zip(node.args, call.values, strict=False):
            if isinstance(value, Message):
                self.process.lent[id(value)] = (value, Unknown(path))
            elif node is self.discarded and isinstance(value, list | dict):
                is_ours = value is self.environ or any(isinstance(v, Physical) for v in value)
                if not is_ours:
                    self._forget_content(given, value, call)
        for function in (each for each in within(call) if isinstance(each, Function)):
            if any(isinstance(each, ast.Global) for each in function.node.body):
                self.forget(function.node)

    def forget(self, *nodes: Any) -> None:
        """The numbers and strings that these nodes assign are no longer known."""
        for name, value in list(self.scope.items()) if nodes else ():
            lines = self.survey.stores.get(name, ()) if isinstance(value, int | float | str) else ()
            if any(node.lineno <= line <= node.end_lineno for node in nodes for line in lines):
                self.scope[name] = Unknown(name)

    def _declare_option(self, call: Call, is_flag: bool) -> None:
        names, given = [each for each in call.values if isinstance(each, str)], call.keywords
        switch = {"store_true": False, "store_false": True}.get(str(given.get("action")), Unknown())
        value = call.values[1] if is_flag and call.values[1:] else given.get("default", switch)
        if isinstance(kind := given.get("type"), Unknown) and isinstance(value, str):
            value = constants.compute(constants.FUNCTIONS.get(kind.path), [value], {})
        long = [each for each in names if each.startswith("--") and not is_flag]
        for flag in (long or names)[:1]:
            name = str(given.get("dest", flag)).lstrip("-").replace("-", "_")
            is_open = given.get("required") or self.options.get(name, value) != value
            self.options[name] = Unknown(name) if is_open or value == Unknown() else value

    def assign(self, target: ast.expr | None, value: Any) -> None:
        if not (self.is_sure or isinstance(value, Unknown | Function)):
            self.process.hand_on(value)
            value = Unknown()
        match target:
            case ast.Name(id=name):
                tables = self.scope.maps
                if name in tables[0].get("<global>", ()):
                    tables = [each for each in tables[1:] if name in each] or tables[-1:]
                if not self.is_sure:
                    self.process.hand_on(tables[0].get(name))
                tables[0][name] = Unknown(name) if value == Unknown() else value
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                if not isinstance(value, list | tuple) or len(value) != len(targets):
                    value = [Unknown(f"{getattr(value, 'path', '')}[]")] * len(targets)
                for each, item in zip(targets, value, strict=True):
                    self.assign(each.value if isinstance(each, ast.Starred) else each, item)
            case ast.Attribute():
                self._set_attribute(self.value(target.value), target.attr, value, target.lineno)
            case ast.Subscript():
                owner, key = self.value(target.value), self.value(target.slice)
                if isinstance(owner, list | dict):
                    call = Call([key, value], {}, target.lineno)
                    self._call_method(target.value, owner, "__setitem__", call)
                self._set_attribute(owner, key, value, target.lineno)

    def _set_attribute(self, owner: Any, name: Any, value: Any, line: int) -> None:
        path = owner.path if isinstance(owner, Unknown) else ""
        if re.search(r"\.(gpu_options|tf_session_args)\b", path):
            # The config is made elsewhere, so only what the code sets here is known.
            self.process.hand_on(made := Message(CONFIG, line).call("", Call([], {}, line, owner)))
            if path.endswith("gpu_options"):
                owner = self.attributes[path] = made.field("gpu_options")
        if isinstance(owner, Message) and isinstance(name, str):
            owner.store(name, value, line)
        elif isinstance(owner, Message):
            owner.layers.append(Unknown())
        elif name == "tf_session_args":
            self.session_arguments[id(value)] = (value, line)
        elif path and isinstance(name, str):
            self.attributes[f"{path}.{name}"] = value
        if path.partition("#")[0] not in self.survey.classes:  # or its methods show what it is for
            self.process.hand_on(value)
