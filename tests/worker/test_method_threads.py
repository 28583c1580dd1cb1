"""With `threads=`, plain methods run outside the actor's loop."""

import asyncio
import contextvars
import gc
import multiprocessing
import sqlite3
import threading
import weakref

import pytest

import actorlite as al
from actorlite._data.engine import TransferEngine
from cast import LARGE, Worker
from support import has_noted, stores

pytestmark = pytest.mark.usefixtures("runtime")


def held():
    class Held(Worker):
        def __init__(self):
            super().__init__()
            self.released = threading.Event()

        def hold(self, entry, *_):
            self.log.append(entry)
            assert self.released.wait(30)
            return threading.get_ident()

        async def release(self):
            self.released.set()

    return Held


async def test_with_one_thread_all_plain_code_runs_on_it_and_may_run_a_loop(tmp_path):
    class Client:
        def __init__(self, path):
            self.database, self.setting = sqlite3.connect(path), contextvars.ContextVar("setting")
            self.setting.set(asyncio.run(asyncio.sleep(0, "from init")))

        def __enter__(self):
            self.database.execute("create table notes (text)")
            self.token = contextvars.ContextVar("entered").set(True)

        def __exit__(self, *error):
            self.token.var.reset(self.token)
            self.note("left")

        def __del__(self):
            self.database.commit()

        def note(self, text):
            self.database.execute("insert into notes values (?)", [text])
            return asyncio.run(asyncio.sleep(0, self.setting.get()))

        def rows(self):
            try:
                while True:
                    yield self.note("step")
            finally:
                self.note("closed")

        async def is_on_main(self):
            return threading.current_thread() is threading.main_thread()

    client = await al.options(threads=1).spawn(Client, tmp_path / "notes")
    assert await al.gather(map(client.note, range(50))) == ["from init"] * 50
    assert await al.call(client, lambda self: self.note(50)) and await client.is_on_main()
    async with client.rows() as rows:
        assert await anext(rows) == "from init"
    await al.stop(client)
    database = sqlite3.connect(tmp_path / "notes")
    notes = [text for (text,) in database.execute("select text from notes")]
    database.close()
    assert notes[:52] == [*range(51), "step"] and notes[-2:] == ["closed", "left"]


async def test_n_plain_calls_run_at_once_while_async_and_urgent_ones_go_on():
    actor = await al.options(threads=2).spawn(held())
    refs = [actor.hold(n, al.put(Worker().array())) for n in range(5)]
    await has_noted(actor, 0, 1)
    assert await al.cancel(refs.pop(3)) is None
    assert sorted(await actor.urgent_notes()) == [0, 1]
    assert (await al.stats(actor)).received == {"shm": 2 * 4 * LARGE}  # none for those queued
    await actor.release()
    assert len(set(await al.gather(refs))) == 2
    assert sorted(await actor.notes()) == [0, 1, 2, 4]


async def test_cancelling_a_running_call_waits_for_it_and_keeps_its_slot():
    actor = await al.options(threads=2, max_concurrency=1).spawn(held())
    running, behind = actor.hold("running"), actor.note("behind")
    await has_noted(actor, "running")
    cancelling = al.cancel(running)
    with pytest.raises(TimeoutError):
        cancelling.result(0.1)
    assert await actor.urgent_notes() == ["running"]
    await al.call(actor, al.urgent(lambda self: self.released.set()))
    await cancelling, await behind
    with pytest.raises(al.CallCancelledError):
        await running


async def test_a_result_is_as_it_was_when_its_method_returned():
    def bump(self, step):
        self.kept[0] += step
        return self.kept[0]

    actor = await al.options(threads=1).spawn(Worker, Worker().array(0))
    one = al.put(Worker().array(1))
    values = await al.gather([al.call(actor, bump, one) for _ in range(20)])
    assert [(each.min(), each.max()) for each in values] == [(n, n) for n in range(1, 21)]
    await stores(actor, 0)


async def test_a_dropped_ref_lasts_until_a_thread_has_read_it():
    def delay_transfers(_):  # past the end of a loan, as the first use of a GPU does
        start = TransferEngine.start
        TransferEngine.start = lambda *args: threading.Timer(0.3, start, args).start()

    source, actor = await al.spawn(Worker), await al.options(threads=1).spawn(Worker)
    await source.array(), await al.call(actor, delay_transfers)
    assert await actor.total(source.array(2)) == 2 * LARGE


async def test_errors_from_a_thread_arrive_as_they_do_from_the_loop():
    with pytest.raises(ValueError, match="invalid literal"):
        await al.options(threads=1).spawn(int, "x")
    with pytest.raises(ValueError, match="threads"):
        al.options(threads=0)
    actor = await al.options(threads=1).spawn(Worker)
    with pytest.raises(KeyError) as caught:
        await actor.echo(actor.fail(KeyError()))
    assert "in fail" in str(caught.value.__cause__) and "runner" not in str(caught.value.__cause__)
    for error in (SystemExit(3), StopIteration()):
        with pytest.raises(al.RemoteError):
            await actor.fail(error)
    with pytest.raises(al.SerializationError):
        await al.call(actor, lambda _: threading.Lock())


async def test_a_thread_can_wait_for_its_own_actor_only_while_another_could_answer():
    class Recursive:
        def descend(self, depth):
            return depth and 1 + al.context().handle.descend(depth - 1).result()

        def by_loop(self, name):
            return asyncio.run(asyncio.wait_for(getattr(al.context().handle, name)(0), 30))

        async def later(self, value):
            return value

        def by_function(self):
            async def function(_):
                return 5

            return al.call(al.context().handle, function).result()

        @al.urgent
        def hurry(self, depth):
            return depth and 1 + al.context().handle.hurry(depth - 1).result()

    one, two = (al.options(threads=n).spawn(Recursive) for n in (1, 2))
    one, two = await one, await two
    assert (await two.descend(1), await one.by_loop("later")) == (1, 0)
    assert (await one.by_function(), await one.hurry(2)) == (5, 2)
    for ref in (one.descend(1), two.descend(2), one.by_loop("descend")):
        with pytest.raises(RuntimeError, match="for ever"):
            await ref


async def test_a_thread_can_fork_and_a_failed_generator_keeps_nothing():
    def fork(_):
        child = multiprocessing.get_context("fork").Process(target=int)
        child.start(), child.join()
        return child.exitcode

    def fail(self, value):
        gc.disable()
        self.keep(weakref.ref(value))
        yield 1 / 0

    actor = await al.options(threads=1).spawn(Worker)
    assert await al.call(actor, fork) == 0
    with pytest.raises(ZeroDivisionError):
        list(al.call(actor, fail, Worker().array()))
    assert await al.call(actor, lambda self: self.kept[0]() is None)


@pytest.mark.gpu
async def test_a_threads_own_stream_orders_its_arguments_and_results():
    import torch

    class Doubler:
        def __init__(self):
            torch.cuda.set_stream(torch.cuda.Stream())

        def double(self, tensor):
            torch.cuda._sleep(20_000_000)
            return tensor * 2

    source, doubler = await asyncio.gather(
        al.options(gpus=0.1).spawn(Worker), al.options(gpus=0.1, threads=1).spawn(Doubler)
    )
    totals = [source.total(doubler.double(source.tensor(n))) for n in range(10)]
    assert await al.gather(totals) == [2 * n * LARGE for n in range(10)]
