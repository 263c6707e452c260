"""The folder in which a host's tenants are listed, one file each.

A file counts only while its tenant holds a write lock on its first byte. The kernel drops that
lock when the process dies, however it dies, so nothing is ever left held.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
import struct
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from gpustream._util.wording import visible
from gpustream.errors import InputError
from gpustream.host.ledger_path import default_path, ledger_path
from gpustream.host.records import RECORD_BYTES, Record
from gpustream.runtime.core import core

if sys.platform == "linux":
    import fcntl

#: The longest that anyone waits for another tenant, which may be stopped.
PATIENCE_S = 1.0
LIFE_BYTE, REQUEST_BYTE = 0, 1

_FILE_NAME = re.compile(r"([0-9a-f]{8})\.tenant")
_FLOCK = struct.Struct("hhqqi4x")
_POLL_S = 0.002


class Listing(NamedTuple):
    records: list[Record]
    #: The ids of live tenants whose files make no sense. They repair them by themselves.
    unreadable: list[str]


class Ledger:
    """An open folder. Raises OSError if it is missing, or is a default one that is not private."""

    def __init__(self, path: str, *, create: bool = False) -> None:
        self.path = path
        private = path == default_path()
        if create:
            with contextlib.suppress(FileExistsError):
                os.makedirs(path, 0o700)  # noqa: PTH103
        place = os.open(path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW * private)
        try:
            self._folder = core.UnsharedFile(place, ".", os.O_RDONLY)
        finally:
            os.close(place)
        found = os.fstat(self.fileno())
        if private and (found.st_uid != os.geteuid() or found.st_mode & 0o022):
            self.close()
            raise OSError(errno.EPERM, "Another user owns it or can write to it")

    def fileno(self) -> int:
        return self._folder.fileno()

    def close(self) -> None:
        self._folder.close()

    def is_in_place(self) -> bool:
        """False once the folder has been removed or replaced."""
        try:
            return os.path.samestat(os.stat(self.path), os.fstat(self.fileno()))  # noqa: PTH116
        except OSError:
            return False

    def open(self, tenant_id: str, flags: int) -> core.UnsharedFile:
        """A tenant's file. It follows no link and waits for no pipe."""
        safely = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        file = core.UnsharedFile(self.fileno(), file_name(tenant_id), flags | safely)
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            file.close()
            raise OSError(errno.EINVAL, "It is not a regular file")
        return file

    def read(self) -> Listing:
        """The live tenants. It takes no lock and writes nothing."""
        listing = Listing([], [])
        for tenant_id, file in self._files():
            if not is_locked(file, LIFE_BYTE):
                continue
            record = read_record(file)
            if record is not None and record.id == tenant_id:
                listing.records.append(record)
            elif record is None or os.fstat(file).st_nlink == 1:  # else a link to another's file
                listing.unreadable.append(tenant_id)
        return listing

    def sweep(self) -> None:
        """Remove this user's dead tenants' files."""
        for tenant_id, file in self._files():
            # The lock keeps a tenant that has just made the file from beginning to use it.
            if os.fstat(file).st_uid == os.geteuid() and try_lock(file, LIFE_BYTE, shared=True):
                self.remove(tenant_id)

    def remove(self, tenant_id: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(file_name(tenant_id), dir_fd=self.fileno())

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Lets one tenant ask at a time, so that two do not both withdraw for each other's sake.

        It is not what keeps the sum right, so one that has waited too long goes ahead.
        """
        deadline = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline:
            try:
                fcntl.flock(self.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(_POLL_S)
            except OSError:  # the file system has no such locks
                break
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(self.fileno(), fcntl.LOCK_UN)

    def _files(self) -> Iterator[tuple[str, int]]:
        # A descriptor of its own: reading a folder moves the position that its copies share.
        folder = core.UnsharedFile(self.fileno(), ".", os.O_RDONLY)
        with contextlib.closing(folder), os.scandir(folder.fileno()) as entries:
            names = [each.name for each in entries if each.is_file(follow_symlinks=False)]
        for match in filter(None, map(_FILE_NAME.fullmatch, sorted(names))):
            try:
                file = self.open(match[1], os.O_RDONLY)
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                    raise  # says nothing about the file
                continue
            with contextlib.closing(file):
                yield match[1], file.fileno()


def file_name(tenant_id: str) -> str:
    return f"{tenant_id}.tenant"


@contextlib.contextmanager
def visiting() -> Iterator[Ledger | None]:
    """The ledger, for a command that is no tenant. None if there has never been one."""
    if sys.platform != "linux":
        raise InputError("tenants and their ledger need Linux")
    path = ledger_path()
    try:
        ledger = Ledger(path)
    except FileNotFoundError:
        yield None
        return
    except OSError as error:
        raise InputError(f"the ledger {visible(path)} cannot be read: {error.strerror}") from None
    with contextlib.closing(ledger):
        yield ledger


def read_record(file: int) -> Record | None:
    """None if it makes no sense. A read can overlap a write, so it is repeated until it agrees."""
    with contextlib.suppress(OSError, ValueError):
        data = os.pread(file, RECORD_BYTES, 0)
        for _ in range(10):
            if data == (data := os.pread(file, RECORD_BYTES, 0)):
                return Record.decode(data)
    return None


def try_lock(file: int, byte: int, *, shared: bool = False) -> bool:
    """The lock lasts until the file is closed."""
    kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
    try:
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True


def is_locked(file: int, byte: int) -> bool:
    """Whether another has a write lock, which only those who may write the file can take."""
    query = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, byte, 1, 0)
    return bool(_FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, query))[0] != fcntl.F_UNLCK)
