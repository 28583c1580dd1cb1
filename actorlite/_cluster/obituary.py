"""Says in words how a worker ended."""

import signal
import socket
from collections.abc import Iterable

from actorlite._wire.messages import Cause, clean_text

SHUT_DOWN = "ended with the runtime"

_CRASH = "Native code crashed in it; fix that and spawn it again."
_ADVICE = {
    -signal.SIGKILL: "The kernel's out-of-memory killer is the usual cause; see dmesg.",
    -signal.SIGSEGV: _CRASH,
    -signal.SIGBUS: _CRASH,
    -signal.SIGABRT: _CRASH,
}


def describe(name: str, pid: int, code: int, intent: str | None, tail: Iterable[str]) -> Cause:
    """`intent` says why we ended it, if we did."""
    if code >= 0:
        how = f"exited with code {code}"
    elif -code in set(signal.Signals):
        how = f"was killed by {signal.Signals(-code).name}"
    else:
        how = f"was killed by signal {-code}"
    advice = "Spawn a new actor to go on."
    if intent is None:
        advice = _ADVICE.get(code, advice)
    else:
        how = f"{intent} ({how.removeprefix('was killed by ')})"
    details = f"\n{advice}"
    if output := "".join(f"\n  {line}" for line in tail):
        details += f"\nIts last output:{output}"
    event = f"{name} (pid {pid} on {socket.gethostname()}) {how}"
    return Cause(clean_text(event), details, shutdown=intent == SHUT_DOWN)
