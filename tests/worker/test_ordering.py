import asyncio

import pytest

import actorlite as al
from cast import Box, Worker, workers
from support import eventually

pytestmark = pytest.mark.usefixtures("runtime")


async def test_calls_start_in_the_order_made_whatever_they_carry():
    actor, other = await workers(2)
    foreign = await al.call(other, lambda _: [al.put(n) for n in range(50)])
    extras = [lambda: 0, lambda: bytes(2 << 20), lambda: Box(foreign.pop()), lambda: 0, lambda: 0]
    for n in range(200):
        (actor.note if n % 3 else actor.note_async)(n, extras[n % 5]())
    assert await actor.notes() == list(range(200))


async def test_neither_a_decorator_nor_a_finished_ref_lets_a_call_be_overtaken():
    class Decorated(Worker):
        def wrapped(self, entry):
            return self.note_async(entry)

    actor = await al.spawn(Decorated)
    for n in range(0, 120, 4):
        actor.wrapped(n), actor.note(n + 1), actor.note_async(al.put(n + 2)), actor.note(n + 3)
    assert await actor.notes() == list(range(120))


async def test_a_plain_method_holds_the_loop_and_async_ones_interleave(tmp_path):
    actor = await al.spawn(Worker)
    waiting = actor.after("go", 1)
    actor.block(tmp_path / "started", tmp_path / "release")
    opened = actor.open("go")
    await eventually((tmp_path / "started").exists)
    assert (await al.wait([waiting, opened], timeout=0.1))[0] == []
    (tmp_path / "release").touch()
    assert await waiting == 1


async def test_an_async_call_that_waits_for_a_ref_is_overtaken():
    actor, source = await workers(2)
    first = actor.note_async("first", source.after("go"))
    await actor.note("second")
    await source.open("go")
    await first
    assert await actor.notes() == ["second", "first"]


@pytest.mark.parametrize(("method", "limit"), [("note", None), ("note", 4), ("note_async", 1)])
async def test_other_calls_that_wait_for_a_ref_are_not(method, limit):
    source, actor = await al.spawn(Worker), await al.options(max_concurrency=limit).spawn(Worker)
    getattr(actor, method)("first", source.after("go"))
    second = actor.note_async("second")
    assert (await al.wait([second], timeout=0.1))[0] == []
    await source.open("go")
    assert await actor.notes() == ["first", "second"]


@pytest.mark.parametrize("limit", [None, 1])
async def test_a_call_that_waits_for_a_ref_does_not_hold_up_the_caller_that_makes_it(limit):
    async def ask_back(self, actor):
        await self.after("go")
        return await actor.echo(5)

    source, actor = await al.spawn(Worker), await al.options(max_concurrency=limit).spawn(Worker)
    result = actor.echo(al.call(source, ask_back, actor))
    await al.stats(actor)  # the call has arrived
    await source.open("go")
    assert await result == 5


@pytest.mark.parametrize("limit", [1, 3])
async def test_max_concurrency_bounds_the_calls_that_are_running(limit):
    class Counter:
        running = most = 0

        async def work(self, fail):
            self.running += 1
            self.most = max(self.most, self.running)
            for _ in range(200):
                await asyncio.sleep(0)
            self.running -= 1
            if fail:
                raise ValueError
            return self.most

    actor = await al.options(max_concurrency=limit).spawn(Counter)
    results = await asyncio.gather(*(actor.work(n % 2) for n in range(41)), return_exceptions=True)
    assert results[-1] == limit


async def test_an_async_method_can_await_a_call_to_its_own_actor():
    async def recurse(_):
        return await al.context().handle.echo(al.put([3]))

    assert await al.call(await al.spawn(Worker), recurse) == [3]


@pytest.mark.parametrize(
    "wait",
    [
        lambda ref: ref.result(),
        lambda ref: al.get(ref).result(),
        lambda ref: al.wait([ref]).result(),
    ],
)
async def test_blocking_on_an_unfinished_call_to_ones_own_actor_is_an_error(wait):
    actor = await al.spawn(Worker)
    with pytest.raises(RuntimeError, match="would wait for ever"):
        await al.call(actor, lambda _: wait(al.context().handle.echo(1)))
    drivers_call = actor.after("go")
    with pytest.raises(RuntimeError, match="would wait for ever"):
        await al.call(actor, lambda _, ref: wait(ref), al.by_ref(drivers_call))
    await actor.open("go")
    await drivers_call
    await al.call(actor, lambda _, ref: wait(ref), al.by_ref(drivers_call))


async def test_awaiting_ones_own_actor_when_it_starts_no_other_call_is_an_error():
    async def recurse(_):
        return await al.context().handle.echo(1)

    class Eager(Worker):
        async def __init__(self):
            await recurse(self)

    with pytest.raises(RuntimeError, match="would wait for ever"):
        await al.call(await al.options(max_concurrency=1).spawn(Worker), recurse)
    with pytest.raises(RuntimeError, match="would wait for ever"):
        await al.spawn(Eager)


async def test_a_call_made_during_init_starts_after_it():
    class Starter(Worker):
        async def __init__(self):
            al.context().handle.note("called")
            await al.stats()  # the call has arrived
            super().__init__()

    assert await (await al.spawn(Starter)).notes() == ["called"]
