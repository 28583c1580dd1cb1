"""Runs the planner on a thread of its own, and lets control tasks wait for their shares."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from actorlite._cluster.placement.planner import Claim, Planner
from actorlite._cluster.placement.resources import WHOLE, Share
from actorlite._core.future import Future
from actorlite._core.threads import ThreadPool
from actorlite._errors import PlacementError, PlacementTimeoutError
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import Link, Request
from actorlite._rpc.messages import Host, Survey, Surveyed

T = TypeVar("T")

log = logging.getLogger("actorlite")


class Scheduler:
    """Places claims for the I/O thread, which a long search must not hold up.

    The planner, its pools and `_waiting` belong to the planner's thread. That does its jobs in
    order, so a claim sees every release that came before it.
    """

    def __init__(self, links: LinkTable) -> None:
        self.agents: dict[str, Link] = {}  # by the name of their host
        self.next_host = Future[None]()  # settled, and replaced, when one is added
        self._links = links
        self._listed_claims: set[Claim] = set()  # that are waiting, as the I/O thread knows
        self._next_wait = Future[None]()
        self._surveys: dict[str, Request[Surveyed]] = {}
        self._thread = ThreadPool("planner", most=1)
        self._planner = Planner()
        self._waiting: dict[Claim, Future[None]] = {}

    def add_host(self, name: str, agent: Link, cpus: int) -> None:
        self.agents[name] = agent
        self._tell(self._planner.add_host, name, cpus)
        if self._surveys:  # someone has wanted GPUs, and may be waiting for these
            self._start_surveys()
        added, self.next_host = self.next_host, Future()
        added.settle(None)

    def remove_host(self, name: str) -> None:
        del self.agents[name]
        self._surveys.pop(name, None)
        self._tell(self._planner.remove_host, name)

    def find_host(self, name: str) -> str:
        for known in self.agents:
            if known.lower() == name.lower():
                return known
        raise PlacementError(f"There is no host {name!r}. There is {', '.join(self.agents)}.")

    async def survey(self) -> None:
        """Learn each host's GPUs. NVML can take seconds to start, so this waits for a need."""
        self._start_surveys()
        for name, request in list(self._surveys.items()):
            await request
            if self._surveys.get(name) is request:  # or else its host has been lost
                request.result()

    async def place(self, claim: Claim, timeout: float | None, silence: float = 0) -> list[Share]:
        """Wait for the claim's shares, and log that after `silence`. If cancelled, it has none."""
        if "gpus" in claim.kinds:
            await self.survey()
        decided = Future[None]()
        try:
            if wait := await self.ask(self._submit, claim, decided):
                with self._listed(claim), anyio.move_on_after(timeout):
                    if silence:
                        with anyio.move_on_after(silence):
                            await decided
                    if not (decided.done and silence):
                        log.warning("%s", wait)
                    await decided
                if wait := await self.ask(self._withdraw, claim):
                    raise PlacementTimeoutError(
                        f"Timed out after {timeout:g} s: {wait} Stop an actor, or wait longer."
                    )
            await checkpoint_if_cancelled()
        except BaseException:
            self._tell(self._abandon, claim)
            raise
        if claim.shares is None:
            raise PlacementError(claim.refusal)
        return claim.shares

    async def until_waited_for(self, counts: Callable[[Claim], bool]) -> None:
        """Return once a claim that counts is waiting."""
        while not any(map(counts, self._listed_claims)):
            await self._next_wait

    def release(self, shares: Iterable[Share]) -> None:
        self._tell(self._planner.release, shares)

    async def still_has(self, share: Share) -> bool:
        return await self.ask(self._planner.has, share.pool)

    async def hosts(self) -> list[Host]:
        """Return every host, with its GPUs if those have been surveyed."""
        return await self.ask(self._list_hosts)

    async def waits(self) -> list[str]:
        return await self.ask(lambda: list(map(self._planner.describe_wait, self._waiting)))

    async def ask(self, job: Callable[..., T], *args: object) -> T:
        """Run a job on the planner's thread, between two searches."""
        outcome = self._thread.run(job, *args)
        await outcome
        return outcome.result()

    def close(self) -> None:
        self._thread.close()

    @contextlib.contextmanager
    def _listed(self, claim: Claim) -> Iterator[None]:
        self._listed_claims.add(claim)
        began, self._next_wait = self._next_wait, Future()
        began.settle(None)
        try:
            yield
        finally:
            self._listed_claims.remove(claim)

    def _tell(self, event: Callable[..., list[Claim]], *args: object) -> None:
        self._thread.submit(lambda: self._announce(event(*args)))

    def _start_surveys(self) -> None:
        for name in self.agents.keys() - self._surveys.keys():
            request = self._surveys[name] = self.agents[name].ask(Survey(self._links.next_id()))
            request.subscribe(partial(self._on_surveyed, name, request))

    def _on_surveyed(self, name: str, request: Request[Any]) -> None:
        if self._surveys.get(name) is request and request.error is None:
            self._tell(self._set_gpus, name, request.value)

    # On the planner's thread

    def _submit(self, claim: Claim, decided: Future[None]) -> str | None:
        """Return what the claim waits for, if it has to wait."""
        self._announce(self._planner.submit(claim))
        if claim.shares is not None or claim.refusal is not None:
            return None
        self._waiting[claim] = decided
        return self._planner.describe_wait(claim)

    def _withdraw(self, claim: Claim) -> str | None:
        """Return what the claim was waiting for, unless it has been decided."""
        if self._waiting.pop(claim, None) is None:
            return None
        wait = self._planner.describe_wait(claim)
        self._announce(self._planner.withdraw(claim))
        return wait

    def _abandon(self, claim: Claim) -> list[Claim]:
        self._withdraw(claim)
        return self._planner.release(claim.shares or ())

    def _announce(self, claims: list[Claim]) -> None:
        for claim in claims:
            self._waiting.pop(claim).settle(None)

    def _set_gpus(self, name: str, found: Surveyed) -> list[Claim]:
        # Two nodes on one machine may both see a GPU, and only one can hand it out.
        known = {gpu.uuid for pool in self._planner.hosts.values() for gpu in pool.gpus}
        gpus = [gpu for gpu in found.gpus if gpu.uuid not in known]
        return self._planner.set_gpus(name, gpus, found.remark)

    def _list_hosts(self) -> list[Host]:
        return [
            Host(name, p.cpus // WHOLE, list(p.gpus), p.free_cpus / WHOLE, sum(p.free) / WHOLE)
            for name, p in self._planner.hosts.items()
        ]
