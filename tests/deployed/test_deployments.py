"""Manifests, Dockerfiles, scripts and pages, as people deploy them."""

import json
import textwrap
from pathlib import Path

import pytest

import gpustream
from gpustream import InputError, dump_config, load_config, parse_config
from gpustream.loading import read_config, read_configs
from refusals import Refusal

DATA = Path(__file__).parents[1] / "data" / "deployed"
EXPECTED = json.loads((DATA / "expected.json").read_text())
FRACTION = "--per_process_gpu_memory_fraction"
INTRA, INTER = "--tensorflow_intra_op_parallelism", "--tensorflow_inter_op_parallelism"
BOTH = "--tensorflow_session_parallelism"
SERVER = "tensorflow_model_server --model_name=m"
HALF = "gpu_options { per_process_gpu_memory_fraction: 0.5 }"
TRITON = "gpu_options { allow_growth: true } allow_soft_placement: true"
PLATFORM = dump_config(parse_config(HALF), "serving")


def pod(container, before=""):
    head = "apiVersion: v1\nkind: Pod\nmetadata: {name: p}\nspec:\n  containers:\n  - name: c\n"
    return before + head + textwrap.indent(textwrap.dedent(container).strip("\n"), "    ") + "\n"


def config_map(key, text):
    body = textwrap.indent(text, "    ")
    return (
        f"apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: m}}\ndata:\n  {key}: |\n{body}\n---\n"
    )


def mounting(flags, key, text):
    container = f"image: tensorflow/serving\nargs: [{flags}]\n"
    container += "volumeMounts: [{name: v, mountPath: /etc/tf/}]"
    return pod(container, config_map(key, text)) + "  volumes: [{name: v, configMap: {name: m}}]\n"


@pytest.mark.parametrize("name", EXPECTED)
def test_recorded_cases(name):
    if "hex" in EXPECTED[name]:
        assert dump_config(load_config(DATA / name), "hex") == EXPECTED[name]["hex"]
    else:
        assert Refusal("built-by-code", says="as with `").check(DATA / name, load_config).line


def test_a_script_that_asks_for_too_much_fails(cli):
    result = cli("validate", DATA / "too_big_tf2.py", "--gpu", "t4")
    assert (result.code, "limits-exceed-gpu" in result.stdout) == (1, True)


def test_a_session_file_is_told_that_serving_overwrites_its_threads(cli):
    result = cli("validate", DATA / "session_threads.config", "--gpu", "t4", "--strict")
    assert (result.code, "threads-serving-flag" in result.stdout) == (0, True)


