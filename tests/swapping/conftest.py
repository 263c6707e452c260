import gc

import pytest

from gpustream import Slice
from support import MIB, fresh_host, leaks


@pytest.fixture(autouse=True)
def _bare_blocks(no_libraries):
    pass


@pytest.fixture
def card(open_simulated):
    """`card(room_mib, *priorities)` opens growing devices on a GPU that has only that much free."""
    opened = []

    def open_card(room_mib, *priorities, **options):
        slices = [
            Slice("256MiB", grow=True, priority=priority, name="abcdef"[index])
            for index, priority in enumerate(priorities)
        ]
        opened.append(runtime := open_simulated(slices, simulate=fresh_host(), **options))
        free_bytes = runtime.memory_stats()[0]["free_bytes"]
        runtime.simulator.set_foreign_bytes(free_bytes - room_mib * MIB)
        return runtime

    yield open_card
    while opened:
        simulator = opened[-1].simulator
        simulator.cancel_failures()
        opened.pop().close()
        gc.collect()
        assert not {"device_bytes", "pinned_bytes", "reservations"} & set(leaks(simulator))
