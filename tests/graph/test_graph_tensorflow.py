"""The graph tools beside an installed TensorFlow."""

import random
import runpy
import subprocess
import sys
from functools import partial

import pytest

from gpustream import InputError
from gpustream.graph import RoundRobinChooser, load_graph, place, strip_unused
from gpustream.graph.graphdef import dtypes, ops
from gpustream.graph.graphdef.references import colocation_targets
from gpustream.graph.graphdef.schema import GraphDef
from graph_builder import RANKER, ROOT, plan, recorded_graph

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore")]

REWRITTEN_BEFORE_PLACEMENT = ("AccumulateNV2", "ParallelConcat")
DTYPES = ("float32", "float16", "int32", "int64", "complex64", "string", "uint8", "bool")


@pytest.fixture
def tf():
    return pytest.importorskip("tensorflow")


@pytest.fixture
def tabled_tf(tf):
    if tf.__version__ != ops.tensorflow_version() or not tf.test.is_built_with_cuda():
        pytest.skip("the op table is from another build of TensorFlow")
    return tf


def imported(tf, graph):
    with tf.Graph().as_default() as result:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(graph.SerializeToString()), name="")
    return result


def test_the_op_table_is_what_the_script_generates(tabled_tf):
    script = runpy.run_path(str(ROOT / "scripts" / "generate_op_table.py"))
    assert script["table_text"]().splitlines() == ops.TABLE_PATH.read_text().splitlines()


def test_the_op_table_finds_the_kernels_that_tensorflow_finds(tabled_tf):
    from tensorflow.python.framework import op_def_registry
    from tensorflow.python.util._pywrap_kernel_registry import TryFindKernelClass

    registry, chance, found = ops.OpRegistry(GraphDef()), random.Random(0), 0
    for line in ops.TABLE_PATH.read_text().splitlines()[1:]:
        op_def = op_def_registry.get(line.split()[0])
        if op_def is None or op_def.name in REWRITTEN_BEFORE_PLACEMENT:
            continue
        for dtype in chance.sample(DTYPES, 2):
            node = tabled_tf.compat.v1.NodeDef(name="n", op=op_def.name)
            for attr in op_def.attr:
                number = chance.choice([dtypes.parse_dtype(dtype)] * 3 + [dtypes.INT32])
                if attr.type == "type":
                    node.attr[attr.name].type = number
                elif attr.type == "list(type)":
                    node.attr[attr.name].list.type.append(number)
                elif attr.HasField("default_value"):
                    node.attr[attr.name].CopyFrom(attr.default_value)
            for device_type in ops.DEVICE_TYPES:
                node.device = f"/device:{device_type}:0"
                exists = bool(TryFindKernelClass(node.SerializeToString()))
                assert (device_type in registry.signature(node).kernels) == exists, node
                found += exists
    assert found > 2000


def test_the_schema_has_every_field_of_a_graph(tabled_tf):
    def fields(root):
        found, waiting = {}, [root]
        while waiting:
            for field in waiting.pop().fields:
                if field.full_name not in found and field.message_type:
                    waiting.append(field.message_type)
                values = field.enum_type and {v.name: v.number for v in field.enum_type.values}
                found[field.full_name] = (field.number, field.type, values)
        return found

    assert fields(GraphDef.DESCRIPTOR) == fields(tabled_tf.compat.v1.GraphDef.DESCRIPTOR)


@pytest.mark.parametrize(
    "name", ["adam-references", "v1-flow", "v2-flow", "tables", "queues", "calls", "keras-frozen"]
)
def test_strip_keeps_the_nodes_that_tensorflow_keeps_and_the_result_loads(tf, name):
    from tensorflow.python.tools import strip_unused_lib

    graph = tf.compat.v1.GraphDef.FromString(recorded_graph(name).SerializeToString())
    chance, compared = random.Random(name), 0
    for _ in range(8):
        outputs = [node.name for node in chance.sample(list(graph.node), 2)]
        upstream = strip_unused(graph, [], outputs).node
        inputs = sorted({node.name for node in chance.choices(upstream, k=2)})
        try:
            ours = strip_unused(graph, inputs, outputs)
        except InputError:
            continue
        compared += 1
        theirs = strip_unused_lib.strip_unused(graph, inputs, outputs, 1)
        assert [node.name for node in ours.node] == [node.name for node in theirs.node]
        assert isinstance(ours, tf.compat.v1.GraphDef)
        assert len(imported(tf, ours).get_operations()) == len(ours.node)
    assert compared >= 3