# fmt: off
READABLE = [
    # TF Serving's rules
    (SERVER, ""),
    (f"{SERVER} {FRACTION}=0.1 {FRACTION}=.5", HALF),
    (f"{SERVER} {FRACTION}=0.1", "gpu_options { per_process_gpu_memory_fraction: "
                                 "0.10000000149011612 }"),
    (f"{SERVER} {BOTH}=3", "intra_op_parallelism_threads: 3 inter_op_parallelism_threads: 3"),
    # Scripts
    (f"#!/bin/bash\nset -euo pipefail\n# it's {FRACTION}=0.9\nSHARE=0.5 # half\n"
     f'exec /usr/bin/{SERVER} --port="$PORT" \\\n  "{FRACTION}=${{SHARE}}" > log 2>&1 &', HALF),
    (f"ARGS=(--port=8500\n  {FRACTION}=0.1)\nARGS+=({FRACTION}=0.5)\n{SERVER} \"${{ARGS[@]}}\"",
     HALF),
    (f'A="--port=1"\nA="$A {FRACTION}=0.5"\ncd /srv && nohup {SERVER} $A', HALF),
    (f'echo "starting {SERVER} {FRACTION}=0.9"\npkill tensorflow_model_server\n'
     f"main() {{\n  local share=0.5\n  {SERVER} {FRACTION}=$share | tee log\n}}\nmain", HALF),
    (f"if [ -d /m ]; then\n  {SERVER} {FRACTION}=0.5 --port=$(shuf -i 1-9 -n 1)\nfi", HALF),
    (f"$ sudo docker run --rm -it -p8501:8501 -v $(pwd)/m:/models --name tf \\\n"
     f"  -e MODEL_NAME=m -t registry.example/ranker:3 {FRACTION}=0.5", HALF),
    (f"docker run --entrypoint bash tensorflow/serving -c '{SERVER} {FRACTION}=0.5'", HALF),
    (f"#!/bin/sh\ncat > /tmp/p.conf <<'EOF'\n{PLATFORM}EOF\n"
     "docker run -v /tmp:/etc/tf tensorflow/serving --platform_config_file=/etc/tf/p.conf", HALF),
    ("S=0.5\ncat <<EOF > session.conf\ngpu_options { per_process_gpu_memory_fraction: $S }\nEOF",
     HALF),
    (f'ssh gpu-1 "cd /srv; {SERVER} {FRACTION}=0.5"', HALF),
    (f"[Service]\nEnvironment=A=1\nExecStart=/usr/bin/{SERVER} {FRACTION}=0.5", HALF),
    (f"mkdir m && export S=0.5 && {SERVER} {FRACTION}=$S", HALF),
    # Triton
    ("tritonserver --model-repository $REPO --backend-config=tensorflow,version=2", TRITON),
    ("docker run --gpus=1 nvcr.io/nvidia/tritonserver:24.01-py3 tritonserver --backend-config "
     "tensorflow,gpu-memory-fraction=0.5 --backend-config=tensorflow,allow-soft-placement=OFF "
     "--backend-config=onnxruntime,gpu-memory-fraction=0.1", HALF),
    ('backend: "tensorflow"\ninput [ { name: "x" dims: [ -1, 3 ] } ]\n'
     'optimization { graph { level: 1 } }\nparameters [ { key: "TF_USE_PER_SESSION_THREADS", '
     'value { string_value: "True" } } ]',
     TRITON + " use_per_session_threads: true"
     " graph_options { optimizer_options { global_jit_level: ON_1 } }"),
    # Dockerfiles
    (f'FROM tensorflow/serving:2.14.1-gpu\nCOPY m /models/m\nCMD ["{FRACTION}=0.5"]', HALF),
    (f"ARG TAG=1\nFROM ubuntu:$TAG AS base\nENV SHARE=0.5 \\\n  # why\n  B=\"a b\"\n"
     f"FROM tensorflow/serving AS unused\nCMD [\"{FRACTION}=0.9\"]\n"
     f"FROM base\nENTRYPOINT {SERVER} \\\n  {FRACTION}=${{SHARE}}\nCMD [\"--help\"]", HALF),
    (f"FROM ubuntu\nRUN echo '#!/bin/bash \\n\\n\\\n{SERVER} {FRACTION}=0.1 \\\n"
     f"\"$@\"' > /run.sh \\\n"
     f'  && chmod +x /run.sh\nENTRYPOINT ["/run.sh"]\nCMD ["{FRACTION}=0.5"]', HALF),
    # Kubernetes and Compose
    (pod(f"image: ranker\ncommand: [/bin/sh, -c]\nargs:\n- >\n  {SERVER}\n  {FRACTION}=$SHARE\n"
         "env: [{name: SHARE, value: '0.5'}]"), HALF),
    (pod(f"image: tensorflow/serving\nargs: ['{FRACTION}=$(SHARE)']\n"
         "envFrom: [configMapRef: {name: m}]",
         "kind: ConfigMap\nmetadata: {name: m}\ndata: {SHARE: '0.5'}\n---\n"), HALF),
    (mounting("--platform_config_file=/etc/tf/p.conf", "p.conf", PLATFORM), HALF),
    (json.dumps({"apiVersion": "v1", "kind": "List", "items": [{"kind": "Pod", "spec": {
        "containers": [{"image": "tensorflow/serving", "args": [f"{FRACTION}=0.5"]}]}}]}), HALF),
    ("apiVersion: serving.kserve.io/v1beta1\nkind: InferenceService\nspec:\n  predictor:\n"
     f"    tensorflow:\n      storageUri: gs://m\n      args: ['{FRACTION}=0.5']", HALF),
    (f"x-base: &base\n  image: tensorflow/serving\nservices:\n  db: {{image: redis}}\n  tf:\n"
     f"    <<: *base\n    command: --model_name=$NAME {FRACTION}=0.5", HALF),
    ("cartpole:\n  run: PPO\n  config:\n    tf_session_args:\n      gpu_options:\n"
     "        per_process_gpu_memory_fraction: 0.5", HALF),
    # Markdown
    ("```yaml\n" + config_map("p", PLATFORM) + "```", HALF),
    (f"Add:\n```yaml\nargs:\n- {FRACTION}=0.5\n```", HALF),
    ("Use:\n```python\noptions\xa0= tf.GPUOptions(per_process_gpu_memory_fraction=0.5)\n"
     "tf.Session(config=tf.ConfigProto(gpu_options=options), ...)\n```", HALF),
    (f"# Serving\n\nIt's `[16, 32]`.\n\n```python\nSIZES = [16, 32]\n```\n\n~~~pbtxt\n{HALF}\n~~~",
     HALF),
    (f"<details>\n```\n{HALF}\n```\n</details>", HALF),
    (f"Start it:\n\n      ```\n      {SERVER} {FRACTION}=0.5\n      ```\n", HALF),
    (f"1. Start it:\n\n    ```console\n    $ {SERVER} {FRACTION}=0.5\n    ```\n", HALF),
]

