"""Builds the stand-in: its driver, and its libraries for the PyTorch and CuPy of this environment.

libcuda.so.1 holds what driver/ defines, and passes every other call to the simulator. libstandin.so
holds what libraries/ defines. Each of NVIDIA's libraries that the packages link against is
generated on top of that, with the symbols that they want from it and libraries/ lacks.
"""

from __future__ import annotations

import fcntl
import hashlib
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterable
from importlib.metadata import requires
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PACKAGES = Path(sysconfig.get_path("platlib"))
TOOLKIT = Path(sys.prefix, "standin")  # environment.py puts NVIDIA's headers under it
HEADERS = (TOOLKIT if TOOLKIT.exists() else PACKAGES / "nvidia/cu13") / "include"
DRIVER = "libcuda.so.1"
RUNTIME = "libstandin.so"

# The symbols of each library. The first pattern that matches decides.
LIBRARIES = {
    "libcudart": r"(__)?cuda[A-Z]",
    "libcufile": "cuFile",
    "libcuda": "cu[A-Z]",
    "libcublasLt": "cublasLt",
    "libcusparseLt": "cusparseLt",
    "libnvshmem_host": "nvshmem",
    **{
        f"lib{name}": name
        for name in (
            ["cublas", "cudnn", "cufft", "cupti", "curand", "cusolver", "cusparse", "nccl", "nvrtc"]
        )
    },
}
# TensorFlow uses no GPU unless it can open these too.
TENSORFLOW_OPENS = (
    *("libcublas.so.12", "libcublasLt.so.12", "libcudnn.so.9"),
    *("libcufft.so.11", "libcusolver.so.11", "libcusparse.so.12"),
)
# The macro in libraries/generated.hpp for a symbol. One that matches none fails with its name.
BODIES = {
    r"cublasLt\w+Create|cudnnCreate\w+Descriptor|nvrtcCreateProgram": "MAKES_DESCRIPTOR",
    r"cublasLt\w+(Destroy|SetAttribute)|cudnn(Set|Destroy)\w+|cudnnBackendFinalize": "DOES_NOTHING",
    r"nvrtc(AddNameExpression|CompileProgram|DestroyProgram)|curandSet\w+": "DOES_NOTHING",
    r"nvmlInit_v2": "DOES_NOTHING",
    r"cublas([SDCZHI][a-z]|Gemm|Dot)\w+(?<!Async)|curandGenerate\w*": "COMPUTES",
    r"cudnn(BatchNormalization|Convolution|Pooling|SpatialTf)\w+": "COMPUTES",
}


class Form(NamedTuple):
    """One version of a driver call."""

    name: str
    version: int
    symbol: str
    legacy: str  # the symbol without _ptsz or _ptds
    streams: list[int]  # which of its arguments are streams


def build_driver() -> Path:
    """A folder that holds the driver alone."""
    return _cached(ROOT / "build/standin/driver", _build_driver)


def build() -> Path:
    """A folder with the driver and the libraries."""
    return _cached(TOOLKIT / "lib", _build_libraries)


def build_for_tensorflow() -> Path:
    """A folder with the libraries of CUDA 12 that TensorFlow opens, and no driver."""
    return _cached(ROOT / "build/standin/tensorflow", _build_for_tensorflow)


