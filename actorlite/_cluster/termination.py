"""Tells a second SIGTERM, which insists, from the first one arriving by two ways."""

import math
import time

_APART = 1.0  # seconds


class Repeats:
    def __init__(self) -> None:
        self._first = math.inf

    def note(self) -> bool:
        """Note a signal, and return whether it is a second one."""
        self._first = min(self._first, now := time.monotonic())
        return now - self._first > _APART
