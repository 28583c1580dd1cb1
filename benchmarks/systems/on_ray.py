"""Ray with plain actors and the blocking ray.get, which is quicker than awaiting its refs.

A variant is a tensor transport, or "zero-copy", whose readers get read-only views of its store.
"""

import contextlib
import os

from actors import Consumer, Echo, Producer
from systems import Base


def register(tensors):
    from ray.experimental import register_nixl_memory

    for tensor in tensors:
        register_nixl_memory(tensor)


class Registered(Producer):
    def __init__(self, *shape):
        super().__init__(*shape)
        register(self.tensors)

    def publish(self, stamp):
        import ray

        return ray.put(self.make(stamp), _tensor_transport="nixl")


class Filler(Consumer):
    def __init__(self, *shape):
        super().__init__(*shape)
        register(self.targets)

    def fill(self, ref):
        import ray

        ray.experimental.set_target_for_ref(ref, self.targets)
        ray.get(ref)
        return self.total(self.targets)


class Caller:
    def __init__(self, server):
        self.server = server

    def run(self, calls):
        import ray

        return sum(ray.get(self.server.echo.remote(n)) for n in range(calls))


class System(Base):
    def __init__(self, variant):
        super().__init__(variant)
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ["RAY_ENABLE_ZERO_COPY_TORCH_TENSORS"] = str(int(variant == "zero-copy"))
        # Without it, NIXL reads GPU memory on a one-GPU host at under 1 GB/s.
        os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        import ray

        self.ray = ray
        self.transport = variant if variant in ("nixl", "cuda_ipc") else None

    @contextlib.asynccontextmanager
    async def running(self):
        self.ray.init(include_dashboard=False, logging_level="ERROR", _node_ip_address="127.0.0.1")
        try:
            yield
        finally:
            self.ray.shutdown()

    async def pair(self, shape, live):
        if self.transport == "nixl":  # with registered memory and target buffers
            return await self.pair_of(Registered, Filler, shape, "publish", "fill", False)
        return await super().pair(shape, live)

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

    def put(self, value):
        return self.ray.put(value)

    async def callers(self, count):
        server = await self.spawn(Echo)
        callers = [await self.spawn(Caller, server) for _ in range(count)]
        return lambda calls: self.get([caller.run.remote(calls) for caller in callers])

    async def first_replies(self, cls, values):
        remote = self.ray.remote(num_cpus=0)(cls)
        actors = [remote.remote() for _ in values]
        return self.ray.get([a.echo.remote(v) for a, v in zip(actors, values, strict=True)])

    async def read(self, actor, items, stop=None):
        """An async generator has no back-pressure here, so one that we will leave is kept short."""
        got, stream = [], actor.count.remote(min(items, 30) if stop else items)
        async for ref in stream:
            got.append(self.ray.get(ref))
            if len(got) == stop != items:
                self.ray.cancel(stream)
                break
        return got
