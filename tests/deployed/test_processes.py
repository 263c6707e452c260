"""The verdict on a whole file: its images, its variables, and the servers that share a card."""

import json

import pytest

from gpustream import parse_config
from gpustream.loading import read_config
from refusals import Refusal

FLAG = "--per_process_gpu_memory_fraction"
SERVE = f"tensorflow_model_server {FLAG}"
GPU_IMAGE, CPU_IMAGE = "tensorflow/serving:2.18.0-gpu", "tensorflow/serving:2.18.0"
RUN = "docker run --gpus all"
GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
SHARED, MAYBE = {"gpu-shared"}, {"limits-exceed-free"}


@pytest.fixture
def validate(cli, tmp_path):
    def results(text, gpus="t4,t4"):
        (path := tmp_path / "file").write_text(text)
        outcome = cli("validate", path, "--gpu", gpus, "--json")
        found = json.loads(outcome.stdout)["results"]
        assert outcome.code == (not all(each["ok"] for each in found)), outcome.stdout
        return found

    return results


def faults(results):
    return {f["code"] for each in results for f in each["findings"] if f["severity"] != "note"}


def services(*bodies):
    common = f"image: {GPU_IMAGE}, runtime: nvidia"
    return "services:\n" + "".join(f"  s{i}: {{{common}, {b}}}\n" for i, b in enumerate(bodies))


def pod(*bodies, key="containers", replicas=1):
    containers = "".join(f"      - {{name: c{i}, {body}}}\n" for i, body in enumerate(bodies))
    head = f"apiVersion: apps/v1\nkind: Deployment\nspec:\n  replicas: {replicas}\n"
    return f"{head}  template:\n    spec:\n      {key}:\n{containers}"


BIG, SMALL = f"command: [{FLAG}=0.6]", f"command: [{FLAG}=0.3]"
IN_POD = f"image: {GPU_IMAGE}, args: [{FLAG}=0.6]"
OWN_GPU = f"{IN_POD}, resources: {{limits: {{nvidia.com/gpu: 1}}}}"
DETACHED = f"{RUN} -d %s {GPU_IMAGE} {FLAG}=0.6"

