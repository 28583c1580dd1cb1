"""Builds the environment that a worker starts with."""

import os
import re
from collections.abc import Mapping

from actorlite._rpc.messages import Rank

# A launcher's idea of the rank is about the driver or the node. In an actor it would make
# torch.distributed, and the libraries above it, wait for ranks that do not exist.
_NOT_INHERITED = re.compile(
    rb"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|NODE_RANK|ROLE_NAME|MASTER_(ADDR|PORT)"
    rb"|TORCHELASTIC_\w+|OMPI_COMM_WORLD_\w+|PMI_(RANK|SIZE)|SLURM_(PROCID|LOCALID|NTASKS)"
    rb"|ACTORLITE_(TOKEN|RUN)"
)
_MASK = b"CUDA_VISIBLE_DEVICES"
_OF_A_RANK = b"RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT".split()
OF_ONE_WORKER = (_MASK, *_OF_A_RANK)  # it sets these itself, if it is forked from a template


def for_template(env: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """A template sees its first worker's GPUs, so that it shows if a module starts CUDA."""
    return {name: value for name, value in env.items() if name not in _OF_A_RANK}


def without_choice_of_gpus(env: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    return {**env, _MASK: b"some" * bool(env.get(_MASK))}


def for_worker(
    inherited: Mapping[bytes, bytes],
    mask: str,
    threads: float,
    rank: Rank | None,
    interface: str | None,
) -> dict[bytes, bytes]:
    """Return a worker's variables. `interface` is the one that the user has chosen, if any."""
    env = {name: value for name, value in inherited.items() if not _NOT_INHERITED.fullmatch(name)}
    ours: dict[str, object] = {"CUDA_VISIBLE_DEVICES": mask}
    if mask:
        ours["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # in which NVML counts
    if rank is not None:
        ours.update(RANK=rank.rank, WORLD_SIZE=rank.size)
        ours.update(LOCAL_RANK=rank.local_rank, LOCAL_WORLD_SIZE=rank.local_size)
        ours.update(MASTER_ADDR=rank.master[0], MASTER_PORT=rank.master[1])
    defaults: dict[str, object] = {"OMP_NUM_THREADS": max(int(threads), 1)}
    if interface is not None:
        defaults.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=f"={interface}")
    ours.update({k: v for k, v in defaults.items() if not env.get(k.encode(), b"").strip()})
    return env | {name.encode(): os.fsencode(str(value)) for name, value in ours.items()}
