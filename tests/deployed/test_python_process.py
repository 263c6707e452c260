"""What a Python program's process really gets. Each answer is TensorFlow 2.21's."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from gpustream.deployed.python.effects import in_tensorflow, makes_devices

HEAD = """import os, subprocess, sys
import tensorflow as tf, tensorflow.compat.v1 as v1
from tensorflow.python.client import device_lib
"""
GPUS = "tf.config.list_physical_devices('GPU')"
GROW = f"for gpu in {GPUS}: tf.config.experimental.set_memory_growth(gpu, True)"
SERVER = "['tensorflow_model_server', '--per_process_gpu_memory_fraction=0.4']"
# An A100's devices, each with its limit in MiB and whether it grows.
ALL, GROWS, FIFTH = [(38_370, False)], [(38_370, True)], [(8_065, False)]


def config(fraction=0.2, more=""):
    options = f"v1.GPUOptions(per_process_gpu_memory_fraction={fraction}{more})"
    return f"v1.ConfigProto(gpu_options={options})"


def session(*arguments):
    return f"v1.Session(config={config(*arguments)})"


def limit(mib):
    part = f"tf.config.LogicalDeviceConfiguration({mib})"
    return f"tf.config.set_logical_device_configuration({GPUS}[0], [{part}])"


@pytest.fixture
def validate(cli, tmp_path):
    """For each result: its devices' limits and growth, and the codes of its findings."""

    def run(*lines, gpus="a100-40gb"):
        (path := tmp_path / "program.py").write_text(HEAD + "\n".join(lines))
        results = json.loads(cli("validate", path, "--gpu", gpus, "--json").stdout)["results"]
        return [
            (
                [((d["memory_limit_bytes"] or 0) >> 20, d["grow"]) for d in each["devices"]],
                [finding["code"] for finding in each["findings"]],
            )
            for each in results
        ]

    return run


PROBES = [
    "device_lib.list_local_devices()",
    "tf.test.gpu_device_name()",
    "tf.test.is_gpu_available()",
]
EAGER = [
    "tf.constant(1)",
    "tf.data.Dataset.range(3)",
    "tf.keras.optimizers.Adam()",
    "tf.keras.layers.Dense(1)(tf.keras.Input((3,)))",
    "tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=(2,))])",
    "m = tf.keras.Sequential(); m.add(tf.keras.Input((2,))); m.add(tf.keras.layers.Dense(1))",
    "tf.distribute.MirroredStrategy()",
    "v1.disable_eager_execution(); tf.data.Dataset.range(3).map(lambda x: x)",
    "with tf.Graph().as_default(): tf.data.TFRecordDataset('a')",
]
HARMLESS = [
    "tf.random.set_seed(1); tf.get_logger().setLevel('ERROR')",
    "tf.keras.Sequential([tf.keras.layers.Dense(1)])",
    "tf.keras.mixed_precision.set_global_policy('mixed_float16')",
    "with tf.Graph().as_default(): tf.constant(1)",
    "v1.disable_eager_execution(); v1.Variable(1.0)",
    "v1.disable_eager_execution(); tf.data.Dataset.range(3).batch(2)",
    "def spare(): tf.constant(1)",
]


@pytest.mark.parametrize("first", [*PROBES, "v1.Session()"])
@pytest.mark.parametrize("setting", [session(), GROW, limit(1000)])
def test_a_limit_after_a_plain_session_is_lost(validate, first, setting):
    assert validate(first, setting) == [(ALL, ["limit-lost"])]


@pytest.mark.parametrize("probe", PROBES)
def test_a_probe_passes_over_tf_config_until_the_devices_exist(validate, probe):
    assert validate(GROW, probe) == [(ALL, ["limit-lost"])]
    assert validate(GROW, "tf.constant(1)", probe) == [(GROWS, [])]


@pytest.mark.parametrize("first", EAGER)
def test_eager_code_makes_the_devices(validate, first):
    assert validate(first, GROW) == [(ALL, ["code-fails"])]
    assert validate(first, session()) == [(ALL, ["limit-lost"])]


@pytest.mark.parametrize("first", HARMLESS)
def test_harmless_code_does_not(validate, first):
    assert validate(first, GROW) == [(GROWS, [])]


