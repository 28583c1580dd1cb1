"""Runs a *template*: a process that imports some modules once, and then forks into workers.

Its node agent sends a socket with each request. On that, the new worker gives its pid, and the
template later gives its exit code. The worker stays a zombie until the agent closes the socket, so
that the agent can never signal a pid that has been reused.
"""

import contextlib
import ctypes
import gc
import importlib
import marshal
import os
import selectors
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Iterable

from actorlite._cluster.node import sweep
from actorlite._cluster.node.processes import EXITED, REPORT, STARTED
from actorlite._core.text import clean_text
from actorlite._worker import boot
from actorlite_transports.memory import cuda

_LARGEST_REQUEST = 1 << 16
# pyarrow starts this thread, and so pandas and datasets do. jemalloc does without it after a fork.
_DISPENSABLE = "jemalloc_bg_thd"


def main(encoded_modules: bytes, requests_fd: int, lifeline: int) -> None:
    boot.close_input()
    boot.die_with(lifeline)
    requests = socket.socket(fileno=requests_fd)
    requests.set_inheritable(False)
    problem = next(filter(None, map(_import, marshal.loads(encoded_modules))), "")
    requests.send(b"!" + clean_text(problem)[-_LARGEST_REQUEST // 8 :].encode())
    if problem:
        os._exit(1)  # a thread that it has started might never end
    __import__("actorlite", fromlist=["*"])  # every public name, which each fork would import
    gc.collect()
    gc.freeze()  # or each worker's collector would write to every page that it shares
    with requests:
        request, fds = _serve(requests)
    os.close(lifeline)
    encoded_boot, fds = _become_worker(request, *fds)
    boot.main(encoded_boot, *fds)


def _import(name: str) -> str | None:
    """Import a module, and say why no worker can be forked after that, if none can."""
    advice = "Leave it out of preload=, and import it in the actor."
    try:
        importlib.import_module(name)
    except BaseException:
        return f"preload= cannot import {name!r}.\n{traceback.format_exc().rstrip()}"
    if cuda.count_if_started():
        return (
            f"{name!r} starts CUDA as it is imported, which a forked process cannot use. {advice}"
        )
    if _threads() and (threads := _threads(after_a_fork=True)):
        started = f"{name!r} starts threads as it is imported ({', '.join(sorted(threads))})"
        return f"{started}, which a fork would lose. {advice}"
    return None


def _threads(after_a_fork: bool = False) -> set[str]:
    """Return the names of the other threads. OpenBLAS ends its own at a fork, until needed."""
    if after_a_fork:
        with warnings.catch_warnings(action="ignore"):
            os.waitpid(os.fork() or os._exit(0), 0)
    names = set()
    for thread in set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm", "rb") as name:
            if sweep.is_running(thread):
                names.add(name.read().strip().decode(errors="replace"))
    return names - {_DISPENSABLE}


def _serve(requests: socket.socket) -> tuple[bytes, list[int]]:
    """Fork for each request. Only a new worker returns, with its request."""
    workers: dict[socket.socket, int] = {}
    running: set[socket.socket] = set()
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.PollSelector())  # an epoll set would be shared
        woken, waker = map(stack.enter_context, socket.socketpair())
        waker.setblocking(False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(waker.fileno()))
        for number in (signal.SIGCHLD, signal.SIGTERM):  # a launcher's SIGTERM is for the workers
            stack.callback(signal.signal, number, signal.signal(number, _ignore) or signal.SIG_DFL)
        stack.callback(_close_all, workers)
        for sock in (requests, woken):
            selector.register(sock, selectors.EVENT_READ)
        while True:
            ready = {key.fileobj for key, _ in selector.select()}
            if woken in ready:
                woken.recv(4096)
            running = {each for each in running if not _report_exit(each, workers[each])}
            for sock in [each for each in workers if each in ready]:
                running.discard(sock)
                selector.unregister(sock)
                _reap(workers.pop(sock))
                sock.close()
            if requests not in ready:
                continue
            request, fds, _, _ = socket.recv_fds(requests, _LARGEST_REQUEST, 4)
            if not request:
                os._exit(0)
            with contextlib.suppress(OSError):  # the agent sees that its socket has closed
                if not (pid := os.fork()):
                    return request, fds
                workers[sock := socket.socket(fileno=fds.pop(0))] = pid
                running.add(sock)
                selector.register(sock, selectors.EVENT_READ)
            for fd in fds:
                os.close(fd)


def _close_all(sockets: Iterable[socket.socket]) -> None:
    for sock in sockets:
        sock.close()


def _ignore(*_: object) -> None:
    pass


def _report_exit(sock: socket.socket, pid: int) -> bool:
    if (status := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | os.WNOHANG)) is None:
        return False
    with contextlib.suppress(OSError):
        code = status.si_status if status.si_code == os.CLD_EXITED else -status.si_status
        sock.send(REPORT.pack(EXITED, code))
    return True


def _reap(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)  # in case the agent has given up on its start
    os.waitpid(pid, 0)


def _become_worker(
    request: bytes, report: int, stdin: int, stdout: int, stderr: int
) -> tuple[bytes, list[int]]:
    """Take on all that a new interpreter would have been started with."""
    name, env = marshal.loads(request)
    os.setsid()
    for fd, standard in ((stdin, 0), (stdout, 1), (stderr, 2)):
        os.dup2(fd, standard)
        os.close(fd)
    _rename(name, env[sweep.MARKER])
    for key, value in env.items():
        os.environb.pop(key, None)
        if value is not None:
            os.environb[key] = value
    _reseed()
    os.write(report, REPORT.pack(STARTED, os.getpid()))
    os.close(report)
    with socket.socket(fileno=os.dup(0)) as sock:
        *fds, file = socket.recv_fds(sock, 1, 8)[1]
    with open(file, "rb") as opened:
        return marshal.load(opened)[2], fds


def _rename(name: str, marker: bytes) -> None:
    """Overwrite what /proc shows of the template's name and marker. Both were padded for this."""
    libc = ctypes.CDLL(None)
    libc.getenv.restype = ctypes.c_void_p
    *before, last = map(os.fsencode, sys.orig_argv)
    first = ctypes.c_void_p.in_dll(libc, "program_invocation_name").value or 0
    places = [
        (libc.getenv(sweep.MARKER), os.environb[sweep.MARKER], marker),
        (first + sum(len(each) + 1 for each in before), last, os.fsencode(name)),
    ]
    for address, old, new in places:
        if ctypes.string_at(address, len(old)) == old:  # or else a module has retitled the process
            ctypes.memmove(address, new[: len(old)].ljust(len(old), b"\0"), len(old))


def _reseed() -> None:
    """Do for NumPy and torch what Python's own `random` does after a fork."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
