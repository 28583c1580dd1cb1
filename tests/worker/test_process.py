"""An actor's process looks like the script's: its arguments, logging and signals."""

import asyncio
import contextlib
import multiprocessing
import os
import re
import signal
import sys
import threading
import time

import pytest

import actorlite as al
from cast import Worker
from support import eventually, has_noted, script


async def test_an_actor_and_its_children_have_the_scripts_arguments(runtime, monkeypatch):
    def of_child(_):
        return al.call(al.spawn(Worker).result(), lambda _: sys.argv).result()

    monkeypatch.setattr(sys, "argv", ["train.py", "--lr", "0.5", "", "a b\n", "\udcff"])
    assert await al.call(await al.spawn(Worker), of_child) == sys.argv


def test_an_actor_logs_what_the_script_would_and_can_still_set_its_own_logging_up(tmp_path):
    source = """
        import logging, actorlite as al
        logging.basicConfig(level=logging.INFO, format="{levelname} {name}: {message}", style="{")
        logging.disable(True)
        logging.getLogger("noisy").setLevel(logging.ERROR)
        logging.getLogger("train.detail").setLevel(logging.DEBUG)

        class Learner:
            def speak(self):
                for name in ("train", "noisy", "train.detail"):
                    logging.getLogger(name).debug("d"), logging.getLogger(name).info("i")

            def by_child(self):
                child = al.options(name="child").spawn(Learner).result()
                child.speak(), al.stop(child).result()

            def own(self):
                logging.basicConfig(level=logging.WARNING, format="own %(message)s")
                logging.info("i"), logging.warning("w")

        with al.start():
            learner = al.spawn(Learner).result()
            al.gather([learner.by_child(), learner.speak(), learner.own()]).result()
    """
    with script(tmp_path, source) as process:
        lines = re.sub(r" pid=\d+", "", process.communicate()[1]).splitlines()
    spoken = ["INFO train: i", "DEBUG train.detail: d", "INFO train.detail: i"]
    assert lines == [
        *(f"({name}) {line}" for name in ("child", "Learner") for line in spoken),
        "(Learner) own w",
    ]


@pytest.mark.parametrize("handled", [signal.SIGTERM, signal.SIGUSR1, None])
async def test_a_signal_to_a_forked_child_reaches_only_the_child(runtime, handled):
    async def run(self):
        if handled:
            asyncio.get_running_loop().add_signal_handler(handled, self.note, "signalled")
        codes = []
        for _ in range(10):  # at once, so that some come before the child has run at all
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
            child.start()
            os.kill(child.pid, handled or signal.SIGTERM)
            await asyncio.to_thread(child.join)
            codes.append(child.exitcode)
        return codes

    actor = await al.spawn(Worker)
    assert await al.call(actor, run) == [-(handled or signal.SIGTERM)] * 10
    assert await actor.notes() == []
    if handled:
        os.kill(await actor.pid(), handled)
        await has_noted(actor, "signalled")


def closing():
    class Closing(Worker):
        def __enter__(self):
            pass

        def __exit__(self, *error):
            self.kept[0].write_text("closed")

        async def outlast(self, go):
            self.note("began")
            while not go.exists():
                await asyncio.sleep(0.01)
            return "finished"

    return Closing


@pytest.fixture
def handler():
    previous = signal.signal(signal.SIGTERM, lambda *_: None)
    yield
    signal.signal(signal.SIGTERM, previous)


async def test_if_the_script_handles_sigterm_its_actors_serve_until_it_stops_them(
    handler, runtime, tmp_path, caplog
):
    caplog.set_level("INFO", "actorlite")
    actor, other = [await al.spawn(closing(), tmp_path / name) for name in "ab"]
    running, pids = actor.outlast(tmp_path / "go"), [await actor.pid(), await other.pid()]
    for pid in pids:
        os.kill(pid, signal.SIGTERM)
    await eventually(lambda: caplog.text.count("left for the script") == 2)
    (tmp_path / "go").touch()
    assert (await running, await actor.echo("checkpoint")) == ("finished", "checkpoint")
    await al.stop(actor)
    assert (await al.watch(actor)).exit_code == 0

    def insist():
        with contextlib.suppress(ProcessLookupError):  # it may end between two looks
            os.kill(pids[1], signal.SIGTERM)
        return (tmp_path / "b").exists()

    await eventually(insist)
    assert "SIGTERM" in (await al.watch(other)).reason
    assert [(tmp_path / name).read_text() for name in "ab"] == ["closed"] * 2


async def test_otherwise_sigterm_ends_an_actor_after_its_calls_and_counts_as_a_crash(
    runtime, tmp_path
):
    async def is_refused():
        try:
            return not await actor.pid()
        except al.ActorDiedError:
            return True

    actor = await al.options(max_restarts=1).spawn(closing(), tmp_path / "closed")
    running = actor.outlast(tmp_path / "go")
    os.kill(first := await actor.pid(), signal.SIGTERM)
    await eventually(is_refused)
    (tmp_path / "go").touch()
    assert await running == "finished"

    async def is_back():
        return not await is_refused()

    await eventually(is_back)
    assert (tmp_path / "closed").read_text() == "closed" and await actor.pid() != first
    os.kill(await actor.pid(), signal.SIGTERM)
    ended = await al.watch(actor)
    assert ended.exit_code == -signal.SIGTERM and "SIGTERM" in ended.reason


async def test_an_actor_that_outlasts_its_sigterm_is_killed(runtime, monkeypatch, tmp_path):
    started = tmp_path / "started"
    monkeypatch.setattr("actorlite._cluster.control.supervisor._SIGTERM_GRACE", 0.2)
    actor = await al.spawn(Worker)
    pid = await actor.pid()
    running = al.call(actor, lambda _: (started.touch(), threading.Event().wait()))
    await eventually(started.exists)
    os.kill(pid, signal.SIGTERM)
    with pytest.raises(al.ActorDiedError, match="after SIGTERM"):
        await running
