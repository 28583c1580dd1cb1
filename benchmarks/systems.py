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

    async def first_replies(self, cls, values):
        group = await self.al.spawn_group(cls, len(values))
        return await group.echo(self.al.scatter(values))

    closes_streams = True

    async def read(self, actor, items, stop=None):
        got = []
        async with actor.count(items) as stream:
            async for item in stream:
                got.append(item)
                if len(got) == stop != items:
                    break
        return got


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

    async def spawn(self, cls, *args, gpus=0, env=None):
        extra = {"enable_tensor_transport": True} if self.transport else {}
        if env:
            extra["runtime_env"] = {"env_vars": env}
        return self.ray.remote(num_cpus=0, num_gpus=gpus, **extra)(cls).remote(*args)

    def method(self, actor, name, returns_tensor=False):
        method = getattr(actor, name)
        if returns_tensor and self.transport:
            method = method.options(tensor_transport=self.transport)
        return method.remote

    async def get(self, ref):
        return self.ray.get(ref)

    get_all = get

    async def first_replies(self, cls, values):
        remote = self.ray.remote(num_cpus=0)(cls)
        actors = [remote.remote() for _ in values]
        return self.ray.get([a.echo.remote(v) for a, v in zip(actors, values, strict=True)])

    closes_streams = False  # not checked

    async def read(self, actor, items, stop=None):
        """An async generator has no back-pressure here, so one that we will leave is kept short."""
        got, stream = [], actor.count.remote(min(items, 30) if stop else items)
        async for ref in stream:
            got.append(self.ray.get(ref))
            if len(got) == stop != items:
                self.ray.cancel(stream)
                break
        return got


def make(name):
    """`name` is "actorlite", "ray", or "ray:<tensor transport>"."""
    return Actorlite() if name == "actorlite" else Ray(name.partition(":")[2] or None)
