"""The memory and the time that large graph files take, beside protobuf's own parser.

    python benchmarks/graph_files.py [--mib N] [--alone] [PATTERN...]

Text files have N MiB and binary ones 8 times that, so 256 puts both at their limits. Each figure is
from a process of its own, less what a tiny graph takes. Exits with 1 if a target is missed.
--alone leaves out the text parser, which takes over 100 times a file with a large constant.
"""

import argparse
import os
import random
import re
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import partial
from pathlib import Path

from google.protobuf import text_format
from google.protobuf.message import DecodeError
from reading_cost import MAX_MEMORY, MAX_MEMORY_TO_PARSER, MAX_TIME, compare, measure, report

from gpustream import InputError
from gpustream.cli.main import main as command_line
from gpustream.graph import load_graph
from gpustream.graph.schema import GraphDef, SavedModel

LAST = "last"
NODE = """node {{
  name: "model/block_{0}/dense/activation"
  op: "Relu"
  input: "model/block_{1}/dense/activation"
  attr {{
    key: "T"
    value {{
      type: DT_FLOAT
    }}
  }}
}}
"""


def constant(values, name="w"):
    return (
        f'node {{ name: "{name}" op: "Const" attr {{ key: "dtype" value {{ type: DT_FLOAT }} }}\n'
        f'attr {{ key: "value" value {{ tensor {{ {values} }} }} }} }}\n'
    )


