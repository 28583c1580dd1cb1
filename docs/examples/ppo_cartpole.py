"""PPO on CartPole: rollout actors feed an aggregator, which feeds a learner.

The driver only passes refs around. Batches and weights go straight from actor to actor.
"""

import argparse
import asyncio
import sys
import time
from collections import Counter

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical

import actorlite as al

WORKERS, ENVS, STEPS = 2, 16, 128  # each rollout actor steps ENVS games STEPS times a round
GOAL, GAMMA, LAMBDA = 475, 0.99, 0.95


def network(outputs):
    layers = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


def agent():
    return nn.ModuleDict({"policy": network(2), "value": network(1)})


class Rollout:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.agent = agent().requires_grad_(False)
        games = [lambda: gym.make("CartPole-v1")] * ENVS
        self.envs = gym.vector.SyncVectorEnv(games, autoreset_mode="SameStep")
        self.obs = torch.from_numpy(self.envs.reset(seed=seed * ENVS)[0])
        self.scores, self.finished = torch.zeros(ENVS), []

    def collect(self, weights):
        self.agent.load_state_dict(weights)
        steps = []
        for _ in range(STEPS):
            policy = Categorical(logits=self.agent.policy(self.obs))
            action = policy.sample()
            obs, reward, fell, timed_out, info = self.envs.step(action.numpy())
            reached = torch.tensor(obs)  # a game that has ended is already reset in `obs`
            ended = torch.from_numpy(fell | timed_out)
            for game in ended.nonzero().flatten().tolist():
                reached[game] = torch.from_numpy(info["final_obs"][game])
            reward = torch.from_numpy(reward).float()
            future = self.agent.value(reached)[:, 0] * ~torch.from_numpy(fell)
            target = reward / 100 + GAMMA * future
            value = self.agent.value(self.obs)[:, 0]
            steps.append((self.obs, action, policy.log_prob(action), value, target, ended))
            self.scores += reward
            self.finished += self.scores[ended].tolist()
            self.obs, self.scores[ended] = torch.from_numpy(obs), 0
        return [torch.stack(column) for column in zip(*steps, strict=True)]

    def recent_returns(self):
        return self.finished[-100 // WORKERS :]


class Aggregator:
    def merge(self, *rollouts):
        columns = (torch.cat(parts, dim=1) for parts in zip(*rollouts, strict=True))
        obs, action, log_prob, value, target, ended = (c.to(al.context().device) for c in columns)
        advantage = target - value
        for t in reversed(range(STEPS - 1)):
            advantage[t] += GAMMA * LAMBDA * advantage[t + 1] * ~ended[t]
        outcome = value + advantage
        advantage = (advantage - advantage.mean()) / advantage.std()
        return [column.flatten(0, 1) for column in (obs, action, log_prob, advantage, outcome)]


class Learner:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.agent = agent().to(al.context().device)
        self.optimizer = torch.optim.Adam(self.agent.parameters(), lr=1e-3)

    def weights(self):
        return self.agent.state_dict()

    def train(self, batch):
        for _ in range(8):
            for rows in torch.randperm(len(batch[0])).chunk(8):
                obs, action, old_log_prob, advantage, outcome = (column[rows] for column in batch)
                log_prob = Categorical(logits=self.agent.policy(obs)).log_prob(action)
                ratio = (log_prob - old_log_prob).exp()
                gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
                error = (self.agent.value(obs)[:, 0] - outcome).square()
                self.optimizer.zero_grad()
                (error - gain).mean().backward()
                self.optimizer.step()
        return self.weights()


async def main(seed, rounds):
    started, mean = time.monotonic(), 0.0
    async with al.start():
        on_gpu = al.options(
            gpus=0.5 if any(host.gpus for host in (await al.cluster()).hosts) else 0
        )
        learner, aggregator, *rollouts = await asyncio.gather(
            on_gpu.spawn(Learner, seed),
            on_gpu.spawn(Aggregator),
            *(al.spawn(Rollout, seed * WORKERS + n) for n in range(WORKERS)),
        )
        weights = learner.weights()  # a Ref, at once; so is every other call's result
        for turn in range(1, rounds + 1):
            batch = aggregator.merge(*(rollout.collect(weights) for rollout in rollouts))
            weights = learner.train(batch)
            await al.wait([weights])  # moves no tensor
            returns = [r for rollout in rollouts for r in await rollout.recent_returns()]
            mean = sum(returns) / len(returns)
            print(f"{time.monotonic() - started:5.1f} s  round {turn:3}  mean return {mean:5.1f}")
            if mean >= GOAL:
                break
        await weights  # raises, if any call that led to it did

        print("\nTensor bytes received, by route:")
        roles = {"rollouts": rollouts, "aggregator": [aggregator], "learner": [learner]}
        for role, actors in roles.items():
            routes = sum([Counter((await al.stats(a)).received) for a in actors], Counter())
            print(f"  {role:11}", ", ".join(f"{route} {n:,}" for route, n in routes.items()))
    if mean < GOAL:
        sys.exit(f"Did not learn: the mean return is {mean:.1f}, and the goal is {GOAL}.")
    print(f"\nLearned: the mean return of the last {len(returns)} games is {mean:.1f}.")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--rounds", type=int, default=100, help="give up after this many")
asyncio.run(main(**vars(parser.parse_args())))
