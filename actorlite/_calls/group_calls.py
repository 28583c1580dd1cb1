"""Sends one call to several actors, with the ticket by which ranks in lockstep put it in order.

A caller cannot tell whether a group has gone into lockstep since its handles were made. So every
call to ranks that may have done so carries a ticket, and ranks that have not ignore it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from actorlite._calls import submit
from actorlite._calls.process import Process
from actorlite._calls.results import GroupResults
from actorlite._calls.streams import Stream, StreamBuffer
from actorlite._calls.submit import Arguments, Signature
from actorlite._core.lock import state_lock
from actorlite._errors import QueueFullError
from actorlite._refs.ref import Race, Ref
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Actor, Ticket, Unread

MOST_UNVOTED = 50_000  # calls in flight, which a rank takes with no regard to its limits
_LARGEST_UNVOTED = 16 << 10  # of a rank's arguments, which its socket must take in one write


class _Ranks(NamedTuple):
    """Lists those of a call's actors that belong to one group."""

    group: str
    positions: dict[int, int]  # in the call, by rank; the leader comes last
    ranks: tuple[int, ...]  # see `Ticket`


class GroupCall:
    """Calls one method of some actors."""

    def __init__(self, actors: Sequence[Actor], signatures: Sequence[Signature]) -> None:
        if len({signature.streams for signature in signatures}) > 1:
            raise TypeError(f"{signatures[0].name}() is a generator on only some of these ranks.")
        self.actors = actors
        self.signature = signatures[0]
        self._signatures = signatures
        self._groups = _by_group(actors, signatures)
        ticketed = {n for each in self._groups for n in each.positions.values()}
        self._others = [n for n in range(len(actors)) if n not in ticketed]

    def send(self, process: Process, arguments: Sequence[Arguments | bytes]) -> Any:
        """Return `GroupResults`, or for a generator a list of streams."""
        actors, signatures = self.actors, self._signatures
        race, sent = Race(len(actors)), list[Any]([None] * len(actors))
        # Two threads' calls must reach every rank in the same order.
        with state_lock:
            for ranks in self._groups:
                self._send_to_ranks(process, ranks, arguments, race, sent)
            for n in self._others:
                sent[n] = submit.send(process, actors[n], signatures[n], arguments[n], race)
        if not self.signature.streams:
            return GroupResults(sent, race)
        for ranks in self._groups:
            _Siblings(process, [(actors[n], sent[n]) for n in ranks.positions.values()])
        return sent

    def _send_to_ranks(
        self,
        process: Process,
        ranks: _Ranks,
        arguments: Sequence[Arguments | bytes],
        race: Race,
        sent: list[Any],
    ) -> None:
        actors, signatures, router = self.actors, self._signatures, process.router
        positions = ranks.positions.values()
        if actors[next(iter(positions))].restartable:
            routes = {rank: router.route(actors[n].peer) for rank, n in ranks.positions.items()}
            router.group_route(ranks.group).check(routes)
            links = [route.link if route.is_up else None for route in routes.values()]
        else:
            links = [process.links.by_peer.get(actors[n].peer) for n in positions]
        race.needs_all_votes = len(self._groups) > 1 or 0 not in ranks.positions
        for n, link in zip(positions, links, strict=True):
            race.needs_all_votes |= not _is_sure(link, arguments[n])
        ticket = Ticket(process.links.next_id(), ranks.ranks, race.needs_all_votes)
        leader = None if race.needs_all_votes else links[-1]
        try:
            for n, link in zip(positions, links, strict=True):
                sent[n] = submit.send(process, actors[n], signatures[n], arguments[n], race, ticket)
                if leader and link and link is not leader and link.send_buffer.backlog:
                    leader.send_buffer.earlier.add(link.send_buffer)
        except BaseException:
            for n in positions:
                router.with_link(actors[n], partial(submit.abandon, ticket))
            raise


def _by_group(actors: Sequence[Actor], signatures: Sequence[Signature]) -> list[_Ranks]:
    """Find the groups of which the call has two or more ranks, each once and none urgent."""
    found: dict[str, list[tuple[int, int]]] = {}
    for position, (actor, signature) in enumerate(zip(actors, signatures, strict=True)):
        if actor.membership is not None and not signature.urgent:
            found.setdefault(actor.membership.group, []).append((actor.membership.rank, position))
    groups = []
    for group, pairs in found.items():
        positions, one = dict(sorted(pairs, reverse=True)), actors[pairs[0][1]].membership
        if one is not None and len(positions) == len(pairs) > 1:
            ranks = () if len(pairs) == one.size else tuple(sorted(positions))
            groups.append(_Ranks(group, positions, ranks))
    return groups


def _is_sure(link: Link | None, arguments: Arguments | bytes) -> bool:
    """Return whether a rank will get a call even if we die, and can run it as its turn comes."""
    if type(arguments) is not bytes or len(arguments) > _LARGEST_UNVOTED:
        return False
    if link is None or link.send_buffer.blocked or link.closing:
        return False
    if not link.requests:
        return True
    if len(link.requests) >= MOST_UNVOTED:
        return False
    try:  # if the newest is such a call, then nothing before it can hold it up either
        race = getattr(next(reversed(link.requests.values()), None), "race", None)
    except RuntimeError:  # the I/O thread has just taken an answer
        return False
    return race is not None and not race.needs_all_votes


class _Siblings:
    """Is kept by the streams of one call to a group, and closes them all once none is left.

    Until then, a rank in lockstep goes on although its own stream has been dropped.
    """

    def __init__(self, process: Process, streams: list[tuple[Actor, Stream[Any]]]) -> None:
        self._process = process
        self._refs = [stream._ref for _, stream in streams]
        for actor, stream in streams:
            stream._on_drop = partial(self._on_drop, actor, stream._ref)

    def _on_drop(self, actor: Actor, ref: Ref[Any]) -> None:
        buffer, process = ref._slot, self._process
        assert isinstance(buffer, StreamBuffer)
        buffer.items.clear()
        if not buffer.done or isinstance(buffer.error, QueueFullError):
            buffer.mark_seen()
        if not buffer.done:
            unread = Unread(ref._id[1])
            process.io.call(process.router.with_link, actor, lambda link: link.send(unread))

    def __del__(self) -> None:
        for ref in self._refs:
            if not ref._slot.done:
                self._process.io.call(self._process.objects.table.cancel, ref._id, ref._slot)
