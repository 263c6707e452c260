"""Caps on Ray: a worker's `num_gpus` becomes a limit on its GPU memory."""

from __future__ import annotations

from typing import Any

from gpustream.host import ray_private
from gpustream.host.arming import VARIABLE
from gpustream.host.terms import Terms

__all__ = ["runtime_env"]


def runtime_env() -> dict[str, Any]:
    """A `runtime_env` for `ray.init`, a job, a task, an actor or a Serve deployment.

    Each worker is then a tenant of its node, capped at its fraction of the card less its context.
    To add settings of your own, add keys to the result, and variables to its "env_vars".
    """
    # Ray ignores the worker_process_setup_hook key below a job's level, but not this variable.
    hook = {ray_private.setup_hook_variable(): ray_private.OUR_SETUP_HOOK}
    return {"env_vars": {**hook, VARIABLE: Terms("ray worker").encode()}}
