"""Defines the protocol: every message that one actorlite process sends to another.

A process is named by its *peer* string, "<runtime>-<number>@<host>:<port>", which is never reused.
A request carries an `id`, unique in its sender, and gets exactly one answer with that `id`: the
one named in its docstring, or `Refused`. Change `VERSION` with any change here, to the
handshake, or to the structs that these messages import.
"""

import enum
from typing import Literal

import msgspec

from actorlite import _errors
from actorlite._core.text import clean_text
from actorlite._core.timeline import Span
from actorlite._rpc.records import Gpu as Gpu
from actorlite._rpc.records import Host as Host
from actorlite._rpc.records import Load, ObjectRecord, StatusSnapshot

VERSION = 11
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
    """Carries an exception in a message."""

    kind: str
    message: str
    traceback: str = ""  # set when the user's code raised it
    relayed: bool = False  # see `MethodRaised`

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, _errors.MethodRaised):
            return cls(error.kind, "", error.traceback, error.relayed)
        kind = ConnectionError if isinstance(error, ConnectionError) else type(error)
        if kind in (*_errors.BY_NAME.values(), *_BUILT_IN.values()):
            text = error.args[0] if len(error.args) == 1 else error  # str() would quote a key
            return cls(kind.__name__, clean_text(str(text)))
        return cls("ActorliteError", clean_text(f"{type(error).__name__}: {error}"))

    def error(self) -> Exception:
        if self.traceback:
            return _errors.MethodRaised(self.kind, self.traceback, self.relayed)
        kind: type[Exception] = _BUILT_IN.get(self.kind) or _errors.BY_NAME[self.kind]
        return kind(self.message)


class Refused(_Message):
    id: int
    failure: Failure
    stopping: bool = False  # so all further calls will be refused too


class Ok(_Message):
    id: int


class Ping(_Message):
    """Asks for an `Ok`, which follows all that the peer has sent so far."""

    id: int


# Calls


class Payload(_Part):
    """Carries a value. Its refs are outside the pickle, so that they count even while unread."""

    pickle: bytes  # empty if it is so large that it is stored, after the tensors
    refs: tuple[RefId, ...] = ()
    stored: RefId | None = None  # the object that holds its tensors
    handoff: int = 0  # if not 0, the sender has pinned the refs and awaits `Acknowledge`
    descriptor: bytes = b""  # of the stored object, unless it is large; see _data/descriptors.py


Value = bytes | Payload  # a value that has no refs and no stored tensors is only its pickle


class Target(enum.IntEnum):
    METHOD = 0
    INIT = 1  # the class is the first argument
    FUNCTION = 2  # the function is the first argument
    ASYNC_FUNCTION = 3


class Loan(_Part):
    """Lends the ref of one unfinished call to another call; see _refs/forwarding.py."""

    id: int
    number: int  # of the ref
    consumer: str
    call: int  # that has the ref as an argument


class Choice(_Part):
    """Says how to read a ref argument, when that is not simply its whole value."""

    view: bool
    keys: bytes  # the pickle of those that lead to an item, or empty


class Ticket(_Part):
    """Names one call to several ranks of a group, among its sender's. Each rank gets the same."""

    number: int
    ranks: tuple[int, ...]  # in order, or empty for them all
    needs_all_votes: bool  # or else the leader's is enough; see _worker/turns.py


class Call(_Message):
    """Asks an actor to run a method. The answer is `Result`, and (sender, id) is the ref's id."""

    id: int
    name: str
    arguments: Value  # (args, kwargs)
    target: Target = Target.METHOD
    # Arguments to replace by their values: (position or keyword, index in `arguments.refs`).
    awaited: tuple[tuple[int | str, int], ...] = ()
    unfinished: bool = False  # one of those may have no value yet, and later calls may overtake
    urgent: bool = False
    streams: bool = False  # `Item`s come before the answer
    # Indices in `arguments.refs` of the sender's refs whose outcomes will come without a `Fetch`.
    promised: tuple[int, ...] = ()
    # The indices above count these refs too, although they are left out of `arguments.refs`.
    loans: tuple[tuple[int, Loan], ...] = ()
    choices: dict[int | str, Choice] | None = None  # by position or keyword
    ticket: Ticket | None = None
    is_late: bool = False  # a pool has held it, so calls that were sent before it may wait for it


