"""Turns run.py's results into JSON, tables and a chart."""

import importlib.metadata
import importlib.util
import json
import math
import os
import platform
import statistics

from rows import BLOCKING, EMPTY, ROWS, TABLES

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


def table(head, lines):
    """Return a Markdown table, without the columns that are empty."""
    used = [n for n in range(len(head)) if any(cells[n] for cells in lines)]
    rows = (" | ".join(cells[n] for n in used) for cells in (head, ["---"] * len(head), *lines))
    return "".join(f"| {row} |\n" for row in rows)


def comparison(row, found):
    """Yield a row's lines: ours with its defaults, and each peer at its best."""
    others = []
    for system in (*PEERS, *BASELINES):
        figure, variant = best(found, system) or (None, "")
        variant = variant.partition(":")[2] if system in PEERS else ""
        others.append(row.show(figure) + f" ({variant})" * bool(variant) if figure else "")
    ours = [middle(found[system]) for system in ("actorlite", BLOCKING) if system in found]
    lines = [(row.title, ours, others)]
    if EMPTY in found:
        lines.append(("the same, with `al.empty`", [middle(found[EMPTY])], [""] * len(others)))
    for title, figures, cells in lines:
        lead = f"{theirs[0] / max(figures):.1f}x" if (theirs := best(found, "best")) else ""
        yield [title, *[*map(row.show, figures), ""][:2], *cells, lead]


def tails(row, found):
    """Return a row's p99 and its first step, for us and for the peer that is best in it."""
    peer = (best(found, "best") or (None, ""))[1]
    cells = [
        row.show(figure) if system and (figure := middle(found[system], key)) else ""
        for key in ("p99", "cold")
        for system in ("actorlite", peer)
    ]
    return [row.title, peer, *cells]


def tables(results):
    systems = ["actorlite", "by `result()`", *PEERS.values(), *BASELINES.values()]
    for title, rows in TABLES.items():
        lines = [line for n in rows if n in results for line in comparison(rows[n], results[n])]
        if lines:
            yield table([title, *systems, "Our lead"], lines)
    lines = [tails(ROWS[name], found) for name, found in results.items()]
    head = ["Tails and first steps", "Best peer", "Our p99", "Its p99", "Our first", "Its first"]
    if lines := [cells for cells in lines if any(cells[2:])]:
        yield table(head, lines)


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
    (folder / "results.md").write_text(text := "\n".join(tables(results)))
    print(f"\n{text}")
    for name, found in results.items():
        if marks := "; ".join(verdicts(ROWS[name], found)):
            print(f"{name}: {marks}")
    if importlib.util.find_spec("matplotlib") is None:
        print("Skipping the chart: matplotlib is not installed (the bench extra has it).")
    elif any(best(found, "best") for found in results.values()):
        chart(results, folder / "chart.svg")
    print(f"The results are in {folder}.")
