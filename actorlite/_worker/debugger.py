"""Holds a thread at `breakpoint()`, and relays its prompt to `actorlite debug` over a link.

The command sends one `Debug` at a time, with a line of input. It is answered when the debugger next
wants one, or has let the thread go. The rules:

1. One thread has the *turn*, from its breakpoint until it continues. Others wait, unless the first
   has stepped over something slow, which may be waiting for them.
2. One client is attached. If it leaves, the thread stays where it is for the next.
3. Once the actor is told to stop, every thread continues and no breakpoint holds.
"""

import os
import queue
import shlex
import sys
import threading
import time
from types import FrameType
from typing import Any

from actorlite._core.future import this_thread
from actorlite._core.imports import when_imported
from actorlite._core.text import clean_text, printable
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import BestEffortRequest, Link
from actorlite._rpc.messages import Debug, DebugOutput, Print
from actorlite._rpc.peers import endpoint_of

_SLOW_STEP = 5.0  # seconds
_MOST_OUTPUT = 1 << 20  # characters, from one command


class Debugger:
    """Acts as pdb's input and output, for the thread that has the turn. `_turns` guards that."""

    def __init__(self, links: LinkTable, name: str) -> None:
        self.where = ""  # the file and line at which a thread is waiting
        self._links = links
        self._name = printable(name)
        self._pid = os.getpid()
        self._turns = threading.Condition()
        self._thread: int | None = None  # that has the turn
        self._stepped = 0.0  # when it last left the prompt
        self._is_released = False
        self._client: Link | None = None
        self._requests = queue.SimpleQueue[tuple[Link, Debug] | None]()
        self._unanswered: tuple[Link, Debug] | None = None
        self._output: list[str] = []
        self._greeting = ""  # the output up to this stop's first prompt, for a later client
        links.handlers[Debug] = self._on_debug
        sys.breakpointhook = self._on_breakpoint
        when_imported("pdb", lambda pdb: setattr(pdb, "set_trace", self._set_trace))

    def release(self) -> None:
        self._is_released = True
        self._requests.put(None)

    def _on_breakpoint(self, *args: Any, header: str | None = None, **kwargs: Any) -> Any:
        chosen = os.environ.get("PYTHONBREAKPOINT", "").strip()
        if chosen not in ("", "pdb.set_trace"):
            kwargs |= {} if header is None else {"header": header}
            return None if chosen == "0" else sys.__breakpointhook__(*args, **kwargs)
        self._trace(sys._getframe(1), header)
        return None

    def _set_trace(self, *, header: str | None = None) -> None:
        self._trace(sys._getframe(1), header)

    def _trace(self, frame: FrameType, header: str | None) -> None:
        if os.getpid() != self._pid or not this_thread.may_block:
            print("breakpoint() is skipped in a forked child or a finalizer.", file=sys.stderr)
        elif not self._is_released:
            from actorlite._worker.remote_pdb import RemotePdb  # pdb is slow to import

            RemotePdb(self, header).set_trace(frame)

    def _on_debug(self, link: Link, debug: Debug) -> None:
        if self._client is not None and self._client is not link and not self._client.closing:
            link.refuse(debug.id, LookupError(f"Another debugger is attached to {self._name}."))
        elif not self.where:
            link.send(DebugOutput(debug.id, "", is_over=True))
        else:
            self._client = link
            self._requests.put((link, debug))

    # On the thread that is being debugged

    def stop_at(self, where: str) -> None:
        """Wait for the turn, and say how to attach if nobody is."""
        me = threading.get_ident()
        with self._turns:
            while self._thread not in (None, me):
                if not self.where and time.monotonic() > self._stepped + _SLOW_STEP:
                    break
                self._turns.wait(_SLOW_STEP)
            self._thread, self.where, self._greeting = me, clean_text(where), ""
        if not self._is_released and (self._unanswered is None or self._unanswered[0].closing):
            links, address = self._links, shlex.quote(endpoint_of(self._links.driver))
            text = (  # to the driver itself, as the actor's own output may go nowhere
                f"({self._name} pid={self._pid}) Waiting at a breakpoint, {printable(self.where)}. "
                f"Attach with: actorlite debug {self._pid} --address {address}\n"
            )
            links.to(links.driver).ask(Print(links.next_id(), "stderr", text), BestEffortRequest())

    def go_on(self, keeps_turn: bool, will_stop: bool) -> None:
        """Note that the thread has left the prompt. The client waits on if it `will_stop` again."""
        with self._turns:
            if self._thread == threading.get_ident():
                self.where, self._stepped = "", time.monotonic()
                if not will_stop:
                    self._answer(is_over=True)
                    self._client = None
                if not keeps_turn:
                    self._thread = None
                    self._turns.notify()

    def write(self, text: str) -> int:
        self._output.append(text)
        return len(text)

    def flush(self) -> None:
        pass

    def readline(self) -> str:
        self._greeting = self._greeting or "".join(self._output)
        while not self._is_released:
            self._answer(is_over=False)
            if (request := self._requests.get()) is not None:
                self._unanswered, line = request, request[1].line
                if line is not None:
                    return f"{line}\n"
                self._output = self._output or [self._greeting]
        self.write("\nThe actor has been told to stop.\n")
        return "continue\n"

    def _answer(self, is_over: bool) -> None:
        if self._unanswered is not None or is_over:
            text, self._output = "".join(self._output), []
            if len(text) > _MOST_OUTPUT:
                text = f"{text[: _MOST_OUTPUT // 2]} [...] {text[-_MOST_OUTPUT // 2 :]}"
            if (request := self._unanswered) is not None:
                self._unanswered = None
                text = text.encode(errors="backslashreplace").decode()
                request[0].send(DebugOutput(request[1].id, text, is_over))
