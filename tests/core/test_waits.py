"""Futures, and the waits that serve both `await` and `result()`."""

import asyncio
import threading

import pytest

from actorlite._core.future import Future
from actorlite._core.lock import state_lock
from actorlite._core.operation import Awaited, Operation, blocking, stopping


async def by_await(steps):
    return await Awaited(steps)


async def by_blocking(steps):
    return await asyncio.to_thread(blocking, steps)


@pytest.mark.parametrize("drive", [by_await, by_blocking])
async def test_one_wait_serves_a_loop_and_a_thread(drive):
    def total():
        yield first
        yield second
        return first.result() + second.result()

    first, second = Future(), Future()
    waiting = asyncio.ensure_future(drive(total()))
    await asyncio.to_thread(second.settle, 2)
    await asyncio.to_thread(first.settle, 1)
    assert await waiting == 3


def test_each_waiter_gets_its_own_copy_of_the_real_exception():
    future, caught = Future(), []
    try:
        raise FileNotFoundError(2, "gone", "weights.pt") from KeyError("why")
    except OSError as error:
        future.fail(error)
    for _ in range(2):
        with pytest.raises(FileNotFoundError) as raised:
            Operation("work", future).result()
        caught.append(raised.value)
    assert caught[0] is not caught[1] and future.error.__traceback__.tb_frame.f_locals == {}
    assert (caught[1].filename, type(caught[1].__cause__)) == ("weights.pt", KeyError)


def test_a_time_out_leaves_the_work_running():
    future = Future()
    operation = Operation("Work", future)
    with pytest.raises(TimeoutError, match="Work did not finish in 0 s"):
        operation.result(0)
    assert not future.watchers
    future.settle(7)
    assert operation.result(0) == 7


async def test_a_cancelled_wait_ends_only_after_the_last_write_however_often_it_is_cancelled():
    def forever():
        began.settle(None)
        yield Future()

    def stop():
        asked.settle(None)
        return stopped

    began, asked, stopped = Future(), Future(), Future()
    task = asyncio.ensure_future(by_await(stopping("Work", forever(), stop)))
    await began
    task.cancel()
    await asked
    for _ in range(3):
        task.cancel()
        await asyncio.sleep(0)
    assert not task.done()
    stopped.settle(None)
    with pytest.raises(asyncio.CancelledError):
        await task


def test_a_wait_under_the_state_lock_lets_another_thread_take_it():
    def settle():
        with state_lock:
            future.settle(1)

    future, thread = Future(), threading.Thread(target=settle)
    with state_lock, state_lock:
        thread.start()
        assert future.block(20)
    thread.join()
