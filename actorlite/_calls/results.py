"""Defines the wait for several refs' values, for `al.gather` and for a call to a group."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Self, TypeVar, overload

from actorlite._core import timeline
from actorlite._core.future import Future, has_failed, until
from actorlite._core.operation import (
    Operation,
    Steps,
)
from actorlite._data.reader import Reader
from actorlite._errors import ActorDiedError, ActorliteError, TransferError, Unsendable
from actorlite._refs.ref import Race, Ref, ResultSlot
from actorlite_transports.arrays.streams import current_streams

T_co = TypeVar("T_co", covariant=True)

# A rank's death often shows first as an error in another rank's collective.
NEWS_SECONDS = 0.5


def name_rank(error: BaseException, rank: int, size: int, call: str | None) -> None:
    """Say in an error which rank it is from. The user's own exception gets a note."""
    if isinstance(error, ActorliteError) and len(error.args) == 1:
        error.args = (f"On rank {rank} of {size}: {error.args[0]}",)
    else:
        vars(error).setdefault("__notes__", []).append(f"On rank {rank} of {size}, in {call}().")


def _has_died(slot: ResultSlot) -> bool:
    return type(slot.error) is ActorDiedError and not slot.error._by_shutdown


class _Values(Operation[list[T_co]]):
    """Gives some refs' values, once its future has the first slot to fail, or None."""

    _refs: Sequence[Ref[T_co]]
    _reader: Reader

    def _blame(self, error: Exception, position: int) -> None:
        """Say in an error which ref it is from."""

    def _steps(self) -> Steps[list[T_co]]:
        refs, reader = self._refs, self._reader
        traced = timeline.on and not self._future.done and timeline.now()
        try:
            yield reader.replies.wait(self._future, refs)
        finally:
            if traced:
                timeline.add("wait", str(self._what), traced)
        if self._future.value is not None:
            return (yield from self._read())
        values: list[Any] = []
        try:
            for ref in refs:
                packed, sideband = ref._slot.value, None
                if (
                    packed is None
                    or ref._keys
                    or ref._resolver is not reader
                    or (
                        packed.stored
                        and not (sideband := reader.copy_now(packed, current_streams()))
                    )
                ):
                    break
                values.append(reader.unpack(packed, sideband))
            else:
                return values
        except Exception as error:
            if len(values) < len(refs):  # or else a signal handler has raised it
                self._blame(error, len(values))
            raise
        return values + (yield from self._read(len(values)))

    def _read(self, first: int = 0) -> Steps[list[T_co]]:
        """Raise the failure, or read the values from `first` on, which may have tensors."""
        refs = self._refs
        wanted, streams = dict(enumerate(refs[first:], first)), current_streams()
        if (failed := self._future.value) is not None:
            for ref in refs:
                ref._slot.mark_seen()  # the others often fail because of that one
            wanted = {n: ref for n, ref in wanted.items() if ref._slot is failed}
        # Every ref's tensors start to move before the first is waited for.
        reads = {
            n: Reader.of(ref).resume(ref, streams)
            for n, ref in wanted.items()
            if not ref._slot.plain
        }
        values, n = [], first
        try:
            for n, ref in wanted.items():
                steps = reads[n]._steps() if n in reads else ref._resolver.resolve(ref)
                values.append((yield from steps))
        except Exception as error:
            self._blame(error, n)
            raise
        except BaseException:
            for n, read in reads.items():
                Reader.of(refs[n]).park(refs[n], read)
            raise
        return values


class Gathered(_Values[T_co]):
    def __init__(self, refs: Sequence[Ref[T_co]]) -> None:
        # A ref of an earlier runtime is finished, and that runtime can read nothing more.
        self._reader = Reader.of(next((ref for ref in refs if not ref._slot.done), refs[-1]))
        self._refs = refs
        for ref in refs:
            Reader.of(ref).table.request(ref)
        # Only calls take time. A put has its value, and its read has a deadline.
        race: Future[ResultSlot | None] = until((r._slot for r in refs if r._id[1] > 0), has_failed)
        super().__init__("al.gather()", race)

    def __del__(self) -> None:
        if hasattr(self, "_future") and not self._future.done:
            self._future.offer(None)  # calls off the race


class GroupResults(_Values[T_co]):
    """Holds a ref for each rank. Awaiting it gives their values, or the first failure."""

    _death: Future[ResultSlot | None] | None = None  # the first rank to die, or None if none does

    def __init__(self, refs: Sequence[Ref[T_co]], race: Race) -> None:
        self._refs, self._reader = refs, Reader.of(refs[0])
        super().__init__(f"{refs[0]._slot.call}() and the other ranks", race)

    def _blame(self, error: Exception, position: int) -> None:
        name_rank(error, position, len(self._refs), self._refs[position]._slot.call)

    def _read(self, first: int = 0) -> Steps[list[T_co]]:
        try:
            return (yield from super()._read(first))
        except (RuntimeError, TransferError):  # as a collective raises, or a publish with ranks=
            yield (death := self._await_death())
            for n, ref in enumerate(self._refs):
                if ref._slot is death.value:
                    try:
                        yield from ref._resolver.resolve(ref)
                    except ActorDiedError as error:
                        self._blame(error, n)
                        raise
            raise

    def _await_death(self) -> Future[ResultSlot | None]:
        if self._death is None:
            slots, io = (ref._slot for ref in self._refs), self._reader.links.io
            self._death = until(slots, _has_died)
            io.call(io.loop.call_later, NEWS_SECONDS, self._death.offer, None)
        return self._death

    @overload
    def __getitem__(self, index: int) -> Ref[T_co]: ...
    @overload
    def __getitem__(self, index: slice) -> list[Ref[T_co]]: ...
    def __getitem__(self, index: int | slice) -> Ref[T_co] | list[Ref[T_co]]:
        return list(self._refs[index]) if isinstance(index, slice) else self._refs[index]

    def __len__(self) -> int:
        return len(self._refs)

    def __iter__(self) -> Iterator[Ref[T_co]]:
        return iter(self._refs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for ref in self._refs:
            ref.__exit__()

    def __reduce__(self) -> NoReturn:
        raise Unsendable(
            "A group's results cannot be sent as they are. Use al.scatter(results) to give each "
            "rank its own, *results for all the values, or list(results) for the refs."
        )
