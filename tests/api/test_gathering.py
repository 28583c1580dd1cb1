"""`al.gather`, `al.as_completed` and `ref.future()`, and the usual mistakes in waiting."""

import asyncio
import concurrent.futures
import threading
import weakref

import pytest

import actorlite as al
from cast import LARGE, Worker, workers

pytestmark = pytest.mark.usefixtures("runtime")


async def test_gather_gives_the_values_of_any_refs_in_order():
    first, second = await workers(2)
    array, pair = first.array(2), second.echo((1, [2]))
    theirs = await al.call(first, lambda _: al.put("put"))
    refs = [second.after("gate", 0), pair, pair[1], theirs, array, array, al.put(5)]
    gathering = al.gather(iter(refs))
    with pytest.raises(TimeoutError, match=r"al\.gather"):
        gathering.result(0.01)
    second.open("gate")
    *small, one, other, five = await gathering
    assert (small, five, one.sum()) == ([0, (1, [2]), [2], "put"], 5, 2 * LARGE)
    one += 1
    assert other.sum() == 2 * LARGE
    assert al.gather([pair[0], pair]).result() == [1, (1, [2])] and await al.gather([]) == []
    assert await al.gather(al.Group([first, second]).echo(3)) == [3, 3]


async def test_gather_raises_the_first_error_without_waiting_for_the_rest(caplog):
    actor = await al.spawn(Worker)
    refs = [actor.after("gate", 1), actor.fail(KeyError("first"))]
    with pytest.raises(KeyError, match="first"):
        await al.gather(refs)
    actor.open("gate")
    assert await refs[0] == 1 and not caplog.records


async def test_as_completed_gives_each_ref_as_it_finishes():
    actor = await al.spawn(Worker)
    refs = [actor.after(n, n) for n in range(4)]
    failed, order = actor.fail(KeyError()), [2, 0, 3, 1]
    with pytest.raises(KeyError):
        await failed
    completed, got = al.as_completed([*refs, failed, refs[1]]), []
    assert await anext(completed) is failed
    for n in order:
        actor.open(n)
        got.append(await (next(completed) if n % 2 else await anext(completed)))
    assert got == order and [ref async for ref in completed] == [refs[1]]
    assert list(completed) == list(al.as_completed([])) == []


async def test_as_completed_takes_many_refs_and_lets_go_of_each():
    actor = await al.spawn(Worker)
    assert sorted(ref.result() for ref in al.as_completed(map(actor.echo, range(20_000)))) == list(
        range(20_000)
    )
    completed = al.as_completed([actor.echo(1), actor.hang()])
    given = weakref.ref(next(completed))
    assert given() is None


@pytest.mark.parametrize("timeout", [-1, 0.05])
async def test_as_completed_times_out_after_giving_what_has_finished(timeout):
    actor = await al.spawn(Worker)
    refs = [actor.hang(), done := actor.echo(1)]
    await done
    blocking, waiting = (al.as_completed(refs, timeout=timeout) for _ in range(2))
    assert next(blocking) is await anext(waiting) is done
    with pytest.raises(TimeoutError, match="1 of 2 refs"):
        await anext(waiting)
    with pytest.raises(TimeoutError, match="1 of 2 refs"):
        next(blocking)


async def test_waiting_so_for_ones_own_calls_is_an_error():
    actor = await al.spawn(Worker)
    for wait in (lambda refs: al.gather(refs).result(), lambda refs: list(al.as_completed(refs))):
        with pytest.raises(RuntimeError, match="for ever"):
            await al.call(actor, lambda _, wait: wait([al.put(1), al.context().handle.pid()]), wait)


async def test_a_refs_future_works_with_concurrent_futures():
    actor, threads = await al.spawn(Worker), []
    late, given_up = actor.after("gate", 1).future(), actor.after("gate", 2)
    late.add_done_callback(lambda _: threads.append(threading.current_thread().name))
    assert given_up.future().cancel()
    futures = [
        actor.array().future(),
        actor.fail(KeyError("k")).future(),
        actor.echo([3])[0].future(),
    ]
    assert not concurrent.futures.wait(futures).not_done and not late.done()
    assert futures[0].result().sum() == LARGE and futures[2].result() == 3
    assert "in fail" in str(futures[1].exception().__cause__)
    actor.open("gate")
    assert (await asyncio.wrap_future(late), await given_up) == (1, 2)
    assert threads == ["actorlite-future"]
    lost = actor.hang().future()
    await al.shutdown()
    assert isinstance(lost.exception(20), al.ActorDiedError)


async def test_the_usual_mistakes_name_the_right_call():
    actor = await al.spawn(Worker)
    ref = actor.echo({"a": 1})
    with pytest.raises(AttributeError, match=r"al\.wait\(\) or al\.as_completed"):
        await asyncio.wait([ref])
    with pytest.raises(AttributeError, match=r"ref\.future\(\)"):
        concurrent.futures.wait([ref])
    with pytest.raises(TypeError, match=r"al\.gather\(refs\)"):
        al.get([ref])
    with pytest.raises(TypeError, match="list of refs, not Ref"):
        al.gather(ref)
    with pytest.raises(TypeError, match=r"not an operation.*asyncio\.gather"):
        al.gather([al.get(ref)])
    for argument in (al.get(ref, select=["a"]), [al.stats()]):
        with pytest.raises(TypeError, match=r"Await it.*ref\[key\]"):
            actor.echo(argument)
    for run in (
        lambda _: asyncio.run(asyncio.Future()),
        lambda _: asyncio.new_event_loop().run_forever(),
    ):
        with pytest.raises(RuntimeError, match=r"al\.options\(threads=1\)"):
            await al.call(actor, run)
