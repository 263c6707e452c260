"""Python as people write it, read without running it."""

import re
import textwrap

import pytest

import gpustream
from gpustream import InputError, parse_config
from gpustream.loading import read_config, read_configs
from refusals import Refusal

IMPORT = "import os, sys\nimport tensorflow as tf\n"
GPUS = 'gpus = tf.config.list_physical_devices("GPU")\n'
SPLIT = "tf.config.set_logical_device_configuration"
PART = "tf.config.LogicalDeviceConfiguration"
GROWTH = "gpu_options { allow_growth: true }"
SOFT = "allow_soft_placement: true"
SEVERAL = Refusal("several-configs")


def fraction(value):
    return f"gpu_options {{ per_process_gpu_memory_fraction: {value} }}"


def limits(*entries, visible=""):
    blocks = " ".join(f"virtual_devices {{ {entry} }}" for entry in entries)
    return f'gpu_options {{ visible_device_list: "{visible}" experimental {{ {blocks} }} }}'


def source(code):
    return (IMPORT + textwrap.dedent(code).lstrip("\n")).encode()


# fmt: off
READABLE = [
    ("""
     options = tf.compat.v1.GPUOptions(per_process_gpu_memory_fraction=1 / 4)
     with tf.compat.v1.Session(config=tf.compat.v1.ConfigProto(gpu_options=options)) as sess:
         sess.run([16, 32])
     """, fraction(0.25)),
    ("""
     from tensorflow.compat.v1 import ConfigProto as Proto, InteractiveSession
     CORES, SHARE = 8, 0.5
     CORES //= 2
     config = Proto(intra_op_parallelism_threads=max(1, int(CORES * SHARE)), gpu_options=None)
     config.intra_op_parallelism_threads += 1
     session = InteractiveSession(config=config)
     """, "intra_op_parallelism_threads: 3"),
    ("""
     c = tf.ConfigProto()
     c.graph_options.optimizer_options.global_jit_level = tf.OptimizerOptions.ON_1
     c.graph_options.rewrite_options.layout_optimizer = rewriter_config_pb2.RewriterConfig.OFF
     c.device_count["GPU"] = 0
     c.device_filters.extend(["/job:ps", "/job:w/task:%d" % 1])
     """, """graph_options { optimizer_options { global_jit_level: ON_1 }
             rewrite_options { layout_optimizer: OFF } }
             device_count { key: "GPU" value: 0 } device_filters: ["/job:ps", "/job:w/task:1"]"""),
    ("""
     c = tf.ConfigProto()
     options = c.gpu_options
     options.visible_device_list = ",".join(str(i) for i in range(1))
     entry = options.experimental.virtual_devices.add()
     for size in (1, 2):
         entry.memory_limit_mb.append(size * 1024)
     """, limits("memory_limit_mb: [1024, 2048]", visible="0")),
    ("""
     Split = tf.GPUOptions.Experimental.VirtualDevices
     c = tf.ConfigProto(gpu_options=tf.GPUOptions(experimental=tf.GPUOptions.Experimental(
         virtual_devices=[Split(memory_limit_mb=[5] * 2, priority=[-1, 0])])))
     """, limits("memory_limit_mb: [5, 5] priority: [-1, 0]")),
    ("""
     def make(share=0.9, **more):
         config = tf.ConfigProto(**more)
         config.gpu_options.per_process_gpu_memory_fraction = share
         return config
     def main():
         tf.Session(config=make(0.3, allow_soft_placement=True))
     if __name__ == "__main__":
         sys.exit(main())
     """, f"{fraction(0.3)} {SOFT}"),
    ("""
     class Settings:
         SHARE = 0.2
     class Model:
         def __init__(self, path):
             self.config = tf.ConfigProto()
             self.config.gpu_options.per_process_gpu_memory_fraction = Settings.SHARE
             if path:
                 self.session = tf.Session(config=self.config)
     """, fraction(0.2)),
    ("""
     config = tf.ConfigProto(log_device_placement=True)
     config = tf.ConfigProto(allow_soft_placement=True)
     print(config)
     sess = tf.Session(config=config)
     config.gpu_options.allow_growth = True  # too late
     """, SOFT),
    ("""
     DEBUG = False
     config = tf.ConfigProto(allow_soft_placement=not DEBUG)
     if DEBUG:
         config.log_device_placement = True
     if len(sys.argv) < 2:
         raise SystemExit("usage")
     results = train(config)
     print(results)
     """, SOFT),
    ("""
     config = tf.ConfigProto.FromString(bytes.fromhex("3801"))
     text_format.Merge("gpu_options { allow_growth: true }", config)
     """, f"{SOFT} {GROWTH}"),
    ('''
     def open_session():
         """Like tf.ConfigProto(log_device_placement=True), or:

         gpu_options { allow_growth: true }
         """
         for attempt in itertools.count():
             return tf.Session(config=tf.ConfigProto(allow_soft_placement=True))
     ''', SOFT),
    ("%matplotlib inline\n!nvidia-smi\nc = tf.ConfigProto(allow_soft_placement=True)", SOFT),
    # tf.config
    (f"""
     {GPUS}
     if gpus:
         try:
             for gpu in gpus:
                 tf.config.experimental.set_memory_growth(gpu, True)
             logical = tf.config.list_logical_devices("GPU")
             print(len(gpus), "Physical GPUs,", len(logical), "Logical GPUs")
         except RuntimeError as error:
             print(error)
     """, GROWTH),
    (f"""
     {GPUS}
     assert len(gpus) > 0, "no GPU"
     [tf.config.experimental.set_memory_growth(gpus[i], enable=True) for i in range(len(gpus))]
     """, GROWTH),
    (f"""
     GIB = 1 << 10
     def gib(count):
         return count * GIB
     def set_up():
         {GPUS}
         if not gpus:
             return
         tf.config.set_visible_devices(gpus[1], "GPU")
         {SPLIT}(gpus[1], [{PART}(gib(n), experimental_priority=-n) for n in (1, 2)])
     """, limits("memory_limit_mb: [1024, 2048] priority: [-1, -2]", visible="1")),
    ("""
     from tensorflow import config
     devices = config.experimental.list_physical_devices(device_type="GPU")
     config.experimental.set_virtual_device_configuration(
         devices[0], [config.experimental.VirtualDeviceConfiguration(memory_limit=1024 * 1.5)])
     """, limits("memory_limit_mb: 1536")),
    ("""
     tf.config.set_visible_devices([], "GPU")
     tf.config.threading.set_intra_op_parallelism_threads(2)
     def main(argv):
         tf.config.threading.set_inter_op_parallelism_threads(3)
         tf.config.set_soft_device_placement(True)
         tf.config.optimizer.set_jit(True)
     app.run(main)
     """, f"""device_count {{ key: "GPU" value: 0 }} {SOFT}
              intra_op_parallelism_threads: 2 inter_op_parallelism_threads: 3
              graph_options {{ optimizer_options {{ global_jit_level: ON_1 }} }}"""),
    (f'{SPLIT}(tf.config.list_physical_devices("CPU")[0], [{PART}(), {PART}()])',
     'device_count { key: "CPU" value: 2 }'),
    (f"{GPUS}tf.config.set_visible_devices(gpus[1:], 'GPU')",
     'gpu_options { visible_device_list: "1" }'),
    # RLlib
    ("""
     args = dict(allow_soft_placement=True, gpu_options={})
     args["gpu_options"]["allow_growth"] = True
     config = ppo.DEFAULT_CONFIG.copy()
     config["tf_session_args"] = args
     ppo.PPOTrainer(config=config)
     """, f"{SOFT} {GROWTH}"),
    ('PPOConfig().python_environment().framework("tf", tf_session_args={"placement_period": 2})',
     "placement_period: 2"),
    # Strings
    ('''
     SHARE = 0.5
     text = f"""
     gpu_options {{ per_process_gpu_memory_fraction: {SHARE / 2:.2f} }}
     """
     ''', fraction(0.25)),
    ('''
     TEMPLATE = "gpu_options { per_process_gpu_memory_fraction: %s }"
     open("session.config", "w").write(TEMPLATE % 0.5)
     ''', fraction(0.5)),
    ('os.system("tensorflow_model_server --per_process_gpu_memory_fraction=0.5")', fraction(0.5)),
    # Declared defaults
    ("c = tf.ConfigProto(placement_period=int(os.environ.get('N', 4)))", "placement_period: 4"),
    ("def f(n=4):\n  return tf.ConfigProto(placement_period=n)", "placement_period: 4"),
    ("""
     def options():
         parser = argparse.ArgumentParser()
         parser.add_argument("-s", "--gpu-share", type=float, default="0.5")
         parser.add_argument("--model", default=None)
         return parser.parse_args()
     args = options()
     if args.model is None:
         sys.exit("no model")
     tf.Session(config=tf.ConfigProto(gpu_options={"allow_growth": True}))
     """, GROWTH),
    ("""
     flags.DEFINE_float("share", 0.3, "of the card")
     def main(_):
         c = tf.ConfigProto()
         c.gpu_options.per_process_gpu_memory_fraction = flags.FLAGS.share
         tf.Session(config=c)
     tf.app.run()
     """, fraction(0.3)),
    ("""
     @click.option("--share", default=0.3)
     def main(share):
         return tf.GPUOptions(per_process_gpu_memory_fraction=share)
     """, fraction(0.3)),
    # Protobuf copies what it is given.
    ("""
     options = tf.GPUOptions(allow_growth=True)
     c = tf.ConfigProto(gpu_options=options)
     options.allow_growth = False
     """, GROWTH),
    ("c = tf.ConfigProto(allow_soft_placement=True)\nprint 'Python', 2", SOFT),
]

