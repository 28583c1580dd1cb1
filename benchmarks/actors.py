"""The user code that every system runs."""


class Echo:
    def echo(self, value):
        return value


class Env:
    def __init__(self):
        import numpy

        self.state = numpy.ones(64, numpy.float32)

    def step(self, action):
        return self.state + action, 1.0, False


class Counting:
    open = 0

    async def count(self, items):
        self.open += 1
        try:
            for number in range(items):
                yield number
        finally:
            self.open -= 1

    async def open_streams(self):
        return self.open


class Producer:
    """Returns the same tensors each time, with a new first element so that stale data shows.

    In the mode "empty" it fills the whole of the last one.
    """

    def __init__(self, nbytes, device, count=1, mode=""):
        import torch

        torch.set_num_threads(1)
        self.tensors = [torch.randint(1, 1000, (nbytes // 8,), device=device) for _ in range(count)]
        self.first = self.tensors[-1] if mode == "empty" else self.tensors[-1][:1]

    def make(self, stamp):
        self.first.fill_(stamp)
        return self.tensors

    def sum_of_rest(self):
        return sum(tensor.sum().item() for tensor in self.make(0))


class ArrayProducer:
    def __init__(self, nbytes):
        import numpy

        self.array = numpy.zeros(nbytes // 8, numpy.int64)

    def make(self, stamp):
        self.array[0] = stamp
        return self.array


class ArrayConsumer:
    def total(self, array):
        return int(array.sum())


class Consumer:
    """Given the producer's arguments, it has tensors of its own for a read to fill.

    In the mode "writes" it writes every element that it is given.
    """

    def __init__(self, nbytes=0, device="cpu", count=0, mode=""):
        import torch

        torch.set_num_threads(1)
        zeros = torch.zeros(nbytes // 8, dtype=torch.int64, device=device)
        self.targets = [zeros.clone() for _ in range(count)]
        self.writes = mode == "writes"

    def is_up(self):
        return True

    def total(self, tensors):
        if self.writes:
            tensors = [tensor.abs_() for tensor in tensors]
        return sum(tensor.sum().item() for tensor in tensors), tensors[0].device.type


FRAMES, SIDE, ACTIONS, POOL = 256, 128, 8, 8  # a rollout's batch is 12 MiB


def features(frames):
    return frames[:, :, ::POOL, ::POOL].flatten(1) / 255


class Rollout:
    """Its frames are made once, since an environment's own cost is not what is measured."""

    def __init__(self, seed, device):
        import torch

        torch.set_num_threads(1)
        torch.manual_seed(seed)
        self.frames = torch.randint(256, (FRAMES, 3, SIDE, SIDE), dtype=torch.uint8).to(device)

    def play(self, weights, step):
        self.frames[:, 0, 0] = step % 256
        scores = features(self.frames) @ weights
        return {"frames": self.frames, "actions": scores.argmax(1), "rewards": scores.mean(1).cos()}


class Aggregator:
    def __init__(self):
        import torch

        torch.set_num_threads(1)

    def merge(self, *batches):
        import torch

        return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


class Learner:
    def __init__(self, device):
        import torch

        torch.set_num_threads(1)
        torch.manual_seed(0)
        self.model = (torch.randn(3 * (SIDE // POOL) ** 2, ACTIONS) / 30).to(device)
        self.model.requires_grad_()

    def weights(self):
        return self.model.detach()

    def learn(self, batch):
        chances = (features(batch["frames"]) @ self.model).log_softmax(1)
        loss = -(chances.gather(1, batch["actions"][:, None])[:, 0] * batch["rewards"]).mean()
        loss.backward()
        self.model.data -= 1e-4 * self.model.grad
        self.model.grad = None
        return loss.item()
