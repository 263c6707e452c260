"""When the fallback makes, shares and destroys its pools. PyTorch aborts if that goes wrong."""

import weakref

import pytest

from gpustream.interop.torch.pools import Pools
from gpustream.runtime.device import resources_of


class Pool:
    pass


def test_a_pool_has_one_borrower_at_a_time_and_is_used_again(lending):
    pools, (serve, batch) = Pools(), (resources_of(device).lender for device in lending)
    with pools._borrow(serve, Pool) as first, pools._borrow(serve, Pool) as second:
        assert first is not second
    with pools._borrow(serve, Pool) as again, pools._borrow(batch, Pool) as another:
        assert again in (first, second)
        assert another not in (first, second)


@pytest.mark.parametrize("fails", [False, True])
def test_a_closed_devices_pools_go_once_no_pool_is_in_use(lending, sim_runtime, fails):
    pools = Pools()
    with pools._borrow(resources_of(lending["serve"]).lender, Pool) as pool:
        alive = weakref.ref(pool)
    del pool
    try:
        with pools._borrow(resources_of(sim_runtime["serve"]).lender, Pool):
            lending.close()
            assert alive() is not None
            if fails:
                raise KeyError
    except KeyError:
        pass
    assert alive() is None


def test_close_destroys_the_pools_at_once_when_none_is_in_use(lending):
    pools = Pools()
    with pools._borrow(resources_of(lending["serve"]).lender, Pool) as pool:
        alive = weakref.ref(pool)
    del pool
    assert alive() is not None
    lending.close()
    assert alive() is None
