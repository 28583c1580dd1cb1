"""Defines `al.WeightChannel`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

from actorlite._api import checks
from actorlite._calls.process import Process, current
from actorlite._core.future import settled
from actorlite._core.lock import state_lock
from actorlite._core.operation import Operation, nothing
from actorlite._errors import (
    ObjectLostError,
)
from actorlite._refs.ref import Ref
from actorlite._rpc.link import BestEffortRequest
from actorlite._rpc.messages import Close, RefId, Stamp
from actorlite._weights.shards import is_dtensor
from actorlite._weights.weight_version import WeightVersion
from actorlite._worker.context import group_call, own_rank
from actorlite_transports.arrays import libraries
from actorlite_transports.memory import layout

if TYPE_CHECKING:
    import torch

    from actorlite._weights.reader_state import ReaderState
    from actorlite._weights.service import Service
    from actorlite._weights.streaming import WeightStream
    from actorlite._weights.version import Version

    Target = torch.nn.Module | Mapping[str, Any]
    Source = Target | Iterable[tuple[str, Any]]


class WeightChannel:
    """Carries whole versions of a model from a trainer to its readers. Pass it to both.

    It lasts until it is closed, no process has it, or the process that made it ends.
    """

    def __init__(self, bucket_bytes: int = 256 << 20) -> None:
        """`bucket_bytes` is the size of the two buffers that `readers=` publishes through."""
        self._bucket_bytes = layout.round_up(checks.whole("bucket_bytes", bucket_bytes, least=1))
        self._token: Ref[Any] | None = None  # from its first use on

    @overload
    def publish(
        self,
        source: Source,
        *,
        readers: int | None = None,
        send: Literal[True] = True,
        timeout: float | None = None,
        ranks: int | None = None,
        dtype: Any = None,
        meta: Any = None,
    ) -> Operation[int]: ...
    @overload
    def publish(
        self,
        source: Source,
        *,
        readers: int | None = None,
        send: bool,
        timeout: float | None = None,
        ranks: int | None = None,
        dtype: Any = None,
        meta: Any = None,
    ) -> Operation[int | None]: ...
    def publish(
        self,
        source: Source,
        *,
        readers: int | None = None,
        send: bool = True,
        timeout: float | None = None,
        ranks: int | None = None,
        dtype: Any = None,
        meta: Any = None,
    ) -> Operation[int | None]:
        """Make a module, a mapping or an iterator of (name, tensor) the next version.

        By default it takes a snapshot, which readers pull at their own pace. With `readers=n` it
        takes none, and ends when n pulls have the version; leave the tensors unchanged till then.
        An iterator is advanced by whoever waits for this. `send=False` only drains it.

        With `ranks=n`, n processes each publish the shards that they hold. Without it, DTensors are
        gathered. `dtype` casts floating-point tensors, and `meta` travels with the version.
        """
        from actorlite._weights import attachments, casts, named, publish_operation
        from actorlite._weights.version import PublishOptions

        ranks = checks.limit("ranks", ranks, 1)
        options = PublishOptions(ranks or 1, None if ranks is None else _stamp(self._bind()[1]))
        try:
            readers = checks.limit("readers", readers, 1)
            timeout, float_type = checks.seconds("timeout", timeout), casts.float_type(dtype)
            if not checks.flag("send", send) and ranks is not None:
                raise ValueError("With ranks=, every rank sends what it holds. Leave out send=.")
            mapping = named.as_mapping(source)
            items = _lazy(source) if mapping is None else None
            if ranks is None and (mapping is None or _has_dtensors(mapping)):
                items = _gathering(items or iter((mapping or {}).items()))
            # A mapping's snapshot is taken now, as its caller may change it as soon as we return.
            is_eager = mapping is not None and readers is None
            if not send:
                return publish_operation.draining(items or iter(()), is_eager)
            service, channel = self._bind()
            publisher, pickled = service.publisher(channel), attachments.dump_meta(meta)
            options = PublishOptions(*options[:2], readers, float_type, timeout, *pickled)
            version = publisher.begin(options)
        except Exception as error:
            if options.ranks > 1:
                service, channel = self._bind()
                service.publisher(channel).refuse(options, error)
            raise
        version.outcome.subscribe(lambda: self)  # the channel stays open until then
        if timeout is not None:
            service.objects.links.io.call(_set_timer, service, version, timeout)
        if items is None:
            steps = publisher.from_mapping(version, mapping or {}, self._bucket_bytes)
        else:
            steps = publisher.from_iterator(version, items, self._bucket_bytes)
        return publish_operation.PublishOperation(
            publisher, version, steps, items, is_eager, service.helpers
        )

    def latest(
        self, *, newer_than: int = 0, timeout: float | None = None
    ) -> Operation[WeightVersion]:
        """Wait for a version newer than that. Its snapshot stays readable while it is held."""
        from actorlite._weights.holding import Latest

        _, state = self._reader_state(newer_than, None, timeout)
        assert self._token is not None
        return Latest(state, self._token)

    def pull(
        self,
        target: Target,
        *,
        newer_than: int = 0,
        timeout: float | None = None,
        version: WeightVersion | int | None = None,
        cast: bool = False,
        strict: bool = True,
    ) -> Operation[int]:
        """Wait for a newer version, or exactly `version`, and write it into a target in place.

        Do not use the target meanwhile. After a failure it is undefined until a pull succeeds.
        `cast` converts between floating-point types. `strict=False` skips names that a side lacks.
        """
        from actorlite._weights import loaders, named, pulling, target_plan

        if (mapping := named.as_mapping(target)) is None:
            raise TypeError(f"pull() fills a module or a mapping, not a {type(target).__name__}.")
        cast = checks.flag("cast", cast) or isinstance(target, loaders.LoaderTarget)
        rules = target_plan.Rules(cast, checks.flag("strict", strict))
        service, state = self._reader_state(newer_than, version, timeout)
        return pulling.Pull(state, service.relays, target, named.Named(mapping), rules)

    def stream(
        self,
        *,
        newer_than: int = 0,
        timeout: float | None = None,
        version: WeightVersion | int | None = None,
    ) -> WeightStream:
        """Give the next version, or exactly `version`, as (name, whole tensor)."""
        from actorlite._weights import streaming

        service, state = self._reader_state(newer_than, version, timeout)
        return streaming.WeightStream(state, service.relays, self._bucket_bytes)

    def close(self) -> Operation[None]:
        """Free its snapshots and buckets, in every process. Whatever is in progress fails."""
        process = Process.current
        if process is None or (
            self._token is not None and self._token._resolver is not process.objects.reader
        ):
            return Operation("Closing a WeightChannel", settled(None))
        links, (home, number) = process.links, self._bind()[1]
        request = links.to(home).ask(Close(links.next_id(), number), BestEffortRequest())
        return Operation("Closing a WeightChannel", request, nothing)

    def __getstate__(self) -> dict[str, Any]:
        self._bind()
        return vars(self)

    def __repr__(self) -> str:
        return f"al.WeightChannel(bucket_bytes={self._bucket_bytes})"

    def _bind(self) -> tuple[Service, RefId]:
        from actorlite._weights import service  # which a process with no channel does without

        process = current()
        mine = service.of(process)
        with state_lock:
            if self._token is None:
                token = process.objects.token(mine.table.close)
                mine.table.open(token._id[1])
                self._token = token
        if self._token._resolver is not process.objects.reader:
            raise ObjectLostError(
                "This WeightChannel's runtime has been shut down. Make a new one."
            )
        return mine, self._token._id

    def _reader_state(
        self, newer_than: int, version: WeightVersion | int | None, timeout: float | None
    ) -> tuple[Service, ReaderState]:
        from actorlite._weights.reader_state import Choice, ReaderState

        choice, limit = (
            Choice(checks.whole("newer_than", newer_than)),
            checks.seconds("timeout", timeout),
        )
        service, channel = self._bind()
        if version is not None and newer_than:
            raise ValueError("version= asks for exactly one version. Leave out newer_than=.")
        if isinstance(version, WeightVersion):
            if version._channel._id != channel:
                raise ValueError(f"{version!r} is of another WeightChannel. Pull it from that one.")
            choice = Choice(version.number - 1, True, version)
        elif isinstance(version, Operation):
            raise TypeError("version= takes what latest() gives once it is awaited. Await it.")
        elif version is not None:
            choice = Choice(checks.whole("version", version, least=1) - 1, True)
        known = service.known(channel)
        state = ReaderState(service.objects, service.helpers, channel, known, choice, limit)
        state.stop.subscribe(lambda: self)  # the channel stays open for as long as it lives
        return service, state


def _stamp(channel: RefId) -> Stamp | None:
    if (call := group_call.get(None)) is None or (rank := own_rank()) is None:
        return None
    caller, ticket, counts = call
    counts[channel] = counts.get(channel, 0) + 1
    return Stamp((rank.group, ticket.ranks), caller, ticket.number, counts[channel])


def _lazy(source: Any) -> Iterator[Any]:
    if (
        isinstance(source, str | bytes)
        or hasattr(source, "shape")
        or not isinstance(source, Iterable)
    ):
        raise TypeError(
            "publish() takes a module, a mapping or an iterator of (name, tensor), "
            f"not a {type(source).__name__}."
        )
    return iter(source)


def _has_dtensors(mapping: Mapping[str, Any]) -> bool:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return any(issubclass(kind, dtensor) for kind in set(map(type, mapping.values())))


def _gathering(items: Iterator[Any]) -> Iterator[Any]:
    """Gather each DTensor. `map` keeps no item alive while the next is made."""
    yield from map(_gathered, items)


def _gathered(item: Any) -> Any:
    if not (isinstance(item, tuple | list) and len(item) == 2 and is_dtensor(item[1])):
        return item
    name, tensor = item
    local = libraries.completed(tensor._local_tensor)
    if reason := libraries.BY_NAME["torch"].why_unreadable(local):
        raise ValueError(f"{name!r} cannot be published: {reason}.")
    return name, tensor.detach().full_tensor()


def _set_timer(service: Service, version: Version, timeout: float) -> None:
    io = service.objects.links.io
    timer = io.loop.call_later(timeout, _expire, version, timeout)
    version.outcome.subscribe(partial(io.call, timer.cancel))


def _expire(version: Version, timeout: float) -> None:
    is_waiting = version.readers is None or not version.number
    if version.options.ranks > 1 and version.announcement and is_waiting:
        # Only the version table knows whether the last rank has come, and it has our time-out.
        version.on_numbered = partial(_expire, timeout=timeout) if version.readers else None
        return
    state = f": {version.describe_wait()}" if version.readers else ""
    version.fail(TimeoutError(f"publish() did not end in {timeout:g} s{state}."))
