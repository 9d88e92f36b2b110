# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.10", "gymnasium[mujoco]>=1.3", "numpy>=2", "tensorboard>=2.20", "tyro>=1.0"]
# ///
"""Proximal Policy Optimization (PPO) for continuous actions: https://arxiv.org/abs/1707.06347

Act for a while, and store how likely each action was. Estimate how much better than expected each
one turned out: its advantage. Then make the better ones likelier, over several epochs, with no
credit for moving a probability far from the stored one. Repeat.

Read down to `train`. "Detail N" marks a choice from the authors' code, openai/baselines; those on
what goes into and out of an env follow it, under Environments.

    python ppo_continuous.py
    python ppo_continuous.py --env-id Pendulum-v1 --total-timesteps 3e5 --run-dir runs/pendulum
"""

import io
import json
import linecache
import math
import os
import random
import re
import signal
import sys
import time
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from importlib import import_module, metadata, util
from itertools import chain, pairwise
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium import spaces
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec


# ---- Settings ------------------------------------------------------------------------------------
@dataclass(kw_only=True)
class Args:
    # The task
    env_id: str = "HalfCheetah-v5"  # a Gymnasium id, or module:Name-v0 or module:callable for your own env
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # as in: g 9.8 hard true goal "[1, 2]"
    total_timesteps: float = 1_000_000  # budget of env steps, rounded down to whole batches; 1e6 works
    seed: int = 1  # the same seed repeats a CPU run exactly

    # Collecting
    num_envs: int = 1  # envs stepped side by side
    num_steps: int = 2048  # steps of each env per rollout; a batch is num-envs x num-steps
    norm_obs: bool = True  # standardize and clip observations
    norm_reward: bool = True  # scale and clip rewards
    rescale_actions: bool = True  # map [-1, 1] onto the env's bounds, instead of only clipping

    # Learning
    hidden_sizes: tuple[int, ...] = (64, 64)  # widths of the hidden layers
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"  # follows each hidden layer
    ortho_init: bool = True  # start from orthogonal weights
    init_log_std: float = 0.0  # log of the first policy's standard deviation
    learning_rate: float = 3e-4  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0 over the budget
    adam_eps: float = 1e-5  # added to Adam's denominator
    gamma: float = 0.99  # discount per step
    gae_lambda: float = 0.95  # 0 trusts the critic, 1 trusts the observed rewards
    bootstrap_timeouts: bool = True  # at a time limit, count the value of the state reached
    recompute_advantages: bool = False  # before each epoch, which also re-centres the value clip
    update_epochs: int = 10  # passes over each batch
    num_minibatches: int = 32  # gradient steps per pass
    norm_adv: bool = True  # standardize advantages in each minibatch
    clip_coef: float = 0.2  # epsilon: how far from 1 a probability ratio still earns credit
    anneal_clip: bool = False  # lower clip-coef linearly to 0 over the budget
    clip_vloss: bool = True  # clip the value loss too
    vf_clip_coef: float | None = None  # range of the value clip; None follows clip-coef
    ent_coef: float = 0.0  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # longest gradient that Adam is given
    target_kl: float | None = None  # end an update once a minibatch's approx-KL exceeds this

    # The run
    exp_name: str = "ppo_continuous"  # a label, used in the default folder name
    run_dir: str | None = None  # folder to write; None is runs/{env}__{exp}__{seed}__{time}
    checkpoint_every: float = 60.0  # seconds between checkpoints
    eval_episodes: int = 10  # episodes in an evaluation; 0 skips the one after training
    deterministic: bool = False  # evaluate the likeliest action instead of a sample
    quiet: bool = False  # print only notes and errors
    device: str = "cpu"  # a torch device; --cuda and --no-cuda are short for cuda and cpu
    num_threads: int = 1  # torch's CPU threads; more only slow down networks this small
    torch_deterministic: bool = True  # ask cuDNN for repeatable results

    # These need the onefile-rl package. Leave them unset, and this file runs alone.
    config: str | None = None  # settings from TOML, a run's config.json or a preset; flags override them
    resume: str | None = None  # continue the run in this folder
    init_from: str | None = None  # start a new run from this folder's weights, normalizers and settings
    eval: str | None = None  # only evaluate the run in this folder
    eval_every: float = 0  # also evaluate every this many steps, and keep the best policy in best/
    stop_at_return: float | None = None  # stop once such an evaluation's mean return reaches this
    wrappers: tuple[str, ...] = ()  # applied in order, as in: "gymnasium.wrappers:FrameStackObservation(4)"
    log_info: tuple[str, ...] = ()  # chart these values from each episode's last info, as info/KEY
    async_envs: bool = False  # step each env in its own process, which pays only for slow envs
    compile: bool = False  # compile the networks and their gradient: a slow start, then faster
    capture_video: bool = False  # film the first episode of the evaluation
    track: bool = False  # mirror the logs to Weights & Biases
    wandb_project_name: str = "onefile-rl"  # the project for --track
    wandb_entity: str | None = None  # the team or user for --track
    wandb_group: str | None = None  # the group for --track

    # Skip this on a first reading. It notes which settings you gave, since a saved run fills in the rest.
    __slots__ = ("__dict__", "given")

    def __new__(cls, **settings: Any) -> Self:
        object.__setattr__(args := super().__new__(cls), "given", frozenset(settings))
        return args

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):  # so not its first value, from __init__
            object.__setattr__(self, "given", attrgetter("given")(self) | {name})
        object.__setattr__(self, name, value)


