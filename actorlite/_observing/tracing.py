"""Defines `al.trace`."""

import os
from typing import Any, Self

from actorlite._calls.process import current
from actorlite._core.future import Future, settled
from actorlite._core.operation import (
    Awaited,
    Operation,
    Steps,
    blocking,
)
from actorlite._core.threads import ThreadPool
from actorlite._observing.trace_file import TraceFile
from actorlite._rpc.link import BestEffortRequest
from actorlite._rpc.messages import Trace, Traced


class Tracing:
    """Records a trace for the length of a block. A helper thread alone writes the file."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._pid = os.getpid()
        self._file: TraceFile | None = None

    def __enter__(self) -> Self:
        return blocking(self._enter())

    def __exit__(self, *error: object) -> None:
        self._end().result()

    async def __aenter__(self) -> Self:
        return await Awaited(self._enter())

    async def __aexit__(self, *error: object) -> None:
        await self._end()

    def _enter(self) -> Steps[Self]:
        started = self._start()
        try:
            yield from started._steps()
        except BaseException as error:
            ending = self._end(keep=False)
            if isinstance(error, Exception):  # an interrupted caller is not kept waiting
                yield from ending._steps()
            raise
        return self

    def _start(self) -> Operation[Any]:
        links = self._links = current().links
        if Traced in links.handlers:
            raise ValueError("This process is tracing already. One trace covers the whole runtime.")
        file, writer = self._file, self._writer = TraceFile(self._path), ThreadPool("trace", most=1)
        links.handlers[Traced] = lambda _, traced: writer.submit(file.add, traced.spans)
        return Operation(
            "Starting a trace", links.to(links.driver).ask(Trace(links.next_id(), True))
        )

    def _end(self, keep: bool = True) -> Operation[None]:
        """End the trace. That goes on to its end even if the wait is cancelled."""
        links, file, writer, written = self._links, self._file, self._writer, Future[None]()
        assert file is not None
        if os.getpid() != self._pid:  # a forked child is leaving its copy of the block
            return Operation("Ending a trace", settled(None))

        def finish() -> None:
            del links.handlers[Traced]
            writer.submit(close)
            writer.close(timeout=0)

        def close() -> None:
            file.close(keep)
            written.settle(None)

        def check(_: None) -> None:
            writer.close()
            if file.error is not None:
                raise OSError(f"The trace could not be written to {self._path!r}: {file.error}.")

        links.to(links.driver).ask(Trace(links.next_id(), False), BestEffortRequest()).subscribe(
            finish
        )
        return Operation("Ending a trace", written, check)


def trace(path: str | os.PathLike[str]) -> Tracing:
    """Record the calls, waits and transfers of every process, in a `with` or `async with` block.

    The file is in Chrome's JSON trace format, which https://ui.perfetto.dev opens.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"al.trace() takes the path of a file to write, not {path!r}.")
    return Tracing(os.path.expanduser(os.fspath(path)))
