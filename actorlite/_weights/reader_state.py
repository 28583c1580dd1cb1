"""Finds a version for a reader, receives its parts, and has the publisher confirm them."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from actorlite._core.future import Future, settled, until
from actorlite._core.threads import ThreadPool
from actorlite._data.destinations import Destination
from actorlite._data.objects import Objects
from actorlite._data.transfer import CANCELLED, Source, Transfer
from actorlite._errors import (
    ObjectLostError,
    TransferError,
)
from actorlite._rpc.link import Link, Request
from actorlite._rpc.messages import Cause, Part, PartsRead, Quit, RefId, Seek, Subscribe
from actorlite._weights import manifest
from actorlite._weights.manifest import Manifest

T = TypeVar("T")


class Inbox(Request[Any]):
    """Holds the parts that have come. It is settled only if no more will."""

    __slots__ = ("parts", "signal")

    def __init__(self) -> None:
        super().__init__()
        self.parts = deque[Part]()
        self.signal: Future[None] = settled(None)

    def lose(self, cause: Cause) -> None:
        text = f"The weights are lost with their publisher. {cause.event}.{cause.details}"
        self.fail(ObjectLostError(text))


def on_part(link: Link, part: Part) -> None:
    if type(inbox := link.requests.get(part.subscription)) is Inbox:
        inbox.parts.append(part)
        inbox.signal.settle(None)


class Known:
    """Holds what a process remembers of a channel between versions. Fields are replaced whole."""

    def __init__(self) -> None:
        self.manifest: tuple[str, int, Manifest] = ("", 0, Manifest())  # by publisher and key
        self.plan: Any = None


class ReaderState:
    """Follows one version for one reader. `stop`, `seek` and `run` are for any thread.

    The other methods block, and are for the jobs that `run` is given. A job copies each part
    itself, because the publisher and the GPU would both sit idle while it changed threads.
    """

    def __init__(
        self,
        objects: Objects,
        helpers: ThreadPool,
        channel: RefId,
        known: Known,
        newer_than: int,
        timeout: float | None,
    ) -> None:
        self.version: int | None = None
        self.manifest = Manifest()
        self.whole = False  # the manifest is, from the first part on
        self.stop = Future[None]()
        self.known = known
        self.link = objects.links.to(channel[0])  # the version table, and then the publisher
        self._objects = objects
        self._helpers = helpers
        self._channel = channel
        self._newer_than = self._asked = newer_than
        self._timeout = timeout
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._request = 0
        self._seeking: Request[Any] | None = None
        self._writes: list[Transfer] = []
        self._inbox = Inbox()

    def run(self, job: Callable[..., T], *args: object) -> Future[T]:
        """Run a job on a helper thread. The I/O thread starts that, out of reach of Ctrl-C."""

        outcome = Future[T]()

        async def begin() -> None:
            try:
                self._helpers.enqueue(outcome.settle_by, job, *args)
            except RuntimeError as error:
                self.end(str(error))
                raise TransferError(f"A read failed: RuntimeError: {error}") from error

        begun = self._objects.links.io.run(begin)
        begun.subscribe(lambda: None if begun.error is None else outcome.fail(begun.error))
        return outcome

    def seek(self) -> Request[Any]:
        """Ask who has a newer version. That commits us to nothing, so it may come before checks."""
        links, (home, number) = self._objects.links, self._channel
        self.link, self._request, self._inbox = links.to(home), links.next_id(), Inbox()
        self._seeking = self.link.ask(Seek(self._request, number, self._newer_than))
        return self._seeking

    def next_part(self) -> Part:
        while self.version is None:
            self._subscribe()
        if not self._wait_for_part():
            self._inbox.result()
        part = self._inbox.parts.popleft()
        if not part.key:
            self.manifest.extend(manifest.decode(part.manifest))
        elif part.manifest:
            self.manifest = manifest.decode(part.manifest)
            self.known.manifest = self.link.peer, part.key, self.manifest
        return part

    def acknowledge(self, parts: int) -> None:
        """Tell the publisher, from any thread, that it may reuse the memory of that many parts."""
        self.link.send(PartsRead(0, self._request, parts))

    def confirm(self, parts: int) -> None:
        """Acknowledge the parts, and raise unless all that has been copied is good."""
        message = PartsRead(self._objects.links.next_id(), self._request, parts)
        answer = self.link.ask(message, Inbox())
        self.wait(answer, self._inbox)
        (self._inbox if self._inbox.error or not answer.done else answer).result()

    def end(self, reason: str | None) -> None:
        """End the subscription, telling the publisher the reason if the read is unfinished."""
        if self.link.requests.pop(self._request, None) is not None:
            self._inbox.settle(None)  # which ends the watch on a silent publisher
            if reason is not None:
                who = self._objects.name
                self.link.send(Quit(self._request, f"{who} gave up its read: {reason}"))

    def wait(self, *outcomes: Future[Any]) -> None:
        """Wait for one of the outcomes, if any. Raises if the read is stopped or out of time."""
        if outcomes and not any(outcome.done for outcome in outcomes):
            first = until([*outcomes, self.stop], lambda _: True)
            if not first.block(self._deadline and self._deadline - time.monotonic()):
                first.settle(None)
                raise self._timed_out()
        if self.stop.done:
            raise TransferError("It was cancelled.")

    def transfer(self, part: Part, destination: Destination) -> Future[None]:
        """Copy from a part. The future is settled once a GPU, if any, has run the copies.

        The publisher vouches for the bytes in its answer to `confirm`. So memory that is
        mapped already is read with no lease.
        """
        engine = self._objects.engine
        descriptor = part.descriptor if part.stored else engine.nothing
        source = Source((self.link.peer, part.stored), descriptor, vouched=True)
        transfer = engine.create(source, destination)
        self._writes = [*(each for each in self._writes if not each.finished.done), transfer]
        self.stop.subscribe(transfer.cancel)
        transfer.start(here=True, to_the_end=part.last)
        self.stop.unsubscribe(transfer.cancel)
        self.wait(transfer.landed)
        if transfer.landed.error is not None and self._inbox.error is not None:
            self._inbox.result()  # the end of the version is why its part could not be read
        transfer.landed.result()
        return transfer.finished

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Make sure that after an error no copy is still running, and the publisher knows why."""
        try:
            yield
        except BaseException as error:
            for transfer in self._writes:
                transfer.stop(CANCELLED)
                transfer.finished.block()
            self.end(str(error) or "it was closed.")
            raise
        finally:
            self._writes = []
        self.end(None)

    def _timed_out(self) -> TimeoutError:
        what = f"The target is undefined: version {self.version} had not all come"
        if self.version is None:
            what = f"No version newer than {self._asked} could be had"
        over = f" Version {self._newer_than} is over: it had readers=, or it failed."
        over *= self.version is None and self._newer_than != self._asked
        return TimeoutError(f"{what} after {self._timeout:g} s.{over}")

    def _subscribe(self) -> None:
        links, answer, self._seeking = self._objects.links, self._seeking or self.seek(), None
        self.wait(answer)
        found = answer.result()
        link = self.link = links.to(found.publisher)
        publisher, key, self.manifest = self.known.manifest
        inbox, request = self._inbox, links.next_id()
        self._request = request
        link.ask(Subscribe(request, self._channel, found, key * (publisher == link.peer)), inbox)
        self._objects.reader.liveness.watch(link, inbox, inbox.fail)
        if self._wait_for_part():
            self.version, self.whole = inbox.parts[0].version, bool(inbox.parts[0].key)
            self.manifest = self.manifest if self.whole else Manifest()
        else:
            inbox.result()
            self._newer_than = found.version  # it is over, or has all its readers

    def _wait_for_part(self) -> bool:
        inbox = self._inbox
        while not inbox.parts and not inbox.done:
            inbox.signal = Future()
            if not inbox.parts:
                self.wait(inbox.signal, inbox)
        self.wait()
        return bool(inbox.parts) and inbox.error is None
