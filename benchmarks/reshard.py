"""Times weight syncs from row shards to fused tensor-parallel slices, and the planning of them.

A sync lasts from the driver's calls until all have returned. Each way is checked bit for bit.
"""

import argparse
import asyncio
import contextlib
import importlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

import actorlite as al
import systems
from harness import has_gpu, isolate, why_not
from reshard_sides import Engine, Floor, RayEngine, RayTrainer, Trainer
from weights import timed, with_peak_memory


class Sync:
    def __init__(self, trainers, engines, publish, read, **options):
        self.trainers, self.engines, self.options = trainers, engines, options
        self.publish, self.read = getattr(trainers, publish), getattr(engines, read)
        self.channel, self.version = al.WeightChannel(), 0

    async def __call__(self):
        calls = self.publish(self.channel, **self.options), self.read(self.channel, self.version)
        await asyncio.gather(*calls)
        self.version += 1

    async def checked(self, seed, how=timed):
        await self.trainers.fill(seed)
        result = await how(self)
        if not all(await self.engines.holds(seed)):
            raise SystemExit("wrong weights")
        return result


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def ms(seconds):
    return f"{seconds * 1e3:,.1f} ms"


class OnRay(Sync):
    """Reshards by hand, through read-only views of Ray's store, which is Ray's quickest way."""

    def __init__(self, ray):
        self.ray, self.dtype = ray, None
        self.trainers, self.engines = (
            [ray.remote(cls).remote(rank) for rank in range(2)] for cls in (RayTrainer, RayEngine)
        )
        self.all(self.trainers, "allocate", "float32")

    def all(self, actors, method, *arguments):
        return self.ray.get([getattr(actor, method).remote(*arguments) for actor in actors])

    async def __call__(self):
        self.all(self.engines, "take", *(each.shards.remote(self.dtype) for each in self.trainers))

    async def checked(self, seed):
        self.all(self.trainers, "fill", seed)
        await self()
        if not all(self.all(self.engines, "holds", seed)):
            raise SystemExit("wrong weights")


async def on_cpu(has_ray):
    print("| Work | actorlite | with `readers=` | by gathering | Ray | Floor |")
    print("|---" * 6 + "|")
    async with al.start(), contextlib.AsyncExitStack() as stack:
        quiet = al.options(logs="off")
        trainers, engines, floor = await asyncio.gather(
            quiet.spawn_group(Trainer, 2, "small"),
            quiet.spawn_group(Engine, 2, "small"),
            quiet.spawn(Floor, "small"),
        )
        await trainers.allocate("float32", dtensors=True)
        if has_ray:
            await stack.enter_async_context(systems.make("ray:zero-copy", "").running())
            on_ray = OnRay(importlib.import_module("ray"))
        for dtype, short in (("bfloat16", "bf16"), ("float32", "fp32")):
            await engines.allocate(dtype)
            pair = trainers, engines
            ways = [
                Sync(*pair, "publish", "pull", dtype=dtype),
                Sync(*pair, "publish", "pull", dtype=dtype, readers=2),
                Sync(*pair, "gather", "slice_by_hand"),
                Sync(*pair, "gather", "slice_by_hand", readers=2),
            ]
            if has_ray:
                on_ray.dtype, _ = dtype, on_ray.all(on_ray.engines, "allocate", dtype)
                ways.append(on_ray)
            for seed, sync in enumerate(ways * 2):
                await sync.checked(seed)
            rounds = [[await timed(sync) for sync in ways] for _ in range(15)]
            snapshot, live, *others = map(statistics.median, zip(*rounds, strict=True))
            ray = f"{ms(others[2])} (zero-copy)" if has_ray else ""
            least = await floor.run("float32", dtype, 2, 2)
            cells = ms(snapshot), ms(live), ms(min(others[:2])), ray, ms(least)
            row(f"resharding 324 MiB, fp32 to {short}", *cells)
            for sync in ways[:4]:
                await sync.channel.close()


async def on_gpu():
    if not has_gpu():
        print("Skipping Llama-3-8B: there is no GPU.")
        return
    print("| Llama-3-8B, 4 ranks to 2 | Cold | Warm | Floor | Against it | Extra memory |")
    print("|---" * 6 + "|")
    async with al.start():
        share, floors = al.options(gpus=0.125), {}
        trainers, engines, floor = await asyncio.gather(
            share.spawn_group(Trainer, 4, "llama"),
            share.spawn_group(Engine, 2, "llama"),
            share.spawn(Floor, "llama"),
        )
        for dtype in ("bfloat16", "float32"):
            floors[dtype] = await floor.run(dtype, "bfloat16", 4, 2)
            await floor.settle()
        await al.stop(floor), await engines.allocate("bfloat16")
        for dtype, least in floors.items():
            await trainers.allocate(dtype)
            sync = Sync(trainers, engines, "publish", "pull", readers=2)
            cold, extra = await sync.checked(1, with_peak_memory)
            warm = statistics.median(
                [*[await timed(sync) for _ in range(14)], await sync.checked(2)]
            )
            cells = ms(cold), ms(warm), ms(least), f"{warm / least:.2f}x", f"{extra >> 20} MiB"
            row(f"from {dtype}", *cells)
            await sync.channel.close()


