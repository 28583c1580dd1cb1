"""Runs all of the driver's control code in one task group."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio

from actorlite._core.threads import IoThread
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Message

_Job = Callable[[], Awaitable[object]]

log = logging.getLogger("actorlite")


class ControlTasks:
    """Lets a message's handler, which is no task itself, start one. It belongs to the I/O thread.

    The tasks that are left when that thread stops are cancelled.
    """

    def __init__(self, io: IoThread) -> None:
        self._jobs = asyncio.Queue[_Job]()
        io.run(self._run)

    def start(self, work: Callable[..., Awaitable[object]], *args: object) -> None:
        """Run `work(*args)` in a task. Tasks begin in the order in which they were started."""
        self._jobs.put_nowait(partial(work, *args))

    def answering(
        self, work: Callable[[Link, Any], Awaitable[Message]]
    ) -> Callable[[Link, Any], None]:
        """Return a handler that answers with what `work` returns, or with what it raises."""

        async def answer(link: Link, request: Any) -> None:
            try:
                link.send(await work(link, request))
            except Exception as error:
                link.refuse(request.id, error)

        return partial(self.start, answer)

    async def _run(self) -> None:
        async with anyio.create_task_group() as group:
            while True:
                group.start_soon(_contained, await self._jobs.get())


async def _contained(job: _Job) -> None:
    """Log an exception, which would otherwise cancel the supervision of every actor."""
    try:
        await job()
    except Exception:
        log.exception("A task of actorlite's driver failed")
