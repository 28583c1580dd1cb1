"""What the chaos run does while its actors are killed.

An operation is a generator that yields what it waits for. So the driver can await it and cancel it,
and a `User` can block on it and be interrupted.
"""

import contextlib
import random
import signal
import traceback
from typing import NamedTuple

import actorlite as al
from chaos_actors import GaveUp, Node, WrongResult, check, make, task

HANG = 120  # seconds
EXPECTED = al.ActorDiedError, al.ObjectLostError, al.CallCancelledError, al.CallTimeoutError, GaveUp


class World(NamedTuple):
    nodes: dict  # each one's host
    ranks: al.Group  # in lockstep
    pool: al.Pool
    queue: al.Queue
    channel: al.WeightChannel
    ledger: al.Handle
    task_options: dict
    routes: list[str]


class Operation:
    """Draws the actors and the parcel of one operation. Its public generators are the kinds."""

    def __init__(self, world, rng):
        self.world, self.rng, self.kind = world, rng, rng.choice(KINDS)
        self.a, self.b, self.c = rng.sample(list(world.nodes), 3)
        self.seed, self.size = rng.getrandbits(48), int(10 ** rng.uniform(1, 6.6))

    def begin(self):
        return getattr(self, self.kind)()

    def _made(self):
        return self.a.make(self.seed, self.size, self.rng.choice(["plain", "empty", "aliased"]))

    def _read(self, ref):
        nodes, routes = self.world.nodes, self.world.routes
        if nodes[self.a] != nodes[self.b]:
            routes = [route for route in routes if route in ("tcp", "nixl")]
        how, route = self.rng.choice(["copy", "view", "into"]), self.rng.choice([*routes, None])
        reader = self.b if route else self.a
        with reader.read(al.by_ref(ref), self.seed, self.size, how, route) as reading:
            yield reading

    def chain(self):
        seed = self.seed
        with (
            self._made() as made,
            self.b.relay(made, seed) as middle,
            self.c.relay_in_batches(middle, seed) as last,
        ):
            check((yield last), seed)

    def read_by_route(self):
        with self._made() as made:
            yield from self._read(made)

    def read_live(self):
        yield from self._read((yield self.a.publish(self.seed, self.size)))

    def hand_on(self):
        with self.b.hand_on({"ref": self._made()}, [self.c, self.a], self.seed) as handing:
            yield handing

    def keep_ref(self):
        yield al.wait([made := self._made()])
        yield self.b.keep(self.rng.randrange(4), al.by_ref(made), self.seed)
        yield self.c.read_kept(self.rng.randrange(4))

    def copy_on_write(self):
        self.size = self.rng.randrange(300_000, 3_000_000)
        made, slot = self._made(), self.rng.randrange(4)
        yield self.b.hold(slot, made, self.seed, self.rng.choice([0, 100_000, 100_000, 1000]))
        yield self.c.hold(slot, self.rng.choice([made, al.view(made)]), self.seed)

    def stream(self):
        with self.b.consume(self.c, self.seed, self.size, self.rng.randint(0, 6)) as consuming:
            yield consuming

    def put(self):
        check((yield self.b.relay(al.put(make(self.seed, self.size)), self.seed)), self.seed)

    def lockstep_call(self):
        with self.world.ranks.ordered(self.seed, self.rng.choice([None, self._made()])) as orders:
            if len(set((yield orders))) > 1:
                raise WrongResult("the ranks have run their calls in different orders")

    def lockstep_stream(self):
        with contextlib.ExitStack() as stack:
            streams = list(map(stack.enter_context, self.world.ranks.ordered_steps(self.seed)))
            for _ in range(self.rng.randint(0, 20)):
                orders = set()
                for stream in streams:
                    orders.add((yield stream))
                if len(orders) > 1:
                    raise WrongResult("the ranks have taken their steps in different orders")

    def pool(self):
        with self.world.pool.any.relay(self._made(), self.seed) as call:
            result = yield call
        for parcel in result if isinstance(result, list) else [result]:
            check(parcel, self.seed)

    def queue(self):
        queue, ledger = self.world.queue, self.world.ledger
        with (
            self.a.enqueue(queue, self.seed, self.size) as put,
            self.b.dequeue(queue, ledger) as got,
        ):
            yield al.gather([put, got])

    def task(self):
        (fault,) = self.rng.choices([None, "crash", "hang"], [300, 10, 1])
        options = al.options(**self.world.task_options, retries=int(fault != "hang"))
        with options.submit(task, self._made(), self.seed, fault) as result:
            check((yield self.b.relay(result, self.seed)), self.seed)

    def weight_snapshot(self):
        with (
            _withdrawable(),
            self.world.ranks.publish_shards(self.world.channel, self.seed) as call,
        ):
            yield from self._pull(self.world.channel, (yield call)[0] - 1)

    def weights_in_place(self):
        channel = al.WeightChannel(bucket_bytes=1 << 17)
        with _withdrawable(), self.world.ranks.publish_shards(channel, self.seed, 2) as call:
            yield from self._pull(channel, 0)
            yield call

    def _pull(self, channel, newer_than):
        try:  # its publishers may have died since
            version = yield channel.latest(newer_than=newer_than, timeout=1)
        except TimeoutError:
            raise GaveUp from None
        how = channel, version, self.rng.randrange(2), self.rng.choice(["float32", "float16"])
        with self.b.pull_half(*how) as one, self.c.pull_half(*how) as other:
            yield al.gather([one, other])


KINDS = [name for name in vars(Operation) if name[0] != "_" and name != "begin"]


@contextlib.contextmanager
def _withdrawable():
    try:
        yield
    except al.TransferError:  # as when a publisher or the other reader has given up
        raise GaveUp from None


async def awaited(operation):
    with contextlib.closing(operation.begin()) as steps, contextlib.suppress(StopIteration):
        wait = next(steps)
        while True:
            try:
                value = await (anext(wait) if isinstance(wait, al.Stream) else wait)
            except BaseException as error:
                wait = steps.throw(error)
            else:
                wait = steps.send(value)


def blocking(operation):
    with contextlib.closing(operation.begin()) as steps, contextlib.suppress(StopIteration):
        wait = next(steps)
        while True:
            try:
                value = next(wait) if isinstance(wait, al.Stream) else wait.result()
            except BaseException as error:
                wait = steps.throw(error)
            else:
                wait = steps.send(value)


class User(Node):
    """Runs operations as a script does, and is interrupted as by Ctrl-C, at any instant."""

    def run(self, world, seed):
        operation = Operation(world, rng := random.Random(seed))
        signal.signal(signal.SIGALRM, self._interrupt)
        try:
            try:
                self.is_running = True
                signal.setitimer(signal.ITIMER_REAL, 10 ** rng.uniform(-4.5, -1))
                blocking(operation)
            finally:
                self.is_running = False  # another thread may have taken the signal already
                signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            return operation.kind, "interrupted"
        except EXPECTED:
            return operation.kind, "got a typed error"
        return operation.kind, "succeeded"

    def _interrupt(self, _, frame):
        """Raise KeyboardInterrupt, but not in an import: Python could then keep its import lock."""
        if any("importlib" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame)):
            signal.setitimer(signal.ITIMER_REAL, 0.001 * self.is_running)
        elif self.is_running:
            raise KeyboardInterrupt
