"""`al.submit`: what a task can be, where it runs, and tasks that wait for tasks."""

import asyncio
import collections
import functools
import os
import random
import threading
import time
from unittest import mock

import numpy as np
import pytest

import actorlite as al
from actorlite._calls import task_pool
from actorlite._cluster.control import task_workers
from cast import LARGE, Worker
from support import eventually, is_gone, run_script

CPUS = len(os.sched_getaffinity(0))
ALONE = al.options(cpus=CPUS)  # so that one worker has all of the tasks


@pytest.fixture
def soon_idle(monkeypatch):
    monkeypatch.setattr(task_pool, "IDLE_SECONDS", 0.05)
    monkeypatch.setattr(task_workers, "IDLE_SECONDS", 0.05)


async def test_any_callable_is_a_task_and_refs_are_its_arguments(runtime):
    async def add(a, b=0):
        await asyncio.sleep(0)
        return a + b

    actor = await al.spawn(Worker)
    first = al.submit(functools.partial(pow, 2), 3)
    second = al.submit(add, first, b=actor.echo(al.submit(len, "four")))
    assert await al.gather([second, al.submit(lambda: asyncio.run(add(1, 2)))]) == [12, 3]
    assert await al.submit(lambda ref: ref.result(), al.by_ref(second)) == 12
    assert await al.submit(lambda fn: fn, fn="a keyword") == "a keyword"
    assert await al.submit(lambda: actor.echo(5).result()) == 5
    assert await al.submit(os.getpid) != os.getpid()


async def test_a_generator_gives_a_stream(runtime):
    def plain(count):
        yield from (np.full(LARGE, n) for n in range(count))

    async def failing():
        yield 1
        raise KeyError("late")

    assert [int(item[-1]) async for item in al.submit(plain, 5)] == list(range(5))
    stream = al.submit(failing)
    assert await anext(stream) == 1
    with pytest.raises(KeyError, match="late"):
        await anext(stream)


async def test_an_exception_arrives_as_itself_and_reaches_the_tasks_that_depend_on_it(runtime):
    failed = al.submit(int, "many")
    for ref in (failed, al.submit(abs, failed)):
        with pytest.raises(ValueError, match="many"):
            await ref


async def test_misuse_is_refused_at_once(runtime):
    with pytest.raises(TypeError, match="takes a function"):
        al.submit(3)
    with pytest.raises(ValueError, match="For tasks there is retries="):
        al.options(max_restarts=1).submit(abs, 1)
    with pytest.raises(ValueError, match="retries"):
        await al.options(retries=1).spawn(Worker)
    with pytest.raises(al.PlacementError, match="A task asks for cpus="):
        await al.options(cpus=CPUS + 1).submit(abs, 1)


async def test_many_tasks_each_get_their_own_result(runtime):
    refs = [al.submit(divmod, n, 7) if n % 500 else al.submit(str, n) for n in range(5000)]
    assert await al.gather(refs) == [divmod(n, 7) if n % 500 else str(n) for n in range(5000)]


async def test_a_function_has_what_its_closure_held_when_it_was_submitted(runtime):
    factor, seen = 1, []

    def scale(number):
        return factor * number

    def note(entry):
        seen.append(entry)
        return seen

    refs = []
    for factor in range(4):  # noqa: B007
        refs += [al.submit(scale, 10), al.submit(scale, 100)]
    assert await al.gather(refs) == [0, 0, 10, 100, 20, 200, 30, 300]
    assert await al.gather([ALONE.submit(note, n) for n in range(3)]) == [[0], [1], [2]]
    seen.append("ours")
    assert await ALONE.submit(note, 3) == ["ours", 3]


async def test_a_task_never_sees_what_an_earlier_one_was_given_or_assigned(runtime):
    first = None

    def remember(value):
        nonlocal first
        first = first or value
        return first

    class Scaler:
        def scale(self):
            return factor

    assert await al.gather([ALONE.submit(remember, n) for n in (1, 2, 3)]) == [1, 2, 3]
    for factor in range(3):
        assert await ALONE.submit(lambda scaler: scaler.scale(), Scaler()) == factor


@pytest.mark.parametrize("draw", [random.random, random.betavariate, np.random.beta])
async def test_random_functions_do_not_bring_their_generators_state(runtime, draw):
    arguments = () if draw is random.random else (1, 1)
    assert len(set(await al.gather([al.submit(lambda: draw(*arguments)) for _ in range(5)]))) == 5


async def test_a_task_has_its_submitters_present_environment(runtime, monkeypatch, tmp_path):
    refs = []
    for name in "ab":
        monkeypatch.setenv("KIND", name)
        refs.append(al.submit(os.getenv, "KIND"))
    monkeypatch.chdir(tmp_path)
    assert await al.gather([*refs, al.submit(os.getcwd)]) == ["a", "b", str(tmp_path)]


