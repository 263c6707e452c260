"""The GPU check's build, which is made again only when something that goes into it has changed.

Files are compared by content. A tree that was copied to a GPU machine can have any times on it.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path

from gpu_check_step import OK, Outcome, Step

SITE, OBJECTS = "build/gpu-check/site", "build/gpu-check/cmake"
BUILD = Step(
    "build",
    f"-m pip install --no-build-isolation --no-deps --no-index --target {SITE} "
    f"--config-settings build-dir={OBJECTS} .",
    240,
)
_STAMP = "built-from"
_NATIVE_SOURCES = ("pyproject.toml", "CMakeLists.txt", "src/cpp")
_TOOLS = ("pybind11", "scikit-build-core", "nvidia-cuda-runtime", "nvidia-nvtx")
_VARIABLES = ("CXX", "LDFLAGS", "SKBUILD_", "CMAKE_ARGS", "CMAKE_BUILD_TYPE", "GPUSTREAM_NO_CORE")


def build(root: Path, run: Callable[[Step], Outcome]) -> Outcome:
    """Leaves in SITE the package as its sources are now, unless the outcome is a failure."""
    native = _digest(root, _NATIVE_SOURCES, _describe_tools())
    site, objects, whole = root / SITE, root / OBJECTS, _digest(root, ["src/python"], native)
    if _is_built_from(site, whole):
        return Outcome(BUILD, OK, output="Not run: nothing has changed since the last build.")
    # The compiler's objects stay after a change to Python alone. Ninja would trust files' times.
    for folder in [site] if _is_built_from(objects, native) else [site, objects]:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)
    outcome = run(BUILD)
    if outcome.verdict == OK:
        site.mkdir(exist_ok=True)
        # Python runs no start-up file on PYTHONPATH, and jobs need gpustream's.
        start_up = "import os, site\nsite.addsitedir(os.path.dirname(__file__))\n"
        (site / "sitecustomize.py").write_text(start_up)
        for folder, digest in ((objects, native), (site, whole)):
            folder.mkdir(exist_ok=True)
            (folder / _STAMP).write_text(digest)
    return outcome


def _is_built_from(folder: Path, digest: str) -> bool:
    return (folder / _STAMP).is_file() and (folder / _STAMP).read_text() == digest


def _digest(root: Path, sources: Iterable[str], start: str) -> str:
    digest = hashlib.sha256(start.encode())
    for source in sources:
        for path in [root / source, *sorted((root / source).rglob("*"))]:
            if path.is_file() and "__pycache__" not in path.parts:
                digest.update(f"{path.relative_to(root)}\0".encode())
                digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _describe_tools() -> str:
    versions = {}
    for name in _TOOLS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    variables = sorted(each for each in os.environ.items() if each[0].startswith(_VARIABLES))
    interpreter = sys.version, sysconfig.get_config_var("SOABI"), platform.libc_ver()
    return repr((BUILD.arguments, interpreter, versions, variables))
