"""Tracks one version in its publisher: the parts made so far, and who is reading them."""

from collections.abc import Callable

from actorlite._core.future import Future
from actorlite._core.lock import state_lock
from actorlite._errors import (
    TransferError,
)
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Failure, Ok, Part, PartsRead, Refused, Subscribe
from actorlite._weights.buckets import Bucket


def was_changed(name: str) -> TransferError:
    return TransferError(
        f"{name!r} was changed while it was being published. Await publish() first."
    )


class _Subscriber:
    def __init__(self, known: int) -> None:
        self.known = known
        self.acknowledged = 0


class Version:
    """Sends a version's parts to its readers. It is safe on any thread: `state_lock` guards it all.

    With `readers` None it is a snapshot, which anyone may read for as long as it is the newest.
    """

    def __init__(self, id: int, readers: int | None, describe: Callable[[int], bytes]) -> None:
        """`describe` returns the descriptor of a stored object."""
        self._describe = describe
        self.id = id
        self.readers = readers
        self.number = 0  # until the version table has given it one
        self.outcome = Future[int]()  # that of `publish`
        self.keep: list[object] = []  # what its parts lie in
        self.buckets: dict[tuple[str | None, int], Bucket] = {}  # by device, and which of the two
        self._changed: Callable[[], str | None] = lambda: None
        self.subscribers: dict[tuple[Link, int], _Subscriber] = {}
        self._parts: list[tuple[int, bytes, int, bool]] = []  # the fields of `Part`, from `key` on
        self._taken: dict[int, Future[None]] = {}
        self._joined = 0
        self._finished = 0

    @property
    def is_open(self) -> bool:
        if self.readers is None:
            return self.outcome.error is None
        return not self.outcome.done and self._joined < self.readers

    def add(self, key: int, manifest: bytes, stored: int, last: bool) -> None:
        with state_lock:
            self._parts.append((key, manifest, stored, last))
            for (link, number), subscriber in self.subscribers.items():
                self._send(link, number, subscriber, self._parts[-1])

    def watch(self, changed: Callable[[], str | None]) -> None:
        """Check the source with `changed`, which names any tensor that has been written to."""
        with state_lock:
            if not self.outcome.done:
                self._changed = changed

    def taken(self, count: int) -> Future[None]:
        """Return a future for when every reader is done with that many parts, or it has failed."""
        with state_lock:
            future = self._taken.setdefault(count, Future())
            self._wake()
            return future

    def subscribe(self, link: Link, subscribe: Subscribe) -> None:
        with state_lock:
            self._joined += 1
            subscriber = self.subscribers[link, subscribe.id] = _Subscriber(subscribe.known)
            for part in self._parts:
                self._send(link, subscribe.id, subscriber, part)

    def acknowledge(self, link: Link, acknowledge: PartsRead) -> None:
        with state_lock:
            key = (link, acknowledge.subscription)
            done = (
                bool(self._parts) and self._parts[-1][3] and acknowledge.parts == len(self._parts)
            )
            # A stream has each batch confirmed, by acknowledging the same parts again.
            checks = done or acknowledge.parts == self.subscribers[key].acknowledged
            if checks and (name := self._changed()) is not None:
                self.fail(was_changed(name))
            if self.outcome.error is not None:
                link.send(Refused(acknowledge.id, Failure.of(self._for_readers())))
                return
            if acknowledge.id:
                link.send(Ok(acknowledge.id))
            reader = self.subscribers[key]  # its threads may send two of these out of order
            reader.acknowledged = max(reader.acknowledged, acknowledge.parts)
            if done:
                del self.subscribers[key]
                self._finished += 1
                if self._finished == self.readers:
                    self._let_go()
                    self.outcome.settle(self.number)
            self._wake()

    def quit(self, key: tuple[Link, int], error: BaseException) -> None:
        with state_lock:
            if self.subscribers.pop(key, None) is not None and self.readers is not None:
                self.fail(error)

    def fail(self, error: BaseException) -> None:
        with state_lock:
            if not self.outcome.done:
                self.outcome.fail(error)
                self.dismiss(self._for_readers())

    def dismiss(self, error: BaseException) -> None:
        """Refuse all who are still reading."""
        with state_lock:
            subscribers, self.subscribers = self.subscribers, {}
            for link, number in subscribers:
                link.refuse(number, error)
            self._let_go()
            self._wake()

    def describe_wait(self) -> str:
        return f"{self._joined} of {self.readers} readers had joined, and {self._finished} had it"

    def _let_go(self) -> None:
        self.keep, self._changed = [], lambda: None

    def _for_readers(self) -> BaseException:
        assert self.outcome.error is not None
        text = f"Version {self.number} was withdrawn: {Failure.of(self.outcome.error).message}"
        return TransferError(f"{text} The target is undefined until a pull succeeds.")

    def _send(
        self, link: Link, number: int, subscriber: _Subscriber, part: tuple[int, bytes, int, bool]
    ) -> None:
        key, manifest, stored, last = part
        manifest = b"" if key and key == subscriber.known else manifest
        subscriber.known = key
        link.send(Part(number, self.number, key, manifest, stored, self._describe(stored), last))

    def _wake(self) -> None:
        least = min((each.acknowledged for each in self.subscribers.values()), default=0)
        least = least if self._joined == self.readers else 0
        for count in [n for n in self._taken if n <= least or self.outcome.done]:
            self._taken.pop(count).settle(None)
