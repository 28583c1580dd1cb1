"""A trainer that holds rows of a Llama, and an engine that holds fused tensor-parallel slices."""

import time
import zlib
from types import SimpleNamespace

import actorlite as al

# hidden, intermediate, key and value rows, vocabulary, layers
MODELS = {"small": (1024, 2816, 1024, 3840, 6), "llama": (4096, 14336, 1024, 128256, 32)}


def tensors(model):
    """Each name's shape, the axis that an engine splits, and the parameter that it goes in."""
    hidden, intermediate, kv, vocabulary, layers = MODELS[model]
    layer = {
        "q": ((hidden, hidden), 0, "qkv"),
        "k": ((kv, hidden), 0, "qkv"),
        "v": ((kv, hidden), 0, "qkv"),
        "o": ((hidden, hidden), 1, "o"),
        "gate": ((intermediate, hidden), 0, "gate_up"),
        "up": ((intermediate, hidden), 0, "gate_up"),
        "down": ((hidden, intermediate), 1, "down"),
    }
    found = {name: ((vocabulary, hidden), 0, name) for name in ("embed", "head")}
    for n in range(layers):
        found |= {f"{n}.{k}": (shape, axis, f"{n}.{to}") for k, (shape, axis, to) in layer.items()}
    return found


class Side:
    def __init__(self, model, context=None):
        import torch

        self.torch, self.tensors, self.context = torch, tensors(model), context or al.context()
        self.rank, self.ranks = self.context.rank, self.context.world_size

    def whole(self, name, seed):
        device = self.context.device
        generator = self.torch.Generator(device).manual_seed(zlib.crc32(name.encode()) + seed)
        return self.torch.rand(self.tensors[name][0], generator=generator, device=device)

    def settle(self):
        if self.context.gpus:
            self.torch.cuda.synchronize(), self.torch.cuda.empty_cache()


class Trainer(Side):
    def allocate(self, dtype, dtensors=False):
        torch, self.source = self.torch, {}
        self.settle()
        like = {"dtype": getattr(torch, dtype), "device": self.context.device}
        self.rows = {
            name: torch.empty(shape[0] // self.ranks, shape[1], **like)
            for name, (shape, _, _) in self.tensors.items()
        }
        if dtensors:
            from torch.distributed.tensor import DTensor, Shard, init_device_mesh

            torch.distributed.is_initialized() or torch.distributed.init_process_group("gloo")
            mesh = init_device_mesh("cpu", (self.ranks,))
            self.source = {n: DTensor.from_local(t, mesh, [Shard(0)]) for n, t in self.rows.items()}
            return
        for name, rows in self.rows.items():
            offset = (self.rank * len(rows), 0)
            self.source[name] = al.Shard(rows, shape=self.tensors[name][0], offset=offset)

    def fill(self, seed):
        for name, rows in self.rows.items():
            rows.copy_(self.whole(name, seed).chunk(self.ranks)[self.rank])
        self.settle()

    async def publish(self, channel, dtype=None, **options):
        dtype = dtype and getattr(self.torch, dtype)
        return await channel.publish(self.source, ranks=self.ranks, dtype=dtype, **options)

    async def gather(self, channel, **options):
        return await channel.publish(self.source, send=self.rank == 0, **options)


class Engine(Side):
    def allocate(self, dtype, replica=False):
        """A replica holds the whole model, whatever its rank."""
        self.rank, self.ranks = (0, 1) if replica else (self.rank, self.ranks)
        like = {"dtype": getattr(self.torch, dtype), "device": self.context.device}
        fused, self.target = {}, {}
        for name, (shape, axis, parameter) in self.tensors.items():
            mine = [n // self.ranks if a == axis else n for a, n in enumerate(shape)]
            fused.setdefault(parameter, []).append((name, mine))
        for members in fused.values():
            rows = [mine[0] for _, mine in members]
            parameter = self.torch.zeros(sum(rows), members[0][1][1], **like)
            for (name, mine), view in zip(members, parameter.split(rows), strict=True):
                shape, axis, _ = self.tensors[name]
                offset = [self.rank * n * (a == axis) for a, n in enumerate(mine)]
                self.target[name] = al.Shard(view, shape=shape, offset=offset)
        self.settle()

    def slice_of(self, name, whole):
        return whole.chunk(self.ranks, self.tensors[name][1])[self.rank]

    def holds(self, seed):
        is_right = all(
            self.torch.equal(s.tensor, self.slice_of(n, self.whole(n, seed)).to(s.tensor.dtype))
            for n, s in self.target.items()
        )
        self.settle()
        return is_right

    async def pull(self, channel, newer_than):
        await channel.pull(self.target, newer_than=newer_than, cast=True)

    def slice_by_hand(self, channel, newer_than):
        for name, whole in channel.stream(newer_than=newer_than):
            self.target[name].tensor.copy_(self.slice_of(name, whole))


class OnRay(Side):
    def __init__(self, rank):
        super().__init__("small", SimpleNamespace(rank=rank, world_size=2, device="cpu", gpus=()))


class RayTrainer(OnRay, Trainer):
    def shards(self, dtype):
        """Cast into buffers that are kept, since fresh ones would each be faulted in."""
        if (dtype := getattr(self.torch, dtype)) == self.torch.float32:
            return self.rows
        if not hasattr(self, "cast"):
            self.cast = {name: rows.to(dtype) for name, rows in self.rows.items()}
        return {name: self.cast[name].copy_(rows) for name, rows in self.rows.items()}


class RayEngine(OnRay, Engine):
    def take(self, *shards):
        for name, shard in self.target.items():
            if self.tensors[name][1] == 0:
                shard.tensor.copy_(shards[self.rank][name])
                continue
            for rows, theirs in zip(shard.tensor.chunk(len(shards)), shards, strict=True):
                rows.copy_(self.slice_of(name, theirs[name]))


class Floor(Side):
    """Copies only the intersections, for every rank of the engine, in one process."""

    def run(self, source_dtype, target_dtype, trainers, engines):
        torch, device, pairs = self.torch, self.context.device, []
        for shape, axis, _ in self.tensors.values():
            rows = torch.rand(shape, device=device).to(getattr(torch, source_dtype))
            for half in rows.chunk(engines, axis):
                target = torch.zeros(half.shape, dtype=getattr(torch, target_dtype), device=device)
                count = trainers if axis else trainers // engines
                pairs += zip(target.chunk(count), half.chunk(count), strict=True)

        def loop():
            for target, source in pairs:
                target.copy_(source)

        step, samples = loop, []
        if self.context.gpus:
            loop()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                loop()
            step = graph.replay
        for _ in range(7):
            began = time.perf_counter()
            step()
            if self.context.gpus:
                torch.cuda.synchronize()
            samples.append(time.perf_counter() - began)
        return sorted(samples)[3]
