"""Caps on Ray: a worker's `num_gpus` becomes a limit on its GPU memory."""

from __future__ import annotations

from typing import Any

from gpustream._util.sizes import absolute_size
from gpustream.host import ray_private
from gpustream.host.preload import VARIABLE
from gpustream.host.terms import Terms, check_size

__all__ = ["runtime_env"]


def runtime_env(memory: int | str | None = None) -> dict[str, Any]:
    """A `runtime_env` for `ray.init`, a job, a task, an actor or a Serve deployment.

    Each worker is then a job of its node, capped at `memory`, or by default at its fraction of the
    card less its context.
    To add settings of your own, add keys to the result, and variables to its "env_vars".
    """
    if memory is not None:
        check_size(memory)
        memory = memory if isinstance(memory, str) else str(absolute_size(memory))
    # Ray ignores the worker_process_setup_hook key below a job's level, but not this variable.
    hook = {ray_private.setup_hook_variable(): ray_private.OUR_SETUP_HOOK}
    return {"env_vars": {**hook, VARIABLE: Terms("ray worker", memory=memory, share=0).encode()}}
