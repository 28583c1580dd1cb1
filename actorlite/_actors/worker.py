"""An actor's process, from its first line to its last."""

import asyncio
import contextlib
import fcntl
import inspect
import io
import os
import signal
import socket
import threading
from typing import Any

import msgspec
import uvloop

from actorlite._actors.context import Context, set_context
from actorlite._actors.handles import Actor, Handle, methods_of
from actorlite._actors.mailbox import Mailbox
from actorlite._actors.process import Process
from actorlite._wire import forks
from actorlite._wire.messages import Boot

_LINGER = 1.0  # seconds for peers to read our last answers and hang up


def main(encoded_boot: bytes) -> None:
    boot = msgspec.msgpack.decode(encoded_boot, type=Boot)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)  # it held the secret
    listener = forks.private(socket.socket(fileno=boot.listener))
    listener.set_inheritable(False)
    gpus = tuple(gpu.uuid for gpu in boot.gpus)
    process = Process(
        boot.peer, boot.driver, boot.secret, listener, gpus, boot.routes, boot.store_limit
    )
    _die_with_driver(process, boot)
    runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
    with runner, contextlib.suppress(asyncio.CancelledError):
        runner.run(_live(process, boot))
    process.io.run(_leave, process).block()
    Process.current = None
    process.io.stop(lambda: process.objects.close(readers_gone=False))
    process.io.join()


def _die_with_driver(process: Process, boot: Boot) -> None:
    """Have the kernel kill our process group when the lifeline closes. That needs no GIL."""
    fd = boot.lifeline
    os.set_inheritable(fd, False)
    _lifelines.append(forks.private(io.FileIO(fd)))
    with contextlib.suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)
    # For a driver that died before we got here, and for kernels that lack the above.
    process.io.call(process.io.loop.add_reader, fd, os.killpg, 0, signal.SIGKILL)


_lifelines: list[io.FileIO] = []  # open until the process is gone, atexit hooks and all


async def _live(process: Process, boot: Boot) -> None:
    mailbox = Mailbox(process, boot.name, boot.max_concurrency)
    runner, self_waits = mailbox.runner, process.objects.self_waits
    self_waits.thread, self_waits.task = threading.get_ident(), asyncio.current_task()
    actor = Actor(boot.peer, boot.name, os.getpid(), {})
    handle = Handle[Any](actor)
    device = "cuda:0" if boot.gpus else "cpu"
    set_context(Context(handle, boot.name, socket.gethostname(), actor.pid, boot.gpus, device))
    process.open()

    job = await mailbox.init
    await runner.await_refs(job)
    await runner.read_arguments(job)
    # One task enters and leaves the actor's context, as task groups and cancel scopes require.
    async with contextlib.AsyncExitStack() as stack:
        relayed = True
        try:
            (cls, *args), kwargs = runner.take_arguments(job)
            relayed = False
            actor.methods.update(methods_of(cls))
            if inspect.iscoroutinefunction(cls.__init__):
                plain_new = cls.__new__ is object.__new__
                instance = cls.__new__(cls) if plain_new else cls.__new__(cls, *args, **kwargs)
                await instance.__init__(*args, **kwargs)
            else:
                instance = cls(*args, **kwargs)
            del args, kwargs
            if hasattr(cls, "__aenter__") and hasattr(cls, "__aexit__"):
                await stack.enter_async_context(instance)
            elif hasattr(cls, "__enter__") and hasattr(cls, "__exit__"):
                stack.enter_context(instance)
            actor.methods.update(methods_of(type(instance), instance))
        except BaseException as error:
            if runner.abandoned:
                raise
            runner.fail(job, error, relayed)  # the spawner reads the error, then has us killed
        else:
            self_waits.task = None
            runner.open(instance)
            runner.succeed(job, handle)
            mailbox.open()
        await mailbox.drained.wait()
    runner.instance = None  # so that its finalizers run, and its files are flushed


async def _leave(process: Process) -> None:
    """Neither wait has a limit of its own: whoever stopped us kills us when our grace is over."""
    while process.objects.table.handing_off:
        await asyncio.sleep(0.002)
    await process.links.flush()
    await process.links.close(_LINGER)
