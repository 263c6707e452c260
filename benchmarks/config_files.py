"""Large configs in every form, and large files that are refused, for config_reading.py."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass

from gpustream._proto.serving_adapter import ADAPTER_URL
from gpustream.config import ConfigProto
from gpustream.config.limits import MAX_DOCUMENT_CHARACTERS, MAX_INPUT_BYTES, MAX_SOURCE_TOKENS


@dataclass
class Case:
    content: Callable[[int], bytes]  # of just under so many bytes
    parser: str = ""  # protobuf's that takes the same file: text, json or binary
    refusal: str = ""  # a pattern for the error, if there must be one
    limit: int = MAX_INPUT_BYTES
    wrapper: str = ""
    tree: str = "message"  # what any reader has to build: or "ast", or "yaml"
    is_timed: bool = True  # code that is followed step by step has no parser to keep up with


def repeated(start: str, piece: str, end: str = "") -> Callable[[int], bytes]:
    """`piece` has its number in place of %d."""

    def content(size: int) -> bytes:
        file, number = io.BytesIO(), 0
        file.write(start.encode())
        while file.tell() < size - len(end) - 2 * len(piece) - 20:
            file.write(piece.replace("%d", str(number)).encode())
            number += 1
        return file.getvalue() + end.encode()

    return content


def serialized(size: int) -> bytes:
    filters = (f"/job:a/task:{number:07}" for number in range(size // 21 - 10))
    return ConfigProto(device_filters=filters).SerializeToString()


def serialized_map(size: int) -> bytes:
    counts = {f"TYPE_{number:07}": 1 for number in range(size // 18)}
    return ConfigProto(device_count=counts).SerializeToString(deterministic=True)


def serialized_jobs(size: int) -> bytes:
    jobs = [{"name": f"worker-{number:07}"} for number in range(size // 18 - 1)]
    return ConfigProto(cluster_def={"job": jobs}).SerializeToString()


def dump(size: int) -> bytes:
    data = serialized(size // 4)
    rows = (f"{at:08x}: {data[at : at + 16].hex(' ', -2)}\n" for at in range(0, len(data), 16))
    return "".join(rows).encode()


def spelt(template: str, byte: str, width: float) -> Callable[[int], bytes]:
    """Serialized bytes in source code, each of which takes `width` characters."""
    return lambda size: (
        template % "".join(map(byte.format, serialized(int((size - 200) / width))))
    ).encode()


SOFT = "allow_soft_placement: true\n"
FILTER = 'device_filters: "/job:a/task:%d"\n'
SERVING = (
    f'platform_configs {{ key: "tensorflow" value {{ source_adapter_config {{ [{ADAPTER_URL}] {{\n'
    "legacy_config { num_load_threads: 1 session_config {\n"
)
SERVING_JSON = (
    '{"platformConfigs": {"tensorflow": {"sourceAdapterConfig": {'
    f'"@type": "{ADAPTER_URL}", "legacyConfig": {{"sessionConfig": {{"deviceCount": {{'
)
JSON_LIST = ('{"deviceFilters": [', '"/job:a/task:%d", ')
JSON_JOBS = ('{"clusterDef": {"job": [', '{"name": "worker-%d"}, ')
LOG = "2024-05-01 10:00:07.%d: I trainer.py:88] step %d, loss = 0.25 (12 ms/batch)\n"
ESTIMATOR = f"INFO:tensorflow:Using config: {{'_session_config': {SOFT}, '_task_id': 0}}\n"
PROSE = "The quick brown fox, number %d, jumps over the lazy dog and goes home again.\n"
C_ARRAY = "const unsigned char config[] = {0x38, 0x01};\n"
C_CODE = 'int step_%d(int *x) {\n  printf("step %d", x[0] + 1);\n  return x[1];\n}\n'
PYTHON = "import tensorflow as tf\nconfig = tf.compat.v1.ConfigProto(allow_soft_placement=True)\n"
PYTHON_CODE = 'def step_%d(batch, rate=0.1):\n    return model.fit(batch["x"], rate * 2)\n\n'
SHELL_CODE = 'cp "$HOME/model-%d" /models && echo done\n'
SERVER = "tensorflow_model_server --model_name=m --per_process_gpu_memory_fraction=0.5\n"
POD = """apiVersion: v1
kind: Pod
metadata:
  name: pod-%d
