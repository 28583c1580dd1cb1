"""Weight channels with torch modules: on the host, on a GPU, and sharded."""

import asyncio

import pytest
import torch
from torch import nn

import actorlite as al
from actorlite._weights.named import RUN
from cast import Worker
from support import offline, run_script

BUCKET = 1 << 20
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def build(seed, device, tied):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"embed": nn.Embedding(3000, 256), "head": nn.Linear(256, 3000)})
    model.update({"conv": nn.Conv2d(4, 4, 3), "norm": nn.BatchNorm1d(3).bfloat16()})
    for n in range(40):
        dtype = [torch.float8_e4m3fn, torch.bfloat16, torch.float32][n % 3]
        model.register_buffer(f"small{n}", torch.randn(1 + 977 * n).to(dtype))
    model.to(device)
    model.register_buffer(
        "unaligned", torch.randint(99, (70_001,), dtype=torch.uint8).to(device)[1:]
    )
    model.register_buffer("on_host", torch.randn(5))
    model.conv.to(memory_format=torch.channels_last)
    if tied:
        model.head.weight = model.embed.weight
    return model


def bits(state):
    return {
        n: (t.dtype, t.shape, t.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        for n, t in state.items()
    }


def is_version(state, seed):
    return bits(state) == bits(build(seed, "cpu", tied=True).state_dict())


class Side:
    def __init__(self, channel, tied):
        self.channel, self.model = channel, build(0, al.context().device, tied)
        self.stream = torch.cuda.Stream() if al.context().gpus else None

    def publish(self, seed, lazy, readers):
        state = build(seed, al.context().device, tied=True).state_dict()
        if self.stream is not None:
            torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            if self.stream is not None:
                torch.cuda._sleep(10**8)  # so the new values are not there yet
            for name, tensor in self.model.state_dict().items():
                tensor.copy_(state[name], non_blocking=True)
            source = ((n, t.clone()) for n, t in self.model.state_dict().items())
            return self.channel.publish(source if lazy else self.model, readers=readers).result()

    def pull(self, seed):
        before = [t.data_ptr() for t in self.model.state_dict().values()]
        with torch.cuda.stream(self.stream):
            version = self.channel.pull(self.model, newer_than=seed - 1).result()
        state = self.model.state_dict()
        return (
            version == seed
            and is_version(state, seed)
            and before == [t.data_ptr() for t in state.values()]
        )

    def load(self, seed):
        self.earlier, self.kept = (
            getattr(self, "kept", None),
            dict(self.channel.stream(newer_than=seed - 1)),
        )
        on_device = self.kept["embed.weight"].device == self.model.embed.weight.device
        return (
            on_device
            and is_version(self.kept, seed)
            and (seed == 1 or is_version(self.earlier, seed - 1))
        )


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("runtime", "gpus", "env", "route"),
    [
        ({}, (0, 0), {}, "shm"),
        on_gpu({}, (0.3, 0.3), {}, "cuda_ipc"),
        on_gpu({}, (0.3, 0.3), EXPANDABLE, "cuda_ipc"),
        on_gpu({"transports": ["nixl"]}, (0.3, 0.3), {}, "nixl"),
        on_gpu({"transports": ["tcp"]}, (0.3, 0.3), {}, "tcp"),
        on_gpu({}, (0.3, 0), {}, "shm"),
    ],
    indirect=["runtime"],
    ids=["host", "gpu", "expandable", "nixl", "tcp", "gpu to host"],
)
async def test_tied_mixed_and_oversized_tensors_arrive_bit_for_bit_in_place(
    runtime, gpus, env, route
):
    channel = al.WeightChannel(BUCKET)
    trainer, generator = actors = await asyncio.gather(
        *(al.options(gpus=n, env=env).spawn(Side, channel, tied=not i) for i, n in enumerate(gpus))
    )
    modes = [(False, None), (False, None), (False, 1), (False, 1), (True, 1), (True, None)]
    seed = 0
    for read in (generator.load, generator.pull):
        for lazy, readers in modes:
            seed += 1
            assert await asyncio.gather(trainer.publish(seed, lazy, readers), read(seed)) == [
                seed,
                True,
            ]
    assert route in (await al.stats(generator)).received
    await al.stop(al.Group(actors))


