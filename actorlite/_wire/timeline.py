"""This process's part of a trace. Callers look at `on` first, so that it costs nothing when off."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from actorlite._wire.messages import RefId, Span, clean_text
from actorlite._wire.pending import Pending

on = False
now = time.time_ns  # the one clock that hosts share, as far as they are kept in step

_UNTRACED = contextlib.nullcontext()
_spans = deque[Span]()  # any thread appends, and the I/O thread takes


def add(kind: str, name: str, began: int, call: RefId | None = None, **details: int | str) -> None:
    """Something that ends now."""
    if on:
        _spans.append(Span(kind, clean_text(name[:200]), began, now(), call, details))


def waiting(what: object, pending: Pending[Any]) -> contextlib.AbstractContextManager[None]:
    """Around a wait for `pending`."""
    return _waiting(what) if on and not pending.done else _UNTRACED


@contextlib.contextmanager
def _waiting(what: object) -> Iterator[None]:
    began = now()
    try:
        yield
    finally:
        add("wait", str(what), began)


def take(most: int) -> list[Span]:
    return [_spans.popleft() for _ in range(min(most, len(_spans)))]
