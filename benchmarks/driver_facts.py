"""Records what the driver's documentation leaves open and gpustream assumes.

    python benchmarks/driver_facts.py

With GPUSTREAM_SIMULATE it prints the simulator's answers, to compare with a card's.
"""

from __future__ import annotations

import ctypes
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_size_t, c_uint64

import gpustream
from gpustream import Runtime, Slice
from gpustream.runtime.core import core
from gpustream.runtime.device import resources_of
from gpustream.runtime.live import read_sm_ids
from gpustream.runtime.machine import Machine

MIB = 1 << 20
BUSY_US = 300_000
# CUmemAllocationProp: pinned, no export, on device 0. CUmemAccessDesc: device 0, read and write.
PROPERTIES = (c_int * 8)(1, 0, 1, 0)
ACCESS = (c_int * 3)(1, 0, 3)
RESOURCE_INTS = 36  # CUdevResource, whose SM fields begin at the 24th


class RawDriver:
    """The driver's functions at the ABI of CUDA 12.0, with the primary context current."""

    def __init__(self, runtime: Runtime) -> None:
        path = runtime.simulator.library_path if runtime.simulator else "libcuda.so.1"
        self._look_up = ctypes.CDLL(path).cuGetProcAddress_v2
        self.call("CtxSetCurrent", self.make("DevicePrimaryCtxRetain", 0))

    def close(self) -> None:
        self.call("CtxSetCurrent", 0)
        self.call("DevicePrimaryCtxRelease", 0)

    def call(self, name: str, *arguments: object, version: int = 12000) -> float:
        """Returns the microseconds that it took."""
        address = ctypes.c_void_p()
        self._look_up(f"cu{name}".encode(), byref(address), version, c_uint64(1), None)
        if address.value is None:
            raise RuntimeError(f"this driver has no cu{name}")
        function = ctypes.CFUNCTYPE(c_int)(address.value)
        words = [c_uint64(each) if isinstance(each, int) else each for each in arguments]
        start = time.perf_counter()
        if code := function(*words):
            raise RuntimeError(f"cu{name} returned {code}")
        return (time.perf_counter() - start) * 1e6

    def make(self, name: str, *arguments: object) -> int:
        result = c_size_t()
        self.call(name, byref(result), *arguments)
        return result.value

    def map_and_unmap(self, nbytes: int) -> dict[str, float]:
        base, handle = self.make("MemAddressReserve", nbytes, 0, 0, 0), c_uint64()
        times = {"create": self.call("MemCreate", byref(handle), nbytes, PROPERTIES, 0)}
        times["map"] = self.call("MemMap", base, nbytes, 0, handle, 0)
        times["set access"] = self.call("MemSetAccess", base, nbytes, ACCESS, 1)
        times["unmap"] = self.call("MemUnmap", base, nbytes)
        times["release"] = self.call("MemRelease", handle)
        self.call("MemAddressFree", base, nbytes)
        return times


def card() -> Iterator[str]:
    before = gpustream.list_gpus()[0]
    yield f"{before.name}{' (simulated)' * before.simulated}, CUDA {Machine().driver.version}"
    how = "an estimate" if before.free_is_estimate else "from NVML"
    yield f"total {before.total_bytes}; free before a context {before.free_bytes} ({how})"
    with Runtime() as runtime:
        held = resources_of(runtime[0])
        yield f"free with a context {held.context.read_free_bytes()}"
        yield f"priority range {held.context.priority_range}"
        memory = held.memory
        yield f"granularity {memory.granularity_bytes}; virtual memory {memory.uses_virtual_memory}"


def smallest_groups() -> Iterator[str]:
    gpu = Machine().driver.open_gpu(0)
    for count in range(gpu.sm_count // 8, 0, -1):
        try:
            sizes = [partition.sm_count for partition in gpu.partition([8] * count + [0])]
        except gpustream.ConfigError:
            continue
        yield f"the most partitions of 8 SMs, and the rest: {sizes}"
        return


def remainder() -> Iterator[str]:
    with Runtime() as runtime:
        driver = RawDriver(runtime)
        whole, count = (c_int * RESOURCE_INTS)(), c_int(1)
        pair = (c_int * RESOURCE_INTS * 2)()
        driver.call("DeviceGetDevResource", 0, whole, 1, version=12040)
        driver.call(
            "DevSmResourceSplitByCount", pair[0], byref(count), whole, pair[1], 0, 8, version=12040
        )
        yield f"SMs, least and alignment of a group and its remainder: {[r[24:27] for r in pair]}"
        try:
            driver.call("DevResourceGenerateDesc", byref(c_uint64()), pair, 2, version=12040)
            yield "they can share a partition"
        except RuntimeError as error:
            yield f"they cannot share a partition: {error}"
        driver.close()


def partitions() -> Iterator[str]:
    with Runtime([Slice("64MiB", sms=32), Slice("64MiB")]) as runtime:
        for device in runtime:
            ids = read_sm_ids(device, core.load_kernels(resources_of(device).context))
            yield f"{device.name} was granted {device.sm_count} SMs and ran on {sorted(ids)}"
        driver = RawDriver(runtime)
        event = driver.make("EventCreate", 0)
        try:
            driver.call("EventRecord", event, runtime[0].stream.handle)
            yield "a primary context's event can be recorded on a green stream"
        except RuntimeError as error:
            yield f"a primary context's event on a green stream: {error}"
        driver.call("EventDestroy", event)
        driver.close()


def mapping_times() -> Iterator[str]:
    with Runtime() as runtime:
        device, driver = runtime[0], RawDriver(runtime)
        for nbytes in (2 * MIB, 64 * MIB, 1024 * MIB):
            rounds = [driver.map_and_unmap(nbytes) for _ in range(21)]
            medians = {
                call: round(statistics.median(r[call] for r in rounds)) for call in rounds[0]
            }
            yield f"median microseconds for {nbytes // MIB} MiB: {medians}"
        kernels = core.load_kernels(resources_of(device).context)
        kernels.spin(device.stream, 1)
        device.synchronize()
        kernels.spin(device.stream, BUSY_US)
        times = {call: round(us) for call, us in driver.map_and_unmap(2 * MIB).items()}
        yield f"the same beside a kernel of {BUSY_US} us, which a blocking call would show: {times}"
        device.synchronize()
        driver.close()


def record(facts: Callable[[], Iterator[str]]) -> bool:
    try:
        for fact in facts():
            print(fact, flush=True)
    except (gpustream.Error, RuntimeError):
        traceback.print_exc()
        return False
    return True


if __name__ == "__main__":
    topics = (card, smallest_groups, remainder, partitions, mapping_times)
    recorded = [record(facts) for facts in topics]
    sys.exit(not all(recorded))
