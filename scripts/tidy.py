"""Runs clang-tidy on the C++ files, or on those named, one process a core."""

from __future__ import annotations

import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# These are compiled as one file each, which is several times quicker here too.
WHOLE = (
    Path("src/cpp/preload"),
    Path("src/cpp/sim"),
    Path("tests/standin/driver"),
    Path("tests/standin/libraries"),
)
LEFT_OUT = ("allocator_bfc.cpp",)  # it needs TensorFlow's headers


def all_sources() -> list[Path]:
    sources = [path for top in ("src", "tests", "benchmarks") for path in Path(top).rglob("*.cpp")]
    sources = [path for path in sources if "data" not in path.parts]  # snippets for the reader
    units = [join(folder, sources) for folder in WHOLE]
    apart = [path for path in sources if not set(WHOLE) & set(path.parents)]
    return [*units, *(path for path in apart if path.name not in LEFT_OUT)]


def join(folder: Path, sources: list[Path]) -> Path:
    unit = Path("build", "-".join(folder.parts) + ".cpp")
    unit.parent.mkdir(exist_ok=True)
    parts = sorted(path for path in sources if folder in path.parents)
    unit.write_text("".join(f'#include "{path.resolve()}"  // NOLINT\n' for path in parts))
    return unit


def tidy(source: Path) -> bool:
    packages = sysconfig.get_path("purelib")
    headers = [f"{packages}/nvidia/cu13/include", f"{packages}/pybind11/include"]
    flags = ["-std=c++20", "-Wall", "-Wextra", f"-I{Path('src/cpp').resolve()}"]
    flags += [f"-isystem{folder}" for folder in (*headers, sysconfig.get_path("include"))]
    command = ["clang-tidy", "--quiet", str(source), "--", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        print(done.stdout or done.stderr, flush=True)
    return done.returncode == 0


if __name__ == "__main__":
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = list(pool.map(tidy, [Path(name) for name in sys.argv[1:]] or all_sources()))
    sys.exit(not all(clean))
