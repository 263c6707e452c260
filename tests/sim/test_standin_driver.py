"""The stand-in's driver alone, as C programs and other processes find it."""

import os
import subprocess
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

import standin
from standin.build import HEADERS
from support import run_python

pytestmark = pytest.mark.usefixtures("standin_card")

PRELUDE = f"""
import ctypes, sys, time
sys.path.append({str(Path(__file__).parents[1])!r})
import standin
from cuda.bindings import driver as cu

MIB = 1 << 20

def ok(answer):
    code, *values = answer
    assert code == 0, code
    return values[0] if len(values) == 1 else values

def launch(stream):
    kernel = ok(cu.cuModuleGetFunction(ok(cu.cuModuleLoadData(b" ")), b"any"))
    ok(cu.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, 0, 0))

def mib_used():
    return (free_at_first - ok(cu.cuMemGetInfo())[0]) / MIB

ok(cu.cuInit(0))
primary = ok(cu.cuDevicePrimaryCtxRetain(0))
ok(cu.cuCtxSetCurrent(primary))
stream = ok(cu.cuStreamCreate(1))
free_at_first = ok(cu.cuMemGetInfo())[0]
"""


def run(program):
    check = "assert not (complaints := standin.take_complaints()), complaints"
    done = run_python(PRELUDE + textwrap.dedent(program) + check)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_c_program_with_per_thread_streams_launches_and_holds(tmp_path):
    source = """
        #include <cuda.h>
        #include <stdio.h>
        void standin_hold(CUstream), standin_release(CUstream);
        long long standin_count_launches(CUstream);
        int main() {
          CUcontext context; CUmodule module; CUfunction kernel;
          CUlaunchConfig config = {1, 1, 1, 1, 1, 1};
          cuInit(0); cuDevicePrimaryCtxRetain(&context, 0); cuCtxSetCurrent(context);
          cuModuleLoadData(&module, ""); cuModuleGetFunction(&kernel, module, "any");
          standin_hold(CU_STREAM_PER_THREAD);
          cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0);
          cuLaunchCooperativeKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0, 0);
          cuLaunchKernelEx(&config, kernel, 0, 0);
          cuStreamQuery(0);
          printf("%lld %d", standin_count_launches(CU_STREAM_PER_THREAD), cuStreamQuery(0));
          standin_release(CU_STREAM_PER_THREAD);
          printf(" %d", cuStreamSynchronize(0));
        }
    """
    program = standin.compile_c(source, tmp_path / "a", "-DCUDA_API_PER_THREAD_DEFAULT_STREAM")
    assert subprocess.check_output(program, text=True) == "3 600 0"


def test_a_look_up_gives_the_exported_function_of_that_version():
    run("""
        library = ctypes.CDLL("libcuda.so.1")
        for name, version, flags, symbol in [
            ("cuGetProcAddress", 11030, 0, "cuGetProcAddress"),
            ("cuGetProcAddress", 12000, 0, "cuGetProcAddress_v2"),
            ("cuMemAlloc", 2000, 0, "cuMemAlloc"),
            ("cuMemAlloc", 13000, 2, "cuMemAlloc_v2"),
            ("cuCtxCreate", 12000, 0, "cuCtxCreate_v3"),
            ("cuLaunchKernel", 13000, 0, "cuLaunchKernel"),
            ("cuLaunchKernel", 7000, 2, "cuLaunchKernel_ptsz"),
            ("cuMemAllocAsync", 11020, 2, "cuMemAllocAsync_ptsz"),
            ("cuMemcpyHtoD", 7000, 2, "cuMemcpyHtoD_v2_ptds"),
            ("cuMemAllocAsync", 11000, 0, None),
        ]:
            found = ctypes.c_void_p()
            library.cuGetProcAddress_v2(name.encode(), ctypes.byref(found), version, flags, None)
            assert found.value == (symbol and ctypes.cast(library[symbol], ctypes.c_void_p).value)
    """)


def test_processes_see_one_card():
    report = "print(bytes(ok(cu.cuDeviceGetUuid(0)).bytes).hex(), ok(cu.cuMemGetInfo())[0] // MIB)"
    lines = run(f"""
        import subprocess
        for _ in range(2):
            subprocess.run([sys.executable, "-c", {PRELUDE + report!r}], check=True)
            ok(cu.cuMemAlloc(100 * MIB))
    """)
    uuid, free, same_uuid, less_free = lines.split()
    assert (uuid, int(free) - 100) == (same_uuid, int(less_free))


