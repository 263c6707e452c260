"""What reading a config has to say besides the config."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpustream.config.schema import ConfigProto

FIELD_CODES = ("unknown-field", "removed-field")
NOTICE_CODES = ("text-encoding", "pasted-characters", *FIELD_CODES)


@dataclass(frozen=True)
class Notice:
    """Something about the input that did not stop it from being read."""

    code: str
    message: str
    fix: str


@dataclass(frozen=True)
class ReadConfig:
    """A config, the form that it came in and the name that messages give its source.

    `left_out` has the settings of an enclosing serving config or ServerDef that are not in it.
    """

    config: ConfigProto
    form: str
    source: str = ""
    notices: tuple[Notice, ...] = ()
    left_out: tuple[str, ...] = ()
