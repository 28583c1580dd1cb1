"""Tracks a call that has reached its actor, and reads its arguments."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from actorlite._core import timeline
from actorlite._core.future import Future, has_failed, until, wait_until
from actorlite._core.operation import Awaited, Steps
from actorlite._data.direct import How
from actorlite._data.objects import Objects
from actorlite._data.reader import Read
from actorlite._errors import CallTimeoutError, SerializationError
from actorlite._refs.ref import ItemRef, Packed, Ref
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Call, Choice, RefId, Ticket
from actorlite._serialize import outline
from actorlite._serialize.pickling import Sideband
from actorlite_transports.arrays.streams import current_streams

_MOST_COPIED = 8  # stored objects, by the actor's loop for one call
_NONE: dict[Any, Any] = {}
_WHOLE = Choice(view=False, keys=b"")


class Cancellable(Protocol):
    def cancel(self) -> object: ...


class Job(msgspec.Struct, eq=False):
    """Holds one call. The I/O thread marks it as cancelled, and the loop owns the rest."""

    link: Link
    call: Call
    id: RefId
    nbytes: int
    arrived: float  # by the monotonic clock
    packed: Packed | None  # until the arguments have been unpickled
    admitted: Future[None] | None = None
    reads: dict[int | str | None, Read[Any]] | None = None  # None is all of (args, kwargs)
    copied: dict[int | str | None, Sideband] | None = None  # in place of those, by `copy_now`
    spent: list[Ref[Any]] | None = None  # ref arguments that keep only a small pickle
    task: Cancellable | None = None  # that is preparing it, or running it
    has_slot: bool = False
    is_overdue: bool = False  # a loan has been handed over, so no argument waits for another
    cancelled: Future[None] | None = None  # settled once it has then ended
    timed_out: CallTimeoutError | None = None  # once it has run past its `call_timeout`
    credit: Callable[[int], None] | None = None  # tells its stream that items were taken
    began: int = 0  # by the timeline's clock, if there is a trace
    withdrawn: Future[None] | None = None  # by its caller; it is `cancelled` once its ranks agree
    # The rest are for a rank that may be in lockstep.
    ticket: Ticket | None = None  # until it is known that the call needs no order
    is_unread: bool = False  # its items are to be dropped
    has_verdict: bool = False
    turn: asyncio.Future[None] | None = None  # while its lane waits for that

    @property
    def lane(self) -> str:
        return f"{self.link.peer} late" if self.call.is_late else self.link.peer

    @property
    def running(self) -> bool:
        return self.packed is None

    def is_ready(self) -> bool:
        """Return whether all of its arguments are here, with nothing to read."""
        packed, awaited = self.packed, self.call.awaited
        if packed is None or self.admitted is not None:
            return False
        if self.copied or packed.stored is not None:
            return bool(self.copied)
        for _, index in awaited:  # noqa: SIM110 - a generator would cost several times as much
            if packed.refs[index]._slot.plain is None:
                return False
        return True

    def has_failed_argument(self) -> bool:
        assert self.packed is not None
        slots = (self.packed.refs[index]._slot for _, index in self.call.awaited)
        reads = (self.reads or _NONE).values()
        return any(map(has_failed, slots)) or any(read.failed for read in reads)

    def copy_now(self, objects: Objects) -> bool:
        """Make the job ready with no wait, if its tensors are all quick to read. Say if it is."""
        packed = self.packed
        if packed is None or self.admitted is not None:
            return False
        stored: dict[int | str | None, Packed] = {} if packed.stored is None else {None: packed}
        for place, index in self.call.awaited:
            slot = packed.refs[index]._slot
            if not slot.done or slot.error is not None or slot.value is None:
                return False
            if slot.value.stored is not None:
                stored[place] = slot.value
        if len(stored) > _MOST_COPIED:
            return False
        if stored:
            streams, copied, copy_now = current_streams(), {}, objects.reader.copy_now
            try:
                for key, value in stored.items():
                    choice = self._choice(key)
                    how = How.VIEW if choice.view else How.COPY_OR_MAP
                    if choice.keys or (sideband := copy_now(value, streams, how)) is None:
                        return False
                    copied[key] = sideband
            except Exception:  # a transfer will meet it too, and fail the call with it
                return False
            self.copied = copied
        return True

    async def await_refs(self, objects: Objects) -> None:
        """Wait until every ref argument has finished, or one has failed, and move no tensor."""
        assert self.packed is not None
        refs = [self.packed.refs[index] for _, index in self.call.awaited]
        for ref in refs:
            objects.table.request(ref)
        # Only calls take time. A put has its value, and its read has a deadline.
        if slots := [ref._slot for ref in refs if ref._id[1] > 0]:
            await wait_until(slots, has_failed)

    async def read_arguments(self, objects: Objects) -> None:
        """Wait until every argument is in this process, or one has failed."""
        assert self.packed is not None
        if self.packed.stored is None:
            await Awaited(self._await_calls(objects))
        if self.is_ready():
            return
        if self.copy_now(objects):
            await asyncio.sleep(0)  # or a lane would copy for all of its calls before any had run
            return
        try:
            reads = self._start_reads(objects)
        except SerializationError:  # `take_arguments` will meet it too, and fail the call with it
            return
        if reads and all(landed.done for landed in reads):
            await asyncio.sleep(0)  # for the same reason
        elif len(reads) == 1:
            await next(iter(reads))
        elif reads:
            await wait_until(reads, lambda landed: reads[landed].failed)
        if self.admitted is not None and not any(
            r.landed.done and r.failed for r in reads.values()
        ):
            await self.admitted

    def read_arguments_here(self, objects: Objects) -> None:
        """Do the same on a thread that may block.

        The reads must end before `take_arguments`, as a loan's `Handover` is kept only until then.
        """
        if not (self.reads or self.is_ready() or self.copy_now(objects)):
            reads = self._start_reads(objects)
            (race := until(reads, lambda landed: reads[landed].failed)).block()
            if self.admitted is not None and race.value is None:
                self.admitted.block()

    def _start_reads(self, objects: Objects) -> dict[Future[Any], Read[Any]]:
        """Start a read for each argument that needs one, and give them by their futures."""
        assert self.packed is not None
        refs: dict[int | str | None, Any] = {p: self.packed.refs[i] for p, i in self.call.awaited}
        refs |= {place: ItemRef(refs[place], keys) for place, keys in self._keys(objects).items()}
        if self.packed.stored is not None:
            refs[None] = objects.ref_to(self.packed)
        wanted = [(ref, self._choice(place).view) for place, ref in refs.items()]
        self.reads = dict(zip(refs, objects.reader.read_all(wanted), strict=True))
        return {read.landed: read for read in self.reads.values()}

    def _await_calls(self, objects: Objects) -> Steps[None]:
        """Wait for the calls among its arguments, until one has failed or has tensors to read."""
        assert self.packed is not None
        refs = [self.packed.refs[index] for _, index in self.call.awaited]
        if not refs or any(ref._id[1] < 0 and not ref._slot.done for ref in refs):
            return  # a put needs a read, for its deadline
        for ref in refs:
            objects.table.request(ref)
        if len(refs) == 1:
            yield objects.reader.replies.wait(refs[0]._slot, ())
            return
        race = until((ref._slot for ref in refs), lambda slot: slot.plain is None)
        try:
            yield objects.reader.replies.wait(race, ())
        finally:
            race.offer(None)

    def take_arguments(self, objects: Objects) -> tuple[Any, dict[str, Any]]:
        """Return the (args, kwargs), or raise a ref argument's error as the call's own."""
        packed, reads, copied = self.packed, self.reads, self.copied
        self.packed = self.reads = self.copied = None
        if timeline.on:
            self.began = timeline.now()
        assert packed is not None
        unpack = objects.reader.unpack
        if not (reads or copied or self.call.awaited):
            return unpack(packed)  # type: ignore[no-any-return]
        reads, copied, self.spent = reads or _NONE, copied or _NONE, []
        keys = self._keys(objects) if self.call.choices else _NONE
        for read in reads.values():
            if read.landed.done and read.failed:
                read.result()
        args, kwargs = reads[None].result() if None in reads else unpack(packed, copied.get(None))
        for place, index in self.call.awaited:
            ref = packed.refs[index]
            if (plain := ref._slot.plain) is not None:
                if ref._counted and not plain.refs:
                    self.spent.append(ref)  # letting go of it now would delay the call
                value = (
                    outline.follow(unpack(plain), keys[place]) if place in keys else unpack(plain)
                )
            elif place in copied:
                assert ref._slot.value is not None
                value = unpack(ref._slot.value, copied[place])
            else:
                value = reads[place].result()
            (args if isinstance(place, int) else kwargs)[place] = value
        return args, kwargs

    def _choice(self, place: Any) -> Choice:
        return (self.call.choices or _NONE).get(place, _WHOLE)

    def _keys(self, objects: Objects) -> dict[int | str, tuple[Any, ...]]:
        """Unpickle the keys of the arguments that are refs to items."""
        choices, unpack = (self.call.choices or _NONE).items(), objects.reader.unpack
        return {place: unpack(Packed(choice.keys)) for place, choice in choices if choice.keys}
