"""Reading and replacing users' files."""

from __future__ import annotations

import contextlib
import io
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from gpustream._util.unreadable import Unreadable
from gpustream.errors import InputError

_MAX_LINKS = 40


def source_name(path: str | os.PathLike[str]) -> str:
    """What messages call `path`."""
    return "<stdin>" if path == "-" else os.fspath(path)


def read_bytes(path: str | os.PathLike[str], limit_bytes: int) -> bytes:
    """The content of `path` ("-" is stdin). Never reads further than just past the limit."""
    name = source_name(path)
    too_large = Unreadable(
        "too-large", f"larger than the limit of {limit_bytes >> 20} MiB", source=name
    )
    try:
        if path == "-":
            if sys.stdin is None:
                raise OSError("it is closed")
            data = sys.stdin.buffer.read(limit_bytes + 1)
        else:
            with Path(path).open("rb") as file:
                status = os.fstat(file.fileno())
                if status.st_size > limit_bytes:
                    raise too_large
                data = file.read() if status.st_size else file.read(limit_bytes + 1)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Unreadable("cannot-open", f"cannot be read: {cause}", source=name) from None
    if len(data) > limit_bytes:
        raise too_large
    return data


def text_encoding(data: bytes) -> str:
    """The codec for `data`, if it is text."""
    return json.detect_encoding(data)


def decode_text(data: bytes, name: str, errors: str = "strict") -> str:
    """`data` as text with LF line ends, however an editor saved it."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), text_encoding(data), errors).read()
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not {error.encoding} text; save the file as UTF-8"
        raise Unreadable("not-text", cause, source=name) from None


def check_output(
    path: str | os.PathLike[str],
    kind: str,
    is_kind: Callable[[str], object],
    inputs: Iterable[str | os.PathLike[str] | None] = (),
) -> None:
    """Raise if saving to `path` is sure to fail, or would lose a file. Ask before long work.

    An output never replaces one of the `inputs`, by whatever name or link, and it replaces another
    file only if that is empty or of the `kind` being written. `is_kind` is given the file's name,
    and says no by a false result or an InputError.
    """
    name = os.fspath(path)
    for source in filter(None, inputs) if name != "-" else ():
        try:
            is_input = os.path.samefile(name, sys.stdin.fileno() if source == "-" else source)  # noqa: PTH121
        except (OSError, ValueError, AttributeError):  # reading or writing will say what is wrong
            continue
        if is_input and Path(name).is_file():
            raise InputError(f"{name}: this is an input, which is never overwritten")
    with writing_to(name):
        if not (target := _file_to_replace(name)):
            return
        with scratch_beside(target) as scratch:  # a rehearsal finds what permissions do not show
            scratch.touch(exist_ok=False)
            copy_access(target, scratch)
        with contextlib.suppress(InputError):
            if not target.exists() or target.stat().st_size == 0 or is_kind(name):
                return
    raise InputError(f"{name}: exists and is not {kind}; remove it, or name another file")


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace `path` ("-" is stdout), so that a failure leaves the old content whole.

    What is open already, such as /dev/stdout, is written where it stands and never replaced.
    """
    name = os.fspath(path)
    with writing_to(name):
        descriptor = _own_descriptor(name)
        if target := _file_to_replace(name):
            with scratch_beside(target) as scratch:
                with scratch.open("xb") as file:
                    copy_access(target, scratch)
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                scratch.replace(target)
        elif descriptor != 1:
            with open(name if descriptor is None else os.dup(descriptor), "wb") as file:  # noqa: PTH123
                file.write(data)
    if descriptor == 1:
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


@contextlib.contextmanager
def writing_to(name: str) -> Iterator[None]:
    """Turns the system's errors into ours."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{name}: cannot be written: {cause}") from None


@contextlib.contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """A free name, under which to make the file or folder that is then renamed to `target`."""
    scratch = target.with_name(f".gpustream-{os.urandom(8).hex()}")
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.unlink(missing_ok=True)


def copy_access(old: Path, new: Path) -> None:
    """Give `new` the permissions, the owner and the group of `old`, if that exists."""
    if old.exists():
        shutil.copystat(old, new)
        os.utime(new)
        was, now = old.stat(), new.stat()
        try:
            if (was.st_uid, was.st_gid) != (now.st_uid, now.st_gid):
                os.chown(new, was.st_uid, was.st_gid, follow_symlinks=False)
        except OSError:
            raise OSError("you cannot replace it and keep its owner and group") from None


def _own_descriptor(name: str) -> int | None:
    """The descriptor that is named, as by "-", /dev/stdout and /dev/fd/3, through any links."""
    path = Path("/dev/fd/1" if name == "-" else name)
    folders = {os.path.realpath(each) for each in ("/dev/fd", "/proc/self/fd")}
    for _ in range(_MAX_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) in folders:
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _file_to_replace(name: str) -> Path | None:
    """The file behind any links, which may be new. None for a descriptor, a pipe or a device."""
    path, target = Path(name), Path(os.path.realpath(name))
    if (descriptor := _own_descriptor(name)) is not None:
        if descriptor != 1:  # printing has errors of its own
            os.write(descriptor, b"")  # fails unless it is open for writing
        return None
    if name.rpartition(os.sep)[2] in ("", ".", "..") or path.is_dir():
        raise OSError("it names a folder; add the name of a file")
    if not target.parent.is_dir():
        raise OSError(f"there is no folder {path.parent}")
    with contextlib.suppress(FileNotFoundError):
        target.lstat()  # from Python 3.14, exists() hides errors such as a name that is too long
    if not (path.exists() or target.is_symlink()):  # a link that is left is a loop
        if not os.access(target.parent, os.W_OK):
            raise OSError("its folder is read-only")
        return target
    if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise OSError("it is read-only")  # renaming over it would succeed
    return target if path.is_file() else None