REFUSED = [
    ("c = tf.ConfigProto()\nc.gpu_options.per_process_gpu_memory_fraction = args.share",
     Refusal("not-known", 4, says="args.share")),
    ("c = tf.ConfigProto(\n  allow_soft_placement=True,\n  placement_period=os.cpu_count() // 2)",
     Refusal("not-known", 5, says="placement_period")),
    ("def f(n):\n  return tf.ConfigProto(placement_period=n)", Refusal("not-known", 4, says="n)")),
    ("c = tf.ConfigProto(**options)", Refusal("not-known", 3, says="from options")),
    ("g = tf.GPUOptions(allow_growth=grow)\nc = tf.ConfigProto(gpu_options=g)",
     Refusal("not-known", 3, says="allow_growth")),
    ("c = tf.ConfigProto()\nif args.grow:\n  c.gpu_options.allow_growth = True", SEVERAL),
    ("n = 1\nif big:\n  n = 8\nc = tf.ConfigProto(placement_period=n)", SEVERAL),
    ("c = tf.ConfigProto(device_count={'GPU': 1 if gpu else 0})", SEVERAL),
    ("c = None\nif gpu:\n  c = tf.ConfigProto(placement_period=1)\ntf.Session(config=c)", SEVERAL),
    ("for n in (1, 2):\n  if ok(n):\n    break\nc = tf.ConfigProto(placement_period=n)", SEVERAL),
    ("n = 0\nfor _ in jobs:\n  n += 1\nc = tf.ConfigProto(placement_period=n)",
     Refusal("not-known", 6)),
    ("n = 1\ntry:\n  import fast\nexcept ImportError:\n  n = 2\ntf.ConfigProto(placement_period=n)",
     Refusal("not-known", 8)),
    ("n = 1\ndef f():\n  global n\n  n = 2\nstart(f)\nc = tf.ConfigProto(placement_period=n)",
     Refusal("not-known", 8)),
    ("n = [1]\nfill(n)\nc = tf.ConfigProto(placement_period=n[0])", Refusal("not-known", 5)),
    ("n = [1]\nif x:\n  n.insert(0, 2)\nc = tf.ConfigProto(placement_period=n[0])",
     Refusal("not-known", 6)),
    ("c = tf.ConfigProto()\ntweak(c)\ntf.Session(config=c)", Refusal("not-known", says="tweak")),
    ("c = tweak(tf.ConfigProto())\ntf.Session(config=c)", Refusal("not-known", 3, says="tweak")),
    ("c = tf.ConfigProto(placement_period=1)\nboth = [c]\nc = tf.ConfigProto()", SEVERAL),
    ("c = load()\nc.gpu_options.allow_growth = True", Refusal("not-known", 4, says="load()")),
    ("c = tf.ConfigProto()\nc.ParseFromString(open('c.pb', 'rb').read())",
     Refusal("not-known", 4, says="part of the config")),
    ("c = tf.ConfigProto()\nsetattr(c.gpu_options, name, 1)", Refusal("not-known")),
    ("c = tf.ConfigProto()\nc.gpu_options.alow_growth = 1",
     Refusal("unknown-field", 4, suggestion="gpu_options.allow_growth")),
    ("c = tf.ConfigProto(allow_growth=True)",
     Refusal("misplaced-field", suggestion="gpu_options.allow_growth", field="allow_growth")),
    ("c = tf.ConfigProto()\nc.gpu_options.visible_device_list = 0",
     Refusal("refused-by-protobuf", 4, says="protobuf refuses")),
    ("c = tf.ConfigProto()\nc.gpu_options = tf.GPUOptions()",
     Refusal("code-fails", 4, says="assigning to gpu_options")),
    ("c = tf.ConfigProto(placement_period=9 ** 9 ** 9)", Refusal("not-known")),
    ("c = tf.ConfigProto()\nif c", Refusal("not-python", 4)),
    (f"{GPUS}{SPLIT}(gpus[0], [{PART}(memory_limit=args.mb)])",
     Refusal("not-known", 4, says="args.mb")),
    (f"{GPUS}{SPLIT}(gpus[rank()], [{PART}(1)])", Refusal("not-known", 4)),
    (f"{GPUS}if args.cap:\n  {SPLIT}(gpus[0], [{PART}(1)])", SEVERAL),
    (f"{GPUS}{SPLIT}(gpus[0], [{PART}(1)])\ntf.config.experimental.set_memory_growth(gpus[0], 1)",
     Refusal("code-fails", 5, says="memory growth")),
    (f"{GPUS}{SPLIT}(gpus[0], [{PART}(1, -1), {PART}(1)])",
     Refusal("code-fails", says="on all logical devices or on none")),
    (f"{GPUS}tf.config.list_logical_devices()\ntry:\n  {SPLIT}(gpus[0], [{PART}(1)])\n"
     "except RuntimeError:\n  pass",
     Refusal("code-fails", 6, says="after list_logical_devices() at line 4")),
    ("run({'tf_session_args': {'placement_period': tune.choice([1, 2])}})",
     Refusal("not-known", 3, says="placement_period")),
    ("config['tf_session_args']['gpu_options']['allow_growth'] = True", Refusal("not-known", 3)),
    ("t = f'gpu_options {{ allow_growth: {grow} }}'",
     Refusal("not-known", 3, says="part of the config's text")),
    ('t = """\ngpu_options {\n  alow_growth: true\n}"""', Refusal("unknown-field", 5)),
    ("SIZES = [16, 32]\nmodel_config = [64, 32]\nMAGIC = b'\\x10\\x20'",
     Refusal("other-kind", says="this looks like Python")),
]
# fmt: on


