"""The driver's register of named actors."""

from __future__ import annotations

from typing import TYPE_CHECKING

from actorlite._cluster.scheduler import CalledOff
from actorlite._wire import races
from actorlite._wire.messages import Actor
from actorlite._wire.pending import Pending

if TYPE_CHECKING:
    from actorlite._cluster.orders import Gang


class Names:
    """A name is taken from its spawn until its actor is gone. Belongs to the I/O thread."""

    def __init__(self) -> None:
        self._holders: dict[str, tuple[Gang, int]] = {}  # and the rank

    async def claim(self, gang: Gang) -> Actor | None:
        """Take the gang's names; or, for `get_or_spawn`, return the actor that has its name."""
        if gang.spawn.name is None:
            return None
        while taken := next((name for name in gang.names if name in self._holders), None):
            holder, rank = self._holders[taken]
            if gang.intent.done:
                raise CalledOff
            if not gang.spawn.shared and not _is_ending(holder, rank):
                raise ValueError(
                    f"There is already an actor named {taken!r}. Stop it, choose another name, or "
                    "use get_or_spawn()."
                )
            if actor := _actor(holder, rank):
                return actor
            await races.first(_next_change(holder, rank), gang.intent)
        self._holders.update({name: (gang, rank) for rank, name in enumerate(gang.names)})
        return None

    def free(self, gang: Gang, only: str | None = None) -> None:
        for name in gang.names if only is None else [only]:
            if self._holders.get(name, (None,))[0] is gang:
                del self._holders[name]

    async def look_up(self, name: str) -> Actor:
        """One that is still starting is waited for."""
        while name in self._holders and not _is_ending(*self._holders[name]):
            if actor := _actor(*self._holders[name]):
                return actor
            await _next_change(*self._holders[name])
        import difflib

        others = [other for other in self._holders if other != name]
        close = difflib.get_close_matches(name, others, 1)
        close += [
            other for other in others if other.lower() in (name.lower(), f"{name.lower()}[0]")
        ]
        hint = f"Did you mean {close[-1]!r}?" if close else "Spawn one with al.options(name=...)."
        raise LookupError(f"There is no actor named {name!r}. {hint}")


def _is_ending(gang: Gang, rank: int) -> bool:
    life = gang.lives[rank] if gang.lives else None
    return gang.intent.done or (life is not None and (life.intent.done or life.doomed))


def _actor(gang: Gang, rank: int) -> Actor | None:
    return gang.lives[rank].actor if gang.lives and not _is_ending(gang, rank) else None


def _next_change(gang: Gang, rank: int) -> Pending[None]:
    if not gang.launched.done:
        return gang.launched
    return gang.lives[rank].changed if gang.lives else gang.gone
