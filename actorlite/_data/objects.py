"""Puts together one process's store, reader, transfer engine and transports."""

import asyncio
import contextlib
import os
import pickle
import socket
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import msgspec

from actorlite._core.future import Future, settled
from actorlite._core.threads import ThreadPool
from actorlite._data import empty
from actorlite._data.descriptors import LARGEST_IN_A_MESSAGE
from actorlite._data.engine import TransferEngine
from actorlite._data.live import Live
from actorlite._data.pool import MemoryPool
from actorlite._data.producer import ReaderCapabilities
from actorlite._data.reader import Reader
from actorlite._data.server import ObjectServer
from actorlite._data.snapshot import Snapshot, flatten_bytes
from actorlite._data.store import Store, StoredObject
from actorlite._errors import (
    ActorliteError,
    ObjectLostError,
    SerializationError,
    Unsendable,
)
from actorlite._refs.forwarding import Forwarder
from actorlite._refs.ref import Lifetime, Packed, Ref, ResultSlot
from actorlite._rpc import addresses, watchdog
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import Link
from actorlite._rpc.liveness import LivenessCheck
from actorlite._rpc.messages import AskStats, Settings, StatsReport, Trim
from actorlite._rpc.peers import address_of
from actorlite._serialize import blame, pickling
from actorlite_transports import registry
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.interface import Context
from actorlite_transports.memory.arena import Block

LARGEST_PICKLE = 1 << 20  # a larger one is stored like a tensor, and so delays no call
MOST_PARTS = 250_000  # refs, or tensors, in one value: their descriptions must fit a frame

_SCALARS = frozenset({type(None), bool, int, float})
_TEXT, _SHORT_TEXT = (str, bytes), 4096
_FLUSH_TIMEOUT = 0.05  # seconds that an allocation waits for dropped objects to be freed
_ROWS, _FEW = frozenset({tuple, list}), 16

# Called only on failure. Gives what was being done ("send ..."), and the value's named parts.
Describe = Callable[[], tuple[str, Iterable[tuple[str, object]]]]


def pickle_scalars(parts: Iterable[Any], value: object) -> bytes | None:
    """Pickle a value the quick way if its `parts` are all scalars, or else return None."""
    for part in parts:
        if type(part) not in _SCALARS and (type(part) not in _TEXT or len(part) > _SHORT_TEXT):
            return None
    data = pickle.dumps(value, 5)
    return data if len(data) <= LARGEST_PICKLE else None


def _pickle_row(value: Any) -> bytes | None:
    is_row = type(value) in _ROWS and len(value) <= _FEW
    return pickle_scalars(value if is_row else (value,), value)


class _Pickled(msgspec.Struct):
    data: bytes  # empty if it is so large that it is the last of the buffers
    refs: list[Ref[Any]]
    buffers: list[Buffer]
    inline_bytes: int
    placed: dict[int, Block] = {}  # see `empty.hand_over` for these two
    spent: list[object] = []


