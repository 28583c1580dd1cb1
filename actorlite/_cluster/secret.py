"""Finds or makes the secret of a runtime that others may join."""

import os

_LONGEST = 4096
HOME_FILE = "~/.actorlite/token"

ADVICE = (
    "Give every host the same ACTORLITE_TOKEN or ACTORLITE_TOKEN_FILE, or share a home directory, "
    f"where the driver keeps one in {HOME_FILE}."
)


def given() -> bytes | None:
    """Return the secret that the user has put in the environment, or in a file named there."""
    if (token := os.environb.get(b"ACTORLITE_TOKEN")) is not None:
        return _checked("ACTORLITE_TOKEN", token)
    if path := os.environ.get("ACTORLITE_TOKEN_FILE", "").strip():
        try:
            return _read(os.path.expanduser(path))
        except OSError as error:
            raise ValueError(f"ACTORLITE_TOKEN_FILE cannot be read: {error}.") from None
    return None


def at_home() -> bytes | None:
    path = os.path.expanduser(HOME_FILE)
    try:
        status = os.stat(path)
    except OSError:
        return None
    if status.st_mode & 0o077 or status.st_uid != os.getuid():
        raise ValueError(
            f"{path} is not yours alone, so it is no secret. Delete it to have a new one made."
        )
    return _read(path)


def make_at_home() -> bytes:
    """Return the home directory's secret, making it atomically if there is none yet."""
    if (found := at_home()) is not None:
        return found
    path = os.path.expanduser(HOME_FILE)
    draft = f"{path}.{os.urandom(8).hex()}"
    try:
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with open(draft, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(f"{os.urandom(32).hex()}\n")
        try:
            os.link(draft, path)
        except FileExistsError:
            pass
        finally:
            os.unlink(draft)
    except OSError as error:
        raise ValueError(f"There is no secret, and none can be made: {error}. {ADVICE}") from None
    return _read(path)


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return _checked(path, file.read(_LONGEST + 1))


def _checked(source: str, token: bytes) -> bytes:
    if len(token) > _LONGEST:
        raise ValueError(f"{source} is longer than a secret may be: {_LONGEST:,} bytes.")
    if not (token := token.removeprefix(b"\xef\xbb\xbf").strip()):
        raise ValueError(
            f"{source} is empty, and there is no mode without a secret. "
            "Make one with: openssl rand -hex 32"
        )
    return token
