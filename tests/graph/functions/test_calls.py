"""Placing what signatures and calls reach, and clearing a whole model of its devices."""

import base64
import json
import lzma
from functools import cache

import pytest

import gpustream
from gpustream import PlacementError
from gpustream.graph import DeviceName, load_graph, place
from gpustream.graph.graphdef.schema import GraphDef, MetaGraphDef, SavedModel
from graph_builder import FLOAT, LOCAL, ROOT, add, plan

WORKER = "/job:worker/task:1/device:GPU:0"
VARIABLES = b"\0the weights"


@cache
def recorded_models():
    with lzma.open(ROOT / "tests" / "data" / "models.jsonl.xz") as file:
        return [json.loads(line) for line in file]


@cache
def planned(gpus, config):
    return gpustream.plan(gpustream.parse_config(config), gpus=["t4"] * gpus, env={})


def faults_of(model, planned):
    try:
        place(model, planned)
    except PlacementError as error:
        return {fault.node: fault for fault in error.faults}
    return {}


@pytest.mark.parametrize("kind", ["graph", "module", "keras"])
def test_agrees_with_tensorflow_on_running_every_recorded_model(kind):
    verdicts = {
        (case["name"], gpus, config): (
            refusal is not None,
            bool(faults_of(base64.b64decode(case["model_base64"]), planned(gpus, config))),
        )
        for case in recorded_models()
        if case["name"].startswith(kind)
        for gpus, config, refusal in case["runs"]
    }
    assert {run: pair for run, pair in verdicts.items() if pair[0] != pair[1]} == {}
    assert len(verdicts) >= 240
    assert {theirs for theirs, _ in verdicts.values()} == {True, False}


def add_call(nodes, name, function, source):
    node = getattr(nodes, "node", nodes).add(name=name, op="PartitionedCall", input=[source])
    node.attr["f"].func.name = function
    for types in ("Tin", "Tout"):
        node.attr[types].list.type.append(FLOAT)


def add_function(graph, name, result):
    function = graph.library.function.add(ret={"y": result})
    function.signature.name = name
    function.signature.input_arg.add(name="x", type=FLOAT)
    function.signature.output_arg.add(name="y", type=FLOAT)
    return function.node_def


def calling(**pins):
    """For each keyword, a call of a function whose one node has that device."""
    graph = GraphDef()
    add(graph, "x", "Placeholder")
    for name, device in pins.items():
        add(
            add_function(graph, f"{name}_body", "act:activations:0"),
            "act",
            "Relu",
            "x",
            device=device,
        )
        add_call(graph, name, f"{name}_body", "x")
        add(graph, f"{name}_out", "Identity", name)
    return graph


def saved(graph, *served):
    meta = MetaGraphDef(meta_info_def={"tags": ["serve"]}, graph_def=graph)
    for name in served:
        meta.signature_def[name].inputs["x"].name = "x:0"
        meta.signature_def[name].outputs["y"].name = f"{name}_out:0"
    return SavedModel(saved_model_schema_version=1, meta_graphs=[meta])


@pytest.fixture(params=["saved_model.pb", "saved_model.pbtxt"])
def folder(request, tmp_path):
    """A SavedModel with two graphs, whose signature and variable are pinned to another job."""
    model = saved(calling(serve=WORKER, train=WORKER), "serve")
    model.meta_graphs[0].object_graph_def.nodes.add().variable.device = WORKER
    model.meta_graphs[0].object_graph_def.nodes.add()
    model.meta_graphs.add(meta_info_def={"tags": ["train"]}, graph_def=calling(train=WORKER))
    data = str(model).encode() if "txt" in request.param else model.SerializeToString()
    parts = {
        "variables/variables.index": VARIABLES,
        "assets.extra/warmup": b"w",
        "fingerprint.pb": b"",
    }
    for name, content in {request.param: data, **parts}.items():
        (tmp_path / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "model" / name).write_bytes(content)
    return tmp_path / "model"


def test_a_graph_too_small_to_optimize_refuses_a_pin_that_a_larger_one_tolerates():
    fault = faults_of(calling(f="/gpu:7"), plan())["f/act"]
    assert "asks for /device:GPU:7" in fault.reason
    assert faults_of(calling(f="/gpu:7"), plan(soft=True)) == {}
    (warning,) = place(calling(f="/gpu:7", g=""), plan()).warnings
    assert "allow_soft_placement is off" in warning
    assert warning.endswith("f/act")
    assert place(calling(f="/gpu:1", g=""), plan()).warnings == ()


def test_only_what_a_signature_or_the_loading_reaches_is_placed():
    graph = calling(serve="", train=WORKER)
    assert faults_of(saved(graph, "serve"), plan()) == {}
    assert (
        "signature 'train'" in faults_of(saved(graph, "serve", "train"), plan())["train/act"].reason
    )
    assert list(faults_of(graph, plan())) == ["train/act"]

    restored, initialized, sparse = (saved(graph, "serve") for _ in range(3))
    restored.meta_graphs[0].saver_def.restore_op_name = "train"
    initialized.meta_graphs[0].collection_def["legacy_init_op"].node_list.value.append("train_out")
    output = sparse.meta_graphs[0].signature_def["serve"].outputs["z"]
    output.composite_tensor.components.add().coo_sparse.values_tensor_name = "train:0"
    for model in (initialized, sparse):
        for data in (model.SerializeToString(), str(model).encode()):
            assert list(faults_of(data, plan())) == ["train/act"]
    assert "the restore op" in faults_of(restored, plan())["train/act"].reason


