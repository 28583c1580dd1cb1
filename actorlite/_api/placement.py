"""Defines `al.placement_group` and `al.cluster`."""

from collections.abc import Iterable, Mapping

import msgspec

from actorlite._api import checks
from actorlite._calls.placement_group import PlacementGroup, undo
from actorlite._calls.process import current
from actorlite._core.operation import Operation, Undoable
from actorlite._rpc.messages import AskHosts, Host, Reserve

MOST_BUNDLES = 100_000

_KEYS = {"cpu": "cpus", "cpus": "cpus", "gpu": "gpus", "gpus": "gpus"}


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
    from actorlite._cluster.placement import packing  # most actors' processes do without it

    strategy = checks.choice("strategy", strategy, packing.BY_NAME)
    limit, links = checks.seconds("timeout", timeout), current().links
    number = links.next_id()
    answer = links.to(links.driver).ask(Reserve(number, amounts, strategy, limit))
    current().objects.self_waits.lend_cpus_until(answer)
    return Undoable(
        "A placement group",
        answer,
        lambda reserved: PlacementGroup(reserved.bundles),
        links.io,
        lambda: undo((links.me, number)),
    )


def cluster() -> Operation[Cluster]:
    """List the runtime's hosts, with the CPUs and GPUs that each has, and has free."""
    links = current().links
    request = links.to(links.driver).ask(AskHosts(links.next_id()))
    return Operation("al.cluster()", request, lambda answer: Cluster(answer.hosts))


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
    cpus = checks.amount(f"{name}['cpus']", amounts.get("cpus", 0))
    gpus = checks.gpus(f"{name}['gpus']", amounts.get("gpus", 0))
    if not (cpus or gpus):
        raise ValueError(f"{name} reserves nothing. Give it some 'cpus' or 'gpus'.")
    return cpus, gpus
