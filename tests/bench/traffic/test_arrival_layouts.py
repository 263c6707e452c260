"""Arrivals as logs, load generators and published traces hold them."""

import json
import tracemalloc
from pathlib import Path

import pytest

from gpustream import InputError
from gpustream.bench.traffic.arrivals_file import read_arrivals

SAMPLES = Path(__file__).parents[2] / "data" / "arrivals"
REQUEST = '"POST /v1/score#top HTTP/1.1" 200 3 "-" "Mozilla/5.0 (X11; Linux) // #1"'


@pytest.fixture
def seconds(tmp_path):
    def read(content, **options):
        (tmp_path / "times").write_text(content)
        return [time / 1e9 for time in read_arrivals(tmp_path / "times", **options)]

    return read


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("access.log", [0, 0, 1, 3]),
        ("burst2.csv", [0, 1, 3]),
        ("functions.csv", [0, 0.4, 1.9]),
        ("jmeter.jtl", [0, 0.04, 0.095, 0.31, 0.8]),
        ("k6.csv", [0, 1, 2]),
        ("midnight.csv", [0, 2, 3]),
        ("minutes.csv", [0, 3, 6]),
        ("pandas_series.csv", [0, 0.25, 0.5]),
        ("sent_at.csv", [0, 1, 2]),
        ("vidur.csv", [0, 0.52, 1.25]),
    ],
)
def test_known_layouts(seconds, name, expected):
    assert seconds((SAMPLES / name).read_text()) == expected


def k6_json():
    rows = [{"type": "Metric", "data": {"name": "http_reqs"}, "metric": "http_reqs"}]
    for time in ("00", "01", "03"):
        data = {"time": f"2025-06-01T12:00:{time}+02:00", "value": 1, "tags": {"a": "b"}}
        rows += [{"metric": name, "type": "Point", "data": data} for name in ("http_reqs", "vus")]
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    "content",
    [
        "23:59:59\n00:00:00\n00:00:02\n",
        "00:00:02\n00:00:00\n23:59:59\n",
        "11:59:59 PM\n12:00:00 AM\n12:00:02 AM\n",
        "Date;Time\n31.12.2025;23:59:59\n01.01.2026;00:00:00\n01.01.2026;00:00:02\n",
        "01.06.2025 23:59:59\n02.06.2025 00:00:00\n02.06.2025 00:00:02\n",
        "id,time,latency\n-,ms,s\n1,0,5\n2,1000,5\n3,3000,5\n",
        "6/1/2025 9:00:00\n6/1/2025 9:00:01\n6/1/2025 9:00:03\n",
        "2025-06-01 12:00:00,500\n2025-06-01 12:00:01,500\n2025-06-01 12:00:03,500\n",
        "1748779200000\n1748779201000\n1748779203000\n",
        "id,ts\n1,1748779200000000\n2,1748779201000000\n3,1748779203000000\n",
        "0\n1748779200.5\n1748779201.5\n1748779203.5\n",
        "0\n100.0\n101.0\n103.0\n",
        "0\n0.0\n1.0\n3.0\n",
        "0\n1.0\n3.0\n",
        ",time_s,latency\n0,5,0.1\n1,6,0.2\n2,8,0.3\n",
        "time_s,token_count,count\n0,70,1\n1,80,1\n3,90,1\n",
        "id,arrivals\n7,0.5\n8,1.5\n9,3.5\n",
        "op,time_s\nadd,0\nsum,1\nop,time_s\nadd,3\nSum:,4\n",
        "start,response_time\n0.5,0.1\n1.5,0.2\n3.5,0.3\n",
        "end_time,start_time\n9.5,0.5\n9.6,1.5\n9.7,3.5\n",
        "finished_at,duration_ms\n12:00:02,2000\n12:00:02,1000\n12:00:04,1000\n",
        "Timestamp,Model,Request tokens,Response tokens\n5,a,1,2\n6,a,1,2\n8,a,1,2\n",
        'timeStamp,label\n1748779201000,"a #1\nb; c"\n1748779200000,d\n1748779203000,e\n',
        '{"time_ms": 0, "q": "a # b"}\n\n{"q": "", "time_ms": 1000}\n{"time_ms": 3e3}\n',
        json.dumps([{"arrival_s": time, "ok": True} for time in (0, 1, 3)], indent=1),
        k6_json(),
        "".join(f"::1 - - [02/Mar/2025:10:00:0{s} -0700] {REQUEST}\n" for s in (0, 1, 3)),
        "".join(f"[2025-03-02T10:00:0{s}.250Z] {REQUEST}\n" for s in (0, 1, 3)),
    ],
)
def test_files_that_leave_no_doubt(seconds, content):
    assert seconds(content) == [0, 1, 3]


