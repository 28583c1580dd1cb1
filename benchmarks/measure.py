"""Runs one workload on one system, checks every result, and prints the samples as JSON."""

import asyncio
import json
import sys
import time

from actors import Consumer, Echo, Producer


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


async def start_up(system, launched):
    echo = system.method(await system.spawn(Echo), "echo")
    check(await system.get(echo(7)), 7)
    return [time.monotonic() - float(launched)]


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
