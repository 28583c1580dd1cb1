"""Runs an actor's process, from its first line to its last."""

import asyncio
import contextlib
import fcntl
import inspect
import io
import os
import signal
import socket
import threading
from functools import partial
from typing import Any

import msgspec
import uvloop

from actorlite._calls import script_settings
from actorlite._calls.handles import Handle
from actorlite._calls.methods import has_getattr, methods_of
from actorlite._calls.process import Process
from actorlite._core import forks
from actorlite._core.threads import IoThread
from actorlite._rpc.call_clock import CallClock
from actorlite._rpc.dispatch import SHUT_DOWN
from actorlite._rpc.messages import Actor, Boot, Cause, Membership, Ready
from actorlite._serialize.by_value import child_processes, main_module
from actorlite._worker import own_device, stacks
from actorlite._worker.context import set_context
from actorlite._worker.debugger import Debugger
from actorlite._worker.introspection import Inspector
from actorlite._worker.mailbox import Mailbox
from actorlite._worker.runner import Runner
from actorlite._worker.signals import SignalHandler

_LINGER = 1.0  # seconds for peers to read our last answers and hang up


def main(encoded_boot: bytes, listener_fd: int, lifeline: int, clock_fd: int | None = None) -> None:
    clock = None if clock_fd is None else CallClock(clock_fd)
    if clock_fd is not None:
        os.close(clock_fd)
    boot = msgspec.msgpack.decode(encoded_boot, type=Boot)
    close_input()
    listener = forks.private(socket.socket(fileno=listener_fd))
    listener.set_inheritable(False)
    name, gpus = boot.assignment.name, tuple(gpu.uuid for gpu in boot.assignment.gpus)
    process = Process(
        IoThread(), boot.peer, boot.driver, boot.secret, listener, name, gpus, boot.settings
    )
    inspector = Inspector(process.objects)
    _die_with_agent(process, lifeline)
    main_module.adopt(child_processes.prepare)
    script_settings.apply(boot.script)
    stacks.allow_dumps(boot.peer)
    ending = Cause(f"{name} (pid {os.getpid()}) has failed", "\nSee its output.")
    try:
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            ending = _run(runner, process, inspector, boot, clock)
    finally:
        process.io.run(_leave, process, inspector, ending).block()
        Process.current = None
        process.io.stop(lambda: process.objects.close(readers_gone=False))
        process.io.join()


def _run(
    runner: asyncio.Runner,
    process: Process,
    inspector: Inspector,
    boot: Boot,
    clock: CallClock | None,
) -> Cause:
    async def begin() -> tuple[Mailbox, asyncio.Task[None]]:
        mailbox = Mailbox(process, boot, clock)
        inspector.debugger = Debugger(process.links, boot.assignment.name)
        mailbox.on_stop = inspector.debugger.release
        mailbox.main_task = asyncio.create_task(
            _serve(process, boot, mailbox), name="that opens the actor, and waits for its end"
        )
        inspector.mailbox = mailbox
        return mailbox, mailbox.main_task

    SignalHandler(process.links, runner.get_loop())
    mailbox, main_task = runner.run(begin())
    try:
        while not main_task.done():
            try:
                runner.get_loop().run_until_complete(main_task)
            except (SystemExit, KeyboardInterrupt):
                # asyncio lets these out of any task. The call that awaits it gets them too.
                if main_task.done() or not mailbox.busy:
                    raise
            except asyncio.CancelledError:
                if not mailbox.runner.abandoned:
                    raise RuntimeError("The actor's own main task was cancelled.") from None
        if mailbox.runner.abandoned:
            return SHUT_DOWN
        how = "was ended by SIGTERM" if mailbox.is_terminated else "was stopped by al.stop()"
        return Cause(f"{boot.assignment.name} (pid {os.getpid()}) {how}")
    finally:
        mailbox.runner.abandoned = True  # callers hear why the process ended, not "cancelled"
        mailbox.runner.close()


def close_input() -> None:
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)


