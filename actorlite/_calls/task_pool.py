"""Runs one process's tasks that have the same options, on workers that it leases from the driver.

1. A task waits here until its arguments have finished, and then until a worker is free.
2. A worker gets one task at a time. Only while a plain function keeps finishing within a
   millisecond are more of its tasks sent ahead, and those are taken back if the worker stalls.
3. While tasks wait, further leases are asked for. A lease is given back when it has been idle for a
   moment, or between two tasks if another process is waiting for CPUs.
4. When a worker dies, its node agent says which task it had begun. Those behind that one are sent
   again, and do not count as retries.
"""

import asyncio
import ctypes
import itertools
import os
import sys
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from time import monotonic
from typing import Any

import msgspec

from actorlite._calls import routing, submit
from actorlite._calls.placement_group import undo
from actorlite._calls.process import Process
from actorlite._calls.streams import Stream, StreamBuffer
from actorlite._calls.submit import Arguments
from actorlite._calls.task_functions import Function
from actorlite._cluster import exit_report
from actorlite._core.future import Future, has_failed, rely_on_io_thread, settled, until
from actorlite._core.lock import state_lock
from actorlite._errors import ActorDiedError, CallTimeoutError
from actorlite._refs.ref import Ref, ResultSlot
from actorlite._rpc.dispatch import SHUT_DOWN
from actorlite._rpc.link import Link, Request
from actorlite._rpc.messages import Cause, Forget, LeaseWorker, TakeBack, WantWorker

IDLE_SECONDS = 1.0
_SHORTEST_LEASE = 0.1  # seconds, for which a busy worker is kept though others are waiting
_QUICK, _LONGEST_RUN = 0.001, 256  # seconds a task, and how many such tasks a worker may have
_STALL_SECONDS = 0.02
_MOST_FALSE_STARTS = 3  # workers that die as they start, or with a task next in line
_MOST_FUNCTIONS = 256  # that a worker keeps for us

# `os.getcwd` lets go of the GIL, so the I/O thread would send tasks one by one as they come.
_getcwd = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t)(
    ("getcwd", ctypes.pythonapi)
)
_PATH = ctypes.create_string_buffer(4096)


class Task(ResultSlot):
    """Is a task's slot, and carries it from one attempt to the next."""

    pool: "TaskPool"
    function: Function
    arguments: Arguments | bytes | None  # until it cannot be sent again
    number: int  # of its present attempt's call
    retries: int
    false_starts = 0
    worker: "_Worker | None" = None
    may_start: Callable[[], bool] | None = None  # is asked before its first attempt

    def notify(self) -> None:
        """This runs on whichever thread has read the answer, and perhaps twice."""
        super().notify()
        self.arguments = None
        if (worker := self.worker) is not None and self.stopping is None:
            worker.finish(self)

    def lose(self, cause: Cause) -> None:
        """Leave it to the pool, which sees all of a dead worker's tasks together."""
        if self.worker is not None:
            self.pool.on_death(self.worker, cause)

    def fail(self, error: BaseException) -> None:
        if type(error) is CallTimeoutError and self.may_retry():
            self.pool.retry(self)
        else:
            super().fail(error)

    def recall(self, number: int) -> Future[Any]:
        return self.pool.cancel(self)

    def may_retry(self) -> bool:
        return self.retries > 0


class StreamTask(Task, StreamBuffer):
    def may_retry(self) -> bool:
        return self.retries > 0 and self.link is None  # which its first item sets


class _Worker:
    """Stands for one lease."""

    def __init__(self, pool: "TaskPool", lease: int, link: Link) -> None:
        self.pool, self.lease, self.link = pool, lease, link
        self.tasks: dict[Task, None] = {}  # in the order sent; whichever thread ends one pops it
        self.leased_at = self.fed_at = monotonic()
        self.fed = 0  # how many tasks it had then
        self.function: Function | None = None  # of those
        self.window = 1
        self.is_wanted = False  # by another process
        self.is_recalling = False  # the tasks that it has not begun
        self.is_patient = False  # its timer is a long one, as no task is queued in it
        self.timer: asyncio.TimerHandle | None = None

    def finish(self, task: Task) -> None:
        self.tasks.pop(task, None)
        if len(self.tasks) <= self.window // 4:
            self.pool.wake()


