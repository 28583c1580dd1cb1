"""Code from a script behaves as it would from a module."""

import os
import pickle
import sys
import textwrap
import threading
import types
from pathlib import Path

import pytest

import actorlite as al
from cast import Worker, workers

IMPORTS = """
import abc, collections.abc, contextlib, ctypes, datetime, enum, functools, inspect, json, weakref
from collections import namedtuple
from dataclasses import *
from typing import *
import library, msgspec

def fails(function, *args):
    try:
        function(*args)
    except Exception as error:
        return type(error).__name__
"""
FORMS = dict(
    form.split("\n", 1)
    for form in Path(__file__).with_name("class_forms.txt").read_text().split("\n## ")[1:]
    if "(3.12)" not in form or sys.version_info >= (3, 12)
)


@pytest.fixture
def run_as(monkeypatch, tmp_path):
    """Runs source as a new module of the given name, which may be `__main__`."""

    def run(name, source):
        module = types.ModuleType(name)
        module.__file__ = str(tmp_path / f"{len(list(tmp_path.iterdir()))}.py")
        Path(module.__file__).write_text(source := textwrap.dedent(source))
        monkeypatch.setitem(sys.modules, name, module)
        exec(compile(source, module.__file__, "exec"), vars(module))
        return module

    return run


async def test_every_form_of_class_is_what_plain_pickle_makes_of_it_in_a_module(runtime, run_as):
    def there(actor, function, *args):
        return al.call(actor, lambda _, *args: function(*args), *args)

    (first, second), wrong = await workers(2), {}
    one_worker = al.options(cpus=len(os.sched_getaffinity(0)))
    for title, source in FORMS.items():
        module = run_as("in_a_module", IMPORTS + source)
        expected = module.look(pickle.loads(pickle.dumps(module.make())))
        script = run_as("__main__", IMPORTS + source)
        make, look = script.make, script.look
        try:
            got = {
                "sent": await there(first, look, make()),
                "sent again": await there(first, look, make()),
                "returned": look(await there(first, make)),
                "there and back": look(await first.echo(make())),
                "passed on": await there(second, look, first.echo(make())),
                "to a task": await one_worker.submit(look, make()),
                "to a task again": await one_worker.submit(look, make()),
                "from a task": look(await one_worker.submit(make)),
            }
        except Exception as error:
            got = {"failed": repr(error)}
        wrong |= {
            (title, way): (facts, expected) for way, facts in got.items() if facts != expected
        }
    assert len(FORMS) > 30 and not wrong, "\n".join(map(str, wrong.items()))


async def test_each_arrival_gives_a_class_the_senders_data_attributes(runtime):
    class Defaults:
        explore = False

    class Config(Defaults):
        explore = True

    def look(_, config):
        type(config).looks = getattr(config, "looks", 0) + 1
        return config.explore, config.looks

    actor = await al.spawn(Worker)
    got = [await al.call(actor, look, Config())]
    for Config.explore in (False, True):
        got.append(await al.call(actor, look, Config()))
    del Config.explore
    got.append(await al.call(actor, look, Config()))
    assert got == [(True, 1), (False, 2), (True, 3), (False, 4)]


async def test_a_class_whose_arrival_failed_is_whole_at_the_next(runtime, tmp_path, run_as):
    run_as("late", "X = 1")
    script = run_as("__main__", "import late\nclass A:\n  def f(self): return late.X")
    actor = await al.spawn(Worker)
    with pytest.raises(al.SerializationError, match="No module named 'late'"):
        await actor.keep(script.A())
    (tmp_path / "late.py").write_text("X = 2")
    await al.call(actor, lambda _: sys.path.append(str(tmp_path)))
    assert await al.call(actor, lambda _, a: a.f(), script.A()) == 2


async def test_the_scripts_compiled_functions_and_autograd_functions_run(runtime, run_as):
    source = """
        import torch

        class Steep(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x * 2)
            backward = staticmethod(lambda context, gradient: gradient * 7)

        @torch.compile(backend=lambda graph, inputs: lambda x: [x + 100])
        def loss(x):
            return x * 3

        class Learner:
            def step(self):
                Steep.apply(x := torch.ones(1, requires_grad=True)).backward()
                return loss(x.grad).item()
    """
    assert await (await al.spawn(run_as("__main__", source).Learner)).step() == 107


async def test_what_cannot_travel_by_value_is_named_and_is_to_move_to_a_module(runtime, run_as):
    source = "import threading\nLOCK = threading.Lock()\ndef loss(x): return [LOCK for _ in x]"
    script = run_as("__main__", f"{source}\nclass Learner:\n  def step(self): return loss(1)")
    with pytest.raises(al.SerializationError, match=r"LOCK.*loss is part of the script.*module"):
        al.spawn(script.Learner)


POOLS = """
    import concurrent.futures, dataclasses, functools, multiprocessing, threading

    @dataclasses.dataclass
    class Score:
        value: int

    def set_up(given):
        global factor
        factor = given

    def score(item):
        return Score(factor * item.value)

    def late(n):
        return -n

    @functools.wraps(late)
    def later(n):
        return late(n) - 10

    class Grader:
        def __enter__(self):
            pass

        def __exit__(self, *error):
            self.pool.terminate()

        def grade(self, method):
            context = multiprocessing.get_context(method)
            self.pool = context.Pool(1, set_up, [10])
            with concurrent.futures.ProcessPoolExecutor(1, context, set_up, [3]) as executor:
                scores = self.pool.map(score, [Score(1), Score(2)]), executor.submit(score, Score(1))
                return scores[0], scores[1].result()

        def apply(self, function):
            multiprocessing.get_context("fork").Pool(1).terminate()  # a newer pool, which has it
            return self.pool.map(function, [1])

        def lock_up(self):
            global factor
            factor = threading.Lock()
            return self.pool.map(score, [Score(1)])
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
async def test_a_pool_of_processes_in_an_actor_runs_the_scripts_functions(runtime, run_as, method):
    script = run_as("__main__", POOLS)
    grader, Score = await al.spawn(script.Grader), script.Score
    assert await grader.grade(method) == ([Score(10), Score(20)], Score(3))
    assert await grader.apply(script.late) == [-1]  # which came after the pool had started
    assert await grader.apply(script.later) == [-11]  # which has the same name
    if method == "fork":
        with pytest.raises(al.SerializationError, match=r"late is part of the script.*module"):
            await al.call(
                grader,
                lambda self, f: f.__globals__.update(late=threading.Lock()) or self.apply(f),
                script.later,
            )
        assert await grader.lock_up() == [Score(10)]
    else:
        with pytest.raises(al.SerializationError, match=r"score is part of the script.*module"):
            await grader.lock_up()
    await al.stop(grader)
