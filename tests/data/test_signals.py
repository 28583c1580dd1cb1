"""Ctrl-C, signal handlers and finalizers, at any instant of a put, a call or a read.

Each test is a script, so that a crash or a deadlock fails that test alone.
"""

import textwrap

import pytest

from support import ROOT, run_script

PRELUDE = """
import faulthandler, gc, random, signal, sys, time
import numpy as np
import actorlite as al
from cast import Worker

faulthandler.dump_traceback_later(120, exit=True)
random.seed(0)

def filled(value, size=30_000):
    return np.full(size, value, np.float32)

def check(array, value):
    assert array.min() == array.max() == value, (array.min(), array.max(), value)

def nothing_is_stored(*actors):
    deadline = time.monotonic() + 20
    while any(left := [al.stats(actor).result().objects for actor in (None, *actors)]):
        assert time.monotonic() < deadline, left
        gc.collect()
"""

INTERRUPTS = """
armed = []

def on_alarm(*_):
    if armed:
        armed.clear()
        raise KeyboardInterrupt

def until_interrupted(work, seconds):
    armed.append(True)
    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, seconds))
    while armed:  # an interrupt that lands in a finalizer is swallowed there
        work()

def interrupt(work, seconds):
    try:
        until_interrupted(work, seconds)
    except KeyboardInterrupt:
        pass

signal.signal(signal.SIGALRM, on_alarm)
sys.unraisablehook = lambda it: it.exc_type is KeyboardInterrupt or sys.__unraisablehook__(it)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
    return lambda *parts: run_script(tmp_path, PRELUDE + "".join(map(textwrap.dedent, parts)))


@pytest.mark.parametrize(
    "work",
    [
        "check(al.put(filled(n)).result(), n)",
        "check(actor.echo(filled(n)).result(), n)",
        "check(actor.echo(al.put(filled(n))).result(), n)",
        "check(stored.result(), -1), check(live.result(), -2)",
        "check(al.get(stored, transport='tcp').result(), -1)",
        "check(al.get(stored, view=True).result(), -1)",
        "check(al.get(live, into=target).result(), -2)",
    ],
)
def test_a_thousand_interrupts_leave_no_wrong_value_and_no_object(run, work):
    script = f"""
        def publish(self):
            self.live = al.put(np.full(30_000, -2, np.float32), copy=False)
            return [self.live]

        with al.start():
            actor, target = al.spawn(Worker).result(), filled(0)
            stored, [live] = actor.array(-1, 30_000), al.call(actor, publish).result()
            for n in range(1000):
                interrupt(lambda: ({work}), 0.003)
                target[:] = n  # no read may still be writing to it
                check(al.put(filled(-n)).result(), -n), check(target, n)
            al.call(actor, lambda self: al.revoke(vars(self).pop("live"), timeout=20).result()).result()
            del stored, live
            nothing_is_stored(actor)
        print("done")
    """
    assert run(INTERRUPTS, script) == "done\n"


def test_an_interrupted_copy_on_several_threads_writes_nothing_afterwards(run):
    script = """
        with al.start():
            zeros = filled(0, 16 << 20)
            for n in range(60):
                sources = [filled(1, 16 << 20)]
                interrupt(lambda: al.put(sources[0]), 0.02)
                sources.clear()
                check(al.get(al.put(zeros), view=True).result(), 0)
            nothing_is_stored()
        print("done")
    """
    assert run(INTERRUPTS, script) == "done\n"


@pytest.mark.parametrize("waits", [False, True])
def test_a_signal_handler_may_put_call_and_wait_in_the_middle_of_the_same(run, waits):
    script = f"""
        def on_alarm(*_):
            global count
            count += 1
            made.append((actor.echo(al.put(filled(-count))), -count))
            if {waits}:
                check(made[-1][0].result(), -count)
            if count < 1000:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 0.003))

        with al.start():
            actor, made, count = al.spawn(Worker).result(), [], 0
            signal.signal(signal.SIGALRM, on_alarm)
            signal.setitimer(signal.ITIMER_REAL, 0.001)
            while count < 1000 or made:
                n = count
                [al.put(filled(n)) for _ in range(5)]
                check(actor.echo(filled(n)).result(), n)
                while made:
                    (lambda ref, value: check(ref.result(), value))(*made.pop())
            nothing_is_stored(actor)
        print("done")
    """
    assert run(script) == "done\n"


def test_a_finalizer_may_put_and_call_on_whichever_thread_collects_it(run):
    script = """
        class Cycle:
            def __init__(self, n):
                self.n, self.me = n, self

            def __del__(self):
                made.append((actor.echo(al.put(filled(self.n))), self.n))

        with al.start():
            actor, made = al.spawn(Worker).result(), []
            gc.freeze()
            for n in range(1000):
                gc.set_threshold(random.randint(1, 60), 1, 1)
                Cycle(-n)
                check(actor.echo(filled(n)).result(), n)
                while made:
                    (lambda ref, value: check(ref.result(), value))(*made.pop())
            gc.collect()
            made.clear()
            nothing_is_stored(actor)
        print("done")
    """
    assert run(script) == "done\n"
