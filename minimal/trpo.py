# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.10", "gymnasium[mujoco]>=1.3", "numpy>=2", "tensorboard>=2.20", "tyro>=1.0"]
# ///
"""Trust Region Policy Optimization (TRPO) for continuous actions: https://arxiv.org/abs/1502.05477

Act for a while, and estimate how much better than expected each action turned out: its advantage.
Take the one step that makes the better ones likeliest, within a bound on the KL divergence. Repeat.
The full trpo.py learns the same weights, bit for bit, and takes discrete actions too.

    python minimal/trpo.py --env-id Hopper-v5 --max-kl 0.02
"""

import math
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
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
    env_id: str = "HalfCheetah-v5"  # a Gymnasium id
    total_timesteps: float = 1_000_000  # budget of env steps, rounded down to whole batches; 1e6 works
    seed: int = 1  # the same seed repeats a CPU run exactly
    run_dir: str | None = None  # folder for TensorBoard's charts; None makes a new one in runs/
    num_envs: int = 8  # envs stepped side by side
    num_steps: int = 256  # steps of each env per rollout; a batch is num-envs x num-steps
    gamma: float = 0.99  # discount per step
    gae_lambda: float = 0.95  # 0 trusts the critic, 1 trusts the observed rewards
    ent_coef: float = 0.0  # weight of the entropy bonus
    max_kl: float = 0.01  # the most that one update may move the policy, as a mean KL
    cg_iters: int = 10  # iterations of conjugate gradient
    cg_damping: float = 0.1  # added to the Fisher matrix's diagonal, to keep the solve stable
    learning_rate: float = 1e-3  # Adam's step size; this and the rest are for the critic alone
    max_grad_norm: float = 0.5  # longest gradient that Adam is given
    update_epochs: int = 5  # passes over each batch
    num_minibatches: int = 16  # gradient steps per pass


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
    def __init__(self, obs_size: int, action_size: int) -> None:
        super().__init__()
        self.actor = make_mlp(obs_size, action_size, 0.01)  # gives the mean action, at first almost 0
        self.critic = make_mlp(obs_size, 1, 1.0)  # predicts the return
        # The spread is learnt, the same in every state, and as a log so that it stays positive.
        self.log_std = nn.Parameter(torch.zeros(action_size))

    def draw_noise(self, *shape: int) -> Tensor:
        """Gaussian noise with the policy's spread: a mean plus this is a sample from the policy."""
        return torch.randn(*shape, len(self.log_std)) * self.log_std.exp()

    def act(self, obs: Tensor, noise: Tensor) -> Tensor:
        return self.actor(obs) + noise  # not squashed, so the log-prob needs no correction

    def forward(self, obs: Tensor) -> Tensor:
        """The policy in each state: a row of means, then log stds."""
        means = self.actor(obs)
        return torch.cat([means, self.log_std.expand_as(means)], -1)

    def policy_parameters(self) -> list[nn.Parameter]:
        return [*self.actor.parameters(), self.log_std]


def log_prob(policies: Tensor, actions: Tensor) -> Tensor:
    means, log_stds = policies.chunk(2, -1)
    z = (actions - means) / log_stds.exp()
    return (-0.5 * z.square() - log_stds - 0.5 * np.log(2 * np.pi)).sum(-1)  # independent dimensions add


def entropy(policies: Tensor) -> Tensor:
    return (policies.chunk(2, -1)[1] + 0.5 * np.log(2 * np.pi * np.e)).sum(-1)


def kl(old: Tensor, new: Tensor) -> Tensor:
    (old_means, old_log_stds), (means, log_stds) = old.chunk(2, -1), new.chunk(2, -1)
    z, log_shrink = (old_means - means) / log_stds.exp(), old_log_stds - log_stds
    return (0.5 * (z.square() + (2 * log_shrink).expm1()) - log_shrink).sum(-1)


# ---- Experience ----------------------------------------------------------------------------------
class RolloutBuffer(NamedTuple):
    obs: Tensor  # row i is transition i in every field
    actions: Tensor
    old_log_probs: Tensor  # stored, because the update overwrites the weights that gave them
    old_policies: Tensor  # the whole distributions, for the exact KL
    old_values: Tensor
    advantages: Tensor
    returns: Tensor  # the critic's targets


