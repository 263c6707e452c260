"""TF Serving's flags, applied as `model_servers/server.cc` applies them."""

from __future__ import annotations

import posixpath
import re
from itertools import pairwise
from operator import attrgetter

from gpustream._util.unreadable import Unreadable
from gpustream._util.wording import excerpt, nearest
from gpustream.config.notices import Fails, Notice, ReadConfig
from gpustream.deployed.parts import Part, TextReader
from gpustream.deployed.servers.launch import Launch, Settings, Word, is_known, shown
from gpustream.deployed.variables import value_unknown

_FRACTION = "--per_process_gpu_memory_fraction"
_INTRA = "--tensorflow_intra_op_parallelism"
_INTER = "--tensorflow_inter_op_parallelism"
_BOTH = "--tensorflow_session_parallelism"
_SESSION_FILE = "--tensorflow_session_config_file"
_PLATFORM_FILE = "--platform_config_file"
FLAGS = (_FRACTION, _INTRA, _INTER, _BOTH, _SESSION_FILE, _PLATFORM_FILE)
_COMMAND = re.compile(rf"tensorflow_model_server|\.sh\b|{'|'.join(FLAGS)}")
_FLAG_INSIDE = re.compile(rf"\s({'|'.join(FLAGS)})")


def read_flags(launch: Launch, reader: TextReader) -> ReadConfig:
    settings = Settings(launch)
    settings.check_open_arguments(launch.words)
    flags = _given(settings)
    if _load(settings, flags, _PLATFORM_FILE, "serving", reader):
        for name in (name for name in flags if name != _PLATFORM_FILE):
            message = f"TF Serving ignores it beside {_PLATFORM_FILE}."
            settings.ignored(flags[name], name, message, "Set it in the platform config.")
        return settings.result("serving-flags")

    _load(settings, flags, _SESSION_FILE, "text", reader)
    fraction = settings.fraction(flags[_FRACTION], _FRACTION) if _FRACTION in flags else 0
    _overwrite(settings, "gpu_options.per_process_gpu_memory_fraction", fraction, flags, _FRACTION)
    counts = {name: _threads(settings, flags, name) for name in (_INTRA, _INTER, _BOTH)}
    if min(counts.values()) > 0:
        raise Fails(
            "thread-flags-clash",
            f"TF Serving does not start with {_BOTH} beside both {_INTRA} and {_INTER}; remove it",
            flags[_BOTH].line,
        )
    is_apart = counts[_INTRA] > 0 or counts[_INTER] > 0
    used = (_INTRA, _INTER) if is_apart else (_BOTH, _BOTH)
    for kind, name in zip(("intra", "inter"), used, strict=True):
        _overwrite(settings, f"{kind}_op_parallelism_threads", counts[name], flags, name)
    for name in (name for name, count in counts.items() if count and name not in used):
        when = "once one" if is_apart else "unless one"
        message = f"TF Serving ignores it {when} of the intra-op and inter-op flags is above 0."
        settings.ignored(flags[name], name, message, f"Give {_INTRA} and {_INTER} alone.")
    return settings.result("serving-flags")


def _threads(settings: Settings, flags: dict[str, Word], name: str) -> int:
    """A count that is not known has no bearing on the devices, so those are still checked."""
    try:
        return settings.integer(flags[name], name) if name in flags else 0
    except Unreadable as fault:
        if is_known(flags[name].marked):
            raise
        settings.refusal_to_use = fault
        settings.note(value_unknown(name, "so the thread counts were not checked"), flags[name])
        return 0


def _given(settings: Settings) -> dict[str, Word]:
    """The value of each flag. Serving prints an argument that it does not know, and runs on."""
    flags = {}
    for before, word in pairwise([Word("", 0), *settings.launch.words]):
        if word.text == "--":
            break
        name, equals, value = word.marked.partition("=")
        name = shown(name)
        if name in FLAGS and equals:
            flags[name] = Word(value, word.line)
        elif (before.text == "-c" and _COMMAND.search(word.text)) or word.text.endswith(".sh"):
            _swallowed(settings, word)
        elif inside := _FLAG_INSIDE.search(word.text):
            message = "It is inside another argument, so TF Serving never sees it."
            settings.ignored(word, inside[1], message, "Give each flag as an argument of its own.")
        elif name.startswith("-") and (meant := nearest(name.split()[0], FLAGS, 0.85)):
            message = "TF Serving does not know it in this spelling, and runs without it."
            settings.ignored(word, excerpt(name), message, f"Write {meant}=VALUE.")
    return flags


def _swallowed(settings: Settings, command: Word) -> None:
    """A script or a shell's command that has become an argument of the server."""
    message = (
        "The image's ENTRYPOINT stays and starts TF Serving. That gets this whole command as one "
        "argument, and ignores it."
    )
    fix = "Replace the entry point, or give only the flags, each as an item of a list."
    script = settings.launch.files.get(command.text, Part(command.text, command.line))
    script.is_read = True  # it never runs
    lost = _FLAG_INSIDE.findall(script.text)
    for name in lost or ["command"]:
        settings.note(Notice("limit-lost" if lost else "flag-ignored", message, fix, name), command)


def _overwrite(
    settings: Settings, path: str, value: float, flags: dict[str, Word], name: str
) -> None:
    in_file = attrgetter(path)(settings.config)
    if in_file and abs(in_file - value) > 1e-6:
        message = f"TF Serving overwrites the session file's {in_file:g} with {value:g}."
        fix = f"Pass {name}={in_file:g}, or use a platform config."
        code = "limit-lost" if name == _FRACTION and not value else "flag-overwrites-file"
        settings.notices.append(Notice(code, message, fix, path))
    settings.set(path, value, flags.get(name))


def _load(
    settings: Settings, flags: dict[str, Word], name: str, form: str, reader: TextReader
) -> bool:
    """Start from the file that a flag names, if it names one."""
    if name not in flags or not flags[name].text:
        return False
    part = _file(settings.launch.files, path := flags[name].text)
    if part is None:
        raise Unreadable(
            "file-elsewhere",
            f"TF Serving takes its settings from {excerpt(path, 120)}, "
            "which is not in this file; check that file, or put its ConfigMap in the same input",
            flags[name].line,
        )
    if not is_known(part.text):
        settings.text(Word(part.text, part.line), excerpt(path))
    part.text = shown(part.text)
    [read] = part.read(reader, form)
    if isinstance(read, Unreadable):
        raise read
    if read.form != form:
        cause = f"{name} takes a bare config in text format"
        raise Unreadable("not-a-bare-config", cause, flags[name].line)
    settings.config.CopyFrom(read.config)
    settings.notices += read.notices
    settings.places += read.lines.places()
    return True


def _file(files: dict[str, Part], path: str) -> Part | None:
    """A script may write a file by a relative name, so such a one is matched by its end."""
    path = posixpath.normpath(path)
    ends = [part for name, part in files.items() if path.endswith(f"/{name}")]
    return files.get(path) or (ends[0] if len(ends) == 1 else None)
