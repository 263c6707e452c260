from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpustream
from gpustream import ConfigError, Slice, dump_config, parse_config
from gpustream.loading import read_config
from gpustream.planning.slices_file import to_toml
from refusals import Refusal

EXAMPLE = Path(__file__).parents[2] / "examples" / "serve-and-batch.toml"
SLICES = (
    Slice("8GiB", name="serve", priority="high", sms=32),
    Slice("50%", name="batch", grow=True),
)


def test_a_file_goes_wherever_slices_go(cli):
    assert read_config(EXAMPLE).slices == SLICES
    assert gpustream.plan(EXAMPLE, "h100-80gb", {}) == gpustream.plan(SLICES, "h100-80gb", {})
    with gpustream.Runtime(EXAMPLE, simulate="h100-80gb") as runtime:
        assert runtime["serve"].memory_stats()["limit_bytes"] == 8 << 30
    assert "8,192 MiB" in cli("validate", EXAMPLE, "--gpu", "h100-80gb").stdout
    assert cli("validate", EXAMPLE, "--live", "--simulate", "h100-80gb").code == 0
    assert cli("settings", EXAMPLE, "--gpu", "h100-80gb").code == 0
    graph = EXAMPLE.with_name("ranker.pbtxt")
    assert "GPU:0, GPU:1" in cli("place", graph, "--config", EXAMPLE, "--gpu", "h100-80gb").stderr


def test_slices_that_do_not_fit_fail_on_their_line():
    read = read_config(b'[[slice]]\nmemory = "1GiB"\n\n[[slice]]\nname = "b"\ngpu = 3\n')
    [error] = [f for f in gpustream.plan(read, "t4", {}).findings if f.severity == "error"]
    assert (error.code, read.line_of(error.field)) == ("gpu-missing", 6)


@pytest.mark.filterwarnings("default:a ConfigProto cannot")
def test_a_percentage_becomes_a_config_only_on_a_card(cli):
    assert "--gpu" in cli("convert", EXAMPLE, "--to", "text").stderr
    result = cli("convert", EXAMPLE, "--to", "text", "--gpu", "h100-80gb")
    assert "memory_limit_mb: 8192" in result.stdout
    assert "cannot express sms" in result.stderr


@given(
    st.lists(
        st.builds(
            Slice,
            st.sampled_from([None, 12345, "1.5 GB", "25%"]),
            gpu=st.integers(0, 3),
            priority=st.sampled_from([0, -2, "high", "normal", "low"]),
            sms=st.sampled_from([None, 16]),
            grow=st.booleans(),
            name=st.none() | st.text(min_size=1),
        ),
        min_size=1,
        max_size=3,
    ),
    st.none() | st.integers(1, 8),
)
def test_what_is_written_reads_back(slices, depth):
    read = read_config(to_toml(slices, depth).encode())
    assert (list(read.slices), read.pace_depth) == (slices, depth)


@pytest.mark.filterwarnings("ignore:the config takes every GPU")
@pytest.mark.parametrize(
    "options",
    [
        "",
        "allow_growth: true",
        "per_process_gpu_memory_fraction: 0.3",
        "per_process_gpu_memory_fraction: 0.5 experimental { num_virtual_devices_per_gpu: 2 }",
        "experimental { num_virtual_devices_per_gpu: 4 }",
        """visible_device_list: "1,0" experimental {
            virtual_devices { memory_limit_mb: [1000.5, 2048] priority: [-1, 0] }
            virtual_devices { memory_limit_mb: 300 priority: 0 } }""",
        "experimental { virtual_devices {} virtual_devices { memory_limit_mb: 300 } }",
    ],
)
def test_a_config_and_its_slices_give_the_same_devices(options):
    config, gpus = parse_config(f"gpu_options {{ {options} }}"), ["t4", "l4"]
    written = dump_config(config, "slices", gpus=gpus).encode()
    planned = gpustream.plan(config, gpus, {}).devices
    for before, after in zip(planned, gpustream.plan(written, gpus, {}).devices, strict=True):
        assert (before.gpu, before.priority, before.grow) == (after.gpu, after.priority, after.grow)
        assert before.memory_limit_bytes == pytest.approx(after.memory_limit_bytes, abs=2)


def test_slices_say_what_they_lose_of_a_config():
    with pytest.warns(UserWarning, match="cannot express intra_op_par.*, allow_soft_placement"):
        dump_config(b"8\1\x10\2" + bytes.fromhex("32032a0130"), "slices")
    with pytest.warns(UserWarning, match="every GPU of its host"):
        assert dump_config({}, "slices") == "[[slice]]\n"
    with pytest.raises(ConfigError, match="no GPU device"):
        dump_config({"device_count": {"GPU": 0}}, "slices")


# fmt: off
MISTAKES = [
    ("[[slice]]\nmemory = 8GiB", Refusal("not-toml", 2, says="text needs quotes")),
    ('[[slice]]\nmemroy = "1GiB"',
     Refusal("unknown-key", 2, says="unknown key 'memroy' (did you mean 'memory'")),
    ('[[slice]]\n[[slice]]\n\nmemory = "8G"',
     Refusal("wrong-value", 4, says="'8G' is not a size: write GiB")),
    ('[slice]\nmemory = "1GiB"', Refusal("no-slice", 1)),
    ('[[slices]]\nmemory = "1GiB"',
     Refusal("unknown-key", 1, says="unknown key 'slices' (did you mean 'slice'")),
    ("grow = true\n[[slice]]", Refusal("misplaced-key", 1, says="grow belongs under")),
    ('[[slice]]\ngrow = "yes"', Refusal("wrong-value", 2, says="grow must be true or false")),
    ("[[slice]]\npace_depth = 2", Refusal("misplaced-key", 2, says="pace_depth belongs above")),
    ("pace_depth = 0\n[[slice]]", Refusal("wrong-value", 1, says="pace_depth is a whole number")),
    ("format_version = 2\n[[slice]]", Refusal("later-version")),
    ("[[slice]]\n" * 1025, Refusal("too-many-devices", says="limit of 1,024")),
]
# fmt: on


@pytest.mark.parametrize(("text", "refusal"), MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_is_named_with_its_line(text, refusal):
    refusal.check(text)


@pytest.mark.parametrize("line", ["{}b = 1", "[{}b]", "[[ {}b ]]", "x = [{{ y = 1, {}b = 1 }}]"])
@pytest.mark.parametrize("part", ["a.", "a . ", '"\\"=".', "''."])
def test_a_long_dotted_key_is_refused_before_it_is_parsed(line, part):
    with pytest.raises(gpustream.InputError, match="line 2: a dotted key has more than the limit"):
        parse_config("[[slice]]\n" + line.format(part * 3000))


def test_dots_in_a_comment_or_a_name_are_no_key():
    read = read_config(b'# ...........\n[[slice]]\nname = "a.b.c.d.e.f.g.h.i.j"\n')
    assert read.slices[0].name == "a.b.c.d.e.f.g.h.i.j"
