"""A tenant's own file in the ledger, kept true whatever happens to the folder."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os

from gpustream.host.ledger import LIFE_BYTE, REQUEST_BYTE, Ledger, file_name, is_locked, try_lock
from gpustream.host.records import RECORD_BYTES, REQUEST_BYTES, Record, Request
from gpustream.runtime.core import core

_FILE_BYTES = RECORD_BYTES + REQUEST_BYTES
# Others must read it if the folder is shared. A private folder keeps them out by its own mode.
_MODE = 0o644
_ATTEMPTS = 20


class Entry:
    """There is no file until the first `write`. Its methods raise OSError."""

    def __init__(self) -> None:
        self.id = _new_id()
        self._file: core.UnsharedFile | None = None
        self._encoded: tuple[tuple[str, Record], bytes] | None = None

    def write(self, ledger: Ledger, record: Record) -> None:
        """Make the file say `record`, under this id. It is made again if it has gone."""
        if self._file is None or not self._is_listed(ledger):
            self._create(ledger, record)
            return
        file, data = self._file.fileno(), self._encode(record)
        if os.pread(file, RECORD_BYTES, 0) != data:
            _write_whole(file, data)
        found = os.fstat(file)
        if found.st_size != _FILE_BYTES:
            os.ftruncate(file, _FILE_BYTES)
        if found.st_mode & 0o777 != _MODE:
            os.fchmod(file, _MODE)

    def descriptors(self) -> list[int]:
        return [] if self._file is None else [self._file.fileno()]

    def read_request(self) -> Request | None:
        if self._file is None or not is_locked(self._file.fileno(), REQUEST_BYTE):
            return None
        try:
            return Request.decode(os.pread(self._file.fileno(), REQUEST_BYTES, RECORD_BYTES))
        except ValueError:
            return None

    def remove(self, ledger: Ledger) -> None:
        if self._is_listed(ledger):
            ledger.remove(self.id)
        if self._file is not None:
            self._file.close()
        self._file = None

    def _encode(self, record: Record) -> bytes:
        """Most ticks change nothing."""
        if self._encoded is None or self._encoded[0] != (self.id, record):
            self._encoded = (self.id, record), dataclasses.replace(record, id=self.id).encode()
        return self._encoded[1]

    def _is_listed(self, ledger: Ledger) -> bool:
        if self._file is None:
            return False
        try:
            named = os.stat(file_name(self.id), dir_fd=ledger.fileno(), follow_symlinks=False)
        except OSError:
            return False
        return os.path.samestat(named, os.fstat(self._file.fileno()))

    def _create(self, ledger: Ledger, record: Record) -> None:
        for _ in range(_ATTEMPTS):
            self.remove(ledger)
            with contextlib.suppress(FileExistsError):
                self._file = ledger.open(self.id, os.O_RDWR | os.O_CREAT | os.O_EXCL)
                file, data = self._file.fileno(), self._encode(record)
                try:
                    _write_whole(file, data.ljust(_FILE_BYTES))
                    os.fchmod(file, _MODE)
                    # Until it is locked it looks dead, and may be swept away.
                    if try_lock(file, LIFE_BYTE) and self._is_listed(ledger):
                        return
                except OSError:
                    self.remove(ledger)
                    raise
            self.remove(ledger)
            self.id = _new_id()
        raise OSError(errno.EBUSY, "Each new file in it is taken away")


def _write_whole(file: int, data: bytes) -> None:
    if os.pwrite(file, data, 0) != len(data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _new_id() -> str:
    return os.urandom(4).hex()
