"""A host's GPUs from names, a saved description or another tool's listing."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from gpustream._util import files
from gpustream._util.wording import quote
from gpustream.errors import InputError
from gpustream.planning.gpus.cards import find_card, is_profile, variants_of
from gpustream.planning.gpus.description import MAX_GPUS, GpuDescription
from gpustream.planning.gpus.saved import from_json, parse_json

MAX_FILE_BYTES = 1 << 20
_MAX_NAME_CHARACTERS = 200

_OneSpec: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | GpuDescription
HostSpec: TypeAlias = _OneSpec | Sequence[_OneSpec]


def describe_host(spec: HostSpec) -> tuple[GpuDescription, ...]:
    """The GPUs of one host, in CUDA's order.

    `spec` is a card's name, names joined by commas, "none", a dict, a GpuDescription, the path of a
    saved `gpus --json`, of nvidia-smi's output or of TensorFlow's log, or a list of these.
    """
    gpus: list[GpuDescription] = []
    for part in spec if isinstance(spec, list | tuple) else [spec]:
        for gpu in _describe(part):
            gpus.append(gpu)
            if len(gpus) > MAX_GPUS:
                raise InputError(f"a host can be described with at most {MAX_GPUS} GPUs")
    return tuple(gpus)


def _describe(spec: object) -> Iterable[GpuDescription]:
    if isinstance(spec, GpuDescription):
        return [spec]
    if isinstance(spec, Mapping):
        return from_json(spec, "GPU description")
    if isinstance(spec, os.PathLike):
        return _from_file(spec)
    if isinstance(spec, str):
        return _from_text(spec)
    raise InputError(f"a GPU is described by a preset, a file or a dict, not {quote(spec)}")


def _from_text(spec: str) -> Iterable[GpuDescription]:
    if spec.strip().lower() == "none":
        return []
    if spec.lstrip().startswith(("{", "[")):
        return from_json(parse_json(spec, "GPU description"), "GPU description")
    # One name a line is what `--gpu "$(nvidia-smi --query-gpu=name --format=csv,noheader)"` gives.
    parts = re.split(r"[,\n]", spec.strip(), maxsplit=MAX_GPUS + 1)
    names = [name[:_MAX_NAME_CHARACTERS] for name in parts]
    cards = [find_card(name) for name in names]
    if all(cards):
        if os.path.isfile(spec):  # noqa: PTH113 - a host's own file, named after its card
            with contextlib.suppress(InputError):
                return list(_from_file(spec))
        return [card.gpu for card in cards if card]
    unknown = names[cards.index(None)].strip()
    is_a_name = is_profile(unknown) or "=" in unknown or not (Path(spec).suffix or os.sep in spec)
    if spec == "-" or os.path.lexists(spec) or not is_a_name:
        return _from_file(spec)
    raise InputError(f"{quote(unknown)} is neither a GPU preset nor a file{_advice(unknown)}")


def _advice(name: str) -> str:
    """A card with a similar name has other figures, so only the same model's are offered."""
    if variants := variants_of(name):
        return f" (did you mean {' or '.join(map(quote, variants))}?)"
    return (
        ". `gpustream gpus --presets` lists the known cards; for another, save "
        "`gpustream gpus --idle --json` on its host"
    )


def _from_file(path: str | os.PathLike[str]) -> Iterator[GpuDescription]:
    name = files.source_name(path)
    text = files.decode_text(files.read_bytes(path, MAX_FILE_BYTES), name)
    try:
        content = parse_json(text, name)
    except InputError:
        from gpustream.planning.gpus.listings import read_listing

        if (gpus := read_listing(text, name)) is not None:
            return iter(gpus)
        if re.search(r"^[ \t]*[{\[]|\{\s*[\"']", text, re.MULTILINE):
            raise
        raise InputError(
            f"{name}: lists no GPU; give it `gpustream gpus --json`, the output of nvidia-smi with "
            '-L, -q, --query-gpu or no option, or a log with TensorFlow\'s "Created device" lines'
        ) from None
    return from_json(content, name)
