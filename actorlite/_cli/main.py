"""Parses the command line, and turns an ordinary mistake into one line and an exit code."""

import argparse
import contextlib
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from actorlite._cli import debug, doctor, hosts, stack, status
from actorlite._core.text import printable
from actorlite._errors import ActorliteError
from actorlite._rpc.messages import RELEASE

FAILED, MISUSED = 1, 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(MISUSED, f"{self.prog}: {message}. See {self.prog} --help.\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="actorlite",
        description="asyncio actors for GPU work.",
        epilog=f"Exit codes: 0 for success, {FAILED} for a failure, {MISUSED} for a wrong "
        "argument or setting, and 128 plus its number after a signal.",
    )
    parser.add_argument("--version", action="version", version=f"actorlite {RELEASE}")
    commands = parser.add_subparsers(
        title="commands", required=True, metavar="COMMAND", dest="chosen"
    )
    for module in (doctor, status, stack, debug):
        module.add_command(commands)
    hosts.add_commands(commands)
    ours, for_script = hosts.split_at_script(list(sys.argv[1:] if arguments is None else arguments))
    options, unknown = parser.parse_known_args(ours)
    if unknown:  # argparse would point to the help that lists only the commands
        words = printable(" ".join(unknown))
        commands.choices[options.chosen].error(f"unrecognized arguments: {words}")
    options.args = for_script
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # any name, on any terminal
    logging.basicConfig(format="actorlite: %(message)s", level=logging.INFO)
    try:
        code: int = options.command(options)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except (ValueError, LookupError, OSError, ActorliteError) as error:
        with contextlib.suppress(OSError):
            print(f"actorlite: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return MISUSED if isinstance(error, ValueError) else FAILED
    return code
