"""Turns this process's timeline on and off as the driver says, and sends it what is recorded."""

import socket
from collections.abc import Callable

from actorlite._core import timeline
from actorlite._core.text import clean_text
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Ok, Record, Spans
from actorlite._worker.job import Job

_FLUSH_SECONDS = 0.1  # a process that is killed loses at most this much of a trace
_SPANS_A_MESSAGE = 5000


class Recorder:
    """Sends recorded spans to the driver at intervals, on the I/O thread."""

    def __init__(self, links: LinkTable, title: str, jobs: Callable[[], list[Job]]) -> None:
        self._links = links
        self._jobs = jobs
        self._title = clean_text(f"{title} on {socket.gethostname()}")
        self._ticking = False
        links.handlers[Record] = self._on_record
        links.on_lost.append(lambda peer: self.stop() if peer == links.driver else None)

    def stop(self) -> None:
        for job in self._jobs() if timeline.on else ():
            if began := job.began:
                job.began = 0
                timeline.add("run", job.call.name, began, job.id, state="unfinished")
        timeline.on = False
        self._flush()

    def _on_record(self, link: Link, record: Record) -> None:
        if not record.on:
            self.stop()
        else:
            timeline.on = True
            if not self._ticking:
                self._tick()
        link.send(Ok(record.id))

    def _tick(self) -> None:
        self._flush()
        self._ticking = timeline.on
        if self._ticking:
            self._links.io.loop.call_later(_FLUSH_SECONDS, self._tick)

    def _flush(self) -> None:
        links = self._links
        while spans := timeline.take(_SPANS_A_MESSAGE):
            links.to(links.driver).send(Spans(links.me, self._title, spans))