# fmt: off
PROGRAMS = {
    "call-not-known": (["tf.signal.hann_window(4)", GROW], [(GROWS, ["setting-unchecked"])]),
    "call-in-a-branch": (["if x: tf.constant(1)", GROW], [(GROWS, ["setting-unchecked"])]),
    "call-in-a-method": (["class A:\n def __init__(self): tf.constant(1)", "A()", GROW],
                         [(ALL, ["code-fails"])]),
    "call-in-a-base": ([f"class A:\n def f(self):\n  {GROW}",
                        "class B(A):\n def f(self): tf.eye(1); super().f()", "B().f()"],
                       [(ALL, ["code-fails"])]),
    "probe-in-a-set": (["{d.name for d in device_lib.list_local_devices()}", GROW],
                       [(ALL, ["limit-lost"])]),
    "names-by-star": (["from keras.layers import *", "Dense(1)(Input((3,)))", GROW],
                      [(ALL, ["code-fails"])]),
    "two-instances": (["class A:\n def __init__(self, mib): self.mib = mib", "a, b = A(50), A(60)",
                       limit("a.mib")], [([(50, False)], [])]),
    "changed-too-late": (["c = v1.ConfigProto()", "v1.Session(config=c)",
                          "c.gpu_options.allow_growth = True"], [(ALL, ["limit-lost"])]),
    "default-skips-it": (["mib = int(os.getenv('MIB', '-1'))", f"if mib > 0: {limit('mib')}"],
                         [(ALL, ["value-unknown"])]),
    "too-few-gpus": ([f"assert len({GPUS}) > 1", GROW], [(ALL, ["code-fails"])]),
    "wrong-call": (["tf.config.list_physical_devices('GPU', True)", GROW], [(ALL, ["code-fails"])]),
    "caught": (["tf.constant(1)", f"try: {limit(1000)}\nexcept RuntimeError: pass"],
               [(ALL, ["code-fails"])]),
    "plain-session-takes-tf-config": ([limit(1000), "v1.Session()"], [([(1000, False)], [])]),
    "session-on-the-cpu": (["v1.Session(config=v1.ConfigProto(device_count={'GPU': 0}))",
                            session()], [([], []), (FIFTH, [])]),
    "second-limit": ([session(), session(0.5)],
                     [(FIFTH, []), (FIFTH, ["limit-lost"])]),
    "config-unused": ([f"c = {config()}", "tf.constant(1)"], [(ALL, ["limit-lost"])]),
    "options-unused": (["v1.GPUOptions(allow_growth=True)", "v1.Session(config=v1.ConfigProto())"],
                       [(ALL, ["limit-lost"])]),
    "config-for-others": ([f"CONFIG = {config()}"], [(FIFTH, ["flag-ignored"])]),
    "spare-function": ([f"def spare():\n {GROW}", limit(1000)],
                       [([(1000, False)], ["value-unknown"])]),
    "limit-open": ([session("share()")], [([(0, False)], ["setting-unchecked"])]),
    "growth-open": ([session(0.2, ", allow_growth=x")], [(FIFTH, ["setting-unchecked"])]),
    "logging-open": (["tf.debugging.set_log_device_placement(x)", limit(60_000)],
                     [([(60_000, False)], ["limits-exceed-gpu", "value-unknown"])]),
    "each-arm": (["mib = 60_000 if big else 1000", limit("mib")],
                 [([(60_000, False)], ["limits-exceed-gpu"]), ([(1000, False)], [])]),
    "default": ([session("float(os.getenv('SHARE', '0.2'))")], [(FIFTH, ["value-unknown"])]),
    "property": (["class A:\n @property\n def f(self): return tf.eye(1)", "A().f", GROW],
                 [(ALL, ["code-fails"])]),
    "instance-called": (["class A:\n def __call__(self): tf.eye(1)", "A()()", GROW],
                        [(ALL, ["code-fails"])]),
    "entered": (["class A:\n def __enter__(self): tf.eye(1)", f"with A(): {limit(9)}"],
                [(ALL, ["code-fails"])]),
    "dataclass": (["class A:\n def __post_init__(self): tf.eye(1)", "A()", GROW],
                  [(ALL, ["code-fails"])]),
    "lambda": (["f = lambda: tf.test.is_gpu_available()", "f()", GROW], [(ALL, ["limit-lost"])]),
    "mapped": ([f"list(map(lambda g: tf.config.experimental.set_memory_growth(g, 1), {GPUS}))"],
               [(GROWS, [])]),
    "namespace": (["a = argparse.Namespace(mib=50)", limit("a.mib")], [([(50, False)], [])]),
    "processes": ([f"def f(n, mib=1): {limit('n * mib')}", "tf.eye(1)",
                   "if __name__ == '__main__':\n for n in (2, 3, 3):",
                   "  Process(target=f, args=(n,), kwargs={'mib': 50}).start()"],
                  [([(100, False)], []), ([(150, False)], [])]),
    "thread": ([f"def f(mib): {limit('mib')}", "Thread(target=f, args=[50]).start()"],
               [([(50, False)], [])]),
    "thread-too-late": ([f"def f(): {limit(50)}", "t = Thread(target=f)", "tf.eye(1); t.start()"],
                        [(ALL, ["code-fails"])]),
    "missing-gpu-expected": ([f"try: {GPUS}[1]\nexcept IndexError: pass", GROW], [(GROWS, [])]),
    "server-first": (["v1.train.Server(cluster, 'worker', 0)", session()], [(ALL, ["limit-lost"])]),
    "server-with-config": ([f"v1.train.Server.create_local_server({config()})", "v1.Session()"],
                           [(FIFTH, [])]),
    "estimator-after-probe": ([f"c = tf.estimator.RunConfig(session_config={config()})", PROBES[1],
                               "tf.estimator.Estimator(f, config=c).train(g)"],
                              [(ALL, ["limit-lost"])]),
    "eager-already": ([f"v1.enable_eager_execution({config()})"], [(ALL, ["limit-lost"])]),
    "monitored": ([f"v1.train.MonitoredTrainingSession(config={config()})"],
                  [(FIFTH, ["setting-unchecked"])]),
    "config-in-a-list": ([f"v1.Session(config=[{config()}])", limit(50)],
                         [([(50, False)], ["setting-unchecked"])]),
    "optimizer-options": (["tf.config.optimizer.set_experimental_options({'remapping': 0, 'a': 1})",
                           GROW], [(GROWS, [])]),
    "variable-alone": (["os.environ['TF_FORCE_GPU_ALLOW_GROWTH'] = '1'"],
                       [(ALL, ["variable-malformed"])]),
    "variable-late": (["v1.Session()", "os.environ['TF_FORCE_GPU_ALLOW_GROWTH'] = 'true'"],
                      [(ALL, ["limit-lost"])]),
    "mask-late": ([GROW, "os.environ['CUDA_VISIBLE_DEVICES'] = ''"], [(GROWS, ["limit-lost"])]),
}
# fmt: on


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(validate, name):
    lines, expected = PROGRAMS[name]
    assert validate(*lines) == expected


