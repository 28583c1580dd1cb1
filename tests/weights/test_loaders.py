"""`target_for` gives the same parameters as the loader would, whatever that does."""

import concurrent.futures
import contextlib

import pytest
import torch
from torch import nn

import actorlite as al

SHAPES = {"q": (8, 6), "k": (4, 6), "o": (6, 8), "scale": (), "unused": (5,)}


def checkpoint(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def parameters():
    shapes = {"fused": (6, 6), "o": (6, 4), "scale": (1,)}
    made = {n: nn.Parameter(torch.zeros(s, dtype=torch.bfloat16)) for n, s in shapes.items()}
    return made | {"f32": torch.zeros(1)}


def each(**rules):
    def load(p, weights):
        for name, weight in weights:
            if name in rules:
                rules[name]({n: each.data for n, each in p.items()}, weight)

    return load


def joining(p, weights, first=lambda weight: weight):
    kept = {}
    for name, weight in weights:
        if name in "qk":
            kept[name] = first(weight) if name == "q" else weight
        if len(kept) == 2:
            p["fused"].data.copy_(torch.cat([kept.pop("q")[:4], kept.pop("k")[:2]]))
        if name == "o":
            p["o"].data.copy_(weight[:, :4])


def rebinding(p, weights):
    for name, weight in weights:
        if name == "o":
            p["o"].data = weight[:, 4:].to(torch.bfloat16)


def on_a_thread(p, weight):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(p["o"].copy_, weight.T)


def changing_afterwards(p, weights):
    each(q=lambda p, w: p["fused"].copy_(w[:6]), k=lambda p, w: p["o"].copy_(w.T))(p, weights)
    p["fused"].data.add_(1), p["o"].data.add_(1)


SCALED = each(
    o=lambda p, w: p["o"].copy_(w[:, :4] * 2),
    k=lambda p, w: p["fused"][:4].copy_(w),
    scale=lambda p, w: p["scale"].copy_(w),
)
FOLLOWED = {
    "zeroed first": each(k=lambda p, w: p["fused"].zero_()[:4].copy_(w)),
    "if contiguous": each(
        o=lambda p, w: w[:, :4].contiguous().is_contiguous() and p["o"].copy_(w[:, :4])
    ),
    "fused and narrowed": each(
        q=lambda p, w: p["fused"].narrow(0, 0, 4).copy_(w.narrow(0, 4, 4)),
        k=lambda p, w: p["fused"][4:].copy_(w.chunk(2)[1]),
        o=lambda p, w: p["o"].copy_(w[:, 4:]),
    ),
    "transposed": each(q=lambda p, w: p["o"].copy_(w.t()[:, 2:6].contiguous())),
    "assigned": each(k=lambda p, w: p["fused"].__setitem__(slice(1, 5), w)),
    "cast and moved": each(o=lambda p, w: p["o"].copy_(w.to("cpu", torch.bfloat16)[:, :4].clone())),
    "interleaved": each(
        q=lambda p, w: p["fused"][:4].view(2, 2, 6).copy_(w.view(2, 2, 2, 6)[:, 1])
    ),
    "every other": each(o=lambda p, w: p["o"].copy_(w[:, ::2])),
    "flattened": each(k=lambda p, w: p["o"].view(-1).copy_(w.reshape(-1))),
    "reshaped": each(k=lambda p, w: p["o"].copy_(w.view(6, 4))),
    "broadcast": each(
        q=lambda p, w: p["fused"].copy_(w[3]), scale=lambda p, w: p["scale"].copy_(w)
    ),
    "padded": each(k=lambda p, w: (p["fused"][:4].copy_(w), p["fused"][4:].fill_(1))),
    "copied twice": each(k=lambda p, w: (p["fused"][:4].copy_(w), p["o"].copy_(w.T))),
}
READ_WHOLE = {
    "scaled": (
        each(o=lambda p, w: p["o"].copy_(w[:, :4] * 2), k=lambda p, w: p["fused"][:4].copy_(w)),
        "o",
    ),
    "an item": (each(scale=lambda p, w: p["scale"].fill_(w.item())), "scale"),
    "through NumPy": (each(k=lambda p, w: p["o"].copy_(torch.from_numpy(w.numpy().T))), "k"),
    "changed afterwards": (each(k=lambda p, w: p["o"].copy_(w.T).add_(1)), "k"),
    "read back": (each(k=lambda p, w: p["o"].copy_(-p["o"].copy_(w.T).exp())), "k"),
    "through a temporary": (each(k=lambda p, w: p["o"].copy_(torch.empty(4, 6).copy_(w).T)), "k"),
    "rounded on the way": (each(k=lambda p, w: p["o"].copy_(w.T.to(torch.float8_e5m2))), "k"),
    "reinterpreted": (each(k=lambda p, w: p["o"].copy_(w.view(torch.bfloat16)[:, 1::2].T)), "k"),
    "joined": (joining, "q k"),
    "joined after a change": (lambda p, weights: joining(p, weights, torch.neg), "q k"),
    "rebound": (rebinding, "o"),
    "on a thread": (each(k=on_a_thread), "k"),
    "sorted first": (lambda p, weights: SCALED(p, sorted(weights)), "o"),
    "changed after the loop": (changing_afterwards, "q k"),
    "read back by NumPy": (each(scale=lambda p, w: p["f32"].copy_(w).numpy().__imul__(2)), "scale"),
    "applied": (each(k=lambda p, w: p["o"].copy_(w.clone().apply_(abs).T)), "k"),
    "strided by hand": (
        each(k=lambda p, w: p["o"].copy_(w.T.contiguous().as_strided((6, 4), (4, 1)))),
        "k",
    ),
    "overwritten in part": (
        each(q=lambda p, w: p["fused"].copy_(w[:6]), k=lambda p, w: p["fused"][2:].copy_(w)),
        "q k",
    ),
    "zeroed by an earlier one": (
        each(
            q=lambda p, w: p["fused"].zero_()[:2].copy_(-w[:2]),
            k=lambda p, w: p["fused"][2:].copy_(w),
        ),
        "q k",
    ),
    "computed and then replaced": (
        each(q=lambda p, w: p["o"].copy_(-w[:4].T), k=lambda p, w: p["o"].copy_(w.T)),
        "q k",
    ),
}


@pytest.fixture
async def channel(runtime):
    channel = al.WeightChannel()
    yield channel
    await channel.close()


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
async def test_pulling_gives_what_the_loader_gives(channel, mode):
    cases = {name: (load, "") for name, load in FOLLOWED.items()} | READ_WHOLE
    await channel.publish(checkpoint(0))
    first, number = await channel.latest(), 1
    for name, (load, whole) in cases.items():
        ours, theirs, passed = parameters(), parameters(), []

        def loader(weights, load=load, ours=ours, passed=passed):
            with mode():
                load(ours, (passed.append(item[0]) or item for item in weights))

        target = first.target_for(loader)
        assert not any(p.any() for p in ours.values()) or name == "padded", name
        for _ in range(2):
            passed.clear()
            number = await channel.publish(checkpoint(number))
            await channel.pull(target, version=number)
            load(theirs, checkpoint(number - 1).items())
            assert all(torch.equal(ours[key], theirs[key]) for key in ours), name
            assert set(passed) == set(whole.split()), name


async def test_only_the_bytes_that_the_loader_copies_are_read(channel):
    await channel.publish({"unused": torch.ones(999), **checkpoint(0), "last": torch.ones(1)})
    ours = parameters()
    target = (await channel.latest()).target_for(lambda w: FOLLOWED["fused and narrowed"](ours, w))
    await channel.pull(target)
    assert (await al.stats()).received.total() == 4 * (36 + 24)


async def test_load_state_dict_is_a_loader(channel):
    source, ours = (nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)) for _ in range(2))
    await channel.publish(source)
    target = (await channel.latest()).target_for(
        lambda weights: ours.load_state_dict(dict(weights))
    )
    await channel.pull(target)
    assert torch.equal(ours[0].weight, source[0].weight) and not target.whole


