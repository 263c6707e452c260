import pytest

from tenants import Tenants


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    """The folder that this test and its children use. It does not exist yet."""
    monkeypatch.setenv("GPUSTREAM_LEDGER", str(tmp_path / "ledger"))
    return tmp_path / "ledger"


@pytest.fixture
def tenants(ledger):
    with Tenants() as started:
        yield started


@pytest.fixture
def _time_for_a_busy_machine(monkeypatch):
    monkeypatch.setattr("gpustream.host.limit.TIMEOUT_S", 60)