# ---- Model ---------------------------------------------------------------------------------------
def make_mlp(inputs: int, outputs: int, head_gain: float, args: Args) -> nn.Sequential:
    def linear(fan_in: int, fan_out: int, gain: float = 2**0.5) -> nn.Linear:
        layer = nn.Linear(fan_in, fan_out)
        if args.ortho_init:  # Detail 2: orthogonal weights keep the signal's scale through the layers
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)
        return layer

    sizes = [inputs, *args.hidden_sizes]  # Detail 13: two tanh layers of 64 suit small tasks
    activation = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}[args.activation]
    hidden = [[linear(fan_in, fan_out), activation()] for fan_in, fan_out in pairwise(sizes)]
    return nn.Sequential(*chain(*hidden), linear(sizes[-1], outputs, head_gain))


class Agent(nn.Module):
    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        # Detail 26: the networks share nothing, so neither task has to give way to the other.
        self.actor = make_mlp(obs_size, action_size, 0.01, args)  # gives the mean action, at first near 0
        self.critic = make_mlp(obs_size, 1, 1.0, args)  # predicts the return
        # Detail 24: the spread is learnt, the same in every state, and as a log so that it stays positive.
        self.log_std = nn.Parameter(torch.full((action_size,), float(args.init_log_std)))

    def draw_noise(self, *shape: int) -> Tensor:
        """A mean plus this noise is Normal(mean, std).sample(), but faster in bulk."""
        return torch.randn(*shape, len(self.log_std)) * self.log_std.exp().cpu()

    def act(self, obs: Tensor, noise: Tensor) -> Tensor:
        """Sample actions, [B, dimensions]. Zero noise gives the likeliest ones."""
        return self.actor(obs) + noise  # Detail 23: a plain Gaussian, whose log-prob needs no correction

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(obs).flatten()

    def forward(self, obs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The actions' log-probs, the policy's entropies and the values, each [B]."""
        # Detail 25: the dimensions are independent, so their log-probs and entropies add.
        # This is Normal(mean, std).log_prob(actions).sum(1), written out.
        z = (actions - self.actor(obs)) / self.log_std.exp()
        log_normalizer = (self.log_std + 0.5 * math.log(2 * math.pi)).sum()
        entropy = log_normalizer + 0.5 * len(self.log_std)
        return -0.5 * z.square().sum(1) - log_normalizer, entropy.expand(len(obs)), self.value(obs)


# ---- Experience ----------------------------------------------------------------------------------
class RolloutBuffer:
    """T steps of N envs. Index [t, n] is the same transition in every array."""

    def __init__(self, num_steps: int, num_envs: int, obs_size: int, action_size: int) -> None:
        shape = (num_steps, num_envs)
        self.obs = np.zeros((*shape, obs_size), np.float32)
        self.actions = np.zeros((*shape, action_size), np.float32)  # as sampled, before any clipping
        self.log_probs = np.zeros(shape, np.float32)  # stored, since the update overwrites what gave them
        self.next_obs = np.zeros_like(self.obs)  # where the action led, even if the env then reset
        self.rewards = np.zeros(shape, np.float32)
        self.terminated = np.zeros(shape, bool)  # the task ended
        self.truncated = np.zeros(shape, bool)  # time ran out


def as_rows(array: np.ndarray | Tensor, device: str) -> Tensor:
    return torch.as_tensor(array, device=device).flatten(0, 1)  # [T, N, ...] becomes [T * N, ...]


def collect_rollout(agent: Agent, envs: "Envs", buffer: RolloutBuffer, device: str) -> None:
    # Detail 1: N envs take T steps each, so a batch is varied and waits for no episode to end.
    for t, noise in enumerate(agent.draw_noise(*buffer.rewards.shape).detach().to(device)):
        with torch.inference_mode():
            actions = agent.act(torch.from_numpy(envs.obs).to(device), noise).cpu().numpy()
        buffer.obs[t], buffer.actions[t] = envs.obs, actions
        buffer.next_obs[t], buffer.rewards[t], buffer.terminated[t], buffer.truncated[t] = envs.step(actions)

    with torch.no_grad():  # these are still the weights that acted, so one pass serves for every step
        log_probs = agent(as_rows(buffer.obs, device), as_rows(buffer.actions, device))[0]
    buffer.log_probs[:] = log_probs.view(buffer.rewards.shape).cpu().numpy()


# ---- Learning ------------------------------------------------------------------------------------
class Batch(NamedTuple):
    obs: Tensor  # one row per transition
    actions: Tensor
    old_log_probs: Tensor
    old_values: Tensor
    advantages: Tensor
    returns: Tensor  # the critic's targets


def compute_gae(buffer: RolloutBuffer, values: np.ndarray, next_values: np.ndarray, args: Args) -> np.ndarray:
    # Detail 5: A_t = δ_t + γλ A_t+1, where λ trades the critic's bias against the rewards' noise.
    ended = buffer.terminated | buffer.truncated
    # Unlike baselines: a time limit stops the episode, but the state reached still has a future.
    no_future = buffer.terminated if args.bootstrap_timeouts else ended
    advantages = buffer.rewards + args.gamma * np.where(no_future, 0, next_values) - values  # δ_t so far
    decay = args.gamma * args.gae_lambda * ~ended  # nothing leaks in from the next episode
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return advantages


@torch.no_grad()
def make_batch(agent: Agent, buffer: RolloutBuffer, args: Args) -> Batch:
    values = agent.value(as_rows(buffer.obs, args.device)).view(buffer.rewards.shape).cpu().numpy()
    next_values = agent.value(as_rows(buffer.next_obs, args.device)).view(values.shape).cpu().numpy()
    advantages = compute_gae(buffer, values, next_values, args)
    returns = advantages + values  # an advantage is a return minus the value, so add it back
    columns = (buffer.obs, buffer.actions, buffer.log_probs, values, advantages, returns)
    return Batch(*(as_rows(column, args.device) for column in columns))


def ppo_loss(agent: Agent, batch: Batch, clip_coef: float, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    log_probs, entropies, values = agent(batch.obs, batch.actions)
    advantages = batch.advantages
    if args.norm_adv:  # Detail 7: per minibatch, so that the step does not depend on the rewards' scale
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)

    # The ratio compares today's policy with the one that acted. It is 1 only on the first minibatch,
    # and has a gradient even there, since the stored log-probs are constants.
    log_ratio = log_probs - batch.old_log_probs
    ratio = log_ratio.exp()
    # Detail 8: take the more pessimistic term, so that pushing a ratio beyond 1 ± ε earns nothing.
    clipped_ratio = ratio.clamp(1 - clip_coef, 1 + clip_coef)
    policy_loss = -torch.min(ratio * advantages, clipped_ratio * advantages).mean()

    value_errors = (values - batch.returns).square()
    if args.clip_vloss:  # Detail 9: the same pessimism keeps each value near its old one
        limit = clip_coef if args.vf_clip_coef is None else args.vf_clip_coef
        clipped_values = batch.old_values + (values - batch.old_values).clamp(-limit, limit)
        value_errors = torch.max(value_errors, (clipped_values - batch.returns).square())
    value_loss = 0.5 * value_errors.mean()

    # Detail 10: one loss for one optimizer. It is minimized, so subtracting entropy rewards exploring.
    entropy = entropies.mean()
    loss = policy_loss - args.ent_coef * entropy + args.vf_coef * value_loss
    with torch.no_grad():  # Detail 12: diagnostics show how far the policy has moved
        return loss, {
            "policy_loss": policy_loss.detach(),
            "value_loss": value_loss.detach(),
            "entropy": entropy.detach(),
            "old_approx_kl": -log_ratio.mean(),
            "approx_kl": (log_ratio.expm1() - log_ratio).mean(),  # ratio - 1 - ln ratio: never negative
            "clipfrac": (ratio != clipped_ratio).float().mean(),
        }


def compute_gradient(agent: Agent, batch: Batch, rows: Tensor, clip_coef: float, args: Args) -> dict:
    minibatch = Batch(*(column.index_select(0, rows) for column in batch))
    loss, diagnostics = ppo_loss(agent, minibatch, clip_coef, args)
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)  # Detail 11: tames freak minibatches
    return diagnostics


def minibatches(agent: Agent, buffer: RolloutBuffer, batch: Batch, args: Args) -> Iterator[tuple]:
    for epoch in range(args.update_epochs):  # Detail 6: shuffle and split, so that a pass uses each row once
        if args.recompute_advantages and epoch > 0:
            batch = make_batch(agent, buffer, args)
        for rows in torch.randperm(len(batch.obs)).to(args.device).tensor_split(args.num_minibatches):
            yield batch, rows


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, buffer: RolloutBuffer, clip_coef: float, args: Args
) -> dict[str, float]:
    gradient = extras().compiled(compute_gradient, agent) if args.compile else compute_gradient
    batch, history = make_batch(agent, buffer, args), []
    for latest, rows in minibatches(agent, buffer, batch, args):
        optimizer.zero_grad()
        history.append(gradient(agent, latest, rows, clip_coef, args))
        if args.target_kl is not None and history[-1]["approx_kl"] > args.target_kl:
            break
        optimizer.step()

    means = {name: fmean(float(entry[name]) for entry in history) for name in history[0]}
    if batch.returns.var() > 0:  # an advantage is the critic's error, so 1 is perfect and 0 is no skill
        means["explained_variance"] = 1 - (batch.advantages.var() / batch.returns.var()).item()
    return means


# ---- Training ------------------------------------------------------------------------------------
def train(args: Args, callback: Callable | None = None) -> "Policy":
    """`callback(step, metrics, policy)` is called after each update, and may return True to stop."""
    with prepared(args) as args, closing(Envs(args)) as envs:
        budget = int(args.total_timesteps - args.total_timesteps % (args.num_envs * args.num_steps))
        policy = Policy(envs.obs_space, envs.action_space, args)  # an Agent, fitted to these spaces
        agent = policy.agent
        # Detail 3: baselines' epsilon, 1000 times torch's, damps steps where gradients are tiny.
        optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=args.adam_eps, fused=True)
        buffer = RolloutBuffer(args.num_steps, args.num_envs, envs.obs_size, envs.action_size)
        extra_state: dict[str, Any] = {}  # name any module or optimizer that you add, to have it saved

        with Run(args, budget, policy, optimizer, envs, extra_state, callback) as run:
            while envs.steps < budget and not run.stopped:
                remaining = 1 - envs.steps / budget
                if args.anneal_lr:  # Detail 4: ever smaller steps let the policy settle
                    optimizer.param_groups[0]["lr"] = args.learning_rate * remaining
                clip_coef = args.clip_coef * remaining if args.anneal_clip else args.clip_coef

                collect_rollout(agent, envs, buffer, args.device)
                diagnostics = update(agent, optimizer, buffer, clip_coef, args)
                run.record(diagnostics)
        return run.finish()


# ---- Environments --------------------------------------------------------------------------------
def make_env(args: Args) -> gym.Env:
    module, _, name = args.env_id.rpartition(":")
    if module and module not in sys.modules and not util.find_spec(module.split(".")[0]):
        sys.path.append(os.getcwd())  # your own env may be there
    factory = getattr(import_module(module), name, None) if module else None
    is_factory = factory and not any(known.split("-v")[0] == name for known in gym.registry)
    spec: Any = gym.envs.registration.EnvSpec("Factory-v0", factory) if is_factory else args.env_id
    env = gym.make(spec, **{"disable_env_checker": True, **args.env_kwargs})
    env = extras().wrap(env, args.wrappers) if args.wrappers else env
    # Add your wrappers here: env = MyWrapper(env)
    # Gymnasium's normalizers would start afresh in each evaluation, and so falsify the score.
    require(not env.has_wrapper_attr("obs_rms"), "NormalizeObservation cannot be saved: use --norm-obs")
    require(not env.has_wrapper_attr("return_rms"), "NormalizeReward cannot be saved: use --norm-reward")
    return env


class RunningMoments:
    """The mean and variance of every row seen so far."""

    def __init__(self, *shape: int) -> None:
        self.mean, self.var, self.count = np.zeros(shape), np.ones(shape), 1e-4

    def update(self, rows: np.ndarray) -> None:
        self.count += len(rows)
        mean = rows.sum(0) / len(rows) if len(rows) > 1 else rows[0]
        var = np.square(rows - mean).sum(0) / len(rows) if len(rows) > 1 else 0.0
        share, shift = len(rows) / self.count, mean - self.mean
        self.mean = self.mean + share * shift
        self.var = (1 - share) * (self.var + share * shift * shift) + share * var

    def state_dict(self) -> dict[str, Tensor]:
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in vars(self).items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.mean, self.var = state["mean"].cpu().numpy(), state["var"].cpu().numpy()
        self.count = state["count"].item()


class Policy(nn.Module):
    """The agent, in an env's own terms: `action = policy(raw_observation)`, or a batch of them."""

    def __init__(self, obs_space: Any, space: Any, args: Args) -> None:
        super().__init__()
        is_discrete = isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
        other, kind = "ppo.py" if is_discrete else "variants/ppo_general.py", type(space).__name__
        require(isinstance(space, spaces.Box), f"{args.env_id} has {kind} actions: use {other}")
        # Unlike baselines: [-1, 1] maps onto finite bounds, or samples near 0 would never find [100, 200].
        mapped = (space.low > -1e30) & (space.high < 1e30) & args.rescale_actions  # 1e38 means "no bound"
        low, high = np.where(mapped, space.low, -1.0), np.where(mapped, space.high, 1.0)
        self.centre, self.radius = (high + low) / 2, (high - low) / 2
        self.obs_space, self.action_space, self.norm_obs = obs_space, space, args.norm_obs
        self.moments = RunningMoments(spaces.flatdim(obs_space))
        self.agent = Agent(spaces.flatdim(obs_space), spaces.flatdim(space), args).to(args.device).eval()

    def to_inputs(self, flat_obs: np.ndarray) -> np.ndarray:
        if self.norm_obs:  # Detail 28: standardize, since networks learn best from inputs of one scale
            flat_obs = (flat_obs - self.moments.mean) / np.sqrt(self.moments.var + 1e-8)
            flat_obs = flat_obs.clip(-10.0, 10.0)  # Detail 29: so that an outlier cannot swamp the network
        return flat_obs.astype(np.float32)

    def to_env_actions(self, actions: np.ndarray) -> np.ndarray:
        space = self.action_space
        scaled = self.centre + self.radius * actions.reshape(-1, *space.shape)
        scaled = scaled if space.dtype.kind == "f" else scaled.round()
        # Detail 27: only the env's copy is clipped, since the stored log-prob is the unclipped sample's.
        return scaled.clip(space.low, space.high).astype(space.dtype)

    @torch.no_grad()
    def choose(self, flat_obs: np.ndarray, noise: Tensor) -> tuple[np.ndarray, Tensor, Tensor]:
        inputs = torch.from_numpy(self.to_inputs(flat_obs)).to(next(self.parameters()).device)
        actions = self.agent.act(inputs, noise.to(inputs.device))
        return self.to_env_actions(actions.cpu().numpy()), inputs, actions

    def pick(self, observations: list[Any], deterministic: bool) -> np.ndarray:
        rows = check_finite([flatten(self.obs_space, obs) for obs in observations], "observation")
        return self.choose(rows, torch.zeros(1) if deterministic else self.agent.draw_noise(len(rows)))[0]

    def forward(self, obs: Any, deterministic: bool = False) -> Any:
        batch = split_batch(self.obs_space, obs)
        return self.pick(batch, deterministic) if batch else self.pick([obs], deterministic)[0]

    def answer(self, flat_obs: Tensor, noise: Tensor) -> Tensor:
        """Actions and log-probs. A checkpoint keeps some, to tell whether other code is the same policy."""
        env_actions, inputs, actions = self.choose(flat_obs.numpy(), noise)
        own = torch.column_stack([actions, self.agent(inputs, actions)[0]]).numpy(force=True)
        return torch.tensor(np.column_stack([env_actions.reshape(len(own), -1), own]))

    def agrees_with(self, flat_obs: Tensor, noise: Tensor, answers: Tensor) -> bool:
        rounding = 2e-5 * (1 + answers.abs().amax(0))
        return bool(((self.answer(flat_obs, noise) - answers).abs() <= rounding).all())

    def get_extra_state(self) -> dict[str, Tensor]:  # puts the normalizer in `state_dict()`
        return self.moments.state_dict()

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self.moments.load_state_dict(state)


class Envs:
    """N envs that take and give clean arrays, and keep the score of their episodes."""

    def __init__(self, args: Args) -> None:
        apart: Any = extras().env_processes(args) if args.async_envs else None
        self.envs: list[Any] = apart.envs if apart else [make_env(args) for _ in range(args.num_envs)]
        self.map = apart.map if apart else map
        self.obs_space, self.action_space = self.envs[0].observation_space, self.envs[0].action_space
        self.spaces = {"observation": describe(self.obs_space), "action": describe(self.action_space)}
        self.obs_size = spaces.flatdim(self.obs_space)
        self.action_size = int(np.prod(self.action_space.shape or ()))
        self.args, self.return_moments = args, RunningMoments()
        self.recent_obs = deque([np.zeros(self.obs_size)], maxlen=32)  # samples for the checkpoint
        self.finished: list[tuple[int, float, int, dict]] = []  # episodes' last step, return, length and info

    def start(self, policy: Policy, steps: int) -> None:
        self.policy, self.steps, size = policy, steps, len(self.envs)
        self.scores, self.lengths, self.discounted = [0.0] * size, [0] * size, np.zeros(size)
        seeded = zip(self.envs, hash_seeds([self.args.seed, steps], size), strict=True)
        self.observe([flatten(self.obs_space, env.reset(seed=seed)[0]) for env, seed in seeded])

    def step(self, actions: np.ndarray) -> tuple:
        """Returns next_obs, rewards, terminated and truncated. Act on `self.obs`, which follows resets."""
        outcomes = self.map(lambda env, one: env.step(one), self.envs, self.policy.to_env_actions(actions))
        rows, last_obs = [], {}
        for i, (obs, reward, terminated, truncated, info) in enumerate(outcomes):
            obs, reward = flatten(self.obs_space, obs), float(np.asarray(reward).item())
            self.steps += 1
            self.scores[i] += reward
            self.lengths[i] += 1
            if terminated or truncated:  # reset within the same step, so that no filler step is learnt from
                info = dict(info or {})  # the reset may change the env's own
                self.finished.append((self.steps, self.scores[i], self.lengths[i], info))
                self.scores[i] = self.lengths[i] = 0
                last_obs[i], obs = obs, flatten(self.obs_space, self.envs[i].reset()[0])
            rows.append((obs, reward, bool(terminated), bool(truncated), info))
        obs, rewards, terminated, truncated, self.infos = zip(*rows, strict=True)
        rewards = check_finite(rewards, "reward", self.steps)
        rewards = self.scale(rewards) if self.args.norm_reward else rewards
        next_obs = self.observe(obs)
        for i, obs in last_obs.items():
            next_obs[i] = self.policy.to_inputs(check_finite([obs], "observation", self.steps))[0]
            self.discounted[i] = 0
        return next_obs, rewards, terminated, truncated

    def observe(self, rows: Any) -> np.ndarray:
        flat_obs = check_finite(rows, "observation", self.steps)
        self.recent_obs.append(rows[0])
        if self.args.norm_obs:
            self.policy.moments.update(flat_obs.astype(np.float64))
        self.obs = self.policy.to_inputs(flat_obs)
        return self.obs.copy()

    def scale(self, rewards: np.ndarray) -> np.ndarray:
        # Detail 30: divide by the spread of the discounted return, so that values stay near 1. The
        # mean stays in: shifting every reward would change whether a long episode is worth having.
        self.discounted = self.args.gamma * self.discounted + rewards
        self.return_moments.update(self.discounted)
        scaled = rewards / np.sqrt(self.return_moments.var + 1e-8)
        return scaled.clip(-10.0, 10.0)  # Detail 31: so that one freak reward cannot swamp a batch

    def close(self) -> None:
        while self.envs:
            self.envs.pop().close()


def flatten(space: Any, obs: Any) -> Any:
    """A copy, since the env may reuse its array. Gymnasium's would mangle what does not fit the space."""
    is_plain = type(space) is spaces.Box and type(obs) is np.ndarray
    if is_plain and obs.shape == space.shape and obs.dtype == space.dtype:
        return obs.flatten()
    with suppress(TypeError, ValueError, LookupError, OverflowError, AttributeError):
        if isinstance(space, spaces.Discrete | spaces.OneOf) and space.contains(obs):
            return spaces.flatten(space, obs)
        if isinstance(space, spaces.Dict | spaces.Tuple) and len(obs) == len(space):
            return np.concatenate([flatten(part, obs[key]) for key, part in parts_of(space)])
        cast = np.array(obs, space.dtype).reshape(space.shape)
        is_intact = space.dtype.kind == "f" or np.array_equal(cast.ravel(), np.ravel(obs))
        is_upright = np.squeeze(obs).shape in (cast.squeeze().shape, (cast.size,))
        if is_intact and is_upright and (isinstance(space, spaces.Box) or space.contains(cast)):
            return spaces.flatten(space, cast)
    raise RunError(f"an observation does not fit its space, {space}: {obs!r:.200}")


def parts_of(space: Any) -> list[tuple[Any, Any]]:
    return list(space.items() if isinstance(space, spaces.Dict) else enumerate(getattr(space, "spaces", ())))


def split_batch(space: Any, obs: Any) -> list[Any] | None:
    part, values = space, obs
    with suppress(TypeError, ValueError, LookupError):
        while parts := parts_of(part):  # a batch of a Dict is a dict of batches
            part, values = parts[0][1], values[parts[0][0]]
        if np.ndim(values) > 0 and np.shape(values)[1:] == part.shape:
            return list(gym.vector.utils.iterate(gym.vector.utils.batch_space(space), obs))
    return None


def describe(space: Any) -> dict[str, Any]:
    """As plain data, so that a policy loads without its env."""
    kind = next(k for k in type(space).__mro__ if k.__module__.startswith("gymnasium.spaces")).__name__
    if parts := parts_of(space):
        return {"kind": kind, "parts": [(key, describe(part)) for key, part in parts]}
    require(kind in ("Box", "Discrete", "MultiDiscrete", "MultiBinary"), f"{kind} spaces are not supported")
    names = [name for name in ("low", "high", "nvec", "n", "start") if hasattr(space, name)]
    described = {"kind": kind} | {name: np.asarray(getattr(space, name)).tolist() for name in names}
    return described if kind == "MultiBinary" else described | {"dtype": str(space.dtype)}


def build(kind: str, parts: Any = (), **fields: Any) -> gym.Space:
    if built := [(key, build(**part)) for key, part in parts]:
        return getattr(spaces, kind)(built if kind == "Dict" else [part for _, part in built])
    bounds = {end: np.array(fields[end], fields["dtype"]) for end in ("low", "high") if end in fields}
    return getattr(spaces, kind)(**fields | bounds)


# ---- Runs: nothing below is part of the algorithm ------------------------------------------------
SCRIPT, FORMAT_VERSION = "ppo_continuous", 3  # in checkpoints, so that a renamed copy still opens them
linecache.checkcache(FILE := train.__code__.co_filename)
SOURCE = "".join(linecache.getlines(FILE))  # read now, since the file may be edited while it runs
CUT_NOTE = "note: episodes are cut at 10000 steps; set a limit with --env-kwargs max_episode_steps N"


class RunError(Exception):
    """A fault that the user can put right. The command line prints it with no traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RunError(message)


def check_finite(values: Any, what: str, step: int | None = None) -> np.ndarray:
    array = np.asarray(values)  # a NaN fails both tests, and the quick one nearly always settles it
    if float(np.vdot(array, array)) < 1e38 or float(np.abs(array).max()) < 3.4e38:
        return array
    fault = "too large for float32" if np.isfinite(array).all() else "NaN or infinite"
    raise RunError(f"{what} is {fault}" + ("" if step is None else f" at step {step}"))


def check_settings(args: Args) -> None:
    def check(names: str, rule: str, holds: Callable[[float], bool]) -> None:
        for name in names.split():
            for x in np.ravel([] if vars(args).get(name) is None else vars(args)[name]).tolist():
                require(x < 2**63, f"--{name.replace('_', '-')} must be finite and under 2^63, not {x}")
                require(holds(x), f"--{name.replace('_', '-')} must be {rule}, not {x}")

    check("gamma gae_lambda", "between 0 and 1", lambda x: 0 <= x <= 1)
    check("init_log_std", "between -40 and 40", lambda x: abs(x) < 40)
    check("eval_episodes", "between 0 and a million", lambda x: 0 <= x <= 1e6)
    check("seed learning_rate ent_coef vf_coef checkpoint_every", "0 or more", lambda x: x >= 0)
    check("total_timesteps num_envs num_steps hidden_sizes num_threads adam_eps", "positive", lambda x: x > 0)
    check("update_epochs num_minibatches max_grad_norm", "positive", lambda x: x > 0)
    check("clip_coef vf_clip_coef target_kl", "positive", lambda x: x > 0)
    size, budget = args.num_envs * args.num_steps, args.total_timesteps
    batch = f"one batch, --num-envs {args.num_envs} x --num-steps {args.num_steps} = {size} steps"
    require(budget >= size, f"--total-timesteps {budget:.0f} is less than {batch}")
    rows = size // args.num_minibatches  # a lone advantage would be standardized to 0
    require(rows > args.norm_adv, f"{batch}, is too few for --num-minibatches {args.num_minibatches}")


def extras(needed_for: str = "") -> Any:
    """The one door to the onefile-rl package. None if it is not installed, unless something needs it."""
    package = None
    with suppress(ModuleNotFoundError):
        package = import_module("onefile_rl.extras").connect(globals(), version=1)
    require(package or not needed_for, f"{needed_for} needs onefile-rl: run `pip install .` in its clone")
    return package


@contextmanager
def prepared(args: Args) -> Iterator[Args]:
    """Complete and check the settings, then set up torch and the random streams."""
    settings = list(vars(Args()))
    optional = settings[settings.index("config") : settings.index("track") + 1]  # the last group of Args
    flags = [name for name in optional if getattr(args, name) not in (getattr(Args, name), [])]
    package = extras(needed_for=", ".join(f"--{name.replace('_', '-')}" for name in flags))
    with package.session(args) if package else nullcontext(args) as args:
        args = replace(args, **{key: x.item() for key, x in vars(args).items() if isinstance(x, np.generic)})
        check_settings(args)
        require("cuda" not in args.device or torch.cuda.is_available(), "--device cuda finds no GPU")
        torch.set_num_threads(args.num_threads)
        torch.backends.cudnn.deterministic = args.torch_deterministic
        seed_everything(args.seed)
        yield args


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)  # for envs that draw from these two global streams
    np.random.seed(seed % 2**32)


def hash_seeds(entropy: list[int], number: int, *stream: int) -> list[int]:
    """Hashed, since seed + i would give runs 1 and 2 most envs in common. Envs in C take 31 bits."""
    return (np.random.SeedSequence(entropy, spawn_key=stream).generate_state(number) % 2**31).tolist()


def plain(args: Args) -> dict[str, Any]:
    """The settings as JSON holds them, which is also what a checkpoint can load safely."""
    return json.loads(json.dumps(asdict(args), default=lambda x: getattr(x, "tolist", x.__str__)()))


def write_atomically(path: Path, content: bytes | dict[str, Any]) -> None:
    """A reader, or a run after a crash, finds the old file or the new one and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f"{path.name}.tmp").open("wb") as draft:
        draft.write(content if isinstance(content, bytes) else json.dumps(content, indent=2).encode())
        draft.flush()
        os.fsync(draft.fileno())
    os.replace(draft.name, path)


