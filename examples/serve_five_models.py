"""Serves five models on a card that has room for two, by swapping them as requests come.

It needs PyTorch and a GPU:

    python examples/serve_five_models.py
"""

import asyncio
import copy
import random

import torch
from torch import nn

import gpustream

MIB = 1 << 20
NAMES = ["chat", "code", "rank", "search", "translate"]
ROOM_BYTES = 400 * MIB  # each model has 144 MiB of weights


def make_model() -> nn.Module:
    layers = [nn.Linear(2048, 2048, bias=False) for _ in range(9)]
    return nn.Sequential(*layers).requires_grad_(False)


def make_slices() -> list[gpustream.Slice]:
    """A device for each model, and one that stands for a job which has the rest of the card."""
    make_model().cuda()(torch.ones(4, 2048).cuda())  # the kernels take memory as they load
    torch.cuda.empty_cache()
    slices = [
        gpustream.Slice("512MiB", grow=True, name=name, priority="high" if name == "chat" else 0)
        for name in NAMES
    ]
    return [*slices, gpustream.Slice(torch.cuda.mem_get_info()[0] - ROOM_BYTES)]


def load(device: gpustream.VirtualDevice):
    on_cpu = make_model()
    with device.use(swappable=True):  # which swaps an earlier model out, if the card is full
        model = copy.deepcopy(on_cpu).cuda()
        model(torch.ones(4, 2048).cuda())  # so that cuBLAS's workspace can leave too

    @device.use()  # it awaits the model's return, while the loop serves the others
    async def answer(request: torch.Tensor) -> torch.Tensor:
        return model(request.cuda()).cpu()

    async def ask() -> None:
        request = torch.randn(4, 2048)
        torch.testing.assert_close(await answer(request), on_cpu(request), atol=1e-3, rtol=0)

    return ask


async def send_requests(clients: list) -> None:
    for _ in range(4):
        await asyncio.gather(*(ask() for ask in random.choices(clients, k=10)))


def main() -> None:
    with gpustream.Runtime(make_slices()) as runtime:
        clients = [load(runtime[name]) for name in NAMES]
        asyncio.run(send_requests(clients))
        for name in NAMES:
            stats = runtime[name].memory_stats()
            swapped_mib, count = stats["swapped_bytes"] // MIB, stats["swap_outs"]
            print(f"{name}: left the card {count} times, and has {swapped_mib} MiB on the host")


if __name__ == "__main__":
    main()
