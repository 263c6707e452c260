"""Each finding, from the smallest input that gives it."""

import re
from pathlib import Path

import pytest

import gpustream
from gpustream import Slice
from gpustream.config.notices import NOTICE_CODES
from gpustream.planning.findings import CODES
from gpustream.planning.gpus import PRESETS
from refusals import Refusal

MIB = 1 << 20
ENTRIES = "gpu_options.experimental.virtual_devices"
FRACTION = "gpu_options.per_process_gpu_memory_fraction"
RESERVE = "gpu_options.experimental.gpu_system_memory_size_in_mb"
MPS = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
OLD = {**PRESETS["t4"].to_json(), "compute_capability": "5.2"}
SMALL = {**PRESETS["t4"].to_json(), "sm_count": 4}


def options(body="", experimental=""):
    return f"gpu_options {{ {body} experimental {{ {experimental} }} }}"


def sliced(*entries, body="", experimental=""):
    return options(body, " ".join(f"virtual_devices {{ {e} }}" for e in entries) + experimental)


def plan(config, gpus="t4", env=None, sms=None):
    config = gpustream.parse_config(config, form="text") if isinstance(config, str) else config
    return gpustream.plan(config, gpus, env or {}, sms=sms)


def count(key, value):
    return f'device_count {{ key: "{key}" value: {value} }}'


def case(code, field, config, **host):
    return pytest.param(code, field, config, host, id=code)


