"""The memory and the time that large graph files take, beside protobuf's own parser.

    python benchmarks/graph_files.py [MEGABYTES [KIND...]]

Each figure is from a process of its own, less what a tiny graph takes. Exits with 1 if a target is
missed. The parser takes over 100 times the size of a file with a large constant in memory.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf import text_format

from gpustream.graph.schema import GraphDef

MAX_MEMORY = 10  # times the file
MAX_TIME = 2  # times the parser's

MEASURE = """
import json, re, sys, time
from google.protobuf import text_format
import gpustream
from gpustream.graph import load_graph, place, schema

def parse(path):
    data = open(path, "rb").read()
    message = schema.SavedModel() if "SavedModel" in path else schema.GraphDef()
    if path.endswith(".pb"):
        return message.FromString(data)
    return text_format.Parse(data.decode("utf-16" if "UTF-16" in path else "utf-8"), message)

def memory(kind):
    return 1024 * int(re.search(kind + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

job, path, tiny = sys.argv[1:]
plan = gpustream.plan(b"", gpus="t4", env={})
place(tiny, plan)
before, start = memory("VmRSS"), time.process_time()
graph = parse(path) if job == "parser" else load_graph(path)
figures = [time.process_time() - start, memory("VmHWM") - before]
if job == "ours":
    place(graph, plan)
print(json.dumps([*figures, memory("VmHWM") - before]))
"""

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
    graph.node[0].attr["value"].tensor.tensor_content = random.Random(0).randbytes(size)
    return graph


def large_constant(size):
    return text_format.MessageToString(content(size // 3))


def nodes(size):
    first = constant("", "model/block_0/dense/activation")
    return first + "".join(NODE.format(i + 1, i) for i in range(size // len(NODE)))


def binary_nodes(size):
    graph = text_format.Parse(nodes(2 * len(NODE)), GraphDef())
    model = graph.node.pop()
    for index in range(2, size // model.ByteSize()):
        model.name, model.input[0] = f"model/block_{index}/dense/activation", graph.node[-1].name
        graph.node.append(model)
    return graph.SerializeToString()


def saved_model(graph):
    return f"saved_model_schema_version: 1\nmeta_graphs {{ graph_def {{\n{graph}}} }}\n"


KINDS = {
    "a constant": large_constant,
    "a constant, UTF-16": lambda size: large_constant(size // 2).encode("utf-16"),
    "a constant and an emoji": lambda size: "# \N{ROCKET}\n" + large_constant(size),
    "a constant, SavedModel": lambda size: saved_model(large_constant(size)),
    "a long string": lambda size: large_constant(size).replace("tensor_content", "string_val"),
    "a value a line": lambda size: constant("float_val: 0.12345678\n" * (size // 22)),
    "values on one line": lambda size: constant(f"float_val: [{'0.25, ' * (size // 6)}1]"),
    "short strings": lambda size: constant('string_val: "word"\n' * (size // 19)),
    "blanks": lambda size: constant(" " * size),
    "comments": lambda size: constant("# a\n" * (size // 4)),
    "nodes": nodes,
    "nodes on one line": lambda size: " ".join(nodes(size).split()),
    "nodes, SavedModel": lambda size: saved_model(nodes(size)),
    "binary constant": lambda size: content(8 * size).SerializeToString(),
    "binary nodes": binary_nodes,
}


def measure(job, path, tiny):
    command = [sys.executable, "-c", MEASURE, job, path, tiny]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main(megabytes="4", *kinds):
    print(f"{'':26}{'MB':>6}{'memory':>8}{'placed':>8}{'parser':>8}{'seconds':>9}{'ratio':>7}")
    met = True
    with tempfile.TemporaryDirectory() as folder:
        tiny = Path(folder, "tiny.pbtxt")
        tiny.write_text(constant(""))
        for kind in kinds or KINDS:
            data, is_binary = KINDS[kind](int(float(megabytes) * 1e6)), kind.startswith("binary")
            path = Path(folder, kind + (".pb" if is_binary else ".pbtxt"))
            size = path.write_bytes(data.encode() if isinstance(data, str) else data)
            seconds, memory, placed = measure("ours", path, tiny)
            their_seconds, their_memory, _ = measure("parser", path, tiny)
            ratio = seconds / their_seconds
            met &= memory <= MAX_MEMORY * size and ratio <= MAX_TIME
            print(
                f"{kind:26}{size / 1e6:6.1f}{memory / size:8.1f}{placed / size:8.1f}"
                f"{their_memory / size:8.1f}{seconds:9.2f}{ratio:7.2f}",
                flush=True,
            )
    print("all targets met" if met else "a target was missed")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
