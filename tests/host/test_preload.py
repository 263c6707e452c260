"""In front of the driver: every way to take memory counts, and nothing else changes."""

import os
import subprocess
import sys

import pytest

import standin
from gpustream.host.preload import with_preload
from standin.build import HEADERS
from support import MIB, simulator_as_the_driver
from tenants import eventually, listed

pytestmark = pytest.mark.usefixtures("standin_card", "ledger")

RUN = [sys.executable, "-m", "gpustream", "run", "--memory", "256MiB", "--"]
HELPERS = """
stream = ok(cu.cuStreamCreate(1))
properties = cu.CUmemAllocationProp()
properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
pool_properties = cu.CUmemPoolProps()
pool_properties.location.type = properties.location.type
pool = ok(cu.cuMemPoolCreate(pool_properties))
threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
ok(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(2**64 - 1)))

def shape(kind, mib):
    made = kind()
    made.Width, made.Height, made.NumChannels = 1024, 256 * mib, 2
    made.Format = cu.CUarray_format.CU_AD_FORMAT_HALF
    return made

def free_async(address):
    ok(cu.cuMemFreeAsync(address, stream)), ok(cu.cuStreamSynchronize(stream))

def in_graph(*sizes_mib, start=cu.cuGraphLaunch):
    ok(cu.cuStreamBeginCapture(stream, 0))
    answers = [cu.cuMemAllocAsync(mib * MIB, stream) for mib in sizes_mib]
    [ok(cu.cuMemFreeAsync(address, stream)) for code, address in answers if code == 0]
    graph = ok(cu.cuGraphInstantiate(ok(cu.cuStreamEndCapture(stream)), 0))
    return max(code for code, _ in answers) or start(graph, stream)[0], graph

def trim_graphs(_):
    ok(cu.cuStreamSynchronize(stream)), ok(cu.cuDeviceGraphMemTrim(0))
"""
# How to take `mib`, and how to give `it` back.
WAYS = {
    "plain": ("cu.cuMemAlloc(mib * MIB)", "cu.cuMemFree(it)"),
    "freed on a stream": ("cu.cuMemAlloc(mib * MIB)", "free_async(it)"),
    "managed": ("cu.cuMemAllocManaged(mib * MIB, 1)", "cu.cuMemFree(it)"),
    "pitched": ("cu.cuMemAllocPitch(516, 1024 * mib, 4)", "cu.cuMemFree(it)"),
    "physical": ("cu.cuMemCreate(mib * MIB, properties, 0)", "cu.cuMemRelease(it)"),
    "default pool": ("cu.cuMemAllocAsync(mib * MIB, stream)", "free_async(it)"),
    "own pool": (
        "cu.cuMemAllocFromPoolAsync(mib * MIB, pool, stream)",
        "free_async(it), cu.cuMemPoolTrimTo(pool, 0)",
    ),
    "array": ("cu.cuArrayCreate(shape(cu.CUDA_ARRAY_DESCRIPTOR, mib))", "cu.cuArrayDestroy(it)"),
    "solid array": (
        "cu.cuArray3DCreate(shape(cu.CUDA_ARRAY3D_DESCRIPTOR, mib))",
        "cu.cuArrayDestroy(it)",
    ),
    "mipmapped array": (
        "cu.cuMipmappedArrayCreate(shape(cu.CUDA_ARRAY3D_DESCRIPTOR, mib), 1)",
        "cu.cuMipmappedArrayDestroy(it)",
    ),
    "graph": ("in_graph(mib)", "trim_graphs(it)"),
}


@pytest.fixture
def job(tenants):
    process = tenants.job("--memory", "256MiB", "--name", "job")
    process(HELPERS)
    yield process
    assert process("import standin; standin.take_complaints()") == []


def test_every_way_to_take_memory_is_counted_refused_and_given_back(job):
    for name, (take, give) in WAYS.items():
        job(f"get, give = lambda mib: {take}, lambda it: ({give})")
        assert job("int(get(288)[0]), info()") == (2, (256, 256)), name
        assert job("code, it = get(192)[:2]; int(code), info()") == (0, (64, 256)), name
        # A graph that has run needs its memory no longer, so that is given up for this.
        assert job("more = take(66); more and free(more); bool(more)") == (name == "graph"), name
        assert job("give(it); info()") == (256, 256), name
    assert "job is limited to 256 MiB of GPU 0 (`gpustream limit job SIZE`)" in job("refusal()")


