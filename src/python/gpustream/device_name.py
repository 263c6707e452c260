"""TensorFlow's device strings."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from gpustream.errors import InputError

_MAX_LENGTH = 1024
_MAX_NUMBER = 2**31 - 1
_WORD = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_PHYSICAL = re.compile(r"(?:(.+)/|/?)physical_device:(\w+)(:\d+)?")
_SHORT_TYPES = ("CPU", "GPU", "TPU")  # these may be written without "device:"


@dataclass(frozen=True, kw_only=True)
class DeviceName:
    """A full or partial device name. A part that is None stands for any.

    `DeviceName.parse("/gpu:0")` reads one, and `str()` gives its canonical form, "/device:GPU:0".
    """

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    device_type: str | None = None
    device_index: int | None = None

    def __post_init__(self) -> None:
        for part in ("job", "device_type"):
            word = getattr(self, part)
            if word is not None and not (isinstance(word, str) and _WORD.fullmatch(word)):
                raise InputError(
                    f"{part} is {word!r}; it must be a letter, then letters, digits or underscores"
                )
        for part in ("replica", "task", "device_index"):
            number = getattr(self, part)
            if number is not None and not (type(number) is int and 0 <= number <= _MAX_NUMBER):
                raise InputError(f"{part} is {number!r}; it must be from 0 to {_MAX_NUMBER}")
        if self.device_type in ("cpu", "gpu"):
            object.__setattr__(self, "device_type", self.device_type.upper())

    @classmethod
    def parse(cls, name: str | DeviceName) -> DeviceName:
        """Reads "/job:ps/task:1/device:CPU:0", "/device:GPU:*", "/gpu:0", "GPU:0", "" and the like.

        Raises InputError if `name` is no device name.
        """
        if isinstance(name, DeviceName):
            return name
        if not isinstance(name, str):
            raise InputError(f"a device name is a string, not {type(name).__name__}")
        if len(name) > _MAX_LENGTH:
            raise InputError(f"{name[:40]!r}... is longer than {_MAX_LENGTH} characters")
        if meant := logical_spelling(name):
            raise InputError(
                f"{name!r} names a physical device, which no op can ask for; write {meant}"
            )
        try:
            parts = _split(name)
            return cls(
                job=parts.get("job"),
                replica=_number(parts, "replica"),
                task=_number(parts, "task"),
                device_type=parts.get("device_type"),
                device_index=_number(parts, "device_index"),
            )
        except InputError as error:
            raise InputError(f"{name!r} is not a device name: {error}") from None

    def __str__(self) -> str:
        address = (("job", self.job), ("replica", self.replica), ("task", self.task))
        text = "".join(f"/{part}:{value}" for part, value in address if value is not None)
        if self.device_type is None and self.device_index is None:
            return text
        index = "*" if self.device_index is None else self.device_index
        return f"{text}/device:{self.device_type or '*'}:{index}"

    def merge(self, other: str | DeviceName) -> DeviceName:
        """This name with the parts that `other` sets, as when `other` is the inner `tf.device`."""
        return DeviceName(**{**vars(self), **DeviceName.parse(other)._set_parts()})

    def matches(self, other: str | DeviceName) -> bool:
        """Whether `other` has every part that this name sets: "/gpu:*" matches "/gpu:1"."""
        return self._set_parts().items() <= DeviceName.parse(other)._set_parts().items()

    def _set_parts(self) -> dict[str, Any]:
        return {part: value for part, value in vars(self).items() if value is not None}


def logical_spelling(name: str) -> str | None:
    """For "/physical_device:GPU:0", as `list_physical_devices` gives it, "/device:GPU:0"."""
    physical = _PHYSICAL.fullmatch(name.strip())
    return physical and f"{physical[1] or ''}/device:{physical[2].upper()}{physical[3] or ''}"


def _split(name: str) -> dict[str, str]:
    """The text of each part that `name` sets."""
    parts: dict[str, str] = {}
    for segment in filter(None, name.strip().split("/")):
        key, *values = segment.split(":")
        if key.upper() in _SHORT_TYPES:
            key, values = "device", [key.upper(), *values]
        if key == "device" and len(values) in (1, 2):
            given = dict(zip(("device_type", "device_index"), values, strict=False))
        elif key in ("job", "replica", "task") and len(values) == 1:
            given = {key: values[0]}
        else:
            raise InputError(
                f"{segment!r} is none of job:NAME, replica:N, task:N, device:TYPE:N, cpu:N, gpu:N"
            )
        for part, value in given.items():
            if parts.setdefault(part, value) != value:
                raise InputError(f"{part} is both {parts[part]!r} and {value!r}")
    return {part: value for part, value in parts.items() if value != "*"}


def _number(parts: dict[str, str], part: str) -> int | None:
    digits = parts.get(part)
    if digits is not None and not (digits.isascii() and digits.isdigit()):
        raise InputError(f"{part} is {digits!r}; it must be a whole number or *")
    return None if digits is None else int(digits)
