"""A program's own CuPy allocator, while blocks follow what it allocates."""

import gc
import inspect
import threading
import weakref

import pytest

from gpustream.interop.cupy import wrap_stream
from libraries.outside import escapes, in_a_thread
from libraries.tensors import take
from support import MIB


@pytest.fixture(autouse=True)
def _the_pool_is_put_back(cupy):
    pooled = cupy.cuda.get_allocator()
    yield
    cupy.cuda.set_allocator(pooled)


def test_the_program_sees_its_own_allocator(cupy, gpu):
    pooled = cupy.cuda.get_allocator()
    with gpu["serve"].use("torch"):
        assert cupy.cuda.get_allocator() is pooled
    with gpu["serve"].use("cupy", default=True):
        assert in_a_thread(cupy.cuda.get_allocator) is pooled


def test_one_that_is_set_during_a_block_is_followed_and_stays(cupy, gpu, charged, caplog):
    pool = cupy.cuda.MemoryPool()
    with gpu["serve"].use("torch"):
        cupy.cuda.set_allocator(pool.malloc)
        kept = [cupy.empty(70 * MIB, "uint8")]
        with gpu["serve"].use("torch", default=True):
            kept.append(cupy.empty(20 * MIB, "uint8"))
    assert (pool.used_bytes(), charged()) == (70 * MIB, [20, 0])
    assert [each[:9] for each in caplog.messages] == ["70.00 MiB"]
    assert inspect.unwrap(cupy.cuda.get_allocator)() == pool.malloc


def test_one_that_is_set_behind_our_back_stays_and_is_told_of(cupy, gpu, caplog):
    own = cupy.cuda.MemoryPool().malloc
    with gpu["serve"].use("torch"):
        inspect.unwrap(cupy.cuda.set_allocator)(own)
    assert (cupy.cuda.get_allocator(), "allocator was replaced" in caplog.text) == (own, True)


def test_saving_and_restoring_it_around_blocks_piles_nothing_up(cupy, gpu):
    pooled, own = cupy.cuda.get_allocator(), cupy.cuda.MemoryPool().malloc
    for _ in range(3):
        with gpu["serve"].use("torch"):
            saved = inspect.unwrap(cupy.cuda.get_allocator)()
        for allocator in (own, saved):
            cupy.cuda.set_allocator(allocator)
            with gpu["serve"].use("torch"):
                pass
    assert inspect.unwrap(cupy.cuda.get_allocator)() is pooled


def test_one_that_the_program_has_dropped_is_not_kept(cupy, gpu):
    def own(nbytes):
        return cupy.get_default_memory_pool().malloc(nbytes)

    cupy.cuda.set_allocator(own)
    with gpu["serve"].use():
        pass
    cupy.cuda.set_allocator(None)
    own = weakref.ref(own)
    gc.collect()
    assert own() is None


def test_a_block_inside_using_allocator_needs_no_thread(cupy, gpu, charged, monkeypatch):
    """None can be started once the main thread has ended."""
    pooled, own = cupy.cuda.get_allocator(), cupy.cuda.MemoryPool().malloc
    with cupy.cuda.using_allocator(own):
        monkeypatch.setattr(threading.Thread, "start", None)
        with gpu["serve"].use(default=True):
            monkeypatch.undo()
            _kept = in_a_thread(cupy.empty, 20 * MIB, "uint8")
            monkeypatch.setattr(threading.Thread, "start", None)
        monkeypatch.undo()
        assert cupy.cuda.get_allocator() is own
    assert (inspect.unwrap(cupy.cuda.get_allocator)(), charged()) == (pooled, [20, 0])


def test_arrays_in_capped_tensors_are_no_escape(cupy, torch, gpu, charged, caplog):
    def from_torch(nbytes):
        tensor = take(torch, nbytes // MIB)
        memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), nbytes, tensor)
        return cupy.cuda.MemoryPointer(memory, 0)

    cupy.cuda.set_allocator(from_torch)
    with gpu["serve"].use("torch"):
        _kept = cupy.empty(100 * MIB, "uint8")
    assert (charged(), escapes(caplog)) == ([100, 0], [])


def test_the_default_pays_on_its_own_streams_and_not_on_anothers(cupy, gpu, charged):
    def on(device, mib):
        with wrap_stream(cupy, device.stream, device.gpu):
            return cupy.empty(mib * MIB, "uint8")

    with gpu["serve"].use(default=True):
        _kept = in_a_thread(on, gpu["serve"], 30), in_a_thread(on, gpu["batch"], 20)
    assert charged() == [30, 0]