def test_memory_is_counted_in_the_pages_that_the_driver_gives(job):
    job("blocks = list(iter(lambda: take(1.001), None))")
    assert job("len(blocks), info()") == (128, (0, 256))
    job("[free(block) for block in blocks]; blocks = [take(1 / 1024) for _ in range(3000)]")
    pages = job("len({address // (2 * MIB) for address in blocks})")
    assert (pages < 4, job("info()")) == (True, (256 - 2 * pages, 256))
    assert job("large = take(info()[0]); bool(large), take(1.9)") == (True, None)
    job("free(large); [free(block) for block in blocks]; take(254); None")
    assert job("sum(1 for _ in iter(lambda: take(1 / 1024), None)), info()[0]") > (500, 0)


def test_physical_memory_counts_until_its_last_handle_and_mapping_have_gone(job):
    outcomes = job("""
        import itertools
        address, outcomes = ok(cu.cuMemAddressReserve(4 * MIB, 0, 0, 0)), set()
        for steps in itertools.permutations([
            lambda: ok(cu.cuMemRelease(handle)),
            lambda: ok(cu.cuMemRelease(retained)),
            lambda: ok(cu.cuMemUnmap(address, 2 * MIB)),
            lambda: ok(cu.cuMemUnmap(int(address) + 2 * MIB, 2 * MIB)),
        ]):
            handle = ok(cu.cuMemCreate(2 * MIB, properties, 0))
            for offset in (0, 2 * MIB):
                ok(cu.cuMemMap(int(address) + offset, 2 * MIB, 0, handle, 0))
            retained = ok(cu.cuMemRetainAllocationHandle(int(address) + 5))
            outcomes.add(tuple((step(), info()[0])[1] for step in steps))
        outcomes
    """)
    assert outcomes == {(254, 254, 254, 256)}


def test_a_pool_cannot_pass_the_cap_by_taking_more_than_it_is_asked_for(job):
    assert job("held = take(240); int(cu.cuMemAllocAsync(MIB, stream)[0]), info()[0]") == (2, 16)
    assert listed("peak_bytes")["job"] <= 256 * MIB


def test_what_a_pool_keeps_is_given_up_when_the_room_is_needed(job):
    job("free_async(ok(cu.cuMemAllocFromPoolAsync(256 * MIB, pool, stream)))")
    assert job("info()[0], bool(take(200))") == (0, True)


def test_a_graph_whose_allocations_fit_only_one_by_one_is_not_launched(job):
    assert job("int(in_graph(160, 160)[0]), info()[0]") == (2, 256)
    assert job("int(in_graph(160, 160, start=cu.cuGraphUpload)[0]), info()[0]") == (2, 256)
    assert job("int(in_graph(160, start=cu.cuGraphUpload)[0]), info()[0]") == (0, 96)


def test_a_context_takes_its_memory_with_it(job):
    assert job("""
        take(10)
        created = ok(cu.cuCtxCreate(None, 0, 0))
        take(100), ok(cu.cuArrayCreate(shape(cu.CUDA_ARRAY_DESCRIPTOR, 20)))
        seen = [info()[0]]
        ok(cu.cuCtxDestroy(created)), seen.append(info()[0])
        ok(cu.cuDevicePrimaryCtxRetain(0)), ok(cu.cuDevicePrimaryCtxRelease(0))
        seen.append(info()[0])
        ok(cu.cuDevicePrimaryCtxReset(0)), start(), seen.append(info()[0])
        seen
    """) == [126, 246, 246, 256]


def test_a_call_that_the_driver_refuses_changes_no_count(job):
    assert job("""
        import standin
        address = take(100)
        standin.simulator().fail("cuMemAlloc", code=2)
        codes = [cu.cuMemAlloc(100 * MIB)[0], cu.cuMemAlloc(0)[0], cu.cuMemFree(address + 512)[0]]
        codes += [cu.cuMemAlloc(2**64 - 1)[0], cu.cuMemAllocPitch(2**63, 2**63, 4)[0]]
        standin.take_complaints()
        list(map(int, codes)), info()[0]
    """) == ([2, 1, 1, 2, 2], 156)


