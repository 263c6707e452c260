"""A config in text format."""

from __future__ import annotations

import re
from typing import Any

from gpustream._proto import text as text_format
from gpustream._proto.text_lines import whole_code
from gpustream._util.limits import MAX_DEVICES
from gpustream._util.unreadable import Unreadable
from gpustream.config.limits import too_many_devices


def parse_text(text: str, message: Any) -> None:
    """Fill a config or its wrapper from `text`, or raise Unreadable with the line and the cause."""
    if "virtual_devices" in text or "memory_limit_mb" in text:
        _check_device_mentions(whole_code(text))
    text_format.parse_text(text, message)


def _check_device_mentions(code: str) -> None:
    """Parsing a million devices would take half a minute, so count them first."""
    lists = re.findall(r"memory_limit_mb\s*:\s*\[([^]]*)", code)
    limits = code.count("memory_limit_mb") + sum(items.count(",") for items in lists)
    count = max(limits, code.count("virtual_devices"))
    if count > 4 * MAX_DEVICES:  # a rough count; nearer the limit, the parsed config decides
        raise Unreadable(too_many_devices(count))