def _cached(stem: Path, make: Callable[[Path], None]) -> Path:
    """The folder that `make` fills, which it does again only when a source has changed."""
    inputs = [Path(__file__), ROOT / "src/cpp/sim/control.hpp", *sorted(HERE.rglob("*.[ch]pp"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
    folder = stem.with_name(f"{stem.name}-{digest[:12]}")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "built").open("a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)
        if (folder / "built").stat().st_size == 0:
            make(folder)
            stamp.write("yes\n")
    return folder


def _build_driver(folder: Path) -> None:
    written, defined = _compile_whole("driver", folder, HEADERS)
    lines, rows = [], []
    for name, version, symbol, legacy, streams in _driver_forms():
        if symbol in defined:
            lines.append(f"STANDIN_DECLARE({symbol})")
        elif symbol == legacy:
            lines.append(f"STANDIN_FROM_SIMULATOR({symbol}, {name}, {version})")
        else:
            changes = ";".join(f"standin::MakePerThread(a{index})" for index in streams)
            lines.append(f"STANDIN_PER_THREAD({symbol}, {legacy}, {changes})")
        rows.append(f'{{"{name}", {version}, {int(symbol != legacy)}, (void*){symbol}}},')
    lines += ["const standin::Form standin::kForms[] = {", *rows, "{}};"]
    script = folder / f"{DRIVER}.map"
    script.write_text("{ global: cu*; standin_*; gpustream_sim_control; local: *; };")
    options = f"-Wl,-Bsymbolic,-z,nodelete,--version-script={script}"
    _link("driver", folder / DRIVER, lines, written, "-ldl", options)
    _name_for_linker(folder)


def _build_libraries(folder: Path) -> None:
    shutil.copy(build_driver() / DRIVER, folder)
    _name_for_linker(folder)
    defined = _build_runtime(folder, _cudnn_version())
    for soname, wanted in _linked_libraries().items():
        _build_library(folder / soname, wanted, defined)


def _build_for_tensorflow(folder: Path) -> None:
    included = PACKAGES / "tensorflow/include"
    defined = _build_runtime(folder, 90300, included / "third_party/gpus/cuda/include")
    names = re.findall(r'"(\w+)"', (included / "xla/tsl/cuda/cudart.inc").read_text())
    _build_library(folder / "libcudart.so.12", dict.fromkeys(names, ""), defined)
    for soname in TENSORFLOW_OPENS:
        _build_library(folder / soname, {}, defined)
    _build_library(folder / "libnvidia-ml.so.1", {"nvmlInit_v2": ""}, defined)


def _build_runtime(folder: Path, cudnn_version: int, headers: Path = HEADERS) -> set[str]:
    written, defined = _compile_whole("libraries", folder, headers)
    called = set(re.findall(r" U (\w+)", _output("nm", written)))
    forms = [form for form in _driver_forms() if form.symbol in called]
    lines = [
        *(f"STANDIN_FROM_DRIVER({form.symbol}, {index})" for index, form in enumerate(forms)),
        "const standin::DriverCall standin::kDriverCalls[] = {",
        *(f'{{"{form.name}", {form.version}}},' for form in forms),
        "{}};",
        f'extern "C" const int standin_cudnn_version = {cudnn_version};',
    ]
    _link(
        "libraries", folder / RUNTIME, lines, written, "-ldl", "-Wl,-Bsymbolic,-z,nodelete,-z,defs"
    )
    return defined


def _build_library(library: Path, wanted: dict[str, str], defined: set[str]) -> None:
    # The packages ask for versions of symbols, and a symbol without one satisfies any.
    script = library.with_name(f"{library.name}.map")
    versions = {library.name.replace("-", "_"), *filter(None, wanted.values())}
    script.write_text("".join(f"{version} {{}};\n" for version in sorted(versions)))
    lines = [_body(name) for name in sorted(wanted.keys() - defined)]
    _link("libraries", library, lines, library.with_name(RUNTIME), f"-Wl,--version-script={script}")


def _name_for_linker(folder: Path) -> None:
    (folder / "libcuda.so").unlink(missing_ok=True)
    (folder / "libcuda.so").symlink_to(DRIVER)


def _driver_forms() -> list[Form]:
    """A name's forms are exported as name, name_v2 and so on, in the order of their versions."""
    pattern = r"\*PFN_(cu\w+?)_v(\d+)(_pt[sd][zs])?\) ?\((.*)\);"
    typedefs = re.findall(pattern, (HEADERS / "cudaTypedefs.h").read_text())
    forms, counts = [], {}
    for name, version, suffix, text in sorted(set(typedefs), key=lambda t: (int(t[1]), t[2], t[0])):
        counts[name] = counts.get(name, 0) + (not suffix)
        legacy = name if counts[name] == 1 else f"{name}_v{counts[name]}"
        streams = [i for i, word in enumerate(text.split(",")) if re.match(r" *CUstream \w", word)]
        forms.append(Form(name, int(version), legacy + suffix, legacy, streams))
    return forms


def _linked_libraries() -> dict[str, dict[str, str]]:
    """NVIDIA's libraries by soname, with the version of each symbol that the packages want."""
    files = [
        path
        for package in ("torch", "torchvision", "cupy", "cupy_backends")
        for path in (PACKAGES / package).rglob("*.so")
    ]
    wanted: dict[str, dict[str, str]] = {library: {} for library in LIBRARIES}
    for name, version in re.findall(r" U (\w+)@*(\S*)", _output("nm", "-D", "-u", *files)):
        if library := next((key for key in LIBRARIES if re.match(LIBRARIES[key], name)), None):
            wanted[library][name] = version
    # cuda.bindings asks for its functions by name, at run time.
    for listing in PACKAGES.glob("cuda/bindings/cyruntime.pxd"):
        for name in re.findall(r"^cdef [^(\n]*\b(cuda\w+)\(", listing.read_text(), re.MULTILINE):
            wanted["libcudart"].setdefault(name, "")
    needed = re.findall(r"NEEDED.*\[((\w+)\.so\.\d+)\]", _output("readelf", "-d", *files))
    return {soname: wanted[stem] for soname, stem in needed if stem in wanted and soname != DRIVER}


def _body(symbol: str) -> str:
    kinds = (kind for pattern, kind in BODIES.items() if re.fullmatch(pattern, symbol))
    return f"STANDIN_{next(kinds, 'MISSING')}({symbol})"


def _cudnn_version() -> int:
    pinned = re.search(r"nvidia-cudnn\S* ?==(\d+)\.(\d+)\.(\d+)", " ".join(requires("torch")))
    major, minor, patch = map(int, pinned.groups())
    return major * 10000 + minor * 100 + patch


def _compile_whole(part: str, folder: Path, headers: Path) -> tuple[Path, set[str]]:
    """The object file of a folder of sources, and the functions that it defines."""
    whole = folder / f"{part}.cpp"  # one translation unit builds several times faster
    whole.write_text("".join(f'#include "{path}"\n' for path in sorted(HERE.glob(f"{part}/*.cpp"))))
    written = whole.with_suffix(".o")
    _compile("-c", "-O1", "-Wall", "-Wextra", "-isystem", headers, whole, "-o", written)
    return written, set(re.findall(r" T (\w+)", _output("nm", written)))


def _link(part: str, library: Path, lines: Iterable[str], *arguments: object) -> None:
    source = library.with_name(f"{library.name}.cpp")
    source.write_text("\n".join([f'#include "{HERE / part}/generated.hpp"', *lines, ""]))
    options = f"-Wl,-soname,{library.name},-rpath,$ORIGIN,--no-as-needed"
    _compile("-shared", options, source, *arguments, "-o", library)


def _compile(*arguments: object) -> None:
    _output("g++", "-std=c++20", "-fPIC", f"-I{ROOT / 'src/cpp'}", *arguments)


def _output(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), check=True, text=True, stdout=subprocess.PIPE)
    return done.stdout
