"""Asks the driver for a snapshot of the runtime."""

from actorlite._calls.process import current
from actorlite._rpc.messages import AskStatus
from actorlite._rpc.records import StatusSnapshot


def ask_status(largest: int, timeout: float) -> StatusSnapshot:
    """Block for a snapshot. Each process has `timeout` seconds for each of three questions."""
    links, limit = current().links, 3 * timeout + 1
    link, number = links.to(links.driver), links.next_id()
    request = link.ask(AskStatus(number, largest, timeout))
    if not request.block(limit):
        link.requests.pop(number, None)
        raise TimeoutError(
            f"The driver has not answered in {limit:g} s. It may be stopped, or holding its GIL."
        )
    snapshot: StatusSnapshot = request.result().snapshot
    return snapshot
