"""Decides who gets each item of one queue, and when a putter has room. It does no I/O.

1. Items are numbered as they are accepted, and leave in that order. So do waiting putters.
2. Only the first waiting getter takes items. It drops those that are too old for it, and is
   answered once it has as many as it has asked for.
3. The items of an answer are *lent* until the getter says that it has them. If it gives up first,
   they go back to their places. If it dies, they are gone, as it may have used them.
4. Lent items take no room. So the queue is over its size only by items that have come back.
5. A closed queue takes no item. Its getters are told so once nothing is left, waiting or lent.
"""

import heapq
from collections import OrderedDict
from collections.abc import Collection, Iterable
from typing import Any

import msgspec

Asker = tuple[str, int]  # a process, and the id of its request


class Item(msgspec.Struct, order=True):
    number: int
    putter: str
    version: float | None
    value: Any


class Answer(msgspec.Struct):
    to: Asker
    items: list[Item] | None  # a getter's, or none for a putter; None if the queue is closed


class _Getter(msgspec.Struct):
    count: int
    min_version: float | None
    items: list[Item]


class QueueState:
    """Takes one queue's events. After any of them, `answers` says what is to be sent."""

    def __init__(self, maxsize: int) -> None:
        self.size = 0  # of `_items`, and of those that a waiting getter has taken
        self.dropped = 0
        self.lost = 0
        self.is_closed = False
        self._maxsize = maxsize
        self._accepted = 0
        self._items: list[Item] = []  # a heap
        self._putters = OrderedDict[Asker, tuple[float | None, Any]]()
        self._getters = OrderedDict[Asker, _Getter]()
        self._lent: dict[Asker, list[Item]] = {}
        self._dead: set[str] = set()

    def is_waiting(self, asker: Asker) -> bool:
        return asker in self._putters or asker in self._getters

    def put(self, putter: Asker, version: float | None, value: Any) -> None:
        self._putters[putter] = version, value

    def get(self, getter: Asker, count: int, min_version: float | None) -> None:
        self._getters[getter] = _Getter(count, min_version, [])

    def confirm(self, getter: Asker) -> None:
        self._lent.pop(getter, None)

    def expire(self, asker: Asker) -> bool:
        """End a wait, and return False if it has been answered already."""
        if (getter := self._getters.pop(asker, None)) is not None:
            self.size -= len(getter.items)
            self._put_back(getter.items)
        return getter is not None or self._putters.pop(asker, None) is not None

    def give_up(self, asker: Asker, used: Collection[int] = (), lost: Collection[int] = ()) -> None:
        """End a wait, and take back what it has been lent, but for the items at these positions."""
        self.expire(asker)
        items = self._lent.pop(asker, [])
        self.lost += len(lost) if items else 0
        self._put_back(item for n, item in enumerate(items) if n not in used and n not in lost)

    def lose(self, process: str) -> None:
        """Forget a dead process's waits, and skip its items."""
        for asker in [*self._putters, *self._getters, *self._lent]:
            if asker[0] == process:
                self.expire(asker)
                self.confirm(asker)
        self._dead.add(process)
        for items in (self._items, *(getter.items for getter in self._getters.values())):
            count = len(items)
            items[:] = sorted(item for item in items if item.putter != process)
            self.size -= count - len(items)
            self.lost += count - len(items)

    def answers(self) -> list[Answer]:
        answers: list[Answer] = []
        while True:
            while self._putters and (self.is_closed or not 0 < self._maxsize <= self.size):
                answers.append(self._answer_putter())
            size = self.size
            if self._getters and (answer := self._serve_first_getter()):
                answers.append(answer)
            elif self.size == size:
                return answers

    def _answer_putter(self) -> Answer:
        putter, (version, value) = self._putters.popitem(last=False)
        if self.is_closed:
            return Answer(putter, None)
        self._accepted += 1
        self.size += 1
        self._items.append(Item(self._accepted, putter[0], version, value))
        return Answer(putter, [])

    def _serve_first_getter(self) -> Answer | None:
        asker, getter = next(iter(self._getters.items()))
        items, oldest = getter.items, getter.min_version
        while self._items and len(items) < getter.count:
            item = heapq.heappop(self._items)
            if oldest is not None and item.version is not None and item.version < oldest:
                self.size -= 1
                self.dropped += 1
            else:
                items.append(item)
        if len(items) < getter.count and not (self.is_closed and (items or not self._lent)):
            return None
        del self._getters[asker]
        if not items:
            return Answer(asker, None)
        items.sort()
        self.size -= len(items)
        self._lent[asker] = items
        return Answer(asker, items)

    def _put_back(self, items: Iterable[Item]) -> None:
        for item in items:
            if item.putter in self._dead:
                self.lost += 1
            else:
                self.size += 1
                heapq.heappush(self._items, item)