@torch.no_grad()
def collect_rollout(agent: Agent, envs: "Envs", args: Args) -> RolloutBuffer:
    steps = []  # N envs take T steps each, so a batch is varied and waits for no episode to end
    for noise in agent.draw_noise(args.num_steps, args.num_envs):
        obs, actions = envs.obs, agent.act(envs.obs, noise)
        steps.append((obs, actions, *envs.step(actions)))  # already normalized: see Envs, below
    obs, actions, next_obs, rewards, terminated, truncated = map(torch.stack, zip(*steps, strict=True))

    policies, values = agent(obs), agent.critic(obs).squeeze(-1)  # [T, N], from the same weights that acted
    # Only a real ending has no future. At a time limit, the state reached keeps its value.
    next_values = agent.critic(next_obs).squeeze(-1) * (1 - terminated)
    advantages = compute_gae(rewards, values, next_values, terminated.logical_or(truncated), args)
    returns = advantages + values  # an advantage is a return minus the value, so add it back
    # Standardize over the whole batch, so that actions worse than its average are pushed down.
    advantages = (advantages - advantages.numpy().mean()) / (advantages.numpy().std() + 1e-8)
    fields = (obs, actions, log_prob(policies, actions), policies, values, advantages, returns)
    return RolloutBuffer(*(x.flatten(0, 1) for x in fields))


# ---- Learning ------------------------------------------------------------------------------------
def compute_gae(rewards: Tensor, values: Tensor, next_values: Tensor, ended: Tensor, args: Args) -> Tensor:
    # A_t = δ_t + γλ A_t+1, where λ trades the critic's bias against the rewards' noise.
    advantages = rewards + args.gamma * next_values - values  # δ_t, the surprise of one step
    # Nothing leaks in from the next episode. Doubles round as the full script's NumPy does.
    decay = args.gamma * args.gae_lambda * (~ended).double()
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return advantages


def surrogate_and_kl(agent: Agent, batch: RolloutBuffer, args: Args) -> tuple[Tensor, Tensor]:
    """What a step should raise, L = mean(ratio * A), and what it must keep small, mean KL(old || new)."""
    policies = agent(batch.obs)
    # The ratio lets the old policy's samples judge a new one. Before the step it is 1, yet has a gradient.
    ratio = (log_prob(policies, batch.actions) - batch.old_log_probs).exp()
    surrogate = (ratio * batch.advantages + args.ent_coef * entropy(policies)).mean()
    return surrogate, kl(batch.old_policies, policies).mean()


def flat_gradient(output: Tensor, agent: Agent, create_graph: bool = False) -> Tensor:
    parameters = agent.policy_parameters()
    parts = torch.autograd.grad(output, parameters, retain_graph=True, create_graph=create_graph)
    return torch.cat([part.flatten() for part in parts])


def conjugate_gradient(product: Callable[[Tensor], Tensor], target: Tensor, iterations: int) -> Tensor:
    """Approximately solve A x = target, given only v -> A v."""
    x, residual, direction = torch.zeros_like(target), target, target
    for _ in range(iterations):
        error, bent = residual @ residual, product(direction)
        curvature = direction @ bent
        if error < 1e-10 or not curvature > 0:  # solved, or so flat that dividing would give NaN
            break
        x = x + error / curvature * direction
        residual = residual - error / curvature * bent
        direction = residual + (residual @ residual) / error * direction
    return x


def propose_step(agent: Agent, batch: RolloutBuffer, args: Args) -> Tensor:
    """The natural gradient s = F⁻¹g, scaled so that the predicted KL, ½ sᵀFs, equals max_kl. F is damped."""
    gradient = flat_gradient(surrogate_and_kl(agent, batch, args)[0], agent)
    # The policy has not moved yet, so this KL and its gradient are both zero. Its second derivative,
    # the Fisher matrix F, is not, and says how fast the KL will grow. Every fifth row is sample enough.
    stride = next(n for n in count(5) if math.gcd(n, args.num_envs) == 1)  # so that no env is skipped
    zero_kl = kl(batch.old_policies[::stride], agent(batch.obs[::stride])).mean()
    kl_gradient = flat_gradient(zero_kl, agent, create_graph=True)

    def fisher_product(v: Tensor) -> Tensor:  # F is too large to build, but F v is one more backward pass
        return flat_gradient(kl_gradient @ v, agent) + args.cg_damping * v

    direction = conjugate_gradient(fisher_product, gradient, args.cg_iters)
    curvature = direction @ fisher_product(direction)
    return direction * (2 * args.max_kl / curvature).sqrt() if curvature > 0 else torch.zeros_like(direction)