TWO = sliced("memory_limit_mb: [64, 64]")
LIMITS = f"{ENTRIES}[0].memory_limit_mb"
PRIORITY = f"{ENTRIES}[0].priority"
CASES = [
    case("allocator-unknown", "gpu_options.allocator_type", options('allocator_type: "x"')),
    case("allocator-unknown", "GPUSTREAM_ALLOCATOR", None, env={"GPUSTREAM_ALLOCATOR": "x"}),
    case("allocator-uncapped", "TF_GPU_ALLOCATOR", "", env={"TF_GPU_ALLOCATOR": "cuda_malloc"}),
    case("checks-skipped", "", "", gpus=None),
    case(
        "copy-streams-invalid",
        "gpu_options.experimental.num_dev_to_dev_copy_streams",
        options("", "num_dev_to_dev_copy_streams: 5"),
    ),
    case("cpu-only", "", "", gpus=[]),
    case("device-count-ignored", 'device_count["gpu"]', count("gpu", 0)),
    case("device-filter-invalid", "device_filters[0]", 'device_filters: "job:ps"'),
    case("entry-count-mismatch", ENTRIES, sliced("", "")),
    case("fewer-gpus-than-asked", 'device_count["GPU"]', count("GPU", 2)),
    case("fraction-invalid", FRACTION, options("per_process_gpu_memory_fraction: nan")),
    case(
        "fraction-overridden",
        FRACTION,
        options("per_process_gpu_memory_fraction: 0.5"),
        env={"TF_DEVICE_MIN_SYS_MEMORY_IN_MB": "9"},
    ),
    case("fraction-serving-flag", FRACTION, options("per_process_gpu_memory_fraction: 0.5")),
    case("threads-serving-flag", "intra_op_parallelism_threads", "intra_op_parallelism_threads: 2"),
    case(
        "fraction-with-virtual-devices",
        FRACTION,
        sliced("", body="per_process_gpu_memory_fraction: 0.5"),
    ),
    case("gpu-dropped", "TF_MIN_GPU_MULTIPROCESSOR_COUNT", "", gpus=[SMALL, "t4"]),
    case("gpu-missing", ENTRIES, TWO, gpus=[]),
    case("gpu-missing", "slices[0].gpu", [Slice(gpu=1)]),
    case(
        "gpus-filtered-out", "TF_ENABLED_DEVICE_TYPES", "", env={"TF_ENABLED_DEVICE_TYPES": "CPU"}
    ),
    case("gpus-filtered-out", "device_filters", 'device_filters: "/device:gpu:0"'),
    case(
        "growth-overridden",
        "gpu_options.allow_growth",
        options("allow_growth: true"),
        env={"TF_FORCE_GPU_ALLOW_GROWTH": "false"},
    ),
    case("gpus-assumed", "CUDA_VISIBLE_DEVICES", "", env={"CUDA_VISIBLE_DEVICES": "GPU-8f"}),
    case("headroom-low", LIMITS, sliced("memory_limit_mb: [13000, 763]")),
    case("label-repeated", "slices[1].name", [Slice(name="a"), Slice(name="a")]),
    case("label-repeated", "slices[0].name", [Slice(name="/GPU:1"), Slice()]),
    case("limit-below-page", "slices[0].memory", [Slice(4096)]),
    case("fraction-invalid", FRACTION, options("per_process_gpu_memory_fraction: 40")),
    case("limit-in-bytes", f"{LIMITS}[0]", sliced("memory_limit_mb: 4294967296")),
    case("limit-invalid", f"{LIMITS}[1]", sliced("memory_limit_mb: [64, -1]")),
    case("limit-truncated", f"{LIMITS}[0]", sliced("memory_limit_mb: 64.5")),
    case("limits-exceed-free", LIMITS, sliced("memory_limit_mb: [14000, 912]")),
    case("limits-exceed-gpu", LIMITS, sliced("memory_limit_mb: [14000, 913]")),
    case("limits-exceed-gpu", "slices", [Slice("60%"), Slice("60%")]),
    case("limits-oversubscribed", "slices", [Slice("60%"), Slice("60%", grow=True)]),
    case(
        "limits-oversubscribed",
        LIMITS,
        sliced("memory_limit_mb: [9000, 9000]", body="allow_growth: true"),
    ),
    case("mps-limit", MPS, TWO, env={MPS: "0=1G"}),
    case("mps-limit-exceeded", MPS, TWO, env={MPS: "0=100M"}),
    case("no-cpu-device", 'device_count["CPU"]', count("CPU", 0)),
    case("no-gpu", "gpu_options", options("allow_growth: true"), gpus=[]),
    case("no-memory-left", "slices[1].memory", [Slice("99%"), Slice()]),
    case("not-acted-on", "gpu_options.force_gpu_compatible", options("force_gpu_compatible: true")),
    case("not-acted-on", "TF_GPU_THREAD_MODE", None, env={"TF_GPU_THREAD_MODE": "global"}),
    case(
        "ordinal-count-mismatch",
        f"{ENTRIES}[0].device_ordinal",
        sliced("memory_limit_mb: 64 device_ordinal: [0, 1]"),
    ),
    case("priorities-equal", PRIORITY, sliced("memory_limit_mb: [64, 64] priority: [-1, -1]")),
    case("priorities-equal", "slices", [Slice(priority="high"), Slice(priority=-5)]),
    case("priority-count-mismatch", PRIORITY, sliced("memory_limit_mb: [64, 64] priority: -1")),
    case(
        "priority-misassigned",
        PRIORITY,
        sliced("memory_limit_mb: [64, 32] priority: [-1, 0] device_ordinal: [1, 0]"),
    ),
    case("priority-out-of-range", "slices[0].priority", [Slice(priority=-6)]),
    case(
        "priority-unlikely", f"{PRIORITY}[0]", sliced("memory_limit_mb: 64 priority: -6"), gpus=None
    ),
    case("reserve-ignored", RESERVE, options("", "gpu_system_memory_size_in_mb: 99999")),
    case("session-refused", "experimental.use_tfrt", "experimental { use_tfrt: true }"),
    case(
        "setting-unused",
        RESERVE,
        sliced("memory_limit_mb: 64", experimental=" gpu_system_memory_size_in_mb: 9"),
    ),
    case(
        "setting-unused",
        "TF_FORCE_GPU_ALLOW_GROWTH",
        [Slice()],
        env={"TF_FORCE_GPU_ALLOW_GROWTH": "true"},
    ),
    case("shares-scaled", "slices[0].memory", [Slice("50%"), Slice("50%")]),
    case("sms-device-unknown", "sms", TWO, sms={"/GPU:2": 8}),
    case("sms-exceed-gpu", "sms", TWO, sms={"/GPU:0": 40}),
    case("sms-may-not-fit", "sms", TWO, gpus="h200", sms={"/GPU:0": 128}),
    case("sms-near-limit", "sms", TWO, gpus="b200", sms={"/GPU:0": 128}),
    case("sms-rounded", "sms", TWO, sms={"/GPU:0": 7}),
    case("sms-unsupported", "sms", TWO, gpus=OLD, sms={"/GPU:0": 8}),
    case(
        "thread-count-invalid", "intra_op_parallelism_threads", "intra_op_parallelism_threads: -1"
    ),
    case(
        "unified-memory",
        "gpu_options.experimental.use_unified_memory",
        options("", "use_unified_memory: true"),
    ),
    case(
        "unified-memory-unsupported",
        "gpu_options.experimental.use_unified_memory",
        options("", "use_unified_memory: true"),
        gpus=OLD,
    ),
    case("value-ignored", RESERVE, options("", "gpu_system_memory_size_in_mb: -1")),
    case("variable-fatal", "TF_GPU_THREAD_MODE", "", env={"TF_GPU_THREAD_MODE": "private"}),
    case(
        "variable-malformed",
        "TF_FORCE_GPU_ALLOW_GROWTH",
        "",
        env={"TF_FORCE_GPU_ALLOW_GROWTH": "1"},
    ),
    case("variable-misspelt", "CUDA_VISIBLE_DEVICE", "", env={"CUDA_VISIBLE_DEVICE": "0"}),
    case("variable-unknown", "TF_GPU_MEMORY_FRACTION", "", env={"TF_GPU_MEMORY_FRACTION": ".3"}),
    case(
        "visible-list-invalid",
        "gpu_options.visible_device_list",
        options('visible_device_list: "0,"'),
    ),
]
FROM_COMMANDS = {
    "limit-lost",
    "cpu-image",
    "empty-config",
    "gpu-shared",
    "gpus-unchecked",
    "host-unavailable",
    "unreadable",
    "setting-ignored",
    "setting-inherited",
    "setting-rejected",
}


