"""Does every kind of operation with checksummed tensors, while actors are killed and stopped.

It fails on a wrong result, an error of an unexpected type, a hang, or a leak in a process that is
never killed. The seed fixes each client's choices and the order of the faults, not their timing.
"""

import argparse
import asyncio
import contextlib
import gc
import importlib.util
import logging
import random
import signal
import sys
import tempfile
import time
from collections import Counter, deque
from pathlib import Path

import psutil

import actorlite as al
from actorlite._cluster import exit_report
from actorlite._cluster.control import actor_state
from actorlite._observing.status import ask_status
from chaos_actors import Node, Warden, census, whereabouts
from chaos_operations import EXPECTED, HANG, KINDS, Operation, User, World, awaited
from harness import isolate

OUTCOMES = "succeeded", "got a typed error", "cancelled", "interrupted"
CALM = 2  # seconds with no kill before each audit, since a kill would end a hang unnoticed
# How far a survivor may grow. It remembers up to 256 ended processes, and NIXL's sockets to 64.
SLACK = {"descriptors": 150, "threads": 40, "mappings": 20, "processes": 15}
OBJECTS_SLACK, WARM_AFTER = 3000, 1000  # kills


class Chaos:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.outcomes, self.faults, self.received = Counter(), Counter(), Counter()
        self.kills = Counter()  # by actor, and for all the ranks by the first
        self.latencies, self.baseline, self.counts = [], {}, {}
        self.killed = deque(maxlen=10)  # the pids of the last victims

    def explain_crashes(self):
        """Print how an actor has ended, and its last output, unless a kill of ours is the cause."""
        describe = exit_report.describe

        def explain(who, facts, stop_reason, restarts, again):
            cause = describe(who, facts, stop_reason, restarts, again)
            if again and not any(f"(pid {pid} " in cause.event for pid in self.killed.copy()):
                print(f"{cause.event}.{cause.details}", flush=True)
            return cause

        exit_report.describe = explain

    async def spawn(self, actors, gpu):
        hosts = [host.name for host in (await al.cluster()).hosts]
        forked = {"preload": ["torch" if gpu else "numpy", "chaos_operations"], "logs": "off"}
        share = {"gpus": gpu / (actors + 4), "cpus": 0.05}
        options = al.options(max_restarts=-1, **share, **forked)
        self.wardens = {host: await al.options(host=host).spawn(Warden) for host in hosts}
        places = [hosts[n % len(hosts)] for n in range(actors)]
        # One is not forked from a template, unless each start would import torch.
        each = [options.options(host=host) for host in places]
        each[-1] = each[-1] if gpu else al.options(max_restarts=-1, host=places[-1], logs="off")
        nodes = await asyncio.gather(*(one.spawn(Node) for one in each))
        bundles = await al.placement_group([share] * 3, strategy="spread")
        ranks = await options.options(placement=bundles, lockstep=True).spawn_group(Node, 3)
        self.user = await options.spawn(User)
        self.survivors, self.victims = nodes[:2], [*nodes[2:], *ranks, self.user]
        routes = ["shm", "tcp", *["cuda_ipc"] * gpu]
        self.world = World(
            nodes=dict(zip(nodes, places, strict=True)),
            ranks=ranks,
            pool=al.Pool([ranks, *nodes[1:]], max_in_flight=1, retries=2),
            queue=al.Queue(maxsize=4),
            channel=al.WeightChannel(),
            ledger=self.wardens[hosts[0]],
            task_options={**forked, "call_timeout": 1, "cpus": 0.5},
            routes=routes + ["nixl"] * bool(importlib.util.find_spec("nixl")),
        )

    async def run(self, kills, clients):
        self.is_over = False
        async with asyncio.TaskGroup() as group:
            for number in range(clients + 1):
                rng = random.Random(self.rng.getrandbits(64))
                group.create_task(self.client(rng) if number else self.script(rng))
            while self.faults["kills"] < kills:
                await asyncio.sleep(self.rng.uniform(0, 0.3))
                async with asyncio.timeout(HANG):
                    await self.fault()
            await asyncio.sleep(CALM)
            self.is_over = True

    async def client(self, rng):
        while not self.is_over:
            operation = Operation(self.world, rng)
            timeout = rng.uniform(0, 0.02) if rng.random() < 0.2 else HANG
            try:
                async with asyncio.timeout(timeout) as limit:
                    await awaited(operation)
                self.outcomes[operation.kind, "succeeded"] += 1
            except EXPECTED:
                self.outcomes[operation.kind, "got a typed error"] += 1
            except Exception as error:
                if timeout == HANG or not limit.expired():
                    error.add_note(f"The operation was {operation.kind}.")
                    raise
                self.outcomes[operation.kind, "cancelled"] += 1

    async def script(self, rng):
        while not self.is_over:
            with contextlib.suppress(al.ActorDiedError):
                async with asyncio.timeout(HANG):
                    self.outcomes[await self.user.run(self.world, rng.getrandbits(64))] += 1

    async def fault(self):
        victim, ranks = self.rng.choice([*self.victims, None]), self.world.ranks
        fault = self.rng.choice(["kill", "kill", "kill", "stop", "stop and kill"])
        if victim is None:  # a task's worker, which may end by itself at any time
            with contextlib.suppress(ProcessLookupError, *EXPECTED):
                host, pid = await al.options(**self.world.task_options).submit(whereabouts)
                await self.wardens[host].send_signal(pid, signal.SIGKILL)
                self.faults["kills"] += 1
            return
        host, pid = await victim.whereabouts()
        send = self.wardens[host].send_signal
        if "kill" in fault:
            self.received.update((await al.stats(victim)).received)
        if "stop" in fault:
            await send(pid, signal.SIGSTOP)
            self.faults["stops"] += 1
            await asyncio.sleep(self.rng.uniform(0, 0.2))
        if "kill" not in fault:
            await send(pid, signal.SIGCONT)
            return
        self.killed.append(pid)
        waiting, began = victim.wait(), time.perf_counter()
        await send(pid, signal.SIGKILL)
        with contextlib.suppress(al.ActorDiedError):
            await waiting
        self.latencies.append(time.perf_counter() - began)
        self.faults["kills"] += 1
        self.kills[ranks[0] if victim in ranks else victim] += 1
        if victim in ranks:
            await ranks.ordered(0)  # so that the next kill finds the new processes

    async def audit(self):
        """Have everything dropped, and exit if anything is left or a survivor has grown."""
        self.world = self.world._replace(channel=al.WeightChannel())
        deadline = time.monotonic() + 30
        while left := await self.leftovers():
            if time.monotonic() > deadline:
                sys.exit(f"After {self.faults['kills']} kills, these are left: {left}")
            await asyncio.sleep(0.1)
        counts = {"the driver": census()}
        for number, node in enumerate(self.survivors):
            counts[f"survivor {number}"] = await al.call(node, census)
        for host, warden in self.wardens.items():
            counts[f"the node of {host}"] = await warden.census_of_node()
        self.counts = {(who, kind): n for who, its in counts.items() for kind, n in its.items()}
        print(self.faults["kills"], "kills:", *self.counts.values(), flush=True)
        for (who, kind), count in self.counts.items():
            if kind in SLACK or self.faults["kills"] >= WARM_AFTER:
                first = self.baseline.setdefault((who, kind), count)
                if count > first + SLACK.get(kind, OBJECTS_SLACK):
                    sys.exit(f"The {kind} of {who} have grown from {first:,} to {count:,}.")

    async def leftovers(self):
        with contextlib.suppress(TimeoutError):
            while True:  # each time, since an operation that was given up may put its item late
                await self.world.queue.get(timeout=0)
        gc.collect()  # the frames of this script's own exceptions hold refs
        await al.call(self.user, census)
        actors = [*self.survivors, *self.victims]
        left = {"tasks": sum([await actor.let_go() for actor in actors])}
        for actor in (None, *actors):
            await al.trim(actor)
        for number, actor in enumerate((None, *actors)):
            stats = await al.stats(actor)
            for kind in ("reserved_bytes", "held_bytes", "nixl_regions"):
                left[f"{kind} in {actor or 'the driver'} ({number})"] = getattr(stats, kind)
        # This sees task workers and the stores of their results too, which have no handles.
        status = await asyncio.to_thread(ask_status, 5, HANG)
        for each in (each for each in status.processes if each.load):
            for kind in ("objects", "calls_queued", "calls_running", "calls_outgoing"):
                left[f"{kind} in {each.name} (pid {each.pid})"] = getattr(each.load, kind)
        left["the largest"] = status.largest_objects
        return {what: count for what, count in left.items() if count}

    async def crashes(self):
        actors = [*self.world.nodes, self.world.ranks[0], self.user]
        restarts = await al.call(al.Group(actors), lambda _: al.context().restarts)
        return {
            a: n - self.kills[a]
            for a, n in zip(actors, restarts, strict=True)
            if n != self.kills[a]
        }

    def report(self):
        print("\n| Operations |", " | ".join(OUTCOMES), "|\n" + "|---" * 5 + "|")
        for kind in KINDS:
            counts = (f"{self.outcomes[kind, outcome]:,}" for outcome in OUTCOMES)
            print("|", kind.replace("_", " "), "|", " | ".join(counts), "|")
        ordered = sorted(self.latencies)
        p50, p99 = (ordered[int(len(ordered) * share)] * 1e3 for share in (0.5, 0.99))
        rows = {
            **{name: f"{count:,}" for name, count in sorted(self.faults.items())},
            "operations": f"{self.outcomes.total():,}",
            **{f"MB by {route}": f"{n / 1e6:,.0f}" for route, n in sorted(self.received.items())},
            "kill to error, median and p99": f"{p50:.1f} ms, {p99:.1f} ms",
        }
        print("\n| Chaos | Measured |\n|---|---|")
        print(*(f"| {name} | {value} |" for name, value in rows.items()), sep="\n")


