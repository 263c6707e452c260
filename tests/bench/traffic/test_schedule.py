import contextlib
import itertools
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpustream import InputError
from gpustream.bench.traffic import arrivals_file
from gpustream.bench.traffic.arrivals_file import read_arrivals
from gpustream.bench.traffic.schedule import Traffic

MS = 1_000_000


def times_ns(traffic):
    windows = traffic.windows()
    starts = itertools.accumulate((window.length_ns for window in windows), initial=0)
    return [s + t for s, window in zip(starts, windows, strict=False) for t in window.arrivals_ns]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("arrivals") / "times.csv"

    def save(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def test_the_default_has_2000_samples_and_seven_turns_at_it_fit_in_90_seconds():
    for seed in range(20):
        traffic = Traffic("poisson", 200, None, seed)
        assert len(times_ns(traffic)) >= 2000
    assert 7 * traffic.duration_s < 90


def test_poisson_gaps_are_exponential_and_follow_the_seed():
    first, again, other = (times_ns(Traffic("poisson", 1000, 10, seed)) for seed in (1, 1, 2))
    assert first == again != other
    gaps = [later - earlier for earlier, later in itertools.pairwise(first)]
    assert statistics.fmean(gaps) == pytest.approx(MS, rel=0.03)
    assert statistics.pstdev(gaps) == pytest.approx(MS, rel=0.05)


def test_windows_lose_no_arrival():
    assert times_ns(Traffic("uniform", 4, 7, 0)) == list(range(0, 7000 * MS, 250 * MS))


def test_a_file_sets_the_rate_and_a_duration_takes_its_start(saved):
    path = saved("10\n11\n12\n13\n")
    traffic = Traffic(path, None, None, 0)
    assert (traffic.rate, traffic.duration_s, len(times_ns(traffic))) == (1, 4, 4)
    assert times_ns(Traffic(path, None, 2, 0)) == [0, 1000 * MS]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("poisson", 0, 1, 0), "the rate must be"),
        (("poisson", float("nan"), 1, 0), "the rate must be"),
        (("poisson", "9", 1, 0), "the rate must be"),
        (("poisson", 1, float("inf"), 0), "the duration must be"),
        (("poisson", 1, 1, -1), "the seed must be"),
        (("poisson", 1000, 1001, 0), "limit of 1,000,000 requests"),
        (("poisson", 0.001, 0.01, 0), "no request arrives"),
        (("poison", None, 1, 0), "poisson"),
        (("times.csv", 5, 1, 0), "sets the rate"),
        (("missing.csv", None, 1, 0), "missing.csv: cannot be read"),
    ],
)
def test_bad_traffic(arguments, cause):
    with pytest.raises(InputError, match=cause):
        Traffic(*arguments).windows()


@pytest.mark.parametrize(
    "content",
    [
        "0\n0.25\n1.5\n",
        "0\r\n\r\n.25 # the second\r\n1.5e0",
        "0\n0.25\n1.5\n".encode("utf-16"),
        "\ufeffArrivals on Monday\n\ntime\n10\n10.25\n11.5\n",
        "1.5\n0.25\n0\n",
        "0\n0,25\n1,5\n",
        "0 ms\n250ms\n1.5 s\n",
        "1748779200.000000001\n1748779200.250000001\n1748779201.500000001\n",
        "// from the log\n[0, 0.25,\n 1.5]",
        "```\n0 0.25 1.5\n```",
        "# time_ms\n0\n250\n1500\n",
        "# taken 5 ms after the start\n0\n0.25\n1.5\n",
        "gap_ms\n40\n250\n1250\n",
        'id,arrival_ms,path\n1,0,/a#b\n2,250,"/c,d"\n3,1500,/e\nTotal,1750,\n',
        "id;Time (\N{MICRO SIGN}s)\n7;0\n8;250000,0\n9;1500000\n",
        "user\tstart\nann\t0\nbob\t0.25\nann\t1.5\n",
        "2025-06-01T23:59:59Z\n2025/06/01 23:59:59.25\n2025-06-02T02:00:00.5+02:00\n",
    ],
)
def test_files_as_people_save_them(saved, content):
    assert read_arrivals(saved(content)) == [0, 250 * MS, 1500 * MS]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has no arrival times"),
        ("time_s\n", "line 1: 'time_s' is not a time"),
        ("0\nsoon\n", "line 2: 'soon' is not a time"),
        ("0\n#N/A\n1\n", "line 2: '#N/A' is not a time"),
        ("[null, 1, 2]", "line 1: 'null' is not a time"),
        ("time_ms\nabout 0\n1\n", "line 2: 'about 0' is not a time"),
        ("id,arrival_ms\n1,\n2,5\n", "line 2: '' is not a time"),
        ("id,arrival_ms\n1,#DIV/0!\n2,5\n", "line 2: '#DIV/0!' is not a time"),
        ("0\n-1\n", "line 2: -1 is negative"),
        ("1,0.5\n2,0.7\n", "line 1: any of 2 columns"),
        ("time_ms\n5\n1,250\n", "line 3: the comma in '1,250' may mark thousands"),
        ("12:00:00\n45809.5\n", "line 2: '45809.5' has another form"),
        ("2025-13-01T12:00:00\n", "line 1: .* is not a time"),
        ("174877920000\n", "too large for seconds"),
        ("0\n5000\n", "span 5,000 s, and the limit is 3,600"),
        ("3\n1\n4\n1\n5\n2\n", "line 2: the times go down about as often as up"),
        (b"\x89PNG\r\n", "byte 0 is not utf-8 text"),
    ],
)
def test_files_that_are_damaged_or_ambiguous(saved, content, cause):
    with pytest.raises(InputError, match=rf"times\.csv: .*{cause}"):
        read_arrivals(saved(content))


@pytest.mark.parametrize("separator", ["\n", ", "])
def test_the_limit_on_arrivals(saved, monkeypatch, separator):
    monkeypatch.setattr(arrivals_file, "MOST_REQUESTS", 10)
    assert len(read_arrivals(saved(separator.join("1" * 10)))) == 10
    with pytest.raises(InputError, match="limit of 10 arrivals"):
        read_arrivals(saved(separator.join("1" * 11)))


PIECES = [
    *"-,;[]#\"': \t\n\n\n\0\x0b\u0663\xb2",
    *("0", "1", "25", ".5", "1e99", "nan", "12:00:00", "2025-06-01T", "+99:99"),
    *("ms", "s", "time", "gap_ms", "arrival", "total"),
]


@pytest.mark.parametrize("examples", [400, pytest.param(30_000, marks=pytest.mark.soak)])
def test_any_text_gives_times_or_a_message(saved, examples):
    @settings(max_examples=examples)
    @given(st.lists(st.sampled_from(PIECES), max_size=16).map("".join))
    def check(text):
        with contextlib.suppress(InputError):
            times = read_arrivals(saved(text))
            traffic = Traffic(saved(text), None, None, 0)
            assert len(times_ns(traffic)) == len(times)
            assert traffic.notes or times_ns(traffic) == times  # rounded times are spread
            assert times == sorted(times)
            assert times[0] == 0

    check()
