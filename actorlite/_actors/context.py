"""`al.context`: what an actor can know about itself."""

from typing import Any

import msgspec

from actorlite._actors.handles import Handle
from actorlite._wire.messages import Gpu


class Context(msgspec.Struct, frozen=True):
    handle: Handle[Any]
    name: str  # that of its class
    host: str
    pid: int
    gpus: list[Gpu]
    device: str  # "cuda:0" or "cpu", ready for torch


_context: Context | None = None


def set_context(value: Context) -> None:
    global _context
    _context = value


def context() -> Context:
    """This actor's handle, name, host, pid, GPUs and device."""
    if _context is None:
        raise RuntimeError("al.context() works only inside an actor, and this process is not one.")
    return _context
