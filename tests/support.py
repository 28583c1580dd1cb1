"""Helpers for tests. Nothing here is for actors, which import only `cast`."""

import asyncio
import contextlib
import functools
import inspect
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

import actorlite as al

ROOT = Path(__file__).parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


async def eventually(check, seconds=20):
    """Poll for something that another process does in its own time, and that sends no event."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            result = check()
            result = await result if inspect.isawaitable(result) else result
            assert result
            return result
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.01)


async def stores(actor, objects):
    async def check():
        assert (await al.stats(actor)).objects == objects
        return True

    await eventually(check)


async def has_noted(actor, *entries):
    async def check():
        assert set(entries) <= set(await actor.urgent_notes())
        return True

    await eventually(check)


@contextlib.contextmanager
def signals(handler):
    """Interrupt the main thread with `handler`, after each millisecond of CPU time."""
    previous = signal.signal(signal.SIGPROF, handler)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


async def freeze(pid):
    """Stop a process, and wait for it: its threads run on until one has taken the signal."""

    def has_stopped():
        try:
            states = {psutil.Process(thread.id).status() for thread in process.threads()}
        except psutil.NoSuchProcess:  # a thread has just ended
            return False
        return states == {psutil.STATUS_STOPPED}

    process = psutil.Process(pid)
    process.suspend()
    await eventually(has_stopped)


def count_transfers(self=None):
    """Count from now on the transfers that this process starts, and return the count so far."""
    from actorlite._calls.process import Process

    engine = Process.current.objects.engine
    if not hasattr(engine, "started"):
        engine.started, start = [], engine.start
        engine.start = lambda transfer: (engine.started.append(None), start(transfer))
    return len(engine.started)


def is_mapped(tensor):
    """Whether a host tensor lies in a copy-on-write mapping of a slab."""
    address = tensor.data_ptr() if hasattr(tensor, "data_ptr") else tensor.ctypes.data
    spans = re.findall(r"(\w+)-(\w+) rw-p .*memfd:actorlite", Path("/proc/self/maps").read_text())
    return any(int(start, 16) <= address < int(stop, 16) for start, stop in spans)


def slab_bytes(*pids):
    """Count the pages that the kernel holds for the slabs that these processes have open."""
    slabs = {}
    for path in (path for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            if "memfd:actorlite " in str(path.readlink()):
                status = path.stat()
                slabs[status.st_ino] = 512 * status.st_blocks
    return sum(slabs.values())


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@functools.cache
def offline():
    """A command prefix for a network that has only loopback, where one can be made."""
    for flags in ("-n", "-rn"):
        prefix = ["unshare", flags, sys.executable, "-ISc", _LOOPBACK_UP]
        if shutil.which("unshare") and not subprocess.run([*prefix, "true"]).returncode:
            return prefix
    pytest.skip("cannot make a network namespace, and torch.distributed listens on every interface")


_LOOPBACK_UP = (
    "import fcntl, os, socket, struct, sys; "
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1)); "
    "os.execvp(sys.argv[1], sys.argv[1:])"
)


@contextlib.contextmanager
def script(folder, source, prefix=(), **options):
    """Run `source` as a user's script."""
    path = folder / "script.py"
    path.write_text(textwrap.dedent(source))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*prefix, sys.executable, "-u", path], cwd=folder, **pipes, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def run_script(folder, source, **options):
    """The script's output. It must end well, and say nothing on stderr."""
    with script(folder, source, **options) as process:
        out, err = process.communicate(timeout=150)
    assert (process.returncode, err) == (0, ""), err
    return out
