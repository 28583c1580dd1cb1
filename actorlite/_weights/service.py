"""Serves a process's weight channels, from the time when it first uses one."""

from typing import Any

from actorlite._calls.process import Process
from actorlite._core.future import Future, settled
from actorlite._core.lock import state_lock
from actorlite._core.threads import ThreadPool
from actorlite._errors import (
    ActorDiedError,
    TransferError,
)
from actorlite._rpc import messages
from actorlite._rpc.link import Link
from actorlite._rpc.messages import RefId
from actorlite._weights import reader_state
from actorlite._weights.publisher import Publisher
from actorlite._weights.reader_state import Known
from actorlite._weights.relays import Relays
from actorlite._weights.version import Version
from actorlite._weights.version_table import VersionTable, closed

_services: dict[Process, "Service"] = {}


def of(process: Process) -> "Service":
    with state_lock:
        return _services.get(process) or _services.setdefault(process, Service(process))


class Service:
    """Routes channels' messages on the I/O thread. Threads share it by single operations."""

    def __init__(self, process: Process) -> None:
        self.objects, links = process.objects, process.links
        self.table = VersionTable(links, self.objects.settings.read_timeout)
        self.relays = Relays(self.objects)
        self.helpers = ThreadPool("weights", most=1024)  # one for each publish or pull
        self._process = process
        self._sender = ThreadPool("weights-sender", most=1)
        self._publishers: dict[RefId, Publisher] = {}
        self._known: dict[RefId, Known] = {}
        links.handlers.update(
            {messages.Part: reader_state.on_part, messages.PartsRead: self._on_acknowledge}
        )
        links.handlers.update(
            {messages.Subscribe: self._on_subscribe, messages.Quit: self._on_quit}
        )
        links.handlers.update(
            {messages.Retire: self._on_retire, messages.Withdraw: self._on_withdraw}
        )
        links.handlers[messages.ClaimRelay] = self._on_claim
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

    def _versions(self) -> list[tuple[Publisher, Version]]:
        publishers = list(self._publishers.values())
        return [(p, version) for p in publishers for version in list(p.versions.values())]

    def _on_subscribe(self, link: Link, subscribe: messages.Subscribe) -> None:
        if (publisher := self._publishers.get(subscribe.channel)) is None:
            link.refuse(subscribe.id, closed())
        else:
            publisher.subscribe(link, subscribe)

    def _on_claim(self, link: Link, claim: messages.ClaimRelay) -> None:
        if (publisher := self._publishers.get(claim.relay.channel)) is None:
            link.refuse(claim.id, closed())
        else:
            publisher.claim_relay(link, claim)

    def _on_withdraw(self, link: Link, withdraw: messages.Withdraw) -> None:
        publisher = self._publishers.get((link.peer, withdraw.channel))
        if publisher is not None and (version := publisher.versions.get(withdraw.version_id)):
            version.fail(TransferError(withdraw.reason))

    def _on_acknowledge(self, link: Link, acknowledge: messages.PartsRead) -> None:
        for publisher, version in self._versions():
            if (link, acknowledge.subscription) in version.subscribers:
                version.acknowledge(link, acknowledge)
                publisher.sweep()
                return
        link.refuse(acknowledge.id, TransferError("The version was withdrawn."))

    def _on_quit(self, link: Link, quit: messages.Quit) -> None:
        self.table.quit(link, quit.request, quit.reason)
        for publisher, version in self._versions():
            version.quit((link, quit.request), TransferError(quit.reason))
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
        self.table.lose(link)
        self.relays.drop(lambda relay: relay.publisher == peer)
        for publisher in list(self._publishers.values()):
            publisher.forget_reader(peer)
        text = f"A reader that had joined has died: {peer}. Publish again when it is replaced."
        for publisher, version in self._versions():
            for key in [key for key in (*version.subscribers, *version.holders) if key[0] is link]:
                version.quit(key, ActorDiedError(text))
            publisher.sweep()
        ended = ActorDiedError("The process that made this WeightChannel has ended.")
        for channel in {*self._publishers, *self._known}:
            if channel[0] == peer:
                self._forget(channel, ended)

    def _on_trim(self) -> None:
        self.relays.drop(lambda _: True)
        for publisher in list(self._publishers.values()):
            publisher.trim()

    def _forget(self, channel: RefId, error: BaseException | None) -> Future[Any]:
        self._known.pop(channel, None)
        self.relays.drop(lambda relay: relay.channel == channel)
        publisher = self._publishers.pop(channel, None)
        freed = settled(None) if publisher is None else publisher.close(error)
        self.objects.table.collect()
        return freed

    def _close(self) -> None:
        self.helpers.close()
        self._sender.close()
        del _services[self._process]
