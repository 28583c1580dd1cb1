"""Tells an actor about itself, through `al.context`."""

import contextvars
import os
from typing import Any

import msgspec

from actorlite._calls.handles import Handle
from actorlite._calls.placement_group import PlacementGroup
from actorlite._rpc.messages import Boot, Bundle, Gpu, Rank, RefId, Ticket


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
_rank: Rank | None = None

# In a call to several ranks: its sender, its ticket, and its count of publishes to each channel.
group_call = contextvars.ContextVar[tuple[str, Ticket, dict[RefId, int]]]("group_call")


def set_context(handle: Handle[Any], boot: Boot) -> None:
    global _context, _rank
    assignment = boot.assignment
    _rank = assignment.rank
    _context = Context(
        handle=handle,
        name=assignment.name,
        host=assignment.host,
        pid=os.getpid(),
        gpus=assignment.gpus,
        device=boot.device,
        rank=assignment.rank.rank if assignment.rank else 0,
        world_size=assignment.rank.size if assignment.rank else 1,
        numa_node=boot.numa_node,
        placement_group=PlacementGroup(assignment.bundles) if assignment.bundles else None,
        bundle=None if assignment.bundle is None else assignment.bundles[assignment.bundle],
        restarts=assignment.restarts,
    )


def own_placement_group() -> PlacementGroup | None:
    return None if _context is None else _context.placement_group


def own_rank() -> Rank | None:
    return _rank


def context() -> Context:
    """Return this actor's handle, name, host, GPUs, device, rank and placement."""
    if _context is None:
        raise RuntimeError("al.context() works only inside an actor, and this process is not one.")
    return _context