class TaskPool:
    """Belongs to the I/O thread. Other threads only `submit`, `cancel` and `wake`."""

    def __init__(self, pools: "TaskPools", request: LeaseWorker, most_workers: float) -> None:
        self._pools, self._process, self._links = pools, pools.process, pools.process.links
        self._request = request
        self._most_workers = most_workers
        self._queue = deque[Task]()
        self._workers: dict[int, _Worker] = {}  # by lease
        self._asked: dict[int, Request[Any]] = {}  # for leases
        self._is_due = False  # a dispatch is on its way
        self._failed_starts = 0  # in a row

    def submit(
        self,
        function: Function,
        arguments: Arguments | bytes,
        retries: int,
        ahead: int,
        may_start: Callable[[], bool] | None = None,
    ) -> Any:
        """Return a Ref, or a Stream for a generator."""
        signature, objects = function.signature, self._process.objects
        task = StreamTask(signature.label, ahead) if signature.streams else Task(signature.label)
        task.pool, task.function, task.arguments = self, function, arguments
        task.number, task.retries, task.may_start = self._links.next_id(), retries, may_start
        ref: Ref[Any] = Ref(objects.reader, (self._links.me, task.number), task)
        outcome = Stream[Any](objects, ref) if signature.streams else ref
        if isinstance(arguments, bytes) or not (slots := arguments.unfinished(objects)):
            self._enqueue(task)
        else:
            until(slots, has_failed).subscribe(partial(self._enqueue, task))
            rely_on_io_thread()
        return outcome

    def cancel(self, task: Task) -> Future[Any]:
        with state_lock:
            if (worker := task.worker) is None:
                if not task.done:
                    task.cancel(settled(None))
                    self.wake()  # a worker may have been asked for on its account
                return settled(None)
            task.retries, ended = 0, worker.link.cancel(task.number)
        if task.stopping is not None:
            ended.subscribe(partial(worker.finish, task))
        return ended

    def wake(self) -> None:
        if not self._is_due:
            try:
                self._is_due = True
                self._process.io.call(self._dispatch)
            except BaseException:
                self._process.io.call(self._dispatch)
                raise

    def retry(self, task: Task) -> None:
        task.retries -= 1
        self._requeue([task])

    def on_death(self, worker: _Worker, cause: Cause) -> None:
        with state_lock:
            self._bury(worker, cause)

    def on_wanted(self, lease: int) -> None:
        if (worker := self._workers.get(lease)) is not None:
            worker.is_wanted = True
            self._dispatch()

    def fail_waiting(self, error: BaseException) -> None:
        with state_lock:
            self._fail_queue(error)

    def _fail_queue(self, error: BaseException) -> None:
        while self._queue:  # other threads may be adding to it
            if not (task := self._queue.popleft()).done:
                task.fail(error)

    def _bury(self, worker: _Worker, cause: Cause) -> None:
        self._give_back(worker)
        tasks = [task for task in worker.tasks if not task.done]
        worker.tasks.clear()
        ids = [(self._links.me, task.number) for task in tasks]
        if cause.shutdown or cause.last_begun is None:
            begun = len(tasks)  # for all that we know
        else:
            begun = ids.index(cause.last_begun) + 1 if cause.last_begun in ids else 0
        if tasks and not begun:
            tasks[0].false_starts += 1
            begun = tasks[0].false_starts >= _MOST_FALSE_STARTS
        again = [task for task in tasks[:begun] if task.may_retry() and not cause.shutdown]
        for task in again:
            task.retries -= 1
        self._requeue(again + tasks[begun:])
        for task in tasks[:begun]:
            if task not in again:
                ResultSlot.lose(task, cause)

    def _enqueue(self, task: Task) -> None:
        if refusal := routing.check_room(len(self._queue), 0):
            task.fail(refusal)
            return
        self._queue.append(task)
        self.wake()
        if self._process.io.closed:
            self.fail_waiting(_shut_down())

    def _requeue(self, tasks: list[Task]) -> None:
        with state_lock:
            for task in reversed(tasks):
                if (worker := task.worker) is not None:
                    worker.tasks.pop(task, None)
                    worker.link.requests.pop(task.number, None)
                task.worker, task.number = None, self._links.next_id()
                self._queue.appendleft(task)
        self.wake()

    def _dispatch(self) -> None:
        self._is_due = False
        with state_lock:
            self._feed_all()
        self._ask_for_workers()
        self._pools.note(self, is_busy=bool(self._queue or self._workers or self._asked))

    def _feed_all(self) -> None:
        while self._queue and self._queue[0].done:
            self._queue.popleft()
        now = monotonic()
        for worker in sorted(self._workers.values(), key=lambda each: len(each.tasks)):
            is_due = worker.is_wanted and now > worker.leased_at + _SHORTEST_LEASE
            if not (is_due or worker.link.closing or worker.is_recalling):
                self._feed(worker, now)
            if not worker.tasks and (worker.is_wanted or worker.link.closing):
                self._give_back(worker)
            elif worker.timer is None or (worker.is_patient and worker.window > 1):
                self._watch(worker)

    def _feed(self, worker: _Worker, now: float) -> None:
        queue, tasks, link = self._queue, worker.tasks, worker.link
        if not queue or len(tasks) > worker.window // 4:
            return
        is_quick = now - worker.fed_at < _QUICK * (worker.fed - len(tasks))
        worker.window = min(4 * worker.window, _LONGEST_RUN) if is_quick else 1
        share = -(-len(queue) // len(self._workers))  # so that the other workers have work too
        room, earlier = min(worker.window - len(tasks), share), worker.function
        while queue and room > 0:
            task = queue[0]
            is_alike = task.function is earlier and _can_queue(task)
            if tasks and not (is_alike or task.done):
                break
            queue.popleft()
            may_start, task.may_start = task.may_start, None
            if may_start is not None and not may_start():
                task.cancel(settled(None))
            if not task.done:
                self._send(worker, task)
                room = room - 1 if is_alike else 0
                worker.window = worker.window if is_alike else 1
        worker.fed_at, worker.fed = now, len(tasks)
        link.send_buffer.flush()

    def _send(self, worker: _Worker, task: Task) -> None:
        function, link = task.function, worker.link
        if function is not worker.function:
            self._pools.define(link, function)
            worker.function = function
        assert task.arguments is not None
        task.worker, worker.tasks[task] = worker, None
        objects, signature = self._process.objects, function.signature
        submit.transmit(objects, task.number, task, signature, task.arguments, None, link)
        task.carrier = None  # so its ref is never lent, as this attempt may not be the last

    def _watch(self, worker: _Worker) -> None:
        if worker.timer is not None:
            worker.timer.cancel()
        worker.is_patient = worker.window == 1 and len(worker.tasks) <= 1
        seconds = IDLE_SECONDS / 4 if worker.is_patient else _STALL_SECONDS
        first = next(iter(worker.tasks.copy()), None)
        worker.timer = self._process.io.loop.call_later(seconds, self._look_at, worker, first)

    def _look_at(self, worker: _Worker, was_first: Task | None) -> None:
        """Take back the tasks behind one that is slow, or give back a worker that is idle."""
        worker.timer = None
        if was_first in worker.tasks and len(worker.tasks) > 1 and not worker.is_recalling:
            worker.is_recalling = True
            answer = worker.link.ask(TakeBack(self._links.next_id()))
            answer.subscribe(partial(self._on_taken_back, worker, answer))
        is_idle = was_first is None and not (worker.tasks or self._queue)
        if is_idle and monotonic() > worker.fed_at + IDLE_SECONDS:
            self._give_back(worker)
        if was_first is None or was_first in worker.tasks:
            worker.window = 1
        self._dispatch()

    def _on_taken_back(self, worker: _Worker, answer: Request[Any]) -> None:
        worker.is_recalling, worker.window = False, 1
        numbers = set() if answer.error else set(answer.value.calls)
        self._requeue([t for t in worker.tasks.copy() if t.number in numbers and not t.done])

    def _ask_for_workers(self) -> None:
        count = len(self._workers)
        wanted = min(len(self._queue), count + 2, self._most_workers - count)
        driver = self._links.to(self._links.driver)
        for lease in list(self._asked) if not wanted else ():
            del self._asked[lease]
            undo((self._links.me, lease))
        while len(self._asked) < wanted and self._queue:
            request = msgspec.structs.replace(self._request, id=self._links.next_id())
            request.pool, request.is_first = id(self), not (count or self._asked)
            answer = self._asked[request.id] = driver.ask(request)
            answer.subscribe(partial(self._on_leased, request.id, answer))

    def _on_leased(self, lease: int, answer: Request[Any]) -> None:
        if self._asked.pop(lease, None) is None:
            return
        self._failed_starts = self._failed_starts + 1 if answer.error else 0
        if answer.error is None:
            self._workers[lease] = _Worker(self, lease, self._links.to(answer.value.peers[0]))
            self._dispatch()
        elif str(answer.error).endswith(f"{exit_report.SHUT_DOWN}."):
            self.fail_waiting(_shut_down())
        elif isinstance(answer.error, ActorDiedError) and self._failed_starts < _MOST_FALSE_STARTS:
            self.wake()
        elif not self._workers:
            self._failed_starts = 0
            self.fail_waiting(answer.error)
            self.wake()

    def _give_back(self, worker: _Worker) -> None:
        if self._workers.pop(worker.lease, None) is not None:
            undo((self._links.me, worker.lease))
            if worker.timer is not None:
                worker.timer.cancel()


def _can_queue(task: Task) -> bool:
    """Return whether a worker would run it in its turn, with nothing to wait for."""
    is_plain = not (task.function.define.is_async or task.function.signature.streams)
    return is_plain and type(task.arguments) is bytes


def _shut_down() -> ActorDiedError:
    error = ActorDiedError(f"{SHUT_DOWN.event} while this task waited for a worker.")
    error._by_shutdown = True
    return error


class TaskPools:
    """Holds one process's pools, and knows which functions each worker has from it."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.by_key: dict[Hashable, TaskPool] = {}  # threads share it by single operations
        self.busy: set[TaskPool] = set()  # this and the next belong to the I/O thread
        self._defined: dict[str, set[int]] = {}  # by worker
        self._setting: tuple[Any, Any, bytes | None] = None, None, None
        self._epoch = 0
        process.links.handlers[WantWorker] = self._on_wanted
        process.links.on_lost.append(self._on_lost)
        process.io.before_close.append(self._on_close)

    def epoch(self) -> int:
        """Return a number that changes with what a new worker would take from this process."""
        cwd = _getcwd(_PATH, len(_PATH))
        env = os.environ._data  # type: ignore[attr-defined]  # it compares with no decoding
        if (env, sys.path, cwd) != self._setting:
            self._epoch += 1
            self._setting = env.copy(), sys.path.copy(), cwd
        return self._epoch

    def define(self, link: Link, function: Function) -> None:
        """Make a function the one that a worker runs for our next calls."""
        known, define = self._defined.setdefault(link.peer, set()), function.define
        if define.function in known:
            define = msgspec.structs.replace(define, pickle=b"")
        elif len(known) >= _MOST_FUNCTIONS:
            known.clear()
            link.send(Forget())
        known.add(define.function)
        link.send(define, len(link.requests) + 1)

    def note(self, pool: TaskPool, is_busy: bool) -> None:
        if is_busy:
            self.busy.add(pool)
        elif pool in self.busy:
            self.busy.remove(pool)
            for key in [key for key, each in self.by_key.copy().items() if each is pool]:
                del self.by_key[key]

    def _on_wanted(self, link: Link, want: WantWorker) -> None:
        for pool in list(self.busy):
            pool.on_wanted(want.lease)

    def _on_lost(self, peer: str) -> None:
        self._defined.pop(peer, None)

    def _on_close(self) -> None:
        for pool in itertools.chain(self.busy, self.by_key.copy().values()):
            pool.fail_waiting(_shut_down())


def pools_of(process: Process) -> TaskPools:
    if process.task_pools is None:
        with state_lock:
            process.task_pools = process.task_pools or TaskPools(process)
    pools: TaskPools = process.task_pools
    return pools
