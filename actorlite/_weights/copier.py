"""What `pull` and `stream` share: queueing copies, and ending a read cleanly."""

import contextlib
from collections.abc import Iterator

from actorlite._data.objects import Objects
from actorlite._errors import (
    ActorliteError,
    StoreFullError,
    TransferError,
    is_out_of_memory,
)
from actorlite._rpc.messages import Part
from actorlite._weights.fetching import Fetcher
from actorlite._weights.reader_state import ReaderState
from actorlite._weights.targets import ByQueue
from actorlite_transports.arrays import tensors
from actorlite_transports.arrays.streams import current_streams
from actorlite_transports.memory import cuda


class Copier:
    """Queues copies on the streams that were current when the read was asked for."""

    def __init__(self, objects: Objects, reader_state: ReaderState) -> None:
        self.streams = current_streams()
        self._reader_state = reader_state
        self._fetcher = Fetcher(
            objects.reader, reader_state.known, lambda: not reader_state.stop.done
        )
        self._queued: list[object] = []
        self._used: set[tuple[str, int]] = set()

    def copy(self, part: Part, queues: ByQueue) -> None:
        for like, copies in queues.values():
            stream = tensors.stream_handle(like, self.streams)
            if like.gpu is not None:
                self._used.add((like.gpu, stream))
            stored = self._reader_state.link.peer, part.stored
            self._queued.append(self._fetcher.copy(stored, copies, stream))

    def mark(self) -> tuple[list[cuda.Fence], list[object]]:
        """Fences after what has been queued, and what to keep until they are passed."""
        queued, used, self._queued, self._used = self._queued, self._used, [], set()
        return [cuda.Fence(*queue) for queue in used], queued

    def finish(self) -> None:
        wait_past(self.mark())


def wait_past(mark: tuple[list[cuda.Fence], list[object]]) -> None:
    for fence in mark[0]:
        fence.wait()
    mark[1].clear()


@contextlib.contextmanager
def reading_version(reader_state: ReaderState, copier: Copier) -> Iterator[None]:
    """After an error no copy is still running, and the publisher knows why."""
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(Exception):
            copier.finish()
        reader_state.end(str(error) or "it was closed.")
        if is_out_of_memory(error):
            raise StoreFullError(f"The reader has no room for these weights: {error}") from None
        if isinstance(error, ActorliteError | ValueError | TimeoutError | GeneratorExit):
            raise
        raise TransferError(f"A read of weights failed: {type(error).__name__}: {error}") from None
    reader_state.end(None)
