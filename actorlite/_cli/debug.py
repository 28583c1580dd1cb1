"""Implements `actorlite debug`, which gives the prompt of an actor that waits at a breakpoint."""

import argparse
import contextlib
import sys
import time
from typing import Any

from actorlite._api import checks
from actorlite._calls.process import current
from actorlite._cli import attaching
from actorlite._core.text import clean_text, printable
from actorlite._errors import ActorliteError
from actorlite._rpc.messages import Debug, DebugOutput
from actorlite._rpc.records import ProcessRecord

_NEXT_STOP = 0.3  # seconds for a thread that has continued to reach a breakpoint close by


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "debug",
        help="attach pdb to an actor that waits at breakpoint()",
        description="Give the pdb prompt of an actor that waits at breakpoint(), and then of each "
        "other that does. Ctrl-D or Ctrl-C leaves it waiting.",
    )
    parser.add_argument(
        "actor", metavar="ACTOR", nargs="?", help="its name, class or pid; by default any"
    )
    attaching.add_options(parser)
    parser.set_defaults(command=_debug)


def _debug(options: argparse.Namespace) -> int:
    wanted = checks.label("ACTOR", options.actor)
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - it gives input() its editing and history
    with attaching.attached(options) as timeout:
        if not (paused := _paused(wanted, timeout)):
            who = f"{wanted!r} is not" if wanted else "No actor is"
            raise LookupError(f"{who} waiting at a breakpoint. Call breakpoint() in its code.")
        while paused and _converse(paused[0], len(paused) - 1):
            last = paused[0].peer
            time.sleep(_NEXT_STOP)
            try:
                paused = _paused(wanted, timeout)
            except (ActorliteError, LookupError, RuntimeError):  # it has run to its end
                break
            paused.sort(key=lambda each: each.peer == last)  # or one in a loop would hide the rest
    return 0


def _paused(wanted: str | None, timeout: float) -> list[ProcessRecord]:
    processes = attaching.snapshot(0, timeout).processes
    processes = attaching.matching(processes, wanted) if wanted else processes
    return [each for each in processes if each.load and each.load.breakpoint]


def _converse(process: ProcessRecord, others: int) -> bool:
    """Relay one prompt. Returns True once its thread has gone on, or False at the end of input."""
    who = printable(f"{process.name} (pid {process.pid} on {process.host})")
    print(f"== {who}" + f", with {others} more waiting" * bool(others))
    links, line = current().links, None
    while True:
        request = links.to(process.peer).ask(Debug(links.next_id(), line))
        request.block()
        output: DebugOutput = request.result()
        text, _, prompt = output.text.rpartition("\n")
        print(text + "\n" * bool(text), end=prompt if output.is_over else "", flush=True)
        if output.is_over:
            return True
        try:
            line = clean_text(input(prompt))
        except (EOFError, KeyboardInterrupt):
            print(f"\n{who} is still waiting at its breakpoint.", file=sys.stderr)
            return False
