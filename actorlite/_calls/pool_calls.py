"""Makes a call through a pool, and makes it again if its member dies.

Each sending of it is an *attempt*. A call that may have to wait, be sent again or go to a group has
a slot of its own, which takes the outcome of its last attempt.

A call that waited in its member for a ref would keep a place, and hold up the calls behind it. One
of those may be the next attempt of that very ref's call. So it waits here, wherever that could be.
"""

import operator
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import msgspec

from actorlite._calls import balancer as balancing
from actorlite._calls import submit
from actorlite._calls.balancer import Balancer, Member
from actorlite._calls.group_calls import GroupCall
from actorlite._calls.process import Process
from actorlite._calls.results import NEWS_SECONDS, Gathered
from actorlite._calls.streams import END, Stream, StreamBuffer
from actorlite._calls.submit import Arguments, Signature
from actorlite._core.future import Future, has_failed, rely_on_io_thread, settled, until
from actorlite._core.lock import state_lock
from actorlite._core.operation import Steps
from actorlite._data.objects import Objects
from actorlite._errors import ActorDiedError, CallCancelledError
from actorlite._refs.ref import Packed, Ref, ResultSlot

T_co = TypeVar("T_co", covariant=True)

_AGAIN = object()


class Plan(NamedTuple):
    """Says what to send, to whichever member."""

    signature: Signature  # as one of them has it
    method_of: Callable[[Member], Signature | GroupCall]
    arguments: list[Arguments | bytes]  # for each rank if they are scattered, or else one
    is_scattered: bool

    def unfinished(self, process: Process) -> list[ResultSlot]:
        """Return the slots of the calls among its arguments that have not ended yet."""
        with_refs = (each for each in self.arguments if isinstance(each, Arguments))
        return [slot for each in with_refs for slot in each.unfinished(process.objects)]

    def send(self, process: Process, member: Member, is_late: bool = False) -> Any:
        method, arguments = self.method_of(member), self.arguments
        signature = method if isinstance(method, Signature) else method.signature
        size = len(member.actors) if member.is_group else 0
        if signature.streams != self.signature.streams:
            raise TypeError(f"{signature.name}() is a generator on only some of a pool's members.")
        if self.is_scattered and size != len(arguments):
            raise ValueError(f"al.scatter() has {len(arguments):,} items, for {size:,} ranks.")
        if isinstance(method, Signature):
            return submit.send(
                process, member.actors[0], method.late() if is_late else method, arguments[0]
            )
        if not self.is_scattered and isinstance(shared := arguments[0], Arguments):
            arguments = [msgspec.structs.replace(shared, in_order=True)]
        return method.send(process, arguments if self.is_scattered else arguments * size)


def call(process: Process, balancer: Balancer, plan: Plan, retries: int) -> Any:
    """Send a call, or have it wait, and return a Ref or a Stream."""
    with state_lock:
        if not balancer.members:
            raise balancing.empty()
        member, urgent = None, plan.signature.urgent
        if urgent or balancer.max_in_flight is None or not plan.unfinished(process):
            member = balancer.choose(process, urgent)
        if member is not None and member.is_group and plan.unfinished(process):
            member = None
        if member is not None and not (retries or member.is_group):
            sent = plan.send(process, member)
            _Attempt(balancer, member, [sent._ref if plan.signature.streams else sent]).watch()
            return sent
        mine = _PoolCall(process, balancer, plan, retries)
        ref: Ref[Any] = Ref(process.objects.reader, mine.id, mine.slot)
        outcome = PoolStream[Any](process.objects, mine, ref) if plan.signature.streams else ref
        if member is None:
            mine.queue()
        else:
            mine.send_to(member, is_late=False)
        return outcome


class _Attempt:
    """Holds a member's place until the call has ended on each of its ranks."""

    def __init__(self, balancer: Balancer, member: Member, refs: list[Ref[Any]]) -> None:
        self.slots = [ref._slot for ref in refs]
        self.on_change: Callable[[], None] | None = None
        self._balancer = balancer
        self._member = member
        self._is_recorded = False

    def watch(self) -> None:
        for slot in self.slots:
            slot.subscribe(self._on_settled, repeatable=True)
        self._member.calls.add(self)
        self._on_settled()

    def _on_settled(self) -> None:
        with state_lock:
            self._take_stock()

    def _take_stock(self) -> None:
        slots = self.slots
        errors = [type(slot.error) for slot in slots if slot.done and slot.error is not None]
        has_ended = all(slot.done for slot in slots)
        if not self._is_recorded and (errors or has_ended):
            self._is_recorded = True
            if CallCancelledError not in errors:
                self._balancer.record(self._member, has_failed=bool(errors))
        if self.on_change is not None:
            self.on_change()
        if has_ended:
            ends = [slot.stopping for slot in slots if slot.stopping is not None]
            end = partial(self._balancer.end, self._member, self)
            if ends:  # a cancelled call keeps its place until it has stopped
                until(ends, has_failed).subscribe(end, repeatable=True)
            else:
                end()


