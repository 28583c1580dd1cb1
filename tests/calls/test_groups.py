"""Groups: starting, calling, scattering and balancing."""

import asyncio
import concurrent.futures
import contextlib
import errno
import os
import socket

import numpy as np
import psutil
import pytest

import actorlite as al
from cast import LARGE, Worker, workers
from support import eventually, has_noted, is_gone, offline, run_script

pytestmark = pytest.mark.usefixtures("runtime")

VARIABLES = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"


def is_free(port):
    with socket.socket() as rival:
        try:
            rival.bind(("127.0.0.1", int(port)))
        except OSError as error:
            assert error.errno == errno.EADDRINUSE
            return False
    return True


async def test_ranks_have_their_variables_and_plain_actors_none_of_the_launchers(monkeypatch):
    launchers = (*VARIABLES, "TORCHELASTIC_USE_AGENT_STORE", "SLURM_PROCID")
    for name in launchers:
        monkeypatch.setenv(name, "7")
    plain, *groups = await asyncio.gather(
        al.spawn(Worker), al.spawn_group(Worker, 2), al.spawn_group(Worker, 2)
    )
    assert await plain.about(*launchers, "rank", "world_size") == [None] * 8 + [0, 1]
    ports = [(await group[0].about("MASTER_PORT"))[0] for group in groups]
    assert ports[0] != ports[1]
    assert await groups[0].about(*launchers, "rank", "world_size", "name") == [
        [str(n), "2", str(n), "2", "127.0.0.1", ports[0], None, None, n, 2, f"Worker[{n}]"]
        for n in range(2)
    ]
    assert not is_free(ports[0])
    await al.stop(groups[0])
    await eventually(lambda: is_free(ports[0]))  # `stop` waits for the processes, not the port


async def test_ranks_start_in_parallel(tmp_path):
    class Meeting(Worker):
        def __init__(self):
            rank = al.context().rank
            self.block(tmp_path / f"{rank}", release=tmp_path / f"{(rank + 1) % 3}")
            assert (tmp_path / f"{(rank + 1) % 3}").exists()

    assert len(await al.spawn_group(Meeting, 3)) == 3


@pytest.mark.parametrize(("how", "error"), [("raises", KeyError), ("dies", al.ActorDiedError)])
async def test_one_failed_rank_undoes_the_group_though_the_others_hang(how, error):
    class Broken:
        async def __init__(self):
            if al.context().rank != 1:
                await asyncio.Event().wait()
            os._exit(1) if how == "dies" else {}["missing"]

    with pytest.raises(error, match="On rank 1 of 3"):
        await al.options(cpus=1 / 3).spawn_group(Broken, 3)
    assert [child.name() for child in psutil.Process().children()] == ["sh"]
    (host,) = (await al.cluster()).hosts
    assert host.free_cpus == host.cpus


class Counted:
    pickled = 0

    def __reduce__(self):
        Counted.pickled += 1
        return int, ()


async def test_a_broadcast_is_pickled_and_stored_once(tmp_path):
    group, Counted.pickled = await al.spawn_group(Worker, 3), 0
    group.block(al.scatter(tmp_path / f"{n}" for n in range(3)), tmp_path / "go")
    results = group.total(np.ones(LARGE), al.scatter(np.ones(n) for n in range(3)))
    noted = group.note(Counted())
    stats = await al.stats()
    assert (stats.objects, stats.bytes, Counted.pickled) == (1, 4 * 2 * LARGE, 1)
    (tmp_path / "go").touch()
    assert await results == [LARGE, LARGE + 1, LARGE + 2] and await noted == [None] * 3


async def test_scatter_gives_each_rank_only_its_own_as_a_direct_argument():
    group = await al.spawn_group(Worker, 2, al.scatter("ab"[n] for n in range(2)))
    assert await al.call(group, lambda self: self.kept) == [["a"], ["b"]]
    arrays = group.array(al.scatter([1, 2]))
    assert await group[::-1].total(named=al.scatter(arrays)) == [LARGE, 2 * LARGE]
    assert [(await al.stats(rank)).received for rank in group] == [{"shm": 4 * LARGE}] * 2
    assert await group.echo(al.scatter(map(al.by_ref, arrays))) == list(arrays)
    assert [array[0] for array in await arrays] == [1, 2] == [a[0] for a in arrays.result()]
    assert (await arrays[1])[0] == 2 and len(arrays) == 2
    with pytest.raises(ValueError, match="3 items for 2 ranks"):
        group.echo(al.scatter([1, 2, 3]))
    with pytest.raises(TypeError, match="only for a direct argument of a group"):
        group[0].echo(al.scatter([1]))
    with pytest.raises(TypeError, match=r"Use al\.scatter\(results\)"):
        group.echo(arrays)


async def test_a_group_is_sliced_rebuilt_and_sent_and_has_no_public_name():
    group = await al.spawn_group(Worker, 3)
    assert await group[1:].about("rank") == [[1], [2]]
    assert await al.call(al.Group([group[2], group[0]]), Worker.about, "rank") == [[2], [0]]
    assert al.Group(group) == group == await group[0].echo(group)
    assert await al.call(group[0], lambda _, g: g[1:].echo(5).result(), group) == [5, 5]
    assert not [name for name in vars(al.Group) if not name.startswith("_")]
    with pytest.raises(AttributeError, match="Did you mean 'echo'"):
        group.ecko()
    for bad, error in [([], ValueError), (group[0], TypeError), ([1], TypeError)]:
        with pytest.raises(error):
            al.Group(bad)


