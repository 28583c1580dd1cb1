"""Times a weight sync between two actors on one GPU, in place, from the driver's two calls until
both have returned. The first sync and a warm one are checked bit for bit.
"""

import argparse
import asyncio
import json
import os
import statistics
import threading
import time

import pynvml

from harness import has_gpu, isolate, measure, why_not
from weight_sides import Side

TITLES = {
    "llama": "Llama-3-8B shapes: 291 tensors, 16 GB",
    "many": "40,000 tensors, 8 GB",
    "expandable": "Llama-3-8B shapes, expandable segments",
    "two": "Llama-3-8B shapes, with the GPU under two identities",
    "small": "10,000 tensors of 64 KiB",
}
CASES = {  # that each system runs
    "actorlite": ["llama", "many", "expandable", "two", "small"],
    "actorlite:nixl": ["small"],
    "ray:cuda_ipc": ["llama", "expandable"],
    "ray:nixl": ["llama"],
}


async def with_peak_memory(work):
    """Its time, and the most that the GPU's memory in use rose."""
    pynvml.nvmlInit()
    devices = list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
    samples, done = [], threading.Event()

    def sample():
        samples.append(sum(pynvml.nvmlDeviceGetMemoryInfo(device).used for device in devices))

    def watch():
        while not done.wait(0.005):
            sample()

    sample()
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    seconds = await timed(work)
    done.set(), watcher.join(), sample()
    return seconds, max(samples) - samples[0]


async def timed(work):
    began = time.perf_counter()
    await work()
    return time.perf_counter() - began


async def series(call, trainer, reader, sync, seed, rounds):
    async def checked(seed, how):
        await call(trainer, "fill", seed)
        result = await how(sync)
        if not await call(reader, "holds", seed):
            raise SystemExit("wrong weights")
        return result

    cold, extra = await checked(seed, with_peak_memory)
    warm = [await timed(sync) for _ in range(rounds - 1)] + [await checked(seed + 1, timed)]
    return {"cold": cold, "warm": statistics.median(warm), "extra": extra}


async def run_actorlite(system, cases):
    import actorlite as al

    def call(actor, name, *args):
        return getattr(actor, name)(*args)

    async def case(name, pair):
        (trainer, reader), channel, version = pair, al.WeightChannel(), 0

        async def by_channel():
            nonlocal version
            version, _ = await asyncio.gather(
                trainer.publish(channel), reader.pull(channel, version)
            )

        async def by_hand():
            address = f"\0weights-{os.getpid()}-{name}"
            await asyncio.gather(trainer.send_by_hand(address), reader.receive_by_hand(address))

        await pair.allocate(name)
        found = {"plain copy": {"warm": await reader.plain_copy()}}
        found[system] = await series(call, *pair, by_channel, 1, rounds=15)
        await channel.close()
        await al.trim(trainer)
        if name not in ("two", "small"):
            found["by hand"] = await series(call, *pair, by_hand, 3, rounds=3)
        for side in (reader, trainer):
            await side.allocate("nothing")
        return found

    async with al.start(transports=system.split(":")[1:] or None):
        plain = al.options(gpus=0.125)
        expanding = plain.options(env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
        kinds = {name: name if name in ("expandable", "two") else "" for name in cases}
        spawns = {
            kind: (expanding if kind == "expandable" else plain).spawn_group(Side, 2)
            for kind in set(kinds.values())
        }
        pairs = {kind: await spawn for kind, spawn in spawns.items()}
        if "two" in pairs:
            await pairs["two"][1].take_another_identity()
        return {name: await case(name, pairs[kinds[name]]) for name in cases}


async def run_ray(name, cases):
    import systems

    system = systems.make(name)

    async def call(actor, method, *args):
        return await system.get(system.method(actor, method)(*args))

    async def case(trainer, reader):
        async def sync():
            await call(reader, "load", system.method(trainer, "tensors", returns_tensor=True)())

        for actor in (trainer, reader):
            await call(actor, "allocate", "llama")
        found = await series(call, trainer, reader, sync, 1, rounds=7)
        for actor in (reader, trainer):
            system.ray.kill(actor)
        return {name: found}

    async with system.running():
        pairs = {}
        for each in cases:
            env = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{each == 'expandable'}"}
            pairs[each] = [await system.spawn(Side, gpus=0.25, env=env) for _ in range(2)]
        return {each: await case(*pair) for each, pair in pairs.items()}


def report(results):
    print("| Weights | By | Cold | Warm | Against actorlite | Extra memory |\n" + "|---" * 6 + "|")
    for case, by_system in results.items():
        ours = by_system.get("actorlite", {}).get("warm")
        for system, found in by_system.items():
            cold = f"{found['cold'] * 1e3:,.0f} ms" if "cold" in found else ""
            extra = f"{found['extra'] / 2**20:,.0f} MiB" if "extra" in found else ""
            ratio = f"{found['warm'] / ours:.2f}x" if ours else ""
            cells = TITLES[case], system, cold, f"{found['warm'] * 1e3:,.1f} ms", ratio, extra
            print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--cases", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--measure", choices=CASES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if name := options.measure:
        cases = [case for case in CASES[name] if case in options.cases]
        work = (run_actorlite if name.startswith("actorlite") else run_ray)(name, cases)
        print("samples", json.dumps(asyncio.run(work)))
    elif not has_gpu():
        print("Skipping the weight sync: there is no GPU.")
    else:
        isolated, results = isolate(), {}
        try:
            for system in options.systems:
                if reason := why_not(system, isolated):
                    print(f"Skipping {system}: {reason}.")
                    continue
                arguments = "--measure", system, "--cases", *options.cases
                for case, found in measure("weights.py", *arguments).items():
                    results.setdefault(case, {}).update(found)
        finally:
            report(results)


if __name__ == "__main__":
    main()
