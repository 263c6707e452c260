"""Makes a virtual environment with a dependency group's PyTorch and CuPy.

    python tests/standin/environment.py GROUP FOLDER [--gpu]

Without --gpu it leaves out NVIDIA's libraries, which the packages would load in preference to the
stand-in. It needs uv, which can resolve a group without downloading it.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HEADERS = [f"nvidia-cuda-{name}==13.0.*" for name in ("runtime", "crt", "cccl", "profiler-api")]
CUPY_MODULE = "cupy_backends/cuda/api/runtime"


def run(*command: object, **options: object) -> str:
    words = list(map(str, command))
    return subprocess.run(words, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def install(folder: Path, *arguments: object) -> None:
    run("uv", "pip", "install", "--quiet", "--python", folder, "--no-deps", *arguments)


def resolve(group: str) -> list[str]:
    options = ("--quiet", "--no-header", "--no-annotate", "--python", sys.executable)
    listed = run("uv", "pip", "compile", *options, "pyproject.toml", "--group", group, cwd=ROOT)
    return listed.split()


def install_headers(folder: Path) -> Path:
    with tempfile.TemporaryDirectory(dir=folder) as wheels:
        install(folder, "--target", wheels, *HEADERS)
        return shutil.copytree(Path(wheels, "nvidia/cu13/include"), folder / "standin/include")


def build_cupy_module(version: str, headers: Path, built: Path) -> None:
    """CuPy's wheel has NVIDIA's runtime linked into one module. This is it, linked dynamically."""
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        tools = work / "tools"
        run("uv", "venv", "--quiet", "--python", sys.executable, tools)
        install(tools, "pip", "setuptools", "numpy", "cython>=3.1,<3.3")
        download = [
            "-m",
            "pip",
            "download",
            "--quiet",
            "--no-deps",
            "--no-build-isolation",
            "--no-binary",
            "cupy",
        ]
        without_toolkit = os.environ | {"CUPY_INSTALL_USE_STUB": "1"}
        run(tools / "bin/python", *download, f"cupy=={version}", cwd=work, env=without_toolkit)
        run("tar", "xf", f"cupy-{version}.tar.gz", "--strip-components=1", cwd=work)

        constants = (
            "CUPY_CUDA_VERSION=13000,CUPY_HIP_VERSION=0,"
            "CUPY_USE_CUDA_PYTHON=False,CUPY_CUFFT_STATIC=False"
        )
        cython = (tools / "bin/cython", "-3", "--cplus", "-I.", "-E", constants)
        run(*cython, f"{CUPY_MODULE}.pyx", cwd=work, stderr=subprocess.DEVNULL)
        # An empty library is enough to make the module ask for the runtime by name.
        cxx = ("g++", "-std=c++17", "-w", "-shared", "-fPIC")
        run(*cxx, "-xc++", os.devnull, "-Wl,-soname,libcudart.so.13", "-o", work / "empty.so")
        folders = (".", "cupy_backends", headers, sysconfig.get_path("include"))
        includes = [f"-I{folder}" for folder in folders]
        linked = ("-Wl,--no-as-needed", "empty.so", "-o", built)
        run(*cxx, *includes, f"{CUPY_MODULE}.cpp", *linked, cwd=work)


def replace_cupy_module(folder: Path, version: str, headers: Path) -> None:
    (installed,) = folder.glob(f"lib/*/site-packages/{CUPY_MODULE}.*.so")
    built = folder.parent / f"cupy-{version}-{installed.name}"  # shared with the other environments
    if not built.exists():
        build_cupy_module(version, headers, built)
    installed.unlink()  # it may be a link into uv's cache
    shutil.copy(built, installed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("group")
    parser.add_argument("folder", type=lambda name: Path(name).resolve())
    parser.add_argument("--gpu", action="store_true", help="install NVIDIA's own libraries")
    options = parser.parse_args()
    folder, pins = options.folder, resolve(options.group)
    run("uv", "venv", "--quiet", "--clear", "--python", sys.executable, folder)
    install(folder, *(pin for pin in pins if options.gpu or not pin.startswith("nvidia-")))
    if not options.gpu:
        versions = dict(pin.split("==") for pin in pins)
        replace_cupy_module(folder, versions["cupy-cuda13x"], install_headers(folder))


if __name__ == "__main__":
    main()
