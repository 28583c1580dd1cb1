"""GRPO on a small language model, which learns to answer a sum briefly and correctly.

A generator samples answers, a reward actor scores them, and a trainer learns from them. Its new
weights go back through a WeightChannel. It needs transformers.
"""

import argparse
import asyncio
import random
import re
import sys
import time
import zlib

import torch
import transformers

import actorlite as al

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARCHITECTURE = {  # of that model, for --random-weights
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
END, LONGEST = 2, 10  # the token that ends an answer, and the most tokens in one


class Text:
    """With no model's name there is no tokenizer either, and a token is just a byte."""

    def __init__(self, name):
        self.tokenizer = name and transformers.AutoTokenizer.from_pretrained(name)

    def encode(self, a, b):
        chat = f"<|im_start|>user\nWhat is {a} + {b}?<|im_end|>\n<|im_start|>assistant\n"
        return self.tokenizer.encode(chat) if self.tokenizer else list(chat.encode())

    def decode(self, tokens):
        return (
            self.tokenizer.decode(tokens)
            if self.tokenizer
            else bytes(t % 128 for t in tokens).decode()
        )


class Policy:
    def __init__(self, channel, name, seed):
        transformers.utils.logging.disable_progress_bar()
        torch.manual_seed(seed)
        if name is None:
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**ARCHITECTURE))
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.channel, self.model = channel, model.to(al.context().device)

    def checksums(self):
        return [zlib.crc32(tensor.cpu().numpy()) for tensor in self.model.state_dict().values()]


class Generator(Policy):
    version = 0

    async def update(self):
        self.version = await self.channel.pull(self.model, newer_than=self.version)

    def sample(self, prompts, count):
        prompts = torch.tensor(prompts, device=self.model.device)
        options = {"do_sample": True, "top_k": 0, "eos_token_id": END, "pad_token_id": END}
        tokens = self.model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=LONGEST,
            num_return_sequences=count,
            **options,
        )
        return tokens.split([prompts.shape[1], tokens.shape[1] - prompts.shape[1]], dim=1)


class Reward(Text):
    def score(self, sums, samples):
        """Half for ending in time, and half if the last number is the sum. One row a question."""

        def one(total, tokens):
            ended = END in tokens
            numbers = re.findall(
                r"\d+", self.decode(tokens[: tokens.index(END)] if ended else tokens)
            )
            return (ended + (numbers[-1:] == [str(total)])) / 2

        groups = samples[1].unflatten(0, (len(sums), -1)).tolist()
        return torch.tensor(
            [[one(s, t) for t in group] for s, group in zip(sums, groups, strict=True)]
        )


class Trainer(Policy):
    def __init__(self, *args):
        super().__init__(*args)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)

    def learn(self, samples, rewards):
        """One step on fresh samples, so the policy ratio is 1 and needs no clipping."""
        spread = rewards.std(1, keepdim=True) + 1e-4
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / spread).view(-1, 1)
        answers, tokens = samples[1], torch.cat(samples, dim=1)
        logits = self.model(tokens[:, :-1], logits_to_keep=answers.shape[1]).logits
        log_probs = logits.log_softmax(-1).gather(-1, answers[..., None])[..., 0]
        counted = (answers == END).cumsum(1) - (answers == END).int() == 0  # up to the first END
        loss = -(advantages.to(answers.device) * log_probs * counted).sum() / counted.sum()
        self.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()

    async def publish(self):
        return await self.channel.publish(self.model, readers=1)  # no snapshot


async def main(steps, questions, samples, seed, model, random_weights, check):
    name = None if random_weights else model
    text, choose, history, began = Text(name), random.Random(seed), [], time.monotonic()
    async with al.start():
        host, channel = (await al.cluster()).hosts[0], al.WeightChannel()
        # They take turns, so each may use every core, and leaves them free while it waits.
        threads = {"OMP_NUM_THREADS": str(host.cpus), "OMP_WAIT_POLICY": "passive"}
        shared = al.options(gpus=0.5 if host.gpus else 0, env=threads)
        trainer, generator, reward = await asyncio.gather(
            shared.spawn(Trainer, channel, name, seed),
            shared.spawn(Generator, channel, name, seed + 1),
            al.spawn(Reward, name),
        )
        for step in range(1, steps + 1):
            pairs = [(choose.randrange(10), choose.randrange(10)) for _ in range(questions)]
            batch = generator.sample([text.encode(*pair) for pair in pairs], samples)
            rewards = reward.score([sum(pair) for pair in pairs], batch)
            await trainer.learn(batch, rewards)
            syncing = time.monotonic()
            version, _ = await asyncio.gather(trainer.publish(), generator.update())
            history.append((await rewards).mean().item())
            print(
                f"{syncing - began:5.0f} s  step {step:3}  reward {history[-1]:.2f}  "
                f"version {version} synced in {(time.monotonic() - syncing) * 1e3:.0f} ms"
            )
            if check:
                ours, theirs = await al.Group([trainer, generator]).checksums()
                if ours != theirs:
                    sys.exit("The generator's weights differ from the trainer's.")
                print(f"         {len(ours)} tensors are equal, with checksum {sum(ours)}")
        print("The generator's bytes came by", *(await al.stats(generator)).received)
    third = max(steps // 3, 1)
    first, last = sum(history[:third]) / third, sum(history[-third:]) / third
    print(f"Mean reward: {first:.2f} in the first {third} steps, and {last:.2f} in the last.")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--questions", type=int, default=2, help="in each step")
parser.add_argument("--samples", type=int, default=8, help="answers to each question")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--model", default=MODEL, help="its name on Hugging Face, or a folder")
parser.add_argument("--random-weights", action="store_true", help="download nothing, learn nothing")
parser.add_argument("--check", action="store_true", help="compare the weights after each sync")
asyncio.run(main(**vars(parser.parse_args())))
