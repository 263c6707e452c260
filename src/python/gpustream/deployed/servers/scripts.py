"""Shell scripts, and the files that read like one: systemd units and lists of variables."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from gpustream._util.unreadable import Unreadable
from gpustream.config.notices import Found, Notice
from gpustream.deployed.parts import Part, TextReader
from gpustream.deployed.servers.launch import MASKS, SETTING_FLAG, Launch, no_config
from gpustream.deployed.servers.processes import Processes
from gpustream.deployed.servers.shell import Script
from gpustream.deployed.variables import TENSORFLOWS


def read_script(text: str, reader: TextReader) -> list[Found]:
    """A result for each process that a script sets up, and each config file that it writes."""
    is_script = text.startswith("#!")
    try:
        script = Script(Launch([], 1), Part(text if is_script else _as_script(text), 1))
    except Unreadable:
        if is_script or SETTING_FLAG.search(text):
            raise
        return []  # a log or prose, with an apostrophe
    processes = Processes(reader)
    unexported = tuple(_unexported(script, text))
    for launch in script.launches:
        processes.start(replace(launch, notices=(*launch.notices, *unexported)))
    processes.read_parts(script.files.values())
    found = processes.results()
    if not found and re.match(r"#!.*sh\b", text) and not re.search(r"(?i)config\w*=", text):
        raise no_config("script")
    return found


def _unexported(script: Script, text: str) -> Iterator[Notice]:
    """A warning for each variable of TensorFlow's that neither a command nor the script uses."""
    used = set(re.findall(r"\$\{?(\w+)", text)).union(*(each.env for each in script.launches))
    for name, word in script.values.items():
        if (TENSORFLOWS.match(name) or name in MASKS) and word.text and name not in used:
            message = "It is not exported, so no command gets it."
            yield Notice("flag-ignored", message, "Put `export` before it.", name, word.line)


def _as_script(text: str) -> str:
    if re.search(r"(?m)^\[Service\]", text):
        # As a function that nothing calls, a unit's command comes after all its variables.
        text = re.sub(r"(?m)^(;|(?!ExecStart=|Environment)\w+=).*", "", text)
        text = re.sub(r"(?m)^ExecStart=[-+!]*((?:.*\\\n)*.+)", r"ExecStart() { \1; }", text)
        return re.sub(r"(?m)^Environment=", "export ", text).replace("EnvironmentFile=", ". ")
    if not re.search(r"(?m)^(?![ \t]*(#|$)|\w+=)|docker run|serv\S* +-", text):
        # An env file, whose other values need not be quoted as in a shell.
        return re.sub(r"(?m)^((?:TF|CUDA|NVIDIA)_.*)|.+", lambda m: f"export {m[1] or ''}", text)
    # cmd, PowerShell and a transcript continue lines in their own ways.
    return re.sub(r"(?m) [`^]$", r" \\", re.sub(r"(?<=\\\n)> ", "", text))
