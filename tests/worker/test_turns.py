"""The order of a group in lockstep, with no process: messages arrive in any order that links allow."""

import itertools
from collections import defaultdict, deque

from hypothesis import given, settings
from hypothesis import strategies as st

from actorlite._rpc.messages import Action, Failure, Propose, Ticket, Turn, Vote
from actorlite._worker.turns import Sequencer, TurnQueue

WHY = Failure("CallCancelledError", "")
STEPS = 4


class Rank:
    def __init__(self, model, rank):
        self.model, self.rank, self.queue = model, rank, model.queue_type(rank)
        self.lanes = defaultdict(deque)
        self.seen, self.ready, self.cancelled = {}, set(), set()
        self.streams = {}  # the steps that each open one has taken
        self.dropped = deque()
        self.log = []

    def tell(self, message):
        if message is not None and self.rank:
            self.model.links[self.rank, 0].append(message)
        elif message is not None:
            self.model.lead(message)

    def receive(self, sender, message):
        if isinstance(message, Turn):
            self.queue.receive(message)
        elif isinstance(message, Vote | Propose | tuple):
            self.model.lead(message)
        elif isinstance(message, Ticket):
            self.seen[sender] = message.number
            self.lanes[sender].append(message)
        elif message is None:
            self.tell((self.rank, sender, self.seen.get(sender, 0)))
        else:
            self.cancel(sender, message[0])

    def cancel(self, caller, ticket):
        key = caller, ticket.number
        self.cancelled.add(key)
        if key in self.ready:
            self.tell(self.queue.withdraw(key, WHY))
        elif ticket in self.lanes[caller] and self.queue.votes_on(ticket):
            self.lanes[caller].remove(ticket)
            self.dropped.append((caller, ticket))

    def decline(self):
        """A rank votes against a call some time after it has dropped it."""
        self.tell(self.queue.decline(*self.dropped.popleft(), WHY))
        return True

    def moves(self):
        if self.dropped:
            yield self.decline
        for caller, lane in self.lanes.items():
            if lane and (caller, lane[0].number) not in self.ready:
                yield lambda caller=caller, lane=lane: self.get_ready(caller, lane[0])
        yield self.work

    def get_ready(self, caller, ticket):
        self.ready.add((caller, ticket.number))
        self.queue.ready(caller, ticket)
        return True

    def work(self):
        if self.queue.current is not None:
            self.queue.end_turn()
        elif vote := self.queue.next_vote():
            self.tell(vote)
        elif turn := self.queue.next_turn():
            self.take(turn)
        else:
            return False
        return True

    def take(self, turn):
        key = turn.key
        if turn.action in (Action.START, Action.SKIP):
            self.ready.remove(key)
            assert self.lanes[key[0]].popleft().number == key[1]
            if turn.action is Action.SKIP:
                return
            self.log.append((key, "start"))
            if key in self.model.generators:
                self.streams[key] = 0
                self.rank or self.model.sequencer.open_stream(key)
        elif key not in self.streams:
            return
        elif turn.action is Action.STEP:
            self.log += [(key, n) for n in range(self.streams[key], min(turn.count, STEPS))]
            self.streams[key] = max(self.streams[key], turn.count)
        if turn.action is Action.CANCEL or self.streams.get(key, 0) >= STEPS:
            self.log.append((key, "end"))
            del self.streams[key]
            self.rank or self.model.sequencer.close_stream(key)
        elif key in self.streams:
            step = Turn(Action.STEP, key, self.streams[key] + self.model.random.randint(1, 3))
            turn = Turn(Action.CANCEL, key) if key in self.cancelled else step
            self.tell(Propose(self.model.ranks_of[key], turn))


