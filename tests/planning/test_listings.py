"""GPUs from nvidia-smi's output, TensorFlow's log and saved descriptions."""

import json
from pathlib import Path

import pytest
from hypothesis import strategies as st

import gpustream
from fuzzing import fuzz
from gpustream import ConfigError, Slice
from gpustream.planning.gpus import describe_host
from gpustream.planning.gpus.listings import read_listing

MIB = 1 << 20
DATA = Path(__file__).parents[1] / "data/listings"
SAMPLES = {
    "smi_L.txt": [(108, 40_326, 39_906)] * 2,
    "smi_L_mig.txt": [(60, 40_448, 40_023), (16, 9_856, 9_488)],
    "smi_query.csv": [(128, 24_111, 23_700)],
    "table.txt": [(142, 45_373, 43_943), (188, 97_250, 96_695)],
    "table_mig.txt": [(42, 19_968, 19_528)],
    "report.txt": [(58, 22_600, 21_810)],
    "report.xml": [(58, 22_600, 21_810)],
    "tf_start.log": [(40, 14_992, 14_992)],
}
IDLE_T4 = (40, 14_912, 14_812)
HEADING = "name, memory.total [MiB], compute_cap\n"


def figures(gpus):
    return [(gpu.sm_count, gpu.total_bytes // MIB, gpu.free_bytes // MIB) for gpu in gpus]


def created(mib, index=0, ordinal=0, name="Tesla T4", capability="7.5"):
    return (
        f"Created device /device:GPU:{index} with {mib} MB memory:  -> device: {ordinal}, "
        f"name: {name}, pci bus id: 0000:00:04.0, compute capability: {capability}\n"
    )


@pytest.fixture
def described(tmp_path):
    def describe(text, encoding="utf-8"):
        (tmp_path / "listing").write_bytes(text.encode(encoding))
        return describe_host(tmp_path / "listing")

    return describe


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_however_they_were_saved(described, name):
    text = (DATA / name).read_text()
    assert figures(described(text)) == SAMPLES[name]
    pasted = f"$ a command\n```\n{text}```\n".replace("\n", "\r\n")
    assert described(pasted, "utf-16") == described(text)


def test_descriptions_that_the_first_release_saved_open_whole():
    saved = json.loads((DATA / "saved_format_1.json").read_text())["gpus"]
    opened = [gpu.to_json() for gpu in describe_host(DATA / "saved_format_1.json")]
    assert len(saved) == 10
    for then, now in zip(saved, opened, strict=True):
        del then["preset"]
        assert then.items() <= now.items()


@pytest.mark.parametrize(
    ("text", "expected", "doubt"),
    [
        (HEADING + "Tesla T4, 15360, 7.5", [IDLE_T4], ""),
        (HEADING + "Tesla T4, 15109 MiB, [N/A]", [IDLE_T4], ""),  # an old driver's total
        (HEADING + "Tesla T4, 16384 MiB, 7.5", [(40, 15_936, 15_836)], ""),  # ECC off
        ('name;memory.total [MiB];compute_cap\n"Tesla T4";15.360;7,5\n;;', [IDLE_T4], ""),
        ("index, name, memory.used [MiB]\n0, T4, 9\n0, T4, 1000", [(40, 14_912, 13_812)], ""),
        ("index, name\n1.0, Tesla T4", [IDLE_T4], "only GPU 1"),
        ("Tesla T4, 15360 MiB\nTesla T4, 15360 MiB", [IDLE_T4] * 2, ""),
        ("0, Tesla T4, 9000", [IDLE_T4], "without a heading"),
        ("Tesla T4\nNVIDIA L4", [IDLE_T4, (58, 22_491, 22_301)], "PCI_BUS_ID"),
        (created(13_700) * 2 + created(13_700, 1, 1), [(40, 14_912, 14_750)] * 2, ""),
        (json.dumps({"log": created(13_762)}).replace(">", r"\u003e") + "\n{}", [IDLE_T4], ""),
        (
            "Created TensorFlow device (/device:GPU:0 with 13762 MB memory) -> physical GPU "
            "(device: 0, name: Tesla T4, pci bus id: 0000:00:04.0, compute capability: 7.5)",
            [IDLE_T4],
            "",
        ),
        (
            "GPU 0: Tesla T4 (UUID: GPU-8f)\nUnable to determine the device handle for GPU1",
            [IDLE_T4],
            "could not reach",
        ),
        (created(4096), [IDLE_T4], "taken as idle"),
        (created(14_900), [IDLE_T4], "taken as idle"),
        (created(7000) + created(6700, 1), [IDLE_T4], "taken as idle"),
    ],
)
def test_what_is_assumed_is_said(described, caplog, text, expected, doubt):
    assert figures(described(text)) == expected
    assert doubt in caplog.text
    assert bool(doubt) == bool(caplog.text)


@pytest.mark.parametrize(
    ("text", "limit_mib"),
    [
        (HEADING + "NVIDIA A40, 46068 MiB, 8.6", 46_068 - 900 - 260 - 1536),
        (created(43_000, name="NVIDIA A40", capability="8.6"), 43_000),
    ],
)
def test_a_card_that_is_not_built_in_has_its_memory_checked_and_not_its_sms(
    described, text, limit_mib
):
    gpus = described(text)
    assert (gpus[0].name, gpus[0].sm_count_is_estimate) == ("NVIDIA A40", True)
    assert gpustream.plan({}, gpus, {}).devices[0].memory_limit_bytes == limit_mib * MIB
    findings = gpustream.plan([Slice(sms=8)], gpus, {}).findings
    assert [each.code for each in findings] == ["sms-may-not-fit"]


TABLE = (DATA / "table.txt").read_text()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "lists no GPU"),
        ("NVIDIA-SMI has failed because it couldn't communicate", "lists no GPU"),
        ("GPU 0: NVIDIA A40 (UUID: GPU-1)", "'NVIDIA A40' is no built-in card"),
        ("GPU 0: Tesla T4 (UUID: GPU-1)\nGPU 1: Tesla T4 (UU", "line 2"),
        ("GPU 0: Tesla T4 (UUID: GPU-1)\nGPU 0: Tesla T4 (UUID: GPU-2)", "one host to a file"),
        (HEADING, "no GPU under it"),
        ("memory.total [MiB]\n15360 MiB", "no name column"),
        (HEADING + "Tesla T4, 15 GiB, 7.5", "line 2: '15 GiB' is not a number of MiB"),
        (HEADING + "Tesla T4, 15360", "2 values under 3 headings"),
        ("name, memory.total\nNVIDIA A40, 46068", "lacks its compute capability"),
        ("name, memory.total, memory.free\nT4, 15360, 16000", "over its total"),
        ("name, mig.mode.current\nNVIDIA H100 NVL, Enabled", "MIG mode"),
        ("Tesla T4, 15360\nNVIDIA A40, 46068", "line 2: names no built-in card"),
        (TABLE.replace("RTX PRO 6000 Blac", "GeForce ").replace("97887", "24564"), "cut short"),
        (TABLE[: TABLE.index("| N/A")], "no memory for GPU 0"),
        ((DATA / "report.xml").read_text()[:-30], "damaged or cut short"),
        (created(13_700) + created(13_700, 1, 1)[:60], "line 2"),
    ],
)
def test_refusals_name_the_cause(described, text, cause):
    with pytest.raises(ConfigError, match=f"listing: .*{cause}"):
        described(text)


