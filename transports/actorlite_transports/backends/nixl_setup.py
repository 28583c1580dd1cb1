"""Loads NIXL and starts an agent, with the settings that make it fast and quiet."""

import contextlib
import ctypes
import errno
import functools
import glob
import importlib.machinery
import importlib.util
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from actorlite_transports.errors import Unavailable
from actorlite_transports.memory import cuda, driver

PACKAGES = "nixl_cu13", "nixl_cu12"

# The Python wrapper sets 0, and its progress thread then spins a core while idle. The thread is
# woken by UCX's events, so this delays no read.
_PROGRESS_SLEEP_US = 100_000
_DESCRIPTORS, _ADDRESS_SPACE = 48, 512 << 20  # about what loading NIXL and starting an agent take

_DEVICES, _CARDS = "/dev/infiniband", "/sys/class/infiniband_verbs"

_starting = threading.Lock()  # guards the import, and the environment


@functools.cache
def bindings() -> Any:
    """Load NIXL's extension module without its Python wrapper.

    `import nixl` would reconfigure the logging module, which closes the user's handlers, and may
    import torch just to learn its CUDA version.
    """
    version = ctypes.c_int()
    if driver.library() is not None:
        driver.library().cuDriverGetVersion(version)
    torchs = getattr(sys.modules.get("torch.version"), "cuda", None) or ""
    packages = list(PACKAGES)
    if torchs.startswith("12.") or 0 < version.value < 13000:
        packages.reverse()
    for package in packages:
        if loaded := sys.modules.get(f"{package}._bindings"):
            return loaded
    # The wheel has a libnl of its own. If a host's RDMA drivers brought in the system's after that,
    # the two would share their tables, and crash the process as it exits.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libnl-route-3.so.200")
    for package in packages:
        if found := importlib.util.find_spec(package):
            name, folders = f"{package}._bindings", found.submodule_search_locations
            spec = importlib.machinery.PathFinder.find_spec(name, folders)
            if spec is not None and spec.loader is not None:
                module = sys.modules[name] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(module)
                return module
    raise ImportError("it is not installed; install actorlite's nixl extra: pip install nixl")


def has_rdma() -> bool:
    """Return whether UCX has anything better than TCP to reach another host by."""
    chosen = os.environ.get("UCX_TLS", "all").lower().replace(" ", "")
    names = chosen.removeprefix("^").split(",")
    listed = any(name.startswith(("all", "ib", "rc", "dc", "ud", "srd")) for name in names)
    if "ib" in names if chosen.startswith("^") else not listed:
        return False
    return any(kind != "efa" for kind in rdma_drivers())


def rdma_drivers() -> set[str]:
    """Return the kernel drivers of the RDMA cards that this process can open.

    UCX cannot read through AWS's EFA. NIXL's other back end could, but it takes our tags for CUDA's
    device numbers.
    """
    cards = map(os.path.basename, glob.glob(f"{_DEVICES}/uverbs*"))
    return {os.path.basename(os.path.realpath(f"{_CARDS}/{card}/device/driver")) for card in cards}


def check_resources() -> None:
    """Raise OSError if the process is too short of descriptors, threads or address space.

    UCX would fail without saying why, and the failure would then pass for a lasting one.
    """
    with contextlib.ExitStack() as taken:
        taken.enter_context(mmap.mmap(-1, _ADDRESS_SPACE, mmap.MAP_PRIVATE, mmap.PROT_READ))
        for _ in range(_DESCRIPTORS):
            taken.callback(os.close, os.open("/", os.O_RDONLY))
        try:
            (thread := threading.Thread(name="actorlite-nixl")).start()
        except RuntimeError as error:
            raise OSError(errno.EAGAIN, str(error)) from None
        thread.join()


def start_agent(name: str, interface: str | None, emulates: bool) -> Any:
    """Start an agent. The first one loads UCX."""
    try:
        with _starting:
            nixl = bindings()
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.useListenThread = False
        config.pthrDelay = _PROGRESS_SLEEP_US
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        with _starting, _ucx_defaults(interface, emulates):
            agent = nixl.nixlAgent(name, config)
            agent.createBackend("UCX", {})
    except Exception as error:
        raise Unavailable(f"NIXL cannot start: {error}") from None
    return agent


@contextlib.contextmanager
def _ucx_defaults(interface: str | None, emulates: bool) -> Iterator[None]:
    """Set UCX's variables for as long as the agent starts, unless the user has set them."""
    # To watch memory, UCX patches libc as it loads, and tries out the patch by moving the end of
    # the heap. That crashes a thread that is in malloc. We register all that UCX touches anyway.
    wanted = {"UCX_MEM_EVENTS": "n"}
    if not emulates:
        # Where UCX cannot read directly, the peer would send the bytes, slowly and silently.
        wanted["UCX_PROTO_EMULATION_ENABLE"] = "n"
    if interface == "lo" or (interface is not None and not has_rdma()):
        wanted["UCX_NET_DEVICES"] = interface  # UCX listens outside our handshake
    if cuda.gpus():
        # Left to itself, UCX can choose to read GPU memory through the host, at 0.4 GB/s.
        wanted["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] = "on"
        wanted["UCX_CUDA_IPC_CACHE"] = "n"  # it would keep memory that its owner has freed
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
