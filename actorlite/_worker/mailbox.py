"""Decides when each call that reaches an actor starts.

Each caller has a *lane*, which exists only while one of its calls has to wait: for its arguments,
for a concurrency slot, or for __init__. Otherwise a call starts as it arrives. Lanes are apart so
that a call that waits for a ref does not hold up the other caller whose call would produce it.
For the same reason, the calls that a caller's pools have held back have a lane of their own.
An urgent call takes no lane and no slot. A call to a group in lockstep also waits for its turn.
"""

import asyncio
import contextlib
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine, Iterator
from time import monotonic
from typing import TYPE_CHECKING, Any

from actorlite._calls import routing
from actorlite._calls.process import Process
from actorlite._core import timeline
from actorlite._core.future import Future, post
from actorlite._errors import (
    ActorDiedError,
    CallCancelledError,
    QueueFullError,
)
from actorlite._refs.ref import Packed
from actorlite._rpc import messages
from actorlite._rpc.buffers import ReceiveBuffer
from actorlite._rpc.call_clock import CallClock
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Boot, Call, Drain, Failure, Ping, RefId, Refused, Target
from actorlite._worker.call_timeouts import CallTimeouts
from actorlite._worker.job import Job
from actorlite._worker.runner import Runner

if TYPE_CHECKING:
    from actorlite._worker.lockstep import Lockstep

_STRAGGLERS = 1.0  # seconds that a stop waits for calls that other processes have already made
_FEW = 8  # loans, which are all looked at after each message
_RUN = 64  # calls that a leader decides at once
_MOST_LOOKED_AT = 2048  # jobs, each time that the first of them has to wait for its turn
_READ_BY_THE_LOOP: tuple[type, ...] = (
    messages.Credit,
    messages.Define,
    messages.Forward,
    messages.Forwarded,
    messages.Propose,
    messages.Release,
    messages.Turn,
    messages.Verify,
    messages.Vote,
)