def test_kernels_take_real_time_one_after_another_and_at_each_replay():
    run("""
        event, start = ok(cu.cuEventCreate(0)), time.monotonic()
        with standin.kernels_take(0.05):
            launch(stream), launch(stream)
            ok(cu.cuEventRecord(event, stream))
            ok(cu.cuStreamBeginCapture(stream, 0))
            launch(stream)
            graph = ok(cu.cuGraphInstantiate(ok(cu.cuStreamEndCapture(stream)), 0))
        for _ in range(2):
            ok(cu.cuGraphLaunch(graph, stream))
        ok(cu.cuEventRecord(replayed := ok(cu.cuEventCreate(0)), stream))
        with standin.kernels_take(600):
            launch(stream)
        ok(cu.cuEventSynchronize(event))
        assert time.monotonic() - start >= 0.1
        ok(cu.cuEventSynchronize(replayed))
        assert time.monotonic() - start >= 0.2
        assert [cu.cuStreamQuery(stream)[0] for _ in range(2)] == [600, 600]
    """)


def test_a_pool_keeps_freed_memory_as_far_as_its_threshold_says():
    run("""
        kind = cu.CUmemPool_attribute

        def figures():
            names = kind.CU_MEMPOOL_ATTR_USED_MEM_CURRENT, kind.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
            return [int(ok(cu.cuMemPoolGetAttribute(pool, n))) / MIB for n in names] + [mib_used()]

        pool = ok(cu.cuDeviceGetMemPool(0))
        first, second = (ok(cu.cuMemAllocAsync(mib * MIB, stream)) for mib in (40, 10))
        assert figures() == [50, 64, 64]
        for address in first, second:
            ok(cu.cuMemFreeAsync(address, stream))
        assert figures() == [0, 64, 64]
        ok(cu.cuStreamSynchronize(stream))
        assert figures() == [0, 0, 0]

        properties = cu.CUmemPoolProps()
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        pool = ok(cu.cuMemPoolCreate(properties))
        keep = cu.cuuint64_t(2**64 - 1)
        ok(cu.cuMemPoolSetAttribute(pool, kind.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, keep))
        for address in [ok(cu.cuMemAllocFromPoolAsync(32 * MIB, pool, stream)) for _ in range(3)]:
            ok(cu.cuMemFreeAsync(address, stream))
        ok(cu.cuCtxSynchronize())
        assert figures() == [0, 96, 96]
        ok(cu.cuMemPoolTrimTo(pool, 33 * MIB))
        assert figures() == [0, 64, 64]
        assert cu.cuMemAllocFromPoolAsync(1 << 40, pool, stream)[0] == 2
        address = ok(cu.cuMemAllocFromPoolAsync(1, pool, stream))
        ok(cu.cuMemPoolDestroy(pool))
        assert mib_used() == 32
        ok(cu.cuMemFree(address))
        assert mib_used() == 0
    """)


def test_only_its_own_stream_reuses_a_block_before_the_free_is_reached():
    run("""
        address = ok(cu.cuMemAllocAsync(MIB, stream))
        with standin.simulator().hold():
            launch(stream)
            ok(cu.cuMemFreeAsync(address, stream))
            assert int(ok(cu.cuMemAllocAsync(MIB, ok(cu.cuStreamCreate(1))))) != int(address)
            assert int(ok(cu.cuMemAllocAsync(MIB, stream))) == int(address)
    """)


def test_a_graph_takes_its_memory_at_launch_and_keeps_it_until_a_trim():
    run("""
        def figures():
            reserved = cu.CUgraphMem_attribute.CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT
            return int(ok(cu.cuDeviceGetGraphMemAttribute(0, reserved))) / MIB, mib_used()

        ok(cu.cuStreamBeginCapture(stream, 0))
        address = ok(cu.cuMemAllocAsync(64 * MIB, stream))
        ok(cu.cuMemsetD8Async(address, 1, MIB, stream))
        ok(cu.cuMemFreeAsync(address, stream))
        captured = ok(cu.cuGraphInstantiate(ok(cu.cuStreamEndCapture(stream)), 0))
        node, graph = cu.CUDA_MEM_ALLOC_NODE_PARAMS(), ok(cu.cuGraphCreate(0))
        node.bytesize = 32 * MIB
        ok(cu.cuGraphAddMemAllocNode(graph, None, 0, node))
        built = ok(cu.cuGraphInstantiate(graph, 0))
        assert figures() == (0, 0)
        for executable in captured, captured, built:
            ok(cu.cuGraphLaunch(executable, stream))
        assert cu.cuGraphLaunch(built, stream)[0] == 1
        ok(cu.cuStreamSynchronize(stream))
        assert figures() == (96, 96)
        ok(cu.cuDeviceGraphMemTrim(0))
        assert figures() == (32, 32)
        ok(cu.cuMemFreeAsync(node.dptr, stream))
        ok(cu.cuDeviceGraphMemTrim(0))
        assert figures() == (0, 0)
    """)


