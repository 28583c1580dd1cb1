"""Defines the `Ref` that users hold, and the outcome behind it."""

from __future__ import annotations

import concurrent.futures
import logging
from collections.abc import Callable, Generator, Hashable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn, Protocol, Self, TypeVar

import msgspec

from actorlite._core.future import Future
from actorlite._core.lock import state_lock
from actorlite._core.operation import (
    NoFuture,
    Operation,
    Steps,
    awaiting,
    blocking,
)
from actorlite._errors import (
    ActorDiedError,
    CallCancelledError,
    MethodRaised,
    ObjectLostError,
    Unsendable,
)
from actorlite._rpc.link import Request
from actorlite._rpc.messages import Cause, RefId
from actorlite._rpc.peers import id_of

T_co = TypeVar("T_co", covariant=True)

_LARGEST_ANNOUNCED = 4 << 10  # of a value that travels with its ref

log = logging.getLogger("actorlite")


class Packed(msgspec.Struct, eq=False):
    """Holds a pickled value in this process, and keeps alive all that the value refers to."""

    pickle: bytes
    refs: tuple[Ref[Any], ...] = ()
    stored: RefId | None = None  # where its tensors are
    storage: Ref[Any] | None = None  # keeps them there, unless the owner of our ref does that
    descriptor: bytes = b""  # of the stored object, unless it is large
    nbytes: int = 0  # of those tensors, in the process that stores them
    live: bool = False  # they were put with copy=False
    lists_refs: bool = False  # it is unpickled as their values, which a wait had better read itself


class Carrier(Protocol):
    def cancel(self, number: int) -> Future[Any]:
        """Fail the call's request. The outcome is settled once the call has ended in its actor."""


class Race(Future["ResultSlot | None"]):
    """Is settled with the first slot of a group's call to fail, or with None once all have values.

    Its slots count it down, so that a reply has no callback to run.
    """

    __slots__ = ("left", "needs_all_votes")

    def __init__(self, slots: int) -> None:
        self.done, self.callbacks, self.left = False, {}, slots
        self.value = self.error = None
        self.needs_all_votes = True  # see `Ticket`


class ResultSlot(Request[Packed | None]):
    """Holds a ref's outcome. After a failure, the value is the exception if it was picklable."""

    __slots__ = (
        "call",
        "requested",
        "seen",
        "carrier",
        "stopping",
        "polled",
        "lent",
        "borrowers",
        "race",
    )

    def __init__(
        self,
        call: str | None = None,
        requested: bool = True,
        carrier: Carrier | None = None,
        race: Race | None = None,
    ) -> None:
        # As `Future.__init__` does, which is not called because every call would pay for that.
        self.done, self.callbacks = False, {}
        self.value = self.error = None
        self.call = call  # "Learner.train", in the process that made the call
        self.requested = requested  # a holder asks the owner for it on first need
        self.seen: bool | _Unseen = False
        self.carrier = carrier  # that has the call, in the process that made it
        self.stopping: Future[Any] | None = None  # see `Carrier.cancel`
        self.polled = 0.0  # when a wait last gave up on reading it
        self.lent: dict[int, Ref[Any]] | None = None  # to its call, by loan, until that ends
        self.borrowers: tuple[str, ...] = ()  # the actors that its own ref has been lent to
        self.race = race

    @property
    def plain(self) -> Packed | None:
        """Return the value if it has come and has no stored tensors to be read."""
        packed = self.value if self.done and self.error is None else None
        return packed if packed is not None and packed.stored is None else None

    @property
    def live_value(self) -> Packed | None:
        """Return a small value of live tensors. It travels with its ref, to save a `Fetch`."""
        packed = self.value
        if packed is None or not packed.live or packed.refs:
            return None
        return packed if len(packed.pickle) + len(packed.descriptor) <= _LARGEST_ANNOUNCED else None

    def learn(self, value: Packed) -> None:
        """Take an outcome that has come with the ref, unless its owner has been asked for it."""
        with state_lock:
            if not self.requested:
                self.value, self.done, self.requested = value, True, True

    def settle(self, value: Packed | None) -> None:
        self.lent, self.value = None, value
        self.notify()
        if (race := self.race) is not None:
            race.left -= 1
            if not race.left:
                race.notify()

    def fail(self, error: BaseException) -> None:
        if self.call is not None and not self.seen and not isinstance(error, CallCancelledError):
            is_expected = isinstance(error, ActorDiedError) and error._by_shutdown
            self.seen = is_expected or _Unseen(self.call, error)
        self.lent = None
        super().fail(error)
        if (race := self.race) is not None:
            race.offer(self)
            self.race = None

    def lose(self, cause: Cause) -> None:
        if self.call is None:
            text = f"A ref's value is lost with the process that owned it. {cause.event}."
            self.fail(ObjectLostError(text + cause.details))
        else:
            error = ActorDiedError(f"{cause.event} before {self.call}() returned.{cause.details}")
            error._by_shutdown = cause.shutdown
            self.fail(error)

    def recall(self, number: int) -> Future[Any] | None:
        """Cancel its call, if this is the process that made that."""
        return None if self.carrier is None else self.carrier.cancel(number)

    def cancel(self, ended: Future[Any]) -> None:
        self.stopping = ended
        text = f"{self.call}() was cancelled before it returned. Call it again if it is needed."
        self.fail(CallCancelledError(text))

    def mark_seen(self) -> None:
        seen, self.seen = self.seen, True
        if isinstance(seen, _Unseen):
            seen.text = None


