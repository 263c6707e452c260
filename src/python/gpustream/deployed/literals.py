"""Finds the byte array or string that holds a config in pasted source code. Nothing is run."""

from __future__ import annotations

import heapq
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

from gpustream._proto.text import parse_text
from gpustream._util.unreadable import Unreadable, line_at
from gpustream._util.wording import excerpt
from gpustream.config.formats import hex_base64, wire
from gpustream.config.formats.ambiguity import choose, is_clean
from gpustream.config.formats.binary import read_serialized, refuse_text_format
from gpustream.config.notices import ReadConfig, several_configs
from gpustream.config.schema import MESSAGE_FIELDS, SCALAR_FIELDS, ConfigProto
from gpustream.deployed.builders import refuse_builder
from gpustream.deployed.literal_uses import Uses
from gpustream.deployed.tokens import (
    UNKNOWN_LANGUAGE,
    Group,
    Groups,
    Tokens,
    constant,
    guess_language,
    split_string,
    string_bytes,
)

_BYTES = re.compile(r"(?i)byte|char|u?int8|\b[ui]8\b")
_WIDE_TYPE = re.compile(
    r"(?i)\b(u?int\w*|long|short|float\w*|double|size_t|[uif](16|32|64|size))\b"
)
_BYTE_TYPE = re.compile(rf"{_BYTES.pattern}|config|cfg|proto(?!col)")
_TEXT_FORMAT = re.compile(
    rf"(\s|\\n)*(({MESSAGE_FIELDS}):? *\{{(?!\}})|({SCALAR_FIELDS}): *(true|false|-?\d))"
)
_ARRAY_MAKER = re.compile(r"(?i)array|byte|list|seq|vec|^of$|\W|^$")
_PLAIN_ASSIGNMENT = re.compile(
    r"((let|mut|val|var|const|auto) )*(\w+ (: )?= ?)?(vec !|&|(\w+ \. )?array \()?"
)
_TEXT_PARSER = re.compile(r"(?i)text_?format|prototext|textproto|Unmarshal_?Text")
_DECODER = re.compile(r"(?i)hex|base_?64|b64|decode")
_DIRECTIVE = re.compile(
    r"(?m)^[ \t]*(#(?:if|elif|else|include|embed|\[cfg|[ \t]*(?:ifn?def|endif))\b.*)"
)
_SPACED_NUMBERS = re.compile(r"(n+),?")
_MAY_BE_SEVERAL = re.compile(r",|nn")
_HEX = re.compile(r"\W?0[xX]")
_MAX_ITEM_TOKENS = 16


@dataclass(frozen=True, slots=True)
class _Literal:
    span: range
    group: Group | None  # None for a string
    is_bytes: bool  # by its type or its look; otherwise it counts only if it holds a config


def read_source(text: str, language: str | None, asked: str | None) -> ReadConfig | None:
    """The config in source code, or None if nothing in it could be one."""
    tokens = Tokens(text)
    if tokens.shape.startswith(("n", "-")) and not _starts_with_words(tokens):
        tokens.put_in_brackets()  # the items of an array, pasted without them
    language = language or guess_language(tokens)
    # C reads "\x012" and 010 differently from the other languages, so try it too.
    languages = [language, "c"] if language == UNKNOWN_LANGUAGE else [language]
    return choose(
        _Source(text, tokens, each, len(languages) == 1, asked).read for each in languages
    )


def _starts_with_words(tokens: Tokens) -> bool:
    first = (tokens[index] for index in tokens.within(0, 4))
    return any(token.kind == "word" and token.text not in ("byte", "u8") for token in first)


