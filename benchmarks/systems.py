"""One small interface over actorlite and Ray, so that both run the same workloads."""

import contextlib
import os


class Actorlite:
    """Default settings, awaited on the stock asyncio loop."""

    def __init__(self):
        import actorlite

        self.al = actorlite

    def running(self):
        return self.al.start()

    async def spawn(self, cls, *args, gpus=0):
        return await self.al.options(gpus=gpus).spawn(cls, *args)

    def method(self, actor, name, returns_tensor=False):
        return getattr(actor, name)

    async def get(self, ref):
        return await ref

    async def get_all(self, refs):
        return [await ref for ref in refs]


class Ray:
    """Plain actors and the blocking ray.get, which is quicker than awaiting Ray's refs."""

    def __init__(self, transport=None):
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        # Without it, NIXL reads GPU memory on a one-GPU host at under 1 GB/s.
        os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        import ray

        self.ray = ray
        self.transport = transport

    @contextlib.contextmanager
    def running(self):
        self.ray.init(include_dashboard=False, logging_level="ERROR", _node_ip_address="127.0.0.1")
        try:
            yield
        finally:
            self.ray.shutdown()

    async def spawn(self, cls, *args, gpus=0):
        extra = {"enable_tensor_transport": True} if self.transport else {}
        return self.ray.remote(num_cpus=0, num_gpus=gpus, **extra)(cls).remote(*args)

    def method(self, actor, name, returns_tensor=False):
        method = getattr(actor, name)
        if returns_tensor and self.transport:
            method = method.options(tensor_transport=self.transport)
        return method.remote

    async def get(self, ref):
        return self.ray.get(ref)

    get_all = get


def make(name):
    """`name` is "actorlite", "ray", or "ray:<tensor transport>"."""
    return Actorlite() if name == "actorlite" else Ray(name.partition(":")[2] or None)
