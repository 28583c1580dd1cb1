"""The real server, with the real model."""

import asyncio
import json
import re
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from support import MODEL, ROOT, eventually, is_gone

PROMPTS = ["Why is the sky blue?", 'Say "héllo 🌍"\nin French.', "Count to fifty."]

REFERENCE = f"""
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({MODEL!r})
model = AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype=torch.float32)
answers = []
for prompt in {PROMPTS!r}:
    chat = [dict(role="user", content=prompt)]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs.input_ids.shape[1] :]
    answers.append([tokens.tolist(), tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")])
print(json.dumps(answers))
"""


@pytest.fixture
def server(tmp_path):
    log = tmp_path / "server.log"
    command = [sys.executable, ROOT / "docs/examples/llm_server.py", "--port=0"]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield process, log
        finally:
            process.kill()


@pytest.mark.timeout(400)
async def test_it_streams_what_the_model_generates_frees_hang_ups_and_drains(model, server):
    def request(prompt, limit):
        return client.stream("POST", "/generate", json={"prompt": prompt, "max_tokens": limit})

    async def answer(prompt, after_first=lambda: None):
        parts = []
        async with request(prompt, 12) as response:
            async for line in response.aiter_lines():
                parts.append(json.loads(line))
                after_first() if len(parts) == 1 else None
        return [[part["token"] for part in parts], "".join(part["text"] for part in parts)]

    async def is_idle():
        health = (await client.get("/health")).json()
        assert (health["decoding"], health["stored_bytes"]) == ([0, 0], 0)
        return health["routes"]

    def address():
        if process.poll() is not None:
            pytest.fail(log.read_text())
        return re.search(r"running on (\S+)", log.read_text())

    process, log = server
    reference = subprocess.check_output(
        [sys.executable, "-c", REFERENCE], stderr=subprocess.DEVNULL
    )
    expected, url = json.loads(reference), (await eventually(address, seconds=200))[1]
    async with httpx.AsyncClient(base_url=url, timeout=100, trust_env=False) as client:
        assert await asyncio.gather(*map(answer, PROMPTS)) == expected
        assert {"shm", "cuda_ipc"} & set(await eventually(is_idle))

        async with request("Tell me a long story. " * 40, 2000):
            pass  # leaves before the first token
        async with request("Tell me a long story.", 2000) as response:
            lines = response.aiter_lines()
            await anext(lines)
            assert sum((await client.get("/health")).json()["decoding"]) == 1
        await eventually(is_idle, seconds=10)
        for prompt, status in [("", 422), ("x y " * 5000, 413)]:
            async with request(prompt, 5) as response:
                assert response.status_code == status

        family = psutil.Process(process.pid).children(recursive=True)
        assert await answer(PROMPTS[0], process.terminate) == expected[0]
    assert process.wait(30) in (0, -signal.SIGTERM)  # uvicorn raises the signal again at its end
    assert len(family) >= 3 and all(is_gone(child.pid) for child in family)
    assert "Traceback" not in log.read_text()
