"""How costs grow: a group's call with its size, and placement with the cluster."""

import asyncio
import statistics
import time

import actorlite as al
from actorlite._cluster import packing
from actorlite._cluster.placement import Claim, Planner
from actorlite._cluster.resources import Need
from actors import Echo
from measure import check, timed


async def group_calls():
    print("| Ranks | A group's call | For each rank |\n|---|---|---|")
    async with al.start():
        whole = await al.spawn_group(Echo, 64)
        for size in (1, 4, 16, 64):
            group = whole[:size]

            async def step(n, group=group):
                check(await group.echo(n), [n] * len(group))

            seconds = statistics.median(await timed(step, seconds=1, least=100))
            print(f"| {size} | {seconds * 1e6:,.0f} µs | {seconds / size * 1e6:.0f} µs |")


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
    asyncio.run(group_calls())
    placements()
