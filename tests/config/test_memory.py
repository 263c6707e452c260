"""Forms that need mending or telling apart stay within 10 times their size."""

import tracemalloc

import pytest

from gpustream import parse_config
from gpustream.config import ConfigProto

CONFIG = ConfigProto(device_filters=[f"/job:a/task:{number}" for number in range(3000)])
COMMENTED = "".join(f'"{each}", // a\n' for each in CONFIG.device_filters)
TEXTS = {
    "hex": CONFIG.SerializeToString().hex(" "),
    "json": f'{{"deviceFilters": [{COMMENTED}]}}',
}


@pytest.mark.parametrize("form", TEXTS)
def test_peak(form):
    data = TEXTS[form].encode()
    assert parse_config(data) == CONFIG  # and its modules are imported
    tracemalloc.start()
    try:
        parse_config(data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * len(data)
