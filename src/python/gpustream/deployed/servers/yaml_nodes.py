"""YAML as nodes that know their lines. No object is ever built from a tag."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import yaml

from gpustream._util.limits import MAX_DEPTH, TOO_DEEP
from gpustream._util.unreadable import Unreadable
from gpustream._util.wording import excerpt
from gpustream.deployed.parts import Part
from gpustream.deployed.servers.launch import Word

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TEMPLATE = (
    "this is a template; pass what `helm template`, `kustomize build` or the like makes of it"
)


class Node:
    """A node, or the lack of one, so that a path can be followed without checks."""

    def __init__(self, raw: Any = None, *bases: Node) -> None:
        self.raw, self._bases = raw, bases

    def __bool__(self) -> bool:
        return self.raw is not None and not self.raw.tag.endswith(":null")

    def __getitem__(self, key: str) -> Node:
        return self.pairs().get(key, Node())

    @property
    def line(self) -> int:
        return int(self.raw.start_mark.line) + 1

    @property
    def text(self) -> str:
        return _text(self.raw)

    @property
    def word(self) -> Word:
        return Word(self.text, self.part().line)

    def part(self, place: str = "") -> Part:
        starts_below = getattr(self.raw, "style", "") in ("|", ">")
        return Part(
            self.text, self.line + starts_below, place, starts_below and self.raw.style == "|"
        )

    def items(self) -> list[Node]:
        is_list = isinstance(self.raw, yaml.SequenceNode)
        return [Node(item) for item in self.raw.value] if is_list else []

    def pairs(self) -> dict[str, Node]:
        """The entries of a mapping, with those that `<<` merges in and those of its bases."""
        if not isinstance(self.raw, yaml.MappingNode):
            return {}
        found: dict[str, Node] = {}
        mappings, seen = [self, *self._bases], set()
        for mapping in mappings:
            if isinstance(mapping.raw, yaml.MappingNode) and id(mapping.raw) not in seen:
                seen.add(id(mapping.raw))
                own = {_text(key): Node(value) for key, value in mapping.raw.value}
                if (merged := own.pop("<<", None)) is not None:
                    mappings += merged.items() or [merged]
                found = own | found
        return found

    def descendants(self) -> Iterator[Node]:
        """Itself and the lists and mappings below it, in order, and once whatever names them."""
        pending, seen = [self], set()
        while pending:
            node = pending.pop()
            if id(node.raw) not in seen:
                seen.add(id(node.raw))
                yield node
                below = reversed(node.items() or node.pairs().values())
                pending += (each for each in below if not isinstance(each.raw, yaml.ScalarNode))


def _text(raw: Any) -> str:
    return raw.value if isinstance(raw, yaml.ScalarNode) and not raw.tag.endswith(":null") else ""


def load_documents(text: str) -> list[Node]:
    text = re.sub(r"\\u[dD][89a-fA-F]", r"\\ufc", text)  # JSON's surrogates, which YAML refuses
    try:
        depth = 0
        for event in yaml.parse(text, _Loader):  # composing recurses in C, so look first
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise Unreadable("too-deep", TOO_DEEP)
        return [Node(document) for document in yaml.compose_all(text, _Loader)]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = excerpt(str(getattr(error, "problem", None) or error), 120)
        line = mark.line + 1 if mark else None
        if "{{" in text:
            raise Unreadable("template", _TEMPLATE, line) from None
        raise Unreadable("not-yaml", f"not valid YAML: {problem}", line) from None
