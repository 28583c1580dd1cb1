"""The I/O thread's end, which every shutdown waits for, and the pools of threads."""

import asyncio
import threading

import pytest

from actorlite._core.threads import IoThread, ThreadPool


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
