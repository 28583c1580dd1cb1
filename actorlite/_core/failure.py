"""An error as data."""

import msgspec

from actorlite import _errors
from actorlite._core.text import clean_text

_BUILT_IN: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (ConnectionError, KeyError, LookupError, TimeoutError, TypeError, ValueError)
}


class Failure(msgspec.Struct, array_like=True, gc=False):
    """An error as data, so that each reader can raise a fresh exception."""

    kind: str
    message: str
    traceback: str = ""  # set when the user's code raised it

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        kind = ConnectionError if isinstance(error, ConnectionError) else type(error)
        if issubclass(kind, _errors.ActorliteError) or kind in _BUILT_IN.values():
            text = error.args[0] if len(error.args) == 1 else error  # str() would quote a key
            return cls(kind.__name__, clean_text(str(text)))
        return cls("ActorliteError", clean_text(f"{type(error).__name__}: {error}"))

    def error(self) -> Exception:
        kind: type[Exception] = _BUILT_IN.get(self.kind) or _errors.BY_NAME[self.kind]
        return kind(self.message)
