"""Times starts and restarts of actors that import torch, and counts what deaths leave behind."""

import argparse
import asyncio
import contextlib
import json
import os
import statistics
import time

import psutil

import actorlite as al
from growth import memory
from harness import measure
from measure import check


class UsesTorch:
    def __init__(self):
        import torch

        self.weights = torch.ones(100)

    def total(self):
        return int(self.weights.sum())

    def crash(self):
        os._exit(1)


class Mortal:
    def crash(self):
        os._exit(1)


async def sixteen(preload):
    async with al.start():
        before, began = memory(), time.perf_counter()
        group = await al.options(preload=preload).spawn_group(UsesTorch, 16)
        check(await group.total(), [100] * 16)
        seconds, nbytes = time.perf_counter() - began, memory() - before
        await al.stop(group)
        restarts = []
        for _ in range(5):  # each is an actor's first, as later ones pause to avoid a crash loop
            actor = await al.options(preload=preload, max_restarts=1, logs="off").spawn(UsesTorch)
            check(await actor.total(), 100)
            began = time.perf_counter()
            with contextlib.suppress(al.ActorDiedError):
                await actor.crash()
            check(await actor.total(), 100)
            restarts.append(time.perf_counter() - began)
            await al.stop(actor)
        return seconds, nbytes, statistics.median(restarts)


async def deaths(count):
    async def die(times):
        for _ in range(times):
            actor = await al.options(preload=[]).spawn(Mortal)
            with contextlib.suppress(al.ActorDiedError):
                await actor.crash()
            await al.watch(actor)

    print("| Deaths | The driver's memory |\n|---|---|")
    async with al.start():
        for tenth in range(1, 11):
            await asyncio.gather(*(die(count // 40) for _ in range(4)))
            if tenth in (1, 5, 10):
                nbytes = psutil.Process().memory_full_info().uss
                print(f"| {tenth * count // 10:,} | {nbytes / 2**20:.1f} MiB |", flush=True)


def starts():
    print("| 16 actors that import torch | Start | Memory | Crash to reply |\n|---|---|---|---|")
    runs = {way: [] for way in ("fresh", "preload")}
    for _ in range(3):
        for way, found in runs.items():
            found.append(measure("starts.py", "--measure", way))
    for way, found in runs.items():
        seconds, nbytes, restart = map(statistics.median, zip(*found, strict=True))
        print(f"| {way} | {seconds:.2f} s | {nbytes / 2**20:,.0f} MiB | {restart * 1e3:,.0f} ms |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["starts", "deaths"])
    parser.add_argument("--deaths", type=int, default=10_000)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        preload = ["torch"] if options.measure == "preload" else None
        print("samples", json.dumps(asyncio.run(sixteen(preload))))
    else:
        for part in options.parts or ["starts", "deaths"]:
            starts() if part == "starts" else asyncio.run(deaths(options.deaths))
