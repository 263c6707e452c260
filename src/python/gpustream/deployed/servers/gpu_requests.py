"""Which GPUs a container asks for, of Kubernetes or of Docker."""

from __future__ import annotations

import csv
import re
from collections.abc import Mapping
from dataclasses import replace

from gpustream._util.wording import excerpt
from gpustream.config.notices import Fails, GpuRequest, Notice
from gpustream.deployed.servers.launch import MASK, Launch, Word, is_known
from gpustream.deployed.variables import value_unknown

_RESOURCE = re.compile(r"nvidia\.com/(?:gpu(?:\.shared)?|mig-(\d+g\.\d+gb)(?:\.me|\.shared)*)")
_OTHER_RESOURCE = re.compile(r"(?i)gpu|nvidia|vcuda|^claims$")
_AS_DESCRIBED = "so the plan is for the GPUs as they are described"
_DESCRIBE = "Describe with --gpu what the container gets."


def ask_kubernetes(launch: Launch, resources: Mapping[str, Word]) -> None:
    """A container's limits. The device plugin gives it so many GPUs, numbered from 0."""
    launch.asks_for_gpus = False
    for name, word in resources.items():
        if word.text == "0":
            continue
        if (resource := _RESOURCE.fullmatch(name)) and not launch.gpu_request:
            _ask_for(launch, name, word, resource[1] or "")
        elif _OTHER_RESOURCE.search(name):
            message = f"What this gives the container is not known, {_AS_DESCRIBED}."
            launch.note(Notice("value-unknown", message, _DESCRIBE, excerpt(name)), word.line)
        else:
            continue
        launch.asks_for_gpus = True
    if launch.gpu_request and (mask := launch.env.pop(MASK, None)):
        message = (
            f"Whether this or {launch.gpu_request.field} decides depends on how the cluster is set "
            "up. The plan follows the limit."
        )
        launch.note(Notice("value-unknown", message, "Remove it.", MASK), mask.line)


def add_up_pod(containers: list[Launch]) -> None:
    """A pod's containers start on one host, and no two of them get the same whole GPU."""
    asks = [(each, each.gpu_request) for each in containers if each.gpu_request]
    total = sum(request.count for _, request in asks if request.field == "nvidia.com/gpu")
    for launch, request in asks:
        if request.field == "nvidia.com/gpu":
            launch.gpu_request = replace(request, others_in_pod=total - request.count)


def ask_docker(launch: Launch, field: str, count: Word | None, ids: Word | None) -> None:
    """Docker adds the variable last, so it replaces one that the container was given."""
    launch.asks_for_gpus = True
    launch.env.pop(MASK, None)
    if ids and count and count.text != "0":
        raise Fails(
            "count-and-devices",
            f"Docker refuses both a count and a list of devices in {field}"
            + ("""; write a list as '"device=0,1"'""" if field == "--gpus" else ""),
            ids.line,
        )
    if ids:
        launch.env[MASK] = ids
    elif count and count.text not in ("all", "-1"):
        _ask_for(launch, field, count)


def ask_with_gpus_option(launch: Launch, word: Word) -> None:
    """`docker run --gpus`, whose value is a row of CSV."""
    given = {}
    for entry in next(csv.reader([" ".join(word.marked.split())[:4096]]), []):
        key, equals, value = entry.partition("=")
        given[key if equals else "count"] = Word(value if equals else key, word.line)
    if "device" in given and not is_known(word.marked):
        given.pop("count", None)
    count = given.get("count") or (None if "device" in given else Word("1", word.line))
    ask_docker(launch, "--gpus", count, given.get("device"))


def _ask_for(launch: Launch, field: str, count: Word, mig_profile: str = "") -> None:
    if not re.fullmatch(r"[0-9]{1,4}", count.text):
        launch.note(value_unknown(field, _AS_DESCRIBED, _DESCRIBE), count.line)
    elif int(count.text):
        launch.gpu_request = GpuRequest(field, int(count.text), mig_profile)
        launch.places += ((field, count.line),)
    else:
        launch.asks_for_gpus = False