def test_a_stripped_graph_computes_the_same_values(tf):
    with tf.Graph().as_default() as whole:
        text = tf.compat.v1.placeholder(tf.string, [None], name="text")
        ids = tf.strings.to_hash_bucket_fast(text, 3, name="ids")
        scale = tf.multiply(tf.constant([2.0, 3.0]), 2.0, name="scale")
        rows = tf.function(partial(tf.gather, [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]))(ids)
        _, looped = tf.while_loop(lambda i, _: i < 3, lambda i, a: (i + 1, a * scale), [0, rows])
        tf.identity(looped, name="y")
        tf.function(tf.reduce_sum)(looped)
    with tf.compat.v1.Session(graph=whole) as session:
        *values, expected = session.run([ids, scale, "y:0"], {text: ["a", "b", "c"]})

    graph = whole.as_graph_def(add_shapes=True)
    stripped = strip_unused(graph, ["ids", "scale"], ["y"], [tf.int64, None])
    assert len(stripped.library.function) == len(graph.library.function) - 1
    with tf.compat.v1.Session(graph=imported(tf, stripped)) as session:
        assert session.graph.get_tensor_by_name("scale:0").shape == [2]
        result = session.run("y:0", dict(zip(["ids:0", "scale:0"], values, strict=True)))
    assert result.tolist() == expected.tolist()


def test_a_chooser_is_a_device_function(tf):
    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph, graph.device(RoundRobinChooser(2)):
        variables = [v1.get_variable(f"v{i}", [1], use_resource=i > 0) for i in range(3)]
        with graph.device("/gpu:1"):
            variables.append(v1.get_variable("pinned", [1]))
        total = tf.add_n(variables)
        v1.train.MomentumOptimizer(0.1, 0.9).minimize(total)
    tasks = [f"/job:ps/task:{task}/device:CPU:0" for task in (0, 1, 0)]
    assert [variable.device for variable in variables] == [*tasks, "/device:GPU:1"]
    assert total.device == ""
    slot = graph.get_operation_by_name("v1/Momentum")
    assert (slot.device, colocation_targets(slot.node_def)) == (tasks[1], ["v1"])


def test_saved_models_are_read_in_both_forms(tf, tmp_path):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    module = tf.Module()
    module.weight = tf.Variable(2.0)
    module.serve = tf.function(lambda x: x * module.weight, input_signature=[tf.TensorSpec([])])
    tf.saved_model.save(module, str(tmp_path))
    model = SavedModel.FromString((tmp_path / "saved_model.pb").read_bytes())
    graph = model.meta_graphs[0].graph_def
    for source in (tmp_path, model, model.meta_graphs[0], str(model).encode()):
        assert type(graph).FromString(load_graph(source).SerializeToString()) == graph
    assert place(graph, plan()) == place(tmp_path, plan())


def test_the_example_loads_in_tensorflow(tf):
    assert imported(tf, load_graph(RANKER)).get_tensor_by_name("scores:0").shape[1] == 1024


@pytest.mark.parametrize("index", range(5))
def test_a_generated_model_gets_tensorflows_verdict_and_runs_once_cleared(tf, cli, index, tmp_path):
    generator = runpy.run_path(str(ROOT / "tests" / "graph" / "model_generator.py"))
    model = generator["write_model"]("live", index, tmp_path / "model")
    outcome = cli("place", model, "--gpu", "none")
    assert outcome.code == (generator["verdict"](model, 0, "") is not None)
    cleared = tmp_path / ("cleared" if model.is_dir() else "cleared.pb")
    assert cli("strip", model, "--clear-devices", "-o", cleared).code == 0
    assert generator["verdict"](cleared, 0, "") is None


