"""Has every process record a trace, and relays their spans through the driver."""

import logging

from actorlite._cluster.control.supervisor import Supervisor
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Ok, Record, Spans, Trace, Traced

_TIMEOUT = 5.0

log = logging.getLogger("actorlite")


class TraceRelay:
    """Passes spans on to the process that has asked for them, on the I/O thread."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._links = links = supervisor.links
        self._tracer: Link | None = None
        self._recording = False
        links.handlers[Trace] = supervisor.tasks.answering(self._on_trace)
        links.handlers[Spans] = self._on_spans
        links.on_lost.append(self._on_lost)
        supervisor.processes.on_add = self._on_new_process

    async def end(self) -> None:
        if self._recording:
            await self._stop()

    async def _on_trace(self, link: Link, trace: Trace) -> Ok:
        if trace.on and self._tracer is not None:
            raise ValueError("This runtime is being traced already. One trace covers all of it.")
        if trace.on:
            self._tracer = link
            await self._tell_all(True)
        elif self._tracer is link and (silent := await self._stop()):
            log.warning("The trace lacks the last part of %d silent process(es).", silent)
        return Ok(trace.id)

    async def _stop(self) -> int:
        silent = await self._tell_all(False)
        self._tracer = None
        return silent

    async def _tell_all(self, on: bool) -> int:
        """Start or stop every recording, and return how many live processes did not answer."""
        links, peers, self._recording = self._links, self._supervisor.processes.peers, on
        answers = await links.ask_all(peers, lambda number: Record(number, on), _TIMEOUT)
        return sum(peer not in answers and not links.to(peer).closing for peer in peers)

    def _on_spans(self, link: Link, spans: Spans) -> None:
        if self._tracer is not None:
            self._tracer.send(Traced(spans))

    def _on_new_process(self, peer: str) -> None:
        if self._recording:  # a client's link is there by now, and an actor can be dialed
            self._links.to(peer).send(Record(0, True))

    def _on_lost(self, peer: str) -> None:
        if self._recording and self._tracer is not None and self._tracer.peer == peer:
            self._supervisor.tasks.start(self._stop)
