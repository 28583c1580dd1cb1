"""Decides when each call that reaches an actor starts.

Each caller has a *lane*, which exists only while one of its calls has to wait: for its arguments,
for a concurrency slot, or for __init__. Otherwise a call starts as it arrives. Lanes are apart so
that a call that waits for a ref does not hold up the other caller whose call would produce it.
"""

import asyncio
from collections import deque
from collections.abc import Coroutine
from typing import Any

from actorlite._actors.jobs import Job, Runner
from actorlite._actors.process import Process
from actorlite._wire.link import Link
from actorlite._wire.messages import Call, Drain, Failure, Refused, Target
from actorlite._wire.pending import post


class Mailbox:
    """`_on_call` and `_on_drain` run on the I/O thread. All else belongs to the actor's loop."""

    def __init__(self, process: Process, name: str, max_concurrency: int | None) -> None:
        self._loop = asyncio.get_running_loop()
        self.init: asyncio.Future[Job] = self._loop.create_future()
        self.drained = asyncio.Event()  # told to stop, and no call is left
        self.runner = Runner(process, name, max_concurrency == 1, self._spawn, self._on_finished)
        self._objects = process.objects
        self._name = name
        self._slots = asyncio.Semaphore(max_concurrency) if max_concurrency else None
        self._opened = asyncio.Event()
        self._lanes: dict[str, deque[Job]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._main_task = asyncio.current_task()
        self._unfinished = 0
        self._refusing = False  # belongs to the I/O thread
        self._draining = False
        process.links.handlers.update({Call: self._on_call, Drain: self._on_drain})

    def open(self) -> None:
        """__init__ has ended well."""
        self._opened.set()

    def _on_call(self, link: Link, call: Call) -> None:
        packed, admitted = self._objects.table.accept(link.peer, call.arguments)
        job = Job(link, call, packed, admitted)
        if self._refusing:
            self._objects.self_waits.calls.discard(job.id)
            text = f"{self._name} has been stopped, and refused {call.name}(). Spawn a new actor."
            link.send(Refused(call.id, Failure("ActorDiedError", text)))
        else:
            self._objects.self_waits.calls.add(job.id)
            post(self._loop, self._take, job)

    def _on_drain(self, link: Link, drain: Drain) -> None:
        self._refusing = True
        if drain.cancel:
            self.runner.abandoned = True  # set from here, so that no queued call starts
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
            if job.call.awaited and not self.runner.serial and self.runner.is_async(job):
                if job.admitted is not None:
                    await job.admitted
                self._spawn(self._prepare_and_start(job))  # later calls may overtake it
            else:
                await self._prepare_and_start(job)
        del self._lanes[caller]

    async def _prepare_and_start(self, job: Job) -> None:
        # No slot is taken while a ref is unfinished, and no tensor is read until there is a slot.
        await self.runner.await_refs(job)
        if self._slots is not None:
            await self._slots.acquire()
        await self.runner.read_arguments(job)
        self.runner.start(job)

    def _on_finished(self, job: Job) -> None:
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
        if cancel and not self._opened.is_set() and self._main_task is not None:
            self._main_task.cancel()
        elif cancel:
            self._spawn(self._cancel_calls(list(self._tasks)))
        elif not self._unfinished:
            self.drained.set()

    async def _cancel_calls(self, tasks: list[asyncio.Task[None]]) -> None:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self.drained.set()
