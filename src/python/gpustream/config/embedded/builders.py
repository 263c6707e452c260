"""Tells code that builds a config with protobuf's classes, which is refused and not read."""

from __future__ import annotations

import re

from gpustream._proto import field_hints
from gpustream._util.unreadable import Unreadable
from gpustream.config.embedded.tokens import Token
from gpustream.config.schema import ConfigProto

_SETTER = re.compile(r"(?:set|mutable|add|put|clear|with)_?(\w{9,})")
_COMMON_WORDS = re.compile(r"(?i)experimental|optimizers|parameter_?map|optimizer_?options")
_HOW_TO_PRINT = {
    "java": "System.out.println(Base64.getEncoder().encodeToString(config.toByteArray()))",
    "c": "std::cout << absl::BytesToHexString(config.SerializeAsString())",
    "go": 'raw, _ := proto.Marshal(config); fmt.Printf("%x", raw)',
    "csharp": "Console.WriteLine(Convert.ToHexString(config.ToByteArray()))",
    "rust": 'println!("{:?}", config.encode_to_vec())',
    "python": "print(config.SerializeToString().hex())",
}


def refuse_builder(tokens: list[Token], language: str) -> None:
    """Raise if the code sets a field of a config, since no literal beside that is the whole."""
    texts = ["", *(token.text for token in tokens), "", "", "", ""]
    for index, token in enumerate(tokens, 1):
        if token.kind != "word":
            continue
        before, after = texts[index - 1], texts[index + 1 : index + 5]
        setter = _SETTER.fullmatch(token.text)
        if token.text in ("ConfigProto", "GPUOptions"):
            is_struct = after[0] == "{" and before != "*" and after[2] in (":", "=")
            builds = is_struct or (after[1] == "newBuilder" and "mergeFrom" not in texts)
        elif setter and before in (".", ">") and after[0] == "(":
            builds = _is_field(setter[1])
        else:
            is_assigned = before == "." and after[0] == "=" and after[1] != "="
            builds = is_assigned and _is_field(token.text)
        if builds:
            raise refusal(token.line, _language(texts, index, language))


def refusal(line: int, language: str) -> Unreadable:
    how = f", as with `{_HOW_TO_PRINT[language]}`," if language in _HOW_TO_PRINT else ""
    return Unreadable(
        f"line {line}: this code builds a config, and nothing is ever run; have it print the "
        f"serialized bytes{how} and pass those"
    )


def _is_field(name: str) -> bool:
    is_telling = len(name) >= 9 and not _COMMON_WORDS.fullmatch(name)
    return is_telling and field_hints.has_field(ConfigProto.DESCRIPTOR, name)


def _language(texts: list[str], index: int, guess: str) -> str:
    if "newBuilder" in texts or "toBuilder" in texts:
        return "java"
    is_c = guess != "rust" and re.match(r"(set|mutable|add)_", texts[index])
    return "c" if is_c else guess
