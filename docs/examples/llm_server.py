"""A chat server: a pool of replicas that decode in batches, one of them tensor-parallel.

    python docs/examples/llm_server.py
    curl -N localhost:8000/generate --json '{"prompt": "Why is the sky blue?"}'
    curl -X PUT 'localhost:8000/weights?model=./checkpoint' 'localhost:8000/replicas?count=4'

It needs fastapi, uvicorn and transformers. A hang-up frees the request; SIGTERM drains and exits.
"""

import argparse
import asyncio
import json
from contextlib import aclosing, asynccontextmanager, suppress

import torch
import torch.distributed as dist
import uvicorn
from fastapi import Body, FastAPI, HTTPException, Query
from fastapi.responses import StreamingResponse
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache

import actorlite as al

TEMPLATE = {"add_generation_prompt": True, "return_dict": False}


class Replica:
    def __init__(self, config, channel):
        self.me, self.channel = al.context(), channel
        config.intermediate_size //= self.me.world_size  # each rank has a slice of every MLP
        self.model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        self.model.to(self.me.device).requires_grad_(False).eval()
        if self.me.world_size > 1:
            dist.init_process_group("gloo")  # which puts the ranks in lockstep
            for layer in self.model.model.layers:
                layer.mlp.register_forward_hook(lambda _, __, output: dist.all_reduce(output))
        self.load()  # so a restarted replica has the latest weights too

    def load(self):
        version, target = self.channel.latest().result(), self.model.state_dict()
        number = torch.tensor(version.number)
        if self.me.world_size > 1:  # a publish may have come between the ranks
            dist.all_reduce(number, dist.ReduceOp.MAX)
        for name, mine in target.items():
            whole = version.tensors[name].shape
            offset = [self.me.rank * n * (n < of) for n, of in zip(mine.shape, whole, strict=True)]
            target[name] = al.Shard(mine, shape=whole, offset=offset)
        self.version = self.channel.pull(target, version=int(number), cast=True).result()

    def forward(self, tokens, past=None, **more):
        """Each row's likeliest next token, and a cache of (layer, K or V, row, head, token, :)."""
        inputs = torch.tensor(tokens, device=self.me.device)
        out = self.model(inputs, past_key_values=DynamicCache(past), logits_to_keep=1, **more)
        cache = [torch.stack([each.keys, each.values]) for each in out.past_key_values.layers]
        return out.logits[:, -1].argmax(1).tolist(), torch.stack(cache)

    @al.batch(max_size=16)
    def step(self, tokens, caches):
        lengths = torch.tensor([[cache.shape[-2]] for cache in caches], device=self.me.device)
        gaps = lengths.max() - lengths  # each cache is padded on the left
        padded = map(torch.nn.functional.pad, caches, [(0, 0, gap, 0) for [gap] in gaps.tolist()])
        mask = torch.arange(lengths.max() + 1, device=self.me.device) >= gaps
        past, more = torch.cat(list(padded), 2), {"position_ids": lengths, "attention_mask": mask}
        tokens, cache = self.forward(tokens, past, **more)
        return [([t], cache[:, :, n : n + 1, :, gaps[n] :]) for n, t in enumerate(tokens)]

    async def generate(self, prompt, limit):
        token, cache = self.forward([prompt])
        for count in range(1, limit + 1):
            yield token[0], self.version
            if token[0] == self.model.config.eos_token_id or count == limit:
                return
            token, cache = await self.step(token, cache)


@asynccontextmanager
async def lifespan(app):
    async with al.start():
        state.options = al.options(gpus=torch.cuda.is_available() / 8, max_restarts=-1)
        state.pool, state.channel = al.Pool([], max_in_flight=16, retries=2), al.WeightChannel()
        state.cfg, state.lock = AutoConfig.from_pretrained(state.model), asyncio.Lock()
        state.tokenizer = AutoTokenizer.from_pretrained(state.model)
        await swap(state.model)
        state.pool.add(await state.options.spawn_group(Replica, 2, state.cfg, state.channel))
        await scale(state.replicas)
        yield  # uvicorn comes back here once the requests in progress have ended


app = FastAPI(lifespan=lifespan)
state = app.state


@app.put("/weights")
async def swap(model: str):
    """Each replica in turn finishes its streams and loads the weights, while the others serve."""
    try:
        new = await asyncio.to_thread(AutoModelForCausalLM.from_pretrained, model, config=state.cfg)
    except (OSError, RuntimeError, ValueError) as error:
        raise HTTPException(422, f"Those weights cannot be loaded: {error}") from None
    async with state.lock:
        await state.channel.publish(new)
        for member in state.pool.members:
            async with state.pool.paused(member):
                with suppress(al.ActorDiedError):  # it loads them as it restarts
                    await member.load()


@app.put("/replicas")
async def scale(count: int = Query(ge=1, le=7)):
    async with state.lock:
        missing = range(count - len(state.pool.members))
        for spawn in [state.options.spawn(Replica, state.cfg, state.channel) for _ in missing]:
            state.pool.add(await spawn)
        for member in state.pool.members[count:]:
            await state.pool.remove(member)
            await al.stop(member)


@app.post("/generate")
async def generate(prompt: str = Body(min_length=1), max_tokens: int = Body(64, ge=1, le=2048)):
    """One line of JSON for each token. A failure part-way is a last line with "error"."""
    chat, encode = [{"role": "user", "content": prompt}], state.tokenizer.apply_chat_template
    if len(prompt) > 65_536 or len(tokens := encode(chat, **TEMPLATE)) > 4096:
        raise HTTPException(413, "The prompt is over the limit of 4,096 tokens.")
    return Streaming(lines(tokens, max_tokens), media_type="application/x-ndjson")


async def lines(prompt, limit):
    tokens, sent = [], ""
    try:
        async with state.pool.any.generate(prompt, limit) as stream:  # a hang-up closes it
            async for token, version in stream:
                tokens.append(token)
                # A character may take several tokens, and shows as U+FFFD until its last.
                text = state.tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")
                line = {"token": token, "text": text[len(sent) :], "version": version}
                yield json.dumps(line) + "\n"
                sent = text
    except al.ActorliteError as error:
        yield json.dumps({"error": type(error).__name__}) + "\n"


class Streaming(StreamingResponse):
    async def __call__(self, *connection):
        async with aclosing(self.body_iterator):  # which Starlette leaves to the garbage collector
            await super().__call__(*connection)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--replicas", type=int, default=2, choices=range(1, 8))
    parser.add_argument("--port", type=int, default=8000)
    parser.parse_args(namespace=state)
    uvicorn.run(app, host="127.0.0.1", port=state.port, timeout_graceful_shutdown=60)