REFUSED = [
    (f"{SERVER} {FRACTION}=$SHARE",
     Refusal("variable-unknown", 1, field="$SHARE",
             says="--per_process_gpu_memory_fraction depends on")),
    (f"S=0.1\nif big; then S=0.9; fi\n{SERVER} {FRACTION}=$S",
     Refusal("variable-unknown", 3, field="$S")),
    (f"S=0.1\n[ -f big ] && S=0.9\n{SERVER} {FRACTION}=$S",
     Refusal("variable-unknown", 3, field="$S")),
    (f"case $1 in\n a) S=0.1;;\n *) S=0.9;;\nesac\n{SERVER} {FRACTION}=$S",
     Refusal("variable-unknown", field="$S")),
    (f'A=""\nif x; then A="{FRACTION}=0.9"; fi\n{SERVER} $A', Refusal("flags-on-branch", 3)),
    (f"for n in $(nproc); do {SERVER} {INTRA}=$n; done", Refusal("variable-unknown", field="$n")),
    (f"{SERVER} {FRACTION}=50%",
     Refusal("wrong-flag-value", says='takes a number such as 0.4, found "50%"')),
    (f"{SERVER} {INTRA}=1 {INTER}=1 {BOTH}=1", Refusal("thread-flags-clash")),
    (f"{SERVER} --platform_config_file=/etc/p.conf",
     Refusal("file-elsewhere", says="from /etc/p.conf, which is not in this file")),
    (f"#!/bin/sh\n{SERVER} '{FRACTION}=0.5", Refusal("quote-open", 2)),
    ("#!/bin/sh\npython train.py --per_process_gpu_memory_fraction=0.5",
     Refusal("no-server-in-script")),
    ("tritonserver --backend-config=tensorflow,allow-soft-placement=yes",
     Refusal("wrong-flag-value", says="takes true, on")),
    ('name: "m"\nplatform: "onnxruntime_onnx"',
     Refusal("other-platform", says="for onnxruntime_onnx, not for TensorFlow")),
    ('platform: "tensorflow_graphdef"\n'
     'parameters { key: "TF_NUM_INTRA_THREADS" value { string_value: "-1" } }',
     Refusal("wrong-flag-value", 2, says="negat")),
    (f"docker run {FRACTION}=0.5 tensorflow/serving", Refusal("flag-before-image")),
    (f"./train {FRACTION}=0.5", Refusal("unknown-program")),
    (f"Pass\n\n- {FRACTION}=0.5\n\n```\nls\n```", Refusal("other-kind")),
    (f'FROM a\nENV S=0.5\nCMD ["tensorflow_model_server", "{FRACTION}=$S"]',
     Refusal("wrong-flag-value", says="no shell runs here")),
    (f"S=0.1\nnvidia-smi -L &&\n  S=0.9\n{SERVER} {FRACTION}=$S",
     Refusal("variable-unknown", 4, field="$S")),
    (f"S=0.1\n. ./site.sh\n{SERVER} {FRACTION}=$S", Refusal("variable-unknown", 3, field="$S")),
    ("FROM tensorflow/serving\nCOPY a.sh /usr/bin/tf_serving_entrypoint.sh",
     Refusal("no-server-in-dockerfile")),
    ("PORT=1020", Refusal("no-config")),
    ('FROM python\nCMD ["python", "train.py"]', Refusal("no-server-in-dockerfile")),
    (pod(f"image: tensorflow/serving\nargs: ['{FRACTION}=0.5 --port=1']"),
     Refusal("wrong-flag-value", says="argument of its own")),
    (pod(f"image: tensorflow/serving\nargs: ['{FRACTION}={{{{ .Values.share }}}}']"),
     Refusal("template")),
    (pod("image: {{ .Values.image }}\n{{- if .Values.gpu }}\nargs: []"),
     Refusal("template", says="helm template")),
    (pod("image: nginx\nports: [16, 32]"),
     Refusal("no-server-in-manifest", says="this manifest starts neither")),
    (pod("image: a\n  args: b"), Refusal("not-yaml", 8)),
    (config_map("s", "gpu_options {\n  alow_growth: true\n}"), Refusal("unknown-field", 7)),
    ("Text\n\n```\ngpu_options {\n  alow_growth: true }\n```", Refusal("unknown-field", 5)),
    ("name: ci\non: push\njobs:\n  test:\n    runs-on: ubuntu", Refusal("no-field-named")),
    ('{"name": "app", "version": "1.0", "private": true}', Refusal("no-field-named")),
    ("server {\n  listen: 80\n}", Refusal("no-field-named")),
    ("[tool.ruff]\nline-length = 100", Refusal("other-kind", says="looks like TOML")),
    ("/* Sets gpu_options. */\n#include <a.h>\nint device_count();",
     Refusal("other-kind", says="looks like source code")),
    ('{"cells": [], "nbformat": 4}', Refusal("notebook")),
    ("<?xml version='1.0'?>\n<gpu_options/>", Refusal("other-kind", says="looks like XML")),
    ("using Tensorflow;\nvar c = new ConfigProto { AllowSoftPlacement = true };",
     Refusal("built-by-code")),
    ("byte[] config = {56, 1};\nConfigProto.parseFrom(config).toBuilder().setPlacementPeriod(2);",
     Refusal("built-by-code", 2)),
]

