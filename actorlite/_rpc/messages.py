"""The protocol: every message that one actorlite process sends to another.

A process is named by its *peer* string, "<runtime>-<number>@<host>:<port>", which is never reused.
A request carries an `id`, unique in its sender, and gets exactly one answer with that `id`: the
one named in its docstring, or `Refused`. Change `VERSION` with any change here, to the
handshake, or to the structs that these messages import.
"""

import enum

import msgspec

from actorlite import _errors
from actorlite._core.text import clean_text
from actorlite._core.timeline import Span
from actorlite._rpc.records import Gpu as Gpu
from actorlite._rpc.records import Host as Host
from actorlite._rpc.records import Load, ObjectRecord, StatusSnapshot

VERSION = 3
RELEASE = "0.1.0"

RefId = tuple[str, int]  # the owner, and a number unique in it: negative for a put


_BUILT_IN: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (ConnectionError, KeyError, LookupError, TimeoutError, TypeError, ValueError)
}


class _Part(msgspec.Struct, array_like=True, gc=False):
    pass


class _Message(_Part, tag=True):
    pass


class Failure(_Part):
    """An exception as it travels in a message."""

    kind: str
    message: str
    traceback: str = ""  # set when the user's code raised it

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, _errors.MethodRaised):
            return cls(error.kind, "", error.traceback)
        kind = ConnectionError if isinstance(error, ConnectionError) else type(error)
        if kind in (*_errors.BY_NAME.values(), *_BUILT_IN.values()):
            text = error.args[0] if len(error.args) == 1 else error  # str() would quote a key
            return cls(kind.__name__, clean_text(str(text)))
        return cls("ActorliteError", clean_text(f"{type(error).__name__}: {error}"))

    def error(self) -> Exception:
        if self.traceback:
            return _errors.MethodRaised(self.kind, self.traceback)
        kind: type[Exception] = _BUILT_IN.get(self.kind) or _errors.BY_NAME[self.kind]
        return kind(self.message)


class Refused(_Message):
    id: int
    failure: Failure
    stopping: bool = False  # so all further calls will be refused too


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
    descriptor: bytes = b""  # of the stored object, unless it is large; see _data/descriptors.py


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
    unfinished: bool = False  # one of those may have no value yet, and later calls may overtake
    urgent: bool = False
    streams: bool = False  # `Item`s come before the answer
    # Refs of the sender's that need no `Fetch`: (index in `arguments.refs`, id of the `Result` that
    # will follow). Those ids are negative, and so none of the receiver's own.
    promised: tuple[tuple[int, int], ...] = ()


class Result(_Message):
    id: int
    value: Payload | None  # with a failure: the exception, if it could be pickled
    failure: Failure | None = None


class Item(_Message):
    call: int
    value: Payload


class Credit(_Message):
    """A stream's reader has taken this many more items."""

    call: int
    items: int


class Cancel(_Message):
    """From a call's sender to its actor. Answered by `Ok` once the call has ended."""

    id: int
    call: int


class Recall(_Message):
    """Asks a ref's owner to cancel its call. Answered as `Cancel` is."""

    id: int
    call: int


class Fetch(_Message):
    """Asks a ref's owner for its outcome. Answered by `Result`, once there is one."""

    id: int
    number: int


# Reference counting: the rules are in _refs/counting.py.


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


class Lease(_Message):
    """Keeps an object for its reader, until `Done` or the reader's exit. Answered by `Grant`.

    It is sent again with the same `lease` if the reader needs other exports.
    """

    id: int
    lease: int
    number: int
    reader: str  # its name, for errors
    views: bool  # the reader may keep the memory itself
    describe: bool
    exports: list[tuple[int, str]]  # (buffer, route)


class Grant(_Message):
    id: int
    handles: list[bytes]  # for each export
    descriptor: bytes  # if it was asked for


class Declined(_Message):
    """Answers a `Lease` or a `Stage` if the producer cannot serve it by this route."""

    id: int
    route: str
    reason: str
    lasting: bool