@pytest.mark.parametrize("as_text", [False, True])
def test_a_cleared_model_loads_and_computes_the_same(tf, cli, as_text, tmp_path):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    (tmp_path / "words.txt").write_text("a\nb\n")
    module = tf.Module()
    module.weight = tf.Variable([2.0, 3.0])
    module.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1), 0
    )

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def serve(words):
        with tf.device("/job:worker/task:1/device:GPU:0"):
            return tf.gather(module.weight.read_value(), module.table.lookup(words)) * 10

    module.serve, source, cleared = serve, tmp_path / "model", tmp_path / "cleared"
    options = tf.saved_model.SaveOptions(experimental_variable_policy="save_variable_devices")
    tf.saved_model.save(module, str(source), serve, options)
    data = (source / "saved_model.pb").read_bytes()
    model = SavedModel.FromString(data)
    (variable,) = (
        n.variable for n in model.meta_graphs[0].object_graph_def.nodes if n.variable.name
    )
    variable.device = "/job:ps/task:0/device:CPU:0"
    (source / "saved_model.pb").write_bytes(model.SerializeToString())
    if as_text:
        (source / "saved_model.pb").unlink()
        (source / "saved_model.pbtxt").write_text(str(model))
    assert cli("place", source, "--gpu", "t4").code == 1
    assert cli("strip", source, "--clear-devices", "-o", cleared).code == 0
    assert cli("place", cleared, "--gpu", "t4", "--strict").code == 0
    assert b"/job:" not in next(cleared.glob("saved_model.*")).read_bytes()

    assert tf.saved_model.load(str(cleared)).serve(["b", "a"]).numpy().tolist() == [30, 20]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        meta = tf.compat.v1.saved_model.load(session, ["serve"], str(cleared))
        signature = meta.signature_def["serving_default"]
        feed = {signature.inputs["words"].name: ["b", "a"]}
        assert session.run(signature.outputs["output_0"].name, feed).tolist() == [30, 20]


SERVE_EACH = """
import sys, tensorflow as tf
for folder in sys.argv[1:]:
    try:
        tf.saved_model.load(folder).signatures["serving_default"](tf.ones(2))
        print(0)
    except tf.errors.InvalidArgumentError:
        print(1)
"""


def test_a_model_fails_if_it_reaches_a_python_function(tf, cli, tmp_path):
    def python(x):
        return tf.reshape(tf.numpy_function(abs, [x], tf.float32), tf.shape(x))

    def pure(x):
        return tf.numpy_function(abs, [x], tf.float32, stateful=False)

    bodies = [
        python,
        pure,
        lambda x: tf.py_function(abs, [x], tf.float32),
        lambda x: tf.cond(x[0] > 0, lambda: python(x), lambda: x),
        lambda x: tf.map_fn(python, x),
        lambda x: tf.data.Dataset.from_tensors(x).map(python).get_single_element(),
        lambda x: [python(x), x + 1][1],
        lambda x: [pure(x), x + 1][1],
        lambda x: x + 1,
    ]
    folders = [str(tmp_path / str(index)) for index in range(len(bodies))]
    for body, folder in zip(bodies, folders, strict=True):
        module, spec = tf.Module(), [tf.TensorSpec([2])]
        module.serve = tf.function(body, spec, autograph=False)
        module.spare = tf.function(python, spec, autograph=False)
        tf.saved_model.save(module, folder, module.serve)
    served = subprocess.run([sys.executable, "-c", SERVE_EACH, *folders], capture_output=True)
    verdicts = [cli("place", folder, "--gpu", "t4").code for folder in folders]
    assert verdicts == list(map(int, served.stdout.split())) == [1] * 7 + [0] * 2
