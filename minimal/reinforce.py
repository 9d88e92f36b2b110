# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.10", "gymnasium>=1.3", "numpy>=2", "tensorboard>=2.20", "tyro>=1.0"]
# ///
"""REINFORCE, the plain policy gradient, for discrete actions: https://doi.org/10.1007/BF00992696

Play whole episodes. Make each action likelier in proportion to how much the return that followed it
beat the average. Take one step, throw the episodes away, and repeat. Read this file first.
The full reinforce.py learns the same weights, bit for bit, and takes continuous actions too.

    python minimal/reinforce.py --env-id Acrobot-v1 --run-dir runs/acrobot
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
    total_timesteps: float = 500_000  # stop after the batch that reaches this many env steps; 1e6 works
    seed: int = 1  # the same seed repeats a CPU run exactly
    run_dir: str | None = None  # folder for TensorBoard's charts; None makes a new one in runs/
    num_steps: int = 1000  # a batch is whole episodes, played until it has at least this many steps
    gamma: float = 0.99  # discount per step
    learning_rate: float = 2e-3  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0 over the budget
    max_grad_norm: float = 0.5  # longest gradient that Adam is given
    ent_coef: float = 0.0  # weight of the entropy bonus


# ---- Model ---------------------------------------------------------------------------------------
def make_mlp(inputs: int, outputs: int, head_gain: float) -> nn.Sequential:
    def linear(fan_in: int, fan_out: int, gain: float = 2**0.5) -> nn.Linear:
        layer = nn.Linear(fan_in, fan_out)
        nn.init.orthogonal_(layer.weight, gain)  # keeps the signal's scale through the layers
        nn.init.zeros_(layer.bias)
        return layer

    hidden = [linear(inputs, 64), nn.Tanh(), linear(64, 64), nn.Tanh()]  # enough for small tasks
    return nn.Sequential(*hidden, linear(64, outputs, head_gain))


class Agent(nn.Module):
    def __init__(self, obs_size: int, num_actions: int) -> None:
        super().__init__()
        self.num_actions = num_actions
        self.actor = make_mlp(obs_size, num_actions, 0.01)  # scores the actions, at first almost equally

    def draw_noise(self, *shape: int) -> Tensor:
        """Gumbel noise: the argmax of logits plus this is an exact sample from their softmax."""
        return -torch.empty(*shape, self.num_actions).exponential_().log()

    def act(self, obs: Tensor, noise: Tensor) -> Tensor:
        return (self.actor(obs) + noise).argmax(-1)

    def forward(self, obs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_p = self.actor(obs).log_softmax(-1)
        log_probs = log_p.gather(-1, actions[..., None]).squeeze(-1)  # of the actions that were taken
        entropies = -(log_p.exp() * log_p).sum(-1)
        return log_probs, entropies


# ---- Experience ----------------------------------------------------------------------------------
class RolloutBuffer(NamedTuple):
    obs: Tensor  # row i is transition i in every field
    actions: Tensor
    old_log_probs: Tensor  # stored only to measure how far the step moves the policy
    returns: np.ndarray


@torch.no_grad()
def collect_rollout(agent: Agent, envs: "Envs", args: Args) -> RolloutBuffer:
    seen, chosen = [], []
    returns: list[float] = []
    while len(returns) < args.num_steps:  # whole episodes, since a return is unknown until the end
        obs, ended, rewards = envs.reset(), False, []
        while not ended:
            seen.append(obs)
            chosen.append(agent.act(obs, agent.draw_noise(1)))
            obs, reward, ended = envs.step(chosen[-1])
            rewards.append(reward)
        returns += returns_to_go(rewards, args.gamma)
    obs, actions = torch.cat(seen), torch.cat(chosen)
    return RolloutBuffer(obs, actions, agent(obs, actions)[0], np.array(returns))


# ---- Learning ------------------------------------------------------------------------------------
def returns_to_go(rewards: list[float], gamma: float) -> list[float]:
    """G_t = r_t + γ G_t+1: an action gets credit only for what came after it."""
    returns = rewards.copy()  # with no critic to value the last state, even a time limit ends the sum
    for t in reversed(range(len(rewards) - 1)):
        returns[t] += gamma * returns[t + 1]
    return returns


def update(agent: Agent, optimizer: torch.optim.Adam, buffer: RolloutBuffer, args: Args) -> dict[str, float]:
    # The baseline cuts the noise. It is the batch's mean: an episode's own would hide how well it went.
    advantages = (buffer.returns - buffer.returns.mean()) / (buffer.returns.std() + 1e-8)
    log_probs, entropies = agent(buffer.obs, buffer.actions)
    # The gradient of this is minus the policy gradient. The textbook also weights step t by γᵗ, which
    # almost everyone leaves out, since it would all but ignore the later part of a long episode.
    policy_loss = -(log_probs * torch.tensor(advantages).float()).mean()
    loss = policy_loss - args.ent_coef * entropies.mean()  # minimized, so more entropy is rewarded

    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)  # tames freak batches
    optimizer.step()  # only once: after it, these episodes no longer come from the policy that we hold

    log_ratio = agent(buffer.obs, buffer.actions)[0] - buffer.old_log_probs
    return {
        "policy_loss": policy_loss.item(),
        "entropy": entropies.mean().item(),
        "old_approx_kl": -log_ratio.mean().item(),  # these three measure the step in PPO's terms
        "approx_kl": (log_ratio.expm1() - log_ratio).mean().item(),
        "clipfrac": (log_ratio.expm1().abs() > 0.2).float().mean().item(),
    }


# ---- Training ------------------------------------------------------------------------------------
def train(args: Args) -> Agent:
    if not 2 <= args.num_steps <= args.total_timesteps:
        sys.exit("error: need 2 <= --num-steps <= --total-timesteps")
    budget = int(args.total_timesteps)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # more only slow down networks this small
    envs = Envs(args)
    agent = Agent(envs.obs_size, envs.num_actions)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)

    run = Run(args)
    while envs.steps < budget:
        if args.anneal_lr:  # ever smaller steps let the policy settle
            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - envs.steps / budget)
        buffer = collect_rollout(agent, envs, args)
        diagnostics = update(agent, optimizer, buffer, args)
        envs.update_statistics()  # only now, because the normalizer is part of the policy
        run.record(envs, optimizer.param_groups[0]["lr"], diagnostics)
    run.charts.close()
    return agent


# ---- Environments --------------------------------------------------------------------------------
class Envs:
    def __init__(self, args: Args) -> None:
        try:
            env = gym.make(args.env_id)
        except (gym.error.Error, ImportError) as error:
            sys.exit(f"error: cannot make {args.env_id} ({error}); try the full reinforce.py")
        obs_space, space = env.observation_space, env.action_space
        plain_actions = isinstance(space, gym.spaces.Discrete) and space.start == 0 and space.dtype == int
        if not (plain_actions and isinstance(obs_space, gym.spaces.Box | gym.spaces.Discrete)):
            sys.exit(f"error: the spaces of {args.env_id} need the full reinforce.py")
        self.obs_size, self.num_actions = gym.spaces.flatdim(obs_space), gym.spaces.flatdim(space)
        if not (env.spec and env.spec.max_episode_steps):  # or one episode might never end
            env = gym.wrappers.TimeLimit(env, 10_000)
        self.env: gym.Env = gym.wrappers.FlattenObservation(env)
        self.env.reset(seed=int(np.random.SeedSequence([args.seed, 0]).generate_state(1)[0]) % 2**31)

        self.steps = 0
        self.mean, self.var, self.count = np.zeros(self.obs_size), np.ones(self.obs_size), 1e-4
        self.unlearnt: list[np.ndarray] = []  # observations that the mean and variance have yet to take in
        self.finished: list[tuple[int, float, float]] = []  # each episode's last step, return and length

    def reset(self) -> Tensor:
        self.score, self.length = 0.0, 0
        return self.observe(self.env.reset()[0])

    def step(self, actions: Tensor) -> tuple[Tensor, float, bool]:
        obs, reward, terminated, truncated, _ = self.env.step(actions.numpy()[0])
        self.steps, self.score, self.length = self.steps + 1, self.score + float(reward), self.length + 1
        if terminated or truncated:
            self.finished.append((self.steps, self.score, self.length))
        return self.observe(obs), float(reward), terminated or truncated

    def observe(self, obs: np.ndarray) -> Tensor:
        """A batch of one row, standardized and clipped: networks learn best from inputs of one scale."""
        self.unlearnt.append(obs)
        return torch.tensor((obs[None] - self.mean) / np.sqrt(self.var + 1e-8)).clip(-10, 10).float()

    def update_statistics(self) -> None:
        rows, self.unlearnt = np.array(self.unlearnt, float), []
        self.count += len(rows)
        share, shift = len(rows) / self.count, rows.mean(0) - self.mean
        self.mean = self.mean + share * shift
        self.var = (1 - share) * (self.var + share * shift * shift) + share * rows.var(0)


# ---- Runs ----------------------------------------------------------------------------------------
class Run:
    def __init__(self, args: Args) -> None:
        name = re.sub(r"\W", "-", f"{args.env_id}__minimal_reinforce__{args.seed}__{time.time_ns()}")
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
