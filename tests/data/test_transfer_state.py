"""A transfer's state machine, against a world that answers in any order and fails at any point."""

from hypothesis import given, settings
from hypothesis import strategies as st

from actorlite._data.transfer_state import Do, NoRouteLeft, State, TransferState
from actorlite._errors import RouteRefused

JOBS = {Do.PREPARE, Do.PLAN, Do.COPY, Do.DRAIN, Do.SHARE}
REQUESTS = {Do.DESCRIBE, Do.LEASE, Do.STAGE, Do.VERIFY, Do.PING}
ROUTES = 3


def refusal():
    return RouteRefused("route", "a reason", lasting=False)


class World:
    """Plays the threads, the producer and the GPU, and checks each instruction against the rules."""

    def __init__(self, choose, live, on_gpu, faulty):
        self.machine = TransferState()
        self.choose, self.live, self.on_gpu, self.faulty = choose, live, on_gpu, faulty
        self.job = None
        self.requests = []  # (attempt, instruction)
        self.queued = False  # the GPU has copies to run
        self.verified = False
        self.steps, self.copied, self.asked, self.filled = [], [], set(), set()
        self.done = []

    def obey(self, instructions):
        for instruction in instructions:
            do = instruction.do
            assert Do.FINISH not in self.done
            if do in JOBS or do in REQUESTS:
                assert Do.RELEASE not in self.done
            if do in JOBS:
                assert self.job is None
                self.job = instruction
            if do in REQUESTS:
                self.requests.append((self.machine.attempt, instruction))
            if do is Do.STAGE:
                self.asked.add(instruction.step)
                assert len(self.asked - set(self.copied)) <= 2
            if do is Do.COPY and self.steps[instruction.step]:
                assert instruction.step in self.filled
            if do in (Do.RELEASE, Do.FAIL, Do.FINISH, Do.VERIFY, Do.SHARE):
                assert not self.queued and (self.job is None or do is Do.SHARE)
            if do is Do.DELIVER:
                assert self.copied == list(range(len(self.steps))) and self.steps
                assert self.verified or not self.live
            self.done.append(do)
            if do is Do.RECALL_JOB and self.job is not None and self.choose([True, False]):
                self.job = None
                self.obey(self.machine.job_failed(InterruptedError(), self.queued))

    def run(self):
        while moves := [self.end_job] * bool(self.job) + [self.answer] * bool(self.requests):
            if self.fault():
                self.obey(self.machine.stop(InterruptedError()))
            else:
                self.choose(moves)()

    def fault(self):
        return self.faulty and self.choose([False] * 7 + [True])

    def end_job(self):
        (do, step), self.job, machine = self.job, None, self.machine
        if do is Do.DRAIN:
            self.queued = False
        elif do is Do.COPY:
            self.queued = self.on_gpu
        if do is Do.PREPARE and len(machine.failed_routes) == ROUTES:
            self.obey(machine.job_failed(NoRouteLeft(), self.queued))
        elif self.fault():
            of_route = do in (Do.PLAN, Do.COPY) and self.choose([True, False])
            self.obey(machine.job_failed(refusal() if of_route else MemoryError(), self.queued))
        elif do is Do.PREPARE:
            self.obey(machine.prepared(self.live or self.choose([True, False]), self.live))
        elif do is Do.PLAN:
            self.steps = [self.choose([True, False]) for _ in range(self.choose([1, 2, 5]))]
            self.copied, self.asked, self.filled = [], set(), set()
            self.obey(machine.planned(self.steps))
        else:
            self.copied += [step] * (do is Do.COPY)
            self.obey(machine.job_done(self.queued))

    def answer(self):
        attempt, (do, step) = self.requests.pop(self.choose(range(len(self.requests))))
        current = attempt == self.machine.attempt
        if self.fault():
            of_route = do in (Do.LEASE, Do.STAGE) and self.choose([True, False])
            self.obey(self.machine.refused(attempt, refusal() if of_route else TimeoutError()))
        elif do is Do.STAGE:
            self.filled |= {step} if current else set()
            self.obey(self.machine.staged(attempt, step))
        else:
            self.verified |= do is Do.VERIFY and current
            self.obey(self.machine.answered(attempt))


@settings(max_examples=3000)
@given(st.randoms(use_true_random=True), *[st.booleans()] * 5)
def test_every_transfer_ends_once_and_keeps_the_rules(random, live, on_gpu, faulty, known, leads):
    world = World(random.choice, live, on_gpu, faulty)
    world.obey(world.machine.start(known, leads))
    world.run()
    count = world.done.count
    assert world.machine.state is State.CLOSED
    assert count(Do.RELEASE) == count(Do.FINISH) == count(Do.DELIVER) + count(Do.FAIL) == 1
    assert faulty or count(Do.DELIVER)


def does(instructions):
    return [instruction.do for instruction in instructions]


def copying(live=False):
    machine = TransferState()
    machine.start(described=True)
    machine.prepared(needs_lease=False, live=live)
    assert does(machine.planned([False])) == [Do.COPY]
    return machine


def test_a_snapshot_that_needs_no_lease_asks_its_producer_nothing():
    assert does(copying().job_done()) == [Do.RELEASE, Do.DELIVER, Do.FINISH]


def test_a_snapshot_is_delivered_once_queued_and_released_once_the_gpu_has_run():
    machine = copying()
    assert does(machine.job_done(queued=True)) == [Do.DELIVER, Do.DRAIN]
    assert does(machine.job_done()) == [Do.RELEASE, Do.FINISH]


def test_a_live_tensor_that_changed_during_the_copy_is_not_delivered():
    machine, changed = copying(live=True), ValueError()
    assert does(machine.job_done(queued=True)) == [Do.DRAIN]
    assert does(machine.job_done()) == [Do.VERIFY]
    assert does(machine.refused(0, changed)) == [Do.RELEASE, Do.FAIL, Do.FINISH]
    assert machine.error is changed


def test_a_producers_death_explains_the_failure_of_every_route():
    machine, death = copying(), ConnectionError()
    assert does(machine.job_failed(refusal())) == [Do.PREPARE]
    assert does(machine.job_failed(NoRouteLeft())) == [Do.PING]
    assert Do.FAIL in does(machine.refused(machine.attempt, death))
    assert machine.error is death


def test_a_follower_that_is_cancelled_while_it_is_filled_fails_after_the_last_write():
    machine = TransferState()
    machine.follow()
    machine.offered()
    assert machine.stop(InterruptedError()) == []
    assert does(machine.job_done()) == [Do.RELEASE, Do.FAIL, Do.FINISH]


def test_a_follower_that_its_leader_cannot_serve_starts_by_itself():
    machine = TransferState()
    machine.follow()
    machine.offered()
    machine.follow()
    assert does(machine.start(described=True)) == [Do.PREPARE]