NOTICED = [
    (f"{SERVER} \\\n {FRACTION} 0.5", "limit-lost", 2),
    (f"{SERVER} \\\n --per-process-gpu-memory-fraction=0.5", "limit-lost", 2),
    (f"{SERVER} {INTRA}=2 \\\n {BOTH}=4", "flag-ignored", 2),
    (f"{SERVER} \\\n {INTER}=-1", "flag-ignored", 2),
    (pod(f"image: tensorflow/serving\nargs: ['--port=1 {FRACTION}=0.5']"), "limit-lost", 8),
    (mounting(f"--platform_config_file=/etc/tf/p, {INTRA}=2", "p", PLATFORM), "flag-ignored",
     PLATFORM.count("\n") + 15),
    (mounting("--tensorflow_session_config_file=/etc/tf/s", "s", f"# Half\n{HALF}"),
     "limit-lost", 7),
    (mounting(f"--tensorflow_session_config_file=/etc/tf/s, {FRACTION}=0.25", "s", HALF),
     "flag-overwrites-file", 15),
    (pod(f"command: [sh, -c, tensorflow_model_server]\nargs: [{FRACTION}=2]"), "limit-lost", 8),
    (pod(f"command: [sh, -c, 'tensorflow_model_server $@']\nargs: [{FRACTION}=2]"),
     "limit-lost", 8),
    (f"export CUDA_VISIBLE_DEVICES=1\n. ./site.sh\n{SERVER}", "value-unknown", 1),
    ("tritonserver \\\n --backend-config=tensorflow,gpu_memory_fraction=0.5", "limit-lost", 2),
    (f"\n{SERVER} {FRACTION}=${{SHARE:-0.5}}", "value-unknown", 2),
    (f'\n{SERVER} "$@"', "value-unknown", 2),
    (f"export CUDA_VISIBLE_DEVICES=$1\n{SERVER}", "value-unknown", 1),
]
# fmt: on


@pytest.mark.parametrize(("text", "expected"), READABLE, ids=range(len(READABLE)))
def test_reads(text, expected):
    read = read_config(text.encode())
    assert (read.config, read.notices) == (parse_config(expected), ())
    assert read_config(text.replace("\n", "\r\n").encode("utf-16")) == read


