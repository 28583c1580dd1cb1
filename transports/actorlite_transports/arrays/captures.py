"""Waits for all of a GPU's work without breaking a graph capture.

CUDA ends every capture in a context that is synchronized, from whichever thread, and cannot say
whether there is one. Freeing memory would wait too, but it stops all launches meanwhile. So we wrap
the methods with which torch and CuPy capture, and take turns with them.
"""

import functools
import sys
import threading
import weakref
from typing import Any

from actorlite_transports.memory import cuda

_METHODS = (
    ("torch.cuda", "CUDAGraph", "capture_begin", "capture_end"),
    ("cupy.cuda", "Stream", "begin_capture", "end_capture"),
    ("cupy.cuda", "ExternalStream", "begin_capture", "end_capture"),
)
_RECHECK_SECONDS = 0.5  # a graph that is dropped in the middle of its capture says nothing

_turn = threading.Condition()  # guards the next three
_capturing = weakref.WeakValueDictionary[int, object]()
_waiting: set[int] = set()  # the threads that are synchronizing
_watched: set[str] = set()


def watch() -> None:
    """Note captures from now on. Call it on making anything whose end will need `synchronize`."""
    for module, name, begin, end in _METHODS:
        if name not in _watched and (kind := getattr(sys.modules.get(module), name, None)):
            with _turn:
                if name not in _watched and hasattr(kind, begin):
                    _wrap(kind, begin, end)
                _watched.add(name)


def synchronize(gpu: str) -> None:
    """Wait for every capture to end, and then for the work that is queued on any stream."""
    watch()
    with _turn:
        _await(lambda: not _capturing)
        _waiting.add(threading.get_ident())
    try:
        cuda.synchronize(gpu)
    finally:
        with _turn:
            _waiting.discard(threading.get_ident())
            _turn.notify_all()


def _await(condition: Any) -> None:
    while not condition():
        _turn.wait(_RECHECK_SECONDS)


def _wrap(kind: type, begin_name: str, end_name: str) -> None:
    begin, end = getattr(kind, begin_name), getattr(kind, end_name)

    @functools.wraps(begin)
    def begin_in_turn(self: object, *args: Any, **kwargs: Any) -> Any:
        try:
            with _turn:
                _capturing[id(self)] = self
                _await(lambda: not _waiting)
            return begin(self, *args, **kwargs)
        except BaseException:
            _end(self)
            raise

    @functools.wraps(end)
    def end_turn(self: object, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(self, *args, **kwargs)
        finally:
            _end(self)

    setattr(kind, begin_name, begin_in_turn)
    setattr(kind, end_name, end_turn)


def _end(capture: object) -> None:
    with _turn:
        _capturing.pop(id(capture), None)
        _turn.notify_all()
