"""Actors that are forked from a template, and get all that a fresh one does."""

import asyncio
import os
import random
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

import actorlite as al
from actorlite._cluster.node import templates
from cast import Worker
from support import eventually, is_gone, script

FORKED = al.options(preload=["numpy.random", "cast"])


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """Write modules that actors can import."""
    monkeypatch.syspath_prepend(tmp_path)
    return lambda **sources: [(tmp_path / f"{n}.py").write_text(s) for n, s in sources.items()]


def parents(pids):
    return {psutil.Process(pid).ppid() for pid in pids}


def surroundings(self):
    me, env = psutil.Process(), dict(os.environ)
    marker = env.pop("ACTORLITE_PROCESS"), me.environ()["ACTORLITE_PROCESS"]
    del env["MASTER_PORT"]
    return {
        "env": env,
        "shows its own marker": marker[0] == marker[1],
        "name": [word for word in me.cmdline() if word][-1],
        "leads a session": os.getsid(0) == os.getpid(),
        "descriptors": sum(
            "socket" not in os.readlink(f.path) for f in os.scandir("/proc/self/fd")
        ),
        "input": os.readlink("/proc/self/fd/0"),
        "signals": [type(signal.getsignal(n)) for n in (signal.SIGCHLD, signal.SIGTERM)],
        "place": (os.getcwd(), sys.path, sys.argv, os.sched_getaffinity(0)),
        "rank": al.context().rank,
    }, (random.random(), np.random.random())


async def test_a_forked_actor_has_what_a_fresh_one_has_and_its_own_seeds(runtime, capfd):
    options = {"cpus": 0.1, "env": {"MINE": "yes"}}
    fresh = await al.options(**options).spawn_group(Worker, 2)
    forked = await FORKED.options(**options).spawn_group(Worker, 2)
    theirs, ours = await al.call(fresh, surroundings), await al.call(forked, surroundings)
    assert [found for found, _ in ours] == [found for found, _ in theirs]
    assert len({number for _, numbers in ours for number in numbers}) == 4
    assert len(parents(await forked.pid()) - {os.getpid()}) == 1
    await al.call(forked[1], lambda _: print("hello"))
    pid = await forked[1].pid()
    await al.stop(forked)
    assert f"(Worker[1] pid={pid}) hello" in capfd.readouterr().out


async def test_torch_is_imported_once_and_each_actor_has_its_own_seed_and_threads(runtime):
    def draw(_):
        torch = sys.modules["torch"]
        return torch.rand(300, 300).square().sum().item(), torch.get_num_threads()

    actors = [await al.options(preload=["torch"], cpus=0.5).spawn(Worker) for _ in range(3)]
    sums, threads = zip(*await al.call(al.Group(actors), draw), strict=True)
    assert len(set(sums)) == 3 and threads == (1, 1, 1)


async def test_there_is_one_template_for_each_environment_and_restarts_use_it(runtime, modules):
    modules(reads="import os; VALUE = os.environ['VALUE']")
    preloading = al.options(preload=[" reads "], max_restarts=1)
    values = ["a", "b", "a"]
    group = al.Group(
        await asyncio.gather(*(preloading.options(env={"VALUE": v}).spawn(Worker) for v in values))
    )
    assert await al.call(group, lambda _: sys.modules["reads"].VALUE) == values
    before = parents(await group.pid())
    with pytest.raises(al.ActorDiedError, match="exited with code 3"):
        await group[1].crash()
    assert len(before) == 2 and parents(await group.pid()) == before


async def test_each_rank_sees_its_own_gpu_though_they_share_a_template(nvml):
    async with al.start():
        group = await FORKED.options(gpus=1).spawn_group(Worker, 2)
        masks = await group.about("CUDA_VISIBLE_DEVICES")
        fresh = await al.options(gpus=1).spawn_group(Worker, 2)
        assert len({mask for (mask,) in masks + await fresh.about("CUDA_VISIBLE_DEVICES")}) == 4
        assert len(parents(await group.pid())) == 1


async def test_killing_one_ends_its_subprocesses_and_no_other_actor(runtime):
    def start(_):
        child = subprocess.Popen(["setsid", "sleep", "60"]).pid
        return child, os.fork() or os.setsid() or signal.pause()

    doomed, other = await FORKED.spawn_group(Worker, 2)
    pids = [*await al.call(doomed, start), await doomed.pid()]
    with pytest.raises(al.ActorDiedError, match="SIGSEGV"):
        await al.call(doomed, lambda _: os.kill(os.getpid(), signal.SIGSEGV))
    await eventually(lambda: all(map(is_gone, pids)) and not psutil.pid_exists(pids[-1]))
    assert await other.echo(1) == 1


