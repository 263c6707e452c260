"""The library that stands in front of the driver: how to load it, and how to call it.

Every Python of a job imports this as it starts, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys

from gpustream.errors import InputError, OutOfMemoryError

TYPE_CHECKING = False  # spares the cost of importing typing
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

#: Names the job. A process that has it gets GPU memory only from that job.
VARIABLE = "GPUSTREAM_TENANT"
FILE_NAME = "libgpustream_preload.so"


def with_preload(environment: Mapping[str, str]) -> dict[str, str]:
    """Ours comes last, since some libraries that people preload insist on coming first."""
    others = environment.get("LD_PRELOAD", "").replace(":", " ").split()
    preloaded = [*(path for path in others if not path.endswith(FILE_NAME)), _loadable_path()]
    # AddressSanitizer insists for the sake of malloc, which this library leaves alone.
    sanitizer = ["verify_asan_link_order=0", *filter(None, [environment.get("ASAN_OPTIONS")])]
    return {**environment, "LD_PRELOAD": ":".join(preloaded), "ASAN_OPTIONS": ":".join(sanitizer)}


def loaded() -> Any:
    """The library's functions, or None if this process was started without it."""
    import ctypes

    process = ctypes.CDLL(None)
    if not hasattr(process, "gpustream_ask"):
        return None
    process.gpustream_ask.restype = process.gpustream_take_refusal.restype = ctypes.c_char_p
    return process


def ask(*words: object) -> str:
    """The answer of this process's keeper. Raises OutOfMemoryError if that is a refusal."""
    if (library := loaded()) is None:
        raise InputError(f"{VARIABLE} is for `gpustream run` to set, and this process is in no job")
    reply: str = library.gpustream_ask(" ".join(map(str, words)).encode()).decode()
    if reply.startswith("-"):
        raise OutOfMemoryError(reply[1:])
    return reply[1:]


def _loadable_path() -> str:
    from pathlib import Path

    built = (Path(folder, FILE_NAME).absolute() for folder in sys.modules["gpustream"].__path__)
    if (path := next(filter(Path.exists, built), None)) is None:
        raise InputError("this gpustream was built without its core, which jobs need")
    if not set(str(path)) & set(" :"):
        return str(path)
    # LD_PRELOAD has no way to quote these, so it gets a link in a folder of this user's.
    import contextlib
    import zlib

    folder = Path(f"/tmp/gpustream-{os.geteuid()}-{zlib.crc32(bytes(path)):08x}")
    folder.mkdir(0o700, exist_ok=True)
    if (found := folder.lstat()).st_uid != os.geteuid() or found.st_mode & 0o022:
        raise InputError(f"another user owns {folder}, or can write to it: remove it")
    with contextlib.suppress(FileExistsError):
        (folder / FILE_NAME).symlink_to(path)
    return str(folder / FILE_NAME)
