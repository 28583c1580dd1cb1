"""A short lack of descriptors, threads or address space fails one operation, and no later one."""

import textwrap

import pytest

from support import ROOT, run_script

PRELUDE = """
import contextlib, os, resource, threading
import numpy as np, psutil
import actorlite as al
from cast import LARGE, Worker

@contextlib.contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)

def descriptors():
    return limited(resource.RLIMIT_NOFILE, 0)

def address_space():
    return limited(resource.RLIMIT_AS, psutil.Process().memory_info().vms + (4 << 20))

@contextlib.contextmanager
def threads():
    "Root has no limit on threads, so ask for a stack that no system can give."
    threading.stack_size(1 << 60)
    try:
        yield
    finally:
        threading.stack_size(0)

def outcome(work):
    try:
        return work()
    except (al.ActorliteError, OSError) as error:
        return f"{type(error).__name__}: {error}"
"""
CAUSES = {
    "descriptors": "Too many open files",
    "threads": "start new thread",
    "address_space": "start new thread|Cannot allocate memory",
}


@pytest.mark.parametrize("lack", CAUSES)
def test_each_operation_works_or_names_the_shortage_and_works_afterwards(
    tmp_path, monkeypatch, lack
):
    source = f"""
        import logging, re
        logging.disable(logging.WARNING)

        def try_all(_, other, stranger, refs):
            big, channel, target = np.ones(8 * LARGE), refs[2], {{"w": np.zeros(8 * LARGE)}}
            works = {{
                "first call": lambda: stranger.echo(1).result(30) == 1,
                "put": lambda: al.put(big).result(30).all(),
                "argument": lambda: other.total(big).result(30) == big.size,
                "read": lambda: refs[0].result(30).all(),
                "read by tcp": lambda: al.get(refs[1], transport="tcp").result(30).all(),
                "pull": lambda: channel.pull(target).result(30) == 1 and target["w"].all(),
            }}
            other.echo(0).result(), al.wait(refs[:2], count=2).result()
            with {lack}():
                during = {{name: outcome(work) for name, work in works.items()}}
            return during, {{name: outcome(work) for name, work in works.items()}}

        with al.start():
            actor, other, stranger = (al.options(logs="off").spawn(Worker).result() for _ in "abc")
            channel = al.WeightChannel()
            channel.publish({{"w": np.ones(8 * LARGE)}}).result()
            refs = [other.array(1, 8 * LARGE), other.array(1, 8 * LARGE), channel]
            during, after = al.call(actor, try_all, other, stranger, refs).result()
            with {lack}():
                during["spawn"] = outcome(lambda: bool(al.spawn(Worker).result(30)))
            after["spawn"] = al.spawn(Worker).result().echo(True).result()
            failures = {{name: text for name, text in during.items() if text != True}}
            assert failures and all(re.search({CAUSES[lack]!r}, t) for t in failures.values()), during
            assert set(after.values()) == {{True}}, after
    """
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
    assert run_script(tmp_path, PRELUDE + textwrap.dedent(source)) == ""
