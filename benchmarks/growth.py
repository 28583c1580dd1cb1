"""How time and memory grow with the work, and how placement grows with the cluster."""

import asyncio
import itertools
import json
import pickle
import statistics
import sys
import time
import timeit

import psutil

import actorlite as al
from actorlite._calls.process import Process
from actorlite._cluster.placement import packing
from actorlite._cluster.placement.planner import Claim, Planner
from actorlite._cluster.placement.resources import Need
from actors import Echo
from harness import measure
from measure import check, timed


def memory():
    me = psutil.Process()
    return sum(each.memory_full_info().pss for each in (me, *me.children(recursive=True)))


class Sink(Echo):
    def keep(self, refs):
        self.kept = refs
        return len(refs)

    def total(self, arrays):
        self.kept = arrays
        return sum(int(array[0]) for array in arrays)


async def calls(actor, count):
    refs = [actor.echo(n) for n in range(count)]
    check([await ref for ref in refs], list(range(count)))
    return refs


async def refs(actor, count):
    refs = [al.put(n) for n in range(count)]
    check(await actor.keep(refs), count)
    return refs


async def tensors(actor, count):
    import numpy

    ref = al.put([numpy.full(2048, n) for n in range(count)])
    check(await actor.total(ref), sum(range(count)))
    return ref


async def actors(actor, count):
    group = await al.spawn_group(Echo, count)
    check(await group.echo(1), [1] * count)
    return group


GROWING = {
    "calls in flight": (calls, 10_000),
    "live refs, held by two processes": (refs, 10_000),
    "tensors of 16 KiB in one object": (tensors, 2_000),
    "actors": (actors, 10),
}


async def one_size(title, count):
    """Seconds, and the bytes that all processes have gained while the work is still held."""
    work = GROWING[title][0]
    async with al.start():
        actor = await al.spawn(Sink)
        await work(actor, 1)
        before, began = memory(), time.perf_counter()
        held = await work(actor, count)
        found = time.perf_counter() - began, memory() - before
        del held
    print("samples", json.dumps(found))


def tenfold():
    print("| Work | Size | Time | Memory | Size | Time | Memory | Growth: time | memory |")
    print("|---" * 9 + "|")
    for title, (_, least) in GROWING.items():
        cells, found = [title], []
        for count in (least, 10 * least):
            runs = [measure("growth.py", title, str(count)) for _ in range(3)]
            seconds, nbytes = map(statistics.median, zip(*runs, strict=True))
            cells += [f"{count:,}", f"{seconds * 1e3:,.0f} ms", f"{nbytes / 2**20:,.0f} MiB"]
            found.append((seconds, nbytes))
        cells += [f"{large / small:.1f}x" for small, large in zip(*found, strict=True)]
        print("|", " | ".join(cells), "|", flush=True)


async def group_calls():
    print(
        "\n| Ranks | A group's call | By handles | With scatter | By handles |\n" + "|---" * 5 + "|"
    )
    async with al.start():
        whole = await al.spawn_group(Echo, 64)
        for size in (1, 4, 16, 64):
            ways = ways_to_call(whole[:size])
            rounds = [[await timed(way, 0.2, 20, each=size) for way in ways] for _ in range(5)]
            medians = [
                statistics.median(itertools.chain(*way)) for way in zip(*rounds, strict=True)
            ]
            print(f"| {size} | {' | '.join(f'{each * 1e6:.0f} µs' for each in medians)} |")
    print("Each time is for one rank.")


def ways_to_call(group):
    """The same argument for all, and then one for each, both by the group and by its handles."""
    handles, numbers = list(group), list(range(len(group)))

    async def same(n):
        check(await group.echo(n), [n] * len(handles))

    async def same_by_handles(n):
        check([await ref for ref in [each.echo(n) for each in handles]], [n] * len(handles))

    async def scattered(_):
        check(await group.echo(al.scatter(numbers)), numbers)

    async def scattered_by_handles(_):
        refs = [each.echo(n) for each, n in zip(handles, numbers, strict=True)]
        check([await ref for ref in refs], numbers)

    return same, same_by_handles, scattered, scattered_by_handles


async def small_values():
    """Packing and unpacking in one process, beside plain pickle of the same value in NumPy."""
    import numpy
    import torch

    def seconds(work):
        return min(timeit.repeat(work, number=200, repeat=25)) / 200

    print("\n| Value | NumPy | torch | Plain pickle, NumPy |\n|---|---|---|---|")
    async with al.start():
        objects = Process.current.objects
        for title, make in [
            ("64 floats", lambda library: library.ones(64)),
            ("(64 floats, reward, done)", lambda library: (library.ones(64), 1.0, False)),
            ("a dict of two", lambda library: {"a": library.ones(64), "b": library.arange(512)}),
        ]:
            array, tensor = make(numpy), make(torch)
            times = [
                seconds(lambda v=value: objects.reader.unpack(objects.pack(v, None)))
                for value in (array, tensor)
            ]
            times.append(seconds(lambda v=array: pickle.loads(pickle.dumps(v))))
            print(f"| {title} | {' | '.join(f'{each * 1e6:.0f} µs' for each in times)} |")


def placements():
    print("\n| 10,000 bundles on 1,000 simulated hosts | Time |\n|---|---|")
    equal = [Need.of(4, 0.5)] * 10_000
    mixed = [Need.of(1 + n % 7, (0, 0.25, 0.5, 1, 2)[n % 5]) for n in range(10_000)]
    for title, strategy, groups in [
        ("equal, pack", "pack", [equal]),
        ("equal, spread", "spread", [equal]),
        ("35 kinds, pack", "pack", [mixed]),
        ("35 kinds, spread", "spread", [mixed]),
        ("10 groups of 1,000, strict_spread", "strict_spread", [equal[:1000]] * 10),
        ("100 groups of 100, pack", "pack", [equal[:100]] * 100),
    ]:
        planner = Planner()
        for host in map(str, range(1000)):
            planner.add_host(host, 64)
            planner.set_gpus(host, [al.Gpu(f"GPU-{host}-{n}", n, "", 0) for n in range(8)])
        began = time.perf_counter()
        for needs in groups:
            planner.submit(claim := Claim("It", needs, packing.BY_NAME[strategy]))
            check(len(claim.shares), len(needs))
        print(f"| {title} | {(time.perf_counter() - began) * 1e3:.0f} ms |")


if __name__ == "__main__":
    if sys.argv[1:]:
        asyncio.run(one_size(sys.argv[1], int(sys.argv[2])))
    else:
        tenfold()
        asyncio.run(group_calls())
        asyncio.run(small_values())
        placements()