async def test_a_loader_that_does_not_fit_raises(channel):
    await channel.publish(checkpoint(0))
    version, ours = await channel.latest(), parameters()
    with pytest.raises(ValueError, match=r"copies \(8, 6\) of 'q' into a tensor of shape \(6, 4\)"):
        version.target_for(lambda w: each(q=lambda p, w: p["o"].copy_(w))(ours, w))
    with pytest.raises(KeyError, match="q"):
        version.target_for(lambda weights: [ours[name] for name, _ in weights])
    with pytest.raises(TypeError, match="takes a plain function"):
        version.target_for(None)
    with pytest.raises(ValueError, match="copied none of the version's tensors"):
        version.target_for(list)


async def test_a_copy_of_the_target_passes_on_just_what_a_version_has(channel):
    def load(weights):
        for name, value in weights:
            passed.append(name)
            yield SCALED(ours, [(name, value)])

    ours, passed = parameters(), []
    await channel.publish({**checkpoint(0), "layer._extra_state": {"amax": 1}})
    target = {**(await channel.latest()).target_for(load), "k": []}
    passed.clear()
    await channel.pull(target, cast=True)
    assert passed == ["o", "layer._extra_state"] and not ours["fused"].any()
    await channel.publish({"scale": torch.tensor(3.0)})
    await channel.pull(target, cast=True, strict=False)
    assert len(passed) == 2 and ours["scale"] == 3
    assert torch.equal(ours["o"], (checkpoint(0)["o"][:, :4] * 2).bfloat16())


async def test_a_model_that_has_moved_is_noticed(channel):
    await channel.publish(checkpoint(0))
    ours = parameters()
    target = (await channel.latest()).target_for(lambda weights: SCALED(ours, weights))
    await channel.pull(target)
    ours["fused"].data = ours["fused"].float()
    with pytest.raises(ValueError, match=r"with 'k' has been freed.*target_for\(\) again"):
        channel.pull(target)
