"""What several of PyTorch's tests do."""

from support import MIB


def take(torch, mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def multiply(torch, **options):
    square = torch.ones(64, 64, device="cuda", **options)
    return square @ square


def in_use_mib(device):
    return device.memory_stats()["in_use_bytes"] // MIB
