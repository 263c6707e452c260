"""What makes Python's GPU libraries good members of a job. The cap holds without any of it.

So a release that lacks a piece goes without, and nothing here may start the driver.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

from gpustream.errors import OutOfMemoryError
from gpustream.host import preload

# As TensorFlow does, JAX must leave a little for what cuBLAS and cuDNN allocate for themselves.
_JAX_FRACTION = 0.95

_library = preload.loaded()
_kept_alive: list[object] = []


def adapt(function: str, module: Any) -> None:
    if _library is not None:
        with contextlib.suppress(AttributeError, TypeError):
            globals()[function](module)


def adapt_torch(torch: Any) -> None:
    def empty(ordinal: int) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.set_device(ordinal)  # or freeing would make a context on the first GPU
            torch.cuda.empty_cache()

    _explain_refusals(torch.cuda.OutOfMemoryError)
    _add_cache(empty, locked_in=b"libc10_cuda")


def adapt_cupy(cupy: Any) -> None:
    def empty(ordinal: int) -> None:
        cupy.cuda.Device(ordinal).use()
        own = getattr(cupy.cuda.get_allocator(), "__self__", None)
        for pool in (cupy.get_default_memory_pool(), own):
            if isinstance(pool, cupy.cuda.MemoryPool):
                pool.free_all_blocks()

    _explain_refusals(cupy.cuda.memory.OutOfMemoryError)
    _add_cache(empty)


def adapt_tensorflow(errors: Any) -> None:
    """Its allocator knows the size of the card, and refuses without asking the driver."""

    def explain(start: Any, error: Any, node_def: Any, op: Any, message: str, *rest: Any) -> None:
        with contextlib.suppress(OutOfMemoryError):
            if "GPU" in message and (limit := preload.ask("limit")) not in message:
                message += f" {limit} TensorFlow keeps to the limit that it started with."
        start(error, node_def, op, message, *rest)

    _wrap(errors.ResourceExhaustedError, "__init__", explain)


def adapt_jax(bridge: Any) -> None:
    """By default it would take three quarters of the cap."""

    def make(original: Any, plugin_name: str, options: Any = None, *rest: Any, **more: Any) -> Any:
        if plugin_name == "cuda" and _has_cap():
            given = (options() if callable(options) else options) or {}
            options = {"memory_fraction": _JAX_FRACTION, **given}
        return original(plugin_name, options, *rest, **more)

    _wrap(bridge, "make_pjrt_c_api_client", make)


def adapt_transformers(modeling: Any) -> None:
    """Its warm-up fails on a card that is smaller than the margin that it leaves."""

    def warm_up(original: Any, *args: Any, **kwargs: Any) -> None:
        from gpustream.interop.torch.private import WARM_UP_MARGIN_BYTES

        try:
            original(*args, **kwargs)
        except RuntimeError:
            if modeling.torch.cuda.mem_get_info()[1] >= WARM_UP_MARGIN_BYTES:
                raise

    _wrap(modeling, "caching_allocator_warmup", warm_up)


def _has_cap() -> bool:
    from gpustream.host.terms import Terms

    return Terms.decode(preload.ask("terms")).has_cap


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    # Importing `interop` would add to the start of every PyTorch program.
    from gpustream.interop.wrapping import wrapped

    setattr(owner, name, wrapped(getattr(owner, name), wrapper))


def _add_cache(empty: Callable[[int], None], locked_in: bytes = b"") -> None:
    """The library's thread calls it when a limit falls, or another needs the room."""

    def try_to_empty(ordinal: int) -> None:
        with contextlib.suppress(Exception):  # the program hears of a failed GPU by itself
            empty(ordinal)

    callback = ctypes.CFUNCTYPE(None, ctypes.c_int)(try_to_empty)
    _kept_alive.extend([callback, locked_in])
    _library.gpustream_add_cache(locked_in, callback)
    atexit.register(_library.gpustream_forget_caches)


def _explain_refusals(kind: Any) -> None:
    """The driver has only a code for "out of memory", so the reason joins the library's error."""
    create = kind.__new__

    @functools.wraps(create)
    def create_explained(cls: Any, *args: Any, **kwargs: Any) -> Any:
        error = create(cls, *args, **kwargs)
        if cls is not kind or not (reason := _library.gpustream_take_refusal()):
            return error
        from gpustream.interop.refusals import also_a

        error.__init__(*args, **kwargs)
        return also_a(kind, OutOfMemoryError(f"{error}\ngpustream: {reason.decode()}"))

    kind.__new__ = staticmethod(create_explained)
