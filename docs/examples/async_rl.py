"""Asynchronous GRPO, in which a small language model learns to answer sums briefly and correctly.

    two generators --> reward tasks --> a queue --> two FSDP2 ranks --> checkpoints
          ^----------------- a weight channel -------------'

No stage waits for another's step. One of the generators is tensor-parallel over two ranks. Kill any
actor while it runs, and the job goes on. It needs transformers.
"""

import argparse
import asyncio
import os
import random
import re
import shutil
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import actorlite as al

LONGEST, CLIP = 10, 0.2  # the most tokens in an answer, and how far a step may move their odds
SHARES_A_GPU = 0 < torch.cuda.device_count() < 5  # there are five ranks


def join_ranks():
    me = al.context()
    if me.gpus and SHARES_A_GPU:  # NCCL refuses that, unless each rank claims a host of its own
        os.environ["NCCL_HOSTID"] = str(me.rank)
    dist.init_process_group("nccl" if me.gpus else "gloo")  # which puts the ranks in lockstep
    return me


def log_probs_of(tokens, logits):
    return logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


class Generator:
    def __init__(self, name, channel):
        self.me, self.channel, self.version = join_ranks(), channel, None
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        config = AutoConfig.from_pretrained(name)
        config.intermediate_size //= self.me.world_size  # each rank has a slice of every MLP
        self.model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        self.model.to(self.me.device).eval()
        for layer in self.model.model.layers if self.me.world_size > 1 else ():
            layer.mlp.register_forward_hook(lambda _, __, output: dist.all_reduce(output))
        print("ready")

    def load(self, version):
        target = self.model.state_dict()
        for name, mine in target.items():
            whole = version.tensors[name].shape
            offset = [self.me.rank * n * (n < of) for n, of in zip(mine.shape, whole, strict=True)]
            target[name] = al.Shard(mine, shape=whole, offset=offset)
        try:
            self.version = self.channel.pull(target, version=version).result()
        except al.ObjectLostError:  # the trainer has died, but another rank may have the version
            os._exit(1)  # and would wait for us in a collective, so have the group restart

    def sample(self, version, question, count, seed):
        if version.number != self.version:
            self.load(version)
        torch.manual_seed(seed)  # so that the ranks draw the same tokens
        chat, end = [{"role": "user", "content": question}], self.tokenizer.eos_token_id
        prompt = self.tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        ).to(self.me.device)
        how = {"do_sample": True, "top_k": 0, "eos_token_id": end, "pad_token_id": end}
        how |= {"max_new_tokens": LONGEST, "return_dict_in_generate": True, "output_logits": True}
        out = self.model.generate(**prompt, **how, num_return_sequences=count)
        answers = out.sequences[:, -len(out.logits) :]
        ends = (answers == end).int()
        return {
            "tokens": out.sequences,
            "log_probs": log_probs_of(answers, torch.stack(out.logits, 1)),
            "counted": ends.cumsum(1) == ends,  # up to the first end
            "texts": self.tokenizer.batch_decode(answers, skip_special_tokens=True),
            "ended": ends.any(1).tolist(),
        }


def reward(text, has_ended, total):
    """Give half for ending in time, and half if the last number is the sum."""
    return (has_ended + (re.findall(r"\d+", text)[-1:] == [str(total)])) / 2


class Trainer:
    def __init__(self, name, channel, queue, folder):
        self.me, self.channel, self.queue, self.folder = join_ranks(), channel, queue, folder
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for module in (*self.model.model.layers, self.model):
            fully_shard(module)
        self.optimizer, self.step = torch.optim.AdamW(self.model.parameters(), lr=1e-5), 0
        if saved := sorted(folder.glob("step-*/.metadata")):  # which is written last
            dcp.load(state := self.state(), checkpoint_id=saved[-1].parent)
            parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
            set_state_dict(self.model, self.optimizer, **parts)
            self.step = state["step"]
        self.publish()
        print("ready, after step", self.step)

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def save(self):
        dcp.save(self.state(), checkpoint_id=(newest := self.folder / f"step-{self.step:06}"))
        for older in self.folder.glob("step-*") if self.me.rank == 0 else ():
            if older != newest:
                shutil.rmtree(older)

    def publish(self):
        self.version = self.channel.publish(self.model, ranks=2).result()

    def learn(self, staleness):
        """Take one step, in which each rank learns from the answers to one question."""
        rollout, rewards = self.queue.get(min_version=self.version - staleness).result()
        tokens, before, counted = (
            rollout[key].to(self.me.device) for key in ("tokens", "log_probs", "counted")
        )
        rewards, length = torch.tensor(rewards, device=self.me.device), before.shape[1]
        advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
        logits = self.model(tokens[:, :-1], logits_to_keep=length).logits
        ratios = ((log_probs_of(tokens[:, -length:], logits) - before) * counted).exp()
        gains = torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        (-gains[counted].mean()).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        self.publish()
        return rewards.mean().item(), (ratios - 1)[counted].abs().mean().item()


