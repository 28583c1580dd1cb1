"""Times actorlite beside Ray and the floor, interleaved, and prints a table.

Each measurement is a fresh process, in a network namespace that has loopback only.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import NamedTuple

from harness import has_gpu, isolate, measure, why_not


class Row(NamedTuple):
    title: str
    workload: tuple[str, ...]
    peers: tuple[str, ...]  # the last one is the one that the mark is against
    mark: float | None = None  # how many times faster than that peer we mean to be


KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
HOST_PEERS = ("ray", "ray:nixl")
ROWS = {
    "round-trip": Row("small call, round trip", ("round_trip",), ("ray",), 5),
    "in-flight": Row("small call, 1,000 in flight", ("in_flight",), ("ray",), 15),
    "start-up": Row("script start to first reply", ("start_up",), ("ray",), 6),
    "streams": Row("1,000 streams, a third hanging up", ("streams",), ("ray",), 20),
    "one-stream": Row("one stream", ("one_stream",), ("ray",), 20),
    "64-actors": Row("64 actors, to their first replies", ("many_actors", "64"), ("ray",), 3),
    "host-4k": Row("4 KiB host tensor", ("tensor", f"{4 * KIB}", "cpu"), HOST_PEERS[::-1]),
    "host-64m": Row("64 MiB host tensor", ("tensor", f"{64 * MIB}", "cpu"), HOST_PEERS, 3),
    "gpu-4k": Row("4 KiB GPU tensor", ("tensor", f"{4 * KIB}", "cuda"), ("ray:cuda_ipc",), 3),
    "gpu-1g": Row("1 GiB GPU tensor", ("tensor", f"{GIB}", "cuda"), ("ray:cuda_ipc",), 3),
}


def show(name, seconds):
    if name in ("in-flight", "streams", "one-stream"):
        return f"{1 / seconds:,.0f}/s"
    return f"{seconds * 1e6:,.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"


def report(results):
    print("\n| Work | actorlite | Ray | Floor | Against Ray | Mark |\n|---|---|---|---|---|---|")
    for name, medians in results.items():
        row, ours = ROWS[name], medians["actorlite"]
        peers = [peer for peer in row.peers if peer in medians]
        theirs = ", ".join(f"{show(name, medians[p])} {p.partition(':')[2]}".strip() for p in peers)
        ratio = medians[row.peers[-1]] / ours if row.peers[-1] in medians else None
        mark = "" if row.mark is None else f"{row.mark:g}x"
        if mark and ratio is not None:
            mark += ", met" if ratio >= row.mark else ", MISSED"
        floor = show(name, medians["floor"]) if "floor" in medians else ""
        cells = row.title, show(name, ours), theirs, floor
        print("|", " | ".join([*cells, f"{ratio:.1f}x" if ratio else "", mark]), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--rounds", type=int, default=3, help="fresh runs of each (default 3)")
    parser.add_argument("--no-peers", action="store_true", help="only actorlite and the floor")
    parser.add_argument("--json", type=Path, help="also write each round's median, in seconds")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no row {min(unknown)!r}; there is {', '.join(ROWS)}")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    isolated = isolate()
    names = options.rows or list(ROWS)
    if any(name.startswith("gpu") for name in names) and not has_gpu():
        print("Skipping the GPU rows: there is no GPU.")
        names = [name for name in names if not name.startswith("gpu")]
    rounds = {}
    for name in names:
        systems = ["actorlite", *(() if options.no_peers else ROWS[name].peers)]
        systems += ["floor"] * ("stream" not in name)
        for system in list(systems):
            if reason := why_not(system, isolated):
                print(f"Skipping {system} for {name}: {reason}.")
                systems.remove(system)
        rounds[name] = {system: [] for system in systems}
        for _ in range(options.rounds):
            for system in systems:
                median = statistics.median(measure("measure.py", system, *ROWS[name].workload))
                rounds[name][system].append(median)
                print(f"{name:11} {system:13} {show(name, median)}", flush=True)
    report({n: {s: statistics.median(m) for s, m in each.items()} for n, each in rounds.items()})
    if options.json:
        options.json.write_text(json.dumps(rounds, indent=2) + "\n")


if __name__ == "__main__":
    main()
