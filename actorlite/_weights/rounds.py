"""Matches up the publishes of several ranks, each set of which is a *round*, into versions.

It has no socket or clock. These are its rules:

- A process's publish joins the oldest round that it has not been in yet.
- A round becomes a version when it has all its ranks, and never if they disagree about `ranks=`,
  `readers=` or `meta=`.
- If a rank's publish fails, the round stays until each of its fellows has come and been refused.
  Otherwise their publishes would be taken for parts of the next version.
- A round ends at once if a rank gives up, runs out of time or dies, as the others may never come.
  Later rounds end with it, since their ranks would no longer be in step.
- It also ends if a rank that it is waiting for dies. Those are known from the last version.
- A publish that a group's call has made has a *stamp*, which is the same on each rank. Such
  publishes go together only if their stamps do, and one whose round has ended is refused.
"""

from typing import NamedTuple

from actorlite._errors import ActorDiedError, TransferError
from actorlite._rpc.messages import Announce, Stamp

Ranks = dict[str, Announce]  # by peer

_MOST_STAMPS = 1024


class Verdict(NamedTuple):
    ranks: Ranks
    error: Exception | None  # or else they make the next version


class _Round:
    def __init__(self, size: int) -> None:
        self.size = size
        self.ranks: Ranks = {}  # that have come
        self.passed: set[str] = set()  # those, and the ones that have gone on without it
        self.error: Exception | None = None  # that its ranks have been given


class Rounds:
    """Tracks one channel. Each method returns the answers that are now due, in order."""

    def __init__(self) -> None:
        self._rounds: list[_Round] = []
        self._last: Ranks = {}  # that made a version
        self._dead: set[str] = set()  # of those
        self._failed: dict[Stamp, Exception] = {}

    @property
    def is_idle(self) -> bool:
        return not self._rounds

    def join(self, peer: str, announce: Announce) -> list[Verdict]:
        verdicts: list[Verdict] = []
        stamp, found = announce.stamp, None
        for round in [each for each in self._rounds if peer not in each.passed]:
            theirs = _stamp_beside(round, stamp)
            if stamp is not None and theirs is not None and theirs != stamp:
                if theirs.caller == stamp.caller and theirs < stamp:
                    round.passed.add(peer)
                    verdicts += self._fail(round, _skipped(announce.name))
                elif theirs.caller == stamp.caller:
                    return [Verdict({peer: announce}, self._failed.get(stamp, _skipped("a rank")))]
            elif round.error is None or self._is_fellow(peer, announce, round):
                found = round
                break
        if stamp in self._failed and (found is None or found.error is None):
            return [*verdicts, Verdict({peer: announce}, self._failed[stamp])]
        if found is None:
            self._rounds.append(found := _Round(announce.ranks))
        return verdicts + self._enter(found, peer, announce)

    def quit(self, peer: str, request: int, reason: str) -> list[Verdict]:
        if (round := self._find(peer, request)) is None or round.error is not None:
            return []
        return self._end(round, _failed(round.ranks[peer].name, reason))

    def expire(self, peer: str, request: int, seconds: float) -> list[Verdict]:
        if (round := self._find(peer, request)) is None:
            return []
        if round.error is not None:
            self._rounds.remove(round)
            return []
        if dead := self.dead_fellows(peer):
            return self._end(round, _died(dead[0]))
        names = ", ".join(each.name for each in round.ranks.values())
        text = f"only {len(round.ranks)} of {round.size} ranks had published: {names}"
        return self._end(round, TimeoutError(f"publish() did not end in {seconds:g} s: {text}."))

    def lose(self, peer: str) -> list[Verdict]:
        if peer in self._last:
            self._dead.add(peer)
        # A replacement owes nothing to a round that has failed.
        is_ours = peer in self._last
        self._rounds = [r for r in self._rounds if not (r.error and (is_ours or peer in r.passed))]
        for round in self._rounds:
            if peer in round.ranks or (is_ours and self._repeats_the_last(round)):
                return self._end(round, _died((round.ranks.get(peer) or self._last[peer]).name))
        return []

    def close(self, error: Exception) -> list[Verdict]:
        return self._end(self._rounds[0], error) if self._rounds else []

    def dead_fellows(self, peer: str) -> list[str]:
        """Name the ranks that made the last version with this one, and have died since."""
        return [self._last[dead].name for dead in sorted(self._dead)] if peer in self._last else []

    def _enter(self, round: _Round, peer: str, announce: Announce) -> list[Verdict]:
        error = round.error or _objection(round.ranks, announce)
        verdicts = [] if round.error is None else [Verdict({peer: announce}, error)]
        round.ranks[peer] = announce
        round.passed.add(peer)
        if error is not None:
            return verdicts + self._fail(round, error)
        if len(round.ranks) < round.size:
            return []
        self._rounds.remove(round)
        self._last, self._dead = round.ranks, set()
        return [Verdict(round.ranks, None)]

    def _fail(self, round: _Round, error: Exception) -> list[Verdict]:
        verdicts = [Verdict(dict(round.ranks), error)] if round.error is None else []
        round.error = round.error or error
        self._failed.update(
            (each.stamp, round.error) for each in round.ranks.values() if each.stamp
        )
        for stamp in list(self._failed)[:-_MOST_STAMPS]:
            del self._failed[stamp]
        if len(round.passed) >= round.size and round in self._rounds:
            self._rounds.remove(round)
        return verdicts

    def _end(self, round: _Round, error: Exception) -> list[Verdict]:
        at = self._rounds.index(round)
        ended, self._rounds = self._rounds[at:], self._rounds[:at]
        return [verdict for each in ended for verdict in self._fail(each, error)]

    def _is_fellow(self, peer: str, announce: Announce, round: _Round) -> bool:
        if announce.group and any(each.group == announce.group for each in round.ranks.values()):
            return True
        return peer in self._last and not self._last.keys().isdisjoint(round.ranks)

    def _repeats_the_last(self, round: _Round) -> bool:
        return round.size == len(self._last) and round.ranks.keys() <= self._last.keys()

    def _find(self, peer: str, request: int) -> _Round | None:
        its = (each for each in self._rounds if peer in each.ranks)
        return next((each for each in its if each.ranks[peer].id == request), None)


def _stamp_beside(round: _Round, stamp: Stamp | None) -> Stamp | None:
    """Return the stamp of a publish in the round that a call to the same ranks has made."""
    stamps = (each.stamp for each in round.ranks.values() if each.stamp)
    return next((each for each in stamps if stamp and each.callees == stamp.callees), None)


def _objection(ranks: Ranks, new: Announce) -> Exception | None:
    if new.failure:
        return _failed(new.name, new.failure)
    for old in ranks.values():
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


def _skipped(name: str) -> Exception:
    return TransferError(
        f"There is no new version, as {name} has gone on to a later call without publishing in "
        "this one. Every rank that a call reaches has to publish, or none."
    )


def _died(name: str) -> Exception:
    return ActorDiedError(
        f"There is no new version, as {name} has died. Publish again on every rank, once it has "
        "been replaced."
    )
