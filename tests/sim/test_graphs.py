"""What a captured graph does when it is launched."""

from ctypes import byref, c_int, c_uint64

import pytest

from sim.raw_driver import ILLEGAL_ADDRESS, INVALID_VALUE, PAGE, as_object

RELAXED, UNJOINED = 2, 904
MEMORY_TYPE, DEVICE_ORDINAL = 2, 9


def instantiate(cu, stream):
    graph = cu.ask("StreamEndCapture", stream)
    executable = cu.new("GraphInstantiateWithFlags", graph, 0)
    cu.GraphDestroy(graph)
    return executable


def test_each_launch_runs_the_captured_copies_and_fills(cu):
    stream, source, target = cu.stream(), cu.new("MemAlloc", 4), cu.new("MemAlloc", 4)
    cu.write(target, b"....")
    cu.StreamBeginCapture(stream, RELAXED)
    cu.MemcpyDtoDAsync(target, source, 4, stream)
    cu.MemsetD8Async(target, ord("!"), 1, stream)
    graph = instantiate(cu, stream)
    assert cu.read(target, 4, stream) == b"...."
    for text in (b"abcd", b"wxyz"):
        cu.write(source, text)
        cu.GraphLaunch(graph, stream)
        assert cu.read(target, 4, stream) == b"!" + text[1:]
    cu.GraphExecDestroy(graph)
    assert "graphs" not in cu.sim.live_handles()


@pytest.mark.parametrize("joined", [True, False])
def test_a_stream_that_forks_off_has_to_join_again(cu, joined):
    origin, side, target = cu.stream(), cu.stream(), cu.new("MemAlloc", 1)
    cu.StreamBeginCapture(origin, RELAXED)
    cu.StreamWaitEvent(side, cu.mark(origin), 0)
    cu.MemsetD8Async(target, 7, 1, side)
    if joined:
        cu.StreamWaitEvent(origin, cu.mark(side), 0)
        cu.GraphLaunch(instantiate(cu, origin), origin)
        assert cu.read(target, 1, origin) == b"\7"
    else:
        cu.misuse(UNJOINED, "not waited", "StreamEndCapture", origin, byref(c_uint64()))


def test_a_launch_follows_the_last_one_on_any_stream(cu):
    first, second, target = cu.stream(), cu.stream(), cu.new("MemAlloc", 1)
    cu.StreamBeginCapture(first, RELAXED)
    cu.MemsetD8Async(target, 7, 1, first)
    graph = instantiate(cu, first)
    with cu.sim.hold(as_object(first)):
        cu.GraphLaunch(graph, first)
        cu.GraphLaunch(graph, second)
        cu.sim.drain()
        assert cu.result("StreamQuery", second) != 0


def test_a_launch_over_unmapped_memory_faults(cu):
    stream, base = cu.stream(), cu.map_pages(1)
    cu.StreamBeginCapture(stream, RELAXED)
    cu.MemsetD8Async(base, 7, 1, stream)
    graph = instantiate(cu, stream)
    cu.MemUnmap(base, PAGE)
    cu.GraphLaunch(graph, stream)
    cu.expect_violation("no memory is mapped")
    assert cu.result("StreamSynchronize", stream) == ILLEGAL_ADDRESS


def test_an_address_tells_its_kind_and_its_gpu(cu):
    def ask(attribute, address):
        answer = c_int(-1)
        return cu.result("PointerGetAttribute", byref(answer), attribute, address), answer.value

    on_device, pinned = cu.map_pages(1), cu.new("MemHostAlloc", 8, 0)
    assert [ask(MEMORY_TYPE, address + 1) for address in (pinned, on_device)] == [(0, 1), (0, 2)]
    assert ask(DEVICE_ORDINAL, on_device) == (0, 0)
    assert ask(MEMORY_TYPE, on_device + PAGE) == (INVALID_VALUE, -1)