class Lifetime(ResultSlot):
    """Closes something when the last copy of it, in any process, has dropped its ref."""

    __slots__ = ("close",)
    close: Callable[[], None]

    def __del__(self) -> None:
        self.close()


class _Unseen:
    """Logs a call's failure if its slot goes before anyone has read it."""

    def __init__(self, call: str, error: BaseException) -> None:
        self.call = call
        kind = "" if isinstance(error, MethodRaised) else f"{type(error).__name__}: "
        self.text: str | None = f"{kind}{error}".rstrip()

    def __del__(self) -> None:
        if self.text is not None:
            log.error("%s() failed, and its ref was dropped unread:\n%s", self.call, self.text)


class Resolver(Protocol):
    """Gets a ref's value, and cancels its call, in the process that holds the ref."""

    def resolve(self, ref: Ref[T_co]) -> Steps[T_co]: ...

    def future_of(self, ref: Ref[T_co]) -> concurrent.futures.Future[T_co]: ...

    def cancel(self, ref: Ref[Any]) -> Future[Any]: ...


class Ref(NoFuture, Generic[T_co]):
    """Stands for a value, finished or not. Await it for the value, or pass it to a call.

    The value is kept while any process holds a ref to it.
    """

    __slots__ = ("_resolver", "_id", "_slot", "_counted", "__weakref__")

    _keys: tuple[Any, ...] = ()  # see `ItemRef`
    __iter__: ClassVar[None] = None  # or Python would iterate by `__getitem__`, for ever

    def __init__(
        self, resolver: Resolver, id: RefId, slot: ResultSlot, counted: bool = False
    ) -> None:
        self._resolver = resolver
        self._id = id
        self._slot = slot
        # Until a ref leaves its owner, Python's own counting is enough. From then on it is one
        # handle in the reference counter, and the table watches for its end.
        self._counted = counted

    def __await__(self) -> Generator[Any, None, T_co]:
        return awaiting(self._resolver.resolve(self))

    def result(self, timeout: float | None = None) -> T_co:
        """Block this thread for the value. TimeoutError leaves the call running."""
        return blocking(self._resolver.resolve(self), timeout, self)

    def future(self) -> concurrent.futures.Future[T_co]:
        """Return a standard future of the value. Cancelling it leaves the call running."""
        return self._resolver.future_of(self)

    if TYPE_CHECKING:

        def _arrives_as(self) -> T_co: ...

    @property
    def _whole(self) -> Ref[Any]:
        """Return the ref that is counted, and that travels."""
        return self

    def __getitem__(self, key: Any) -> Ref[Any]:
        """Return a ref to one item of a dict, list or tuple. Only that item's tensors will move."""
        if isinstance(key, slice | Ref) or not isinstance(key, Hashable):
            raise TypeError(f"ref[key] takes one key or position, not a {type(key).__name__}.")
        return ItemRef(self._whole, (*self._keys, key))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Cancel the call unless it has ended. It awaits nothing, so no cancel scope stops it."""
        self._resolver.cancel(self)

    def __hash__(self) -> int:
        return hash(self._id)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Ref):
            return NotImplemented
        return self._id == other._id and self._keys == other._keys

    def __repr__(self) -> str:
        call = f" to {self._slot.call}()" if self._slot.call else ""
        keys = "".join(f"[{key!r}]" for key in self._keys)
        return f"<Ref {id_of(self._id[0])}/{self._id[1]}{call}{keys}>"

    def __copy__(self) -> Ref[T_co]:
        return self

    def __deepcopy__(self, memo: object) -> Ref[T_co]:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Ref cannot be pickled outside actorlite, because nothing would keep its value "
            "alive. Pass it in a call or to al.put(), or await it and pickle the value."
        )


class ItemRef(Ref[Any]):
    """Stands for the item that some keys lead to. It shares the slot of the ref to the whole."""

    __slots__ = ("_of", "_keys")

    def __init__(self, whole: Ref[Any], keys: tuple[Any, ...]) -> None:
        super().__init__(whole._resolver, whole._id, whole._slot)
        self._of = whole
        self._keys = keys

    @property
    def _whole(self) -> Ref[Any]:
        return self._of


class ByView(Generic[T_co]):
    """Marks a ref that is to be replaced by views of its stored tensors."""

    __slots__ = ("ref",)

    def __init__(self, ref: Ref[T_co]) -> None:
        self.ref = ref

    if TYPE_CHECKING:

        def _arrives_as(self) -> T_co: ...

    def __reduce__(self) -> NoReturn:
        raise Unsendable(
            "al.view() is only for a direct argument of a call. Anywhere else, pass the ref, and "
            "read it with al.get(ref, view=True)."
        )


class ByRef(Generic[T_co]):
    """Marks a ref that is to be passed as it is, and not replaced by its value."""

    __slots__ = ("ref",)

    def __init__(self, ref: Ref[T_co]) -> None:
        self.ref = ref

    if TYPE_CHECKING:

        def _arrives_as(self) -> Ref[T_co]: ...


def check_ref(where: str, ref: object) -> None:
    if not isinstance(ref, Ref):
        hint = " For several refs, use al.gather(refs)." * isinstance(ref, list | tuple)
        if isinstance(ref, Operation):
            hint = (
                " Wait for operations with asyncio.gather(). If it is a call to a group, pass its "
                "items, which are refs."
            )
        kind = "an operation" if isinstance(ref, Operation) else type(ref).__name__
        raise TypeError(f"{where} takes a Ref, as a call or al.put() returns, not {kind}.{hint}")
