"""Swappable blocks with real PyTorch and CuPy."""

import concurrent.futures
import contextlib
import gc
import types

import numpy as np
import pytest

from gpustream import ConflictError, Runtime, Slice
from libraries.arrays import bytes_in, filled
from libraries.processes import in_own_process
from support import MIB, busy


@contextlib.contextmanager
def two_devices():
    slices = [Slice("1GiB", grow=True, name=name) for name in "ab"]
    with Runtime(slices, swap_wait_s=0.2) as runtime:
        yield runtime
        gc.collect()


@pytest.fixture
def gpu():
    with two_devices() as runtime:
        yield runtime


@contextlib.contextmanager
def card_with(runtime, room_mib):
    """The rest of the card is taken, on a GPU too."""
    import cupy
    import torch

    # What earlier tests left would otherwise come free in the middle, as a capture empties caches.
    gc.collect()
    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()
    free_mib = runtime.memory_stats()[0]["free_bytes"] // MIB
    taken = cupy.cuda.runtime.malloc((free_mib - room_mib) // 2 * 2 * MIB)
    try:
        yield
    finally:
        cupy.cuda.runtime.free(taken)


def swapped_mib(device):
    return device.memory_stats()["swapped_bytes"] // MIB


def can_be_read(tensor):
    """A copy from sleeping memory fails, on the stand-in too."""
    return tensor.cpu().shape == tensor.shape


def test_weights_leave_and_results_stay(gpu, library):
    a, _ = gpu
    with a.use(swappable=True):
        weights = filled(library, 7)
    with a.use():
        result = library.empty(1)
        library.copy(result, weights)
    a.sleep()
    assert swapped_mib(a) == 1
    assert bytes_in(library, result) == {7}
    with a.use():
        assert bytes_in(library, weights) == {7}


def test_models_swap_each_other_out_and_their_graphs_survive(gpu, library):
    models = []
    with card_with(gpu, 400):
        for byte, device in enumerate(gpu):
            with device.use(swappable=True):
                ballast, weights = library.empty(300), filled(library, byte)
                output = library.empty(1)
                replay = library.capture(lambda o=output, w=weights: library.copy(o, w))
            models.append((device, ballast, weights, output, replay))
        for byte, (device, _, weights, output, replay) in enumerate(models * 2, 10):
            with device.use():
                library.copy(weights, filled(library, byte))
                replay()
                assert bytes_in(library, output) == {byte}
    assert [device.memory_stats()["swap_outs"] for device in gpu] == [3, 2]


def test_a_side_stream_that_is_still_running_keeps_the_model(gpu, library):
    a, _ = gpu
    own = gpu[1].create_stream()
    with a.use(swappable=True):
        side = library.make_stream()
        with library.on(side):
            weights = filled(library, 3)
    with busy(gpu, own):
        side.wait_event(library.mark(library.wrap(own)))
        with pytest.raises(ConflictError, match="unfinished work"):
            a.sleep()
    a.sleep()
    with a.use():
        assert bytes_in(library, weights) == {3}


def test_record_use_wakes_an_array(gpu, library):
    a, b = gpu
    with a.use(swappable=True):
        weights = filled(library, 5)
    a.sleep()
    with b.use():
        b.record_use(weights)
        assert bytes_in(library, weights) == {5}


def test_a_trainer_copies_only_what_is_live(gpu, torch):
    a, _ = gpu
    with a.use(swappable=True):
        model = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(4)]).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            model(torch.randn(8192, 1024, device="cuda")).sum().backward()
            optimizer.step()
    a.sleep()
    stats = a.memory_stats()
    assert stats["swapped_bytes"] == stats["in_use_bytes"] >= 4 * 16 * MIB
    assert stats["reserved_bytes"] == 0
    with a.use():
        assert all(can_be_read(each.grad) for each in model.parameters())


def test_an_ordinary_blocks_gradients_stay(gpu, torch):
    a, _ = gpu
    with a.use(swappable=True):
        weights = torch.ones(MIB, device="cuda", requires_grad=True)
    with a.use():
        weights.sum().backward()
    a.sleep()
    assert swapped_mib(a) == 4
    assert can_be_read(weights.grad)


def test_a_pools_segment_leaves_until_somebody_else_reuses_it(gpu, torch):
    a, b = gpu
    pool, stream = torch.cuda.MemPool(), torch.cuda.Stream()

    def allocate(device, swappable):
        with (
            device.use(swappable=swappable),
            torch.cuda.stream(stream),
            torch.cuda.use_mem_pool(pool),
        ):
            return torch.empty(20 * MIB, dtype=torch.uint8, device="cuda")

    for user, swappable in [(a, False), (b, True)]:
        address = allocate(a, True).data_ptr()
        a.sleep()
        assert swapped_mib(a) == 20
        reused = allocate(user, swappable)
        assert reused.data_ptr() == address
        a.sleep()
        b.sleep()
        assert can_be_read(reused)
        del reused
        pool = torch.cuda.MemPool()


@pytest.mark.parametrize("shared", ["a workspace", "the generator's tensors"])
@in_own_process
def test_what_pytorch_shares_between_devices_stays(shared):
    import cupy
    import torch

    with two_devices() as (a, _):
        with a.use(swappable=True):
            x = torch.ones(1024, 1024, device="cuda")
            if shared == "a workspace":
                with torch.cuda.stream(torch.cuda.Stream()):
                    torch.nn.functional.linear(x, x, x[0])
            else:
                with torch.cuda.graph(_graph := torch.cuda.CUDAGraph()):
                    x.zero_()
        a.sleep()
        assert swapped_mib(a) == 4
        others = [each.ptr for each in a.snapshot() if each.ptr != x.data_ptr()]
        assert others or not torch.__version__.startswith("2.11")
        byte = np.empty(1, np.uint8)
        for address in others:
            cupy.cuda.runtime.memcpy(byte.ctypes.data, address, 1, cupy.cuda.runtime.memcpyDefault)


def test_the_work_area_of_a_cached_fft_plan_stays(gpu, cupy):
    a, _ = gpu
    cache = cupy.fft.config.get_plan_cache()
    with a.use(swappable=True):
        area = cupy.full(32 * MIB, 1, cupy.uint8)
        _weights = cupy.empty(64 * MIB, cupy.uint8)
        cache[()] = types.SimpleNamespace(work_area=area.data, gpus=None)  # cuFFT may be missing
    a.sleep()
    cache.clear()
    assert swapped_mib(a) == 64
    assert area.get().shape == area.shape


def test_code_that_sizes_itself_sees_the_room_that_swapping_would_make(gpu, torch):
    a, b = gpu
    with card_with(gpu, 400):
        with a.use(swappable=True):
            weights = torch.empty(300 * MIB, dtype=torch.uint8, device="cuda")
        with b.use():
            assert torch.cuda.mem_get_info()[0] >= 390 * MIB
    del weights


def test_a_loaders_pool_threads_allocate_swappable_memory(gpu, library):
    a, _ = gpu
    with concurrent.futures.ThreadPoolExecutor(2) as pool, a.use(swappable=True):
        weights = list(pool.map(lambda byte: filled(library, byte), range(4)))
    a.sleep()
    assert swapped_mib(a) == len(weights)
