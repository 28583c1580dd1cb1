"""Spawning, stopping and killing."""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import actorlite as al
from cast import LARGE, Worker, workers
from support import eventually, is_gone, stores

pytestmark = pytest.mark.usefixtures("runtime")

CPUS = len(os.sched_getaffinity(0))


def actor_pids():
    children = psutil.Process().children()
    return [child.pid for child in children if child.name() != "sh"]


async def test_init_may_be_async_and_takes_refs():
    class Slow:
        async def __init__(self, a, *, b):
            await asyncio.sleep(0)
            self.sum = a.sum() + b

    source = await al.spawn(Worker)
    spawning = al.spawn(Slow, source.array(), b=source.after("go", 1))
    await source.open("go")
    assert await al.call(await spawning, lambda self: self.sum) == LARGE + 1


async def test_an_actor_gets_its_env_and_our_path_and_directory(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "only_here.py").write_text("VALUE = 5")
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.chdir(tmp_path)
    base = al.options(env={"PYTHONHASHSEED": "0", "TEXT": "a b; $(c)\n"})
    actor = await base.options(env={"MORE": tmp_path}).spawn(Worker)

    def look(_):
        names = "TEXT", "MORE", "CUDA_VISIBLE_DEVICES"
        found = __import__("only_here").VALUE, os.getcwd(), sys.flags.hash_randomization
        return *found, *map(os.environ.get, names)

    assert await al.call(actor, look) == (5, str(tmp_path), 0, "a b; $(c)\n", str(tmp_path), "")
    assert base == al.options(env={"PYTHONHASHSEED": "0", "TEXT": "a b; $(c)\n"})


@pytest.mark.parametrize(
    ("given", "error", "text"),
    [
        ({"num_gpus": 1}, TypeError, "no option 'num_gpus'. Did you mean 'gpus'"),
        ({"gpus": "1"}, TypeError, "gpus must be a number"),
        ({"gpus": True}, TypeError, "gpus must be a number"),
        ({"gpus": 1.5}, ValueError, "fraction of one GPU or a whole number"),
        ({"gpus": float("nan")}, ValueError, "finite"),
        ({"cpus": -1}, ValueError, "not negative"),
        ({"max_concurrency": 0}, ValueError, "1 or more"),
        ({"store_limit": "lots"}, ValueError, "store_limit must be a number of bytes"),
        ({"env": {"A": 1}}, TypeError, "strings only"),
        ({"env": {"A=B": ""}}, ValueError, "cannot set 'A=B'"),
        ({"env": {"A ": ""}}, ValueError, "no space"),
        ({"gpus": 1, "env": {"CUDA_VISIBLE_DEVICES": "0"}}, ValueError, "env= cannot"),
    ],
)
def test_a_bad_option_is_refused_at_once(given, error, text):
    with pytest.raises(error, match=text):
        al.options(**given)


async def test_a_spawn_that_was_not_awaited_says_so():
    spawning = al.spawn(Worker)
    with pytest.raises(AttributeError, match="Await it"):
        spawning.echo(1)
    await spawning


def test_spawn_takes_a_class():
    with pytest.raises(TypeError, match="takes a class"):
        al.spawn(Worker())


@pytest.mark.parametrize("how", ["raises", "enter raises", "crashes", "argument fails"])
async def test_a_failed_spawn_frees_its_arguments_process_and_share(how):
    class Broken:
        def __init__(self, data, argument):
            if how == "crashes":
                os._exit(9)
            if how == "raises":
                raise KeyError(how)

        def __enter__(self):
            raise KeyError(how)

        def __exit__(self, *error):
            pass

    source = await al.spawn(Worker)
    argument = source.fail(KeyError(how)) if how == "argument fails" else source.array()
    with pytest.raises(al.ActorDiedError if how == "crashes" else KeyError):
        await al.options(cpus=CPUS).spawn(Broken, np.ones(LARGE), argument)
    del argument
    await eventually(lambda: actor_pids() == [source.pid().result()])
    await stores(None, 0)
    await al.options(cpus=CPUS).spawn(Worker)


