"""asyncio actors for GPU work, with tensors that go straight from producer to reader."""

from actorlite._actors.context import context
from actorlite._actors.groups import Group, balance, scatter
from actorlite._actors.handles import Handle
from actorlite._actors.methods import urgent
from actorlite._actors.options import options, spawn, spawn_group
from actorlite._actors.reserving import PlacementGroup, cluster, placement_group
from actorlite._actors.runtime import connect, shutdown, start
from actorlite._actors.streams import Stream
from actorlite._actors.values import by_ref, get, put, revoke, stats, trim, wait
from actorlite._actors.verbs import ActorExit, call, cancel, kill, lookup, stop, watch
from actorlite._errors import (
    ActorDiedError,
    ActorliteError,
    CallCancelledError,
    ObjectLostError,
    PlacementError,
    QueueFullError,
    RemoteError,
    SerializationError,
    StoreFullError,
    TransferError,
)
from actorlite._objects.refs import Ref
from actorlite._observing.metrics import prometheus_collector
from actorlite._observing.tracing import trace
from actorlite._weights.channel import WeightChannel
from actorlite._wire.messages import Bundle, Gpu

__all__ = [
    "ActorDiedError", "ActorExit", "ActorliteError", "Bundle", "CallCancelledError", "Gpu", "Group",
    "Handle", "ObjectLostError", "PlacementError", "PlacementGroup", "QueueFullError", "Ref",
    "RemoteError", "SerializationError", "StoreFullError", "Stream", "TransferError",
    "WeightChannel",
    "balance", "by_ref", "call", "cancel", "cluster", "connect", "context", "get", "kill", "lookup",
    "options", "placement_group", "prometheus_collector", "put", "revoke", "scatter", "shutdown",
    "spawn", "spawn_group", "start", "stats", "stop", "trace", "trim", "urgent", "wait", "watch",
]  # fmt: skip
