"""Runs vLLM's workers as a group of actors, and loads their weights from a `WeightChannel`."""

import asyncio
import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Unpack

from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.platforms import current_platform
from vllm.utils.network_utils import get_distributed_init_method
from vllm.v1.executor.abstract import Executor as VllmExecutor
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.serial_utils import run_method
from vllm.v1.worker.worker_base import WorkerWrapperBase

import actorlite as al
from actorlite._api.options import Settings
from actorlite._calls.process import Process

__all__ = ["Executor", "WorkerExtension", "pull"]

# vLLM configures its workers through the engine's environment, which actors do not inherit.
_SHARED_VARIABLES = ("VLLM_", "NCCL_", "HF_", "TORCH", "PYTORCH_", "ONEDNN_", "LD_PRELOAD")
_OF_ONE_HOST = ("VLLM_HOST_IP", "NCCL_SOCKET_IFNAME")
# On a GPU, layers of these kinds use their weights just as the loader has left them.
_UNPROCESSED = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")


class Executor(VllmExecutor):  # type: ignore[misc]
    """Give this as vLLM's `distributed_executor_backend`, in an actor or in the driver.

    Each worker takes one GPU, and goes in the engine's placement group if it has one.
    """

    supports_pp = True
    _options: Mapping[str, Any] = {}
    _workers: "al.Group[Any] | None" = None

    @classmethod
    def with_options(cls, **options: Unpack[Settings]) -> "type[Executor]":
        """Return an executor whose workers have these actor options, such as `placement=`."""
        al.options(**options)
        return type(cls.__name__, (cls,), {"_options": {**cls._options, **options}})

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def _init_executor(self) -> None:
        if Process.current is None:
            raise RuntimeError(
                "vLLM's engine core is in a process that has no actorlite runtime. Make the LLM in "
                "an actor or after al.start(), with VLLM_ENABLE_V1_MULTIPROCESSING=0."
            )
        parallel = self.parallel_config
        last_stage = parallel.world_size // parallel.pipeline_parallel_size
        self._output_rank = parallel.world_size - last_stage
        shared = (
            n for n in os.environ if n.startswith(_SHARED_VARIABLES) and n not in _OF_ONE_HOST
        )
        options = al.options(env={name: os.environ[name] for name in shared}, lockstep=False)
        if not current_platform.is_cpu():
            options = options.options(gpus=1, mask_gpus="group")
        options = options.options(**self._options)
        self._workers = options.spawn_group(
            VllmWorker, parallel.world_size, self.vllm_config
        ).result()
        current_platform.update_block_size_for_backend(self.vllm_config)

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        non_block: bool = False,
    ) -> Any:
        results = self._call(method, args, kwargs or {}, None)
        reply = _Reply(lambda: results.result(timeout))
        return reply if non_block else reply.result()

    def execute_model(self, scheduler_output: Any, non_block: bool = False) -> Any:
        return self._step("execute_model", scheduler_output, non_block)

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        return self._step("sample_tokens", grammar_output, non_block)

    def take_draft_token_ids(self) -> Any:
        return self._call("take_draft_token_ids", (), {}, self._output_rank).result()[
            self._output_rank
        ]

    def check_health(self) -> None:
        self.collective_rpc("check_health", timeout=10)

    def shutdown(self) -> None:
        workers, self._workers = self._workers, None
        if workers is not None:
            with contextlib.suppress(al.ActorDiedError):
                workers.run("shutdown", (), {}, None).result()
            al.stop(workers).result()

    def _step(self, method: str, argument: Any, non_block: bool) -> Any:
        """Run a step on every rank. One has its output, unless a connector adds that of all."""
        rank, aggregators = (
            self._output_rank,
            (self.kv_output_aggregator, self.ec_output_aggregator),
        )
        results = self._call(method, (argument,), {}, None if any(aggregators) else rank)

        def output() -> Any:
            outputs = results.result(envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS)
            merged = [each.aggregate(outputs, output_rank=rank) for each in aggregators if each]
            return merged[-1] if merged else outputs[rank]

        return _Reply(output) if non_block else output()

    def _call(self, method: object, args: object, kwargs: object, answering: int | None) -> Any:
        if self._workers is None:
            raise RuntimeError("This executor has been shut down. Make a new LLM.")
        return self._workers.run(method, args, kwargs, answering)


class _Reply(concurrent.futures.Future[Any]):
    """Is settled by whoever asks for its result, as vLLM's own are, which spares a thread's hop."""

    def __init__(self, wait: Callable[[], Any]) -> None:
        super().__init__()
        self._wait = wait

    def result(self, timeout: float | None = None) -> Any:
        if not self.done():
            try:
                self.set_result(self._wait())
            except Exception as error:
                self.set_exception(error)
        return super().result()


