"""Reads this task's place in a job from the launcher's variables, with no I/O."""

import re
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from actorlite._rpc import addresses

DEFAULT_PORT = 29411

_JOB_PORTS = range(20000, 30000)  # below those that the kernel hands out
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch, extern and interactive steps

_Env = Mapping[str, str]


class Task(NamedTuple):
    rank: int  # 0 for the task that runs the script
    size: int
    first: tuple[str, int]  # where rank 0 listens


class _Place(NamedTuple):
    """Holds what one launcher says."""

    rank: int | None
    size: int | None
    host: str | None
    port: int = DEFAULT_PORT


def find(
    environ: _Env, own_name: str, hosts: int | None = None, address: str | None = None
) -> Task | None:
    """Return this task's place in its job, or None if it is alone.

    `own_name` is the host's full name. `hosts` and `address` override what the launcher says.
    """
    env = _cleaned(environ)
    hosts = hosts or _number(env, "ACTORLITE_HOSTS")
    address = (address or env.get("ACTORLITE_ADDRESS", "")).strip()
    place = next(filter(None, (read(env) for read in _LAUNCHERS)), None)
    if (place := place or _indexed_job(env, own_name, address)) is None:
        if (_most_nodes(env) or 1) > 1 and hosts != 1:
            raise ValueError("The launcher gives this task no rank. Start it through torchrun.")
        if (hosts or 1) > 1:
            raise ValueError(
                f"{hosts} hosts are asked for, but no launcher has given this task a rank. Run it "
                "under one, such as srun, torchrun or mpirun, or use `actorlite node`."
            )
        return None
    if (size := hosts or place.size) is None:
        raise ValueError("The launcher does not say how many hosts there are. Pass --hosts.")
    if place.rank is None and size > 1:
        raise ValueError("The launcher gives this task no rank. Use `actorlite node`.")
    if (rank := place.rank or 0) >= size:
        raise ValueError(f"This task has rank {rank}, and there are only {size} hosts.")
    if size == 1:
        return None
    if not (host := address or place.host or env.get("MASTER_ADDR")):
        raise ValueError("The launcher does not name the first host. Pass --address.")
    return Task(rank, size, _with_port(host, place.port))


def is_spare(environ: _Env) -> bool:
    """Return whether Kubeflow has had torchrun start several tasks here, and another is first."""
    env = _cleaned(environ)
    return "PET_NNODES" in env and "GROUP_RANK" in env and bool(_number(env, "LOCAL_RANK"))


def warnings(environ: _Env) -> Iterator[str]:
    """Yield the ways in which the launcher's defaults spoil what this host offers."""
    env = _cleaned(environ)
    local_ranks = "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"
    if "1" in map(env.get, local_ranks):
        yield (
            "Several tasks share this host, and each offers all the CPUs that it sees. "
            "Start one task on each host."
        )
    if env.get("OMPI_MCA_orte_bound_at_launch") == "1" and env.get("OMPI_COMM_WORLD_RANK") == "0":
        yield "mpirun has bound each task, and so its actors, to a few CPUs. Pass --bind-to none."


def _torch(env: _Env) -> _Place | None:
    """Read torchrun's variables, or those that Kubeflow sets for it."""
    port = DEFAULT_PORT
    if taken := _number(env, "MASTER_PORT"):  # by torchrun's own store
        port = taken + 1 if taken < 65535 else taken - 1
    host = env.get("MASTER_ADDR") or env.get("PET_MASTER_ADDR")
    if "PET_NNODES" in env and "GROUP_RANK" in env:
        return _Place(_number(env, "GROUP_RANK"), _number(env, "GROUP_WORLD_SIZE"), host, port)
    rank = _number(env, "PET_NODE_RANK", "RANK") if "PET_NNODES" in env else None
    if rank is not None and "LOCAL_RANK" not in env:  # a PyTorchJob's WORLD_SIZE counts processes
        return _Place(rank, _most_nodes(env), host, port)
    if "RANK" in env and "WORLD_SIZE" in env:
        return _Place(_number(env, "RANK"), _number(env, "WORLD_SIZE"), host, port)
    return None


def _most_nodes(env: _Env) -> int | None:
    """Return Kubeflow's count of hosts, which an elastic job gives as "least:most"."""
    return _number(_cleaned({"PET_NNODES": env.get("PET_NNODES", "").split(":")[-1]}), "PET_NNODES")


def _open_mpi(env: _Env) -> _Place | None:
    if (rank := _number(env, "OMPI_COMM_WORLD_RANK")) is None:
        return None
    size, host = _number(env, "OMPI_COMM_WORLD_SIZE"), env.get("MASTER_ADDR")
    # Open MPI 4 gives mpirun's own address. That serves if mpirun started rank 0 itself.
    mpirun = env.get("OMPI_MCA_orte_hnp_uri", "")
    found = re.search(r";tcp://([0-9.]+)", mpirun)
    if size == _number(env, "OMPI_COMM_WORLD_LOCAL_SIZE"):
        host = host or "localhost"
    elif found and (rank or env.get("OMPI_MCA_orte_local_daemon_uri") == mpirun):
        host = host or found[1]
    return _Place(rank, size, host, _job_port(zlib.crc32(env.get("PMIX_NAMESPACE", "").encode())))


