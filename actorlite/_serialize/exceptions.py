"""Users' exceptions: described where they are raised, and raised again where they are read."""

import traceback

from actorlite._core.text import clean_text
from actorlite._core.tracebacks import copy_of
from actorlite._errors import MethodRaised, RemoteError
from actorlite._rpc.messages import Failure


class RemoteTraceback(Exception):
    """The cause of an exception from an actor: its traceback there, as text."""


def describe(error: BaseException, where: str, relayed: bool) -> Failure:
    """`relayed`: the error is that of a ref argument, and keeps the traceback of its origin."""
    if relayed and isinstance(error.__cause__, RemoteTraceback):
        text = str(error.__cause__)
    else:
        ours = error.__traceback__  # the frame that called the user's code
        lines = traceback.format_exception(type(error), error, ours and ours.tb_next)
        text = f"In {where}:\n{''.join(lines).rstrip()}"
    return Failure(type(error).__name__, "", clean_text(text))


def can_travel(error: BaseException) -> bool:
    """The rest would end the reader's process, task or generator, not just its wait."""
    return isinstance(error, Exception) and not isinstance(error, StopIteration)


def revive(error: BaseException, rebuilt: object) -> BaseException:
    """The exception to raise. `rebuilt` is the unpickled one, if there is one."""
    if not isinstance(error, MethodRaised):
        return copy_of(error)
    if isinstance(rebuilt, Exception):
        cause = RemoteTraceback(error.traceback)
        BaseException.__cause__.__set__(rebuilt, cause)  # type: ignore[union-attr]
        return rebuilt
    return RemoteError(
        f"An actor raised {error.kind}, which cannot be raised in this process. {error.traceback}"
    )
