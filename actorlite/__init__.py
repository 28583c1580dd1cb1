"""asyncio actors for GPU work, with tensors that go straight from producer to reader."""

from actorlite._actors.context import context
from actorlite._actors.handles import Handle, call, kill, stop
from actorlite._actors.runtime import shutdown, start
from actorlite._actors.spawning import options, spawn
from actorlite._actors.values import by_ref, get, put, revoke, stats, trim, wait
from actorlite._errors import (
    ActorDiedError,
    ActorliteError,
    ObjectLostError,
    PlacementError,
    RemoteError,
    SerializationError,
    StoreFullError,
    TransferError,
)
from actorlite._objects.refs import Ref
from actorlite._wire.messages import Gpu

__all__ = [
    "ActorDiedError",
    "ActorliteError",
    "Gpu",
    "Handle",
    "ObjectLostError",
    "PlacementError",
    "Ref",
    "RemoteError",
    "SerializationError",
    "StoreFullError",
    "TransferError",
    "by_ref",
    "call",
    "context",
    "get",
    "kill",
    "options",
    "put",
    "revoke",
    "shutdown",
    "spawn",
    "start",
    "stats",
    "stop",
    "trim",
    "wait",
]