@pytest.mark.parametrize(("code", "field", "config", "host"), CASES)
def test_finding_comes_alone_with_its_field_and_fix(code, field, config, host):
    findings = plan(config, **host).findings
    (finding,) = [each for each in findings if each.code == code]
    assert (finding.field, finding.severity) == (field, CODES[code])
    assert finding.message.endswith(".")
    assert finding.fix.endswith(".")
    assert [each for each in findings if each.severity != "note" and each != finding] == []


def test_every_code_is_tested_and_documented_under_its_severity():
    assert {each.values[0] for each in CASES} | FROM_COMMANDS == CODES.keys()
    page = (Path(__file__).parents[2] / "docs/findings.md").read_text()
    documented = {
        code: severity.lower()
        for severity, table in re.findall(r"### (Error|Warning|Note)s\n(.*?)(?=\n#|\Z)", page, re.S)
        for code in re.findall(r"^\| `([a-z-]+)` \|", table, re.M)
    }
    assert documented == {**CODES, **NOTICE_CODES}


def test_all_faults_come_at_once_with_errors_first():
    config = count("gpu", 1) + sliced(
        "memory_limit_mb: [0, 64] priority: [1]",
        body='per_process_gpu_memory_fraction: 0.5 visible_device_list: "x" allocator_type: "y"',
    )
    for gpus in ("t4", None, []):
        findings = [each for each in plan(config, gpus).findings if each.code != "gpu-missing"]
        assert {each.code for each in findings[:6]} == {
            "allocator-unknown",
            "fraction-with-virtual-devices",
            "limit-invalid",
            "priority-count-mismatch",
            "priority-out-of-range",
            "visible-list-invalid",
        }
        assert findings[6].code == "device-count-ignored"


