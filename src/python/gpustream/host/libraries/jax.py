"""JAX under `gpustream run`: the memory fraction of its CUDA client, set as that is made."""

from __future__ import annotations

import functools
from typing import Any

from gpustream.errors import ConfigError
from gpustream.host.budget import Part, the_budget
from gpustream.host.cards import drivers_gpus

_part = Part("JAX")


def cap(bridge: Any) -> None:
    make_client = getattr(bridge, "make_pjrt_c_api_client", None)
    if make_client is None:
        raise ConfigError("`gpustream run` cannot cap this release of JAX: upgrade it")

    @functools.wraps(make_client)
    def make_capped_client(plugin_name: str, options: Any = None) -> Any:
        if plugin_name == "cuda":
            options = dict((options() if callable(options) else options) or {})
            visible = bridge._options_from_jax_configs(plugin_name).get("visible_devices")
            _limit(options, visible)
        return make_client(plugin_name, options)

    bridge.make_pjrt_c_api_client = make_capped_client


def _limit(options: dict[str, Any], visible: list[int] | None) -> None:
    if options.get("allocator", "default") not in ("default", "bfc"):
        raise ConfigError(
            f"JAX's {options['allocator']} allocator can pass its cap: unset "
            "XLA_PYTHON_CLIENT_ALLOCATOR"
        )
    budget = the_budget()
    gpus = [gpu for gpu in drivers_gpus() if visible is None or gpu.ordinal in visible]
    # One fraction serves all its GPUs.
    fractions = [max(budget.room(gpu, _part), 1) / gpu.total_bytes for gpu in gpus]
    fraction = min([options.get("memory_fraction", 1.0), *fractions])
    with budget.assigning(_part, {gpu: int(fraction * gpu.total_bytes) or 1 for gpu in gpus}):
        options["memory_fraction"] = fraction
