"""What the code around a literal does with it: names it, sizes it, changes it, passes it on."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby, islice

from gpustream._util.unreadable import Unreadable
from gpustream._util.wording import excerpt
from gpustream.deployed.tokens import Groups, Token, Tokens, constant

_CERTAIN_SETTER = re.compile(r"TF_SetConfig|TFE_ContextOptionsSetConfig")
_SETTER = re.compile(rf"{_CERTAIN_SETTER.pattern}|(?i:set_?config(proto)?)|Session")
_PARSER = re.compile(r"(?i)(parse|merge)?From(String|Array)|(parse|merge)From")
# Calls that give the bytes that they are handed, or decode them.
_CONVERSION = re.compile(
    r"(?i)\w*(byte|array|hex|base_?64|b64|decod|list|vec|cast|slice|string|str|ptr)\w*"
    r"|data|of|from|as_ref|clone|into|unwrap|expect|size|len|wrap|copy_?from|sizeof|fixed|seq"
)
_CONFIG_WORDS = re.compile(r"config|cfg|conf|configproto|proto")
_NAME_WORDS = re.compile(
    rf"{_CONFIG_WORDS.pattern}|sess|session|tf|tensorflow|gpu|cpu|options?|opts?|serialized|raw"
    r"|bytes?|data|buf|buffer|blob|bin|binary|pb|hex|b|base|str|string|array|default|my|the|[kgms]"
    r"|encoded|growth|\d+"
)
_HELPERS = r"(?i)^package|^using|hex|base64|binascii|codecs|java \. "
_PREAMBLE = ("import", "package", "using", "use", "from")
_TYPE_WORDS = re.compile(
    r"(?i)s?byte|char|const|constexpr|static|final|u?int8(_t)?|[ui]8|unsigned|void|std|string"
    r"|vector|array|let|mut|va[lr]|auto|new|define|private|public|readonly|data|c_str|size|len"
)
_CHANGE = re.compile(
    r"\[ [^]]* \] [-+|&^]?\s?= (?!=)|\+ = |\. (push|push_back|append|insert|extend\w*|resize) \("
)
_SLICE = re.compile(r"(\) )*\[ (?!(:|\. \.) \])[-\w ]*(:|\. \.)")  # but not [:] or [..]
_HEAD_TOKENS = 32


@lru_cache(maxsize=256)
def names_a_config(name: str) -> bool:
    """True for `config`, `kSessionConfig` and `tf_cfg_bytes`, but not for `model_config`."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name[:200])]
    is_tensorflows = re.search(
        r"(?i)(sess|session|tf|tensorflow)_?(config|cfg)$|config_?proto", name
    )
    return bool(is_tensorflows) or (
        any(map(_CONFIG_WORDS.fullmatch, words)) and all(map(_NAME_WORDS.fullmatch, words))
    )