class Result(_Message):
    id: int
    value: Value | None  # with a failure: the exception, if it could be pickled
    failure: Failure | None = None


class Item(_Message):
    call: int
    value: Value


class Credit(_Message):
    """A stream's reader has taken this many more items."""

    call: int
    items: int


class Cancel(_Message):
    """Asks an actor to cancel a call of the sender's. `Ok` comes once the call has ended."""

    id: int
    call: int


class Recall(_Message):
    """Asks a ref's owner to cancel its call. `Ok` comes once the call has ended."""

    id: int
    call: int


class Fetch(_Message):
    """Asks a ref's owner for its outcome. The answer is `Result`, once there is one."""

    id: int
    number: int


# Lockstep: the rules are in _worker/turns.py.


class Abandon(_Message):
    """Tells a rank that no call will come with this ticket, unless it has come already."""

    ticket: Ticket


class Unread(_Message):
    """Tells a rank that its stream has been dropped, though another rank's may still be read."""

    call: int


class Vote(_Message):
    """Tells the leader that a rank is ready to run a call, or why it will not."""

    caller: str
    ticket: Ticket
    rank: int
    objection: Failure | None = None
    is_change: bool = False  # it had voted for the call


class Action(enum.IntEnum):
    START = 0  # the call
    SKIP = 1  # it
    STEP = 2  # its generator, until `count` steps have been taken in all
    CANCEL = 3  # it, after its start
    BATCH = 4  # the calls that wait for a batched method, for the `count`th time
    DISOWN = 5  # a lost caller's calls after this one, which have not reached the sender
    RELEASE = 6  # every call, as the leader has ended; each rank gives itself this turn


class Turn(_Message):
    """Gives a rank the next thing to do, in the leader's order."""

    action: Action
    key: tuple[str, int]  # a caller and a ticket's number; or a batched method's name, and 0
    count: int = 0
    failure: Failure | None = None  # of a call that is skipped, or has timed out


class Propose(_Message):
    """Asks the leader to give these ranks a turn."""

    ranks: tuple[int, ...]
    turn: Turn


class WantLockstep(_Message):
    """Tells the driver that the sender's group is to be in lockstep. The answer is `Ok`."""

    id: int


class HoldCalls(_Message):
    """Asks a rank to start no further group call until `BeginLockstep`. The answer is `Held`."""

    id: int


class Held(_Message):
    id: int
    unordered: dict[str, int]  # by caller: the last ticket that it has dealt with by itself
    age: float  # if it has sent `WantLockstep`: seconds since the call that led to that arrived


class BeginLockstep(_Message):
    """Tells a rank where the others are, and which calls came too early. The answer is `Ok`."""

    id: int
    peers: list[str]
    unordered: dict[str, int]  # on any rank


# Forwarding: the rules are in _refs/forwarding.py.


class Forward(_Message):
    """Asks an actor to send the value of a lent ref to its consumer too."""

    loan: Loan


class Forwarded(_Message):
    owner: str
    loan: int
    value: Value


class Unforwarded(_Message):
    """Tells a ref's owner that the producer has no value to send to the consumer."""

    loan: Loan


class Handover(_Message):
    """Replaces a loan by a counted ref, whose outcome the owner has."""

    loan: Loan
    ref: Value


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
    """Asks a producer to keep an object until `Done` or the reader's exit. The answer is `Grant`.

    It is sent again with the same `lease` if the reader needs other exports.
    """

    id: int
    lease: int
    number: int
    reader: str  # its name, for errors
    views: bool  # the reader may keep the memory itself
    describe: bool
    exports: list[tuple[int, str]]  # (buffer, route)
    pinned: bool = False  # the reader has begun under a pin, which it keeps until the answer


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
    """Asks for (buffer, offset, nbytes) ranges to be put in a window. The answer is `Staged`."""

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
    """Asks a producer to answer `Ok` if no tensor of an object is known to have changed."""

    id: int
    lease: int  # 0 if the reader has it pinned
    number: int


