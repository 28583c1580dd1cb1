"""All that a process does for weight channels. It is set up when the process first uses one."""

import threading
from typing import Any

from actorlite._actors.process import Process
from actorlite._weights import attendance
from actorlite._weights.attendance import Known
from actorlite._weights.edition import Edition
from actorlite._weights.hub import Hub, closed
from actorlite._weights.publisher import Publisher
from actorlite._wire import messages
from actorlite._wire.link import Link
from actorlite._wire.messages import Failure, RefId
from actorlite._wire.pending import Pending, settled
from actorlite._wire.threads import Helpers

_lock = threading.Lock()
_services: dict[Process, "Service"] = {}


def of(process: Process) -> "Service":
    with _lock:
        return _services.get(process) or _services.setdefault(process, Service(process))


class Service:
    """The `_on_` handlers run on the I/O thread. Threads share the rest by single operations."""

    def __init__(self, process: Process) -> None:
        self.objects, links = process.objects, process.links
        self.hub = Hub(links)
        self.helpers = Helpers("weights", most=1024)  # a pull keeps one while it waits
        self._process = process
        self._sender = Helpers("weights-sender", most=1)
        self._publishers: dict[RefId, Publisher] = {}
        self._known: dict[RefId, Known] = {}
        links.handlers.update({messages.Part: attendance.on_part, messages.Took: self._on_took})
        links.handlers.update({messages.Attend: self._on_attend, messages.Quit: self._on_quit})
        links.handlers[messages.Retire] = self._on_retire
        links.on_lost.append(self._on_lost)
        self.objects.on_trim.append(self._on_trim)
        self.objects.on_close.append(self._close)

    def publisher(self, channel: RefId) -> Publisher:
        found = self._publishers.get(channel)
        return found or self._publishers.setdefault(
            channel, Publisher(self.objects, channel, self._sender)
        )

    def known(self, channel: RefId) -> Known:
        return self._known.setdefault(channel, Known())

    def _editions(self) -> list[tuple[Publisher, Edition]]:
        publishers = list(self._publishers.values())
        return [(p, edition) for p in publishers for edition in list(p.editions.values())]

    def _on_attend(self, link: Link, attend: messages.Attend) -> None:
        if (publisher := self._publishers.get(attend.channel)) is None:
            link.refuse(attend.id, closed())
        else:
            publisher.attend(link, attend)

    def _on_took(self, link: Link, took: messages.Took) -> None:
        for publisher, edition in self._editions():
            if (link, took.attendance) in edition.attendants:
                edition.took(link, took)
                publisher.sweep()
                return
        link.send(messages.Refused(took.id, Failure("TransferError", "The version was withdrawn.")))

    def _on_quit(self, link: Link, quit: messages.Quit) -> None:
        self.hub.forget(link, quit.request)
        for publisher, edition in self._editions():
            edition.quit((link, quit.request), Failure("TransferError", quit.reason))
            publisher.sweep()

    def _on_retire(self, link: Link, retire: messages.Retire) -> None:
        channel = (link.peer, retire.channel)
        if retire.before is None:
            link.confirm(retire.id, self._forget(channel, None))
        else:
            if (publisher := self._publishers.get(channel)) is not None:
                publisher.sweep(retire.before)
            link.send(messages.Ok(retire.id))

    def _on_lost(self, peer: str) -> None:
        link = self._process.links.to(peer)
        self.hub.forget(link, None)
        text = f"A reader that had joined has died: {peer}. Publish again when it is replaced."
        for publisher, edition in self._editions():
            for key in [key for key in list(edition.attendants) if key[0] is link]:
                edition.quit(key, Failure("ActorDiedError", text))
            publisher.sweep()
        ended = Failure("ActorDiedError", "The process that made this WeightChannel has ended.")
        for channel in {*self._publishers, *self._known}:
            if channel[0] == peer:
                self._forget(channel, ended)

    def _on_trim(self) -> None:
        for publisher in list(self._publishers.values()):
            publisher.trim()

    def _forget(self, channel: RefId, failure: Failure | None) -> Pending[Any]:
        self._known.pop(channel, None)
        publisher = self._publishers.pop(channel, None)
        freed = settled(None) if publisher is None else publisher.close(failure)
        self.objects.table.collect()
        return freed

    def _close(self) -> None:
        self.helpers.close()
        self._sender.close()
        del _services[self._process]
