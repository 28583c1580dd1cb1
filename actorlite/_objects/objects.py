"""One process's side of the object system, put together."""

import pickle
import socket
from collections.abc import Callable, Iterable
from typing import Any

from actorlite._errors import ActorliteError, ObjectLostError, SerializationError
from actorlite._objects import blame
from actorlite._objects.pickling import Pickler
from actorlite._objects.pool import Pool
from actorlite._objects.reads import Reader
from actorlite._objects.refs import Cell, Packed, Ref
from actorlite._objects.self_waits import SelfWaits
from actorlite._objects.store import Store
from actorlite._objects.table import RefTable
from actorlite._wire.link import Link
from actorlite._wire.links import Links
from actorlite._wire.messages import AskStats, StatsReport
from actorlite._wire.threads import Helpers
from actorlite_transports.cuda_ipc import CudaIpc
from actorlite_transports.host import host_id
from actorlite_transports.interface import Transport
from actorlite_transports.local import Local
from actorlite_transports.routes import Wish
from actorlite_transports.shm import Shm
from actorlite_transports.snapshot import flatten_bytes
from actorlite_transports.tcp import Tcp

LARGEST_PICKLE = 1 << 20  # a larger one is stored like a tensor, and so delays no call
MOST_PARTS = 250_000  # refs, or tensors, in one value: their descriptions must fit a frame

_SCALARS = frozenset({type(None), bool, int, float})

# Called only on failure. Gives what was being done ("send ..."), and the value's named parts.
Describe = Callable[[], tuple[str, Iterable[tuple[str, object]]]]


def pack_scalars(parts: Iterable[object], value: object) -> Packed | None:
    """The short way for a `value` that is made of nothing but `parts`, if those are scalars."""
    if _SCALARS.issuperset(map(type, parts)):
        data = pickle.dumps(value, 5)
        if len(data) <= LARGEST_PICKLE:
            return Packed(data)
    return None


class Objects:
    def __init__(
        self, links: Links, gpus: tuple[str, ...], routes: tuple[str, ...], limit: int | None
    ) -> None:
        tcp = Tcp(self._connect)
        transports: dict[str, Transport]
        transports = {"local": Local(), "shm": Shm(), "cuda_ipc": CudaIpc(), "tcp": tcp}
        self.links = links
        self.routes = routes
        self.store_limit = limit
        self.forked = False  # this is a copy in a forked child
        self.self_waits = SelfWaits()
        self.table = RefTable(self, links)
        self._helpers = Helpers("store")
        self._pool = Pool(links, transports, self._helpers)
        self._store = Store(links, self.table, self._pool.arenas, transports, self._helpers, limit)
        wish = Wish(host_id(), gpus, routes)
        self.reader = Reader(links, self.table, self._pool, transports, self.self_waits, wish)
        links.on_bulk = tcp.serve
        links.handlers[AskStats] = self._on_ask_stats

    def pack(
        self,
        value: object,
        describe: Describe,
        refs: list[Ref[Any]] | None = None,
        keep: bool = False,
    ) -> Packed:
        """Snapshot a value on the calling thread. `refs` are further ones for it to carry.

        With `keep`, it counts as an object of this process's store even if all of it is inline.
        """
        if not keep and (packed := pack_scalars((value,), value)):
            return packed
        pickler = Pickler(refs or [])
        try:
            pickler.dump(value)
        except (ActorliteError, MemoryError):
            raise
        except Exception as error:
            raise blame.explain(*describe(), error) from error
        chunks: list[Any] = pickler.chunks
        flats, refs = pickler.flats, pickler.refs
        if len(chunks) > 1:
            chunks = [c.raw() if type(c) is pickle.PickleBuffer else c for c in chunks]
        if sum(map(len, chunks)) > LARGEST_PICKLE:
            flats.append(flatten_bytes(chunks))
            data = b""
        else:
            data = b"".join(chunks)
        if not (flats or refs or keep):
            return Packed(data)
        self._check_parts(refs, len(flats), describe)
        storage = None
        if flats or keep:
            storage = self._store.add(flats, pickler.inline_bytes if keep and data else 0)
        return Packed(data, tuple(refs), storage._id if storage and flats else None, storage)

    def put(self, value: object) -> Ref[Any]:
        packed = self.pack(value, lambda: ("put this value", [("value", value)]), keep=True)
        return self.ref_to(packed)

    def ref_to(self, packed: Packed) -> Ref[Any]:
        cell = Cell()
        cell.settle(packed)
        return Ref(self, (self.links.me, self.links.next_id()), cell)

    def close(self, readers_gone: bool) -> None:
        """After the links have closed. It blocks, for a bounded time."""
        self.reader.helpers.close()
        self._helpers.close()
        self.table.close()
        self._store.close()
        self._pool.close(readers_gone)

    def _check_parts(self, refs: list[Ref[Any]], tensors: int, describe: Describe) -> None:
        if max(len(refs), tensors) > MOST_PARTS:
            raise SerializationError(
                f"Cannot {describe()[0]}: it holds {len(refs):,} refs and {tensors:,} tensors, and "
                f"the limit is {MOST_PARTS:,} of each. Split it, or stack the tensors."
            )
        for ref in refs:
            if ref._objects is not self:
                raise ObjectLostError(
                    f"Cannot {describe()[0]}: {ref!r} belongs to a runtime that has been shut "
                    "down. Make the value again in this one."
                )

    def _connect(self, peer: str) -> socket.socket:
        opening = self.links.io.run(self.links.open_bulk, peer)
        opening.block()
        if opening.failure is not None:
            raise ConnectionError(opening.failure.message)
        return opening.value

    def _on_ask_stats(self, link: Link, ask: AskStats) -> None:
        self.table.collect()
        reserved = sum(arena.reserved for arena in self._pool.arenas.of_store())
        store = self._store
        link.send(
            StatsReport(ask.id, store.objects, store.nbytes, reserved, self.reader.received())
        )
