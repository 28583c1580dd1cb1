"""A trainer's or a generator's weights, with each way of syncing them."""

import time

BUCKET = 256 << 20


def shapes(model):
    """Of bfloat16 tensors."""
    if model == "nothing":
        return []
    if model == "many":
        return [(100_000,)] * 40_000
    if model == "small":
        return [(32 << 10,)] * 10_000
    attention = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096)]
    layer = [*attention, (14336, 4096), (14336, 4096), (4096, 14336), (4096,), (4096,)]
    return [(128256, 4096), *layer * 32, (4096,), (128256, 4096)]  # Llama-3-8B


class Side:
    def __init__(self):
        import torch

        self.torch, self.weights = torch, {}

    def allocate(self, model):
        self.weights = self.bucket = None
        self.torch.cuda.empty_cache()
        options = {"dtype": self.torch.bfloat16, "device": "cuda"}
        self.weights = {
            f"w{n}": self.torch.empty(s, **options) for n, s in enumerate(shapes(model))
        }
        self.fill(0)

    def fill(self, seed):
        """With random bits."""
        generator = self.torch.Generator("cuda").manual_seed(seed)
        for tensor in self.weights.values():
            tensor.view(self.torch.int32).random_(-(2**31), 2**31, generator=generator)
        self.torch.cuda.synchronize()

    def holds(self, seed):
        torch = self.torch
        generator = torch.Generator("cuda").manual_seed(seed)
        wrong = torch.zeros((), dtype=torch.bool, device="cuda")
        for tensor in self.weights.values():
            bits = tensor.view(torch.int32)
            wrong |= (
                torch.empty_like(bits).random_(-(2**31), 2**31, generator=generator).ne(bits).any()
            )
        torch.cuda.empty_cache()
        return not wrong.item()

    def plain_copy(self):
        copies, samples = [tensor.clone() for tensor in self.weights.values()], []
        for _ in range(5):
            self.torch.cuda.synchronize()
            began = time.perf_counter()
            self.load(copies)
            samples.append(time.perf_counter() - began)
        del copies
        self.torch.cuda.empty_cache()
        return sorted(samples)[2]

    # actorlite

    def take_another_identity(self):
        """Know the GPU by another UUID, so that reads take the path between two GPUs."""
        from actorlite._calls.process import Process
        from actorlite_transports.memory import cuda

        reader = Process.current.objects.reader
        cuda.gpus()[0] = "GPU-the-other"
        reader.devices = reader.devices._replace(gpus=("GPU-the-other",))

    async def publish(self, channel):
        return await channel.publish(self.weights, readers=1)

    async def pull(self, channel, newer_than):
        return await channel.pull(self.weights, newer_than=newer_than)

    # Ray

    def tensors(self):
        return list(self.weights.values())

    def load(self, tensors):
        for mine, theirs in zip(self.weights.values(), tensors, strict=True):
            mine.copy_(theirs)
        self.torch.cuda.synchronize()

    # By hand: one bucket, shared once by CUDA IPC, and a pipe to take turns by.

    def send_by_hand(self, address):
        from multiprocessing.connection import Listener

        import torch.multiprocessing  # teaches the pipe to send CUDA tensors

        if self.bucket is None:
            self.bucket = torch.empty(BUCKET, dtype=torch.uint8, device="cuda")
            with Listener(address) as listener:
                self.pipe = listener.accept()
            self.pipe.send(self.bucket)
        for pairs in self.buckets():
            for mine, slot in pairs:
                slot.copy_(mine)
            torch.cuda.synchronize()
            self.pipe.send_bytes(b"filled")
            self.pipe.recv_bytes()

    def receive_by_hand(self, address):
        from multiprocessing.connection import Client

        while self.bucket is None:
            try:
                self.pipe = Client(address)
                self.bucket = self.pipe.recv()
            except ConnectionRefusedError:
                time.sleep(0.001)
        for pairs in self.buckets():
            self.pipe.recv_bytes()
            for mine, slot in pairs:
                mine.copy_(slot)
            self.torch.cuda.synchronize()
            self.pipe.send_bytes(b"read")

    def buckets(self):
        pairs, used = [], 0
        for tensor in self.weights.values():
            rest = tensor.view(-1).view(self.torch.uint8)
            while len(rest):
                piece, rest = rest[: BUCKET - used], rest[BUCKET - used :]
                pairs.append((piece, self.bucket[used : used + len(piece)]))
                if (used := used + len(piece)) == BUCKET:
                    yield pairs
                    pairs, used = [], 0
        yield pairs
