"""Releases that are too old, or that lack one of the private pieces that gpustream leans on."""

import pytest

from gpustream import Runtime, Slice
from gpustream.interop.torch import install, private
from libraries.processes import in_own_process
from libraries.tensors import in_use_mib, multiply, take


def assert_the_cap_holds(torch, error):
    with Runtime([Slice("256MiB")]) as runtime, runtime[0].use("torch"):
        kept = take(torch, 100)
        multiply(torch, requires_grad=True).sum().backward()
        assert in_use_mib(runtime[0]) >= kept.nbytes >> 20
        with pytest.raises(error, match="CUDA out of memory"):
            take(torch, 200)


@pytest.mark.parametrize(
    ("symbol", "piece"),
    [
        ("9cacheInfo", "cache_info"),
        ("11memcpyAsync", "copy_async"),
        ("orkspace", "workspaces"),
        ("reportMemoryUsage", "profiler"),
        ("16OutOfMemoryError", "out_of_memory"),
        ("11releasePool", "allocator"),
        ("makeDataPtr", "allocator"),
        ("_ZTV", "allocator"),
        ("_ZN", "allocator"),
    ],
)
@in_own_process
def test_a_missing_symbol_costs_its_feature_and_not_the_cap(symbol, piece):
    import torch

    private.hidden_symbol = symbol
    with pytest.warns(RuntimeWarning, match="With PyTorch") as warned:
        install()
    lost = {name for name, text in private.LOST.items() if text in str(warned[0].message)}
    assert lost == ({piece, "out_of_memory"} if symbol == "_ZN" else {piece})
    assert_the_cap_holds(torch, RuntimeError if "out_of_memory" in lost else torch.OutOfMemoryError)


@in_own_process
def test_a_missing_function_costs_its_feature_and_not_the_others():
    import torch

    del torch._C._accelerator_resetPeakStats
    with pytest.warns(
        RuntimeWarning, match=r"With PyTorch \S+, peaks may not be reset[^;]*;[^;]*$"
    ):
        install()
    assert_the_cap_holds(torch, torch.OutOfMemoryError)
    assert torch.cuda.max_memory_allocated() >= 100 << 20


@in_own_process
def test_streams_are_switched_without_the_private_functions():
    import torch

    install()
    private._FUNCTIONS["get_stream"] = ("_C._gone",)
    assert_the_cap_holds(torch, torch.OutOfMemoryError)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@in_own_process
def test_without_hooks_the_pools_warning_says_what_can_abort():
    import torch

    private.hidden_symbol = "_ZTV"
    with pytest.warns(RuntimeWarning, match="may abort the process if a MemPool is destroyed"):
        assert_the_cap_holds(torch, torch.OutOfMemoryError)


@pytest.mark.parametrize("installs", [True, False])
@in_own_process
def test_an_older_pytorch_is_told_so_and_still_capped(installs):
    import torch

    def run():
        if installs:
            install()
        assert_the_cap_holds(torch, torch.OutOfMemoryError)

    torch.__version__ = "2.9.1+cu128"
    with pytest.warns(RuntimeWarning) as warned:
        run()
    assert sum("PyTorch 2.11 and later, and this is 2.9.1" in str(w.message) for w in warned) == 1


@in_own_process
def test_an_older_cupy_is_told_so():
    cupy = pytest.importorskip("cupy")
    cupy.__version__ = "12.3.0"
    with (
        Runtime([Slice("64MiB")]) as runtime,
        pytest.warns(RuntimeWarning, match=r"CuPy 13 and later, and this is 12\.3\.0"),
        runtime[0].use("cupy"),
    ):
        pass
