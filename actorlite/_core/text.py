"""Puts users' names and text into messages."""

from collections.abc import Iterable, Sequence

_LONGEST_TEXT = 64 << 10


def clean_text(text: str) -> str:
    """Return the text as valid UTF-8, shortened if need be, so that a frame can carry it."""
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]}\n[...]\n{text[-_LONGEST_TEXT // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def printable(name: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)


def suggest(name: str, known: Iterable[str]) -> str:
    import difflib

    known = sorted(known)
    if close := difflib.get_close_matches(name.lower(), known, 1, cutoff=0.5):
        return f"Did you mean {close[0]!r}?"
    return f"There is: {', '.join(known[:20])}." if known else "There is none."


def listing(names: Sequence[object], most: int = 8) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more if names else "nothing"
