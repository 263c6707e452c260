"""All that the package assumes of Ray's private side. Each piece fails loudly if it has gone."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from importlib import import_module
from typing import Any

from gpustream.errors import Error, InputError

#: Drivers and nodes may have different releases, so this name stays.
OUR_SETUP_HOOK = "gpustream.host.ray_worker.set_up"


def import_ray(module: str = "ray") -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != "ray":
            raise
        raise InputError("this needs Ray: pip install 'gpustream[ray]'") from None


def setup_hook_variable() -> str:
    return str(import_ray("ray._private.ray_constants").WORKER_PROCESS_SETUP_HOOK_ENV_VAR)


def around_each_task(begin: Callable[[], None], end: Callable[[], None]) -> None:
    """Ray sets CUDA_VISIBLE_DEVICES before each task and actor, and resets it after a task.

    An error there would end the worker and tell the caller nothing. So one from `begin` is kept
    until Ray marks the task's log, just before its function, and is then the task's own.
    """
    utils, worker = import_ray("ray._private.utils"), import_ray("ray._private.worker")
    refusals: list[Error] = []

    def try_to_begin() -> None:
        refusals.clear()
        try:
            begin()
        except Error as error:
            refusals.append(error)

    def raise_refusal() -> None:
        if refusals:
            raise refusals.pop()

    for owner, name, step in [
        (utils, "set_visible_accelerator_ids", try_to_begin),
        (worker.Worker, "record_task_log_start", raise_refusal),
        (utils, "reset_visible_accelerator_env_vars", end),
    ]:
        setattr(owner, name, _followed_by(getattr(owner, name), step))


def run_the_jobs_own_hook() -> None:
    """An actor's variable hides its job's, and there is only one."""
    job = import_ray("ray._private.worker").global_worker.core_worker.get_job_config()
    variables = json.loads(job.runtime_env_info.serialized_runtime_env or "{}").get("env_vars", {})
    if (hook := variables.get(setup_hook_variable(), OUR_SETUP_HOOK)) != OUR_SETUP_HOOK:
        hooks = import_ray("ray._private.runtime_env.setup_hook")
        if error := hooks.load_and_execute_setup_hook(hook):
            raise RuntimeError(error)


def is_missed(node: dict[str, Any]) -> bool:
    """Whether a dead node had GPUs, and was not shut down on purpose, as by scaling down."""
    reasons = import_ray("ray.core.generated.common_pb2").NodeDeathInfo
    if node.get("DeathReason") in (reasons.EXPECTED_TERMINATION, reasons.AUTOSCALER_DRAIN_IDLE):
        return False
    # ray.nodes() leaves out a dead node's resources. A ray:// client cannot ask for them.
    store = getattr(import_ray("ray._private.worker").global_worker, "gcs_client", None)
    known = {key.hex(): info for key, info in store.get_all_node_info().items()} if store else {}
    return node["NodeID"] not in known or known[node["NodeID"]].resources_total.get("GPU", 0) > 0


def _followed_by(function: Callable[..., Any], step: Callable[[], None]) -> Callable[..., Any]:
    @functools.wraps(function)
    def both(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        step()
        return result

    return both
