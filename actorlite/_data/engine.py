"""Moves stored bytes into this process, for refs and weight channels alike."""

import logging
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

from actorlite._core.lock import state_lock
from actorlite._core.threads import ThreadPool
from actorlite._data import descriptors
from actorlite._data.copier import Moved
from actorlite._data.destinations import Destination
from actorlite._data.holds import Holds
from actorlite._data.producer import Producer, ReaderCapabilities, take_ok
from actorlite._data.queued_reads import QueuedReads
from actorlite._data.transfer import Source, Transfer
from actorlite._data.transfer_state import NoRouteLeft
from actorlite._data.views import Views
from actorlite._errors import RouteRefused
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.liveness import LivenessCheck
from actorlite._rpc.messages import Ok, RefId
from actorlite._rpc.waiting import SpinCredit
from actorlite_transports.interface import Pair, Transport
from actorlite_transports.memory.arena import Arena

log = logging.getLogger("actorlite")


class TransferEngine:
    """Starts transfers, from any thread. Each runs in the queue of its producer.

    `state_lock` guards the counts and the shared fetches. The other tables change in single
    operations.
    """

    def __init__(
        self,
        links: LinkTable,
        reader: ReaderCapabilities,
        transports: Mapping[str, Transport],
        arena: Arena,
        liveness: LivenessCheck,
    ) -> None:
        self.io = links.io
        self.reader = reader
        self.transports = transports
        self.arena = arena  # that host tensors land in
        self.background = ThreadPool("gpu", most=32)  # for waits that no reader is waiting on
        self.spin_credit = SpinCredit()  # for snapshots that a producer's GPU is still writing
        self.copy_credit = SpinCredit()  # for copies of live tensors, and their producers' answers
        self.waiter = links.waiter
        self.queued = QueuedReads(links.io, self.background)
        self.holds = Holds()
        self.views = Views(links.io, self.background)
        # The descriptor of no bytes, for a destination that has work to do all the same.
        self.nothing = descriptors.of_nothing(reader.place)
        self.inline_bytes = 0  # that values have brought in their pickles
        self._links = links
        self._liveness = liveness
        self.producers: dict[str, Producer] = {}
        self._closing: list[ThreadPool] = []  # the queues of producers that have gone
        self._remote = weakref.WeakSet[Transfer]()  # the I/O thread's
        self._fetches: dict[tuple[RefId, str | None], list[Transfer]] = {}  # the leader is first
        self._received = Counter[str]()
        self._logged: set[str] = set()
        links.on_exit.append(self._forget)
        links.poller.add_takers({Ok: partial(take_ok, links.poller.settled)})

    def create(self, source: Source, destination: Destination) -> Transfer:
        """Return a transfer that does nothing until it is given to `start`."""
        return Transfer(self, self._producer(source.stored[0]), source, destination)

    def start(self, transfer: Transfer) -> None:
        """Begin a transfer. An interrupt leaves it either begun or not."""
        queue = transfer.producer.queue
        if not self._is_mappable(transfer):
            self.io.call(self.dispatch, transfer)
        elif not queue.has_idle_thread:
            self.io.call(transfer.start)  # starting a thread is no work for one that Ctrl-C can hit
        else:
            try:
                queue.enqueue(transfer.start, False, True)
            except RuntimeError:  # the queue has closed, as the producer has exited
                self.io.call(transfer.start)
        if self.io.closed:  # so it may have dropped that. A second start does nothing.
            transfer.start()

    def in_background(self, job: Callable[..., object], *args: object) -> None:
        """Hand over a wait for the GPU from a user's thread, which must start no thread."""
        if self.background.has_idle_thread:
            self.background.submit(job, *args)
        else:
            self.io.call(self.background.submit, job, *args)

    def dispatch(self, transfer: Transfer) -> None:
        """Start a transfer whose bytes cross a network, or let it follow one of the same object."""
        self._remote.add(transfer)
        if transfer.landed.done:
            return
        transfer.follow()
        with state_lock:
            fetch = self._fetches.setdefault(_key(transfer), [])
            leads = not fetch
            fetch.append(transfer)
        if leads:
            transfer.landed.subscribe(partial(self.io.call, self._on_leader_ended, transfer))
            transfer.start(leads=True)

    def take_followers(self, leader: Transfer) -> list[Transfer]:
        """End a shared fetch, and return those that were following it."""
        with state_lock:
            if self._fetches.get(_key(leader), [None])[0] is not leader:
                return []
            return self._fetches.pop(_key(leader))[1:]

    def on_stalled(self, producer: Producer, error: BaseException) -> None:
        """Fail the transfers in a silent producer's queue, or each would wait for it in turn."""
        for transfer in list(self._remote):
            if transfer.producer is producer:
                transfer.stop(error)

    def record(self, producer: Producer, moved: Moved, failed: list[RouteRefused]) -> None:
        self.count(moved)
        if failed:
            producer.remember(failed)
        for refusal in failed:
            if refusal.route not in self._logged:
                self._logged.add(refusal.route)
                peer = producer.link.peer
                log.warning("Tensors from %s take a slower route, for want of %s", peer, refusal)

    def count(self, moved: Moved) -> None:
        with state_lock:
            for route, nbytes in moved:
                self._received[route] += nbytes

    def received(self) -> dict[str, int]:
        with state_lock:
            inline = Counter(inline=self.inline_bytes)
            return dict(self._received.copy() + inline)  # without the routes that moved nothing

    @property
    def held_bytes(self) -> int:
        """Return the memory that received tensors hold, apart from what their libraries own."""
        return self.holds.nbytes + self.views.nbytes + self.arena.used

    def close(self) -> None:
        """Wait, for a bounded time, for the jobs that are left once the links have closed."""
        self.queued.end()
        for peer in list(self.producers):
            self._forget(peer)
        for pool in (*self._closing, self.background):
            pool.close()

    def _producer(self, peer: str) -> Producer:
        if (producer := self.producers.get(peer)) is None:
            producer = Producer(self._links.to(peer), self.reader, self._liveness)
            if producer.link.exit is not None or self.io.closed:
                producer.close()
            else:
                producer = self.producers.setdefault(peer, producer)
        return producer

    def _is_mappable(self, transfer: Transfer) -> bool:
        """Return whether a second read would cost no more than a copy of the first."""
        producer, descriptor = transfer.producer, transfer.descriptor
        if producer.is_self or (descriptor is not None and not descriptor.buffers):
            return True
        if descriptor is None:
            return False
        gpu = descriptor.buffers[0].gpu
        pair = Pair(descriptor.place, self.reader.place, False, gpu, gpu, True, True)
        try:
            return self.transports[producer.route(pair, transfer.source.forced).name].maps
        except NoRouteLeft:
            return True  # the transfer will say why

    def _on_leader_ended(self, leader: Transfer) -> None:
        for follower in self.take_followers(leader):
            if (error := leader.landed.error) is not None and leader.producer_failed:
                follower.stop(error)
            else:  # the failure was the leader's own, as when it was cancelled
                self.dispatch(follower)

    def _forget(self, peer: str) -> None:
        if (producer := self.producers.pop(peer, None)) is not None:
            producer.close()
            self._closing = [pool for pool in (*self._closing, producer.queue) if pool.is_running]


def _key(transfer: Transfer) -> tuple[RefId, str | None]:
    return transfer.source.stored, transfer.source.forced
