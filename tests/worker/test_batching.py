"""Methods marked with al.batch."""

import asyncio
import threading
import time

import numpy as np
import pytest

import actorlite as al
from cast import Worker
from support import eventually, run_script

pytestmark = pytest.mark.usefixtures("runtime")


class Model(Worker):
    @al.batch(max_size=4, wait=3600)
    def four(self, items, scale=1):
        self.log.append(items)
        return [
            item if isinstance(item, Exception) else item * s
            for item, s in zip(items, scale, strict=True)
        ]

    @al.batch(max_size=3, wait=0.01)
    async def slow(self, items):
        self.log.append(items)
        await self.after("go")
        return items

    @al.batch(wait=0.001)
    def run(self, functions):
        return functions[0](self, functions)

    @al.batch(max_size=5, wait=0.001)
    def step(self, items):
        time.sleep(0.001)  # the model's own time, in which other calls and turns arrive
        self.log.append(items)
        return items

    async def generate(self, name, count, _):
        for n in range(count):
            yield await self.step((name, n))


async def test_calls_from_any_process_run_together_and_each_gets_its_own_item():
    model, other = await asyncio.gather(al.spawn(Model), al.spawn(Worker))
    calls = [model.four(1), model.four(other.echo(2), 10), model.four(scale=3, items=3)]
    calls.append(al.call(other, lambda _, model: model.four(4).result(), model))
    assert await al.gather(calls) == [1, 20, 9, 4]
    assert await al.gather([model.four(n) for n in range(400)]) == list(range(400))
    first, *others = await model.notes()
    assert sorted(first) == [1, 2, 3, 4] and others == [
        [*range(n, n + 4)] for n in range(0, 400, 4)
    ]


async def test_an_exception_in_the_list_or_a_bad_argument_fails_only_that_call():
    model = await al.spawn(Model)
    calls = [model.four(1), model.four(), model.four(KeyError("it")), model.four(3), model.four(4)]
    one, missing, error, *rest = await asyncio.gather(*calls, return_exceptions=True)
    assert [one, *rest] == [1, 3, 4] and isinstance(error, KeyError)
    assert isinstance(missing, TypeError) and "Model.four(): missing" in str(missing)


@pytest.mark.parametrize(
    ("function", "error", "text"),
    [
        (
            lambda _, calls: calls[1:],
            ValueError,
            r"Model\.run\(\) is batched, and returned 2 results for 3 calls",
        ),
        (lambda *_: None, TypeError, "must return a list, and not NoneType"),
        (lambda *_: "abc", TypeError, "must return a list, and not str"),
        (lambda _, calls: (calls, calls, calls), TypeError, "must return a list, and not tuple"),
        (lambda *_: map(int, "abc"), ValueError, "invalid literal"),
        (lambda self, _: self.run(None), RuntimeError, "is awaiting itself"),
        (lambda *_: 1 / 0, ZeroDivisionError, "division"),
    ],
)
async def test_a_batch_that_goes_wrong_fails_all_of_its_calls(function, error, text):
    async def three(self, function):
        return await asyncio.gather(*map(self.run, [function] * 3), return_exceptions=True)

    model = await al.spawn(Model)
    for outcome in await al.call(model, three, function):
        with pytest.raises(error, match=text):
            raise outcome
    assert await model.step(1) == 1


async def test_a_cancelled_call_leaves_its_batch():
    model = await al.spawn(Model)
    calls = [model.four(n) for n in range(3)]
    await model.pid()
    await al.cancel(calls.pop(1))
    assert await al.gather([*calls, model.four(3), model.four(4)]) == [0, 2, 3, 4]
    assert await model.notes() == [[0, 2, 3, 4]]


@pytest.mark.parametrize("options", [{}, {"max_concurrency": 9}], ids=str)
async def test_the_next_batch_grows_while_an_async_one_runs(options):
    model = await al.options(**options).spawn(Model)
    await model.step(None)
    await al.call(model, lambda self: self.log.clear())
    calls = [model.slow(0)]
    await eventually(model.notes)
    calls += [model.slow(n) for n in range(1, 6)]
    ending = al.cancel(calls.pop(0))
    with pytest.raises(TimeoutError):
        ending.result(timeout=0.05)  # as its batch is still running
    await asyncio.gather(model.open("go"), ending)
    assert await al.gather(calls) == [1, 2, 3, 4, 5]
    assert await model.notes() == [[0], [1, 2, 3], [4, 5]]


async def test_a_method_may_return_rows_of_a_buffer_that_it_uses_again():
    class Reusing:
        buffer = np.zeros((2, 100_000))

        @al.batch(max_size=2)
        def fill(self, values):
            for row, value in zip(self.buffer, values, strict=False):
                row[:] = value
            return self.buffer[: len(values)]

    actor = await al.spawn(Reusing)
    rows = await al.gather([actor.fill(n) for n in range(41)])
    assert [set(row) for row in rows] == [{n} for n in range(41)]


async def test_with_threads_a_plain_batch_runs_on_one_of_them():
    def where(_, calls):
        return [asyncio.run(asyncio.sleep(0, threading.current_thread().name))] * len(calls)

    assert "method" in await (await al.options(threads=1).spawn(Model)).run(where)


@pytest.mark.parametrize("options", [{}, {"threads": 1}], ids=str)
async def test_ranks_in_lockstep_make_the_same_batches(options):
    async def drive(_, group, name):
        async def request(n):
            await asyncio.sleep(n / 500)
            call = group.step((name, -n))
            al.cancel(call) if n % 3 == 0 else await call
            async with group.generate(f"{name}{n}", 40, al.put(n))[n % 2] as stream:
                async for _, step in stream:
                    if step == 2 * n:
                        break

        await asyncio.gather(*map(request, range(30)))

    group, other = await asyncio.gather(
        al.options(lockstep=True, **options).spawn_group(Model, 2), al.spawn(Worker)
    )
    await asyncio.gather(al.call(other, drive, group, "a"), drive(None, group, "b"))
    first, second = await group.notes()
    assert first == second and max(map(len, first)) == 5


def test_it_works_on_a_class_in_a_script_and_outside_an_actor(tmp_path):
    source = """
        import asyncio, actorlite as al

        class Sizes:
            @al.urgent
            @al.batch
            def size(self, items):
                return [len(items)] * len(items)

        async def main():
            local = Sizes()
            print(await asyncio.gather(local.size(0), local.size(0)))
            async with al.start():
                print(await (await al.spawn(Sizes)).size(0))

        asyncio.run(main())
    """
    assert run_script(tmp_path, source) == "[2, 2]\n1\n"


def test_misuse_is_refused_where_the_class_is_defined():
    def generator(self, items):
        yield

    for misuse, error, text in [
        (lambda: al.batch(8), TypeError, r"@al.batch\(max_size=8\)"),
        (lambda: al.batch(max_size=0), ValueError, "max_size"),
        (lambda: al.batch(wait="2ms"), TypeError, "wait"),
        (lambda: al.batch(generator), TypeError, "generator"),
        (lambda: al.batch(lambda self: []), TypeError, "at least one"),
        (lambda: al.batch(lambda self, *items: []), TypeError, r"\*args"),
    ]:
        with pytest.raises(error, match=text):
            misuse()
