"""Asking a running tenant for a new limit, through its own file."""

from __future__ import annotations

import contextlib
import os
import time

from gpustream._util.wording import did_you_mean, excerpt, quote, visible
from gpustream.errors import ConfigError, InputError
from gpustream.host import ledger as ledgers
from gpustream.host.ledger import LIFE_BYTE, REQUEST_BYTE, Ledger, is_locked, read_record, try_lock
from gpustream.host.records import RECORD_BYTES, REQUEST_BYTES, Record, Request
from gpustream.host.terms import check_size

TIMEOUT_S = 2.0
_POLL_S = 0.01


def change_limit(name_or_id: str, size: str) -> Record:
    """The tenant, once the limit holds. Raises ConfigError if it does not, with the reason."""
    check_size(size)
    with ledgers.visiting() as ledger:
        record = _find(name_or_id, ledger.read().records if ledger else [])
        assert ledger is not None
        title = f"{excerpt(record.name)} (id {record.id}, pid {record.pid})"
        if record.queued_ms:
            raise ConfigError(f"{title} is still waiting for room: end it, and ask anew")
        try:
            answer = _ask(ledger, record.id, Request(os.urandom(8).hex(), size.strip()))
        except PermissionError:
            raise ConfigError(f"{title} is another user's, who alone may change it") from None
        except OSError as error:
            raise ConfigError(f"{title} keeps its limit: {error.strerror}") from None
    if answer.refusal:
        raise ConfigError(f"{title} keeps its limit: {visible(answer.refusal)}")
    return answer


def _find(key: str, records: list[Record]) -> Record:
    found = [each for each in records if each.id == key]
    found = found or [each for each in records if each.name == key]
    if not found:
        hint = did_you_mean(key, (each.name for each in records))
        raise InputError(
            f"no tenant has the name or id {quote(key)}{hint}. A program is listed from its first "
            "allocation: see `gpustream top`."
        )
    if len(found) > 1:
        ids = ", ".join(f"{each.id} (pid {each.pid})" for each in found)
        raise InputError(f"{len(found)} tenants are named {quote(key)}. Give an id: {ids}")
    return found[0]


def _ask(ledger: Ledger, tenant_id: str, request: Request) -> Record:
    """The file's mode is what lets only its owner ask."""
    deadline, asked = time.monotonic() + TIMEOUT_S, False
    with contextlib.closing(ledger.open(tenant_id, os.O_RDWR)) as opened:
        file = opened.fileno()
        while time.monotonic() < deadline:
            if not is_locked(file, LIFE_BYTE):
                raise OSError(0, "it has ended")
            if asked or (asked := try_lock(file, REQUEST_BYTE)):
                if os.pread(file, REQUEST_BYTES, RECORD_BYTES) != request.encode():
                    os.pwrite(file, request.encode(), RECORD_BYTES)
                if (record := read_record(file)) and record.answered == request.token:
                    return record
            time.sleep(_POLL_S)
        if not asked:
            raise OSError(0, "another `gpustream limit` is waiting for it")
        os.pwrite(file, bytes(REQUEST_BYTES), RECORD_BYTES)
    raise ConfigError(
        f"tenant {tenant_id} did not answer within {TIMEOUT_S:g} s, and the request is withdrawn. "
        "A Runtime may be stopped, or in a call that keeps Python's lock, and a job's keeper may "
        "have been killed. The limit may still change only if it is waiting to free memory."
    )
