"""Times actorlite beside its peers and the floor, and writes JSON, tables and a chart.

Each measurement is a fresh process, in a network namespace that has loopback only. The systems take
turns within each round.
"""

import argparse
import json
from pathlib import Path

import report
from harness import Failed, has_gpu, isolate, measure, why_not
from rows import ROWS


def run(name, systems, rounds, timeout):
    """By system: a summary of each round, or why there is none."""
    row, found = ROWS[name], {system: [] for system in systems}
    for _ in range(rounds):
        for system in systems:
            if isinstance(found[system], str):
                continue
            try:
                samples = measure("measure.py", system, *row.workload, timeout=timeout)
            except Failed as failure:
                if system.startswith(("actorlite", "floor")):
                    raise
                print(failure)
                found[system] = "it failed"
            else:
                found[system].append(summary := report.summarize(samples))
                print(f"{name:13} {system:16} {row.show(summary['median'])}", flush=True)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--rounds", type=int, default=3, help="fresh runs of each (default 3)")
    parser.add_argument("--timeout", type=float, default=300, help="for each run (300 seconds)")
    parser.add_argument("--no-peers", action="store_true", help="only actorlite and the floor")
    parser.add_argument("--json", type=Path, help="also write each round's median, in seconds")
    parser.add_argument(
        "--out", type=Path, default=Path("build/bench"), help="for the results (build/bench)"
    )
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
    results = {}
    for name in names:
        row = ROWS[name]
        peers = [each for each in row.peers if each.startswith("actorlite") or not options.no_peers]
        systems = ["actorlite", *peers, *row.floors]
        skipped = {system: reason for system in systems if (reason := why_not(system, isolated))}
        for system, reason in skipped.items():
            print(f"Skipping {system} for {name}: {reason}.")
        systems = [system for system in systems if system not in skipped]
        results[name] = run(name, systems, options.rounds, options.timeout) | skipped
    report.write(results, options.out)
    if options.json:
        options.json.write_text(json.dumps(report.medians_by_round(results), indent=2) + "\n")


if __name__ == "__main__":
    main()
