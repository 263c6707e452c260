"""What a plan passes or advises really opens on the simulator."""

import dataclasses
import re

import pytest

import gpustream
from gpustream import Slice
from gpustream.planning.gpus import PRESETS

MIB = 1 << 20
T4 = PRESETS["t4"]
GB10 = dataclasses.replace(T4, sm_count=48, compute_capability="12.1")


def codes(plan):
    return [each.code for each in plan.findings]


def limits_mib(plan):
    return [device.memory_limit_bytes // MIB for device in plan.devices]


@pytest.mark.parametrize(
    ("card", "shares"),
    [("t4", [50, 50]), ("a100-40gb-mig-1g.5gb", [25] * 4), ("l4", [100]), ("h200", [33, 67])],
)
def test_shares_of_the_whole_card_open(open_simulated, card, shares):
    slices = [Slice(f"{share}%") for share in shares]
    runtime = open_simulated(slices, simulate=card)
    assert codes(runtime.plan) == ["shares-scaled"]
    assert runtime.plan.devices == gpustream.plan(slices, card, {}).devices
    (whole,) = limits_mib(gpustream.plan({}, card, {}))
    for device, share in zip(runtime, shares, strict=True):
        assert device.memory_limit_bytes / MIB == pytest.approx(whole * share / sum(shares), abs=2)
        assert device.memory_stats()["reserved_bytes"] == device.memory_limit_bytes


@pytest.mark.parametrize(
    ("slices", "free_mib", "limits", "found"),
    [
        ([Slice("7456MiB"), Slice("50%")], 14_812, [7456, 6306], ["shares-scaled"]),
        ([Slice("50%"), Slice("49%")], 14_812, [7456, 7306], ["headroom-low"]),
        ([Slice("50%"), Slice("51%")], 14_812, [7456, 7605], ["limits-exceed-gpu"]),
        ([Slice("50%", grow=True)] * 2, 14_812, [7456] * 2, ["limits-exceed-free"]),
        ([Slice("40%")] * 2, 8000, [5964] * 2, ["limits-exceed-free"]),
        ([Slice("50%")] * 2, 8000, [6880] * 2, ["limits-exceed-free", "shares-scaled"]),
    ],
)
def test_only_percentages_are_scaled_and_only_to_an_idle_card(slices, free_mib, limits, found):
    plan = gpustream.plan(slices, dataclasses.replace(T4, free_bytes=free_mib * MIB), {})
    assert (limits_mib(plan), codes(plan)) == (limits, found)


def test_the_advised_limit_leaves_enough_headroom():
    (finding,) = gpustream.plan([Slice("14000MiB")], T4, {}).findings
    advised = re.search(r"at most ([\d,]+) MiB", finding.fix)[1].replace(",", "")
    assert gpustream.plan([Slice(f"{advised}MiB")], T4, {}).findings == ()


@pytest.mark.parametrize("card", ["t4", "l4", "h100-80gb", "h100-pcie", "h100-80gb-mig-2g.20gb"])
@pytest.mark.parametrize("asked", [[200], [200, None], [99, 101, None], [65, 9, 300]])
def test_the_counts_that_a_fix_names_open(open_simulated, card, asked):
    def slices(counts):
        return [Slice("8MiB", sms=count) for count in counts]

    finding = gpustream.plan(slices(asked), card, {}).findings[0]
    assert finding.code == "sms-exceed-gpu"
    named = [int(count) for count in re.findall(r"\d+", finding.fix.rpartition("such as")[2])]
    runtime = open_simulated(slices(named + [None] * (None in asked)), simulate=card)
    assert [device.sm_count for device in runtime][: len(named)] == named
    assert all(each.severity == "note" for each in runtime.plan.findings)


@pytest.mark.parametrize(
    ("card", "counts", "found"),
    [
        (GB10, [32, None], []),
        (GB10, [40, None], ["sms-may-not-fit"]),
        (GB10, [24, 16], ["sms-may-not-fit"]),
        (GB10, [32, 8], ["sms-near-limit"]),
        ("h100-80gb", [120, None], []),
        ("h100-80gb", [120, 8], ["sms-may-not-fit"]),
        ("rtx5090", [112, None], []),
        ("rtx5090", [160, None], ["sms-near-limit"]),
        ("rtx5090", [168, None], ["sms-may-not-fit"]),
    ],
)
def test_cards_that_form_fewer_groups_than_their_sms_suggest(card, counts, found):
    assert codes(gpustream.plan([Slice(sms=count) for count in counts], card, {})) == found
