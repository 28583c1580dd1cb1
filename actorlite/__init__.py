"""Runs asyncio actors for GPU work, with tensors that go straight from producer to reader."""

from actorlite._api.batch import batch
from actorlite._api.empty import empty
from actorlite._api.executor import Executor
from actorlite._api.groups import Group, scatter
from actorlite._api.options import options, spawn, spawn_group, submit
from actorlite._api.placement import cluster, placement_group
from actorlite._api.pools import Pool, balance
from actorlite._api.runtime import connect, shutdown, start
from actorlite._api.values import (
    as_completed,
    by_ref,
    gather,
    get,
    put,
    revoke,
    stats,
    trim,
    view,
    wait,
)
from actorlite._api.verbs import ActorExit, call, cancel, kill, lookup, stop, watch
from actorlite._calls.handles import Handle
from actorlite._calls.methods import urgent
from actorlite._calls.placement_group import PlacementGroup
from actorlite._calls.streams import Stream
from actorlite._errors import (
    ActorDiedError,
    ActorliteError,
    CallCancelledError,
    CallTimeoutError,
    ObjectLostError,
    PlacementError,
    QueueClosedError,
    QueueFullError,
    RemoteError,
    SerializationError,
    StoreFullError,
    TransferError,
)
from actorlite._observing.metrics import prometheus_collector
from actorlite._observing.tracing import trace
from actorlite._queues.queue import Queue
from actorlite._refs.ref import Ref
from actorlite._rpc.messages import Bundle, Gpu
from actorlite._weights.channel import WeightChannel
from actorlite._weights.shards import Shard
from actorlite._weights.weight_version import WeightVersion
from actorlite._worker.context import context

__all__ = [
    "ActorDiedError", "ActorExit", "ActorliteError", "Bundle", "CallCancelledError",
    "CallTimeoutError", "Executor", "Gpu", "Group",
    "Handle", "ObjectLostError", "PlacementError", "PlacementGroup", "Pool", "Queue",
    "QueueClosedError", "QueueFullError", "Ref", "RemoteError", "SerializationError",
    "Shard", "StoreFullError", "Stream", "TransferError", "WeightChannel", "WeightVersion",
    "as_completed", "balance", "batch", "by_ref", "call", "cancel", "cluster", "connect", "context",
    "empty", "gather", "get", "kill", "lookup", "options", "placement_group",
    "prometheus_collector", "put", "revoke", "scatter", "shutdown", "spawn", "spawn_group", "start",
    "stats", "stop", "submit", "trace", "trim", "urgent", "view", "wait", "watch",
]  # fmt: skip
