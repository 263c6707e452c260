"""Libraries that size themselves from the card as they start, under `run`."""

import os
import types
from importlib.util import find_spec

import pytest

import standin
from gpustream.host import libraries
from support import MIB
from tenants import Failed, eventually, listed


@pytest.mark.tensorflow
@pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")
@pytest.mark.parametrize("allocator", ["", "cuda_malloc", "cuda_malloc_async"])
def test_tensorflow_gets_nearly_all_of_its_cap_and_no_more(tenants, standin_card, allocator):
    variables = standin.driver_variables(tensorflow=True) | {"TF_GPU_ALLOCATOR": allocator}
    program = tenants.run("--memory", "4GiB", "--name", "tf", env=os.environ | variables)
    program("""
        import tensorflow as tf
        assert "gpustream_sim" not in open("/proc/self/maps").read()
        def tensor(mib):
            with tf.device("GPU:0"):
                return tf.raw_ops.Empty(shape=[mib, 1 << 18], dtype="float32")
        held = tensor(3900)
    """)
    eventually(lambda: 3900 * MIB <= listed("used_bytes")["tf"] <= 4096 * MIB)
    with pytest.raises(
        Failed, match=r"(?s)ResourceExhausted.*tf is limited to 4,096 MiB.*limit tf"
    ):
        program("tensor(300); None")


def test_jax_gets_most_of_its_cap_unless_the_program_chooses(monkeypatch):
    monkeypatch.setattr(libraries, "_has_cap", lambda: True)
    bridge = types.SimpleNamespace(make_pjrt_c_api_client=lambda _, options: options)
    libraries.adapt_jax(bridge)
    assert bridge.make_pjrt_c_api_client("tpu", None) is None
    assert bridge.make_pjrt_c_api_client("cuda", dict) == {"memory_fraction": 0.95}
    assert bridge.make_pjrt_c_api_client("cuda", {"memory_fraction": 0.5})["memory_fraction"] == 0.5
