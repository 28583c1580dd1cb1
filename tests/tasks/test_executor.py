"""`al.Executor`, against what the documentation of `concurrent.futures` promises."""

import asyncio
import concurrent.futures as futures
import os
import signal
import threading
import time

import pytest

import actorlite as al
from actorlite._calls.process import Process
from support import run_script, script


@pytest.fixture
def hold(tmp_path):
    """Submits a task that runs until the file "release" exists, and waits for it to begin."""

    def until_released(folder):
        (folder / "began").touch()
        while not (folder / "release").exists():
            time.sleep(0.01)
        return "released"

    def submit(executor):
        future = executor.submit(until_released, tmp_path)
        while not (tmp_path / "began").exists():
            assert not futures.wait([future], 0.01).done
        return future

    return submit


def test_submit_map_wait_and_callbacks():
    with al.Executor(2) as executor:
        assert list(executor.map(pow, range(300), [2] * 300)) == [n * n for n in range(300)]
        good, bad = executor.submit(dict, fn=1), executor.submit(int, "x")
        assert futures.wait([good, bad]).done == set(futures.as_completed([good, bad]))
        assert good.result() == {"fn": 1} and isinstance(bad.exception(), ValueError)
        called = threading.Event()
        executor.submit(abs, 1).add_done_callback(lambda _: called.set())
        assert called.wait(20)
        with pytest.raises(TimeoutError):
            next(executor.map(time.sleep, [0.3], timeout=0.01))
        last = executor.submit(time.sleep, 0.1)
    assert last.done() and Process.current is None
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)
    executor.shutdown()


def test_only_a_future_that_has_not_begun_can_be_cancelled(hold, tmp_path):
    with al.Executor(1) as executor:
        running = hold(executor)
        first, second = (executor.submit((tmp_path / name).touch) for name in "ab")
        assert running.running() and not running.cancel() and not first.running()
        assert first.cancel() and futures.wait([first], 20).done
        executor.shutdown(wait=False, cancel_futures=True)
        (tmp_path / "release").touch()
    assert running.result() == "released" and second.cancelled()
    assert not (tmp_path / "a").exists() and not (tmp_path / "b").exists()


def test_cancelled_futures_do_not_hold_up_those_behind_them(hold, tmp_path):
    with al.Executor(1) as executor:
        hold(executor)
        *cancelled, last = (executor.submit(abs, -n) for n in range(4))
        assert all(future.cancel() for future in cancelled)
        assert not futures.wait(cancelled, 20).not_done
        (tmp_path / "release").touch()
        assert last.result(20) == 3


def test_a_crash_or_a_bad_argument_fails_only_its_own_future():
    with al.Executor(1, options=al.options(call_timeout=5)) as executor:
        crash, unsent = executor.submit(os._exit, 1), executor.submit(id, threading.Lock())
        assert executor.submit(abs, -2).result() == 2
        assert isinstance(crash.exception(), al.ActorDiedError)
        assert isinstance(unsent.exception(), al.SerializationError)
        assert "generator" in str(executor.submit(lambda: (yield)).exception())


@pytest.mark.parametrize("arguments", [{"max_workers": 0}, {"options": al.options(name="x")}])
def test_bad_arguments_start_nothing(arguments):
    with pytest.raises(ValueError, match=r"max_workers|name="):
        al.Executor(**arguments)


async def test_it_joins_a_runtime_and_serves_a_loop(runtime):
    def nested():
        with al.Executor() as inner:
            return sum(inner.map(abs, range(-3, 0)))

    loop = asyncio.get_running_loop()
    with al.Executor(1, options=al.options(cpus=len(os.sched_getaffinity(0)))) as executor:
        pids = await asyncio.gather(*(loop.run_in_executor(executor, os.getpid) for _ in range(9)))
        assert await loop.run_in_executor(executor, nested) == 6
    assert len(set(pids)) == 1 and await al.submit(abs, -1) == 1


def test_a_program_does_not_exit_before_its_futures_finish(tmp_path):
    source = """
        import time, actorlite as al
        al.Executor().submit(time.sleep, 0.3).add_done_callback(lambda done: print(done.result()))
    """
    assert run_script(tmp_path, source) == "None\n"


@pytest.mark.parametrize("then", ["futures[0].result()", "pass"])
def test_ctrl_c_ends_a_block_whose_tasks_are_still_running(tmp_path, then):
    source = f"""
        import signal, time, actorlite as al
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def hang():
            print("running")
            time.sleep(999)

        with al.Executor(1) as executor:
            futures = [executor.submit(hang) for _ in range(2)]
            {then}
    """
    with script(tmp_path, source) as process:
        assert "running" in process.stdout.readline()
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=30)[1]
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")