@pytest.mark.parametrize("when", ["at once", "in init", "in the queue", "by a blocking timeout"])
async def test_a_cancelled_spawn_is_undone(when, tmp_path):
    class Stuck(Worker):
        def __init__(self, data):
            self.block(tmp_path / "started")

    whole_host = al.options(cpus=CPUS)
    occupant = await whole_host.spawn(Worker) if when == "in the queue" else None
    if when == "by a blocking timeout":
        with pytest.raises(TimeoutError):
            whole_host.spawn(Stuck, np.ones(LARGE)).result(timeout=0.01)
    else:
        task = asyncio.ensure_future(whole_host.spawn(Stuck, np.ones(LARGE)))
        if when == "in init":
            await eventually((tmp_path / "started").exists)
        elif occupant:
            await al.stats()
        task.cancel()
        await asyncio.wait([task])
        del task
    await stores(None, 0)
    if occupant:
        await al.kill(occupant)
    actor = await asyncio.wait_for(whole_host.spawn(Worker), 20)
    assert actor_pids() == [await actor.pid()]


async def test_a_request_that_fits_later_waits_and_one_that_never_fits_is_refused(caplog):
    with pytest.raises(al.PlacementError, match=f"Worker asks for cpus={CPUS + 1}"):
        await al.options(cpus=CPUS + 1).spawn(Worker)
    first = await al.options(cpus=CPUS).spawn(Worker)
    second = al.options(cpus=0.5).spawn(Worker)
    await eventually(lambda: "Worker waits for cpus=0.5" in caplog.text)
    await al.spawn(Worker)  # one that needs nothing does not queue behind it
    await al.stop(first)
    assert await (await second).echo(1) == 1


async def test_a_process_that_cannot_start_is_an_error():
    with pytest.raises(al.ActorDiedError, match=r"cannot be started.*too long"):
        await al.options(env={"HUGE": "x" * 3_000_000}).spawn(Worker)
    with pytest.raises(al.ActorDiedError, match=r"(?s)exited with code 1.*Its last output"):
        await al.options(env={"PYTHONHOME": "/nowhere"}).spawn(Worker)


@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_stop_finishes_the_calls_sent_then_leaves_the_context_manager(kind, tmp_path):
    class Base(Worker):
        def leave(self):
            (tmp_path / "log").write_text(" ".join([*self.log, "exit"]))

        async def slow(self, value):
            await asyncio.sleep(0.05)
            self.note(value)

    class Plain(Base):
        def __enter__(self):
            self.note("enter")

        def __exit__(self, *error):
            self.leave()

    class Async(Base):
        async def __aenter__(self):
            self.note("enter")
            self.task = asyncio.current_task()

        async def __aexit__(self, *error):
            if self.task is asyncio.current_task():
                self.leave()

    actor, source = await al.spawn(Plain if kind == "plain" else Async), await al.spawn(Worker)
    pid = await actor.pid()
    sent = actor.slow(source.after("go", "work"))
    stopping = al.stop(actor)
    with pytest.raises(al.ActorDiedError, match="has been stopped, and refused echo"):
        await actor.echo(al.put(1))
    await source.open("go")
    assert await stopping is None
    assert not psutil.pid_exists(pid) and await sent is None
    assert (tmp_path / "log").read_text() == "enter work exit"
    with pytest.raises(al.ActorDiedError, match=r"stopped by al\.stop"):
        await actor.echo(1)
    await al.stop(actor)
    await al.kill(actor)


async def test_stop_delivers_every_answer_and_the_refs_in_them():
    actor, owner = await workers(2)
    await al.call(actor, lambda self: self.keep(al.call(owner, lambda _: al.put(7)).result()))
    refs = [actor.echo(bytes(500_000)) for _ in range(40)]
    passed_on = al.call(actor, lambda self: self.kept.pop())
    await al.stop(actor)
    assert [len(await ref) for ref in refs] == [500_000] * 40
    assert await (await passed_on) == 7


async def test_stop_finishes_what_another_process_had_sent_on_a_new_link():
    caller = await al.spawn(Worker)
    for actor in await workers(5):
        ref = await al.call(caller, lambda _, actor: actor.echo(1), actor)
        await al.stop(actor)
        assert await ref == 1


async def test_a_driver_that_holds_its_gil_loses_no_answer_of_a_stopped_actor():
    actor = await al.spawn(Worker)
    refs = [al.call(actor, lambda _: bytes(200_000)) for _ in range(12)]
    stopping = al.stop(actor)
    for _ in range(6):
        ctypes.PyDLL(None).usleep(500_000)
    assert [len(await ref) for ref in refs] == [200_000] * 12
    await stopping


async def test_a_failure_after_the_caller_has_ended_is_logged(capsys):
    async def fail_late(self):
        await self.after("go")
        raise KeyError("too late")

    caller, actor = await workers(2)
    await al.call(caller, lambda _: (al.call(actor, fail_late), actor.pid().result())[1])
    await al.kill(caller)
    await actor.open("go")
    await al.stop(actor)
    assert "too late" in capsys.readouterr().err


