"""Keeps actors' names, each of which is taken from its spawn until its actor is gone."""

from collections.abc import Sequence
from typing import Protocol

from actorlite._core.future import Future
from actorlite._rpc.messages import Actor


class Holder(Protocol):
    """Has one name for each of its ranks, from before those have been placed."""

    def actor(self, rank: int) -> Actor | None:
        """Return the rank's actor, once it has been ready."""

    def is_ending(self, rank: int) -> bool: ...

    def next_change(self, rank: int) -> Future[None]:
        """Return a future that is settled when the answers above may have changed."""


class Names:
    """Maps each name to the gang and rank that hold it. It belongs to the I/O thread."""

    def __init__(self) -> None:
        self._holders: dict[str, tuple[Holder, int]] = {}  # and the rank

    async def claim(self, names: Sequence[str], claimant: Holder, shared: bool) -> Actor | None:
        """Take the names. If `shared`, an actor that has the name already is returned instead."""
        while taken := next((name for name in names if name in self._holders), None):
            holder, rank = self._holders[taken]
            if not holder.is_ending(rank):
                if not shared:
                    raise ValueError(
                        f"There is already an actor named {taken!r}. Stop it, choose another name, "
                        "or use get_or_spawn()."
                    )
                if actor := holder.actor(rank):
                    return actor
            await holder.next_change(rank)
        self._holders.update({name: (claimant, rank) for rank, name in enumerate(names)})
        return None

    def free(self, names: Sequence[str], holder: Holder) -> None:
        for name in names:
            if self._holders.get(name, (None,))[0] is holder:
                del self._holders[name]

    async def look_up(self, name: str) -> Actor:
        """Return the actor of that name, waiting for it if it is still starting."""
        while name in self._holders:
            holder, rank = self._holders[name]
            if holder.is_ending(rank):
                break
            if actor := holder.actor(rank):
                return actor
            await holder.next_change(rank)
        raise LookupError(f"There is no actor named {name!r}. {self._hint(name)}")

    def _hint(self, name: str) -> str:
        import difflib

        others = [other for other in self._holders if other != name]
        alike = name.lower(), f"{name.lower()}[0]"
        close = difflib.get_close_matches(name, others, 1)
        close += [other for other in others if other.lower() in alike]
        return f"Did you mean {close[-1]!r}?" if close else "Spawn one with al.options(name=...)."