class Uses:
    """Answers questions about a literal, which is given as its span of tokens."""

    def __init__(self, tokens: Tokens, groups: Groups) -> None:
        self._tokens, self._code = tokens, tokens.code
        self._start = lru_cache(maxsize=4)(self._find_start)
        self._calls: list[list[range]] = []  # the data, then the length if the call has one
        for callee, opener in tokens.shaped(r"w\("):
            name = tokens.text(callee)
            if len(self._calls) < 100 and self._takes_config(name, opener):
                first = 1 if name.startswith(("TF", "Session")) else 0
                arguments = islice(groups.items(groups.at(opener)), first, first + 2)
                self._calls += filter(None, [list(arguments)])

    def _takes_config(self, callee: str, opener: int) -> bool:
        if _PARSER.fullmatch(callee):  # every message has these methods, so check the receiver
            receiver = self._code(opener - 7, opener - 1)
            names = re.findall(r"\w+", receiver.replace("newBuilder", "").replace("Parser", ""))
            return bool(names) and names_a_config(names[-1])
        return bool(_SETTER.fullmatch(callee))

    def head(self, span: range) -> str:
        """The start of the literal's statement, with a space between tokens."""
        return self._code(self._start(span), span.start)

    def _find_start(self, span: range) -> int:
        tokens, start = self._tokens, span.start
        while start > max(0, span.start - _HEAD_TOKENS):
            mark, following = tokens.shape[start - 1], tokens.shape[start]
            # The ";" of Rust's type [u8; 4] ends no statement.
            if mark in ";}" and self._code(start - 2, start - 1) not in ("u8", "i8"):
                break
            is_continued = mark in "=(," or following in "{="
            if not is_continued and tokens.line(start - 1) != tokens.line(start):
                break
            start -= 1
        return start

    def is_passed(self, span: range, for_certain: bool = False) -> bool:
        """Whether the literal goes to a function that takes a serialized config.

        `for_certain` asks for one that no other library has.
        """
        calls = self._calls_with(span)
        if for_certain:
            callers = (self._code(call[0].start - _HEAD_TOKENS, call[0].start) for call in calls)
            return any(_CERTAIN_SETTER.search(code) for code in callers)
        return bool(calls)

    def is_called_config(self, span: range, text: str) -> bool:
        """Whether its name or the comment above it says so."""
        head, start = self.head(span), self._start(span)
        if not self._is_whole_value(span):
            return False
        if names_a_config(self._name(span)) or re.search(r"\bConfig :", head):
            return True
        previous = self._tokens[start - 1] if start else Token("", "", 0, 0)
        comment = text[previous.start + len(previous.text) : self._tokens[start].start]
        rest = range(span.stop, len(self._tokens))
        return "ConfigProto" in comment and not self._has_other_numbers(rest)

    def is_all_there_is(self, spans: list[range]) -> bool:
        """Whether the file is only the statements of these literals."""
        are_values = len(spans) <= 100 and all(map(self._is_whole_value, spans))
        return are_values and next(self._around(spans), None) is None

    def _is_whole_value(self, span: range) -> bool:
        """Whether it stands alone, and not in a list, a dict or some other function's call."""
        head = range(self._start(span), span.start)
        is_item = self._code(span.start - 1, span.start) in ("[", ",")
        has_key = any(self._tokens[index].kind == "string" for index in head)
        return not is_item and not has_key and self._only_converts(head)

    def _around(self, spans: list[range]) -> Iterator[int]:
        """The tokens outside the literals' statements, less imports and the literals' lengths."""
        own, lengths = set[int](), set[str]()
        for span in spans:
            end = span.stop
            while end < len(self._tokens) and self._tokens[end - 1].text != ";":
                token = self._tokens[end]
                if token.line != self._tokens[end - 1].line and token.text not in ")]};,.":
                    break
                end += 1
            own.update(range(self._start(span), end))
            lengths.update(self._name(span) + ending for ending in ("_len", "_size", "_LEN"))
        rest = (i for i, mark in enumerate(self._tokens.shape) if i not in own and mark != "`")
        for _, group in groupby(rest, self._tokens.line):
            line, text = list(group), self._tokens.text
            is_helpers = text(line[0]) in _PREAMBLE and re.search(_HELPERS, self._spaced(line))
            if not is_helpers and lengths.isdisjoint(map(text, line)):
                yield from line

    def _spaced(self, indexes: Iterable[int]) -> str:
        return " ".join(map(self._tokens.text, indexes))

    def _has_other_numbers(self, indexes: Iterable[int]) -> bool:
        """Whether two numbers stand in a list, or a string has escapes: other possible bytes."""
        return bool(re.search(r"\d\w* ,? ?-? ?\d|\\[x0-7]|\bb[\"']", self._spaced(indexes)))

    def _only_converts(self, indexes: Iterable[int]) -> bool:
        """Whether each call among these tokens hands on the bytes that it is given."""
        calls = (index for index in indexes if self._tokens.shape.startswith("w(", index))
        return all(
            _CONVERSION.fullmatch(self._tokens[index].text) or self._declares(index)
            for index in calls
        )

    def _declares(self, index: int) -> bool:
        """Whether a name before "(" is being declared, as in `std::string c("...", 9)`."""
        return bool(re.fullmatch(r"string|>", self._code(index - 1, index)))

    def check_unchanged(self, span: range) -> None:
        """Refuse a literal that is only the start of what the program will pass."""
        line = self._tokens[span.start].line
        before, after = self._code(span.start - 1, span.start), self._code(span.stop, span.stop + 1)
        if before == "+" or after in ("+", "%", "*"):
            cause = "the bytes are joined to something that is not constant"
            raise Unreadable("bytes-joined", cause, line)
        same_line = self._tokens[span.stop - 1].line
        following = map(self._tokens.__getitem__, self._tokens.within(span.stop, span.stop + 8))
        if _SLICE.match(" ".join(token.text for token in following if token.line == same_line)):
            cause = "only a part of the bytes is used; list that part alone"
            raise Unreadable("bytes-sliced", cause, line)
        name = self._name(span)
        for index in self._tokens.places_of(name):
            is_copied_to = re.search(
                r"mem(cpy|set|move) \( (& )?$", self._code(index - 3, index) + " "
            )
            is_cut = _SLICE.match(self._code(index + 1, index + 8))
            if is_cut and re.search(r"(?i)config (:|\()", self._code(index - 6, index)):
                cause = "only a part of the bytes is used; list that part alone"
                raise Unreadable("bytes-sliced", cause, self._tokens[index].line)
            is_set_again = self._code(index + 1, index + 2) == "=" and (
                self._code(index + 2, index + 3) != "="
                and self._start(range(index, index)) == index
            )
            if index > span.start and (
                is_copied_to or is_set_again or _CHANGE.match(self._code(index + 1, index + 12))
            ):
                raise Unreadable(
                    "bytes-changed",
                    f"{excerpt(name)} is changed when the "
                    "program runs, so the listed bytes are not the config",
                    self._tokens[index].line,
                )

    def without_padding(self, span: range, data: bytes) -> bytes:
        """An array's bytes, less zeros that are not passed. Refuses a wrong declared size."""
        passed = self._passed_length(span, len(data), len(data))
        size = self._declared_size(span)
        if size is not None and size < len(data):
            cause = f"declared size {size} but {len(data)} bytes are listed"
            raise Unreadable("size-too-small", cause)
        if (
            size is not None
            and size > len(data)
            and self._passed_length(span, size, size) != len(data)
        ):
            raise Unreadable(
                "size-too-large",
                f"declared size {size} but only {len(data)} bytes are listed; "
                f"the zero padding at offset {len(data)} is not a valid tag",
            )
        return data[:passed] if passed and not any(data[passed:]) else data

    def check_length(self, span: range, data: bytes, is_c_string: bool) -> None:
        """Refuse a call that passes more or fewer bytes than the literal has."""
        size = length = self._declared_size(span) or len(data)
        if is_c_string:
            size, length = self._declared_size(span) or len(data) + 1, len(data)
        if is_c_string and not re.match(r", \d|s\b|sv\b", self._code(span.stop, span.stop + 2)):
            length = len(data.partition(b"\0")[0])
        passed = self._passed_length(span, size, length)
        if passed is None or passed == len(data):
            return
        cause = f"the length passed is {passed} but the literal has {len(data)} bytes"
        if is_c_string and passed == size:
            cause += "; sizeof counts the zero that ends a string"
        elif is_c_string and passed == length:
            cause += f"; a C string ends at the zero at offset {length}"
        raise Unreadable("wrong-length", cause)

    def _name(self, span: range) -> str:
        target = self.head(span).rpartition("{ ")[2].partition("=")[0]
        target = re.sub(r"\[[^]]*\]|<[^>]*>|(?<!:) : (?!:).*", " ", target)
        words = re.findall(r"[^\W\d]\w*", target)
        names = [word for word in words if not _TYPE_WORDS.fullmatch(word)] or words
        return str(names[-1]) if names else ""

    def _declared_size(self, span: range) -> int | None:
        size = re.search(r"\[ (?:\w+ ; )?(\w+) \]|, (\w+) >", self.head(span))
        return self._number(size[1] or size[2]) if size else None

    def _number(self, word: str) -> int | None:
        """The value of a number, or of a name that the code sets once to a number."""
        if places := self._tokens.places_of(word)[:100]:
            around = (self._code(index - 1, index + 4) + " ;" for index in places)
            name = re.escape(word)
            setting = re.compile(rf"define {name} (\w+)|{name} = (\w+) ;")
            values = [match[1] or match[2] for code in around if (match := setting.search(code))]
            word = values[0] if len(values) == 1 else ""
        return constant([Token("number", word, 0, 0)], "c")

    def _calls_with(self, span: range) -> list[list[range]]:
        name = self._name(span) if self._calls else ""
        return [
            call
            for call in self._calls
            if (
                span.start in call[0]
                or any(self._tokens[i].text == name for i in call[0][:_HEAD_TOKENS])
            )
            and self._only_converts(call[0][:_HEAD_TOKENS])
        ]

    def _passed_length(self, span: range, size: int, length: int) -> int | None:
        """The length in the call, given what sizeof and strlen would say. None if not known."""
        for _, *arguments in self._calls_with(span):
            for argument in arguments:
                code = self._code(argument.start, argument.stop)
                if re.fullmatch(r"sizeof (\( \S+ \)|\S+)( - 1)?", code):
                    if "*" in self.head(span).partition("=")[0].rpartition("(")[2]:
                        cause = "sizeof gives the size of a pointer, not of the bytes"
                        raise Unreadable("size-of-pointer", cause)
                    return size - code.endswith("- 1")
                if re.fullmatch(r"strlen \( \S+ \)|\w+ \. (size|length) \( \)", code):
                    return length
                return self._number(re.sub(r"^\( \w+ \) ", "", code))
        return None