@pytest.mark.parametrize(("code", "expected"), READABLE, ids=range(len(READABLE)))
def test_reads(code, expected):
    assert parse_config(source(code)) == parse_config(expected)


@pytest.mark.parametrize(("code", "refusal"), REFUSED, ids=range(len(REFUSED)))
def test_refuses_with_the_line(code, refusal):
    refusal.check(source(code))


def test_nothing_is_run(tmp_path):
    code = f"c = tf.ConfigProto(placement_period=open({str(tmp_path / 'x')!r}, 'w').write('1'))"
    Refusal("not-known").check(source(code))
    assert list(tmp_path.iterdir()) == []


def test_several_configs_each_get_a_result():
    code = """
    def small():
        return tf.ConfigProto(placement_period=1)
    def unknown(n):
        return tf.ConfigProto(placement_period=n)
    def twice():
        config = tf.ConfigProto(placement_period=2)
        tf.Session(config=config)
        config.placement_period = 3
        tf.Session(config=config)
    """
    small, unknown, *twice = read_configs(source(code))
    assert [(r.line, r.config.placement_period) for r in (small, *twice)] == [
        (4, 1),
        (8, 2),
        (8, 3),
    ]
    assert (unknown.refusal.code, unknown.line) == ("not-known", 6)


def test_fields_and_variables_have_their_lines():
    code = f"""
    os.environ["CUDA_VISIBLE_DEVICES"] = "1"
    os.environ["TF_GPU_ALLOCATOR"] = sys.argv[1]
    os.environ["TOKEN"] = "secret"
    {GPUS.strip()}
    {SPLIT}(gpus[0], [
        {PART}(1024),
        {PART}(-1)])
    """
    read = read_config(source(code))
    assert read.env == {"CUDA_VISIBLE_DEVICES": "1"}
    findings = gpustream.plan(read, ["t4", "t4"], {}).findings
    lines = {finding.code: read.line_of(finding.field) for finding in findings}
    assert (lines["limit-invalid"], lines["value-unknown"]) == (7, 4)


