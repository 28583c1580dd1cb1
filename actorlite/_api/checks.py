"""Checks the settings that users give to the public functions."""

import math
import numbers
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping

from actorlite._core.operation import check_seconds
from actorlite._core.text import clean_text, suggest
from actorlite._data.destinations import CPU
from actorlite_transports import registry
from actorlite_transports.memory import cuda

LONGEST_NAME = 256
JOIN_TIMEOUT = 300  # seconds that a driver and its nodes wait for each other

_SIZE = re.compile(
    r"((?:\d[\d_]{0,30}(?:\.\d*)?|\.\d+)(?:e\+?\d+)?)\s*(?:([kmgt])(i)?)?(?:b|bytes?)?"
)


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
    """Check a number of seconds. Infinity becomes thirty years, which timers can still count."""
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
    unit = " of bytes" * name.endswith(("bytes", "_limit"))
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a whole number{unit}, not {value!r}.")
    if not (least <= float(value) < 2**63 and float(value).is_integer()):
        raise ValueError(f"{name} must be a whole number{unit}, {least} or more, not {value!r}.")
    return int(value)  # type: ignore[call-overload, no-any-return]


def limit(name: str, value: object, least: int = 0) -> int | None:
    return None if value is None else whole(name, value, least)


def size(name: str, value: object, least: int = 0) -> int | None:
    """Check a number of bytes, which may be None, or a text such as "2GiB" or "512 mb"."""
    if not isinstance(value, str):
        return limit(name, value, least)
    if (match := _SIZE.fullmatch(value.strip().lower())) is None:
        raise ValueError(
            f"{name} must be a number of bytes, or a size like '2GiB' or '512 MB', not {value!r}."
        )
    number, prefix, is_binary = match.groups()
    nbytes = float(number) * (1024 if is_binary else 1000) ** "_kmgt".index(prefix or "_")
    return whole(name, round(nbytes) if prefix and nbytes < math.inf else nbytes, least)


def modules(name: str, value: object) -> list[str] | None:
    if value is None:
        return None
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list of module names, such as ['torch'], not {value!r}.")
    names = []
    for module in value:
        if not isinstance(module, str):
            raise TypeError(f"{name} takes the names of modules, such as 'torch', not {module!r}.")
        if not all(map(str.isidentifier, module.strip().split("."))):
            raise ValueError(f"{name} takes one module's name in each item, not {module!r}.")
        names.append(module.strip())
    return list(dict.fromkeys(names))


def seconds(name: str, value: object) -> float | None:
    """Check a time limit, which may be None. A negative one has already passed."""
    check_seconds(name, value)
    return None if value is None else min(max(float(value), 0), 1e9)  # type: ignore[arg-type]


def restarts(name: str, value: object) -> float:
    return -1 if value == math.inf else whole(name, value, least=-1)


def choice(name: str, value: object, known: Collection[str]) -> str:
    text = re.sub(r"[\s-]+", "_", str(value).strip().lower())
    if not isinstance(value, str) or text not in known:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, known))}, not {value!r}.")
    return text


def label(name: str, value: object) -> str | None:
    """Check the name of an actor or a host, and strip the space around it."""
    if value is None:
        return None
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}.")
    text = value.strip()
    if not 0 < len(text) <= LONGEST_NAME or clean_text(text) != text:
        raise ValueError(
            f"{name} must be 1 to {LONGEST_NAME} characters of valid text, not {value[:300]!r}."
        )
    return text


def command(name: str, value: object) -> list[bytes]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list, such as ['nsys', 'profile'], not {value!r}.")
    return [_word(name, word) for word in value]


def program(name: str, value: object) -> bytes | None:
    if value is None:
        return None
    if not (path := os.path.expanduser(_word(name, value).strip())):
        raise ValueError(f"{name} is empty. Give the path of an interpreter, or leave it out.")
    return path


def _word(name: str, value: object) -> bytes:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} takes strings and paths, not {value!r}. Use str().")
    if b"\0" in (word := os.fsencode(value)):
        raise ValueError(f"{name} cannot hold a NUL, and {value!r} does.")
    return word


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
    if name not in (known := registry.TRANSPORTS):
        raise ValueError(f"There is no transport {value!r}. {suggest(name, known)}")
    return name


def transports(value: object) -> tuple[str, ...]:
    """Check the allowed routes between processes, and put them in the registry's order."""
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, Iterable):
        raise TypeError(f"transports must be a list of names, such as ['shm'], not {value!r}.")
    chosen = set(map(transport, names))
    if not chosen:
        raise ValueError(f"transports is empty. Name some of {', '.join(registry.OPTIONAL)}.")
    return tuple(route for route in registry.OPTIONAL if route in chosen)


def device(value: object) -> str:
    """Return CPU, or the UUID of the GPU that a device name means in this process."""
    if type(value).__module__ == "torch" and getattr(value, "type", None) == "cuda":
        index = getattr(value, "index", None)
        if index is not None and index < len(cuda.gpus()):  # as a tensor's own device is
            return cuda.gpus()[int(index)]
    text = f"cuda:{value}" if type(value) is int else str(value).strip().lower()
    if text in ("cpu", "cpu:0"):
        return CPU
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
