"""The sizes past which a config is refused."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpustream._util.limits import MAX_DEVICES
from gpustream._util.unreadable import Unreadable
from gpustream.errors import InputError

if TYPE_CHECKING:
    from gpustream.config.schema import ConfigProto

MAX_INPUT_BYTES = 16 << 20
MAX_DOCUMENT_CHARACTERS = 1 << 20  # TOML, YAML, Python and scripts, whose parsers are slow or large
MAX_SOURCE_TOKENS = 500_000
MAX_UNKNOWN_FIELDS = 10_000


def check_length(characters: int, what: str) -> None:
    if characters > MAX_DOCUMENT_CHARACTERS:
        raise Unreadable(f"{what} is limited to {MAX_DOCUMENT_CHARACTERS >> 20} MiB")


def too_many_devices(count: int) -> str:
    return f"asks for {count:,} devices, more than the limit of {MAX_DEVICES:,}"


def device_count_problem(config: ConfigProto) -> str | None:
    """What to say if `config` asks for too many devices."""
    options = config.gpu_options
    entries = options.experimental.virtual_devices
    gpus = options.visible_device_list.count(",") + 1
    counts = {
        "gpu_options.experimental.virtual_devices": (
            len(entries)
            if len(entries) > MAX_DEVICES
            else sum(len(entry.memory_limit_mb) or 1 for entry in entries)
        ),
        "gpu_options.visible_device_list": gpus,
        "gpu_options.experimental.num_virtual_devices_per_gpu": (
            options.experimental.num_virtual_devices_per_gpu * gpus
        ),
        # The count for "GPU" is a ceiling and not a request, so it may be any size.
        'device_count["CPU"]': config.device_count.get("CPU", 0),
    }
    for path, count in counts.items():
        if count > MAX_DEVICES:
            return f"{path} {too_many_devices(count)}"
    return None


def check_device_count(config: ConfigProto, source: str = "<config>") -> None:
    """Raise InputError if `config` asks for more than 1,024 devices."""
    if problem := device_count_problem(config):
        raise InputError(f"{source}: {problem}")
