"""Buffers under `__cuda_array_interface__` and DLPack."""

import ctypes
import math
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream import ClosedError, ConfigError, Runtime, Slice
from gpustream.runtime.device import resources_of
from support import MIB, contents, fresh_host, leaks, run_python

NUMPY_TYPES = "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()  # noqa: SIM905


def in_use(device):
    return device.memory_stats()["in_use_bytes"]


def capsule_contents(capsule, name):
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)


class AsHostMemory:
    """Lets NumPy consume a capsule, by relabelling its device. Nothing may read the elements."""

    def __init__(self, exporter, versioned):
        self._exporter, self._versioned = exporter, versioned

    def __dlpack__(self, **_):
        capsule = self._exporter.__dlpack__(max_version=(1, 3) if self._versioned else None)
        name, offset = (b"dltensor_versioned", 40) if self._versioned else (b"dltensor", 8)
        device = (ctypes.c_int32 * 2).from_address(capsule_contents(capsule, name) + offset)
        assert tuple(device) == self._exporter.__dlpack_device__()
        device[:] = 1, 0
        return capsule


@pytest.mark.parametrize("versioned", [False, True])
def test_numpy_reads_every_type_and_shape_back(lending, versioned):
    device = lending["serve"]

    shapes = st.lists(st.integers(0, 5), max_size=4).map(tuple)

    @given(st.sampled_from(NUMPY_TYPES), shapes, st.sampled_from([0, 1, 1000]))
    def check(letters, shape, spare_bytes):
        dtype = np.dtype(letters)
        buffer = device.allocate(math.prod(shape) * dtype.itemsize + spare_bytes)
        view = buffer.view(dtype, shape)
        array = np.from_dlpack(AsHostMemory(view, versioned))
        described = array.dtype, array.shape, array.flags.c_contiguous, array.nbytes
        assert described == (dtype, shape, True, view.nbytes)
        if view.nbytes:
            address = array.ctypes.data
            assert address == buffer.ptr
        assert view.__cuda_array_interface__ == {
            "version": 3,
            "shape": shape,
            "typestr": dtype.str,
            "strides": None,
            "data": (buffer.ptr if view.nbytes else 0, False),
            "stream": device.stream.handle if view.nbytes else None,
        }

    check()
    assert in_use(device) == 0


def test_a_buffer_exports_bytes_on_its_own_gpu(open_simulated):
    device = open_simulated([Slice("2MiB", gpu=1)], simulate=fresh_host("t4,t4")).devices[0]
    buffer = device.allocate(5)
    assert buffer.__dlpack_device__() == (2, 1)
    array = np.from_dlpack(AsHostMemory(buffer, True))
    described = array.dtype, array.shape, array.flags.writeable
    assert described == (np.uint8, (5,), True)
    interface = buffer.__cuda_array_interface__
    assert (interface["typestr"], interface["shape"]) == ("|u1", (5,))


@pytest.mark.parametrize(
    ("dtype", "shape", "expected"),
    [
        ("float32", None, ("float32", (12,))),
        ("<f4", (-1, 3), ("float32", (4, 3))),
        ("u2", [np.int64(24)], ("uint16", (24,))),
        (np.float16, 24, ("float16", (24,))),
        (float, -1, ("float64", (6,))),
        (np.bool_, (2, -1), ("bool", (2, 24))),
        ("bfloat16", None, ("bfloat16", (24,))),
    ],
)
def test_types_and_shapes_as_people_write_them(sim_runtime, dtype, shape, expected):
    view = sim_runtime["serve"].allocate(48).view(dtype, shape)
    assert (view.dtype, view.shape) == expected


