"""Real PyTorch and CuPy, on a GPU or on the stand-in. `make test-libraries` runs these.

PyTorch's allocator is chosen once in a process, so the folder runs once for each `--route`. The
second run, on the MemPool route, has only the tests that depend on the route.
"""

import gc
import os

import pytest

import standin
from gpustream import Runtime, Slice
from gpustream.interop.torch import install
from libraries.arrays import CuPyArrays, TorchArrays
from support import MIB

# A program that would download something fails.
os.environ["HF_HUB_OFFLINE"] = "1"

# The libraries' own warnings are not ours to mend. Ours are RuntimeWarnings.
WARNINGS = ("default", "error::RuntimeWarning", "ignore:PyTorch runs on a MemPool")


def pytest_addoption(parser):
    parser.addoption("--route", choices=("install", "pool"), default="install")


def pytest_configure(config):
    config.addinivalue_line("markers", "route(name): runs only with that --route")


def routes_of(item):
    if only := item.get_closest_marker("route"):
        return only.args
    library = item.callspec.params.get("library") if hasattr(item, "callspec") else None
    return (
        ("install", "pool") if "route" in item.fixturenames and library != "cupy" else ("install",)
    )


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if config.getoption("route") in routes_of(item)]
    for item in items:
        for rule in reversed(WARNINGS):
            item.add_marker(pytest.mark.filterwarnings(rule), append=False)


@pytest.fixture(scope="session")
def route(request):
    """The --route. A test that has this, or `torch`, runs on both unless it is marked."""
    return request.config.getoption("route")


@pytest.fixture(scope="session", autouse=True)
def _libraries_are_set_up(request):
    import torch

    if request.config.getoption("route") == "install":
        install()
    torch.cuda.init()
    standin.ignore_computed_values()
    gc.freeze()  # collections then pass over all that PyTorch imported


@pytest.fixture(scope="session")
def torch(route):
    import torch

    return torch


@pytest.fixture(scope="session")
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(params=["cupy", "torch"])
def library(request, route):
    """Each library in turn, behind the few operations that the shared scenarios need."""
    kind = {"cupy": CuPyArrays, "torch": TorchArrays}[request.param]
    return kind(request.getfixturevalue(request.param))


@pytest.fixture
def gpu():
    """A Runtime with "serve" (512 MiB, most urgent) and "batch" (1 GiB)."""
    slices = [Slice("512MiB", priority="high", name="serve"), Slice("1GiB", name="batch")]
    with Runtime(slices) as runtime:
        yield runtime
        gc.collect()


@pytest.fixture
def charged(gpu):
    """The whole MiB that each device has in use."""

    def in_use():
        gc.collect()
        return [device.memory_stats()["in_use_bytes"] // MIB for device in gpu]

    return in_use
