"""The process that made a channel numbers its versions, and tells readers who has the newest."""

import asyncio

from actorlite._core.future import Future, has_failed, settled, until
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import BestEffortRequest, Link
from actorlite._rpc.messages import (
    Announce,
    Close,
    Numbered,
    PublisherInfo,
    Retire,
    Seek,
    VersionInfo,
    Withdraw,
)
from actorlite._weights.rounds import Ranks, Rounds, Verdict

LONGEST_WAIT = 600.0  # for the other ranks, without timeout=. It is what torch gives NCCL.
_MOST_REMEMBERED = 256  # versions, whose publishers a reader can find by the number


def closed() -> ValueError:
    return ValueError("This WeightChannel has been closed. Make a new one.")


class _Channel:
    def __init__(self, number: int) -> None:
        self.number = number
        self.rounds = Rounds()
        self.timers: list[asyncio.TimerHandle] = []  # of those
        self.version = 0  # the newest
        self.newest: Ranks = {}
        self.history: dict[int, tuple[list[PublisherInfo], bool]] = {}  # and whether each is live
        self.is_withdrawn = False  # it was live, and one of its publishers has failed
        self.seekers: dict[tuple[Link, int], Seek] = {}
        self.users: set[Link] = set()
        self.seats: dict[str, dict[str, int]] = {}  # of the readers, by host and peer


class VersionTable:
    """Tracks this process's channels on the I/O thread. Any thread may call `open`."""

    def __init__(self, links: LinkTable, read_timeout: float) -> None:
        self._links = links
        self._read_timeout = read_timeout
        self._channels: dict[int, _Channel] = {}
        links.handlers.update({Announce: self._on_announce, Seek: self._on_seek})
        links.handlers[Close] = lambda link, ask: link.confirm(ask.id, self.close(ask.channel))

    def open(self, number: int) -> None:
        self._channels[number] = _Channel(number)

    def close(self, number: int) -> Future[object]:
        if (channel := self._channels.pop(number, None)) is None:
            return settled(None)
        self._conclude(channel, channel.rounds.close(closed()))
        for link, request in channel.seekers:
            link.refuse(request, closed())
        ends = [self._retire(link, number, None) for link in channel.users]
        return until(ends, has_failed)  # type: ignore[return-value]

    def quit(self, link: Link, request: int, reason: str) -> None:
        """Drop a peer's search for a version, or its publish."""
        for channel in list(self._channels.values()):
            channel.seekers.pop((link, request), None)
            self._conclude(channel, channel.rounds.quit(link.peer, request, reason))
            if (announce := channel.newest.get(link.peer)) is not None and announce.id == request:
                self._withdraw(channel, f"The publish of {announce.name} failed: {reason}")

    def lose(self, link: Link) -> None:
        for channel in list(self._channels.values()):
            channel.seekers = {key: s for key, s in channel.seekers.items() if key[0] is not link}
            channel.users.discard(link)
            self._conclude(channel, channel.rounds.lose(link.peer))
            if (announce := channel.newest.get(link.peer)) is not None:
                self._withdraw(
                    channel, f"{announce.name} died before every reader had the version."
                )

    def _find(self, link: Link, ask: Announce | Seek) -> _Channel | None:
        if (channel := self._channels.get(ask.channel)) is None:
            link.refuse(ask.id, closed())
        else:
            channel.users.add(link)
        return channel

    def _on_announce(self, link: Link, announce: Announce) -> None:
        if (channel := self._find(link, announce)) is None:
            return
        peer, rounds = link.peer, channel.rounds
        if announce.ranks == 1:
            self._add(channel, {peer: announce})
            return
        # A rank that has died may be replaced, but its fellows do not wait long for that.
        patience = self._read_timeout if rounds.dead_fellows(peer) else LONGEST_WAIT
        limit, left = announce.timeout or (patience, patience)
        timer = self._links.io.loop.call_later(
            left, self._expire, channel, peer, announce.id, limit
        )
        channel.timers.append(timer)
        self._conclude(channel, rounds.join(peer, announce))

    def _expire(self, channel: _Channel, peer: str, request: int, seconds: float) -> None:
        self._conclude(channel, channel.rounds.expire(peer, request, seconds))

    def _conclude(self, channel: _Channel, verdicts: list[Verdict]) -> None:
        for ranks, error in verdicts:
            if error is None:
                self._add(channel, ranks)
                continue
            for peer, announce in ranks.items():
                self._links.to(peer).refuse(announce.id, error)
        while channel.timers and channel.rounds.is_idle:
            channel.timers.pop().cancel()

    def _add(self, channel: _Channel, ranks: Ranks) -> None:
        earlier, channel.newest, channel.is_withdrawn = channel.newest, ranks, False
        channel.version, publishers = channel.version + 1, []
        for peer, each in sorted(ranks.items(), key=lambda item: (item[1].rank, item[0])):
            publishers.append(PublisherInfo(peer, each.version_id, each.name, each.host))
            self._links.to(peer).send(Numbered(each.id, channel.version))
        channel.history[channel.version] = publishers, each.readers is not None
        channel.history.pop(channel.version - _MOST_REMEMBERED, None)
        seekers, channel.seekers = channel.seekers, {}
        for (link, _), seek in seekers.items():
            self._on_seek(link, seek)
        for peer in earlier.keys() - ranks.keys():
            self._retire(self._links.to(peer), channel.number, channel.version)

    def _withdraw(self, channel: _Channel, reason: str) -> None:
        if channel.history[channel.version][1] and not channel.is_withdrawn:
            channel.is_withdrawn = True
            for peer, announce in channel.newest.items():
                self._links.to(peer).send(Withdraw(channel.number, announce.version_id, reason))

    def _on_seek(self, link: Link, seek: Seek) -> None:
        if (channel := self._find(link, seek)) is None:
            return
        if channel.version <= seek.newer_than or (channel.is_withdrawn and not seek.is_exact):
            channel.seekers[link, seek.id] = seek
            return
        on_its_host = channel.seats.setdefault(seek.host, {})
        seats = (
            on_its_host.setdefault(link.peer, len(on_its_host)),
            [*channel.seats].index(seek.host),
        )
        is_known = seek.is_exact and seek.newer_than + 1 in channel.history
        version = seek.newer_than + 1 if is_known else channel.version
        link.send(VersionInfo(seek.id, version, *channel.history[version], seats))

    def _retire(self, link: Link, number: int, before: int | None) -> Future[object]:
        return link.ask(Retire(self._links.next_id(), number, before), BestEffortRequest())
