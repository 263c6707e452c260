import contextlib
import functools
import gc
import os
import signal
import sys
from dataclasses import dataclass

import pytest
from hypothesis import settings

import gpustream
import standin
from gpustream.cli.main import main
from gpustream.runtime.machine import Machine
from support import two_slices

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

collect_ignore = ["libraries"]  # they need an environment of their own: make test-libraries


@pytest.fixture(autouse=True)
def _no_misuse_of_the_standin():
    yield
    assert standin.take_complaints() == []


@pytest.fixture(autouse=True)
def _no_settings_from_the_shell(monkeypatch):
    for name in list(os.environ):
        if name.startswith("TF_") or name in ("GPUSTREAM_SIMULATE", "GPUSTREAM_TENANT"):
            monkeypatch.delenv(name)


@pytest.fixture
def no_libraries(monkeypatch):
    """As if CuPy and PyTorch had not been imported, since a bare use() binds those that were."""
    for name in ("cupy", "torch"):
        monkeypatch.delitem(sys.modules, name, raising=False)


@pytest.fixture
def interruptible():
    """SIGINT raises KeyboardInterrupt, though a background job ignores it."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)


@pytest.fixture
def quick_collection():
    """Garbage collection passes over all that existed before the test."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def standin_driver():
    """The variables with which a child process finds the stand-in's driver as libcuda.so.1."""
    return standin.driver_variables()


@pytest.fixture
def standin_card(standin_driver, tmp_path_factory, monkeypatch):
    """Every child process of this test finds the stand-in's driver, and all share one new card."""
    variables = standin_driver | {"GPUSTREAM_SIM_HOST": str(tmp_path_factory.mktemp("card"))}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


@dataclass
class Outcome:
    code: int
    stdout: str
    stderr: str


@pytest.fixture
def cli(capfd):
    """Runs the command line in this process: `cli("validate", path).code`."""

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code, *capfd.readouterr())

    return run


@functools.cache
def has_gpu():
    try:
        return not gpustream.list_gpus(idle=True)[0].simulated
    except gpustream.NoDriverError:
        return False


@pytest.fixture(scope="session", autouse=True)
def _one_context_for_all_tests(request):
    """Making a context on a GPU takes about a second."""
    on_gpu = any(item.get_closest_marker("hardware") for item in request.session.items)
    return Machine().driver.open_gpu(0) if on_gpu and has_gpu() else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("hardware") and not has_gpu():
        pytest.skip("needs a GPU")


def pytest_generate_tests(metafunc):
    if "simulate" in metafunc.fixturenames:
        on_gpu = [pytest.param(None, id="gpu", marks=pytest.mark.hardware)] if has_gpu() else []
        metafunc.parametrize("simulate", [pytest.param("h100-80gb", id="simulator"), *on_gpu])


@contextlib.contextmanager
def _opener(simulate):
    """Opens Runtimes, closes them afterwards, and fails a test that misused the simulator."""
    opened = []

    def open_runtime(config=None, **options):
        try:
            opened.append(gpustream.Runtime(config, **{"simulate": simulate, **options}))
        except gpustream.DriverError as error:
            on_a_gpu = options.get("simulate", simulate) is None
            if on_a_gpu and "SM partitions need a driver" in str(error):
                pytest.skip("partitions need CUDA 12.5")
            raise
        return opened[-1]

    yield open_runtime
    simulators = {runtime.simulator for runtime in opened} - {None}
    for simulator in simulators:
        simulator.cancel_failures()
        simulator.clear_sticky_error()
    while opened:
        opened.pop().close()
    gc.collect(1)
    assert [text for simulator in simulators for text in simulator.take_violations()] == []


@pytest.fixture
def open_runtime(simulate):
    """`Runtime(...)` on the simulator, and again on a real GPU where there is one."""
    with _opener(simulate) as opener:
        yield opener


@pytest.fixture
def open_simulated():
    """`Runtime(...)` on the simulator alone; pass `simulate=` for another host."""
    with _opener("h100-80gb") as opener:
        yield opener


@pytest.fixture
def runtime(open_runtime):
    """Devices "serve" (64 MiB, most urgent) and "batch" (128 MiB), on both drivers."""
    return open_runtime(two_slices())


@pytest.fixture
def sim_runtime(open_simulated):
    """The same, on the simulator alone."""
    return open_simulated(two_slices())
