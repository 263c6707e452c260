"""What a process is started with, as far as a file says.

What the file leaves open, such as a shell variable that it never sets, stays in the text as a
mark. So it costs nothing until it reaches a setting.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from gpustream._util.unreadable import Unreadable
from gpustream._util.wording import excerpt
from gpustream.config.field_lines import FieldLines
from gpustream.config.notices import GpuRequest, NoConfig, Notice, ReadConfig
from gpustream.config.schema import ConfigProto
from gpustream.deployed.parts import Part
from gpustream.deployed.servers import images
from gpustream.deployed.variables import known_variables, value_unknown

MASK = "NVIDIA_VISIBLE_DEVICES"
MASKS = (MASK, "CUDA_VISIBLE_DEVICES")
TRITON = ("tritonserver", "trtserver")
SERVERS = ("tensorflow_model_server", "tf_serving_entrypoint.sh", *TRITON)
SETTING_FLAG = re.compile(
    r"--(?:per_process_gpu_memory_fraction|tensorflow_\w{1,20}_(?:parallelism|file)"
    r"|platform_config_file|backend-config[= ]\W?tensorflow|tf-gpu-memory-fraction)"
)

# Characters for private use, which no script holds.
_UNKNOWN, _DECISIVE, _ASSUMED, _END = "\ue000", "\ue001", "\ue002", "\ue003"
_MARK = re.compile(f"([{_UNKNOWN}{_DECISIVE}{_ASSUMED}])([^{_END}]*){_END}+")
_TRY_OTHERS = "Check other values too."
_AS_WRITTEN = "It is read with the file's own value, which the shell or a sourced file may replace."

#: Which way each choice must go for a command to run, such as the arm of an `if`.
Branch: TypeAlias = dict[object, object]


def no_config(kind: str) -> NoConfig:
    cause = (
        f"no config was found: this {kind} starts neither TF Serving nor Triton itself, and gives "
        "no process a variable of TensorFlow's"
    )
    return NoConfig(f"no-server-in-{kind.lower()}", cause)


def unknown(written: str, *possible_values: str) -> str:
    """The mark for a value that is not known, though it may be one of `possible_values`."""
    is_decisive = any(_DECISIVE in each or SETTING_FLAG.search(each) for each in possible_values)
    name = re.sub(r"[^\w.:/-]+", "_", written).strip("_")[:40] or "@"
    return f"{_DECISIVE if is_decisive else _UNKNOWN}{name}{_END}"


def unknown_in_turn(name: str, turn: int, *possible_values: str) -> str:
    """The mark for a loop's variable, which differs from turn to turn and is shown the same."""
    return unknown(name, *possible_values) + _END * turn


def assumed(name: str, default: str) -> str:
    """`default`, marked as holding only while the variable `name` is unset."""
    return f"{_ASSUMED}{name}{_END}{default}"


def shown(text: str) -> str:
    """`text` with a `$NAME` for each thing that is not known."""
    return _MARK.sub(lambda mark: "" if mark[1] == _ASSUMED else f"${mark[2]}", text)


def is_known(text: str) -> bool:
    return _UNKNOWN not in text and _DECISIVE not in text


class Word(NamedTuple):
    marked: str
    line: int

    @property
    def text(self) -> str:
        return shown(self.marked)


@dataclass
class Launch:
    """A command. `files` are those that the same document writes or mounts, by path."""

    words: list[Word]
    line: int
    env: dict[str, Word] = field(default_factory=dict)
    files: dict[str, Part] = field(default_factory=dict)
    image: str = ""  # "?" in a container whose image is not known
    place: str = ""
    notices: tuple[Notice, ...] = ()
    places: tuple[tuple[str, int], ...] = ()  # the lines of the notices and of the request
    gpu_request: GpuRequest | None = None
    asks_for_gpus: bool | None = None  # None outside a container, or where the file does not tell
    is_in_shell: bool = False  # a script runs it, so it does not go to the image's entry point
    job: object = None  # set if it runs on while the file's next commands start
    is_detached: bool = False  # so that only Docker can stop it
    branch: Branch = field(default_factory=dict)
    claims: frozenset[str] = frozenset()  # its container's name and published ports
    is_repeated: bool = False  # by a loop with an unknown number of turns
    is_elsewhere: bool = False  # on GPUs that are not known to be those of the other commands

    def set_command(self, entry_point: list[Word] | None, arguments: Iterable[Word]) -> None:
        """A container's command. With no entry point of its own, the image's stays."""
        if entry_point is None:
            entry_point = [Word(each, self.line) for each in images.entry_point(self.image)]
        self.words = [*entry_point, *arguments]

    def note(self, notice: Notice, line: int) -> None:
        self.notices += (notice,)
        self.places += ((notice.field, line),)

    def around(self, read: ReadConfig) -> ReadConfig:
        """`read` in this process, with its variables and its GPUs."""
        values = {name: w.text if is_known(w.marked) else None for name, w in self.env.items()}
        env, notices = known_variables(values)
        notices += (
            Notice("value-unknown", _AS_WRITTEN, _TRY_OTHERS, name)
            for name in env
            if _ASSUMED in self.env[name].marked
        )
        request, mask = self.gpu_request, env.get(MASK, "")
        if images.is_cpu_build(self.image):
            sets_options = read.config.gpu_options.ByteSize() or "TF_FORCE_GPU_ALLOW_GROWTH" in env
            count = int(bool(self.asks_for_gpus or sets_options))
            request = GpuRequest(excerpt(self.image, 120), count, is_cpu_build=True)
            env = {name: value for name, value in env.items() if name not in MASKS}
        elif self.asks_for_gpus is False and MASK not in self.env:
            request = GpuRequest("", 0)
        elif self.asks_for_gpus and re.fullmatch(r"[0-9]{1,4}(,[0-9]{1,4})*", mask):
            request = GpuRequest(MASK, max(map(int, mask.split(","))) + 1, is_by_index=True)
        places = [*((name, word.line) for name, word in self.env.items()), *self.places]
        return replace(
            read,
            notices=tuple(dict.fromkeys((*self.notices, *read.notices, *notices))),
            lines=FieldLines.of([*places, *read.lines.places()]),
            env={**env, **read.env},
            gpu_request=request,
        )


