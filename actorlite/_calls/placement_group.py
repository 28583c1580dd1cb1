"""Defines the handle of a placement group, and undoes requests to the driver."""

from collections.abc import Sequence
from typing import Any, overload

from actorlite._calls.process import Process
from actorlite._core.future import Future, settled
from actorlite._core.operation import Operation, nothing
from actorlite._rpc.link import BestEffortRequest
from actorlite._rpc.messages import Bundle, RefId, Undo


class PlacementGroup(Sequence[Bundle]):
    """Holds bundles of CPUs and GPUs that are reserved for the actors placed in them."""

    __slots__ = ("_bundles",)

    def __init__(self, bundles: list[Bundle]) -> None:
        self._bundles = bundles

    @overload
    def __getitem__(self, index: int) -> Bundle: ...
    @overload
    def __getitem__(self, index: slice) -> list[Bundle]: ...
    def __getitem__(self, index: int | slice) -> Bundle | list[Bundle]:
        try:
            return self._bundles[index]
        except IndexError:
            raise IndexError(f"There is no bundle {index}: the group has {len(self)}.") from None

    def __len__(self) -> int:
        return len(self._bundles)

    def remove(self) -> Operation[None]:
        """End its actors at once, and free it. Removing it again does no harm."""
        return Operation("Removing a placement group", undo(self[0].group), nothing)

    def __eq__(self, other: object) -> bool:
        return self[0] == other[0] if isinstance(other, PlacementGroup) else NotImplemented

    def __hash__(self) -> int:
        return hash(self[0])

    def __repr__(self) -> str:
        hosts = {bundle.host for bundle in self._bundles}
        return f"<PlacementGroup of {len(self)} bundle(s) on {len(hosts)} host(s)>"

    def __reduce__(self) -> tuple[Any, ...]:
        return PlacementGroup, (self._bundles,)


def undo(request: RefId) -> Future[Any]:
    if Process.current is None:
        return settled(None)
    links = Process.current.links
    return links.to(links.driver).ask(Undo(links.next_id(), request), BestEffortRequest())
