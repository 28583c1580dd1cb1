"""Times lockstep, the queue, batching and the pool, each beside what it is to be compared with.

Each measurement is a fresh process, in a network namespace that has loopback only. The systems take
turns within each round.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import statistics
import time

import numpy as np

from harness import isolate, measure, why_not
from measure import check, timed

ENVS, MEMBERS = 4, 4


class Rank:
    def __init__(self, has_collective):
        self.has_collective = has_collective
        if has_collective:
            import torch

            torch.distributed.init_process_group("gloo")

    def double(self, number):
        if not self.has_collective:
            return 2 * number
        import torch

        torch.distributed.all_reduce(total := torch.tensor([number]))
        return total.item()

    def doubles(self, count):
        return (yield from map(self.double, range(count)))


class Ends:
    """Either end of a queue. `wait` gives an operation's value, as Ray's queue does by itself."""

    def __init__(self, queue, wait):
        self.queue, self.wait = queue, wait

    def put(self, count, nbytes):
        array = np.ones(nbytes // 8, np.int64)
        for number in range(count):
            array[:1] = number
            self.wait(self.queue.put(array if nbytes else number))

    def get(self, count, nbytes):
        items = (self.wait(self.queue.get()) for _ in range(count))
        return [int(item.sum()) - len(item) + 1 if nbytes else item for item in items]


class Policy:
    """A network with one hidden layer, whose weights balance the pole."""

    def __init__(self):
        self.hidden = np.outer([0.1, 0.3, 3, 1], np.linspace(0.5, 1, 64)).astype(np.float32)

    def act(self, observations):
        return (np.tanh(np.stack(observations) @ self.hidden).sum(1) > 0).astype(int).tolist()

    def act_alone(self, observation):
        return self.act([observation])[0]


class Player:
    def __init__(self, ask):
        import gymnasium

        self.ask, self.env = ask, gymnasium.make("CartPole-v1")
        self.observation, _ = self.env.reset(seed=0)

    def play(self, steps):
        """How often the pole has fallen."""
        falls = 0
        for _ in range(steps):
            self.observation, _, has_fallen, is_over, _ = self.env.step(self.ask(self.observation))
            falls += has_fallen
            if has_fallen or is_over:
                self.observation, _ = self.env.reset()
        return falls


class Member:
    def work(self, seconds):
        time.sleep(seconds)
        return seconds


@contextlib.contextmanager
def running(system):
    if system != "ray":
        import actorlite as al

        with al.start():
            yield al
        return
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    ray.init(include_dashboard=False, logging_level="ERROR", _node_ip_address="127.0.0.1")
    try:
        yield ray
    finally:
        ray.shutdown()


def ray_actor(ray, cls, *args):
    return ray.remote(num_cpus=0)(cls).remote(*args)


async def group(system, kind, collective=""):
    with running(system) as al:
        options = al.options(lockstep=system == "lockstep", logs="off")
        ranks = await options.spawn_group(Rank, 2, bool(collective))

        async def call(n):
            check(await ranks.double(n), [2 * n] * 2)

        async def stream(_):
            first, second = ranks.doubles(500)
            got = [(item, await anext(second)) async for item in first]
            check(got, [(2 * n, 2 * n) for n in range(500)])

        async def in_flight(_):
            calls = [ranks.double(n) for n in range(200)]
            check([await each for each in calls], [[2 * n] * 2 for n in range(200)])

        if kind == "in-flight":
            return await timed(in_flight, seconds=2, least=5, each=200)
        if kind == "call":
            return await timed(call, seconds=2, least=100)
        return await timed(stream, seconds=2, least=5, each=500)


async def queue(system, nbytes):
    """One actor puts and another gets, and each waits for every item. The driver made the queue."""
    nbytes = int(nbytes)
    count, maxsize = (100, 8) if nbytes else (500, 100)
    with running(system) as library:
        if system == "ray":
            from ray.util.queue import Queue

            shared = Queue(maxsize)
            putter, getter = (ray_actor(library, Ends, shared, lambda it: it) for _ in range(2))
            put, get, wait = putter.put.remote, getter.get.remote, library.get
        else:
            shared = library.Queue(maxsize)
            putter, getter = await library.spawn_group(Ends, 2, shared, lambda it: it.result())
            put, get, wait = putter.put, getter.get, lambda refs: library.gather(refs).result()

        async def step(_):
            check(wait([put(count, nbytes), get(count, nbytes)])[1], list(range(count)))

        return await timed(step, seconds=2, least=3, each=count)


async def policy(system):
    """Seconds for each step of each environment."""
    steps = 200
    if system == "gymnasium":
        import gymnasium

        envs, local = gymnasium.make_vec("CartPole-v1", ENVS, "async"), Policy()
        observations, _ = envs.reset(seed=0)

        async def step_all(_):
            nonlocal observations
            for _ in range(steps):
                observations, _, falls, _, _ = envs.step(np.array(local.act(observations)))
                check(falls.any(), False)

        with contextlib.closing(envs):
            return await timed(step_all, seconds=2, least=3, each=ENVS * steps)
    with running(system) as library:
        if system == "ray":  # which batches only in Serve, and is quicker with no batches here
            act = ray_actor(library, Policy).act_alone
            ask = lambda observation: library.get(act.remote(observation))  # noqa: E731
            players = [ray_actor(library, Player, ask) for _ in range(ENVS)]
            play = lambda: library.get([each.play.remote(steps) for each in players])  # noqa: E731
        else:

            class Batched(Policy):
                act = library.batch(max_size=ENVS)(Policy.act)

            server = await library.spawn(Batched)
            players = await library.spawn_group(Player, ENVS, lambda it: server.act(it).result())
            play = lambda: players.play(steps).result()  # noqa: E731

        async def step(_):
            check(play(), [0] * ENVS)

        return await timed(step, seconds=2, least=3, each=ENVS * steps)


async def pool(system):
    """Calls of 1 to about 100 ms, all made at once, on members that each run one at a time."""
    chance = random.Random(0)
    lengths = [min(0.001 + chance.lognormvariate(-5.3, 1.2), 0.1) for _ in range(800)]
    if system == "ideal":
        return [sum(lengths) / MEMBERS]
    with running(system) as al:
        members = await al.spawn_group(Member, MEMBERS)
        handle = al.Pool(members, max_in_flight=1 if system == "actorlite" else None).any

        async def step(_):
            check(await al.gather([handle.work(seconds) for seconds in lengths]), lengths)

        return await timed(step, seconds=0, least=2)


ROWS = {  # a title, a workload with its arguments, and the systems
    "call": ("a call to two ranks in lockstep", "group call", "lockstep plain"),
    "call-gloo": ("the same with an all_reduce", "group call gloo", "lockstep plain"),
    "in-flight": ("each of 200 such calls in flight", "group in-flight", "lockstep plain"),
    "in-flight-gloo": ("the same with an all_reduce", "group in-flight gloo", "lockstep plain"),
    "stream": ("an item of two ranks' streams", "group stream", "lockstep plain"),
    "stream-gloo": ("the same with an all_reduce", "group stream gloo", "lockstep plain"),
    "queue": ("a small item through a queue", "queue 0", "actorlite ray"),
    "queue-4m": ("a 4 MiB array through a queue", f"queue {4 << 20}", "actorlite ray"),
    "policy": ("a step of CartPole, by a shared policy", "policy", "actorlite ray gymnasium"),
    "pool": ("800 uneven calls through a pool", "pool", "actorlite ideal unlimited"),
}


OTHERS = {
    "plain": "`lockstep=False`",
    "ray": "Ray",
    "gymnasium": "gymnasium's `AsyncVectorEnv`",
    "ideal": "the work divided by four",
    "unlimited": "no `max_in_flight`",
}


def show(seconds):
    return f"{seconds * 1e6:,.0f} µs" if seconds < 1 else f"{seconds:.2f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--rounds", type=int, default=3, help="fresh runs of each (default 3)")
    parser.add_argument("--no-peers", action="store_true", help="leave Ray out")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        workload, *arguments = options.rows
        samples = asyncio.run(globals()[workload](options.measure, *arguments))
        print("samples", json.dumps(statistics.median(samples)))
        return
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no row {min(unknown)!r}; there is {', '.join(ROWS)}")
    isolated = isolate()
    print("| Work | actorlite | Compared with | Its time | Ours over its |\n" + "|---" * 5 + "|")
    for name in options.rows or ROWS:
        title, workload, systems = ROWS[name]
        if "gloo" in name and not isolated:
            continue  # it would listen on every interface
        found = {
            s: []
            for s in systems.split()
            if s != "ray" or not (options.no_peers or why_not(s, isolated))
        }
        for _ in range(options.rounds):
            for system, times in found.items():
                times.append(measure("helpers.py", "--measure", system, *workload.split()))
        medians = {system: statistics.median(times) for system, times in found.items()}
        ours = medians.pop(next(iter(medians)))
        left = f"{title} | {show(ours)}"
        for system, median in medians.items() or [("", None)]:
            right = f"{show(median)} | {ours / median:.2f}" if median else "|"
            print(f"| {left} | {OTHERS.get(system, '')} | {right} |", flush=True)
            left = "|"


if __name__ == "__main__":
    main()
