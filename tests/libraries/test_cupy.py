"""What is particular to CuPy."""

import gc
import weakref

import numpy as np

from gpustream import Runtime, Slice
from support import MIB, briefly_busy

NUMBERS = np.arange(MIB // 4, dtype=np.float32)


def test_cupys_own_pool_is_bypassed(cupy, gpu, charged):
    pooled_before = cupy.get_default_memory_pool().total_bytes()
    with gpu["serve"].use("cupy"):
        x = cupy.ones((1024, 1024))
        y = cupy.tanh(x @ x.T)
    assert charged() == [16, 0]
    assert cupy.get_default_memory_pool().total_bytes() == pooled_before
    del x, y
    assert charged() == [0, 0]


def test_a_block_restores_what_cupys_own_blocks_forget(cupy, gpu):
    def state():
        return cupy.cuda.Device().id, cupy.cuda.get_current_stream().ptr, cupy.cuda.get_allocator()

    cupy.cuda.Stream(non_blocking=True).use()
    outside = state()
    with gpu["serve"].use("cupy"):
        pass
    afterwards = state()
    cupy.cuda.Stream.null.use()
    assert afterwards == outside


def test_an_array_may_outlive_a_stream_of_cupys_own(cupy, gpu, charged):
    with gpu["serve"].use("cupy"), cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(NUMBERS)
        assert (x.get() == NUMBERS).all()
    assert charged() == [1, 0]
    del x
    assert charged() == [0, 0]


def test_the_array_interface_makes_it_wait_for_a_buffers_work(cupy, gpu):
    batch = gpu["batch"]
    buffer = batch.allocate(4096)
    buffer.fill(0)
    with briefly_busy(gpu, batch.stream):
        buffer.fill(1)
        array = cupy.asarray(buffer.view("uint16", (-1, 8)))
        assert (array.data.ptr, array.shape) == (buffer.ptr, (256, 8))
        buffer.free()
        assert (array.get() == 0x0101).all()


def test_cupys_object_for_a_devices_stream_goes_with_the_device(cupy):
    with Runtime([Slice("64MiB")]) as runtime, runtime[0].use("cupy"):
        wrapped = weakref.ref(cupy.cuda.get_current_stream())
    gc.collect()
    assert wrapped() is None