async def test_actors_outlive_their_template_and_the_next_gets_a_new_one(runtime):
    first = await FORKED.spawn(Worker)
    (template,) = parents([await first.pid()])
    os.kill(template, signal.SIGTERM)
    assert parents([await (await FORKED.spawn(Worker)).pid()]) == {template}
    os.kill(template, signal.SIGKILL)
    await eventually(lambda: not psutil.pid_exists(template))
    assert await (await FORKED.spawn(Worker)).echo(1) == await first.echo(1) == 1
    with pytest.raises(al.ActorDiedError):
        await first.crash()


async def test_a_template_ends_when_it_has_been_idle(runtime, monkeypatch):
    monkeypatch.setattr(templates, "IDLE_SECONDS", 0.01)
    actor = await FORKED.spawn(Worker)
    (template,) = parents([await actor.pid()])
    await al.stop(actor)
    await eventually(lambda: not psutil.pid_exists(template))
    assert await (await FORKED.spawn(Worker)).echo(1) == 1


async def test_a_module_that_cannot_be_preloaded_is_named(runtime, modules):
    modules(
        threaded="import threading, time; threading.Thread(target=time.sleep, args=[99]).start()",
        like_pyarrow="import threaded, threading; "
        "task = f'/proc/self/task/{threading.enumerate()[1].native_id}'; "
        "print(end='jemalloc_bg_thd', file=open(f'{task}/comm', 'w'), flush=True)",
        broken="1 / 0",
        crashing="import os; print('last words'); os._exit(7)",
    )
    for name, text in {
        "threaded": "'threaded' starts threads",
        "broken": r"(?s)cannot import 'broken'.*ZeroDivisionError",
        "absent": r"(?s)cannot import 'absent'.*No module named",
        "crashing": r"(?s)exited with code 7.*last words",
    }.items():
        with pytest.raises(al.ActorDiedError, match=text):
            await al.options(preload=["json", name], logs="off").spawn(Worker)
    assert await (await al.options(preload=["like_pyarrow"]).spawn(Worker)).echo(1) == 1
    threads = al.options(preload=["numpy"], env={"OMP_NUM_THREADS": "2"})  # OpenBLAS starts some
    assert await (await threads.spawn(Worker)).total(al.put(np.ones(3))) == 3


@pytest.mark.gpu
async def test_a_forked_actor_uses_its_gpu_and_a_module_that_starts_cuda_is_refused(
    runtime, modules
):
    modules(eager="import torch; torch.cuda.init()")
    pair = await al.options(gpus=0.2, preload=["torch"]).spawn_group(Worker, 2)
    assert (
        await al.call(pair[1], lambda _, t: t.is_cuda and t.mean().item(), pair[0].tensor(2)) == 2
    )
    with pytest.raises(al.ActorDiedError, match="'eager' starts CUDA"):
        await al.options(gpus=0.2, preload=["eager"]).spawn(Worker)


@pytest.mark.parametrize("how", ["cancelled", "shut down"])
async def test_an_import_that_hangs_holds_up_nothing_else(modules, tmp_path, how):
    modules(stuck=f"import time; open({str(tmp_path / 'begun')!r}, 'w'); time.sleep(600)")
    async with al.start():
        spawning = asyncio.ensure_future(al.options(preload=["stuck"], cpus=2).spawn(Worker))
        await eventually((tmp_path / "begun").exists)
        assert await (await al.spawn(Worker)).echo(1) == 1
        if how == "cancelled":
            spawning.cancel()
            assert await (await al.options(cpus=2).spawn(Worker)).echo(1) == 1
    await asyncio.gather(spawning, return_exceptions=True)


async def test_a_template_and_its_actors_die_with_the_driver(tmp_path):
    source = """
        import os, time, actorlite as al
        class Stuck:
            def pids(self): return os.getpid(), os.getppid()
        with al.start():
            print(*al.options(preload=[]).spawn(Stuck).result().pids().result())
            time.sleep(60)
    """
    with script(tmp_path, source) as driver:
        pids = list(map(int, driver.stdout.readline().split()))
        assert len(pids) == 2 and driver.pid not in pids
        driver.kill()
        await eventually(lambda: all(map(is_gone, pids)))


def test_misuse_is_refused_at_the_call():
    for options, error, text in [
        ({"preload": "torch"}, TypeError, r"such as \['torch'\]"),
        ({"preload": [os]}, TypeError, "names of modules"),
        ({"preload": ["torch, numpy"]}, ValueError, "one module's name"),
        ({"preload": ["torch"], "prefix": ["nice"]}, ValueError, "Choose one"),
    ]:
        with pytest.raises(error, match=text):
            al.options(**options)
