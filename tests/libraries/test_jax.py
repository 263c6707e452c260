"""JAX, which use() does not bind, takes Buffers through DLPack."""

import numpy as np
import pytest

from support import briefly_busy


@pytest.fixture
def jnp(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX finds no GPU")
    return jax.numpy


def test_it_reads_a_view_after_the_copy_queued_on_it(gpu, jnp):
    batch = gpu["batch"]
    expected = np.arange(1024, dtype=np.float32).reshape(-1, 4)
    pinned = np.frombuffer(batch.allocate_host(expected.nbytes), np.float32)
    pinned[:] = expected.ravel()
    buffer = batch.allocate(expected.nbytes)
    buffer.fill(0)
    view = buffer.view("float32", (-1, 4))
    np.testing.assert_array_equal(jnp.from_dlpack(view), np.zeros_like(expected))
    with briefly_busy(gpu, batch.stream):
        buffer.copy_from(pinned)
        assert not batch.is_idle()
        np.testing.assert_array_equal(jnp.from_dlpack(view), expected)
