"""Asks the driver for a census of the runtime."""

from actorlite._actors.process import current
from actorlite._wire.messages import TakeCensus
from actorlite._wire.records import Census


def take_census(largest: int, patience: float) -> Census:
    """Blocks. Each process has `patience` seconds for each of the driver's three questions."""
    links, limit = current().links, 3 * patience + 1
    link, number = links.to(links.driver), links.next_id()
    request = link.ask(TakeCensus(number, largest, patience))
    if not request.block(limit):
        link.requests.pop(number, None)
        raise TimeoutError(
            f"The driver has not answered in {limit:g} s. It may be stopped, or holding its GIL."
        )
    census: Census = request.take().census
    return census
