import pytest

from gpustream.host import budget, membership
from gpustream.host.terms import Terms


@pytest.mark.parametrize(
    "make",
    [
        lambda: membership.Membership("job", None),
        lambda: budget.Budget(Terms("job", "low", "1GiB")),
    ],
)
def test_a_tenants_thread_may_measure_its_owner_as_soon_as_it_starts(monkeypatch, make):
    measured = []
    for module in (budget, membership):
        monkeypatch.setattr(module, "Tenant", lambda *given: measured.append(given[-1].measure()))
    make()
    assert measured == [{}]
