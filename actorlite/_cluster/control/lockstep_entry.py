"""Takes a group into lockstep, once one of its ranks has asked for that."""

import time
from collections import Counter

from actorlite._cluster.control.actors import ActorRecord, Gang
from actorlite._cluster.control.tasks import ControlTasks
from actorlite._rpc import messages
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import Link

_MOST_ROUND_TRIPS = 20  # to tell which of two events on different hosts came first


class LockstepEntry:
    """Runs on the driver's I/O thread."""

    def __init__(self, records: dict[str, ActorRecord], links: LinkTable, tasks: ControlTasks):
        self._records, self._links, self._tasks = records, links, tasks

    def on_want(self, link: Link, want: messages.WantLockstep) -> None:
        if (record := self._records.get(link.peer)) is not None:
            gang = record.gang
            restarted = [r for r in gang.records if r.state.will_restart and not gang.in_lockstep]
            gang.in_lockstep = True
            if not gang.is_told and gang.restart is None:
                gang.is_told = True
                self._tasks.start(self._enter, gang, link, restarted)
        link.send(messages.Ok(want.id))

    async def _enter(self, gang: Gang, asker: Link, restarted: list[ActorRecord]) -> None:
        records = list(gang.records)
        alone = [r for r in restarted if await self._had_begun(asker, r.exited_at)]
        if alone and not asker.lost:
            gang.restart_for(alone)
        await self._agree(records)

    async def _had_begun(self, rank: Link, moment: float) -> bool:
        """Return whether the call that has made a rank's process group had come by `moment`.

        Hosts share no clock, so the rank gives that call's age, which is known only to within the
        round trip. A busy host makes that long, and so we ask until there is no doubt.
        """
        for _ in range(_MOST_ROUND_TRIPS):
            asked = time.monotonic()
            await (hold := rank.ask(messages.HoldCalls(self._links.next_id())))
            if hold.error or moment < asked - hold.value.age:
                return False
            if time.monotonic() - hold.value.age < moment:
                break
        return True

    async def _agree(self, records: list[ActorRecord]) -> None:
        """Have the ranks agree on the first call of each caller's that is to be put in order."""
        links, unordered, ranks = self._links, Counter[str](), list[Link]()
        for record in records:
            while record.process is None and not (record.gone.done or record.gang.restart):
                await record.changed
            if record.gang.restart is not None or record.incarnation is None:
                return
            ranks.append(links.to(record.incarnation.peer))
        holds = [rank.ask(messages.HoldCalls(links.next_id())) for rank in ranks]
        for hold in holds:
            await hold
            unordered |= Counter({} if hold.error else hold.value.unordered)
        begin = messages.BeginLockstep(links.next_id(), [r.peer for r in ranks], dict(unordered))
        await ranks[0].ask(begin)  # the leader must know the others before they vote
        for rank in ranks[1:]:
            rank.ask(begin)
