"""The stand-in's driver alone, as C programs and other processes find it."""

import subprocess
import textwrap
from pathlib import Path

import pytest

import standin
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
    done = run_python(PRELUDE + textwrap.dedent(program))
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
