"""A chat server: a prefill actor hands its KV cache by ref to decode actors, which stream tokens.

    python docs/examples/llm_server.py
    curl -N localhost:8000/generate --json '{"prompt": "Why is the sky blue?"}'

It needs fastapi, uvicorn and transformers. A hang-up frees the request; SIGTERM drains and exits.
"""

import argparse
import asyncio
import json
from contextlib import aclosing, asynccontextmanager

import uvicorn
from fastapi import FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from transformers import AutoTokenizer

import actorlite as al

LONGEST_PROMPT = 4096  # tokens


class Model:
    def __init__(self, name):
        import torch
        from transformers import AutoModelForCausalLM

        self.device = al.context().device
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.model.to(self.device).requires_grad_(False)

    def step(self, tokens, cache):
        """The likeliest next token, and the cache with these tokens added."""
        import torch

        inputs = torch.tensor([tokens], device=self.device)
        output = self.model(inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)
        return output.logits[0, -1].argmax().item(), output.past_key_values


class Prefill(Model):
    def prefill(self, tokens):
        return self.step(tokens, None)  # the cache's tensors stay here until a decoder reads them


class Decode(Model):
    active = 0

    def decode(self, prefilled, limit, end):
        """Requests take turns at each yield, and a closed one runs its `finally`."""
        token, cache = prefilled
        self.active += 1
        try:
            for count in range(1, limit + 1):
                yield token
                if token == end or count == limit:
                    return
                token, cache = self.step([token], cache)
        finally:
            self.active -= 1

    @al.urgent
    def load(self):
        return self.active


@asynccontextmanager
async def lifespan(app):
    state = app.state
    async with al.start():
        has_gpu = any(host.gpus for host in (await al.cluster()).hosts)
        share = has_gpu / (1 + state.decoders)
        options = al.options(gpus=share, max_restarts=3, max_pending=256)
        spawns = (
            options.spawn(Prefill, state.model),
            options.spawn_group(Decode, state.decoders, state.model),
        )
        state.tokenizer = AutoTokenizer.from_pretrained(state.model)
        state.prefill, state.group = await asyncio.gather(*spawns)
        state.decode = al.balance(state.group)
        yield  # uvicorn comes back here once the requests in progress have ended


app = FastAPI(lifespan=lifespan)


class Request(BaseModel):
    prompt: str = Field(min_length=1, max_length=16 * LONGEST_PROMPT)
    max_tokens: int = Field(64, ge=1, le=2048)


@app.post("/generate")
async def generate(request: Request):
    """One line of JSON for each token. A failure part-way is a last line with "error"."""
    tokenizer, chat = app.state.tokenizer, [{"role": "user", "content": request.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    if len(prompt) > LONGEST_PROMPT:
        raise HTTPException(
            413, f"The prompt has {len(prompt)} tokens; the limit is {LONGEST_PROMPT}."
        )

    return Streaming(lines(prompt, request.max_tokens), media_type="application/x-ndjson")


async def lines(prompt, limit):
    """When the client hangs up, leaving either block cancels its call, queued or running."""
    state, tokens, sent = app.state, [], ""
    try:
        with state.prefill.prefill(prompt) as prefilled:
            try:
                await al.wait([prefilled])  # moves no tensor
                stream = state.decode.decode(prefilled, limit, state.tokenizer.eos_token_id)
            finally:
                del prefilled  # so the prefill actor frees the cache once the decoder has its own
        async with stream:
            async for token in stream:
                tokens.append(token)
                # A character may take several tokens, and shows as U+FFFD until its last.
                text = state.tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")
                yield json.dumps({"token": token, "text": text[len(sent) :]}) + "\n"
                sent = text
    except al.ActorliteError as error:
        yield json.dumps({"error": type(error).__name__}) + "\n"


class Streaming(StreamingResponse):
    """Starlette leaves a generator that it has given up on to the garbage collector."""

    async def __call__(self, *connection):
        async with aclosing(self.body_iterator):
            await super().__call__(*connection)


@app.get("/health")
async def health():
    state = app.state
    stats = await asyncio.gather(al.stats(state.prefill), *map(al.stats, state.group))
    routes = sorted({route for each in stats for route in each.received})
    return {"decoding": await state.group.load(), "stored_bytes": stats[0].bytes, "routes": routes}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--decoders", type=int, default=2)
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    app.state.model, app.state.decoders = arguments.model, arguments.decoders
    uvicorn.run(app, host="127.0.0.1", port=arguments.port, timeout_graceful_shutdown=60)