# fmt: off
TOGETHER = [
    (services(BIG, BIG), SHARED),
    (services(BIG, SMALL), set()),
    (services("restart: always", "restart: always"), SHARED),
    (services(SMALL, "restart: always"), MAYBE),
    (services(BIG, f"command: [{FLAG}=0.4]"), MAYBE),
    (services(*[f"environment: [{GROWTH}=true]"] * 2), set()),
    (services(f"{SMALL}, deploy: {{replicas: 4}}"), SHARED),
    (services(f"{SMALL}, scale: 3"), set()),
    (services(BIG) + "  more: {extends: s0}", SHARED),
    (services(BIG) + f"  more: {{extends: {{service: s0}}, {SMALL}}}", set()),
    (services("env_file: a.env", "env_file: b.env"), MAYBE),
    (services(f"{BIG}, profiles: [a]", f"{BIG}, profiles: [b]"), set()),
    (services(f"{BIG}, profiles: [a]", BIG), SHARED),
    (services(*(f"{BIG}, environment: [CUDA_VISIBLE_DEVICES={i}]" for i in "01")), set()),
    (pod(IN_POD, IN_POD), SHARED),
    (pod(IN_POD, IN_POD, key="initContainers"), set()),
    (pod(IN_POD, replicas=2), MAYBE),
    (f"{pod(IN_POD)}---\n{pod(IN_POD)}", MAYBE),
    (pod(OWN_GPU, OWN_GPU, replicas=9), set()),
    (pod(OWN_GPU, OWN_GPU, OWN_GPU), {"gpu-missing"}),
    (f"FROM a\nCMD {SERVE}=0.6 & {SERVE}=0.6", SHARED),
    (f"{SERVE}=0.6 &\n{SERVE}=0.6", SHARED),
    (f"{SERVE}=0.6\n{SERVE}=0.6", set()),
    (f"{SERVE}=0.6 --tensorflow_intra_op_parallelism=$(nproc) &\n{SERVE}=0.6", SHARED),
    (f"(cd a && {SERVE}=0.6 | tee log) &\nstart() {{ {SERVE}=$1; }}\nstart 0.6 &", SHARED),
    (f"{SERVE}=0.6 &\nkill $!\n{SERVE}=0.6 &\nwait\n{SERVE}=0.6", set()),
    (f"tmux new -d '{SERVE}=0.6'\nscreen -dm {SERVE}=0.6", SHARED),
    (f"if a; then {SERVE}=0.6 & else {SERVE}=0.6 & fi", set()),
    (f"case $1 in a) {SERVE}=0.4 & ;; b) {SERVE}=0.4 & ;; esac\n{SERVE}=0.4", set()),
    (f"if a; then {SERVE}=0.6 & fi\nif b; then {SERVE}=0.6 & fi", MAYBE),
    (f"if a; then {SERVE}=0.6 & fi\n{SERVE}=0.6", SHARED),
    (f"if a; then {SERVE}=0.6 & exit; fi\n{SERVE}=0.6", set()),
    (f"for m in a b c; do {SERVE}=0.4 & done", SHARED),
    (f"for m in a b c; do {SERVE}=0.3 & done", set()),
    (f"for m in a b c; do {SERVE}=0.4; done", set()),
    (f"M=(a b c)\nfor m in \"${{M[@]}}\"\ndo\n  {SERVE}=0.4 &\ndone", SHARED),
    (f"N=3\nfor i in $(seq 1 $N); do {SERVE}=0.4 & done", SHARED),
    (f"N=3\nfor ((i = 0; i < N; i++)); do {SERVE}=0.4 & done", SHARED),
    (f"for ((i=1; i<3; i++)); do {SERVE}=0.4 & done", set()),
    (f"for a in 1 2; do for b in {{1..2}}; do {SERVE}=0.3 & done; done", SHARED),
    (f"for g in 0 1; do CUDA_VISIBLE_DEVICES=$g {SERVE}=0.9 & done", set()),
    (f"for g in $GPUS; do CUDA_VISIBLE_DEVICES=$g {SERVE}=0.9 & done", set()),
    (f"for m in /models/*; do {SERVE}=0.6 & done", SHARED),
    (f"while read m; do {SERVE}=0.4 & A=$B; B=$C; C=1; done", set()),
    (f"while true; do {SERVE}=0.6; done &", set()),
    (f"for n in 1 2; do {SERVE}=0.6 & ./load; pkill -f tensorflow_model_server; done", set()),
    (f"for g in 0 1; do CUDA_VISIBLE_DEVICES=$[$g%2] {SERVE}=0.9 & done", set()),
    (f"{RUN} {GPU_IMAGE} {FLAG}=0.6 &\nwait\n{RUN} {GPU_IMAGE} {FLAG}=0.6", set()),
    (f"{DETACHED % ''}\nwait\n{DETACHED % ''}", SHARED),
    (f"{DETACHED % ''}\ndocker ps -q | xargs docker rm -f\n{DETACHED % ''}", set()),
    (f"for h in a b; do ssh $h '{SERVE}=0.6 &'; done", set()),
    (f"{DETACHED % ''}\n{RUN} -itd {GPU_IMAGE} {FLAG}=0.6", SHARED),
    (f"{DETACHED % '--name a'}\ndocker rm -f b\n{DETACHED % '--name b'}", SHARED),
    (f"{DETACHED % '--name a'}\ndocker stop a\n{DETACHED % '--name b'}", set()),
    (f"{DETACHED % ''}\ndocker stop $(docker ps -q)\n{DETACHED % ''}", set()),
    (f"{DETACHED % '-p 80:8501'}\n{DETACHED % '-p 80:8501'}", set()),
    (f"for m in $(ls); do docker rm -f $m; {DETACHED % '--name $m'}; done", SHARED),
    (f"for m in $(ls); do {DETACHED % '--name $m'}; docker rm -f $m; done", set()),
    (f"One:\n```\n{SERVE}=0.6 &\n```\nOr:\n```\n{SERVE}=0.6 &\n```\n", set()),
]
ENTRY_POINTS = [
    (f"FROM {GPU_IMAGE}\nCMD {SERVE}=0.5", False),
    (f'FROM {GPU_IMAGE}\nCMD ["bash", "-c", "{SERVE}=0.5"]', False),
    (f'FROM {GPU_IMAGE}\nENTRYPOINT tensorflow_model_server\nCMD ["{FLAG}=0.5"]', False),
    (f'FROM {GPU_IMAGE}\nRUN echo "#!/bin/sh\\n{SERVE}=0.5" > /a.sh\nCMD ["/a.sh"]', False),
    (f"{RUN} {GPU_IMAGE} sh -c '{SERVE}=0.5'", False),
    (services(f"command: sh -c '{SERVE}=0.5'"), False),
    (pod(f"image: {GPU_IMAGE}, args: [sh, -c, {SERVE}=0.5]"), False),
    (f"FROM {GPU_IMAGE}\nENTRYPOINT []\nCMD {SERVE}=0.5", True),
    (f"FROM tensorflow/serving:2.18.0-devel-gpu\nCMD {SERVE}=0.5", True),
    (f'FROM {GPU_IMAGE}\nCMD ["tensorflow_model_server", "{FLAG}=0.5"]', True),
    (f"{RUN} --entrypoint '' {GPU_IMAGE} sh -c '{SERVE}=0.5'", True),
    (services(f"entrypoint: [], command: sh -c '{SERVE}=0.5'"), True),
    (pod(f"image: {GPU_IMAGE}, command: [sh, -c, {SERVE}=0.5]"), True),
]
SETS_GROWTH = [
    'FROM tensorflow/tensorflow:2.18.0-gpu\nENV NAME=VALUE\nCMD ["python", "api.py"]',
    "FROM tensorflow/tensorflow:2.18.0\nRUN pip install tensorflow[and-cuda]\nENV NAME VALUE",
    "#!/bin/bash\nexport TF_CPP_MIN_LOG_LEVEL=2\nmkdir a\nexport NAME=VALUE\n. ~/.bashrc\npython a",
    "#!/bin/sh\nset_up() {\n  export NAME=VALUE\n}",
    "NAME=VALUE python train.py",
    "docker run --gpus all -e NAME=VALUE app bash -c 'nvidia-smi; python a.py'",
    "# Settings\nTITLE=Joe's server\nNAME=VALUE\n",
    '[Service]\nEnvironment="NAME=VALUE"\nExecStart=/usr/bin/python3 api.py',
    "services:\n  db: {image: redis}\n  api:\n    build: .\n    environment:\n      - NAME=VALUE",
    pod("image: api, env: [{name: NAME, value: 'VALUE'}]"),
    "jobs:\n  test:\n    env:\n      NAME: VALUE",
    "replicas: 1\nenv:\n  - name: NAME\n    value: 'VALUE'",
    "kind: ConfigMap\napiVersion: v1\ndata:\n  NAME: 'VALUE'",
    "Set this first:\n\n```sh\nexport NAME=VALUE\n```\n```\nallow_growth: NAME\n```\n",
]
# fmt: on


