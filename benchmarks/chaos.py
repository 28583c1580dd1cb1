"""Actors pass checksummed tensors and refs over every route, while they are killed and stopped.

It fails on a wrong tensor, an error of an unexpected type, a hang, or anything left at the end.
The seed fixes each client's choices and the order of the faults, though not their timing.
"""

import argparse
import asyncio
import contextlib
import gc
import importlib.util
import logging
import os
import random
import signal
import sys
import time
import zlib
from collections import Counter

import numpy as np
import psutil

import actorlite as al

HANG = 120  # seconds
EXPECTED = (al.ActorDiedError, al.ObjectLostError, al.CallCancelledError)


class WrongTensor(Exception):
    pass


def make(seed, size):
    array = np.random.default_rng(seed).integers(0, 256, size, np.uint8)
    return {"seed": seed, "crc": zlib.crc32(array), "data": array}


def check(parcel, seed):
    data = parcel["data"]
    data = data if isinstance(data, np.ndarray) else data.cpu().numpy()
    if (parcel["seed"], parcel["crc"]) != (seed, zlib.crc32(data)):
        raise WrongTensor(f"parcel {seed} of {data.size:,} bytes")


class Node:
    def __init__(self):
        self.device, self.kept = al.context().device, {}
        if self.device != "cpu":
            importlib.import_module("torch")  # now: its import ties its callers' frames in a cycle
        gc.disable()  # nothing may need the cycle collector

    def on_device(self, array):
        if self.device == "cpu":
            return array
        import torch

        return torch.from_numpy(array).to(self.device)

    def make(self, seed, size):
        parcel = make(seed, size)
        return {**parcel, "data": self.on_device(parcel["data"])}

    def publish(self, seed, size):
        return al.put(self.make(seed, size), copy=False)

    def relay(self, parcel, seed):
        check(parcel, seed)
        return parcel

    async def read(self, ref, seed, size, how, route):
        into = {"seed": 0, "crc": 0, "data": self.on_device(np.zeros(size, np.uint8))}
        choices = {"copy": {}, "view": {"view": True}, "into": {"into": into}}[how]
        check(await al.get(ref, transport=route, **choices), seed)

    async def hand_on(self, box, others, seed):
        if others:
            with others[0].hand_on(box, others[1:], seed) as ref:
                return await ref
        check(await box["ref"], seed)

    def keep(self, slot, ref, seed):
        self.kept[slot] = ref, seed

    async def read_kept(self, slot):
        if slot in self.kept:
            ref, seed = self.kept.pop(slot)
            check(await ref, seed)

    async def parcels(self, seed, size):
        for n in range(6):
            yield self.make(seed + n, size)

    async def consume(self, source, seed, size, count):
        async with source.parcels(seed, size) as stream:
            for n in range(count):
                check(await anext(stream), seed + n)

    async def wait(self):
        await asyncio.Event().wait()

    @al.urgent
    def pid(self):
        return os.getpid()

    def empty(self):
        self.kept.clear()
        return len(asyncio.all_tasks())


class Chaos:
    def __init__(self, nodes, routes, seed):
        self.nodes, self.routes, self.seed = nodes, routes, seed
        self.counts, self.received, self.latencies = Counter(), Counter(), []
        self.ended = False

    async def operation(self, rng):
        a, b, c = rng.sample(self.nodes, 3)
        seed, size = rng.getrandbits(48), int(10 ** rng.uniform(1, 6.6))
        kind = rng.choice(["chain", "read", "live", "hand on", "keep", "stream", "driver"])
        with a.make(seed, size) as made:
            if kind == "chain":
                with b.relay(made, seed) as middle, c.relay(middle, seed) as last:
                    check(await last, seed)
            elif kind in ("read", "live"):
                ref = made if kind == "read" else await a.publish(seed, size)
                how, route = rng.choice(["copy", "view", "into"]), rng.choice([*self.routes, None])
                with (b if route else a).read(al.by_ref(ref), seed, size, how, route) as reading:
                    await reading
            elif kind == "hand on":
                with b.hand_on({"ref": made}, [c, a], seed) as handing:
                    await handing
            elif kind == "keep":
                await al.wait([made])
                await b.keep(rng.randrange(4), al.by_ref(made), seed)
                await c.read_kept(rng.randrange(4))
            elif kind == "stream":
                with b.consume(c, seed, size, rng.randint(0, 6)) as consuming:
                    await consuming
            else:
                check(await b.relay(al.put(make(seed, size)), seed), seed)

    async def client(self, number):
        rng = random.Random(f"{self.seed}/{number}")
        while not self.ended:
            timeout = rng.uniform(0, 0.01) if rng.random() < 0.2 else HANG
            try:
                async with asyncio.timeout(timeout):
                    await self.operation(rng)
                self.counts["operations that succeeded"] += 1
            except TimeoutError:
                if timeout == HANG:
                    raise
                self.counts["operations cancelled"] += 1
            except EXPECTED:
                self.counts["operations that got a typed error"] += 1

    async def faults(self, kills):
        rng = random.Random(self.seed)
        while self.counts["kills"] < kills:
            await asyncio.sleep(rng.uniform(0, 0.3))
            victim = rng.choice(self.nodes)
            async with asyncio.timeout(HANG):
                pid = await victim.pid()
                fault = rng.choice(["kill", "kill", "kill", "stop", "stop and kill"])
                if "kill" in fault:
                    self.received.update((await al.stats(victim)).received)
                if "stop" in fault:
                    os.kill(pid, signal.SIGSTOP)
                    self.counts["stops"] += 1
                    await asyncio.sleep(rng.uniform(0, 0.2))
                if "kill" not in fault:
                    os.kill(pid, signal.SIGCONT)
                    continue
                waiting, began = victim.wait(), time.perf_counter()
                os.kill(pid, signal.SIGKILL)
                with contextlib.suppress(al.ActorDiedError):
                    await waiting
                self.latencies.append(time.perf_counter() - began)
                self.counts["kills"] += 1
        self.ended = True


