"""Turns run.py's results into JSON, two tables and a chart."""

import importlib.metadata
import importlib.util
import json
import math
import os
import platform
import statistics

from rows import BLOCKING, ROWS

PEERS = {"ray": "Ray", "monarch": "Monarch", "xoscar": "xoscar"}
BASELINES = {"pipes": "Pipes", "floor": "Floor"}
COLOURS = {"ray": "#0072b2", "monarch": "#e69f00", "xoscar": "#009e73"}
PACKAGES = ("actorlite", "torch", "ray", "torchmonarch", "xoscar", "nixl")


def summarize(samples):
    warm = sorted(samples["warm"])
    p99 = warm[math.ceil(len(warm) * 0.99) - 1] if len(warm) > 1 else None
    return {"median": statistics.median(warm), "p99": p99, "cold": samples["cold"], "n": len(warm)}


def measured(found):
    return {system: rounds for system, rounds in found.items() if not isinstance(rounds, str)}


def medians_by_round(results):
    return {
        name: {system: [r["median"] for r in rounds] for system, rounds in measured(found).items()}
        for name, found in results.items()
    }


def middle(rounds, key="median"):
    return None if rounds[0][key] is None else statistics.median(each[key] for each in rounds)


def best(found, peer):
    """The figure and the name of a peer's best variant, or with "best" that of any peer."""
    names = PEERS if peer == "best" else [peer]
    fits = [(middle(r), s) for s, r in measured(found).items() if s.partition(":")[0] in names]
    return min(fits, default=None)


def verdicts(row, found):
    ours = max(middle(found[system]) for system in ("actorlite", BLOCKING) if system in found)
    for peer, mark in row.marks.items():
        if theirs := best(found, peer):
            ratio, whom = theirs[0] / ours, PEERS.get(peer, "the best")
            yield f"{ratio:.1f}x {whom} ({mark:g}x, {'met' if ratio >= mark else 'MISSED'})"
    if row.within and (theirs := best(found, row.within[0])):
        ratio, (peer, mark) = ours / theirs[0], row.within
        verdict = "met" if ratio <= mark else "MISSED"
        yield f"{ratio:.2f}x the time of {BASELINES[peer]} ({mark:g}x at most, {verdict})"
    if row.at_most:
        yield f"{row.show(row.at_most)}, {'met' if ours <= row.at_most else 'MISSED'}"
    if not row.marks and (theirs := best(found, "best")):
        yield f"{theirs[0] / ours:.1f}x the best"


def table(head, lines):
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (head, ["---"] * len(head), *lines))


def tables(results):
    overview, details = [], []
    for name, found in results.items():
        row = ROWS[name]
        cells = [row.show(middle(found["actorlite"]))]  # with its defaults, whatever else has run
        cells.append(row.show(middle(found[BLOCKING])) if BLOCKING in found else "")
        for system in (*PEERS, *BASELINES):
            figure, variant = best(found, system) or (None, "")
            cells.append(
                f"{row.show(figure)} {variant.partition(':')[2]}".strip() if figure else ""
            )
        overview.append([row.title, *cells, "; ".join(verdicts(row, found))])
        for system, rounds in found.items():
            if isinstance(rounds, str):
                details.append([row.title, system, f"not run: {rounds}", "", "", ""])
            else:
                figures = [middle(rounds, key) for key in ("median", "p99", "cold")]
                shown = [row.show(figure) if figure else "" for figure in figures]
                details.append([row.title, system, *shown, f"{middle(rounds, 'n'):,.0f}"])
    systems = ["actorlite", "by result()", *PEERS.values(), *BASELINES.values()]
    return (
        table(["Work", *systems, "Against (mark)"], overview),
        table(["Work", "System", "Median", "p99", "Cold", "Samples a run"], details),
    )


def chart(results, path):
    from matplotlib import figure, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "actorlite", "font.size": 9})
    drawing = figure.Figure(figsize=(8, 1.2 + 0.5 * len(results)), layout="constrained")
    axes = drawing.subplots()
    for lane, (peer, title) in enumerate(PEERS.items()):
        ratios = {
            place + (lane - 1) * 0.28: theirs[0] / middle(found["actorlite"])
            for place, found in enumerate(results.values())
            if (theirs := best(found, peer))
        }
        widths = [ratio - 1 for ratio in ratios.values()]
        bars = axes.barh(list(ratios), widths, 0.26, left=1, color=COLOURS[peer], label=title)
        axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios.values()], padding=2, size=8)
    axes.set_yticks(range(len(results)), [ROWS[name].title for name in results])
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("How many times better actorlite is than each peer at its best")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(0.12, 0.02)
    axes.invert_yaxis()
    drawing.legend(loc="outside upper center", ncols=3, frameon=False)
    drawing.savefig(path, metadata={"Date": None})


def setting():
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    versions = {name: installed[name] for name in PACKAGES if name in installed}
    return {"cores": len(os.sched_getaffinity(0)), "python": platform.python_version(), **versions}


def write(results, folder):
    folder.mkdir(parents=True, exist_ok=True)
    whole = {"setting": setting(), "results": results}
    (folder / "results.json").write_text(json.dumps(whole, indent=2) + "\n")
    overview, details = tables(results)
    (folder / "results.md").write_text(f"{overview}\n{details}")
    print(f"\n{details}\n{overview}")
    if importlib.util.find_spec("matplotlib") is None:
        print("Skipping the chart: matplotlib is not installed (the bench extra has it).")
    elif any(best(found, "best") for found in results.values()):
        chart(results, folder / "chart.svg")
    print(f"The results are in {folder}.")
