"""Times one read by each route, beside the bare copy that it stands for.

The tensor is published with copy=False and read with into=, from the reader's call of al.get()
until the bytes have landed. Each figure is a warm median, and each result is checked.
"""

import asyncio
import statistics
import time

import torch

import actorlite as al

GIB, MIB = 1 << 30, 1 << 20
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def pattern(nbytes, device):
    return torch.arange(nbytes // 8, device=device)


def median_time(work, device, before=lambda: None):
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    samples = []
    for _ in range(25):
        before()
        synchronize()
        began = time.perf_counter()
        work()
        synchronize()
        samples.append(time.perf_counter() - began)
    return statistics.median(samples[5:])


def time_read(ref, nbytes, device, route):
    target = torch.empty(nbytes // 8, dtype=torch.int64, device=device)
    seconds = median_time(
        lambda: al.get(ref, into=target, transport=route).result(), device, target[::4096].zero_
    )
    if not torch.equal(target, pattern(nbytes, device)):
        raise SystemExit(f"wrong result by {route}")
    return seconds


class Side:
    def publish(self, nbytes):
        return al.put(pattern(nbytes, al.context().device), copy=False)

    def read(self, ref, nbytes, route):
        return time_read(ref, nbytes, al.context().device.partition(":")[0], route)

    def copy(self, nbytes, device):
        source = pattern(nbytes, al.context().device)
        pinned = source.is_cuda and device == "cpu"
        target = torch.empty(source.shape, dtype=source.dtype, device=device, pin_memory=pinned)
        return median_time(lambda: target.copy_(source), source.device.type)


def row(title, route, seconds, floor):
    cells = title, f"`{route}`", f"{seconds * 1e3:.2f} ms", f"{floor * 1e3:.2f} ms"
    print("|", " | ".join([*cells, f"{seconds / floor:.1f}x"]), "|", flush=True)


async def between_actors(title, nbytes, routes, producer, reader, device):
    ref = al.by_ref(await producer.publish(nbytes))
    floor = await reader.copy(nbytes, device)
    for route in routes:
        row(title, route, await reader.read(ref, nbytes, route), floor)


async def on_the_host():
    sides = await asyncio.gather(al.spawn(Side), al.spawn(Side))
    await between_actors("256 MiB, host to host", 256 * MIB, ["shm", "nixl", "tcp"], *sides, "cpu")


async def on_the_gpu():
    third, routes = al.options(gpus=1 / 3), ["cuda_ipc", "nixl"]
    producer, reader, expanding = await asyncio.gather(
        third.spawn(Side), third.spawn(Side), third.options(env=EXPANDABLE).spawn(Side)
    )
    await between_actors("1 GiB, GPU to GPU", GIB, routes, producer, reader, "cuda")
    await between_actors("1 GiB, from expandable segments", GIB, routes, expanding, reader, "cuda")
    await between_actors("1 GiB, to expandable segments", GIB, routes, producer, expanding, "cuda")
    seconds = time_read(await producer.publish(GIB), GIB, "cpu", None)
    row("1 GiB, GPU to the driver", "shm", seconds, await producer.copy(GIB, "cpu"))


async def main():
    print("| Read | Route | Time | Bare copy | Ratio |\n|---|---|---|---|---|")
    async with al.start():
        await (on_the_gpu() if torch.cuda.device_count() else on_the_host())


if __name__ == "__main__":
    asyncio.run(main())
