"""Describes a runtime to its users. The field names are the keys of `status --json`."""

import msgspec


class Gpu(msgspec.Struct, frozen=True, gc=False):
    """Describes one physical GPU."""

    uuid: str
    index: int  # as in nvidia-smi, whatever CUDA_VISIBLE_DEVICES says
    name: str
    memory: int  # bytes
    numa_node: int | None = None


class Host(msgspec.Struct, frozen=True):
    """Describes one host of the runtime, as it was when `al.cluster()` was called."""

    name: str
    cpus: int
    gpus: list[Gpu]
    free_cpus: float
    free_gpus: float


class ObjectRecord(msgspec.Struct):
    """Describes a stored object. Processes are named by `ProcessRecord.peer`."""

    number: int
    stored_in: str
    bytes: int
    devices: list[str]  # "cpu", or the UUID of a GPU
    origin: str  # what its process was doing, such as "return from Sampler.sample()"
    age_seconds: float
    revoked: bool
    readers: list[str]  # that are copying it, or have views of it
    holders: list[str] = []  # of a ref to it


class Load(msgspec.Struct):
    """These figures say how busy and how full one process is."""

    calls_queued: int
    calls_running: int
    calls_ended: int
    calls_failed: int
    calls_outgoing: int  # that it has made, and that have no answer yet
    objects: int
    stored_bytes: int
    reserved_bytes: int
    received_bytes: dict[str, int]
    held_bytes: int  # by the tensors that it has received
    memory_bytes: int  # resident, with the shared pages that it has touched
    oldest_call_seconds: float  # since its oldest unfinished call arrived; 0 if it has none
    oldest_call: str  # that call's method
    breakpoint: str  # the file and line at which it waits for a debugger


class ProcessRecord(msgspec.Struct):
    peer: str
    role: str  # "driver", "client" or "actor"
    name: str
    cls: str | None
    host: str
    pid: int | None
    state: str  # "up", "starting", "paused", "restarting", "stopping", or "silent" with no answer
    restarts: int = 0
    gpus: list[int] = []  # physical indices
    gpu_share: float = 0
    cpus: float = 0
    group: int | None = None
    bundle: int | None = None
    load: Load | None = None


class BundleRecord(msgspec.Struct):
    group: int  # numbers the placement groups that there are now
    index: int
    host: str
    gpus: list[int]
    gpu_share: float
    free_gpus: float
    cpus: float
    free_cpus: float


class StatusSnapshot(msgspec.Struct):
    address: str
    hosts: list[Host]
    bundles: list[BundleRecord]
    waiting: list[str]  # what each request that cannot be placed yet waits for
    processes: list[ProcessRecord]
    largest_objects: list[ObjectRecord]
