"""One handle at two addresses, and one GPU's memory seen from another."""

import ctypes

import pytest

from sim.raw_driver import INVALID_VALUE, PAGE, RawDriver, ints

INVALID_DEVICE, PEER_UNSUPPORTED, ALREADY_ENABLED = 101, 217, 704


def map_twice(cu):
    base, handle = cu.reserve(2 * PAGE), cu.create()
    for address in (base, base + PAGE):
        cu.MemMap(address, PAGE, 0, handle, 0)
    cu.MemRelease(handle)
    cu.allow(base, 2 * PAGE)
    return base, base + PAGE


def test_a_page_at_two_addresses_is_paid_for_once_and_outlives_either(cu):
    free = cu.free_bytes()
    first, second = map_twice(cu)
    assert cu.free_bytes() == free - PAGE
    cu.write(first, b"same")
    cu.MemUnmap(first, PAGE)
    assert cu.read(second, 4) == b"same"
    cu.MemUnmap(second, PAGE)
    assert cu.free_bytes() == free


@pytest.mark.parametrize("order", ["one stream", "an event", "none"])
def test_a_write_is_seen_through_an_alias_only_by_work_that_follows_it(cu, order):
    first, second = map_twice(cu)
    cu.write(first, b"\1\1")
    result, writer = cu.new("MemHostAlloc", 2, 0), cu.stream()
    reader = writer if order == "one stream" else cu.stream()
    cu.MemsetD8Async(first, 2, 1, writer)
    if order == "an event":
        cu.StreamWaitEvent(reader, cu.mark(writer), 0)
    for offset in (0, 1):
        cu.MemcpyDtoHAsync(result + offset, second + offset, 1, reader)
    cu.sim.drain()
    assert ctypes.string_at(result, 2) == (b"\xcd\1" if order == "none" else b"\2\1")


def test_one_copy_cannot_read_and_write_the_same_memory(cu):
    first, second = map_twice(cu)
    cu.misuse(INVALID_VALUE, "overlap", "MemcpyDtoDAsync", second + 4, first, 8, 0)
    cu.MemcpyDtoDAsync(second + 8, first, 8, 0)


def test_gpus_of_one_kind_are_peers():
    cu = RawDriver(["t4", "t4", "h100-80gb"]).start()
    assert [cu.new("DeviceCanAccessPeer", 0, gpu) for gpu in range(3)] == [0, 1, 0]
    peer, stranger = (cu.new("DevicePrimaryCtxRetain", gpu) for gpu in (1, 2))
    results = [cu.result("CtxEnablePeerAccess", each, 0) for each in (peer, peer, stranger)]
    assert results == [0, ALREADY_ENABLED, PEER_UNSUPPORTED]
    assert cu.result("MemSetAccess", cu.map_pages(1), PAGE, ints(1, 2, 3), 1) == INVALID_DEVICE


def test_a_peer_needs_its_own_access_entry():
    cu = RawDriver(["t4", "t4"]).start()
    target, peer = cu.map_pages(1), cu.new("DevicePrimaryCtxRetain", 1)
    cu.CtxSetCurrent(peer)
    cu.CtxEnablePeerAccess(cu.context, 0)
    source = cu.new("MemAlloc", 4)
    cu.write(source, b"peer")
    copy = ("MemcpyPeerAsync", target, cu.context, source, peer, 4, 0)
    cu.misuse(INVALID_VALUE, "has not let GPU 1 write", *copy)
    cu.allow(target, gpu=1)
    assert cu.result(*copy) == 0
    assert cu.read(target, 4) == b"peer"
