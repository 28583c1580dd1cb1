"""Runs one workload on one system, checks every result, and prints the samples as JSON."""

import asyncio
import itertools
import json
import math
import os
import sys
import time

from actors import Aggregator, ArrayConsumer, Counting, Echo, Env, Learner, Rollout


def check(got, expected):
    if got != expected:
        raise SystemExit(f"wrong result: expected {expected!r}, got {got!r}")


class Samples(list):
    cold = None  # the very first step, which is not among them


async def timed(step, seconds, least, each=1, pause=0):
    """Each step's duration over `each`, for at least `seconds` and `least` steps, once warm."""
    samples, numbers = Samples(), itertools.count()
    for share in (0.3, 1):
        samples.clear()
        end = time.perf_counter() + seconds * share
        while len(samples) < least * share or time.perf_counter() < end:
            if pause:
                time.sleep(pause)
            began = time.perf_counter()
            await step(next(numbers))
            samples.append((time.perf_counter() - began) / each)
        samples.cold = samples.cold or samples[0]
    return samples


async def start_up(system):
    echo = system.method(await system.spawn(Echo), "echo")
    check(await system.get(echo(7)), 7)
    return [time.monotonic() - float(os.environ["LAUNCHED"])]


async def memory(system):
    """Bytes, with each shared page split among the processes that map it."""
    await start_up(system)
    await asyncio.sleep(2)  # for processes that a system starts in the background
    import psutil

    me = psutil.Process()
    return [sum(each.memory_full_info().pss for each in (me, *me.children(recursive=True)))]


async def round_trip(system, pause="0"):
    echo = system.method(await system.spawn(Echo), "echo")

    async def step(n):
        check(await system.get(echo(n)), n)

    return await timed(step, seconds=2, least=50, pause=float(pause))


async def step_envs(system, count):
    step_all = await system.group(Env, int(count), "step")

    async def step(n):
        actions = list(range(n % 100, n % 100 + int(count)))
        got = await step_all(actions)
        check([(o.item(63), r, done) for o, r, done in got], [(1 + a, 1, False) for a in actions])

    return await timed(step, seconds=2, least=100)


async def many_callers(system, count):
    """Seconds for each call, when each of `count` actors makes one call after another."""
    run_all = await system.callers(int(count))

    async def step(_):
        check(await run_all(200), [sum(range(200))] * int(count))

    return await timed(step, seconds=2, least=3, each=200 * int(count))


async def in_flight(system):
    echo = system.method(await system.spawn(Echo), "echo")
    values = list(range(1000))

    async def step(_):
        check(await system.get_all([echo(n) for n in values]), values)

    return await timed(step, seconds=2, least=7, each=len(values))


async def many_actors(system, count):
    began, numbers = time.perf_counter(), list(range(int(count)))
    check(await system.first_replies(Echo, numbers), numbers)
    return [time.perf_counter() - began]


async def one_stream(system):
    actor = await system.spawn(Counting)

    async def step(_):
        check(await system.read(actor, 2000), list(range(2000)))

    return await timed(step, seconds=2, least=3, each=2000)


async def streams(system):
    """Seconds for each item that was read. A stream is 30 items long, or is left after 5."""
    actor = await system.spawn(Counting)
    counts = [30 if n % 3 else 5 for n in range(1000)]

    async def step(_):
        read = (system.read(actor, 30 if n == 30 else 10**9, stop=n) for n in counts)
        check(await asyncio.gather(*read), [list(range(n)) for n in counts])

    samples = await timed(step, seconds=2, least=1, each=sum(counts))
    if system.closes_streams:
        check(await system.get(system.method(actor, "open_streams")()), 0)
    return samples


async def tensors(system, nbytes, device, count="1", mode=""):
    """From the producer's call until the consumer has summed them."""
    hand_over, rest = await system.pair((int(nbytes), device, int(count), mode), mode == "live")
    stamped = int(nbytes) // 8 if mode == "empty" else 1

    async def step(n):
        check(tuple(await hand_over(n)), (rest + n * stamped, device))

    return await timed(step, seconds=1.5, least=15)


async def first_tensor(system, nbytes, device):
    """The very first of those, a second after both actors have used their device."""
    hand_over, rest = await system.pair((int(nbytes), device, 1, ""), False)
    await system.get(system.method(system.consumer, "is_up")())
    await asyncio.sleep(1)
    began = time.perf_counter()
    check(tuple(await hand_over(7)), (rest + 7, device))
    return [time.perf_counter() - began]


async def fan_out(system, nbytes, count):
    """The driver puts a NumPy array once, and several actors sum it."""
    import numpy

    totals = [system.method(await system.spawn(ArrayConsumer), "total") for _ in range(int(count))]
    array = numpy.ones(int(nbytes) // 8, numpy.int64)

    async def step(n):
        array[0] = n
        ref = system.put(array)
        sums = await system.get_all([total(ref) for total in totals])
        check(sums, [len(array) - 1 + n] * len(totals))

    return await timed(step, seconds=2, least=15)


async def array(system, nbytes):
    hand_over = await system.array_pair(int(nbytes))

    async def step(n):
        check(await hand_over(n), n)

    return await timed(step, seconds=1.5, least=15)


async def job(system, device):
    """Two rollouts, an aggregator and a learner. Each loss is checked against a plain run."""
    gpus, losses = 0.25 * (device == "cuda"), []
    *rollouts, aggregator, learner = await asyncio.gather(
        *(system.spawn(Rollout, seed, device, gpus=gpus) for seed in (1, 2)),
        system.spawn(system.aggregator, gpus=gpus),
        system.spawn(Learner, device, gpus=gpus),
    )
    plays = [system.method(rollout, "play", returns_tensor=True) for rollout in rollouts]
    merge = system.method(aggregator, "merge", returns_tensor=True)
    weights = system.method(learner, "weights", returns_tensor=True)
    learn = system.method(learner, "learn")

    async def step(n):
        latest = weights()
        losses.append(await system.get(learn(merge(*(play(latest, n) for play in plays)))))

    samples = await timed(step, seconds=3, least=15)
    rollouts, learner = [Rollout(seed, device) for seed in (1, 2)], Learner(device)
    for n, loss in enumerate(losses):
        batches = (rollout.play(learner.weights(), n) for rollout in rollouts)
        expected = learner.learn(Aggregator().merge(*batches))
        check(expected if math.isclose(loss, expected, abs_tol=1e-5) else loss, expected)
    return samples


async def main(name, workload, *arguments):
    import systems

    system = systems.make(name, workload)
    async with system.running():
        samples = await globals()[workload](system, *arguments)
    found = {"warm": samples, "cold": getattr(samples, "cold", None)}
    with open(1, "w", closefd=False) as out:  # unbuffered, a long write to a pipe may be cut short
        print("samples", json.dumps(found), file=out)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