@pytest.mark.gpu
async def test_neighbouring_allocations_are_copied_apart(runtime):
    def make(self, fill):
        self.weights = {f"w{n}": self.tensor(fill + n, 8 << 20) for n in range(8)}

    channel, pair = al.WeightChannel(), await al.options(gpus=0.5).spawn_group(Worker, 2)
    await al.call(pair, make, al.scatter([1, 0]))
    for version, readers in enumerate((1, None)):
        await asyncio.gather(
            al.call(
                pair[0], lambda s, c, n: c.publish(s.weights, readers=n).result(), channel, readers
            ),
            al.call(
                pair[1], lambda s, c, n: c.pull(s.weights, newer_than=n).result(), channel, version
            ),
        )
    means = await al.call(pair[1], lambda self: [w.mean().item() for w in self.weights.values()])
    assert means == list(range(1, 9))


async def test_forty_thousand_tiny_tensors(runtime):
    channel, values = al.WeightChannel(BUCKET), torch.arange(40_000 * 4.0).reshape(-1, 4)
    source = {f"t{n}": row[: 1 + n % 4] for n, row in enumerate(values)}
    target = {name: torch.zeros_like(tensor) for name, tensor in source.items()}
    for version, readers in enumerate((None, 1, 1), 1):
        values += 1
        await asyncio.gather(
            channel.publish(source, readers=readers), channel.pull(target, newer_than=version - 1)
        )
        assert torch.equal(torch.cat([*source.values()]), torch.cat([*target.values()]))


@pytest.mark.parametrize("position", [0, RUN - 1, RUN, 2 * RUN])
async def test_a_change_is_seen_wherever_it_is_among_many_tensors(runtime, position):
    channel, name = al.WeightChannel(), f"t{position}"
    source, target = ({f"t{n}": torch.rand(2, 2) for n in range(2 * RUN + 1)} for _ in range(2))

    async def sync(version):
        pulling = channel.pull(target, newer_than=version - 1)
        await asyncio.gather(channel.publish(source, readers=1), pulling)
        assert all(torch.equal(source[each], target[each]) for each in source)

    await sync(1)
    source[name].t_()  # the same address, dtype and shape
    await sync(2)
    target[name] = torch.zeros(2, 2)
    await sync(3)
    for change in (lambda t: t.add_(1), lambda t: setattr(t, "data", t.clone())):
        source[name] = torch.rand(2, 2)
        publishing = channel.publish(source, readers=1)
        change(source[name])
        for operation in (channel.pull(target, newer_than=3), publishing):
            with pytest.raises(al.TransferError, match=f"'{name}' was changed"):
                await operation


async def test_a_tensor_changed_during_a_publish_is_an_error_and_autograd_sees_a_pull(runtime):
    channel, source, target = al.WeightChannel(), nn.Linear(2, 2), nn.Linear(2, 2)
    publishing, loss = channel.publish(source, readers=1), target.weight.square().sum()
    source.bias.detach().add_(1)
    for operation in (channel.pull(target), publishing):
        with pytest.raises(al.TransferError, match="'bias' was changed"):
            await operation
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        source, target = nn.Linear(2, 2), nn.Linear(2, 2)
    await asyncio.gather(channel.publish(source, readers=1), channel.pull(target, newer_than=1))
    assert torch.equal(source.weight, target.weight)


@pytest.mark.gpu
@pytest.mark.whole_gpu
async def test_weights_read_in_place_take_no_memory_and_pin_none(runtime):
    def make(self, fill):
        self.weights = {"w": self.tensor(fill, 1 << 29)}

    def regrow(self, fill):  # as FSDP and Megatron do
        storage = self.weights["w"].untyped_storage()
        storage.resize_(0), torch.cuda.empty_cache(), storage.resize_(4 << 29)
        self.weights["w"].fill_(fill)

    def free(self, drop=False):
        if drop:
            del self.weights
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    async def sync(version):
        publishing = al.call(
            trainer, lambda self, c: c.publish(self.weights, readers=1).result(), channel
        )
        await al.call(
            reader, lambda s, c: c.pull(s.weights, newer_than=version - 1).result(), channel
        )
        await publishing
        assert await al.call(reader, lambda self: self.weights["w"].min().item()) == version

    channel, pair = al.WeightChannel(), await al.options(gpus=0.5).spawn_group(Worker, 2)
    trainer, reader = pair
    await al.call(pair, make, al.scatter([1, 0]))
    await sync(1)
    assert (await al.stats(trainer)).reserved_bytes == 0
    await al.call(trainer, regrow, 2)
    await sync(2)
    await al.trim(trainer)
    await al.call(trainer, regrow, 3)
    await sync(3)
    before = await al.call(trainer, free)
    assert await al.call(trainer, free, drop=True) - before > (4 << 29) - (100 << 20)