class _ByRank:
    """Is unpickled as the list of some finished refs' values."""

    def __init__(self, refs: list[Ref[Any]]) -> None:
        self._refs = refs

    def __reduce__(self) -> tuple[Any, ...]:
        return _values_of, (self._refs,)


def _values_of(refs: list[Ref[Any]]) -> list[Any]:
    return Gathered(refs).result()


class _PoolCall:
    """Carries a call from one attempt to the next. `state_lock` guards it."""

    def __init__(self, process: Process, balancer: Balancer, plan: Plan, retries: int) -> None:
        label, self._is_stream = plan.signature.label, plan.signature.streams
        self.id = process.links.me, process.links.next_id()
        self.slot = StreamBuffer(label, 1) if self._is_stream else ResultSlot(label)
        self.slot.carrier = self
        self.nbytes = sum(
            len(each if isinstance(each, bytes) else each.packed.pickle) for each in plan.arguments
        )
        self.streams: list[Stream[Any]] = []  # by rank, of the present attempt
        self._changed = Future[None]()  # is replaced when those are, or the slot is settled
        self._process = process
        self._balancer = balancer
        self._plan: Plan | None = plan  # while it may be sent again
        self._retries = retries
        self._refs: list[Ref[Any]] = []
        self._arguments: Future[Any] | None = None  # is settled when they have all finished
        self._attempt: _Attempt | None = None
        self._value: Packed | None = None  # of a group's call, should it succeed
        self._has_timer = False

    def queue(self, first: bool = False) -> None:
        """Wait for its arguments, and then for a member."""
        assert self._plan is not None
        if not (slots := self._plan.unfinished(self._process)):
            self._balancer.hold(self._process, self, first)
            return
        rely_on_io_thread()
        self._arguments = until(slots, has_failed)
        self._arguments.subscribe(partial(self._on_arguments, first))

    def _on_arguments(self, first: bool) -> None:
        with state_lock:
            if self._plan is not None:
                self._balancer.hold(self._process, self, first)

    def send_to(self, member: Member, is_late: bool = True) -> None:
        process, plan = self._process, self._plan
        assert plan is not None
        if not self._retries or member.load(process)[0] == balancing.GONE:
            self.commit()
        try:
            sent = plan.send(process, member, is_late)
        except (AttributeError, TypeError, ValueError) as error:
            self.fail(TypeError(str(error)) if isinstance(error, AttributeError) else error)
            return
        ranks = list(sent) if member.is_group else [sent]
        self.streams = ranks if self._is_stream else []
        self._refs = [each._ref for each in ranks] if self._is_stream else ranks
        for ref in self._refs:
            ref._slot.mark_seen()  # a failure is logged by our own slot
        if member.is_group and not self._is_stream:
            self._value = process.objects.pack(_ByRank(ranks), lambda: ("call a group", []))
            self._value.lists_refs = True
        attempt = self._attempt = _Attempt(self._balancer, member, self._refs)
        attempt.on_change, self._has_timer = partial(self._judge, attempt), False
        self._signal()
        attempt.watch()

    def await_change(self, streams: list[Stream[Any]]) -> Steps[list[Stream[Any]]]:
        """Wait until the call has ended, or has other streams than these. Give those it has."""
        while True:
            with state_lock:
                if self.slot.done or self.streams != streams:
                    return self.streams
                changed = self._changed
            yield self._process.objects.reader.replies.wait(changed, ())

    def commit(self) -> None:
        """Make the present attempt the last."""
        self._plan = None

    def fail(self, error: BaseException) -> None:
        self._let_go()
        self.slot.fail(error)
        self._signal()

    def cancel(self, number: int = 0) -> Future[Any]:
        with state_lock:
            self._balancer.forget(self)
            refs, is_open = self._refs, not self.slot.done
            self._let_go()
            ended = self._cancel_ranks(refs)
            for stream in self.streams:
                stream._close(cut="as another rank's stream of the same call was closed")
            if is_open:
                self.slot.cancel(ended)
            self._signal()
            return ended

    def _cancel_ranks(self, refs: list[Ref[Any]]) -> Future[Any]:
        cancel = self._process.objects.table.cancel
        return until([cancel(ref._id, ref._slot) for ref in refs], has_failed)

    def _judge(self, attempt: _Attempt, has_waited: bool = False) -> None:
        """Act on what has become of an attempt. Only its success is seen on a user's thread."""
        if attempt is not self._attempt:
            return
        failed = [slot for slot in attempt.slots if slot.done and slot.error is not None]
        died = next((slot for slot in failed if type(slot.error) is ActorDiedError), None)
        has_ended = all(slot.done for slot in attempt.slots)
        if not failed:
            if has_ended:
                self.slot.settle(self._value or attempt.slots[0].value)
                self._signal()
                self._let_go()
        elif died is not None and self._plan is not None:
            self._attempt, self.streams, self._retries = None, [], self._retries - 1
            self._cancel_ranks(self._refs)
            self._signal()
            self.queue(first=True)
        elif died is not None or has_ended or has_waited:
            refs, self.slot.value = self._refs, (died or failed[0]).value
            self.fail(cast(BaseException, (died or failed[0]).error))
            if died is not None and self._is_stream:
                self._cancel_ranks(refs)  # which may be stuck in a collective
        elif not self._has_timer:
            self._has_timer, io = True, self._process.io
            io.call(io.loop.call_later, NEWS_SECONDS, self._stop_waiting, attempt)

    def _stop_waiting(self, attempt: _Attempt) -> None:
        with state_lock:
            self._judge(attempt, has_waited=True)

    def _let_go(self) -> None:
        if self._attempt is not None:
            self._attempt.on_change = None
        self._attempt = self._plan = self._value = self.slot.carrier = None
        if self._arguments is not None:
            self._arguments.offer(None)
        if not self._is_stream:
            self._refs = []

    def _signal(self) -> None:
        if self._is_stream:
            self._changed.offer(None)
            self._changed = Future()


