"""Random TensorFlow 2 models with pinned ops, and TensorFlow's verdict on running each.

    python tests/graph/model_generator.py SEED COUNT RECORDING.jsonl.xz

Recording needs TensorFlow and two GPUs. No result of a kernel is used, so a stand-in for the driver
will do: loops and branches go by the batch size, which TensorFlow works out on the host.
"""

import base64
import json
import lzma
import os
import random
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

v1 = tf.compat.v1

PINS = (
    *("/cpu:0", "/gpu:0", "/gpu:0", "/gpu:1", "/gpu:1", "/gpu:1", "/gpu:5", "/gpu:5", "/cpu:1"),
    *("/job:worker/replica:0/task:1/device:GPU:0", "/job:ps", "/device:TPU:0", "/device:GPU:*"),
    "/job:localhost/replica:0/task:0/device:GPU:0",
)
STEPS = (
    *("scale", "scale", "activate", "activate", "identity", "fold", "text", "integers", "reshape"),
    *("unused", "noise", "read", "read", "assign", "lookup", "check"),
)
NESTING_STEPS = ("call", "call", "call", "call_pair", "no_inline", "cond", "loop", "case")
BATCH = tf.TensorSpec([None, 2], name="x")
BATCH_SIZES = (1, 2, 3, 4, 5, 6)  # between them they take every branch
SOFT = "allow_soft_placement: true"
OPTIMIZERS = (
    "graph_options { rewrite_options { disable_meta_optimizer: true } }",
    "graph_options { rewrite_options { function_optimization: OFF } }",
    "graph_options { rewrite_options { function_optimization: AGGRESSIVE } }",
    "graph_options { rewrite_options { min_graph_nodes: -1 } }",
    "graph_options { rewrite_options { constant_folding: OFF } }",
    "graph_options { optimizer_options { do_function_inlining: true } }",
)
REFUSAL = re.compile(
    r"Cannot assign a device|Could not satisfy|Cannot place the graph|Cannot colocate"
    r"|must match exactly one device|unknown device|Unable to find any devices"
)


class Program(tf.Module):
    """Builds random computations on a batch. Tracing one twice gives the same ops."""

    def __init__(self, chance):
        self.pin_rate = chance.choice([0.2, 0.35, 0.5])
        self.pins = tuple(chance.choices(PINS, k=2))
        self.steps = tuple(chance.sample(STEPS, chance.randint(3, 9)))
        if {"read", "assign"} & set(self.steps):
            self.weights = [tf.Variable([0.5, 1.5 + index]) for index in range(2)]
        if "lookup" in self.steps:
            rows = tf.lookup.KeyValueTensorInitializer(tf.constant([1, 2], tf.int64), [2.0, 3.0])
            self.table = tf.lookup.StaticHashTable(rows, 1.5)

    def pinned(self, chance):
        return tf.device(chance.choice(self.pins) if chance.random() < self.pin_rate else "")

    def body(self, chance, depth):
        seed = chance.random()

        def compute(x):
            chance = random.Random(seed)
            for _ in range(chance.randint(1, 3)):
                nests = chance.random() < 0.2 * depth
                step = chance.choice(NESTING_STEPS if nests else self.steps)
                with self.pinned(chance):
                    x = getattr(self, f"_{step}")(x, chance, *[depth - 1] * nests)
            return x

        return compute

    def _scale(self, x, chance):
        return x * chance.uniform(1.1, 2)

    def _activate(self, x, chance):
        return chance.choice([tf.nn.relu, tf.tanh, tf.sin])(x + chance.uniform(1.1, 2))

    def _identity(self, x, chance):
        return chance.choice([tf.identity, tf.stop_gradient])(x)

    def _fold(self, x, chance):
        with self.pinned(chance):
            factor = tf.constant([chance.uniform(1.1, 2), 3.0])
        with self.pinned(chance):
            factor = tf.sqrt(factor)
        return tf.maximum(x, factor)

    def _text(self, x, chance):
        return tf.cast(tf.strings.length(tf.as_string(x)), tf.float32)

    def _integers(self, x, chance):
        return tf.cast(
            tf.matmul(tf.cast(x, tf.int32), [[1, 2], [3, chance.randint(4, 99)]]), "float"
        )

    def _reshape(self, x, chance):
        return tf.reshape(tf.cos(tf.reshape(x, [-1])), [tf.shape(x)[0], 2])

    def _unused(self, x, chance):
        tf.exp(x)
        return x

    def _noise(self, x, chance):
        return x + tf.random.uniform([2])

    def _read(self, x, chance):
        return x * chance.choice(self.weights)

    def _assign(self, x, chance):
        chance.choice(self.weights).assign_add([0.25, 0.5])
        return x

    def _lookup(self, x, chance):
        return x + self.table.lookup(tf.shape(x, tf.int64))

    def _check(self, x, chance):
        tf.debugging.Assert(tf.shape(x)[0] > 0, ["an empty batch"])
        return x

    def _call(self, x, chance, depth):
        return tf.function(self.body(chance, depth), autograph=False)(x)

    def _call_pair(self, x, chance, depth):
        used, unused = self.body(chance, depth), self.body(chance, 0)
        return tf.function(lambda x: (used(x), unused(x)), autograph=False)(x)[0]

    def _no_inline(self, x, chance, depth):
        body = self.body(chance, depth)
        return tf.function(body, autograph=False, experimental_attributes={"_noinline": True})(x)

    def _cond(self, x, chance, depth):
        one, other = self.body(chance, depth), self.body(chance, 0)
        return tf.cond(tf.shape(x)[0] % 2 > 0, lambda: one(x), lambda: other(x))

    def _case(self, x, chance, depth):
        bodies = [self.body(chance, levels) for levels in (depth, 0, 0)]
        return tf.switch_case(tf.shape(x)[0] % 3, [lambda f=f: f(x) for f in bodies])

    def _loop(self, x, chance, depth):
        body, rounds = self.body(chance, depth), tf.shape(x)[0]
        shapes = [tf.TensorShape([]), BATCH.shape]
        return tf.while_loop(
            lambda i, _: i < rounds, lambda i, x: (i + 1, body(x)), [0, x], shapes
        )[1]


