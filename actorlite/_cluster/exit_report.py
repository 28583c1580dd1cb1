"""Says in words how a worker ended."""

import signal

from msgspec.structs import replace

from actorlite._core.text import clean_text
from actorlite._rpc.messages import Cause

SHUT_DOWN = "ended with the runtime"
DEPARTED = "ended with the client that had spawned it"
ORDERLY = (SHUT_DOWN, DEPARTED)  # its calls are cancelled, and it gets a moment to clean up

_CRASH = "Native code crashed in it. "
_REASONS = {
    -signal.SIGKILL: "The kernel's out-of-memory killer is the usual cause; see dmesg. ",
    -signal.SIGSEGV: _CRASH,
    -signal.SIGBUS: _CRASH,
    -signal.SIGABRT: _CRASH,
}


def of_exit(code: int, tail: list[str]) -> Cause:
    """Describe an exit as its host saw it. The event still lacks its subject."""
    if code >= 0:
        how = f"exited with code {code}"
    elif -code in set(signal.Signals):
        how = f"was killed by {signal.Signals(-code).name}"
    else:
        how = f"was killed by signal {-code}"
    output = "".join(f"\n  {line}" for line in tail)
    return Cause(how, output and f"\nIts last output:{output}", exit_code=code)


def describe(who: str, facts: Cause, stop_reason: str | None, restarts: int, again: bool) -> Cause:
    """Say how a worker ended, and what to do about it.

    `stop_reason` says why we ended it, if we did. `again` says that it is to be restarted.
    """
    how, advice = facts.event, "Spawn a new actor to go on."
    if stop_reason is not None:
        how = f"{stop_reason} ({how.removeprefix('was killed by ')})"
    else:
        if facts.last_begun is not None:
            advice = "After that, a task runs again only as often as retries= says."
        elif again:
            advice = "It is being restarted. Call again, if that is safe to repeat."
        elif restarts:
            advice = f"It has been restarted {restarts} time(s), and will not be again."
        else:
            advice = "Spawn it again, or pass max_restarts= to have it restarted."
        advice = ("" if facts.limit else _REASONS.get(facts.exit_code or 0, "")) + advice
    details = f"\n{advice}{facts.details}"
    event, is_shutdown = clean_text(f"{who} {how}"), stop_reason == SHUT_DOWN
    return replace(facts, event=event, details=details, shutdown=is_shutdown)
