"""Turns a source into a version's parts, in the process that publishes it."""

import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from actorlite._core.future import Future, has_failed, until
from actorlite._core.lock import state_lock
from actorlite._core.threads import ThreadPool
from actorlite._data.objects import Objects
from actorlite._errors import (
    TransferError,
)
from actorlite._rpc.link import Link, Request
from actorlite._rpc.messages import (
    Announce,
    ClaimRelay,
    Failure,
    Numbered,
    Ok,
    Quit,
    RefId,
    RelayClaimed,
    Subscribe,
)
from actorlite._weights import attachments, version_table
from actorlite._weights.buckets import Bucket
from actorlite._weights.casts import FloatType
from actorlite._weights.manifest import ManifestWriter, ShardLayout
from actorlite._weights.named import Named, check_count, describe, laid_out
from actorlite._weights.sources import SourcePlan
from actorlite._weights.version import PublishOptions, Version, was_changed
from actorlite._worker.context import own_rank
from actorlite_transports.arrays import libraries, tensors
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.arrays.streams import await_pinned, current_streams
from actorlite_transports.memory import cuda, layout
from actorlite_transports.memory.batch import Batch

Packing = Generator[Future[Any], None, None]  # its driver waits for each future that it yields

_FIRST_BLOCK = 1 << 20  # of a snapshot of a lazy source, whose size is not known; they double
_MOST_REMEMBERED = 100_000  # sets of bytes that readers have asked to relay


