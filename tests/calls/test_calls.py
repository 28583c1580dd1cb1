import asyncio
import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import os
import pickle
import socket
import sys
import threading
import typing

import anyio
import pytest
import uvloop

import actorlite as al
from actorlite._calls.process import Process
from actorlite._rpc.messages import Fetch
from cast import Box, Worker, workers
from support import eventually, signals

pytestmark = pytest.mark.usefixtures("runtime")


class Unrelated:
    def echo(self, value):
        return "unrelated"


class Echoes(typing.Protocol):
    def echo(self, value): ...


async def test_values_keep_their_exact_types():
    Point = collections.namedtuple("Point", "x y")
    Colour = enum.IntEnum("Colour", "RED")
    values = [None, True, 2**200, -0.5, 1j, "é\udc80", b"b", bytearray(b"a"), (1, [2, {3}])]
    values += [frozenset({1}), {(1, 2): range(3)}, Point(1, 2), Colour.RED, Box((1,))]
    values += [collections.OrderedDict(a=1), collections.deque([1], 2), int]
    actor = await al.spawn(Worker)
    for value in values:
        back = await actor.echo(value)
        assert (type(back), back) == (type(value), value)


async def test_our_own_parameter_names_are_free_for_users():
    class Takes:
        def __init__(this, cls, self):
            this.got = cls, self

    actor = await al.spawn(Takes, cls=1, self=2)
    assert await al.call(actor, lambda it, actor, fn: (*it.got, actor, fn), actor=3, fn=4) == (
        1,
        2,
        3,
        4,
    )
    assert await (await al.spawn(Worker)).arguments(1, self=2) == ((1,), {"self": 2})


async def test_a_handle_has_no_public_name_of_its_own():
    class Engine:
        def stop(self):
            return "mine"

        @staticmethod
        def static(x):
            return x

        @classmethod
        def named(cls):
            return cls.__name__

        @property
        def broken(self):
            raise RuntimeError("properties are never run")

    actor = await al.spawn(Engine)
    assert dir(actor) == ["named", "static", "stop"]
    assert [name for name in dir(al.Handle) if not name.startswith("_")] == []
    assert [await actor.stop(), await actor.static(1), await actor.named()] == ["mine", 1, "Engine"]


async def test_an_unknown_method_is_an_attribute_error_with_the_closest_name():
    actor = await al.spawn(Worker)
    with pytest.raises(AttributeError, match=r"Worker has no method 'ecko'\. Did you mean 'echo'"):
        actor.ecko(1)
    with pytest.raises(AttributeError, match=r"al\.kill\(actor\)"):
        actor.kill()


async def test_call_dispatches_a_method_by_name_and_runs_any_other_function():
    class Loud(Worker):
        def echo(self, value):
            return value.upper()

    def echo(self, value):
        return type(self).__name__, value

    async def later(self):
        await asyncio.sleep(0)
        return self.kept

    actor = await al.spawn(Loud, 7)
    assert await al.call(actor, Worker.echo, "a") == "A"
    assert await al.call(actor, echo, actor.echo("a")) == ("Loud", "A")
    assert await al.call(actor, later) == [7]
    assert await al.call(actor, functools.partial(echo, value=1)) == ("Loud", 1)
    shout = functools.wraps(Worker.echo)(lambda self, value: self.echo(value) + "!")
    assert await al.call(actor, shout, "a") == "A!"
    assert await al.call(actor, Unrelated.echo, "a") == "unrelated"
    assert await al.call(actor, Echoes.echo, "a") == "A"
    with pytest.raises(TypeError, match="takes an actor's handle"):
        al.call(Worker, Worker.echo)
    with pytest.raises(TypeError, match=r"Cls\.method or a function"):
        al.call(actor, "echo")


async def test_all_of_an_actors_code_runs_on_its_main_thread_in_one_loop():
    def where():
        return threading.current_thread().name, id(asyncio.get_running_loop())

    class Spy:
        def __reduce__(self):
            return where, ()

    class Actor:
        def __init__(self):
            self.seen = {where()}

        def plain(self, unpickled, _):
            self.seen |= {where(), unpickled}

        async def coroutine(self):
            return self.seen | {where()}

    actor = await al.spawn(Actor)
    await actor.plain(al.put(Spy()), bytes(2 << 20))
    assert [name for name, _ in await actor.coroutine()] == ["MainThread"]


async def test_an_async_method_behind_a_plain_decorator_is_awaited():
    def decorate(method):
        return lambda self: method(self)

    class Actor:
        @decorate
        async def answer(self):
            await asyncio.sleep(0)
            return 42

    assert await (await al.spawn(Actor)).answer() == 42


async def test_context_variables_come_from_init_and_do_not_leak_between_calls():
    class Actor:
        def __init__(self):
            self.variable = contextvars.ContextVar("variable")
            self.variable.set("init")

        def plain(self):
            return self.variable.set("plain").old_value

        async def coroutine(self):
            return self.variable.set("async").old_value

    actor = await al.spawn(Actor)
    refs = [method() for method in (actor.plain, actor.plain, actor.coroutine) * 2]
    assert await asyncio.gather(*refs) == ["init"] * 6


async def test_context_describes_the_actor():
    actor = await al.spawn(Worker)
    context = await al.call(actor, lambda _: al.context())
    assert (context.handle, context.name, context.pid) == (actor, "Worker", await actor.pid())
    assert (context.host, context.gpus, context.device) == (socket.gethostname(), [], "cpu")
    with pytest.raises(RuntimeError, match="only inside an actor"):
        al.context()