@pytest.mark.parametrize(("text", "codes"), TOGETHER)
def test_servers_that_share_a_card(validate, text, codes):
    assert faults(validate(text)) == codes


def test_a_loop_gives_one_result_for_the_same_server_and_says_how_many_there_are(validate):
    [result] = validate(f"for m in a b c; do {SERVE}=0.5 & done", "t4")
    assert result["findings"][0]["message"].startswith("3 servers of this file run at once on GPU")
    [result] = validate(f"for m in $A; do {SERVE}=0.4 & done", "t4")
    assert "counts twice" in result["findings"][0]["message"]


@pytest.mark.parametrize(("text", "applies"), ENTRY_POINTS)
def test_flags_that_an_entry_point_swallows(validate, text, applies):
    [result] = validate(text, "t4")
    assert result["devices"][0]["limit_from_fraction"] == applies
    assert faults([result]) == (set() if applies else {"limit-lost"})


@pytest.mark.parametrize(
    ("text", "is_ok"),
    [
        (f"FROM {CPU_IMAGE}", True),
        ("docker run -e CUDA_VISIBLE_DEVICES=0 bitnami/tensorflow-serving", True),
        (f'FROM {CPU_IMAGE}\nCMD ["{FLAG}=0.5"]', False),
        (f"FROM tensorflow/tensorflow:2.18.0-jupyter\nENV {GROWTH}=true", False),
        (f"{RUN} docker.io/tensorflow/serving", False),
        (f"{RUN} tensorflow/tensorflow python a.py", False),
        (f"docker run tensorflow/serving:latest-devel bash -c '{SERVE}=0.5'", False),
        (services("restart: always").replace(GPU_IMAGE, "'tensorflow/serving:${V:-2.1}'"), False),
        (pod(OWN_GPU).replace("-gpu", ""), False),
    ],
)
def test_a_cpu_image_has_no_gpu(validate, text, is_ok):
    [result] = validate(text)
    assert (result["ok"], result["devices"]) == (is_ok, [])
    codes = {each["code"] for each in result["findings"]} - {"value-unknown", "empty-config"}
    assert codes == ({"cpu-image"} if is_ok else {"cpu-image", "gpu-missing"})