@pytest.mark.parametrize(("text", "refusal"), REFUSED, ids=range(len(REFUSED)))
def test_refuses_with_the_cause(text, refusal):
    refusal.check(text)


@pytest.mark.timeout(60)
def test_a_page_of_many_broken_quotations_is_refused_in_linear_time():
    page = f"Use:\n```\n{HALF}\n```\n" + "> ```\na\n" * 30_000
    with pytest.raises(InputError) as raised:
        parse_config(page)
    assert (raised.value.code, raised.value.line) == ("open-fence", HALF.count("\n") + 5)


@pytest.mark.parametrize(
    ("between", "code"),
    [("- Or:\n  ```\nallow_soft_placement: true\n  ```\n", "open-fence"), ("- " * 60, "too-deep")],
)
def test_no_fence_is_passed_over_in_silence(between, code):
    with pytest.raises(InputError) as raised:
        parse_config(f"Use:\n```\n{HALF}\n```\n{between}a\n\n```\n{HALF}\n```\n")
    assert raised.value.code == code


def test_deep_yaml_is_refused():
    with pytest.raises(InputError) as raised:
        parse_config("apiVersion: v1\na: " + "[" * 50_000)
    # Newer releases of the YAML parser reach a limit of their own first.
    assert raised.value.code == "too-deep" or "nesting depth" in raised.value.cause


@pytest.mark.parametrize(("text", "code", "line"), NOTICED, ids=range(len(NOTICED)))
def test_says_what_has_no_effect_or_is_not_known(text, code, line):
    read = read_config(text.encode())
    assert [(each.code, read.line_of(each.field)) for each in read.notices] == [(code, line)]


@pytest.mark.parametrize(
    "text",
    [
        f"X=1\nTF_X=1\nexport TF_FORCE_GPU_ALLOW_GROWTH=true\n{SERVER}",
        f"\n\nenv TF_FORCE_GPU_ALLOW_GROWTH=true {SERVER}",
        "export TF_X=1\ndocker run \\\n -e TF_FORCE_GPU_ALLOW_GROWTH=true tf-serving",
        "FROM tensorflow/serving:latest-gpu\nARG TF_X=1\nENV TF_FORCE_GPU_ALLOW_GROWTH true",
        "services:\n a:\n  environment: [TF_FORCE_GPU_ALLOW_GROWTH=true]\n  image: tf-serving",
        "services:\n a:\n  environment: {TF_FORCE_GPU_ALLOW_GROWTH: true}\n  image: tf-serving",
        "containers:\n- image: tfserving\n  env: [{name: TF_FORCE_GPU_ALLOW_GROWTH, value: true}]",
    ],
    ids=range(7),
)
def test_the_process_gets_its_own_variables(text):
    read = read_config(text.encode())
    assert read.env == {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    assert read.line_of("TF_FORCE_GPU_ALLOW_GROWTH") == 3
    assert gpustream.plan(read, "t4", {}).devices[0].grow


def test_several_configs_each_get_a_result():
    text = config_map("slices.toml", '[[slice]]\nmemory = "1GiB"')
    text += pod(f"image: tensorflow/serving\nargs:\n- {FRACTION}=0.5") + "---\n"
    text += pod(f"image: tensorflow/serving\nargs: ['{FRACTION}=$(SHARE)']")
    slices, server, refused = read_configs(text.encode())
    assert (slices.place, slices.line_of("slices[0].memory")) == ("ConfigMap m, key slices.toml", 7)
    assert server.title == "<config> (Pod p, container c)"
    assert server.line_of("gpu_options.per_process_gpu_memory_fraction") == 17
    assert (refused.code, refused.line) == ("variable-unknown", 26)
    two = f"{SERVER} {INTRA}=1 &\n{SERVER} {INTRA}=2"
    Refusal("several-configs", 1, other_lines=(2,)).check(two)


def test_a_runtime_never_opens_another_gpu_than_the_file_names(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    script = f"CUDA_VISIBLE_DEVICES=1 {SERVER} {FRACTION}=0.5".encode()
    with pytest.raises(InputError, match="start this process with the same value"):
        gpustream.Runtime(script, simulate=["t4", "t4"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert len(gpustream.plan(script, "t4").devices) == 1  # the mask has been applied already