async def leftovers(nodes, descriptors):
    """What is still there, once everything has had time to be freed."""
    for _ in range(100):
        tasks = [await node.empty() - 1 for node in nodes]
        for actor in (None, *nodes):
            await al.trim(actor)
        stats = [await al.stats(actor) for actor in (None, *nodes)]
        left = {
            "tasks": sum(tasks),
            "objects": sum(each.objects for each in stats),
            "bytes": sum(each.bytes + each.reserved_bytes for each in stats),
            "NIXL regions": sum(each.nixl_regions for each in stats),
            "processes": len(psutil.Process().children(recursive=True)) - len(nodes) - 1,
            "descriptors": max(psutil.Process().num_fds() - descriptors - 30, 0),
        }
        if not any(left.values()):
            break
        await asyncio.sleep(0.1)
    return {kind: count for kind, count in left.items() if count}


async def main(kills, seed, actors, clients, gpu, no_time_limit):
    logging.getLogger("actorlite").setLevel(logging.CRITICAL)  # each kill is logged, and expected
    from actorlite._cluster.control import actor_state

    actor_state.LONGEST_PAUSE = 0.1  # or the back-off, made for real crashes, would take hours
    routes = ["shm", "tcp", *["nixl"] * bool(importlib.util.find_spec("nixl")), *["cuda_ipc"] * gpu]
    began = time.monotonic()
    async with al.start():
        options = al.options(max_restarts=-1, gpus=gpu / actors, logs="off")
        nodes = await asyncio.gather(*(options.spawn(Node) for _ in range(actors)))
        chaos, descriptors = Chaos(nodes, routes, seed), psutil.Process().num_fds()
        async with asyncio.TaskGroup() as group:
            group.create_task(chaos.faults(kills))
            for number in range(clients):
                group.create_task(chaos.client(number))
        left = await leftovers(nodes, descriptors)
        crashes = sum([await al.call(n, lambda _: al.context().restarts) for n in nodes]) - kills
    if psutil.Process().children(recursive=True):
        left["processes after shutdown"] = len(psutil.Process().children(recursive=True))
    ordered = sorted(chaos.latencies)
    p50, p99 = (ordered[int(len(ordered) * share)] * 1e3 for share in (0.5, 0.99))
    rows = {
        **{name: f"{count:,}" for name, count in sorted(chaos.counts.items())},
        **{f"MB by {route}": f"{n / 1e6:,.0f}" for route, n in sorted(chaos.received.items())},
        "kill to error, median and p99": f"{p50:.1f} ms, {p99:.1f} ms",
        "crashes that we did not cause": crashes,
        "left over": left or "nothing",
    }
    print(f"Seed {seed}, {time.monotonic() - began:.0f} s: no wrong tensor, and no hang.\n")
    print("| Chaos | Measured |\n|---|---|", *(f"| {k} | {v} |" for k, v in rows.items()), sep="\n")
    sys.exit(bool(left or crashes or (p99 > 100 and not no_time_limit)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--actors", type=int, default=5)
    parser.add_argument("--clients", type=int, default=4, help="operations in flight at once")
    parser.add_argument("--gpu", action="store_true", help="the actors share one GPU")
    parser.add_argument("--no-time-limit", action="store_true", help="pass with a p99 over 100 ms")
    asyncio.run(main(**vars(parser.parse_args())))
