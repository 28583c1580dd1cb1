"""A many-GPU host, through a stand-in for pynvml. The actors are real processes."""

import asyncio
import os

import pytest

import actorlite as al
from actorlite._cluster.node import gpus
from actorlite._cluster.node.gpus import visible
from cast import Worker
from support import run_script

GPUS = [al.Gpu(f"GPU-{n}a{n}b-0000", n, "Stand-in", 80 << 30, n // 4) for n in range(8)]


@pytest.fixture
def eight_gpus(nvml, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6, 2,5")


@pytest.mark.parametrize(
    ("mask", "indices"),
    [
        (None, range(8)),
        ("3,6,5,4,0,7,1,2", [3, 6, 5, 4, 0, 7, 1, 2]),
        ("1", [1]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        (" 2, 0 \n", [2, 0]),
        ("GPU-4a4b-0000,gpu-1A", [4, 1]),
        ("GPU-", []),
        ("0,2,-1,1", [0, 2]),
        ("1,8,2", [1]),
        ("1,", [1]),
        ("²", []),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(mask, indices):
    assert [gpu.index for gpu in visible(GPUS, mask)] == list(indices)


def test_a_mig_instance_is_refused_by_name():
    with pytest.raises(al.PlacementError, match=r"MIG instance \(MIG-12\)"):
        visible(GPUS, "MIG-12")


async def look(gpus):
    def sees(_):
        order = os.environ["CUDA_DEVICE_ORDER"]
        return al.context().gpus, al.context().device, os.environ["CUDA_VISIBLE_DEVICES"], order

    return await al.call(await al.options(gpus=gpus).spawn(Worker), sees)


async def test_actors_get_gpus_from_the_drivers_own_and_fractions_share_one(eight_gpus, runtime):
    halves = await asyncio.gather(look(0.5), look(0.5))
    assert halves == [([GPUS[6]], "cuda:0", "6", "PCI_BUS_ID")] * 2
    assert await look(2) == ([GPUS[2], GPUS[5]], "cuda:0", "2,5", "PCI_BUS_ID")
    with pytest.raises(al.PlacementError, match=r"gpus=4, and this host has 3 .*'6, 2,5'"):
        await look(4)


async def test_a_failed_or_killed_actor_frees_its_gpus(eight_gpus, runtime):
    class Broken:
        def __init__(self):
            raise KeyError

    with pytest.raises(KeyError):
        await al.options(gpus=3).spawn(Broken)
    await al.kill(await al.options(gpus=3).spawn(Worker))
    assert len((await look(3))[0]) == 3


async def test_with_no_gpu_a_request_for_one_is_refused_at_once(monkeypatch, runtime):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(al.PlacementError, match=r"gpus=0\.5, and this host has 0"):
        await look(0.5)


@pytest.mark.parametrize(
    ("mask", "physical"),
    [("3,6,5,4,0,7,1,2", [3, 6, 5, 4]), ("1", [1]), (" GPU-7a , 2,x,3\n", [7, 2])],
)
async def test_ranks_get_the_physical_gpus_that_the_mask_means(
    nvml, runtime, monkeypatch, mask, physical
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    group = await al.options(gpus=1).spawn_group(Worker, len(physical))
    seen = await group.about("gpus", "CUDA_VISIBLE_DEVICES")
    assert seen == [[[GPUS[n]], str(n)] for n in physical]
    affinities = await al.call(group, lambda _: os.sched_getaffinity(0))
    assert affinities == [nvml.SOCKETS[n // 4] for n in physical]


async def test_unmasked_an_actor_sees_the_drivers_gpus_and_knows_its_own(eight_gpus, runtime):
    unmasked, names = al.options(mask_gpus=False), ("CUDA_VISIBLE_DEVICES", "device", "gpus")
    assert await (await unmasked.spawn(Worker)).about(*names) == ["6,2,5", "cpu", []]
    group = await unmasked.options(gpus=1).spawn_group(Worker, 2)
    assert await group.about(*names) == [
        ["6,2,5", "cuda:0", [GPUS[6]]],
        ["6,2,5", "cuda:1", [GPUS[2]]],
    ]


@pytest.mark.parametrize(("order", "physical"), [(None, 5), ("PCI_BUS_ID", 0)])
async def test_among_unlike_gpus_an_index_means_what_it_means_to_cuda(
    nvml, runtime, monkeypatch, order, physical
):
    nvml.GPUS[5].name = "Faster"
    fastest_first = [gpu.uuid for gpu in (GPUS[5], *GPUS[:5], *GPUS[6:])]
    monkeypatch.setattr(gpus, "_ASK_CUDA", f"print(*{fastest_first})")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    if order:
        monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    assert (await look(1))[2:] == (str(physical), "PCI_BUS_ID")


async def test_a_mig_instance_does_not_keep_actors_off_the_cpus(nvml, runtime, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-12")
    with pytest.raises(al.PlacementError, match="MIG-12"):
        await look(1)
    assert await (await al.spawn(Worker)).echo(1) == 1


@pytest.mark.gpu
def test_on_a_gpu_the_uuid_and_the_affinity_are_nvmls_masked_and_unmasked(tmp_path):
    source = """
        import os, sys, pynvml, actorlite as al

        class Actor:
            def look(self):
                import torch

                me = al.context()
                torchs = f"GPU-{torch.cuda.get_device_properties(me.device).uuid}"
                policy = open("/proc/self/numa_maps").read().split()[1]
                return me.gpus[0], torchs, os.sched_getaffinity(0), me.numa_node, policy

        with al.start():
            spawns = [al.options(gpus=0.5, mask_gpus=m).spawn(Actor) for m in (True, False)]
            seen = [ref.result() for ref in [spawn.result().look() for spawn in spawns]]
        assert "torch" not in sys.modules
        pynvml.nvmlInit()
        for gpu, torchs, affinity, node, policy in seen:
            device = pynvml.nvmlDeviceGetHandleByIndex(gpu.index)
            words = pynvml.nvmlDeviceGetCpuAffinity(device, 64)
            near = {cpu for cpu in os.sched_getaffinity(0) if words[cpu // 64] >> cpu % 64 & 1}
            same = gpu.uuid == torchs == pynvml.nvmlDeviceGetUUID(device)
            print(same, affinity == near, node == gpu.numa_node, policy == f"prefer:{node}")
        from actorlite._cluster.node import gpus
        import subprocess
        counted = subprocess.check_output([sys.executable, "-ISc", gpus._ASK_CUDA], text=True)
        print(seen[0][0].uuid in counted.split())
    """
    assert run_script(tmp_path, source) == "True True True True\n" * 2 + "True\n"
