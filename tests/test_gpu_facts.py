"""The probes that wait for a GPU can give either answer, and prove what they claim."""

import importlib
import os
import subprocess
import sys

import pytest

from support import ROOT


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def facts(benchmarks, monkeypatch, open_simulated):
    module = benchmarks("driver_facts")
    monkeypatch.setattr(module, "Runtime", open_simulated)  # which fails a test that misuses it
    return module


def waited(lines):
    return ["WAITED" in line for line in lines if " took " in line]


def test_the_aliasing_probe_unmaps_under_queued_work(facts):
    assert list(facts.aliased_pages())[-1].endswith("survives the old one's unmap: True")


def test_the_aliasing_probe_fails_if_the_stream_was_idle(facts, monkeypatch, open_simulated):
    runtime, call = open_simulated(), facts.RawDriver.call

    def call_when_idle(driver, name, *arguments):
        runtime.simulator.drain()
        return call(driver, name, *arguments)

    monkeypatch.setattr(facts, "Runtime", lambda: runtime)
    monkeypatch.setattr(facts.RawDriver, "call", call_when_idle)
    with pytest.raises(RuntimeError, match="the stream was idle"):
        list(facts.aliased_pages())


def test_only_the_control_waits_on_the_simulator(facts):
    assert waited(facts.first_launch()) == [False, False, False, True]
    lines = list(facts.many_streams())
    assert waited(lines) == [False] * 10
    assert sum(line.startswith("stream 9 ") for line in lines) == 2


def test_a_launch_that_waits_for_its_context_is_seen(facts, sim_runtime):
    serve, batch = sim_runtime.devices
    with facts.RawDriver(sim_runtime) as driver:
        answer = facts.beside_busy_streams(
            sim_runtime, [batch.stream], serve.stream, lambda: driver.call("CtxSynchronize")
        )
    assert "WAITED" in answer


def test_no_probe_misuses_the_driver():
    command = [sys.executable, "-W", "error", ROOT / "benchmarks/driver_facts.py"]
    env = os.environ | {"GPUSTREAM_SIMULATE": "h100-80gb"}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("granted", "taken_mib", "fault"),
    [
        (15, 2100, None),
        (1000, 2100, "its arrays passed the cap"),
        (15, 60_000, "it took more of the card than the cap allows"),
        (0, 2100, "it was refused under half of the cap"),
    ],
)
def test_jax_is_held_to_its_cap_from_both_sides(benchmarks, granted, taken_mib, fault):
    probe, left = benchmarks("library_caps"), list(range(granted))

    def make_array():
        if not left:
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return left.pop()

    arrays = probe.fill(make_array)
    assert len(arrays) == min(granted, 32)
    assert probe.judge(len(arrays) * probe.ARRAY_MIB, taken_mib) == fault


def test_another_error_of_jaxs_is_not_taken_for_the_cap(benchmarks):
    with pytest.raises(ValueError, match="invalid literal"):
        benchmarks("library_caps").fill(lambda: int("x"))
