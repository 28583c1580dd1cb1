"""Measures several hosts on one machine, in the network namespaces that the tests use."""

import asyncio
import contextlib
import os
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

import actorlite as al
from actors import Echo
from measure import check, timed

SIZE = 256 << 20
ADDRESS = "10.9.0.1:7000"


async def transfers():
    """From the reader's request until the bytes are in its own, warm, array."""
    import numpy as np

    def serve(_):
        with socket.create_server(("10.9.0.2", 7001)) as listener:
            data = np.arange(SIZE // 8)
            yield
            with listener.accept()[0] as sock:
                while sock.recv(1):
                    sock.sendall(data)

    async def bare():
        sock.send(b".")
        check(sock.recv_into(target, SIZE, socket.MSG_WAITALL), SIZE)

    sender, server = await al.options(host="h1").spawn_group(Echo, 2)
    ref, target = al.call(sender, lambda _: np.arange(SIZE // 8)), np.zeros(SIZE // 8, np.int64)
    ways = {"a bare socket": bare, "the automatic route": lambda: al.get(ref, into=target)}
    ways.update({r: lambda r=r: al.get(ref, into=target, transport=r) for r in ("tcp", "nixl")})
    samples = {name: [] for name in ways}
    await anext(serving := al.call(server, serve))
    with socket.create_connection(("10.9.0.2", 7001)) as sock:
        for _ in range(12):
            for name, read in ways.items():
                target[::512], began = -1, time.perf_counter()
                await read()
                samples[name].append(time.perf_counter() - began)
                check(np.array_equal(target, np.arange(SIZE // 8)), True)
    await serving.aclose()
    received = (await al.stats()).received
    print("| 256 MiB between two hosts, by | Time | Against the socket |\n|---|---|---|")
    medians = {name: statistics.median(each[2:]) for name, each in samples.items()}
    for name, seconds in medians.items():
        name += f" ({max(received, key=received.get)})" * ("automatic" in name)
        print(f"| {name} | {seconds * 1e3:.0f} ms | {seconds / medians['a bare socket']:.2f}x |")


async def partition():
    async def wait(_):
        await asyncio.Event().wait()

    actor = await al.options(host="h1").spawn(Echo)
    waiting, began = al.call(actor, wait), time.perf_counter()
    rule = (
        "table inet t { chain c { type filter hook input priority 0; ip saddr 10.9.0.2 drop; }; }"
    )
    subprocess.run(["nft", "-f", "-"], input=rule, text=True, check=True)
    with contextlib.suppress(al.ActorDiedError):
        await waiting
    print("\n| Between hosts | Measured |\n|---|---|")
    print(f"| a host is cut off, until a call's error | {time.perf_counter() - began:.1f} s |")


async def many():
    def connections(_):
        return sum(c.status == "ESTABLISHED" for c in psutil.Process().net_connections())

    async def cost_of_a_call():
        async def step(n):
            check(await first.echo(n), n)

        before = time.process_time()
        samples = await timed(step, seconds=0, least=10_000)
        return (time.process_time() - before) / 13_000 * 1e6, statistics.median(samples) * 1e6

    first = await al.options(host="h1").spawn(Echo)
    alone, began = await cost_of_a_call(), time.perf_counter()
    group = al.Group([first, *await al.spawn_group(Echo, 199)])
    hosts = await al.call(group, lambda _: al.context().host)
    seconds = time.perf_counter() - began
    print(f"| starting 200 actors on {len(set(hosts))} hosts | {seconds:.0f} s |")
    before = await al.call(group[100], connections)
    ring = al.scatter([*group[1:], group[0]])
    check(await al.call(group, _ask, ring, al.scatter(range(200))), list(range(200)))
    after = await al.call(group[100], connections)
    print(f"| one actor's connections, and after a ring of calls | {before}, and {after} |")
    crowded = await cost_of_a_call()
    for title, (cpu, trip) in {"1 actor": alone, "200 actors": crowded}.items():
        print(f"| a call with {title} | {trip:.0f} µs, and {cpu:.0f} µs of the driver's CPU |")


async def _ask(_, other, value):
    return await other.echo(value)


async def drive(count, *names):
    async with al.start(listen=ADDRESS, hosts=int(count)):
        for name in names:
            await globals()[name]()


def main():
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    import namespaces

    if reason := namespaces.why_not():
        return print(f"Skipping the cluster: it {reason}.")
    os.environ["ACTORLITE_TOKEN"] = os.urandom(16).hex()
    for count, *names in [(2, "transfers", "partition"), (16, "many")]:
        with namespaces.network(count) as (first, *others):
            for host in others:
                host.actorlite("node", "--join", ADDRESS)
            driver = first.start(sys.executable, __file__, str(count), *names)
            print(driver.communicate(timeout=600)[0], end="")
            if driver.returncode:
                sys.exit(driver.returncode)


if __name__ == "__main__":
    asyncio.run(drive(*sys.argv[1:])) if sys.argv[1:] else main()
