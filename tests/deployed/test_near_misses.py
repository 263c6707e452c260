"""Files in which the setting that is easiest to see is not the one that takes effect."""

import pytest

from gpustream import parse_config, plan
from gpustream.loading import read_config, read_configs
from refusals import Refusal

FLAG = "--per_process_gpu_memory_fraction"
SERVER = f"tensorflow_model_server {FLAG}"
BASH, IMPORT = "#!/bin/bash\n", "import os, subprocess\nimport tensorflow as tf\n"
POD = "apiVersion: v1\nkind: Pod\nspec:\n  containers:\n  - image: tensorflow/serving\n"
GPU = "gpu = tf.config.list_physical_devices('GPU')[0]\n"
CODE = "import tensorflow as tf; tf.ConfigProto(gpu_options={'per_process_gpu_memory_fraction': 2})"
WRITES = f"{BASH}echo 'allow_soft_placement: true' > /a\n"
READS = "tensorflow_model_server --tensorflow_session_config_file=/a"


def limit(value):
    part = f"tf.config.LogicalDeviceConfiguration({value})"
    return f"{GPU}tf.config.set_logical_device_configuration(gpu, [{part}])\n"


# fmt: off
REFUSED = [
    (f"{BASH}if a; then f() {{ F=2; }}; else f() {{ F=1; }}; fi\nf\n{SERVER}=$F",
     Refusal("variable-unknown", field="$F")),
    (f"{POD}---\nkind: Kustomization\npatches:\n- patch: |\n    - value: {FLAG}=2",
     Refusal("flag-outside-command", 10)),
    (BASH + "".join(f"v{i}=1\n" for i in range(2100)) + f"{SERVER}=1",
     Refusal("too-many-variables")),
    (f"{IMPORT}f = print if x else tf.config.set_soft_device_placement\nf(True)",
     Refusal("several-configs")),
    (f"{IMPORT}os.environ['CUDA_VISIBLE_DEVICES'] = 0\n{limit(1)}",
     Refusal("code-fails", 3, says="must be a string")),
    ("var cfg = []byte{0x32, 2, 0x20, 1}\no := tf.SessionOptions{Config: cfg[:2]}",
     Refusal("bytes-sliced")),
    (f"{BASH}F=0.5\nif [ $X ]; then F=2; else F=0.5; fi\n{SERVER}=$F",
     Refusal("variable-unknown", field="$F")),
    (f"{BASH}{SERVER}=0.5\nPID=$({SERVER}=2 & echo $!)", Refusal("server-in-substitution", 3)),
    (f"{POD}  - image: tensorflow/serving\n    command: [/start.sh]",
     Refusal("script-elsewhere", 7, says="runs /start.sh")),
    (f"{POD}    command: [sh, -c, cd /a && ./run.sh 1]",
     Refusal("script-elsewhere", 6, says="runs ./run.sh")),
    ("FROM a\nENTRYPOINT ['tensorflow_model_server']", Refusal("not-a-json-list", 2)),
    (f'{{"containerDefinitions": [{{"command": ["{FLAG}=2"]}}]}}',
     Refusal("other-kind", says="of a kind that is not read")),
    (f"{BASH}F=2\nf() {{ [ $X ] && return; F=0.5; }}\nf\n{SERVER}=$F",
     Refusal("variable-unknown", field="$F")),
    (f"{BASH}F=2\nf() {{ F=0.5; }}\n[ $X ] && f\n{SERVER}=$F",
     Refusal("variable-unknown", 5, field="$F")),
    (f"{BASH}f() {{\n{SERVER}=$1\n}}", Refusal("variable-unknown", 3, field="$1")),
    (BASH + "".join(f"f{i}() {{ f{i + 1}; f{i + 1}; }}\n" for i in range(30)) + f"f0\n{SERVER}=1",
     Refusal("too-many-calls")),
    (f"{BASH}F=0.5\nfor i in $A; do\n{SERVER}=$F &\nF=2\ndone",
     Refusal("variable-unknown", 4, field="$F")),
    (f"{WRITES}sed -i s/true/false/ /a\n{READS}",
     Refusal("variable-unknown", says="/a depends on")),
    (f"{WRITES}cp /b /a\n{READS}", Refusal("variable-unknown", says="/a depends on")),
    (f"{BASH}tensorflow_model_server --port=1 \\ \n  {FLAG}=2",
     Refusal("unknown-program", 3, says="no blank after it")),
    (f"{POD}    args: {FLAG}=2", Refusal("flag-outside-command", 6)),
    (f"image: tensorflow/serving\nextraArgs:\n- {FLAG}=2", Refusal("flag-outside-command", 3)),
    (f"{POD}    env: [{{name: FLAGS, value: {FLAG}=2}}]", Refusal("flag-outside-command", 6)),
    (f"{IMPORT}subprocess.run(['tensorflow_model_server', flag])",
     Refusal("not-known", 3, says="the server's command")),
    (f"{IMPORT}ppo.tf_session_args['gpu_options']['allow_growth'] = True",
     Refusal("not-known", 3)),
    (f"{IMPORT}tf.keras.models.load_model('m')\n{limit(1)}",
     Refusal("code-fails", 5, says="after load_model()")),
    (f"{IMPORT}{limit(1)}tf.constant(1)\n{limit(2)}",
     Refusal("code-fails", 7, says="after constant()")),
    (f"{IMPORT}class A:\n  mb = 1\nA = Other\n{limit('A.mb')}",
     Refusal("not-known", 7, says="Other.mb")),
]
FRACTIONS = [
    (f"[Unit]\nDescription=it's\n[Service]\nExecStart={SERVER}=${{F}}\nEnvironment=F=2", [2]),
    (f"{POD}---\nkind: Secret\nstringData: {{a: 'gpu_options {{ {FLAG[2:]}: 2 }}'}}", [0, 2]),
    (f'{POD}  - image: python\n    source: "{CODE}"', [0, 2]),
    (f"kind: ConfigMap\nmetadata: {{name: m, namespace: n}}\ndata: {{a.sh: {SERVER}=$F}}\n---\n"
     f"{POD}    command: [bash, /a.sh]\n    env: [{{name: F, value: '2'}}]\n"
     "    volumeMounts: [{name: v, mountPath: /}]\n  volumes: [{name: v, configMap: {name: m}}]",
     [2]),
    (f"{BASH}command -v tensorflow_model_server\ncommand {SERVER}=2 --a=/b/--help", [2]),
    (f'FROM a AS b\nCMD ["{FLAG}=2"]\nFROM b\nENTRYPOINT ["tensorflow_model_server"]', [0]),
    (f'FROM a\nCMD ["{FLAG}=2"]\nENTRYPOINT ["tensorflow_model_server"]', [2]),
    (f"Run:\n```\n$ docker run \\\n> tensorflow/serving {FLAG}=2\n```", [2]),
    (f"Run:\n> ```sh\n> {SERVER}=2\n> ```\n\n1. ```\n   {SERVER}=0.5\n   ```", [2, 0.5]),
    (f"{BASH}F=2\nf() {{ F=0.5; }}\nf | tee log\nf &\n{SERVER}=$F", [2]),
    (f"{BASH}F=2\n(F=0.5; {SERVER}=$F) &\n{SERVER}=$F", [0.5, 2]),
    (f"docker run --rm ^\n -p 1:1 ^\n tensorflow/serving ^\n {FLAG}=2", [2]),
    (f"docker run --rm `\n -p 1:1 `\n tensorflow/serving `\n {FLAG}=2", [2]),
    (f"docker exec -it box {SERVER}=0.5\ndocker compose run -T model {FLAG}=2", [0.5, 2]),
    (f'{BASH}A=("--port=1 {FLAG}=2")\ntensorflow_model_server ${{A[@]}}', [2]),
    (f"docker run -d $RELEASE {SERVER}=2", [2]),
    (f"docker run -v <models>:/models image {SERVER}=2", [2]),
    (f"{BASH}F=0.5\nstart() {{ {SERVER}=$F; }}\nF=2\nstart", [2]),
    (f"{BASH}F=0.5\nfunction start {{\n{SERVER}=$F\n}}\nstart\nF=2 start", [0.5, 2]),
    (f"{BASH}F=0.5\nfor i in 1 2; do\n{SERVER}=$F &\nF=2\ndone", [0.5, 2]),
    (f"{BASH}start() {{ tensorflow_model_server $A; }}\nA={FLAG}=2\nstart", [2]),
    (f'{BASH}try() {{ shift; "$@"; }}\nf()\n{{\n{SERVER}=$1\n}}\ntry 3 f 2', [2]),
    (f"{BASH}F=2\nf() {{ local F=0.5; cat <<END\n}}\nEND\nf; }}\nf\n{SERVER}=$F", [2]),
    (f'{BASH}main() {{ {SERVER}=${{1:-0.5}}; }}\nmain "$@"', [0.5]),
    (f"{BASH}F=0.5\nwhile true; do {SERVER}=$F; done\nF=2", [0.5]),
    (f"{BASH}F=2\nstart() {{ F=0.5; {SERVER}=$F; }}\nF=3\nstart", [0.5]),
    (f'{BASH}A=--port=1\nlog() {{ echo $A; }}\nA="$A {FLAG}=0.5"\ntensorflow_model_server $A',
     [0.5]),
    (f'{BASH}{SERVER}=0.5 &\npython3 -u -c "{CODE}"', [0.5, 2]),
    (f'{POD}    args: [{FLAG}=0.5]\n  - command: [python, -c]\n    args: ["{CODE}"]', [0.5, 2]),
    (f"{POD}    command: [sh, -c, 'tensorflow_model_server $@', sh]\n    args: [{FLAG}=2]", [2]),
    (f"kind: ConfigMap\nmetadata: {{name: m}}\ndata: {{A: {FLAG}=2}}\n---\n"
     f"{POD}    args: [$(A)]\n    envFrom: [{{configMapRef: {{name: m}}}}]", [2]),
    (f"{IMPORT}subprocess.Popen(['tensorflow_model_server', f'{FLAG}={{1 / 2}}'])", [0.5]),
    (f"{IMPORT}tf.compat.v1.disable_eager_execution()\ntf.constant(1)\n{limit(1)}", [0]),
    (f"{IMPORT}{limit(1)}tf.constant(1)\n{limit(1)}", [0]),
    (f"{POD}    command: [sh, -c, tensorflow_model_server $B]\n"
     f"    env: [{{name: A, value: {FLAG}=2}}, {{name: B, value: $(A)}}]", [2]),
    (f"{IMPORT}args.mb = 1\nprint(args)\n{limit('args.mb')}", [0]),
]
# fmt: on


