"""A process's side of publishing to one channel: turns a source into an edition's parts."""

import threading
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from typing import Any

from actorlite._objects.objects import Objects
from actorlite._weights import hub, manifest
from actorlite._weights.buckets import Bucket
from actorlite._weights.edition import Edition, was_changed
from actorlite._weights.manifest import Manifest, Named
from actorlite._weights.sources import SourcePlan
from actorlite._wire import races
from actorlite._wire.link import Link, Request
from actorlite._wire.messages import Announce, Attend, Failure, Ok, RefId, Version
from actorlite._wire.pending import Pending
from actorlite._wire.threads import Helpers
from actorlite_transports import cuda, layout, tensors
from actorlite_transports.batch import Batch
from actorlite_transports.streams import current_streams

Steps = Generator[Pending[Any], None, None]  # whoever drives it waits for each thing that it yields

_FIRST_BLOCK = 1 << 20  # of a snapshot of a lazy source, whose size is not known; they double


class Publisher:
    """`_lock` guards the editions. The plan and the buckets are the running publish's."""

    def __init__(self, objects: Objects, channel: RefId, sender: Helpers) -> None:
        self.editions: dict[int, Edition] = {}
        self._objects = objects
        self._channel = channel
        self._sender = sender  # one thread, which waits for each fill and then sends its part
        self._lock = threading.RLock()
        self._newest: Edition | None = None
        self._plan: SourcePlan | None = None
        self._buckets: dict[tuple[str | None, int], Bucket] = {}

    def begin(self, readers: int | None) -> Edition:
        with self._lock:
            if any(e.readers and not e.outcome.done for e in self.editions.values()):
                raise ValueError(
                    "This process is still publishing with readers=. Await that first."
                )
            edition = Edition(self._objects.links.next_id(), readers)
            self.editions[edition.number] = edition
            if readers is not None:  # ours again only if it succeeds, so no stray fill reaches them
                edition.buckets, self._buckets = self._buckets, {}
        edition.outcome.subscribe(partial(self._on_outcome, edition))
        return edition

    def from_mapping(self, edition: Edition, named: Named, bucket_bytes: int) -> Steps:
        streams, live = current_streams(), edition.readers is not None
        plan, limit = self._plan, bucket_bytes if live else None
        if live:
            self._announce_in_turn(edition)  # readers can be on their way while we check the plan
        if plan is None or not plan.serves(named, limit):
            self.drop_plan()
            plan = self._plan = SourcePlan(self._objects, named, limit)
        edition.keep += [plan, named] if live else [plan]
        sent = int(plan.in_place is not None or not plan.loads)
        if sent:
            stored = plan.in_place._id[1] if plan.in_place is not None else 0
            queues = [(q.gpu, tensors.stream_handle(q, streams)) for q in plan.queues.values()]
            if live and all(gpu is None or cuda.is_idle(gpu, stream) for gpu, stream in queues):
                edition.add(plan.key, plan.manifest, stored, not plan.loads)
            else:
                self._send(edition, queues, plan.key, plan.manifest, stored, not plan.loads, None)
        if live:
            named.hold()
            edition.watch(partial(named.changed, plan.fingerprint, named.versions()))
        sizes = {load.like.gpu: load.size for load in sorted(plan.loads, key=lambda it: it.size)}
        for turn, load in enumerate(plan.loads):
            if live and turn >= 2:
                yield edition.taken(sent + turn - 1)
                if (name := named.moved(plan.fingerprint, *load.positions)) is not None:
                    raise was_changed(name)
            gpu = load.like.gpu
            bucket = self._bucket(edition, gpu, sizes[gpu] if live else load.size, turn)
            queue = gpu, load.fill(bucket, named, streams)
            last = load is plan.loads[-1]
            self._send(edition, [queue], plan.key, plan.manifest, bucket.number, last, named)

    def from_iterator(self, edition: Edition, source: Iterator[Any], bucket_bytes: int) -> Steps:
        """Each tensor is copied before the next is asked for, as the source may reuse it."""
        queues: set[tuple[str | None, int]] = set()
        memory = edition.keep, edition.buckets
        try:
            yield from self._pack(edition, source, bucket_bytes, queues)
        except BaseException:  # copies into a bucket that was never sent may still be queued
            self._sender.submit(_outlast, _fences(queues), memory)
            raise

    def _pack(
        self,
        edition: Edition,
        source: Iterator[Any],
        bucket_bytes: int,
        queues: set[tuple[str | None, int]],
    ) -> Steps:
        live, whole, part = edition.readers is not None, Manifest(), Manifest(parts=[[]])
        names: set[str] = set()
        bucket, gpu, used, turn, stored = None, None, 0, 0, []

        def flush(last: bool) -> None:
            nonlocal part, bucket, turn
            number = bucket.number if bucket is not None else 0
            if live:
                self._send(edition, list(queues), 0, manifest.encode(part), number, last, bucket)
            else:
                whole.extend(part)
                stored.append(number)
            part, bucket, turn = Manifest(parts=[[]]), None, turn + 1

        if live:
            self._announce_in_turn(edition)
        for item in source:
            name, flat = _next_tensor(item, names)
            del item
            number, start, streams = len(names) - 1, 0, current_streams()
            stream = tensors.stream_handle(flat.layout, streams)
            if bucket is not None and flat.layout.gpu not in (None, gpu):
                flush(last=False)
            gpu = flat.layout.gpu or gpu  # once on a GPU, buckets stay there
            part.names.append((name, number))
            part.layouts.append(flat.layout)
            while left := flat.layout.nbytes - start:
                if bucket is None:
                    if live and turn >= 2:
                        yield edition.taken(turn - 1)
                    wanted = layout.round_up(max(left, _FIRST_BLOCK << min(turn, 40)))
                    size = bucket_bytes if live else min(wanted, bucket_bytes)
                    bucket, used = self._bucket(edition, gpu, size, turn), 0
                nbytes, via = min(left, bucket.size - used), flat.layout.gpu or bucket.gpu
                Batch([(used, start, nbytes)], via, False).run(bucket.address, flat.address, stream)
                if flat.layout.gpu is None and via is not None:
                    cuda.Fence(via, stream).wait()  # pinned memory is read only later
                queues.add((via, stream))
                part.parts[0].append((number, start, nbytes, 0, used))
                start, used = start + nbytes, used + layout.round_up(nbytes)
                if used == bucket.size:
                    flush(last=False)
            tensors.keep_until_read(flat, streams)
            del flat
        manifest.check_count(len(names))
        flush(last=True)
        key, encoded = self._objects.links.next_id(), b"" if live else manifest.encode(whole)
        for turn, number in enumerate(stored, 1):
            self._send(edition, list(queues), key, encoded, number, turn == len(stored), None)

    def attend(self, link: Link, attend: Attend) -> None:
        """A snapshot that has been replaced since the hub named it gives way to the newest."""
        with self._lock:
            edition = self.editions.get(attend.found.edition)
            if edition is not None:
                edition.version = attend.found.version  # the hub's answer to us may come later
            if edition is None or not edition.is_open:
                edition = self._newest
            if edition is None or not edition.is_open or edition.version < attend.found.version:
                link.send(Ok(attend.id))
            else:
                edition.attend(link, attend)

    def sweep(self, before: int = 0) -> None:
        """Free the editions that are neither the newest, nor being read."""
        with self._lock:
            if self._newest is not None and self._newest.version < before:
                self._newest = None
            for edition in list(self.editions.values()):
                self._sweep_one(edition, before)

    def _sweep_one(self, edition: Edition, before: int) -> None:
        if edition.readers and edition.is_open and 0 < edition.version < before:
            text = f"Another process published version {before} before this had its readers."
            edition.fail(Failure("TransferError", text))
        kept = edition is self._newest and edition.is_open
        if edition.outcome.done and not edition.attendants and not kept:
            del self.editions[edition.number]
            edition.keep = []

    def drop_plan(self) -> Pending[Any] | None:
        plan, self._plan = self._plan, None
        return None if plan is None else plan.end()

    def trim(self) -> None:
        with self._lock:
            if all(edition.outcome.done for edition in self.editions.values()):
                self._buckets = {}
                self.drop_plan()

    def close(self, failure: Failure | None = None) -> Pending[Any]:
        failure = failure or Failure.of(hub.closed())
        with self._lock:
            editions, self.editions, self._newest, self._buckets = self.editions, {}, None, {}
        for edition in editions.values():
            edition.fail(failure)
            edition.dismiss(failure)
        return races.until(filter(None, [self.drop_plan()]), races.has_failed)

    def _bucket(self, edition: Edition, gpu: str | None, size: int, turn: int) -> Bucket:
        if edition.readers is None:
            edition.keep.append(bucket := Bucket(self._objects, gpu, size))
            return bucket
        key, buckets = (gpu, turn % 2), edition.buckets
        if key not in buckets or buckets[key].size != size:
            buckets.pop(key, None)
            buckets[key] = Bucket(self._objects, gpu, size)
        return buckets[key]

    def _send(
        self,
        edition: Edition,
        queues: list[tuple[str | None, int]],
        key: int,
        encoded: bytes,
        stored: int,
        last: bool,
        keep: object,
    ) -> None:
        """Once the work on those streams has run. `keep` is what that work reads or writes."""
        fences, held = _fences(queues), (keep, edition.keep, edition.buckets)

        def send(held: object) -> None:
            try:
                _outlast(fences, held)
                edition.add(key, encoded, stored, last)
                if last and edition.readers is None and not edition.outcome.done:
                    self._announce(edition)
            except Exception as error:
                edition.fail(Failure.of(error))

        self._sender.submit(send, held)

    def _announce_in_turn(self, edition: Edition) -> None:
        """An earlier snapshot may still be with the sender, and must get the lower number."""
        if any(e is not edition and not e.outcome.done for e in list(self.editions.values())):
            self._sender.submit(self._announce, edition)
        else:
            self._announce(edition)

    def _announce(self, edition: Edition) -> None:
        links, (home, number) = self._objects.links, self._channel
        request = links.to(home).ask(
            Announce(links.next_id(), number, edition.number, edition.readers is not None)
        )
        request.subscribe(partial(self._on_announced, edition, request))

    def _on_announced(self, edition: Edition, request: Request[Version]) -> None:
        if request.failure is not None:
            edition.fail(request.failure)
            return
        with self._lock:
            edition.version = request.value.version
            if edition.number in self.editions:
                self._newest = edition
            self.sweep()
        if edition.readers is None and not edition.outcome.done:
            edition.outcome.settle(edition.version)

    def _on_outcome(self, edition: Edition) -> None:
        buckets, edition.buckets = edition.buckets, {}
        if buckets and edition.outcome.failure is None and edition.number in self.editions:
            self._buckets = buckets
        self._objects.links.io.call(self.sweep)


def _fences(queues: Iterable[tuple[str | None, int]]) -> list[cuda.Fence]:
    return [cuda.Fence(gpu, stream) for gpu, stream in queues if gpu is not None]


def _outlast(fences: list[cuda.Fence], memory: object) -> None:
    for fence in fences:
        fence.wait()


def _next_tensor(item: Any, names: set[str]) -> tuple[str, Any]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise TypeError(f"A lazy source yields (name, tensor), not a {type(item).__name__}.")
    name, flat = item[0], manifest.describe(*item)
    if name in names:
        raise ValueError(f"The source has yielded {name!r} twice.")
    names.add(name)
    manifest.check_count(len(names))
    return name, manifest.laid_out(flat)
