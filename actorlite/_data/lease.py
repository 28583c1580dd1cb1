"""The reader's hold on a stored object, from `Read` to `Done`."""

from typing import Any

from actorlite._core.threads import ThreadPool
from actorlite._errors import (
    ObjectLostError,
    RouteRefused,
)
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import Link, Request
from actorlite._rpc.liveness import LivenessCheck
from actorlite._rpc.messages import Cause, Done, Read, RefId
from actorlite_transports.memory import cuda
from actorlite_transports.memory.region import Region
from actorlite_transports.routes import ReaderCapabilities

Pieces = dict[int, str] | None  # see `Read.pieces`


class RouteFailed(Exception):
    """Another route may serve. `lasting`: this one will not, for this producer."""

    def __init__(self, route: str, reason: str, lasting: bool = False) -> None:
        super().__init__(f"{route}: {reason}")
        self.route = route
        self.lasting = lasting


class _StoreRequest(Request[Any]):
    __slots__ = ()

    def lose(self, cause: Cause) -> None:
        text = (
            f"A value is lost with the process that stored it. {cause.event}. Read an actor's "
            f"tensors, and results over 1 MiB, before stopping it.{cause.details}"
        )
        self.fail(ObjectLostError(text))


class Lease:
    def __init__(
        self,
        links: LinkTable,
        liveness: LivenessCheck,
        stored: RefId,
        capabilities: ReaderCapabilities,
        pieces: Pieces,
    ) -> None:
        self.stored = stored
        self.pieces = pieces
        self.link = links.to(stored[0])
        self.next_id = links.next_id
        self.id = links.next_id()
        self._liveness = liveness
        self.granted = self.ask(Read(self.id, stored[1], capabilities, pieces))

    def ask(self, message: Any) -> Request[Any]:
        link, number, request = self.link, message.id, _StoreRequest()

        def give_up(error: BaseException) -> None:
            if link.requests.pop(number, None) is not None:
                request.fail(error)

        link.ask(message, request)
        self._liveness.watch(link, request, give_up)
        return request

    def answer(self, request: Request[Any]) -> Any:
        """Block for it."""
        request.block()
        if isinstance(request.error, RouteRefused):
            raise RouteFailed(*str(request.error).split(": ", 1))  # type: ignore[arg-type]
        return request.result()

    def end(self) -> None:
        self.link.send(Done(self.id))


class Views:
    """Kept alive by each view of a leased object. When the last one goes, so does the lease."""

    def __init__(self, lease: Lease, links: LinkTable, helpers: ThreadPool) -> None:
        self.regions: dict[int, Region] = {}
        self._call = links.io.call
        self._job = helpers.submit, _end_views, lease.link, lease.id, self.regions

    def __del__(self) -> None:
        self._call(*self._job)


def _end_views(link: Link, lease: int, regions: dict[int, Region]) -> None:
    try:
        # Python drops a view as soon as a kernel that reads it is queued, on any stream.
        for gpu in {region.gpu for region in regions.values() if region.gpu is not None}:
            cuda.synchronize(gpu)
    finally:
        regions.clear()
        link.send(Done(lease))
