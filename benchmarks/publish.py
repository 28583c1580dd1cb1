"""Runs benchmarks, and writes the tables that they print into docs/performance.md and the README.

In the page, `<!-- name: command -->` and `<!-- end -->` enclose each benchmark's tables. With no
name, it runs all that suit this machine but the chaos runs. Their output is kept in build/bench.
"""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

from harness import has_gpu
from report import PEERS, table

ROOT = Path(__file__).resolve().parents[1]
PAGE, README, LOGS = ROOT / "docs/performance.md", ROOT / "README.md", ROOT / "build/bench"
HEADLINES = (  # the rows that the README repeats
    "a step of four actors",
    "64 MiB tensor",
    "64 MiB array, put for four actors",
    "a whole job's steps",
    "resharding 324 MiB, fp32 to bf16",
    "script start to first reply",
    "1 GiB GPU tensor",
    "a whole job's steps, on the GPU",
)


def tables_in(text):
    """Return each Markdown table as its lines of cells, without the rule under its head."""
    tables = [[]]
    for line in re.findall(r"^\|(.*)\|$", text, re.MULTILINE):
        cells = [cell.strip() for cell in line.split("|")]
        if set(cells) == {"---"}:
            tables.append([tables[-1].pop()])
        else:
            tables[-1].append(cells)
    return tables[1:]


def replace_block(path, name, text):
    block = rf"(<!-- {re.escape(name)}(: .*)? -->\n)(?s:.*?)(<!-- end -->)"
    path.write_text(re.sub(block, lambda it: f"{it[1]}\n{text}\n{it[3]}", path.read_text()))


def run(command, log):
    script, *arguments = command.split()
    command = [sys.executable, "-u", f"benchmarks/{script}", *arguments]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        output = ""
        for line in process.stdout:
            print(line, end="", flush=True)
            output += line
    if process.returncode:
        sys.exit(f"{script} has failed, so its tables stay as they were.")
    log.write_text(output)


def write_headlines():
    rows = {
        cells[0]: dict(zip(head, cells, strict=True))
        for head, *lines in tables_in(PAGE.read_text())
        if "actorlite" in head
        for cells in lines
    }
    columns = ["actorlite", *PEERS.values()]
    lines = [[title, *(rows[title].get(each, "") for each in columns)] for title in HEADLINES]
    replace_block(README, "headlines", table(["Work", *columns], lines))


def main():
    commands = dict(re.findall(r"<!-- ([\w-]+): (.*) -->", PAGE.read_text()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(commands)}")
    parser.add_argument("--no-run", action="store_true", help="use the output that was kept")
    options, gpu = parser.parse_args(), has_gpu()
    if unknown := set(options.names) - set(commands):
        parser.error(f"no benchmark {min(unknown)!r}; there is {', '.join(commands)}")
    suitable = [name for name in commands if name.startswith("gpu") == gpu and "chaos" not in name]
    LOGS.mkdir(parents=True, exist_ok=True)
    for name in options.names or suitable:
        log = LOGS / f"{name}.log"
        if not options.no_run:
            run(commands[name], log)
        if not (found := log.exists() and tables_in(log.read_text())):
            print(f"Skipping {name}: {log} has no table.")
            continue
        replace_block(PAGE, name, "\n".join(table(head, lines) for head, *lines in found))
        if (chart := LOGS / name / "chart.svg").exists() and not name.startswith("gpu"):
            shutil.copy(chart, PAGE.with_suffix(".svg"))
    write_headlines()


if __name__ == "__main__":
    main()
