import asyncio
import ctypes
import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading
import traceback

import numpy as np
import pytest

import actorlite as al
from cast import LARGE, Box, Worker, workers

pytestmark = pytest.mark.usefixtures("runtime")


def exceptions():
    class TwoArguments(Exception):
        def __init__(self, code, reason):
            super().__init__(f"{code}: {reason}")
            self.code = code

    class Reworded(ValueError):
        def __init__(self, name):
            super().__init__(f"no {name}")

    class KeywordOnly(FileNotFoundError):
        def __init__(self, *, path):
            super().__init__(2, "gone", path)

    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    yield from (TwoArguments(7, "bad"), Reworded("key"), KeywordOnly(path="/x"), Frozen(3))
    yield from (KeyError("k"), OSError(5, "io", "file"), TimeoutError(), StopAsyncIteration())
    yield from (json.JSONDecodeError("m", "doc", 1), subprocess.CalledProcessError(1, ["ls"], b"o"))
    yield from (
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        ValueError("\udc80" + "x" * 2**21),
    )
    yield from (ExceptionGroup("both", [KeyError(1)]), al.PlacementError("ours"))


async def test_an_exception_arrives_as_its_own_type_with_its_message_and_attributes():
    actor = await al.spawn(Worker)
    for error in exceptions():
        with pytest.raises(type(error)) as caught:
            await actor.fail(error)
        assert type(caught.value) is type(error)
        assert (str(caught.value), vars(caught.value)) == (str(error), vars(error))


async def test_the_remote_traceback_has_the_file_the_line_and_the_chain():
    def inner():
        try:
            {}["missing"]
        except KeyError as error:
            raise ValueError("outer") from error

    with pytest.raises(ValueError, match=r"^outer$") as caught:
        await al.call(await al.spawn(Worker), lambda _: inner())
    remote = str(caught.value.__cause__)
    assert remote in "".join(traceback.format_exception(caught.value))
    assert __file__ in remote and '{}["missing"]' in remote and "KeyError" in remote
    assert "jobs.py" not in remote


async def test_each_read_raises_a_fresh_exception():
    ref = (await al.spawn(Worker)).fail(ValueError(np.ones(LARGE)))
    first, second = await asyncio.gather(al.get(ref), al.get(ref), return_exceptions=True)
    assert first is not second and first.args[0].sum() == second.args[0].sum() == LARGE


async def test_what_cannot_be_raised_in_the_reader_arrives_as_a_remote_error():
    class Unbuildable(Exception):
        def __reduce__(self):
            return int, ("not a number",)

    def throw(_, make):
        raise make()

    async def throw_async(_, make):
        raise make()

    async def in_a_task(self, make):
        await asyncio.gather(throw_async(self, make))

    actor = await al.spawn(Worker)
    for function, make, name in [
        (throw, lambda: sys.exit(3), "SystemExit"),
        (throw_async, lambda: sys.exit(3), "SystemExit"),
        (in_a_task, lambda: sys.exit(3), "SystemExit"),
        (throw, KeyboardInterrupt, "KeyboardInterrupt"),
        (throw, StopIteration, "StopIteration"),
        (throw_async, asyncio.CancelledError, "CancelledError"),
        (throw, lambda: ValueError(threading.Lock()), "ValueError"),
        (throw, Unbuildable, "Unbuildable"),
    ]:
        with pytest.raises(al.RemoteError, match=rf"(?s)raised {name}.*Traceback.*in throw"):
            await al.call(actor, function, make)
    assert await actor.echo("alive") == "alive"


