"""Inside a Ray worker: its fraction of a GPU becomes the process's terms, task by task."""

from __future__ import annotations

import logging
import os
import sys
from typing import TYPE_CHECKING

from gpustream.errors import ConflictError, Error
from gpustream.host import arming, ray_private
from gpustream.host.terms import MAX_NAME_CHARACTERS, Terms

if TYPE_CHECKING:
    from gpustream.host.budget import Budget

_MASK = "CUDA_VISIBLE_DEVICES"


def set_up() -> None:
    """Ray calls it as the worker starts, before any task has given it a GPU."""
    arming.arm()
    worker = _Worker()
    ray_private.around_each_task(worker.begin_task, worker.end_task)
    ray_private.run_the_jobs_own_hook()


class _Worker:
    def __init__(self) -> None:
        self._last_mask: str | None = None

    def begin_task(self) -> None:
        terms, mask = _terms_of_task(), os.environ.get(_MASK)
        os.environ[arming.VARIABLE] = terms.encode()  # for the first use of a GPU, and for children
        if (budget := _existing_budget()) is None:
            self._last_mask = mask
        elif terms.share > 0 and mask != self._last_mask:
            raise ConflictError(
                f"Ray gave this worker the GPUs {mask!r}, but an earlier task started CUDA in it "
                f"with {self._last_mask!r}, which cannot be undone. Give each task a process of "
                "its own with @ray.remote(max_calls=1)."
            )
        else:
            budget.change_terms(terms, keep_what_is_held=terms.share == 0)

    def end_task(self) -> None:
        """Ray hands the fraction to another worker now, so only what is still held stays ours."""
        if (budget := _existing_budget()) is not None:
            try:
                budget.change_terms(Terms("idle ray worker"), keep_what_is_held=True)
            except (Error, RuntimeError) as error:  # the task itself went well
                logging.getLogger("gpustream").warning("this worker keeps its limit: %s", error)


def _existing_budget() -> Budget | None:
    # A worker that never uses a GPU need not load the core.
    module = sys.modules.get("gpustream.host.budget")
    return module.existing_budget() if module else None


def _terms_of_task() -> Terms:
    context = ray_private.import_ray().get_runtime_context()
    share = min(float(context.get_assigned_resources().get("GPU", 0)), 1.0)
    name = context.get_actor_name() if context.get_actor_id() else None
    name = name or (context.get_task_name() or "ray worker").removesuffix(".__init__")
    return Terms(name[:MAX_NAME_CHARACTERS], share=share)