async def drive(options, **cluster):
    logging.getLogger("actorlite").setLevel(logging.CRITICAL)  # each kill is logged, and expected
    actor_state.LONGEST_PAUSE = 0.1  # or the back-off, made for real crashes, would take hours
    began = time.monotonic()
    async with al.start(**cluster):
        chaos = Chaos(options.seed)
        chaos.explain_crashes()
        await chaos.spawn(options.actors, options.gpu)
        while (kills := chaos.faults["kills"]) < options.kills:
            await chaos.run(min(kills + options.audit_every, options.kills), options.clients)
            async with asyncio.timeout(HANG):
                await chaos.audit()
        crashes = await chaos.crashes()
    chaos.report()
    if crashes:
        sys.exit(f"These have crashed more often than they were killed: {crashes}")
    if left := psutil.Process().children(recursive=True):
        sys.exit(f"These are left after the shutdown: {left}")
    print(
        f"\nSeed {options.seed}, {time.monotonic() - began:.0f} s: no wrong result, hang or leak."
    )


def on_two_hosts():
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import namespaces

    if reason := namespaces.why_not():
        sys.exit(f"A second host {reason}. Pass --hosts=1 to do without.")
    with tempfile.TemporaryDirectory() as home, namespaces.network(2) as (first, second):
        node = second.actorlite("node", "--join", f"{first.address}:7000", HOME=home)
        driver = first.start(sys.executable, *sys.argv, "--as-driver", HOME=home)
        for line in driver.stdout:
            print(line, end="", flush=True)
        if driver.wait() or node.wait(HANG):
            sys.exit(f"It has failed. The second host said:\n{node.communicate(timeout=HANG)[0]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--audit-every", type=int, default=100, help="kills between leak checks")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--hosts", type=int, default=2, choices=(1, 2), help="2 needs root")
    parser.add_argument("--actors", type=int, default=6, help="of which two are never killed")
    parser.add_argument("--clients", type=int, default=4, help="operations in flight at once")
    parser.add_argument("--gpu", action="store_true", help="the actors share one GPU")
    parser.add_argument("--as-driver", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_driver:
        asyncio.run(drive(options, listen="0.0.0.0:7000", hosts=2))
    elif options.hosts == 2:
        on_two_hosts()
    else:
        isolate()
        asyncio.run(drive(options))


if __name__ == "__main__":
    main()
