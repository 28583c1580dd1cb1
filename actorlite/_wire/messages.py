"""The whole protocol: every message that one actorlite process sends to another.

A process is named by its *peer* string, "<runtime>-<number>@<host>:<port>", which is never reused.
A request carries an `id`, unique in its sender, and gets exactly one answer with that `id`: the
one named in its docstring, or `Refused`. Change `VERSION` with any change here.
"""

import enum

import msgspec

from actorlite import _errors
from actorlite_transports.interface import Offer
from actorlite_transports.layout import Layout
from actorlite_transports.routes import Wish

VERSION = 1

RefId = tuple[str, int]  # the owner, and a number unique in it: negative for a put

PICKLE = -1  # the index of a stored pickle, which comes after the object's tensors
ROUTE_REFUSED = "route"  # a `Failure.kind` that asks for another route: "<route>: <reason>"

_LONGEST_TEXT = 64 << 10
_BUILT_IN = {kind.__name__: kind for kind in (KeyError, TimeoutError, TypeError, ValueError)}


class _Part(msgspec.Struct, array_like=True, gc=False):
    pass


class _Message(_Part, tag=True):
    pass


def clean_text(text: str) -> str:
    """Text that a frame can carry: valid UTF-8, and not endless."""
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]}\n[...]\n{text[-_LONGEST_TEXT // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


class Failure(_Part):
    """An error as data, so that each reader can raise a fresh exception."""

    kind: str
    message: str
    traceback: str = ""  # set when the user's code raised it

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, _errors.ActorliteError) or type(error) in _BUILT_IN.values():
            text = error.args[0] if len(error.args) == 1 else error  # str() would quote a key
            return cls(type(error).__name__, clean_text(str(text)))
        return cls("ActorliteError", clean_text(f"{type(error).__name__}: {error}"))

    def error(self) -> Exception:
        return (_BUILT_IN.get(self.kind) or _errors.BY_NAME[self.kind])(self.message)


class Refused(_Message):
    id: int
    failure: Failure


class Ok(_Message):
    id: int


class Ping(_Message):
    """Answered by `Ok`, which follows all that the peer has sent so far."""

    id: int


# Calls


class Payload(_Part):
    """A value. Its refs are listed outside the pickle, so they are counted even if it is unread."""

    pickle: bytes  # empty if it is so large that it is stored, after the tensors
    refs: tuple[RefId, ...] = ()
    stored: RefId | None = None  # the object that holds its tensors
    handoff: int = 0  # if not 0, the sender has pinned the refs and awaits `Acknowledge`


class Target(enum.IntEnum):
    METHOD = 0
    INIT = 1  # the class is the first argument
    FUNCTION = 2  # the function is the first argument
    ASYNC_FUNCTION = 3


class Call(_Message):
    """Answered by `Result`. (sender, id) is also the id of the call's ref."""

    id: int
    name: str
    arguments: Payload  # (args, kwargs)
    target: Target = Target.METHOD
    # Arguments to replace by their values: (position or keyword, index in `arguments.refs`).
    awaited: tuple[tuple[int | str, int], ...] = ()
    unfinished: bool = False  # one of those may have no value yet


class Result(_Message):
    id: int
    value: Payload | None  # with a failure: the exception, if it could be pickled
    failure: Failure | None = None


class Fetch(_Message):
    """Asks a ref's owner for its outcome. Answered by `Result`, once there is one."""

    id: int
    number: int


# Reference counting: the rules are in _objects/counting.py.


class Register(_Message):
    ref: RefId


class Registered(_Message):
    ref: RefId
    alive: bool


class Release(_Message):
    ref: RefId
    holds: int


class Acknowledge(_Message):
    handoff: int


# Reading stored tensors


class Read(_Message):
    """Answered by `Grant`. The object is leased to the reader until `Done`, or its exit."""

    id: int
    number: int
    wish: Wish
    pieces: dict[int, str] | None  # None for all; each with "cpu", a GPU, or "" to go by `wish`


class Piece(_Part):
    index: int
    layout: Layout
    offer: int  # index in `Grant.offers`
    offset: int


class Grant(_Message):
    id: int
    pieces: list[Piece]
    offers: list[Offer]
    live: bool  # the user's own tensors: `Verify` after reading them


class Stage(_Message):
    """Asks for (piece, start, nbytes) ranges to be packed. Answered by `Staged`."""

    id: int
    lease: int  # the id of the `Read`
    slot: int  # what was last staged in this slot has been read
    route: str
    lands_on: str | None
    ranges: list[tuple[int, int, int]]


class Staged(_Message):
    id: int
    offer: Offer
    offset: int


class Verify(_Message):
    """Answered by `Ok` if no tensor of the lease is known to have changed."""

    id: int
    lease: int


class Done(_Message):
    lease: int


class Unmap(_Message):
    """The sender wants to free regions. Answered by `Ok` once they are not mapped here."""

    id: int
    regions: list[int]


class Trim(_Message):
    """Answered by `Ok` once unused slabs have gone back to the system."""

    id: int


class AskStats(_Message):
    """Answered by `StatsReport`."""

    id: int


class StatsReport(_Message):
    id: int
    objects: int
    nbytes: int
    reserved: int
    received: dict[str, int]
    nixl_regions: int
    nixl_registrations: int


# The life of a process


class Spawn(_Message):
    """To the driver. Answered by `Spawned`; the sender then calls `__init__` itself."""

    id: int
    name: str
    gpus: float
    cpus: float
    env: dict[bytes, bytes]
    inherited_env: dict[bytes, bytes] | None  # the driver's, if that is the sender
    path: list[bytes]
    cwd: bytes
    max_concurrency: int | None
    store_limit: int | None


class Spawned(_Message):
    id: int
    peer: str


class Unspawn(_Message):
    """Undoes the sender's `Spawn`, however far it got. Answered by `Ok` once nothing is left."""

    id: int
    spawn: int


class LastCall(_Message):
    """To an actor, from the process that stops it: refuse my calls from here on."""


class Drain(_Message):
    """From the driver: finish the calls that `callers` have sent, or cancel them all, and exit."""

    cancel: bool = False
    callers: tuple[str, ...] = ()  # the one that stops it comes first


class Stop(_Message):
    """Has the driver drain `peer`, and kill it after `grace`. Answered by `Ok` once it is gone."""

    id: int
    peer: str
    grace: float | None  # None: this is al.kill


class Watch(_Message):
    """Asks the driver for `Exited` when `peer` has exited."""

    peer: str


class Cause(_Part):
    """Why a process can no longer be reached."""

    event: str  # a clause: "Learner (pid 41 on gpu-3) was killed by SIGKILL"
    details: str = ""  # what to do about it, and its last output
    shutdown: bool = False


class Leaving(_Message):
    """An actor's last message. Its exit, and so `Exited`, may take a while yet."""

    cause: Cause


class Exited(_Message):
    peer: str
    cause: Cause


class Gpu(msgspec.Struct, frozen=True, gc=False):
    """One physical GPU."""

    uuid: str
    index: int  # as in nvidia-smi, whatever CUDA_VISIBLE_DEVICES says
    name: str
    memory: int  # bytes


class StoreSettings(_Part):
    transports: tuple[str, ...]
    store_limit: int | None
    read_timeout: float


class Boot(_Part):
    """What a new worker reads from its standard input. It holds the secret, so it is no message."""

    peer: str
    driver: str
    secret: bytes
    name: str
    gpus: list[Gpu]
    settings: StoreSettings
    max_concurrency: int | None
    listener: int  # inherited descriptors
    lifeline: int = -1


Message = (
    Refused | Ok | Ping | Call | Result | Fetch
    | Register | Registered | Release | Acknowledge
    | Read | Grant | Stage | Staged | Verify | Done | Unmap | Trim | AskStats | StatsReport
    | Spawn | Spawned | Unspawn | LastCall | Drain | Stop | Watch | Leaving | Exited
)  # fmt: skip

PLAIN_ANSWERS = (Ok, Grant, Staged, StatsReport, Spawned)  # those that carry no refs
