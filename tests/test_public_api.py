"""What programs may rely on. A line of public_api.txt is never changed or removed, except to add an
optional parameter. To record additions: python tests/test_public_api.py > tests/public_api.txt
"""

import dataclasses
import importlib
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import typer.main

import gpustream
from gpustream.cli.app import build_app
from gpustream.host.survey import survey

ROOT = Path(__file__).parent.parent
MODULES = [
    "gpustream",
    "gpustream.bench",
    "gpustream.graph",
    "gpustream.interop.torch",
    "gpustream.ray",
    "gpustream.metrics",
]
# Users are handed these, though they have no need to import them.
RETURNED = [
    "gpustream.interop.views.BufferView",
    "gpustream.planning.model.Setting",
    "gpustream.runtime.pacing.LayerPacing",
    "gpustream.runtime.simulator.Simulator",
    "gpustream.runtime.snapshot.LiveBlock",
]
NOT_MADE_BY_USERS = {"BufferView", "LayerPacing", "LiveBlock", "Placement", "VirtualDevice"}
KEYED_BY_NODE = (".placement", ".reasons", ".spread_variables")
PROTOCOLS = re.compile(
    r"__(await|enter|exit|len|iter|getitem|contains|call|cuda_stream|cuda_array_interface|dlpack\w*)__"
)
CONFIG, GRAPH = "examples/serve-and-batch.pbtxt", "examples/ranker.pbtxt"
REPORTS = [
    f"validate {CONFIG} --gpu h100-80gb --env TF_FORCE_GPU_ALLOW_GROWTH=1",
    f"validate {CONFIG} --live --simulate h100-80gb",
    "gpus --presets",
    f"bench {CONFIG} --simulate h100-80gb --duration 0.5 --max-p99-ratio 2",
    f"settings {CONFIG} --gpu t4 --env TF_FORCE_GPU_ALLOW_GROWTH=1",
    f"place {GRAPH} --config {CONFIG} --gpu t4 --nodes",
    f"place {GRAPH} --gpu t4",
    f"strip {GRAPH} --outputs loss -o {{folder}}/out.pb",
]


def public_objects():
    for module in map(importlib.import_module, MODULES):
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__)
    for path in RETURNED:
        module, name = path.rsplit(".", 1)
        yield name, getattr(importlib.import_module(module), name)


def public_members():
    for path, thing in public_objects():
        yield path, thing
        for name in vars(thing) if inspect.isclass(thing) else ():
            if not name.startswith("_") or PROTOCOLS.fullmatch(name):
                yield f"{path}.{name}", getattr(thing, name)


def parameters(function):
    found = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in found if each.name != "self"]
    return str(inspect.Signature(bare))


def python_lines():
    for path, thing in public_members():
        if inspect.isclass(thing):
            bases = [base.__name__ for base in thing.__bases__ if base is not object]
            yield " ".join([f"class {path}", *bases])
            if dataclasses.is_dataclass(thing):
                names = (field.name for field in dataclasses.fields(thing))
                yield from (f"{path}.{name}" for name in names if not name.startswith("_"))
            if (
                inspect.isfunction(vars(thing).get("__init__"))
                and thing.__name__ not in NOT_MADE_BY_USERS
            ):
                yield path + parameters(thing)
        else:
            yield path + (parameters(thing) if callable(thing) else "")


def argument_form(parameter):
    name = parameter.metavar if parameter.required else f"[{parameter.metavar}]"
    return name + "..." * (parameter.nargs == -1)


def flag_lines():
    app = typer.main.get_command(build_app())
    for name, command in {"": app, **app.commands}.items():
        for parameter in command.params:
            for flag in parameter.opts:
                shown = flag if flag.startswith("-") else f"<{argument_form(parameter)}>"
                yield " ".join(f"gpustream {name} {shown}".split())


def key_paths(value, path):
    yield path
    if isinstance(value, list):
        for item in value:
            yield from (found for found in key_paths(item, f"{path}[]") if found != f"{path}[]")
    elif isinstance(value, dict) and not path.endswith(KEYED_BY_NODE):
        for key, item in value.items():
            yield from key_paths(item, f"{path}.{key}")


def json_lines():
    with tempfile.TemporaryDirectory() as folder:
        for report in REPORTS:
            arguments = [*report.format(folder=folder).split(), "--json"]
            command = [sys.executable, "-m", "gpustream", *arguments]
            done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
            yield from key_paths(json.loads(done.stdout), f"json of {arguments[0]}")


def stats_lines():
    with gpustream.Runtime(simulate="t4") as runtime:
        yield from key_paths(runtime.memory_stats()[0], "keys of Runtime.memory_stats()")
        yield from key_paths(runtime[0].memory_stats(), "keys of VirtualDevice.memory_stats()")


def tenant_lines():
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, GPUSTREAM_LEDGER=folder),
        mock.patch.dict(sys.modules, pynvml=None),
        gpustream.Runtime(simulate="t4", tenant="any"),
    ):
        yield from key_paths({"format_version": 1, **survey()}, "json of top")


def describe():
    return sorted({*python_lines(), *flag_lines(), *json_lines(), *stats_lines(), *tenant_lines()})


def test_the_public_api_is_as_recorded():
    assert describe() == (ROOT / "tests/public_api.txt").read_text().splitlines()


def test_all_that_is_public_has_a_docstring():
    assert [
        path
        for path, thing in public_members()
        if (callable(thing) or inspect.isdatadescriptor(thing))
        and not path.endswith("__")
        and not thing.__doc__
    ] == []


if __name__ == "__main__":
    print(*describe(), sep="\n")