class Done(_Message):
    lease: int
    still_seen: bool = False  # by a forked child, so the memory must never be reused


class Unmap(_Message):
    """Asks a reader to unmap regions that the sender wants to free, and then to answer `Ok`."""

    id: int
    regions: list[int]


class Trim(_Message):
    """Asks a process to give its unused slabs back to the system, and then to answer `Ok`."""

    id: int


class AskStats(_Message):
    """Asks a process for its store's figures. The answer is `StatsReport`."""

    id: int


class StatsReport(_Message):
    id: int
    objects: int
    nbytes: int
    reserved: int
    received: dict[str, int]
    held: int
    counters: dict[str, int]  # of the transports


# Weight channels. The process that made one holds its version table.


class Stamp(msgspec.Struct, array_like=True, frozen=True, order=True, gc=False):
    """Names a publish by the call to several ranks that has made it."""

    callees: tuple[str, tuple[int, ...]]  # the group, and the ranks of the ticket
    caller: str
    ticket: int
    count: int  # of that call's publishes to the channel


class MetaSummary(_Part):
    digest: bytes  # the same for equal values
    text: str  # for errors


class Announce(_Message):
    """Tells the version table of a publish. `Numbered` comes once all its ranks have."""

    id: int
    channel: int
    version_id: int  # the publisher's own number for it
    readers: int | None  # with some it is *live*: no snapshot, and gone once they have it
    ranks: int
    group: str  # of actors, that the sender is in, if any
    rank: int  # in that
    name: str
    host: str
    meta: MetaSummary | None
    stamp: Stamp | None
    timeout: tuple[float, float] | None  # the user's, and what is left of it
    failure: str = ""  # why this rank has nothing to publish after all


class Numbered(_Message):
    id: int
    version: int


class Withdraw(_Message):
    """Tells a publisher that another rank of its live version has failed."""

    channel: int
    version_id: int
    reason: str


class Seek(_Message):
    """Asks the version table for a newer version. `VersionInfo` comes unless the sender quits."""

    id: int
    channel: int
    newer_than: int
    host: str
    is_exact: bool  # the next one is wanted, even if it is old or withdrawn


class PublisherInfo(_Part):
    peer: str
    version_id: int
    name: str
    host: str


class VersionInfo(_Message):
    id: int
    version: int
    publishers: list[PublisherInfo]
    is_live: bool
    seats: tuple[int, int]  # the reader's number on its host, and that host's among the readers'


class Subscribe(_Message):
    """Asks a publisher for a version's `Part`s. An `Ok` means that the version has gone."""

    id: int
    channel: RefId
    version: int
    version_id: int
    ranks: int
    known: int  # the key of the manifest that the reader has
    or_newer: bool
    holds: bool  # it is no reader: it wants one part with no bytes, and the version kept


class Part(_Message):
    subscription: int
    version: int
    key: int  # of the whole manifest; 0 if each part brings its own share of it
    manifest: bytes  # empty if the reader has it
    stored: int  # the object that holds the bytes, if there are any
    descriptor: bytes  # of that object
    last: bool
    attachment: bytes  # the pickle of the extra state in the last, or for a holder that of `meta`


class PartsRead(_Message):
    """Asks a publisher to answer `Ok` if all that the reader has copied is of one version."""

    id: int  # 0 asks for no answer
    subscription: int
    parts: int  # that it is done with


class Quit(_Message):
    """Gives up an `Announce`, a `Seek` or a `Subscribe`."""

    request: int
    reason: str