@pytest.mark.parametrize(("text", "refusal"), REFUSED)
def test_refused(text, refusal):
    refusal.check(text)


@pytest.mark.parametrize(("text", "fractions"), FRACTIONS)
def test_read(text, fractions):
    options = [each.config.gpu_options for each in read_configs(text.encode())]
    assert [each.per_process_gpu_memory_fraction for each in options] == fractions


@pytest.mark.parametrize(
    ("setting", "is_exported"),
    [
        ("set -ea\n{}\nset +a", True),
        ("set -o allexport\n{}", True),
        ("declare -x {}", True),
        ("f() {{ export {}; }}\nf", True),
        ("f() {{ local -x {}; }}\nf", False),
        ("export {}\nf() {{ unset CUDA_VISIBLE_DEVICES; }}\nf", False),
        ("set -a\nset +a\n{}", False),
        ("set -euo pipefail\ndeclare -r {}", False),
    ],
)
def test_ways_to_export(setting, is_exported):
    script = f"{BASH}{setting.format('CUDA_VISIBLE_DEVICES=1')}\n{SERVER}=0.5"
    assert read_config(script.encode()).env == (
        {"CUDA_VISIBLE_DEVICES": "1"} if is_exported else {}
    )


@pytest.mark.parametrize(
    ("wrapper", "is_kept"),
    [
        ("sudo", False),
        ("sudo -E", True),
        ("env -i", False),
        ("env -u CUDA_VISIBLE_DEVICES", False),
        ("env -u OTHER", True),
    ],
)
def test_commands_that_drop_variables(wrapper, is_kept):
    script = f"{BASH}export CUDA_VISIBLE_DEVICES=1\n{wrapper} {SERVER}=0.5"
    assert bool(read_config(script.encode()).env) == is_kept


