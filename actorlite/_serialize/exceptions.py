"""Describes users' exceptions where they are raised, and raises them again where they are read."""

import contextlib
import traceback
from types import TracebackType

from actorlite._core.text import clean_text
from actorlite._core.tracebacks import copy_of
from actorlite._errors import MethodRaised, RemoteError
from actorlite._rpc.messages import Failure

# A user's exception may override how its attributes are got and set.
_CAUSE, _TRACEBACK = vars(BaseException)["__cause__"], vars(BaseException)["__traceback__"]


class RemoteTraceback(Exception):
    """Carries an actor's traceback as text, as the cause of the exception that it raised."""


def describe(error: BaseException, where: str, relayed: bool) -> Failure:
    """Describe an exception. One `relayed` from a ref argument keeps its original traceback."""
    if relayed and isinstance(cause := _CAUSE.__get__(error), RemoteTraceback):
        text = str(cause)
    else:
        ours = _TRACEBACK.__get__(error)  # the frame that called the user's code
        text = f"In {where}:\n{_format(error, ours and ours.tb_next).rstrip()}"
    return Failure(type(error).__name__, "", clean_text(text), relayed)


def _format(error: BaseException, stack: TracebackType | None) -> str:
    """Format a traceback, even though that runs the exception's code, which may raise anything."""
    with contextlib.suppress(BaseException):
        return "".join(traceback.format_exception(type(error), error, stack))
    lines, text = ["Traceback (most recent call last):\n"], "<it cannot be formatted>"
    with contextlib.suppress(BaseException):
        lines += traceback.format_tb(stack)
        text = str(error)
    return f"{''.join(lines)}{type(error).__name__}: {text}"


def can_travel(error: BaseException) -> bool:
    """Return whether raising it would end only the reader's wait, and not its task or process."""
    return issubclass(type(error), Exception) and not issubclass(type(error), StopIteration)


def revive(error: BaseException, rebuilt: object) -> BaseException:
    """Return the exception to raise. `rebuilt` is the unpickled one, if there is one."""
    if not isinstance(error, MethodRaised):
        return copy_of(error)
    if isinstance(rebuilt, Exception):
        cause = RemoteTraceback(error.traceback)
        _CAUSE.__set__(rebuilt, cause)
        return rebuilt
    return RemoteError(
        f"A call raised {error.kind}, which cannot be raised in this process. {error.traceback}"
    )
