"""A container is checked on the GPUs that it asks for, and Triton's instances on those it sees."""

import json

import pytest

import gpustream
from gpustream import InputError

POD = """apiVersion: v1
kind: Pod
spec:
  containers:
  - image: tensorflow/serving:2.19.0-gpu
    resources: {limits: {%s}}
"""
SERVICE = "services:\n  a:\n    image: tensorflow/serving:2.19.0-gpu\n    %s\n"
RESERVED = SERVICE % "deploy: {resources: {reservations: {devices: [{driver: nvidia, %s}]}}}"
RUN = "#!/bin/sh\ndocker run %s tensorflow/serving:2.19.0-gpu\n"
MODEL = 'platform: "tensorflow_savedmodel"\ninstance_group [\n{ %s }\n]\n'
MOUNTED = """kind: ConfigMap
metadata: {name: m}
data:
  file: |
    %s
---
apiVersion: v1
kind: Pod
spec:
  volumes: [{name: v, configMap: {name: m}}]
  containers:
  - image: app
    volumeMounts: [{name: v, mountPath: /etc}]
    resources: {limits: {nvidia.com/gpu: %d}}
"""
T4, L4, A10 = 40, 58, 72  # their SMs


def planned(text, gpus="t4,l4,a10"):
    return gpustream.plan(text.encode(), gpus, {})


def errors(plan):
    return [(each.code, each.line) for each in plan.findings if each.severity != "note"]


@pytest.mark.parametrize(
    ("text", "cards"),
    [
        (POD % "nvidia.com/gpu: 1", [T4]),
        (POD % "cpu: 2, nvidia.com/gpu: '2'", [T4, L4]),
        (POD.replace("limits", "requests") % "nvidia.com/gpu.shared: 1", [T4]),
        (POD % "nvidia.com/gpu: 1" + "    env: [{name: NVIDIA_VISIBLE_DEVICES, value: all}]", [T4]),
        (RESERVED % "count: 2", [T4, L4]),
        (RESERVED % "count: all", [T4, L4, A10]),
        (RESERVED % "device_ids: ['2']", [A10]),
        (SERVICE % "gpus: [{count: 1}]", [T4]),
        (SERVICE % "gpus: all", [T4, L4, A10]),
        (RUN % "--gpus 1", [T4]),
        (RUN % "--gpus=count=2", [T4, L4]),
        (RUN % "--gpus device=1", [L4]),
        (RUN % """--gpus '"device=1,2",capabilities=compute'""", [L4, A10]),
        (RUN % "--gpus all -e NVIDIA_VISIBLE_DEVICES=1", [T4, L4, A10]),
        (RUN % "--runtime=nvidia -e NVIDIA_VISIBLE_DEVICES=1", [L4]),
        (RUN % "--device nvidia.com/gpu=0 --device nvidia.com/gpu=2", [T4, A10]),
        ("NV_GPU=2 nvidia-docker run tensorflow/serving:1.15.0-gpu", [A10]),
    ],
)
def test_the_gpus_that_a_container_gets(text, cards):
    plan = planned(text)
    assert [gpu.sm_count for gpu in plan.gpus] == cards
    assert not errors(plan)
    assert not any("asks for no GPU" in each.message for each in plan.findings)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (POD % "cpu: 1", "asks for no GPU"),
        (POD % "nvidia.com/gpu: 0", "asks for no GPU"),
        (SERVICE % "restart: always", "asks for no GPU"),
        (RUN % "--rm", "asks for no GPU"),
        (RUN % "--gpus $COUNT", "as they are described"),
        (POD % "aliyun.com/gpu-mem: 4", "as they are described"),
        (POD % "nvidia.com/gpu: 3" + "    envFrom: [{secretRef: {name: s}}]", "Secret s"),
    ],
)
def test_what_cannot_be_applied_is_a_note(text, said):
    plan = planned(text)
    assert (len(plan.gpus), errors(plan)) == (3, [])
    assert any(said in each.message for each in plan.findings)


def test_a_mig_resource_gets_its_instance():
    plan = planned(POD % "nvidia.com/mig-1g.5gb: 1", "t4,a100-40gb")
    assert [gpu.name for gpu in plan.gpus] == ["NVIDIA A100 40GB MIG 1g.5gb"]


def test_a_mig_profile_that_is_not_known_is_a_note():
    plan = planned(POD % "nvidia.com/mig-1g.23gb: 1", "b200")
    assert errors(plan) == []
    assert any("as they are described" in each.message for each in plan.findings)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (POD % "nvidia.com/gpu: 2", 6),
        (POD % "nvidia.com/mig-1g.5gb: 1", 6),
        (RESERVED % "device_ids: ['0', '1']", 4),
        (SERVICE % "runtime: nvidia\n    environment: [NVIDIA_VISIBLE_DEVICES=1]", 5),
        (RUN % "--gpus device=3", 2),
    ],
)
def test_a_host_without_the_gpus_fails(text, line):
    assert errors(planned(text, "t4")) == [("gpu-missing", line)]


@pytest.mark.parametrize(
    ("content", "code"),
    [
        ('gpu_options { visible_device_list: "1" }', "visible-list-invalid"),
        ((MODEL % "gpus: [1]").replace("\n", " "), "code-fails"),
    ],
)
def test_a_mounted_config_is_for_its_containers_gpus(content, code):
    assert errors(planned(MOUNTED % (content, 1))) == [(code, 5)]
    assert errors(planned(MOUNTED % (content, 2))) == []


@pytest.mark.parametrize(
    ("group", "gpus", "loads"),
    [
        ("count: 2 kind: KIND_GPU gpus: [ 0, 1 ]", "t4,t4", True),
        ("count: 2 kind: KIND_GPU gpus: [ 0, 1 ]", "t4", False),
        ("gpus: 0 gpus: 2", "t4,t4", False),
        ("gpus: [0 # not 5\n]", "t4", True),
        ("kind: KIND_GPU", "none", False),
        ("kind: KIND_CPU", "none", True),
        ("count: 1", "none", True),
    ],
)
def test_tritons_instances_need_their_gpus(group, gpus, loads):
    found = [each for each in errors(planned(MODEL % group, gpus)) if each[0] != "no-gpu"]
    assert found == ([] if loads else [("code-fails", 3)])


@pytest.mark.parametrize(
    "text",
    [
        RUN % '--gpus "device=0,1"',
        MODEL % "kind: KIND_CPU gpus: [0]",
        "import tensorflow as tf\ntf.config.gpu.set_per_process_memory_fraction(0.5)",
        "tensorflow_model_server --tensorflow_session_parallelism=1 "
        "--tensorflow_intra_op_parallelism=1 --tensorflow_inter_op_parallelism=1",
    ],
)
def test_what_stops_on_every_host_fails_and_is_understood(cli, text, tmp_path):
    (path := tmp_path / "file").write_text(text)
    outcome = cli("validate", path, "--gpu", "t4,t4", "--json")
    [result] = json.loads(outcome.stdout)["results"]
    assert (outcome.code, [each["code"] for each in result["findings"]]) == (1, ["code-fails"])
    assert cli("validate", path, "--gpu", "t4", "--ignore", "code-fails").code == 1
    assert cli("settings", path, "--gpu", "t4").code == 1
    assert cli("validate", path, "--gpu", "t4", "--format", "github").stdout.count("::error") == 1
    with pytest.raises(InputError) as raised:
        gpustream.load_config(path)
    assert raised.value.line == result["findings"][0]["line"] > 0
