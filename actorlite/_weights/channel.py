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
from actorlite._rpc.messages import Close, RefId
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
    ) -> Operation[int]: ...
    @overload
    def publish(
        self,
        source: Source,
        *,
        readers: int | None = None,
        send: bool,
        timeout: float | None = None,
    ) -> Operation[int | None]: ...
    def publish(
        self,
        source: Source,
        *,
        readers: int | None = None,
        send: bool = True,
        timeout: float | None = None,
    ) -> Operation[int | None]:
        """Make a module, a mapping or an iterator of (name, tensor) the next version.

        By default it takes a snapshot, which readers pull at their own pace. With `readers=n` it
        takes none, and ends when n pulls have the version; leave the tensors unchanged till then.
        An iterator is advanced by whoever waits for this. `send=False` only drains it.
        """
        from actorlite._weights import manifest, publish_operation

        readers = checks.limit("readers", readers, 1)
        timeout = checks.seconds("timeout", timeout)
        mapping = manifest.as_mapping(source)
        lazy = _lazy(source) if mapping is None else _gathering(mapping)
        if not checks.flag("send", send):
            return publish_operation.draining(lazy or iter(()))
        named = manifest.Named(mapping) if mapping is not None and lazy is None else None
        service, channel = self._bind()
        publisher = service.publisher(channel)
        version = publisher.begin(readers)
        version.outcome.subscribe(lambda: self)  # the channel stays open until then
        if timeout is not None:
            service.objects.links.io.call(_set_timer, service, version, timeout)
        if named is not None:
            steps = publisher.from_mapping(version, named, self._bucket_bytes)
        else:
            steps = publisher.from_iterator(version, lazy or iter(()), self._bucket_bytes)
        return publish_operation.PublishOperation(version, steps, lazy, service.helpers)

    def pull(
        self, target: Target, *, newer_than: int = 0, timeout: float | None = None
    ) -> Operation[int]:
        """Wait for a version newer than that, and write it into a module or a mapping, in place.

        Do not use the target meanwhile. After a failure it is undefined until a pull succeeds.
        """
        from actorlite._weights import manifest, pulling

        if (mapping := manifest.as_mapping(target)) is None:
            raise TypeError(f"pull() fills a module or a mapping, not a {type(target).__name__}.")
        _, reader_state = self._reader_state(newer_than, timeout)
        return pulling.Pull(reader_state, target, manifest.Named(mapping))

    def stream(self, *, newer_than: int = 0, timeout: float | None = None) -> WeightStream:
        """Give the next version as (name, tensor), for an engine that has a loader of its own."""
        from actorlite._weights import streaming

        service, reader_state = self._reader_state(newer_than, timeout)
        return streaming.WeightStream(service.objects, reader_state, self._bucket_bytes)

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

    def _reader_state(self, newer_than: int, timeout: float | None) -> tuple[Service, ReaderState]:
        from actorlite._weights.reader_state import ReaderState

        newer_than = checks.whole("newer_than", newer_than)
        limit = checks.seconds("timeout", timeout)
        service, channel = self._bind()
        reader_state = ReaderState(
            service.objects, service.helpers, channel, service.known(channel), newer_than, limit
        )
        reader_state.stop.subscribe(lambda: self)  # the channel stays open for as long as it lives
        return service, reader_state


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


def _gathering(mapping: Mapping[str, Any]) -> Iterator[Any] | None:
    """Return a lazy source that gathers each DTensor, or None if there are none."""
    sharded: Any = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if sharded not in set(map(type, mapping.values())):
        return None
    return ((n, _gather(n, t) if type(t) is sharded else t) for n, t in mapping.items())


def _gather(name: str, tensor: Any) -> Any:
    local = libraries.completed(tensor._local_tensor)
    if reason := libraries.BY_NAME["torch"].why_unreadable(local):
        raise ValueError(f"{name!r} cannot be published: {reason}.")
    return tensor.detach().full_tensor()


def _set_timer(service: Service, version: Version, timeout: float) -> None:
    def expire() -> None:
        state = f": {version.describe_wait()}" if version.readers else ""
        version.fail(TimeoutError(f"publish() did not end in {timeout:g} s{state}."))

    io = service.objects.links.io
    timer = io.loop.call_later(timeout, expire)
    version.outcome.subscribe(partial(io.call, timer.cancel))
