"""Where a tensor ends up, and which route takes it there. Pure functions."""

from typing import NamedTuple

import msgspec

from actorlite_transports.errors import Unavailable
from actorlite_transports.memory.host import same_kernel
from actorlite_transports.memory.layout import Layout
from actorlite_transports.memory.region import Region

ROUTES = ("cuda_ipc", "shm", "nixl", "tcp")  # between processes
CPU = "cpu"

_BETWEEN_GPUS = ("cuda_ipc", "nixl", "shm", "tcp")  # shm would take them through the host
_WITHOUT_RDMA = ("cuda_ipc", "tcp", "shm", "nixl")  # to another host; UCX's TCP is slower than ours
_CUPY_KINDS = ("bool", "int", "uint", "float16", "float32", "float64", "complex64", "complex128")


class ReaderCapabilities(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What a reader tells the producer about itself."""

    name: str  # for errors
    host: str
    gpus: tuple[str, ...]  # the GPUs assigned to it, its own device first
    routes: tuple[str, ...]  # those that it may use
    device: str | None = None  # CPU or a GPU's UUID, when the user named one
    forced: str | None = None  # a route, when the user named one
    rdma: bool = False  # it has a network that NIXL can use and TCP cannot


class Choice(NamedTuple):
    route: str
    lands_on: str | None  # a GPU, or None for the host
    staged: bool  # the producer first copies the bytes to where `route` can reach them


def destination(layout: Layout, capabilities: ReaderCapabilities, same_process: bool) -> str | None:
    """The GPU on which the reader gets this tensor, or None for the host."""
    if capabilities.device is not None:
        fits_gpu = layout.library == "torch" or layout.dtype.startswith(_CUPY_KINDS)
        return capabilities.device if capabilities.device != CPU and fits_gpu else None
    if layout.gpu is None or layout.gpu in capabilities.gpus or same_process:
        return layout.gpu
    return capabilities.gpus[0] if capabilities.gpus else None


def choose(
    region: Region,
    target: str | None,
    capabilities: ReaderCapabilities,
    host: str,
    same_process: bool,
    rdma: bool = False,
) -> Choice:
    """The best route for bytes in `region` on `host`, to the GPU `target` or to the host."""
    if capabilities.forced is not None:
        routes = [capabilities.forced]
    elif same_process:
        routes = ["local"]
    else:
        order: tuple[str, ...] = _BETWEEN_GPUS if region.gpu and target else ROUTES
        near = capabilities.host == host or (
            order is _BETWEEN_GPUS and same_kernel(capabilities.host, host)
        )
        if not near and not (rdma and capabilities.rdma):
            order = _WITHOUT_RDMA
        routes = [route for route in order if route in capabilities.routes]
    refusals = []
    for route in routes:
        refusal = _refusal(route, region, target, (capabilities.host, host), same_process)
        if refusal is None:
            return _plan(route, region, target)
        refusals.append(f"{route} {refusal}")
    raise Unavailable("; ".join(refusals) or "no route is left")


def _refusal(
    route: str, region: Region, target: str | None, hosts: tuple[str, str], same_process: bool
) -> str | None:
    if route == "inline":
        return "carries only host tensors of a few KiB"
    if route == "local" and not same_process:
        return "works only in the process that stores the value"
    if route in ("cuda_ipc", "nixl") and same_process:
        return "works only between two processes"
    if (route == "shm" and hosts[0] != hosts[1]) or (
        route == "cuda_ipc" and not same_kernel(*hosts)
    ):
        return "needs both processes on one host"
    if route == "cuda_ipc" and (region.gpu is None or region.gpu != target):
        return "needs the tensor and its reader on one GPU"
    if route == "cuda_ipc" and region.pooled and region.handle is None:
        return "is not supported for this GPU"
    return None


def _plan(route: str, region: Region, target: str | None) -> Choice:
    on_gpu, mappable = region.gpu is not None, region.handle is not None
    if route == "local" and region.gpu == target:
        return Choice(route, target, staged=False)
    if route == "cuda_ipc":
        return Choice(route, target, staged=not mappable)
    if route == "nixl":
        # NIXL accepts GPU memory that has no IPC handle, and then reads it at 0.4 GB/s.
        return Choice(
            route, target if on_gpu else None, staged=on_gpu and not (mappable and target)
        )
    return Choice(route, None, staged=on_gpu or (route == "shm" and not mappable))