async def test_code_goes_to_a_worker_once(runtime, monkeypatch):
    sent, define = [], task_pool.TaskPools.define

    def noting(pools, link, function):
        with mock.patch.object(link, "send", wraps=link.send) as send:
            define(pools, link, function)
        sent.extend(call.args[0].pickle for call in send.call_args_list)

    monkeypatch.setattr(task_pool.TaskPools, "define", noting)
    functions = (lambda n: n + 1, lambda n: n - 1) * 50
    assert await al.gather([ALONE.submit(fn, 0) for fn in functions]) == [1, -1] * 50
    assert sum(map(bool, sent)) == 2


async def test_no_more_tasks_run_at_once_than_there_are_cpus(runtime):
    def span():
        began = time.monotonic()
        time.sleep(0.1)
        return began, time.monotonic()

    spans = await al.gather([al.options(env={"KIND": str(n % 2)}).submit(span) for n in range(8)])
    assert max(sum(a <= at < b for a, b in spans) for at, _ in spans) <= CPUS


@pytest.mark.skipif(CPUS < 2, reason="needs two workers")
async def test_quick_tasks_do_not_wait_behind_one_that_turns_out_slow(runtime, tmp_path):
    def step(is_slow, release=str(tmp_path / "release")):
        while is_slow and not os.path.exists(release):
            time.sleep(0.01)

    refs = [al.submit(step, n == 1500) for n in range(2000)]
    slow = refs.pop(1500)
    await asyncio.wait_for(al.gather(refs), 30)
    (tmp_path / "release").touch()
    await slow


async def test_a_task_is_cancelled_whether_it_waits_or_runs(runtime, tmp_path):
    async def hang(path):
        path.touch()
        await asyncio.Event().wait()

    running, waiting = (ALONE.submit(hang, tmp_path / name) for name in ("first", "second"))
    await eventually((tmp_path / "first").exists)
    for ref in (waiting, running):
        await al.cancel(ref)
        with pytest.raises(al.CallCancelledError):
            await ref
    assert await ALONE.submit(abs, -1) == 1 and not (tmp_path / "second").exists()


async def test_tasks_get_their_environment_bundle_and_gpus(nvml, runtime):
    assert await al.options(env={"KIND": "a b"}).submit(os.getenv, "KIND") == "a b"
    assert await al.submit(os.getenv, "KIND") is None
    assert await al.submit(os.getenv, "CUDA_VISIBLE_DEVICES") == ""
    mask = await al.options(gpus=2).submit(os.getenv, "CUDA_VISIBLE_DEVICES")
    assert len(mask.split(",")) == 2
    group = await al.placement_group([{"cpus": 0.5}, {"cpus": 0.5}])
    in_the_second = al.options(cpus=0.5, placement=group[1])
    assert await in_the_second.submit(lambda: al.context().bundle.index) == 1
    everything = await al.options(gpus=8).spawn(Worker)  # once the idle worker has ended
    assert len((await everything.about("gpus"))[0]) == 8


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_recursion_finishes_on_few_workers(runtime, is_async):
    forked = al.options(cpus=CPUS / 2, preload=[])

    def tree(depth):
        below = al.gather([forked.submit(tree, depth - 1) for _ in range(2 * bool(depth))]).result()
        return sum(below, collections.Counter([os.getpid()]))

    async def async_tree(depth):
        below = await al.gather(
            [forked.submit(async_tree, depth - 1) for _ in range(2 * bool(depth))]
        )
        return sum(below, collections.Counter([os.getpid()]))

    tasks_by_worker = await forked.submit(async_tree if is_async else tree, 6)
    assert tasks_by_worker.total() == 127 and len(tasks_by_worker) < 63  # of which 63 wait


def waits():
    def reserve():
        al.placement_group([{"cpus": CPUS}]).result().remove().result()

    def read_two_streams():
        pairs = zip(*(ALONE.submit(lambda: (yield from range(200))) for _ in "ab"), strict=True)
        assert len(list(pairs)) == 200

    def get():
        queue = al.Queue()
        put = ALONE.submit(lambda: queue.put(1).result())
        assert queue.get().result() == 1
        put.result()

    return {
        "queue": get,
        "future": lambda: ALONE.submit(abs, 1).future().result(),
        "spawn": lambda: al.stop(ALONE.spawn(Worker).result()).result(),
        "placement group": reserve,
        "streams": read_two_streams,
    }


@pytest.mark.parametrize("name", waits())
async def test_other_waits_lend_the_cpus_too(runtime, name):
    await asyncio.wait_for(ALONE.submit(waits()[name]), 60)


