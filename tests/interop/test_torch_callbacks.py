"""The C functions that PyTorch is given, called as it calls them, on the simulator."""

import ctypes
import itertools
import os
import shutil
import subprocess
import weakref
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import pytest

from gpustream import ConfigError, OutOfMemoryError, Runtime, Slice
from gpustream.interop.torch import uncapped_memory_stats
from gpustream.runtime.core import core
from gpustream.runtime.device import resources_of
from support import MIB, fresh_host, leaks, run_python


def build_caller(folder):
    if not (compiler := shutil.which(os.environ.get("CXX", "c++"))):
        pytest.skip("needs a C++ compiler")
    source, library = Path(__file__).with_name("torch_caller.cpp"), folder / "torch_caller.so"
    command = [compiler, "-std=c++20", "-shared", "-fPIC", source, "-o", library]
    subprocess.run(command, check=True)
    return library


class CallbackError(Exception):
    pass


class Callbacks:
    """ctypes lets go of the GIL around each call, as PyTorch's operators do."""

    def __init__(self, caller):
        self._core = ctypes.CDLL(core.__file__)
        self._call = ctypes.CDLL(caller).call
        self._call.argtypes = c_void_p, c_size_t, c_int, c_void_p, c_char_p, c_size_t
        self._call.restype = c_void_p
        self.empty_cache = self._core.gpustream_torch_empty_cache

    def allocate(self, nbytes, stream=None, gpu=0, kind="allocate"):
        callback = getattr(self._core, f"gpustream_torch_{kind}")
        error = ctypes.create_string_buffer(1000)
        address = self._call(callback, nbytes, gpu, stream and stream.handle, error, len(error))
        if error.value:
            raise CallbackError(error.value.decode())
        return address

    def free(self, address):
        self._core.gpustream_torch_free(c_void_p(address), c_size_t(), 0, None)

    def record_stream(self, address, stream):
        self._core.gpustream_torch_record_stream(c_void_p(address), c_void_p(stream.handle))


@pytest.fixture(scope="module")
def callbacks(tmp_path_factory):
    return Callbacks(build_caller(tmp_path_factory.mktemp("caller")))


def serve_from(host):
    core.set_torch_driver(core.load_driver(host.library_path))


@pytest.fixture
def torch(callbacks, lending):
    serve_from(lending.simulator)
    return callbacks


def in_use(runtime):
    devices = [device.memory_stats()["in_use_bytes"] for device in runtime]
    return [*devices, uncapped_memory_stats()["in_use_bytes"]]


@pytest.mark.parametrize("kind", ["allocate", "allocate_segment"])
def test_the_stream_decides_who_pays(torch, lending, other, kind):
    serve, batch = lending.devices
    extra = batch.create_stream(-1)
    streams = [serve.stream, batch.stream, extra, batch.upload_stream, None, other.stream()]
    addresses = [torch.allocate(MIB << i, each, kind=kind) for i, each in enumerate(streams)]
    assert in_use(lending) == [MIB, 14 * MIB, 48 * MIB]
    for address in addresses:
        torch.free(address)
    assert in_use(lending) == [0, 0, 0]


def test_other_streams_are_uncapped_and_empty_cache_gives_their_memory_back(torch, lending):
    torch.free(torch.allocate(1024 * MIB))
    stats = uncapped_memory_stats()
    assert (stats["allocations"], stats["reserved_bytes"]) == (1, 1024 * MIB)
    torch.empty_cache()
    assert uncapped_memory_stats()["reserved_bytes"] == 0
    with pytest.raises(CallbackError, match=r"CUDA out of memory\. PyTorch outside"):
        torch.allocate(1 << 40)


def test_the_default_stream_is_that_of_the_gpu_named(callbacks):
    serve_from(fresh_host("t4,t4"))
    address = callbacks.allocate(MIB, gpu=1)
    assert [uncapped_memory_stats(gpu)["in_use_bytes"] for gpu in (0, 1)] == [0, MIB]
    callbacks.free(address)


def test_nothing_is_null_and_frees_as_nothing(torch, lending):
    assert torch.allocate(0, lending["serve"].stream) is None
    torch.free(None)
    torch.record_stream(None, lending["serve"].stream)
    assert lending["serve"].memory_stats()["allocations"] == 0


