"""The process that made a channel numbers its versions, and tells readers who has the newest."""

from actorlite._core.future import Future, has_failed, settled, until
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import BestEffortRequest, Link
from actorlite._rpc.messages import Announce, Close, Retire, Seek, VersionInfo


def closed() -> ValueError:
    return ValueError("This WeightChannel has been closed. Make a new one.")


class _Channel:
    def __init__(self) -> None:
        self.newest = VersionInfo(0, 0, "", 0)
        self.live = False
        self.withdrawn = False  # it was live, and its publisher has ended
        self.seekers: dict[tuple[Link, int], int] = {}  # and what each has already
        self.users: set[Link] = set()


class VersionTable:
    """Tracks this process's channels on the I/O thread. Any thread may call `open`."""

    def __init__(self, links: LinkTable) -> None:
        self._links = links
        self._channels: dict[int, _Channel] = {}
        links.handlers.update({Announce: self._on_announce, Seek: self._on_seek})
        links.handlers[Close] = lambda link, ask: link.confirm(ask.id, self.close(ask.channel))

    def open(self, number: int) -> None:
        self._channels[number] = _Channel()

    def close(self, number: int) -> Future[object]:
        if (channel := self._channels.pop(number, None)) is None:
            return settled(None)
        for link, request in channel.seekers:
            link.refuse(request, closed())
        ends = [self._retire(link, number, None) for link in channel.users]
        return until(ends, has_failed)  # type: ignore[return-value]

    def forget(self, link: Link, request: int | None) -> None:
        """Drop one of a peer's searches for a version, or all of them."""
        for channel in list(self._channels.values()):
            for key in [k for k in channel.seekers if k[0] is link and request in (None, k[1])]:
                del channel.seekers[key]
            if request is None:
                channel.users.discard(link)
                channel.withdrawn |= channel.live and channel.newest.publisher == link.peer

    def _find(self, link: Link, ask: Announce | Seek) -> _Channel | None:
        if (channel := self._channels.get(ask.channel)) is None:
            link.refuse(ask.id, closed())
        else:
            channel.users.add(link)
        return channel

    def _on_announce(self, link: Link, announce: Announce) -> None:
        if (channel := self._find(link, announce)) is None:
            return
        earlier, version = channel.newest.publisher, channel.newest.version + 1
        channel.newest = VersionInfo(announce.id, version, link.peer, announce.version_id)
        channel.live, channel.withdrawn = announce.live, False
        link.send(channel.newest)
        for key in [key for key, has in channel.seekers.items() if has < version]:
            del channel.seekers[key]
            key[0].send(VersionInfo(key[1], version, link.peer, announce.version_id))
        if earlier not in ("", link.peer):
            self._retire(self._links.to(earlier), announce.channel, version)

    def _on_seek(self, link: Link, seek: Seek) -> None:
        if (channel := self._find(link, seek)) is None:
            return
        if (newest := channel.newest).version > seek.newer_than and not channel.withdrawn:
            link.send(VersionInfo(seek.id, newest.version, newest.publisher, newest.version_id))
        else:
            channel.seekers[link, seek.id] = seek.newer_than

    def _retire(self, link: Link, number: int, before: int | None) -> Future[object]:
        return link.ask(Retire(self._links.next_id(), number, before), BestEffortRequest())