spec:
  containers:
  - name: main
    image: IMAGE
    args: ["--per_process_gpu_memory_fraction=0.5"]
---
"""
NO_CONFIG = "no config was found|limited to 500,000 tokens"
DOCUMENT = MAX_DOCUMENT_CHARACTERS
TOKENS = MAX_SOURCE_TOKENS
FOLLOWED = {"limit": DOCUMENT, "is_timed": False}


def text(start: str, piece: str, end: str = "", **options) -> Case:
    return Case(repeated(start, piece, end), "text", **options)


def json(start: str, piece: str, end: str, **options) -> Case:
    return Case(repeated(start, piece, end), "json", **options)


def other(start: str, piece: str, end: str = "", **options) -> Case:
    return Case(repeated(start, piece, end), **options)


CASES = {
    "text-spaces": text("", " " * 64, SOFT),
    "text-newlines": text("", "\n" * 64, SOFT),
    "text-comments": text("", "# line %d\n", SOFT),
    "text-list": text("", FILTER),
    "text-one-line": text("device_filters: [", '"/job:a/task:%d", ', '"/job:a"]'),
    "text-short-values": text("device_filters: [", '"a",', '"a"]'),
    "text-map": text("", 'device_count { key: "K%d" value: 1 }\n'),
    "text-string": text('device_filters: "', "a" * 64, '"'),
    "text-escapes": text('device_filters: "', "\\001a" * 16, '"'),
    "text-emoji-crlf": text("# \N{ROCKET}\r\n", FILTER.replace("\n", "\r\n")),
    "text-fault": text("", FILTER, "allow_soft: true", refusal="unknown field"),
    "text-fault-in-block": text(
        "cluster_def {\n", 'job { name: "w%d" }\n', "job { nme: 1 } }", refusal="unknown field"
    ),
    "text-fault-in-list": text("device_filters: [", '"/job:%d", ', "1]", refusal="takes"),
    "text-fault-first": text("allow_soft_placement: 7\n", FILTER, refusal="takes"),
    "server-text": text("job_name: 'a' default_session_config {\n", FILTER, "}", wrapper="server"),
    "serving-text": text(
        SERVING.replace("num_load_threads: 1", ""), FILTER, "}" * 6, wrapper="serving"
    ),
    "serving-text-settings": other(SERVING, FILTER, "}" * 6),
    "serving-json": json(SERVING_JSON, '"TYPE_%d": 1, ', '"CPU": 1' + "}" * 7, wrapper="serving"),
    "json-spaces": json("{", " " * 64, '"allowSoftPlacement": true}'),
    "json-list": json(*JSON_LIST, '"/job:a"]}'),
    "json-short-values": json('{"deviceFilters": [', '"ab",', '"a"]}'),
    "json-map": json('{"deviceCount": {', '"DEVICE_TYPE_%d": 1, ', '"CPU": 1}}'),
    "json-objects": json(*JSON_JOBS, "{}]}}"),
    "json-empty-objects": json(JSON_JOBS[0], "{},", "{}]}}"),
    "json-tasks": json(JSON_JOBS[0] + '{"tasks": {', '"%d": "host-%d:2222", ', '"-1": ""}}]}}'),
    "json-escapes": json('{"deviceFilters": ["', "\\ta" * 16, '"]}'),
    "json-comments": other(JSON_LIST[0], '"/job:a/task:%d", // a\n', "]}"),
    "json-fault": json(*JSON_LIST, "1]}", refusal="takes"),
    "json-fault-in-object": json(*JSON_JOBS, '{"name": 1}]}}', refusal="takes"),
    "json-cut-short": json(*JSON_JOBS, "", refusal="not valid JSON"),
    "json-other-data": json('{"rows": [', '{"x": [%d, 0.5]}, ', "{}]}", refusal=NO_CONFIG),
    "binary-list": Case(serialized, "binary"),
    "binary-map": Case(serialized_map, "binary"),
    "binary-objects": Case(serialized_jobs, "binary"),
    "binary-unknown-field": Case(lambda size: serialized(size) + b"\xf8\x01\x01"),
    "binary-cut-short": Case(lambda size: serialized(size)[:-1], refusal="truncated"),
    "hex": Case(lambda size: serialized(size // 2).hex().encode()),
    "hex-spaced": Case(lambda size: serialized(size // 3).hex(" ").encode()),
    "hex-prefixed": Case(spelt("%s", "0x{:02x} ", 5)),
    "hex-dump": Case(dump),
    "hex-fault": Case(lambda size: serialized(size // 2).hex().encode() + b"0", refusal="odd"),
    "base64": Case(lambda size: base64.b64encode(serialized(size * 3 // 4))),
    "base64-lines": Case(lambda size: base64.encodebytes(serialized(size * 7 // 10))),
    "c-array": Case(spelt("unsigned char config[] = {%s};", "0x{:02x}, ", 6), limit=2 * TOKENS),
    "c-array-dense": Case(spelt("char config[] = {%s};", "{},", 3.3), limit=TOKENS * 8 // 5),
    "c-string": Case(spelt('const char config[] = "%s";', "\\{:03o}", 4)),
    "c-code": other(C_ARRAY, C_CODE, limit=TOKENS * 9 // 5),
    "c-code-alone": other("#include <stdio.h>\n", C_CODE, refusal=NO_CONFIG),
    "python-bytes": Case(spelt('config = b"%s"', "\\x{:02x}", 4)),
    "python": other(PYTHON, PYTHON_CODE, tree="ast", **FOLLOWED),
    "python-fault": other(
        PYTHON, PYTHON_CODE, "def", refusal="not valid Python", limit=DOCUMENT, tree="ast"
    ),
    "log-estimator": other("", LOG, ESTIMATOR),
    "log": other("", LOG, f"I run.py:3] session config: {SOFT}"),
    "log-alone": other("", LOG, refusal=NO_CONFIG),
    "prose": other("", PROSE, refusal=NO_CONFIG),
    "prose-short": other("", PROSE, refusal=NO_CONFIG, limit=TOKENS * 2),
    "csv": other("time,size\n", "%d,0.5\n", refusal=NO_CONFIG),
    "markdown": other(f"# A page\n```\n{SOFT}```\n", "Line %d.\n\n```\nls\n```\n", limit=DOCUMENT),
    "yaml": other(
        POD.replace("IMAGE", "tensorflow/serving"),
        POD.replace("IMAGE", "nginx").replace("per_process_gpu_memory_", ""),
        tree="yaml",
        **FOLLOWED,
    ),
    "shell": other("#!/bin/sh\n", SHELL_CODE, SERVER, **FOLLOWED),
    "shell-with-files": other("#!/bin/sh\necho a > b\n", SHELL_CODE, SERVER, **FOLLOWED),
    "dockerfile": other("FROM ubuntu\n", "RUN echo step %d\n", f"CMD {SERVER}", limit=DOCUMENT),
    "triton": other(
        'platform: "tensorflow_savedmodel"\n',
        'input { name: "x%d" data_type: TYPE_FP32 dims: [1, 16] }\n',
        limit=DOCUMENT,
    ),
    "toml": other('[[slice]]\nname = "a"\nmemory = "1GiB"\n', "# line %d\n", limit=DOCUMENT),
    "toml-many": other("", '[[slice]]\nname = "s%d"\n', refusal="more than", limit=DOCUMENT),
}  # fmt: skip
