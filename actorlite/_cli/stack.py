"""Implements `actorlite stack`, which prints where an actor's threads and tasks are."""

import argparse
from typing import Any

from actorlite._api import checks
from actorlite._calls.process import current
from actorlite._cli import attaching
from actorlite._core.text import printable
from actorlite._rpc.messages import AskStack
from actorlite._worker import stacks


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "stack",
        help="print where an actor's threads and tasks are",
        description="Print an actor's calls, and the stack of each of its threads and asyncio "
        "tasks.",
    )
    parser.add_argument(
        "actor",
        metavar="ACTOR",
        help="its name, class or pid, or 'driver'; a group's name or a class gives all of them",
    )
    parser.add_argument(
        "--force",
        action="store_true",
        help="if it does not answer, as when it holds its GIL, get its main thread's stack by a "
        "signal; only on its host, and at a small risk of crashing it",
    )
    attaching.add_options(parser)
    parser.set_defaults(command=_stack)


def _stack(options: argparse.Namespace) -> int:
    wanted = checks.label("ACTOR", options.actor) or ""
    with attaching.attached(options) as timeout:
        links = current().links
        chosen = attaching.matching(attaching.snapshot(0, timeout).processes, wanted)
        peers = [each.peer for each in chosen if each.load is not None]
        asking = links.io.run(links.ask_all, peers, AskStack, timeout)
        asking.block()
        answers, missed = asking.result(), []
        for each in chosen:
            who = printable(f"{each.name} (pid {each.pid} on {each.host})")
            if each.peer in answers:
                _print(who, answers[each.peer].text)
            elif not each.peer:
                missed.append(f"{printable(each.name)} has no process: it is {each.state}.")
            elif not options.force:
                missed.append(f"{who} does not answer. If it is holding its GIL, add --force.")
            elif dumped := stacks.dump_main_thread(each.peer):
                _print(f"{who}, which does not answer: its main thread", dumped)
            elif dumped is None:
                missed.append(f"{who} does not answer, and --force is for an actor on this host.")
            else:
                missed.append(
                    f"{who} does not answer even a signal. It is stopped, or in the kernel."
                )
    if missed:
        raise TimeoutError(" ".join(missed))
    return 0


def _print(who: str, text: str) -> None:
    print(f"== {who}", *map(printable, text.rstrip().split("\n")), "", sep="\n")