def test_racing_threads_and_processes_never_hold_more_than_the_cap(job, tenants):
    race = """
        import random
        from concurrent.futures import ThreadPoolExecutor
        def work(seed):
            dice, held = random.Random(seed), []
            start()
            for _ in range(150):
                held += filter(None, [take(dice.choice([0.01, 1.5, 3, 20, 50]))])
                if len(held) > 3:
                    free(held.pop(dice.randrange(4)))
            return [free(each) for each in held]
        list(ThreadPoolExecutor(4).map(work, range(4))) and None
    """
    racers = [job, tenants.sibling(job)]
    [each.send(race) for each in racers], [each.receive() for each in racers]
    assert job("info(), bool(take(256))") == ((256, 256), True)
    eventually(lambda: listed("peak_bytes") == {"job": 256 * MIB})


@pytest.mark.parametrize("streams", ["-DLEGACY", "-DCUDA_API_PER_THREAD_DEFAULT_STREAM"])
def test_a_c_program_is_capped_however_it_finds_the_driver(tmp_path, streams):
    source = """
        #include <cuda.h>
        #include <dlfcn.h>
        #include <stdio.h>
        typedef CUresult (*Allocate)(CUdeviceptr*, size_t);
        int main() {
          CUcontext context; CUdeviceptr address; void *looked_up, *look_up; Dl_info driver;
          cuInit(0); cuDevicePrimaryCtxRetain(&context, 0); cuCtxSetCurrent(context);
          dladdr(dlsym(RTLD_DEFAULT, "cuInit"), &driver);
          void* by_path = dlopen(driver.dli_fname, RTLD_NOW);
          cuGetProcAddress("cuGetProcAddress", &look_up, 12000, 0, 0);
          ((typeof(&cuGetProcAddress))look_up)("cuMemAlloc", &looked_up, 13000, 2, 0);
          Allocate ways[] = {cuMemAlloc, dlsym(by_path, "cuMemAlloc_v2"), looked_up,
            dlsym(RTLD_DEFAULT, "cuMemAlloc_v2"), dlsym(RTLD_NEXT, "cuMemAlloc_v2")};
          for (int i = 0; i < 5; ++i) printf("%d", ways[i](&address, 1 << 30));
          printf("%d", cuMemAllocAsync(&address, 1 << 30, 0));
          printf("%d", cuMemAllocAsync(&address, 1 << 20, 0));
        }
    """
    program = standin.compile_c(source, tmp_path / "server", "-D_GNU_SOURCE", streams)
    done = subprocess.run([*RUN, program], capture_output=True, text=True)
    assert done.stdout == "2222220"
    (said,) = done.stderr.splitlines()
    assert said.startswith("gpustream: server is limited to 256 MiB")
    outside = subprocess.run(program, capture_output=True, text=True, env=with_preload(os.environ))
    assert (outside.stdout, outside.stderr) == ("0000000", "")


def test_a_look_up_gives_our_function_only_for_the_forms_that_it_knows(job):
    job("""
        library, ours = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(os.environ["LD_PRELOAD"])
        def look_up(name, version, flags):
            found = ctypes.c_void_p()
            library.cuGetProcAddress_v2(name.encode(), ctypes.byref(found), version, flags, None)
            names = [name + end for end in ("", "_v2", "_ptsz") if hasattr(ours, name + end)]
            same = (n for n in names if ctypes.cast(ours[n], ctypes.c_void_p).value == found.value)
            return found.value and next(same, "the driver's")
    """)
    for arguments, expected in {
        ("cuMemAlloc", 13000, 0): "cuMemAlloc_v2",
        ("cuMemAlloc", 3020, 2): "cuMemAlloc_v2",
        ("cuMemAlloc", 2000, 0): "the driver's",
        ("cuMemAllocHost", 13000, 0): "the driver's",
        ("cuLaunchKernel", 13000, 1): "cuLaunchKernel",
        ("cuLaunchKernel", 7000, 2): "cuLaunchKernel_ptsz",
        ("cuGraphAddNode", 12020, 0): "cuGraphAddNode",
        ("cuGraphAddNode", 13000, 0): "cuGraphAddNode_v2",
        ("cuMemAllocAsync", 11000, 0): None,
        ("", 13000, 0): "the driver's",
    }.items():
        assert job(f"look_up{arguments}") == expected, arguments