def write_graph(chance, folder):
    """A GraphDef whose one result is "y"."""
    with tf.Graph().as_default() as graph:
        program = Program(chance)
        program.steps = [s for s in program.steps if s not in ("read", "assign", "lookup")] or [
            "scale"
        ]
        graph_steps = chance.choice([(), (), ("activate",), ("scale", "activate")])
        x = program._call(v1.placeholder(tf.float32, BATCH.shape, name="x"), chance, 2)
        for step in graph_steps:
            x = getattr(program, f"_{step}")(x, chance)
        tf.identity(x, name="y")
    needed = v1.graph_util.extract_sub_graph(graph.as_graph_def(), ["y"])
    (folder / "graph.pb").write_bytes(needed.SerializeToString())


def write_module(chance, folder):
    program = Program(chance)
    functions = [
        tf.function(program.body(chance, chance.randint(1, 3)), [BATCH], autograph=False)
        for _ in range(chance.choice([1, 1, 2, 3]))
    ]
    program.functions = functions
    signatures = dict(zip(("serving_default", "other"), functions, strict=False))
    tf.saved_model.save(program, str(folder), signatures)


def write_keras(chance, folder):
    keras, program = tf.keras, Program(chance)
    program.steps = [s for s in program.steps if s not in ("read", "assign", "lookup")] or ["scale"]

    class Pinned(keras.layers.Layer):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.seed = inner, chance.random()

        def call(self, x):
            with program.pinned(random.Random(self.seed)):
                return self.inner(x)

        def compute_output_shape(self, shape):
            return shape

    def recurrent():
        cell = chance.choice([keras.layers.SimpleRNN, keras.layers.GRU, keras.layers.LSTM])
        return keras.Sequential([keras.layers.RepeatVector(2), cell(2)])

    makers = (
        lambda: keras.layers.Dense(2, chance.choice(["relu", "softmax", None])),
        lambda: keras.layers.Dense(2),
        keras.layers.BatchNormalization,
        keras.layers.LayerNormalization,
        lambda: keras.layers.Dropout(0.5),
        lambda: program.body(chance, 1),
        recurrent,
    )
    x = inputs = keras.Input([2], name="x")
    for make in chance.choices(makers, k=chance.randint(1, 3)):
        inner = make()
        if isinstance(inner, keras.layers.Layer):
            inner(x)
        x = Pinned(inner)(x)
    model = keras.Model(inputs, x)
    model.export(str(folder), verbose=False)


WRITERS = {"graph": write_graph, "module": write_module, "keras": write_keras}
KINDS = ("module", "graph", "module", "keras", "module")


