"""Defines `al.batch`."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, overload

from actorlite._api import checks
from actorlite._worker.batching import MARK, BatchedMethod, call_in_batch

Batched = Callable[..., Coroutine[Any, Any, Any]]


@overload
def batch(method: Callable[..., Any], /) -> Batched: ...
@overload
def batch(
    *, max_size: int = 32, wait: float = 0.002
) -> Callable[[Callable[..., Any]], Batched]: ...
def batch(method: Any = None, /, *, max_size: int = 32, wait: float = 0.002) -> Any:
    """Mark a method that takes a list for each parameter and returns a list.

    Callers pass and get single items. A batch runs once it has `max_size` calls, or its first has
    waited for `wait` seconds. An exception in the list fails only that item.
    """
    max_size, wait = checks.whole("max_size", max_size, least=1), checks.duration("wait", wait)

    def mark(function: Any) -> Batched:
        batched = BatchedMethod(function, _count_parameters(function), max_size, wait)

        @functools.wraps(function)
        async def method(self: object, /, *args: Any, **kwargs: Any) -> Any:
            return await call_in_batch(batched, self, args, kwargs)

        setattr(method, MARK, batched)
        return method

    return mark if method is None else mark(method)


def _count_parameters(function: Any) -> int:
    if not inspect.isfunction(function):
        raise TypeError(
            f"@al.batch goes directly on a method, and not on {function!r}. Its settings are "
            "keywords, as in @al.batch(max_size=8)."
        )
    name, inner = function.__qualname__, inspect.unwrap(function)
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise TypeError(
            f"@al.batch cannot go on the generator {name}(). Batch a method that makes one step, "
            "and await that from an async generator."
        )
    parameters = inspect.signature(function).parameters.values()
    if len(parameters) < 2 or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        raise TypeError(
            f"@al.batch gives {name}() a list for each parameter after self. So it needs at least "
            "one, and cannot have *args or **kwargs."
        )
    return len(parameters) - 1
