"""The stand-in refuses what CUDA's runtime refuses, and names what it lacks."""

import ctypes
import os
from ctypes import byref, c_uint, c_void_p
from pathlib import Path

import pytest

import standin
from libraries.processes import in_own_process
from support import run_python, searching_first

pytestmark = pytest.mark.skipif(not standin.ACTIVE, reason="tests the stand-in itself")

INVALID_VALUE, INVALID_HANDLE, NOT_SUPPORTED = 1, 400, 801


class Dim3(ctypes.Structure):
    _fields_ = tuple((axis, c_uint) for axis in "xyz")


def launch(runtime, stream, blocks=1, threads=32):
    shape = Dim3(blocks, 1, 1), Dim3(threads, 1, 1)
    return runtime.cudaLaunchKernel(None, *shape, None, None, stream)


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setenv("GPUSTREAM_SIM_GPUS", ";".join([os.environ["GPUSTREAM_SIM_GPUS"]] * 2))


@pytest.mark.usefixtures("two_gpus")
@in_own_process
def test_a_launch_needs_a_stream_of_the_current_gpu_and_a_possible_shape():
    runtime, stream = ctypes.CDLL("libcudart.so.13"), c_void_p()
    runtime.cudaStreamCreate(byref(stream))
    assert launch(runtime, stream) == 0
    assert (
        launch(runtime, stream, blocks=0) == launch(runtime, stream, threads=1025) == INVALID_VALUE
    )
    assert runtime.cudaSetDevice(1) == 0
    assert launch(runtime, stream) == INVALID_HANDLE
    assert [runtime.cudaGetLastError() for _ in range(2)] == [INVALID_HANDLE, 0]
    assert standin.count_launches(stream.value) == 1


def test_a_function_that_it_lacks_fails_with_its_name(cupy):
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="lacks cudaIpcGetMemHandle"):
        cupy.cuda.runtime.ipcGetMemHandle(8)
    assert ctypes.CDLL("libcusolver.so.12").cusolverDnCreate(None) == NOT_SUPPORTED
    driver, function = ctypes.CDLL("libcuda.so.1"), ctypes.CFUNCTYPE(ctypes.c_int)()
    driver.cuGetProcAddress_v2(b"cuGetExportTable", byref(function), 12000, None, None)
    assert function() == NOT_SUPPORTED
    names = "cudaIpcGetMemHandle", "cusolverDnCreate", "cuGetExportTable"
    assert standin.take_complaints() == [f"the stand-in lacks {name}" for name in names]


def test_none_of_nvidias_libraries_is_loaded():
    done = run_python("""
        import cupy, os, re, torch

        for ones in (cupy.ones((8, 8)), torch.ones(8, 8, device="cuda")):
            ones @ ones
        loaded = re.findall(r"/\\S*/lib(?:cu|nv|nccl)\\w*\\.so\\S*", open("/proc/self/maps").read())
        print({os.path.dirname(path) for path in loaded} == {os.environ["LD_LIBRARY_PATH"]})
    """)
    assert done.stdout == "True\n", done.stderr


def test_scalars_are_made_up_unless_the_bytes_are_asked_for(torch):
    x = torch.tensor(7).cuda()
    with standin.scalars_read_as(3):
        assert x.item() == 3
    with standin.scalars_read_as(None):
        assert x.item() == 7
    assert x.item() == 0


def test_pytorch_runs_on_the_drivers_pools_with_a_graph():
    program = """
        import standin, torch

        def mib_used():
            torch.cuda.synchronize()
            return (free - torch.cuda.mem_get_info()[0]) >> 20

        free = torch.cuda.mem_get_info()[0]
        torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
        print(mib_used(), torch.cuda.memory_reserved() >> 20)
        torch.cuda.empty_cache()
        print(mib_used())
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")
        before = mib_used()
        graph.replay(), graph.replay()
        print(mib_used() - before >= 128, standin.take_complaints())
    """
    variables = searching_first("PYTHONPATH", Path(__file__).parents[1])
    done = run_python(program, env=variables | {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"})
    assert done.stdout.splitlines() == ["64 64", "0", "True []"], done.stderr


@in_own_process
def test_cupy_runs_on_the_drivers_pools():
    import cupy

    pool = cupy.cuda.MemoryAsyncPool()
    cupy.cuda.set_allocator(pool.malloc)
    array = cupy.zeros(40 << 20, "uint8")
    assert (pool.used_bytes() >> 20, pool.total_bytes() >> 20) == (40, 64)
    del array
    pool.free_all_blocks()
    assert pool.total_bytes() == 0


@in_own_process
def test_numba_allocates_copies_and_closes():
    import numpy
    import torch
    from numba import cuda

    free = torch.cuda.mem_get_info()[0]
    array = cuda.to_device(sent := numpy.arange(1 << 20, dtype="uint32"))
    assert free - torch.cuda.mem_get_info()[0] == sent.nbytes
    assert (array.copy_to_host() == sent).all()
    cuda.close()
    assert torch.cuda.mem_get_info()[0] == free


def test_torch_memory_saver_gives_memory_back_and_takes_it_again():
    done = run_python("""
        import os, torch
        from torch_memory_saver import torch_memory_saver as saver

        saver.hook_mode = "torch"
        free = torch.cuda.mem_get_info()[0]
        with saver.region():
            tensor = torch.empty(400 << 20, dtype=torch.uint8, device="cuda")
        for step in saver.pause, saver.resume:
            step()
            print((free - torch.cuda.mem_get_info()[0]) >> 20, flush=True)
        os._exit(0)  # it takes the frees at exit for an error
    """)
    assert done.stdout.split() == ["0", "400"], done.stderr
