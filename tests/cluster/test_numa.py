"""Real affinity and memory policy calls, for the GPUs of a stand-in."""

import contextlib
import logging
import os
from pathlib import Path

import pytest

import actorlite as al
from cast import Worker

ALLOWED = os.sched_getaffinity(0)
HAS_POLICIES = Path("/proc/self/numa_maps").exists()


def binding(_):
    threads = [os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")]
    assert len(threads) > 1 and all(cpus == threads[0] for cpus in threads)
    policy = Path("/proc/self/numa_maps").read_text().split()[1] if HAS_POLICIES else None
    return threads[0], policy, al.context().numa_node


@pytest.fixture
def start(nvml, runtime, caplog):
    caplog.set_level(logging.DEBUG, "actorlite")

    async def start(**options):
        return await al.call(await al.options(**{"gpus": 1, **options}).spawn(Worker), binding)

    return start


async def test_an_actor_is_bound_to_its_gpus_node_and_one_line_says_so(
    start, nvml, caplog, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,2")
    await start()
    cpus, policy, node = await start()
    assert (cpus, node) == (nvml.SOCKETS[0], 0)
    assert policy == "prefer:0" or "no memory policy (refused" in caplog.messages[-1]
    assert (
        "logical GPU 1, physical 2, GPU-2a2b-0000, NUMA node 0; CUDA_VISIBLE_DEVICES='6,2'; "
        "applied CPU affinity "
    ) in caplog.messages[-1]
    assert len(caplog.messages) == 2
    threads = os.listdir("/proc/self/task")
    with contextlib.suppress(ProcessLookupError):
        assert all(os.sched_getaffinity(int(thread)) == ALLOWED for thread in threads)


@pytest.mark.parametrize("options", [{"numa": False}, {"gpus": 0}])
async def test_others_are_left_unbound(start, options):
    assert await start(**options) == (ALLOWED, "default" if HAS_POLICIES else None, None)


async def test_gpus_on_two_sockets_give_the_cpus_of_both_and_no_node(start, caplog):
    cpus, _, node = await start(gpus=8)
    assert (cpus, node) == (ALLOWED, None) and "no single known node" in caplog.text


@pytest.mark.parametrize(
    ("cpus", "nodes", "said"),
    [
        ({4000, 4001}, {0}, "no CPU affinity (CPUs 4000-4001 are not among the allowed"),
        (ALLOWED, {700}, "no memory policy (refused: "),
        (set(), {0}, "no CPU affinity (NVML names no CPU near it)"),
        (None, None, "no CPU affinity (NVML names no CPU near it), no memory policy"),
    ],
    ids=["node not allowed", "policy refused", "node with no CPUs", "NVML is silent"],
)
async def test_what_cannot_be_applied_is_left_out_and_said(start, nvml, caplog, cpus, nodes, said):
    nvml.GPUS[0].cpus, nvml.GPUS[0].nodes = cpus, nodes
    assert (await start())[0] == ALLOWED
    assert said in caplog.text


async def test_a_refused_affinity_call_does_not_stop_the_actor(start, caplog, monkeypatch):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "sched_setaffinity", refuse)
    assert (await start())[0] == ALLOWED
    assert "no CPU affinity (refused: Operation not permitted)" in caplog.text


async def test_omp_num_threads_follows_the_share_unless_the_user_has_set_it(
    nvml, runtime, monkeypatch
):
    async def threads(**options):
        actor = await al.options(**options).spawn(Worker)
        (value,) = await actor.about("OMP_NUM_THREADS")
        await al.kill(actor)
        return value

    assert await threads() == "1"
    assert await threads(cpus=len(ALLOWED) - 0.5) == await threads(gpus=8) == str(len(ALLOWED))
    assert await threads(env={"OMP_NUM_THREADS": "5"}) == "5"
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert await threads(gpus=1) == "7"