@dataclass
class Run:
    """A run's folder. Entering starts the envs; leaving, even by Ctrl-C, saves the last whole update."""

    args: Args
    budget: int
    policy: Policy
    optimizer: torch.optim.Optimizer
    envs: Envs
    extra_state: dict[str, Any]
    callback: Callable | None

    def __enter__(self) -> Self:
        args, now = self.args, f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
        name = re.sub(r"[^A-Za-z0-9_.-]", "-", f"{args.env_id:.60}__{args.exp_name:.60}__{args.seed}__{now}")
        self.folder = Path(args.resume or args.run_dir or f"runs/{name}").expanduser()
        self.first_step, self.source, self.settings = 0, f"source/{Path(FILE).name}", plain(args)
        with ExitStack() as self.resources:
            self.watch = package.attach(self) if (package := extras()) else nullcontext  # this may resume
            self.take_snapshot(self.first_step)
            self.envs.start(self.policy, self.first_step)
            self.write_first_files()
            purge_step = self.first_step + 1  # hides whatever an interrupted run logged after its checkpoint
            buffering: Any = {"flush_secs": 2, "max_queue": 1000}  # a full queue would hold up the training
            self.writer = SummaryWriter(self.folder.resolve(), purge_step=purge_step, **buffering)
            self.resources.callback(self.writer.close)
            self.resources = self.resources.pop_all()
        self.stopped, self.returns = False, deque[float](maxlen=100)
        self.start_time = self.show_time = time.perf_counter()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        with self.resources:
            if kind is not RunError:  # on the way to a NaN, the latest weights are suspect
                self.save()
        if not self.args.quiet:
            print("\n" * sys.stdout.isatty() + f"The run is in {self.folder}")

    def lock(self) -> None:
        if sys.platform != "win32":
            fcntl, descriptor = import_module("fcntl"), os.open(self.folder, os.O_RDONLY)
            self.resources.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # some network file systems have no locks, which must not stop us
                is_held = isinstance(error, BlockingIOError)
                require(not is_held, f"another process is still training in {self.folder}")

    def write_first_files(self) -> None:
        libraries = {"torch", "gymnasium", "numpy", "tensorboard", "tyro", "mujoco", "ale_py"}
        versions = {name: metadata.version(name) for name in sorted(libraries & set(sys.modules))}
        record = {"source": self.source, "versions": {"python": sys.version.split()[0]} | versions}
        files: dict[str, Any] = {self.source: SOURCE.encode(), "config.json": self.settings | record}
        if not self.args.resume:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.lock()
            files["episodes.csv"] = b"global_step,return,length\n"
            is_taken = any((self.folder / name).exists() for name in [*files, "checkpoint.pt"])
            require(not is_taken, f"{self.folder} already holds a run: use --resume, or another --run-dir")
        self.save()
        for name, content in files.items():
            write_atomically(self.folder / name, content)

    def record(self, diagnostics: dict[str, float]) -> None:
        """Log one update and its episodes. Save, call back and show progress, as each is due."""
        step, now, episodes = self.envs.steps, time.perf_counter(), self.envs.finished
        weights = [weight.detach().sum().item() for weight in self.policy.parameters()]
        check_finite([*diagnostics.values(), *weights], "the loss or its gradient", step)
        speed = (step - self.first_step) / (now - self.start_time)
        metrics = {"charts/learning_rate": self.optimizer.param_groups[0]["lr"], "charts/SPS": speed}
        metrics |= {f"losses/{name}": value for name, value in diagnostics.items()}
        with self.watch(metrics), (self.folder / "episodes.csv").open("a", buffering=1) as file:
            for tag, value in metrics.items():
                self.writer.add_scalar(tag, value, step)
            for last_step, score, length, *_ in episodes:
                file.write(f"{last_step},{score},{length}\n")
                self.writer.add_scalar("charts/episodic_return", score, last_step)
                self.writer.add_scalar("charts/episodic_length", length, last_step)
                self.returns.append(score)
            self.take_snapshot(step)
        if now - self.save_time >= self.args.checkpoint_every:
            with suppress(PermissionError):  # Windows cannot replace a file that is open: try again later
                self.save()
        if self.callback:
            means = np.mean([episode[1:3] for episode in episodes], 0).tolist() if episodes else []
            metrics |= zip(["charts/episodic_return", "charts/episodic_length"], means, strict=False)
            with torch.random.fork_rng(devices=[]):  # so that trying the policy does not change the training
                self.stopped |= bool(self.callback(step, metrics, deepcopy(self.policy)))
        episodes.clear()
        if not self.args.quiet and (now >= self.show_time or step >= self.budget):
            self.show_time = now + (0.2 if sys.stdout.isatty() else 10)
            self.show_progress(step, speed, diagnostics)

    def show_progress(self, step: int, speed: float, diagnostics: dict[str, float]) -> None:
        time_left = timedelta(seconds=round(max(self.budget - step, 0) / speed))
        score = f"{np.mean(self.returns):.4g}" if self.returns else "-"
        line = f"{min(step / self.budget, 1):4.0%}  {time_left} left  return {score}  {speed:.0f} steps/s"
        line += f"  approx-KL {diagnostics['approx_kl']:.2g}  clip {diagnostics['clipfrac']:.2f}"
        print(f"\r{line:79.79}" if sys.stdout.isatty() else f"{line}\n", end="", flush=True)

    def take_snapshot(self, step: int) -> None:
        """Copy the state between updates, so that an interrupt at any moment has a whole one to save."""
        for group in self.optimizer.param_groups:
            group["lr"] = float(group["lr"])  # a schedule's NumPy number could not be loaded again
        with torch.random.fork_rng(devices=[]):
            obs = torch.tensor(np.array(self.envs.recent_obs))
            noise = self.policy.agent.draw_noise(len(obs)).detach()
        normalizers = {"obs": self.policy.moments, "return": self.envs.return_moments}
        record = {"format_version": FORMAT_VERSION, "script": SCRIPT, "source": self.source}
        record |= {"args": self.settings, "spaces": self.envs.spaces, "global_step": step}
        state = {"agent": self.policy.agent.state_dict(), "optimizer": self.optimizer.state_dict()}
        state["normalizers"] = {name: moments.state_dict() for name, moments in normalizers.items()}
        state["extra_state"] = {name: part.state_dict() for name, part in self.extra_state.items()}
        record |= {"rng": torch.get_rng_state(), "samples": (obs, noise, self.policy.answer(obs, noise))}
        self.snapshot = record | (package.quick_copy if (package := extras()) else deepcopy)(state)

    def save(self) -> None:
        torch.save(self.snapshot, file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)  # better none than one that cannot load
        write_atomically(self.folder / "checkpoint.pt", file.getvalue())
        self.save_time = time.perf_counter()

    def finish(self) -> Policy:
        self.envs.close()  # first, since some simulators allow only one live instance
        if self.args.eval_episodes:
            write_atomically(self.folder / "eval.json", measure(self.policy, self.args, self.envs.steps))
        return self.policy


