"""Models an actor's life as a state machine, with events in, decisions out and no I/O.

    LAUNCHING -> STARTING -> READY -> REAPING -> GONE
        ^            |                 ^   |
        |            +-----------------+   v
        +------------------------------ WAITING

LAUNCHING and WAITING also lead to GONE, when no process can be had. The machine obeys these rules:

1. An actor has at most one process. The next is launched only after the last has been reaped.
2. It is restarted only if it has been ready once, has restarts left, and nobody has stopped it.
3. It can be stopped in any phase, and is never restarted after that. The first reason stands.
4. The pause before a restart doubles while crashes come quickly, and is 0 after a long life.
"""

import enum

from actorlite._cluster import exit_report
from actorlite._rpc.messages import Cause

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 10.0


class Phase(enum.Enum):
    LAUNCHING = enum.auto()  # its host has been asked for a process
    STARTING = enum.auto()  # only a named or restartable actor reports the end of its __init__
    READY = enum.auto()
    REAPING = enum.auto()  # its process has exited, and what that had started is being ended
    WAITING = enum.auto()  # for the pause to pass, and for a new host if its own has been lost
    GONE = enum.auto()


_NEXT = {
    Phase.LAUNCHING: {Phase.STARTING, Phase.GONE},
    Phase.STARTING: {Phase.READY, Phase.REAPING},
    Phase.READY: {Phase.REAPING},
    Phase.REAPING: {Phase.WAITING, Phase.GONE},
    Phase.WAITING: {Phase.LAUNCHING, Phase.GONE},
}


class ActorState:
    """Takes the events of one actor's life, and returns what is to be done about each."""

    def __init__(self, name: str, max_restarts: float) -> None:
        self.phase = Phase.LAUNCHING
        self.restarts = 0
        self.stop_reason: str | None = None
        self.cause = Cause(f"{name} never started")  # why its last process, or the actor, ended
        self._name = name
        self._max_restarts = max_restarts
        self._was_ready = False
        self._fault: Cause | None = None  # why the present process is being killed
        self._again = False  # its last exit was reported as one that a restart follows
        self._pause = 0.0

    @property
    def has_process(self) -> bool:
        return self.phase in (Phase.STARTING, Phase.READY)

    @property
    def is_ending(self) -> bool:
        """Return whether it has been stopped, or has crashed for the last time."""
        crashed = self.phase in (Phase.REAPING, Phase.GONE) or self._fault is not None
        return self.stop_reason is not None or (crashed and not self._may_restart)

    @property
    def takes_calls(self) -> bool:
        """Return whether callers should use the present process.

        They wait for a restarted one to be ready, so that they outlast an __init__ that fails.
        """
        if self.phase is Phase.STARTING:
            return not self._was_ready or self.stop_reason is not None
        return self.phase is Phase.READY and self._fault is None

    @property
    def will_restart(self) -> bool:
        """Return whether its last exit is to be followed by another process."""
        return self._again

    def launched(self) -> bool:
        """Note the new process, and return whether it is to be killed at once."""
        self._go(Phase.STARTING)
        return self.stop_reason is not None

    def ready(self) -> None:
        """Note that __init__ has ended well. The news may come too late to be of use."""
        if self.phase is Phase.STARTING and self._fault is None:
            self._go(Phase.READY)
            self._was_ready = True

    def stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason

    def overdue(self, reason: str | None) -> bool:
        """Note that its time to stop has run out, and return whether there is a process to kill."""
        if self.has_process:
            self.stop_reason = reason or self.stop_reason
        return self.has_process

    def fault(self, cause: Cause, final: bool = False) -> bool:
        """Note that the process is of no use, and return whether to kill it, which is a crash."""
        if not self.has_process or self.stop_reason is not None:
            return False
        self._fault = cause
        self._max_restarts = self.restarts if final else self._max_restarts
        return True

    def excuse(self) -> None:
        """Allow one more restart, as the last has turned out to be of no use."""
        self._max_restarts += 1

    def exited(self, who: str, facts: Cause, lifetime: float) -> None:
        """Note the end of the process `who`, of which its host knows the `facts`."""
        if self.phase is Phase.READY and lifetime > LONGEST_PAUSE:
            self._pause = 0
        self._go(Phase.REAPING)
        facts, self._fault, self._again = self._fault or facts, None, self._may_restart
        self.cause = exit_report.describe(who, facts, self.stop_reason, self.restarts, self._again)

    def reaped(self) -> float | None:
        """Return the seconds to wait before a restart, or None if the actor is gone."""
        if not self._again:
            self._go(Phase.GONE)
            return None
        self._go(Phase.WAITING)
        pause, self._pause = self._pause, min(max(2 * self._pause, FIRST_PAUSE), LONGEST_PAUSE)
        return pause

    def waited(self) -> bool:
        """Return whether to launch the next process. If not, the actor is gone."""
        if (reason := self.stop_reason) is None:
            self._go(Phase.LAUNCHING)
            self.restarts += 1
        else:
            self._go(Phase.GONE)
            event = f"{self._name} {reason} while it was being restarted"
            self.cause = Cause(event, shutdown=reason == exit_report.SHUT_DOWN)
        return reason is None

    def no_process(self, error: Exception) -> None:
        """Note that no place could be found for it, or that its launch has failed."""
        self._go(Phase.GONE)
        if self._was_ready:
            self.cause = Cause(f"{self._name} has crashed, and cannot be restarted", f"\n{error}")

    @property
    def _may_restart(self) -> bool:
        wanted = self.stop_reason is None and self.phase is not Phase.GONE
        return wanted and self._was_ready and self.restarts < self._max_restarts

    def _go(self, phase: Phase) -> None:
        assert phase in _NEXT.get(self.phase, ()), f"{self.phase} cannot lead to {phase}"
        self.phase = phase
