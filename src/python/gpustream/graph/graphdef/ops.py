"""What an op takes and gives, and which device types have a kernel for it.

scripts/generate_op_table.py writes op_table.txt. Its first line is the TensorFlow version. Each
other line is an op's name and a JSON object, which is parsed only if a graph has the op:

    in        [argument, ...]
    out       {name: argument, ...}
    kernels   [[device type, priority, {attribute: allowed values}], ...]
    defaults  {attribute: values}
    stateful  true, if running the op is more than computing its outputs

An argument is `[&][COUNT*]TYPE`: & marks a reference, COUNT names an attribute, and TYPE is a
dtype's number or names an attribute that holds one dtype or a list of them.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from gpustream.graph.errors import GraphError
from gpustream.graph.graphdef import dtypes
from gpustream.graph.graphdef.schema import Proto

TABLE_PATH = Path(__file__).with_name("op_table.txt")
LABEL_ATTR = "_kernel"
CALL_OPS = ("PartitionedCall", "StatefulPartitionedCall")
VARIABLE_OPS = ("Variable", "VariableV2", "AutoReloadVariable", "VarHandleOp")
PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
DEVICE_TYPES = ("GPU", "CPU")  # in order of preference, where priorities are equal

_MAX_PORTS = 1 << 20

Attrs = dict[str, list[Any]]
Priorities = dict[str, int]  # by device type, for the types that have a kernel


@dataclass(frozen=True, eq=False)
class Signature:
    """An op with its attributes filled in. Types are None where they cannot be known."""

    op: str
    kernels: Priorities
    input_types: tuple[int, ...] | None = None
    output_types: tuple[int, ...] | None = None
    first_ports: dict[str, int] = field(default_factory=dict)  # by the name of the output
    attrs: Attrs = field(default_factory=dict)
    missing_attrs: tuple[str, ...] = ()
    known: bool = True
    stateful: bool = False

    def input_type(self, index: int) -> int:
        return _type_at(self.input_types, index)

    def output_type(self, port: int) -> int:
        return _type_at(self.output_types, port)


def _type_at(types: tuple[int, ...] | None, index: int) -> int:
    return types[index] if types and index < len(types) else dtypes.UNKNOWN


class OpDef:
    """One line of the table, or a function of the graph."""

    def __init__(self, name: str, entry: dict[str, Any]) -> None:
        self.name = name
        self._inputs: list[str] = entry.get("in", [])
        self._outputs: dict[str, str] = entry.get("out", {})
        self._kernels: list[tuple[str, int, Attrs]] = entry.get("kernels", [])
        self._defaults: Attrs = entry.get("defaults", {})
        self._stateful: bool = entry.get("stateful", False)
        arguments = [*self._inputs, *self._outputs.values()]
        words = {word for argument in arguments for word in argument.lstrip("&").split("*")}
        words.update(attr for _, _, allowed in self._kernels for attr in allowed)
        self.attrs = sorted(word for word in words if not word.isdecimal())

    def signature(self, given: Attrs) -> Signature:
        attrs = self._defaults | given
        missing = tuple(name for name in self.attrs if name not in attrs and name != LABEL_ATTR)
        inputs = [_types(argument, attrs) for argument in self._inputs]
        outputs = [_types(argument, attrs) for argument in self._outputs.values()]
        first_ports, port = {}, 0
        for name, types in zip(self._outputs, outputs, strict=True):
            first_ports[name] = port
            port += len(types or ())
        kernels = {}
        for device_type in DEVICE_TYPES:
            found = self._priorities(device_type, attrs) or self._priorities("DEFAULT", attrs)
            if found:
                kernels[device_type] = max(found)
        ports = (_joined(inputs), _joined(outputs), first_ports)
        return Signature(self.name, kernels, *ports, attrs, missing, stateful=self._stateful)

    def unsupported_attrs(self, device_type: str, attrs: Attrs) -> list[str]:
        """The attributes that the nearest kernel rejects. Empty if the type has no kernels."""
        rejections = (
            _rejected(allowed, attrs)
            for kernel_type, _, allowed in self._kernels
            if kernel_type in (device_type, "DEFAULT")
        )
        return min(rejections, key=len, default=[])

    def _priorities(self, device_type: str, attrs: Attrs) -> list[int]:
        return [
            priority
            for kernel_type, priority, allowed in self._kernels
            if kernel_type == device_type and not _rejected(allowed, attrs)
        ]


def _rejected(allowed: Attrs, attrs: Attrs) -> list[str]:
    allowed, attrs = {LABEL_ATTR: [""]} | allowed, {LABEL_ATTR: [""]} | attrs
    return [name for name in allowed if any(v not in allowed[name] for v in attrs.get(name, ()))]


def _types(argument: str, attrs: Attrs) -> list[int] | None:
    count_attr, _, type_attr = argument.lstrip("&").rpartition("*")
    types = [int(type_attr)] if type_attr.isdecimal() else attrs.get(type_attr)
    counts = attrs.get(count_attr, []) if count_attr else [1]
    if types is None or len(counts) != 1 or not all(type(v) is int for v in (*types, *counts)):
        return None
    if counts[0] * len(types) > _MAX_PORTS or counts[0] < 0:
        return None
    return [dtype + dtypes.REFERENCE * argument.startswith("&") for dtype in types] * counts[0]


def _joined(arguments: list[list[int] | None]) -> tuple[int, ...] | None:
    if None in arguments:
        return None
    return tuple(dtype for types in arguments for dtype in types or ())


def attr_values(value: Proto) -> list[Any]:
    """The dtypes, integers, booleans or strings that an AttrValue holds, one or many."""
    kind = value.WhichOneof("value")
    if kind == "list":
        found = [*value.list.type, *value.list.i, *value.list.b, *value.list.s]
    else:
        found = [getattr(value, kind)] if kind in ("type", "i", "b", "s") else []
    return [v.decode(errors="replace") if isinstance(v, bytes) else v for v in found]


def describe(op_def: Proto) -> dict[str, Any]:
    """The arguments of TensorFlow's OpDef in the table's form."""

    def spelt(arg: Proto) -> str:
        count = f"{arg.number_attr}*" if arg.number_attr else ""
        return (
            f"{'&' if arg.is_ref else ''}{count}{arg.type_attr or arg.type_list_attr or arg.type}"
        )

    return {
        "in": [spelt(arg) for arg in op_def.input_arg],
        "out": {arg.name: spelt(arg) for arg in op_def.output_arg},
        "stateful": op_def.is_stateful,
    }


@cache
def _table() -> tuple[str, dict[str, str]]:
    stamp, *lines = TABLE_PATH.read_text(encoding="ascii").splitlines()
    return stamp.split()[1], dict(line.split(" ", 1) for line in lines)


def tensorflow_version() -> str:
    """The version that the table was generated from."""
    return _table()[0]


class OpRegistry:
    """TensorFlow's ops together with the functions of one graph."""

    def __init__(self, graph: Proto) -> None:
        self.functions = {function.signature.name: function for function in graph.library.function}
        self._op_defs: dict[str, OpDef | None] = {}
        self._signatures: dict[tuple[object, ...], Signature] = {}

    def find(self, op: str) -> OpDef | None:
        if op not in self._op_defs:
            if line := _table()[1].get(op):
                self._op_defs[op] = OpDef(op, json.loads(line))
            elif op in self.functions:
                anywhere: dict[str, Any] = {"kernels": [("DEFAULT", 0, {})]}
                self._op_defs[op] = OpDef(op, describe(self.functions[op].signature) | anywhere)
            else:
                self._op_defs[op] = None
        return self._op_defs[op]

    def signature(self, node_def: Proto) -> Signature:
        """Nodes share one Signature if they have the same op and the same deciding attributes."""
        op, attr = node_def.op, node_def.attr
        op_def = self.find(op)
        names = [name for name in op_def.attrs if name in attr] if op_def else []
        key = (op, *names, *[attr[name].SerializeToString() for name in names])
        if key not in self._signatures:
            self._signatures[key] = (
                op_def.signature({name: attr_values(attr[name]) for name in names})
                if op_def
                else Signature(op, dict.fromkeys(DEVICE_TYPES, 0), known=False)
            )
        return self._signatures[key]

    def function_for(self, caller: str, name: str) -> Proto:
        if name not in self.functions:
            raise GraphError(
                "missing-function",
                f"node {caller!r} calls {name!r}, which is not in the graph",
                node=caller,
            )
        return self.functions[name]

    def typed(self, op: str, types: list[int]) -> Signature:
        """The signature of an op that passes on tensors of the given types, such as Enter."""
        key = (op, None, *types)
        if key not in self._signatures:
            op_def = self.find(op)
            assert op_def is not None
            self._signatures[key] = op_def.signature({"T": types, "dtype": types, "N": [2]})
        return self._signatures[key]
