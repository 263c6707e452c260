"""What a container, MPS or a made-up variable does to a plan."""

import pytest

import gpustream
from gpustream.planning.gpus import PRESETS

MPS = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
UUID = "00000000-1111-2222-3333-444444444444"
HALF = {"gpu_options": {"per_process_gpu_memory_fraction": 0.5}}
GROWING_HALF = {"gpu_options": {**HALF["gpu_options"], "allow_growth": True}}


def about(plan, name):
    (finding,) = [each for each in plan.findings if each.field == name]
    return finding


def sm_counts(plan):
    return [plan.gpus[device.gpu].sm_count for device in plan.devices]


@pytest.mark.parametrize(
    ("mask", "said"),
    [
        (f"GPU-{UUID}", "taken for GPU 0"),
        (f"MIG-{UUID}", "an instance is smaller"),
        (f"MIG-GPU-{UUID}/1/0", "an instance is smaller"),
    ],
)
def test_a_uuid_is_not_malformed_because_a_preset_has_none(mask, said):
    plan = gpustream.plan({}, "a100-40gb", {"CUDA_VISIBLE_DEVICES": mask})
    assert (sm_counts(plan), [each.severity for each in plan.findings]) == ([108], ["note"])
    assert said in plan.findings[0].message


@pytest.mark.parametrize(
    ("gpus", "mask", "counts", "malformed"),
    [
        ("t4,l4", "GPU-aa,GPU-bb", [40, 58], False),
        ("t4", "GPU-aa,GPU-bb", [40], False),
        ("t4,l4", "GPU-aa,GPU-aa", [], True),
        ("t4", "GPU-zero", [], True),
        ([{**PRESETS["t4"].to_json(), "uuid": "GPU-aa"}], "GPU-bb", [], True),
    ],
)
def test_uuids_that_can_be_ruled_out(gpus, mask, counts, malformed):
    plan = gpustream.plan({}, gpus, {"CUDA_VISIBLE_DEVICES": mask})
    assert sm_counts(plan) == counts
    assert any(each.code == "variable-malformed" for each in plan.findings) == malformed


@pytest.mark.parametrize(
    ("value", "mask", "counts"),
    [
        ("1", None, [58]),
        ("2,0", None, [40, 132]),
        ("1,2", "1", [132]),
        ("nvidia.com/gpu=2", None, [132]),
        ("none", None, []),
        ("void", None, [40, 58, 132]),
        ("7", None, [40, 58, 132]),
    ],
)
def test_a_container_picks_before_cuda_does(value, mask, counts):
    env = {"NVIDIA_VISIBLE_DEVICES": value} | ({"CUDA_VISIBLE_DEVICES": mask} if mask else {})
    plan = gpustream.plan({}, "t4,l4,h200", env)
    assert (sm_counts(plan), about(plan, "NVIDIA_VISIBLE_DEVICES").severity) == (counts, "note")


def test_a_container_with_every_gpu_is_not_mentioned():
    assert gpustream.plan({}, "t4", {"NVIDIA_VISIBLE_DEVICES": "all"}).findings == ()


def test_this_processs_container_has_picked_already(monkeypatch):
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "1")
    assert sm_counts(gpustream.plan({}, "t4,l4")) == [40, 58]


@pytest.mark.parametrize(
    ("config", "value", "severity", "said"),
    [
        (HALF, "0=4G", "warning", "4,096 MiB of GPU 0, and its devices take 7,456 MiB"),
        (HALF, f"GPU-{UUID}=512MB", "warning", "512 MiB"),
        (GROWING_HALF, "0=4G", "note", "cannot grow"),
        ({}, "0=4G", "note", "get about 3,046 MiB"),
        (HALF, "0=10G", "note", "libraries included"),
        (HALF, "1=4G", "note", "not checked"),
        (HALF, "4GB", "note", "not in MPS's form"),
    ],
)
def test_mps_warns_only_of_what_would_fail(config, value, severity, said):
    plan = gpustream.plan(config, "t4", {MPS: value})
    assert about(plan, MPS).severity == severity
    assert said in about(plan, MPS).message
    assert plan.devices == gpustream.plan(config, "t4", {}).devices


@pytest.mark.parametrize(
    ("name", "instead"),
    [
        ("TF_GPU_MEMORY_FRACTION", "per_process_gpu_memory_fraction"),
        ("PER_PROCESS_GPU_MEMORY_FRACTION", "per_process_gpu_memory_fraction"),
        ("XLA_PYTHON_CLIENT_MEM_FRACTION", "per_process_gpu_memory_fraction"),
        ("TF_MEMORY_LIMIT", "memory_limit_mb"),
        ("TF_ALLOW_GROWTH", "TF_FORCE_GPU_ALLOW_GROWTH=true"),
        ("TENSORFLOW_INTRA_OP_PARALLELISM", "TF_NUM_INTRAOP_THREADS"),
        ("TF_VISIBLE_GPUS", "CUDA_VISIBLE_DEVICES"),
        ("CUDA_MPS_PINNED_DEVICE_MEMORY_LIMIT", MPS),
    ],
)
def test_a_made_up_variable_gets_a_note_with_what_does_the_job(name, instead):
    (finding,) = gpustream.plan({}, "t4", {name: "1"}).findings
    assert (finding.code, finding.severity) == ("variable-unknown", "note")
    assert instead in finding.fix


def test_variables_that_others_read_are_not_called_made_up():
    names = "TF_VAR_gpu_memory_limit TF_GPU_CUPTI_FORCE_CONCURRENT_KERNEL OMP_NUM_THREADS"
    assert gpustream.plan({}, "t4", dict.fromkeys(names.split(), "1")).findings == ()
