# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.10", "gymnasium>=1.3", "numpy>=2", "tensorboard>=2.20", "tyro>=1.0"]
# ///
"""Proximal Policy Optimization (PPO) for discrete actions: https://arxiv.org/abs/1707.06347

Act for a while, and estimate how much better than expected each action turned out: its advantage.
Make the better ones likelier, with no credit for moving a probability far. Repeat.
docs/details.md explains each "Detail N". The full ppo.py learns the same weights, bit for bit.

    python minimal/ppo.py --env-id Acrobot-v1 --run-dir runs/acrobot
"""

import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter


# ---- Settings ------------------------------------------------------------------------------------
@dataclass(kw_only=True)
class Args:
    env_id: str = "CartPole-v1"  # a Gymnasium id
    total_timesteps: float = 500_000  # budget of env steps, rounded down to whole batches; 1e6 works
    seed: int = 1  # the same seed repeats a CPU run exactly
    run_dir: str | None = None  # folder for TensorBoard's charts; None makes a new one in runs/
    num_envs: int = 4  # envs stepped side by side
    num_steps: int = 128  # steps of each env per rollout; a batch is num-envs x num-steps
    gamma: float = 0.99  # discount per step
    gae_lambda: float = 0.95  # 0 trusts the critic, 1 trusts the observed rewards
    learning_rate: float = 2.5e-4  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0 over the budget
    max_grad_norm: float = 0.5  # longest gradient that Adam is given
    update_epochs: int = 4  # passes over each batch
    num_minibatches: int = 4  # gradient steps per pass
    clip_coef: float = 0.2  # epsilon: how far from 1 a probability ratio still earns credit
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss


# ---- Model ---------------------------------------------------------------------------------------
def make_mlp(inputs: int, outputs: int, head_gain: float) -> nn.Sequential:
    def linear(fan_in: int, fan_out: int, gain: float = 2**0.5) -> nn.Linear:
        layer = nn.Linear(fan_in, fan_out)
        nn.init.orthogonal_(layer.weight, gain)  # Detail 2: keeps the signal's scale through the layers
        nn.init.zeros_(layer.bias)
        return layer

    hidden = [linear(inputs, 64), nn.Tanh(), linear(64, 64), nn.Tanh()]  # Detail 13: enough for small tasks
    return nn.Sequential(*hidden, linear(64, outputs, head_gain))


