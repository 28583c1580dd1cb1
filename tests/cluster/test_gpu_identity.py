"""A many-GPU host, through a stand-in for pynvml. The actors are real processes."""

import asyncio
import os
import sys
import types

import pytest

import actorlite as al
from actorlite._cluster.gpus import visible
from cast import Worker

GPUS = [al.Gpu(f"GPU-{n}a{n}b-0000", n, "Stand-in", 80 << 30) for n in range(8)]


@pytest.fixture
def eight_gpus(monkeypatch):
    nvml = types.SimpleNamespace(
        NVMLError=OSError,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: len(GPUS),
        nvmlDeviceGetHandleByIndex=GPUS.__getitem__,
        nvmlDeviceGetUUID=lambda gpu: gpu.uuid,
        nvmlDeviceGetName=lambda gpu: gpu.name,
        nvmlDeviceGetMemoryInfo=lambda gpu: types.SimpleNamespace(total=gpu.memory),
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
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
