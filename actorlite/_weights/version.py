"""Tracks one version in its publisher: the parts made so far, and who is reading them."""

import time
from collections.abc import Callable
from typing import NamedTuple

from actorlite._core.future import Future
from actorlite._core.lock import state_lock
from actorlite._errors import (
    TransferError,
)
from actorlite._rpc.link import Link
from actorlite._rpc.messages import (
    DropRelays,
    Failure,
    MetaSummary,
    Ok,
    Part,
    PartsRead,
    RefId,
    Refused,
    Stamp,
    Subscribe,
)
from actorlite._weights.buckets import Bucket
from actorlite._weights.casts import FloatType


def was_changed(name: str) -> TransferError:
    return TransferError(
        f"{name!r} was changed while it was being published. Await publish() first."
    )


class PublishOptions(NamedTuple):
    """Says what the user has asked of a publish."""

    ranks: int
    stamp: Stamp | None
    readers: int | None = None
    dtype: FloatType | None = None
    timeout: float | None = None
    meta: bytes = b""  # its pickle
    meta_summary: MetaSummary | None = None


class _Subscriber:
    def __init__(self, known: int) -> None:
        self.known = known
        self.acknowledged = 0


class Version:
    """Sends a version's parts to its readers. It is safe on any thread: `state_lock` guards it all.

    With `readers` None it is a snapshot, which anyone may read for as long as it is the newest.
    """

    def __init__(
        self, id: int, channel: RefId, options: PublishOptions, describe: Callable[[int], bytes]
    ) -> None:
        """`describe` returns the descriptor of a stored object."""
        self._describe = describe
        self.id = id
        self.options = options
        self.readers = options.readers
        self.is_snapshot = options.readers is None  # it is all packed before it is announced
        self.began = time.monotonic()
        self.announcement = 0  # the id of its `Announce`, once that has been sent
        self.on_numbered: Callable[[Version], None] | None = None
        self.extras = b""  # the pickle of its extra state
        self.relays: dict[tuple[str, int, bytes], Link] = {}  # who fetches each, by host and part
        self._channel = channel
        self.number = 0  # until the version table has given it one
        self.outcome = Future[int]()  # that of `publish`
        self.keep: list[object] = []  # what its parts lie in
        self.buckets: dict[tuple[str | None, int], Bucket] = {}  # by device, and which of the two
        self._changed: Callable[[], str | None] = lambda: None
        self.subscribers: dict[tuple[Link, int], _Subscriber] = {}
        self.holders: dict[tuple[Link, int], int | None] = {}  # until answered, the key each knows
        self._manifest: tuple[int, bytes] | None = None  # with its key, for those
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
            if key:
                self.list_tensors(key, manifest)
            for (link, number), subscriber in self.subscribers.items():
                self._send(link, number, subscriber, self._parts[-1])

    def list_tensors(self, key: int, manifest: bytes) -> None:
        """Give holders the whole manifest, or with no key say that there will be none."""
        with state_lock:
            self._send_manifest(key, manifest)

    def _send_manifest(self, key: int, manifest: bytes) -> None:
        self._manifest = key, manifest
        for (link, number), known in self.holders.items():
            if known is not None:
                self.holders[link, number] = None
                fields = key, b"" if key == known else manifest, 0, b"", True, self.options.meta
                link.send(Part(number, self.number, *fields))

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
            if subscribe.holds:
                self.holders[link, subscribe.id] = subscribe.known
                if self._manifest is not None:
                    self.list_tensors(*self._manifest)
                return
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
                    self.let_go()
                    self.outcome.settle(self.number)
            self._wake()

    def quit(self, key: tuple[Link, int], error: BaseException) -> None:
        with state_lock:
            self.holders.pop(key, None)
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
            holders, self.holders = self.holders, {}
            for link, number in (key for key, known in holders.items() if known is not None):
                link.send(Ok(number))
            self.let_go()
            self._wake()

    def describe_wait(self) -> str:
        return f"{self._joined} of {self.readers} readers had joined, and {self._finished} had it"

    def let_go(self) -> None:
        """Free its memory, here and in the readers that relay it."""
        self.keep, self._changed = [], lambda: None
        self._drop_relays(None)

    def _drop_relays(self, parts: int | None) -> None:
        spent = [key for key in self.relays if parts is None or key[1] < parts]
        for link in set(map(self.relays.pop, spent)):
            link.send(DropRelays(self._channel, self.number, parts))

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
        fields = key, manifest, stored, self._describe(stored), last, self.extras if last else b""
        link.send(Part(number, self.number, *fields))

    def _wake(self) -> None:
        least = min((each.acknowledged for each in self.subscribers.values()), default=0)
        least = least if self._joined == self.readers else 0
        self._drop_relays(least)
        for count in [n for n in self._taken if n <= least or self.outcome.done]:
            self._taken.pop(count).settle(None)
