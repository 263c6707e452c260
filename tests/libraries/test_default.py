"""Memory on threads and streams that are nobody's: `use(default=True)`, and the warning without."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpustream import ConflictError
from libraries.arrays import bytes_in, filled
from support import busy

OLD, NEW = 1, 2


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def on_a_side_stream(library, mib):
    with library.on_its_own_stream():
        return library.empty(mib)


def escapes(caplog):
    return [
        each.getMessage() for each in caplog.records if "outside every cap" in each.getMessage()
    ]


def test_the_default_pays_for_any_thread_and_stream_while_its_block_is_open(
    library, gpu, charged, caplog
):
    serve, batch = gpu.devices
    with serve.use(library.name, default=True):
        kept = [in_a_thread(library.empty, 100), in_a_thread(on_a_side_stream, library, 40)]
        kept.append(on_a_side_stream(library, 20))
        kept.append(in_a_thread(batch.use(library.name)(library.empty), 30))
        assert charged() == [160, 30]
        with pytest.raises(library.out_of_memory, match=r"\(serve\) cannot allocate"):
            in_a_thread(library.empty, 400)
    kept += [library.empty(600), in_a_thread(library.empty, 10)]
    assert (charged(), escapes(caplog)) == ([160, 30], [])


def test_a_default_block_nests_in_another(library, gpu, charged):
    serve, batch = gpu.devices
    with batch.use(library.name):
        with serve.use(library.name, default=True), serve.use(library.name, default=True):
            kept = [in_a_thread(library.empty, 20)]
        kept.append(in_a_thread(library.empty, 10))
    assert charged() == [20, 0]


def test_a_second_default_is_refused_and_changes_nothing(library, gpu, charged):
    serve, batch = gpu.devices
    second = batch.use(library.name, default=True)(library.empty)
    with serve.use(library.name, default=True) as stream:
        for attempt in (second, lambda mib: in_a_thread(second, mib)):
            with pytest.raises(ConflictError, match="serve is inside use"):
                attempt(1)
        kept = [in_a_thread(library.empty, 20)]
        assert library.current_handle() == stream.handle
    kept.append(second(30))
    assert charged() == [20, 30]


@pytest.mark.parametrize("default", [True, False])
def test_on_exit_the_device_waits_for_the_default_stream(library, gpu, default):
    serve, batch = gpu.devices
    x, new, seen = (filled(library, byte) for byte in (OLD, NEW, 0))
    with busy(gpu, batch.stream):
        with batch.use(library.name, join=True):  # the default stream is now busy too
            pass
        with serve.use(library.name, default=default):
            in_a_thread(library.copy, x, new)
        with serve.use(library.name):
            library.copy(seen, x)
    serve.synchronize()
    assert bytes_in(library, seen) == {NEW if default else OLD}


def test_what_another_thread_loaded_is_not_reused_under_the_devices_work(library, gpu):
    serve = gpu["serve"]
    seen, new = filled(library, 0), filled(library, NEW)
    with serve.use(library.name, default=True):
        x = in_a_thread(filled, library, OLD)
        with busy(gpu, serve.stream):
            library.copy(seen, x)
            del x
            successors = [in_a_thread(library.empty, 1) for _ in range(4)]
            for each in successors:
                in_a_thread(library.copy, each, new)
    assert bytes_in(library, seen) == {OLD}


def test_more_than_64_mib_outside_the_caps_logs_one_warning(library, gpu, caplog):
    kept = [library.empty(100)]  # no block is open
    with gpu["serve"].use(library.name):
        kept.append(in_a_thread(library.empty, 64))
    assert escapes(caplog) == []
    for _ in range(2):
        with gpu["serve"].use(library.name):
            kept.append(in_a_thread(library.empty, 70))
    (message,) = escapes(caplog)
    assert message.startswith("134.00 MiB" if library.name == "torch" else "70.00 MiB")
    assert "use(default=True)" in message


def test_a_library_that_is_imported_inside_a_block_is_named(cupy, gpu, caplog, monkeypatch):
    monkeypatch.delitem(sys.modules, "cupy")
    with gpu["serve"].use():
        pass
    assert caplog.messages == []
    with gpu["serve"].use():
        sys.modules["cupy"] = cupy
    (message,) = caplog.messages
    assert message.startswith("cupy was imported while a use() block")