@pytest.mark.parametrize("text", SETS_GROWTH)
@pytest.mark.parametrize(("value", "codes"), [("true", set()), ("1", {"variable-malformed"})])
def test_a_file_that_only_sets_variables(validate, text, value, codes):
    [result] = validate(text.replace("NAME", GROWTH).replace("VALUE", value), "t4")
    assert (faults([result]), result["devices"][0]["grow"]) == (codes, not codes)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (
            "#!/bin/sh\nexport TF_VAR_gpu=1 TF_LOG=1 CUDA_VISIBLE_DEVICES=0\na",
            "no-server-in-script",
        ),
        ("import a\na.allow_growth = True\na.set_visible_device_list('0')", "other-kind"),
        ("def f(c):\n  'Takes a ConfigProto().'\n  return c", "other-kind"),
        ("tritonserver --model-repository=/models", "no-tensorflow"),
        ("FROM nvcr.io/nvidia/tritonserver:24.01-py3\nCMD tritonserver --a", "no-tensorflow"),
        (f"{RUN} nvidia/tritonserver:26.09-vllm-python-py3 tritonserver --a=/tf", "no-tensorflow"),
    ],
)
def test_what_shows_no_tensorflow_has_no_config(text, code):
    Refusal(code).check(text)


@pytest.mark.parametrize(
    "text",
    [
        f"{GROWTH}=1 python client.py &\n{SERVE}=0.5\ntritonserver --model-repository=/onnx",
        f"export {GROWTH}=1\nffmpeg -vf sr=sess_config=0x320909000000000000e03f",
    ],
)
def test_variables_do_not_hide_the_files_one_config(text):
    assert parse_config(text).gpu_options.per_process_gpu_memory_fraction == 0.5


@pytest.mark.parametrize(
    ("rest", "codes"),
    [
        ("python a.py", {"flag-ignored"}),
        (f"{SERVE}=0.5", {"flag-ignored"}),
        (f"echo a; export {GROWTH}; python a.py", set()),
        (f"{RUN} -e {GROWTH}=${GROWTH} {GPU_IMAGE}", set()),
    ],
)
def test_a_variable_that_is_not_exported(validate, rest, codes):
    assert faults(validate(f"#!/bin/sh\n{GROWTH}=true\n{rest}")) == codes


def test_an_image_with_an_underscore_is_a_server(validate):
    [result] = validate("version=$(cat v)\ndocker run --gpus all a/tensorflow_serving:$version")
    assert len(result["devices"]) == 2


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_rllibs_params_are_json(indent):
    arguments = {"allow_soft_placement": True, "gpu_options": {"allow_growth": True}}
    params = {
        "env": None,
        "name": "\U0001f680",
        "clip": float("inf"),
        "lr": 5e-5,
        "tf_session_args": arguments,
    }
    config = read_config(json.dumps(params, indent=indent).encode()).config
    assert config == parse_config("allow_soft_placement: true gpu_options { allow_growth: true }")


def test_a_file_with_too_many_processes_is_refused():
    Refusal("too-many-processes", 1001).check(f"{SERVE}=0.001 &\n" * 1001)