def test_compose_writes_a_boolean_in_lower_case():
    text = "services: {a: {image: tensorflow/serving, environment: {TF_A: True, TF_B: 'True'}}}"
    assert read_config(text.encode()).env == {"TF_A": "true", "TF_B": "True"}


def test_a_function_gets_what_is_exported_when_it_is_called():
    script = f"{BASH}f() {{ {SERVER}=0.5; }}\nf\nexport CUDA_VISIBLE_DEVICES=1\nf"
    assert [r.env for r in read_configs(script.encode())] == [{}, {"CUDA_VISIBLE_DEVICES": "1"}]


def test_a_setter_that_getattr_finds():
    code = f"{IMPORT}getattr(tf.config, 'set_soft_device_placement')(True)"
    assert parse_config(code).allow_soft_placement


def test_code_in_a_script_fails_at_the_scripts_line():
    script = f"{BASH}cat > a.py <<'END'\n{IMPORT}{limit(1).replace('[0]', '[1]')}END\n"
    finding = plan(script.encode(), "t4", {}).findings[0]
    assert (finding.code, finding.line) == ("code-fails", 5)


def test_a_cmd_that_the_entry_point_ignores():
    read = read_config(f'FROM a\nENTRYPOINT tensorflow_model_server\nCMD ["{FLAG}=2"]'.encode())
    assert [(notice.code, notice.field) for notice in read.notices] == [("limit-lost", FLAG)]
    assert read.config == parse_config("")