def test_a_model_sharded_by_fsdp2_is_gathered_by_two_gloo_ranks(tmp_path):
    source = """
        import torch, actorlite as al

        def build(seed):
            torch.manual_seed(seed)
            return torch.nn.Sequential(*(torch.nn.Linear(65, 65) for _ in range(6)))

        class Trainer:
            def __init__(self, channel):
                from torch.distributed.device_mesh import init_device_mesh
                from torch.distributed.fsdp import fully_shard

                torch.distributed.init_process_group("gloo")
                self.channel, self.sends = channel, al.context().rank == 0
                self.model = fully_shard(build(1), mesh=init_device_mesh("cpu", (2,)))
                assert self.model[0].weight.to_local().shape[0] < 65

            async def publish(self, by_hand, **options):
                gathered = ((n, t.full_tensor()) for n, t in self.model.state_dict().items())
                return await self.channel.publish(gathered if by_hand else self.model, send=self.sends, **options)

        with al.start():
            channel = al.WeightChannel(bucket_bytes=10_000)
            trainers = al.options(logs="off").spawn_group(Trainer, 2, channel).result()
            try:  # rank 1 is not left in a collective
                trainers.publish(True, readers=1, timeout=0.01).result()
            except TimeoutError:
                print("timed out")
            for version, (by_hand, readers) in enumerate([(True, 1), (False, None)], 2):
                published, target = trainers.publish(by_hand, readers=readers), build(0)
                channel.pull(target, newer_than=version - 1).result()
                print(published.result(), all(map(torch.equal, target.parameters(), build(1).parameters())))
    """
    assert (
        run_script(tmp_path, source, prefix=offline())
        == "timed out\n[2, None] True\n[3, None] True\n"
    )


async def test_a_module_that_is_moved_meanwhile_gives_an_error_and_not_freed_memory(runtime):
    channel, source, target = al.WeightChannel(4096), nn.Linear(999, 99), nn.Linear(999, 99)
    pulling = channel.pull(target)
    target.half()
    await channel.publish(source)
    with pytest.raises(ValueError, match="'weight' was given other memory"):
        await pulling
    publishing = channel.publish(source, readers=1)
    source.half()
    for operation in (channel.pull(target.float(), newer_than=1), publishing):
        with pytest.raises(al.TransferError, match="'weight' was changed"):
            await operation


async def test_a_module_whose_state_dict_makes_copies_is_refused_as_a_target(runtime):
    target = nn.Linear(2, 2)
    target.register_state_dict_post_hook(
        lambda _, state, *__: state.update(bias=state["bias"].half())
    )
    with pytest.raises(ValueError, match="new copy of 'bias' each time"):
        al.WeightChannel().pull(target)


class Scaled(nn.Linear):
    """Has extra state, as Transformer Engine's layers do."""

    def __init__(self, state):
        super().__init__(3, 3)
        self.state = state

    def get_extra_state(self):
        return self.state.clone() if torch.is_tensor(self.state) else self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.parametrize("readers", [None, 1])
@pytest.mark.parametrize("lazy", [False, True])
async def test_extra_state_travels_with_each_version(runtime, readers, lazy):
    channel = al.WeightChannel()
    source, target = (nn.Sequential(Scaled(None), Scaled(torch.ones(1))) for _ in range(2))
    mapping = target.state_dict()
    for n, read in enumerate([target, target, mapping, None], 1):
        source[0].state, source[1].state = {"amax": n}, torch.arange(n)
        items = iter(source.state_dict().items()) if lazy else source
        publishing = asyncio.ensure_future(channel.publish(items, readers=readers))
        if read is None:
            state = {name: value async for name, value in channel.stream(newer_than=n - 1)}
        else:
            await channel.pull(read, newer_than=n - 1)
            state = mapping if read is mapping else target.state_dict()
        assert await publishing == n and state["0._extra_state"] == {"amax": n}
        assert state["1._extra_state"].tolist() == [*range(n)]
        assert torch.equal(state["1.weight"], source[1].weight)


