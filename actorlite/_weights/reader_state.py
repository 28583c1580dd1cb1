"""A reader's conversation about one version: finding it, receiving its parts, confirming them."""

import time
from collections import deque
from typing import Any

from actorlite._core.future import Future, settled, until
from actorlite._data.objects import Objects
from actorlite._errors import (
    ObjectLostError,
    TransferError,
)
from actorlite._rpc.link import Link, Request
from actorlite._rpc.messages import Cause, Part, PartsRead, Quit, RefId, Seek, Subscribe
from actorlite._weights import manifest
from actorlite._weights.manifest import Manifest


class Inbox(Request[Any]):
    """The parts that have come. It is settled only if no more will."""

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
    """What a process remembers of a channel between versions. Each field is replaced whole."""

    def __init__(self) -> None:
        self.manifest: tuple[str, int, Manifest] = ("", 0, Manifest())  # by publisher and key
        self.plan: Any = None
        self.mappings: dict[Any, Any] = {}


class ReaderState:
    """Its methods block, and are for one helper thread at a time; `stop` is for any thread."""

    def __init__(
        self, objects: Objects, channel: RefId, known: Known, newer_than: int, timeout: float | None
    ) -> None:
        self.version: int | None = None
        self.manifest = Manifest()
        self.whole = False  # the manifest is, from the first part on
        self.stop = Future[None]()
        self.known = known
        self.link = objects.links.to(channel[0])  # the version table, and then the publisher
        self._objects = objects
        self._channel = channel
        self._newer_than = self._asked = newer_than
        self._timeout = timeout
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._request = 0
        self._inbox = Inbox()

    def next_part(self) -> Part:
        while self.version is None:
            self._subscribe()
        if not self._await_part():
            self._inbox.result()
        part = self._inbox.parts.popleft()
        if not part.key:
            self.manifest.extend(manifest.decode(part.manifest))
        elif part.manifest:
            self.manifest = manifest.decode(part.manifest)
            self.known.manifest = self.link.peer, part.key, self.manifest
        return part

    def acknowledge(self, parts: int) -> Request[Any]:
        return self.link.ask(
            PartsRead(self._objects.links.next_id(), self._request, parts), Inbox()
        )

    def confirm(self, answer: Request[Any]) -> None:
        """Raise unless all that was copied before the `acknowledge` is good."""
        self.wait(answer, self._inbox)
        (self._inbox if self._inbox.error or not answer.done else answer).result()

    def end(self, reason: str | None) -> None:
        """With a reason if it has not had the whole version."""
        if self.link.requests.pop(self._request, None) is not None:
            self._inbox.settle(None)  # which ends the watch on a silent publisher
            if reason is not None:
                who = self._objects.reader.capabilities.name
                self.link.send(Quit(self._request, f"{who} gave up its read: {reason}"))

    def wait(self, *outcomes: Future[Any]) -> None:
        if not any(outcome.done for outcome in outcomes) and not self.stop.done:
            race = until([*outcomes, self.stop], lambda _: True)
            if not race.block(self._deadline and self._deadline - time.monotonic()):
                race.settle(None)
                what = f"The target is undefined: version {self.version} had not all come"
                if self.version is None:
                    what = f"No version newer than {self._asked} could be had"
                over = f" Version {self._newer_than} is over: it had readers=, or it failed."
                over *= self.version is None and self._newer_than != self._asked
                raise TimeoutError(f"{what} after {self._timeout:g} s.{over}")
        if self.stop.done:
            raise TransferError("It was cancelled.")

    def _subscribe(self) -> None:
        links, (home, number) = self._objects.links, self._channel
        self.link, self._request, self._inbox = links.to(home), links.next_id(), Inbox()
        answer = self.link.ask(Seek(self._request, number, self._newer_than))
        self.wait(answer)
        found = answer.result()
        link = self.link = links.to(found.publisher)
        publisher, key, self.manifest = self.known.manifest
        inbox, request = self._inbox, links.next_id()
        self._request = request
        link.ask(Subscribe(request, self._channel, found, key * (publisher == link.peer)), inbox)
        self._objects.reader.liveness.watch(link, inbox, inbox.fail)
        if self._await_part():
            self.version, self.whole = inbox.parts[0].version, bool(inbox.parts[0].key)
            self.manifest = self.manifest if self.whole else Manifest()
        else:
            inbox.result()
            self._newer_than = found.version  # it is over, or has all its readers

    def _await_part(self) -> bool:
        inbox = self._inbox
        while not inbox.parts and not inbox.done:
            inbox.signal = Future()
            if not inbox.parts:
                self.wait(inbox.signal, inbox)
        self.wait(settled(None))
        return bool(inbox.parts) and inbox.error is None
