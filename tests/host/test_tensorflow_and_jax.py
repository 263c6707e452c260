"""What `run` hands to libraries that take their limit as they start. The cards are simulated."""

import types
from importlib.util import find_spec

import pytest

import gpustream
from gpustream.host import budget, cards
from gpustream.host.libraries import jax
from gpustream.host.terms import Terms
from support import MIB, simulator_as_the_driver
from tenants import Failed, listed

T4 = "15636365312 15531507712 40 7.5 -5 Tesla T4"
# TensorFlow finds no GPU without CUDA's runtime, so it is told of two. It then makes no devices,
# and the config that reaches its core is what is checked.
WITH_TWO_GPUS = """
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.client import session
assert "gpustream_sim" not in open("/proc/self/maps").read()

names = [b"/physical_device:CPU:0", b"/physical_device:GPU:0", b"/physical_device:GPU:1"]
pywrap_tfe.TF_ListPhysicalDevices = lambda: names
gpus, ConfigProto, sent = tf.config.list_physical_devices("GPU"), tf.compat.v1.ConfigProto, []
pywrap_tfe.TFE_ContextOptionsSetConfig = lambda _, data: sent.append(ConfigProto.FromString(data))
options = session.tf_session.TF_NewSessionOptions
session.tf_session.TF_NewSessionOptions = lambda target, config: sent.append(config) or options()

def limits():
    options = sent.pop().gpu_options
    entries = options.experimental.virtual_devices
    return options.visible_device_list, [list(entry.memory_limit_mb) for entry in entries]
"""
needs_tensorflow = pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")


@pytest.fixture
def program(tenants, tmp_path):
    env = simulator_as_the_driver(tmp_path) | {"GPUSTREAM_SIM_GPUS": f"{T4};{T4}"}
    process = tenants.run("--memory", "2GiB", "--name", "tf", env=env)
    process(WITH_TWO_GPUS)
    return process


@pytest.mark.tensorflow
@needs_tensorflow
def test_tensorflow_gets_a_logical_device_of_that_size(program, tenants, cli, monkeypatch):
    grow = "[tf.config.experimental.set_memory_growth(gpu, True) for gpu in gpus]; None"
    program(grow)
    other = tenants.runtime("other", "79000MiB")  # the simulator gives every first card one UUID
    with pytest.raises(Failed, match=r"OutOfMemoryError.*other"):
        program("tf.constant(1); None")
    other.kill()
    assert program("tf.constant(1); limits()") == ("0,1", [[2048], [2048]])
    assert listed() == {"tf": 2048 * MIB}
    program(grow)
    monkeypatch.setattr("gpustream.host.limit.TIMEOUT_S", 60)
    assert "TensorFlow took its limit when it started" in cli("limit", "tf", "4GiB").stderr


@pytest.mark.tensorflow
@needs_tensorflow
def test_a_programs_own_limits_are_kept_if_they_fit_and_scaled_if_not(program):
    def session(text):
        return program(f"""
            from google.protobuf.text_format import Parse
            tf.compat.v1.Session(config=Parse({text!r}, ConfigProto())); limits()
        """)

    one = "gpu_options { visible_device_list: '1' %s }"
    assert session("device_count { key: 'GPU' value: 0 }") == ("", [])
    assert listed() == {}
    assert session(one % "allow_growth: true") == ("1", [[2048]])
    assert session(one % "per_process_gpu_memory_fraction: 0.1") == ("1", [[1491]])
    assert session(one % "per_process_gpu_memory_fraction: 0.9") == ("1", [[2048]])
    assert program("""
        tf.config.set_visible_devices(gpus[1], "GPU")
        own = [tf.config.LogicalDeviceConfiguration(mib) for mib in (3000, 1000)]
        tf.config.set_logical_device_configuration(gpus[1], own)
        tf.constant(1); limits()
    """) == ("1", [[1536, 512]])


@pytest.fixture
def make_jax_client(ledger, monkeypatch):
    """JAX's function for making a client, as a stub that returns the options that it is given."""
    gpus = [cards.Gpu(f"GPU-{n}", n, 2**34 << n, 100 * MIB, True) for n in range(2)]
    process = budget.Budget(Terms("jax", memory="2GiB"))
    monkeypatch.setattr(jax, "drivers_gpus", lambda: gpus)
    monkeypatch.setattr(jax, "the_budget", lambda: process)

    def make(name, options, **configs):
        bridge = types.SimpleNamespace(
            make_pjrt_c_api_client=lambda _, options: options,
            _options_from_jax_configs=lambda _: configs,
        )
        jax.cap(bridge)
        return bridge.make_pjrt_c_api_client(name, options)

    yield make
    process.tenant.leave()


def test_jax_gets_a_fraction_that_fits_each_of_its_gpus(make_jax_client):
    assert make_jax_client("tpu", None) is None
    with pytest.raises(gpustream.ConfigError, match="XLA_PYTHON_CLIENT_ALLOCATOR"):
        make_jax_client("cuda", {"allocator": "platform"})
    assert listed() == {}
    assert make_jax_client("cuda", dict, visible_devices=[0]) == {"memory_fraction": 1 / 8}
    assert make_jax_client("cuda", {"memory_fraction": 0.75}) == {"memory_fraction": 1 / 16}
    assert make_jax_client("cuda", {"memory_fraction": 0.01}) == {"memory_fraction": 0.01}
