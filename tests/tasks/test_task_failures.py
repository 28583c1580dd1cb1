"""What a task that crashes, hangs or eats memory costs the others."""

import ctypes
import importlib
import os
import re
import subprocess
import time

import numpy as np
import pytest

import actorlite as al
from cast import LARGE
from support import eventually, is_gone

ALONE = al.options(cpus=len(os.sched_getaffinity(0)), preload=[])  # one worker has all the tasks


def misdeeds():
    def eat():
        kept = []
        while True:
            kept.append(b"x" * (8 << 20))
            time.sleep(0.002)

    def eat_in_a_child():
        os.wait() if os.fork() else eat()

    timed_out = al.CallTimeoutError, r"ran past its call_timeout of 1 s"
    return {
        "loops in C": (lambda: re.fullmatch("(a+)+b", "a" * 99), *timed_out),
        "segfaults": (lambda: ctypes.string_at(0), al.ActorDiedError, "SIGSEGV"),
        "exits": (lambda: os._exit(7), al.ActorDiedError, "code 7"),
        "allocates": (eat, al.ActorDiedError, "memory_limit"),
        "forks a child that allocates": (eat_in_a_child, al.ActorDiedError, "memory_limit"),
    }


@pytest.mark.parametrize("name", misdeeds())
async def test_a_bad_task_costs_only_itself(runtime, tmp_path, name):
    misdeed, kind, text = misdeeds()[name]
    limited = ALONE.options(call_timeout=1, memory_limit="150 mb")

    def step(number, log=str(tmp_path / "log")):
        with open(log, "a") as file:
            print(number, file=file)
        return misdeed() if number == 300 else number

    earlier = limited.submit(np.arange, LARGE)
    refs = [limited.submit(step, n) for n in range(600)]
    with pytest.raises(kind, match=text):
        await refs.pop(300)
    assert await al.gather(refs) == [n for n in range(600) if n != 300]
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(600))
    assert np.array_equal(await earlier, np.arange(LARGE))
    del earlier


async def test_a_forked_child_that_returns_gives_no_answer(runtime):
    def fork():
        if child := os.fork():
            os.waitpid(child, 0)
        return bool(child)

    limited = ALONE.options(call_timeout=10)
    assert await al.gather([limited.submit(fork) for _ in range(5)]) == [True] * 5


async def test_a_killed_tasks_subprocess_ends_too(runtime, tmp_path):
    def hang(path):
        path.write_text(str((child := subprocess.Popen(["sleep", "99"])).pid))
        child.wait()

    with pytest.raises(al.CallTimeoutError):
        await ALONE.options(call_timeout=0.3).submit(hang, tmp_path / "pid")
    await eventually(lambda: is_gone(int((tmp_path / "pid").read_text())))


@pytest.mark.parametrize(
    ("fault", "kind", "attempts"),
    [
        (lambda: os._exit(1), al.ActorDiedError, 2),
        (lambda: time.sleep(0.7), al.CallTimeoutError, 2),
        (lambda: 1 / 0, ZeroDivisionError, 1),
    ],
    ids=["death", "time-out", "exception"],
)
async def test_only_deaths_and_time_outs_are_retried(runtime, tmp_path, fault, kind, attempts):
    def flaky(path, faults, array):
        with path.open("a") as file:
            file.write("x")
        return fault() if len(path.read_text()) <= faults else int(array.sum())

    retrying, ones = ALONE.options(retries=1, call_timeout=0.5, preload=["numpy"]), np.ones(LARGE)
    with pytest.raises(kind):
        await retrying.submit(flaky, tmp_path / "always", 9, ones)
    assert len((tmp_path / "always").read_text()) == attempts
    if attempts > 1:
        assert await retrying.submit(flaky, tmp_path / "once", 1, ones) == LARGE


async def test_a_stream_that_has_begun_is_not_run_again(runtime, tmp_path):
    def count(path):
        yield 1
        while not path.exists():
            time.sleep(0.01)
        os._exit(1)

    stream = ALONE.options(retries=3).submit(count, tmp_path / "read")
    assert await anext(stream) == 1
    (tmp_path / "read").touch()
    with pytest.raises(al.ActorDiedError):
        await anext(stream)


async def test_a_worker_that_cannot_start_fails_its_tasks(runtime):
    refs = [al.options(preload=["no_such_module"]).submit(abs, n) for n in range(5)]
    for ref in refs:
        with pytest.raises(al.ActorDiedError, match="no_such_module"):
            await ref


async def test_a_worker_that_dies_as_it_starts_fails_no_task(runtime, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nif not os.path.exists(f := __file__ + '.died'): os.mkdir(f); os._exit(1)"
    )
    mortal = al.options(env={"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"})
    assert await mortal.submit(abs, -1) == 1 and (tmp_path / "sitecustomize.py.died").exists()


async def test_a_task_is_not_timed_as_it_is_loaded_or_answered(runtime, tmp_path, monkeypatch):
    (tmp_path / "slow_import.py").write_text("import time\ntime.sleep(1)\ndef one(): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    one = importlib.import_module("slow_import").one
    assert await al.options(call_timeout=0.5).submit(one) == 1

    class SlowToSend:
        def __reduce__(self):
            time.sleep(1)
            return int, ()

    assert await al.options(call_timeout=0.5).submit(SlowToSend) == 0


async def test_a_dead_submitters_tasks_end(runtime, tmp_path):
    def child(path):
        path.with_suffix(".new").write_text(str(os.getpid()))
        path.with_suffix(".new").rename(path)
        time.sleep(99)

    def parent(path):
        ref = ALONE.submit(child, path)
        while not path.exists():
            al.wait([ref], timeout=0.2).result()
        os._exit(1)

    with pytest.raises(al.ActorDiedError):
        await ALONE.submit(parent, tmp_path / "pid")
    await eventually(lambda: is_gone(int((tmp_path / "pid").read_text())))
    assert await ALONE.submit(abs, -1) == 1