class Resharding:
    """Holds rows in fp32, or fused tensor-parallel slices in bf16."""

    def __init__(self, channel):
        self.channel, self.rank, self.device = channel, al.context().rank, al.context().device

    def whole(self, seed):
        generator = torch.Generator().manual_seed(seed)
        shapes = {"q": (1024, 512), "k": (256, 512), "o": (512, 1024)}
        return {n: torch.randn(s, generator=generator).to(self.device) for n, s in shapes.items()}

    def publish(self, seed, source_dtype, **options):
        source = {}
        for name, whole in self.whole(seed).items():
            rows = whole.chunk(2)[self.rank].to(source_dtype, copy=True)
            source[name] = al.Shard(rows, shape=whole.shape, offset=(self.rank * len(rows), 0))
        return self.channel.publish(source, ranks=2, **options).result()

    def pull(self, seed):
        if seed == 1:
            like = {"dtype": torch.bfloat16, "device": self.device}
            self.qk, self.o = torch.zeros(640, 512, **like), torch.zeros(512, 512, **like)
        target = {
            "q": al.Shard(self.qk[:512], shape=(1024, 512), offset=(512, 0)),
            "k": al.Shard(self.qk[512:], shape=(256, 512), offset=(128, 0)),
            "o": al.Shard(self.o, shape=(512, 1024), offset=(0, 512)),
        }
        self.channel.pull(target, version=seed, cast=True).result()
        q, k, o = (whole.bfloat16() for whole in self.whole(seed).values())
        return torch.equal(self.qk, torch.cat([q[512:], k[128:]])) and torch.equal(
            self.o, o[:, 512:]
        )


@pytest.mark.parametrize(
    ("runtime", "gpus", "env"),
    [
        ({}, (0, 0), {}),
        on_gpu({}, (0.2, 0.2), {}),
        on_gpu({}, (0.2, 0.2), EXPANDABLE),
        on_gpu({"transports": ["nixl"]}, (0.2, 0.2), {}),
        on_gpu({"transports": ["tcp"]}, (0.2, 0.2), {}),
        on_gpu({}, (0.2, 0), {}),
        on_gpu({}, (0, 0.2), {}),
    ],
    indirect=["runtime"],
    ids=["host", "gpu", "expandable", "nixl", "tcp", "gpu to host", "host to gpu"],
)
async def test_fp32_or_bf16_rows_become_fused_bf16_slices(runtime, gpus, env):
    channel = al.WeightChannel(BUCKET)
    trainers, engine = await asyncio.gather(
        al.options(gpus=gpus[0], env=env).spawn_group(Resharding, 2, channel),
        al.options(gpus=gpus[1], env=env).spawn(Resharding, channel),
    )
    casts = [(torch.bfloat16, None), (torch.float32, None), (torch.float32, torch.bfloat16)]
    modes = [(*cast, readers) for cast in casts for readers in (None, None, 1, 1)]
    for seed, (source_dtype, dtype, readers) in enumerate(modes, 1):
        publishing = trainers.publish(seed, source_dtype, dtype=dtype, readers=readers)
        assert await engine.pull(seed) and await publishing == [seed] * 2
    await al.stop(al.Group([*trainers, engine]))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
async def test_slices_and_casts_on_a_gpu_have_the_bits_that_torch_gives(runtime, dtype):
    shapes = {"one row": (1, 300_004), "wide": (3, 140_000), "narrow": (9000, 24), "odd": (70, 99)}
    shapes |= {"tiny": (1, 16), "cube": (5, 300, 1024)}

    def any_bits(seed):  # with NaNs, subnormal numbers and those that overflow
        torch.manual_seed(seed)
        like = {"dtype": torch.int32, "device": "cuda"}
        drawn = {n: torch.randint(-(2**31), 2**31 - 1, s, **like) for n, s in shapes.items()}
        return {name: numbers.view(torch.float32) for name, numbers in drawn.items()}

    def publish(self, seed):
        return channel.publish(any_bits(seed), readers=1).result()

    def pull(self, seed):
        like = {"dtype": dtype, "device": "cuda"}
        got = {n: torch.zeros(*s[:-2], s[-2] + 1, s[-1], **like) for n, s in shapes.items()}
        expected, target = {name: each.clone() for name, each in got.items()}, {}
        for name, whole in any_bits(seed).items():
            offset = (0,) * (whole.ndim - 1) + (8,)
            target[name] = al.Shard(got[name][..., 1:, 4:-4], shape=whole.shape, offset=offset)
            expected[name][..., 1:, 4:-4] = whole[..., 8:]
        channel.pull(target, version=seed, cast=True).result()
        found, right = bits(got), bits(expected)
        return [name for name in shapes if found[name] != right[name]]

    channel, pair = al.WeightChannel(), await al.options(gpus=0.5).spawn_group(Worker, 2)
    for seed in (1, 2):
        calls = al.call(pair[0], publish, seed), al.call(pair[1], pull, seed)
        assert await al.gather(calls) == [seed, []]
    await al.stop(pair)


