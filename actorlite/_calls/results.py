"""What a call to a group returns."""

import contextlib
import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NoReturn, Self, TypeVar, overload

from actorlite._core.future import has_failed, until
from actorlite._core.operation import Operation, check_seconds
from actorlite._data.reader import Read, Reader
from actorlite._errors import ActorliteError, Unsendable
from actorlite._refs.ref import Ref
from actorlite_transports.arrays.streams import current_streams

T_co = TypeVar("T_co", covariant=True)


def name_rank(error: BaseException, rank: int, size: int, call: str | None) -> None:
    """The user's own exception keeps its arguments, and gets a note."""
    if isinstance(error, ActorliteError) and len(error.args) == 1:
        error.args = (f"On rank {rank} of {size}: {error.args[0]}",)
    else:
        vars(error).setdefault("__notes__", []).append(f"On rank {rank} of {size}, in {call}().")


class GroupResults(Operation[list[T_co]]):
    """A ref for each rank. Awaiting it gives their values, or raises the first failure at once."""

    def __init__(self, refs: Sequence[Ref[T_co]]) -> None:
        self._refs = refs
        self._begun: dict[int, Read[T_co]] = {}  # by a wait that gave up; whoever pops one has it
        race = until((ref._slot for ref in refs), has_failed)
        super().__init__(f"{refs[0]._slot.call}() and the other ranks", race)

    def __await__(self) -> Generator[Any, None, list[T_co]]:
        for ref in self._refs:
            Reader.of(ref).self_waits.check_await(ref)
        with self._traced():
            yield from self._pending.__await__()
        values = []
        with self._reading() as reads:
            for rank, read in reads.items():
                try:
                    values.append((yield from read.__await__()))
                except Exception as error:
                    name_rank(error, rank, len(self), self._refs[rank]._slot.call)
                    raise
        return values

    def result(self, timeout: float | None = None) -> list[T_co]:
        check_seconds("timeout", timeout)
        began, values = time.monotonic(), []
        with self._traced():
            done = Reader.of(self._refs[0]).self_waits.block(self._pending, self._refs, 0, timeout)
        if not done:
            raise TimeoutError(f"{self._what} did not finish in {timeout} s; some still run.")
        with self._reading() as reads:
            for rank, read in reads.items():
                try:
                    values.append(read.result(timeout and timeout - (time.monotonic() - began)))
                except Exception as error:
                    name_rank(error, rank, len(self), self._refs[rank]._slot.call)
                    raise
        return values

    @contextlib.contextmanager
    def _reading(self) -> Iterator[dict[int, Ref[T_co] | Read[T_co]]]:
        """A wait that gives up leaves its reads to the next, or polling would never end."""
        reads = self._reads()
        try:
            yield reads
        except BaseException:
            begun = {rank: read for rank, read in reads.items() if isinstance(read, Read)}
            if not any(read.failed for read in begun.values()):
                self._begun = begun
            raise

    def _reads(self) -> dict[int, Ref[T_co] | Read[T_co]]:
        """All tensors start to move at once; or else just the first failure is read."""
        if (failed := self._pending.value) is not None:
            for ref in self._refs:
                ref._slot.mark_seen()  # the others often fail because of that one
            return {rank: ref for rank, ref in enumerate(self._refs) if ref._slot is failed}
        return {
            rank: self._read(rank) if (packed := ref._slot.value) and packed.stored else ref
            for rank, ref in enumerate(self._refs)
        }

    def _read(self, rank: int) -> Read[T_co]:
        ref, read = self._refs[rank], self._begun.pop(rank, None)
        if read is not None and read.order.streams == current_streams() and not read.failed:
            return read
        return Reader.of(ref).read(ref)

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