def test_physical_memory_lasts_until_its_last_handle_mapping_and_file_have_gone():
    run("""
        import itertools, os

        file_type = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        properties = cu.CUmemAllocationProp()
        properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.requestedHandleTypes = file_type
        address = ok(cu.cuMemAddressReserve(2 * MIB, 0, 0, 0))
        for steps in itertools.permutations([
            lambda: ok(cu.cuMemRelease(handle)),
            lambda: ok(cu.cuMemRelease(retained)),
            lambda: ok(cu.cuMemUnmap(address, 2 * MIB)),
            lambda: os.close(file),
        ]):
            handle = ok(cu.cuMemCreate(2 * MIB, properties, 0))
            ok(cu.cuMemMap(address, 2 * MIB, 0, handle, 0))
            retained = ok(cu.cuMemRetainAllocationHandle(int(address) + 5))
            file = ok(cu.cuMemExportToShareableHandle(handle, file_type, 0))
            assert [(step(), mib_used())[1] for step in steps] == [2, 2, 2, 0]
    """)


def test_a_context_takes_its_own_memory_with_it():
    run("""
        ok(cu.cuMemAllocManaged(2 * MIB, 1))
        ok(cu.cuMemAllocAsync(32 * MIB, stream))
        first_id = ok(cu.cuCtxGetId(primary))
        created = ok(cu.cuCtxCreate(None, 0, 0))
        assert ok(cu.cuStreamGetCtx(0)) == created != primary
        assert ok(cu.cuCtxGetId(created)) != first_id
        assert ok(cu.cuMemAllocPitch(1000, 4096, 4))[1] == 1024
        assert mib_used() == 38
        ok(cu.cuCtxDestroy(created))
        assert (ok(cu.cuCtxGetCurrent()), mib_used()) == (primary, 34)
        ok(cu.cuDevicePrimaryCtxReset(0))
        assert (ok(cu.cuCtxGetId(primary)) != first_id, mib_used()) == (True, 32)
    """)


def test_arrays_take_the_memory_of_all_their_levels():
    run("""
        flat, solid = cu.CUDA_ARRAY_DESCRIPTOR(), cu.CUDA_ARRAY3D_DESCRIPTOR()
        for shape in flat, solid:
            shape.Width, shape.Height, shape.NumChannels = 1024, 1024, 2
            shape.Format = cu.CUarray_format.CU_AD_FORMAT_HALF
        solid.Depth = 4
        for create, destroy, mib in [
            (lambda: cu.cuArrayCreate(flat), cu.cuArrayDestroy, 4),
            (lambda: cu.cuArray3DCreate(solid), cu.cuArrayDestroy, 16),
            (lambda: cu.cuMipmappedArrayCreate(solid, 2), cu.cuMipmappedArrayDestroy, 18),
        ]:
            array = ok(create())
            assert mib_used() == mib
            ok(destroy(array))
            assert mib_used() == 0
    """)


@pytest.mark.parametrize("runtime", ["libcudart.so.13", "libcudart_static.a"])
def test_nvidias_runtime_stops_at_the_undocumented_table(runtime, tmp_path):
    source = "#include <cuda_runtime_api.h>\nint main() { return cudaFree(0) != 801; }"
    folder = HEADERS.with_name("lib")
    program = standin.compile_c(source, tmp_path / "a", folder / runtime, f"-Wl,-rpath,{folder}")
    done = subprocess.run(program, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "the stand-in lacks cuGetExportTable\n")


@pytest.mark.tensorflow
@pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")
@pytest.mark.parametrize("allocator", ["", "cuda_malloc_async"])
def test_tensorflow_makes_its_device_and_keeps_a_tensor_on_it(allocator):
    program = """
        import numpy, tensorflow as tf

        sent = numpy.arange(16 * MIB, dtype="float32")
        tensor = tf.identity(sent)
        print(tensor.device[-5:], mib_used() >= 64, (tensor.numpy() == sent).all())
        print(standin.take_complaints())
    """
    variables = standin.driver_variables(tensorflow=True) | {"TF_GPU_ALLOCATOR": allocator}
    done = run_python(PRELUDE + textwrap.dedent(program), env=os.environ | variables)
    assert done.stdout.splitlines() == ["GPU:0 True True", "[]"], done.stderr