class Settings:
    """Collects the config that a server makes of its arguments."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.config = ConfigProto()
        self.notices: list[Notice] = []
        self.places: list[tuple[str, int]] = []
        self.refusal_to_use: Unreadable | None = None

    def note(self, notice: Notice, word: Word) -> None:
        self.notices.append(notice)
        self.places.append((notice.field, word.line))

    def text(self, word: Word, name: str) -> str:
        """The value of a setting, which has to be known."""
        for kind, variable in _MARK.findall(word.marked):
            if kind != _ASSUMED:
                raise Unreadable(
                    "variable-unknown",
                    f"{name} depends on ${variable}, which this file does not "
                    "set to one known value; write it, or check the file once it is filled in",
                    word.line,
                    field=f"${variable}",
                )
            message = f"It is read as if ${variable} were unset, so with its default."
            self.note(Notice("value-unknown", message, _TRY_OTHERS, name, word.line), word)
        if "{{" in word.marked:
            raise Unreadable("template", f"{name} is a template; render the file first", word.line)
        return word.text

    def integer(self, word: Word, name: str) -> int:
        text = self.text(word, name)
        if not re.fullmatch(r"\s*[+-]?[0-9]{1,9}", text):
            raise self.refusal(word, name, "a whole number")
        return int(text)

    def fraction(self, word: Word, name: str) -> float:
        """Both servers keep it in a 32-bit float on its way to the config's double."""
        text = self.text(word, name)
        if not re.fullmatch(r"\s*[+-]?([0-9]{1,9}\.?[0-9]*|\.[0-9]+)([eE][+-]?0?[0-9])?", text):
            raise self.refusal(word, name, "a number such as 0.4")
        return float(struct.unpack("f", struct.pack("f", float(text)))[0])

    def refusal(self, word: Word, name: str, expected: str) -> Unreadable:
        hint = "; give each flag as an argument of its own" if " --" in word.text else ""
        hint += (
            "; no shell runs here, so no variable is filled in"
            if word.marked.startswith("$")
            else ""
        )
        cause = f'{name} takes {expected}, found "{excerpt(word.text)}"{hint}'
        return Unreadable("wrong-flag-value", cause, word.line)

    def set(self, path: str, value: object, word: Word | None) -> None:
        """Set a field. A default makes no empty message around it."""
        *outer, name = path.split(".")
        message = self.config
        for step in outer:
            message = getattr(message, step)
        if getattr(message, name) != value:
            setattr(message, name, value)
        if word:
            self.places.append((path, word.line))

    def ignored(self, word: Word, name: str, message: str, fix: str) -> None:
        """It is an error if the server then runs without its limit."""
        code = "limit-lost" if "fraction" in f"{name} {fix}" else "flag-ignored"
        self.note(Notice(code, message, fix, name), word)

    def check_open_arguments(self, words: Iterable[Word]) -> None:
        """Speak of each argument that could be any flag at all."""
        for word in words:
            if _DECISIVE in word.marked:
                raise Unreadable(
                    "flags-on-branch",
                    f"the flags in {excerpt(word.text)} depend on a branch; "
                    "check each command by itself",
                    word.line,
                )
            if word.marked.startswith(_UNKNOWN) and _MARK.fullmatch(word.marked):
                self.note(value_unknown(word.text, "so any flags in it were not checked"), word)

    def result(self, form: str) -> ReadConfig:
        launch, lines = self.launch, FieldLines.of(self.places)
        read = ReadConfig(self.config, form, place=launch.place, line=launch.line, lines=lines)
        return launch.around(
            replace(read, notices=tuple(self.notices), refusal=self.refusal_to_use)
        )
