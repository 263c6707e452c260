"""Runtime(tenant=...): who is let in, and what the ledger then says."""

import dataclasses
import gc
import json
import stat

import pytest

import gpustream
from gpustream import Runtime, Slice
from gpustream.host import ledger as ledgers
from gpustream.host.survey import survey
from support import MIB, fresh_host
from tenants import eventually, listed

GIB = 1024 * MIB
TOTAL, CONTEXT = 81079 * MIB, 520 * MIB


@pytest.fixture
def join(ledger, open_simulated):
    """Each tenant gets a driver of its own, as a process would, on what is the same card."""

    def open_tenant(name, *sizes, gpus="h100-80gb", **options):
        slices = [Slice(size, grow=True, **options) for size in sizes] or None
        return open_simulated(slices, simulate=fresh_host(gpus), tenant=name)

    return open_tenant


def test_any_other_runtime_writes_nothing(ledger, sim_runtime):
    sim_runtime.set_memory_limits({"serve": "32MiB"})
    assert survey()["tenants"] == []
    assert not ledger.exists()


def test_a_tenant_is_listed_until_it_closes(join, ledger):
    runtime = join("ranker", GIB, 2 * GIB, priority="high")
    held = runtime[1].allocate(10 * MIB)
    eventually(lambda: listed("used_bytes") == {"ranker": held.nbytes})
    (tenant,) = survey()["tenants"]
    assert (tenant["limit_bytes"], tenant["priority"]) == (3 * GIB, "high")
    assert tenant["gpu"] == runtime.plan.gpus[0].uuid
    assert stat.S_IMODE(ledger.stat().st_mode) == 0o700
    runtime.close()
    assert list(ledger.iterdir()) == []


@pytest.mark.parametrize(("priority", "word"), [(0, "normal"), ("low", "low"), (-1, "high")])
def test_the_priority_is_that_of_its_devices(join, priority, word):
    join("one", GIB, priority=priority)
    assert listed("priority") == {"one": word}


def test_limits_and_contexts_may_fill_the_card_to_the_byte(join):
    join("first", 40 * GIB)
    room = TOTAL - 40 * GIB - 2 * CONTEXT
    with pytest.raises(gpustream.OutOfMemoryError) as refusal:
        join("second", room + 1)
    holder = survey()["tenants"][0]
    assert f"first (id {holder['id']}, pid {holder['pid']}) has 40,960 MiB" in str(refusal.value)
    assert "room for 39,079 MiB" in str(refusal.value)
    join("second", room)
    assert survey()["gpus"][0]["promised_bytes"] == TOTAL


def test_a_refused_tenant_makes_no_context(join):
    join("first", 70 * GIB)
    host = fresh_host()
    with pytest.raises(gpustream.OutOfMemoryError):
        Runtime([Slice("20GiB")], simulate=host, tenant="second")
    assert "cuDevicePrimaryCtxRetain" not in host.call_counts()
    assert listed().keys() == {"first"}


def test_what_outsiders_hold_is_counted(join, open_simulated):
    join("first", 30 * GIB)
    (card,) = gpustream.list_gpus(simulate="h100-80gb")
    crowded = [dataclasses.replace(card, free_bytes=card.free_bytes - 30 * GIB)]
    with pytest.raises(gpustream.OutOfMemoryError, match="outside the ledger hold 30,200 MiB"):
        join("second", 30 * GIB, gpus=crowded)
    assert listed().keys() == {"first"}
    assert join("rest", gpus=crowded)[0].memory_limit_bytes == TOTAL - 60 * GIB - CONTEXT


def test_the_ledger_shows_swapping_and_caps_beyond_the_card_claim_the_card(join, cli):
    device = join("models", *[30 * GIB] * 5)[0]
    assert listed() == {"models": TOTAL - CONTEXT}
    with device.use(swappable=True):
        weights = device.allocate(4 * MIB)
    device.sleep()
    eventually(lambda: listed("swapped_bytes") == {"models": weights.nbytes})
    assert (listed("swap_outs"), "SWAPPED" in cli("top").stdout) == ({"models": 1}, True)


def test_each_card_is_counted_by_itself_and_a_tenant_gets_all_or_none(join):
    two = ["h100-80gb"] * 2
    join("first", 70 * GIB, gpu=1, gpus=two)
    with pytest.raises(gpustream.OutOfMemoryError, match="of GPU 1"):
        Runtime([Slice("20GiB"), Slice("20GiB", gpu=1)], simulate=fresh_host(two), tenant="both")
    join("second", 70 * GIB, gpus=two)
    assert listed().keys() == {"first", "second"}


