"""The user code that every system runs."""


class Echo:
    def echo(self, value):
        return value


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
    """Returns the same tensor each time, with a new first element so that stale data shows."""

    def __init__(self, nbytes, device):
        import torch

        torch.set_num_threads(1)
        self.tensor = torch.randint(1, 1000, (nbytes // 8,), device=device)
        self.first = self.tensor[:1]

    def make(self, stamp):
        self.first.fill_(stamp)
        return self.tensor

    def sum_of_rest(self):
        return self.tensor[1:].sum().item()


class Consumer:
    def __init__(self):
        import torch

        torch.set_num_threads(1)

    def total(self, tensor):
        return tensor.sum().item(), tensor.device.type
