"""Implements `latest`, which has a version's publishers keep it until its last copy is dropped."""

import functools
from typing import Any

import msgspec

from actorlite._core.future import Future
from actorlite._core.operation import Operation, Steps, stopping
from actorlite._refs.ref import Ref
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Quit
from actorlite._weights.reader_state import ReaderState
from actorlite._weights.reshard import Catalog
from actorlite._weights.weight_version import WeightVersion


class Latest(Operation[WeightVersion]):
    def __init__(self, state: ReaderState, channel: Ref[Any]) -> None:
        self._stop = state.stop
        state.seek()
        super().__init__("latest()", state.run(_hold, state, channel))

    def _steps(self) -> Steps[WeightVersion]:
        return stopping("latest()", super()._steps(), self._give_up)

    def __del__(self) -> None:
        self._stop.offer(None)

    def _give_up(self) -> Future[Any]:
        self._stop.offer(None)
        return self._future


def _hold(state: ReaderState, channel: Ref[Any]) -> WeightVersion:
    with state.reading():
        state.open(holds=True)
        listing = b"" if state.catalog is None else _listing(state.catalog)
    subscriptions = state.subscriptions
    hold = state.objects.token(functools.partial(_let_go, [(s.link, s.id) for s in subscriptions]))
    for subscription in subscriptions:
        subscription.end(None)
    meta = next(filter(None, (each.take().attachment for each in subscriptions)), b"")
    assert state.version is not None
    return WeightVersion(state.version, channel, state.publishers, hold, meta, listing)


def _let_go(subscriptions: list[tuple[Link, int]], _: int) -> None:
    for link, number in subscriptions:
        link.send(Quit(number, ""))


def _listing(catalog: Catalog) -> bytes:
    if catalog.listing is None:
        wholes = ((name, catalog.whole(entry)) for name, entry in catalog.entries.items())
        tensors = {name: (each.library, each.dtype, each.shape) for name, each in wholes}
        catalog.listing = msgspec.msgpack.encode((tensors, list(catalog.extras)))
    return catalog.listing
