"""No false pass: what stands around a config never turns it into other bytes."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gpustream import InputError, dump_config, parse_config

HEX = "320220013801"
WRITTEN = (
    "text",
    "json",
    "hex",
    "base64",
    "c",
    "go",
    "java",
    "rust",
    "csharp",
    "python",
    "serving",
)
CONFIGS = [
    *(dump_config(bytes.fromhex(HEX), form) for form in WRITTEN),
    dump_config(bytes.fromhex(HEX), "java", name="SESSION"),
    "[50, 2, 32, 1, 56, 1]",
    "byte[] b = {50, 2, 32, 1, 56, 1};",
    r"b'2\x02 \x018\x01'",
    "uint8_t blob[] = {0x32, 2, 0x20, 1, 0x38, 1};\nTF_SetConfig(options, blob, 6, status);",
    "c = tf.ConfigProto(allow_soft_placement=True)\nc.gpu_options.allow_growth = True",
    "tf.config.set_soft_device_placement(True)\n"
    "for gpu in tf.config.list_physical_devices('GPU'):\n"
    "    tf.config.experimental.set_memory_growth(gpu, True)",
    "tritonserver --model-repository=/tensorflow",
    'name: "tagger"\nplatform: "tensorflow_savedmodel"',
]
NAMES = [
    *("x", "data", "BATCH_SIZES", "hidden_units", "kMagic", "protocol"),
    *("model_config", "CONFIG_SHAPE", "configured_port", "sensorCfg"),
]
# Each value is a valid config too, as its bytes, its hex or its base64.
STATEMENTS = [
    "{name} = [{a}, {b}]",
    "{name} = ({a}, {b})",
    "{name} = []",
    "{name} = bytes([{a}, {b}])",
    r"{name} = b'\x{a:02x}\x{b:02x}'",
    "{name} = '{a:02x}{b:02x}'",
    "{name} = 'ECA='",
    "{name}={a:02x}{b:02x}",
    "{name} = tf.random.normal([{a}, {b}])",
    r"sock.send(b'\x{a:02x}\x{b:02x}')",
    "int {name}[] = {{{a}, {b}}};",
    "static const uint8_t {name}[] = {{{a:#x}, {b:#x}}};",
    "byte[] {name} = {{{a}, {b}}};",
    "GraphDef.parseFrom(new byte[] {{{a}, {b}}});",
    "{name} := []byte{{{a}, {b}}}",
    "let {name}: [u8; 2] = [{a}, {b}];",
    "config = {{'{name}': [{a}, {b}]}}",
    r"config = {{'{name}': b'\x{a:02x}\x{b:02x}'}}",
    "const int config[] = {{{a:#x}, {b:#x}}};",
    "import tensorflow as tf",
    "# {name} = [{a}, {b}]",
]
LINES = st.lists(
    st.builds(
        str.format,
        st.sampled_from(STATEMENTS),
        name=st.sampled_from(NAMES),
        a=st.sampled_from([16, 24, 40, 64]),
        b=st.integers(1, 100),
    ),
    max_size=2,
)


def read(text):
    try:
        return dump_config(parse_config(text), "hex")
    except InputError:
        return None


def test_each_config_is_read_by_itself():
    assert [read(config) for config in CONFIGS] == [HEX] * len(CONFIGS)


@settings(max_examples=600)
@given(LINES, st.sampled_from(CONFIGS), LINES)
def test_no_line_around_a_config_gives_other_bytes(before, config, after):
    assert read("\n".join([*before, config.rstrip(), *after])) in (HEX, None)


@settings(max_examples=150)
@given(LINES, st.sampled_from(["import tensorflow as tf\nmodel.fit()", "int main() { run(); }"]))
def test_a_program_without_a_config_has_none(lines, program):
    assert read("\n".join([*lines, program])) is None
