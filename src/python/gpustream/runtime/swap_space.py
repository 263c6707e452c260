"""How much host memory a Runtime may pin for the models that have left the card."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from gpustream._util.sizes import parse_size

WAIT_S = 30.0


def swap_space_bytes(size: int | str | None, root: Path = Path("/")) -> int:
    """A percentage is of the memory that this process could still take, and None is half of it.

    The kernel cannot page out what is pinned, and kills a process that has too much.
    """
    return parse_size("50%" if size is None else size, min(_rooms(root), default=0))


def _rooms(root: Path) -> Iterator[int]:
    """What the host has left, and what each control group around this process does."""
    if available := re.search(r"MemAvailable: *(\d+)", _read(root / "proc/meminfo")):
        yield int(available[1]) * 1024
    for controller, group in re.findall(
        r"(?m)^\d+:(memory|):/(.*)", _read(root / "proc/self/cgroup")
    ):
        limit, used = ("limit_in_bytes", "total_rss") if controller else ("max", "anon")
        for each in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controller / each
            if (most := _read(folder / f"memory.{limit}").strip()).isdecimal():
                # The group's usage would include cached files, which make way.
                held = re.findall(rf"(?m)^(?:{used}|shmem) (\d+)", _read(folder / "memory.stat"))
                yield max(0, int(most) - sum(map(int, held)))


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace")
    return ""