def test_bad_visible_list_does_not_hide_a_bad_allocator():
    codes = {
        each.code for each in plan(options('visible_device_list: "9" allocator_type: "y"')).findings
    }
    assert codes >= {"visible-list-invalid", "allocator-unknown"}


def test_growing_slices_may_add_up_to_more_than_the_card():
    assert not plan([Slice("20%"), *[Slice("60%", grow=True)] * 3]).findings


def test_a_clean_config_has_no_findings():
    assert plan(sliced("memory_limit_mb: [4096, 8192] priority: [-1, 0]")).findings == ()


def test_a_reordered_device_keeps_the_priority_written_beside_its_limit():
    config = sliced("memory_limit_mb: [100, 200] priority: [-5, 0] device_ordinal: [1, 0]")
    found = [
        (d.memory_limit_bytes, d.priority, d.tensorflow_priority) for d in plan(config).devices
    ]
    assert found == [(200 * MIB, 0, -5), (100 * MIB, -5, 0)]


def test_without_gpus_what_depends_on_the_card_is_none():
    blind = plan(sliced("memory_limit_mb: 64", "", body='visible_device_list: "3,1"'), gpus=None)
    assert (blind.ok, blind.tensorflow_accepts, blind.gpus) == (True, None, None)
    assert [(d.gpu, d.memory_limit_bytes) for d in blind.devices] == [(3, 64 * MIB), (1, None)]
    assert plan("", gpus=None).devices == ()
    assert plan(count("CPU", 0), gpus=None).tensorflow_accepts is False


def test_only_a_limit_that_the_fraction_decided_is_marked_so():
    config = options("per_process_gpu_memory_fraction: 1")
    assert plan(config).devices[0].limit_from_fraction
    overridden = plan(config, env={"TF_DEVICE_MIN_SYS_MEMORY_IN_MB": "9"})
    assert not overridden.devices[0].limit_from_fraction
    assert not plan(config).unified_memory
    assert plan(options("per_process_gpu_memory_fraction: 1.01")).unified_memory


def test_servings_flag_is_not_mentioned_for_a_file_that_it_cannot_read(tmp_path):
    config = gpustream.parse_config(options("per_process_gpu_memory_fraction: 0.5"))
    (tmp_path / "a.pb").write_bytes(gpustream.dump_config(config, "binary"))
    (tmp_path / "a.pbtxt").write_text(gpustream.dump_config(config, "text"))
    assert plan(tmp_path / "a.pb").findings == ()
    assert [each.code for each in plan(tmp_path / "a.pbtxt").findings] == ["fraction-serving-flag"]


def test_an_even_split_over_many_gpus_is_refused_past_the_device_limit():
    config = options("", "num_virtual_devices_per_gpu: 512")
    assert len(plan(config, ["h200"] * 2).devices) == 1024
    Refusal("too-many-devices").check(["h200"] * 3, lambda gpus: plan(config, gpus))


@pytest.mark.parametrize("content", ["", "# to come\n", "{}", 'job_name: "worker"'])
def test_a_file_that_sets_nothing_is_pointed_out(tmp_path, content):
    (path := tmp_path / "config").write_text(content)
    assert [(each.code, each.severity) for each in plan(path).findings] == [
        ("empty-config", "note")
    ]
    assert plan(content.encode()).findings == ()


@pytest.mark.parametrize(("entry", "codes"), [("/gpu:0", []), ("CPU:0", ["value-ignored"])])
def test_a_visible_entry_is_a_gpu_whatever_its_type(entry, codes):
    planned = plan(options(f'visible_device_list: "{entry}"'))
    assert ([d.gpu for d in planned.devices], [f.code for f in planned.findings]) == ([0], codes)
