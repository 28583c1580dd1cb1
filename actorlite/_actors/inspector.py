"""Answers questions about this process: its load, objects and stacks. Records its trace."""

from __future__ import annotations

import heapq
import os
import socket
import time
from typing import TYPE_CHECKING

from actorlite._actors import stacks
from actorlite._objects.objects import Objects
from actorlite._objects.refs import Cell
from actorlite._wire import messages, timeline
from actorlite._wire.link import Link
from actorlite._wire.messages import clean_text
from actorlite._wire.records import Load, ObjectRecord

if TYPE_CHECKING:
    from actorlite._actors.mailbox import Mailbox

_FLUSH_SECONDS = 0.1  # a process that is killed loses at most this much of a trace
_SPANS_A_MESSAGE = 5000


class Inspector:
    """All of it runs on the I/O thread, so that a busy actor answers too."""

    def __init__(self, objects: Objects) -> None:
        self.mailbox: Mailbox | None = None
        self._objects = objects
        self._links = links = objects.links
        self._ticking = False
        links.handlers[messages.Inspect] = self._on_inspect
        links.handlers[messages.AskHolders] = self._on_ask_holders
        links.handlers[messages.AskStack] = self._on_ask_stack
        links.handlers[messages.Record] = self._on_record
        links.on_lost.append(lambda peer: self.stop_recording() if peer == links.driver else None)

    def stop_recording(self) -> None:
        for job in self.mailbox.jobs if self.mailbox and timeline.on else ():
            if began := job.began:
                job.began = 0
                timeline.add("run", job.call.name, began, job.id, state="unfinished")
        timeline.on = False
        self._flush()

    def _on_inspect(self, link: Link, inspect: messages.Inspect) -> None:
        self._objects.table.collect()
        found = self._load(), self._largest(inspect.largest) if inspect.largest else []
        ready = self.mailbox is None or self._objects.self_waits.opened
        link.send(messages.Inspected(inspect.id, os.getpid(), ready, *found))

    def _load(self) -> Load:
        objects, mailbox = self._objects, self.mailbox
        jobs = mailbox.jobs if mailbox else []
        running = sum(job.running for job in jobs)
        return Load(
            calls_queued=len(jobs) - running,
            calls_running=running,
            calls_ended=mailbox.ended if mailbox else 0,
            calls_failed=mailbox.runner.failures if mailbox else 0,
            calls_outgoing=sum(
                isinstance(r, Cell) and bool(r.call) for r in self._links.requests()
            ),
            objects=objects.store.objects,
            stored_bytes=objects.store.nbytes,
            reserved_bytes=objects.pool.reserved,
            received_bytes=objects.reader.received(),
        )

    def _largest(self, count: int) -> list[ObjectRecord]:
        store, leased = self._objects.store, self._objects.server.leased()
        listing = store.listing() | {number: stored for _, number, stored in leased}
        return [
            ObjectRecord(
                number=number,
                stored_in=self._links.me,
                bytes=stored.nbytes,
                devices=sorted({span.region.gpu or "cpu" for span in stored.contents.spans}),
                origin=clean_text(stored.origin),
                age_seconds=round(time.monotonic() - stored.since, 3),
                revoked=store.is_revoked(number),
                readers=sorted({peer for peer, its_number, _ in leased if its_number == number}),
            )
            for number, stored in heapq.nlargest(count, listing.items(), lambda p: p[1].nbytes)
            if stored.nbytes
        ]

    def _on_ask_holders(self, link: Link, ask: messages.AskHolders) -> None:
        link.send(messages.Holders(ask.id, self._objects.table.holders(ask.stored)))

    def _on_ask_stack(self, link: Link, ask: messages.AskStack) -> None:
        mailbox = self.mailbox
        parts = [] if mailbox is None else [stacks.of_calls(mailbox.jobs)]
        parts += stacks.of_threads()
        parts += [] if mailbox is None else stacks.of_tasks(mailbox.loop, mailbox.jobs)
        link.send(messages.Stack(ask.id, "\n".join(map(clean_text, parts))))

    def _on_record(self, link: Link, record: messages.Record) -> None:
        if record.on:
            timeline.on = True
            if not self._ticking:
                self._tick()
        else:
            self.stop_recording()
        link.send(messages.Ok(record.id))

    def _tick(self) -> None:
        self._flush()
        self._ticking = timeline.on
        if self._ticking:
            self._links.io.loop.call_later(_FLUSH_SECONDS, self._tick)

    def _flush(self) -> None:
        links = self._links
        while spans := timeline.take(_SPANS_A_MESSAGE):
            title = clean_text(f"{self._objects.reader.wish.name} on {socket.gethostname()}")
            links.to(links.driver).send(messages.Spans(links.me, title, spans))
