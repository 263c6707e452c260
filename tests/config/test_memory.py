"""What Python holds while it reads stays within 10 times the file. The benchmark has every form."""

import tracemalloc

import pytest

from gpustream import InputError, parse_config, plan
from gpustream.config import ConfigProto
from gpustream.config.formats.wrappers import serving_text

CONFIG = ConfigProto(device_filters=[f"/job:a/task:{number}" for number in range(3000)])
DATA = CONFIG.SerializeToString()
COMMENTED = "".join(f'"{each}", // a\n' for each in CONFIG.device_filters)
SHORT = ConfigProto(device_filters=["ab"] * 30_000)
ARRAY = ConfigProto(device_filters=CONFIG.device_filters[:400])
TEXTS = {
    "hex": (DATA.hex(" "), CONFIG),
    "json": (f'{{"deviceFilters": [{COMMENTED}]}}', CONFIG),
    "short values": ('{"deviceFilters": [' + ",".join(['"ab"'] * 30_000) + "]}", SHORT),
    "serving": (serving_text(CONFIG), CONFIG),
    "array": (f"char config[] = {{{', '.join(map(hex, ARRAY.SerializeToString()))}}};", ARRAY),
    "string": (
        'config = b"' + "".join(map("\\x{:02x}".format, ARRAY.SerializeToString())) + '"',
        ARRAY,
    ),
}
JOBS = "".join(f'job {{ name: "worker-{number}" }}\n' for number in range(3000))


@pytest.mark.parametrize(
    "form", ["hex", "json", *(pytest.param(f, marks=pytest.mark.soak) for f in list(TEXTS)[2:])]
)
def test_peak(form):
    text, config = TEXTS[form]
    data = text.encode()
    assert parse_config(data) == config  # and its modules are imported
    tracemalloc.start()
    try:
        parse_config(data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * len(data)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"cluster_def {{\n{JOBS}job {{ nme: 1 }}\n{JOBS}}}", "line 3002: .*cluster_def.job.name"),
        (f"cluster_def {{\n{JOBS}}}\ncluster_def {{}}", r"line 3003: .*twice \(first on line 1\)"),
        (f"cluster_def {{\n{JOBS}", "line 1: cluster_def is never closed"),
        (f"cluster_def {{ job {{\n{JOBS}}}", "line 1: cluster_def is never closed"),
        ("device_filters: [" + '"a", ' * 5000 + "1" + ', "a"' * 5000 + "]", "filters takes a"),
        ("allow_soft_placement: true\n" + "#\n" * 9000 + "a {" * 101, "deeper than the limit"),
    ],
    ids=range(6),
)
def test_a_fault_far_into_a_file_is_explained(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_config(text)


def test_python_too_long_to_follow_may_still_hold_the_bytes():
    text = "import tensorflow\n" + f"# {'a' * 1000}\n" * 1100 + 'config = b"\\x38\\x01"\n'
    assert parse_config(text) == ConfigProto(allow_soft_placement=True)


def test_a_map_of_many_keys_does_not_give_as_many_findings():
    config = ConfigProto(device_count={f"KEY_{number}": 1 for number in range(500)})
    findings = plan(config, gpus="t4", env={}).findings
    assert sum(finding.code == "device-count-ignored" for finding in findings) == 100


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (b"\x22\x01\xff", "device_filters is not UTF-8 at offset {2}"),
        (b"\x3a\x01\x01", r"\(allow_soft_placement\) at offset {0} has the wrong wire type"),
        (b"\x0a\x02\x18\x01", "field 3 at offset {2} is neither key nor value of device_count"),
        (b"\x32\x09\x09" + b"\xff" * 8, "per_process_gpu_memory_fraction is NaN .bytes {3}-"),
    ],
)
def test_a_fault_in_the_middle_of_long_bytes_is_found(damage, cause):
    with pytest.raises(InputError, match=cause.format(*range(len(DATA), len(DATA) + 4))):
        parse_config(DATA + damage + DATA, form="binary")


def test_a_dockerfile_has_a_limit_of_variables():
    lines = "".join(f"ENV A{number}=1\n" for number in range(1002))
    with pytest.raises(InputError, match="line 1003: more variables than the limit of 1,000"):
        parse_config(f"FROM tensorflow/serving\n{lines}")
