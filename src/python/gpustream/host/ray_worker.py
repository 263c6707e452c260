"""Inside a Ray worker: it is a job of its own, whose terms change from task to task."""

from __future__ import annotations

import logging
import os

from gpustream.errors import ConfigError, ConflictError, Error, OutOfMemoryError
from gpustream.host import preload, ray_private
from gpustream.host.starting import start_job
from gpustream.host.terms import MAX_NAME_CHARACTERS, Terms

_MASK = "CUDA_VISIBLE_DEVICES"
_IDLE = Terms("idle ray worker", share=0)


def set_up() -> None:
    """Ray calls it as the worker starts, before any task has given it a GPU."""
    if preload.loaded() is None:
        raise ConfigError(
            "this worker would run with no cap, since its Python did not run gpustream's start-up "
            "file. Install gpustream on this node with pip, and not through py_modules."
        )
    worker = _Worker(Terms.decode(os.environ[preload.VARIABLE]).memory)
    start_job(_IDLE)
    ray_private.around_each_task(worker.begin_task, worker.end_task)
    ray_private.run_the_jobs_own_hook()


class _Worker:
    def __init__(self, memory: str | None) -> None:
        self._memory = memory
        self._terms = _IDLE
        self._last_mask: str | None = None

    def begin_task(self) -> None:
        terms, mask = _terms_of_task(self._memory), os.environ.get(_MASK)
        if mask != self._last_mask and not preload.ask("started"):
            self._last_mask = mask
        elif terms.share and mask != self._last_mask:
            raise ConflictError(
                f"Ray gave this worker the GPUs {mask!r}, but an earlier task started CUDA in it "
                f"with {self._last_mask!r}, which cannot be undone. Give each task a process of "
                "its own with @ray.remote(max_calls=1)."
            )
        if terms.share or terms.memory:
            self._change(terms)

    def end_task(self) -> None:
        """Ray hands the fraction to another worker now, so only what is still held stays ours."""
        try:
            self._change(_IDLE)
        except Error as error:  # the task itself went well
            logging.getLogger("gpustream").warning("this worker keeps its limit: %s", error)

    def _change(self, terms: Terms) -> None:
        try:
            if terms != self._terms:
                preload.ask("terms", terms.encode())
        except OutOfMemoryError as error:
            raise ConfigError(f"{terms.name} cannot start in this worker: {error}") from None
        self._terms = terms


def _terms_of_task(memory: str | None) -> Terms:
    context = ray_private.import_ray().get_runtime_context()
    share = min(float(context.get_assigned_resources().get("GPU", 0)), 1.0)
    name = context.get_actor_name() if context.get_actor_id() else None
    name = name or (context.get_task_name() or "ray worker").removesuffix(".__init__")
    return Terms(name[:MAX_NAME_CHARACTERS], memory=memory, share=share)
