"""`al.context`: what an actor can know about itself."""

import os
from typing import Any

import msgspec

from actorlite._actors.handles import Handle
from actorlite._actors.reserving import PlacementGroup
from actorlite._wire.messages import Boot, Bundle, Gpu


class Context(msgspec.Struct, frozen=True):
    handle: Handle[Any]
    name: str  # the one that it was given, or else that of its class; with "[rank]" in a group
    host: str
    pid: int
    gpus: list[Gpu]
    device: str  # such as "cuda:0" or "cpu", ready for torch
    rank: int  # 0 and 1 outside a group
    world_size: int
    numa_node: int | None  # that it is bound to
    placement_group: PlacementGroup | None
    bundle: Bundle | None
    restarts: int


_context: Context | None = None


def set_context(handle: Handle[Any], boot: Boot) -> None:
    global _context
    seat = boot.seat
    _context = Context(
        handle=handle,
        name=seat.name,
        host=seat.host,
        pid=os.getpid(),
        gpus=seat.gpus,
        device=boot.device,
        rank=seat.rank.rank if seat.rank else 0,
        world_size=seat.rank.size if seat.rank else 1,
        numa_node=boot.numa_node,
        placement_group=PlacementGroup(seat.bundles) if seat.bundles else None,
        bundle=None if seat.bundle is None else seat.bundles[seat.bundle],
        restarts=seat.restarts,
    )


def own_placement_group() -> PlacementGroup | None:
    return None if _context is None else _context.placement_group


def context() -> Context:
    """This actor's handle, name, host, GPUs, device, rank and placement."""
    if _context is None:
        raise RuntimeError("al.context() works only inside an actor, and this process is not one.")
    return _context
