"""What a call to a group returns."""

import contextlib
import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NoReturn, Self, TypeVar, overload

from actorlite._errors import ActorliteError, Unsendable
from actorlite._objects.reads import Read
from actorlite._objects.refs import Ref
from actorlite._wire import races
from actorlite._wire.operation import Operation, check_seconds
from actorlite_transports.streams import current_streams

T_co = TypeVar("T_co", covariant=True)


def name_rank(error: BaseException, rank: int, size: int, call: str | None) -> None:
    """The user's own exception keeps its arguments, and gets a note."""
    if isinstance(error, ActorliteError) and len(error.args) == 1:
        error.args = (f"On rank {rank} of {size}: {error.args[0]}",)
    else:
        vars(error).setdefault("__notes__", []).append(f"On rank {rank} of {size}, in {call}().")


class Results(Operation[list[T_co]]):
    """A ref for each rank. Awaiting it gives their values, or raises the first failure at once."""

    def __init__(self, refs: Sequence[Ref[T_co]]) -> None:
        self._refs = refs
        self._begun: dict[int, Read[T_co]] = {}  # by a wait that gave up; whoever pops one has it
        race = races.until((ref._cell for ref in refs), races.has_failed)
        super().__init__(f"{refs[0]._cell.call}() and the other ranks", race)

    def __await__(self) -> Generator[Any, None, list[T_co]]:
        for ref in self._refs:
            ref._objects.self_waits.check_await(ref)
        with self._traced():
            yield from self._pending.__await__()
        values = []
        with self._reading() as reads:
            for rank, read in reads.items():
                try:
                    values.append((yield from read.__await__()))
                except Exception as error:
                    name_rank(error, rank, len(self), self._refs[rank]._cell.call)
                    raise
        return values

    def result(self, timeout: float | None = None) -> list[T_co]:
        check_seconds("timeout", timeout)
        began, values = time.monotonic(), []
        with self._traced():
            done = self._refs[0]._objects.self_waits.block(self._pending, self._refs, 0, timeout)
        if not done:
            raise TimeoutError(f"{self._what} did not finish in {timeout} s; some still run.")
        with self._reading() as reads:
            for rank, read in reads.items():
                try:
                    values.append(read.result(timeout and timeout - (time.monotonic() - began)))
                except Exception as error:
                    name_rank(error, rank, len(self), self._refs[rank]._cell.call)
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
                ref._cell.mark_seen()  # the others often fail because of that one
            return {rank: ref for rank, ref in enumerate(self._refs) if ref._cell is failed}
        return {
            rank: self._read(rank) if (packed := ref._cell.value) and packed.stored else ref
            for rank, ref in enumerate(self._refs)
        }

    def _read(self, rank: int) -> Read[T_co]:
        ref, read = self._refs[rank], self._begun.pop(rank, None)
        if read is not None and read.order.streams == current_streams() and not read.failed:
            return read
        return ref._objects.reader.read(ref)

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
