"""An engine inside a placement group starts its own workers, and runs a sharded layer on them.

Each worker has a GPU and uses NCCL. Where there are too few GPUs, they use CPUs and gloo.
"""

import argparse
import asyncio
import sys

import torch
import torch.distributed as dist
from torch.nn.functional import gelu

import actorlite as al

WIDTH, HIDDEN = 256, 1024


class Shard:
    """Some columns of the first matrix, and the same rows of the second."""

    def __init__(self, up, down):
        self.device = torch.device(al.context().device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        self.up, self.down = up.to(self.device), down.to(self.device)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        dist.destroy_process_group()

    def forward(self, x):
        y = gelu(x.to(self.device) @ self.up) @ self.down
        dist.all_reduce(y)
        return y


def device_uuid(shard):
    """Not a method of Shard: al.call() runs any function on every rank."""
    if shard.device.type == "cuda":
        return f"GPU-{torch.cuda.get_device_properties(shard.device).uuid}"


class Engine:
    async def __init__(self, up, down):
        bundles = al.context().placement_group[1:]  # the first is the engine's own
        size, has_gpu = len(bundles), bool(bundles[0].gpus)
        # Unmasked, NCCL can see the other ranks' GPUs.
        options = al.options(placement=bundles, gpus=int(has_gpu), mask_gpus=False)
        up, down = al.scatter(up.tensor_split(size, 1)), al.scatter(down.tensor_split(size, 0))
        self.shards = await options.spawn_group(Shard, size, up, down)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        await al.stop(self.shards)

    async def devices(self):
        return await al.call(self.shards, device_uuid)

    async def forward(self, x):
        results = self.shards.forward(x)  # x is stored once, for all ranks
        return (await results)[0]  # a rank that dies fails this at once


async def main(size):
    up, down = torch.randn(WIDTH, HIDDEN) / WIDTH**0.5, torch.randn(HIDDEN, WIDTH) / HIDDEN**0.5
    x = torch.randn(32, WIDTH)
    async with al.start():
        enough = sum(host.free_gpus for host in (await al.cluster()).hosts) >= size
        worker = {"gpus": 1} if enough else {"cpus": 0.5 / size}
        group = await al.placement_group([{"cpus": 0.5}] + [worker] * size)
        engine = await al.options(placement=group[0]).spawn(Engine, up, down)
        for bundle, uuid in zip(group[1:], await engine.devices(), strict=True):
            print(f"bundle {bundle.index} on {bundle.host}: {uuid or 'CPU'}")
            if [gpu.uuid for gpu in bundle.gpus] != ([uuid] if uuid else []):
                sys.exit("That is not the bundle's GPU.")
        y = await engine.forward(x)
        await al.stop(engine)
    error = (y - gelu(x @ up) @ down).abs().max().item()
    print(f"{size} shards with {'NCCL' if enough else 'gloo'}: the largest error is {error:.1e}")
    if not error < 1e-3:
        sys.exit("The sharded result differs from the unsharded one.")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=2, choices=range(1, 9), help="how many shards")
asyncio.run(main(**vars(parser.parse_args())))
