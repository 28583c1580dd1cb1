"""Placement through the public API, with real processes and a stand-in for eight GPUs."""

import asyncio
import os
import subprocess
import sys
import threading

import pytest

import actorlite as al
from actorlite._cluster.node.agent import NodeAgent
from actorlite._cluster.placement.planner import Planner
from cast import Worker
from support import eventually, is_gone

pytestmark = pytest.mark.usefixtures("nvml", "runtime")


async def free_gpus():
    return (await al.cluster()).hosts[0].free_gpus


async def comes_to(gpus):
    async def check():
        return await free_gpus() == gpus

    await eventually(check)


async def test_bundles_take_gpus_in_the_order_that_the_host_sees_them(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,6,5,4,0,7,1,2")
    pg = await al.placement_group([{"GPU": 1, "CPU": 0.5}, {" gpus": 2}, {"cpus": 0.25}])
    (host,) = (await al.cluster()).hosts
    assert [(b.index, b.host, [g.index for g in b.gpus]) for b in pg] == [
        (0, host.name, [3]),
        (1, host.name, [6, 5]),
        (2, host.name, []),
    ]
    assert pg[1:] == [pg[1], pg[-1]] and len(pg) == len(set(pg)) == 3
    assert (host.free_gpus, host.free_cpus) == (5, host.cpus - 0.75)
    assert [gpu.numa_node for gpu in host.gpus] == [0, 1, 1, 1, 0, 1, 0, 0]


@pytest.mark.parametrize("masked", [True, False])
async def test_an_actor_with_no_gpu_starts_children_on_chosen_bundles(masked):
    async def start_children(_):
        bundles = al.context().placement_group[2:]
        options = al.options(gpus=0.8, placement=bundles, mask_gpus=masked)
        return await (await options.spawn_group(Worker, 2)).about("gpus", "bundle", "device")

    pg = await al.placement_group([{"gpus": 1}] * 4)
    engine = await al.options(placement=pg).spawn(Worker)
    assert await engine.about("gpus", "placement_group") == [[], pg]
    assert await al.call(engine, start_children) == [
        [pg[n].gpus, pg[n], "cuda:0" if masked else f"cuda:{n}"] for n in (2, 3)
    ]


async def test_children_inherit_the_group_unless_they_opt_out():
    async def child(_, **options):
        return await (await al.options(**options).spawn(Worker)).about("bundle", "gpus")

    pg = await al.placement_group([{"gpus": 1}] * 2)
    parent = await al.options(placement=pg[0]).spawn(Worker)
    assert [(await al.call(parent, child, gpus=1))[0] for _ in pg] == list(pg)
    bundle, (gpu,) = await al.call(parent, child, gpus=1, placement=None)
    assert (bundle, gpu.index) == (None, 2)
    with pytest.raises(
        al.PlacementError, match=r"cpus=1, and its placement group has 0.*=None opts"
    ):
        await al.call(parent, child, cpus=1)


async def test_ranks_take_the_bundles_in_the_order_given():
    pg = await al.placement_group([{"gpus": 1}] * 3)
    for placement, expected in [(pg, [0, 1]), ([pg[2], pg[0], pg[1]], [2, 0]), (pg[1], [1, 1])]:
        group = await al.options(gpus=0.25, placement=placement).spawn_group(Worker, 2)
        assert [bundle.index for (bundle,) in await group.about("bundle")] == expected
    with pytest.raises(ValueError, match="2 bundles for 3 ranks"):
        al.options(placement=pg[:2]).spawn_group(Worker, 3)


@pytest.mark.parametrize("parts", [10, 3])
async def test_fractions_fit_one_gpu_exactly(parts):
    pg = await al.placement_group([{"gpus": 1 / parts}] * parts)
    assert len({bundle.gpus[0] for bundle in pg}) == 1 and await free_gpus() == 7


async def test_removing_a_group_ends_its_actors_and_its_waiters_and_twice_is_harmless():
    pg = await al.placement_group([{"gpus": 8}])
    inside = al.options(gpus=8, placement=pg)
    actor = await inside.spawn(Worker)
    pid, waiting = await actor.pid(), inside.spawn(Worker)
    await asyncio.gather(pg.remove(), pg.remove())
    await pg.remove()
    assert is_gone(pid) and await free_gpus() == 8
    with pytest.raises(al.ActorDiedError, match="ended with its placement group"):
        await actor.echo(1)
    with pytest.raises(al.ActorliteError, match="placement group"):
        await waiting
    with pytest.raises(al.PlacementError, match="has been removed"):
        await inside.spawn(Worker)


async def test_a_group_ends_with_its_creator_and_everything_is_free_again():
    creator = await al.spawn(Worker)
    pg = await al.call(creator, lambda _: al.placement_group([{"gpus": 2}] * 3).result())
    tenant = await al.options(gpus=0.3, placement=pg).spawn(Worker)
    await al.kill(creator)
    await al.watch(tenant)
    await comes_to(8)


async def test_a_group_waits_in_turn_says_so_and_can_time_out_or_be_cancelled(caplog):
    holder = await al.placement_group([{"gpus": 7}])
    for kind in (TimeoutError, al.PlacementError):
        with pytest.raises(kind, match=r"waits for gpus=2\. Free now: cpus=\d+, gpus=1\."):
            await al.placement_group([{"gpus": 1}] * 2, timeout=0.01)
    with pytest.raises(TimeoutError, match="Worker waits for gpus=2"):
        await al.options(gpus=2, placement_timeout=0).spawn(Worker)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(al.placement_group([{"gpus": 8}]), 0.05)
    large, small = al.placement_group([{"gpus": 8}]), al.options(gpus=1).spawn(Worker)
    await eventually(lambda: "behind A placement group" in caplog.text)
    assert await free_gpus() == 1
    await holder.remove()
    await (await large).remove()
    assert await (await small).echo(1) == 1


@pytest.mark.parametrize(
    ("bundles", "options", "error", "text"),
    [
        ([{"gpus": 9}], {}, al.PlacementError, "gpus=9, and this host has 8"),
        ([{"gpus": 1}] * 2, {"strategy": " STRICT-spread\n"}, al.PlacementError, "strict_spread"),
        ([{"gpus": 1}], {"strategy": "tight"}, ValueError, "one of 'pack'"),
        ({"gpus": 1}, {}, TypeError, "list of dicts"),
        ([], {}, ValueError, "1 to 100,000"),
        (iter(lambda: {"cpus": 1}, None), {}, ValueError, "1 to 100,000"),
        ([{}], {}, ValueError, "reserves nothing"),
        ([{"memory": 1}], {}, ValueError, "has 'memory'"),
        ([{"gpus": 1, "GPU": 1}], {}, ValueError, "once each"),
        ([{"gpus": 1}, {"gpus": 1.5}], {}, ValueError, r"bundles\[1\]\['gpus'\]"),
        ([{"gpus": 1}], {"timeout": "5"}, TypeError, "number of seconds"),
    ],
)
async def test_a_bad_group_is_refused_and_reserves_nothing(bundles, options, error, text):
    with pytest.raises(error, match=text):
        await al.placement_group(bundles, **options)
    assert await free_gpus() == 8


async def test_a_host_is_chosen_by_name():
    (host,) = (await al.cluster()).hosts
    actor = await al.options(host=f" {host.name.upper()}\n").spawn(Worker)
    assert await actor.about("host") == [host.name]
    with pytest.raises(al.PlacementError, match=f"no host 'elsewhere'. There is {host.name}"):
        await al.options(host="elsewhere").spawn(Worker)


async def test_a_prefix_may_fork_and_close_descriptors(tmp_path):
    report = tmp_path / "a report; $(x)"
    profiler = (
        "import subprocess as s, sys; s.run(sys.argv[2:]); open(sys.argv[1], 'w').write('done')"
    )
    actor = await al.options(prefix=[sys.executable, "-c", profiler, report]).spawn(Worker)
    assert await al.call(actor, lambda _: os.getppid()) != os.getpid()
    await al.stop(actor)
    assert report.read_text() == "done"
    with pytest.raises(al.ActorDiedError, match="no-such-profiler"):
        await al.options(prefix=["no-such-profiler"]).spawn(Worker)
    with pytest.raises(TypeError, match="must be a list"):
        al.options(prefix="nsys profile")


async def test_another_python_has_its_own_packages_first(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    (site,) = tmp_path.glob("lib/*/site-packages")
    (site / "psutil.py").write_text("OWN = True")
    (site / "rest.pth").write_text("\n".join(sys.path))
    actor = await al.options(python=f"{tmp_path}/bin/python\n").spawn(Worker)
    assert await al.call(actor, lambda _: (sys.prefix, __import__("psutil").OWN)) == (
        str(tmp_path),
        True,
    )


@pytest.mark.parametrize(("owner", "slow"), [(Planner, "submit"), (NodeAgent, "_start_process")])
async def test_a_slow_placement_or_launch_holds_up_no_call(monkeypatch, owner, slow):
    def held(*arguments):
        began.set()
        assert go_on.wait(30)
        return work(*arguments)

    began, go_on, work = threading.Event(), threading.Event(), getattr(owner, slow)
    actor = await al.spawn(Worker)
    monkeypatch.setattr(owner, slow, held)
    spawning = al.spawn(Worker)
    assert began.wait(30)
    assert (await actor.array(2) == 2).all()
    go_on.set()
    assert await (await spawning).echo(1) == 1
