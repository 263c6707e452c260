"""The server that a Dockerfile's last stage starts."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field

from gpustream._util.unreadable import Unreadable
from gpustream.config.notices import Fails, Found, Notice
from gpustream.deployed.parts import Part, TextReader
from gpustream.deployed.servers.images import SERVING_ENTRY
from gpustream.deployed.servers.launch import (
    SERVERS,
    SETTING_FLAG,
    Launch,
    Word,
    assumed,
    no_config,
    unknown,
)
from gpustream.deployed.servers.processes import Processes
from gpustream.deployed.servers.shell import Script
from gpustream.deployed.servers.shell_syntax import Variables

_MAX_VARIABLES = 1000
_HEREDOC = re.compile(r"""<<-?["']?(\w+)["']?""")


@dataclass
class _Stage:
    image: str = ""
    line: int = 1
    env: dict[str, Word] = field(default_factory=dict)
    files: dict[str, Part] = field(default_factory=dict)
    entrypoint: list[Word] | None = None
    command: list[Word] = field(default_factory=list)
    inherits_command: bool = True


def read_dockerfile(text: str, reader: TextReader) -> list[Found]:
    stage, stages, arguments = _Stage(), dict[str, _Stage](), dict[str, Word]()
    for verb, part in _instructions(text):
        if len(arguments) + len(stage.env) > _MAX_VARIABLES:
            cause = f"more variables than the limit of {_MAX_VARIABLES:,}"
            raise Unreadable("too-many-variables", cause, part.line)
        variables, has_heredoc = Variables(arguments | stage.env), "<<" in part.text
        if verb == "FROM":
            image, *rest = re.sub(r"--\S+", "", variables.expand(part.text)).split() or [""]
            stage = copy(stages.get(image, _Stage(Word(image, 0).text, part.line)))
            stage.env, stage.files = dict(stage.env), dict(stage.files)
            stage.inherits_command = True
            stages[rest[-1] if rest else ""] = stage
        elif verb == "ENV":
            stage.env.update(_pairs(part, variables))
        elif verb == "ARG":
            for name, word in _pairs(part, variables):
                has_default = "=" in part.text
                value = assumed(name, word.marked) if has_default else unknown(name)
                if has_default or name not in arguments:
                    arguments[name] = Word(value, word.line)
        elif verb == "ENTRYPOINT":
            stage.entrypoint, stage.line = _command(part), part.line
            stage.command = [] if stage.inherits_command else stage.command
        elif verb == "CMD":
            stage.command, stage.line, stage.inherits_command = _command(part), part.line, False
        elif verb in ("ADD", "COPY") and "tf_serving_entrypoint" in part.text and not has_heredoc:
            stage.files[SERVING_ENTRY] = Part("#! of another file", part.line)
        elif verb in ("RUN", "COPY") and (has_heredoc or ">" in part.text):
            if verb == "COPY":  # COPY <<EOF PATH
                part.text = re.sub(r"^.*?(<<\S+) +", r"cat \1 >", part.text, count=1)
            Script(Launch([], part.line, variables.values, stage.files), part)
        if verb == "RUN" and re.search(r"(?i)cuda|tensorflow.gpu", part.text):
            stage.image += "+cuda" * ("tensorflow/tensorflow" in stage.image)  # no CPU build now
    processes = Processes(reader)
    processes.start(_launch(stage))
    processes.read_parts(stage.files.values())
    if found := processes.results():
        return found
    raise no_config("Dockerfile")


def _launch(stage: _Stage) -> Launch:
    launch = Launch([], stage.line, stage.env, stage.files, stage.image)
    if SERVING_ENTRY in stage.files and stage.entrypoint is None:
        stage.entrypoint = [Word(SERVING_ENTRY, stage.line)]
    if stage.entrypoint and stage.entrypoint[0] == Word("sh", 0):
        for word in stage.command:
            for flag in SETTING_FLAG.findall(word.text):
                message = "An ENTRYPOINT that is not a list ignores this CMD."
                launch.note(Notice("limit-lost", message, "Write it as a list.", flag), word.line)
        stage.command = []
    launch.set_command(stage.entrypoint, stage.command)
    return launch


def _instructions(text: str) -> Iterator[tuple[str, Part]]:
    """Each instruction with its continued lines, of which comments and empty ones are blanked."""
    lines = enumerate(text.split("\n"), 1)
    for number, line in lines:
        if not (start := re.match(r"\s*([A-Za-z]+)\s+(.*)", line)):
            continue
        body = [start[2].rstrip()]
        while body[-1].endswith("\\") and (following := next(lines, None)):
            is_skipped = following[1].lstrip()[:1] in ("", "#")
            body.append("\\" if is_skipped else following[1].rstrip())
        if heredoc := _HEREDOC.search("\n".join(body)):
            while body[-1].strip() != heredoc[1] and (following := next(lines, None)):
                body.append(following[1])
        yield start[1].upper(), Part("\n".join(body), number)


def _pairs(part: Part, variables: Variables) -> Iterator[tuple[str, Word]]:
    try:
        words = shlex.split(part.text.replace("\\\n", ""))
    except ValueError:
        raise Unreadable("quote-open", "a quote is never closed", part.line) from None
    if words and "=" not in words[0]:  # the older `ENV NAME value`
        words = [f"{words[0]}={' '.join(words[1:])}"]
    for word in words:
        name, _, value = word.partition("=")
        yield name, Word(variables.expand(value), part.line_of(name))


def _command(part: Part) -> list[Word]:
    try:
        words = json.loads(part.text.replace("\\\n", ""))
    except (ValueError, RecursionError):
        words = None
    if isinstance(words, list) and all(isinstance(word, str) for word in words):
        return [Word(word, part.line_of(word[:40])) for word in words]
    if re.match(r"""\[\s*["']""", part.text) and any(name in part.text for name in SERVERS):
        raise Fails(
            "not-a-json-list",
            "this is not a JSON list, so Docker hands it to a shell, which "
            "cannot run it; use double quotes, and end each line but the last in \\",
            part.line,
        )
    return [Word("sh", 0), Word("-c", 0), Word(part.text, part.line)]