class VllmWorker:
    """The actor around one of vLLM's workers."""

    def __init__(self, config: Any) -> None:
        self._rank = rank = al.context().rank
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        arguments = {
            "vllm_config": config,
            "local_rank": int(os.environ["LOCAL_RANK"]),
            "rank": rank,
            "distributed_init_method": get_distributed_init_method(*address),
            "is_driver_worker": rank % config.parallel_config.tensor_parallel_size == 0,
        }
        self._worker = WorkerWrapperBase(rpc_rank=0, global_rank=rank)
        self._worker.init_worker([arguments])
        self._worker.init_device()
        _unlink_shared_memory()
        self._worker.load_model()
        current_platform.update_block_size_for_backend(config)
        self._outputs = concurrent.futures.ThreadPoolExecutor(1, initializer=self._select_device)

    async def run(self, method: Any, args: Any, kwargs: Any, answering: int | None) -> Any:
        output = run_method(self._worker, method, args, kwargs)
        if answering not in (None, self._rank):
            return None
        if isinstance(output, AsyncModelRunnerOutput):  # the next step starts while it is copied
            return await asyncio.wrap_future(self._outputs.submit(output.get_output))
        return output

    def _select_device(self) -> None:
        current_platform.set_device(self._worker.device)


class WorkerExtension:
    """Name this as vLLM's `worker_extension_cls`. It needs `Executor`, whose workers are actors."""

    _actorlite_target: tuple[Mapping[str, Any], Mapping[str, Any]] | None = None

    def pull_weights(
        self: Any,
        channel: al.WeightChannel,
        version: al.WeightVersion,
        in_place: bool | None = None,
    ) -> int:
        """Load a version that has the names of the model's checkpoint, and return its number.

        In place, each rank reads only its own slices. Otherwise whole tensors go through vLLM's
        reloading, which quantises or repacks them. By default the model's layers decide.
        """
        model = self.model_runner.get_model()
        if in_place is None:
            is_possible = bool(version._listing) and not self.vllm_config.lora_config
            in_place = is_possible and _uses_weights_as_loaded(model)
        if not in_place:
            self.reload_weights(weights_iterator=channel.stream(version=version))
            return version.number
        with set_current_vllm_config(self.vllm_config):
            if self._actorlite_target is None or self._actorlite_target[0] != version.tensors:
                self._actorlite_target = version.tensors, version.target_for(model.load_weights)
            channel.pull(self._actorlite_target[1], version=version).result()
        self.reset_encoder_cache()
        self.reset_mm_cache()
        return version.number


def pull(
    llm: Any, channel: al.WeightChannel, version: al.WeightVersion, *, in_place: bool | None = None
) -> int:
    """Load a version into every worker of an `LLM`, and drop what the old one had cached."""
    if not isinstance(version, al.WeightVersion):
        raise TypeError(f"pull() takes what channel.latest() gives, not {version!r}.")
    llm.reset_prefix_cache(reset_running_requests=True)
    llm.collective_rpc("pull_weights", args=(channel, version, in_place))
    return version.number


def _unlink_shared_memory() -> None:
    """Remove the names that vLLM has made in /dev/shm, which would outlive a worker that is killed.

    Every rank has opened them by now.
    """
    for group in parallel_state._groups.values():
        buffer = getattr(getattr(group(), "mq_broadcaster", None), "buffer", None)
        if buffer is not None and buffer.is_creator:
            buffer.shared_memory.unlink()
            buffer.is_creator = False
        communicator = getattr(group(), "device_communicator", None)
        if name := getattr(getattr(communicator, "dist_module", None), "group_name", None):
            # On some CPUs, each rank has a segment for its collectives.
            Path(f"/dev/shm/{name}_{group().rank_in_group}").unlink(missing_ok=True)


def _uses_weights_as_loaded(model: Any) -> bool:
    """Return whether nothing is known to be derived from the weights, such as a packed copy."""
    if not current_platform.is_cuda() or hasattr(model, "process_weights_after_loading"):
        return False
    for module in model.modules():
        method, kind = getattr(module, "quant_method", None), type(module).__name__
        if method is not None and type(method).__name__ not in _UNPROCESSED:
            return False
        # There, latent attention makes new matrices, and plain attention may copy its sinks.
        is_plain = kind == "Attention" and getattr(module.impl, "sinks", None) is None
        if hasattr(module, "process_weights_after_loading") and not is_plain:
            return False
    return True
