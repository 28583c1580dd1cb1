"""`watch`, names and restarts."""

import asyncio
import contextlib
import os
import signal

import numpy as np
import pytest

import actorlite as al
from actorlite._cluster.control.actors import ActorRecord
from cast import LARGE, Box, Worker, workers
from support import eventually, is_gone, stores

pytestmark = pytest.mark.usefixtures("runtime")


async def crash(actor):
    with pytest.raises(al.ActorDiedError) as caught:
        await actor.crash()
    return str(caught.value)


@pytest.mark.parametrize(
    ("end", "code", "reason"),
    [(al.stop, 0, "stopped by al.stop"), (al.kill, -9, "killed by al.kill"), (crash, 3, "code 3")],
)
async def test_watch_says_how_an_actor_ended_before_and_after_and_anywhere(end, code, reason):
    actor, other = await workers(2)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(al.watch(actor), 0.01)
    early = al.watch(actor)
    await end(actor)
    elsewhere = al.call(other, lambda _: al.watch(actor).result())
    for ending in await asyncio.gather(early, al.watch(actor), elsewhere):
        assert (ending.exit_code, ending.handle) == (code, actor) and reason in ending.reason


async def test_a_watch_ends_with_the_runtime():
    actor = await al.spawn(Worker)
    watching = al.watch(actor)
    await al.shutdown()
    assert "runtime" in (await watching).reason and "runtime" in (await al.watch(actor)).reason


async def test_a_name_finds_its_actor_until_it_ends():
    name = 'cache "eu"/1\n<b>'
    named, other = al.options(name=f" {name}\n"), await al.spawn(Worker)
    spawning, early = named.spawn(Worker), al.lookup(name)
    actor = await spawning
    assert await early == await al.call(other, lambda _: al.lookup(name).result()) == actor
    assert await actor.about("name") == [name]
    with pytest.raises(ValueError, match="already an actor named"):
        await named.spawn(Worker)
    with pytest.raises(LookupError, match="Did you mean 'cache"):
        await al.lookup(name.upper())
    al.stop(actor)
    with pytest.raises(LookupError):
        await al.lookup(name)
    assert await named.spawn(Worker) != actor


@pytest.mark.parametrize("name", ["", " \n", "x" * 257, "\udc80", 5])
def test_a_bad_name_is_refused(name):
    with pytest.raises((ValueError, TypeError), match="name must be"):
        al.options(name=name)


async def test_racing_callers_get_one_actor_that_outlives_them_all():
    async def get(_):
        return await al.options(name="one", max_restarts=1).get_or_spawn(Worker, "kept")

    racers = al.Group(await workers(4))
    (actor,) = set(await al.call(racers, get))
    await al.kill(racers)
    await crash(actor)
    assert await al.call(await get(None), lambda self: self.kept) == ["kept"]
    with pytest.raises(TypeError, match="is a Worker, not a Box"):
        await al.options(name="one").get_or_spawn(Box, 1)
    with pytest.raises(ValueError, match="needs a name"):
        al.options().get_or_spawn(Worker)


async def test_when_the_first_racer_fails_or_gives_up_the_next_one_spawns():
    class Picky(Worker):
        async def __init__(self, how):
            await (asyncio.Event().wait() if how == "hangs" else asyncio.sleep(0))
            self.kept = {"works": how}[how]

    named = al.options(name="one")
    hangs, fails, works = (named.get_or_spawn(Picky, how) for how in ("hangs", "fails", "works"))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(hangs, 0.3)
    with pytest.raises(KeyError):
        await fails
    assert await al.call(await works, lambda self: self.kept) == "works"


async def test_a_crashed_actor_comes_back_from_the_same_arguments_until_its_restarts_are_used():
    source, array = await al.spawn(Worker), np.ones(LARGE)
    actor = await al.options(max_restarts=2).spawn(Worker, array, source.array(2))
    array[:] = 9
    for restarts in (1, 2):
        in_flight = actor.hang()
        assert "being restarted" in await crash(actor)
        new = [actor.note(n) for n in range(50)]
        with pytest.raises(al.ActorDiedError):
            await in_flight
        assert await actor.notes() == list(range(len(new)))
        assert await actor.about("restarts", "handle") == [restarts, actor]
        assert await al.call(actor, lambda self: self.total(*self.kept)) == 3 * LARGE
    late = await al.spawn(Worker)
    assert await al.call(late, lambda _: actor.about("restarts").result()) == [2]
    assert "restarted 2 time(s), and will not" in await crash(actor)
    assert (await al.watch(actor)).exit_code == 3
    for call in (actor.echo(1), al.stats(actor), al.call(late, lambda _: actor.echo(1).result())):
        with pytest.raises(al.ActorDiedError):
            await call
    await stores(source, 0)