class Model:
    def __init__(self, random, size, queue_type=TurnQueue):
        self.random, self.queue_type, self.sequencer = random, queue_type, Sequencer(size)
        self.ranks = [Rank(self, rank) for rank in range(size)]
        self.links = defaultdict(deque)
        self.ranks_of, self.generators, self.doomed, self.has_lost_one = {}, set(), set(), False
        for caller in "abc":
            self.make_calls(caller, dies=random.random() < 0.2)

    def make_calls(self, caller, dies):
        """Only a caller's first calls are ones for the leader alone, as nothing can hold them up."""
        random, size, needs_all = self.random, len(self.ranks), False
        for number in range(1, 6):
            ranks = tuple(sorted(random.sample(range(size), random.randint(2, size))))
            needs_all = needs_all or 0 not in ranks or random.random() < 0.2
            key, ticket = (caller, number), Ticket(number, ranks, needs_all)
            self.ranks_of[key] = ranks
            if random.random() < 0.5:
                self.generators.add(key)
            is_last = dies and random.random() < 0.4
            for rank in ranks[::-1][: random.randrange(len(ranks)) if is_last else None]:
                self.links[caller, rank].append(ticket)
            if is_last:
                self.doomed.add(key)
                break
            for rank in ranks:
                if random.random() < 0.1:
                    self.doomed.add(key)
                    self.links[caller, rank].append([ticket])
        if dies:
            self.has_lost_one = True
            for rank in range(size):
                self.links[caller, rank].append(None)

    def lead(self, message):
        if isinstance(message, Vote):
            self.send(self.sequencer.vote(message))
        elif isinstance(message, tuple):
            self.send(self.sequencer.lose_caller(*message))
        else:
            self.send(self.sequencer.propose(message.ranks, message.turn))

    def send(self, orders):
        for ranks, turn in orders:
            for rank in ranks:
                self.links[0, rank].append(turn) if rank else self.ranks[0].queue.receive(turn)

    def deliver(self, sender, rank):
        self.ranks[rank].receive(sender, self.links[sender, rank].popleft())
        return True

    def run(self):
        while True:
            moves = [move for rank in self.ranks for move in rank.moves()]
            moves += [lambda k=k: self.deliver(*k) for k, link in self.links.items() if link]
            self.random.shuffle(moves)
            if not any(move() for move in moves):
                return

    def check(self):
        for one, other in itertools.combinations(self.ranks, 2):
            shared = {k for k, ranks in self.ranks_of.items() if {one.rank, other.rank} <= {*ranks}}
            logs = [[entry for entry in rank.log if entry[0] in shared] for rank in (one, other)]
            assert logs[0] == logs[1]
        for rank in self.ranks:
            assert not any(rank.lanes.values()) and not rank.streams, "it hangs"
            started = [key for key, what in rank.log if what == "start"]
            assert sorted(started, key=lambda key: key[0]) == sorted(started)
            mine = {key for key, ranks in self.ranks_of.items() if rank.rank in ranks}
            assert mine - self.doomed <= set(started)
            assert self.has_lost_one or not len(rank.queue)
        assert not len(self.sequencer)


@settings(max_examples=400)
@given(st.randoms(use_true_random=True), st.integers(2, 4))
def test_ranks_do_all_that_they_share_in_one_order_and_nothing_is_left_waiting(random, size):
    model = Model(random, size)
    model.run()
    model.check()


def test_the_model_catches_a_rank_that_does_not_wait_for_the_call_whose_turn_it_is():
    from random import Random

    class Impatient(TurnQueue):
        def next_turn(self):
            if self.awaited is not None:
                self._turns.rotate(-1)
            return super().next_turn()

    def fails(seed):
        model = Model(Random(seed), 2, Impatient)
        try:
            model.run()
            model.check()
        except AssertionError:
            return True

    assert any(map(fails, range(100)))


def test_a_rank_that_has_ended_holds_up_no_call():
    sequencer, ticket = Sequencer(3), Ticket(1, (), True)
    assert sequencer.vote(Vote("a", ticket, 0)) == sequencer.vote(Vote("a", ticket, 1)) == []
    assert [order.turn.action for order in sequencer.lose_rank(2)] == [Action.START]
    assert not len(sequencer)
