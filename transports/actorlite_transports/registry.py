"""Lists the transports, and chooses the cheapest one that can serve a pair of places."""

from collections.abc import Collection, Container
from typing import NamedTuple

from actorlite_transports.backends.cuda_ipc import CudaIpc
from actorlite_transports.backends.inline import Inline
from actorlite_transports.backends.local import Local
from actorlite_transports.backends.nixl import Nixl
from actorlite_transports.backends.nixl_setup import has_rdma
from actorlite_transports.backends.nixl_setup import rdma_drivers as rdma_drivers
from actorlite_transports.backends.shm import Shm
from actorlite_transports.backends.tcp import Tcp
from actorlite_transports.errors import Unavailable
from actorlite_transports.interface import Pair, Place, Transport
from actorlite_transports.memory.host import host_id

TRANSPORTS: dict[str, type[Transport]] = {
    kind.name: kind for kind in (Inline, Local, CudaIpc, Shm, Nixl, Tcp)
}
OPTIONAL = tuple(name for name, kind in TRANSPORTS.items() if kind.optional)
ALWAYS_ON = tuple(name for name in TRANSPORTS if name not in OPTIONAL)


class Route(NamedTuple):
    """Names a transport, and says how it serves one pair. See `Quote` for the other fields."""

    name: str
    lands_on: str | None
    staged: bool


def choose(pair: Pair, allowed: Collection[str], refused: Container[Route] = ()) -> Route:
    """Return the cheapest of the allowed routes, or raise Unavailable with each one's reason."""
    quotes = {name: TRANSPORTS[name].quote(pair) for name in allowed}
    usable = [(quote, name) for name, quote in quotes.items() if not isinstance(quote, str)]
    for quote, name in sorted(usable, key=lambda entry: entry[0].cost):
        for staged in (quote.staged, quote.staged or quote.or_staged):
            if (route := Route(name, quote.lands_on, staged)) not in refused:
                return route
    quotes = {name: quote for name, quote in quotes.items() if isinstance(quote, str)}
    # Those that the user has no say in are worth naming only if they were asked for.
    named = [name for name in quotes if name in OPTIONAL or len(allowed) == 1]
    raise Unavailable("; ".join(f"{name} {quotes[name]}" for name in named) or "no route is left")


def here() -> Place:
    """Describe where this process runs."""
    return Place(host_id(), has_rdma())
