"""Times tiny tasks beside Ray's and the standard process pool's, and many of them in flight.

Each measurement is a fresh process, in a network namespace that has loopback only. The systems take
turns within each round.
"""

import argparse
import concurrent.futures
import contextlib
import json
import os
import statistics
import time

import psutil

import actorlite as al
from harness import isolate, measure, why_not
from measure import check

SYSTEMS = ("actorlite", "al.Executor", "ProcessPoolExecutor", "ray")
WARM_UP_SECONDS = 2  # in which each system starts its workers


def square(number):
    return number * number


@contextlib.contextmanager
def running(system):
    """Gives a function that squares that many numbers, each in a task of its own."""
    if system == "actorlite":
        with al.start():
            yield lambda count: al.gather([al.submit(square, n) for n in range(count)]).result()
    elif system == "ray":
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        import ray

        remote = ray.remote(square)
        with ray.init(include_dashboard=False, logging_level="ERROR", _node_ip_address="127.0.0.1"):
            yield lambda count: ray.get([remote.remote(n) for n in range(count)])
    else:
        kind = al.Executor if system == "al.Executor" else concurrent.futures.ProcessPoolExecutor
        with kind(len(os.sched_getaffinity(0))) as executor:
            yield lambda count: list(executor.map(square, range(count)))


def peak_memory():
    """The most that this process and each of its descendants have had resident, added up."""
    me, total = psutil.Process(), 0
    for process in (me, *me.children(recursive=True)):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/{process.pid}/status") as lines:
            total += sum(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))
    return total


def run(system, count, repeats):
    with running(system) as squares:
        deadline = time.monotonic() + WARM_UP_SECONDS
        while time.monotonic() < deadline:
            squares(100)
        before, times = peak_memory(), []
        for _ in range(repeats):
            began = time.perf_counter()
            found = squares(count)
            times.append(time.perf_counter() - began)
            check(found, [n * n for n in range(count)])
        return statistics.median(times), peak_memory() - before


def medians(cases, rounds):
    found = {case: [] for case in cases}
    for _ in range(rounds):
        for case, samples in found.items():
            samples.append(measure("tasks.py", "--measure", *map(str, case)))
    return {case: [*map(statistics.median, zip(*s, strict=True))] for case, s in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="fresh runs of each (default 3)")
    parser.add_argument("--no-peers", action="store_true", help="leave Ray out")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        system, count, repeats = options.measure
        print("samples", json.dumps(run(system, int(count), int(repeats))))
        return
    isolated = isolate()
    systems = [s for s in SYSTEMS if s != "ray" or not (options.no_peers or why_not(s, isolated))]
    found = medians([(system, 1000, 11) for system in systems], options.rounds)
    ours = next(iter(found.values()))[0]
    print("| 1,000 tiny tasks | Time | Over actorlite's |\n|---|---|---|")
    for (system, *_), (seconds, _) in found.items():
        print(f"| {system} | {seconds * 1e3:,.1f} ms | {seconds / ours:.3g} |", flush=True)
    print("\n| Tasks in flight | Time | More memory at the peak |\n|---|---|---|")
    cases = [("actorlite", count, 1) for count in (10_000, 100_000)]
    for (_, count, _), (seconds, nbytes) in medians(cases, options.rounds).items():
        print(f"| {count:,} | {seconds:.3f} s | {nbytes / 2**20:.1f} MiB |")


if __name__ == "__main__":
    main()
