"""Finds a version for a reader, receives its parts, and has its publishers confirm them."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from actorlite._core.future import Future, settled, until
from actorlite._core.threads import ThreadPool
from actorlite._data.destinations import Destination
from actorlite._data.objects import Objects
from actorlite._data.transfer import CANCELLED, Source, Transfer
from actorlite._errors import ObjectLostError, TransferError
from actorlite._rpc.link import Link, Request
from actorlite._rpc.messages import (
    Cause,
    Part,
    PartsRead,
    PublisherInfo,
    Quit,
    RefId,
    Seek,
    Subscribe,
    VersionInfo,
)
from actorlite._weights import manifest
from actorlite._weights.manifest import Manifest
from actorlite._weights.reshard import Catalog, Rank
from actorlite._weights.weight_version import WeightVersion

T = TypeVar("T")


class _PublisherRequest(Request[Any]):
    __slots__ = ()

    def lose(self, cause: Cause) -> None:
        text = f"The weights are lost with their publisher. {cause.event}.{cause.details}"
        self.fail(ObjectLostError(text))


class Subscription(_PublisherRequest):
    """Holds the parts that have come from one publisher. It is settled only if no more will."""

    def __init__(self, link: Link, rank: int, is_near: bool) -> None:
        super().__init__()
        self.link = link
        self.id = link.next_id()
        self.rank = rank  # its position among the version's publishers
        self.is_near = is_near
        self.parts = deque[Part]()
        self.signal: Future[None] = settled(None)
        self.taken = 0  # parts
        self.has_ended = False  # the last of them has been taken
        self.attachment = b""

    def take(self) -> Part:
        part = self.parts.popleft()
        self.taken, self.has_ended, self.attachment = self.taken + 1, part.last, part.attachment
        return part

    def acknowledge(self, parts: int) -> None:
        """Tell the publisher, from any thread, that it may reuse the memory of that many parts."""
        self.link.send(PartsRead(0, self.id, parts))

    def end(self, reason: str | None) -> None:
        """End it here, and tell the publisher the reason if the read is unfinished."""
        if self.link.requests.pop(self.id, None) is not None:
            self.settle(None)  # which ends the watch on a silent publisher
        if reason is not None:
            self.link.send(Quit(self.id, reason))


def on_part(link: Link, part: Part) -> None:
    if type(subscription := link.requests.get(part.subscription)) is Subscription:
        subscription.parts.append(part)
        subscription.signal.settle(None)


class Known:
    """Holds what a process remembers of a channel between versions. Fields are replaced whole."""

    def __init__(self) -> None:
        self.manifests: dict[str, tuple[int, Manifest]] = {}  # by publisher, with their keys
        self.catalog = Catalog([])  # of those
        self.plan: Any = None


class Choice(NamedTuple):
    """Says which version is wanted."""

    newer_than: int
    is_exact: bool = False  # only the next will do
    held: WeightVersion | None = None  # that one, until it has been subscribed to


class ReaderState:
    """Follows one version for one reader. `stop`, `seek` and `run` are for any thread.

    The other methods block, and are for the job that `run` is given. That copies from publishers on
    this host itself, because they and the GPU would sit idle while it changed threads. Those that
    it has `start` copy from further ones may call `wait`, `ask` and `transfer`.
    """

    def __init__(
        self,
        objects: Objects,
        helpers: ThreadPool,
        channel: RefId,
        known: Known,
        choice: Choice,
        timeout: float | None,
    ) -> None:
        self.objects = objects
        self.channel = channel
        self.known = known
        self.host = objects.engine.reader.place.host
        self.stop = Future[None]()
        self.version: int | None = None  # the rest are set with this, by `open`
        self.publishers: list[PublisherInfo] = []
        self.ranks: list[Rank] = []
        self.subscriptions: list[Subscription] = []
        self.catalog: Catalog | None = None  # None if each part brings a share of the manifest
        self._helpers = helpers
        self._choice = choice
        self._newer_than = choice.newer_than
        self._timeout = timeout
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._seeking: tuple[int, Request[VersionInfo]] | None = None
        self._jobs: list[Future[Any]] = []
        self._writes: dict[Transfer, None] = {}  # threads share it by single operations

    def run(self, job: Callable[..., T], *args: object) -> Future[T]:
        """Run a job on a helper thread. The I/O thread starts that, out of reach of Ctrl-C."""

        outcome = Future[T]()

        async def begin() -> None:
            try:
                self._helpers.enqueue(outcome.settle_by, job, *args)
            except RuntimeError as error:
                self.end(str(error))
                raise TransferError(f"A read failed: RuntimeError: {error}") from error

        begun = self.objects.links.io.run(begin)
        begun.subscribe(lambda: None if begun.error is None else outcome.fail(begun.error))
        return outcome

    def start(self, job: Callable[..., T], *args: object) -> Future[T]:
        """Run a part of the job on another thread. `reading` does not end before it does."""
        self._jobs = [*(job for job in self._jobs if not job.done), self._helpers.run(job, *args)]
        return self._jobs[-1]

    def seek(self) -> Request[VersionInfo]:
        """Ask who has a newer version. That commits us to nothing, so it may come before checks."""
        links, (home, number) = self.objects.links, self.channel
        seek = Seek(links.next_id(), number, self._newer_than, self.host, self._choice.is_exact)
        self._seeking = seek.id, links.to(home).ask(seek)
        return self._seeking[1]

    def open(self, holds: bool = False) -> None:
        """Wait until every publisher of a version has sent its first part."""
        while not self._try_open(holds):
            self.end("it was too late.")
            if self._choice.is_exact:
                raise ObjectLostError(
                    f"Version {self._choice.newer_than + 1} is gone. A snapshot lasts while it is "
                    "the newest or its WeightVersion is held, and one with readers= until they "
                    "have it. Call latest() again."
                )
        self._choice = self._choice._replace(held=None)

    def ready(self, subscriptions: list[Subscription], *others: Future[Any]) -> list[Subscription]:
        """Return those that have a part. Wait until any has, or one of the others is settled."""
        for each in subscriptions:
            each.signal = Future()
        if not any(each.parts for each in subscriptions):
            signals = (each.signal for each in subscriptions)
            unfinished = (each for each in self.subscriptions if not each.done or each.error)
            self.wait(*signals, *others, *unfinished)
        self.wait()
        self._raise_if_failed()
        return [each for each in subscriptions if each.parts]

    def confirm(self, *subscriptions: Subscription, behind: int = 0) -> None:
        """Acknowledge the parts taken, and raise unless all that has been copied is good."""
        answers = [
            self.ask(each.link, PartsRead(each.link.next_id(), each.id, each.taken - behind))
            for each in subscriptions
        ]
        for subscription, answer in zip(subscriptions, answers, strict=True):
            self.wait(answer, subscription)
            (subscription if subscription.error or not answer.done else answer).result()
            if subscription.has_ended and not behind:
                subscription.end(None)

    def ask(self, link: Link, message: Any) -> Request[Any]:
        return link.ask(message, _PublisherRequest())

    def end(self, reason: str) -> None:
        """End the search and any subscription that is still open, and say why."""
        text, seeking, self._seeking = (
            f"{self.objects.name} gave up its read: {reason}",
            self._seeking,
            None,
        )
        home = self.objects.links.to(self.channel[0])
        if seeking is not None and home.requests.pop(seeking[0], None) is not None:
            home.send(Quit(seeking[0], text))
        for subscription in self.subscriptions:
            if not subscription.done or subscription.error is not None:
                subscription.end(text)

    def wait(self, *outcomes: Future[Any]) -> None:
        """Wait for one of the outcomes, if any. Raises if the read is stopped or out of time."""
        if outcomes and not any(outcome.done for outcome in outcomes):
            first = until([*outcomes, self.stop], lambda _: True)
            if not first.block(self._deadline and self._deadline - time.monotonic()):
                first.settle(None)
                raise self._timed_out()
        if self.stop.done:
            raise TransferError("It was cancelled.")

    def source_of(self, subscription: Subscription, part: Part) -> Source:
        """The publisher vouches for the bytes in `confirm`, so mapped memory needs no lease."""
        descriptor = part.descriptor if part.stored else self.objects.engine.nothing
        return Source((subscription.link.peer, part.stored), descriptor, vouched=True)

    def transfer(
        self, source: Source, destination: Destination, is_last: bool = False
    ) -> Future[None]:
        """Copy from an object. The future is settled once a GPU, if any, has run the copies."""
        transfer = self.objects.engine.create(source, destination)
        self._writes[transfer] = None
        transfer.finished.subscribe(lambda: self._writes.pop(transfer, None))
        self.stop.subscribe(transfer.cancel)
        transfer.start(here=True, to_the_end=is_last)
        self.stop.unsubscribe(transfer.cancel)
        self.wait(transfer.landed)
        if transfer.landed.error is not None:
            self._raise_if_failed()  # the end of the version is why its part could not be read
        transfer.landed.result()
        return transfer.finished

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Make sure that after an error no copy is still running, and the publishers know why."""
        try:
            yield
        except BaseException as error:
            self.stop.offer(None)
            for job in self._jobs:
                job.block()
            for transfer in list(self._writes):
                transfer.stop(CANCELLED)
                transfer.finished.block()
            self.end(str(error) or "it was closed.")
            raise

    def _raise_if_failed(self) -> None:
        for subscription in self.subscriptions:
            if subscription.error is not None:
                subscription.result()

    def _timed_out(self) -> TimeoutError:
        asked = self._choice.newer_than
        what = f"The target is undefined: version {self.version} had not all come"
        if self.version is None:
            what = f"No version newer than {asked} could be had"
        if self.version is None and self._choice.is_exact:
            what = f"Version {asked + 1} had not been published"
        over = f" Version {self._newer_than} is over: it had readers=, failed or was lost."
        over *= self.version is None and self._newer_than != asked
        return TimeoutError(f"{what} after {self._timeout:g} s.{over}")

    def _try_open(self, holds: bool) -> bool:
        self.wait(answer := self._seeking[1] if self._seeking else self.seek())
        found, choice, known, self._seeking = (
            answer.result(),
            self._choice,
            self.known.manifests,
            None,
        )
        number = choice.newer_than + 1 if choice.is_exact else found.version
        publishers, self.subscriptions = (
            choice.held._publishers if choice.held else found.publishers,
            [],
        )
        ranks, or_newer = len(publishers), len(publishers) == 1 and not choice.is_exact
        for rank, publisher in enumerate(publishers):
            link = self.objects.links.to(peer := publisher.peer)
            self.subscriptions.append(each := Subscription(link, rank, publisher.host == self.host))
            key = known[peer][0] if peer in known else 0
            hint = publisher.version_id if choice.held or number == found.version else 0
            link.ask(
                Subscribe(each.id, self.channel, number, hint, ranks, key, or_newer, holds), each
            )
            self.objects.reader.liveness.watch(link, each, each.fail)
            # The first rank says who the readers are, so that no two ranks admit different ones.
            if not rank and found.is_live and not holds and not self._admits(each):
                break
        try:
            is_admitted = all(map(self._admits, self.subscriptions))
        except ObjectLostError:
            if not holds:
                raise
            is_admitted = False  # `latest` waits for the publisher's successor
        if not is_admitted:
            self._newer_than = found.version  # it is over, or has all its readers
            return False
        self.version, self.publishers = self.subscriptions[0].parts[0].version, publishers
        near = (each.is_near for each in self.subscriptions)
        self.ranks = [
            Rank(each.name, is_near, found.seats[0 if is_near else 1])
            for each, is_near in zip(publishers, near, strict=True)
        ]
        if self.subscriptions[0].parts[0].key:
            self.catalog = self._catalog(known)
        return True

    def _admits(self, subscription: Subscription) -> bool:
        while not subscription.parts and not subscription.done:
            self.ready([subscription])
        self._raise_if_failed()
        return bool(subscription.parts)

    def _catalog(self, known: dict[str, tuple[int, Manifest]]) -> Catalog:
        found = {}
        for each in self.subscriptions:
            peer, part = each.link.peer, each.parts[0]
            found[peer] = (
                (part.key, manifest.decode(part.manifest)) if part.manifest else known[peer]
            )
        manifests, catalog = [each for _, each in found.values()], self.known.catalog
        if catalog.manifests != manifests:
            catalog = Catalog(manifests)
        self.known.manifests, self.known.catalog = found, catalog
        return catalog
