"""`run --wait`, in the keeper: the job queues for its reserve, first come first served."""

from __future__ import annotations

import time
from collections.abc import Callable

from gpustream._util.wording import counted, excerpt
from gpustream.errors import DriverError, OutOfMemoryError
from gpustream.host.cards import Gpu, drivers_gpus
from gpustream.host.keeper import Keeper
from gpustream.host.tenant import TICK_S, HeldOutsideError
from gpustream.runtime.core import core

# Each look at what outsiders hold makes a context, which takes time and memory from the card.
_OUTSIDERS_INTERVAL_S = 2.0
_CUDA_ERROR_OUT_OF_MEMORY = 2


def wait_for_room(keeper: Keeper, since_ms: int, tell_why: Callable[[str], None]) -> None:
    job = keeper.job
    # Nobody knows yet which GPUs the command will use, so it waits for all that it can see.
    cards = [job.card(gpu) for gpu in drivers_gpus()]
    for gpu, size in job.reserves(cards).items():
        if size > gpu.room_beside([]):
            raise OutOfMemoryError(gpu.explain_refusal(job.terms.name, size, []))
    has_told = False
    with job.tenant.queueing([card.gpu for card in cards], since_ms) as ahead:
        while not keeper.command_has_ended():
            pause_s = TICK_S
            if earlier := ahead():
                reason = f"{excerpt(job.terms.name)} is behind {counted(len(earlier), 'job')}."
            else:
                try:
                    job.admit(cards, _read_free)
                    break
                except OutOfMemoryError as error:
                    reason = str(error)
                    if isinstance(error, HeldOutsideError):
                        pause_s = _OUTSIDERS_INTERVAL_S
            if not has_told:
                has_told = True
                tell_why(reason)
            time.sleep(pause_s)


def _read_free(gpu: Gpu) -> int:
    try:
        return core.load_driver().open_gpu(gpu.ordinal).read_free_bytes()
    except DriverError as error:
        if error.code != _CUDA_ERROR_OUT_OF_MEMORY:
            raise
    except OutOfMemoryError:
        pass
    return 0
