"""Has a rank run its group's calls in the leader's order. The rules are in turns.py.

A group can go into lockstep in the middle of its life, and its ranks must agree on the calls that
this affects. Each rank notes the last ticket of each caller's that it has dealt with by itself.
The driver has them all hold their calls, and tells them the highest of those. Later calls are
*ordered*, and the others are *freed*, to run as any actor's do.
"""

import asyncio
import os
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from time import monotonic
from typing import Any

from actorlite._calls.group_calls import MOST_UNVOTED
from actorlite._calls.process import Process
from actorlite._core.future import Future, post
from actorlite._core.lock import state_lock
from actorlite._errors import CallCancelledError
from actorlite._rpc import messages
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Action, Boot, Failure, Propose, Refused, Ticket, Turn, Vote
from actorlite._worker.batching import RunBatch, ordered_call
from actorlite._worker.job import Job
from actorlite._worker.ordered_sender import OrderedSender
from actorlite._worker.turns import SKIP, START, Key, Order, Sequencer, TurnQueue

Ranks = tuple[int, ...]


def _has_process_group() -> bool:
    check = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
    return check is not None and check()


def _wake_lane(job: Job) -> None:
    if job.turn is not None and not job.turn.done():
        job.turn.set_result(None)


class Lockstep:
    """Orders one rank's calls, on the actor's loop.

    The `_on_` handlers run on whichever thread has read the message, so the leader gives other
    ranks their turns even while it is busy. `state_lock` guards its sequencer.
    """

    def __init__(
        self,
        process: Process,
        boot: Boot,
        resume: Callable[[None], None],
        cancel: Callable[[Job], None],
        is_taking: Callable[[], bool],
    ) -> None:
        """`resume` calls `advance`, and then `has_turn` again. `cancel` calls `withdraw`.

        `is_taking` says that the loop is acting on a message, and will then call `resume` itself.
        """
        rank = boot.assignment.rank
        assert rank is not None
        self.is_on = False  # no further call is freed before `_begun`
        self._due_since = 0.0  # when the call came that has made its process group
        self._links = links = process.links
        self._objects = process.objects
        self._loop = asyncio.get_running_loop()
        self._reader = links.waiter.reader_of(self._loop)
        self._resume, self._cancel, self._is_taking = resume, cancel, is_taking
        self._name, self._ahead = boot.assignment.name, boot.stream_ahead
        self._rank, self._is_wanted = rank.rank, bool(rank.lockstep)
        # Any rank may have to make a call wait, or refuse it, and so must be asked.
        self._has_limits = boot.max_concurrency is not None or boot.max_pending < MOST_UNVOTED
        self._seen: dict[str, int] = {}  # the last ticket to come from each caller
        self._freed: dict[str, int] = {}  # and to be freed here; from `_begun` on, on any rank
        self._refused: dict[str, int] = {}  # and to be refused here, by any thread
        self._begun = asyncio.Event()
        self._deferred: list[Callable[[], object]] = []  # until then
        self._peers: list[Link] = []  # to every rank in the leader, and elsewhere only to that
        self._sequencer = Sequencer(rank.size)
        self._inbox = deque[Turn]()
        self._queue = TurnQueue(rank.rank)
        self._ready: dict[Key, Job] = {}
        self._started: dict[Key, Job] = {}
        self._senders: dict[Key, OrderedSender] = {}
        self._batches: dict[Key, deque[RunBatch]] = {}
        self._batch_counts = Counter[Key]()
        self._proposed: dict[tuple[Action, Key], Propose] = {}  # and not yet taken
        self._is_due = False  # `advance` is about to be called
        links.handlers.update({Turn: self._on_turn, Vote: self._on_vote})
        links.handlers.update({Propose: self._on_propose, messages.Abandon: self._on_abandon})
        links.handlers[messages.HoldCalls] = self._on_hold
        links.handlers[messages.BeginLockstep] = self._on_begin
        links.on_lost.append(self._on_lost)

    # Going into lockstep

    def look(self, after: Job | None = None) -> Future[Any] | None:
        """Ask the driver for lockstep if it is now due, and return that request."""
        if self.is_on or not (self._is_wanted or _has_process_group()):
            return None
        self.is_on, links = True, self._links
        self._due_since = monotonic() if after is None else after.arrived
        return links.to(links.driver).ask(messages.WantLockstep(links.next_id()))

    def _on_hold(self, link: Link, hold: messages.HoldCalls) -> None:
        self.is_on = True  # first: whoever frees a call notes it, and then looks at this
        unordered = Counter(self._freed.copy()) | Counter(self._refused.copy())
        link.send(messages.Held(hold.id, dict(unordered), monotonic() - self._due_since))

    def _on_begin(self, link: Link, begin: messages.BeginLockstep) -> None:
        with state_lock:
            self._peers = list(map(self._links.to, begin.peers[:1] if self._rank else begin.peers))
        for each in list(self._links.by_peer.values()):
            if each.lost:
                self._on_lost(each.peer)
        link.send(messages.Ok(begin.id))
        post(self._loop, self._begin, begin.unordered)

    def _begin(self, unordered: dict[str, int]) -> None:
        self._freed = unordered
        self._begun.set()
        while self._deferred:
            self._deferred.pop(0)()
        self._resume(None)

    def _is_free(self, caller: str, ticket: Ticket) -> bool | None:
        """Return whether a call is to run with no order, or None if that is not known yet."""
        if self._begun.is_set():
            return ticket.number <= self._freed.get(caller, 0) or self._queue.is_released
        if self.is_on or self.look():
            return None
        if ticket.number > self._freed.get(caller, 0):
            self._freed[caller] = ticket.number
        return None if self.is_on else True

    def needs_no_order(self, job: Job) -> bool:
        """Return whether it is known by now that a job is no business of the other ranks."""
        if job.ticket is None:
            return True
        key = job.link.peer, job.ticket.number
        is_new = key not in self._ready and key not in self._started
        return is_new and bool(self._is_free(key[0], job.ticket))

    def _free(self, job: Job) -> None:
        job.ticket = None  # first: whoever cancels it marks it, and then looks at this
        if job.is_unread:
            self._stop(job, self._why("its stream was dropped"))
        elif job.withdrawn is not None:
            job.cancelled = job.withdrawn

    # A call's life

    def admit(self, caller: str, ticket: Ticket, is_welcome: bool) -> bool:
        """Note a call on the thread that has read it, and return whether it is to be taken."""
        self._seen[caller] = ticket.number
        ticket.needs_all_votes |= self._has_limits
        if not is_welcome:
            self._refused[caller] = ticket.number
        return is_welcome or (self.is_on and not self._queue.votes_on(ticket))

    def refuse(self, caller: str, ticket: Ticket, why: Failure) -> None:
        """Have the other ranks skip a call that this one does not have. Any thread may call it."""
        post(self._loop, partial(self._decline, caller, ticket), why)

    def _on_abandon(self, link: Link, abandon: messages.Abandon) -> None:
        ticket = abandon.ticket
        if ticket.number > self._seen.get(link.peer, 0):
            self.admit(link.peer, ticket, False)
            self.refuse(link.peer, ticket, self._why("its caller could not send it to every rank"))

    def _decline(self, caller: str, ticket: Ticket, why: Failure) -> None:
        if (is_free := self._is_free(caller, ticket)) is None:
            self._deferred.append(partial(self._decline, caller, ticket, why))
        elif not is_free:
            vote = self._queue.decline(caller, ticket, why)
            if self._queue.votes_on(ticket):
                self._cast(vote)
            self._advance_soon()

    def has_turn(self, job: Job) -> bool:
        """Return whether a job may start. It must be ready, and the first of its caller's."""
        if job.ticket is None or job.cancelled:
            return True
        key = job.link.peer, job.ticket.number
        if key not in self._ready and key not in self._started:
            if (is_free := self._is_free(key[0], job.ticket)) is None:
                return False
            if is_free:
                self._free(job)
                return True
            if job.withdrawn is not None and self._queue.votes_on(job.ticket):
                job.cancelled = job.withdrawn
                return True
            self._ready[key] = job
            self._queue.ready(key[0], job.ticket)
        self.advance()
        return key not in self._ready

    @property
    def may_decide_ahead(self) -> bool:
        return not (self._rank or self._inbox) and self._begun.is_set() and self._queue.is_idle

    def decide_ahead(self, jobs: Iterable[Job]) -> None:
        """Start as many of one caller's next calls as need no other vote, in one write."""
        with state_lock:
            self._decide_ahead(jobs)

    def _decide_ahead(self, jobs: Iterable[Job]) -> None:
        orders = []
        for job in jobs:
            caller, ticket = job.link.peer, job.ticket
            if not ticket or ticket.needs_all_votes or self._is_free(caller, ticket):
                break
            self._ready[caller, ticket.number] = job
            orders += self._sequencer.vote(self._queue.ready_ahead(caller, ticket))
        for rank, peer in enumerate(self._peers):
            turns = [turn for ranks, turn in orders if rank in ranks]
            if rank:
                peer.send_buffer.send_together(turns)
            else:
                self._inbox.extend(turns)

    async def await_turn(self, job: Job) -> None:
        while not self._has_turn_in_lane(job):
            if not self._begun.is_set():
                await self._begun.wait()
                continue
            self._reader.expect_call()
            job.turn = self._loop.create_future()
            await job.turn

    def _has_turn_in_lane(self, job: Job) -> bool:
        waiting, has_turn = len(self._ready), self.has_turn(job)
        if waiting:
            self._advance_soon()  # a job that waits outside the lanes may have got its verdict
        return has_turn

    async def await_place(self, job: Job) -> None:
        """Wait until a job may queue for a concurrency slot, which it must then do at once.

        Ranks that gave their last slots to different calls would wait for each other. So they vote
        twice: once to take slots in one order, and once they have them, to start.
        """
        await self.await_turn(job)
        if job.ticket and self._started.pop(key := (job.link.peer, job.ticket.number), None):
            job.has_verdict, job.cancelled = False, job.withdrawn
            self._end_turn(key)

    def withdraw(self, job: Job) -> bool:
        """Act on a job's cancellation, or return False if it can simply be dropped."""
        assert job.ticket is not None
        if job.cancelled:  # the leader has had it skipped or cancelled already
            return True
        key = job.link.peer, job.ticket.number
        if key in self._started:
            why = Failure.of(job.timed_out) if job.timed_out else None
            self._propose(job.ticket.ranks, Turn(Action.CANCEL, key, failure=why))
        elif key in self._ready:
            if vote := self._queue.withdraw(key, self._why("it was cancelled")):
                self._cast(vote)
        elif (is_free := self._is_free(key[0], job.ticket)) is None:
            self._deferred.append(partial(self._cancel, job))
        elif is_free or self._queue.votes_on(job.ticket):
            return False
        self._advance_soon()
        return True

    def finish(self, job: Job) -> None:
        """Note that a job has ended. One that never had a verdict is skipped by the other ranks."""
        if job.withdrawn is not None:
            job.withdrawn.offer(None)
        if (ticket := job.ticket) is None:
            self.look(job)
            return
        key = job.link.peer, ticket.number
        if not job.has_verdict:
            why = "it was cancelled" if job.cancelled else "it could not get its arguments"
            self._loop.call_soon(self._decline, key[0], ticket, self._why(why))
        elif self._started.pop(key, None) is not None:
            self._proposed.pop((Action.CANCEL, key), None)
            if self._senders.pop(key, None) is not None:
                self._proposed.pop((Action.STEP, key), None)
                with state_lock:
                    self._sequencer.close_stream(key)
            self._end_turn(key)

    def begin_task(self, job: Job) -> None:
        """Note, inside its task, that a job has begun. Its turn lasts until it first waits."""
        assert job.ticket is not None
        if (job.link.peer, job.ticket.number) in self._started:
            ordered_call.set((self, job.ticket.ranks))
            self._end_turn_soon()

    def sender_for(self, job: Job, where: str) -> OrderedSender:
        ticket = job.ticket
        assert ticket is not None
        key = job.link.peer, ticket.number

        def propose(steps: int) -> None:
            self._propose(ticket.ranks, Turn(Action.STEP, key, steps))

        with state_lock:
            self._sequencer.open_stream(key)
        sender = self._senders[key] = OrderedSender(
            self._objects, job, where, self._ahead, propose, partial(self._end_turn, key)
        )
        return sender

    def offer_batch(self, name: str, run: RunBatch) -> None:
        """Have a batched method's waiting calls run in one of the next turns for its name."""
        self._batches.setdefault((name, 0), deque()).append(run)

    def propose_batch(self, name: str, ranks: Ranks) -> None:
        self._propose(ranks, Turn(Action.BATCH, (name, 0), self._batch_counts[name, 0] + 1))

    # Taking turns

    def advance(self) -> None:
        """Vote, and begin the turns that can begin."""
        queue, inbox = self._queue, self._inbox
        self._is_due = False
        while self._begun.is_set():
            while inbox:
                queue.receive(inbox.popleft())
            if (vote := queue.next_vote()) is not None:
                self._cast(vote)
            elif (turn := queue.next_turn()) is not None:
                self._take_turn(turn)
            else:
                if queue.current is None and queue.has_work:
                    self._check_awaited()
                return

    def _take_turn(self, turn: Turn) -> None:
        action, key = turn.action, turn.key
        if action is START or action is SKIP:
            self._give_verdict(self._ready.pop(key), turn)
        elif action is Action.RELEASE:
            self._release()
        else:
            proposed = self._proposed.get((action, key))
            if proposed is not None and proposed.turn.count <= turn.count:
                del self._proposed[action, key]
            if not self._begin_proposed(turn):
                self._queue.end_turn()

    def _give_verdict(self, job: Job, turn: Turn) -> None:
        job.has_verdict = True
        if turn.failure is not None:
            self._stop(job, turn.failure)
        else:
            self._started[turn.key] = job
            if job.withdrawn is not None:
                self.withdraw(job)
        _wake_lane(job)

    def _begin_proposed(self, turn: Turn) -> bool:
        """Begin a turn that a rank has asked for, or return False if there is nothing to do."""
        action, key, count = turn.action, turn.key, turn.count
        sender = self._senders.get(key)
        if action is Action.BATCH:
            if count <= self._batch_counts[key]:
                return False
            self._batch_counts[key] = count
            if is_offered := bool(self._batches.get(key)):
                end = partial(self._end_this_turn, self._queue.current)
                self._loop.call_soon(self._batches[key].popleft(), end)  # outside any task
            return is_offered
        if action is Action.STEP:
            if sender is None or not sender.allow(count):
                return False
        elif (job := self._started.get(key)) is None or job.cancelled or job.task is None:
            return False
        else:
            self._stop(job, turn.failure or self._why("another rank's was closed", "cancelled"))
            job.task.cancel()
        if sender is None or not sender.is_plain:
            self._end_turn_soon()
        return True

    def _release(self) -> None:
        self._queue.end_turn()
        while self._ready:
            job = self._ready.pop(next(iter(self._ready)))
            self._free(job)
            _wake_lane(job)
        self._inbox.extend(proposal.turn for proposal in self._proposed.values())

    def _stop(self, job: Job, why: Failure) -> None:
        if job.withdrawn is None:
            job.link.send(Refused(job.call.id, why))
        job.cancelled = job.withdrawn or Future()

    def _end_turn(self, key: Key) -> None:
        if self._queue.current is not None and self._queue.current.key == key:
            self._end_this_turn(self._queue.current)

    def _end_turn_soon(self) -> None:
        """End the present turn once the tasks that are due have each run until they wait."""
        self._loop.call_soon(self._end_this_turn, self._queue.current)

    def _end_this_turn(self, turn: Turn | None) -> None:
        if turn is not None and turn is self._queue.current:
            self._queue.end_turn()
            if self._queue.has_work or self._inbox:
                self._advance_soon()

    def _advance_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._resume, None)

    def _why(self, reason: str, verb: str = "run on no rank") -> Failure:
        text = f"A call to a group in lockstep was {verb}, as {reason} ({self._name})."
        return Failure.of(CallCancelledError(text))

    # Talking to the leader

    def _cast(self, vote: Vote) -> None:
        if self._rank:
            self._peers[0].send(vote, 0)
        else:
            self._count(vote)

    def _propose(self, ranks: Ranks, turn: Turn) -> None:
        if (turn.action, turn.key) in self._proposed:
            return
        proposal = self._proposed[turn.action, turn.key] = Propose(ranks, turn)
        if self._queue.is_released:
            self._inbox.append(turn)
        elif self._rank:
            self._peers[0].send(proposal, 0)
        else:
            with state_lock:
                self._send(self._sequencer.propose(ranks, turn))
        if self._inbox:
            self._advance_soon()
        else:
            self._reader.expect_call()

    def _count(self, vote: Vote) -> None:
        with state_lock:
            self._links.to(vote.caller)  # so that we hear if it ends
            self._send(self._sequencer.vote(vote))

    def _send(self, orders: list[Order]) -> None:
        for ranks, turn in orders:
            for rank in ranks:
                if rank:
                    self._peers[rank].send(turn, 0)  # now, as we may be about to block
                else:
                    self._inbox.append(turn)

    def _on_turn(self, link: Link, turn: Turn) -> None:
        if turn.action is Action.DISOWN:
            self._links.to(turn.key[0])  # if we have never heard from it, we now lose it too
        self._inbox.append(turn)
        self._wake()

    def _on_vote(self, link: Link, vote: Vote) -> None:
        self._count(vote)
        self._wake()

    def _on_propose(self, link: Link, proposal: Propose) -> None:
        ranks, turn = proposal.ranks, proposal.turn
        with state_lock:
            if turn.action is Action.DISOWN:
                self._send(self._sequencer.lose_caller(ranks[0], *turn.key))
            else:
                self._send(self._sequencer.propose(ranks, turn))
        self._wake()

    def _wake(self) -> None:
        with state_lock:  # which the loop holds while it takes messages
            is_seen = self._is_taking()
        if self._inbox and not is_seen:
            post(self._loop, self._resume, None)

    def _on_lost(self, peer: str) -> None:
        peers, last = [link.peer for link in self._peers], self._seen.get(peer, 0)
        with state_lock:
            if self._rank and peer in peers:
                self._inbox.append(Turn(Action.RELEASE, (peer, 0)))
            elif self._rank and peers:
                self._peers[0].send(Propose((self._rank,), Turn(Action.DISOWN, (peer, last))))
            elif peers:
                self._send(self._sequencer.lose_caller(0, peer, last))
                if peer in peers:
                    self._send(self._sequencer.lose_rank(peers.index(peer)))
        post(self._loop, self._resume, None)

    def _check_awaited(self) -> None:
        """End this process if the other ranks are running a call that can never reach it."""
        if (key := self._queue.awaited) is None:
            return
        if self._links.to(key[0]).lost and key[1] > self._seen.get(key[0], 0):
            print(
                f"{self._name} is ending: its group is in lockstep, and the other ranks have "
                "started a call whose caller was lost before that call had reached this rank.",
                file=sys.stderr,
                flush=True,
            )
            os._exit(1)
