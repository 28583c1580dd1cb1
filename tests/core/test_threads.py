"""The I/O thread's end, which every shutdown waits for, and the pools of threads."""

import asyncio
import queue
import threading

import pytest

from actorlite._core.threads import IoThread, ThreadPool, Ticker


@pytest.mark.parametrize("turns", range(6))
def test_the_io_thread_ends_whichever_turn_its_last_task_ends_in(turns):
    async def stop_and_linger():
        io.stop(lambda: last_jobs.append("done"))
        for _ in range(turns):
            await asyncio.sleep(0)

    io, last_jobs = IoThread(), []
    outcome = io.run(stop_and_linger)
    io.join()
    assert (outcome.done, io.ended.done, last_jobs) == (True, True, ["done"])


def test_a_pool_starts_threads_up_to_its_limit_and_finishes_its_queue():
    def meet():
        together.wait(20)
        return threading.get_ident()

    pool, together = ThreadPool("test", most=3), threading.Barrier(3)
    outcomes = [pool.run(meet) for _ in range(9)]
    pool.close(20)
    assert len({outcome.result() for outcome in outcomes}) == 3
    with pytest.raises(RuntimeError, match="shut down"):
        pool.enqueue(print)


def test_a_ticker_that_is_started_during_its_last_tick_ticks_again():
    def tick():
        if (step := steps.pop(0)) == "start":
            ticker.start()
        seen.put(step)
        return step == "go on"

    steps, seen = ["go on", "start", "end"], queue.SimpleQueue()
    ticker = Ticker(io := IoThread(), 0.001, tick)
    ticker.start()
    try:
        assert [seen.get(timeout=20) for _ in range(3)] == ["go on", "start", "end"]
    finally:
        io.stop(lambda: None)
        io.join()
