"""JSON that is parsed in batches reads as if it were parsed whole."""

import json
import random

import pytest
from google.protobuf import json_format

from gpustream import InputError, parse_config
from gpustream._proto.serving_adapter import ADAPTER_URL
from gpustream.config import ConfigProto
from gpustream.config.formats import long_json


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(long_json, "_BATCH_CHARACTERS", 24)
    monkeypatch.setattr(long_json, "is_long", lambda _: True)


def random_value(chance, depth=0):
    kind = chance.randrange(4 if depth < 8 else 2)
    if kind < 2:
        return chance.choice([0, -1.5, None, True, "", "a,b", "},", '"],\\', "é", "x" * 30])
    items = [random_value(chance, depth + 1) for _ in range(chance.choice([0, 1, 1, 2, 5]))]
    return items if kind == 2 else {f"k,{number}": item for number, item in enumerate(items)}


def plain(value):
    if isinstance(value, dict):
        assert len(value) == len(list(value.values()))
        return {key: plain(value[key]) for key in value}
    return [plain(item) for item in value] if isinstance(value, list) else value


def outcome(load, text):
    try:
        return plain(load(text))
    except json.JSONDecodeError as error:
        return "refused", error.lineno


def test_agrees_with_python_on_whole_and_damaged_text():
    chance, kinds = random.Random(0), set()
    for _ in range(600):
        text = json.dumps([random_value(chance)], indent=chance.choice([None, 0]))
        kinds.add(type(long_json.loads(text)).__name__)
        at = chance.randrange(len(text))
        for each in (text, text[:at], text[:at] + chance.choice(':"]}{ x') + text[at:]):
            assert outcome(long_json.loads, each) == outcome(json.loads, each), each
    assert kinds == {"list", "_LongList"}


def test_protobuf_gets_every_item():
    jobs = [{"name": f"j{n}", "tasks": dict.fromkeys(range(n), "host")} for n in range(20)]
    config = ConfigProto(cluster_def={"job": jobs}, device_filters=list("abcdefghijklm"))
    config.device_count.update({f"T{number}": number for number in range(50)})
    assert parse_config(json_format.MessageToJson(config)) == config


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            '{"deviceCount": {"A": 1, "B": 2, "C": 3, "D": 4,\n"A": 5}}',
            'line 2: "A" is given twice',
        ),
        ('{"deviceFilters": ["aaaa", "bbbb", "cccc", "dddd", 7]}', "takes a.* found 7"),
        ('{"gpuOptions": [1111, 2222, 3333, 4444, 5555, 6666]}', r"an object, found \[1111, 2222"),
        ('{"deviceFilters": ["aaaa", "bbbb", "cccc",\n, "dddd"]}', "line 2: not valid JSON"),
    ],
)
def test_faults_are_named(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_config(text)


def test_a_long_config_in_a_serving_file():
    counts = {f"T{number}": number for number in range(50)}
    bundle = {"numLoadThreads": 1, "sessionConfig": {"deviceCount": counts}}
    adapter = {"sourceAdapterConfig": {"@type": ADAPTER_URL, "legacyConfig": bundle}}
    other = {
        "sourceAdapterConfig": {
            "@type": ADAPTER_URL,
            "legacyConfig": {"sessionConfig": {"deviceFilters": ["a"] * 20}},
        }
    }
    text = json.dumps({"platformConfigs": {"other": other, "tensorflow": adapter}})
    assert parse_config(text) == ConfigProto(device_count=counts)
