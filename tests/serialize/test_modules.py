"""`into=` a module whose `state_dict()` is more than its parameters and buffers."""

import pytest
import torch
from torch import nn

import actorlite as al
from cast import LARGE

pytestmark = pytest.mark.usefixtures("runtime")


class Scaled(nn.Module):
    def __init__(self, scale, wrap, unwrap):
        super().__init__()
        self.weight = nn.Parameter(torch.full((LARGE,), float(scale)))
        self.scale, self.wrap, self.unwrap = scale, wrap, unwrap

    def get_extra_state(self):
        return self.wrap(self.scale)

    def set_extra_state(self, state):
        self.scale = self.unwrap(state)


FORMS = {
    "number": (float, float),
    "dict": (lambda scale: {"scale": scale}, lambda state: state["scale"]),
    "small tensor": (torch.tensor, int),
    "large tensor in a list": (
        lambda scale: [torch.full((LARGE,), scale), "units"],
        lambda state: int(state[0][-1]),
    ),
}


@pytest.mark.parametrize("form", FORMS)
async def test_extra_state_is_set_at_any_depth(form):
    def build(scale):
        top = Scaled(scale, *FORMS[form])
        top.inner = nn.Sequential(Scaled(scale + 1, *FORMS[form]))
        return top

    target = build(1)
    address = target.weight.data_ptr()
    await al.get(al.put({"model": build(7).state_dict()}), into={"model": target})
    assert (target.scale, target.inner[0].scale) == (7, 8)
    assert target.weight.data_ptr() == address and (target.weight == 7).all()


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        (lambda module: module.bias.half(), "new copy of 'entry' each time"),
        (lambda module: [module.bias.half()], "new copy of 'entry' each time"),
        (lambda module: module.bias[0].item(), r"into\['entry'\] differs from the value"),
    ],
    ids=["copy", "nested copy", "number"],
)
async def test_an_entry_that_would_not_reach_the_module_is_refused_before_any_write(
    entry, complaint
):
    source, target = nn.Linear(2, 2), nn.Linear(2, 2)
    nn.init.ones_(source.bias), nn.init.zeros_(target.bias)
    for each in (source, target):
        each.register_state_dict_post_hook(lambda m, state, *_: state.update(entry=entry(m)))
    with pytest.raises(ValueError, match=complaint):
        await al.get(al.put(source.state_dict()), into=target)
    assert not target.bias.any()


async def test_views_and_equal_constants_from_a_hook_are_fine():
    source, target = nn.Linear(2, 3), nn.Linear(2, 3)
    for each in (source, target):
        each.register_state_dict_post_hook(
            lambda m, state, *_: state.update(weight=m.weight.T, format=["v", 2])
        )
    await al.get(al.put(source.state_dict()), into=target)
    assert torch.equal(target.weight, source.weight)


@pytest.mark.gpu
async def test_extra_state_is_set_on_the_stream_that_filled_it():
    def read(_, ref, form):
        target = Scaled(1, *form).cuda()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**9)
            filling = al.get(ref, into=target)
        return filling.result().scale

    form = (lambda scale: torch.full((LARGE,), scale, device="cuda"), lambda state: int(state[-1]))
    options = al.options(gpus=0.5)
    producer, reader = await options.spawn(dict), await options.spawn(dict)
    ref = al.call(producer, lambda _: Scaled(7, *form).cuda().state_dict())
    assert await al.call(reader, read, al.by_ref(ref), form) == 7
