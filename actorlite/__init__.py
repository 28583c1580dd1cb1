"""Runs asyncio actors for GPU work, with tensors that go straight from producer to reader.

Each name is imported at its first use, so that an actor loads only what its own code needs.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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

_NAMES_BY_MODULE = {
    "_api.batch": "batch",
    "_api.empty": "empty",
    "_api.executor": "Executor",
    "_api.groups": "Group scatter",
    "_api.options": "options spawn spawn_group submit",
    "_api.placement": "cluster placement_group",
    "_api.pools": "Pool balance",
    "_api.runtime": "connect shutdown start",
    "_api.values": "as_completed by_ref gather get put revoke stats trim view wait",
    "_api.verbs": "ActorExit call cancel kill lookup stop watch",
    "_calls.handles": "Handle",
    "_calls.methods": "urgent",
    "_calls.placement_group": "PlacementGroup",
    "_calls.streams": "Stream",
    "_errors": "ActorDiedError ActorliteError CallCancelledError CallTimeoutError "
    "ObjectLostError PlacementError QueueClosedError QueueFullError RemoteError "
    "SerializationError StoreFullError TransferError",
    "_observing.metrics": "prometheus_collector",
    "_observing.tracing": "trace",
    "_queues.queue": "Queue",
    "_refs.ref": "Ref",
    "_rpc.messages": "Bundle Gpu",
    "_weights.channel": "WeightChannel",
    "_weights.shards": "Shard",
    "_weights.weight_version": "WeightVersion",
    "_worker.context": "context",
}


# These load every name, since a finalizer could import none while the script is exiting.
_ENTRY_POINTS = "start", "connect", "Executor"


def _load(wanted: list[str]) -> None:
    for module, names in _NAMES_BY_MODULE.items():
        for name in set(names.split()).intersection(wanted).difference(globals()):
            globals()[name] = getattr(_import_module(f"actorlite.{module}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or a checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'actorlite' has no attribute {name!r}", name=name)
        _load(__all__ if name in _ENTRY_POINTS else [name])
        return globals()[name]


del TYPE_CHECKING