class Stage(_Message):
    """Asks for (buffer, offset, nbytes) ranges to be packed into a window. Answered by `Staged`."""

    id: int
    lease: int
    spent: list[int]  # the ids of earlier windows, which have been read
    route: str
    lands_on: str | None
    ranges: list[tuple[int, int, int]]


class Staged(_Message):
    id: int
    region: int
    size: int  # of the region
    handle: bytes
    offset: int  # of the window


class Verify(_Message):
    """Answered by `Ok` if no tensor of the lease is known to have changed."""

    id: int
    lease: int


class Done(_Message):
    lease: int
    still_seen: bool = False  # by a forked child, so the memory must never be reused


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
    counters: dict[str, int]  # of the transports


# Weight channels. The process that made one holds its version table.


class Announce(_Message):
    """To the version table: the sender has a new version. Answered by `VersionInfo`."""

    id: int
    channel: int
    version_id: int  # the publisher's own number for it
    live: bool  # it is no snapshot, and so will be gone once its readers have it


class Seek(_Message):
    """Asks the version table for a newer version. Answered by `VersionInfo`, unless it quits."""

    id: int
    channel: int
    newer_than: int


class VersionInfo(_Message):
    id: int
    version: int
    publisher: str
    version_id: int


class Subscribe(_Message):
    """To the publisher, which sends `Part`s. Answered only on failure, or by `Ok` if too late."""

    id: int
    channel: RefId
    found: VersionInfo
    known: int  # the key of the manifest that the reader has


class Part(_Message):
    subscription: int
    version: int
    key: int  # of the whole manifest; 0 if each part brings its own share of it
    manifest: bytes  # empty if the reader has it
    stored: int  # the object that holds the bytes, if there are any
    descriptor: bytes  # of that object
    last: bool


class PartsRead(_Message):
    """Answered by `Ok` if all that the reader has copied so far is of its one version."""

    id: int
    subscription: int
    parts: int  # that it is done with


class Quit(_Message):
    """Gives up a `Seek` or an `Subscribe`."""

    request: int
    reason: str


class Retire(_Message):
    """From the version table: free versions older than this one, or else all. Answered by `Ok`."""

    id: int
    channel: int
    before: int | None


class Close(_Message):
    """Closes a channel. Answered by `Ok` once every process has freed its share of it."""

    id: int
    channel: int


# Placement


class Bundle(msgspec.Struct, frozen=True):
    """CPUs and GPUs on one host, reserved as part of a placement group."""

    index: int
    host: str
    gpus: list[Gpu]
    group: RefId  # its creator, and the id of the `Reserve`

    def __hash__(self) -> int:
        return hash((self.group, self.index))


class Reserve(_Message):
    """To the driver, for a placement group. Answered by `Reserved`."""

    id: int
    bundles: list[tuple[float, float]]  # (cpus, gpus)
    strategy: str
    timeout: float | None


class Reserved(_Message):
    id: int
    bundles: list[Bundle]


class AskHosts(_Message):
    """To the driver. Answered by `Hosts`."""

    id: int


class Hosts(_Message):
    id: int
    hosts: list[Host]


# The life of an actor: requests to the driver


class Method(_Part):
    parameters: tuple[str, ...] = ()  # the positional ones, for messages
    streams: bool = False
    urgent: bool = False


class Actor(_Part):
    """What a handle knows."""

    peer: str  # its first process, which names it through every restart
    name: str
    pid: int
    restartable: bool
    methods: dict[str, Method]
    classes: list[str]  # the qualified names of its class and the bases


class ProcessSpec(_Part):
    """How to start an actor's process, on whichever host."""

    env: dict[bytes, bytes]
    inherited_env: dict[bytes, bytes] | None  # the driver's, for its own host, if it is the spawner
    path: list[bytes]
    cwd: bytes
    python: bytes | None
    prefix: list[bytes]
    mask_gpus: bool
    numa: bool
    logs: str
    max_concurrency: int | None
    max_pending: int
    store_limit: int | None


