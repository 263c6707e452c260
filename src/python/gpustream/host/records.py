"""What a tenant's file holds: a record that the tenant writes, and a request that `limit` writes.

Each is one line of JSON, padded to a fixed size, so that rewriting it needs no room on the disk.
Every later format keeps the keys of version 1, since releases share a ledger.
"""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, TypeVar

from gpustream._util.sizes import MAX_SIZE_BYTES

FORMAT_VERSION = 1
RECORD_BYTES = 15 * 1024
REQUEST_BYTES = 1024

_MAX_TEXT_CHARACTERS = 1000
_TYPES = {"str": str, "int": int, "bool": bool}
_Flat = TypeVar("_Flat", "Holding", "Record", "Request")


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What a tenant measures on one GPU. The first release wrote only the first two fields."""

    used_bytes: int = 0
    #: What it has taken from the driver: `used_bytes`, and its caches.
    reserved_bytes: int = 0
    #: A job's `--memory` and `--reserve`. A cap of 0 means that its limit is both.
    cap_bytes: int = 0
    reserve_bytes: int = 0
    #: How many of its processes have a context.
    processes: int = 1
    peak_bytes: int = 0
    paused_ms: int = 0
    swapped_bytes: int = 0
    swap_outs: int = 0


@dataclass(frozen=True)
class Holding(Usage):
    """A tenant's part of one GPU."""

    #: The card's UUID: ordinals differ from one process to the next.
    gpu: str
    total_bytes: int
    context_bytes: int
    #: What no other tenant may take, beside one context.
    limit_bytes: int
    simulated: bool

    @property
    def promised_bytes(self) -> int:
        return self.limit_bytes + self.context_bytes


@dataclass(frozen=True)
class Record:
    id: str
    name: str
    pid: int
    priority: str
    #: The token of the last request that it dealt with, and why it refused, if it did.
    answered: str = ""
    refusal: str = ""
    holdings: tuple[Holding, ...] = ()
    #: The processes that use a GPU.
    pids: tuple[int, ...] = ()
    #: When it began to wait for room, by the wall clock, or 0 if it is not waiting.
    queued_ms: int = 0

    def encode(self) -> bytes:
        brief = dataclasses.replace(self, refusal=self.refusal[:_MAX_TEXT_CHARACTERS])
        return _encode(brief, RECORD_BYTES)

    @classmethod
    def decode(cls, data: bytes) -> Record:
        """Raises ValueError unless `data` is a whole record."""
        fields = _decode(data)
        if not isinstance(holdings := fields.get("holdings"), list):
            raise ValueError("it lists no holdings")
        pids = fields.get("pids", [fields.get("pid")])
        if not isinstance(pids, list) or any(type(pid) is not int for pid in pids):
            raise ValueError("its pids are not a list of numbers")
        built = tuple(_build(Holding, each) for each in holdings)
        return _build(cls, fields, holdings=built, pids=tuple(pids))


@dataclass(frozen=True)
class Request:
    """For a new limit. It counts only while its writer holds the file's request lock."""

    token: str
    size: str

    def encode(self) -> bytes:
        return _encode(self, REQUEST_BYTES)

    @classmethod
    def decode(cls, data: bytes) -> Request:
        return _build(cls, _decode(data))


def _encode(value: Record | Request, size: int) -> bytes:
    fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(value)}
    return json.dumps(fields, separators=(",", ":")).encode().ljust(size - 1) + b"\n"


def _decode(data: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(data)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(fields, dict) or type(fields.get("format_version")) is not int:
        raise ValueError("it has no format_version")
    return fields


def _build(kind: type[_Flat], fields: Any, **nested: Any) -> _Flat:
    values = dict(nested)
    for field in dataclasses.fields(kind):
        if field.name in nested:
            continue
        value: Any = fields.get(field.name, field.default) if isinstance(fields, dict) else None
        if type(value) is not _TYPES[str(field.type)]:
            raise ValueError(f"{field.name} is missing, or is not of type {field.type}")
        if type(value) is int and not 0 <= value <= MAX_SIZE_BYTES:
            raise ValueError(f"{field.name} is out of range")
        values[field.name] = value[:_MAX_TEXT_CHARACTERS] if type(value) is str else value
    return kind(**values)
