"""Protobuf messages as the code builds them: dicts, which may hold what is not known."""

from __future__ import annotations

from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

from gpustream._proto import field_hints
from gpustream._proto.descriptors import PARSE_ERRORS, is_map, is_repeated
from gpustream._proto.text import parse_text
from gpustream._util.unreadable import Unreadable
from gpustream._util.wording import excerpt
from gpustream.config.field_lines import FieldLines
from gpustream.config.formats import wire
from gpustream.config.formats.json_mapping import load_json, parse_dict
from gpustream.config.notices import Fails, Notice, ReadConfig
from gpustream.config.schema import SCHEMA, ConfigProto
from gpustream.deployed.python.values import MAX_ITEMS, Call, Raised, Unknown, first_unknown, within

CONFIG, OPTIONS = "tensorflow.ConfigProto", "tensorflow.GPUOptions"
ENTRIES = "gpu_options.experimental.virtual_devices"


class Message(dict[str, Any]):
    def __init__(self, kind: str, line: int) -> None:
        self.kind, self.line, self.lines = kind, line, dict[str, int]()
        #: What lies under its fields, in order: other messages, text or bytes to parse, Unknowns.
        self.layers: list[Any] = []
        self.weight = 1  # of all that has been copied into it

    def __bool__(self) -> bool:
        return True

    def field(self, name: str) -> Any:
        descriptor = SCHEMA.pool.FindMessageTypeByName(self.kind)
        if name in self or not (field := descriptor.fields_by_name.get(name)):
            return self.get(name, enum_number(f"{self.kind}.{name}"))
        if is_map(field):
            return self.setdefault(name, {})
        if is_repeated(field):
            return self.setdefault(name, [])
        if field.message_type:
            return self.setdefault(name, Message(field.message_type.full_name, 0))
        return Unknown() if self.layers else field.default_value

    def store(self, name: str, value: Any, line: int) -> None:
        if isinstance(self.field(name), dict | list):
            raise Raised("AttributeError", line, f"protobuf does not allow assigning to {name}")
        self[name], self.lines[name] = value, line

    def call(self, method: str, call: Call) -> Message:
        """A method or a parser that changes it, or with no name its constructor."""
        self.weight += sum(getattr(each, "weight", 0) for each in within(call))
        if self.weight > MAX_ITEMS:
            raise Unreadable("too-large", "the config is too large", call.line)
        if method and method not in ("CopyFrom", "ParseFromString", "Clear"):
            self.layers = [_copied(self)]
        elif method:
            self.layers = []
        self.clear()
        self.layers += [*map(_copied, call.values[:1]), call.rest]
        self.update({name: _copied(value) for name, value in call.keywords.items()})
        self.line, self.lines[""] = self.line or call.line, call.line
        return self

    def read(self) -> ReadConfig:
        """The config as it is now, with a notice for each field that is not known."""
        reading, whole = _Reading(), self if self.kind == CONFIG else {"gpu_options": self}
        reading.merge(whole, reading.config, "", self.line)
        if any(notice.field.startswith(ENTRIES) for notice in reading.notices):
            # What is left of the entries would not add up.
            reading.config.gpu_options.experimental.ClearField("virtual_devices")
        read = ReadConfig(reading.config, "python", notices=tuple(reading.notices), line=self.line)
        return replace(read, lines=FieldLines.of(reading.places), refusal=reading.refusal)


def _copied(value: Any) -> Any:
    """Protobuf copies what it is given. A message keeps the fields that are known."""
    return deepcopy(value) if isinstance(value, dict) else first_unknown(value) or deepcopy(value)


class _Reading:
    def __init__(self) -> None:
        self.config, self.notices, self.places = ConfigProto(), list[Notice](), list[Any]()
        self.refusal: Unreadable | None = None

    def merge(self, value: Any, message: Any, path: str, line: int) -> None:
        """What protobuf refuses here, it refuses in the program."""
        at = line = getattr(value, "line", 0) or line
        if len(self.places) > 100_000 or path.count(".") > 20:
            raise Unreadable("too-large", "the config is too large", line)
        try:
            if isinstance(value, Unknown):
                self._doubt(value, path, line)
            elif isinstance(value, bytes):
                self.notices += wire.parse_binary(value, parsed := type(message)())
                message.MergeFrom(parsed)
            elif isinstance(value, str) and value.lstrip().startswith("{"):
                parse_dict(load_json(value), message)
            elif isinstance(value, str):
                parse_text(value, parsed := type(message)())
                message.MergeFrom(parsed)
            elif value is not None:
                for layer in getattr(value, "layers", ()):
                    self.merge(layer, message, path, value.lines.get("", line))
                for name, item in value.items():
                    at = getattr(value, "lines", {}).get(name, line)
                    self._set(message, name, item, path, at)
        except Unreadable as fault:
            if isinstance(fault, Fails) or fault.code == "too-large":
                raise
            hints: Any = {"field": fault.field, "suggestion": fault.suggestion}
            raise Fails(fault.code, fault.cause, at, **hints) from None
        except (*PARSE_ERRORS, AttributeError) as error:
            cause = f"protobuf refuses this: {excerpt(str(error), 200)}"
            raise Fails("refused-by-protobuf", cause, at) from None

    def _set(self, message: Any, name: str, value: Any, outer: str, line: int) -> None:
        if not (field := message.DESCRIPTOR.fields_by_name.get(name)):
            root = ConfigProto.DESCRIPTOR
            raise field_hints.unknown_field(str(name), message.DESCRIPTOR, outer, root)
        self.places.append((path := field_hints.join(outer, name), line))
        if field.message_type and not is_repeated(field):
            self.merge(value, getattr(message, name), path, line)
        elif field.message_type and isinstance(value, list | tuple):
            for index, each in enumerate(value):
                self.merge(each, getattr(message, name).add(), f"{path}[{index}]", line)
        elif unknown := first_unknown(value):
            self._doubt(unknown, path, line)
        elif is_repeated(field) or (field.enum_type and isinstance(value, str)):
            message.MergeFrom(type(message)(**{name: value}))
        elif value is not None:
            setattr(message, name, value)

    def _doubt(self, unknown: Unknown, path: str, line: int) -> None:
        fault = unknown.refusal(path or "part of the config", line)
        shapes_devices = path.startswith(("gpu_options", "device_count")) or not path
        code = "setting-unchecked" if shapes_devices else "value-unknown"
        message, fix = f"Not checked: {fault.cause}.", "Give it a constant or a declared default."
        self.notices.append(Notice(code, message, fix, path or "ConfigProto", line))
        self.refusal = self.refusal or fault


def message_type(path: str) -> Any:
    """The type that a name such as `tf.GPUOptions.Experimental` ends in, or None."""
    steps = path.split(".")[-4:]
    for start in (at for at, step in enumerate(steps) if step[:1].isupper() and path.isascii()):
        with suppress(KeyError):
            return SCHEMA.pool.FindMessageTypeByName(".".join(["tensorflow", *steps[start:]]))
    return None


def enum_number(path: str) -> int | Unknown:
    """The value of a name such as `tf.OptimizerOptions.ON_1` or `RewriterConfig.Toggle.OFF`."""
    owner, _, name = path.rpartition(".")
    descriptor = name.isupper() and (message_type(owner) or message_type(owner.rpartition(".")[0]))
    value = descriptor and descriptor.enum_values_by_name.get(name)
    return int(value.number) if value else Unknown(path[:200])
