"""What reading gives: a config, where it stands in its file, and what there is to say about it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from gpustream._util.unreadable import Unreadable
from gpustream.config.field_lines import FieldLines

if TYPE_CHECKING:
    from gpustream.config.schema import ConfigProto

Severity: TypeAlias = Literal["error", "warning", "note"]

FIELD_CODES = ("unknown-field", "removed-field")
NOTICE_CODES: Mapping[str, Severity] = {
    **dict.fromkeys(("text-encoding", "pasted-characters", *FIELD_CODES), "warning"),
    "code-fails": "error",
    "flag-ignored": "warning",
    "flag-overwrites-file": "warning",
    "limit-lost": "error",
    "setting-unchecked": "warning",
    "value-unknown": "note",
}


class NoConfig(Unreadable):
    """The content is no config at all, as opposed to a broken one."""


class Fails(Unreadable):
    """The content was understood, and on every host it stops before it has a config."""


def several_configs(lines: Sequence[int]) -> Unreadable:
    """For a file that holds different configs, on these lines, where one is needed."""
    cause = "the file holds more than one config; keep the one that is meant"
    return Unreadable("several-configs", cause, next(iter(lines), None), other_lines=lines[1:])


@dataclass(frozen=True)
class GpuRequest:
    """What a container asks for: `count` of a Kubernetes resource, or of GPUs through Docker."""

    field: str
    count: int
    mig_profile: str = ""
    is_by_index: bool = False  # a variable picks them, and the host needs at least `count`
    is_cpu_build: bool = False  # `field` is an image that can use no GPU
    others_in_pod: int = 0  # what the pod's other containers take of the same host


@dataclass(frozen=True, eq=False)
class Together:
    """Servers that run at the same time, or may. A config is there once for each of its copies."""

    servers: tuple[ReadConfig, ...]
    is_certain: bool


@dataclass(frozen=True)
class Notice:
    """Something about the input that did not stop it from being read."""

    code: str
    message: str
    fix: str
    field: str = ""
    line: int | None = None

    def __str__(self) -> str:
        return f"line {self.line}: {self.message}" if self.line else self.message

    @property
    def severity(self) -> Severity:
        return NOTICE_CODES[self.code]


@dataclass(frozen=True)
class ReadConfig:
    """A config, the form that it came in and the name that messages give its source."""

    config: ConfigProto
    form: str
    source: str = ""
    notices: tuple[Notice, ...] = ()
    #: What else the file holds, such as the other settings of a serving config.
    left_out: tuple[str, ...] = ()
    #: Which part of its file it is, such as "Deployment tagger, container serving".
    place: str = ""
    line: int | None = None
    lines: FieldLines = field(default_factory=FieldLines, compare=False, repr=False)
    #: The variables that the file sets for the process.
    env: Mapping[str, str] = field(default_factory=dict)
    gpu_request: GpuRequest | None = None
    #: For a server: each set of its file's servers that it runs in.
    together: list[Together] = field(default_factory=list, compare=False, repr=False)
    #: Planning's Slices, if that is what was read. `config` is then empty, because their sizes may
    #: depend on the card.
    slices: tuple[Any, ...] | None = None
    pace_depth: int | None = None
    #: For tf.config and Triton: the config, and what goes wrong, on a host with so many GPUs.
    on_host: Callable[[int], ReadConfig] | None = field(default=None, compare=False, repr=False)
    #: For a program: the other times that its process makes devices. `place` names the call.
    earlier: tuple[ReadConfig, ...] = ()
    later: tuple[ReadConfig, ...] = ()
    #: Why `config` is not all that the file means. It can be checked, but not used or written.
    refusal: Unreadable | None = field(default=None, compare=False)

    @property
    def title(self) -> str:
        return f"{self.source} ({self.place})" if self.place else self.source

    @property
    def may_be_session_file(self) -> bool:
        """Whether TF Serving could take it as its --tensorflow_session_config_file."""
        return self.form == "text"

    def line_of(self, path: str) -> int | None:
        """The line that sets a field or a variable, or else the nearest that encloses it."""
        return self.lines.find(path) or self.line

    def for_gpu_count(self, count: int) -> ReadConfig:
        if self.on_host is None:
            return self
        there = self.on_host(count)
        notices = tuple(dict.fromkeys((*self.notices, *there.notices)))
        return replace(
            self, config=there.config, notices=notices, earlier=there.earlier, later=there.later
        )


#: One of a file's configs, or why that one cannot be read.
Found: TypeAlias = ReadConfig | Unreadable