@pytest.mark.parametrize(
    ("code", "limits_mib"),
    [
        (f"{SPLIT}(gpus[0], [{PART}(1024)])", [1024, None]),
        (f"for gpu in gpus: {SPLIT}(gpu, [{PART}(1024)] * 2)", [1024] * 4),
        (f"tf.config.set_visible_devices(gpus[-1], 'GPU'); {SPLIT}(gpus[-1], [{PART}(9)])", [9]),
    ],
)
def test_tf_config_is_planned_for_the_gpus_of_the_host(code, limits_mib):
    plan = gpustream.plan(source(GPUS + code), ["t4", "t4"], {})
    whole = gpustream.plan({}, "t4", {}).devices[0].memory_limit_bytes
    assert plan.ok
    assert plan.devices[-1].gpu == 1
    expected = [whole if limit is None else limit << 20 for limit in limits_mib]
    assert [device.memory_limit_bytes for device in plan.devices] == expected


@pytest.mark.parametrize(
    ("code", "gpus", "cause"),
    [
        (f"{SPLIT}(gpus[1], [{PART}(1024)])", ["t4"], r"line 4: .* there is no device \[1\]"),
        (f"try: {SPLIT}(gpus[1], [{PART}(1)])\nexcept: pass", ["t4"], "catches IndexError"),
        ("tf.config.experimental.set_memory_growth(gpus[0], True)", ["t4"] * 2, "cannot differ"),
        ("tf.config.set_visible_devices(gpus[0])", ["t4"], "CPU"),
    ],
)
def test_code_that_fails_on_the_host_does_not_pass(code, gpus, cause):
    [error] = [
        f for f in gpustream.plan(source(GPUS + code), gpus, {}).findings if f.severity == "error"
    ]
    assert re.search(cause, error.message)


@pytest.mark.parametrize(
    "code",
    [
        "a = [1]\n" + "a = [a, a, a, a]\n" * 200 + "c = tf.ConfigProto(device_filters=a)",
        "a = 'x'\n" + "a = a + a\n" * 200 + "c = tf.ConfigProto(device_filters=[a])",
        "a = []\na.append(a)\nc = tf.ConfigProto(device_filters=a)",
        "c = tf.ConfigProto(device_filters=['%0999999999d' % 1, f'{1:999999999}'])",
        "c = tf.ConfigProto(placement_period=" + "1 + " * 5000 + "1)",
        "c = tf.ConfigProto()\n" + "c.MergeFrom(c)\n" * 200,
        "def f():\n  return tf.ConfigProto(placement_period=f())\nf()",
    ],
    ids=range(7),
)
def test_code_that_would_take_all_memory_is_refused(code):
    with pytest.raises(InputError):
        parse_config(source(code))
