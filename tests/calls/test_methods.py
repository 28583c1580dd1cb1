"""Any callable that an instance has is a method."""

import functools

import pytest

import actorlite as al
from cast import Worker

pytestmark = pytest.mark.usefixtures("runtime")


async def test_a_handle_a_group_and_a_balanced_handle_can_be_called():
    class Policy:
        def __call__(self, x, factor=2):
            return factor * x

    group = await al.spawn_group(Policy, 2)
    assert [await group[0](4), await group[0].__call__(group[1](1), factor=3)] == [8, 6]
    assert await group(al.scatter([1, 2])) == [2, 4]
    assert await al.balance(group)(5) == 10
    with pytest.raises(TypeError, match="Worker has no __call__"):
        (await al.spawn(Worker))()


async def test_descriptors_slots_and_callable_objects_give_methods():
    class bound:
        def __init__(self, function):
            functools.update_wrapper(self, function)

        def __get__(self, instance, owner):
            return functools.partial(self.__wrapped__, instance)

    class Counter:
        def __call__(self, count):
            yield from range(count)

    class Model:
        __slots__ = ("in_slot", "count", "__dict__")
        Kind = int

        def __init__(self):
            self.in_slot, self.count, self.counter, self.child = (
                abs,
                3,
                Counter(),
                al.context().handle,
            )

        @bound
        async def later(self, x):
            return x + 1

        @bound
        def items(self):
            yield "a"

        @property
        def chosen(self):
            return max

        @property
        def size(self):
            return 7

    model = await al.spawn(Model)
    refs = model.later(1), model.in_slot(-2), model.chosen(1, 2), model.Kind("2")
    assert await al.gather(refs) == [2, 2, 2, 2]
    assert [*model.items(), *model.counter(2)] == ["a", 0, 1]
    with pytest.raises(TypeError, match=r"Model\.size is not a method.*al\.call"):
        await model.size()
    assert not any(hasattr(model, name) for name in ("count", "child", "latter"))


async def test_a_wrapper_serves_what_its_getattr_finds():
    class Wrapper:
        def __init__(self):
            self.inner = Worker()

        def __getattr__(self, name):
            return getattr(self.inner, name)

    wrapper = await al.spawn(Wrapper)
    waiting = wrapper.after("gate", 1)
    await wrapper.open("gate")
    assert await wrapper.echo(waiting) == 1
    with pytest.raises(AttributeError, match="no attribute 'ecko'"):
        await wrapper.ecko()
    assert not hasattr(wrapper, "_repr_html_")


async def test_a_torch_module_and_its_submodules_are_called_and_a_typo_is_caught_at_once():
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.ReLU()

        def forward(self, x):
            return self.head(x) + 1

    net, x = await al.spawn(Net), torch.tensor([-1, 2])
    assert [(await ref).tolist() for ref in (net(x), net.head(x))] == [[1, 3], [0, 2]]
    with pytest.raises(AttributeError, match="Did you mean 'forward'"):
        net.foward(x)
