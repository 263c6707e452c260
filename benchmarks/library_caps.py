"""Whether a library works under `gpustream run` and keeps to its cap, on this machine's GPU.

    python benchmarks/library_caps.py torch|jax

It starts itself again under a cap. There it multiplies and convolves, which goes through cuBLAS and
cuDNN, and then makes arrays until one is refused. The card's free memory is part of the evidence,
so nothing else should use the GPU meanwhile.
"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import numpy

from gpustream.runtime.machine import Machine

MIB = 1 << 20
CAP_MIB, ARRAY_MIB = 2048, 128
OUTSIDE_MIB = 512  # for loaded kernels, which no cap covers
HANDLES_MIB = 128  # what `run` has TensorFlow leave for cuBLAS and cuDNN
LEFT_OUT = 77


def fill(make_array: Callable[[], Any]) -> list[Any]:
    """The arrays that the library granted. It stops at twice the cap."""
    arrays: list[Any] = []
    while len(arrays) * ARRAY_MIB < 2 * CAP_MIB:
        try:
            arrays.append(make_array())
        except (RuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error) and "is limited to" not in str(error):
                raise
            break
    return arrays


def judge(held_mib: int, taken_mib: int) -> str | None:
    """What is wrong, if anything."""
    if held_mib > CAP_MIB:
        return "its arrays passed the cap"
    if taken_mib > CAP_MIB + OUTSIDE_MIB:
        return "it took more of the card than the cap allows"
    return "it was refused under half of the cap" if held_mib < CAP_MIB // 2 else None


def start_torch() -> tuple[list[float], Callable[[], Any]]:
    import torch

    ones = torch.ones(8, 8, 64, 64, device="cuda")
    sums = [(ones @ ones).max().item(), torch.conv2d(ones, ones[:, :, :3, :3]).max().item()]
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    handles_mib = (total_bytes - free_bytes - torch.cuda.memory_reserved()) // MIB
    print(f"torch {torch.__version__} sees {total_bytes // MIB} MiB; handles hold {handles_mib}")
    if total_bytes != CAP_MIB * MIB or handles_mib > HANDLES_MIB:
        sys.exit(f"it should see {CAP_MIB} MiB, and handles should hold {HANDLES_MIB} at most")
    return sums, lambda: torch.empty(ARRAY_MIB * MIB, dtype=torch.uint8, device="cuda")


def start_jax() -> tuple[list[float], Callable[[], Any]]:
    import jax

    print(f"jax {jax.__version__} on {jax.default_backend()}")
    if jax.default_backend() != "gpu":
        print("left out: JAX finds no GPU")
        sys.exit(LEFT_OUT)
    ones = jax.numpy.ones((8, 8, 64, 64))
    results = ones @ ones, jax.lax.conv(ones, ones[:, :, :3, :3], (1, 1), "VALID")
    sums = [float(result.max()) for result in results]
    return sums, lambda: jax.numpy.ones(ARRAY_MIB * MIB, "uint8").block_until_ready()


def under_the_cap(library: str) -> int:
    machine = Machine()  # the core goes round the wrappers, so it sees the card as it is
    card = machine.driver.open_gpu(0)
    free_before = card.read_free_bytes()
    sums, make_array = {"torch": start_torch, "jax": start_jax}[library]()
    if not machine.idle_gpus[0].name.endswith("(stand-in)"):  # whose kernels compute nothing
        numpy.testing.assert_allclose(sums, [64, 72])
    arrays = fill(make_array)
    held_mib, taken_mib = len(arrays) * ARRAY_MIB, (free_before - card.read_free_bytes()) // MIB
    print(f"under a cap of {CAP_MIB} MiB it held {held_mib} MiB, and took {taken_mib} of the card")
    fault = judge(held_mib, taken_mib)
    print(fault or "it kept to the cap")
    return int(fault is not None)


def main(library: str, *capped: str) -> int:
    if capped:
        return under_the_cap(library)
    if importlib.util.find_spec(library) is None:
        print(f"left out: {library} is not installed")
        return LEFT_OUT
    run = [sys.executable, "-m", "gpustream", "run", "--memory", f"{CAP_MIB}MiB", "--"]
    with tempfile.TemporaryDirectory() as ledger:
        env = os.environ | {"GPUSTREAM_LEDGER": ledger}
        return subprocess.run(
            [*run, sys.executable, __file__, library, "capped"], env=env
        ).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
