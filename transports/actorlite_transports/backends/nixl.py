"""Implements the "nixl" route, which makes one-sided reads of host or GPU memory through UCX."""

import contextlib
import ctypes
import functools
import importlib.util
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import msgspec

from actorlite_transports.backends import nixl_targets
from actorlite_transports.backends.nixl_agent import (
    CHANGED,
    Agent,
    Memory,
    Move,
    Prepared,
    Remote,
    Ticket,
)
from actorlite_transports.backends.nixl_setup import PACKAGES
from actorlite_transports.errors import Stalled, Unavailable
from actorlite_transports.interface import (
    Context,
    Export,
    Pair,
    Quote,
    Range,
    Submission,
    Transport,
)
from actorlite_transports.memory import cuda, device
from actorlite_transports.memory.device import DeviceSlab, PeerDeviceSlab
from actorlite_transports.memory.host import host_id
from actorlite_transports.memory.region import Region, copy_on_host, split

BOUNCE_BYTES = 8 << 20  # of each of two

_ANCHOR_BYTES = 2 << 20  # the least that has an IPC handle of its own
_SLOWEST = 100e6  # bytes a second; NIXL reports no progress, so size extends the deadline
_AFTER_LOSS = 1.0  # seconds for UCX to notice by itself that a peer has gone
_SET_TIMER_SLACK = 29  # PR_SET_TIMERSLACK

_prctl = ctypes.PyDLL(None).prctl


class _Handle(msgspec.Struct, array_like=True, frozen=True, gc=False):
    remote: Remote
    kernel: str
    ipc: bytes | None  # CUDA's handle, for memory on a GPU
    anchor: Remote | None  # likewise: see `_read_anchor`


_decode = msgspec.msgpack.Decoder(_Handle).decode


