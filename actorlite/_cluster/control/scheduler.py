"""The shell around the planner: the driver's list of hosts, and the wait for a share."""

import asyncio
import logging
from collections.abc import Callable, Iterable

from actorlite._cluster.placement.planner import Claim, Planner
from actorlite._cluster.placement.resources import WHOLE, Share
from actorlite._core.future import Future, wait_first
from actorlite._errors import PlacementError, PlacementTimeoutError
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Host, Survey

log = logging.getLogger("actorlite")


class CalledOff(Exception):
    """Whoever was waiting for a share no longer wants it."""


class Scheduler:
    """All of it belongs to the I/O thread."""

    def __init__(self, links: LinkTable) -> None:
        self.agents: dict[str, Link] = {}  # by the name of their host
        self._links = links
        self._planner = Planner()
        self._surveys: dict[str, Future[None]] = {}
        self._decided: dict[Claim, Callable[[None], None]] = {}

    def add_host(self, name: str, agent: Link, cpus: int) -> None:
        self.agents[name] = agent
        self._announce(self._planner.add_host(name, cpus))
        if self._surveys:  # someone has wanted GPUs, and may be waiting for these
            self._links.io.run(self.survey)

    def remove_host(self, name: str) -> None:
        del self.agents[name]
        self._surveys.pop(name, None)
        self._announce(self._planner.remove_host(name))

    def hosts(self) -> list[Host]:
        """With their GPUs, once those have been surveyed."""
        return [
            Host(name, p.cpus // WHOLE, list(p.gpus), p.free_cpus / WHOLE, sum(p.free) / WHOLE)
            for name, p in self._planner.hosts.items()
        ]

    def waits(self) -> list[str]:
        return [self._planner.describe_wait(claim) for claim in self._decided]

    def still_has(self, share: Share) -> bool:
        return self._planner.has(share.pool)

    def find_host(self, name: str) -> str:
        for known in self.agents:
            if known.lower() == name.lower():
                return known
        raise PlacementError(f"There is no host {name!r}. There is {', '.join(self.agents)}.")

    async def survey(self) -> None:
        """Learn each host's GPUs. NVML can take seconds to start, so only on first need."""
        for name in self.agents.keys() - self._surveys.keys():
            self._surveys[name] = self._links.io.run(self._survey, name, self.agents[name])
        for survey in list(self._surveys.values()):
            await survey
            survey.result()

    async def place(
        self, claim: Claim, timeout: float | None, called_off: Future[str]
    ) -> list[Share]:
        if "gpus" in claim.kinds:
            await self.survey()
        if called_off.done:
            raise CalledOff
        self._planner.submit(claim)
        if claim.shares is None and claim.refusal is None:
            await self._wait(claim, timeout, called_off)
        if called_off.done:
            self.release(claim.shares or ())
            raise CalledOff
        if claim.shares is None:
            raise PlacementError(claim.refusal)
        return claim.shares

    def release(self, shares: Iterable[Share]) -> None:
        self._announce(self._planner.release(shares))

    async def _wait(self, claim: Claim, timeout: float | None, called_off: Future[str]) -> None:
        log.warning("%s", self._planner.describe_wait(claim))
        decided = Future[None]()
        self._decided[claim] = decided.settle
        try:
            async with asyncio.timeout(timeout):
                await wait_first(decided, called_off)
        except TimeoutError:
            if not decided.done:
                text = f"Timed out after {timeout:g} s: {self._planner.describe_wait(claim)}"
                raise PlacementTimeoutError(f"{text} Stop an actor, or wait longer.") from None
        finally:
            if self._decided.pop(claim, None):
                self._announce(self._planner.withdraw(claim))

    def _announce(self, claims: list[Claim]) -> None:
        for claim in claims:
            self._decided.pop(claim)(None)

    async def _survey(self, name: str, agent: Link) -> None:
        request = agent.ask(Survey(self._links.next_id()))
        await request
        if self.agents.get(name) is agent:
            found = request.result()
            # Two nodes on one machine may both see a GPU, and only one can hand it out.
            known = {gpu.uuid for pool in self._planner.hosts.values() for gpu in pool.gpus}
            gpus = [gpu for gpu in found.gpus if gpu.uuid not in known]
            self._announce(self._planner.set_gpus(name, gpus, found.remark))
