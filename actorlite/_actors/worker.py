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

from actorlite._actors import stack_dumps
from actorlite._actors.context import set_context
from actorlite._actors.handles import Handle
from actorlite._actors.mailbox import Mailbox
from actorlite._actors.methods import methods_of
from actorlite._actors.process import Process
from actorlite._objects import script_code
from actorlite._wire import forks
from actorlite._wire.links import SHUT_DOWN
from actorlite._wire.messages import Actor, Boot, Cause, Ready
from actorlite._wire.threads import IoThread

_LINGER = 1.0  # seconds for peers to read our last answers and hang up


def main(encoded_boot: bytes, listener_fd: int, lifeline: int) -> None:
    boot = msgspec.msgpack.decode(encoded_boot, type=Boot)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    listener = forks.private(socket.socket(fileno=listener_fd))
    listener.set_inheritable(False)
    name, gpus = boot.seat.name, tuple(gpu.uuid for gpu in boot.seat.gpus)
    process = Process(
        IoThread(), boot.peer, boot.driver, boot.secret, listener, name, gpus, boot.settings
    )
    _die_with_keeper(process, lifeline)
    script_code.adopt_main()
    stack_dumps.allow(boot.peer)
    ending = Cause(f"{name} (pid {os.getpid()}) has failed", "\nSee its output.")
    try:
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            ending = _run(runner, process, boot)
    finally:
        process.io.run(_leave, process, ending).block()
        Process.current = None
        process.io.stop(lambda: process.objects.close(readers_gone=False))
        process.io.join()


def _run(runner: asyncio.Runner, process: Process, boot: Boot) -> Cause:
    async def begin() -> tuple[Mailbox, asyncio.Task[None]]:
        mailbox = Mailbox(process, boot.seat.name, boot.max_concurrency, boot.max_pending)
        mailbox.life = asyncio.create_task(
            _live(process, boot, mailbox), name="that opens the actor, and waits for its end"
        )
        process.inspector.mailbox = mailbox
        return mailbox, mailbox.life

    mailbox, life = runner.run(begin())
    try:
        while not life.done():
            try:
                runner.get_loop().run_until_complete(life)
            except (SystemExit, KeyboardInterrupt):
                # asyncio lets these out of any task. The call that awaits it gets them too.
                if life.done() or not mailbox.busy:
                    raise
            except asyncio.CancelledError:
                if not mailbox.runner.abandoned:
                    raise RuntimeError("The actor's own main task was cancelled.") from None
        if mailbox.runner.abandoned:
            return SHUT_DOWN
        return Cause(f"{boot.seat.name} (pid {os.getpid()}) was stopped by al.stop()")
    finally:
        mailbox.runner.abandoned = True  # callers hear why the process ended, not "cancelled"


def _die_with_keeper(process: Process, fd: int) -> None:
    """Have the kernel kill our process group when the lifeline closes. That needs no GIL."""
    os.set_inheritable(fd, False)
    _lifelines.append(forks.private(io.FileIO(fd)))
    with contextlib.suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)
    # For a keeper that died before we got here, and for kernels that lack the above.
    process.io.call(process.io.loop.add_reader, fd, os.killpg, 0, signal.SIGKILL)


_lifelines: list[io.FileIO] = []  # open until the process is gone, atexit hooks and all


async def _live(process: Process, boot: Boot, mailbox: Mailbox) -> None:
    runner, self_waits = mailbox.runner, process.objects.self_waits
    self_waits.thread, self_waits.task = threading.get_ident(), asyncio.current_task()
    seat = boot.seat
    actor = Actor(seat.actor or boot.peer, seat.name, os.getpid(), seat.restartable, {}, [])
    handle = Handle[Any](actor)
    set_context(handle, boot)
    process.actor = actor.peer
    process.open()

    job = await mailbox.init
    await job.read_arguments(process.objects)
    # One task enters and leaves the actor's context, as task groups and cancel scopes require.
    async with contextlib.AsyncExitStack() as stack:
        relayed = True
        try:
            (cls, *args), kwargs = job.take_arguments(process.objects)
            relayed = False
            actor.methods.update(methods_of(cls))
            actor.classes.extend(base.__qualname__ for base in cls.__mro__)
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
            if seat.named or seat.restartable:  # the driver must know before anyone else does
                links = process.links
                await links.to(links.driver).ask(Ready(links.next_id(), actor))
            self_waits.task, self_waits.opened = None, True
            runner.open(instance)
            runner.succeed(job, handle)
            mailbox.open()
        await mailbox.drained.wait()
    runner.instance = None  # so that its finalizers run, and its files are flushed


async def _leave(process: Process, cause: Cause) -> None:
    """Neither wait has a limit of its own: whoever stopped us kills us when our grace is over."""
    while process.objects.table.handing_off:
        await asyncio.sleep(0.002)
    process.recorder.stop()
    await process.links.take_leave(cause)
    await process.links.close(_LINGER)
