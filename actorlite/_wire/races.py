"""Waiting for several outcomes at once."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from actorlite._wire.pending import Pending

P = TypeVar("P", bound=Pending[Any])


def until(outcomes: Iterable[P], decides: Callable[[P], object]) -> Pending[P | None]:
    """Settled with the first outcome that `decides`, or with None once all are settled.

    Settling it yourself calls off the wait. Whoever pops `undecided` settles it.
    """
    race, undecided = Pending[P | None](), {0: True}
    watches: dict[P, Callable[[], None]] = {}

    def on_settled(outcome: P) -> None:
        decisive = decides(outcome)
        if not decisive:
            waiting.discard(outcome)
        if (decisive or not waiting) and undecided.pop(0, False):
            race.settle(outcome if decisive else None)

    def let_go() -> None:
        while watches:
            try:
                outcome, callback = watches.popitem()
            except KeyError:  # another thread is at it too
                return
            outcome.unsubscribe(callback)

    outcomes = list(dict.fromkeys(outcomes))
    waiting = set(outcomes)
    for outcome in outcomes:
        if not race.done:
            callback = watches[outcome] = partial(on_settled, outcome)
            outcome.subscribe(callback)
    if not outcomes:
        race.settle(None)
    race.subscribe(let_go)
    return race


async def wait_until(outcomes: Iterable[P], decides: Callable[[P], object]) -> P | None:
    race = until(outcomes, decides)
    try:
        await race
        return race.value
    finally:
        if not race.done:
            race.settle(None)


async def first(*outcomes: Pending[Any]) -> None:
    await wait_until(outcomes, lambda _: True)


def has_failed(outcome: Pending[Any]) -> bool:
    return outcome.failure is not None
