"""No order of ordinary calls may end the process, or keep a closed Runtime's memory or SMs."""

import contextlib
import gc
import io
import logging
import os
import threading
import warnings

import pytest

import standin
from gpustream import ConfigError, Runtime, Slice
from gpustream.interop.torch.pools import keep_for_good
from gpustream.runtime.core import core
from libraries.processes import in_own_process
from libraries.tensors import in_use_mib, multiply, take
from support import MIB, run_python


@contextlib.contextmanager
def elsewhere(block):
    """Another thread is inside `block()` meanwhile, and must leave it without an error."""
    inside, done, left = threading.Event(), threading.Event(), threading.Event()

    def stay():
        with block():
            inside.set()
            done.wait()
        left.set()

    (thread := threading.Thread(target=stay, daemon=True)).start()
    assert inside.wait(60)
    yield
    done.set()
    thread.join()
    assert left.is_set()


def capture(torch):
    return torch.cuda.graph(torch.cuda.CUDAGraph())


def used_runtime(torch):
    runtime = Runtime([Slice("256MiB")])
    with runtime[0].use("torch"):
        take(torch, 100)
    return runtime


def assert_nothing_is_left(torch):
    gc.collect()
    assert torch.cuda.memory_reserved() < 8 * MIB


@in_own_process
def test_close_during_another_threads_capture(route):
    import torch

    runtime = used_runtime(torch)
    with elsewhere(lambda: capture(torch)):
        runtime.close()
    assert_nothing_is_left(torch)


@in_own_process
def test_close_inside_a_users_pool(route):
    import torch

    runtime, pool = used_runtime(torch), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        runtime.close()
    assert_nothing_is_left(torch)


@pytest.mark.parametrize("made_first", [False, True])
@in_own_process
def test_a_users_pool_is_dropped_inside_a_block(route, made_first):
    import torch

    pool = torch.cuda.MemPool() if made_first else None
    with Runtime([Slice("256MiB")]) as runtime, runtime[0].use("torch"):
        pool = pool or torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            take(torch, 30)
        outer = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(outer):
            del pool
    torch.cuda.empty_cache()
    assert_nothing_is_left(torch)


@in_own_process
def test_a_tenant_at_its_cap_leaves_another_threads_capture_whole(route):
    """PyTorch then waits on events, which would ruin the capture and corrupt its own books."""
    import torch

    with Runtime([Slice("1GiB", grow=True)]) as runtime:
        take(torch, 1)
        with elsewhere(lambda: capture(torch)), runtime[0].use("torch"):
            for mib in (300, 400, 500):
                with contextlib.suppress(torch.OutOfMemoryError):
                    take(torch, mib).record_stream(torch.cuda.default_stream())
        assert runtime[0].memory_stats()["allocations"] >= 2


@in_own_process
def test_close_after_a_ruined_capture(route):
    import torch

    def ruin():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            take(torch, 50)
            with contextlib.suppress(RuntimeError):
                torch.cuda.current_stream().synchronize()

    runtime = used_runtime(torch)
    with runtime[0].use("torch"), pytest.raises(RuntimeError):
        ruin()
    runtime.close()
    assert_nothing_is_left(torch)
    assert all("captur" in each.lower() for each in standin.take_complaints())


@in_own_process
def test_a_partitioned_runtime_reopens_after_a_matrix_product(route):
    import torch

    for urgent_sms in (16, 32, 16):
        with Runtime([Slice("256MiB", sms=urgent_sms), Slice("256MiB")]) as runtime:
            for device in runtime:
                with device.use("torch"):
                    multiply(torch, requires_grad=True).sum().backward()
        del runtime, device
        assert_nothing_is_left(torch)


@in_own_process
def test_a_graph_that_outlives_its_runtime_keeps_its_workspace(route):
    import torch

    graph = torch.cuda.CUDAGraph()
    with Runtime([Slice("256MiB", sms=16)]) as runtime, runtime[0].use("torch"):
        x = multiply(torch)
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            y = x @ x
        held_mib = in_use_mib(runtime[0])
    if route == "install":
        assert torch.cuda.memory_allocated() // MIB == held_mib
    graph.replay()
    torch.cuda.synchronize()
    del runtime, graph, x, y
    assert_nothing_is_left(torch)
    Runtime([Slice("256MiB", sms=32)]).close()


@in_own_process
def test_without_caching_the_pool_route_is_refused_and_install_caps():
    import torch

    from gpustream.interop.torch import install

    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    with Runtime([Slice("256MiB")]) as runtime:
        with pytest.raises(ConfigError, match=r"NO_CUDA_MEMORY_CACHING.*install"), runtime[0].use():
            pass
        install()
        with runtime[0].use("torch"), pytest.raises(torch.OutOfMemoryError):
            take(torch, 300)
    take(torch, 300).record_stream(torch.cuda.Stream())
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 300 * MIB)