async def test_handles_can_be_sent_anywhere():
    a, b = await workers(2)
    assert await al.call(a, lambda _, box: box.item.pid().result(), Box(b)) == await b.pid()
    assert await pickle.loads(pickle.dumps(b)).echo(1) == 1
    assert {await a.echo(b), b, a} == {a, b}


async def test_a_class_that_comes_home_is_left_as_it_was():
    @dataclasses.dataclass
    class Config:
        def method(self):
            pass

    method, actor = Config.method, await al.spawn(Worker)
    ref = actor.echo(Config())
    Config.added = 1
    assert type(await ref) is Config
    assert (Config.method, Config.added) == (method, 1)


async def test_a_class_attribute_is_as_it_was_when_the_call_was_made():
    class Config:
        rate = 1

    actor = await al.spawn(Worker)
    for Config.rate in (1, 2):
        assert await al.call(actor, lambda _, config: config.rate, Config()) == Config.rate


async def test_blocking_in_a_finalizer_on_the_io_thread_is_an_error():
    actor = await al.spawn(Worker)

    async def finalize():
        actor.echo(1).result()

    outcome = Process.current.links.io.run(finalize)
    await outcome
    assert "In __del__, make the call and do not wait" in str(outcome.error)


async def test_refs_work_with_every_way_of_waiting():
    actor = await al.spawn(Worker)
    ref = actor.echo(1)
    assert await asyncio.gather(ref, ref, actor.echo(2)) == [1, 1, 2]
    assert await asyncio.wait_for(actor.echo(3), 20) == 3
    assert await asyncio.ensure_future(al.get(actor.echo(4))) == 4
    assert actor.echo(5).result() == 5
    with anyio.fail_after(20):
        assert await actor.echo(6) == 6


async def test_one_ref_can_be_awaited_from_many_loops_and_threads():
    actor = await al.spawn(Worker)
    ref, results = actor.after("go", 9), []

    async def read():
        results.append((await ref, [await actor.echo(n) for n in range(200)]))

    runs = [asyncio.run, uvloop.run] * 2
    threads = [threading.Thread(target=lambda run=run: run(read())) for run in runs]
    for thread in threads:
        thread.start()
    await actor.open("go")
    for thread in threads:
        thread.join()
    assert results == [(9, list(range(200)))] * 4


async def test_a_cancelled_or_timed_out_wait_leaves_the_call_running():
    actor = await al.spawn(Worker)
    ref = actor.after("go", "done")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ref, 0.01)
    with pytest.raises(TimeoutError, match=r"Worker\.after.*still running"):
        ref.result(timeout=0.01)
    with anyio.move_on_after(0.01) as scope:
        await ref
    assert scope.cancelled_caught
    assert not ref._slot.callbacks
    await actor.open("go")
    assert await ref == "done"


async def test_a_call_runs_though_its_ref_is_dropped_and_its_failure_is_logged(caplog):
    actor = await al.spawn(Worker)
    actor.note("ran")
    actor.fail(KeyError("nobody reads this"))
    with pytest.raises(KeyError):
        await actor.fail(KeyError("this is read"))
    assert await actor.notes() == ["ran"]
    await eventually(lambda: "nobody reads this" in caplog.text)
    assert "Worker.fail() failed" in caplog.text and "this is read" not in caplog.text


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])
async def test_interrupts_in_the_middle_of_sending_neither_repeat_nor_reorder_calls(kind):
    actor, armed, sent = await al.spawn(Worker), [], 0

    def interrupt(*_):
        if armed:
            armed.clear()
            raise kind

    def send_until_interrupted():  # Python 3.13 lets an interrupt in a loop skip its frame's `try`
        nonlocal sent
        armed.append(True)
        while armed:  # an interrupt that lands in a finalizer is swallowed there
            sent += 1
            actor.note(sent)

    with signals(interrupt):
        for _ in range(100):
            with contextlib.suppress(kind):
                send_until_interrupted()
    notes = await actor.notes()
    assert notes == sorted(set(notes)) and len(notes) >= sent - 100


async def test_a_ref_argument_of_the_callers_own_is_not_fetched(runtime, monkeypatch):
    handlers, fetched = Process.current.links.handlers, []
    on_fetch = handlers[Fetch]
    monkeypatch.setitem(handlers, Fetch, lambda *both: fetched.append(1) or on_fetch(*both))
    first, second = await al.spawn(Worker), await al.spawn(Worker)
    late, failed = first.after("gate", 2), first.fail(KeyError("passed on"))
    both = second.arguments(al.put(1), late, again=late)
    first.open("gate")
    assert await both == ((1, 2), {"again": 2})
    with pytest.raises(KeyError, match="passed on"):
        await second.echo(failed)
    assert not fetched


async def test_a_ref_argument_is_not_sent_again_to_an_actor_that_holds_it(runtime, monkeypatch):
    table, answers = Process.current.objects.table, []
    answer = table.answer
    monkeypatch.setattr(table, "answer", lambda *all: answers.append(1) or answer(*all))
    actor, ref = await al.spawn(Worker), al.put(b"x" * 100_000)
    await actor.keep([ref])
    for _ in range(20):
        await actor.note(None, ref)
    assert len(answers) == 1
    await actor.forget()


async def test_prints_reach_the_driver_with_a_prefix(capsys):
    def chatter(_):
        print("two\nlines {braces} %s")
        print("to stderr", file=sys.stderr)
        os.write(1, b"from C \xff\r\nunfinished")

    actor = await al.spawn(Worker)
    prefix = f"(Worker pid={await actor.pid()}) "
    await al.call(actor, chatter)
    await al.stop(actor)
    out, err = capsys.readouterr()
    lines = ["two", "lines {braces} %s", "from C \ufffd", "unfinished"]
    assert out.splitlines() == [prefix + line for line in lines]
    assert err == f"{prefix}to stderr\n"
