"""Runs a tiny Llama under vLLM's own executor and under ours, and prints what each generates."""

import json
import os
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import actorlite as al

RANKS, IN_PLACE = int(sys.argv[1]), sys.argv[2] == "in place"
PROMPTS = [[*range(3, 300)], [7, 8, 9], [200, 100]]  # the first is long enough to be cached


def llama(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 256, "intermediate_size": 320, "vocab_size": 333}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.2)
    return transformers.LlamaForCausalLM(config)


class Trainer:
    async def publish(self, channel, seed):
        rank, rows = al.context().rank, {}
        for name, whole in llama(seed).state_dict().items():
            offset = (rank * len(whole.chunk(2)[0]), 0)[: whole.ndim]
            rows[name] = al.Shard(whole.chunk(2)[rank], shape=whole.shape, offset=offset)
        return await channel.publish(rows, ranks=2)


class Engine:
    def __init__(self, folder, bundles=None):
        import vllm

        from actorlite.integrations import vllm as ours

        options = {"tensor_parallel_size": RANKS}
        options["worker_extension_cls"] = "unpacked.Extension" if IN_PLACE else ""
        if bundles:
            options["distributed_executor_backend"] = ours.Executor.with_options(placement=bundles)
            options["worker_extension_cls"] = (
                options["worker_extension_cls"] or "actorlite.integrations.vllm.WorkerExtension"
            )
        self.llm = vllm.LLM(
            folder,
            dtype="float32",
            enforce_eager=True,
            skip_tokenizer_init=True,
            max_model_len=512,
            kv_cache_memory_bytes=64 << 20,
            **options,
        )
        self.greedy = vllm.SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)

    def generate(self):
        prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
        outputs = self.llm.generate(prompts, self.greedy, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]

    def pull(self, channel, version):
        from actorlite.integrations.vllm import pull

        return pull(self.llm, channel, version, in_place=IN_PLACE or None)

    def workers(self):
        def describe(_):
            return al.context().bundle.index, al.stats().result().received.total()

        return self.llm.collective_rpc(describe)

    def instance(self):
        return self.llm.collective_rpc(lambda _: os.environ.get("VLLM_DIST_IDENT"))[0]

    def shut_down(self):
        self.llm.llm_engine.engine_core.shutdown()

    def kill_a_worker(self):
        al.kill(self.llm.collective_rpc(lambda _: al.context().handle)[-1]).result()
        try:
            self.generate()
        except al.ActorDiedError:
            return True


def by_vllm_alone(folder):
    engine = al.spawn(Engine, folder).result()
    tokens, instance = engine.generate().result(), engine.instance().result()
    engine.shut_down().result()
    al.stop(engine).result()
    for segment in Path("/dev/shm").glob(f"{instance}-*-cpushm_*"):
        segment.unlink()  # its own executor's workers sometimes leave these
    return tokens


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, al.start():
        for seed in (1, 2):
            llama(seed).save_pretrained(f"{folder}/{seed}")
        found = {"vllm": [by_vllm_alone(f"{folder}/{seed}") for seed in (1, 2)]}
        bundles = al.placement_group([{"cpus": 0.1}] * RANKS).result()[::-1]
        engine, channel = al.spawn(Engine, f"{folder}/1", bundles).result(), al.WeightChannel()
        trainers, found["ours"] = al.spawn_group(Trainer, 2).result(), [engine.generate().result()]
        for seed in (2, 1):
            trainers.publish(channel, seed).result()
            engine.pull(channel, channel.latest().result()).result()
            found["ours"].append(engine.generate().result())
        found["workers"] = engine.workers().result()
        found["nbytes"] = sum(each.nbytes for each in llama(1).state_dict().values())
        found["death is an error"] = engine.kill_a_worker().result()
        engine.shut_down().result()
    print("found", json.dumps(found))