@pytest.mark.parametrize(
    ("crash", "how"),
    [
        (lambda: ctypes.string_at(0), "was killed by SIGSEGV"),
        (lambda: os._exit(3), "exited with code 3"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
    ],
)
async def test_a_crash_fails_calls_with_how_it_ended_and_its_last_output(crash, how):
    class Fragile(Worker):
        def train(self):
            print("step 41 loss 0.73")
            crash()

    actor, bystander = await al.spawn(Fragile), await al.spawn(Worker)
    pid = await actor.pid()
    earlier, waiting = [actor.echo(n) for n in range(100)], actor.after("never")
    expected = rf"(?s)Fragile \(pid {pid} on .*\) {how} before Fragile\.%s\(\).*  step 41 loss 0.73"
    with pytest.raises(al.ActorDiedError, match=expected % "train"):
        await actor.train()
    assert await asyncio.gather(*earlier) == list(range(100))
    with pytest.raises(al.ActorDiedError, match=expected % "after"):
        await waiting
    with pytest.raises(al.ActorDiedError, match=expected % "echo"):
        await actor.echo(1)
    with pytest.raises(al.ActorDiedError, match=expected % "echo"):
        await al.call(bystander, lambda _: actor.echo(1).result())
    with pytest.raises(al.ActorDiedError, match=how):
        await al.stats(actor)


@pytest.mark.parametrize("logs", ["forward", "file"])
@pytest.mark.parametrize("thread", ["main", "Python's", "native"])
async def test_the_stacks_of_a_crash_do_not_hide_its_cause(thread, logs, tmp_path):
    def deep_in(depth, function):
        return deep_in(depth - 1, function) if depth else function()

    def the_culprit():
        ctypes.CDLL(None).abort()

    def crash(_):
        libc, never = ctypes.CDLL(None), threading.Event()
        for _ in range(20):
            threading.Thread(target=deep_in, args=(10, never.wait)).start()
        print("kernel.cu:7: index out of bounds", file=sys.stderr)
        if thread == "main":
            deep_in(30, the_culprit)
        elif thread == "native":
            libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None)
        else:
            threading.Thread(target=deep_in, args=(30, the_culprit)).start()
        never.wait()

    actor = await al.options(logs=logs, env={"ACTORLITE_LOG_DIR": str(tmp_path)}).spawn(Worker)
    expected = r"(?s)SIGABRT.*index out of bounds\n  Fatal Python error: Aborted"
    with pytest.raises(al.ActorDiedError, match=expected) as caught:
        await al.call(actor, crash)
    assert ("in the_culprit" in str(caught.value)) == (thread != "native")


async def test_an_argument_that_cannot_be_pickled_is_named_at_the_call():
    actor, lock = await al.spawn(Worker), threading.Lock()
    for send, path in [
        (lambda: actor.echo(lock), r"Worker\.echo\(\): value, a lock,"),
        (lambda: actor.echo({"a": [1, Box(lock)]}), r"value\['a'\]\[1\]\.item, a lock,"),
        (lambda: actor.arguments(np.ones(LARGE), lock), r"args\[1\]"),
        (lambda: actor.arguments(guard=lock), "guard, a lock"),
        (lambda: al.call(actor, lambda _: lock), r"lock \(used by <lambda>\)"),
        (lambda: al.spawn(Box, lock), r"Box\.__init__\(\): item, a lock"),
        (lambda: al.put([lock]), r"value\[0\], a lock"),
    ]:
        with pytest.raises(al.SerializationError, match=path):
            send()
    assert await actor.echo(1) == 1


async def test_a_result_that_cannot_be_pickled_fails_only_its_call():
    actor = await al.spawn(Worker)
    with pytest.raises(al.SerializationError, match=r"result\['lock'\], a lock"):
        await al.call(actor, lambda _: {"lock": threading.Lock()})
    assert await actor.echo(1) == 1


async def test_a_value_that_cannot_be_unpickled_fails_its_call_and_frees_its_refs():
    class Missing:
        def __reduce__(self):
            return __import__, ("no_such_module",)

    actor, source = await workers(2)
    with pytest.raises(al.SerializationError, match="no_such_module"):
        await actor.echo([source.array(), Missing()])
    with pytest.raises(al.SerializationError, match="no_such_module"):
        await al.call(actor, lambda _: Missing())


def test_every_error_derives_from_the_base():
    errors = [getattr(al, name) for name in al.__all__ if name.endswith("Error")]
    assert len(errors) >= 8 and all(issubclass(error, al.ActorliteError) for error in errors)


@pytest.mark.parametrize("hook", ["__getattr__", "__getattribute__", "__str__", "__reduce__"])
async def test_an_exception_that_cannot_be_formatted_still_answers_its_call(hook):
    def broken(*_):
        raise KeyError(hook)

    def plain(_):
        raise type("Odd", (Exception,), {hook: broken})()

    async def coroutine(self):
        plain(self)

    actor = await al.spawn(Worker)
    for method in (plain, coroutine):
        try:
            await al.call(actor, method)
        except Exception as error:
            kind = type(error).__name__
            said = str(error) if kind == "RemoteError" else kind
        assert "Odd" in said
        del said
    assert await actor.echo(1) == 1