def test_dtensors_are_sources_and_targets_on_meshes_of_four_gloo_ranks(tmp_path):
    source = """
        import torch, actorlite as al
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard
        from torch.distributed.tensor import distribute_tensor, init_device_mesh
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        from torch.distributed.tensor.placement_types import _StridedShard

        def build(seed):
            torch.manual_seed(seed)
            return torch.nn.Sequential(*(torch.nn.Linear(*s) for s in [(7, 12), (12, 5), (5, 2)]))

        def is_built(state, seed):
            wholes = {n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in state.items()}
            return all(torch.equal(wholes[n], t) for n, t in build(seed).state_dict().items())

        class Rank:
            def __init__(self, channel):
                torch.distributed.init_process_group("gloo")
                self.channel, self.line = channel, init_device_mesh("cpu", (4,))
                self.grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

            def placed(self, seed, mesh, *placements):
                return {n: distribute_tensor(t, mesh, placements, src_data_rank=None) for n, t in build(seed).state_dict().items()}

            def layouts(self, seed):
                both = parallelize_module(build(seed), self.grid["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
                yield fully_shard(both, mesh=self.grid["dp"])
                assert isinstance(both[0].weight.placements[0], _StridedShard)
                yield fully_shard(build(seed), mesh=self.line)  # the last ranks have empty shards
                yield fully_shard(build(seed), mesh=self.grid)  # replicated, and then sharded
                yield self.placed(seed, self.grid, Shard(-1), Shard(0))
                yield self.placed(seed, self.line, _StridedShard(0, split_factor=2))
                yield self.placed(seed, self.line, Replicate())

            def every_pair(self):
                targets, number = list(self.layouts(0)), 0
                for n in range(len(targets)):
                    for target in targets:
                        source, readers = list(self.layouts(number + 1))[n], 4 if number % 5 < 2 else None
                        publishing = self.channel.publish(source, ranks=4, readers=readers)
                        number = self.channel.pull(target, newer_than=number).result()
                        assert publishing.result() == number
                        assert is_built(target if isinstance(target, dict) else target.state_dict(), number)
                return number

            def changed_at_once(self, queue=None, **options):
                state = self.placed(7, self.line, Shard(0))
                publishing = self.channel.publish(state, **(options or {"send": al.context().rank == 0}))
                state["0.bias"].add_(1)
                queue is None or queue.put(None).result()
                try:
                    return publishing.result()
                except al.TransferError as error:
                    return "'0.bias' was changed" in str(error)

            def lazily(self):
                source = fully_shard(build(8), mesh=self.line).named_parameters()
                return self.channel.publish(source, send=al.context().rank == 0).result()

            def refused(self):
                found = []
                for mesh, placement in [(self.line, Partial()), (DeviceMesh("cpu", [3, 2, 1, 0]), Shard(0))]:
                    try:
                        self.channel.pull({"w": DTensor.from_local(torch.ones(2), mesh, [placement])})
                    except ValueError as error:
                        found.append(str(error))
                return "DTensor that is placed as" in found[0] and "do not ascend" in found[1]

        with al.start():
            channel = al.WeightChannel(bucket_bytes=256)
            ranks = al.options(logs="off").spawn_group(Rank, 4, channel).result()
            print(ranks.every_pair().result())
            for options in ({}, {"ranks": 4}):
                print(ranks.changed_at_once(**options).result(), is_built(dict(channel.stream()), 7))
            print(ranks.lazily().result(), is_built(dict(channel.stream()), 8))
            publishing = ranks.changed_at_once(has_changed := al.Queue(), ranks=4, readers=1)
            has_changed.get_many(4).result()
            try:
                channel.pull(build(0), newer_than=39).result()
            except al.TransferError:
                print(publishing.result())
            print(ranks.refused().result())
    """
    assert run_script(tmp_path, source, prefix=offline()).splitlines() == [
        "[36, 36, 36, 36]",
        "[37, None, None, None] True",
        "[38, 38, 38, 38] True",
        "[39, None, None, None] True",
        "[True, True, True, True]",
        "[True, True, True, True]",
    ]