def content(size):
    graph = text_format.Parse(constant(""), GraphDef())
    weights = random.Random(0).randbytes(1000) * (size // 1000)
    graph.node[0].attr["value"].tensor.tensor_content = weights
    return graph


def large_constant(size):
    return text_format.MessageToString(content(size * 100 // 295))


def nodes(size):
    first = constant("", "model/block_0/dense/activation")
    return first + "".join(NODE.format(i + 1, i) for i in range(size // (len(NODE) + 6)))


def short_nodes(size):
    node = 'node{{name:"n{0}" op:"Relu" input:"n{1}" attr{{key:"T" value{{type:1}}}}}}\n'
    return constant("", "n0") + "".join(node.format(i + 1, i) for i in range(size // 74))


def binary_nodes(size, name="model/block_{}/dense/activation", device=""):
    """A chain, joined from the bytes of each node."""
    graph = text_format.Parse(constant("", name.format(0)), GraphDef())
    data, count = bytearray(graph.SerializeToString()), 0
    graph = text_format.Parse(NODE.format(1, 0), GraphDef())
    (node,) = graph.node
    node.device = device
    while len(data) < size - 300:
        node.name, node.input[0], count = name.format(count + 1), name.format(count), count + 1
        data += graph.SerializeToString()
    node.name, node.input[0] = LAST, name.format(count)
    return bytes(data + graph.SerializeToString())


def binary_model(size):
    """As TensorFlow 2 saves one: all is in functions, and a signature calls one of them."""
    model = SavedModel(saved_model_schema_version=1)
    meta_graph = model.meta_graphs.add()
    meta_graph.signature_def["serving_default"].outputs["y"].name = f"{LAST}:0"
    call = meta_graph.graph_def.node.add(name=LAST, op="PartitionedCall")
    call.attr["Tin"].list.SetInParent()
    call.attr["Tout"].list.type.append(1)
    call.attr["f"].func.name = "f0"
    body = GraphDef.FromString(binary_nodes(size // 3)).node
    for name in ("f0", "f1", "f2"):
        function = meta_graph.graph_def.library.function.add(node_def=body, ret={"y": LAST})
        function.signature.name = name
        function.signature.output_arg.add(name="y", type=1)
    return model.SerializeToString()


def saved_model(graph):
    return f"saved_model_schema_version: 1\nmeta_graphs {{ graph_def {{\n{graph}}} }}\n"


# Those with "refused" in their names cannot be read, and those with "fault" cannot be placed.
KINDS = {
    "a constant": large_constant,
    "a constant, UTF-16": lambda size: large_constant(size // 2).encode("utf-16"),
    "a constant and an emoji": lambda size: "# \N{ROCKET}\n" + large_constant(size),
    "a constant, SavedModel": lambda size: saved_model(large_constant(size)),
    "a constant, refused": lambda size: large_constant(size) + "nod {}",
    "a long string": lambda size: large_constant(size).replace("tensor_content", "string_val"),
    "a value a line": lambda size: constant("float_val: 0.12345678\n" * (size // 22 - 10)),
    "values on one line": lambda size: constant(f"float_val: [{'0.25, ' * (size // 6 - 40)}1]"),
    "short strings": lambda size: constant('string_val: "word"\n' * (size // 19 - 10)),
    "blanks": lambda size: constant(" " * (size - 200)),
    "comments": lambda size: constant("# a\n" * (size // 4 - 50)),
    "nodes": nodes,
    "nodes on one line": lambda size: " ".join(nodes(size).split()),
    "nodes with short names": short_nodes,
    "nodes, SavedModel": lambda size: saved_model(nodes(size)),
    "nodes, refused": lambda size: nodes(size) + "node { nme: 1 }",
    "binary constant": lambda size: content(size - 2000).SerializeToString(),
    "binary nodes": binary_nodes,
    "binary nodes, short names": partial(binary_nodes, name="n{}"),
    "binary nodes, all at fault": partial(binary_nodes, device="/gpu:7"),
    "binary nodes, refused": lambda size: binary_nodes(size)[:-1],
    "binary SavedModel": binary_model,
}


def parse(kind, path):
    data, message = path.read_bytes(), SavedModel() if "SavedModel" in kind else GraphDef()
    with suppress(text_format.ParseError, DecodeError):
        if kind.startswith("binary"):
            return message.FromString(data)
        return text_format.Parse(data.decode("utf-16" if "UTF-16" in kind else "utf-8"), message)
    return None


def read(kind, path):
    with suppress(*[InputError] * ("refused" in kind)):
        return load_graph(path)
    return None


def command(name, *options):
    def run(kind, path):
        expected = 2 if "refused" in kind else int("fault" in kind and name == "place")
        with Path(os.devnull).open("w") as null, redirect_stdout(null), redirect_stderr(null):
            try:
                status = command_line([name, str(path), *options])
            except SystemExit as stop:
                status = stop.code
        assert (status or 0) == expected, f"{name} of {kind} exited with {status}"

    return run


JOBS = {
    "parser": parse,
    "read": read,
    "place": command("place", "--gpu=t4"),
    "strip": command("strip", f"--outputs={LAST}", f"--output={os.devnull}"),
    "clear": command("strip", "--clear-devices", f"--output={os.devnull}"),
}


def write(kind, size, path):
    data = KINDS[kind](size)
    return path.write_bytes(data.encode() if isinstance(data, str) else data)


def child(job, kind, path):
    write(kind, 2000, tiny := path.with_name("tiny"))
    JOBS[job](kind, tiny)
    report(lambda: JOBS[job](kind, path))


def run_kind(kind, size, path, alone):
    """The time is that of `load_graph` for bytes, and of the whole of `place` for text."""
    is_binary = kind.startswith("binary")
    size = write(kind, size * 8 if is_binary else size, path)
    run = partial(measure, __file__)
    timed = "read" if is_binary else "place"
    run_ours, run_parser = (partial(run, job, kind, path) for job in (timed, "parser"))
    ours, theirs = (run_ours(), None) if alone and not is_binary else compare(run_ours, run_parser)
    memory = {timed: ours.memory}
    for job in ("place", "strip", "clear") if is_binary else ():
        if job != "strip" or "constant" not in kind:
            memory[job] = run(job, kind, path).memory
    allowed = MAX_MEMORY * size
    if is_binary and theirs.memory > allowed:
        allowed = MAX_MEMORY_TO_PARSER * theirs.memory
    misses = "  MISSED: memory" * (max(memory.values()) > allowed)
    times = f"{ours.seconds:8.2f}"
    if theirs:
        misses += "  MISSED: time" * (ours.seconds > MAX_TIME * theirs.seconds)
        times += f"{ours.seconds / theirs.seconds:7.2f}"
        memory["parser"] = theirs.memory
    ratios = "".join(f"{memory[job] / size:8.1f}" if job in memory else " " * 8 for job in JOBS)
    print(f"{kind:28}{size / 2**20:7.1f}{times:15}{ratios}{misses}", flush=True)
    return not misses


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("patterns", nargs="*", default=[""], metavar="PATTERN")
    arguments.add_argument("--mib", type=float, default=1)
    arguments.add_argument("--alone", action="store_true")
    options = arguments.parse_args()
    print(f"{'':28}{'MiB':>7}{'CPU s':>8}{'ratio':>7}" + "".join(f"{job:>8}" for job in JOBS))
    kinds = [kind for kind in KINDS if any(re.search(each, kind) for each in options.patterns)]
    with tempfile.TemporaryDirectory() as folder:
        size, path = int(options.mib * 2**20), Path(folder, "graph")
        met = [run_kind(kind, size, path, options.alone) for kind in kinds]
    print("all targets met" if all(met) else "a target was missed")
    return 0 if all(met) else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        child(sys.argv[2], sys.argv[3], Path(sys.argv[4]))
    else:
        sys.exit(main())