class _Source:
    def __init__(
        self, text: str, tokens: Tokens, language: str, is_code: bool, asked: str | None
    ) -> None:
        self.text, self.tokens, self.language, self.asked = text, tokens, language, asked
        self.is_code = is_code
        self.groups = Groups(tokens)
        self.uses = Uses(tokens, self.groups)
        words = " ".join(token.text for token in tokens if token.kind == "word")
        self.parses_text = bool(_TEXT_PARSER.search(words))
        is_latin_1 = re.search(r"(?i)8859|latin", text)
        self.encodes_as_text = "getbytes" in words.lower() and not is_latin_1
        self.decodes = bool(_DECODER.search(words) or re.search(r"""["'](hex|base64)["']""", text))

    def read(self) -> ReadConfig | None:
        refuse_builder(self.tokens, self.language)
        return self._only([(each, self._read(each)) for each in self._configs(self._literals())])

    def _literals(self) -> Iterator[_Literal]:
        """Each array, and each run of strings outside those, side by side or joined by "+"."""
        arrays = filter(None, map(self._array, self.groups))
        runs = self.tokens.shaped(r"(?=s)[s+]*?s(?!\+?s)")
        strings = (_Literal(span, None, self._has_escapes(span)) for span in runs)
        end_of_arrays = 0
        for literal in heapq.merge(arrays, strings, key=lambda each: each.span.start):
            if literal.group:
                end_of_arrays = max(end_of_arrays, literal.span.stop)
            if literal.group or literal.span.start >= end_of_arrays:
                yield literal

    def _configs(self, literals: Iterator[_Literal]) -> list[_Literal]:
        """The literals that the code treats as a config, or else those that make up the file."""
        first = list(islice(literals, 2))
        passed, typed, plausible = [], [], []
        for each in chain(first, literals):
            if self.uses.is_passed(each.span):
                passed.append(each)
            if each.is_bytes:
                typed.append(each)
            elif self._could_be_config(each):
                is_named = not each.group and self.uses.is_called_config(each.span, self.text)
                if len(first) == 1 or is_named or self._is_clean(each):
                    plausible.append(each)
        if any(self.uses.is_passed(each.span, for_certain=True) for each in passed):
            return passed
        if shown := [*passed, *filter(self._is_shown, typed + plausible)]:
            return sorted({e.span: e for e in shown}.values(), key=lambda each: each.span.start)
        possible = typed or plausible
        return possible if self.uses.is_all_there_is([each.span for each in possible]) else []

    def _is_clean(self, literal: _Literal) -> bool:
        try:
            return is_clean(self._read(literal))
        except Unreadable:
            return False

    def _is_shown(self, literal: _Literal) -> bool:
        """Whether its own text, or what the code calls it, says that it is the config."""
        if literal.group is None:
            if _TEXT_FORMAT.match(split_string(self.tokens[literal.span.start])[1]):
                return True
        elif not (
            _BYTES.search(self.uses.head(literal.span))
            or (self._is_hex(literal.group) and not _WIDE_TYPE.search(self.uses.head(literal.span)))
        ):
            return False
        return self.uses.is_called_config(literal.span, self.text)

    def _is_hex(self, group: Group) -> bool:
        texts = (self.tokens.text(index) for item in self._items(group) for index in item[:8])
        return any(map(_HEX.match, texts))

    def _only(self, found: list[tuple[_Literal, ReadConfig]]) -> ReadConfig | None:
        if len(found) > 1 and len({wire.serialize(read.config) for _, read in found}) > 1:
            raise several_configs([self.tokens[each.span.start].line for each, _ in found])
        return found[0][1] if found else None

    def _constant(self, item: range) -> int | None:
        if len(item) > _MAX_ITEM_TOKENS:
            return None
        return constant([self.tokens[index] for index in item], self.language)

    def _items(self, group: Group) -> Iterator[range]:
        if numbers := _SPACED_NUMBERS.fullmatch(self.tokens.shape, group.opener + 1, group.closer):
            return (range(i, i + 1) for i in range(*numbers.span(1)))  # as Go and NumPy print them
        return self.groups.items(group)

    def _array(self, group: Group) -> _Literal | None:
        is_call = self.tokens.shape[group.opener] == "("
        if is_call and not _ARRAY_MAKER.search(self.tokens.code(group.opener - 1, group.opener)):
            return None
        span = range(group.opener, min(group.closer + 1, len(self.tokens)))
        is_value = not is_call and self._is_value(span)
        if not (is_value or _MAY_BE_SEVERAL.search(self.tokens.shape, *group[:2])):
            return None
        count = constants = 0  # counting stops at the second constant
        for item in self._items(group):
            count, constants = count + 1, constants + (self._constant(item) is not None)
            if constants == 2:
                break
        if constants < 2 and not (is_value and constants >= min(count, 1)):
            return None
        is_bytes = count > 1 and (_BYTE_TYPE.search(self.uses.head(span)) or self._is_hex(group))
        return _Literal(span, group, bool(is_bytes))

    def _is_value(self, span: range) -> bool:
        """Whether brackets hold a value, and not a size, an index or a function's body."""
        bracket, before = self.tokens.text(span.start), self.tokens.code(span.start - 1, span.start)
        is_before_a_word = self.tokens.shape.startswith("w", span.stop)
        if is_before_a_word and self.tokens.line(span.stop) == self.tokens.line(span.stop - 1):
            return False
        if bracket == "{":
            is_named = self.tokens.shape.endswith(">w", 0, span.start)
            return before in ("", "=", "]", "byte") or (is_named and ">" in self.uses.head(span))
        is_in_bytes = before == "(" and self.uses.head(span).endswith("bytes (")
        return before in ("", "=", "&", "!") or is_in_bytes

    def _has_escapes(self, span: range) -> bool:
        return any(re.search(r"\\(x|u00|[0-7])", self.tokens.text(index)) for index in span)

    def _could_be_config(self, literal: _Literal) -> bool:
        if literal.group:
            return self._is_alone(literal.span)
        prefix, body, _ = split_string(self.tokens[literal.span.start])
        if prefix.startswith("b") or re.match(r"(\s|\\n)*[a-z]+_[a-z_]+\s*[:{]", body):
            return True
        is_encoded = hex_base64.looks_like_hex(body) or hex_base64.looks_like_base64(body)
        is_possible = is_encoded or (self.is_code and not body)
        return is_possible and (self.decodes or self._is_alone(literal.span))

    def _is_alone(self, span: range) -> bool:
        head = self.uses.head(span)
        return bool(_PLAIN_ASSIGNMENT.fullmatch(head) or _BYTE_TYPE.search(head))

    def _read(self, literal: _Literal) -> ReadConfig:
        line = self.tokens[literal.span.start].line
        if literal.group and not literal.group.is_closed:
            raise Unreadable("array-open", "the array is never closed; it may be truncated", line)
        self._check_unconditional(literal)
        self._check_one_statement(literal)
        is_string = literal.group is None
        data = self._array_bytes(literal.group) if literal.group else self._string_bytes(literal)
        self.uses.check_unchanged(literal.span)
        try:
            if is_string and (read := self._read_encoded(literal, data)):
                return read
            if not is_string:
                data = self.uses.without_padding(literal.span, data)
            read = read_serialized(data, self.language, self.asked)
            self.uses.check_length(literal.span, data, is_string and self.language == "c")
        except Unreadable as fault:
            # A fault with a line of its own is about text format inside the string.
            code = "text-in-string" if fault.line else fault.code
            cause = fault.cause + self._escape_hint(literal)
            raise fault.replace(code=code, cause=cause, line=line, other_lines=()) from None
        return read

    def _check_one_statement(self, literal: _Literal) -> None:
        """Python joins strings on two lines only between brackets or after a backslash."""
        first, last = (self.tokens[literal.span[edge]] for edge in (0, -1))
        if self.language != "python" or literal.group:
            return
        is_assigned = self.uses.head(literal.span).endswith("=")
        if is_assigned and re.search(
            r"""["'][ \t]*\n\s*b?["']""", self.text[first.start : last.start + 2]
        ):
            cause = "these bytes are no part of those on the line above"
            raise Unreadable("strings-apart", cause, last.line)

    def _check_unconditional(self, literal: _Literal) -> None:
        """Directives are passed over like comments, which would give every branch's bytes."""
        start, end = (self.tokens[literal.span[edge]].start for edge in (0, -1))
        if self.language != "python" and (directive := _DIRECTIVE.search(self.text, start, end)):
            cause = f"the bytes depend on {excerpt(directive[1])}; keep only those that are meant"
            raise Unreadable("bytes-conditional", cause, line_at(self.text, directive.start()))

    def _array_bytes(self, group: Group) -> bytes:
        data = bytearray()
        for position, item in enumerate(self._items(group)):
            value = self._constant(item)
            if value is None or not -128 <= value <= 255:
                first, last = self.tokens[item.start], self.tokens[item.stop - 1]
                written = self.text[first.start : last.start + len(last.text)] if item else "empty"
                fault = "is not a constant byte" if value is None else "does not fit in a byte"
                cause = f"item {position} (counting from 0), {excerpt(written)}, {fault}"
                raise Unreadable("not-a-byte", cause, first.line)
            data.append(value % 256)
        return bytes(data)

    def _string_bytes(self, literal: _Literal) -> bytes:
        data = bytearray()
        for index in literal.span:
            if self.tokens.shape[index] == "s":
                data += string_bytes(self.tokens[index], self.language)
        if self.encodes_as_text and not data.isascii():
            raise Unreadable(
                "wrong-charset",
                "getBytes changes characters above "
                "0x7f unless it is given ISO_8859_1, so the program does not get these bytes",
                self.tokens.line(literal.span.start),
            )
        return bytes(data)

    def _read_encoded(self, literal: _Literal, data: bytes) -> ReadConfig | None:
        """The config in a string that holds hex, base64 or text format, and not the bytes."""
        if re.search(rb"[^\s -~]", data) or not data.strip():
            return None
        text, is_passed = data.decode(), self.uses.is_passed(literal.span)
        may_be_text = self.parses_text or not (self.is_code or is_passed)
        if may_be_text and re.match(r"\s*(#|[a-z_]{5,}\s*[:{])", text):
            parse_text(text, config := ConfigProto())
            return ReadConfig(config, "text")
        refuse_text_format(data, "the string")
        readers = [
            partial(lambda decode, form: read_serialized(decode(text), form, self.asked), *way)
            for looks, *way in (
                (hex_base64.looks_like_hex, hex_base64.decode_hex, "hex"),
                (hex_base64.looks_like_base64, hex_base64.decode_base64, "base64"),
            )
            if looks(text)
        ]
        if not readers:
            return None
        read = choose([*readers, partial(read_serialized, data, self.language, self.asked)])
        if read and read.form in ("hex", "base64") and is_passed and not self.decodes:
            cause = f"the string holds {read.form} digits, but the call needs the bytes themselves"
            raise Unreadable("digits-for-bytes", cause)
        return read

    def _escape_hint(self, literal: _Literal) -> str:
        written = "".join(map(self.tokens.text, literal.span))
        greedy = self.language in ("c", "csharp") and re.search(r"\\x[0-9a-fA-F]{3,}", written)
        return f"; note that {excerpt(greedy[0])} is a single escape" if greedy else ""
