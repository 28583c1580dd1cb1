"""Makes an actor's own GPU torch's current one, without importing torch or starting CUDA early.

Left alone, torch takes device 0, and a `DeviceMesh` takes `LOCAL_RANK`. Either may be wrong.
A device that the user has selected is left as it is.
"""

import asyncio
import functools
import importlib
import threading
from typing import Any

from actorlite._core.imports import when_imported
from actorlite_transports.memory import cuda


def prefer(index: int) -> None:
    """Have torch use this device unless it is told otherwise. Call it on the actor's loop."""
    cuda.home = index
    when_imported("torch", functools.partial(_hook, index, asyncio.get_running_loop()))


def _hook(index: int, loop: asyncio.AbstractEventLoop, torch: Any) -> None:
    def select() -> None:
        # Selecting a device starts a context there, so one that has none is only the default.
        if not (torch.cuda.is_initialized() and cuda.has_context(torch.cuda.current_device())):
            torch.cuda.set_device(index)

    def on_start() -> None:
        torch.cuda.set_device(index)
        if threading.current_thread() is not threading.main_thread():  # each has its own device
            loop.call_soon_threadsafe(select)

    torch.cuda._lazy_call(on_start)
    if torch.distributed.is_available():
        mesh = importlib.import_module("torch.distributed.device_mesh").DeviceMesh
        construct = mesh.__init__

        @functools.wraps(construct)
        def on_own_device(self: object, device_type: str, *args: Any, **kwargs: Any) -> None:
            if device_type == "cuda":
                select()
            construct(self, device_type, *args, **kwargs)

        mesh.__init__ = on_own_device