def across_hosts():
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import namespaces

    if reason := namespaces.why_not():
        print(f"Skipping the second host: it {reason}.")
        return
    with tempfile.TemporaryDirectory() as home, namespaces.network(2) as (first, second):
        env = {"HOME": home, "PYTHONPATH": str(Path(__file__).parent.resolve())}
        second.actorlite("node", "--join", f"{first.address}:7000", **env)
        print(first.start(sys.executable, __file__, "--as-driver", **env).communicate()[0], end="")


async def replicas():
    def on_the_link():
        counters = psutil.net_io_counters(pernic=True)["eth0"]
        return counters.bytes_sent + counters.bytes_recv

    async def counted(sync):
        before = on_the_link()
        return await timed(sync), on_the_link() - before

    print("| 4 replicas on a second host | Sync | Time | On the link |\n|---|---|---|---|")
    async with al.start(listen="0.0.0.0:7000", hosts=2):
        trainers = await al.options(host="h0").spawn_group(Trainer, 2, "small")
        engines = await al.options(host="h1").spawn_group(Engine, 4, "small")
        await trainers.allocate("float32"), await engines.allocate("float32", replica=True)
        for title, readers in (("a snapshot", None), ("`readers=`", 4)):
            sync = Sync(trainers, engines, "publish", "pull", readers=readers)
            for seed, which in enumerate(("first", "second", "third")):
                seconds, nbytes = await sync.checked(seed, counted)
                row(title, which, ms(seconds), f"{nbytes / (324 << 20):.3f} copies")
            await sync.channel.close()


def planning():
    """From the encoded manifests of 64 ranks to every copy, for one of 8 ranks of an engine."""
    import torch

    from actorlite._weights import manifest, named, reshard, target_plan

    def shard(shape, axis, rank, ranks, tensor=None):
        mine = [n // ranks if a == axis else n for a, n in enumerate(shape)]
        offset = [rank * n * (a == axis) for a, n in enumerate(mine)]
        return al.Shard(torch.empty(mine) if tensor is None else tensor, shape=shape, offset=offset)

    def published(rank, names):
        writer, chunks = manifest.ManifestWriter(), []
        for whole in (False, True):
            mine = shard((64, 64), 0, 0 if whole else rank, 1 if whole else 64)
            (buffer, itemsize), location = (
                named.describe("", mine.tensor),
                (mine.shape, mine.offset),
            )
            for name in names[whole]:
                number = writer.add(name, [(buffer.layout, itemsize, location)])
                chunks.append((number, 0, buffer.layout.nbytes, 0, number << 14))
        writer.parts = [chunks]
        return writer.take()

    def seconds(count, sliced):
        names = [f"model.layers.{n // 768}.experts.{n}.weight" for n in range(count)]
        everywhere, experts = names[: int(count * sliced)], names[int(count * sliced) :]
        encoded = [published(rank, (everywhere, experts[rank::64])) for rank in range(64)]
        target = {name: shard((64, 64), n % 3 == 2, 3, 8) for n, name in enumerate(names)}
        ranks, samples = [reshard.Rank(str(rank), True, 0) for rank in range(64)], []
        for _ in range(120_000 // count):  # so that both sizes meet as many full collections
            began = time.perf_counter()
            catalog = reshard.Catalog(list(map(manifest.decode, encoded)))
            plan = target_plan.TargetPlan(named.Named(target))
            plan.begin(catalog, ranks, target_plan.Rules(cast=False, strict=True))
            for rank, each in enumerate(catalog.manifests):
                plan.part(rank, 0, each.parts[0])
            samples.append(time.perf_counter() - began)
            del plan, catalog
        return statistics.mean(samples)

    print("| Planning from 64 ranks | 4,000 tensors | 40,000 | Growth |\n|---|---|---|---|")
    for title, sliced in (("experts, and 3% on every rank", 0.03), ("all on every rank", 1)):
        few, many = seconds(4_000, sliced), seconds(40_000, sliced)
        row(title, ms(few), ms(many), f"{many / few:.1f}x")


PARTS = {
    "cpu": lambda: asyncio.run(on_cpu(not why_not("ray", isolated))),
    "gpu": lambda: asyncio.run(on_gpu()),
    "hosts": across_hosts,
    "planning": planning,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--as-driver", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_driver:
        asyncio.run(replicas())
    else:
        isolated = isolate()
        for part in options.parts:
            PARTS[part]()
