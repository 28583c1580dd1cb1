"""Defines the errors that actorlite raises."""

from collections.abc import Sequence
from typing import Any


class ActorliteError(Exception):
    """Every error of actorlite's own derives from this one."""


class RemoteError(ActorliteError):
    """A method raised something that cannot be raised here. The message has its traceback."""


class ActorDiedError(ActorliteError):
    """The actor has ended, or is stopping. The message says how, and gives its last output."""

    _by_shutdown = False  # so it is not logged if nobody reads it


class ObjectLostError(ActorliteError):
    """The process that made the call, or that stored the value, is gone."""


class TransferError(ActorliteError):
    """No allowed route could move a tensor to its reader."""


class SerializationError(ActorliteError):
    """A value cannot be sent, or cannot be rebuilt by its reader."""


class StoreFullError(ActorliteError):
    """There is no room to store a value, or to land a read."""


class PlacementError(ActorliteError):
    """An actor or a placement group cannot get what it asks for. The message says what is short."""


class PlacementTimeoutError(PlacementError, TimeoutError):
    """The resources did not become free in time. It can be caught by either base."""


class CallCancelledError(ActorliteError):
    """The call was cancelled by `al.cancel`, or by leaving its `with` block."""


class CallTimeoutError(ActorliteError):
    """A call ran past its `call_timeout`. It is no TimeoutError, which polling loops catch."""


class QueueFullError(ActorliteError):
    """The actor has as many unfinished calls as it may. This one was not run."""


class QueueClosedError(ActorliteError):
    """The `al.Queue` has been closed, and for a getter, nothing is left in it."""


class Unsendable(TypeError):
    """One of actorlite's own objects is where it cannot go. The message says what to do."""


class MethodRaised(Exception):
    """Stands for an exception of the user's that is still pickled. Each reader rebuilds its own."""

    def __init__(self, kind: str, traceback: str, relayed: bool) -> None:
        super().__init__(traceback)
        self.kind = kind
        self.traceback = traceback
        self.relayed = relayed  # it came from reading the arguments, and the method never ran


class RouteRefused(Exception):
    """A route cannot serve this read, and another may. If that is `lasting`, it never will."""

    def __init__(self, route: str, reason: str, lasting: bool, ways: Sequence[Any] = ()) -> None:
        super().__init__(f"{route}: {reason}")
        self.route = route
        self.ways = ways  # the (pair, route) that it is about, as other GPUs may fare better
        self.lasting = lasting


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise a lack of memory. torch's and CuPy's errors are known by name, unimported."""
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


_PUBLIC: list[type[ActorliteError]] = [ActorliteError, *ActorliteError.__subclasses__()]
BY_NAME = {kind.__name__: kind for kind in (*_PUBLIC, PlacementTimeoutError)}

for _kind in _PUBLIC:
    _kind.__module__ = "actorlite"  # as users spell it, in tracebacks and in pickles
