"""Runs one call in an actor: reads its arguments, calls the user's code, and answers."""

import asyncio
import contextvars
import inspect
import logging
import os
import traceback
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from types import CoroutineType
from typing import Any, NoReturn

from actorlite._actors.process import Process
from actorlite._errors import ActorliteError
from actorlite._objects import failures
from actorlite._objects.reads import Read
from actorlite._objects.refs import Packed
from actorlite._wire.link import Link
from actorlite._wire.messages import Call, Failure, Target
from actorlite._wire.pending import Pending

log = logging.getLogger("actorlite")


class Job:
    __slots__ = ("link", "call", "id", "packed", "admitted", "ready", "reads")

    def __init__(self, link: Link, call: Call, packed: Packed, admitted: Pending[None] | None):
        self.link = link
        self.call = call
        self.id = (link.peer, call.id)
        self.packed: Packed | None = packed  # until the arguments have been unpickled
        self.admitted = admitted
        self.ready = admitted is None and packed.stored is None and not call.awaited
        self.reads: dict[int | str | None, Read[Any]] | None = None  # None is all of (args, kwargs)


class Runner:
    """Belongs to the actor's loop."""

    def __init__(
        self,
        process: Process,
        name: str,
        serial: bool,
        spawn: Callable[[Coroutine[Any, Any, None]], None],
        on_finished: Callable[[Job], None],
    ) -> None:
        self.instance: Any = None
        self.serial = serial  # one call at a time
        self.abandoned = False  # the runtime is ending: start nothing, and answer nothing
        self._objects = process.objects
        self._name = name
        self._spawn = spawn
        self._on_finished = on_finished
        self._loop = asyncio.get_running_loop()
        self._async_methods: dict[str, bool] = {}
        self._context = contextvars.copy_context()
        self._starts = deque[Job]()
        self._unbegun = 0  # tasks that have not taken their first step
        self._last_name = ""
        self._answered: set[Link] = set()  # links that may still be merging our answers

    def open(self, instance: object) -> None:
        """Calls start from the context variables that __init__ has left."""
        self.instance, self._context = instance, contextvars.copy_context()

    def is_async(self, job: Job) -> bool:
        call = job.call
        if call.target is not Target.METHOD:
            return call.target is Target.ASYNC_FUNCTION
        known = self._async_methods.get(call.name)
        if known is None:
            member = inspect.getattr_static(self.instance, call.name, None)
            known = inspect.iscoroutinefunction(getattr(member, "__func__", member))
            self._async_methods[call.name] = known
        return known

    async def await_refs(self, job: Job) -> None:
        """Until every ref argument has finished, or one has failed. Moves no tensor."""
        assert job.packed is not None
        refs = [job.packed.refs[index] for _, index in job.call.awaited]
        for ref in refs:
            self._objects.table.request(ref)
        # Only calls take time. A put has its value, and its read has a deadline.
        cells = [ref._cell for ref in refs if ref._id[1] > 0]
        await _all_or_first_failure({cell: cell for cell in cells})

    async def read_arguments(self, job: Job) -> None:
        """Until every argument is in this process, or one has failed."""
        assert job.packed is not None
        refs: dict[int | str | None, Any] = {p: job.packed.refs[i] for p, i in job.call.awaited}
        if job.packed.stored is not None:
            refs[None] = self._objects.ref_to(job.packed)
        job.reads = {place: self._objects.reader.read(ref) for place, ref in refs.items()}
        await _all_or_first_failure({read.landed: read._ref._cell for read in job.reads.values()})
        failed = any(read.landed.done and read.failed for read in job.reads.values())
        if job.admitted is not None and not failed:
            await job.admitted

    def start(self, job: Job) -> None:
        """Jobs begin in the order of these calls, each in a context of its own."""
        self._starts.append(job)
        if len(self._starts) == 1:
            self._begin()

    def _begin(self) -> None:
        starts = self._starts
        while starts:
            if self.is_async(starts[0]):
                self._context.run(self._begin_task, starts.popleft())
            elif self._unbegun or asyncio.current_task(self._loop) is not None:
                self._loop.call_soon(self._begin)  # after the first steps of those tasks
                return
            else:
                self._context.copy().run(self._run_plain, starts.popleft())

    def _begin_task(self, job: Job, begun: Awaitable[Any] | None = None) -> None:
        self._unbegun += 1
        self._spawn(self._run_async(job, begun))

    def take_arguments(self, job: Job) -> tuple[Any, dict[str, Any]]:
        """Raises a ref argument's error as the call's own."""
        packed, reads = job.packed, job.reads
        job.packed = job.reads = None
        assert packed is not None
        if not reads:
            return self._objects.reader.unpack(packed) if packed.pickle else ((), {})
        for read in reads.values():
            if read.landed.done and read.failed:
                read.result()
        whole = reads.pop(None, None)
        args, kwargs = self._objects.reader.unpack(packed) if whole is None else whole.result()
        for place, read in reads.items():
            (args if isinstance(place, int) else kwargs)[place] = read.result()
        return args, kwargs

    def _run_plain(self, job: Job) -> None:
        if bound := self._bind(job):
            try:
                result = bound[0](*bound[1], **bound[2])
            except BaseException as error:
                self.fail(job, error)
                return
            if type(result) is CoroutineType:  # a plain decorator around an async method
                self._begin_task(job, result)
            else:
                self.succeed(job, result)

    async def _run_async(self, job: Job, begun: Awaitable[Any] | None = None) -> None:
        self._unbegun -= 1
        if self.serial:
            self._objects.self_waits.task = asyncio.current_task()
        try:
            if begun is None:
                if not (bound := self._bind(job)):
                    return
                begun = bound[0](*bound[1], **bound[2])
                del bound  # the method alone decides how long its arguments live
            result = await begun
        except BaseException as error:
            self.fail(job, error)
        else:
            self.succeed(job, result)

    def _bind(self, job: Job) -> tuple[Callable[..., Any], Any, dict[str, Any]] | None:
        """The function and its arguments, or None if the call has failed already."""
        call = job.call
        if self.abandoned:
            return None
        if call.name != self._last_name:
            # Answers are merged only within a run of one quick method. Another method may hold
            # the GIL, or crash, and must not take the earlier answers with it.
            self._last_name = call.name
            while self._answered:
                self._answered.pop().outbox.flush()
        try:
            args, kwargs = self.take_arguments(job)
            if call.target is Target.METHOD:
                return getattr(self.instance, call.name), args, kwargs
            return args[0], (self.instance, *args[1:]), kwargs
        except BaseException as error:
            self.fail(job, error, relayed=True)
            return None

    def succeed(self, job: Job, result: object) -> None:
        if self._objects.forked:
            _end_fork(SystemExit())
        try:
            packed = self._objects.pack(
                result, lambda: (f"return from {self._where(job)}", [("result", result)])
            )
        except BaseException as error:
            self.fail(job, error)
        else:
            self._answer(job, packed, None)

    def fail(self, job: Job, error: BaseException, relayed: bool = False) -> None:
        if self._objects.forked:
            _end_fork(error)
        packed = None
        if failures.can_travel(error):
            try:
                packed = self._objects.pack(error, lambda: ("send an exception", []))
            except (ActorliteError, MemoryError):
                packed = None  # it arrives as a RemoteError
        self._answer(job, packed, failures.describe(error, self._where(job), relayed))

    def _answer(self, job: Job, packed: Packed | None, failure: Failure | None) -> None:
        self._objects.self_waits.calls.discard(job.id)
        if job.link.lost and failure is not None and not self.abandoned:
            log.error("A call failed after its caller had ended. %s", failure.traceback)
        elif not self.abandoned:
            self._objects.table.answer(job.link, job.call.id, packed, failure)
            self._answered.add(job.link)
        self._on_finished(job)

    def _where(self, job: Job) -> str:
        return f"{self._name}.{job.call.name}()"


def _end_fork(error: BaseException) -> NoReturn:
    """A method has forked, and the child has run off its end. It must not serve as the actor."""
    if isinstance(error, SystemExit) and isinstance(error.code or 0, int):
        os._exit(int(error.code or 0))
    traceback.print_exception(error)
    os._exit(1)


async def _all_or_first_failure(outcomes: dict[Pending[Any], Pending[Any]]) -> None:
    """Each outcome comes with the cell that it follows from. A failure of either counts."""
    waiting = set(outcomes)
    if not waiting:
        return
    enough = Pending[None]()

    def watch(outcome: Pending[Any]) -> Callable[[], None]:
        def on_settled() -> None:
            waiting.discard(outcome)
            if not waiting or outcome.failure or outcomes[outcome].failure:
                enough.settle(None)  # a second time does no harm

        outcome.subscribe(on_settled)
        return on_settled

    watches = [(outcome, watch(outcome)) for outcome in outcomes]
    try:
        await enough
    finally:
        for outcome, callback in watches:
            outcome.unsubscribe(callback)