def measure(policy: Policy, args: Args, step: int, seeds: Any = None) -> dict[str, Any]:
    """Play --eval-episodes episodes. One that has no time limit is cut at 10,000 steps."""
    seed_everything(args.seed)
    returns, cut = [], 0
    with extras().filmed_env(args, step) if args.capture_video else make_env(args) as env:
        for seed in seeds or hash_seeds([args.seed], args.eval_episodes, 1):
            obs, score = env.reset(seed=seed)[0], 0.0
            for _ in range(max(10_000, getattr(env.spec, "max_episode_steps", 0) or 0)):
                action = policy.pick([obs], args.deterministic)[0]
                obs, reward, terminated, truncated, _ = env.step(action)
                score += np.asarray(reward).item()
                if terminated or truncated:
                    break
            returns.append(check_finite(score, "an evaluation's reward", step).item())
            cut += not (terminated or truncated)
    mean, std = np.mean(returns).item(), np.std(returns).item()
    if cut:
        print(CUT_NOTE, file=sys.stderr)
    if not args.quiet:
        print(f"Evaluation: return {mean:.5g} +/- {std:.3g} over {len(returns)} episodes")
    result = {"mean_return": mean, "std_return": std, "returns": returns, "cut_episodes": cut}
    return result | {"global_step": step, "deterministic": args.deterministic, "settings": plain(args)}


