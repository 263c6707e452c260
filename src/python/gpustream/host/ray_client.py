"""The child process behind `Cluster`: a question on each line in, and a line of JSON out."""

from __future__ import annotations

import json
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from gpustream._util.wording import excerpt
from gpustream.host.ray_private import import_ray, is_missed

# Whatever Ray's release, a task that takes no GPU must still see the node's.
_NODE_VARIABLES = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
# What a plan can depend on. The rest of a node's variables may be secret, and stay there.
_PLANNED_FROM = ("TF_", "CUDA_", "NVIDIA_", "GPUSTREAM_", "OMP_")


def serve(address: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        ray = import_ray()
        ray.init(address, log_to_driver=False, logging_level="error")
        print(json.dumps({"nodes": {}}), file=answers, flush=True)
        for question, timeout_s in map(str.split, sys.stdin):
            nodes = _ask_nodes(ray, question, float(timeout_s))
            print(json.dumps({"nodes": nodes}), file=answers, flush=True)
    except Exception as error:
        print(json.dumps({"error": str(error) or repr(error)}), file=answers, flush=True)


def answer(question: str) -> dict[str, Any]:
    """Runs on a node. Clients of other releases call it, so its name and its keys stay."""
    if question == "tenants":
        from gpustream.host.survey import survey

        return survey()
    from gpustream.runtime.hardware import list_gpus
    from gpustream.runtime.this_host import this_host

    host = this_host({})
    return {
        "gpus": [gpu.to_json() for gpu in host.gpus or list_gpus()],  # which then says why not
        "env": {name: value for name, value in host.env.items() if name.startswith(_PLANNED_FROM)},
        "cpus": host.cpus,
    }


def _task() -> Callable[[str], dict[str, Any]]:
    """A local function is sent whole, so it can speak for a node that lacks gpustream."""

    def gpustream_question(question: str) -> dict[str, Any]:
        try:
            from gpustream.host.ray_client import answer
        except ImportError as error:
            return {"error": f"gpustream is missing there, or is too old ({error})"}
        try:
            return answer(question)
        except Exception as error:
            return {"error": str(error) or repr(error)}

    return gpustream_question


def _ask_nodes(ray: Any, question: str, timeout_s: float) -> dict[str, dict[str, Any]]:
    deadline = time.monotonic() + timeout_s
    pin = import_ray("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy
    # With no CPU and no GPU it runs on a node that is fully booked, and displaces nothing.
    task = ray.remote(num_cpus=0, max_retries=0, runtime_env={"env_vars": _NODE_VARIABLES})(_task())
    nodes = _name([node for node in ray.nodes() if _counts(node)])
    asked = {
        name: task.options(scheduling_strategy=pin(node["NodeID"], soft=False)).remote(question)
        for name, node in nodes.items()
        if node["Alive"]
    }
    answers = {}
    for name, node in nodes.items():
        if name not in asked:
            cause = node.get("DeathReasonMessage") or "no reason is given"
            answers[name] = {"error": f"the node is dead: {cause}"}
            continue
        try:
            answers[name] = ray.get(asked[name], timeout=max(deadline - time.monotonic(), 0.1))
        except ray.exceptions.GetTimeoutError:
            ray.cancel(asked[name], force=True)
            answers[name] = {"error": f"the node did not answer within {timeout_s:g} s"}
        except ray.exceptions.RayError as error:
            cause = excerpt(" ".join(str(error).split()), 300)
            answers[name] = {"error": f"the node failed ({type(error).__name__}): {cause}"}
    return answers


def _counts(node: dict[str, Any]) -> bool:
    return node["Resources"].get("GPU", 0) > 0 if node["Alive"] else is_missed(node)


def _name(nodes: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """By address, with the start of its id where nodes share one."""
    counts = Counter(node["NodeManagerAddress"] for node in nodes)
    named = {}
    for node in nodes:
        address = node["NodeManagerAddress"]
        named[f"{address}/{node['NodeID'][:8]}" if counts[address] > 1 else address] = node
    return dict(sorted(named.items()))