async def test_the_old_instances_children_and_objects_are_gone_and_its_share_is_kept():
    cpus = len(os.sched_getaffinity(0))
    actor = await al.options(max_restarts=-1, cpus=cpus).spawn(Worker)
    child, stored = await al.call(actor, lambda _: al.spawn(Worker).result()), actor.array()
    pid, rival = await child.pid(), al.options(cpus=cpus).spawn(Worker)
    await al.wait([stored])
    watching = al.watch(actor)
    await crash(actor)
    assert (await al.stats(actor)).objects == 0 and is_gone(pid)
    with pytest.raises(al.ObjectLostError):
        await stored
    with pytest.raises(TimeoutError):
        watching.result(timeout=0)
    await al.kill(actor)
    assert "al.kill" in (await watching).reason and await rival


class Flaky(Worker):
    def __init__(self, folder):
        super().__init__()
        if restarts := al.context().restarts:
            self.block(folder / f"started {restarts}", folder / "release")
            assert restarts > 2, "not yet"


async def test_calls_wait_through_failed_restarts_which_back_off(tmp_path, monkeypatch):
    async def restart(self, pause):
        pauses.append(pause)
        return await original(self, pause)

    pauses, original = [], ActorRecord._restart
    monkeypatch.setattr(ActorRecord, "_restart", restart)
    actor = await al.options(max_restarts=3).spawn(Flaky, tmp_path)
    await crash(actor)
    cancelled, waiting = actor.note("cancelled"), actor.note("waited", np.ones(LARGE))
    await al.cancel(cancelled)
    (tmp_path / "release").touch()
    await waiting
    assert await actor.notes() == ["waited"] and pauses == [0, 0.1, 0.2]


@pytest.mark.parametrize("end", ["stop", "kill", "give up"])
async def test_calls_that_wait_for_a_restart_fail_when_it_will_not_come(tmp_path, end):
    actor = await al.options(max_restarts=1).spawn(Flaky, tmp_path)
    await crash(actor)
    waiting = actor.echo(1)
    await eventually((tmp_path / "started 1").exists)
    if end == "give up":
        (tmp_path / "release").touch()
    else:
        await (al.stop(actor, grace=0.1) if end == "stop" else al.kill(actor))
    with pytest.raises(al.ActorDiedError, match="not yet" if end == "give up" else "killed"):
        await waiting


async def test_a_first_init_that_crashes_is_not_restarted():
    class Broken:
        def __init__(self):
            os._exit(1)

    with pytest.raises(al.ActorDiedError):
        await al.options(max_restarts=5).spawn(Broken)


async def test_stop_finishes_a_restartable_actors_first_calls_and_is_no_crash():
    actor = await al.options(max_restarts=1).spawn(Worker)
    calls = [actor.echo(n) for n in range(20)]
    await al.stop(actor)
    assert await asyncio.gather(*calls) == list(range(20))
    assert (await al.watch(actor)).exit_code == 0


async def test_a_rank_restarts_with_its_own_arguments_and_balance_goes_round_it():
    group = await al.options(max_restarts=1).spawn_group(Worker, 2, al.scatter(["a", "b"]))
    pool, pids = al.balance(group), await group.pid()
    os.kill(pids[1], signal.SIGKILL)
    with contextlib.suppress(al.ActorDiedError):
        await group[1].hang()
    assert await pool.pid() == await pool.pid() == pids[0]
    assert await al.call(group, lambda self: (self.kept, os.environ["RANK"])) == [
        (["a"], "0"),
        (["b"], "1"),
    ]
    await al.stop(group)  # its first arguments are kept until then


async def test_a_crashed_actors_name_is_free_as_soon_as_its_death_is_seen():
    named = al.options(name="one")
    for spawn in (named.spawn, named.get_or_spawn, named.spawn):
        actor = await spawn(Worker)
        assert await actor.echo(1) == 1
        await crash(actor)


async def test_looking_oneself_up_during_init_is_an_error_and_no_hang():
    class Curious:
        async def __init__(self):
            await al.lookup("me")

    with pytest.raises(LookupError, match="still in its __init__"):
        await al.options(name="me").spawn(Curious)


async def test_an_init_that_itself_finds_an_object_lost_is_tried_again():
    class Puller(Worker):
        def __init__(self):
            if al.context().restarts == 1:
                raise al.ObjectLostError("The trainer is down.")

    await crash(actor := await al.options(max_restarts=-1).spawn(Puller))
    assert await actor.about("restarts") == [2]


async def test_an_actor_whose_arguments_are_lost_is_not_restarted_for_ever():
    def get(_):
        shared = al.options(name="one", max_restarts=-1)
        return shared.get_or_spawn(Worker, np.ones(LARGE)).result()

    actor = await al.call(first := await al.spawn(Worker), get)
    await al.stop(first)
    await crash(actor)
    with pytest.raises(al.ActorDiedError, match="ObjectLostError"):
        await actor.echo(1)


async def test_stop_finishes_the_calls_that_wait_for_a_new_init(tmp_path):
    class Slow(Worker):
        def __init__(self):
            if al.context().restarts:
                self.block(tmp_path / "started", tmp_path / "release")

    actor = await al.options(max_restarts=1).spawn(Slow)
    await crash(actor)
    waiting = actor.echo(1)
    await eventually((tmp_path / "started").exists)
    stopping = al.stop(actor)
    await al.cluster()  # the driver has taken the stop
    (tmp_path / "release").touch()
    assert await asyncio.gather(waiting, stopping) == [1, None]