def load_checkpoint(run_dir: str | Path) -> dict[str, Any]:
    path, checked = Path(run_dir, "checkpoint.pt"), io.BytesIO()
    try:
        with zipfile.ZipFile(path) as saved, zipfile.ZipFile(checked, "w") as repacked:
            for name in saved.namelist():  # zipfile checks each part's CRC, and torch would check none
                repacked.writestr(name, saved.read(name))
        checkpoint = torch.load(io.BytesIO(checked.getvalue()), map_location="cpu", weights_only=True)
        version, script = int(checkpoint["format_version"]), checkpoint["script"]
    except Exception as error:  # damaged files raise errors of every type
        fault = "truncated, damaged or not a checkpoint of this project" if path.exists() else "missing"
        raise RunError(f"{path} is {fault}") from error
    require(version <= FORMAT_VERSION, f"{path} has format {version}, newer than this script's: upgrade it")
    require(script == SCRIPT, f"{path} was written by {script}.py, and this is {SCRIPT}.py")
    return checkpoint


def load_policy(run_dir: str | Path, device: str = "cpu") -> Policy:
    """The policy saved in a run's folder, if this code computes the same function as the code that ran."""
    saved = load_checkpoint(run_dir)
    package = extras(needed_for="an older run" if saved["format_version"] < FORMAT_VERSION else "")
    known = {name: value for name, value in saved["args"].items() if name in vars(Args())}
    args = replace(package.reopen(saved, run_dir) if package else Args(**known), device=device)
    with torch.random.fork_rng(devices=[]):  # building a network must not disturb the caller's stream
        policy = Policy(build(**saved["spaces"]["observation"]), build(**saved["spaces"]["action"]), args)
    with suppress(RuntimeError), torch.random.fork_rng(devices=[]):  # raised if the weights do not fit
        torch.set_rng_state(saved["rng"])  # as when the samples were answered, in case `act` draws
        policy.agent.load_state_dict(saved["agent"])
        policy.moments.load_state_dict(saved["normalizers"]["obs"])
        if not saved["samples"] or policy.agrees_with(*saved["samples"]):  # older runs have none
            return package.vetted(policy, saved, run_dir) if package else policy
    original = Path(run_dir, saved["source"]) if saved["source"] else "the script that wrote it"
    raise RunError(f"this code computes another policy than the one saved in {run_dir}: use {original}")


