"""`breakpoint()` in an actor, and `actorlite debug` on a real terminal."""

import contextlib
import os
import re
import sys

import pexpect
import pytest

import actorlite as al
from actorlite._observing.status import ask_status
from cast import Worker
from support import eventually

pytestmark = pytest.mark.usefixtures("runtime")

PROMPT = r"\(Pdb\) "


def buggy():
    class Buggy:
        def __enter__(self):
            pass

        def __exit__(self, *error):
            print("closed")

        def scale(self, value):
            factor = 2
            breakpoint()
            value *= factor
            return value

        async def fetch(self, other):
            breakpoint(header="before the call")
            value = await other.echo(5)
            value += 1
            return value

        def items(self):
            breakpoint()
            value = 5
            yield value
            value += 1

        def ping(self):
            return "pong"

    return Buggy


@contextlib.contextmanager
def terminal(*arguments):
    command = ["-m", "actorlite", "debug", "--pid", str(os.getpid()), *arguments]
    env = {**os.environ, "TERM": "dumb"}
    with pexpect.spawn(sys.executable, command, encoding="utf-8", timeout=30, env=env) as child:
        yield child


def ask(child, line):
    child.sendline(line)
    child.expect(PROMPT)
    return child.before.split("\r\n", 1)[1]


def ends(child, code=0):
    child.expect(pexpect.EOF)
    assert child.wait() == code, child.before
    return child.before


async def paused(count=1):
    await eventually(lambda: [p.state for p in ask_status(0, 5).processes].count("paused") == count)


async def test_a_breakpoint_says_how_to_attach_and_gives_a_real_prompt(capsys):
    actor = await al.options(logs="off").spawn(buggy())
    ref = actor.scale(21)
    hint = await eventually(lambda: capsys.readouterr().err)
    assert "test_debugger.py" in hint
    words = re.search(r"Attach with: actorlite (debug \d+ --address \S+)\n", hint)[1].split()
    with pexpect.spawn(sys.executable, ["-m", "actorlite", *words], encoding="utf-8") as child:
        child.expect(PROMPT)
        assert "== Buggy (pid" in child.before and "scale()" in child.before
        assert "(21, '日本')" in ask(child, "p value, '日本'")
        assert "factor = 2" in ask(child, "list")
        assert "NameError" in ask(child, "p nothing") and "hello" in ask(child, "print('hello')")
        ask(child, "factor = 3")
        child.sendline("continue")
        ends(child)
    assert (await ref, await actor.ping()) == (63, "pong")


@pytest.mark.parametrize(("method", "threads"), [("fetch", None), ("items", 1), ("scale", None)])
async def test_stepping_crosses_awaits_and_yields_and_ends_with_the_method(method, threads):
    actor = await al.options(threads=threads).spawn(buggy())
    arguments = {"fetch": [await al.spawn(Worker)], "items": [], "scale": [3]}
    outcome = getattr(actor, method)(*arguments[method])
    await paused()
    with terminal("buggy") as child:
        child.expect(PROMPT)
        assert ("before the call" in child.before) == (method == "fetch")
        shown = child.before
        while child.sendline("next") and child.expect([PROMPT, pexpect.EOF]) == 0:
            shown += child.before
    assert re.search(r"-> value [+*]= ", shown)
    assert set(re.findall(r"(\w+\.py)\(\d+\)", shown)) == {"test_debugger.py"}
    assert list(outcome) == [5] if method == "items" else await outcome == 6
    assert await actor.ping() == "pong"


async def test_a_debugger_that_leaves_loses_nothing_and_only_one_is_attached():
    actor = await al.spawn(buggy())
    with terminal() as child:
        assert "No actor is waiting" in ends(child, 1)
    ref = actor.scale(1)
    await paused()
    with terminal() as child:
        child.expect(PROMPT)
        with terminal() as second:
            assert "Another debugger" in ends(second, 1)
        ask(child, "value = 10")
        child.sendeof()
        assert "still waiting" in ends(child)
    with terminal() as child:
        child.expect(PROMPT)
        child.kill(9)
    with terminal() as child:
        child.expect(PROMPT)
        assert "scale()" in child.before and "10" in ask(child, "p value")
        child.sendline("quit")
        ends(child)
    with pytest.raises(Exception, match="told to quit"):
        await ref
    assert await actor.ping() == "pong"


async def test_further_breakpoints_wait_their_turn():
    threaded, other = await al.options(threads=2).spawn(buggy()), await al.spawn(buggy())
    refs, seen = [threaded.scale(1), threaded.scale(2), other.scale(3)], []
    await paused(2)
    with terminal() as child:
        for _ in refs:
            child.expect(PROMPT)
            seen.append(int(ask(child, "p value")))
            ask(child, "next")
            assert int(ask(child, "p value")) in (seen[-1], 2 * seen[-1])
            child.sendline("c")
        ends(child)
    assert sorted(seen) == [1, 2, 3] and await al.gather(refs) == [2, 4, 6]


async def test_an_actor_at_a_breakpoint_can_be_stopped_or_killed(capsys):
    stopped, killed = await al.spawn(buggy()), await al.spawn(buggy())
    refs, lost = [stopped.scale(1), stopped.scale(2)], killed.scale(1)
    await paused(2)
    await al.stop(stopped, grace=60)
    assert await al.gather(refs) == [2, 4] and "closed" in capsys.readouterr().out
    with terminal() as child:
        child.expect(PROMPT)
        await al.kill(killed)
        child.sendline("p value")
        assert "al.kill()" in ends(child, 1)
    with pytest.raises(al.ActorDiedError):
        await lost


async def test_pythonbreakpoint_is_respected_and_set_trace_is_a_breakpoint_too(capsys):
    for setting in (" 0\n", "builtins.print"):
        actor = await al.options(env={"PYTHONBREAKPOINT": setting}).spawn(buggy())
        assert await actor.scale(1) == 2
    await al.call(actor, lambda _: breakpoint("to the hook"))
    ref = al.call(actor, lambda _: [__import__("pdb").set_trace()])
    await paused()
    await al.stop(actor)
    assert await ref == [None]
    assert "to the hook" in capsys.readouterr().out
