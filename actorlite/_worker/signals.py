"""Handles SIGTERM in an actor, and keeps its signals apart from those of its forked children.

Launchers send SIGTERM to every process of a job at once. So an actor only reports it to the driver,
which knows whether the script has a handler and will want to go on using its actors.
"""

import asyncio
import contextlib
import os
import signal
import threading
from collections.abc import Iterable

from actorlite._cluster.termination import Repeats
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import BestEffortRequest
from actorlite._rpc.messages import Terminated


class SignalHandler:
    """Is made on the main thread, before the user's code can register any hook of its own."""

    def __init__(self, links: LinkTable, loop: asyncio.AbstractEventLoop) -> None:
        self._links = links
        self._loop = loop
        self._repeats = Repeats()
        self._masks: dict[int, Iterable[int]] = {}  # of the threads that are forking
        signal.signal(signal.SIGTERM, self._on_sigterm)
        os.register_at_fork(
            before=self._block, after_in_parent=self._unblock, after_in_child=self._in_child
        )

    def _on_sigterm(self, *_: object) -> None:
        self._links.io.call(self._report, self._repeats.note())

    def _report(self, again: bool) -> None:
        links = self._links
        links.to(links.driver).ask(Terminated(links.next_id(), again), BestEffortRequest())

    def _actors_own(self) -> list[int]:
        """Return the signals that we or the actor's loop handle, and that a child could not."""
        owners = {n: getattr(signal.getsignal(n), "__self__", None) for n in signal.Signals}
        return [number for number, owner in owners.items() if owner is self or owner is self._loop]

    def _block(self) -> None:
        """Hold back a signal that is sent to the child before `_in_child` has run."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._actors_own())
        self._masks[threading.get_ident()] = mask

    def _unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._masks.pop(threading.get_ident()))

    def _in_child(self) -> None:
        """Stop writing the child's signals to the loop's socket, which the parent reads."""
        with contextlib.suppress(ValueError):
            signal.set_wakeup_fd(-1)
            for number in self._actors_own():
                is_sigint = number == signal.SIGINT
                signal.signal(number, signal.default_int_handler if is_sigint else signal.SIG_DFL)
        self._unblock()