@pytest.mark.parametrize(
    ("dtype", "shape", "words"),
    [
        ("float32", (13,), "needs 52 bytes, and the buffer has 48"),
        ("float32", (5, -1), "do not divide"),
        ("float32", (0, -1), "do not divide"),
        ("float32", (-1, -1), "one -1"),
        ("float32", (-3, -4), "no other negative"),
        ("float32", (2**40, 2**40), "too large"),
        (">f4", None, "cannot have the type"),
        (np.dtype(">f4"), None, "cannot have the type"),
        (object, None, "cannot have the type"),
        (np.floating, None, "cannot have the type"),
        (None, None, "cannot have the type"),
    ],
)
def test_a_view_that_does_not_fit_is_refused_and_pins_nothing(sim_runtime, dtype, shape, words):
    buffer = sim_runtime["serve"].allocate(48)
    with pytest.raises(ConfigError, match=words) as refusal:
        buffer.view(dtype, shape)
    buffer.free()
    assert in_use(sim_runtime["serve"]) == 0, refusal


@pytest.mark.parametrize(
    "export",
    [
        lambda buffer: buffer.view("int32"),
        lambda buffer: buffer.__dlpack__(),
        lambda buffer: buffer.view("int32").__dlpack__(max_version=(1, 0)),
        lambda buffer: np.from_dlpack(AsHostMemory(buffer, False)),
        lambda buffer: np.from_dlpack(AsHostMemory(buffer, True)),
    ],
)
def test_free_takes_effect_once_views_and_exports_are_gone(lending, export):
    device = lending["serve"]
    buffer = device.allocate(MIB)
    holders = [export(buffer), export(buffer)]
    buffer.free()
    with pytest.raises(ClosedError):
        export(buffer)
    holders.pop()
    assert in_use(device) == MIB
    holders.pop()
    assert in_use(device) == 0


def test_a_buffer_under_the_array_interface_stays_until_it_is_collected(lending):
    buffer = lending["serve"].allocate(MIB)
    assert buffer.__cuda_array_interface__ == buffer.__cuda_array_interface__
    buffer.free()
    assert in_use(lending["serve"]) == MIB
    del buffer
    assert in_use(lending["serve"]) == 0


def test_an_export_outlives_its_runtime_and_then_leaves_nothing():
    host = fresh_host()
    with Runtime([Slice("8MiB")], simulate=host) as runtime:
        array = np.from_dlpack(AsHostMemory(runtime.devices[0].allocate(MIB), True))
    del runtime
    assert leaks(host)["device_bytes"] >= MIB
    del array
    assert leaks(host) == {}


@pytest.mark.parametrize("writer", ["own", "allocation", "other", "closed"])
@pytest.mark.parametrize("protocol", ["dlpack", "array interface"])
def test_the_consumer_follows_every_stream_that_wrote(lending, other, writer, protocol):
    device, theirs = lending["serve"], other.stream()
    stream = device.stream if writer == "own" else device.create_stream()
    buffer = device.allocate(8, stream if writer == "allocation" else None)
    with lending.simulator.hold(stream):
        if writer == "allocation":
            other.fill(buffer.ptr, 1, 8, stream.handle)
        else:
            buffer.fill(1, stream)
        if writer == "closed":
            stream.close()
            buffer.record_stream(device.create_stream())
            device.trim()
        if protocol == "dlpack":
            handle = theirs.handle
            buffer.__dlpack__(stream=handle)
        else:
            handle = buffer.__cuda_array_interface__["stream"]
        other.fill(buffer.ptr, 2, 8, handle)
        assert not other.is_idle(handle)
    assert other.is_idle(handle)
    assert contents(buffer) == bytes([2] * 8)


@pytest.mark.parametrize(("stream", "waits"), [(None, True), (1, True), (2, True), (-1, False)])
def test_dlpacks_numbers_for_the_default_streams(lending, other, stream, waits):
    buffer = lending["serve"].allocate(8)
    with lending.simulator.hold(lending["serve"].stream):
        buffer.fill(1)
        buffer.__dlpack__(stream=stream)
        assert other.is_idle(1) != waits


def test_dlpack_refuses_what_it_cannot_do(sim_runtime):
    buffer = sim_runtime["serve"].allocate(8)
    for stream in (0, -2):
        with pytest.raises(ValueError, match="no CUDA stream"):
            buffer.__dlpack__(stream=stream)
    for request in ({"copy": True}, {"dl_device": (1, 0)}, {"dl_device": (2, 1)}):
        with pytest.raises(BufferError, match="in place"):
            buffer.__dlpack__(**request)
    assert "dltensor" in repr(buffer.__dlpack__(copy=False, dl_device=(2, 0)))