async def score(*answer):
    try:
        return await al.options(call_timeout=5, retries=1).submit(reward, *answer)
    except (al.CallTimeoutError, al.ActorDiedError):  # it has hung or crashed twice
        return 0.0


async def roll_out(generators, channel, queue, samples, choose):
    while True:
        a, b, seed = choose.randrange(10), choose.randrange(10), choose.getrandbits(32)
        version = await channel.latest()  # whichever replica is free loads it first
        with suppress(al.ActorDiedError, al.ObjectLostError):
            rollout, *_ = await generators.sample(version, f"What is {a} + {b}?", samples, seed)
            answers = zip(rollout["texts"], rollout["ended"], strict=True)
            rewards = await asyncio.gather(*(score(*answer, a + b) for answer in answers))
            await queue.put((rollout, rewards), version=version.number)


async def train(trainer, steps, staleness, save_every):
    history = {}
    while True:
        try:
            if (step := (await al.call(trainer, lambda self: self.step))[0] + 1) > steps:
                return list(history.values())
            history[step], drift = torch.tensor(await trainer.learn(staleness)).mean(0).tolist()
            if step % save_every == 0 or step == steps:
                await trainer.save()
            print(f"step {step:3}  reward {history[step]:.2f}  off policy by {drift:.4f}")
        except al.ActorDiedError:
            print("A trainer rank has died, so both go back to the last checkpoint.")


async def main(model, folder, steps, samples, staleness, save_every, seed):
    async with al.start(), asyncio.TaskGroup() as tasks:
        channel, queue, choose = al.WeightChannel(), al.Queue(maxsize=2), random.Random(seed)
        options = al.options(
            gpus=1 / 5 if SHARES_A_GPU else min(torch.cuda.device_count(), 1),
            max_restarts=-1,
            preload=["torch.distributed.checkpoint", "transformers.models.llama.modeling_llama"],
            env={"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        )
        trainer, *replicas = await asyncio.gather(
            options.spawn_group(Trainer, 2, model, channel, queue, folder.resolve()),
            options.spawn_group(Generator, 1, model, channel),
            options.spawn_group(Generator, 2, model, channel),
        )
        pool = al.Pool(replicas, max_in_flight=1)
        loops = [roll_out(pool.any, channel, queue, samples, choose) for _ in replicas]
        loops = list(map(tasks.create_task, loops))
        rewards = await train(trainer, steps, staleness, save_every)
        for loop in loops:
            loop.cancel()
        print((await queue.stats()).dropped, "rollouts were dropped as stale.")
    if third := len(rewards) // 3:
        first, last = sum(rewards[:third]) / third, sum(rewards[-third:]) / third
        print(f"Mean reward: {first:.2f} in the first {third} steps, and {last:.2f} in the last.")


parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
parser.add_argument("--folder", type=Path, default=Path("build/async_rl"), help="for checkpoints")
parser.add_argument("--steps", type=int, default=24, help="with those of an earlier run")
parser.add_argument("--samples", type=int, default=8, help="answers to each question")
parser.add_argument("--staleness", type=int, default=1, help="versions that a rollout may lag")
parser.add_argument("--save-every", type=int, default=4, help="steps")
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()
if arguments.samples < 2 or arguments.save_every < 1 or arguments.staleness < 0:
    parser.error("The least is 2 for --samples, 1 for --save-every, and 0 for --staleness.")
asyncio.run(main(**vars(arguments)))
