"""A stretch of a file that is read as a file of its own: a fence, a string, a ConfigMap's entry."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from gpustream._util.unreadable import Unreadable, line_at
from gpustream.config.field_lines import FieldLines, Places
from gpustream.config.notices import Found, NoConfig, Notice, ReadConfig
from gpustream.config.schema import ConfigProto

#: Reads some text in a form, or in any if that is None. `loading` hands it down.
TextReader: TypeAlias = Callable[[str, str | None], list[Found]]

_FIELDS = "|".join(name.replace("_", "_?") for name in ConfigProto.DESCRIPTOR.fields_by_name)
# What some form of config shows. `experimental` alone is too common a word.
_SIGN = re.compile(
    rf"(?i)(?<![a-z])(?:{_FIELDS.replace('|experimental', '')}|platform_?configs|\[\[slices?\]\]"
    r"|ConfigProto|SetConfig|set_config|sess\w*_config|tf_session_args|virtual_?devices"
    r"|config\.(?:experimental\.|threading\.|optimizer\.)?set_|tensorflow_(?:savedmodel|graphdef)"
    r"|backend: *.tensorflow|tensorflow_model_server|tensorflow/serving|tritonserver"
    r"|per_process_gpu_memory_fraction|tensorflow_\w+_parallelism)"
)


@dataclass(eq=False)
class Part:
    """`keeps_lines` is false if it was written with escapes, or folded."""

    text: str
    line: int
    place: str = ""
    keeps_lines: bool = True
    is_read: bool = False

    def line_in_file(self, line: int) -> int:
        return self.line + (line - 1) * self.keeps_lines

    def line_of(self, written: str) -> int:
        """The line in the file where `written` first stands."""
        return self.line_in_file(line_at(self.text, max(self.text.find(written), 0)))

    def read(self, reader: TextReader, form: str | None = None) -> list[Found]:
        """What `reader` finds, with the lines of the whole file."""
        self.is_read = True
        try:
            found = reader(re.sub(r"\r\n?", "\n", self.text), form)
        except Unreadable as fault:
            found = [fault]
        return [self.placed(e) if isinstance(e, Unreadable) else self._config(e) for e in found]

    def placed(self, fault: Unreadable) -> Unreadable:
        """A fault of this text, with the lines of the whole file."""
        others = [self.line_in_file(line) for line in fault.other_lines]
        return fault.replace(line=self.line_in_file(fault.line or 1), other_lines=others)

    def _config(self, read: ReadConfig) -> ReadConfig:
        on_host = read.on_host
        return replace(
            read,
            notices=self._notices(read.notices),
            on_host=on_host and (lambda gpu_count: self._config(on_host(gpu_count))),
            earlier=tuple(replace(e, line=self.line_in_file(e.line or 1)) for e in read.earlier),
            later=tuple(replace(e, line=self.line_in_file(e.line or 1)) for e in read.later),
            refusal=read.refusal and self.placed(read.refusal),
            place=", ".join(filter(None, (self.place, read.place))),
            line=self.line_in_file(read.line or 1),
            lines=FieldLines(partial(self._places, read.lines)),
        )

    def _notices(self, notices: Iterable[Notice]) -> tuple[Notice, ...]:
        return tuple(replace(n, line=n.line and self.line_in_file(n.line)) for n in notices)

    def _places(self, lines: FieldLines) -> Places:
        return [(path, self.line_in_file(line)) for path, line in lines.places()]


def configs_in(parts: Iterable[Part], reader: TextReader) -> list[Found]:
    """The configs in those parts that show a sign of one, and that nothing has read yet."""
    likely = (part for part in parts if not part.is_read and _SIGN.search(part.text))
    return [each for part in likely for each in part.read(reader) if not isinstance(each, NoConfig)]