@pytest.mark.parametrize(
    ("content", "column", "unit"),
    [
        ('{"timestamp": 0}\n{"timestamp": 1000}\n{"timestamp": 3000}\n', None, "ms"),
        ("id,time\n1,0\n2,1\n3,3\n", None, "s"),
        ("0\n1000\n3000\n", None, "ms"),
        ("time (ticks)\n0\n1\n3\n", None, "seconds"),
        ("The first 10 minutes\n0\n1\n3\n", None, "s"),
        ("500000000000\n501000000000\n503000000000\n", None, "ns"),
        ("response_time\n0\n1\n3\n", "response_time", None),
        ("path,request_time\n/,0.5\n/,1.5\n/,3.5\n", "REQUEST_TIME", None),
        ("user,bytes\na,0.5\nb,1.5\nc,3.5\n", "2", None),
        ("id,end_time,duration\n1,0.5,7\n2,1.5,7\n3,3.5,7\n", "end_time", None),
        ("request_id,time\na,0.5\na,1.5\nb,3.5\n", "time", None),
        ("time_s,count\n0,200\n1,180\n3,190\n", "time_s", None),
        ("time_s,Requests/s\n0,4.5\n1,N/A\n3,5.0\n", "time_s", None),
        ("time_s,request_count\n0,200\n1,180\n3,190\n", "time_s", None),
        ("time_s,arrivals\n0,200\n1,180\n3,190\n", "time_s", None),
        ("0\n100.5\n101.5\n103.5\n", "0", None),
    ],
)
def test_a_doubt_names_the_option_that_settles_it(seconds, content, column, unit):
    with pytest.raises(InputError, match="--time-column" if column else "--time-unit"):
        seconds(content)
    assert seconds(content, time_column=column, time_unit=unit) == [0, 1, 3]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("time\n0\n", {"time_column": "tim"}, "no column 'tim' .did you mean 'time'"),
        ("t,t\n0,1\n", {"time_column": "t"}, "2 columns are named 't'"),
        ("0\n", {"time_unit": "weeks"}, "--time-unit is ns, us"),
        ('{"time_s": 0}\n{"time_s": 1', {}, "line 2: .* whole JSON object"),
        ('{"time_s": 0}\n{"other": 1}', {}, "line 2: '' is not a time"),
        ("[[0, 7], [1, 8]]", {}, "several lists"),
        ('time_s,a\n0,"b\n1,c\n', {}, "line 2: its quotes"),
        ("metric,time_s\na,0\nb,0\n", {}, "a row for each metric"),
        ("45809.5\n45809.50001\n", {}, "spreadsheet's date"),
        ("01/02/2025 23:59:59\n02/02/2025 00:00:01\n", {}, "the day or the month first"),
        ("2025-06-01T12:00:00\n12:00:01\n", {}, "line 2: .* another form"),
        (f"- [02/Mar/2025:10:00:00] {REQUEST}\nStopping\n", {}, "line 2: .* not a request"),
    ],
)
def test_what_cannot_be_read(seconds, content, options, cause):
    with pytest.raises(InputError, match=cause):
        seconds(content, **options)


def test_locusts_history_of_counts_is_not_played_as_requests(seconds):
    heading = "Timestamp,User Count,Type,Name,Requests/s,Failures/s,50%,Total Request Count\n"
    rows = (f"{1748779200 + i},10,,Aggregated,45.000000,0.000000,N/A,{45 * i}\n" for i in (1, 2, 3))
    with pytest.raises(InputError, match="count requests, in 'Requests/s'"):
        seconds(heading + "".join(rows))


@pytest.mark.parametrize("layout", ["csv", "json"])
def test_columns_that_are_not_needed_are_not_kept(tmp_path, layout):
    others = [f"c{index}" for index in range(100)]
    if layout == "csv":
        lines = [",".join([*others, "time_s"]), *("12," * 100 + str(i) for i in range(3000))]
    else:
        lines = [json.dumps({"time_s": i, f"c{i}": "x" * 300}) for i in range(3000)]
    (path := tmp_path / "times").write_text("\n".join(lines))
    tracemalloc.start()
    try:
        assert read_arrivals(path) == [second * 10**9 for second in range(3000)]
        assert tracemalloc.get_traced_memory()[1] < 5 * path.stat().st_size
    finally:
        tracemalloc.stop()


def test_the_options_reach_the_reader(cli):
    bench = ("bench", "--simulate", "t4", "--json")
    file = ("--arrivals", SAMPLES / "trace_ms.jsonl")
    outcome = cli(*bench, *file, "--time-column", "input_length", "--time-unit", "us")
    assert json.loads(outcome.stdout)["traffic"]["duration_s"] == 0.01
    assert "Give --time-unit" in cli(*bench, *file).stderr
    assert "give --arrivals" in cli(*bench, "--time-unit", "ms").stderr