def test_a_datasets_function_is_placed_strictly_and_a_compiled_one_is_left():
    graph = calling(f="/gpu:7", g="")
    graph.node[1].attr["_XlaMustCompile"].b = True
    assert place(graph, plan()).warnings[0].endswith("runs them: f_body")
    add(graph, "mapped", "MapDataset", "x").attr["f"].func.name = "f_body"
    assert list(faults_of(graph, plan())) == ["mapped/act"]
    assert faults_of(graph, plan(soft=True)) == {}


def test_a_model_without_signatures_is_not_passed_in_silence():
    model = saved(calling(f=WORKER))
    model.meta_graphs[0].signature_def["__saved_model_init_op"].outputs["op"].name = "x"
    assert "has no signature" in place(model, plan()).warnings[0]


def test_a_function_that_calls_itself_is_said_to_be_unchecked():
    graph = calling(f="", g="")
    add_call(graph.library.function[0].node_def, "again", "f_body", "x")
    assert "limit of 64 levels" in place(graph, plan()).warnings[0]


def test_place_reports_functions_and_strict_fails_on_warnings(cli, tmp_path):
    path = tmp_path / "graph.pb"
    path.write_bytes(calling(f="/gpu:7", g="").SerializeToString())
    outcome = cli("place", path, "--gpu", "t4")
    assert outcome.code == 0
    assert "f/act Relu /gpu:7 /device:GPU:0 there is no" in " ".join(outcome.stdout.split())
    outcome = cli("place", path, "--gpu", "t4", "--strict", "--json")
    report = json.loads(outcome.stdout)
    assert (outcome.code, report["ok"], report["faults"]) == (1, False, [])
    assert report["runs"] == [{"name": "the graph", "function_nodes": 2}]
    assert [each["device"] for each in report["function_fallbacks"]] == [f"{LOCAL}GPU:0"]
    path.write_bytes(calling(f="/gpu:0", g="").SerializeToString())
    assert cli("place", path, "--gpu", "t4", "--strict").code == 0


def test_the_suggested_command_gives_a_whole_model_that_passes(cli, folder, tmp_path):
    outcome = cli("place", folder, "--gpu", "t4")
    assert outcome.code == 1
    assert f"gpustream strip {folder} --clear-devices -o DIR" in outcome.stderr
    target = tmp_path / "serving" / "1"
    outcome = cli("strip", folder, "--clear-devices", "-o", f"{target}/", "--json")
    assert json.loads(outcome.stdout)["devices_cleared"] == 4
    assert cli("place", target, "--gpu", "t4", "--strict").code == 0
    names = {path.name for path in folder.rglob("*")}
    assert {path.name for path in target.rglob("*")} == names - {"fingerprint.pb"}
    assert (target / "variables" / "variables.index").read_bytes() == VARIABLES
    assert b"worker" not in next(target.glob("saved_model.*")).read_bytes()
    assert load_graph(target, tags="train") == calling(train="")


def test_clearing_is_not_suggested_where_it_would_not_help(cli, tmp_path):
    graph = calling(f=WORKER)
    add(graph, "orphan", "Relu", "x", beside=["gone"])
    (tmp_path / "graph.pb").write_bytes(graph.SerializeToString())
    assert "Without its devices" not in cli("place", tmp_path / "graph.pb", "--gpu", "t4").stderr


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("model", "never overwritten"),
        ("model/variables/copy", "within the model"),
        ("model.pb", "as a directory"),
        ("copy", "dangling"),
    ],
)
def test_a_model_is_written_whole_or_not_at_all(cli, folder, target, cause):
    (folder / "dangling").symlink_to("gone")
    before = sorted(folder.parent.rglob("*"))
    outcome = cli("strip", folder, "--clear-devices", "-o", folder.parent / target)
    assert (outcome.code, sorted(folder.parent.rglob("*"))) == (2, before)
    assert cause in outcome.stderr


def test_a_bare_graph_is_cleared_into_a_file(cli, tmp_path):
    source, target = tmp_path / "in.pb", tmp_path / "out.pbtxt"
    source.write_bytes(calling(f=WORKER).SerializeToString())
    assert cli("strip", source, "-o", target).code == 2
    assert cli("strip", source, "--clear-devices", "-o", target).code == 0
    assert load_graph(target) == calling(f="")


@pytest.mark.parametrize("name", ["/physical_device:GPU:1", "physical_device:gpu:1"])
def test_a_physical_name_gets_the_logical_one_as_its_fix(name):
    graph = GraphDef()
    add(graph, "x", "Placeholder", device=name)
    assert faults_of(graph, plan(soft=True))["x"].fix == "ask for /device:GPU:1"
    with pytest.raises(gpustream.InputError, match=r"physical device.* /device:GPU:1"):
        DeviceName.parse(name)


def test_a_python_function_fails_a_model_and_is_a_warning_in_a_bare_graph():
    model = MetaGraphDef()
    add(model.graph_def, "x", "Placeholder")
    call = model.graph_def.node.add(name="y", op="PyFunc", input=["x"])
    for types in ("Tin", "Tout"):
        call.attr[types].list.type.append(FLOAT)
    assert "call Python functions: y" in place(model.graph_def, plan()).warnings[0]
    model.signature_def["serve"].outputs["y"].name = "y:0"
    assert "calls a Python function" in faults_of(model, plan())["y"].reason
    model.signature_def["serve"].outputs["y"].name = "x:0"
    assert not faults_of(model, plan())