class Publisher:
    """Publishes to one channel.

    `state_lock` guards the versions. The plan and the buckets belong to the running publish.
    """

    def __init__(self, objects: Objects, channel: RefId, sender: ThreadPool) -> None:
        self.versions: dict[int, Version] = {}
        self._objects = objects
        self._channel = channel
        self._sender = sender  # one thread, which waits for each fill and then sends its part
        self._newest: Version | None = None
        self._plan: SourcePlan | None = None
        self._buckets: dict[tuple[str | None, int], Bucket] = {}
        # Who has asked for the same bytes, by host, part and digest. It is the I/O thread's.
        self._askers: dict[tuple[str, int, bytes], set[str]] = {}

    def begin(self, options: PublishOptions) -> Version:
        with state_lock:
            if any(e.readers and not e.outcome.done for e in self.versions.values()):
                raise ValueError(
                    "This process is still publishing with readers=. Await that first."
                )
            version = self._new_version(options)
            self.versions[version.id] = version
            if options.readers:  # ours again only if it succeeds, so no stray fill reaches them
                version.buckets, self._buckets = self._buckets, {}
        return version

    def refuse(self, options: PublishOptions, error: Exception) -> None:
        """Tell the other ranks, if any, of a publish that has failed before it could begin."""
        self._new_version(options).fail(error)

    def abandon(self, version: Version, error: BaseException) -> None:
        """End a publish that its caller has given up, unless it is a snapshot that will appear."""
        with state_lock:
            if version.readers is not None or (
                version.options.ranks > 1 and not version.announcement
            ):
                version.fail(error)
            elif version.options.ranks > 1:  # only the table knows whether the last rank has come
                self._tell_other_ranks(version, str(error))

    def from_mapping(
        self, version: Version, mapping: Mapping[Any, Any], bucket_bytes: int
    ) -> Packing:
        named = Named(mapping, may_be_empty=version.options.ranks > 1)
        streams, live = current_streams(), version.readers is not None
        plan, limit = self._plan, bucket_bytes if live else None
        dtype, is_alone = version.options.dtype, version.options.ranks == 1
        version.extras = attachments.dump_extras(named.extras)
        if live and is_alone:
            self._announce_in_turn(version)  # readers can be on their way while we check the plan
        if plan is None or not plan.serves(named, limit, dtype):
            self.drop_plan()
            plan = self._plan = SourcePlan(self._objects, named, limit, dtype)
        if live and not is_alone:
            self._announce_in_turn(version)
        await_pinned(plan.pinned, streams)
        version.keep += [plan, named] if live else [plan]
        sent = int(plan.in_place is not None or not plan.loads)
        if sent:
            stored = plan.in_place._id[1] if plan.in_place is not None else 0
            queues = [(q.gpu, tensors.stream_handle(q, streams)) for q in plan.queues.values()]
            if live and all(gpu is None or cuda.is_idle(gpu, stream) for gpu, stream in queues):
                version.add(plan.key, plan.manifest, stored, not plan.loads)
            else:
                self._send(version, queues, plan.key, plan.manifest, stored, not plan.loads, None)
        if live:
            version.watch(partial(named.changed, plan.fingerprint, named.versions()))
        sizes = {load.like.gpu: load.size for load in sorted(plan.loads, key=lambda it: it.size)}
        for turn, load in enumerate(plan.loads):
            if live and turn >= 2:
                yield version.taken(sent + turn - 1)
                if (name := named.moved(plan.fingerprint, *load.positions)) is not None:
                    raise was_changed(name)
            gpu = load.like.gpu
            bucket = self._bucket(version, gpu, sizes[gpu] if live else load.size, turn)
            queue = gpu, load.fill(bucket, named, streams)
            last = load is plan.loads[-1]
            self._send(version, [queue], plan.key, plan.manifest, bucket.number, last, named)

    def from_iterator(self, version: Version, source: Iterator[Any], bucket_bytes: int) -> Packing:
        """Pack a lazy source. Each tensor is copied before the next, which may reuse its memory."""
        queues: set[tuple[str | None, int]] = set()
        memory = version.keep, version.buckets
        # A reader must know what every rank holds before it writes, so all is packed first.
        version.is_snapshot |= version.options.ranks > 1
        try:
            yield from self._pack(version, source, bucket_bytes, queues)
        except BaseException:  # copies into a bucket that was never sent may still be queued
            self._sender.submit(_outlast, _fences(queues), memory)
            raise

    def _pack(
        self,
        version: Version,
        source: Iterator[Any],
        bucket_bytes: int,
        queues: set[tuple[str | None, int]],
    ) -> Packing:
        live, writer, dtype = not version.is_snapshot, ManifestWriter(), version.options.dtype
        names, extras = set[str](), dict[str, Any]()
        bucket, gpu, used, turn, stored = None, None, 0, 0, []

        def flush(last: bool) -> None:
            nonlocal bucket, turn
            number = bucket.number if bucket is not None else 0
            if live:
                self._send(version, list(queues), 0, writer.take(), number, last, bucket)
            else:
                stored.append(number)
            writer.parts += [] if last else [[]]
            bucket, turn = None, turn + 1

        def copy_in(number: int, buffer: Buffer) -> Packing:
            nonlocal bucket, gpu, used
            start, streams = 0, current_streams()
            stream = tensors.stream_handle(buffer.layout, streams)
            if bucket is not None and buffer.layout.gpu not in (None, gpu):
                flush(last=False)
            gpu = buffer.layout.gpu or gpu  # once on a GPU, buckets stay there
            while left := buffer.layout.nbytes - start:
                if bucket is None:
                    if live and turn >= 2:
                        yield version.taken(turn - 1)
                    wanted = layout.round_up(max(left, _FIRST_BLOCK << min(turn, 40)))
                    size = bucket_bytes if live else min(wanted, bucket_bytes)
                    bucket, used = self._bucket(version, gpu, size, turn), 0
                nbytes, via = min(left, bucket.size - used), buffer.layout.gpu or bucket.gpu
                Batch([(used, start, nbytes)], via, False).run(
                    bucket.address, buffer.address, stream, (bucket, buffer)
                )
                if buffer.layout.gpu is None and via is not None:
                    cuda.Fence(via, stream).wait()  # pinned memory is read only later
                queues.add((via, stream))
                writer.parts[-1].append((number, start, nbytes, 0, used))
                start, used = start + nbytes, used + layout.round_up(nbytes)
                if used == bucket.size:
                    flush(last=False)
            tensors.keep_until_read(buffer, streams)

        writer.parts.append([])
        if live:
            version.list_tensors(0, b"")
            self._announce_in_turn(version)
        for item in source:
            name, named = _next_item(item, names)
            extras |= attachments.copied(named.extras)
            writer.extras += named.extras
            buffers, shards = _shards(name, named, dtype)
            del item, named
            first = writer.add(name, shards) if shards else 0
            for number in range(first, first + len(buffers)):
                yield from copy_in(number, laid_out(buffers.pop(0)))
            check_count(writer.shards, may_be_empty=True)
        check_count(len(names), may_be_empty=version.options.ranks > 1)
        version.extras = attachments.dump_extras(extras)
        flush(last=True)
        key, encoded = self._objects.links.next_id(), b"" if live else writer.take()
        for turn, number in enumerate(stored, 1):
            self._send(version, list(queues), key, encoded, number, turn == len(stored), None)

    def subscribe(self, link: Link, ask: Subscribe) -> None:
        """Admit a reader. If its snapshot has been replaced meanwhile, it may get the newest."""
        with state_lock:
            if (version := self.versions.get(ask.version_id)) is not None:
                # The version table's own answer to us may come later.
                version.number = version.number or ask.version
            version = self._numbered(ask.version)
            if (version is None or not version.is_open) and ask.or_newer:
                version = self._newest
            is_there = version is not None and version.is_open and version.number >= ask.version
            if version is not None and is_there and version.options.ranks == ask.ranks:
                version.subscribe(link, ask)
            else:
                link.send(Ok(ask.id))

    def claim_relay(self, link: Link, claim: ClaimRelay) -> None:
        """Choose who fetches some bytes for a host, unless this reader has always been alone."""
        if len(self._askers) > _MOST_REMEMBERED:
            self._askers.clear()
        relay, first = claim.relay, None
        askers = self._askers.setdefault(key := (claim.host, relay.part, relay.digest), set())
        with state_lock:
            version = self._numbered(relay.version)
            if version is not None and version.readers != 1 and askers != {link.peer}:
                first = version.relays.setdefault(key, link)
        askers.add(link.peer)
        link.send(RelayClaimed(claim.id, "" if first is None else first.peer))

    def forget_reader(self, peer: str) -> None:
        for askers in self._askers.values():
            askers.discard(peer)

    def _numbered(self, number: int) -> Version | None:
        return next((each for each in self.versions.values() if each.number == number), None)

    def sweep(self, before: int = 0) -> None:
        """Free the versions that are neither the newest, nor being read."""
        with state_lock:
            if self._newest is not None and self._newest.number < before:
                self._newest = None
            for version in list(self.versions.values()):
                self._sweep_one(version, before)

    def _sweep_one(self, version: Version, before: int) -> None:
        if version.readers and version.is_open and 0 < version.number < before:
            text = f"Another process published version {before} before this had its readers."
            version.fail(TransferError(text))
        kept = version is self._newest and version.is_open
        kept |= bool(version.subscribers) or (bool(version.holders) and version.is_open)
        if version.outcome.done and not kept:
            del self.versions[version.id]
            version.let_go()

    def drop_plan(self) -> Future[Any] | None:
        plan, self._plan = self._plan, None
        return None if plan is None else plan.end()

    def trim(self) -> None:
        with state_lock:
            if all(version.outcome.done for version in self.versions.values()):
                self._buckets = {}
                self.drop_plan()

    def close(self, error: BaseException | None = None) -> Future[Any]:
        error = error or version_table.closed()
        with state_lock:
            versions, self.versions, self._newest, self._buckets = self.versions, {}, None, {}
        for version in versions.values():
            version.fail(error)
            version.dismiss(error)
        return until(filter(None, [self.drop_plan()]), has_failed)

    def _new_version(self, options: PublishOptions) -> Version:
        number, describe = self._objects.links.next_id(), self._objects.store.descriptor_of
        version = Version(number, self._channel, options, describe)
        version.outcome.subscribe(partial(self._on_outcome, version))
        return version

    def _bucket(self, version: Version, gpu: str | None, size: int, turn: int) -> Bucket:
        if version.is_snapshot:
            version.keep.append(bucket := Bucket(self._objects, gpu, size))
            return bucket
        key, buckets = (gpu, turn % 2), version.buckets
        if key not in buckets or buckets[key].size != size:
            buckets.pop(key, None)
            buckets[key] = Bucket(self._objects, gpu, size)
        return buckets[key]

    def _send(
        self,
        version: Version,
        queues: list[tuple[str | None, int]],
        key: int,
        encoded: bytes,
        stored: int,
        last: bool,
        keep: object,
    ) -> None:
        """Send a part once the work on those streams has run. `keep` is what that work uses."""
        fences, held = _fences(queues), (keep, version.keep, version.buckets)

        def send(held: object) -> None:
            try:
                _outlast(fences, held)
                version.add(key, encoded, stored, last)
                if last and version.is_snapshot and not version.outcome.done:
                    self._announce(version)
            except Exception as error:
                version.fail(error)

        self._sender.submit(send, held)

    def _announce_in_turn(self, version: Version, failure: str = "") -> None:
        """Announce a version after any earlier snapshot, which must get the lower number."""
        if any(e is not version and not e.outcome.done for e in list(self.versions.values())):
            self._sender.submit(self._announce, version, failure)
        else:
            self._announce(version, failure)

    def _announce(self, version: Version, failure: str = "") -> None:
        objects, (home, number), options = self._objects, self._channel, version.options
        rank, link, timeout = own_rank(), objects.links.to(home), None
        name = objects.name.replace("The driver", "the driver", 1)
        if options.timeout is not None:
            timeout = options.timeout, options.timeout - (time.monotonic() - version.began)
        with state_lock:
            if version.announcement or (version.outcome.done and not failure):
                return
            version.announcement = objects.links.next_id()
            announce = Announce(
                id=version.announcement,
                channel=number,
                version_id=version.id,
                readers=options.readers,
                ranks=options.ranks,
                group=rank.group if rank else "",
                rank=rank.rank if rank else 0,
                name=f"rank {rank.rank} of {name}" if rank else name,
                host=objects.engine.reader.place.host,
                meta=options.meta_summary,
                stamp=options.stamp,
                timeout=timeout,
                failure=failure,
            )
            request = link.ask(announce)
        request.subscribe(partial(self._on_announced, version, request))
        if options.ranks > 1:  # whose time-out is for the version table to decide
            objects.reader.liveness.watch(link, request, version.fail)

    def _on_announced(self, version: Version, request: Request[Numbered]) -> None:
        if request.error is not None:
            version.fail(request.error)
            return
        with state_lock:
            version.number = request.value.version
            if version.id in self.versions:
                self._newest = version
            self.sweep()
        if version.readers is None and not version.outcome.done:
            version.outcome.settle(version.number)
        elif version.on_numbered is not None:
            version.on_numbered(version)

    def _on_outcome(self, version: Version) -> None:
        buckets, version.buckets = version.buckets, {}
        if buckets and version.outcome.error is None and version.id in self.versions:
            self._buckets = buckets
        self._objects.links.io.call(self.sweep)
        if version.outcome.error is not None and version.options.ranks > 1:
            self._tell_other_ranks(version, Failure.of(version.outcome.error).message)

    def _tell_other_ranks(self, version: Version, reason: str) -> None:
        with state_lock:
            if version.announcement:
                self._objects.links.to(self._channel[0]).send(Quit(version.announcement, reason))
            else:
                self._announce_in_turn(version, reason or "It was interrupted.")


def _fences(queues: Iterable[tuple[str | None, int]]) -> list[cuda.Fence]:
    return [cuda.Fence(gpu, stream) for gpu, stream in queues if gpu is not None]


def _outlast(fences: list[cuda.Fence], memory: object) -> None:
    for fence in fences:
        fence.wait()


def _next_item(item: Any, names: set[str]) -> tuple[str, Named]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise TypeError(f"A lazy source yields (name, tensor), not a {type(item).__name__}.")
    name, named = item[0], Named({item[0]: item[1]})
    if name in names:
        raise ValueError(f"The source has yielded {name!r} twice.")
    names.add(name)
    return name, named


def _shards(
    name: str, named: Named, dtype: FloatType | None
) -> tuple[list[Buffer], list[ShardLayout]]:
    buffers, shards = [], []
    for tensor, location in zip(named.tensors, named.all_locations(), strict=True):
        buffer, itemsize = describe(name, tensor, dtype)
        await_pinned([libraries.host_address(buffer.layout.library, tensor)])
        buffers.append(buffer)
        shards.append((buffer.layout, itemsize, location))
    return buffers, shards