def test_with_no_config_a_tenant_takes_what_is_left(join):
    join("first", 70 * GIB)
    assert join("rest")[0].memory_limit_bytes == TOTAL - 70 * GIB - 2 * CONTEXT
    with pytest.raises(gpustream.OutOfMemoryError, match="room for 0 MiB"):
        join("late")


def test_a_resize_is_admitted_like_a_tenant(join):
    first, second = join("first", 40 * GIB), join("second", GIB)
    with pytest.raises(gpustream.OutOfMemoryError, match="first"):
        second.set_memory_limits({0: 40 * GIB})
    assert second[0].memory_limit_bytes == GIB
    held = first[0].allocate(GIB)
    with pytest.raises(gpustream.ConfigError):
        first.set_memory_limits({0: held.nbytes // 2})
    assert listed() == {"first": 40 * GIB, "second": GIB}
    first.set_memory_limits({0: 2 * GIB})
    second.set_memory_limits({0: 40 * GIB})
    assert listed() == {"first": 2 * GIB, "second": 40 * GIB}


def test_a_runtime_that_fails_to_open_holds_nothing(ledger):
    host = fresh_host()
    host.fail("cuStreamCreateWithPriority")
    with pytest.raises(gpustream.DriverError):
        Runtime([Slice(GIB)], simulate=host, tenant="unlucky")
    with pytest.raises(gpustream.ConfigError):
        Runtime([Slice("100GiB")], simulate=host, tenant="greedy")
    assert listed() == {}


def test_a_tenant_lasts_as_long_as_its_devices(ledger):
    device = Runtime([Slice(GIB, grow=True)], simulate=fresh_host(), tenant="dropped")[0]
    gc.collect()
    assert listed() == {"dropped": device.memory_limit_bytes}
    del device
    gc.collect()
    assert listed() == {}


@pytest.mark.parametrize("name", ["", "x" * 101, 7, True])
def test_a_bad_name_is_refused(ledger, name):
    with pytest.raises(gpustream.InputError, match="1 to 100 characters"):
        Runtime(simulate="t4", tenant=name)


def test_the_default_folder_must_be_private(tmp_path, monkeypatch, caplog, open_simulated):
    folder = tmp_path / "default"
    monkeypatch.delenv("GPUSTREAM_LEDGER", raising=False)
    monkeypatch.setattr(ledgers, "default_path", lambda: str(folder))
    monkeypatch.setattr("gpustream.host.ledger_path.default_path", lambda: str(folder))
    folder.mkdir()
    folder.chmod(0o777)
    assert open_simulated([Slice("64MiB")], tenant="wary")[0].memory_limit_bytes == 64 * MIB
    assert "Another user owns it or can write to it" in caplog.text
    assert list(folder.iterdir()) == []


STORED = {
    "format_version": 1,
    "id": "0123abcd",
    "name": "stored",
    "pid": 4242,
    "priority": "low",
    "answered": "",
    "refusal": "",
    "holdings": [
        {
            "gpu": "GPU-73696d75-6c61-7465-6420-677075202000",
            "total_bytes": TOTAL,
            "context_bytes": CONTEXT,
            "limit_bytes": 70 * GIB,
            "used_bytes": 5,
            "reserved_bytes": 6,
            "simulated": True,
        }
    ],
}


@pytest.mark.parametrize("changes", [{}, {"format_version": 2, "new": [1]}])
def test_tenants_of_this_format_and_of_later_ones_are_counted(join, ledger, changes):
    ledger.mkdir()
    with (ledger / "0123abcd.tenant").open("w") as file:
        print(json.dumps(STORED | changes), file=file, flush=True)
        assert ledgers.try_lock(file.fileno(), ledgers.LIFE_BYTE)
        with pytest.raises(gpustream.OutOfMemoryError, match=r"stored \(id 0123abcd, pid 4242\)"):
            join("new", 20 * GIB)
    join("new", 20 * GIB)
    (path,) = ledger.iterdir()
    written = json.loads(path.read_text().splitlines()[0])
    assert written.keys() >= STORED.keys()
    assert written["holdings"][0].keys() >= STORED["holdings"][0].keys()