def die_with(lifeline: int) -> None:
    """Have the kernel kill our process group when the lifeline closes. That needs no GIL."""
    os.set_inheritable(lifeline, False)
    with contextlib.suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _die_with_agent(process: Process, fd: int) -> None:
    _lifelines.append(forks.private(io.FileIO(fd)))
    die_with(fd)
    # For an agent that died before we got here, and for kernels that lack the above.
    process.io.call(process.io.loop.add_reader, fd, os.killpg, 0, signal.SIGKILL)


_lifelines: list[io.FileIO] = []  # open until the process is gone, atexit hooks and all


async def _serve(process: Process, boot: Boot, mailbox: Mailbox) -> None:
    runner, self_waits = mailbox.runner, process.objects.self_waits
    self_waits.thread, self_waits.task = threading.get_ident(), asyncio.current_task()
    assignment = boot.assignment
    actor = Actor(
        assignment.actor or boot.peer, assignment.name, os.getpid(), assignment.restartable, {}, []
    )
    actor.stream_ahead = boot.stream_ahead
    if (rank := assignment.rank) is not None and mailbox.lockstep is not None:
        actor.membership = Membership(rank.group, rank.rank, rank.size)
    handle = Handle[Any](actor)
    set_context(handle, boot)
    index = int(boot.device.partition(":")[2] or 0)
    if assignment.gpus and (index or (assignment.rank and assignment.rank.local_rank)):
        own_device.prefer(index)
    if assignment.gpus and boot.has_spare_cpus:
        runner.stay_awake()
    process.actor = actor.peer
    process.open()

    instance: Any = None
    job = await mailbox.init
    await job.read_arguments(process.objects)
    # One task enters and leaves the actor's context, as task groups and cancel scopes require.
    async with contextlib.AsyncExitStack() as stack:
        relayed = True
        try:
            (cls, *args), kwargs = job.take_arguments(process.objects)
            relayed = False
            actor.methods.update(methods_of(cls))
            actor.has_getattr = has_getattr(cls)
            actor.classes.extend(base.__qualname__ for base in cls.__mro__)
            if inspect.iscoroutinefunction(cls.__init__):
                plain_new = cls.__new__ is object.__new__
                instance = cls.__new__(cls) if plain_new else cls.__new__(cls, *args, **kwargs)
                await instance.__init__(*args, **kwargs)
            elif runner.has_threads:
                instance = await runner.run_plain(partial(cls, *args, **kwargs))
            else:
                instance = cls(*args, **kwargs)
            del args, kwargs
            if hasattr(cls, "__aenter__") and hasattr(cls, "__aexit__"):
                await stack.enter_async_context(instance)
            elif hasattr(cls, "__enter__") and hasattr(cls, "__exit__"):
                await stack.enter_async_context(_PlainContext(runner, instance))
            actor.methods.update(methods_of(type(instance), instance))
            actor.has_getattr = has_getattr(type(instance))
        except BaseException as error:
            if runner.abandoned:
                raise
            runner.fail(job, error, relayed)  # the spawner reads the error, then has us killed
        else:
            if mailbox.lockstep is not None and (request := mailbox.lockstep.look()):
                await request
            # The driver must know that it is ready before anyone else does.
            if assignment.named or assignment.restartable:
                links = process.links
                await links.to(links.driver).ask(Ready(links.next_id(), actor))
            self_waits.task, self_waits.opened = None, True
            runner.open(instance)
            runner.succeed(job, [handle])
            mailbox.open()
        await mailbox.drained.wait()
    del instance  # so that its finalizers run, and its files are flushed
    await runner.run_plain(partial(setattr, runner, "instance", None))


class _PlainContext:
    """Enters and leaves an actor's `with` block wherever its plain methods run."""

    def __init__(self, runner: Runner, instance: Any) -> None:
        self._run = runner.run_plain
        self._instance = instance

    async def __aenter__(self) -> None:
        await self._run(partial(type(self._instance).__enter__, self._instance))

    async def __aexit__(self, *error: Any) -> Any:
        return await self._run(partial(type(self._instance).__exit__, self._instance, *error))


async def _leave(process: Process, inspector: Inspector, cause: Cause) -> None:
    """Hand over the last refs and replies. Whoever stopped us kills us if that takes too long."""
    while process.objects.table.handing_off:
        await asyncio.sleep(0.002)
    inspector.recorder.stop()
    await process.links.take_leave(cause)
    await process.links.close(_LINGER)
