"""`al.placement_group` and `al.cluster`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

import msgspec

from actorlite._actors import settings
from actorlite._actors.process import Process, current
from actorlite._wire.link import Errand
from actorlite._wire.messages import AskHosts, Bundle, Host, RefId, Reserve, Undo
from actorlite._wire.operation import Operation, Undoable, nothing
from actorlite._wire.pending import Pending, settled

MOST_BUNDLES = 100_000

_KEYS = {"cpu": "cpus", "cpus": "cpus", "gpu": "gpus", "gpus": "gpus"}


class PlacementGroup(Sequence[Bundle]):
    """Bundles of CPUs and GPUs that are reserved for the actors placed in them."""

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


class Cluster(msgspec.Struct, frozen=True):
    hosts: list[Host]  # the driver's comes first


def placement_group(
    bundles: Iterable[Mapping[str, float]], *, strategy: str = "pack", timeout: float | None = None
) -> Operation[PlacementGroup]:
    """Reserve all of the bundles, such as `[{"gpus": 1, "cpus": 4}] * 8`, or none.

    strategy: "pack" or "spread" over the hosts; "strict_pack" on one; "strict_spread" one on each.
    It lasts until it is removed, or this process ends.
    """
    if isinstance(bundles, Mapping | str) or not isinstance(bundles, Iterable):
        raise TypeError(
            f"bundles must be a list of dicts, such as [{{'gpus': 1}}], not {bundles!r}."
        )
    amounts = [_amounts(n, bundle) for n, bundle in zip(range(MOST_BUNDLES + 1), bundles)]  # noqa: B905
    if not 0 < len(amounts) <= MOST_BUNDLES:
        raise ValueError(f"A placement group takes 1 to {MOST_BUNDLES:,} bundles.")
    from actorlite._cluster import packing  # here, so that most actors' processes do without it

    strategy = settings.choice("strategy", strategy, packing.BY_NAME)
    limit, links = settings.seconds("timeout", timeout), current().links
    number = links.next_id()
    return Undoable(
        "A placement group",
        links.to(links.driver).ask(Reserve(number, amounts, strategy, limit)),
        lambda reserved: PlacementGroup(reserved.bundles),
        links.io,
        lambda: undo((links.me, number)),
    )


def cluster() -> Operation[Cluster]:
    """The runtime's hosts, with the CPUs and GPUs that each has, and has free."""
    links = current().links
    request = links.to(links.driver).ask(AskHosts(links.next_id()))
    return Operation("al.cluster()", request, lambda answer: Cluster(answer.hosts))


def undo(request: RefId) -> Pending[Any]:
    if Process.current is None:
        return settled(None)
    links = Process.current.links
    return links.to(links.driver).ask(Undo(links.next_id(), request), Errand())


def _amounts(index: int, bundle: object) -> tuple[float, float]:
    name, amounts = f"bundles[{index}]", dict[str, object]()
    if not isinstance(bundle, Mapping):
        raise TypeError(f"{name} must be a dict, such as {{'gpus': 1}}, not {bundle!r}.")
    for key, value in bundle.items():
        kind = _KEYS.get(str(key).strip().lower())
        if kind is None or kind in amounts:
            fault = f"{key!r} twice" if kind else repr(key)
            raise ValueError(f"{name} takes 'cpus' and 'gpus', once each, and it has {fault}.")
        amounts[kind] = value
    cpus = settings.amount(f"{name}['cpus']", amounts.get("cpus", 0))
    gpus = settings.gpus(f"{name}['gpus']", amounts.get("gpus", 0))
    if not (cpus or gpus):
        raise ValueError(f"{name} reserves nothing. Give it some 'cpus' or 'gpus'.")
    return cpus, gpus