@torch.no_grad()
def line_search(agent: Agent, batch: RolloutBuffer, full_step: Tensor, args: Args) -> int:
    """Take the longest acceptable fraction of the step, or none. Returns how many were rejected."""
    parameters = agent.policy_parameters()
    start = nn.utils.parameters_to_vector(parameters)

    def move_to(weights: Tensor) -> None:
        for parameter, part in zip(parameters, weights.split([p.numel() for p in parameters]), strict=True):
            parameter.copy_(part.view_as(parameter))

    before, _ = surrogate_and_kl(agent, batch, args)
    for backtracks in range(10):
        move_to(start + 0.8**backtracks * full_step)
        # The prediction was a quadratic fitted to a sample. Only measuring makes the bound a promise.
        surrogate, mean_kl = surrogate_and_kl(agent, batch, args)
        if mean_kl.item() <= args.max_kl and before < surrogate < torch.inf:  # a NaN fails both
            return backtracks
    move_to(start)
    return 10


def fit_critic(agent: Agent, optimizer: torch.optim.Adam, batch: RolloutBuffer, args: Args) -> float:
    losses = []
    for _ in range(args.update_epochs):
        for rows in torch.randperm(len(batch.obs)).tensor_split(args.num_minibatches):
            loss = 0.5 * (agent.critic(batch.obs[rows]).squeeze(-1) - batch.returns[rows]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.critic.parameters(), args.max_grad_norm)
            optimizer.step()
            losses.append(loss.item())
    return sum(losses) / len(losses)


def update(agent: Agent, optimizer: torch.optim.Adam, buffer: RolloutBuffer, args: Args) -> dict[str, float]:
    backtracks = line_search(agent, buffer, propose_step(agent, buffer, args), args)
    value_loss = fit_critic(agent, optimizer, buffer, args)

    surrogate, mean_kl = surrogate_and_kl(agent, buffer, args)
    policies = agent(buffer.obs)
    log_ratio = log_prob(policies, buffer.actions) - buffer.old_log_probs
    diagnostics = {
        "policy_loss": -surrogate.item(),
        "value_loss": value_loss,
        "entropy": entropy(policies).mean().item(),
        "kl": mean_kl.item(),
        "backtracks": backtracks,
        "old_approx_kl": -log_ratio.mean().item(),  # these three measure the step in PPO's terms
        "approx_kl": (log_ratio.expm1() - log_ratio).mean().item(),
        "clipfrac": (log_ratio.expm1().abs() > 0.2).float().mean().item(),
    }
    if buffer.returns.var() > 0:  # 1 for a perfect critic, 0 for one no better than a constant
        unexplained = (buffer.returns - buffer.old_values).var() / buffer.returns.var()
        diagnostics["explained_variance"] = 1 - unexplained.item()
    return diagnostics


# ---- Training ------------------------------------------------------------------------------------
def train(args: Args) -> Agent:
    batch_size = args.num_envs * args.num_steps
    if not 2 * args.num_minibatches <= batch_size <= args.total_timesteps:
        sys.exit("error: need 2 x --num-minibatches <= --num-envs x --num-steps <= --total-timesteps")
    budget = args.total_timesteps // batch_size * batch_size
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # more only slow down networks this small
    envs = Envs(args)
    agent = Agent(envs.obs_size, envs.action_size)
    # Adam is for the critic alone. The policy has no learning rate: max_kl sets the length of its steps.
    optimizer = torch.optim.Adam(agent.critic.parameters(), args.learning_rate, eps=1e-5, fused=True)

    run = Run(args)
    while envs.steps < budget:
        buffer = collect_rollout(agent, envs, args)
        diagnostics = update(agent, optimizer, buffer, args)
        run.record(envs, args.learning_rate, diagnostics)
    run.charts.close()
    return agent


# ---- Environments --------------------------------------------------------------------------------
class RunningMoments:
    """The mean and variance of every row seen so far."""

    def __init__(self, *shape: int) -> None:
        self.mean, self.var, self.count = np.zeros(shape), np.ones(shape), 1e-4

    def update(self, rows: np.ndarray) -> None:
        self.count += len(rows)
        share, shift = len(rows) / self.count, rows.mean(0) - self.mean
        self.mean = self.mean + share * shift
        self.var = (1 - share) * (self.var + share * shift * shift) + share * rows.var(0)


