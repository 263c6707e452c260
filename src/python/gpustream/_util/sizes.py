"""Amounts of memory, as people write and read them."""

from __future__ import annotations

import operator
import re
from typing import Any

from gpustream._util.wording import quote
from gpustream.errors import InputError

MIB = 1 << 20
MAX_SIZE_BYTES = 1 << 50

_MAX_CHARACTERS = 64
_UNIT_BYTES = {
    **dict.fromkeys(("", "b", "byte", "bytes"), 1),
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{
        f"{prefix}{end}": 1024**power
        for power, prefix in enumerate("kmgt", 1)
        for end in ("ib", "i")
    },
}
_SIZE = re.compile(
    r"\+?(?=\.?[0-9])(?P<whole>[0-9]+(?:_[0-9]+)*)?(?:\.(?P<decimals>[0-9]*))?"
    r"(?:e\+?(?P<exponent>[0-9]{1,2}))?\s*(?P<unit>[a-z]*|%)"
)
_EXAMPLES = 'write bytes, or text such as "8GiB", "500MB" or "50%"'


def parse_size(value: object, total_bytes: int) -> int:
    """`value` in bytes, rounded down: an integer, "8GiB", "8GB", or "50%" of `total_bytes`."""
    numerator, denominator, is_share = _parse(value)
    return numerator * (total_bytes if is_share else 1) // denominator


def absolute_size(value: object) -> int | None:
    """`value` in bytes, or None for a percentage."""
    numerator, denominator, is_share = _parse(value)
    return None if is_share else numerator // denominator


def format_size(nbytes: int) -> str:
    """For messages and tables: MiB, as configs and nvidia-smi have it."""
    if nbytes % MIB == 0:
        return f"{nbytes // MIB:,} MiB"
    return f"{nbytes:,} bytes" if abs(nbytes) < MIB else f"{nbytes / MIB:,.1f} MiB"


def _parse(value: Any) -> tuple[int, int, bool]:
    """The size as an exact ratio, and whether it is a share of the card and not bytes."""
    denominator, is_share = 1, False
    if isinstance(value, str):
        numerator, denominator, is_share = _parse_text(value)
    elif isinstance(value, float) and 0 < value <= 1:
        raise _refusal(value, f'for a share of the card write "{value * 100:g}%"')
    elif isinstance(value, float) and abs(value) < float("inf") and (value > MIB or value % 1 == 0):
        numerator = int(value)  # 8e9, or a total times 0.3
    else:
        try:
            numerator = operator.index(value)
        except TypeError:
            raise _refusal(value, _EXAMPLES) from None
    if isinstance(value, bool):
        raise _refusal(value, _EXAMPLES)
    if is_share and not 0 < numerator <= denominator:
        raise _refusal(value, "a percentage must be above 0 and at most 100")
    if not is_share and not 1 <= numerator // denominator <= MAX_SIZE_BYTES:
        raise _refusal(value, "it must be from 1 byte to 1,024 TiB")
    return numerator, denominator, is_share


def _parse_text(value: str) -> tuple[int, int, bool]:
    text = value.strip().lower()
    if len(text) > _MAX_CHARACTERS:
        raise _refusal(value, f"it is longer than {_MAX_CHARACTERS} characters")
    if not (match := _SIZE.fullmatch(text)):
        if text.startswith("-"):
            raise _refusal(value, "it must be positive")
        if "," in text:
            raise _refusal(value, "a comma could mean thousands or decimals; use a point or none")
        raise _refusal(value, _EXAMPLES)
    decimals, unit = match["decimals"] or "", match["unit"]
    numerator = int((match["whole"] or "0") + decimals) * 10 ** int(match["exponent"] or 0)
    denominator = 10 ** len(decimals)
    if unit == "%":
        return numerator, denominator * 100, True
    if unit in ("k", "m", "g", "t"):
        prefix = unit.upper()
        raise _refusal(
            value, f"write {prefix}iB for powers of 1024 or {prefix}B for powers of 1000"
        )
    if unit not in _UNIT_BYTES or (_UNIT_BYTES[unit] == 1 and decimals and not match["exponent"]):
        raise _refusal(value, _EXAMPLES)
    return numerator * _UNIT_BYTES[unit], denominator, False


def _refusal(value: object, cause: str) -> InputError:
    return InputError(f"{quote(value)} is not a size: {cause}")
