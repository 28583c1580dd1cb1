"""Defines what a call to a group returns."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Self, TypeVar, overload

from actorlite._core import timeline
from actorlite._core.operation import (
    Operation,
    Steps,
)
from actorlite._data.reader import Reader
from actorlite._errors import ActorliteError, Unsendable
from actorlite._refs.ref import Race, Ref
from actorlite_transports.arrays.streams import current_streams

T_co = TypeVar("T_co", covariant=True)


def name_rank(error: BaseException, rank: int, size: int, call: str | None) -> None:
    """Say in an error which rank it is from. The user's own exception gets a note."""
    if isinstance(error, ActorliteError) and len(error.args) == 1:
        error.args = (f"On rank {rank} of {size}: {error.args[0]}",)
    else:
        vars(error).setdefault("__notes__", []).append(f"On rank {rank} of {size}, in {call}().")


class GroupResults(Operation[list[T_co]]):
    """Holds a ref for each rank. Awaiting it gives their values, or the first failure."""

    def __init__(self, refs: Sequence[Ref[T_co]], race: Race) -> None:
        self._refs = refs
        super().__init__(f"{refs[0]._slot.call}() and the other ranks", race)

    def _steps(self) -> Steps[list[T_co]]:
        refs, reader = self._refs, Reader.of(self._refs[0])
        traced = timeline.on and not self._future.done and timeline.now()
        try:
            yield reader.replies.wait(self._future, refs)
        finally:
            if traced:
                timeline.add("wait", str(self._what), traced)
        if self._future.value is not None:
            return (yield from self._read(reader))
        values: list[Any] = []
        try:
            for ref in refs:
                packed, sideband = ref._slot.value, None
                if packed is None or (
                    packed.stored and not (sideband := reader.copy_now(packed, current_streams()))
                ):
                    break
                values.append(reader.unpack(packed, sideband))
            else:
                return values
        except Exception as error:
            name_rank(error, len(values), len(refs), ref._slot.call)
            raise
        return values + (yield from self._read(reader, len(values)))

    def _read(self, reader: Reader, first: int = 0) -> Steps[list[T_co]]:
        """Raise the failure, or read the values from rank `first` on, which may have tensors."""
        refs = self._refs
        ranks, streams = dict(enumerate(refs[first:], first)), current_streams()
        if (failed := self._future.value) is not None:
            for ref in refs:
                ref._slot.mark_seen()  # the others often fail because of that one
            ranks = {rank: ref for rank, ref in ranks.items() if ref._slot is failed}
        # Every rank's tensors start to move before the first is waited for.
        reads = {n: reader.resume(ref, streams) for n, ref in ranks.items() if not ref._slot.plain}
        values = []
        try:
            for rank, ref in ranks.items():
                steps = reads[rank]._steps() if rank in reads else reader.resolve(ref)
                values.append((yield from steps))
        except Exception as error:
            name_rank(error, rank, len(refs), ref._slot.call)
            raise
        except BaseException:
            for rank, read in reads.items():
                reader.park(refs[rank], read)
            raise
        return values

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
