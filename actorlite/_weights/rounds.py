"""Matches up the publishes of several ranks, each set of which is a *round*, into versions.

It has no socket or clock. These are its rules:

- A process's publish joins the oldest open round that it is not in yet.
- A round becomes a version when it has all its ranks, and never if they disagree about `ranks=`,
  `readers=` or `meta=`.
- A round fails if one of its ranks fails, dies or runs out of time. All later rounds fail with it,
  since their ranks would no longer be in step.
- It also fails if a rank that it is waiting for dies. Those are known from the last version.
- A publish that a group's call has made has a *stamp*, the same on each rank. One that comes after
  its round has failed is refused by that, and so does not pass for a part of the next version.
"""

from typing import NamedTuple

from actorlite._errors import ActorDiedError, TransferError
from actorlite._rpc.messages import Announce, Stamp

Round = dict[str, Announce]  # by peer

_MOST_STAMPS = 1024


class Verdict(NamedTuple):
    round: Round
    error: Exception | None  # or else it is the next version


class Rounds:
    """Tracks one channel. Each method returns the rounds that have ended, in order."""

    def __init__(self) -> None:
        self._open: list[Round] = []
        self._last: Round = {}  # that became a version
        self._dead: set[str] = set()  # of its ranks
        self._failed: dict[Stamp, Exception] = {}

    def join(self, peer: str, announce: Announce) -> list[Verdict]:
        if announce.stamp in self._failed:
            return [Verdict({peer: announce}, self._failed[announce.stamp])]
        at = next((n for n, each in enumerate(self._open) if peer not in each), len(self._open))
        if at == len(self._open):
            self._open.append({})
        round = self._open[at]
        error = _objection(round, announce)
        round[peer] = announce
        if error is not None:
            return self._fail(at, error)
        if len(round) < announce.ranks:
            return []
        self._last, self._dead = self._open.pop(at), set()
        return [Verdict(round, None)]

    def quit(self, peer: str, request: int, reason: str) -> list[Verdict]:
        if (at := self._find(peer, request)) is None:
            return []
        return self._fail(at, _failed(self._open[at][peer].name, reason))

    def expire(self, peer: str, request: int, seconds: float) -> list[Verdict]:
        if (at := self._find(peer, request)) is None:
            return []
        round = self._open[at]
        if dead := self.dead_fellows(peer):
            return self._fail(at, _died(dead[0]))
        names = ", ".join(each.name for each in round.values())
        text = f"only {len(round)} of {round[peer].ranks} ranks had published: {names}"
        return self._fail(at, TimeoutError(f"publish() did not end in {seconds:g} s: {text}."))

    def lose(self, peer: str) -> list[Verdict]:
        if peer in self._last:
            self._dead.add(peer)
        for at, round in enumerate(self._open):
            if peer in round or (peer in self._last and self._repeats_the_last(round)):
                return self._fail(at, _died((round.get(peer) or self._last[peer]).name))
        return []

    def close(self, error: Exception) -> list[Verdict]:
        return self._fail(0, error)

    def dead_fellows(self, peer: str) -> list[str]:
        """Name the ranks that made the last version with this one, and have died since."""
        return [self._last[dead].name for dead in sorted(self._dead)] if peer in self._last else []

    def _repeats_the_last(self, round: Round) -> bool:
        size = len(self._last)
        return all(peer in self._last and each.ranks == size for peer, each in round.items())

    def _find(self, peer: str, request: int) -> int | None:
        found = (
            n for n, each in enumerate(self._open) if peer in each and each[peer].id == request
        )
        return next(found, None)

    def _fail(self, at: int, error: Exception) -> list[Verdict]:
        failed, self._open = self._open[at:], self._open[:at]
        stamps = (each.stamp for round in failed for each in round.values())
        self._failed.update(dict.fromkeys(filter(None, stamps), error))
        for stamp in list(self._failed)[:-_MOST_STAMPS]:
            del self._failed[stamp]
        return [Verdict(round, error) for round in failed]


def _objection(round: Round, new: Announce) -> Exception | None:
    if new.failure:
        return _failed(new.name, new.failure)
    for old in round.values():
        differences: list[tuple[str, bool, object, object]] = [
            ("ranks", old.ranks != new.ranks, old.ranks, new.ranks),
            ("readers", old.readers != new.readers, old.readers, new.readers),
        ]
        if old.meta and new.meta:
            differs = old.meta.digest != new.meta.digest
            differences.append(("meta", differs, old.meta.text, new.meta.text))
        for option, differs, one, other in differences:
            if differs:
                return ValueError(
                    f"The ranks disagree: {old.name} has published with {option}={one}, and "
                    f"{new.name} with {option}={other}. There is no new version."
                )
    return None


def _failed(name: str, reason: str) -> Exception:
    return TransferError(f"There is no new version, as the publish of {name} failed: {reason}")


def _died(name: str) -> Exception:
    return ActorDiedError(
        f"There is no new version, as {name} has died. Publish again on every rank, once it has "
        "been replaced."
    )
