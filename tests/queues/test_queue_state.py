"""A queue's state machine, with no process."""

import itertools

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from actorlite._queues.state import QueueState


@settings(max_examples=300)
@given(st.randoms(use_true_random=True), st.sampled_from([0, 1, 3]))
def test_each_accepted_item_is_delivered_dropped_or_lost_once(random, maxsize):
    queue, ids, alive = QueueState(maxsize), itertools.count(), list("abcdef")
    accepted, waiting, lent, delivered, returned = [], {}, {}, [], 0

    def answer():
        for asker, items in map(msgspec.structs.astuple, queue.answers()):
            wanted = waiting.pop(asker)
            if items:
                assert items == sorted(items) and (len(items) == wanted[0] or queue.is_closed)
                assert all(item.putter in alive and item.version >= wanted[1] for item in items)
                lent[asker] = [item.value for item in items]
            elif items is None:
                assert queue.is_closed and (wanted is None or not (lent or queue.size))
            else:
                accepted.append(asker)

    for _ in range(200):
        asker, chance = (random.choice(alive), next(ids)), random.random()
        if chance < 0.35:
            waiting[asker] = None
            queue.put(asker, random.randrange(5), asker)
        elif chance < 0.6:
            waiting[asker] = random.randint(1, maxsize or 3), random.choice([0, 0, 2])
            queue.get(asker, *waiting[asker])
        elif chance < 0.8 and lent:
            delivered += lent.pop(asker := random.choice(list(lent)))
            queue.confirm(asker)
        elif chance < 0.97 and (lent or waiting):
            waiting.pop(asker := random.choice([*lent, *waiting]), None)
            returned += len(lent.pop(asker, ()))
            queue.give_up(asker)
        elif chance > 0.995:
            queue.is_closed = True
        elif chance > 0.98 and len(alive) > 1:
            alive.remove(asker[0])
            waiting = {k: v for k, v in waiting.items() if k[0] != asker[0]}
            for each in [each for each in lent if each[0] == asker[0]]:
                delivered += lent.pop(each)
            queue.lose(asker[0])
        answer()
        out = delivered + [value for values in lent.values() for value in values]
        assert len(set(out)) == len(out) and set(out) <= set(accepted)
        assert len(accepted) == len(out) + queue.size + queue.dropped + queue.lost
        assert not maxsize or queue.size <= maxsize + returned
        assert None not in waiting.values() or 0 < maxsize <= queue.size