def exported_by_dlpack(device, buffer, stream):
    buffer.__dlpack__(stream=stream.handle)


def recorded_as_a_buffer(device, buffer, stream):
    device.record_use(buffer, stream)


def recorded_as_a_view(device, buffer, stream):
    device.record_use(buffer.view("int32"), stream)


def recorded_as_a_slice_of_an_array(device, buffer, stream):
    address = buffer.__cuda_array_interface__["data"][0] + buffer.nbytes - 1
    device.record_use(SimpleNamespace(__cuda_array_interface__={"data": (address, False)}), stream)


@pytest.mark.parametrize(
    "record",
    [exported_by_dlpack, recorded_as_a_buffer, recorded_as_a_view, recorded_as_a_slice_of_an_array],
)
def test_memory_is_not_reused_under_a_recorded_stream(lending, other, record):
    device, theirs = lending["serve"], other.stream()
    buffer = device.allocate(MIB)
    address = buffer.ptr
    with lending.simulator.hold(theirs):
        record(device, buffer, theirs)
        other.fill(address, 1, MIB, theirs.handle)
        del buffer
        assert in_use(device) == 0
        assert device.allocate(MIB).ptr != address


def test_record_use_refuses_what_it_cannot_protect(lending):
    device = lending["serve"]
    buffer = device.allocate(256)
    interface = buffer.view("uint8").__cuda_array_interface__
    beyond = {"data": (buffer.ptr + 256, False)}
    with pytest.raises(ConfigError, match="keep a reference"):
        device.record_use(SimpleNamespace(__cuda_array_interface__=beyond))
    buffer.free()
    with pytest.raises(ConfigError, match="keep a reference"):
        device.record_use(SimpleNamespace(__cuda_array_interface__=interface))
    with pytest.raises(TypeError, match="not ndarray"):
        device.record_use(np.zeros(1))


def test_a_lent_page_is_not_unmapped_under_a_stream_that_nobody_recorded(open_simulated):
    slices = [Slice("8MiB", grow=True), Slice("8MiB")]
    runtime = open_simulated(slices, simulate=fresh_host())
    (device, neighbour), simulator = runtime.devices, runtime.simulator
    buffer = device.allocate(4 * MIB)
    buffer.__dlpack__(stream=-1)
    with simulator.hold(neighbour.stream):
        neighbour.allocate(8).fill(1)
        del buffer
        assert (in_use(device), device.trim()) == (0, 0)
    neighbour.synchronize()
    assert device.trim() == 4 * MIB


def test_the_exit_does_not_touch_a_consumers_stream():
    """JAX destroys its streams in an atexit hook, before the module's Buffers are collected."""
    done = run_python(
        """
        import atexit, os, runpy, sys, gpustream

        sys.path.append(sys.argv[1])
        runtime = gpustream.Runtime(simulate="t4")
        other = runpy.run_path(f"{sys.argv[1]}/interop/conftest.py")["OtherLibrary"](runtime)
        atexit.register(other.close)

        class Holder:
            def __del__(self, simulator=runtime.simulator, write=os.write):
                del self.buffer
                write(1, b"%d violations" % len(simulator.take_violations()))

        holder = Holder()
        holder.buffer = runtime.devices[0].allocate(8)
        holder.buffer.__dlpack__(stream=other.stream().handle)
        """,
        Path(__file__).parents[1],
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "0 violations", "")


@pytest.mark.parametrize(
    "consume",
    [lambda view: view.__dlpack__(), lambda view: np.from_dlpack(AsHostMemory(view, True))],
)
def test_the_thread_that_drops_an_export_frees_it(sim_runtime, consume):
    """Or the main thread would, and would wait for that device's heap during a resize."""
    device, seen, begin = sim_runtime["batch"], [], threading.Lock()

    def drop():
        with begin:
            consume(device.allocate(MIB).view("uint8"))
            seen.append(resources_of(device).memory.peek_stats()["in_use_bytes"])

    thread = threading.Thread(target=drop)
    with begin:
        thread.start()
    thread.join()
    assert seen == [0]