async def test_an_actor_gets_the_environment_as_it_was_at_the_spawn(monkeypatch):
    spawns = [monkeypatch.setenv("LETTER", letter) or al.spawn(Worker) for letter in "abc"]
    assert [await al.call(await s, lambda _: os.environ["LETTER"]) for s in spawns] == list("abc")


async def test_stop_kills_an_actor_that_outstays_its_grace(tmp_path):
    actor = await al.spawn(Worker)
    stuck = actor.block(tmp_path / "started")
    await al.stop(actor, grace=0.05)
    with pytest.raises(al.ActorDiedError, match=r"after its grace of 0\.05 s"):
        await stuck


async def test_stop_finishes_though_its_wait_is_cancelled():
    actor = await al.spawn(Worker)
    pid = await actor.pid()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(al.stop(actor), 0)
    await eventually(lambda: not psutil.pid_exists(pid))


async def test_an_actor_can_stop_itself():
    def leave(_):
        al.stop(al.context().handle).result()
        return os.getpid()

    pid = await al.call(await al.spawn(Worker), leave)
    await eventually(lambda: not psutil.pid_exists(pid))


@pytest.mark.parametrize("end", ["stop", "kill", "SIGKILL", "shutdown"])
async def test_an_actors_subprocesses_and_child_actors_end_with_it(end):
    async def multiply(_):
        pids = [
            subprocess.Popen(["sleep", "600"], **options).pid
            for options in ({}, {"start_new_session": True}, {"env": {}, "process_group": 0})
        ]
        pids.append(int(subprocess.check_output("setsid sleep 600 >&- & echo $!", shell=True)))
        child = await al.spawn(Worker)
        grandchild = await al.call(child, lambda _: al.spawn(Worker).result())
        return [*pids, os.getpid(), await child.pid(), await grandchild.pid()], grandchild

    actor = await al.spawn(Worker)
    pids, grandchild = await al.call(actor, multiply)
    assert await grandchild.echo(1) == 1
    if end == "SIGKILL":
        os.kill(await actor.pid(), signal.SIGKILL)
        await eventually(lambda: all(map(is_gone, pids)))
    else:
        await (al.shutdown() if end == "shutdown" else getattr(al, end)(actor))
    assert all(map(is_gone, pids))
    with pytest.raises(al.ActorDiedError):
        await grandchild.echo(1)


@pytest.mark.parametrize("fork", ["os.fork", "libc fork", "DataLoader"])
async def test_callers_notice_the_death_of_an_actor_that_has_forked(fork):
    def split(self):
        if fork == "DataLoader":
            from torch.utils.data import DataLoader

            self.batches = iter(DataLoader(range(100), num_workers=2))
            next(self.batches)
        elif (os.fork if fork == "os.fork" else ctypes.PyDLL(None).fork)() == 0:
            os.setsid()
            ctypes.PyDLL(None).sleep(600)
        return [child.pid for child in psutil.Process().children()]

    actor, caller = await workers(2)
    await al.call(caller, lambda _: actor.echo(1).result())
    forks = await al.call(actor, split)
    waits = actor.after("never"), al.call(caller, lambda _: actor.after("never").result())
    os.kill(await actor.pid(), signal.SIGKILL)
    killed = time.monotonic()
    for ref in waits:
        with pytest.raises(al.ActorDiedError, match="SIGKILL"):
            await ref
    assert time.monotonic() - killed < 10  # not when the fork ends; benchmarks have the figure
    await eventually(lambda: forks and all(map(is_gone, forks)))


async def test_a_forked_child_cannot_use_or_disturb_the_runtime():
    def fork(self, other):
        ref, unfinished = al.put(np.ones(LARGE)), other.after("never")
        if (pid := os.fork()) == 0:
            refused = 0
            for misuse in (ref.result, unfinished.result, other.pid, lambda: al.put(1)):
                try:
                    misuse()
                except (RuntimeError, al.ActorDiedError):
                    refused += 1
            del ref, misuse
            sys.exit(refused)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), other.total(ref).result()

    actor, other = await workers(2)
    assert await al.call(actor, fork, other) == (4, LARGE)


async def test_exits_are_noticed_without_pidfds(monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    with pytest.raises(al.ActorDiedError, match="exited with code 4"):
        await al.call(await al.spawn(Worker), lambda _: os._exit(4))
