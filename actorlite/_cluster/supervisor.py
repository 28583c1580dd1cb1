"""The driver's charge over actors' processes: placing, starting, stopping and burying them."""

import itertools
import logging
import os

import msgspec

from actorlite._cluster import gpus, obituary
from actorlite._cluster.output import Printer
from actorlite._cluster.placement import Ledger, Share
from actorlite._cluster.processes import Child, Janitor
from actorlite._errors import ActorDiedError
from actorlite._wire import doors
from actorlite._wire.link import Link
from actorlite._wire.links import Links
from actorlite._wire.messages import (
    Boot,
    Drain,
    Exited,
    Failure,
    Ok,
    Refused,
    Spawn,
    Spawned,
    Stop,
    StoreSettings,
    Unspawn,
    Watch,
)
from actorlite._wire.pending import Pending
from actorlite._wire.threads import Helpers

SHUTDOWN_GRACE = 1.0  # seconds for an actor's __aexit__ and atexit hooks when the runtime ends

log = logging.getLogger("actorlite")


class _Life:
    """One actor, from its `Spawn` until nothing of it is left."""

    def __init__(self, parent: Link, spawn: Spawn) -> None:
        self.parent = parent
        self.spawn = spawn
        self.placed = Pending[Share | None]()  # None: it was called off while it waited
        self.gone = Pending[None]()
        self.peer = ""
        self.child: Child | None = None
        self.intent: str | None = None  # why we are ending it
        self.exited = False
        self.watchers: set[str] = set()


