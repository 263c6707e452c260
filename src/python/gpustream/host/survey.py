"""Who holds what on this host. It reads the ledger and NVML, and never starts CUDA."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from gpustream.host import ledger as ledgers
from gpustream.host.ledger import Listing
from gpustream.host.records import Record


def survey() -> dict[str, Any]:
    """`top --json`, but for its format_version. `outside` is None where NVML cannot tell."""
    with ledgers.visiting() as ledger:
        records, unreadable = ledger.read() if ledger else Listing([], [])
    tenants: list[dict[str, Any]] = []
    gpus: dict[str, dict[str, Any]] = {}
    for record in sorted(records, key=lambda each: (each.name, each.pid)):
        tenants += describe_tenant(record)
        for holding in record.holdings:
            card = gpus.setdefault(holding.gpu, _card(holding.gpu, holding.total_bytes))
            card["promised_bytes"] += holding.promised_bytes
            card["simulated"] = holding.simulated
    outside = None
    with contextlib.suppress(_NoNvmlError):
        listed = {(tenant["gpu"], tenant["pid"]) for tenant in tenants}
        outside = _read_nvml(gpus, listed)
    return {
        "ledger": ledgers.ledger_path(),
        "tenants": tenants,
        "gpus": list(gpus.values()),
        "outside": outside,
        "unreadable": unreadable,
    }


def describe_tenant(record: Record) -> list[dict[str, Any]]:
    """One entry for each of its GPUs."""
    return [
        {
            "id": record.id,
            "name": record.name,
            "pid": record.pid,
            "gpu": holding.gpu,
            "limit_bytes": holding.limit_bytes,
            "used_bytes": holding.used_bytes,
            "reserved_bytes": holding.reserved_bytes,
            "priority": record.priority,
        }
        for holding in record.holdings
    ]


class _NoNvmlError(Exception):
    pass


def _card(uuid: str, total_bytes: int) -> dict[str, Any]:
    return {
        "gpu": uuid,
        "name": None,
        "total_bytes": total_bytes,
        "promised_bytes": 0,
        "used_bytes": None,
        "simulated": False,
    }


def _read_nvml(gpus: dict[str, Any], listed: set[tuple[Any, Any]]) -> list[dict[str, Any]]:
    """Adds to `gpus`, and returns the processes that are not among those `listed`."""
    try:
        import pynvml
    except ImportError:
        raise _NoNvmlError from None
    outside = []
    try:
        pynvml.nvmlInit()
        try:
            for handle in _cuda_devices(pynvml):
                uuid = pynvml.nvmlDeviceGetUUID(handle).replace("MIG-", "GPU-")
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                card = gpus.setdefault(uuid, _card(uuid, memory.total))
                card.update(name=pynvml.nvmlDeviceGetName(handle), used_bytes=memory.used)
                outside += [
                    {"gpu": uuid, "pid": process.pid, "used_bytes": process.usedGpuMemory}
                    for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
                    if (uuid, process.pid) not in listed
                ]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        raise _NoNvmlError from None
    return outside


def _cuda_devices(pynvml: Any) -> Iterator[Any]:
    """Each card, or its MIG instances if it has any."""
    for index in range(pynvml.nvmlDeviceGetCount()):
        card, instances = pynvml.nvmlDeviceGetHandleByIndex(index), []
        with contextlib.suppress(pynvml.NVMLError):
            for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
                with contextlib.suppress(pynvml.NVMLError):  # an empty slot
                    instances.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot))
        yield from instances or [card]