class PoolStream(Stream[T_co]):
    """Gives the items of a pool's call, from its last attempt.

    Of a group it gives rank 0's, and drops the others'. `stream[rank]` gives any one rank's.
    """

    __slots__ = ("_call", "_rank", "_whole", "_given", "_skipped")

    def __init__(self, objects: Objects, call: _PoolCall, ref: Ref[Any]) -> None:
        super().__init__(objects, ref)
        self._call = call
        self._rank: int | None = None
        self._whole: PoolStream[T_co] | None = None  # that it is one rank of, and keeps open
        self._given = 0
        self._skipped = Counter[int]()  # by rank

    def __getitem__(self, rank: int) -> Stream[T_co]:
        one = PoolStream[T_co](self._objects, self._call, self._ref)
        one._rank, one._whole = operator.index(rank), self
        return one

    def __del__(self) -> None:
        if self._whole is None and self._closed is None:
            self._objects.links.io.call(self._call.cancel)

    def _next(self) -> Steps[Any]:
        try:
            while self._closed is None:
                streams = yield from self._call.await_change([])
                if not streams:
                    break
                if (item := (yield from self._next_of(streams))) is not _AGAIN:
                    return item
                if streams is self._call.streams:
                    break
            return (yield from self._end())
        except BaseException as error:
            if self._rank is None or not isinstance(error, Exception):
                self._close(cut=f"as reading it raised {type(error).__name__}")
            raise

    def _next_of(self, streams: list[Stream[Any]]) -> Steps[Any]:
        """Give an attempt's next item, or `_AGAIN` once the whole attempt has been judged."""
        call, rank = self._call, self._rank or 0
        if not -len(streams) <= rank < len(streams):
            raise IndexError(f"There is no rank {rank}: the member has {len(streams)}.")
        stream = streams[rank]
        while (wait := stream._next_wait()) is not None:
            # Rank 0 may be waiting for another rank, and that one for its items to be dropped.
            waits = [wait, *self._skip_others(streams)]
            race = wait if len(waits) == 1 else until(waits, lambda _: True)
            try:
                yield self._objects.reader.replies.wait(race, (stream._ref,))
            finally:
                if race is not wait:
                    race.offer(None)
        if stream._closed is not None:
            return (yield from (stream if self._closed is None else self)._end())
        with state_lock:
            if has_item := bool(stream._buffer.items) and streams is call.streams:
                call.commit()
        if has_item:
            item, self._given = (yield from stream._next()), self._given + 1
            self._skip_others(streams)
            return item
        if stream._buffer.error is None:
            if self._rank is not None:
                return END
            while waits := self._skip_others(streams, to_the_end=True):
                yield until(waits, lambda _: True)
        yield from call.await_change(streams)
        return _AGAIN

    def _skip_others(
        self, streams: list[Stream[Any]], to_the_end: bool = False
    ) -> list[Future[Any]]:
        """Drop as many of each other rank's items as have been given of rank 0's, or them all.

        It returns a future for each rank that has yet to send some of those.
        """
        waits = []
        for rank, other in enumerate(streams[1:] if self._rank is None else (), 1):
            while to_the_end or self._skipped[rank] < self._given:
                if (wait := other._next_wait()) is not None:
                    waits.append(wait)
                if wait is not None or not other._skip():
                    break
                self._skipped[rank] += not to_the_end
        return waits

    def _close(self, cut: str = "") -> Future[Any]:
        if self._closed is None:
            self._cut, self._closed = cut, settled(None)
            self._buffer.mark_seen()
            self._closed = self._call.cancel()
        return self._closed