class Supervisor:
    """All of it belongs to the I/O thread."""

    def __init__(self, links: Links, secret: bytes, settings: StoreSettings) -> None:
        self._links = links
        self._secret = secret
        self._settings = settings
        self._numbers = itertools.count(1)
        self._ledger = Ledger(len(os.sched_getaffinity(0)))
        self._gpus_known: Pending[None] | None = None
        self._waiting: list[_Life] = []
        self._lives: dict[tuple[str, int], _Life] = {}  # by parent and the id of its `Spawn`
        self._by_peer: dict[str, _Life] = {}
        self._closing = False
        self._helpers = Helpers("cluster", most=4)
        self._printer = Printer()
        self._janitor: Janitor | None = None
        links.handlers.update({Spawn: self._on_spawn, Unspawn: self._on_unspawn})
        links.handlers.update({Stop: self._on_stop, Watch: self._on_watch})
        links.on_lost.append(self._on_lost)

    async def end_all(self) -> None:
        self._closing = True
        lives = list(self._lives.values())
        for life in lives:
            if life.child is not None:
                self._links.to(life.peer).send(Drain(cancel=True))
            self._end(life, obituary.SHUT_DOWN, SHUTDOWN_GRACE)
        for life in lives:
            await life.gone
        if self._janitor is not None:
            self._janitor.dismiss()

    def close(self) -> None:
        self._helpers.close()
        self._printer.close()

    def _on_spawn(self, link: Link, spawn: Spawn) -> None:
        life = self._lives[link.peer, spawn.id] = _Life(link, spawn)
        if self._closing or link.exit is not None:
            self._end(life, obituary.SHUT_DOWN)
        self._links.io.start(self._live(life))

    async def _live(self, life: _Life) -> None:
        try:
            try:
                child = self._launch(life, await self._place(life))
            except Exception as error:
                life.parent.send(Refused(life.spawn.id, Failure.of(error)))
            else:
                life.parent.send(Spawned(life.spawn.id, life.peer))
                await self._bury(life, child, await child.exited())
        finally:
            del self._lives[life.parent.peer, life.spawn.id]
            self._by_peer.pop(life.peer, None)
            if life.placed.done and life.placed.value is not None:
                self._ledger.give_back(life.placed.value)
                self._waiting = [other for other in self._waiting if not self._try_place(other)]
            life.gone.settle(None)

    async def _place(self, life: _Life) -> Share:
        spawn = life.spawn
        if spawn.gpus:
            if self._gpus_known is None:  # NVML can take seconds to start, so only on first need
                self._gpus_known = self._helpers.run(self._find_gpus)
            await self._gpus_known
            self._gpus_known.take()
        self._ledger.check(spawn.name, spawn.cpus, spawn.gpus)
        if not self._try_place(life):
            log.warning(
                "%s waits for cpus=%g, gpus=%g until an actor ends. Free now: %s.",
                *(spawn.name, spawn.cpus, spawn.gpus, self._ledger.describe_free()),
            )
            self._waiting.append(life)
            await life.placed
        if life.intent is not None or life.placed.value is None:
            raise ActorDiedError(f"{spawn.name} {life.intent} before its process was started.")
        return life.placed.value

    def _find_gpus(self) -> None:
        self._ledger.set_gpus(*gpus.discover())

    def _try_place(self, life: _Life) -> bool:
        if not life.placed.done and (share := self._ledger.take(life.spawn.cpus, life.spawn.gpus)):
            life.placed.settle(share)
        return life.placed.done

    def _launch(self, life: _Life, share: Share) -> Child:
        spawn, me = life.spawn, self._links.me
        settings = self._settings
        if spawn.store_limit is not None:
            settings = msgspec.structs.replace(settings, store_limit=spawn.store_limit)
        inherited = os.environb if spawn.inherited_env is None else spawn.inherited_env
        env = {**inherited, **gpus.environment(share.gpus), **spawn.env}
        try:
            self._janitor = self._janitor or Janitor(doors.runtime_of(me))
            # We listen for it, so that its address is known, and can be dialed, before it is up.
            with doors.listen() as listener:
                peer = doors.peer_name(doors.runtime_of(me), next(self._numbers), listener)
                boot = Boot(
                    peer=peer,
                    driver=me,
                    secret=self._secret,
                    listener=listener.fileno(),
                    name=spawn.name,
                    gpus=list(share.gpus),
                    settings=settings,
                    max_concurrency=spawn.max_concurrency,
                )
                life.child = Child(spawn, boot, env, self._printer)
        except OSError as error:
            raise ActorDiedError(f"{spawn.name}'s process cannot be started: {error}.") from None
        life.peer = peer
        self._by_peer[peer] = life
        return life.child

    async def _bury(self, life: _Life, child: Child, code: int) -> None:
        life.exited = True
        child.output.drain()
        cause = obituary.describe(life.spawn.name, child.pid, code, life.intent, child.output.tail)
        self._links.exited(life.peer, cause)
        for watcher in life.watchers:
            self._links.to(watcher).send(Exited(life.peer, cause))
        orphans = []
        for other in self._lives.values():
            other.watchers.discard(life.peer)
            if other.parent.peer == life.peer and not self._closing:
                self._end(other, f"ended with {life.spawn.name}, which had spawned it")
                orphans.append(other)
        await child.kill(self._helpers)
        child.reap()
        for orphan in orphans:
            await orphan.gone
        await self._printer.flush()

    def _end(self, life: _Life, intent: str, grace: float = 0, overdue: str | None = None) -> None:
        """Kill it, after `grace` seconds if it is still there. The first reason given stands."""
        life.intent = life.intent or intent
        if not life.placed.done:
            life.placed.settle(None)
            self._waiting = [other for other in self._waiting if other is not life]
        if grace:
            timer = self._links.io.loop.call_later(grace, self._kill, life, overdue)
            life.gone.subscribe(timer.cancel)
        else:
            self._kill(life, overdue)

    def _kill(self, life: _Life, intent: str | None) -> None:
        if life.child is not None and not life.exited:
            life.intent = intent or life.intent
            self._links.io.start(life.child.kill(self._helpers))

    def _on_stop(self, link: Link, stop: Stop) -> None:
        life = self._by_peer.get(stop.peer)
        if life is not None and stop.grace is None:
            self._end(life, "was killed by al.kill()")
        elif life is not None and stop.grace is not None:
            callers = (link.peer, *{self._links.me, life.peer, *life.watchers} - {link.peer})
            self._links.to(life.peer).send(Drain(callers=callers))
            overdue = f"was stopped, and killed after its grace of {stop.grace:g} s"
            self._end(life, "was stopped by al.stop()", stop.grace, overdue)
        self._confirm(link, stop.id, life)

    def _on_unspawn(self, link: Link, unspawn: Unspawn) -> None:
        if (life := self._lives.get((link.peer, unspawn.spawn))) is not None:
            self._end(life, "had its spawn cancelled")
        self._confirm(link, unspawn.id, life)

    def _confirm(self, link: Link, number: int, life: _Life | None) -> None:
        if life is None:
            link.send(Ok(number))
        else:
            life.gone.subscribe(lambda: link.send(Ok(number)))

    def _on_watch(self, link: Link, watch: Watch) -> None:
        life = self._by_peer.get(watch.peer)
        if life is not None and not life.exited:
            life.watchers.add(link.peer)
        elif (cause := self._links.to(watch.peer).exit) is not None:
            link.send(Exited(watch.peer, cause))

    def _on_lost(self, peer: str) -> None:
        """A lost link is final. It usually means that the process is exiting, so give it time."""
        life = self._by_peer.get(peer)
        if life is not None and life.intent is None:
            overdue = "lost its link to the driver, and was killed"
            timer = self._links.io.loop.call_later(5, self._kill, life, overdue)
            life.gone.subscribe(timer.cancel)