def test_60_percent_then_70_percent_and_then_the_cap(torch, lending):
    stream = lending["batch"].stream
    torch.free(torch.allocate(128 * MIB * 60 // 100, stream))
    kept = torch.allocate(128 * MIB * 70 // 100, stream)
    with pytest.raises(CallbackError, match=r"CUDA out of memory. /device:GPU:1 \(batch\) cannot"):
        torch.allocate(64 * MIB, stream)
    assert torch.allocate(64 * MIB, stream, kind="allocate_segment") is None
    torch.free(kept)
    assert in_use(lending) == [0, 0, 0]


def test_the_cap_holds_in_40_threads(torch, lending):
    stream = lending["batch"].stream

    def take(_):
        for _ in range(20):
            if address := torch.allocate(1000, stream, kind="allocate_segment"):
                torch.free(address)
        return torch.allocate(4 * MIB - 65536, stream, kind="allocate_segment")

    with ThreadPoolExecutor(40) as pool:
        addresses = sorted(filter(None, pool.map(take, range(40))))
        assert len(addresses) >= 31  # the small blocks may have cut one place in two
        assert lending["batch"].memory_stats()["peak_reserved_bytes"] == 128 * MIB
        assert min(b - a for a, b in itertools.pairwise(addresses)) >= 4 * MIB - 65536
        assert len(addresses) <= 32
        list(pool.map(torch.free, addresses))
    assert in_use(lending) == [0, 0, 0]


@pytest.mark.parametrize("recorded", [False, True])
def test_record_stream_holds_the_memory(torch, lending, other, recorded):
    stream, theirs = lending["serve"].stream, other.stream()
    first = torch.allocate(MIB, stream)
    with lending.simulator.hold(theirs):
        other.fill(first, 1, MIB, theirs.handle)
        if recorded:
            torch.record_stream(first, theirs)
        torch.free(first)
        second = torch.allocate(MIB, stream)
    assert (second != first) == recorded
    assert other.is_idle(theirs.handle)
    torch.free(second)


def test_record_use_leaves_a_pools_segment_to_pytorch(torch, lending):
    serve = lending["serve"]
    tensor = torch.allocate(MIB, serve.stream)
    segment = torch.allocate(2 * MIB, serve.stream, kind="allocate_segment")
    found = [
        resources_of(serve).lender.record_use(each + 8, serve.stream) for each in (tensor, segment)
    ]
    assert found == [True, False]
    torch.free(tensor)
    torch.free(segment)


@pytest.mark.parametrize("kind", ["allocate", "allocate_segment"])
def test_a_capturing_stream_is_refused_even_with_a_block_at_hand(torch, lending, other, kind):
    for stream in (lending["serve"].stream, other.stream()):
        torch.free(torch.allocate(MIB, stream))
        with other.capturing(stream), pytest.raises(CallbackError, match="capturing a CUDA graph"):
            torch.allocate(MIB, stream, kind=kind)
    assert in_use(lending) == [0, 0, 0]


def test_a_recycled_stream_is_charged_to_its_new_device(torch, open_simulated):
    runtime = open_simulated([Slice("8MiB"), Slice("8MiB")], simulate=fresh_host())
    serve_from(runtime.simulator)
    first = runtime.devices[0].create_stream()
    handle = first.__cuda_stream__()[1]
    first.close()
    second = runtime.devices[1].create_stream()
    assert second.handle == handle
    address = torch.allocate(MIB, second)
    assert in_use(runtime) == [0, MIB, 0]
    torch.free(address)


def test_tensors_outlive_their_runtime_and_the_next_one_names_them(callbacks):
    host = fresh_host("t4")
    serve_from(host)
    with Runtime([Slice("10GiB", name="old")], simulate=host) as runtime:
        stream = runtime.devices[0].stream
        address = callbacks.allocate(9 << 30, stream)
    with pytest.raises(CallbackError, match="is closed"):
        callbacks.allocate(MIB, stream)
    del runtime, stream
    assert leaks(host)["device_bytes"] >= 9 << 30
    with pytest.raises((OutOfMemoryError, ConfigError), match=r"still hold .* \(old\)"):
        Runtime([Slice("10GiB")], simulate=host)
    callbacks.free(address)
    assert leaks(host) == {}


def test_close_releases_a_pools_segments_though_a_workspace_stays(torch, lending):
    batch = lending["batch"]
    workspace = torch.allocate(2 * MIB, batch.stream, kind="allocate_segment")
    segment = torch.allocate(100 * MIB, batch.stream, kind="allocate_segment")
    weakref.finalize(
        resources_of(batch).lender, torch.free, segment
    )  # when the pools are destroyed
    lending.close()
    assert leaks(lending.simulator)["device_bytes"] < 10 * MIB
    torch.free(workspace)


def test_a_free_after_the_interpreter_has_gone_is_harmless():
    done = run_python("""
        import ctypes, gpustream
        from gpustream.runtime.core import core

        runtime = gpustream.Runtime(simulate="t4")
        core.set_torch_driver(core.load_driver(runtime.simulator.library_path))
        callbacks = ctypes.CDLL(core.__file__)
        callbacks.gpustream_torch_allocate.restype = ctypes.c_void_p
        stream = ctypes.c_void_p(runtime.devices[0].stream.handle)
        address = callbacks.gpustream_torch_allocate(ctypes.c_size_t(1000), 0, stream)
        at_exit = getattr(ctypes.CDLL(None), "__cxa_atexit")  # as a static destructor is run
        print(at_exit(callbacks.gpustream_torch_free, ctypes.c_void_p(address), None))
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0\n", "")
