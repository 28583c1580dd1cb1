"""Where a tensor ends up, and which route takes it there. Pure functions."""

from typing import NamedTuple

import msgspec

from actorlite_transports.interface import Unavailable
from actorlite_transports.layout import Layout
from actorlite_transports.memory import Region

ROUTES = ("cuda_ipc", "shm", "tcp")  # between processes, best first
CPU = "cpu"


class Wish(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What a reader tells the producer about itself."""

    host: str
    gpus: tuple[str, ...]  # the GPUs assigned to it, its own device first
    routes: tuple[str, ...]  # those that it may use
    device: str | None = None  # CPU or a GPU's UUID, when the user named one


class Choice(NamedTuple):
    route: str
    lands_on: str | None  # a GPU, or None for the host
    staged: bool  # the producer first copies the bytes to where `route` can reach them


def destination(layout: Layout, wish: Wish, same_process: bool) -> str | None:
    """The GPU on which the reader gets this tensor, or None for the host."""
    if wish.device is not None:
        return None if wish.device == CPU or layout.library != "torch" else wish.device
    if layout.gpu is None or layout.gpu in wish.gpus or same_process:
        return layout.gpu
    return wish.gpus[0] if wish.gpus else None


def choose(region: Region, target: str | None, wish: Wish, host: str, same_process: bool) -> Choice:
    """The best route for bytes in `region` on `host`, to the GPU `target` or to the host."""
    on_gpu = region.gpu is not None
    same_gpu = on_gpu and region.gpu == target
    if same_process:
        return Choice("local", target if same_gpu else None, staged=on_gpu and not same_gpu)
    refusals = []
    for route in wish.routes:
        if route != "tcp" and wish.host != host:
            refusals.append(f"{route} needs both processes on one host")
        elif route != "cuda_ipc":
            return Choice(route, None, staged=on_gpu)
        elif not same_gpu:
            refusals.append("cuda_ipc needs the tensor and its reader on one GPU")
        elif region.handle is None:
            refusals.append("cuda_ipc is not supported for this GPU")
        else:
            return Choice(route, target, staged=False)
    raise Unavailable("; ".join(refusals) or "no route is left")
