"""Swappable Buffers that stand for a model's weights."""

import random
import threading
import time
from concurrent.futures import Future

from support import MIB, contents


class Model:
    """Each MiB has a random stretch at its start, so a misplaced copy shows."""

    def __init__(self, device, *sizes_mib):
        self.device = device
        with device.use(swappable=True):
            self.weights = [device.allocate(int(size * MIB)) for size in sizes_mib]
            self.rewrite()

    def rewrite(self):
        self._seed = random.Random(self.weights[0].ptr + time.monotonic_ns()).random()
        for weight in self.weights:
            weight.copy_from(self._expected(weight))

    def check(self):
        with self.device.use():
            for weight in self.weights:
                assert contents(weight) == self._expected(weight), "wrong data"

    def _expected(self, weight):
        draw = random.Random(f"{self._seed} {weight.ptr}")
        data = bytearray(draw.randbytes(1) * weight.nbytes)
        for at in range(0, weight.nbytes - 64, MIB):
            data[at : at + 64] = draw.randbytes(64)
        return data


def swapped_mib(runtime):
    return [device.memory_stats()["swapped_bytes"] / MIB for device in runtime]


def in_thread(function, *arguments):
    """A future for a call in a bare thread."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class OpenBlock:
    """A block that another thread keeps open until `end()`."""

    def __init__(self, device):
        entered, self._ends = threading.Event(), threading.Event()

        def stay():
            with device.use():
                entered.set()
                self._ends.wait(60)

        self._done = in_thread(stay)
        assert entered.wait(60)

    def end(self):
        self._ends.set()
        self._done.result()


def is_waiting(future):
    time.sleep(0.15)
    return not future.done()
