"""Answers questions about this process: its load, objects and stacks."""

import heapq
import mmap
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from actorlite._core.text import clean_text
from actorlite._data.objects import Objects
from actorlite._refs.ref import ResultSlot
from actorlite._rpc import messages
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Message
from actorlite._rpc.records import Load, ObjectRecord
from actorlite._worker import stacks
from actorlite._worker.debugger import Debugger
from actorlite._worker.job import Job
from actorlite._worker.mailbox import Mailbox
from actorlite._worker.recorder import Recorder


class Inspector:
    """Answers on the I/O thread, so that a busy actor answers too."""

    def __init__(self, objects: Objects) -> None:
        self.mailbox: Mailbox | None = None
        self.debugger: Debugger | None = None
        self._objects = objects
        self._links = links = objects.links
        self.recorder = Recorder(links, objects.name, self._jobs)
        answers: dict[type, Callable[[Any], Message]] = {
            messages.Inspect: self._inspect,
            messages.AskHolders: self._holders,
            messages.AskStack: self._stack,
        }
        links.handlers.update({kind: partial(_answer, make) for kind, make in answers.items()})

    def _jobs(self) -> list[Job]:
        return self.mailbox.jobs if self.mailbox else []

    def _inspect(self, inspect: messages.Inspect) -> Message:
        self._objects.table.collect()
        ready = self.mailbox is None or self._objects.self_waits.opened
        largest = self._largest(inspect.largest) if inspect.largest else []
        return messages.Inspected(inspect.id, os.getpid(), ready, self._load(), largest)

    def _load(self) -> Load:
        objects, mailbox = self._objects, self.mailbox
        jobs = self._jobs()
        running = sum(job.running for job in jobs)
        return Load(
            calls_queued=len(jobs) - running,
            calls_running=running,
            calls_ended=mailbox.ended if mailbox else 0,
            calls_failed=mailbox.runner.failures if mailbox else 0,
            calls_outgoing=sum(
                isinstance(r, ResultSlot) and bool(r.call) for r in self._links.requests()
            ),
            objects=objects.store.objects,
            stored_bytes=objects.store.nbytes,
            reserved_bytes=objects.pool.reserved,
            received_bytes=objects.engine.received(),
            held_bytes=objects.engine.held_bytes,
            memory_bytes=_resident_bytes(),
            oldest_call_seconds=round(time.monotonic() - jobs[0].arrived, 3) if jobs else 0,
            oldest_call=jobs[0].call.name if jobs else "",
            breakpoint=self.debugger.where if self.debugger else "",
        )

    def _largest(self, count: int) -> list[ObjectRecord]:
        store, leased = self._objects.store, self._objects.server.leased()
        listing = store.listing() | {number: stored for _, number, stored in leased}
        return [
            ObjectRecord(
                number=number,
                stored_in=self._links.me,
                bytes=stored.nbytes,
                devices=sorted({region.gpu or "cpu" for region, _ in stored.contents.buffers}),
                origin=clean_text(stored.origin),
                age_seconds=round(time.monotonic() - stored.since, 3),
                revoked=store.is_revoked(number),
                readers=sorted({peer for peer, its_number, _ in leased if its_number == number}),
            )
            for number, stored in heapq.nlargest(count, listing.items(), lambda p: p[1].nbytes)
            if stored.nbytes
        ]

    def _holders(self, ask: messages.AskHolders) -> Message:
        return messages.Holders(ask.id, self._objects.table.holders(ask.stored))

    def _stack(self, ask: messages.AskStack) -> Message:
        mailbox = self.mailbox
        parts = [] if mailbox is None else [stacks.of_calls(mailbox.jobs)]
        parts += stacks.of_threads()
        parts += [] if mailbox is None else stacks.of_tasks(mailbox.loop, mailbox.jobs)
        return messages.Stack(ask.id, "\n".join(map(clean_text, parts)))


def _resident_bytes() -> int:
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE
    except OSError:  # a process that is out of descriptors is one that people want to look at
        return 0


def _answer(make: Callable[[Any], Message], link: Link, ask: Any) -> None:
    """Send an answer or a refusal. An error in a handler would cost the program its link."""
    try:
        link.send(make(ask))
    except Exception as error:
        link.refuse(ask.id, error)
