"""Models a transfer's life as a state machine, with events in, instructions out and no I/O.

    NEW -> DESCRIBING -> PREPARING -> LEASING -> PLANNING -> COPYING -> DRAINING -> VERIFYING
     |                       ^                                  |                       |
     |                       +------- when a route fails -------+                    SHARING
     +-> FOLLOWING -> CLONING                                                           |
                                                                                     CLOSED

A transfer skips the states that it does not need. It obeys these rules:

1. It has at most one job on a thread at a time, and that job never waits for a message.
2. A failure or a cancellation takes effect only once that job has ended, and the GPU has run what
   was queued. So nothing is written after the transfer has failed.
3. The producer's memory is released exactly once, and never while a copy may be reading it.
4. A snapshot is delivered as soon as its copies are queued. A live tensor is delivered only once
   they have run, and the producer has said that it did not change meanwhile.
5. The producer stages at most two windows at a time, so it fills one while we copy the other.
6. When every route has failed, the producer is asked whether it is alive. A dying producer makes
   any route fail, and its death is the better explanation.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from actorlite._errors import RouteRefused

_WINDOWS = 2


class State(enum.Enum):
    NEW = enum.auto()
    FOLLOWING = enum.auto()  # another transfer is fetching the same bytes
    CLONING = enum.auto()  # that one's thread is copying them to us
    DESCRIBING = enum.auto()  # the descriptor was too large to travel with the value
    PREPARING = enum.auto()  # the destination is checked, and the routes are chosen
    LEASING = enum.auto()
    PLANNING = enum.auto()
    COPYING = enum.auto()
    DIAGNOSING = enum.auto()
    DRAINING = enum.auto()  # the GPU is still running copies
    VERIFYING = enum.auto()
    SHARING = enum.auto()
    CLOSED = enum.auto()


class Do(enum.Enum):
    # Requests to the producer. Each ends in `answered`, `staged` or `refused`.
    DESCRIBE = enum.auto()
    LEASE = enum.auto()
    STAGE = enum.auto()
    VERIFY = enum.auto()
    PING = enum.auto()
    # Jobs for a thread. Each ends in `prepared`, `planned`, `job_done` or `job_failed`.
    PREPARE = enum.auto()
    PLAN = enum.auto()
    COPY = enum.auto()
    DRAIN = enum.auto()
    SHARE = enum.auto()
    # Things to do at once.
    RECALL_JOB = enum.auto()  # if no thread has begun it, take it back and report `job_failed`
    RELEASE = enum.auto()
    DELIVER = enum.auto()
    FAIL = enum.auto()
    FINISH = enum.auto()


class Instruction(NamedTuple):
    do: Do
    step: int = 0  # which one to stage or copy


class NoRouteLeft(Exception):
    """Every allowed route has been tried, or cannot serve."""


class TransferState:
    """Takes one transfer's events, and returns the instructions that follow from each."""

    def __init__(self) -> None:
        self.state = State.NEW
        self.error: BaseException | None = None
        self.failed_routes: list[RouteRefused] = []
        self.attempt = 0  # an answer to an earlier attempt's request is ignored
        self.delivered = False
        self._busy = False  # it has a job
        self._queued = False  # the GPU may be running its copies
        self._live = False
        self._leads = False
        self._setback: BaseException | None = None  # to act on once the job has ended
        self._staged: Sequence[bool] = ()  # for each step
        self._step = 0
        self._unasked: list[int] = []  # the staged steps, last first
        self._windows: dict[int, bool] = {}  # those asked for and not copied, and whether filled

    def start(self, described: bool, leads: bool = False) -> list[Instruction]:
        """Begin. A transfer that `leads` offers its tensors to its followers before it delivers."""
        if self.state not in (State.NEW, State.FOLLOWING):
            return []
        self._leads = leads
        if described:
            return self._job(State.PREPARING, Do.PREPARE)
        return self._ask(State.DESCRIBING, Do.DESCRIBE)

    def follow(self) -> list[Instruction]:
        """Wait for another transfer's tensors. From CLONING, this says that those did not serve."""
        if self.state is State.CLONING and self._setback is not None:
            return self.job_failed(self._setback)
        if self.state in (State.NEW, State.CLONING):
            self.state, self._busy = State.FOLLOWING, False
        return []

    def offered(self) -> list[Instruction]:
        if self.state is State.FOLLOWING:
            self.state, self._busy = State.CLONING, True
        return []

    def prepared(self, needs_lease: bool, live: bool) -> list[Instruction]:
        self._busy, self._live = False, live
        if self._setback is not None:
            return self._recover()
        if needs_lease:
            return self._ask(State.LEASING, Do.LEASE)
        return self._job(State.PLANNING, Do.PLAN)

    def answered(self, attempt: int) -> list[Instruction]:
        if attempt == self.attempt:
            if self.state is State.DESCRIBING:
                return self._job(State.PREPARING, Do.PREPARE)
            if self.state is State.LEASING:
                return self._job(State.PLANNING, Do.PLAN)
            if self.state is State.VERIFYING:
                self._live = False
                return self._conclude()
            if self.state is State.DIAGNOSING:
                return self._conclude()
        return []

    def planned(self, staged: Sequence[bool]) -> list[Instruction]:
        """Start copying. `staged` says of each step whether the producer has to stage it."""
        self._busy = False
        if self._setback is not None:
            return self._recover()
        self.state, self._staged, self._step, self._windows = State.COPYING, staged, 0, {}
        self._unasked = [step for step, is_staged in enumerate(staged) if is_staged][::-1]
        return self._copy_on()

    def staged(self, attempt: int, step: int) -> list[Instruction]:
        if attempt != self.attempt or self.state is not State.COPYING:
            return []
        self._windows[step] = True
        return [] if self._busy else self._copy_on()

    def job_done(self, queued: bool = False) -> list[Instruction]:
        """Go on after a job. `queued` says that the GPU may still be running copies."""
        self._busy, self._queued = False, queued
        if self._setback is not None:
            return self._recover()
        if self.state is State.COPYING:
            self._windows.pop(self._step, None)
            self._step += 1
            if self._step < len(self._staged):
                return self._copy_on()
        return self._conclude()

    def job_failed(self, error: BaseException, queued: bool = False) -> list[Instruction]:
        self._busy, self._queued = False, queued
        self._note(error)
        return self._recover()

    def refused(self, attempt: int, error: BaseException) -> list[Instruction]:
        """Handle a request's failure: the producer has said no, has died, or has fallen silent."""
        return self.stop(error) if attempt == self.attempt else []

    def stop(self, error: BaseException) -> list[Instruction]:
        """Fail as soon as it is safe to, or try another route if that is what `error` asks for."""
        if self.delivered or self.state is State.CLOSED:
            return []
        self._note(error)
        if not self._busy:
            return self._recover()
        return [] if self.state in (State.DRAINING, State.CLONING) else [Instruction(Do.RECALL_JOB)]

    def _note(self, error: BaseException) -> None:
        if self._setback is None or isinstance(self._setback, RouteRefused):
            self._setback = error

    def _recover(self) -> list[Instruction]:
        setback, self._setback = self._setback, None
        self.attempt += 1
        if isinstance(setback, RouteRefused) and self.error is None:
            self.failed_routes.append(setback)
            return self._job(State.PREPARING, Do.PREPARE)
        if self.error is None or self.state is State.DIAGNOSING:
            self.error = setback
        if isinstance(setback, NoRouteLeft) and self.failed_routes:
            return self._ask(State.DIAGNOSING, Do.PING)
        return self._conclude()

    def _copy_on(self) -> list[Instruction]:
        instructions = []
        while self._unasked and len(self._windows) < _WINDOWS:
            self._windows[self._unasked[-1]] = False
            instructions.append(Instruction(Do.STAGE, self._unasked.pop()))
        if self._windows.get(self._step, True):
            instructions += self._job(State.COPYING, Do.COPY, self._step)
        return instructions

    def _conclude(self) -> list[Instruction]:
        """Take the next of the steps that follow the last copy."""
        sound = self.error is None
        if self._queued:
            early = sound and not self._live and not self._leads
            self.delivered = early
            return [Instruction(Do.DELIVER)] * early + self._job(State.DRAINING, Do.DRAIN)
        if sound and self._live:
            return self._ask(State.VERIFYING, Do.VERIFY)
        if sound and self._leads:
            self._leads = False
            return self._job(State.SHARING, Do.SHARE)
        outcome = [] if self.delivered else [Instruction(Do.DELIVER if sound else Do.FAIL)]
        self.state, self.delivered = State.CLOSED, self.delivered or sound
        return [Instruction(Do.RELEASE), *outcome, Instruction(Do.FINISH)]

    def _job(self, state: State, do: Do, step: int = 0) -> list[Instruction]:
        self.state, self._busy = state, True
        return [Instruction(do, step)]

    def _ask(self, state: State, do: Do) -> list[Instruction]:
        self.state = state
        return [Instruction(do)]