class Envs:
    def __init__(self, args: Args) -> None:
        try:
            envs = [gym.make(args.env_id) for _ in range(args.num_envs)]
        except (gym.error.Error, ImportError) as error:
            sys.exit(f"error: cannot make {args.env_id} ({error}); try the full trpo.py")
        obs_space, space = envs[0].observation_space, envs[0].action_space
        if not (isinstance(space, gym.spaces.Box) and isinstance(obs_space, gym.spaces.Box)):
            sys.exit(f"error: the spaces of {args.env_id} need the full trpo.py")
        if space.dtype not in ("float32", "float64") or np.abs([space.low, space.high]).max() >= 1e30:
            sys.exit("error: integer or unbounded actions need the full trpo.py")
        self.obs_size, self.action_size = gym.spaces.flatdim(obs_space), gym.spaces.flatdim(space)
        self.low, self.high, self.gamma = space.low, space.high, args.gamma
        self.obs_moments, self.return_moments = RunningMoments(self.obs_size), RunningMoments()
        self.envs: list[gym.Env] = [gym.wrappers.FlattenObservation(env) for env in envs]

        # Hashed, since seed + i would give runs 1 and 2 most of their envs in common.
        seeds = np.random.SeedSequence([args.seed, 0]).generate_state(args.num_envs) % 2**31
        obs = np.array([env.reset(seed=int(seed))[0] for env, seed in zip(self.envs, seeds, strict=True)])
        self.obs_moments.update(obs.astype(float))
        self.obs, self.steps = torch.tensor(self.normalize(obs)).float(), 0
        self.scores, self.lengths, self.discounted = np.zeros((3, args.num_envs))
        self.finished: list[tuple[int, float, float]] = []  # each episode's last step, return and length

    def step(self, actions: Tensor) -> list[Tensor]:
        """Returns next_obs, rewards, terminated (the task ended) and truncated (time ran out)."""
        # [-1, 1] maps onto the bounds, or samples near 0 would never find a range like [100, 200].
        centre, radius = (self.high + self.low) / 2, (self.high - self.low) / 2
        mapped = centre + radius * actions.numpy().reshape(-1, *centre.shape)
        # Only the env's copy is clipped, since the stored log-prob is the unclipped sample's.
        clipped = mapped.clip(self.low, self.high)
        outcomes = [env.step(action)[:4] for env, action in zip(self.envs, clipped, strict=True)]
        next_obs, rewards, terminated, truncated = map(np.array, zip(*outcomes, strict=True))
        self.scores += rewards
        self.lengths += 1
        rewards = self.scale(rewards)
        obs = next_obs.copy()  # next_obs is where each action led; obs is where the next one starts
        for i in np.flatnonzero(terminated | truncated).tolist():
            obs[i] = self.envs[i].reset()[0]
            self.finished.append((self.steps + i + 1, self.scores[i], self.lengths[i]))
            self.scores[i] = self.lengths[i] = self.discounted[i] = 0
        self.steps += len(actions)
        self.obs_moments.update(obs.astype(float))
        self.obs = torch.tensor(self.normalize(obs)).float()
        return [torch.tensor(x).float() for x in (self.normalize(next_obs), rewards, terminated, truncated)]

    def normalize(self, obs: np.ndarray) -> np.ndarray:
        # Standardize, since networks learn best from inputs of one scale.
        standardized = (obs - self.obs_moments.mean) / np.sqrt(self.obs_moments.var + 1e-8)
        return standardized.clip(-10, 10)  # so that an outlier cannot swamp the network

    def scale(self, rewards: np.ndarray) -> np.ndarray:
        # Divide by the spread of the discounted return, so that values stay near 1. The
        # mean stays in: shifting every reward would change whether a long episode is worth having.
        self.discounted = self.gamma * self.discounted + rewards
        self.return_moments.update(self.discounted)
        scaled = rewards / np.sqrt(self.return_moments.var + 1e-8)
        return scaled.clip(-10, 10)  # so that one freak reward cannot swamp a batch


# ---- Runs ----------------------------------------------------------------------------------------
class Run:
    def __init__(self, args: Args) -> None:
        name = re.sub(r"\W", "-", f"{args.env_id}__minimal_trpo__{args.seed}__{time.time_ns()}")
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