def test_dlsym_still_knows_who_asks_and_invents_no_driver(tmp_path):
    def build(name, source, *options):
        command = ["gcc", "-D_GNU_SOURCE", "-xc", "-", "-xnone", "-o", tmp_path / name, *options]
        subprocess.run(command, input="#include <dlfcn.h>\n" + source, text=True, check=True)
        return tmp_path / name

    shared = "-shared", "-fPIC"
    last = build("last.so", "int f() { return 1; } int cuMemAlloc_v2() { return 7; }", *shared)
    first = build(
        "first.so", 'int f() { return 10 + ((int (*)())dlsym(RTLD_NEXT, "f"))(); }', *shared
    )
    source = f"""
        #include <stdio.h>
        int main() {{
          int has_driver = dlsym(RTLD_DEFAULT, "cuLaunchKernel") != 0, has_error = dlerror() != 0;
          int (*theirs)() = dlsym(dlopen("{last}", RTLD_NOW), "cuMemAlloc_v2");
          int is_clean = dlerror() == 0;
          int f();
          printf("%d %d %d %d %d", has_driver, has_error, theirs(), is_clean, f());
        }}
    """
    program = build("program", source, "-Wl,--no-as-needed", first, last)
    assert subprocess.check_output([*RUN, program], text=True) == "0 1 7 1 11"


def test_it_needs_only_the_c_library_and_exports_only_its_own_names():
    path = with_preload({})["LD_PRELOAD"]
    assert "stdc++" not in subprocess.check_output(["ldd", path], text=True)
    names = subprocess.check_output(["nm", "-Dj", "--defined-only", path], text=True).split()
    assert [name for name in names if not name.startswith(("cu", "gpustream_"))] == ["dlsym"]


def test_the_simulator_alone_can_be_the_driver(tenants, tmp_path):
    job = tenants.job("--memory", "256MiB", env=simulator_as_the_driver(tmp_path))
    assert job("bool(take(256)), take(1), info()") == (True, None, (0, 256))


@pytest.mark.parametrize("runtime", ["libcudart.so.13", "libcudart_static.a"])
def test_nvidias_runtime_is_handed_our_wrappers(runtime, tmp_path):
    """It stops at a table that only NVIDIA's driver has, but keeps the functions that it found."""
    source = """
        #include <cuda_runtime_api.h>
        #include <link.h>
        #include <stdio.h>
        #include <string.h>
        int list(struct dl_phdr_info* file, size_t size, void* unused) {
          if (*file->dlpi_name && !strstr(file->dlpi_name, "libcudart")) return 0;
          for (const ElfW(Phdr)* part = file->dlpi_phdr; part < file->dlpi_phdr + file->dlpi_phnum;
               ++part) {
            void** word = (void**)((file->dlpi_addr + part->p_vaddr) & ~7ul);
            for (size_t i = 0; part->p_type == PT_LOAD && part->p_flags & PF_W &&
                               i < part->p_memsz / 8; ++i) {
              Dl_info found;
              if (dladdr(word[i], &found) && found.dli_sname && found.dli_saddr == word[i])
                printf("%s %d\\n", found.dli_sname, !!strstr(found.dli_fname, "preload"));
            }
          }
          return 0;
        }
        int main() { cudaFree(0); return dl_iterate_phdr(list, 0); }
    """
    folder = HEADERS.with_name("lib")
    options = "-D_GNU_SOURCE", folder / runtime, f"-Wl,-rpath,{folder}"
    program = standin.compile_c("#include <dlfcn.h>" + source, tmp_path / "a", *options)
    lines = subprocess.run([*RUN, program], capture_output=True, text=True).stdout.splitlines()
    ours = {line[:-2] for line in lines if line.endswith("1")}
    drivers = {line[:-2] for line in lines if line.endswith("0")}
    assert ours >= {
        *("cuGetProcAddress_v2", "cuMemAlloc_v2", "cuMemFree_v2", "cuMemAllocManaged"),
        *("cuMemAllocAsync", "cuMemAllocAsync_ptsz", "cuMemGetInfo_v2", "cuDeviceTotalMem_v2"),
        *("cuLaunchKernel", "cuLaunchKernel_ptsz", "cuLaunchKernelEx", "cuGraphLaunch"),
    }
    path = with_preload({})["LD_PRELOAD"]
    wrapped = subprocess.check_output(["nm", "-Dj", "--defined-only", path], text=True).split()
    assert (drivers & set(wrapped), "cuInit" in drivers) == (set(), True)