class Agent(nn.Module):
    def __init__(self, obs_size: int, num_actions: int) -> None:
        super().__init__()
        self.num_actions = num_actions
        self.actor = make_mlp(obs_size, num_actions, 0.01)  # scores the actions, at first almost equally
        self.critic = make_mlp(obs_size, 1, 1.0)  # predicts the return

    def draw_noise(self, *shape: int) -> Tensor:
        """Gumbel noise: the argmax of logits plus this is an exact sample from their softmax."""
        return -torch.empty(*shape, self.num_actions).exponential_().log()

    def act(self, obs: Tensor, noise: Tensor) -> Tensor:
        return (self.actor(obs) + noise).argmax(-1)

    def forward(self, obs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        log_p = self.actor(obs).log_softmax(-1)
        log_probs = log_p.gather(-1, actions[..., None]).squeeze(-1)  # of the actions that were taken
        entropies = -(log_p.exp() * log_p).sum(-1)
        return log_probs, entropies, self.critic(obs).squeeze(-1)


# ---- Experience ----------------------------------------------------------------------------------
class RolloutBuffer(NamedTuple):
    obs: Tensor  # row i is transition i in every field
    actions: Tensor
    old_log_probs: Tensor  # stored, because the update overwrites the weights that gave them
    old_values: Tensor
    advantages: Tensor
    returns: Tensor  # the critic's targets


@torch.no_grad()
def collect_rollout(agent: Agent, envs: "Envs", args: Args) -> RolloutBuffer:
    steps = []  # Detail 1: N envs take T steps each, so a batch is varied and waits for no episode to end
    for noise in agent.draw_noise(args.num_steps, args.num_envs):
        obs, actions = envs.obs, agent.act(envs.obs, noise)
        steps.append((obs, actions, *envs.step(actions)))
    obs, actions, next_obs, rewards, terminated, truncated = map(torch.stack, zip(*steps, strict=True))

    log_probs, _, values = agent(obs, actions)  # [T, N], from the same weights that acted
    # Only a real ending has no future. At a time limit, the state reached keeps its value.
    next_values = agent.critic(next_obs).squeeze(-1) * (1 - terminated)
    advantages = compute_gae(rewards, values, next_values, terminated.logical_or(truncated), args)
    returns = advantages + values  # an advantage is a return minus the value, so add it back
    return RolloutBuffer(*(x.flatten(0, 1) for x in (obs, actions, log_probs, values, advantages, returns)))


# ---- Learning ------------------------------------------------------------------------------------
def compute_gae(rewards: Tensor, values: Tensor, next_values: Tensor, ended: Tensor, args: Args) -> Tensor:
    # Detail 5: A_t = δ_t + γλ A_t+1, where λ trades the critic's bias against the rewards' noise.
    advantages = rewards + args.gamma * next_values - values  # δ_t, the surprise of one step
    # Nothing leaks in from the next episode. Doubles round as the full script's NumPy does.
    decay = args.gamma * args.gae_lambda * (~ended).double()
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return advantages


def ppo_loss(agent: Agent, batch: RolloutBuffer, args: Args) -> tuple[Tensor, dict[str, float]]:
    log_probs, entropies, values = agent(batch.obs, batch.actions)
    # Detail 7: standardize in each minibatch, so that the step does not depend on the rewards' scale.
    advantages = (batch.advantages - batch.advantages.mean()) / (batch.advantages.std(correction=0) + 1e-8)

    # The ratio compares today's policy with the one that acted. It is 1 only on the first minibatch,
    # and has a gradient even there, since the stored log-probs are constants.
    log_ratio = log_probs - batch.old_log_probs
    ratio = log_ratio.exp()
    # Detail 8: take the more pessimistic term, so that pushing a ratio beyond 1 ± ε earns nothing.
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(ratio * advantages, clipped_ratio * advantages).mean()

    # Detail 9: the same pessimism keeps each value near its stored one.
    clipped_values = batch.old_values + (values - batch.old_values).clamp(-args.clip_coef, args.clip_coef)
    value_loss = 0.5 * torch.max((values - batch.returns) ** 2, (clipped_values - batch.returns) ** 2).mean()

    # Detail 10: one loss for one optimizer. It is minimized, so subtracting entropy rewards exploring.
    loss = policy_loss - args.ent_coef * entropies.mean() + args.vf_coef * value_loss
    return loss, {  # Detail 12: diagnostics show how far the policy has moved
        "policy_loss": policy_loss.item(),
        "value_loss": value_loss.item(),
        "entropy": entropies.mean().item(),
        "old_approx_kl": -log_ratio.mean().item(),
        "approx_kl": (log_ratio.expm1() - log_ratio).mean().item(),  # ratio - 1 - ln ratio: never negative
        "clipfrac": (ratio != clipped_ratio).float().mean().item(),
    }


def update(agent: Agent, optimizer: torch.optim.Adam, buffer: RolloutBuffer, args: Args) -> dict[str, float]:
    history = []
    for _ in range(args.update_epochs):  # Detail 6: shuffle and split, so that a pass uses each row once
        for rows in torch.randperm(len(buffer.obs)).tensor_split(args.num_minibatches):
            loss, diagnostics = ppo_loss(agent, RolloutBuffer(*(x[rows] for x in buffer)), args)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)  # Detail 11: tames freak batches
            optimizer.step()
            history.append(diagnostics)

    means = {name: sum(entry[name] for entry in history) / len(history) for name in history[0]}
    if buffer.returns.var() > 0:  # 1 for a perfect critic, 0 for one no better than a constant
        means["explained_variance"] = 1 - (buffer.advantages.var() / buffer.returns.var()).item()
    return means


# ---- Training ------------------------------------------------------------------------------------
def train(args: Args) -> Agent:
    batch_size = args.num_envs * args.num_steps
    if not 2 * args.num_minibatches <= batch_size <= args.total_timesteps:
        sys.exit("error: need 2 x --num-minibatches <= --num-envs x --num-steps <= --total-timesteps")
    budget = args.total_timesteps // batch_size * batch_size
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # more only slow down networks this small
    envs = Envs(args)
    agent = Agent(envs.obs_size, envs.num_actions)
    # Detail 3: an epsilon 1000 times torch's damps the steps where gradients are tiny.
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)

    run = Run(args)
    while envs.steps < budget:
        if args.anneal_lr:  # Detail 4: ever smaller steps let the policy settle
            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - envs.steps / budget)
        buffer = collect_rollout(agent, envs, args)
        diagnostics = update(agent, optimizer, buffer, args)
        run.record(envs, optimizer.param_groups[0]["lr"], diagnostics)
    run.charts.close()
    return agent


