"""Implements the "nixl" route, which makes one-sided reads of host or GPU memory through UCX."""

import contextlib
import ctypes
import importlib.util
import threading
import time
from collections.abc import Sequence
from typing import ClassVar

import msgspec

from actorlite_transports.backends.nixl_agent import Agent, Memory, Move, Remote, Ticket
from actorlite_transports.backends.nixl_setup import PACKAGES
from actorlite_transports.errors import Stalled, Unavailable
from actorlite_transports.interface import Context, Export, Pair, Quote, Range, Transport
from actorlite_transports.memory import cuda
from actorlite_transports.memory.device import PeerDeviceSlab
from actorlite_transports.memory.host import host_id
from actorlite_transports.memory.region import Region, copy_on_host, split

BOUNCE_BYTES = 16 << 20

_SLOWEST = 100e6  # bytes a second; NIXL reports no progress, so size extends the deadline
_AFTER_LOSS = 1.0  # seconds for UCX to notice by itself that a peer has gone
_SET_TIMER_SLACK = 29  # PR_SET_TIMERSLACK

_prctl = ctypes.PyDLL(None).prctl


class _Handle(msgspec.Struct, array_like=True, frozen=True, gc=False):
    remote: Remote
    kernel: str
    ipc: bytes | None  # CUDA's handle, for memory on a GPU


class Nixl(Transport):
    """Reads registered regions. Threads share its tables through single operations."""

    name = extra = "nixl"
    trials: ClassVar = {
        "host": "Check UCX_TLS, and any other UCX_ setting.",
        "GPU": "Leave UCX_CUDA_IPC_ENABLE_GET_ZCOPY unset or on, and cuda_ipc in UCX_TLS.",
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.agent = Agent(context.interface)
        self._exported: dict[int, tuple[str, bytes]] = {}  # by region: the agent, and the handle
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
        return {"nixl_regions": self.agent.regions, "nixl_registrations": self.agent.registrations}

    def reader_holds(self, region: Region) -> bool:
        return region.gpu is not None  # see `_keep_mapped`

    def exports_at_once(self, region: Region) -> bool:
        return self._exported.get(region.id, (None,))[0] == self.agent.name

    def export(self, region: Region) -> bytes:
        if not self.exports_at_once(region):
            with cuda.on_if_any(region.gpu):
                remote = self.agent.offer(_memory(region), region.id)
            handle = _Handle(remote, self._kernel, region.handle if region.gpu else None)
            self._exported[region.id] = remote.agent, msgspec.msgpack.encode(handle)
        return self._exported[region.id][1]

    def must_release(self, region: Region) -> bool:
        return region.id in self._exported

    def release(self, region: Region) -> None:
        self._exported.pop(region.id, None)
        if self.agent.regions:
            with cuda.on_if_any(region.gpu):
                self.agent.withdraw(_memory(region), region.id)

    def submit(self, peer: str, export: Export, copies: Sequence[Range], stream: int) -> None:
        handle, gpu = msgspec.msgpack.decode(export.handle, type=_Handle), export.lands_on
        remote = handle.remote
        if gpu is not None:
            if handle.ipc is not None and handle.kernel == self._kernel:
                self._keep_mapped(peer, export, gpu, handle.ipc)
            # UCX writes on a stream of its own, and earlier kernels may still use this memory.
            cuda.drain(gpu, stream)
        try:
            if gpu is None:
                self._read_by_bounce(peer, remote, copies)
                return
            moves = [Move(Memory(at, n, on_gpu=True), at, offset, n) for offset, at, n in copies]
            with cuda.on(gpu):
                self._transfer(peer, remote, moves)
        except (Unavailable, Stalled):
            raise
        except Exception as error:
            raise ConnectionError(f"the read failed: {error}") from None

    def forget(self, peer: str, region: int | None = None) -> None:
        if region is not None:
            self._mapped.get(peer, {}).pop(region, None)
        else:
            self._mapped.pop(peer, None)
            for ticket in list(self._deadlines):
                if ticket.peer.name == peer:
                    self._deadlines[ticket] = time.monotonic() + _AFTER_LOSS
            self.agent.forget(peer)

    def close(self) -> None:
        self.agent.stop()
        for thread in list(self._stragglers):
            thread.join()
        self._mapped.clear()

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

    def _read_by_bounce(self, peer: str, remote: Remote, copies: Sequence[Range]) -> None:
        """Read host memory into a buffer of ours, and copy it on from there.

        Over TCP the peer sends the bytes, so a read stalls with it and cannot be called off. It can
        keep our buffer for as long as that takes. NIXL does not say what carries a read, so all
        host reads come this way.
        """
        size = min(sum(copy.nbytes for copy in copies), BOUNCE_BYTES)
        buffer = ctypes.create_string_buffer(size)
        bounce = Memory(ctypes.addressof(buffer), size, on_gpu=False)
        for share in split([(at, offset, n) for offset, at, n in copies], size):
            moves, onward, here = [], [], bounce.address
            for target, offset, nbytes in share:
                moves.append(Move(bounce, here, offset, nbytes))
                onward.append((target, here, nbytes))
                here += nbytes
            self._transfer(peer, remote, moves, expendable=buffer)
            copy_on_host(onward)

    def _transfer(
        self, peer: str, remote: Remote, moves: list[Move], expendable: object = None
    ) -> None:
        ticket, began = self.agent.begin(peer, remote, moves), time.monotonic()
        self._deadlines[ticket] = (
            began + self._context.timeout + sum(m.nbytes for m in moves) / _SLOWEST
        )
        left_running = False
        _prctl(_SET_TIMER_SLACK, ctypes.c_ulong(1000))  # this helper's naps would be 50 µs too long
        try:
            while not self.agent.is_done(ticket):
                now = time.monotonic()
                if now > self._deadlines[ticket]:
                    if left_running := expendable is not None:
                        self._leave_running(ticket, expendable)
                    else:
                        self.agent.stop(because_of=ticket)
                    raise Stalled(now - began)
                time.sleep(min((now - began) / 64, 0.002))  # late by 2% at most, and never spinning
        finally:
            del self._deadlines[ticket]
            if not left_running:
                self.agent.end(ticket)

    def _leave_running(self, ticket: Ticket, buffer: object) -> None:
        def wait(buffer: object) -> None:
            with contextlib.suppress(Exception):
                while not self.agent.is_done(ticket):
                    time.sleep(0.1)
            self.agent.end(ticket)
            self._stragglers.discard(thread)

        thread = threading.Thread(target=wait, args=[buffer], name="actorlite-nixl", daemon=True)
        try:
            self._stragglers.add(thread)
            thread.start()
        except RuntimeError:  # with no thread to keep the buffer, only this stops the writes
            self._stragglers.discard(thread)
            self.agent.stop(because_of=ticket)


def _memory(region: Region) -> Memory:
    return Memory(region.address, region.size, region.gpu is not None, region.serial)