def evaluate(run_dir: str | Path, **settings: Any) -> Policy:
    """What --eval does, as in `evaluate("runs/mine", eval_episodes=100)`. Returns the policy."""
    return extras(needed_for="--eval").evaluate(Args(eval=str(run_dir), **settings))


def parse_value(texts: list[str]) -> Any:
    """A value of --env-kwargs: a number, JSON, true or false in any case, None, or else text."""
    for parse in (int, float, json.loads):
        with suppress(ValueError):
            return parse(texts[0])
    return {"true": True, "false": False}.get(texts[0].lower(), None if texts == ["None"] else texts[0])


def parse_args(words: list[str]) -> Args:
    short_forms = {"--cuda": "--device=cuda", "--no-cuda": "--device=cpu", "--no_cuda": "--device=cpu"}
    words = [short_forms.get(word, word) for word in words]
    require(words.count("--env-kwargs") + words.count("--env_kwargs") < 2, "give --env-kwargs once only")
    value = PrimitiveConstructorSpec(1, "VALUE", parse_value, lambda _: True, lambda x: [str(x)])
    registry = ConstructorRegistry()
    registry.primitive_rule(lambda annotation: value if annotation.type is Any else None)
    args = tyro.cli(Args, args=words, description=__doc__, registry=registry)
    return package.note_given(args, words) if (package := extras()) else args


def on_stop_signals(handler: Any) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, handler)


def stop(signal_number: int, _frame: object) -> None:
    on_stop_signals(signal.SIG_IGN)  # a second signal must not cut the save short
    sys.exit(128 + signal_number)


def main() -> None:
    on_stop_signals(stop)
    try:
        args = parse_args(sys.argv[1:])
        train(args) if args.eval is None else extras(needed_for="--eval").evaluate(args)
    except (RunError, gym.error.Error, MemoryError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__" and "__file__" in globals():  # pasted into a notebook, it only defines things
    main()