async def test_calls_from_many_threads_reach_every_rank_in_one_order():
    group, source = await al.spawn_group(Worker, 3), await al.spawn(Worker)
    late = group.note_async("first", al.scatter([0, source.after("go"), 0]))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        calls = list(pool.map(group.note_async, range(400)))
    await source.open("go")
    await asyncio.gather(late, *calls)
    first, *others = await group.notes()
    assert first[0] == "first" and others == [first] * 2


async def test_the_first_failure_is_raised_at_once_with_its_rank(caplog):
    async def work(self, fails):
        return await self.hang() if not fails else {}["missing"]

    group = await al.spawn_group(Worker, 3)
    with al.call(group, work, al.scatter([False, False, True])) as results:
        with pytest.raises(KeyError, match="On rank 2 of 3"):
            results.result()
        with pytest.raises(KeyError, match=r"On rank 2 of 3, in Worker\[2\]\.work"):
            await results
        await has_noted(group[0], "hang began")
    await has_noted(group[0], "hang ended")
    hanging, pids = group.hang(), await group.pid()
    with pytest.raises(TimeoutError):
        hanging.result(timeout=0.01)
    watching = al.watch(group)
    await al.kill(group[1])
    with pytest.raises(al.ActorDiedError, match=r"^On rank 1 of 3: Worker\[1\] "):
        await hanging
    assert (await watching).handle == group[1]
    await al.kill(group)
    del hanging
    assert all(map(is_gone, pids)) and not caplog.text


@pytest.mark.parametrize("is_pooled", [False, True])
@pytest.mark.parametrize("dies", [False, True])
async def test_a_death_is_raised_and_not_the_broken_collective_that_it_caused(is_pooled, dies):
    async def work(self):
        if al.context().rank == 0:
            raise RuntimeError("Connection reset by peer")
        await self.after("the news")
        self.crash()

    group = await al.spawn_group(Worker, 2)
    with al.call(al.Pool([group]).any if is_pooled else group, work) as results:
        await group[0].pid()
        if dies:
            group[1].open("the news").future()
        with pytest.raises(al.ActorDiedError if dies else RuntimeError):
            while True:  # polling must not put the error off
                with contextlib.suppress(TimeoutError):
                    results.result(timeout=0.05)


async def test_balance_picks_the_least_busy_live_rank():
    group = al.Group(await workers(3))
    pids, pool = await group.pid(), al.balance(group)
    assert isinstance(pool, al.Handle) and {await pool.pid() for _ in range(3)} == set(pids)
    with group[0].hang():
        assert {await al.call(pool, Worker.pid) for _ in range(6)} == set(pids[1:])
        await al.kill(group[1])
        assert {await pool.pid() for _ in range(6)} == {pids[2]}
    other = await al.spawn(Worker)
    assert await al.call(other, lambda _, pool: {pool.pid().result() for _ in range(4)}, pool) == {
        pids[0],
        pids[2],
    }
    await al.stop(pool)
    with pytest.raises(al.ActorDiedError):
        await pool.pid()


@pytest.mark.parametrize("restarts", [0, 1])
async def test_a_balanced_handle_tells_its_receiver_which_ranks_have_ended(restarts):
    group = await al.options(max_restarts=restarts).spawn_group(Worker, 2)
    pids, pool, other = await group.pid(), al.balance(group), await al.spawn(Worker)
    await al.stop(group[0])
    with pytest.raises(al.ActorDiedError):
        await group[0].pid()

    async def burst(_, pool):
        return await asyncio.gather(*(pool.pid() for _ in range(4)))

    assert await al.call(other, burst, pool) == [pids[1]] * 4


def test_a_dead_rank_fails_the_call_while_the_others_hang_in_a_collective(tmp_path):
    source = """
        import os, signal, actorlite as al

        class Rank:
            def __init__(self):
                import torch.distributed as dist
                dist.init_process_group("gloo")

            def total(self, absent=None):
                import time, torch
                if al.context().rank == absent:
                    if not os.fork():  # keeps gloo's sockets open, as a dead host would
                        time.sleep(60)
                    os.kill(os.getpid(), signal.SIGKILL)
                torch.distributed.all_reduce(value := torch.ones(1))
                return value.item()

        with al.start():
            group = al.options(logs="off").spawn_group(Rank, 2).result()
            print(group.total().result())
            try:
                group.total(absent=1).result()
            except al.ActorDiedError as error:
                print(str(error).split(" (")[0])
    """
    assert run_script(tmp_path, source, prefix=offline()) == "[2.0, 2.0]\nOn rank 1 of 2: Rank[1]\n"


async def test_a_rank_that_dies_after_its_own_init_undoes_the_group_too():
    class Early:
        async def __init__(self):
            if al.context().rank:
                await asyncio.Event().wait()
            asyncio.get_running_loop().call_later(0.05, os._exit, 1)

    with pytest.raises(al.ActorDiedError, match=r"On rank 0 of 2: Early\[0\].*code 1"):
        await al.spawn_group(Early, 2)
