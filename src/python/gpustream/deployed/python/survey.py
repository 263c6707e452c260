"""What can be told of a module before it is followed: which of its lines bear on a setting."""

from __future__ import annotations

import ast
import re
from bisect import bisect_left
from collections import defaultdict
from typing import Any

from gpustream.deployed.python import texts
from gpustream.deployed.python.tf_config import SETTERS

Definition = ast.FunctionDef | ast.AsyncFunctionDef
_Jump = ast.Return | ast.Continue | ast.Break
_SETS = re.compile(
    r"ConfigProto|GPUOptions|tf_session_args|(gpu|graph)_options|allow_growth|device_count"
    r"|per_process_gpu_memory_fraction|visible_device_list|\w+DeviceConfiguration|\w+_placement"
    rf"|\w+_parallelism_threads|(TF|CUDA)_\w*(GPU|DEVICE)\w*|{'|'.join(SETTERS)}"
)
_OPENS = re.compile(r"\w*Session|list_local_devices|gpu_device_name|is_gpu_available")


class Survey:
    def __init__(self, tree: ast.Module, text: str) -> None:
        self.tree, self.steps, self.trusts_empty_defaults = tree, 0, True
        self.uses_tensorflow = bool(re.search(r"(import|from) +(tensorflow|keras)", text))
        self.passes_a_config = bool(re.search(r"[(,]\s*\w*(config|gpu_options) ?=", text))
        # Only TensorFlow 1 has ConfigProto outside `compat`, and only a graph has the others.
        is_old = "ConfigProto" in text and not re.search(r"\bcompat\b|tf\.config\.", text)
        builds_graph = re.search(r"\.(placeholder|Saver|global_variables_initializer)\(", text)
        self.is_eager = not is_old and not (builds_graph and "disable_" not in text)
        #: The lines on which each name is read and assigned, alone or as an attribute.
        self.reads: dict[str, set[int]] = defaultdict(set)
        self.stores: dict[str, set[int]] = defaultdict(set)
        nodes, signs = list(ast.walk(tree)), set[int]()
        for node in nodes:
            if isinstance(node, ast.Name | ast.Attribute):
                word = node.id if isinstance(node, ast.Name) else node.attr
                table = self.reads if isinstance(node.ctx, ast.Load) else self.stores
                table[word].add(node.lineno)
            elif isinstance(node, ast.keyword | ast.Constant):
                word = str(node.arg if isinstance(node, ast.keyword) else node.value)
            else:
                continue
            if _SETS.fullmatch(word) or texts.is_sign(word):
                signs.update(range(node.lineno, (node.end_lineno or 0) + 1))
        self._signs = sorted(signs)
        self.lambdas = {node: _as_function(node) for node in nodes if isinstance(node, ast.Lambda)}
        self.targets = set(re.findall(r"target ?= ?(?:\w+\.)*(\w+)", text))
        self.functions = [node for node in nodes if isinstance(node, Definition)]
        self.sets_something = bool(signs)
        self.setting_functions = list(filter(self.matters, self.functions))
        signs.update(*(self.stores[name] for name in self._read_on(signs)))
        signs.update(*(lines for name, lines in self.reads.items() if _OPENS.fullmatch(name)))
        callable_ = [node for node in nodes if isinstance(node, Definition | ast.ClassDef)]
        for _ in range(8):  # each round adds the calls of the last one's functions
            self._signs = sorted(signs)
            signs.update(*(self.reads[each.name] for each in filter(self.matters, callable_)))
        self._jumps = sorted(node.lineno for node in nodes if isinstance(node, _Jump))
        self.classes = {node.name for node in nodes if isinstance(node, ast.ClassDef)}
        for _ in range(3):
            signs.update(*(self.stores[name] for name in self._read_on(signs)))
        #: The names whose defaults are worth a note. Following the code adds those of conditions.
        self.wanted, self.wanted_lines = self._read_on(signs), signs

    def want(self, test: ast.expr) -> None:
        self.wanted.update(re.findall(r"\w+", ast.unparse(test)))

    def _read_on(self, lines: set[int]) -> set[str]:
        return {name for name, own in self.reads.items() if not own.isdisjoint(lines)}

    def matters(self, node: ast.stmt | ast.expr) -> bool:
        return _any_in(self._signs, node.lineno, node.end_lineno)

    def decides(self, node: ast.If, around: ast.stmt) -> bool:
        """Whether it has a setting, or may jump over one of the loop or function `around` it."""
        jumps = _any_in(self._jumps, node.lineno, node.end_lineno)
        first = node.lineno if isinstance(around, Definition) else around.lineno
        return self.matters(node) or (jumps and _any_in(self._signs, first, around.end_lineno))

    def starts_a_server(self, node: ast.stmt) -> bool:
        lines = sorted(self.reads["Popen"] | self.reads["system"])
        return _any_in(lines, node.lineno, node.end_lineno)

    def is_spare(self, node: Definition) -> bool:
        """Whether it is a plain function that the file never mentions."""
        return not (self.reads[node.name] or node.decorator_list or node.col_offset)


def _as_function(node: ast.Lambda) -> Any:
    function: Any = ast.copy_location(ast.parse("def f(): return").body[0], node)
    function.args, function.body = node.args, [ast.copy_location(ast.Return(node.body), node)]
    return function


def _any_in(lines: list[int], first: int, last: int | None) -> bool:
    at = bisect_left(lines, first)
    return at < len(lines) and lines[at] <= (last or 0)
