"""The I/O thread's end, which every shutdown waits for."""

import asyncio

import pytest

from actorlite._core.threads import IoThread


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
