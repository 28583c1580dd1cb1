"""Reads this task's place in a job from the launcher's variables, with no I/O."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from actorlite._rpc import addresses

DEFAULT_PORT = 29411

_SLURM_PORTS = range(20000, 30000)  # below those that the kernel hands out
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch, extern and interactive steps


class Task(NamedTuple):
    rank: int
    size: int
    first: tuple[str, int]  # where rank 0 listens


def find(
    environ: Mapping[str, str], own_name: str, hosts: int | None = None, address: str | None = None
) -> Task | None:
    """Return this task's place in its job, or None if it is alone.

    `own_name` is the host's full name. `hosts` and `address` override what the launcher says.
    """
    env = {name: value.strip() for name, value in environ.items() if value.strip()}
    hosts = hosts or _number(env, "ACTORLITE_HOSTS")
    host: str | None = env.get("MASTER_ADDR")
    port = DEFAULT_PORT
    if "RANK" in env and "WORLD_SIZE" in env:  # first, as it is often run under the other two
        rank, size = _number(env, "RANK"), _number(env, "WORLD_SIZE")
        if taken := _number(env, "MASTER_PORT"):  # by torchrun's own store
            port = taken + 1 if taken < 65535 else taken - 1
    elif (step := _slurm_step(env)) is not None:
        rank = _number(env, "SLURM_PROCID")
        size = _number(env, "SLURM_STEP_NUM_TASKS") or _number(env, "SLURM_NTASKS")
        nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST")
        host = nodes and first_of_hostlist(nodes)
        port = _SLURM_PORTS[((_number(env, "SLURM_JOB_ID") or 0) * 7 + step) % len(_SLURM_PORTS)]
    elif "JOB_COMPLETION_INDEX" in env:
        rank, size = _number(env, "JOB_COMPLETION_INDEX"), _number(env, "WORLD_SIZE")
        # A pod is <job>-<index>.<subdomain>, given a headless service named as its subdomain.
        if pod := re.fullmatch(rf"([^.]+-){rank}(\..+)", own_name):
            host = host or f"{pod[1]}0{pod[2]}"
    elif (hosts or 1) > 1:
        raise ValueError(
            f"{hosts} hosts are asked for, but no launcher has given this task a rank. Run it "
            "under srun, torchrun or an indexed Job, or use `actorlite node`."
        )
    else:
        return None
    if (size := hosts or size) is None or rank is None:
        raise ValueError("The launcher does not say how many hosts there are. Pass --hosts.")
    if rank >= size:
        raise ValueError(f"This task has rank {rank}, and there are only {size} hosts.")
    if size == 1:
        return None
    if not (host := address or env.get("ACTORLITE_ADDRESS") or host):
        raise ValueError("The launcher does not name the first host. Pass --address.")
    return Task(rank, size, _with_port(host.strip(), port))


def first_of_hostlist(hostlist: str) -> str:
    """Return the first host of a Slurm list, such as "gpu03" of "gpu[03-05,9],cpu1"."""
    entry = re.match(r"(?:[^\s,\[\]]|\[[0-9][0-9,\s-]*\])+(?=[,\s]|$)", hostlist.strip())
    if entry is None:
        raise ValueError(f"Slurm's host list {hostlist[:200]!r} cannot be read. Pass --address.")
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", entry[0])


def _slurm_step(env: Mapping[str, str]) -> int | None:
    """Return the job step's number, or None in the batch script, which has a rank but is alone."""
    step = env.get("SLURM_STEP_ID") or env.get("SLURM_STEPID", "")
    return int(step) if step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP else None


def _with_port(host: str, port: int) -> tuple[str, int]:
    if host.endswith("]") or ":" not in host:
        host = f"{host}:{port}"
    elif host.count(":") > 1 and "[" not in host and "/" not in host:  # IPv6, as torchrun writes it
        host = addresses.join(host, port)
    return addresses.split("The first host's address", host)


def _number(env: Mapping[str, str], name: str) -> int | None:
    if name in env and not re.fullmatch(r"[0-9]{1,18}", env[name]):
        raise ValueError(f"{name} must be a whole number, not {env[name][:100]!r}.")
    return int(env[name]) if name in env else None
