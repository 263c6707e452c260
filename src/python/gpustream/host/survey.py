"""Who holds what on this host. It reads the ledger and NVML, and never starts CUDA."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from gpustream.host import ledger as ledgers
from gpustream.host.ledger import Listing
from gpustream.host.ledger_path import ledger_path
from gpustream.host.records import Record


def survey() -> dict[str, Any]:
    """`top --json`, but for its format_version. `outside` is None where NVML cannot tell."""
    with ledgers.visiting() as ledger:
        records, unreadable = ledger.read() if ledger else Listing([], [])
    records.sort(key=lambda each: (each.queued_ms, each.name, each.pid))
    tenants: list[dict[str, Any]] = []
    waiting: list[dict[str, Any]] = []
    gpus: dict[str, dict[str, Any]] = {}
    for record in records:
        (waiting if record.queued_ms else tenants).extend(describe_tenant(record))
        for holding in record.holdings:
            card = gpus.setdefault(holding.gpu, _card(holding.gpu, holding.total_bytes))
            card["promised_bytes"] += holding.promised_bytes
            card["simulated"] = holding.simulated
    outside = None
    with contextlib.suppress(_NoNvmlError):
        outside = _leave_outsiders(_read_nvml(gpus), tenants)
    return {
        "ledger": ledger_path(),
        "tenants": tenants,
        "waiting": waiting,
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
            "pids": list(record.pids),
            "gpu": holding.gpu,
            "limit_bytes": holding.cap_bytes or holding.limit_bytes,
            "reserve_bytes": holding.reserve_bytes if holding.cap_bytes else holding.limit_bytes,
            "used_bytes": holding.used_bytes,
            "reserved_bytes": holding.reserved_bytes,
            "peak_bytes": max(holding.peak_bytes, holding.reserved_bytes),
            "uncounted_bytes": None,
            "swapped_bytes": holding.swapped_bytes,
            "swap_outs": holding.swap_outs,
            "priority": record.priority,
            "paused_s": holding.paused_ms / 1000,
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


def _leave_outsiders(processes: list[dict[str, Any]], tenants: list[Any]) -> list[dict[str, Any]]:
    """Sets what each tenant holds beyond its count, and returns the processes of no tenant."""
    for tenant in tenants:
        own = [p for p in processes if p["gpu"] == tenant["gpu"] and p["pid"] in tenant["pids"]]
        processes = [each for each in processes if each not in own]
        if held_bytes := sum(each["used_bytes"] or 0 for each in own):
            tenant["uncounted_bytes"] = max(0, held_bytes - tenant["reserved_bytes"])
    return processes


def _read_nvml(gpus: dict[str, Any]) -> list[dict[str, Any]]:
    """Adds to `gpus`, and returns the processes on them."""
    try:
        import pynvml
    except ImportError:
        raise _NoNvmlError from None
    processes = []
    try:
        pynvml.nvmlInit()
        try:
            for handle in _cuda_devices(pynvml):
                uuid = pynvml.nvmlDeviceGetUUID(handle).replace("MIG-", "GPU-")
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                card = gpus.setdefault(uuid, _card(uuid, memory.total))
                card.update(name=pynvml.nvmlDeviceGetName(handle), used_bytes=memory.used)
                processes += [
                    {"gpu": uuid, "pid": process.pid, "used_bytes": process.usedGpuMemory}
                    for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
                ]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        raise _NoNvmlError from None
    return processes


def _cuda_devices(pynvml: Any) -> Iterator[Any]:
    """Each card, or its MIG instances if it has any."""
    for index in range(pynvml.nvmlDeviceGetCount()):
        card, instances = pynvml.nvmlDeviceGetHandleByIndex(index), []
        with contextlib.suppress(pynvml.NVMLError):
            for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
                with contextlib.suppress(pynvml.NVMLError):  # an empty slot
                    instances.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot))
        yield from instances or [card]