def test_inline_python_gets_its_commands_variables():
    script = f'{BASH}CUDA_VISIBLE_DEVICES=1 python -c "{CODE}"'
    assert read_config(script.encode()).env == {"CUDA_VISIBLE_DEVICES": "1"}


@pytest.mark.parametrize(
    ("session", "codes"),
    [
        ("tf.Session()", ["flag-ignored"]),
        ("tf.Session(config=c)", []),
        ("requests.Session()", ["flag-ignored"]),
        ("def other(): tf.Session(config=c)", []),
    ],
)
def test_a_config_that_no_session_gets(session, codes):
    read = read_config(f"{IMPORT}c = tf.ConfigProto(allow_soft_placement=True)\n{session}".encode())
    assert [notice.code for notice in read.notices] == codes


def test_a_call_in_a_comment_builds_nothing():
    code = "import tensorflow as tf\n# config = tf.ConfigProto()\nprint(tf)\n"
    Refusal("other-kind").check(code)


def test_every_line_of_an_error_is_a_line_of_the_whole_file():
    code = (
        f"{IMPORT}c = tf.ConfigProto()\nif big:\n  c = tf.ConfigProto(placement_period=1)\nf(c)\n"
    )
    page = f"Run:\n\n> ```sh\n> cd model\n> ls\n> ```\n\n```python\n{code}```\n"
    error = Refusal("several-configs", 11, other_lines=(13,)).check(page)
    assert str(error).startswith("<config>: line 11: ")
    assert str(error).endswith(" (see line 13)")


def test_a_value_that_speaks_of_a_line_is_not_renumbered():
    page = "Text\n\n```\nallow_soft_placement: 'line 1'\n```"
    Refusal("wrong-type", 4, says="'line 1'").check(page)
