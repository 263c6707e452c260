import re
import sys

import pytest

import gpustream
from gpustream import Slice
from support import MIB, fresh_host

prometheus_client = pytest.importorskip("prometheus_client")


def registry_of(runtime):
    registry = prometheus_client.CollectorRegistry()
    registry.register(gpustream.metrics.Collector(runtime))
    return registry


def scrape(registry):
    from prometheus_client.parser import text_string_to_metric_families

    families = text_string_to_metric_families(prometheus_client.generate_latest(registry).decode())
    return {
        (sample.name, sample.labels.get("device"), sample.labels["gpu"]): sample.value
        for family in families
        for sample in family.samples
    }


def test_a_scrape_has_each_devices_figures(runtime):
    serve, batch = runtime
    registry = registry_of(runtime)
    runtime.set_memory_limits({batch: "32MiB"})
    live = [batch.allocate(2 * MIB) for _ in range(16)]
    del live[::2]
    live.append(batch.allocate(8 * MIB))  # which fits no gap
    with pytest.raises(gpustream.OutOfMemoryError):
        batch.allocate(10 * MIB)
    with serve.urgent():
        waited_s = batch.pace(max_wait_s=0.01) + batch.pace(max_wait_s=0.01)

    samples = scrape(registry)
    assert batch.memory_stats()["remaps"] > 0
    assert {name: value for (name, device, _), value in samples.items() if device == "batch"} == {
        "gpustream_memory_limit_bytes": 32 * MIB,
        "gpustream_memory_in_use_bytes": 24 * MIB,
        "gpustream_memory_peak_in_use_bytes": 32 * MIB,
        "gpustream_memory_reserved_bytes": 32 * MIB,
        "gpustream_allocation_refusals_total": 1,
        "gpustream_page_moves_total": batch.memory_stats()["remaps"],
        "gpustream_memory_swapped_bytes": 0,
        "gpustream_swap_outs_total": 0,
        "gpustream_pacing_seconds_total": pytest.approx(waited_s),
    }
    assert samples["gpustream_allocation_refusals_total", "serve", "0"] == 0


def test_a_scrape_shows_what_has_left_the_card(open_simulated, no_libraries):
    runtime = open_simulated([Slice("64MiB", grow=True, name="chat")])
    with runtime[0].use(swappable=True):
        weights = runtime[0].allocate(3 * MIB)
    runtime[0].sleep()
    samples = scrape(registry_of(runtime))
    assert samples["gpustream_memory_swapped_bytes", "chat", "0"] == weights.nbytes
    assert samples["gpustream_swap_outs_total", "chat", "0"] == 1


def test_the_names_follow_prometheuss_rules(sim_runtime):
    text = prometheus_client.generate_latest(registry_of(sim_runtime)).decode()
    types = re.findall(r"# TYPE (\S+) (\S+)", text)
    assert len(types) == 10
    for name, kind in types:
        ending = {"counter": "total", "gauge": "bytes"}[kind]
        assert re.fullmatch(f"gpustream_[a-z_]+_{ending}", name)


def test_a_scrape_makes_no_driver_call_even_after_a_fault(open_simulated):
    runtime = open_simulated([Slice("8MiB", name='a "b"\\'), Slice("8MiB")], simulate=fresh_host())
    registry, simulator = registry_of(runtime), runtime.simulator
    simulator.raise_sticky_error()
    calls = simulator.call_counts()
    assert {device for _, device, _ in scrape(registry)} == {'a "b"\\', "/device:GPU:1", None}
    assert simulator.call_counts() == calls


def test_a_closed_runtime_has_no_samples(sim_runtime):
    registry = registry_of(sim_runtime)
    sim_runtime.close()
    assert scrape(registry) == {}


def test_a_registry_refuses_a_second_collector(sim_runtime):
    with pytest.raises(ValueError, match="Duplicate"):
        registry_of(sim_runtime).register(gpustream.metrics.Collector(sim_runtime))


def test_mistakes_are_named(sim_runtime, monkeypatch):
    with pytest.raises(TypeError, match="takes a Runtime, not VirtualDevice"):
        gpustream.metrics.Collector(sim_runtime["serve"])
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(ImportError, match=r"gpustream\[metrics\]"):
        gpustream.metrics.Collector(sim_runtime)
