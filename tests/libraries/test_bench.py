"""`bench --torch`, for correctness only. The models are cut to a few layers where they run."""

import json

import pytest

from gpustream import Runtime, Slice
from gpustream.bench import players, runner
from gpustream.bench.arms import Arms, Setting
from gpustream.bench.experiment import Experiment
from gpustream.bench.traffic import Window
from gpustream.bench.tuning import Trials
from gpustream.cli.main import main
from gpustream.interop.torch import uncapped_memory_stats

pytestmark = pytest.mark.route("install")


@pytest.fixture
def small(torch, monkeypatch):
    from gpustream.bench import torch_loads, torch_models

    monkeypatch.setattr(torch_models, "_BLOCKS_A_STAGE", (1,))
    monkeypatch.setattr(torch_models, "_ENCODER_LAYERS", 1)
    monkeypatch.setattr(torch_models, "VOCABULARY", 100)
    monkeypatch.setattr(torch_loads, "_TRAINING_BATCH", 2)
    monkeypatch.setattr(players, "_WARM_UP_CALLS", 1)
    monkeypatch.setattr(runner, "_WARM_UP", Window([0], 1))
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    return torch_loads


def bench(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(
            ["bench", "--torch", "--arrivals=uniform", "--rate=100", "--duration=0.02", *arguments]
        )
    return ended.value.code


def test_the_models_have_the_published_sizes(torch):
    from gpustream.bench import torch_models

    with torch.device("meta"):
        models = torch_models.resnet50(), torch_models.bert()
    sizes = [sum(each.numel() for each in model.parameters()) for model in models]
    assert sizes == [25_557_032, 109_482_240 - 2 * 768]  # BERT-base, less its two segment vectors


def test_every_load_runs_in_every_arm_and_in_the_peer(small, tmp_path):
    assert bench("-o", str(tmp_path / "result.json")) == 0
    result = json.loads((tmp_path / "result.json").read_text())
    loads = ("resnet50-eager", "resnet50-graph", "bert-eager", "bert-graph")
    arms = ("alone", "equal", "priority", "inverted", "paced", "partition", "peer")
    ran = [(arm["load"], arm["name"], arm["samples"]) for arm in result["arms"]]
    assert ran == [(load, arm, 2) for load in loads for arm in arms]
    assert result["arms"][-1]["urgent_priority"] < result["arms"][-1]["background_priority"]
    assert "torch" in result["made_with"]


def test_a_tuning_can_try_one_partition_after_another(small):
    experiment = Experiment(torch=True, load="bert-graph", arrivals="uniform", duration_s=0.01)
    slices = [Slice("1GiB", priority="high"), Slice("1GiB")]
    with Runtime(slices) as runtime, runner.open_runner(runtime, experiment) as opened:
        trials = Trials(opened)
        trials.begin(Setting())
        results = [trials.measure(Setting(sms=sms)) for sms in (16, 32)]
        assert opened.arms.left_out == []
        assert [result.urgent_sm_count for result in results] == [16, 32]


def test_the_peer_has_neither_our_streams_nor_our_memory(small):
    with Runtime([Slice("1GiB", priority="high"), Slice("1GiB")]) as runtime:
        arms = Arms(runtime)
        ours = next(arm for arm in arms.open(False, None)[0] if arm.name == "priority")
        peer = arms.adopt(small.peer_of(ours)).urgent
        request, _ = small.workloads("resnet50-eager")
        before = uncapped_memory_stats()["in_use_bytes"]
        with peer.use():
            request(peer)()
        assert runtime[0].memory_stats()["in_use_bytes"] == 0
        assert uncapped_memory_stats()["in_use_bytes"] > before
        peer.synchronize()
        assert peer.torch_stream.query()
        with ours.urgent.use():
            request(ours.urgent)()
        assert runtime[0].memory_stats()["in_use_bytes"] > 0
        arms.close()