class Objects:
    """Packs, stores and reads the values of one process."""

    def __init__(self, links: LinkTable, name: str, gpus: tuple[str, ...], settings: Settings):
        self.links = links
        self.settings = settings

        self.hand_on: Callable[[Packed], Packed] | None = None  # moves a result to another store
        self.on_close: list[Callable[[], None]] = []

        address = address_of(links.me)[0]
        interface = partial(addresses.interface_of, address)
        timeout = settings.read_timeout
        self._transports = {
            name: kind(Context(timeout, interface, partial(self._connect, name), self._later))
            for name, kind in registry.TRANSPORTS.items()
        }
        transports, place = self._transports, registry.here()
        self.name = f"{name} (pid {os.getpid()})"
        self._helpers = ThreadPool("store")
        self.pool = MemoryPool(
            links, transports, self._helpers, lambda: self.table.flush(_FLUSH_TIMEOUT)
        )
        routes = (*registry.ALWAYS_ON, *settings.transports)
        capabilities = ReaderCapabilities(self.name, links.me, place, routes)
        liveness = LivenessCheck(links, settings.read_timeout)
        self.engine = TransferEngine(
            links, capabilities, transports, self.pool.arenas.landing, liveness
        )
        self.reader = Reader(links, self.engine, liveness, gpus)
        self.table = self.reader.table
        self.self_waits = self.table.self_waits
        self.forwarder = Forwarder(links, self.table)
        self.store = Store(
            links.io, self.table, self.pool, self._helpers, place, settings.store_limit
        )
        self.server = ObjectServer(links, self.store, self.pool, transports, self._helpers)
        self.on_trim: list[Callable[[], None]] = [self.store.allocations.trim]
        links.on_bulk = lambda sock: links.io.start(self._hand_to_transport(sock))
        links.handlers.update({AskStats: self._on_ask_stats, Trim: self._on_trim})

    def pack(
        self,
        value: Any,
        describe: Describe,
        refs: list[Ref[Any]] | None = None,
        put: str = "",
        copy: bool = True,
    ) -> Packed:
        """Snapshot a value on the calling thread. `refs` are further ones for it to carry.

        `put` says where al.put() was called. That makes an object of the store even if all of it
        is inline, so that it can be revoked.
        """
        if not (put or refs) and (data := _pickle_row(value)):
            return Packed(data)
        return self._store(self._pickle(value, describe, refs or [], copy), describe, put, copy)

    def pack_result(self, box: list[Any], describe: Describe, is_idle: bool = False) -> Packed:
        """Pack the one value in `box`, and take it out. See `Store.add` for `is_idle`.

        If the caller has no other reference to it, its tensors from `al.empty` are handed over.
        """
        if data := _pickle_row(box[0]):
            return Packed(data)
        parts = self._pickle(box[0], describe, [], True)
        if parts.buffers:
            parts.placed, parts.spent = empty.hand_over(self.store, parts.buffers, box.clear)
        packed = self._store(parts, describe, "", True, is_idle and self.hand_on is None)
        return packed if packed.stored is None or self.hand_on is None else self.hand_on(packed)

    def _pickle(
        self, value: Any, describe: Describe, refs: list[Ref[Any]], inline: bool
    ) -> _Pickled:
        try:
            chunks, buffers, inline_bytes = pickling.dump(value, refs, inline)
        except (ActorliteError, MemoryError, Unsendable):
            raise
        except Exception as error:
            raise blame.explain(*describe(), error) from error
        if len(chunks) > 2:
            chunks = [c.raw() if type(c) is pickle.PickleBuffer else c for c in chunks]
        if sum(map(len, chunks)) > LARGEST_PICKLE:
            return _Pickled(b"", refs, [*buffers, flatten_bytes(chunks)], 0)
        return _Pickled(b"".join(chunks), refs, buffers, inline_bytes)

    def _store(
        self,
        parts: _Pickled,
        describe: Describe,
        put: str,
        copy: bool,
        is_idle: bool = False,
    ) -> Packed:
        data, refs, buffers = parts.data, parts.refs, parts.buffers
        if not (buffers or refs or put):
            return Packed(data)
        self.check_parts(refs, len(buffers), describe)
        if not (buffers or put):
            return Packed(data, tuple(refs))
        arenas, sizes = self.pool.arenas, [buffer.layout.nbytes for buffer in buffers]
        nbytes = counted = sum(sizes)
        if not buffers:
            contents = self.store.nothing
        elif copy:
            contents = snapshot = Snapshot(arenas, buffers, parts.placed)
            snapshot.in_flight, parts.spent = parts.spent, []
        else:
            placed = empty.blocks_of(self.store, buffers)
            contents = Live(arenas, self.store.allocations, buffers, placed)
            counted -= sum(sizes[index] for index in placed)  # the store counts those already
        counted += parts.inline_bytes if put else 0
        storage, descriptor = self.store.add(contents, counted, put or describe()[0], is_idle)
        descriptor = descriptor if len(descriptor) <= LARGEST_IN_A_MESSAGE else b""
        return Packed(data, tuple(refs), storage._id, storage, descriptor, nbytes, contents.live)

    def put(self, value: object, copy: bool, where: str) -> Ref[Any]:
        def describe() -> tuple[str, list[tuple[str, object]]]:
            return "put this value", [("value", value)]

        return self.ref_to(self.pack(value, describe, put=where, copy=copy))

    def ref_to(self, packed: Packed) -> Ref[Any]:
        slot = ResultSlot()
        slot.settle(packed)
        return Ref(self.reader, (self.links.me, -self.links.next_id()), slot)

    def token(self, on_end: Callable[[int], object]) -> Ref[Any]:
        """Make a ref with no value. Once no process has it, the I/O thread is given its number."""
        number, slot = -self.links.next_id(), Lifetime()
        slot.close = partial(self.links.io.call, on_end, number)
        return Ref(self.reader, (self.links.me, number), slot)

    def revoke(self, ref: Ref[Any], timeout: float | None) -> Future[None]:
        owner, number = ref._id
        if owner != self.links.me or number > 0 or ref._keys:
            raise ValueError(
                f"al.revoke() takes a ref that this process made with al.put(), and {ref!r} is "
                "not one. Revoke it in the actor that put it; a call's result goes with its refs."
            )
        packed = ref._slot.value
        if packed is None or packed.stored is None:
            return settled(None)
        return self.withdraw(packed.stored[1], ref, timeout)

    def withdraw(self, number: int, name: object, timeout: float | None) -> Future[None]:
        """Revoke a stored object. The future is settled once nobody reads it and it is freed."""
        if (stored := self.store.revoke(number)) is None:
            return settled(None)
        assert stored.unused is not None
        if stored.unused.done:
            return stored.unused.value
        return self.links.io.run(self._await_readers, str(name), stored, timeout)

    async def _await_readers(self, name: str, stored: StoredObject, timeout: float | None) -> None:
        assert stored.unused is not None
        try:
            async with asyncio.timeout(timeout):
                await stored.unused
        except TimeoutError:
            readers = ", ".join(self.server.readers_of(stored)) or "a process on this host"
            raise TimeoutError(
                f"{name} was still being read or viewed after {timeout} s, by {readers}. It stays "
                "revoked, and is freed when they let go. Do not change its tensors yet."
            ) from None
        await stored.unused.value

    def close(self, readers_gone: bool) -> None:
        """Free everything, after the links have closed. This blocks for a bounded time."""
        while self.on_close:
            self.on_close.pop()()
        self.reader.close()
        self.engine.close()
        self._helpers.close()
        self.table.close()
        self.store.close()
        self.pool.close(not self.server.close() and readers_gone, empty.regions_in_use())
        self.engine.holds.close()  # last, so that it finds the slabs orphaned

    def check_parts(self, refs: list[Ref[Any]], tensors: int, describe: Describe) -> None:
        if max(len(refs), tensors) > MOST_PARTS:
            raise SerializationError(
                f"Cannot {describe()[0]}: it holds {len(refs):,} refs and {tensors:,} tensors, and "
                f"the limit is {MOST_PARTS:,} of each. Split it, or stack the tensors."
            )
        for ref in refs:
            if ref._resolver is not self.reader:
                raise ObjectLostError(
                    f"Cannot {describe()[0]}: {ref!r} belongs to a runtime that has been shut "
                    "down. Make the value again in this one."
                )

    def _later(self, seconds: float, job: Callable[[], None]) -> None:
        io = self.links.io
        io.call(io.loop.call_later, seconds, self._helpers.submit, job)

    def _connect(self, route: str, peer: str) -> socket.socket:
        """Dial a peer for a transport. The first byte says which one."""
        opening = self.links.io.run(self.links.open_bulk, peer)
        if not opening.block(self.settings.read_timeout):
            opening.subscribe(lambda: None if opening.error else opening.value.close())
            raise TimeoutError
        if opening.error is not None:
            raise ConnectionError(str(opening.error))
        opening.value.send(bytes([list(self._transports).index(route)]))
        return opening.value

    async def _hand_to_transport(self, sock: socket.socket) -> None:
        with contextlib.ExitStack() as closing, contextlib.suppress(OSError):
            closing.enter_context(sock)
            # Or a reader on a host that is cut off would hold a thread, and a region, for minutes.
            if not addresses.is_loopback(sock.getsockname()[0]):
                limit = max(self.settings.read_timeout, self.settings.host_timeout)
                watchdog.give_up_after(sock, limit)
            if chosen := await self.links.io.loop.sock_recv(sock, 1):
                sock.setblocking(True)
                closing.pop_all()
                list(self._transports.values())[chosen[0]].serve(sock)

    def _on_ask_stats(self, link: Link, ask: AskStats) -> None:
        self.table.collect()
        stored = self.store.objects, self.store.nbytes, self.pool.reserved
        counters = {k: n for each in self._transports.values() for k, n in each.counters().items()}
        read = self.engine.received(), self.engine.held_bytes
        link.send(StatsReport(ask.id, *stored, *read, counters))

    def _on_trim(self, link: Link, trim: Trim) -> None:
        link.confirm(trim.id, self.links.io.run(self._trim))

    async def _trim(self) -> None:
        self.table.collect()
        for drop_cache in self.on_trim:
            drop_cache()
        self.table.collect()
        await self.engine.holds.flush()
        await self.pool.trim()