class RelayId(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Names some bytes of one publisher's part, which readers on one host fetch only once."""

    channel: RefId
    publisher: str
    version: int
    part: int
    digest: bytes  # of which bytes they are


class ClaimRelay(_Message):
    """Asks a publisher who is to fetch these bytes for a host. The answer is `RelayClaimed`."""

    id: int
    relay: RelayId
    host: str


class RelayClaimed(_Message):
    id: int
    peer: str  # the first that asked, or empty if the reader has nobody to share them with


class AskRelay(_Message):
    """Asks a reader for bytes that it is fetching. `Relayed` comes when that has ended."""

    id: int
    relay: RelayId


class Relayed(_Message):
    id: int
    stored: int  # 0 if it does not have them
    descriptor: bytes


class DropRelays(_Message):
    """Tells a reader that no other will ask for the first parts of the sender's version, or any."""

    channel: RefId
    version: int
    parts: int | None


class Retire(_Message):
    """Asks a publisher to free its versions before this one, or all, and then to answer `Ok`."""

    id: int
    channel: int
    before: int | None


class Close(_Message):
    """Closes a channel. `Ok` comes once every process has freed its share of it."""

    id: int
    channel: int


# Queues. The process that made one is its home; the rules are in _queues/state.py.


class Enqueue(_Message):
    """Asks a queue's home to add an item once there is room. The answer is `Enqueued`."""

    id: int
    queue: int
    value: Value
    version: int | float | None
    timeout: float | None


class Enqueued(_Message):
    id: int


class Dequeue(_Message):
    """Asks a queue's home to lend the sender some items. The answer is `Dequeued`."""

    id: int
    queue: int
    count: int
    min_version: int | float | None
    timeout: float | None
    confirmed: list[int]  # as in `Confirm`


class Dequeued(_Message):
    id: int
    values: list[Value]


class Confirm(_Message):
    """Tells a queue's home that the sender has the items of these requests for good."""

    queue: int
    requests: list[int]


class GiveUp(_Message):
    """Ends a request to a queue's home. Any items that it has been lent go back, but for these."""

    queue: int
    request: int
    used: tuple[int, ...] = ()  # by position
    lost: tuple[int, ...] = ()


class CloseQueue(_Message):
    """Asks a queue's home to take no more items, and then to answer `Ok`."""

    id: int
    queue: int


class AskQueue(_Message):
    """Asks a queue's home for a `QueueReport`."""

    id: int
    queue: int


class QueueReport(_Message):
    id: int
    size: int
    dropped: int
    lost: int


# Placement


class Bundle(msgspec.Struct, frozen=True):
    """A bundle is CPUs and GPUs on one host, reserved as part of a placement group."""

    index: int
    host: str
    gpus: list[Gpu]
    group: RefId  # its creator, and the id of the `Reserve`

    def __hash__(self) -> int:
        return hash((self.group, self.index))


class Reserve(_Message):
    """Asks the driver for a placement group. The answer is `Reserved`."""

    id: int
    bundles: list[tuple[float, float]]  # (cpus, gpus)
    strategy: str
    timeout: float | None


class Reserved(_Message):
    id: int
    bundles: list[Bundle]


class AskHosts(_Message):
    """Asks the driver for the runtime's hosts. The answer is `Hosts`."""

    id: int


class Hosts(_Message):
    id: int
    hosts: list[Host]


# The life of an actor: requests to the driver


class Method(_Part):
    parameters: tuple[str, ...] = ()  # the positional ones, for messages
    streams: bool = False
    urgent: bool = False
    is_certain: bool = True  # or else only the call will show whether it is callable


class Membership(_Part):
    """Places an actor in a group that is in lockstep, or may come to be."""

    group: str
    rank: int
    size: int


class Actor(_Part):
    """Holds what a handle knows about its actor."""

    peer: str  # its first process, which names it through every restart
    name: str
    pid: int
    restartable: bool
    methods: dict[str, Method]
    classes: list[str]  # the qualified names of its class and the bases
    has_getattr: bool = False  # so any public name may be a method
    stream_ahead: int = 1
    membership: Membership | None = None


class LogHandler(_Part):
    level: int
    to_stdout: bool = False
    format: str | None = None
    date_format: str | None = None
    style: str = "%"


class ScriptSettings(_Part):
    """Holds what a script sets for its whole process. Loggers go by name, and the root by ""."""

    argv: list[bytes]
    levels: dict[str, int]
    handlers: dict[str, LogHandler]
    disabled: int


class ProcessSpec(_Part):
    """Says how to start an actor's process, on whichever host."""

    env: dict[bytes, bytes]
    inherited_env: dict[bytes, bytes] | None  # the driver's, for its own host, if it is the spawner
    path: list[bytes]
    cwd: bytes
    python: bytes | None
    prefix: list[bytes]
    mask_gpus: bool | Literal["group"]
    numa: bool
    logs: str
    max_concurrency: int | None
    max_pending: int
    threads: int | None
    stream_ahead: int
    script: ScriptSettings
    store_limit: int | None
    memory_limit: int | None
    call_timeout: float | None
    preload: list[str] | None
    runs_tasks: bool


class Where(_Part):
    group: RefId | None = None
    bundles: list[int] | None = None  # of that group; None for all
    inherited: bool = False  # from the spawner, and not asked for
    host: str | None = None
    timeout: float | None = None


class Spawn(_Message):
    """Asks the driver to start an actor or a group.

    After the answer `Spawned`, the sender calls `__init__` itself. The answer `Found` means that an
    actor of this name was there already.
    """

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
    lockstep: bool | None
    inits: list[Call]  # for the driver to repeat after a crash: one for all ranks, or for each


class LeaseWorker(_Message):
    """Asks the driver for a task worker and its CPUs, until `Undo`. The answer is `Spawned`."""

    id: int
    spawn: Spawn  # that would start one
    near: str  # the address of the host that it had best be on
    pool: int = 0  # the same for the leases that serve one queue
    is_first: bool = False  # of those, so that tasks are waiting for it


class WantWorker(_Message):
    """Asks for a lease back soon, since another process is waiting for CPUs."""

    lease: int


class LendCpus(_Message):
    """Tells the driver that a worker's task has begun or ceased to wait for a ref."""

    is_lending: bool


class MayRetire(_Message):
    """Asks an idle task worker to answer `Ok` if no other process relies on it."""

    id: int


class Define(_Message):
    """Tells a task worker which function the sender's next calls are to run."""

    function: int
    pickle: bytes  # empty if the worker has it
    is_async: bool
    is_constant: bool  # so the worker need not unpickle it for each call


class Forget(_Message):
    """Has a task worker drop the functions that the sender has defined."""


class TakeBack(_Message):
    """Has a task worker drop the sender's calls that have not begun. The answer is `TakenBack`."""

    id: int


class TakenBack(_Message):
    id: int
    calls: list[int]


class Spawned(_Message):
    id: int
    peers: list[str]  # by rank


class Ready(_Message):
    """Tells the driver that a named or restartable actor's `__init__` has ended well."""

    id: int
    actor: Actor


class Lookup(_Message):
    """Asks the driver for the actor of this name. The answer is `Found`."""

    id: int
    name: str


class Found(_Message):
    id: int
    actor: Actor


class Locate(_Message):
    """Asks the driver where a restartable actor now is.

    The answer is `Spawned` once it is ready in a process other than `lost`, or `Ended` if it has
    ended for good.
    """

    id: int
    actor: str
    lost: str | None


class LocateRanks(_Message):
    """Asks the driver where a restartable actor's whole group is. The answer is `RanksLocated`.

    For a group in lockstep, that comes once every rank is ready in a process that is not `lost`.
    """

    id: int
    actors: list[str]  # some of its ranks
    lost: list[str]


class RanksLocated(_Message):
    id: int
    peers: dict[int, str]  # of the ranks that take calls now


class Undo(_Message):
    """Ends a `Spawn` or `Reserve`, however far it got. `Ok` comes once nothing is left."""

    id: int
    request: RefId


class Stop(_Message):
    """Asks the driver to drain an actor, and kill it after `grace`. `Ok` comes once it is gone."""

    id: int
    actor: str
    grace: float | None  # None: this is al.kill


class Cause(_Part):
    """Says why a process can no longer be reached."""

    event: str  # a clause: "Learner (pid 41 on gpu-3) was killed by SIGKILL"
    details: str = ""  # what to do about it, and its last output
    shutdown: bool = False
    exit_code: int | None = None
    limit: str = ""  # the option for which its host has killed it, if any
    overdue: RefId | None = None  # the call that ran past `call_timeout`
    last_begun: RefId | None = None  # of a task worker's calls, if its host could tell


class AwaitEnd(_Message):
    """Asks the driver to answer `Ended` once the actor has ended for good."""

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
    """Tells an actor to refuse any later call from the sender, which is stopping it."""


class Drain(_Message):
    """Tells an actor to finish the calls that `callers` have sent, or cancel them all, and exit."""

    cancel: bool = False
    callers: tuple[str, ...] = ()  # the one that stops it comes first
    terminated: bool = False  # this is for its own SIGTERM


class Terminated(_Message):
    """Tells the driver of an actor's or a node's SIGTERM.

    `Ok` means that the script has a handler, and will end it. Otherwise a node leaves, and an actor
    gets a `Drain`.
    """

    id: int
    again: bool


class Leaving(_Message):
    """This is an actor's last message. Its exit, and so `Exited`, may take a while yet."""

    cause: Cause


# Between the driver and the agent of each host's processes


class Settings(_Part):
    """All of a runtime's processes share these settings."""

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
    gpus: list[Gpu]  # that it sees, with mask_gpus="group"
    group: str  # names the group through every restart
    lockstep: bool | None  # None: once a rank has a process group


class Assignment(_Part):
    """Tells a new process which actor it is, and what resources it has."""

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
    """Asks a node agent for its host's GPUs. The answer is `Surveyed`."""

    id: int


class Surveyed(_Message):
    id: int
    gpus: list[Gpu]
    remark: str  # why there are not more


class HoldPort(_Message):
    """Asks a node agent to hold a rendezvous port until `FreePort`. The answer is `PortHeld`."""

    id: int


class PortHeld(_Message):
    id: int
    address: tuple[str, int]


class FreePort(_Message):
    hold: int


class Launch(_Message):
    """Asks a node agent to start a worker. The answer is `Launched`."""

    id: int
    number: int
    spec: ProcessSpec
    assignment: Assignment


class CancelLaunch(_Message):
    """Has a `Launch` refused if it is still waiting for a template, whose imports may hang."""

    launch: int


class Launched(_Message):
    id: int
    peer: str
    pid: int
    binding: str  # its GPUs and NUMA node, for the log


class AwaitExit(_Message):
    """Asks a node agent to answer `Ended` once the process has exited."""

    id: int
    peer: str


class Kill(_Message):
    peer: str


class Reap(_Message):
    """Asks a node agent to end an exited worker's subprocesses, send its output, and
    answer `Ok`.
    """

    id: int
    peer: str


class Print(_Message):
    """Carries actors' output from a node to the driver, which answers `Ok` once it has taken it."""

    id: int
    stream: str
    text: str


class Boot(_Part):
    """A new worker is handed this as it starts. It holds the secret, so it is not a message."""

    peer: str
    driver: str
    secret: bytes
    settings: Settings
    assignment: Assignment
    device: str
    numa_node: int | None
    has_spare_cpus: bool  # its host has so many that one may spin for each GPU actor
    max_concurrency: int | None
    max_pending: int
    threads: int | None
    stream_ahead: int
    script: ScriptSettings
    call_timeout: float | None
    runs_tasks: bool


# Looking into a runtime


class AskStatus(_Message):
    """Asks the driver for a `StatusReport`. Each process gets `timeout` seconds to answer."""

    id: int
    largest: int
    timeout: float


class StatusReport(_Message):
    id: int
    snapshot: StatusSnapshot


class Inspect(_Message):
    """Asks a process for its load and its largest objects. The answer is `Inspected`."""

    id: int
    largest: int


class Inspected(_Message):
    id: int
    pid: int
    ready: bool  # it is no actor, or its __init__ has ended
    load: Load
    objects: list[ObjectRecord]


class AskHolders(_Message):
    """Asks which peers are known to hold a ref to each stored object. The answer is `Holders`."""

    id: int
    stored: list[RefId]


class Holders(_Message):
    id: int
    peers: list[list[str]]


class AskStack(_Message):
    """Asks a process what its threads and calls are doing. The answer is `Stack`."""

    id: int


class Stack(_Message):
    id: int
    text: str


class Debug(_Message):
    """Gives an actor's debugger a line, or with None attaches. The answer is `DebugOutput`."""

    id: int
    line: str | None


class DebugOutput(_Message):
    id: int
    text: str  # which ends with the next prompt, unless it is over
    is_over: bool


class Trace(_Message):
    """Asks the driver to start or stop every process's recording, and then to answer `Ok`."""

    id: int
    on: bool


class Record(_Message):
    """Tells a process to start or stop recording. On a stop, `Ok` follows its last `Spans`."""

    id: int
    on: bool


class Spans(_Message):
    """Carries a process's recorded spans to the driver."""

    peer: str
    title: str
    spans: list[Span]


class Traced(_Message):
    """Carries spans from the driver to the process that has asked for the trace."""

    spans: Spans


# Joining a runtime: `Join` and its answer come first on the connection


class Join(_Message):
    """Asks to join a runtime. The answer is `Welcome`, or `Dismiss` if there will be no runtime."""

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
    """Asks the driver to end all that this client has started, and then to answer `Ok`."""

    id: int


class Dismiss(_Message):
    """Tells a node or a client that the runtime has ended."""

    exit_code: int | None = None  # that of the script, if `actorlite run` has seen it end


Message = (
    Refused | Ok | Ping | Call | Result | Item | Credit | Cancel | Recall | Fetch
    | Abandon | Unread | Vote | Turn | Propose | WantLockstep | HoldCalls | Held | BeginLockstep
    | Forward | Forwarded | Unforwarded | Handover | Register | Registered | Release | Acknowledge
    | Lease | Grant | Declined | Stage | Staged | Verify | Done | Unmap | Trim
    | AskStats | StatsReport
    | Announce | Numbered | Withdraw | Seek | VersionInfo | Subscribe | Part | PartsRead | Quit
    | ClaimRelay | RelayClaimed | AskRelay | Relayed | DropRelays | Retire | Close
    | Enqueue | Enqueued | Dequeue | Dequeued | Confirm | GiveUp | CloseQueue | AskQueue
    | QueueReport | Reserve | Reserved | AskHosts | Hosts
    | LeaseWorker | WantWorker | LendCpus | MayRetire | Define | Forget | TakeBack | TakenBack
    | Spawn | Spawned | Ready | Lookup | Found | Locate | Undo | Stop | AwaitEnd | Ended
    | LocateRanks | RanksLocated | Watch | Exited | LastCall | Drain | Terminated | Leaving
    | AskStatus | StatusReport | Inspect | Inspected | AskHolders | Holders | AskStack | Stack
    | Debug | DebugOutput | Trace | Record | Spans | Traced
    | Survey | Surveyed | HoldPort | PortHeld | FreePort | Launch | CancelLaunch | Launched
    | AwaitExit | Kill | Reap | Print | Join | Welcome | Depart | Dismiss
)  # fmt: skip

OF_TRANSFERS = frozenset({  # bytes are waiting to move until the I/O thread has acted on these
    Fetch, Register, Registered, Lease, Grant, Stage, Staged, Verify,
    Announce, Numbered, Seek, VersionInfo, Subscribe, Part, PartsRead,
    ClaimRelay, RelayClaimed, AskRelay, Relayed,
})  # fmt: skip

PLAIN_ANSWERS = (  # those that carry no refs
    Ok, Grant, Declined, Staged, StatsReport, Reserved, Hosts, Spawned, Found, Ended, Surveyed,
    PortHeld, Launched, VersionInfo, StatusReport, Inspected, Holders, Stack, DebugOutput, Held,
    RanksLocated, Enqueued, QueueReport, Numbered, RelayClaimed, Relayed, TakenBack,
)  # fmt: skip
