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


@pytest.mark.parametrize(
    ("end", "how"),
    [
        (lambda _: os.kill(os.getpid(), 9), "was killed by SIGKILL"),
        (lambda _: os._exit(3), "exited with code 3"),
        (lambda _: os._exit(0), "exited with code 0"),
    ],
    ids=["killed", "3", "0"],
)
async def test_the_early_report_of_a_gpu_actors_end_is_the_true_one(eight_gpus, runtime, end, how):
    actor = await al.options(gpus=3).spawn(Worker)
    with pytest.raises(al.ActorDiedError, match=how):
        await al.call(actor, end)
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


async def test_a_gpu_that_nvml_cannot_query_hides_no_other(nvml, runtime, monkeypatch, caplog):
    nvml.GPUS[1].lost = True
    monkeypatch.setattr(gpus, "_ASK_CUDA", f"print(*{[g.uuid for g in GPUS if g.index != 1]})")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")  # which CUDA takes to be the two that work
    assert (await look(2))[::2] == ([GPUS[0], GPUS[2]], "GPU-0a0b-0000,GPU-2a2b-0000")
    assert "GPU 1 cannot be queried, as NVML says: GPU is lost" in caplog.text


async def test_a_gpu_that_only_cuda_knows_keeps_its_place_in_the_mask(nvml, runtime, monkeypatch):
    nvml.GPUS[2].lost = True
    monkeypatch.setattr(gpus, "_ASK_CUDA", f"print(*{[gpu.uuid for gpu in GPUS]})")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,4,5")
    assert (await al.cluster()).hosts[0].gpus == GPUS[4:6]


async def test_a_gpu_in_mig_mode_is_refused_by_name_with_no_mask(nvml, runtime, monkeypatch):
    nvml.GPUS[0].mig, nvml.GPUS[1].mig = 1, 0
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(al.PlacementError, match=r"has 7 .*GPU 0, GPU-0a0b-0000, is in MIG mode"):
        await look(8)
    assert (await look(1))[::2] == ([GPUS[1]], GPUS[1].uuid)


async def test_under_mps_an_index_is_the_servers_and_actors_get_uuids(nvml, runtime, monkeypatch):
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", "/run/mps")
    monkeypatch.setattr(gpus, "_ASK_CUDA", f"print(*{[gpu.uuid for gpu in GPUS[4:]]})")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert (await look(1))[:3] == ([GPUS[5]], "cuda:0", GPUS[5].uuid)


@pytest.mark.parametrize(("each", "mask"), [(1, "6,2"), (0.5, "6,2"), (2, "6,5,2,0")])
async def test_with_the_groups_mask_a_local_rank_is_a_device_index(
    nvml, runtime, monkeypatch, each, mask
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,6,2,5,0")
    await al.options(gpus=1).spawn(Worker)
    group = await al.options(gpus=each, mask_gpus=" Group\n").spawn_group(Worker, 2)
    seen = await group.about("CUDA_VISIBLE_DEVICES", "LOCAL_RANK", "device")
    assert seen == [[mask, "0", "cuda:0"], [mask, "1", "cuda:1"]]


async def test_the_groups_mask_needs_a_group_whose_ranks_share_no_gpu(eight_gpus, runtime):
    options = al.options(gpus=0.5, mask_gpus="group")
    with pytest.raises(al.PlacementError, match="two would share GPU"):
        await options.spawn_group(Worker, 4)
    assert (await al.cluster()).hosts[0].free_gpus == 3
    with pytest.raises(ValueError, match="is for spawn_group"):
        options.spawn(Worker)
    with pytest.raises(ValueError, match="gpus="):
        options.options(gpus=0).spawn_group(Worker, 2)
    with pytest.raises(TypeError, match="True, False or 'group', not 'all'"):
        al.options(mask_gpus="all")


@pytest.mark.parametrize(("mask", "devices"), [(True, [0, 0]), (False, [1, 2]), ("group", [0, 1])])
async def test_a_device_mesh_selects_the_ranks_own_gpu(eight_gpus, runtime, mask, devices):
    def mesh(_):
        import torch
        from torch.distributed.device_mesh import init_device_mesh

        selected = []  # this torch has no CUDA
        torch.cuda.set_device, torch.cuda.is_initialized = selected.append, lambda: bool(selected)
        torch.distributed.init_process_group("gloo")
        init_device_mesh("cuda", (2,))
        torch.distributed.barrier()  # or one rank may hang up while the other is still connecting
        torch.distributed.destroy_process_group()
        return selected[0]

    await al.options(gpus=1).spawn(Worker)
    group = await al.options(gpus=1, mask_gpus=mask).spawn_group(Worker, 2)
    assert await al.call(group, mesh) == devices


@pytest.mark.gpu
@pytest.mark.parametrize("mask", [True, False])
async def test_fsdp2_trains_over_nccl_in_a_default_group(runtime, mask):
    def train(_):
        # NCCL refuses two ranks on one GPU, unless each claims a host of its own.
        os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo")
        import torch
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group("nccl")
        model = fully_shard(torch.nn.Linear(8, 4), mesh=init_device_mesh("cuda", (2,)))
        model(torch.full((1, 8), al.context().rank + 1.0, device="cuda")).sum().backward()
        gradient = model.weight.grad.to_local()
        torch.distributed.destroy_process_group()
        return gradient, str(gradient.device) == al.context().device, os.environ["LOCAL_RANK"]

    options = al.options(gpus=0.5, mask_gpus=mask, env={"NCCL_IB_DISABLE": "1"})
    for rank, got in enumerate(await al.call(await options.spawn_group(Worker, 2), train)):
        assert (got[0].tolist(), *got[1:]) == ([[1.5] * 8] * 2, True, str(rank))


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