class Mailbox:
    """Queues calls on the actor's loop. Only `_close` and the `_on_` handlers run elsewhere."""

    def __init__(self, process: Process, boot: Boot, clock: CallClock | None) -> None:
        name, max_concurrency = boot.assignment.name, boot.max_concurrency
        self.loop = asyncio.get_running_loop()
        self.init: asyncio.Future[Job] = self.loop.create_future()
        self.main_task: asyncio.Task[None] | None = None  # runs __init__, and waits for `drained`
        self.drained = asyncio.Event()  # told to stop, and no call is left
        self.on_stop: Callable[[], None] = lambda: None  # called on the I/O thread
        self.is_terminated = False  # it was told to stop only for its own SIGTERM
        self.ended = 0  # calls, so far
        self._objects = process.objects
        self._name = name
        self._slots = asyncio.Semaphore(max_concurrency) if max_concurrency else None
        self._opened = asyncio.Event()
        self._is_open = False  # a call may start as it arrives
        self._lanes: dict[str, OrderedDict[Job, None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._unanswered = process.objects.self_waits.calls
        self._jobs: dict[RefId, Job] = {}  # whoever reads a call adds it; the loop removes it
        self._arrived = deque[Job]()  # in order, whichever thread has read them
        self._waits_up_to: RefId | None = None  # the last of those that `_must_all_wait` has passed
        self._max_pending = boot.max_pending
        self._nbytes = 0  # of their arguments
        self._stopping = False  # this and the next two are written by the I/O thread
        self._refusing = False
        self._stoppers: set[str] = set()
        self._draining = False
        self._taking = False  # the loop is acting on a message, and then looks at `_arrived`
        self.lockstep: Lockstep | None = None  # for a rank that is in lockstep, or may come to be
        if boot.assignment.rank is not None and boot.assignment.rank.lockstep is not False:
            from actorlite._worker import lockstep

            self.lockstep = lockstep.Lockstep(
                process, boot, self._resume, self._cancel, lambda: self._taking
            )
        parts = process, boot, self.lockstep, self._spawn, self._count_finished
        self._task_runner = None
        self.runner: Runner
        if boot.runs_tasks and clock is not None:
            from actorlite._worker.task_runner import TaskRunner

            self.runner = self._task_runner = TaskRunner(clock, self._mark_cancelled, *parts)
        elif boot.threads is None:
            self.runner = Runner(*parts)
        else:
            from actorlite._worker.threaded_runner import ThreadedRunner  # as few actors need it

            self.runner = ThreadedRunner(boot.threads, self._jobs, *parts)
        if boot.call_timeout is not None and clock is not None:
            timing = self.runner.where, boot.call_timeout, clock, self._mark_cancelled
            self.runner.timeouts = CallTimeouts(process.io, *timing)
        self._runs_at_once = self._slots is None and boot.threads is None
        self._links = links = process.links
        links.handlers.update({Call: self._on_call, Drain: self._on_drain})
        links.handlers.update({messages.Cancel: self._on_cancel, messages.Credit: self._on_credit})
        links.handlers[messages.Handover] = self._on_handover
        links.handlers[messages.Unread] = self._on_unread
        links.handlers[messages.LastCall] = self._on_last_call
        links.on_lost.append(self._on_lost)
        # Ctrl-C goes to the driver, so the actor's loop can act on more than other waiters can.
        self._reader = reader = links.waiter.reader_of(self.loop)
        others = dict.fromkeys(_READ_BY_THE_LOOP, self._take_other)
        reader.takers = {**reader.takers, **others, Call: self._take_call}
        links.poller.more_takers.append(reader.takers)
        reader.after_read = self._queue_arrived if self.lockstep is None else self._resume
        reader.attach()

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    @property
    def jobs(self) -> list[Job]:
        """Return the unfinished jobs. Any thread may ask."""
        return list(self._jobs.values())

    def open(self) -> None:
        """Let calls start, now that __init__ has ended well."""
        self._opened.set()
        self.loop.call_soon(setattr, self, "_is_open", True)  # after the lanes that have waited

    def _on_call(self, link: Link, call: Call) -> None:
        self._admit(link, call)
        post(self.loop, self._queue_arrived, None)

    def _take_call(self, link: Link, call: Call, buffer: ReceiveBuffer) -> bool:
        if taken := buffer.consume():
            self._admit(link, call)
        return taken

    def _take_other(self, link: Link, message: messages.Message, buffer: ReceiveBuffer) -> bool:
        if taken := buffer.consume():
            try:
                self._taking = True
                self._links.handlers[type(message)](link, message)
            finally:
                self._taking = False
        return taken

    def _admit(self, link: Link, call: Call) -> None:
        """Make a job for a call, or refuse it, on the thread that has read it."""
        id, arguments = (link.peer, call.id), call.arguments
        if type(arguments) is bytes and not call.loans:
            job = Job(link, call, id, len(arguments), monotonic(), Packed(arguments))
        else:
            packed, admitted = self._objects.table.accept(link.peer, arguments)
            if call.loans:
                self._objects.forwarder.borrow(link, call, packed)
            for index in call.promised:
                self._objects.table.expect_promise(packed.refs[index], link)
            job = Job(link, call, id, len(packed.pickle), monotonic(), packed, admitted)
        is_stopped = self._stopping and (self._refusing or link.peer in self._stoppers)
        has_room = len(self._jobs) < self._max_pending and self._nbytes < routing.MOST_BYTES
        is_taken = not is_stopped and (has_room or call.urgent)
        if call.ticket is not None and self.lockstep is not None:
            job.ticket = call.ticket
            is_taken = self.lockstep.admit(link.peer, call.ticket, is_taken)
        if is_taken:
            if self._task_runner is not None:
                self._task_runner.admit(job)
            self._jobs[id], self._unanswered[id] = job, call.urgent
            self._nbytes += job.nbytes
            self._arrived.append(job)
        elif is_stopped:
            text = f"{self._name} has been stopped, and refused {call.name}(). Spawn a new actor."
            if self.is_terminated:
                text = (
                    f"{self._name} is ending after SIGTERM, and refused {call.name}(). Call again "
                    "if it has max_restarts=, or else spawn a new actor."
                )
            self._refuse(job, ActorDiedError(text), stopping=True)
        else:
            text = (
                f"{self._name} refused {call.name}(): it has {len(self._jobs):,} unfinished calls "
                f"with {self._nbytes:,} bytes of arguments, and takes {self._max_pending:,} "
                f"(max_pending) and {routing.MOST_BYTES:,}. Call again when some have ended, or "
                "add actors."
            )
            self._refuse(job, QueueFullError(text))

    def _refuse(self, job: Job, error: Exception, stopping: bool = False) -> None:
        self._unanswered.pop(job.id, None)
        self._objects.forwarder.give_back(job.link, job.call)
        job.link.send(Refused(job.call.id, Failure.of(error), stopping))
        if job.ticket is not None and self.lockstep is not None:
            self.lockstep.refuse(job.link.peer, job.ticket, Failure.of(error))

    def _on_handover(self, link: Link, handover: messages.Handover) -> None:
        counted = self._objects.forwarder.take_over(link, handover)
        if (job := self._jobs.get((link.peer, handover.loan.call))) and (packed := job.packed):
            packed.refs += counted  # until the arguments have been read
            job.is_overdue = True
            post(self.loop, self._queue_arrived, None)

    def _on_credit(self, link: Link, credit: messages.Credit) -> None:
        if (job := self._jobs.get((link.peer, credit.call))) and (give := job.credit):
            give(credit.items)

    def _on_cancel(self, link: Link, cancel: messages.Cancel) -> None:
        if job := self._jobs.get((link.peer, cancel.call)):
            link.confirm(cancel.id, self._mark_cancelled(job))
        else:
            link.send(messages.Ok(cancel.id))

    def _on_unread(self, link: Link, unread: messages.Unread) -> None:
        if job := self._jobs.get((link.peer, unread.call)):
            job.is_unread = True
            post(self.loop, self._cancel_if_alone, job)

    def _cancel_if_alone(self, job: Job) -> None:
        if job.id in self._jobs and (self.lockstep is None or self.lockstep.needs_no_order(job)):
            job.link.refuse(job.call.id, CallCancelledError("The stream was dropped."))
            job.ticket = None
            self._mark_cancelled(job)

    def _on_lost(self, peer: str) -> None:
        """Cancel a dead caller's streams, which nobody will read. Its other calls still run."""
        for job in self.jobs:
            if job.call.streams and job.link.peer == peer:
                self._mark_cancelled(job)

    def _mark_cancelled(self, job: Job) -> Future[None]:
        """Mark a job on the I/O thread, so that it never starts, even behind a plain method."""
        if job.withdrawn is None:
            job.withdrawn = Future()
            if job.ticket is None:
                job.cancelled = job.withdrawn
            post(self.loop, self._cancel, job)
        return job.withdrawn

    def _on_last_call(self, link: Link, _: messages.LastCall) -> None:
        self._stoppers.add(link.peer)
        self._stopping = True

    def _on_drain(self, link: Link, drain: Drain) -> None:
        if drain.cancel:
            self.runner.abandoned = True  # set from here, so that no queued call starts
        self.is_terminated = drain.terminated
        self.on_stop()
        self._links.io.start(self._close(drain))

    async def _close(self, drain: Drain) -> None:
        """Stop taking calls, once a ping has flushed out those that are still on their way."""
        links = self._links
        pings = [links.to(peer).ask(Ping(links.next_id())) for peer in drain.callers]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STRAGGLERS):
                for ping in pings:
                    await ping
        if pings:
            await pings[0]
        self._refusing = self._stopping = True
        post(self.loop, self._drain, drain.cancel)

    def _resume(self, _: None = None) -> None:
        if self.lockstep is not None and self.lockstep.is_on:
            self.lockstep.advance()
        self._queue_arrived()

    def _queue_arrived(self, _: None = None) -> None:
        arrived, runner = self._arrived, self.runner
        while arrived:
            job = arrived.popleft()
            call = job.call
            if call.loans and self._linger(job):
                return
            is_next = runner.is_free and not self._lanes and self._runs_at_once
            is_bare = type(call.arguments) is bytes and not call.loans
            is_here = is_bare or (is_next and (job.is_ready() or job.copy_now(self._objects)))
            if job.ticket is not None and self.lockstep is not None:
                must_wait = not self._is_open or self._slots or job.lane in self._lanes
                if must_wait or not (is_here or job.is_ready()):
                    self._add_to_lane(job)
                    continue
                if arrived and self.lockstep.may_decide_ahead:
                    self.lockstep.decide_ahead(self._quick_run(job))
                if not self.lockstep.has_turn(job):
                    if arrived and not self._must_all_wait(job):
                        self._add_to_lane(job)
                        continue
                    arrived.appendleft(job)  # as a lane would need a task
                    self._reader.expect_call()
                    return
            if not (is_next and is_here and runner.run_now(job)):
                self._queue(job)

    def _quick_run(self, first: Job) -> Iterator[Job]:
        """Yield a job and those right behind it, while they are quick and in the same lane."""
        for job in (first, *(self._arrived[n] for n in range(min(len(self._arrived), _RUN - 1)))):
            if job.lane != first.lane or job.withdrawn or not self.runner.is_quick(job):
                return
            yield job

    def _must_all_wait(self, first: Job) -> bool:
        """Return whether every job that has arrived would only queue behind this one."""
        if len(self._arrived) > _MOST_LOOKED_AT:
            return False
        lane, behind = first.lane, self._arrived.copy()
        for job in reversed(behind):
            if job.id == self._waits_up_to:
                break
            if job.lane != lane or job.call.urgent or job.withdrawn:
                return False
        self._waits_up_to = behind[-1].id
        return True

    def _linger(self, job: Job) -> bool:
        """Leave the newest job where it was until its lent values come, as a lane needs a task."""
        awaited = job.call.awaited
        if self._arrived or job.cancelled or job.packed is None or len(awaited) > _FEW:
            return False
        slots = [job.packed.refs[index]._slot for _, index in awaited]
        missing = [slot for slot in slots if not slot.done]
        if not missing or type(job.call.arguments) is not bytes:  # or else not all of them are lent
            return False
        is_quick = self._objects.reader.is_quick
        for slot in slots if len(missing) < len(slots) else ():
            if slot.done and not slot.plain and (job.is_overdue or not is_quick(slot)):
                return False  # it has failed, or has tensors that should start to move
        self._arrived.appendleft(job)
        for slot in missing:
            slot.subscribe(self._on_lent_value)
        self._reader.expect_call()
        return True

    def _on_lent_value(self) -> None:
        if not self._taking:  # or else the loop is about to look anyway
            post(self.loop, self._queue_arrived, None)

    def _queue(self, job: Job) -> None:
        caller, call = job.lane, job.call
        if call.target is Target.INIT:
            self.init.set_result(job)
        elif caller in self._lanes and not call.urgent:
            self._lanes[caller][job] = None
        elif job.is_ready() and (self._slots is None or call.urgent) and self._is_open:
            self.runner.start(job)
        elif call.urgent:
            self._spawn(self._prepare_and_start(job))
        else:
            self._add_to_lane(job)

    def _add_to_lane(self, job: Job) -> None:
        if (caller := job.lane) not in self._lanes:
            self._lanes[caller] = OrderedDict()
            self._spawn(self._work_off(caller))
        self._lanes[caller][job] = None

    async def _work_off(self, caller: str) -> None:
        lane = self._lanes[caller]
        await self._opened.wait()
        while lane:
            job, _ = lane.popitem(last=False)
            if job.call.unfinished and not self.runner.serial and self.runner.is_async(job):
                self._spawn(self._prepare_and_start(job))  # later calls may overtake it
            else:
                await self._prepare_and_start(job)
        del self._lanes[caller]

    async def _prepare_and_start(self, job: Job) -> None:
        task = job.task = asyncio.current_task()
        try:
            if not job.cancelled:
                await self._prepare(job)
        except asyncio.CancelledError:
            if not job.cancelled or self.runner.abandoned or task is None:
                raise
            task.uncancel()  # it was meant for this job, and the lane goes on
        finally:
            job.task = None
        if job.cancelled:
            self._count_finished(job)
        else:
            self.runner.start(job)

    async def _prepare(self, job: Job) -> None:
        await self._opened.wait()
        if self._slots is not None and not job.call.urgent:
            # No slot is taken while a ref is unfinished, and no tensor is read without a slot.
            await job.await_refs(self._objects)
            if self.lockstep is not None and job.ticket and not job.has_failed_argument():
                await self.lockstep.await_place(job)
                if job.cancelled:
                    return
            job.has_slot = await self._slots.acquire()
        if self.runner.has_threads and not self.runner.is_async(job):
            await job.await_refs(self._objects)  # its thread will read them
            if self.lockstep is not None and job.ticket and self.lockstep.is_on:
                await self.runner.read_early(job)  # as a failure must come before the vote
        else:
            await job.read_arguments(self._objects)
        if self.lockstep is not None and job.ticket and not job.has_failed_argument():
            await self.lockstep.await_turn(job)

    def _cancel(self, job: Job) -> None:
        lane, self._waits_up_to = self._lanes.get(job.lane), None
        if job.id not in self._jobs:
            assert job.withdrawn is not None
            job.withdrawn.offer(None)
            return
        if job.ticket is not None and self.lockstep is not None and self.lockstep.withdraw(job):
            return
        job.cancelled = job.withdrawn
        if job.task is not None:
            job.task.cancel()
        elif lane is not None and job in lane:
            del lane[job]
            self._count_finished(job)
        else:
            self._queue_arrived()

    def _count_finished(self, job: Job) -> None:
        del self._jobs[job.id], self._unanswered[job.id]
        if self.runner.timeouts is not None:
            self.runner.timeouts.end(job)
        if self._task_runner is not None:
            self._task_runner.forget(job)
        self.ended += 1
        self._nbytes -= job.nbytes
        job.task = job.credit = job.packed = job.reads = job.copied = None
        if job.has_slot and self._slots is not None:
            self._slots.release()
        if job.call.loans:
            self._objects.forwarder.give_back(job.link, job.call)
        if job.began:
            timeline.add("run", job.call.name, job.began, job.id)
        if job.cancelled:
            job.spent = None
            self._objects.forwarder.forward(job.id, None)
            job.cancelled.settle(None)
        if self.lockstep is not None:
            self.lockstep.finish(job)
        if self._draining and not self._jobs:
            self.drained.set()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _drain(self, cancel: bool) -> None:
        self._draining = True
        if cancel and not self._opened.is_set() and self.main_task is not None:
            self.main_task.cancel()
        elif cancel:
            self._spawn(self._cancel_calls(list(self._tasks)))
        elif not self._jobs:
            self.drained.set()

    async def _cancel_calls(self, tasks: list[asyncio.Task[None]]) -> None:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self.drained.set()
