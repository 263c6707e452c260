"""The strings of a program that are configs or servers' commands."""

from __future__ import annotations

import re
import shlex
from typing import Any

from gpustream._util.unreadable import Unreadable
from gpustream.config.schema import MESSAGE_FIELDS, SCALAR_FIELDS, ConfigProto
from gpustream.deployed.parts import Part
from gpustream.deployed.python.values import Call, Unknown, first_unknown, within

_FIELDS = ConfigProto.DESCRIPTOR.fields
_KEYS = "|".join(name for field in _FIELDS for name in (field.name, field.json_name))
_CONFIG = re.compile(
    rf"^[ \t]*(?:(?:{MESSAGE_FIELDS}|platform_configs):? *(?:\{{(?!\w*\}})|<)"
    rf"|(?:{SCALAR_FIELDS}): *(?:true|false|-?\d+)\b"
    r"|\[\[slice\]\]|(?:platform|backend): *.tensorflow)"
    rf'|\A\s*\{{\s*"(?:{_KEYS})"\s*:|(?:tensorflow_model_server|tritonserver)[\s\\]+--',
    re.MULTILINE,
)
_SERVER = re.compile(r"(^|/)(tensorflow_model_server|tritonserver)$|^tensorflow/serving\b")


def is_sign(text: str) -> bool:
    return len(text) > 11 and bool(_CONFIG.search(text) or _SERVER.search(text))


class Texts:
    def __init__(self) -> None:
        self.written: dict[str, Part] = {}
        #: A shell script that starts the servers as the program does, and on the same lines.
        self.script = ""
        self.refusals: list[Unreadable] = []

    def add(self, text: Any, line: int, last_line: int) -> None:
        if isinstance(text, str) and len(text) > 12 and _CONFIG.search(text):
            # After an opening """\ the text starts on the next line.
            skipped = last_line - line - text.count("\n")
            keeps_lines = skipped in (0, 1)
            self.written[text] = Part(text, line + skipped * keeps_lines, keeps_lines=keeps_lines)

    def derive(self, operands: list[Any], result: Any, line: int) -> Any:
        """Gives `result`. It is made of `operands`, which are then no configs by themselves."""
        pieces = within(operands) if self.written and isinstance(result, str | Unknown) else []
        sources = [self.written.pop(p) for p in pieces if isinstance(p, str) and p in self.written]
        if isinstance(result, Unknown) and sources:
            self.refusals.append(result.refusal("part of the config's text", line))
        elif sources:
            is_same_shape = sources[0].text.count("\n") == result.count("\n")
            self.written[result] = Part(result, sources[0].line, "", is_same_shape)
        else:
            self.add(result, line, line)
        return result

    def start(self, function: str, call: Call, env: Any) -> None:
        """Add a call of `subprocess` or its kin to the script, if it starts a server."""
        if function in ("wait", "communicate") and self.script:
            self.script += "wait; "
        variables = env if isinstance(env, dict) else {"CUDA_VISIBLE_DEVICES": env}
        for command in (*call.values, call.keywords.get("args")):
            if not any(isinstance(word, str) and is_sign(word) for word in within(command)):
                continue
            if unknown := first_unknown(command):
                self.refusals.append(unknown.refusal("the server's command", call.line))
            elif isinstance(command, list | tuple | str):
                self.written.pop(str(command), None)
                text = command if isinstance(command, str) else shlex.join(map(str, command))
                self.script += "\n" * (call.line - 1 - self.script.count("\n"))
                for name, value in variables.items():
                    word = shlex.quote(value) if isinstance(value, str) else "$UNKNOWN"
                    self.script += f"{name}={word} "
                in_background = function.lower() == "popen" or text.rstrip().endswith("&")
                self.script += text.strip().rstrip("&") + (" & " if in_background else "; ")