def test_a_listings_uuids_settle_the_mask():
    def plan(mask):
        return gpustream.plan({}, DATA / "smi_L_mig.txt", {"CUDA_VISIBLE_DEVICES": mask})

    assert (figures(plan("MIG-bbbb").gpus), plan("MIG-bbbb").findings) == ([(16, 9856, 9488)], ())
    assert [each.code for each in plan("MIG-cccc").findings] == ["variable-malformed", "cpu-only"]
    assert [each.code for each in plan("0,1").findings] == ["gpus-assumed"]


@fuzz(st.sampled_from(list(SAMPLES)), st.floats(0, 1), st.integers(0, 40), st.text(max_size=3))
def test_a_damaged_listing_is_read_or_refused(name, place, length, patch):
    text = (DATA / name).read_text()
    start = int(place * len(text))
    try:
        gpus = read_listing(text[:start] + patch + text[start + length :], name)
    except ConfigError:
        return
    assert gpus is None or 0 < len(gpus) <= len(SAMPLES[name])


@pytest.mark.parametrize(
    "device",
    ["/device:GPU:0) -> (", "/task:0/device:GPU:0 with 14780 MB memory) -> physical GPU ("],
)
def test_the_logs_of_early_releases(device, tmp_path):
    card = "device: 0, name: Tesla V100-SXM2-16GB, pci bus id: 0:6:0.0, compute capability: 7.0)"
    (path := tmp_path / "log").write_text(f"Creating TensorFlow device ({device}{card}")
    assert [gpu.free_bytes >> 20 for gpu in describe_host(path)] == [15_830]