class Where(_Part):
    group: RefId | None = None
    bundles: list[int] | None = None  # of that group; None for all
    inherited: bool = False  # from the spawner, and not asked for
    host: str | None = None
    timeout: float | None = None


class Spawn(_Message):
    """Answered by `Spawned`, and the sender then calls `__init__` itself; or else by `Found`."""

    id: int
    title: str  # the class's name
    size: int | None  # of a group
    cpus: float
    gpus: float
    where: Where
    spec: ProcessSpec
    name: str | None
    shared: bool  # get_or_spawn
    max_restarts: float
    inits: list[Call]  # for the driver to repeat after a crash: one for all ranks, or for each


class Spawned(_Message):
    id: int
    peers: list[str]  # by rank


class Ready(_Message):
    """From a named or restartable actor whose `__init__` has ended well. Answered by `Ok`."""

    id: int
    actor: Actor


class Lookup(_Message):
    """Answered by `Found`."""

    id: int
    name: str


class Found(_Message):
    id: int
    actor: Actor


class Locate(_Message):
    """Answered by `Spawned` once the actor is ready in a process other than `lost`.

    Or by `Ended`, if it has ended for good.
    """

    id: int
    actor: str
    lost: str | None


class Undo(_Message):
    """Ends a `Spawn` or `Reserve`, however far it got. Answered by `Ok` once nothing is left."""

    id: int
    request: RefId


class Stop(_Message):
    """Has the actor drained, and killed after `grace`. Answered by `Ok` once it is gone."""

    id: int
    actor: str
    grace: float | None  # None: this is al.kill


class Cause(_Part):
    """Why a process can no longer be reached."""

    event: str  # a clause: "Learner (pid 41 on gpu-3) was killed by SIGKILL"
    details: str = ""  # what to do about it, and its last output
    shutdown: bool = False
    exit_code: int | None = None


class AwaitEnd(_Message):
    """Answered by `Ended` once the actor has ended for good."""

    id: int
    actor: str


class Ended(_Message):
    id: int
    cause: Cause


class Watch(_Message):
    """Asks the driver for `Exited` when the process `peer` has exited."""

    peer: str


class Exited(_Message):
    peer: str
    cause: Cause


# To and from an actor that is ending


class LastCall(_Message):
    """From the process that stops it: refuse my calls from here on."""


class Drain(_Message):
    """From the driver: finish the calls that `callers` have sent, or cancel them all, and exit."""

    cancel: bool = False
    callers: tuple[str, ...] = ()  # the one that stops it comes first


class Leaving(_Message):
    """An actor's last message. Its exit, and so `Exited`, may take a while yet."""

    cause: Cause


# Between the driver and the agent of each host's processes


class Settings(_Part):
    """What all of a runtime's processes share."""

    transports: tuple[str, ...]
    store_limit: int | None
    read_timeout: float
    host_timeout: float


class Rank(_Part):
    rank: int
    size: int
    local_rank: int
    local_size: int
    master: tuple[str, int]


class Assignment(_Part):
    """Who a process is to be."""

    actor: str | None  # None in the actor's first process
    name: str
    host: str
    cpus: float
    gpu_share: float
    gpus: list[Gpu]
    rank: Rank | None
    bundles: list[Bundle]  # all of its placement group
    bundle: int | None
    restarts: int
    restartable: bool
    named: bool


class Survey(_Message):
    """Answered by `Surveyed`."""

    id: int


class Surveyed(_Message):
    id: int
    gpus: list[Gpu]
    remark: str  # why there are not more


class HoldPort(_Message):
    """For a group's rendezvous. Answered by `PortHeld`; it is held until `FreePort`."""

    id: int


class PortHeld(_Message):
    id: int
    address: tuple[str, int]


class FreePort(_Message):
    hold: int


class Launch(_Message):
    """Answered by `Launched`."""

    id: int
    number: int
    spec: ProcessSpec
    assignment: Assignment


class Launched(_Message):
    id: int
    peer: str
    pid: int
    binding: str  # its GPUs and NUMA node, for the log


class AwaitExit(_Message):
    """Answered by `Ended` once the process has exited."""

    id: int
    peer: str


