"""CPU time and memory of reading large configs in each form, beside protobuf's own parser.

    python benchmarks/config_reading.py [--mib N] [PATTERN...]

Each file has N MiB, or the size of its form's limit if that is less; 16 puts all at their limits.
Exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import ast
import re
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import yaml
from config_files import CASES, Case
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError
from reading_cost import MAX_MEMORY, MAX_MEMORY_TO_PARSER, MAX_TIME, Cost, compare, measure, report

from gpustream import InputError
from gpustream.config import ConfigProto
from gpustream.config.formats.wrappers import WRAPPERS
from gpustream.config.reading import read_configs

TINY = 2000


def read(case: Case, path: Path) -> object:
    try:
        found = read_configs(path)
    except InputError as error:
        if not case.refusal or not re.search(case.refusal, str(error)):
            raise
        return None
    if case.refusal or any(isinstance(each, InputError) for each in found):
        raise AssertionError(f"{path.name} gave {str(found)[:300]}")
    return found


def parse(case: Case, path: Path) -> object:
    message = WRAPPERS.get(case.wrapper, ConfigProto)()
    with suppress(text_format.ParseError, json_format.ParseError, DecodeError):
        if case.parser == "binary":
            return message.FromString(path.read_bytes())
        parser = json_format if case.parser == "json" else text_format
        return parser.Parse(path.read_text(), message, descriptor_pool=message.DESCRIPTOR.file.pool)
    return None


def build_tree(kind: str, text: str) -> object:
    with suppress(SyntaxError):
        return ast.parse(text) if kind == "ast" else list(yaml.compose_all(text, yaml.CSafeLoader))
    return None


def child(job: str, name: str, path: Path) -> None:
    case = CASES[name]
    if job == "tree" and case.tree == "message":
        data = path.read_bytes()
        report(lambda: ConfigProto.FromString(data))
    elif job == "tree":
        text = path.read_text()
        report(lambda: build_tree(case.tree, text))
    else:
        run = read if job == "ours" else parse
        (tiny := path.with_name("tiny")).write_bytes(case.content(TINY))
        with suppress(InputError, AssertionError):
            run(case, tiny)  # imports are not counted
        report(lambda: run(case, path))


def text_parser(size: int, folder: Path) -> Cost:
    """For a form that protobuf cannot read: the time of its text parser on as many bytes."""
    sample = (path := folder / "sample").write_bytes(CASES["text-map"].content(1 << 18))
    return Cost(measure(__file__, "parser", "text-map", path).seconds * size / sample, 0)


def tree_memory(name: str, path: Path) -> int:
    """What protobuf's message takes by itself, or the tree of Python's or YAML's parser."""
    if (case := CASES[name]).tree == "message":
        found = read(case, path)
        path.write_bytes(found[0].config.SerializeToString() if found else b"")
    return measure(__file__, "tree", name, path).memory


def run_case(name: str, size: int, folder: Path) -> bool:
    case, path = CASES[name], folder / "file"
    size = path.write_bytes(case.content(min(size, case.limit)))
    run_ours, run_parser = (
        partial(measure, __file__, job, name, path) for job in ("ours", "parser")
    )
    peer = run_parser if case.parser else partial(text_parser, size, folder)
    ours, theirs = compare(run_ours, peer) if case.is_timed else (run_ours(), peer())
    allowed, note = MAX_MEMORY * size, "" if case.is_timed else "  no target for time"
    if ours.memory > allowed:
        tree = tree_memory(name, path)
        note += f"  the {case.tree} alone takes {tree / size:.1f}"
        if tree + size > allowed:
            allowed = MAX_MEMORY_TO_PARSER * (theirs.memory if case.parser else tree + size)
    misses = "  MISSED: time" * (case.is_timed and ours.seconds > MAX_TIME * theirs.seconds)
    misses += "  MISSED: memory" * (ours.memory > allowed)
    their_memory = f"{theirs.memory / size:8.1f}" if case.parser else " " * 8
    print(
        f"{name:26}{size / 2**20:6.1f}{ours.seconds:7.2f}{ours.seconds / theirs.seconds:7.2f}"
        f" {case.parser or '(text)':7}{ours.memory / size:7.1f}{their_memory}{note}{misses}",
        flush=True,
    )
    return not misses


def main() -> int:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("patterns", nargs="*", default=[""], metavar="PATTERN")
    arguments.add_argument("--mib", type=float, default=2)
    options = arguments.parse_args()
    print(f"{'':26}{'MiB':>6}{'CPU s':>7}{'ratio':>7} {'parser':7}{'x file':>7}{'theirs':>8}")
    names = [name for name in CASES if any(re.search(each, name) for each in options.patterns)]
    with tempfile.TemporaryDirectory() as folder:
        met = [run_case(name, int(options.mib * 2**20), Path(folder)) for name in names]
    print("all targets met" if all(met) else "a target was missed")
    return 0 if all(met) else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        child(sys.argv[2], sys.argv[3], Path(sys.argv[4]))
    else:
        sys.exit(main())
