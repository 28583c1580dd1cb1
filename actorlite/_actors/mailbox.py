"""Decides when each call that reaches an actor starts.

Each caller has a *lane*, which exists only while one of its calls has to wait: for its arguments,
for a concurrency slot, or for __init__. Otherwise a call starts as it arrives. Lanes are apart so
that a call that waits for a ref does not hold up the other caller whose call would produce it.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Coroutine
from typing import Any

from actorlite._actors.jobs import Job, Runner
from actorlite._actors.process import Process
from actorlite._wire.link import Link
from actorlite._wire.messages import Call, Drain, Failure, LastCall, Ping, Refused, Target
from actorlite._wire.pending import post

_STRAGGLERS = 1.0  # seconds that a stop waits for calls that other processes have already made


class Mailbox:
    """The `_on_` handlers and `_close` run on the I/O thread. All else is the actor's loop's."""

    def __init__(self, process: Process, name: str, max_concurrency: int | None) -> None:
        self._loop = asyncio.get_running_loop()
        self.init: asyncio.Future[Job] = self._loop.create_future()
        self.life: asyncio.Task[None] | None = None  # runs __init__, and waits for `drained`
        self.drained = asyncio.Event()  # told to stop, and no call is left
        self.runner = Runner(process, name, max_concurrency == 1, self._spawn, self._count_finished)
        self._objects = process.objects
        self._name = name
        self._slots = asyncio.Semaphore(max_concurrency) if max_concurrency else None
        self._opened = asyncio.Event()
        self._lanes: dict[str, deque[Job]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._unfinished = 0
        self._refusing = False  # this and the next belong to the I/O thread
        self._stoppers: set[str] = set()
        self._draining = False
        self._links = process.links
        self._links.handlers.update({Call: self._on_call, Drain: self._on_drain})
        self._links.handlers[LastCall] = lambda link, _: self._stoppers.add(link.peer)

    @property
    def busy(self) -> bool:
        return self._unfinished > 0

    def open(self) -> None:
        """__init__ has ended well."""
        self._opened.set()

    def _on_call(self, link: Link, call: Call) -> None:
        packed, admitted = self._objects.table.accept(link.peer, call.arguments)
        job = Job(link, call, packed, admitted)
        if self._refusing or link.peer in self._stoppers:
            self._objects.self_waits.calls.discard(job.id)
            text = f"{self._name} has been stopped, and refused {call.name}(). Spawn a new actor."
            link.send(Refused(call.id, Failure("ActorDiedError", text)))
        else:
            self._objects.self_waits.calls.add(job.id)
            post(self._loop, self._take, job)

    def _on_drain(self, link: Link, drain: Drain) -> None:
        if drain.cancel:
            self.runner.abandoned = True  # set from here, so that no queued call starts
        self._links.io.start(self._close(drain))

    async def _close(self, drain: Drain) -> None:
        """A call made before the stop may be on a slower link. An answered ping has followed it."""
        links = self._links
        pings = [links.to(peer).ask(Ping(links.next_id())) for peer in drain.callers]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STRAGGLERS):
                for ping in pings:
                    await ping
        if pings:
            await pings[0]
        self._refusing = True
        post(self._loop, self._drain, drain.cancel)

    def _take(self, job: Job) -> None:
        self._unfinished += 1
        caller = job.link.peer
        if job.call.target is Target.INIT:
            self.init.set_result(job)
        elif caller in self._lanes:
            self._lanes[caller].append(job)
        elif job.ready and self._slots is None and self._opened.is_set():
            self.runner.start(job)
        else:
            self._lanes[caller] = deque([job])
            self._spawn(self._work_off(caller))

    async def _work_off(self, caller: str) -> None:
        lane = self._lanes[caller]
        await self._opened.wait()
        while lane:
            job = lane.popleft()
            if job.call.unfinished and not self.runner.serial and self.runner.is_async(job):
                self._spawn(self._prepare_and_start(job))  # later calls may overtake it
            else:
                await self._prepare_and_start(job)
        del self._lanes[caller]

    async def _prepare_and_start(self, job: Job) -> None:
        if self._slots is not None:
            # No slot is taken while a ref is unfinished, and no tensor is read without a slot.
            await self.runner.await_refs(job)
            await self._slots.acquire()
        await self.runner.read_arguments(job)
        self.runner.start(job)

    def _count_finished(self, job: Job) -> None:
        if self._slots is not None and job.call.target is not Target.INIT:
            self._slots.release()
        self._unfinished -= 1
        if self._draining and not self._unfinished:
            self.drained.set()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _drain(self, cancel: bool) -> None:
        self._draining = True
        if cancel and not self._opened.is_set() and self.life is not None:
            self.life.cancel()
        elif cancel:
            self._spawn(self._cancel_calls(list(self._tasks)))
        elif not self._unfinished:
            self.drained.set()

    async def _cancel_calls(self, tasks: list[asyncio.Task[None]]) -> None:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self.drained.set()
