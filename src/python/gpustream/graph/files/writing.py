"""Writing graphs, so that nothing in them is lost and their source is never touched."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from gpustream._proto.descriptors import has_unknown_fields
from gpustream._util import files
from gpustream.graph.errors import GraphError
from gpustream.graph.files.reading import GraphFile, read_graph_file
from gpustream.graph.graphdef.schema import Proto

_TEXT_SUFFIXES = (".pbtxt", ".txt", ".txtpb", ".textproto", ".prototxt")
_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_MODEL_PARTS = ("variables", "assets", "assets.extra", "debug", "keras_metadata.pb")
_FINGERPRINT = "fingerprint.pb"  # a checksum of the old graph; TensorFlow loads without it


def write_graph_file(file: GraphFile, target: str, *inputs: str | None) -> None:
    """Write the graph within what held it: as text if `target` is named so, and else binary."""
    kind = file.kind
    files.check_output(target, f"a {kind}", lambda old: read_graph_file(old).kind == kind, inputs)
    as_text = target.lower().endswith(_TEXT_SUFFIXES)
    if kind != "GraphDef" and as_text != (file.text_around is not None):
        form, suffix = ("text", ".pbtxt") if file.text_around else ("binary", ".pb")
        raise GraphError(
            "changes-form",
            f"a {form} {kind} stays {form}; name the output *{suffix}",
            source=target,
        )
    if as_text:
        before, after = file.text_around or ("", "")
        data = (before + ("\n" if before else "") + _text(file.graph, target) + after).encode()
    else:
        data = (file.container or file.graph).SerializeToString(deterministic=True)
    files.write_atomically(target, data)


def model_folder(file: GraphFile) -> Path | None:
    """The directory of the SavedModel that the file was read from, if it was."""
    path = Path(file.name)
    return path.parent if file.kind == "SavedModel" and path.name in _MODEL_FILES else None


def write_saved_model(file: GraphFile, source: str, target: str) -> None:
    """Write a copy of a SavedModel's directory with the file's graph, whole or not at all.

    If `source` named the file and not its directory, only a SavedModel's usual parts are copied.
    """
    folder = model_folder(file)
    assert folder is not None
    if target == "-" or target.lower().endswith((".pb", *_TEXT_SUFFIXES)):
        raise GraphError(
            "needs-directory",
            "a SavedModel is written as a directory; name one, or give --outputs for a GraphDef",
            source=target,
        )
    with files.writing_to(target):
        final = Path(os.path.realpath(target))
        if final.exists() and (not final.is_dir() or any(final.iterdir())):
            raise GraphError(
                "exists",
                "this exists, and is never overwritten; name a new directory",
                source=target,
            )
        parts = [
            part
            for part in folder.iterdir()
            if (Path(source).is_dir() or part.name in _MODEL_PARTS)
            and part.name not in (*_MODEL_FILES, _FINGERPRINT)
            and part.resolve() != final
        ]
        if any(part.resolve() in final.parents for part in parts):
            raise GraphError(
                "within-model", "this lies within the model, which is being copied", source=target
            )
        final.parent.mkdir(parents=True, exist_ok=True)
        with files.scratch_beside(final) as scratch:
            scratch.mkdir()
            files.copy_access(final, scratch)
            for part in parts:
                _copy(part, scratch / part.name)
            name = _MODEL_FILES[file.text_around is not None]
            write_graph_file(file, str(scratch / name))
            scratch.replace(final)


def _copy(source: Path, target: Path) -> None:
    """Links are followed and modes are not kept, so the copy stands alone and is writable."""
    if source.is_dir():
        target.mkdir()
        for entry in source.iterdir():
            _copy(entry, target / entry.name)
    elif os.access(source, os.R_OK):
        shutil.copyfile(source, target)
    else:
        raise OSError(f"{source} cannot be read")


def _text(graph: Proto, target: str) -> str:
    from google.protobuf import text_format

    if has_unknown_fields(graph):
        raise GraphError(
            "unknown-fields",
            "the graph has fields from a later TensorFlow, which text would lose; "
            "name the output *.pb",
            source=target,
        )
    return text_format.MessageToString(graph)
