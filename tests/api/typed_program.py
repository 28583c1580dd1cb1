"""A user's program. mypy --strict finds each line that is marked as wrong, and nothing else."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import assert_type

import actorlite as al


class Learner:
    def __init__(self, rate: float, name: str = "") -> None:
        self.rate = rate

    def sample(self, size: int) -> list[float]:
        return [self.rate] * size

    async def train(self, batch: list[float], epochs: int = 1) -> float:
        return sum(batch) * epochs

    def mix(self, a: list[float], b: float, c: str, *, scale: int) -> str:
        return c * scale

    async def read(self, ref: al.Ref[list[float]]) -> int:
        return len(await ref)

    async def tokens(self, count: int) -> AsyncIterator[str]:
        for number in range(count):
            yield str(number)

    def numbers(self) -> Iterator[int]:
        yield 1


def rate_of(learner: Learner, times: int) -> float:
    return learner.rate * times


async def right() -> None:
    async with al.start():
        stored = assert_type(al.put({"rate": 0.5}), al.Ref[dict[str, float]])
        assert_type(await stored, dict[str, float])
        assert_type(await al.get(stored, view=True), dict[str, float])
        assert_type(al.get(stored).result(), dict[str, float])
        assert_type((await al.wait([stored]))[0], list[al.Ref[dict[str, float]]])
        assert_type(await al.gather([stored]), list[dict[str, float]])
        assert_type(stored.future().result(), dict[str, float])
        async for finished in al.as_completed([stored]):
            assert_type(finished, al.Ref[dict[str, float]])

        learner = assert_type(await al.spawn(Learner, 0.5, name="a"), al.Handle[Learner])
        assert_type(await al.options(cpus=0).spawn(Learner, al.put(0.5)), al.Handle[Learner])
        batch = assert_type(al.call(learner, Learner.sample, 4), al.Ref[list[float]])
        loss = assert_type(al.call(learner, Learner.train, batch, epochs=2), al.Ref[float])
        assert_type(await al.call(learner, Learner.train, [1.0]), float)
        assert_type(await al.call(learner, Learner.mix, batch, loss, al.put("a"), scale=1), str)
        assert_type(await al.call(learner, Learner.read, al.by_ref(batch)), int)
        assert_type(await al.call(learner, rate_of, 2), float)
        assert_type(await al.call(learner, lambda self: self.rate), float)
        assert_type(list(al.call(learner, Learner.numbers)), list[int])
        async for token in al.call(learner, Learner.tokens, 2):
            assert_type(token, str)

        group = assert_type(await al.spawn_group(Learner, 2, al.scatter([1, 2])), al.Group[Learner])
        assert_type(await al.call(group, Learner.train, batch), list[float])
        assert_type(await al.call(group, Learner.train, al.scatter([batch, batch])), list[float])
        assert_type(al.call(group, Learner.sample, 1)[0], al.Ref[list[float]])
        print(await loss)


def round_up(value: float) -> int:
    return -int(-value // 1)


async def wrong(learner: al.Handle[Learner], other: al.Handle[str], text: al.Ref[str]) -> None:
    al.spawn(Learner, "fast")  # wrong
    al.spawn(Learner)  # wrong
    al.spawn(Learner, 0.5, nmae="a")  # wrong
    al.spawn(Learner, text)  # wrong
    al.options(gpus=1).spawn(Learner, "fast")  # wrong
    al.options(name="a").get_or_spawn(Learner, "fast")  # wrong
    al.spawn_group(Learner, 2, al.scatter(["a", "b"]))  # wrong
    al.options(gpu=1)  # wrong
    al.submit(round_up, text)  # wrong
    print(len(await al.options(retries=1).submit(round_up, al.submit(round_up, 0.5))))  # wrong
    al.call(learner, Learner.sample, "4")  # wrong
    al.call(learner, Learner.sample)  # wrong
    al.call(learner, Learner.sample, text)  # wrong
    al.call(learner, Learner.train, [1.0], epochs="2")  # wrong
    al.call(learner, Learner.tokens, 2, 3)  # wrong
    al.call(other, Learner.sample, 4)  # wrong
    al.call(learner, rate_of, 0.5)  # wrong
    print(len(await al.call(learner, Learner.train, [1.0])))  # wrong
    print(await al.get(text) + 1)  # wrong


if __name__ == "__main__":
    asyncio.run(right())
