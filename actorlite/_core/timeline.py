"""Records this process's part of a trace. Callers check `on` first, so it is free when off."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import msgspec

from actorlite._core.future import Future
from actorlite._core.text import clean_text


class Span(msgspec.Struct, array_like=True, gc=False):
    kind: str  # "call", "run", "wait" or "transfer"
    name: str
    began: int  # nanoseconds since the epoch
    ended: int
    call: tuple[str, int] | None  # that it sends or runs
    details: dict[str, int | str]


on = False
now = time.time_ns  # the one clock that hosts share, as far as they are kept in step

_UNTRACED = contextlib.nullcontext()
_spans = deque[Span]()  # any thread appends, and the I/O thread takes


def add(
    kind: str, name: str, began: int, call: tuple[str, int] | None = None, **details: int | str
) -> None:
    """Record a span that ends now."""
    if on:
        _spans.append(Span(kind, clean_text(name[:200]), began, now(), call, details))


def waiting(what: object, future: Future[Any]) -> contextlib.AbstractContextManager[None]:
    """Return a context manager that records the wait for `future` as a span."""
    return _waiting(what) if on and not future.done else _UNTRACED


@contextlib.contextmanager
def _waiting(what: object) -> Iterator[None]:
    began = now()
    try:
        yield
    finally:
        add("wait", str(what), began)


def take(most: int) -> list[Span]:
    return [_spans.popleft() for _ in range(min(most, len(_spans)))]
