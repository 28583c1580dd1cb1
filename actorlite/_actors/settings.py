"""Checks the settings that users give to `start`, `options` and `get`."""

import math
import numbers
import os
import re
import sys
from collections.abc import Iterable, Mapping

from actorlite_transports import cuda, routes

ALWAYS_ON = ("inline", "local")


def suggest(name: str, known: Iterable[str]) -> str:
    import difflib

    known = sorted(known)
    if close := difflib.get_close_matches(name.lower(), known, 1, cutoff=0.5):
        return f"Did you mean {close[0]!r}?"
    return f"There is: {', '.join(known[:20])}." if known else "There is none."


def flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def amount(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, such as 1 or 0.5, not {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value!r}.")
    return float(value)


def duration(name: str, value: object, least: float = 0) -> float:
    """Seconds. Infinity becomes thirty years, which timers can still count."""
    seconds = 1e9 if value == math.inf else min(amount(name, value), 1e9)
    if seconds < least:
        raise ValueError(f"{name} must be at least {least} seconds, not {value!r}.")
    return seconds


def gpus(name: str, value: object) -> float:
    count = amount(name, value)
    if count > 1 and not count.is_integer():
        raise ValueError(f"{name} must be a fraction of one GPU or a whole number, not {value!r}.")
    return count


def whole(name: str, value: object, least: int = 0) -> int:
    number = amount(name, value)
    if not number.is_integer() or not least <= number < 2**63:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(number)


def limit(name: str, value: object, least: int = 0) -> int | None:
    return None if value is None else whole(name, value, least)


def env(name: str, value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict of strings, not {type(value).__name__}.")
    checked = {}
    for key, text in value.items():
        text = os.fspath(text) if isinstance(text, os.PathLike) else text
        if not isinstance(key, str) or not isinstance(text, str):
            raise TypeError(f"{name} holds strings only, not {key!r}: {text!r}. Use str().")
        if not key or "=" in key or "\0" in key + text or key != key.strip():
            raise ValueError(
                f"{name} cannot set {key!r}: a name has no '=' and no space around it, "
                "and neither a name nor a value has a NUL."
            )
        checked[key] = text
    return checked


def transport(value: object) -> str:
    name = str(value).strip().lower()
    if name not in (known := (*routes.ROUTES, *ALWAYS_ON)):
        raise ValueError(f"There is no transport {value!r}. {suggest(name, known)}")
    return name


def transports(value: object) -> tuple[str, ...]:
    """The allowed routes between processes, best first, whatever order they were given in."""
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, Iterable):
        raise TypeError(f"transports must be a list of names, such as ['shm'], not {value!r}.")
    chosen = set(map(transport, names))
    if not chosen:
        raise ValueError(f"transports is empty. Name some of {', '.join(routes.ROUTES)}.")
    return tuple(route for route in routes.ROUTES if route in chosen)


def device(value: object) -> str:
    """CPU, or the UUID of the GPU that a device name means in this process."""
    text = f"cuda:{value}" if type(value) is int else str(value).strip().lower()
    if text in ("cpu", "cpu:0"):
        return routes.CPU
    match = re.fullmatch(r"cuda(?:\s*:\s*([0-9]{1,4}))?", text)
    if match is None:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:<index>', not {value!r}.")
    visible = cuda.gpus()
    if int(match[1] or 0) >= len(visible):
        raise ValueError(
            f"device={value!r}, but this process sees {len(visible)} GPUs. "
            "An actor sees only those given to it by al.options(gpus=...)."
        )
    if match[1]:
        return visible[int(match[1])]
    return visible[sys.modules["torch"].cuda.current_device() if "torch" in sys.modules else 0]
