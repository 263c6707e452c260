"""The command that `run` is given: its name, and whether the preloaded library can enter it."""

from __future__ import annotations

import os
import re
import shutil
import stat
import struct
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpustream._util.wording import quote, visible
from gpustream.errors import InputError
from gpustream.host.preload import FILE_NAME
from gpustream.host.terms import MAX_NAME_CHARACTERS

_PYTHON = re.compile(r"(python|pypy)[0-9.]*[a-z]?")
_MOST_INTERPRETERS = 5  # as the kernel allows
_ELF_64 = b"\x7fELF\x02"
_ELF_HEADER, _SEGMENT = struct.Struct("=32xQ14xHH"), struct.Struct("=I4xQ16xQ")
_PT_INTERP = 3


class Program(NamedTuple):
    arguments: Sequence[str]
    path: str

    @classmethod
    def find(cls, arguments: Sequence[str]) -> Program:
        if (path := shutil.which(arguments[0])) is None:
            why = "cannot be executed" if os.path.exists(arguments[0]) else "is not found"  # noqa: PTH110
            hint = ": put `python` before it" if arguments[0].endswith(".py") else ""
            raise InputError(f"the command {quote(arguments[0])} {why}{hint}")
        return cls(arguments, path)

    @property
    def default_name(self) -> str:
        is_python = _PYTHON.fullmatch(Path(self.path).name)
        script = _script_of(self.arguments[1:]) if is_python else None
        return Path(script or self.path).name[:MAX_NAME_CHARACTERS] or "python"

    def refuse_unless_entered(self, environment: Mapping[str, str]) -> None:
        """The loader runs a program even if it cannot preload a library, so ask it first."""
        path = self.path
        try:
            for _ in range(_MOST_INTERPRETERS):
                path = _interpreter_of(path) or path
            obstacle = _obstacle(path, environment)
        except OSError as error:
            obstacle = f"it cannot be examined ({error.strerror})"
        if obstacle is not None:
            raise InputError(f"{visible(path)} would run with no cap: {visible(obstacle)}")


def _obstacle(path: str, environment: Mapping[str, str]) -> str | None:
    found = Path(path).stat()
    changes_user = found.st_mode & stat.S_ISUID and found.st_uid != os.getuid()
    changes_group = found.st_mode & stat.S_ISGID and found.st_gid != os.getgid()
    if changes_user or changes_group or (os.getuid() and _has_capabilities(path)):
        return "the loader preloads nothing into a privileged program. Put `gpustream run` after it"
    with Path(path).open("rb") as file:
        head = file.read(1 << 16)
        if not head.startswith(_ELF_64):
            return "it is neither a 64-bit program nor a script with a #! line"
        start, size, count = _ELF_HEADER.unpack_from(head.ljust(_ELF_HEADER.size))
        loader = None
        for at in range(start, start + size * count, size or 1):
            segment = os.pread(file.fileno(), _SEGMENT.size, min(at, found.st_size))
            kind, offset, length = _SEGMENT.unpack(segment.ljust(_SEGMENT.size, b"\0"))
            if kind == _PT_INTERP and offset < found.st_size:
                loader = os.pread(file.fileno(), min(length, 4096), offset).partition(b"\0")[0]
    if loader is None:
        return "it is linked statically. If it only starts the GPU program, put `env` before it"
    # As ldd does. The real path makes $ORIGIN mean what it will mean to the program.
    command = [os.fsdecode(loader), "--list", os.path.realpath(path)]
    listed = subprocess.run(command, env=environment, capture_output=True, stdin=subprocess.DEVNULL)
    if listed.returncode == 0 and FILE_NAME.encode() in listed.stdout:
        return None
    return "its loader says: " + " ".join(os.fsdecode(listed.stderr or listed.stdout).split())


def _has_capabilities(path: str) -> bool:
    try:
        return bool(os.getxattr(path, "security.capability"))
    except OSError:
        return False


def _interpreter_of(path: str) -> str | None:
    """The program of a script's #! line, past an `env` and its options."""
    with Path(path).open("rb") as file:
        line = os.fsdecode(file.readline(256))
    words = line[2:].split() if line.startswith("#!") else []
    if words and Path(words[0]).name == "env":
        named = (word for word in words[1:] if not word.startswith("-") and "=" not in word)
        return shutil.which(next(named, "")) or words[0]
    return words[0] if words else None


def _script_of(words: Sequence[str]) -> str | None:
    """The script or module that follows Python's options."""
    rest = iter(words)
    for word in rest:
        if not word.startswith("-"):
            return word
        if word == "--check-hash-based-pycs":
            next(rest, None)
        if match := re.fullmatch(r"-[^-cmWX]*(?:([cmWX])(.*))?", word, re.DOTALL):
            value = (match[2] or next(rest, None)) if match[1] else None
            if match[1] in ("c", "m") or word == "-":
                return value if match[1] == "m" else None
    return None
