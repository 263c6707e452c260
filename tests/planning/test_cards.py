"""The built-in cards: their names, and their figures against public logs."""

import re
from pathlib import Path

import pytest

import gpustream
from gpustream import ConfigError
from gpustream.planning.gpus import PRESETS, cards, describe_host

MIB = 1 << 20


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("Tesla T4", "t4"),
        ("Tesla-T4-SHARED", "t4"),
        ("nvidia-tesla-t4", "t4"),
        ("nvidia.com/gpu.product=NVIDIA-L40S", "l40s"),
        ("cloud.google.com/gke-accelerator: nvidia-tesla-a100", "a100-40gb"),
        ("nvidia-tesla-v100", "v100-16gb"),
        ("nvidia-h100-mega-80gb", "h100-80gb"),
        ("nvidia-h200-141gb", "h200"),
        ("Tesla V100-SXM2-32GB", "v100-32gb"),
        ("NVIDIA A10", "a10"),
        ("NVIDIA-A10G", "a10g"),
        ("NVIDIA A100 80GB PCIe", "a100-80gb"),
        ("NVIDIA H100 80GB HBM3", "h100-80gb"),
        ("NVIDIA-H100-PCIe", "h100-pcie"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA-B200", "b200"),
        ("NVIDIA GeForce RTX 5090", "rtx5090"),
        ("NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition", "rtx-pro-6000"),
        ("A100-SXM4-40GB-MIG-1g.5gb", "a100-40gb-mig-1g.5gb"),
        ("NVIDIA-A100-SXM4-80GB-MIG-1g.10gb-SHARED", "a100-80gb-mig-1g.10gb"),
        ("NVIDIA H100 PCIe MIG 1g.10gb+me", "h100-pcie-mig-1g.10gb"),
    ],
)
def test_names_that_tools_print(name, preset):
    assert describe_host(name) == (PRESETS[preset],)


def test_every_preset_goes_by_its_key_and_by_the_name_that_it_prints():
    for key, gpu in PRESETS.items():
        assert describe_host(key) == describe_host(gpu.name) == (gpu,)


@pytest.mark.parametrize(
    "name",
    ["a40", "l40", "NVIDIA H200 NVL", "h20", "rtx3090ti", "RTX 4090 D", "t400", "A30-MIG-1g.6gb"],
)
def test_no_other_card_is_offered_for_an_unknown_one(name):
    with pytest.raises(ConfigError, match="gpus --idle --json") as refusal:
        describe_host(name)
    assert not set(re.split(r"[ ',;]", str(refusal.value))) & PRESETS.keys()


@pytest.mark.parametrize(
    ("name", "offered"),
    [
        ("A100", "'a100-40gb' or 'a100-80gb'"),
        ("Tesla V100", "'v100-16gb' or 'v100-32gb'"),
        ("nvidia.com/mig-1g.5gb", "'a100-40gb-mig-1g.5gb'"),
        ("a100-mig-1g.10gb", "'a100-40gb-mig-1g.10gb' or 'a100-80gb-mig-1g.10gb'"),
    ],
)
def test_a_name_that_does_not_settle_the_card_is_refused_with_its_variants(name, offered):
    with pytest.raises(ConfigError, match=re.escape(f"(did you mean {offered}?)")):
        describe_host(name)


@pytest.mark.parametrize(
    ("preset", "lowest", "highest"),
    [
        ("t4", 13_627, 13_949),
        ("v100-16gb", 14_518, 14_785),
        ("v100-32gb", 30_976, 31_134),
        ("l4", 20_549, 20_967),
        ("a100-40gb", 38_068, 38_482),
        ("a100-80gb", 78_945, 79_261),
        ("h100-80gb", 78_753, 78_773),  # one figure, 78,763
        ("rtx3090", 21_342, 22_455),
        ("rtx4090", 21_286, 22_288),
        ("a100-40gb-mig-1g.5gb", 3_016, 3_036),  # one figure, 3,026
    ],
)
def test_the_default_limit_is_what_public_logs_show(preset, lowest, highest):
    assert lowest <= gpustream.plan({}, preset, {}).devices[0].memory_limit_bytes // MIB <= highest


def test_an_idle_h200_has_the_free_memory_that_public_logs_show():
    assert 139.2 <= gpustream.plan({}, "h200", {}).gpus[0].free_bytes / 2**30 <= 139.3


def test_every_figure_has_a_source_and_every_source_a_figure():
    data = cards.tomllib.loads(Path(cards.__file__).with_suffix(".toml").read_text())
    cited = set()
    for card in data["cards"].values():
        figures = card.keys() - {"name", "also_called", "labels", "mig"}
        assert len(figures) == 5
        cited |= {card[figure][1] for figure in figures}
        cited |= {source for _, source in card.get("mig", {}).values()}
    assert cited == data["sources"].keys()


def test_a_hosts_file_wins_over_a_card_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "b200").write_text('["t4"]')
    (tmp_path / "l4").write_text("notes")
    assert describe_host(["b200", "l4"]) == (PRESETS["t4"], PRESETS["l4"])