class Kill(_Message):
    peer: str


class Reap(_Message):
    """After `Ended`. Answered by `Ok` once its subprocesses are gone and its output is sent."""

    id: int
    peer: str


class Print(_Message):
    """Actors' output, from a node. Answered by `Ok` once it has been taken."""

    id: int
    stream: str
    text: str


class Boot(_Part):
    """What a new worker is handed. It holds the secret, so it is no message."""

    peer: str
    driver: str
    secret: bytes
    settings: Settings
    assignment: Assignment
    device: str
    numa_node: int | None
    max_concurrency: int | None
    max_pending: int


# Looking into a runtime


class AskStatus(_Message):
    """To the driver. Answered by `StatusReport`. Each process gets `timeout` seconds to answer."""

    id: int
    largest: int
    timeout: float


class StatusReport(_Message):
    id: int
    snapshot: StatusSnapshot


class Inspect(_Message):
    """Answered by `Inspected`."""

    id: int
    largest: int


class Inspected(_Message):
    id: int
    pid: int
    ready: bool  # it is no actor, or its __init__ has ended
    load: Load
    objects: list[ObjectRecord]


class AskHolders(_Message):
    """Answered by `Holders`: for each stored object, the peers known here to hold a ref to it."""

    id: int
    stored: list[RefId]


class Holders(_Message):
    id: int
    peers: list[list[str]]


class AskStack(_Message):
    """Answered by `Stack`."""

    id: int


class Stack(_Message):
    id: int
    text: str


class Trace(_Message):
    """To the driver: start or stop every process's recording. Answered by `Ok`."""

    id: int
    on: bool


class Record(_Message):
    """From the driver. Answered by `Ok`, after the last `Spans` if it is to stop."""

    id: int
    on: bool


class Spans(_Message):
    """To the driver."""

    peer: str
    title: str
    spans: list[Span]


class Traced(_Message):
    """From the driver, to the process that has asked for the trace."""

    spans: Spans


# Joining a runtime: `Join` and its answer come first on the connection


class Join(_Message):
    """Answered by `Welcome`, or by `Dismiss` when there will be no runtime to join."""

    release: str
    python: str
    address: tuple[str, int]  # where it listens
    host: str  # the name of its machine
    cpus: int | None  # None for a client
    name: str | None = None  # that the user gave to a node


class Welcome(_Message):
    peer: str
    driver: str
    name: str
    settings: Settings


class Depart(_Message):
    """From a client: end what I have started. Answered by `Ok` once that is gone."""

    id: int


class Dismiss(_Message):
    """To a node or a client: the runtime has ended."""

    exit_code: int | None = None  # that of the script, if `actorlite run` has seen it end


Message = (
    Refused | Ok | Ping | Call | Result | Item | Credit | Cancel | Recall | Fetch
    | Register | Registered | Release | Acknowledge
    | Lease | Grant | Declined | Stage | Staged | Verify | Done | Unmap | Trim
    | AskStats | StatsReport
    | Announce | Seek | VersionInfo | Subscribe | Part | PartsRead | Quit | Retire | Close
    | Reserve | Reserved | AskHosts | Hosts
    | Spawn | Spawned | Ready | Lookup | Found | Locate | Undo | Stop | AwaitEnd | Ended
    | Watch | Exited | LastCall | Drain | Leaving
    | AskStatus | StatusReport | Inspect | Inspected | AskHolders | Holders | AskStack | Stack
    | Trace | Record | Spans | Traced
    | Survey | Surveyed | HoldPort | PortHeld | FreePort | Launch | Launched | AwaitExit | Kill
    | Reap | Print | Join | Welcome | Depart | Dismiss
)  # fmt: skip

PLAIN_ANSWERS = (  # those that carry no refs
    Ok, Grant, Declined, Staged, StatsReport, Reserved, Hosts, Spawned, Found, Ended, Surveyed,
    PortHeld, Launched, VersionInfo, StatusReport, Inspected, Holders, Stack,
)  # fmt: skip
