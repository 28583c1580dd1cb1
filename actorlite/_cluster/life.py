"""One actor in the driver's eyes, from its share until its last process is gone."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from actorlite._cluster import obituary
from actorlite._cluster.resources import Share
from actorlite._cluster.scheduler import CalledOff
from actorlite._errors import ActorDiedError, ActorliteError
from actorlite._wire import messages
from actorlite._wire.link import Errand, Link
from actorlite._wire.messages import Actor, Cause, Failure, Launched, Seat
from actorlite._wire.pending import Pending

if TYPE_CHECKING:
    from actorlite._cluster.orders import Gang
    from actorlite._cluster.supervisor import Supervisor

SHUTDOWN_GRACE = 1.0  # seconds for an actor's __aexit__ and atexit hooks when the runtime ends
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 10.0  # before a restart; it doubles while crashes come quickly

log = logging.getLogger("actorlite")

Init = Callable[[str], Pending[Any]]  # calls __init__ in a new process, with the first arguments


class Run:
    """One process of an actor."""

    def __init__(self, keeper: Link, launched: Launched, who: str) -> None:
        self.keeper = keeper
        self.peer = launched.peer
        self.pid = launched.pid
        self.who = who
        self.ready = False
        self.exited = False
        self.fault: Cause | None = None  # why we killed it, though it may be restarted


class Life:
    """All of it belongs to the I/O thread."""

    def __init__(self, supervisor: Supervisor, gang: Gang, seat: Seat, share: Share) -> None:
        self.gang = gang
        self.seat = seat
        self.share: Share | None = share
        self.run: Run | None = None
        self.actor: Actor | None = None  # once it has said that it is ready
        self.intent = Pending[str]()  # why we are ending it
        self.doomed = False  # it has crashed, or will, and is not to be restarted
        self.changed = Pending[None]()  # replaced each time that it is ready, or ends for good
        self.gone = Pending[Cause]()
        self._supervisor = supervisor
        self._links = supervisor.links

    async def launch(self) -> Run:
        assert self.share is not None
        links, seat = self._links, self.seat
        keeper = self._supervisor.scheduler.keepers.get(seat.host)
        if keeper is None:
            raise ActorDiedError(f"{seat.name} cannot be started: host {seat.host} has been lost.")
        number, recipe = self._supervisor.next_number(), self.gang.spawn.recipe
        request = keeper.ask(messages.Launch(links.next_id(), number, recipe, seat))
        await request
        launched: Launched = request.take()
        self.run = Run(keeper, launched, f"{seat.name} (pid {launched.pid} on {seat.host})")
        self.seat = msgspec.structs.replace(seat, actor=seat.actor or launched.peer)
        self._supervisor.enrol(self, launched.peer)
        if launched.binding:
            log.debug("%s: %s", self.run.who, launched.binding)
        if self.intent.done:
            self.kill()
        return self.run

    async def live(self) -> None:
        """After the first launch, whether or not that worked."""
        cause, pause = Cause(f"{self.seat.name} never started"), 0.0
        clock = self._links.io.loop.time
        try:
            while self.run is not None and not self.run.exited:
                run, began = self.run, clock()
                cause, again = await self._outlast(run)
                if again:
                    pause = 0 if run.ready and clock() - began > LONGEST_PAUSE else pause
                    log.warning("%s. Restarting it.", cause.event)
                    cause = await self._restart(pause) or cause
                    pause = min(max(2 * pause, FIRST_PAUSE), LONGEST_PAUSE)
        finally:
            self._release()
            self._supervisor.strike_off(self, cause)
            self.gone.settle(cause)
            self._signal()

    def on_ready(self, actor: Actor) -> None:
        assert self.run is not None
        self.actor, self.run.ready = actor, True
        self._signal()

    def end(self, intent: str, grace: float = 0, overdue: str | None = None) -> None:
        """Kill it, after `grace` seconds if it is still there. The first reason given stands."""
        if not self.intent.done:
            self.intent.settle(intent)
            self._signal()
        if grace and not self.gone.done:
            timer = self._links.io.loop.call_later(grace, self.kill, overdue)
            self.gone.subscribe(timer.cancel)
        else:
            self.kill(overdue)

    def shut_down(self, intent: str) -> None:
        if self.run is not None:
            self._links.to(self.run.peer).send(messages.Drain(cancel=True))
        self.end(intent, SHUTDOWN_GRACE)

    def kill(self, intent: str | None = None) -> None:
        if self.run is not None and not self.run.exited:
            if intent is not None:
                self.intent.value = intent
            self.run.keeper.send(messages.Kill(self.run.peer))

    def fault(self, run: Run, event: str, details: str = "") -> None:
        """Kill a process that is of no use. That counts as a crash."""
        if not run.exited and not self.intent.done:
            run.fault = Cause(event, details)
            self.kill()

    async def _outlast(self, run: Run) -> tuple[Cause, bool]:
        """Until nothing of this process is left. Also returns whether to restart."""
        links, supervisor = self._links, self._supervisor
        exit = run.keeper.ask(messages.AwaitExit(links.next_id(), run.peer))
        await exit
        run.exited = True
        if exit.failure is not None:
            facts = Cause(f"was lost with its host: {run.keeper.reason}")
        else:
            facts = run.fault or exit.value.cause
        intent, restarts = self.intent.value if self.intent.done else None, self.seat.restarts
        again = intent is None and self.actor is not None and not self.doomed
        again &= restarts < self.gang.spawn.max_restarts
        self.doomed = not again
        cause = obituary.describe(run.who, facts, intent, restarts, again)
        orphans = supervisor.announce_exit(run.peer, cause, self.seat.name)
        await run.keeper.ask(messages.Reap(links.next_id(), run.peer), Errand())
        for orphan in orphans:
            await orphan
        return cause, again

    async def _restart(self, pause: float) -> Cause | None:
        """Start a new process, or return why the actor has ended instead."""
        assert self.share is not None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(pause):
                await self.intent
        self.seat = msgspec.structs.replace(self.seat, restarts=self.seat.restarts + 1)
        try:
            if self.intent.done:
                raise CalledOff
            if not self._supervisor.scheduler.still_has(self.share):
                self._release()
                (self.share,) = await self.gang.place(1, self.intent, moving=True)
                self.seat = self.gang.reseat(self.seat, self.share)
            run = await self.launch()
        except CalledOff:
            text = f"{self.seat.name} {self.intent.value} while it was being restarted"
            return Cause(text, shutdown=self.intent.value == obituary.SHUT_DOWN)
        except ActorliteError as error:
            return Cause(f"{self.seat.name} has crashed, and cannot be restarted", f"\n{error}")
        inits, rank = self.gang.inits, self.seat.rank
        outcome = inits[rank.rank if rank and len(inits) > 1 else 0](run.peer)
        outcome.subscribe(lambda: self._check_init(run, outcome.failure))
        return None

    def _check_init(self, run: Run, failure: Failure | None) -> None:
        if failure is not None and failure.traceback:
            self.doomed = failure.kind == "ObjectLostError"  # its arguments will not come back
            self.fault(run, "failed in __init__ after a restart", f"\n{failure.traceback}")

    def _release(self) -> None:
        share, self.share = self.share, None
        if share is not None:
            self._supervisor.scheduler.release([share])

    def _signal(self) -> None:
        changed, self.changed = self.changed, Pending()
        changed.settle(None)
