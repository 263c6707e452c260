"""Python, on the stand-in if this environment was made for it, and otherwise as it is.

build/libraries/torch-newest/bin/python tests/standin/run.py [--gpus N] PYTHON_ARGUMENTS...
"""

from __future__ import annotations

import os
import resource
import sys
from pathlib import Path

from build import TOOLKIT, build

from gpustream.runtime.simulator import library_file

H100 = "85017493504 84472233984 132 9.0 -5 NVIDIA H100 80GB HBM3"
MOST_HOST_BYTES = 8 << 30  # a size that no kernel computed can be any number


def standin_variables(gpus: int) -> dict[str, str]:
    libraries, cache = str(build()), TOOLKIT / "cache"
    return {
        "STANDIN_SIMULATOR": str(library_file()),
        "GPUSTREAM_SIM_GPUS": ";".join([H100] * gpus),
        "LD_LIBRARY_PATH": libraries,
        "TRITON_LIBCUDA_PATH": libraries,
        "CUDA_PATH": str(TOOLKIT),
        "CUDA_HOME": str(TOOLKIT),
        # What is compiled here is empty, and must never reach the caches that a GPU reads.
        "CUPY_CACHE_DIR": str(cache / "cupy"),
        "PYTORCH_KERNEL_CACHE_PATH": str(TOOLKIT),
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        "TRITON_CACHE_DIR": str(cache / "triton"),
        "CUPY_ACCELERATORS": "",  # CUB has NVIDIA's runtime linked in
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",  # the stand-in's cuDNN has no attention
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",  # or PyTorch asks NVML, which is not here
        "OMP_NUM_THREADS": "1",
    }


def main(arguments: list[str]) -> None:
    gpus = 1
    if arguments[:1] == ["--gpus"]:
        gpus, arguments = int(arguments[1]), arguments[2:]
    if TOOLKIT.exists():
        os.environ.update(standin_variables(gpus))
        most = resource.getrlimit(resource.RLIMIT_DATA)[1]  # a benchmark may raise it again
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_HOST_BYTES, most))
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles PyTorch again
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
