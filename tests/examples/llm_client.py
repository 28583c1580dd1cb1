"""Starts the server example, and checks it from this second process. Both are in one namespace."""

import asyncio
import collections
import json
import random
import re
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).parent.parent))
from support import ROOT, eventually, is_gone

PROMPTS = ["Why is the sky blue?", 'Say "héllo 🌍"\nin French.', "Count to fifty."]
LIMIT = 12


def answers_of(folder):
    """What the library itself generates for each prompt, with no batch and no shard."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    answers = {}
    for prompt in PROMPTS:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=LIMIT, do_sample=False)
        tokens = output[0, inputs.input_ids.shape[1] :].tolist()
        answers[prompt] = (
            tokens,
            tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd"),
        )
    return answers


class Server:
    def __init__(self, folder, replicas):
        command = [sys.executable, ROOT / "docs/examples/llm_server.py", "--port=0"]
        command += [f"--model={folder}", f"--replicas={replicas}"]
        self.log = Path("server.log")
        with self.log.open("w") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file)

    @asynccontextmanager
    async def running(self):
        def address():
            if self.process.poll() is not None:
                raise RuntimeError("The server has ended.")
            return re.search(r"running on (\S+)", self.log.read_text())

        try:
            url = (await eventually(address, seconds=200))[1]
            async with httpx.AsyncClient(base_url=url, timeout=100, trust_env=False) as self.client:
                yield
        finally:
            self.process.kill()
            print(self.log.read_text()[-5000:], file=sys.stderr)

    def request(self, prompt, limit=LIMIT):
        return self.client.stream("POST", "/generate", json={"prompt": prompt, "max_tokens": limit})

    async def lines(self, prompt, after_first=lambda: None):
        lines = []
        async with self.request(prompt) as response:
            assert response.status_code == 200
            async for line in response.aiter_lines():
                lines.append(json.loads(line))
                after_first() if len(lines) == 1 else None
        return lines

    async def put(self, path, status=200, **parameters):
        assert (await self.client.put(path, params=parameters)).status_code == status

    def replicas(self):
        """The ranks of the tensor-parallel replica, and the other replicas."""
        children = psutil.Process(self.process.pid).children()
        actors = [child for child in children if child.name() != "sh" and not is_gone(child.pid)]
        return [[a for a in actors if ("RANK" in a.environ()) == is_rank] for is_rank in (1, 0)]


def answer_in(lines):
    return [line["token"] for line in lines], "".join(line["text"] for line in lines)


async def answers(folder):
    server = Server(folder, replicas=1)
    expected = answers_of(folder)
    async with server.running():
        got = await asyncio.gather(*map(server.lines, PROMPTS))
        assert list(map(answer_in, got)) == list(expected.values())
        for prompt, status in [("", 422), ("x y " * 5000, 413), ("x" * 70_000, 413)]:
            async with server.request(prompt) as response:
                assert response.status_code == status
        family = psutil.Process(server.process.pid).children(recursive=True)
        last = await server.lines(PROMPTS[0], server.process.terminate)
        assert answer_in(last) == expected[PROMPTS[0]]
        assert server.process.wait(30) in (0, -signal.SIGTERM)  # uvicorn raises it again
        assert len(family) >= 2 and all(is_gone(child.pid) for child in family)
        assert "Traceback" not in server.log.read_text()


async def load(first, second):
    async def client(chance):
        while not done:
            prompt = chance.choice(PROMPTS)
            if chance.random() < 0.2:  # were it not closed, the swap would wait for it for ever
                async with server.request(prompt, 2000) as response:
                    chance.random() < 0.5 or await anext(response.aiter_lines())
                continue
            lines = await server.lines(prompt)
            assert "error" not in lines[0], "it failed before it had begun"
            if is_cut := "error" in lines[-1]:
                assert crashes, lines[-1]
                lines.pop()
            [version] = {line["version"] for line in lines}
            tokens = expected[version][prompt][0]
            assert answer_in(lines)[0] == tokens[: len(lines) if is_cut else None]
            counts["cut" if is_cut else version] += 1
            await asyncio.sleep(chance.random() / 5)

    async def go_on():
        before = counts.total()
        await eventually(lambda: counts.total() >= before + 12, seconds=100)

    server, counts, done, crashes = Server(first, replicas=2), collections.Counter(), False, 0
    expected = {1: answers_of(first), 2: answers_of(second)}
    assert expected[1] != expected[2]
    async with server.running(), asyncio.TaskGroup() as clients:
        for seed in range(6):
            clients.create_task(client(random.Random(seed)))
        await go_on()
        await server.put("/weights", 422, model="./nowhere")
        await server.put("/weights", model=second)
        for count in (4, 2):
            await server.put("/replicas", count=count)
            assert list(map(len, server.replicas())) == [2, count - 1]
            await go_on()
        old = counts[1]
        for processes in server.replicas():  # the second while the first is still restarting
            crashes += 1
            processes[-1].kill()
            await go_on()
        done = True
    assert counts[1] == old > 0 and counts[2] > 0 and counts["cut"] <= 12
    print(dict(counts))


asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))
