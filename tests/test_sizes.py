import pytest
from hypothesis import strategies as st

from fuzzing import fuzz
from gpustream import ConfigError
from gpustream._util.sizes import MAX_SIZE_BYTES, format_size, parse_size

TOTAL = 1000


@pytest.mark.parametrize(
    ("value", "nbytes"),
    [
        (4096, 4096),
        (8e9, 8 * 10**9),
        ("4096", 4096),
        ("8e9", 8 * 10**9),
        ("1_000 bytes", 1000),
        ("8GB", 8 * 10**9),
        ("8GiB", 8 << 30),
        (" 8\N{NO-BREAK SPACE}gib\n", 8 << 30),
        ("8Gi", 8 << 30),
        ("1.5MiB", 3 << 19),
        (".5 KiB", 512),
        ("4.35GB", 4_350_000_000),  # in floating point it is one less
        ("50%", 500),
        ("33.35 %", 333),
        ("100%", TOTAL),
    ],
)
def test_sizes(value, nbytes):
    assert parse_size(value, TOTAL) == nbytes


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (0, "from 1 byte"),
        (-1, "from 1 byte"),
        pytest.param(10**5000, "from 1 byte", id="huge"),
        ("9999TiB", "from 1 byte"),
        ("-8GiB", "positive"),
        (0.5, '"50%"'),
        (1.0, '"100%"'),
        (7.5, "write bytes"),
        ("0.5", "write bytes"),
        (float("nan"), "write bytes"),
        (float("inf"), "write bytes"),
        (True, "write bytes"),
        (None, "write bytes"),
        ("GiB", "write bytes"),
        ("8 gigs", "write bytes"),
        ("8G", "GiB for powers of 1024 or GB"),
        ("1,5GB", "comma"),
        ("0%", "above 0"),
        ("101%", "at most 100"),
        pytest.param("1" * 10**6, "longer than", id="long"),
    ],
)
def test_refusals_name_the_cause_briefly(value, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        parse_size(value, TOTAL)
    assert len(str(caught.value)) < 200


@fuzz(
    st.text("0123456789.,_+-e% \0kKMGTiB\N{SUPERSCRIPT TWO}\N{KELVIN SIGN}", max_size=10)
    | st.from_regex(r"[0-9._e]{1,8} ?([kMGT]i?B|%)?", fullmatch=True)
    | st.text()
    | st.floats()
    | st.integers()
    | st.binary()
)
def test_fuzz_anything_is_a_size_in_range_or_refused(value):
    try:
        nbytes = parse_size(value, 1 << 36)
    except ConfigError:
        return
    assert type(nbytes) is int
    assert 0 <= nbytes <= MAX_SIZE_BYTES


@fuzz(st.integers(1, 10**9), st.sampled_from([("kB", 1000), ("MB", 10**6), ("MiB", 1 << 20)]))
def test_fuzz_decimals_are_exact(thousandths, unit):
    text = f"{thousandths // 1000}.{thousandths % 1000:03}{unit[0]}"
    assert parse_size(text, TOTAL) == thousandths * unit[1] // 1000


def test_format():
    assert [format_size(n) for n in (8 << 30, 3 << 19, 512)] == [
        "8,192 MiB",
        "1.5 MiB",
        "512 bytes",
    ]