def test_a_percentage_is_no_fraction(validate):
    assert validate(session(40))[0][1] == ["fraction-invalid"]


def test_the_host_decides_a_condition_on_its_gpus(validate):
    code = f"if len({GPUS}) > 1: {limit(1000)}\nelse:\n {GROW}"
    assert validate(code) == [(GROWS, [])]
    assert validate(code, gpus="a100-40gb,a100-40gb") == [([(1000, False), *ALL], [])]


def test_a_later_call_must_see_the_same_gpus(validate):
    lines = session(0.2, ", visible_device_list='1'"), "tf.constant(1)"
    [(devices, codes)] = validate(*lines, gpus="t4,t4")
    assert (devices, codes[0]) == ([], "setting-rejected")


@pytest.mark.parametrize(
    ("start", "fits"),
    [
        (f"subprocess.Popen({SERVER})", False),
        (f"subprocess.run({SERVER})", True),
        (f"subprocess.Popen({SERVER}).wait()", True),
        (f"subprocess.Popen({SERVER}, env=dict(os.environ, CUDA_VISIBLE_DEVICES=str(n)))", True),
    ],
)
def test_servers_that_a_loop_starts_must_fit_together(validate, start, fits):
    results = validate(f"for n in range(3): {start}", gpus="t4,t4,t4")
    assert results
    assert all(("gpu-shared" not in codes) == fits for _, codes in results)


def test_verdicts_are_plain(cli, tmp_path):
    def verdict(code, *options):
        (path := tmp_path / "program.py").write_text(HEAD + code)
        return cli("validate", path, "--gpu", "t4", *options).stdout.rpartition(".py: ")[2].strip()

    threads = "tf.config.threading.set_intra_op_parallelism_threads(2)"
    assert verdict(threads) == "ok (TensorFlow accepts it)"
    assert verdict(limit(60_000)) == "FAILED (1 error)"
    assert verdict(limit("x")) == "ok (1 warning; not everything was checked)"
    assert (
        verdict(limit("x"), "--strict")
        == "FAILED (1 warning, under --strict; not everything was checked)"
    )
    assert verdict("") == "FAILED (no config was found)"


# Each call is made in a process of its own, which then says whether the devices exist.
ASK = """
import json, os, sys
import keras, tensorflow as tf, tensorflow.compat.v1 as v1
from tensorflow.python.eager import context

for code in json.load(sys.stdin):
    if os.fork() == 0:
        exec(code)
        print(json.dumps(context.context()._initialized), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""
CALLS = """
tf.TensorSpec([1]); tf.function(len); tf.io.gfile.exists('.'); tf.train.Checkpoint(); tf.eye(2)
tf.keras.layers.Conv2D(1,1); tf.keras.layers.Dropout(0.1); tf.keras.losses.MeanSquaredError()
tf.keras.metrics.Mean(); tf.keras.callbacks.EarlyStopping(); tf.keras.utils.set_random_seed(1)
tf.keras.backend.clear_session(); tf.random.normal([1]); tf.math.exp(1.0); tf.Variable(1.0)
tf.config.list_logical_devices(); tf.config.run_functions_eagerly(True); tf.data.Options()
tf.sqrt(1.0); tf.strings.lower('A'); tf.one_hot(0,2); tf.random.stateless_normal([1],[1,2])
""".replace(";", " ").split()


@pytest.mark.tensorflow
@pytest.mark.skipif(not find_spec("tensorflow"), reason="TensorFlow is not installed")
def test_tensorflow_makes_devices_where_the_reader_says():
    answers = subprocess.check_output(
        [sys.executable, "-c", ASK],
        input=json.dumps([*EAGER, *HARMLESS, *CALLS]).encode(),
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
    )
    said = [makes_devices(in_tensorflow(call.partition("(")[0]), True, False) for call in CALLS]
    expected = ["yes"] * len(EAGER) + ["no"] * len(HARMLESS) + said
    assert ["yes" if json.loads(each) else "no" for each in answers.split()] == expected