class Nixl(Transport):
    """Reads registered regions. Threads share its tables through single operations.

    UCX decides as an agent starts whether it may emulate reads. So there are two, each started on
    first need: `agent` for reads that have no other route, and `_strict` for the rest.
    """

    name = extra = "nixl"
    trials: ClassVar = {
        "host": "Check UCX_TLS, and any other UCX_ setting.",
        "GPU": "Leave UCX_CUDA_IPC_ENABLE_GET_ZCOPY unset or on, and cuda_ipc in UCX_TLS.",
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.agent, self._strict = self._agents = [
            Agent(context.interface, on) for on in (True, False)
        ]
        self._kept = {each: nixl_targets.KeptTargets(each, context.later) for each in self._agents}
        self._exported: dict[int, tuple[Agent, str, bytes]] = {}  # with its name, and the handle
        self._proven: dict[str, set[tuple[bool, str | None]]] = {}  # kinds of read, by peer
        self._anchored: set[tuple[str, str]] = set()  # our GPU, and the peer's agent
        self._deadlines: dict[Ticket, float] = {}
        self._kernel = host_id().partition("/")[0]
        self._mapped: dict[str, dict[int, Region | None]] = {}  # see `_keep_mapped`
        self._stragglers: set[threading.Thread] = set()

    @staticmethod
    def quote(pair: Pair) -> Quote | str:
        if pair.same_process:
            return "works only between two processes"
        near = pair.same_host or (pair.between_gpus and pair.same_kernel)
        # Without RDMA, UCX reaches another host by a TCP that is slower than ours.
        cost = 30 if near or (pair.producer.rdma and pair.reader.rdma) else 60
        if pair.source_gpu is None:
            return Quote(cost, None, staged=False)
        # NIXL accepts GPU memory that has no IPC handle, and then reads it at 0.4 GB/s.
        return Quote(cost, pair.target_gpu, staged=not (pair.mappable and pair.target_gpu))

    @staticmethod
    def is_installed() -> bool:
        return any(map(importlib.util.find_spec, PACKAGES))

    def counters(self) -> dict[str, int]:
        return {
            "nixl_regions": sum(agent.regions for agent in self._agents),
            "nixl_registrations": sum(agent.registrations for agent in self._agents),
        }

    def reader_holds(self, region: Region) -> bool:
        return region.gpu is not None  # see `_keep_mapped`

    def exports_at_once(self, region: Region) -> bool:
        agent, name, _ = self._exported.get(region.id, (self.agent, None, b""))
        return name == agent.name

    def export(self, region: Region) -> bytes:
        if not self.exports_at_once(region):
            agent, gpu = self._offering, region.gpu
            with _unless_changed(), cuda.on_if_any(gpu):
                anchor = agent.offer_for_good(_memory(_anchor(gpu))) if gpu else None
                remote = agent.offer(_memory(region), region.id)
            handle = _Handle(remote, self._kernel, region.handle if gpu else None, anchor)
            self._exported[region.id] = agent, remote.agent, msgspec.msgpack.encode(handle)
        return self._exported[region.id][2]

    @functools.cached_property
    def _offering(self) -> Agent:
        return self.agent if self.agent.name else self._strict

    def must_release(self, region: Region) -> bool:
        return region.id in self._exported

    def release(self, region: Region) -> None:
        if (exported := self._exported.pop(region.id, None)) is not None:
            with cuda.on_if_any(region.gpu):
                exported[0].withdraw(_memory(region), region.id)

    def submit(self, peer: str, export: Export, ranges: Sequence[Range], stream: int) -> None:
        if export.lands_on is not None:
            self.prepare(peer, [(export, ranges)])(stream)
            return
        remote = _decode(export.handle).remote
        with self._reading(peer, export, remote) as agent:
            self._read_by_bounce(agent, peer, remote, ranges)

    def prepare(self, peer: str, reads: Sequence[tuple[Export, Sequence[Range]]]) -> Submission:
        first, handles = reads[0][0], [_decode(export.handle) for export, _ in reads]
        if (gpu := first.lands_on) is None or len({each.remote.agent for each in handles}) > 1:
            return super().prepare(peer, reads)
        ranges = [(each.remote, its) for each, (_, its) in zip(handles, reads, strict=True)]
        is_near = handles[0].kernel == self._kernel

        @functools.cache
        def located() -> tuple[Prepared, dict[Memory, nixl_targets.Pieces], device.Serials]:
            moves, targets = nixl_targets.moves_into(gpu, ranges)
            pieces = (piece for its in targets.values() for piece in its)
            return Prepared(moves), targets, device.Serials(gpu, pieces)

        def submit(stream: int) -> None:
            if not located()[2].unchanged():
                located.cache_clear()
            read, targets, _ = located()
            for handle, (export, _) in zip(handles, reads, strict=True) if is_near else ():
                if handle.ipc is not None:
                    self._keep_mapped(peer, export, gpu, handle.ipc)
            # UCX writes on a stream of its own, and earlier kernels may still use this memory.
            cuda.drain(gpu, stream)
            with self._reading(peer, first, handles[0].remote) as agent, cuda.on(gpu):
                if is_near and (anchor := handles[0].anchor) is not None:
                    self._read_anchor(agent, peer, gpu, anchor)
                self._transfer(agent, peer, read, lambda: self._kept[agent].keep(gpu, targets))

        return submit

    def forget(self, peer: str, region: int | None = None) -> None:
        if region is not None:
            self._mapped.get(peer, {}).pop(region, None)
        else:
            self._mapped.pop(peer, None)
            self._proven.pop(peer, None)
            for ticket in list(self._deadlines):
                if ticket.peer.name == peer:
                    self._deadlines[ticket] = time.monotonic() + _AFTER_LOSS
            for agent in self._agents:
                agent.forget(peer)

    def trim(self) -> None:
        for kept in self._kept.values():
            kept.clear()

    def close(self) -> None:
        for agent in self._agents:
            agent.stop()
        for thread in list(self._stragglers):
            thread.join()
        self._mapped.clear()

    @contextlib.contextmanager
    def _reading(self, peer: str, export: Export, remote: Remote) -> Iterator[Agent]:
        """Give the agent for a read, and say what its failure means."""
        agent = self.agent if export.last_resort else self._strict
        proven, kind = self._proven.setdefault(peer, set()), (remote.memory.on_gpu, export.lands_on)
        try:
            with _unless_changed():
                yield agent
        except (Unavailable, Stalled):
            raise
        except Exception as error:
            # UCX reports a read that it will not emulate as a lost connection.
            if agent.emulates or kind in proven or isinstance(error, OSError | MemoryError):
                raise ConnectionError(f"the read failed: {error}") from None
            raise Unavailable(f"UCX has no direct way to read this memory ({error})") from None
        if not agent.emulates:
            proven.add(kind)

    def _read_anchor(self, agent: Agent, peer: str, gpu: str, anchor: Remote) -> None:
        """Read a byte of a small region before any other of a peer's GPU.

        UCX maps the first that it meets, to see whether it can, and never unmaps that one.
        """
        if (gpu, anchor.agent) not in self._anchored:
            ours = _memory(_anchor(gpu))
            agent.offer_for_good(ours)
            self._transfer(agent, peer, Prepared([Move(ours, ours.address, anchor, 0, 1)]))
            self._anchored.add((gpu, anchor.agent))

    def _keep_mapped(self, peer: str, export: Export, gpu: str, handle: bytes) -> None:
        """Keep a peer's GPU region mapped, so that UCX's own mapping for each read is free.

        CUDA counts the opens of a handle. UCX's cache of mappings is turned off, because it never
        lets go of a peer's memory.
        """
        mapped = self._mapped.setdefault(peer, {})
        if export.region not in mapped:
            try:
                mapped[export.region] = PeerDeviceSlab(gpu, handle, export.size)
            except Unavailable:
                mapped[export.region] = None  # UCX has other ways between two GPUs

    def _read_by_bounce(
        self, agent: Agent, peer: str, remote: Remote, ranges: Sequence[Range]
    ) -> None:
        """Read host memory into two buffers of ours in turn, and copy on from the idle one.

        Over TCP the peer sends the bytes, so a read stalls with it and cannot be called off. It can
        keep our buffers for as long as that takes. NIXL does not say what carries a read, so all
        host reads come this way.
        """
        total = sum(each.nbytes for each in ranges)
        size = min(total, BOUNCE_BYTES)
        buffer = ctypes.create_string_buffer(min(total, 2 * size))
        bounce = Memory(ctypes.addressof(buffer), len(buffer), on_gpu=False)
        landed: list[tuple[int, int, int]] = []

        def meanwhile() -> None:
            agent.share([bounce], meanwhile)
            copy_on_host(landed)

        try:
            for turn, share in enumerate(split([(at, of, n) for of, at, n in ranges], size)):
                moves, onward, here = [], [], bounce.address + turn % 2 * size
                for target, offset, nbytes in share:
                    moves.append(Move(bounce, here, remote, offset, nbytes))
                    onward.append((target, here, nbytes))
                    here += nbytes
                self._transfer(agent, peer, Prepared(moves), meanwhile, expendable=buffer)
                landed = onward
        finally:
            agent.withdraw(bounce, meanwhile)
        copy_on_host(landed)

    def _transfer(
        self,
        agent: Agent,
        peer: str,
        read: Prepared,
        meanwhile: Callable[[], None] = lambda: None,
        expendable: object = None,
    ) -> None:
        ticket, began = agent.begin(peer, read), time.monotonic()
        self._deadlines[ticket] = began + self._context.timeout + read.nbytes / _SLOWEST
        left_running = False
        _prctl(_SET_TIMER_SLACK, ctypes.c_ulong(1000))  # this helper's naps would be 50 µs too long
        try:
            meanwhile()
            while not agent.is_done(ticket):
                now = time.monotonic()
                if now > self._deadlines[ticket]:
                    if left_running := expendable is not None:
                        self._leave_running(agent, ticket, expendable)
                    else:
                        agent.stop(because_of=ticket)
                    raise Stalled(now - began)
                time.sleep(min((now - began) / 64, 0.002))  # late by 2% at most, and never spinning
        finally:
            del self._deadlines[ticket]
            if not left_running:
                agent.end(ticket)

    def _leave_running(self, agent: Agent, ticket: Ticket, buffer: object) -> None:
        def wait(buffer: object) -> None:
            with contextlib.suppress(Exception):
                while not agent.is_done(ticket):
                    time.sleep(0.1)
            agent.end(ticket)
            self._stragglers.discard(thread)

        thread = threading.Thread(target=wait, args=[buffer], name="actorlite-nixl", daemon=True)
        try:
            self._stragglers.add(thread)
            thread.start()
        except RuntimeError:  # with no thread to keep the buffer, only this stops the writes
            self._stragglers.discard(thread)
            agent.stop(because_of=ticket)


def _memory(region: Region) -> Memory:
    return Memory(region.address, region.size, region.gpu is not None, region.serial)


@functools.cache
def _anchor(gpu: str) -> Region:
    return DeviceSlab(gpu, _ANCHOR_BYTES)


@contextlib.contextmanager
def _unless_changed() -> Iterator[None]:
    try:
        yield
    except CHANGED as error:
        text = f"this NIXL's bindings are not those of 1.5, which actorlite knows ({error})"
        raise Unavailable(text) from None