def test_with_cuda_malloc_async_the_pool_route_is_refused_and_install_caps():
    program = """
        import gpustream, torch
        device = gpustream.Runtime([gpustream.Slice("256MiB")])[0]
        try:
            device.use().__enter__()
        except gpustream.ConfigError as error:
            print(error)
        gpustream.interop.torch.install()
        with device.use():
            torch.empty(300 << 20, dtype=torch.uint8, device="cuda")
    """
    done = run_python(
        program, env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    )
    assert "backend:cudaMallocAsync, which has no MemPools" in done.stdout
    assert "backend:cudaMallocAsync, its own allocator cannot be extended" in done.stderr
    assert "torch.OutOfMemoryError: CUDA out of memory. /device:GPU:0" in done.stderr


@in_own_process
def test_the_warning_says_what_a_block_does_to_other_threads():
    import torch

    with Runtime([Slice("256MiB")]) as runtime, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        with elsewhere(lambda: runtime[0].use("torch")):
            take(torch, 100)
            torch.cuda.empty_cache()
            is_stuck = torch.cuda.memory_reserved() >= 100 * MIB
    (text,) = (str(each.message) for each in warned if "MemPool" in str(each.message))
    assert ("stops reusing memory in other threads" in text) == is_stuck
    assert "abort" not in text


@pytest.mark.route("install")
def test_a_users_pool_is_charged_to_the_device_and_goes_back(torch, gpu, charged):
    pool = torch.cuda.MemPool()
    with gpu["serve"].use("torch"), torch.cuda.use_mem_pool(pool):
        first = take(torch, 100)
        address = first.data_ptr()
        del first
        kept = take(torch, 100)
        with pytest.raises(torch.OutOfMemoryError, match=r"\(serve\) cannot allocate"):
            take(torch, 500)
    assert (kept.data_ptr(), charged()) == (address, [100, 0])
    assert [each["total_size"] for each in pool.snapshot()] == [100 * MIB]
    del pool
    assert charged() == [100, 0]
    del kept
    assert charged() == [0, 0]


@pytest.mark.route("install")
@pytest.mark.parametrize("use_on_oom", [True, False])
def test_a_pool_with_use_on_oom_is_the_last_resort_at_the_cap(torch, gpu, charged, use_on_oom):
    pool = torch.cuda.MemPool(use_on_oom=use_on_oom)
    with gpu["serve"].use("torch"):
        with torch.cuda.use_mem_pool(pool):
            take(torch, 400)
        with contextlib.nullcontext() if use_on_oom else pytest.raises(torch.OutOfMemoryError):
            take(torch, 300)
        with pytest.raises(torch.OutOfMemoryError, match=r"cannot allocate 450\.00 MiB"):
            take(torch, 450)
    assert (charged(), pool.use_count()) == ([400, 0], 1)


@pytest.mark.route("pool")
def test_switching_caching_off_does_not_remove_the_cap(torch, gpu):
    with gpu["serve"].use("torch"):
        torch.cuda.memory.caching_allocator_enable(False)
        try:
            with pytest.raises(RuntimeError, match=r"bypassed the block's MemPool.*install\(\)"):
                take(torch, 600)
        finally:
            torch.cuda.memory.caching_allocator_enable(True)


@pytest.mark.route("pool")
@in_own_process
def test_a_pool_from_before_the_first_block_does_not_escape_in_silence():
    import torch

    pool, log = torch.cuda.MemPool(), io.StringIO()
    logging.getLogger("gpustream").addHandler(logging.StreamHandler(log))
    with Runtime([Slice("256MiB")]) as gpu, gpu[0].use("torch"), torch.cuda.use_mem_pool(pool):
        _kept = [take(torch, 30) for _ in range(3)]
    assert "90.00 MiB was allocated on GPU 0 outside every cap" in log.getvalue()
    assert "make the pool later" in log.getvalue()


@pytest.mark.route("install")
def test_a_pool_with_its_own_allocator_is_refused_in_a_block_or_told_of(torch, gpu, caplog):
    plain = torch.cuda.memory.CUDAPluggableAllocator(
        core.__file__, "gpustream_torch_allocate", "gpustream_torch_free"
    )
    pool = torch.cuda.MemPool(keep_for_good(plain).allocator())
    with gpu["serve"].use("torch"):
        refusal = pytest.raises(ConfigError, match=r"allocator of its own.*serve.*outside use")
        with refusal, torch.cuda.use_mem_pool(pool):
            pass
    with torch.cuda.use_mem_pool(pool), gpu["serve"].use("torch"):
        take(torch, 70)
    assert "in a MemPool that has an allocator of its own" in caplog.text