async def test_a_thread_that_a_task_left_waiting_does_not_stop_the_lending(runtime, monkeypatch):
    def leave(actor):
        threading.Thread(target=actor.after("gate").result, daemon=True).start()
        time.sleep(0.1)

    monkeypatch.setattr(task_pool, "IDLE_SECONDS", 0.05)
    await ALONE.submit(leave, actor := await al.spawn(Worker))
    await asyncio.sleep(0.3)
    assert await asyncio.wait_for(ALONE.submit(lambda: ALONE.submit(abs, 1).result()), 60) == 1
    await actor.open("gate")


async def test_neither_a_cancelled_task_nor_nested_ones_keep_an_actor_waiting(runtime, tmp_path):
    half = al.options(cpus=CPUS / 2, placement_timeout=30)

    def keep_busy(stop):
        refs = [half.submit(time.sleep, 0.02) for _ in range(8)]
        while not stop.exists():
            refs.pop(0).result()
            refs.append(half.submit(time.sleep, 0.02))
            stop.with_name("busy").touch()
        al.gather(refs).result()

    busy = [half.submit(keep_busy, tmp_path / "stop") for _ in range(2)]
    await eventually((tmp_path / "busy").exists)
    await half.spawn(Worker)
    (tmp_path / "stop").touch()
    await al.gather(busy)
    too_large = ALONE.submit(abs, 1)
    await asyncio.sleep(0.2)
    await al.cancel(too_large)
    await half.spawn(Worker)


async def test_a_result_outlasts_its_idle_worker(soon_idle, runtime):
    def make():
        import torch

        return os.getpid(), {"array": np.arange(LARGE), "tensor": torch.ones(LARGE).t()}

    ref = al.submit(make)
    pid = await ref[0]
    await eventually(lambda: is_gone(pid))
    _, value = await ref
    assert np.array_equal(value["array"], np.arange(LARGE)) and value["tensor"].sum() == LARGE
    del ref


async def test_an_idle_worker_stays_while_it_owns_a_value(soon_idle, runtime):
    pid, inner = await al.submit(lambda: (os.getpid(), al.put(np.ones(LARGE))))
    await asyncio.sleep(0.5)
    assert (await inner).sum() == LARGE
    del inner
    await eventually(lambda: is_gone(pid))


def test_tasks_that_wait_at_shutdown_fail():
    with al.start():
        refs = [ALONE.submit(time.sleep, 60) for _ in range(3)]
    for ref in refs:
        with pytest.raises(al.ActorliteError):
            ref.result(timeout=10)


def test_map_reduce(tmp_path):
    source = """
        import collections, zlib, actorlite as al

        LINES = ["the cat sat", "the dog sat down", "a cat and the dog"] * 20

        def count(lines, reducers):
            parts = [collections.Counter() for _ in range(reducers)]
            for word in " ".join(lines).split():
                parts[zlib.crc32(word.encode()) % reducers][word] += 1
            return parts

        def merge(*counts):
            return sum(counts, collections.Counter())

        with al.start():
            mapped = [al.submit(count, LINES[n::4], 3) for n in range(4)]
            reduced = [al.submit(merge, *(parts[n] for parts in mapped)) for n in range(3)]
            assert al.submit(merge, *reduced).result() == collections.Counter(" ".join(LINES).split())
            print(sum(map(len, al.gather(reduced).result())))
    """
    assert run_script(tmp_path, source) == "7\n"


def test_a_parameter_server(tmp_path):
    source = """
        import numpy as np, actorlite as al

        TRUTH = np.linspace(-1, 1, 8)

        class Server:
            def __init__(self):
                self.weights = np.zeros(8)

            def apply(self, *gradients):
                self.weights -= 0.2 * sum(gradients) / max(len(gradients), 1)
                return self.weights

        def gradient(weights, seed):
            inputs = np.random.default_rng(seed).normal(size=(64, 8))
            return inputs.T @ inputs @ (weights - TRUTH) / 64

        def train(server, seed):
            for step in range(60):
                server.apply(gradient(server.apply().result(), seed + step))

        with al.start():
            in_step, loose = (al.spawn(Server).result() for _ in range(2))
            weights = in_step.apply()
            for step in range(60):
                weights = in_step.apply(*(al.submit(gradient, weights, 3 * step + n) for n in range(3)))
            al.gather([al.submit(train, loose, 100 * n) for n in range(3)]).result()
            print([np.allclose(ref.result(), TRUTH, atol=1e-3) for ref in (weights, loose.apply())])
    """
    assert run_script(tmp_path, source) == "[True, True]\n"


@pytest.mark.gpu
async def test_a_gpu_result_outlasts_its_worker(runtime):
    def make():
        import torch

        return os.getpid(), torch.arange(LARGE, device="cuda")

    ref = al.options(gpus=1).submit(make)
    pid = await ref[0]
    await eventually(lambda: is_gone(pid))
    check = al.options(gpus=1).submit(lambda made: (made[1].is_cuda, int(made[1][-1])), ref)
    assert await check == (True, LARGE - 1)
    del ref, check
