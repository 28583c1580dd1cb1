"""Runs one workload on one system, checks every result, and prints the samples as JSON."""

import asyncio
import json
import os
import sys
import time

from actors import Consumer, Counting, Echo, Producer


def check(got, expected):
    if got != expected:
        raise SystemExit(f"wrong result: expected {expected!r}, got {got!r}")


async def timed(step, seconds, least):
    """Each step's duration, over at least `seconds` and `least` steps, after a warm-up."""
    for share in (0.3, 1):
        samples, end = [], time.perf_counter() + seconds * share
        while len(samples) < least * share or time.perf_counter() < end:
            began = time.perf_counter()
            await step(len(samples))
            samples.append(time.perf_counter() - began)
    return samples


async def start_up(system):
    echo = system.method(await system.spawn(Echo), "echo")
    check(await system.get(echo(7)), 7)
    return [time.monotonic() - float(os.environ["LAUNCHED"])]


async def round_trip(system):
    echo = system.method(await system.spawn(Echo), "echo")

    async def step(n):
        check(await system.get(echo(n)), n)

    return await timed(step, seconds=2, least=1000)


async def in_flight(system):
    echo = system.method(await system.spawn(Echo), "echo")
    values = list(range(1000))

    async def step(_):
        check(await system.get_all([echo(n) for n in values]), values)

    return [seconds / len(values) for seconds in await timed(step, seconds=2, least=7)]


async def many_actors(system, count):
    began, numbers = time.perf_counter(), list(range(int(count)))
    check(await system.first_replies(Echo, numbers), numbers)
    return [time.perf_counter() - began]


async def one_stream(system):
    actor = await system.spawn(Counting)

    async def step(_):
        check(await system.read(actor, 2000), list(range(2000)))

    return [seconds / 2000 for seconds in await timed(step, seconds=2, least=3)]


async def streams(system):
    """Seconds for each item that was read. A stream is 30 items long, or is left after 5."""
    actor = await system.spawn(Counting)
    counts = [30 if n % 3 else 5 for n in range(1000)]

    async def step(_):
        read = (system.read(actor, 30 if n == 30 else 10**9, stop=n) for n in counts)
        check(await asyncio.gather(*read), [list(range(n)) for n in counts])

    samples = await timed(step, seconds=2, least=1)
    if system.closes_streams:
        check(await system.get(system.method(actor, "open_streams")()), 0)
    return [seconds / sum(counts) for seconds in samples]


async def tensor(system, nbytes, device):
    gpus = 0.5 if device == "cuda" else 0
    producer = await system.spawn(Producer, int(nbytes), device, gpus=gpus)
    total = system.method(await system.spawn(Consumer, gpus=gpus), "total")
    rest = await system.get(system.method(producer, "sum_of_rest")())
    make = system.method(producer, "make", returns_tensor=True)

    async def step(n):
        check(await system.get(total(make(n))), (rest + n, device))

    return await timed(step, seconds=1.5, least=15)


async def main(name, workload, *arguments):
    if name == "floor":
        import floors

        system = floors.Copies() if workload == "tensor" else floors.Calls()
    else:
        import systems

        system = systems.make(name)
    with system.running():
        samples = await globals()[workload](system, *arguments)
    print("samples", json.dumps(samples))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