def _slurm(env: _Env) -> _Place | None:
    if (step := _slurm_step(env)) is None:
        return None
    rank, size = _number(env, "SLURM_PROCID"), _number(env, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    if "MPI_LOCALNRANKS" in env and (inner := _hydra(env)):  # the step's tasks are only its proxies
        rank, size = inner[:2]
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST")
    port = _job_port((_number(env, "SLURM_JOB_ID") or 0) * 7 + step)
    return _Place(rank, size, nodes and first_of_hostlist(nodes), port)


def _hydra(env: _Env) -> _Place | None:
    """Read the variables of MPICH's mpirun, and of Intel's."""
    if (rank := _number(env, "PMI_RANK")) is None:
        return None
    size = _number(env, "PMI_SIZE")
    return _Place(rank, size, "localhost" if size == _number(env, "MPI_LOCALNRANKS") else None)


def _leader_worker_set(env: _Env) -> _Place | None:
    if "LWS_GROUP_SIZE" not in env:
        return None
    rank, size = _number(env, "LWS_WORKER_INDEX"), _number(env, "LWS_GROUP_SIZE")
    if rank is None and size != 1:
        raise ValueError(
            "This LeaderWorkerSet does not set LWS_WORKER_INDEX. Set it from the pod's label "
            "leaderworkerset.sigs.k8s.io/worker-index."
        )
    return _Place(rank, size, env.get("LWS_LEADER_ADDRESS"))


def _skypilot(env: _Env) -> _Place | None:
    if (rank := _number(env, "SKYPILOT_NODE_RANK")) is None:
        return None
    nodes = env.get("SKYPILOT_NODE_IPS", "").split()
    size = _number(env, "SKYPILOT_NUM_NODES") or len(nodes) or None
    return _Place(rank, size, nodes[0] if nodes else None)


# One that is often run under another comes before it.
_LAUNCHERS = _torch, _open_mpi, _slurm, _hydra, _leader_worker_set, _skypilot


def _indexed_job(env: _Env, own_name: str, address: str) -> _Place | None:
    """Read an indexed Job's variables. Its pods are <job>-<index>.<subdomain>.

    A JobSet makes several such Jobs, named <prefix>-<job index>, so each has a pod with index 0.
    Only one of those is first, and the ranks of the others need not differ.
    """
    if (rank := _number(env, "JOB_COMPLETION_INDEX")) is None:
        return None
    pod, _, domain = own_name.partition(".")
    of_a_set = re.compile(r"[^.]+-[0-9]+-[0-9]+")
    first, _, first_domain = address.lower().partition(":")[0].partition(".")
    job, suffix = env.get("JOB_INDEX"), f"-{rank}"
    if job and pod.endswith(f"-{job}{suffix}"):
        rank, first_pod = rank or _number(env, "JOB_INDEX"), pod.removesuffix(f"-{job}{suffix}")
        first_pod += "-0-0"
    else:
        first_pod = f"{pod.removesuffix(suffix)}-0" if pod.endswith(suffix) else ""
    is_sibling = first_domain and f"{domain}.".startswith(f"{first_domain}.")
    if is_sibling and of_a_set.fullmatch(pod) and of_a_set.fullmatch(first):
        rank = 0 if pod == first else rank or 1
    host = env.get("MASTER_ADDR") or (first_pod and domain and f"{first_pod}.{domain}")
    return _Place(rank, _number(env, "WORLD_SIZE"), host)


def first_of_hostlist(hostlist: str) -> str:
    """Return the first host of a Slurm list, such as "gpu03" of "gpu[03-05,9],cpu1"."""
    entry = re.match(r"(?:[^\s,\[\]]|\[[0-9][0-9,\s-]*\])+(?=[,\s]|$)", hostlist.strip())
    if entry is None:
        raise ValueError(f"Slurm's host list {hostlist[:200]!r} cannot be read. Pass --address.")
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", entry[0])


def _slurm_step(env: _Env) -> int | None:
    """Return the job step's number, or None in the batch script, which has a rank but is alone."""
    step = env.get("SLURM_STEP_ID") or env.get("SLURM_STEPID", "")
    return int(step) if step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP else None


def _with_port(host: str, port: int) -> tuple[str, int]:
    if host.endswith("]") or ":" not in host:
        host = f"{host}:{port}"
    elif host.count(":") > 1 and "[" not in host and "/" not in host:  # IPv6, as torchrun writes it
        host = addresses.join(host, port)
    return addresses.split("The first host's address", host)


def _job_port(job: int) -> int:
    """Return a port for a job that may share its first host with others."""
    return _JOB_PORTS[job % len(_JOB_PORTS)]


def _cleaned(environ: _Env) -> _Env:
    return {name: value.strip() for name, value in environ.items() if value.strip()}


def _number(env: _Env, *names: str) -> int | None:
    """Return the value of the first of these variables that is set."""
    for name in filter(env.__contains__, names):
        if not re.fullmatch(r"[0-9]{1,18}", env[name]):
            raise ValueError(f"{name} must be a whole number, not {env[name][:100]!r}.")
        return int(env[name])
    return None