def write_model(seed, index, folder):
    """Write a model into `folder`, and give its path."""
    kind = KINDS[index % len(KINDS)]
    folder.mkdir()
    WRITERS[kind](random.Random(f"{seed}/{index}"), folder)
    return folder / "graph.pb" if kind == "graph" else folder


def session_config(gpus, text):
    config = text_format.Parse(text, v1.ConfigProto(device_count={"GPU": gpus}))
    config.gpu_options.allow_growth = True
    config.operation_timeout_in_ms = 20_000
    return config


def results(path, config, batch_sizes=BATCH_SIZES):
    """Load the model into a session, as TF Serving does, and run all its signatures."""
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        if path.is_dir():
            signatures = v1.saved_model.load(session, ["serve"], str(path)).signature_def
            runs = [
                ([t.name for t in each.inputs.values()], [t.name for t in each.outputs.values()])
                for name, each in sorted(signatures.items())
                if not name.startswith("__")
            ]
        else:
            tf.import_graph_def(v1.GraphDef.FromString(path.read_bytes()), name="")
            runs = [(["x:0"], ["y:0"])]
        for feeds, fetches in runs:
            for size in batch_sizes:
                try:
                    yield session.run(fetches, dict.fromkeys(feeds, np.ones([size, 2])))
                except tf.errors.OpError as error:
                    yield error


def verdict(path, gpus, text):
    """None if TensorFlow places all that it runs, and else its reason."""
    errors = []
    try:
        for result in results(path, session_config(gpus, text)):
            if isinstance(result, tf.errors.OpError):
                errors.append(result)
                if REFUSAL.search(result.message):
                    break
    except tf.errors.OpError as error:
        errors.append(error)
    if errors and (refusal := REFUSAL.search(message := errors[-1].message)):
        return message[refusal.start() :].split("\n")[0][:160]
    if errors and not gpus:
        raise errors[0]
    return None  # a stand-in for the driver fails some kernels, after they were placed


def essentials(path):
    """The model's bytes without what has no bearing on placement."""
    if path.is_dir():
        whole = SavedModel.FromString((path / "saved_model.pb").read_bytes())
        meta = whole.meta_graphs[0]
        meta.ClearField("object_graph_def")
        meta.meta_info_def.ClearField("stripped_op_list")
        graph = meta.graph_def
    else:
        whole = graph = v1.GraphDef.FromString(path.read_bytes())
    for function in graph.library.function:
        function.ClearField("arg_attr")
    for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
        for node in nodes:
            if node.op == "Const" and node.attr["dtype"].type == tf.string:
                del node.attr["value"].tensor.string_val[:]
            for name in ("_output_shapes", "config_proto"):
                node.attr.pop(name, None)
    return whole.SerializeToString(deterministic=True)


def in_child(job, *arguments):
    """Whether `job` ended well. A process fixes its list of GPUs once, and may crash."""
    if (pid := os.fork()) == 0:
        try:
            job(*arguments)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    return os.waitpid(pid, 0)[1] == 0


def record(seed, count, target, folder):
    lines = folder / "cases.jsonl"

    def write():
        tf.config.set_visible_devices([], "GPU")
        for index in range(count):
            write_model(seed, index, folder / str(index))

    def ask(index):
        path = folder / str(index)
        path = next(path.glob("graph.pb"), path)
        chance = random.Random(f"{seed}/{index}/hosts")
        hosts = [(1, ""), (1, SOFT), (chance.choice([0, 2]), ""), (1, chance.choice(OPTIMIZERS))]
        case = {
            "name": f"{KINDS[index % len(KINDS)]}-{seed}-{index}",
            "runs": [[*host, verdict(path, *host)] for host in hosts],
            "model_base64": base64.b64encode(essentials(path)).decode(),
        }
        with lines.open("a") as file:
            print(json.dumps(case), file=file)

    if not in_child(write):
        sys.exit("the models could not be written")
    for start in range(0, count, 10):
        if not in_child(lambda some: list(map(ask, some)), range(count)[start : start + 10]):
            print(f"TensorFlow failed, so models from {start} on are missing", file=sys.stderr)
    Path(target).write_bytes(lzma.compress(lines.read_bytes(), preset=9))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(sys.argv[1], int(sys.argv[2]), sys.argv[3], Path(os.environ.get("KEEP", scratch)))
