"""Unchanged programs of real libraries under `gpustream run`."""

import os
from importlib.util import find_spec

import pytest

import gpustream
import standin
from gpustream import Runtime, Slice
from gpustream.host import limit
from gpustream.host.cards import drivers_gpus
from support import MIB
from tenants import Tenants, eventually, listed

GIB = 1024 * MIB
PRELUDE = """
import gc, os, sys, threading, time
import cupy, torch, gpustream
MIB = 1 << 20

def tensor(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")

def array(mib):
    return cupy.empty(mib * MIB, "uint8")

def refusal(work):
    try:
        work()
    except Exception as error:
        return str(error)
"""


@pytest.fixture
def tenants(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUSTREAM_LEDGER", str(tmp_path / "ledger"))
    monkeypatch.setattr(limit, "TIMEOUT_S", 60)
    with Tenants() as started:
        yield started


@pytest.fixture
def job(tenants):
    def start(memory="1GiB", *options, **variables):
        process = tenants.run(
            "--memory", memory, "--name", "job", *options, env=os.environ | variables
        )
        process(PRELUDE)
        return process

    return start


def test_pytorch_sees_a_card_of_that_size_and_its_refusal_names_the_job(job):
    program = job()
    assert program("held = tensor(100); torch.cuda.mem_get_info()") == (924 * MIB, GIB)
    assert program("torch.cuda.get_device_properties(0).total_memory") == GIB
    assert program("""
        import pickle
        try:
            tensor(926)
        except torch.OutOfMemoryError as error:
            copy = pickle.loads(pickle.dumps(error))
            facts = isinstance(copy, gpustream.OutOfMemoryError), copy.args == error.args
            (text,) = error.args
        facts
    """) == (True, True)
    assert program("text").startswith("CUDA out of memory.")
    assert "job is limited to 1,024 MiB of GPU 0 (`gpustream limit job SIZE`)" in program("text")

    assert program("""
        tensor(600)  # which stays in the cache until the room is needed
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            in_graph = tensor(400).zero_()
        graph.replay()
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            in_pool = tensor(400)
        "job is limited" in refusal(lambda: tensor(400))
    """)
    eventually(lambda: 900 * MIB <= listed("used_bytes")["job"] <= GIB)
    assert program.finish() == 0
    eventually(lambda: listed() == {})


def test_no_first_use_of_pytorch_goes_round_the_cap_in_a_forked_worker(job):
    program = job("256MiB")
    script = "def f(x):\n  return x.to('cuda').new_empty([1 << 30])\n"
    for first_use in [
        "tensor(1024)",
        "torch.cuda.init(), torch.cuda.memory.caching_allocator_enable(False), tensor(1024)",
        f"torch.jit.CompilationUnit({script!r}).f(torch.zeros(1, dtype=torch.uint8))",
        "torch.ops.aten.empty.memory_format([1 << 30], device=torch.device('cuda'))",
    ]:
        code = program(f"""
            if (child := os.fork()) == 0:
                text = refusal(lambda: ({first_use})) or ""
                os._exit(5 if "out of memory" in text else 1)
            os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        """)
        assert code == 5, first_use


@pytest.mark.parametrize("settings", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_pytorchs_other_allocators_are_capped(job, settings):
    program = job(PYTORCH_CUDA_ALLOC_CONF=settings)
    assert "job is limited" in program("held = tensor(600); refusal(lambda: tensor(600))")
    program("del held; torch.cuda.synchronize()")
    limit.change_limit("job", "512MiB")
    assert program("tensor(400).nbytes") == 400 * MIB


@pytest.mark.skipif(not standin.ACTIVE, reason="what this process holds would keep out the hog")
def test_a_job_that_does_not_fit_is_refused_at_first_use_and_may_try_again(job):
    program, card = job(), drivers_gpus()[0]
    room_bytes = card.total_bytes - 2 * card.context_bytes - 1023 * MIB
    with Runtime([Slice(room_bytes, grow=True)], tenant="hog"):
        for take in ("tensor", "array"):
            assert program(f"""
                try:
                    {take}(1)
                except gpustream.OutOfMemoryError as error:
                    text = str(error)
                "hog (id" in text
            """)
        assert listed().keys() == {"hog"}
    assert program("tensor(1024).nbytes") == GIB


def test_limit_empties_the_caches_of_a_running_program(job):
    program = job()
    program("held = tensor(300); tensor(400), array(300); None")
    limit.change_limit("job", "512MiB")
    assert program("torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[1]") == (
        300 * MIB,
        512 * MIB,
    )
    assert program("refusal(lambda: tensor(214))")
    with pytest.raises(gpustream.ConfigError, match="it holds 300 MiB"):
        limit.change_limit("job", "256MiB")
    limit.change_limit("job", "2GiB")
    assert program("tensor(1748).nbytes + held.nbytes") == listed()["job"]


def test_libraries_and_processes_get_the_room_that_others_only_cache(job, tenants):
    program = job()
    for one, other in [("tensor", "array"), ("array", "tensor")]:
        program(f"torch.cuda.empty_cache(); held = {one}(600)")
        assert "job is limited" in program(f"refusal(lambda: {other}(430))")
        assert program(f"del held; {other}(1000).nbytes") == 1000 * MIB
    worker = tenants.python(env=program("dict(os.environ)"))
    worker(PRELUDE)
    for process in (worker, program, worker):
        assert process("tensor(1000).nbytes") == 1000 * MIB


def test_emptying_a_cache_ruins_no_capture_that_begins_meanwhile(job):
    program = job()
    program("""
        held, stream, armed = tensor(300), cupy.cuda.Stream(non_blocking=True), threading.Event()
        class Pool(cupy.cuda.MemoryPool):
            def free_all_blocks(self):
                armed.set(), begun.wait(), super().free_all_blocks(), freed.set()
        begun, freed, pool = threading.Event(), threading.Event(), Pool()
        cupy.cuda.set_allocator(pool.malloc)
        array(100); None
    """)
    program.send("""
        armed.wait(), stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        begun.set(), freed.wait(), stream.end_capture()
        pool.total_bytes()
    """)
    with pytest.raises(gpustream.ConfigError, match="it holds"):
        limit.change_limit("job", "256MiB")
    assert program.receive() == 0


def test_a_refusal_does_not_wait_for_the_library_that_is_asking(job):
    program = job()
    program("held = tensor(600)")
    for take in ("tensor", "array"):
        assert program(f"""
            def seconds():
                start = time.monotonic()
                assert refusal(lambda: {take}(600))
                return time.monotonic() - start
            [time.sleep(0.1) or seconds() < 0.9 for _ in range(3)].count(True) >= 2
        """)


def test_cupy_keeps_its_own_pool_and_its_data(job):
    program = job("256MiB")
    assert program("""
        import numpy
        pool, data = cupy.get_default_memory_pool(), cupy.asarray(numpy.arange(1000))
        held = array(200)
        counted = pool.used_bytes() // MIB
        del held
        pool.free_all_blocks()
        data.get().tolist() == list(range(1000)), counted, cupy.cuda.Device().mem_info
    """) == (True, 200, (254 * MIB, 256 * MIB))
    for allocator in ("cupy.cuda.MemoryPool().malloc", "None", "cupy.cuda.malloc_managed"):
        program(f"cupy.cuda.set_allocator({allocator})")
        assert program("refusal(lambda: array(256)) is not None"), allocator


@pytest.mark.skipif(not find_spec("numba_cuda"), reason="needs Numba")
def test_numba_is_capped(job):
    assert job("256MiB")("""
        from numba import cuda
        held = cuda.device_array(200 * MIB, "uint8")
        text = refusal(lambda: cuda.device_array(200 * MIB, "uint8"))
        "OUT_OF_MEMORY" in text, tuple(cuda.current_context().get_memory_info())
    """) == (True, (56 * MIB, 256 * MIB))


@pytest.mark.skipif(not find_spec("torch_memory_saver"), reason="needs torch_memory_saver")
def test_memory_that_is_paused_counts_no_longer(job):
    program = job("512MiB")
    program("""
        from torch_memory_saver import torch_memory_saver as saver
        saver.hook_mode = "torch"
        with saver.region(tag="first"):
            first = tensor(400)
    """)
    assert program("refusal(lambda: tensor(400))")
    assert program("torch.cuda.synchronize(); saver.pause('first'); tensor(400).nbytes")
    assert program("saver.resume('first'); torch.cuda.mem_get_info()[0]") <= 112 * MIB


def test_a_runtime_is_part_of_the_job(job):
    assert job()("""
        with gpustream.Runtime([gpustream.Slice("600MiB")]) as runtime:
            with runtime[0].use("torch"):
                inside = tensor(500)
            outcomes = [tensor(424).nbytes // MIB, "job is limited" in refusal(lambda: tensor(426))]
            del inside
        outcomes + [tensor(1024).nbytes // MIB]
    """) == [424, True, 1024]


def test_an_allocator_that_takes_pythons_lock_does_not_deadlock_with_limit(job):
    program = job()
    program.send("""
        import ctypes
        from cuda.bindings import driver
        sizes = ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p
        take = ctypes.CFUNCTYPE(ctypes.c_void_p, *sizes)(lambda n, *_: int(driver.cuMemAlloc(n)[1]))
        give = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *sizes)(
            lambda address, *_: driver.cuMemFree(address) and None
        )
        addresses = (ctypes.cast(each, ctypes.c_void_p).value for each in (take, give))
        allocator = torch._C._cuda_customAllocator(*addresses)
        held, end = tensor(300), time.monotonic() + 2
        while time.monotonic() < end:
            with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(allocator)):
                weights = [tensor(10) for _ in range(20)]
            del weights, pool
    """)
    eventually(lambda: listed("used_bytes").get("job", 0) >= 300 * MIB)
    for _ in range(10):
        with pytest.raises(gpustream.ConfigError, match="it holds"):
            limit.change_limit("job", "256MiB")
    program.receive()


@pytest.mark.parametrize("priority", ["high", "low"])
def test_export_compilation_and_graphs_work_in_a_paced_program(job, priority):
    program = job("1GiB", "--priority", priority)
    with Runtime([Slice("2MiB", priority="high")], tenant="serve") as (serve,), serve.urgent():
        assert (
            program("""
            model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()).cuda()
            data, graphs = torch.ones(2, 8, device="cuda"), []
            torch.export.export(model, (data,), strict=True)
            backend = lambda graph, _: graphs.append(graph) or graph
            compiled = torch.compile(model, fullgraph=True, backend=backend)
            compiled(data).sum().backward()
            with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                model(data)
            graph.replay()
            len(graphs)
        """)
            == 1
        )
        if priority == "low":
            eventually(
                lambda: program("time.sleep(0.02); graph.replay()") or listed("paused_s")["job"]
            )
    assert program.finish() == 0


def test_a_server_that_replays_graphs_is_urgent_and_an_idle_one_is_not(job):
    server = job("1GiB", "--priority", "high")
    server("""
        data, stop = torch.ones(1 << 26, device="cuda"), threading.Event()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            data.add_(1)
        def serve():
            while not stop.is_set():
                graph.replay(), torch.cuda.synchronize()
        (thread := threading.Thread(target=serve)).start()
    """)
    with Runtime([Slice("2MiB")], tenant="batch") as (batch,):
        eventually(lambda: batch.pace(max_wait_s=0.02, min_share=0) >= 0.02)
        server("stop.set(), thread.join(); None")
        assert batch.pace(max_wait_s=100, min_share=0) < 100


def test_transformers_loads_a_model_under_a_small_cap(job, tmp_path):
    assert (
        job("256MiB")(f"""
        from transformers import GPT2Config, GPT2Model
        config = GPT2Config(n_layer=1, n_embd=64, n_head=1, vocab_size=100)
        GPT2Model(config).save_pretrained({str(tmp_path)!r})
        model = GPT2Model.from_pretrained({str(tmp_path)!r}, device_map="auto", use_kernels=False)
        model.device.type
    """)
        == "cuda"
    )


@pytest.mark.skipif(standin.ACTIVE, reason="the stand-in has no IPC")
def test_a_tensor_can_still_be_shared_with_another_process(job):
    assert job()("""
        from torch.multiprocessing.reductions import reduce_tensor
        _, description = reduce_tensor(held := tensor(2))
        any(isinstance(handle, bytes) and len(handle) >= 64 for handle in description)
    """)
