"""Tensors that cannot be read or filled as they are: freed, tied, or still to be reduced."""

import numpy as np
import pytest
import torch

import actorlite as al
from cast import LARGE, Worker
from support import offline, run_script


def shrunk(size=LARGE, nbytes=0):
    tensor = torch.ones(size)
    tensor.untyped_storage().resize_(nbytes)
    return tensor


@pytest.mark.parametrize(("size", "nbytes"), [(LARGE, 0), (LARGE, 4 * LARGE - 4), (10, 0)])
async def test_freed_storage_is_refused_by_name_wherever_it_is_sent(runtime, size, nbytes):
    def value():
        return {"good": torch.ones(LARGE), "offloaded": shrunk(size, nbytes)}

    def make(_):
        tensor = torch.ones(size)
        tensor.untyped_storage().resize_(nbytes)
        return {"offloaded": tensor}

    actor, channel = await al.spawn(Worker), al.WeightChannel()
    for send in (
        lambda: al.put(value()),
        lambda: al.put(value(), copy=False),
        lambda: actor.echo(value()),
        lambda: al.call(actor, make),
        lambda: channel.publish(value()),
        lambda: channel.publish(value(), readers=1),
        lambda: channel.publish(iter(value().items())),
    ):
        with pytest.raises((al.SerializationError, ValueError), match=r"offloaded.*freed"):
            await send()
    await channel.close()


async def test_freed_storage_is_refused_by_name_as_a_target_even_with_a_cached_plan(runtime):
    source, target = {"offloaded": torch.ones(LARGE)}, {"offloaded": torch.zeros(LARGE)}
    channel = al.WeightChannel()
    await channel.publish(source)
    await channel.pull(target)
    target["offloaded"].untyped_storage().resize_(0)
    for fill in (lambda: channel.pull(target), lambda: al.get(al.put(source), into=target)):
        with pytest.raises(ValueError, match=r"offloaded.*freed"):
            await fill()
    source["offloaded"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"offloaded.*freed"):
        await channel.publish(source)
    await channel.close()


async def test_a_live_tensor_that_is_freed_after_its_put_is_not_read(runtime):
    reader, tensor = await al.spawn(Worker), torch.ones(LARGE)
    ref = al.put(tensor, copy=False)
    tensor.untyped_storage().resize_(0)
    for read in (lambda: al.get(ref), lambda: reader.total(ref)):
        with pytest.raises(al.TransferError, match=rf"shape \({LARGE},\) was changed"):
            await read()


@pytest.mark.parametrize("size", [10, LARGE])
@pytest.mark.parametrize("full", [np.full, lambda size, fill: torch.full((size,), fill)])
@pytest.mark.parametrize("way", ["into", "pull"])
async def test_a_tied_target_takes_equal_values_and_refuses_different_ones(
    runtime, way, full, size
):
    async def fill(embed, head):
        source = {"embed": full(size, embed), "head": full(size, head)}
        if way == "into":
            return await al.get(al.put(source), into=target)
        await channel.publish(source)
        return await channel.pull(target)

    channel, tied = al.WeightChannel(), full(size, 0.0)
    target = {"embed": tied, "head": tied}
    await fill(3.0, 3.0)
    assert (tied == 3).all()
    with pytest.raises(ValueError, match=r"head.*embed.*share memory"):
        await fill(1.0, 2.0)
    await fill(float("nan"), float("nan"))
    assert (tied != tied).all()
    await channel.close()


def test_a_pending_collective_is_waited_for(tmp_path):
    source = """
        import time
        import torch, torch.distributed as dist
        import torch.distributed._functional_collectives as collectives
        import actorlite as al

        class Rank:
            def __init__(self):
                dist.init_process_group("gloo")

            def reduce(self, size):
                time.sleep(0.5 * dist.get_rank())  # so that rank 0 returns before the sum exists
                mine = torch.full((size,), dist.get_rank() + 1.0)
                return collectives.all_reduce(mine, "sum", dist.group.WORLD)

            def publish(self, channel):
                channel.publish({"w": self.reduce(9)}, send=dist.get_rank() == 0).result()

        with al.start():
            options = al.options(env={"GLOO_SOCKET_IFNAME": "lo"}, logs="off")
            group, channel = options.spawn_group(Rank, 2).result(), al.WeightChannel()
            for size in (4, 100_000):
                print([tensor.unique().tolist() for tensor in group.reduce(size).result()])
            group.publish(channel).result()
            print([tensor.unique().tolist() for _, tensor in channel.stream()])
    """
    assert run_script(tmp_path, source, prefix=offline()) == "[[3.0], [3.0]]\n" * 2 + "[[3.0]]\n"
