"""Loads CuPy in the background once an actor has started CUDA, ahead of its first GPU transfer.

The import takes hundreds of milliseconds. Any sooner, it would cost an actor that never uses its
GPU, and could load CUDA's libraries before torch has chosen its own.
"""

import contextlib

from actorlite._core.threads import IoThread, ThreadPool
from actorlite_transports.arrays import streams
from actorlite_transports.memory import cuda

_POLL_SECONDS = 0.1


def once_cuda_has_started(io: IoThread, helpers: ThreadPool) -> None:
    def look() -> None:
        if streams.torch_has_started_cuda():
            helpers.submit(_warm_up)
        else:
            io.loop.call_later(_POLL_SECONDS, look)

    io.call(look)


def _warm_up() -> None:
    with contextlib.suppress(Exception):  # the first transfer will say what is wrong
        cuda.warm_up()
