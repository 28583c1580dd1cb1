"""Adapts pdb to an actor: it talks to a `Debugger`, and steps over actorlite's own code."""

import bdb
import dis
import pdb
from types import FrameType
from typing import Any, Protocol

from actorlite._core.lock import holds_state_lock

_OURS = "actorlite.", "actorlite_transports."
_CALLERS = frozenset(
    f"actorlite._worker.{name}" for name in ("boot", "runner", "threaded_runner", "stream_sender")
)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _has_ended(frame: FrameType) -> bool:
    """Tell a frame's last return from its suspension at an `await` or a `yield`."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] not in ("YIELD_VALUE", "RESUME")


class Console(Protocol):
    def stop_at(self, where: str) -> None: ...

    def go_on(self, keeps_turn: bool, will_stop: bool) -> None: ...


class RemotePdb(pdb.Pdb):
    def __init__(self, console: Console, header: str | None) -> None:
        stream: Any = console
        super().__init__(stdin=stream, stdout=stream, nosigint=True)
        self._console = console
        self._header = header
        self._is_stepping = True

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        # The I/O thread relays the prompt, and could not while a stopped thread had the lock.
        if _module_of(frame).startswith(_OURS) or holds_state_lock():
            return None if event == "call" else self.trace_dispatch
        is_stepped = self.stop_here(frame) or frame is self.returnframe
        ends = event == "return" and self._is_stepping and is_stepped and _has_ended(frame)
        if ends:
            self.set_step()  # in a coroutine, pdb would wait to see its caller resume
        try:
            tracer = super().trace_dispatch(frame, event, arg)
        except bdb.BdbQuit:
            raise bdb.BdbQuit("The debugger was told to quit.") from None
        if ends and self._is_stepping and frame.f_back and _module_of(frame.f_back) in _CALLERS:
            self.set_continue()  # the method has returned
            self._go_on()
        return tracer

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        assert frame is not None
        self._console.stop_at(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        header, self._header, self._is_stepping = self._header, None, True
        try:
            if header is not None:
                self.message(header)
            super().interaction(frame, traceback)
        except BaseException:
            self.set_quit()
            raise
        finally:
            self._go_on()

    def set_continue(self) -> None:
        self._is_stepping = False
        super().set_continue()

    def _go_on(self) -> None:
        steps = self._is_stepping and not self.quitting
        self._console.go_on(steps, will_stop=steps or (bool(self.breaks) and not self.quitting))