# ---- Environments --------------------------------------------------------------------------------
class Envs:
    def __init__(self, args: Args) -> None:
        try:
            envs = [gym.make(args.env_id) for _ in range(args.num_envs)]
        except (gym.error.Error, ImportError) as error:
            sys.exit(f"error: cannot make {args.env_id} ({error}); try the full ppo.py")
        obs_space, space = envs[0].observation_space, envs[0].action_space
        plain_actions = isinstance(space, gym.spaces.Discrete) and space.start == 0 and space.dtype == int
        if not (plain_actions and isinstance(obs_space, gym.spaces.Box | gym.spaces.Discrete)):
            sys.exit(f"error: the spaces of {args.env_id} need the full ppo.py or ppo_continuous.py")
        self.obs_size, self.num_actions = gym.spaces.flatdim(obs_space), gym.spaces.flatdim(space)
        self.envs: list[gym.Env] = [gym.wrappers.FlattenObservation(env) for env in envs]

        # Hashed, since seed + i would give runs 1 and 2 most of their envs in common.
        seeds = np.random.SeedSequence([args.seed, 0]).generate_state(args.num_envs) % 2**31
        obs = np.array([env.reset(seed=int(seed))[0] for env, seed in zip(self.envs, seeds, strict=True)])
        self.obs = torch.tensor(obs).float()
        self.steps, self.scores, self.lengths = 0, np.zeros(args.num_envs), np.zeros(args.num_envs)
        self.finished: list[tuple[int, float, float]] = []  # each episode's last step, return and length

    def step(self, actions: Tensor) -> list[Tensor]:
        """Returns next_obs, rewards, terminated (the task ended) and truncated (time ran out)."""
        outcomes = [env.step(action)[:4] for env, action in zip(self.envs, actions.numpy(), strict=True)]
        next_obs, rewards, terminated, truncated = map(np.array, zip(*outcomes, strict=True))
        self.scores += rewards
        self.lengths += 1
        obs = next_obs.copy()  # next_obs is where each action led; obs is where the next one starts
        for i in np.flatnonzero(terminated | truncated).tolist():
            obs[i] = self.envs[i].reset()[0]
            self.finished.append((self.steps + i + 1, self.scores[i], self.lengths[i]))
            self.scores[i] = self.lengths[i] = 0
        self.steps += len(actions)
        self.obs = torch.tensor(obs).float()
        return [torch.tensor(x).float() for x in (next_obs, rewards, terminated, truncated)]


# ---- Runs ----------------------------------------------------------------------------------------
class Run:
    def __init__(self, args: Args) -> None:
        name = re.sub(r"\W", "-", f"{args.env_id}__minimal_ppo__{args.seed}__{time.time_ns()}")
        folder = Path(args.run_dir or f"runs/{name}")
        if any(folder.glob("*")):
            sys.exit(f"error: {folder} is not empty: choose another --run-dir")
        self.charts, self.start_time = SummaryWriter(folder, flush_secs=5), time.perf_counter()
        self.returns: list[float] = []

    def record(self, envs: Envs, learning_rate: float, diagnostics: dict[str, float]) -> None:
        if not np.isfinite(sum(diagnostics.values())):
            sys.exit(f"error: the loss is NaN or infinite at step {envs.steps}")
        for step, score, length in envs.finished[len(self.returns) :]:
            self.charts.add_scalar("charts/episodic_return", score, step)
            self.charts.add_scalar("charts/episodic_length", length, step)
            self.returns.append(score)
        self.charts.add_scalar("charts/learning_rate", learning_rate, envs.steps)
        self.charts.add_scalar("charts/SPS", envs.steps / (time.perf_counter() - self.start_time), envs.steps)
        for name, value in diagnostics.items():
            self.charts.add_scalar(f"losses/{name}", value, envs.steps)
        recent = f"{np.mean(self.returns[-100:]):.1f}" if self.returns else "-"  # the last 100 episodes
        print(f"step {envs.steps}  return {recent}  approx-KL {diagnostics['approx_kl']:.2g}", flush=True)


if __name__ == "__main__":
    train(tyro.cli(Args, description=__doc__))
