"""Sends the script's globals that annotations in quotes name, for `typing.get_type_hints`.

Most code never reads its annotations. So a name is left out if it would cost much or fail.
"""

import functools
import re
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

_WORD = r"(?<![.\w])[^\W\d]\w*"
_ALIASES = types.GenericAlias, types.UnionType
_LARGEST = 256 << 10  # bytes, of what one name brings with it

Names = tuple[dict[str, Any], dict[str, tuple[str, str]]]  # by value, and as (module, attribute)
NewPickler = Callable[[Any], Any]

_trying: set[int] = set()


def of(code: type | types.FunctionType) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(code, format=annotationlib.Format.FORWARDREF)
    own = vars(code).get("__annotations__") if isinstance(code, type) else code.__annotations__
    return own if isinstance(own, dict) else {}


def names_in(annotations: dict[str, Any], script: dict[str, Any], pickler: NewPickler) -> Names:
    names: Names = {}, {}
    for text in [text for each in annotations.values() for text in _quoted(each)]:
        for name in script.keys() & re.findall(_WORD, text):
            kind = type(value := script[name])
            if issubclass(kind, types.ModuleType):
                names[1][name] = value.__name__, ""
            elif issubclass(kind, type) and value.__module__ != "__main__":
                home, attribute = value.__module__, value.__name__
                if getattr(sys.modules.get(home), attribute, None) is value:
                    names[1][name] = home, attribute
            elif not (issubclass(kind, (type, *_ALIASES)) or kind.__module__ == "typing"):
                continue
            elif id(value) in _trying or _is_light(_ById(value), pickler):
                names[0][name] = value
    return names


def define(names: Names, namespace: dict[str, Any]) -> None:
    """Define those names, save any that would import a package only for an annotation's sake."""
    namespace.update(names[0])
    for name, (home, attribute) in names[1].items():
        if home.partition(".")[0] in sys.stdlib_module_names:
            __import__(home)
        found = sys.modules.get(home)
        if (found := getattr(found, attribute, None) if attribute else found) is not None:
            namespace[name] = found


def _quoted(annotation: Any) -> list[str]:
    if isinstance(annotation, type) or typing.get_origin(annotation) is typing.Literal:
        return []
    if isinstance(text := getattr(annotation, "__forward_arg__", annotation), str):
        return [text]
    parts = getattr(annotation, "__args__", ())
    return [text for part in parts for text in _quoted(part)] if type(parts) is tuple else []


class _ById:
    """Lets any value be a cache's key."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return hash(self) == hash(other)


class _Budget:
    left = _LARGEST

    def write(self, data: Any) -> None:
        self.left -= memoryview(data).nbytes
        if self.left < 0:
            raise OverflowError


@functools.lru_cache(1024)
def _is_light(key: _ById, pickler: NewPickler) -> bool:
    try:
        _trying.add(id(key.value))
        pickler(_Budget()).dump(key.value)
    except Exception:
        return False
    finally:
        _trying.discard(id(key.value))
    return True
