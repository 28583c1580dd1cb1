"""Measures the promises about failure and idleness, and exits non-zero if one is broken."""

import asyncio
import contextlib
import math
import os
import signal
import statistics
import subprocess
import sys
import time

import numpy as np
import psutil

import actorlite as al
from actors import Consumer, Echo, Producer
from harness import has_gpu

DRIVER = """
import ctypes, subprocess, actorlite as al

class Busy:
    def start(self):
        subprocess.Popen(["sleep", "60"], start_new_session=True)

    def hold_the_gil(self):
        ctypes.PyDLL(None).sleep(60)

al.start()
actor = al.spawn(Busy).result()
actor.start().result()
stuck = actor.hold_the_gil()
print(flush=True)
stuck.result()
"""


async def kill_to_error(actor=None):
    async def sleep(_):
        await asyncio.sleep(60)

    actor = actor or await al.spawn(Echo)
    call = al.call(actor, sleep)
    pid = await al.call(actor, lambda _: os.getpid())
    began = time.perf_counter()
    os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(al.ActorDiedError):
        await call
    return time.perf_counter() - began


async def gpu_kill_to_error(count=20):
    """The worst for actors that have each handed a GPU tensor to another."""
    async with al.start():
        options, shape = al.options(gpus=1 / (count + 1)), (64 << 20, "cuda")
        consumer, producers = await asyncio.gather(
            options.spawn(Consumer, *shape), options.spawn_group(Producer, count, *shape)
        )
        for made in producers.make(0):
            await consumer.total(made)
        return max([await kill_to_error(producer) for producer in producers])


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def driver_kill_to_nothing_left():
    with subprocess.Popen([sys.executable, "-c", DRIVER], stdout=subprocess.PIPE) as driver:
        driver.stdout.readline()
        family = psutil.Process(driver.pid).children(recursive=True)
        assert len(family) >= 2
        began = time.perf_counter()
        driver.kill()
        while any(map(is_running, family)):
            time.sleep(0.001)
        return time.perf_counter() - began


async def idle_share_of_a_core(seconds=10):
    """Of the driver and two actors together, which have used NIXL and still store a tensor."""

    async def cpu_time():
        clocks = [al.call(actor, lambda _: time.process_time()) for actor in (producer, consumer)]
        return time.process_time() + sum(await asyncio.gather(*clocks))

    producer, consumer = await al.spawn(Producer, 1 << 20, "cpu"), await al.spawn(Consumer)
    stored = producer.make(1)
    await al.call(
        consumer, lambda _, ref: len(al.get(ref, transport="nixl").result()), al.by_ref(stored)
    )
    before = await cpu_time()
    await asyncio.sleep(seconds)
    share = (await cpu_time() - before) / seconds
    await consumer.total(stored)
    return share


async def stream_gaps():
    """The p99 gap between a stream's items: alone, and beside 1 GB reads from the same actor."""

    async def ticks(_):
        while True:
            await asyncio.sleep(0.001)
            yield

    async def p99_gap(seconds=3):
        times = []
        async for _ in al.call(actor, ticks):
            times.append(time.perf_counter())
            if times[-1] > times[0] + seconds:
                return statistics.quantiles(np.diff(times), n=100)[98]

    async def keep_reading():
        while True:
            await al.get(stored, into=target)

    actor, target = await al.spawn(Echo), np.zeros(10**9, np.uint8)
    stored = al.call(actor, lambda _: np.ones(10**9, np.uint8))
    assert (await al.get(stored, into=target)).all()
    alone, reading = await p99_gap(), asyncio.create_task(keep_reading())
    beside = await p99_gap()
    reading.cancel()
    await al.kill(actor)
    return alone, beside


async def main():
    async with al.start():
        kill = max([await kill_to_error() for _ in range(20)])
        idle = await idle_share_of_a_core()
        alone, beside = await stream_gaps()
    driver = max(driver_kill_to_nothing_left() for _ in range(10))
    rows = [
        ("actor killed, to its call's error (worst of 20)", kill * 1e3, 1000, " ms"),
        ("driver killed, to no process left (worst of 10)", driver * 1e3, 2000, " ms"),
        ("idle driver and two actors that used NIXL, share of a core", idle * 100, 1, "%"),
    ]
    if has_gpu():
        title = "kill to error, for an actor that has used CUDA (worst of 20)"
        rows.append((title, await gpu_kill_to_error() * 1e3, 100, " ms"))
    spare = len(os.sched_getaffinity(0)) >= 8  # or else the copy takes the stream's cores
    title = (
        f"p99 gap in a stream: {alone * 1e3:.2f} ms alone, {beside * 1e3:.2f} ms beside 1 GB reads"
    )
    rows.append((title, beside / alone, 2 if spare else math.inf, "x"))
    print("| Promise | Measured | Limit |\n|---|---|---|")
    for title, value, limit, unit in rows:
        print(f"| {title} | {value:.3g}{unit} | {f'{limit:,}{unit}' * (limit < math.inf)} |")
    sys.exit(any(value > limit for _, value, limit, _ in rows))


if __name__ == "__main__":
    asyncio.run(main())
