"""Placing the functions that a run calls, which TensorFlow does only when it first runs them.

Grappler inlines the calls that it can and places the result softly, whatever the config says. If
that fails, it leaves them all. A call that is left places its function by itself, as the config
says, once Grappler has simplified the body; the calls within it then go the same way.

Every branch is taken to run. Of Grappler's other rewrites, only those in simplifying.py are
modelled. tests/graph/model_generator.py records TensorFlow's verdicts to compare with.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from gpustream.device_name import DeviceName
from gpustream.graph.functions.inlining import Inlining, Optimizer, is_compiled, is_set
from gpustream.graph.functions.lowering import MAX_INLINED_NODES, Lowering, TooManyNodesError
from gpustream.graph.functions.simplifying import needed, simplified
from gpustream.graph.graphdef import dtypes
from gpustream.graph.graphdef.ops import CALL_OPS, PYTHON_OPS, OpRegistry
from gpustream.graph.graphdef.references import function_names, split_input
from gpustream.graph.graphdef.runs import Run
from gpustream.graph.graphdef.schema import Proto
from gpustream.graph.nodes import Fault, Node, Tensor
from gpustream.graph.placing.placer import Placer
from gpustream.graph.placing.reasons import Reasons

_CALLS_FROM_CPU = re.compile(r"\w+Dataset(V\d+)?|BatchFunction")


@dataclass(frozen=True)
class Fallback:
    """A node of a function that does not get the device that it asks for."""

    node: str
    op: str
    requested: str
    device: str
    reason: str


@dataclass(frozen=True)
class _Call:
    """A call that is not inlined, with all that the placing of its function depends on."""

    function: str
    device: DeviceName
    arguments: tuple[DeviceName, ...]
    read_outputs: frozenset[int] | None  # None if Grappler does not drop the unread outputs


class CallPlacer:
    """Follows runs from a session's placed graph, and gathers what it finds."""

    def __init__(self, registry: OpRegistry, session: Placer, optimizer: Optimizer) -> None:
        self.faults: list[Fault] = []
        self.fallbacks: dict[str, Fallback] = {}
        self.tolerated: list[str] = []  # the fallbacks that the config would not have allowed
        self.node_counts: dict[str, int] = {}  # the nodes placed in functions, by the run's title
        self.unknown_ops: set[str] = set()
        self.python_calls: dict[str, Fault] = {}  # by the node's name
        self.unchecked: set[str] = set()  # functions that XLA or an op runs without the placer
        self.unfinished: list[str] = []  # runs that passed the limits
        self._registry = registry
        self._session = session
        self._optimizer = optimizer
        self._cpu = next(device for device in session.devices if device.device_type == "CPU")
        self._inlinings = {each: Inlining(registry, each) for each in (optimizer, Optimizer())}
        self._waiting: deque[tuple[Node, _Call]] = deque()
        self._budget = MAX_INLINED_NODES

    def follow(self, run: Run) -> None:
        self._run = run
        self.node_counts[run.title] = 0
        fed = {node for node, _ in self._tensors(run.feeds)}
        fetched = list(self._tensors(run.fetches))
        live = needed((node for node, _ in fetched), fed) - fed
        seen = set()
        try:
            self._optimize(self._session, live, fetched, self._optimizer)
            while self._waiting:
                node, call = self._waiting.popleft()
                if call not in seen:
                    seen.add(call)
                    self._instantiate(node, call)
        except TooManyNodesError:
            self._waiting.clear()
            self.unfinished.append(run.title)

    def _tensors(self, references: Iterable[str]) -> Iterator[Tensor]:
        tensors = list(map(split_input, references))
        names = {name for name, _ in tensors}
        named = {n.name: n for n in self._session.groups if n.depth == 0 and n.name in names}
        return ((named[name], port) for name, port in tensors if name in named)

    def _optimize(
        self, placed: Placer, live: set[Node], fetched: list[Tensor], optimizer: Optimizer
    ) -> None:
        """Inline the `live` calls of a placed graph as Grappler does, and queue the rest."""
        read = _read_outputs(live, fetched)
        calls = [node for node in placed.groups if node in live and self._callee(node)]
        self._follow_other_functions(placed, live)
        is_optimized = optimizer.inlines and optimizer.optimizes(len(placed.groups))
        if is_optimized and calls:
            awaited = {source for node in live for source in (*node.controls, *node.awaits)}
            consumed = {source for node in live for source, _ in node.inputs}
            for node in calls:  # TensorFlow's sink node waits for a call that nothing reads
                node.awaited = node in awaited or node not in consumed
            if inlined := self._inline(calls, placed, read, optimizer):
                placed, live = inlined
                read = _read_outputs(live, [])
                calls = [node for node in placed.groups if node in live and self._callee(node)]
                self._follow_other_functions(placed, live)
            is_optimized = bool(inlined)
        for node in calls:
            device = placed.device_of(node)
            arguments = tuple(
                self._device_of_argument(node.signature.input_type(index), device)
                or placed.device_of(source)
                for index, (source, _) in enumerate(node.inputs)
            )
            outputs = frozenset(read.get(node, ())) if is_optimized else None
            call = _Call(self._callee(node), device, arguments, outputs)
            self._waiting.append((node, call))

    def _callee(self, node: Node) -> str:
        """The function that a node calls, unless the call is of a kind that is not placed."""
        if node.op not in CALL_OPS or not node.placed or node.signature.output_types is None:
            return ""
        if "f" not in node.definition.attr or is_compiled(node.definition):
            return ""
        name: str = node.definition.attr["f"].func.name
        is_template = (
            name in self._registry.functions and self._registry.functions[name].signature.attr
        )
        return "" if is_template else name

    def _device_of_argument(self, dtype: int, call_device: DeviceName) -> DeviceName | None:
        """The device that an argument gets, or None for a resource, which stays where it is."""
        if dtype in (dtypes.INT32, dtypes.STRING):
            return self._cpu
        return None if dtype == dtypes.RESOURCE else call_device

    def _inline(
        self, calls: list[Node], placed: Placer, read: dict[Node, set[int]], optimizer: Optimizer
    ) -> tuple[Placer, set[Node]] | None:
        """Inline and place copies of the calls, with stand-ins around them. None on a fault."""
        stand_ins: dict[Tensor, Node] = {}
        copies, readers = [], []
        for call in calls:
            for index, tensor in enumerate(call.inputs):
                signature = self._registry.typed("_Arg", [call.signature.input_type(index)])
                stand_ins[tensor] = stand_ins.get(tensor) or Node(
                    tensor[0].name, signature, placed.device_of(tensor[0])
                )
            copy = Node(
                call.name,
                call.signature,
                placed.device_of(call),
                [(stand_ins[tensor], 0) for tensor in call.inputs],
                origin=call.origin,
                index=call.index,
                awaited=call.awaited,
            )
            copies.append(copy)
            for port in sorted(read.get(call, ())):
                signature = self._registry.typed("_Retval", [call.signature.output_type(port)])
                readers.append(Node(f"{call.name}:{port}", signature, inputs=[(copy, port)]))
        faults: list[Fault] = []
        lowering = Lowering(self._registry, faults, self._inlinings[optimizer], fetchable=False)
        nodes = lowering.run([*stand_ins.values(), *copies, *readers])
        placer = self._place(nodes, faults, soft=True)
        reasons = Reasons(placer, self._registry)
        if reasons.faults(faults):
            return None
        live = needed([*copies, *readers])
        self._note_placed([node for node in nodes if node in live], placer, reasons)
        return placer, live

    def _instantiate(self, node: Node, call: _Call) -> None:
        optimizer, faults = self._optimizer, list[Fault]()
        body = self._registry.function_for(node.name, call.function)
        signature = body.signature
        size = len(signature.input_arg) + len(body.node_def) + len(signature.output_arg)
        is_optimized = optimizer.optimizes(size) and not is_set(body.attr, "_tf_data_function")
        inlining = self._inlinings[optimizer] if is_optimized and optimizer.inlines else None
        lowering = Lowering(self._registry, faults, inlining, fetchable=False)
        arguments, returns, nodes = lowering.run_function(node, body, call.read_outputs)
        if is_optimized:
            nodes = simplified(nodes, returns, optimizer, self._registry)
        for argument, device in zip(arguments, call.arguments, strict=True):
            argument.request, argument.assigned = device, True
        placer = self._place(nodes, faults, self._session.soft, call.device)
        reasons = Reasons(placer, self._registry)
        if found := reasons.faults(faults):
            when = f"; TensorFlow finds this when it runs {self._run.title}"
            self.faults += (replace(fault, reason=fault.reason + when) for fault in found)
            return
        live = needed([*returns, *(each for each in nodes if each.signature.stateful)])
        self._note_placed([each for each in nodes if each in live], placer, reasons)
        self._optimize(placer, live, [], Optimizer())  # nested calls get the default settings

    def _place(
        self, nodes: list[Node], faults: list[Fault], soft: bool, default: DeviceName | None = None
    ) -> Placer:
        self._budget -= len(nodes)
        if self._budget < 0:
            raise TooManyNodesError("too-many-nodes", f"{self._run.title} calls too many nodes")
        return Placer(nodes, self._registry.functions, self._session.devices, soft, faults, default)

    def _note_placed(self, nodes: list[Node], placer: Placer, reasons: Reasons) -> None:
        for node in nodes:
            if node.origin is None or node.depth == 0 or not node.placed:
                continue
            self.node_counts[self._run.title] += 1
            if not node.signature.known:
                self.unknown_ops.add(node.op)
            # Loading always falls back: the saver asks for the CPU, but must join the variables.
            if not (asked := node.definition.device) or self._run.loads:
                continue
            request, device = DeviceName.parse(asked), placer.device_of(node)
            if node.name not in self.fallbacks and not reasons.is_met(request, device):
                reason = reasons.reason(node, request)
                self.fallbacks[node.name] = Fallback(
                    node.name, node.definition.op, asked, str(device), reason
                )
                uses_resource = dtypes.RESOURCE in (node.signature.input_types or ())
                if placer.soft and not self._session.soft and not uses_resource:
                    self.tolerated.append(node.name)

    def _follow_other_functions(self, placed: Placer, live: set[Node]) -> None:
        """Queue the functions of datasets and batchers, and note those that cannot be followed."""
        functions = self._registry.functions
        for node in filter(live.__contains__, placed.groups):
            if node.origin is None or not node.placed or node.op != node.definition.op:
                continue
            if node.op in PYTHON_OPS:
                reason = (
                    "it calls a Python function, which only the process that built the graph has; "
                    f"TensorFlow finds this when it runs {self._run.title}"
                )
                fix = "write the numpy_function or py_function with TensorFlow's own ops"
                self.python_calls.setdefault(node.name, node.fault(reason, fix))
            names = [] if self._callee(node) else function_names(node.definition)
            for name in sorted(functions.keys() & names):
                signature = functions[name].signature
                if signature.attr or not _CALLS_FROM_CPU.fullmatch(node.op):
                    self.unchecked.add(name)
                    continue
                handles = [  # the resources that the function captures are the node's last inputs
                    placed.device_of(source)
                    for source, port in node.inputs
                    if source.signature.output_type(port) == dtypes.RESOURCE
                ]
                arguments = [
                    handles.pop() if arg.type == dtypes.RESOURCE and handles else self._cpu
                    for arg in reversed(signature.input_arg)
                ]
                self._waiting.append((node, _Call(name, self._cpu, tuple(arguments[::-1]), None)))


def _read_outputs(live: Iterable[Node], fetched: list[Tensor]) -> dict[Node, set[int]]:
    ports: dict[Node, set[int]] = {}
    for source, port in (*fetched, *(tensor for node in live for tensor in node.inputs)):
        if source.op in CALL_OPS and 0 <= port < len(source.signature.output_types or ()):
            ports.setdefault(source, set()).add(port)
    return ports


def whole_graph_run(graph: Proto) -> Run:
    """A bare graph does not say what is run, so take it that all its results are fetched."""
    nodes = graph.node
    read = {split_input(reference)[0] for node in nodes for reference in node.input}
    return Run("the graph", (), tuple(node.name for node in nodes if node.name not in read))
