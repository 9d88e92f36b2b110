# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.10", "gymnasium[mujoco]>=1.3", "numpy>=2", "tensorboard>=2.20", "tyro>=1.0"]
# ///
"""Trust Region Policy Optimization (TRPO), for discrete and continuous actions.

Act for a while, and estimate how much better than expected each action turned out: its advantage.
Then take the one step that makes the better actions likeliest while moving the policy, measured by
KL divergence, no further than a set bound. Check that it kept the bound, and shorten it if not.

Schulman et al., 2015, https://arxiv.org/abs/1502.05477. Read reinforce.py first: this adds a critic,
and a step whose length is set in probabilities instead of weights.

    python trpo.py
    python trpo.py --env-id CartPole-v1 --total-timesteps 3e5
    python trpo.py --env-id Hopper-v5 --max-kl 0.02 --run-dir runs/hopper
    python trpo.py --eval runs/hopper --deterministic
"""

import ast
import csv
import inspect
import io
import json
import math
import multiprocessing
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
import tomllib
import traceback
import zipfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from datetime import timedelta
from difflib import get_close_matches
from enum import Enum
from functools import cache, partial, wraps
from importlib import import_module, metadata
from importlib.util import find_spec
from itertools import count, pairwise
from multiprocessing.connection import Connection
from operator import attrgetter, itemgetter, methodcaller
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean
from types import MethodType, NoneType, UnionType
from typing import Any, Literal, NamedTuple, NoReturn, Self, Union, get_args, get_origin, get_type_hints

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.envs.registration import EnvSpec
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.tensorboard import SummaryWriter

# ---- Settings ------------------------------------------------------------------------------------


@dataclass(kw_only=True)
class Args:
    # The task
    env_id: str = "HalfCheetah-v5"  # a Gymnasium id, or module:Name-v0 or module:callable for your own env
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # as in: g 9.8 hard true goal "[1, 2]"
    wrappers: tuple[str, ...] = ()  # applied in order, as in: "gymnasium.wrappers:FrameStackObservation(4)"
    total_timesteps: float = 1_000_000  # budget of env steps, rounded down to whole batches; 1e6 works
    seed: int = 1  # the same seed repeats a CPU run exactly

    # Collecting
    num_envs: int = 8  # envs stepped side by side
    num_steps: int = 256  # steps of each env per rollout; a batch is num-envs x num-steps
    async_envs: bool = False  # step each env in its own process, which pays only for slow envs
    norm_obs: bool = True  # standardize and clip observations
    norm_reward: bool = True  # scale and clip rewards
    rescale_actions: bool = True  # map [-1, 1] onto the env's bounds, instead of only clipping

    # The networks
    hidden_sizes: tuple[int, ...] = (64, 64)  # widths of the hidden layers
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"  # follows each hidden layer
    ortho_init: bool = True  # start from orthogonal weights
    init_log_std: float = 0.0  # log of the first policy's standard deviation

    # The policy's step
    gamma: float = 0.99  # discount per step
    gae_lambda: float = 0.95  # 0 trusts the critic, 1 trusts the observed rewards
    bootstrap_timeouts: bool = True  # at a time limit, count the value of the state reached
    norm_adv: bool = True  # standardize advantages over the batch
    ent_coef: float = 0.0  # weight of the entropy bonus
    max_kl: float = 0.01  # the most that one update may move the policy, as a mean KL
    cg_iters: int = 10  # iterations of conjugate gradient
    cg_damping: float = 0.1  # added to the Fisher matrix's diagonal, to keep the solve stable
    fisher_stride: int = 5  # estimate the Fisher matrix from about every n-th observation
    line_search_steps: int = 10  # step lengths to try, each 0.8 of the last

    # The critic's fit
    learning_rate: float = 1e-3  # Adam's step size
    anneal_lr: bool = False  # lower the learning rate linearly to 0 over the budget
    adam_eps: float = 1e-5  # added to Adam's denominator
    max_grad_norm: float = 0.5  # longest gradient that Adam is given
    update_epochs: int = 5  # passes over each batch
    num_minibatches: int = 16  # gradient steps per pass

    # The run
    exp_name: str = "trpo"  # a label, used in the default folder name
    run_dir: str | None = None  # folder to write; None is runs/{env}__{exp}__{seed}__{time}
    config: str | None = None  # settings from TOML, a run's config.json or a preset; flags override them
    resume: str | None = None  # continue the run in this folder
    init_from: str | None = None  # start a new run from this folder's weights, normalizers and settings
    eval: str | None = None  # only evaluate the run in this folder
    eval_episodes: int = 10  # episodes in an evaluation; 0 skips the one after training
    eval_every: float = 0  # also evaluate every this many steps, and keep the best policy in best/
    stop_at_return: float | None = None  # stop once such an evaluation's mean return reaches this
    deterministic: bool = False  # evaluate the likeliest action instead of a sample
    capture_video: bool = False  # film the first episode of the evaluation
    log_info: tuple[str, ...] = ()  # chart these values from each episode's last info, as info/KEY
    quiet: bool = False  # print only notes and errors
    checkpoint_every: float = 60.0  # seconds between checkpoints
    device: str = "cpu"  # a torch device; --cuda and --no-cuda are short for cuda and cpu
    num_threads: int = 1  # torch's CPU threads
    compile: bool = False  # compile the networks and their gradient: a slow start, then faster
    torch_deterministic: bool = True  # ask cuDNN for repeatable results
    track: bool = False  # mirror the logs to Weights & Biases
    wandb_project_name: str = "onefile-rl"  # the project for --track
    wandb_entity: str | None = None  # the team or user for --track
    wandb_group: str | None = None  # the group for --track

    __slots__ = ("__dict__", "_given")  # which settings were passed, kept out of vars(args)


# ---- Model ---------------------------------------------------------------------------------------


def make_mlp(inputs: int, outputs: int, head_gain: float, args: Args) -> nn.Sequential:
    def linear(fan_in: int, fan_out: int, gain: float) -> nn.Linear:
        layer = nn.Linear(fan_in, fan_out)
        if args.ortho_init:  # orthogonal weights keep the signal's scale through the layers
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)
        return layer

    sizes = [inputs, *args.hidden_sizes]
    activation = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}[args.activation]
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(sizes):  # two tanh layers of 64 suit small tasks
        layers += [linear(fan_in, fan_out, math.sqrt(2)), activation()]
    return nn.Sequential(*layers, linear(sizes[-1], outputs, head_gain))


class Categorical(nn.Module):
    """Discrete actions, in independent parts. A row of `policies` holds every option's log-prob."""

    def __init__(self, choices: list[int]) -> None:
        super().__init__()
        self.choices, self.actor_outputs = choices, sum(choices)  # options in each part: [2] for CartPole

    def draw_noise(self, *shape: int) -> Tensor:
        """Gumbel noise: the argmax of logits plus this is an exact sample from their softmax."""
        return -torch.empty(*shape, self.actor_outputs).exponential_().log()

    def choose(self, scores: Tensor) -> Tensor:
        return torch.stack([part.argmax(1) for part in scores.split_with_sizes(self.choices, 1)], 1)

    def forward(self, logits: Tensor) -> Tensor:
        return torch.cat([part.log_softmax(1) for part in logits.split_with_sizes(self.choices, 1)], 1)

    def log_prob(self, policies: Tensor, actions: Tensor) -> Tensor:
        parts = enumerate(policies.split_with_sizes(self.choices, 1))
        return torch.cat([part.gather(1, actions[:, i : i + 1].long()) for i, part in parts], 1).sum(1)

    def entropy(self, policies: Tensor) -> Tensor:
        return -(policies.exp() * policies).sum(1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        return (old.exp() * (old - new)).sum(1)


class Gaussian(nn.Module):
    """Continuous actions, in independent dimensions. A row of `policies` holds means, then log stds."""

    def __init__(self, size: int, init_log_std: float) -> None:
        super().__init__()
        self.actor_outputs = size
        self.log_std = nn.Parameter(torch.full((size,), float(init_log_std)))  # the same in every state

    def draw_noise(self, *shape: int) -> Tensor:
        """Gaussian noise with the policy's spread: a mean plus this is a sample from the policy."""
        return torch.randn(*shape, self.actor_outputs) * self.log_std.exp().cpu()

    def choose(self, noisy_means: Tensor) -> Tensor:
        return noisy_means

    def forward(self, means: Tensor) -> Tensor:
        return torch.cat([means, self.log_std.expand_as(means)], 1)

    def log_prob(self, policies: Tensor, actions: Tensor) -> Tensor:
        means, log_stds = policies.chunk(2, 1)
        z = (actions - means) / log_stds.exp()
        return (-0.5 * z.square() - log_stds - 0.5 * math.log(2 * math.pi)).sum(1)

    def entropy(self, policies: Tensor) -> Tensor:
        return (policies.chunk(2, 1)[1] + 0.5 * math.log(2 * math.pi * math.e)).sum(1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        (old_means, old_log_stds), (means, log_stds) = old.chunk(2, 1), new.chunk(2, 1)
        z, log_shrink = (old_means - means) / log_stds.exp(), old_log_stds - log_stds
        return (0.5 * (z.square() + (2 * log_shrink).expm1()) - log_shrink).sum(1)


class Agent(nn.Module):
    """An actor that sets the action distribution, and a critic that predicts the return."""

    def __init__(self, obs_size: int, distribution: Categorical | Gaussian, args: Args) -> None:
        super().__init__()
        self.distribution = distribution
        # Any nn.Module can replace either network. The actor's tiny gain starts it with no preferences.
        self.actor: nn.Module = make_mlp(obs_size, distribution.actor_outputs, 0.01, args)
        self.critic: nn.Module = make_mlp(obs_size, 1, 1.0, args)

    def draw_noise(self, *shape: int) -> Tensor:
        return self.distribution.draw_noise(*shape)

    def act(self, obs: Tensor, noise: Tensor) -> Tensor:
        """Sample actions, [B, parts]. Zero noise gives the likeliest ones."""
        return self.distribution.choose(self.actor(obs) + noise)

    def forward(self, obs: Tensor) -> Tensor:
        """The policy in each state: one row of the distribution's parameters."""
        return self.distribution(self.actor(obs))

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(obs).flatten()

    def policy_parameters(self) -> list[nn.Parameter]:
        return [p for p in (*self.actor.parameters(), *self.distribution.parameters()) if p.requires_grad]


# ---- Experience ----------------------------------------------------------------------------------


class RolloutBuffer:
    """T steps of N envs. Index t is transition t in every array."""

    def __init__(self, num_steps: int, num_envs: int, obs_size: int, action_size: int) -> None:
        shape = (num_steps, num_envs)
        self.obs = np.zeros((*shape, obs_size), np.float32)  # as the policy saw them
        self.actions = np.zeros((*shape, action_size), np.float32)  # as sampled, before any clipping
        self.next_obs = np.zeros_like(self.obs)  # where the action led, even if the env then reset
        self.rewards = np.zeros(shape, np.float32)
        self.terminated = np.zeros(shape, bool)  # the task ended
        self.truncated = np.zeros(shape, bool)  # time ran out
        # The update changes the weights, after which these could not be computed again.
        self.log_probs = np.zeros(shape, np.float32)
        self.policies = np.zeros((*shape, 0), np.float32)  # the whole distributions, for the exact KL
        self.values = np.zeros(shape, np.float32)
        self.next_values = np.zeros(shape, np.float32)


def as_rows(array: np.ndarray | Tensor, device: str) -> Tensor:
    """[T, N, ...] becomes [T * N, ...], with no copy on the CPU."""
    return torch.as_tensor(array, device=device).flatten(0, 1)


def collect_rollout(agent: Agent, envs: "Envs", buffer: RolloutBuffer, device: str) -> None:
    # N envs take T steps each, and unfinished episodes carry on in the next rollout.
    shape = buffer.rewards.shape
    for t, noise in enumerate(agent.draw_noise(*shape).detach().to(device)):
        with torch.inference_mode():
            actions = agent.act(torch.from_numpy(envs.obs).to(device), noise).cpu().numpy()
        # With --norm-obs and --norm-reward, `envs` rescales and clips what it gives.
        buffer.obs[t], buffer.actions[t] = envs.obs, actions
        buffer.next_obs[t], buffer.rewards[t], buffer.terminated[t], buffer.truncated[t] = envs.step(actions)

    # These are still the weights that acted, so one pass gives what a pass at each step would.
    with torch.inference_mode():
        obs = as_rows(buffer.obs, device)
        policies = agent(obs)
        log_probs = agent.distribution.log_prob(policies, as_rows(buffer.actions, device))
        buffer.log_probs[:] = log_probs.view(shape).cpu().numpy()
        buffer.policies = policies.view(*shape, -1).cpu().numpy()
        buffer.values[:] = agent.value(obs).view(shape).cpu().numpy()
        buffer.next_values[:] = agent.value(as_rows(buffer.next_obs, device)).view(shape).cpu().numpy()


# ---- Learning ------------------------------------------------------------------------------------


class Batch(NamedTuple):
    """One row per transition."""

    obs: Tensor
    actions: Tensor
    old_log_probs: Tensor
    old_policies: Tensor
    old_values: Tensor
    advantages: Tensor
    returns: Tensor


def compute_gae(buffer: RolloutBuffer, args: Args) -> np.ndarray:
    """Advantages, [T, N]: A_t = δ_t + γλ A_t+1, where δ_t = r_t + γ V(s_t+1) - V(s_t)."""
    ended = buffer.terminated | buffer.truncated
    # A time limit stops the episode, but the state reached still has a future.
    no_future = buffer.terminated if args.bootstrap_timeouts else ended
    deltas = buffer.rewards + args.gamma * np.where(no_future, 0, buffer.next_values) - buffer.values
    # GAE trades the critic's bias against the rewards' noise, and never crosses an ending.
    decay = args.gamma * args.gae_lambda * ~ended
    advantages = deltas.copy()
    for t in reversed(range(len(deltas) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return advantages


def make_batch(buffer: RolloutBuffer, args: Args) -> Batch:
    advantages = compute_gae(buffer, args)
    returns = advantages + buffer.values  # an advantage is a return minus the value, so add it back
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    stored = (buffer.obs, buffer.actions, buffer.log_probs, buffer.policies, buffer.values)
    return Batch(*(as_rows(column, args.device) for column in (*stored, advantages, returns)))


def surrogate_and_kl(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, Tensor]:
    """What a step should raise, L = mean(ratio * A), and what it must keep small, mean KL(old || new)."""
    policies = agent(batch.obs)
    # The ratio to the stored log-probs lets the old policy's samples judge a new policy.
    ratio = (agent.distribution.log_prob(policies, batch.actions) - batch.old_log_probs).exp()
    surrogate = (ratio * batch.advantages + args.ent_coef * agent.distribution.entropy(policies)).mean()
    return surrogate, agent.distribution.kl(batch.old_policies, policies).mean()


def flat_gradient(output: Tensor, agent: Agent, **options: Any) -> Tensor:
    parts = torch.autograd.grad(output, agent.policy_parameters(), materialize_grads=True, **options)
    return torch.cat([part.flatten() for part in parts])


def make_fisher_product(agent: Agent, batch: Batch, args: Args) -> Callable[[Tensor], Tensor]:
    """v -> (F + damping I) v, where F is the KL's Hessian: a matrix too large to build."""
    # Rows take turns among the envs, so a stride that shared a factor with their number would skip some.
    stride = next(n for n in count(args.fisher_stride) if math.gcd(n, args.num_envs) == 1)
    # The policy has not moved yet, so this KL and its gradient are both zero. Its second derivative
    # is not, and says how fast the KL will grow in each direction: KL(step) ≈ ½ stepᵀ F step.
    kl = agent.distribution.kl(batch.old_policies[::stride], agent(batch.obs[::stride])).mean()
    kl_gradient = flat_gradient(kl, agent, create_graph=True)
    return lambda v: flat_gradient(kl_gradient @ v, agent, retain_graph=True) + args.cg_damping * v


def conjugate_gradient(product: Callable[[Tensor], Tensor], target: Tensor, iterations: int) -> Tensor:
    """Approximately solve A x = target, given only v -> A v."""
    x, residual, direction = torch.zeros_like(target), target, target
    for _ in range(iterations):
        error = residual @ residual
        if error < 1e-10:
            break
        bent = product(direction)
        curvature = direction @ bent
        if not curvature > 0:  # with no damping F can be flat, and dividing by this would give NaN
            break
        x = x + error / curvature * direction
        residual = residual - error / curvature * bent
        direction = residual + (residual @ residual) / error * direction
    return x


def propose_step(agent: Agent, batch: Batch, args: Args) -> Tensor:
    """The natural gradient s = F⁻¹g, scaled so that the predicted KL, ½ sᵀFs, equals max_kl. F is damped."""
    gradient = flat_gradient(surrogate_and_kl(agent, batch, args)[0], agent)
    fisher_product = make_fisher_product(agent, batch, args)
    direction = conjugate_gradient(fisher_product, gradient, args.cg_iters)
    curvature = direction @ fisher_product(direction)
    if not curvature > 0:  # a zero gradient: there is nowhere to go
        return torch.zeros_like(direction)
    return direction * (2 * args.max_kl / curvature).sqrt()


@torch.no_grad()
def line_search(agent: Agent, batch: Batch, full_step: Tensor, args: Args) -> int:
    """Take the longest acceptable fraction of the step, or none. Returns how many were rejected."""
    parameters = agent.policy_parameters()
    start = torch.cat([parameter.flatten() for parameter in parameters])

    def move_to(weights: Tensor) -> None:
        for parameter, part in zip(parameters, weights.split([p.numel() for p in parameters]), strict=True):
            parameter.copy_(part.view_as(parameter))

    before, _ = surrogate_and_kl(agent, batch, args)
    for backtracks in range(args.line_search_steps):
        move_to(start + 0.8**backtracks * full_step)
        # The prediction was a quadratic fitted to a sample. Only measuring makes the bound a promise.
        surrogate, kl = surrogate_and_kl(agent, batch, args)
        if kl.isfinite() and surrogate.isfinite() and kl.item() <= args.max_kl and surrogate > before:
            return backtracks
    move_to(start)
    return args.line_search_steps


def _critic_gradient(agent: Agent, obs: Tensor, returns: Tensor, args: Args) -> Tensor:
    loss = 0.5 * (agent.value(obs) - returns).square().mean()
    loss.backward()
    nn.utils.clip_grad_norm_(agent.critic.parameters(), args.max_grad_norm)
    return loss.detach()


def fit_critic(agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, args: Args) -> float:
    """Plain regression on the returns. Returns the mean loss."""
    losses = []
    for _ in range(args.update_epochs):
        for rows in torch.randperm(len(batch.obs)).to(args.device).tensor_split(args.num_minibatches):
            optimizer.zero_grad()
            losses.append(_critic_gradient(agent, batch.obs[rows], batch.returns[rows], args))
            optimizer.step()
    return torch.stack(losses).mean().item()


def update(agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, args: Args) -> dict[str, float]:
    """One step of the policy, then a fit of the critic. Returns the diagnostics."""
    backtracks = line_search(agent, batch, propose_step(agent, batch, args), args)
    value_loss = fit_critic(agent, optimizer, batch, args)

    with torch.no_grad():
        surrogate, kl = surrogate_and_kl(agent, batch, args)
        policies = agent(batch.obs)
        return {
            "policy_loss": -surrogate.item(),
            "value_loss": value_loss,
            "entropy": agent.distribution.entropy(policies).mean().item(),
            "kl": kl.item(),
            "backtracks": backtracks,
            **measure_movement(agent.distribution.log_prob(policies, batch.actions) - batch.old_log_probs),
            **explained_variance(batch.old_values, batch.returns),
        }


def measure_movement(log_ratio: Tensor) -> dict[str, float]:
    """How far a step moved the policy, in PPO's terms, so that all the scripts share their charts."""
    return {
        "old_approx_kl": -log_ratio.mean().item(),
        "approx_kl": (log_ratio.expm1() - log_ratio).mean().item(),
        "clipfrac": (log_ratio.expm1().abs() > 0.2).float().mean().item(),
    }


def explained_variance(values: Tensor, returns: Tensor) -> dict[str, float]:
    """1 for a perfect critic, 0 for one no better than a constant. Left out if all returns are equal."""
    total, unexplained = returns.var(correction=0).item(), (returns - values).var(correction=0).item()
    return {"explained_variance": 1 - unexplained / total} if total > 0 else {}


# ---- Training ------------------------------------------------------------------------------------


def train(args: Args, callback: "_Callback | None" = None) -> "Policy":
    """`callback(step, metrics, policy)` is called after each update, and may return True to stop."""
    with _prepared(args) as args, closing(Envs(args)) as envs:
        batch_size = args.num_envs * args.num_steps
        budget = int(args.total_timesteps // batch_size) * batch_size
        agent = make_agent(envs.translator, args)
        critic_weights = agent.critic.parameters()  # the policy has no optimizer, and no learning rate
        optimizer = torch.optim.Adam(critic_weights, args.learning_rate, eps=args.adam_eps, fused=True)
        buffer = RolloutBuffer(args.num_steps, args.num_envs, envs.obs_size, envs.action_size)
        extra_state: dict[str, Any] = {}  # name any module or optimizer that you add, to have it saved

        with Run(args, budget, agent, optimizer, envs, callback, extra_state) as run:
            while envs.steps < budget and not run.stopped:
                if args.anneal_lr:
                    optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - envs.steps / budget)
                collect_rollout(agent, envs, buffer, args.device)
                diagnostics = update(agent, optimizer, make_batch(buffer, args), args)
                run.record(diagnostics)

        return score_run(run.folder, args)


# ---- Environments --------------------------------------------------------------------------------

EPISODE_CAP = 10_000  # where we stop waiting for an episode to end, in an env with no time limit
CAP_NOTICE = f"episodes are cut at {EPISODE_CAP} steps; set a limit with --env-kwargs max_episode_steps N"
_WORKER_PATIENCE = 300  # seconds that an --async-envs worker may take to answer


def make_env(args: Args, **extra_kwargs: Any) -> gym.Env:
    """One env, for training or evaluation."""
    if not re.fullmatch(r"([^:.][^:]*:)?[^:]+", args.env_id):
        raise RunError(f"--env-id {args.env_id!r} is neither Name-v0 nor module:Name-v0")
    kwargs: dict[str, Any] = {"disable_env_checker": True} | args.env_kwargs | extra_kwargs
    with _making(args.env_id):
        factory = _find_factory(args.env_id)
        env = gym.make(EnvSpec("Factory-v0", factory) if factory else args.env_id, **kwargs)
    for text in args.wrappers:
        with _making(text):
            env = _wrap(env, text)
    # Add your wrappers here: env = MyWrapper(env)
    return env


@contextmanager
def _making(name: str) -> Iterator[None]:
    """A wrong name or argument gets one line. A bug in the user's own code keeps its traceback."""
    if ":" in name and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error
        files = {Path(frame.filename) for frame in traceback.extract_tb(cause.__traceback__)[2:]}
        libraries = (Path(gym.__file__).parents[1], Path(os.__file__).parent, globals().get("__file__", "?"))
        own_code = [file for file in files if file.is_file() and not any(map(file.is_relative_to, libraries))]
        if own_code and not isinstance(error, gym.error.Error | ModuleNotFoundError):
            raise
        if isinstance(error, gym.error.NameNotFound | gym.error.NamespaceNotFound):
            hint = "Name your own env as module:Name-v0 or module:callable. Atari games need ppo_atari.py."
            hint = "Its module has no such id or callable." if ":" in name else hint
            raise RunError(f"cannot make {name}: {error} ({hint})") from error
        reason = error if isinstance(error, gym.error.Error) else f"{type(cause).__name__}: {cause}"
        raise RunError(f"cannot make {name}: {reason}") from error


def _find_factory(env_id: str) -> Callable[..., gym.Env] | None:
    """What a module:callable id names. A registered id of the same name wins."""
    module_name, _, name = env_id.rpartition(":")
    if not module_name:
        return None
    module = import_module(module_name)
    if name in gym.registry or any(known.startswith(f"{name}-v") for known in gym.registry):
        return None
    if not hasattr(module, name) and hasattr(module, "register_envs"):  # importing MinAtar is not enough
        module.register_envs()
    return getattr(module, name, None)


def _wrap(env: gym.Env, text: str) -> gym.Env:
    """Apply module:callable or module:callable(arguments). The arguments are read, never run."""
    name, _, arguments = text.partition("(")
    try:
        call: Any = ast.parse(f"wrap({arguments or ')'}", mode="eval").body
        positional = [ast.literal_eval(node) for node in call.args]
        named = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, AttributeError):
        raise ValueError("write it as module:callable(4, mode='zero'), with Python literals") from None
    if ":" not in name:
        raise ValueError("name its module too, as in gymnasium.wrappers:FlattenObservation")
    wrapped = resolve_name(name.strip())(env, *positional, **named)
    if not isinstance(wrapped, gym.Env):
        raise TypeError(f"a wrapper must return an env, not {type(wrapped).__name__}")
    return wrapped


def _check_saved_code(args: Args, saved_settings: set[str], folder: Path) -> None:
    """A run's folder may be a stranger's, so it cannot have just any function called."""
    for setting, texts in {"env_id": [args.env_id], "wrappers": args.wrappers}.items():
        for name in (text.partition("(")[0].strip() for text in texts if setting in saved_settings):
            with _making(name):
                trusted = _is_trusted(name, _find_factory if setting == "env_id" else resolve_name, folder)
            if not trusted:
                kind = "neither a Gymnasium class nor your own, from the working directory"
                advice = f"if you trust it, repeat the flag: {flag(setting)} {shlex.join(texts)}"
                raise RunError(f"{folder} names {name}, which is {kind}; {advice}")


def _is_trusted(name: str, find: Callable[[str], object], folder: Path) -> bool:
    here, run = Path.cwd(), (folder.parent if folder.name == "best" else folder).resolve()
    if here.joinpath(*name.split(":")[0].split(".")).is_relative_to(run) and not here.is_relative_to(run):
        return ":" not in name  # even importing a file that came with the run would run it
    found = find(name)
    if found is None or (isinstance(found, type) and issubclass(found, gym.Env)):
        return True
    module = inspect.getmodule(found)
    if module is None or hasattr(module, "FORMAT_VERSION"):  # our own functions can be asked to call others
        return False
    file = Path(getattr(module, "__file__", "/"))
    return file.parent == here or file.is_relative_to(here / module.__name__.split(".")[0])


class ActionMap:
    """Turns the agent's choices, which count from 0, or its unbounded samples into the env's actions."""

    def __init__(self, space: gym.Space, args: Args) -> None:
        self.space: Any = space
        self.choices: list[int] = []  # stays empty for continuous actions
        self.offset, self.scale = getattr(space, "start", 0), np.array(1)
        if isinstance(space, gym.spaces.Discrete):
            self.choices = [int(space.n)]
        elif isinstance(space, gym.spaces.MultiDiscrete):
            self.choices = space.nvec.flatten().tolist()
        elif isinstance(space, gym.spaces.MultiBinary):
            self.choices = [2] * math.prod(space.shape)
        elif isinstance(space, gym.spaces.Box):
            # [-1, 1] maps onto finite bounds, or samples near 0 would never find [100, 200].
            # Some envs write the largest float for "no bound".
            mapped = (space.low > -1e30) & (space.high < 1e30) & args.rescale_actions
            low, high = np.where(mapped, space.low, -1.0), np.where(mapped, space.high, 1.0)
            self.offset, self.scale = (high + low) / 2, (high - low) / 2
        else:
            raise RunError(f"{args.env_id} has {type(space).__name__} actions: use variants/ppo_general.py")
        self.size = math.prod(space.shape or ())
        self.notices = []
        if self.scale.max() >= 1e6:
            advice = 'if its bounds mean "unbounded", add --no-rescale-actions'
            self.notices.append(f"actions are scaled by {self.scale.max():g} to fill their space; {advice}")

    def __call__(self, actions: np.ndarray) -> np.ndarray:
        actions = self.offset + self.scale * actions.reshape(-1, *self.space.shape)
        if not self.choices:  # only the env's copy is clipped: the stored log-prob is the unclipped sample's
            actions = actions if self.space.dtype.kind == "f" else actions.round()
            actions = actions.clip(self.space.low, self.space.high)
        return actions.astype(self.space.dtype)


def make_agent(translator: "Translator", args: Args) -> Agent:
    choices, size = translator.to_env_actions.choices, translator.to_env_actions.size
    distribution = Categorical(choices) if choices else Gaussian(size, args.init_log_std)
    return Agent(translator.obs_size, distribution, args).to(args.device).eval()


class RunningMoments:
    """The mean and variance of every row seen so far, in float64."""

    def __init__(self, *shape: int) -> None:
        self.mean, self.var, self.count = np.zeros(shape), np.ones(shape), 1e-4

    def update(self, rows: np.ndarray) -> None:
        if len(rows) == 1:  # the same numbers, sooner
            return self.merge(rows[0], 0.0, 1)
        mean = rows.sum(0) / len(rows)
        self.merge(mean, np.square(rows - mean).sum(0) / len(rows), len(rows))

    def merge(self, mean: np.ndarray, var: np.ndarray | float, weight: float) -> None:
        self.count += weight
        share, shift = weight / self.count, mean - self.mean
        self.mean = self.mean + share * shift
        self.var = (1 - share) * (self.var + share * shift * shift) + share * var

    def state_dict(self) -> dict[str, Tensor]:
        return {
            name: torch.tensor(vars(self)[name], dtype=torch.float64) for name in ("mean", "var", "count")
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.mean, self.var, self.count = state["mean"].numpy(), state["var"].numpy(), state["count"].item()


class Translator:
    """Stands between an env's spaces and the agent's flat arrays, in training and afterwards."""

    def __init__(self, args: Args, saved_spaces: dict[str, Any] | None = None) -> None:
        with ExitStack() as stack:
            env = None if saved_spaces else stack.enter_context(make_env(args))
            if env:
                self.space, action_space = env.observation_space, env.action_space
            elif saved_spaces:
                self.space, action_space = map(_build_space, saved_spaces.values())
            self.to_env_actions = ActionMap(action_space, args)
            self.has_pixels = check_observation_space(self.space)
            if env:
                check_step_api(env.unwrapped)
        self.spaces = {}
        with suppress(ValueError):  # a kind of space that its user invented is not saved
            self.spaces = {
                "observation": _describe_space(self.space),
                "action": _describe_space(action_space),
            }
        self.obs_size = gym.spaces.flatdim(self.space)
        self.norm_obs = args.norm_obs
        self.moments = RunningMoments(self.obs_size)

        self.notices = list(self.to_env_actions.notices)
        if self.has_pixels:
            advice = "a CNN would suit them better, and variants/ppo_general.py has one"
            self.notices.append(f"pixels are being flattened into one vector; {advice}")
        if env and env.has_wrapper_attr("obs_rms"):
            self.notices.append("NormalizeObservation starts afresh in each evaluation; --norm-obs is saved")

    def to_inputs(self, flat_obs: np.ndarray) -> np.ndarray:
        if self.norm_obs:  # standardize, since networks learn best from inputs of one scale
            flat_obs = (flat_obs - self.moments.mean) / np.sqrt(self.moments.var + 1e-8)
            flat_obs = flat_obs.clip(-10, 10)  # so that an outlier cannot swamp the network
        return flat_obs.astype(np.float32)


# What each kind of space is built from.
_SPACE_FIELDS = {
    "Box": ("shape", "low", "high", "dtype"),
    "Discrete": ("n", "start", "dtype"),
    "MultiDiscrete": ("nvec", "start", "dtype"),
    "MultiBinary": ("n",),
    **dict.fromkeys(("Dict", "Tuple", "OneOf"), ()),
}


def _describe_space(space: Any, without: tuple[str, ...] = ()) -> dict[str, Any]:
    """A space as plain data, for a checkpoint."""
    (kind,) = (name for name in _SPACE_FIELDS if isinstance(space, getattr(gym.spaces, name)))
    described: dict[str, Any] = {"kind": kind}
    if kind == "Dict":
        described["spaces"] = [(cloned(key), _describe_space(part, without)) for key, part in space.items()]
    elif kind in ("Tuple", "OneOf"):
        described["spaces"] = [_describe_space(part, without) for part in space.spaces]
    for name in (name for name in _SPACE_FIELDS[kind] if name not in without):
        value = np.asarray(str(space.dtype) if name == "dtype" else getattr(space, name))
        is_one_bound = name in ("low", "high") and len(np.unique(value)) == 1  # an image has thousands
        described[name] = value.flat[0].item() if is_one_bound else value.tolist()
    return described


def _build_space(described: dict[str, Any]) -> gym.Space:
    kind, parts = described["kind"], described.get("spaces", [])
    settings = {name: described[name] for name in _SPACE_FIELDS[kind]}
    if kind == "Dict":
        return gym.spaces.Dict([(key, _build_space(part)) for key, part in parts])
    if kind == "Box":
        settings |= {
            end: np.full(settings["shape"], settings[end], settings["dtype"]) for end in ("low", "high")
        }
    return getattr(gym.spaces, kind)(*([map(_build_space, parts)] if parts else []), **settings)


def _check_spaces(checkpoint: dict[str, Any], spaces: dict[str, Any], args: Args) -> None:
    """Weights of the right shape are not enough: each input and output must still mean the same."""
    for side, saved in checkpoint.get("spaces", {}).items():  # format 1 has none
        if saved != spaces.get(side, saved):
            old, new = _build_space(saved), _build_space(spaces[side])
            change = f"the run's {side} space was {old}, and this env's is {new}"
            layouts = [_describe_space(space, without=("low", "high", "dtype")) for space in (old, new)]
            chosen = args.init_from or not _is_own_env(checkpoint, args)
            if layouts[0] != layouts[1] or (side == "action" and not chosen):
                raise RunError(change)
            notify(change)


def check_observation_space(space: gym.Space) -> bool:
    """Refuse what has no fixed size. Returns whether the space holds an image."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple | gym.spaces.OneOf):
        parts = space.values() if isinstance(space, gym.spaces.Dict) else space.spaces
        return sum(check_observation_space(part) for part in parts) > 0
    if space.shape is None:
        raise RunError(f"{type(space).__name__} observations are not supported: encode them with --wrappers")
    return len(space.shape) >= 2 and space.dtype == np.uint8 and math.prod(space.shape) >= 1024


def check_step_api(env: gym.Env) -> None:
    """Try one step, since an env written for the old Gym fails obscurely inside wrappers."""
    reset_rule = "old Gym API: the env's reset(seed=None, options=None) must return (obs, info)"
    try:
        inspect.signature(env.reset).bind(seed=0, options=None)
    except TypeError as error:
        raise RunError(reset_rule) from error
    first = env.reset(seed=0, options=None)
    if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)):
        raise RunError(reset_rule)
    env.action_space.seed(0)
    outcome = env.step(env.action_space.sample())
    if len(outcome) != 5:
        raise RunError("old Gym API: the env's step must return (obs, reward, terminated, truncated, info)")
    if np.asarray(outcome[1]).size != 1 or outcome[1] is None:
        raise RunError(f"the env's reward must be one number, not {outcome[1]!r}")


def _conform(space: Any, obs: Any) -> Any:
    """The observation in its space's own types. Flattening would silently mangle one that does not fit."""
    if type(obs) is np.ndarray and type(space) is gym.spaces.Box:
        if obs.dtype == space.dtype and obs.shape == space.shape:
            return obs
    elif type(space) is gym.spaces.Discrete and space.contains(obs):
        return obs
    with suppress(TypeError, ValueError, LookupError, OverflowError), np.errstate(all="ignore"):
        if isinstance(space, gym.spaces.Dict):
            return {key: _conform(space[key], obs[key]) for key in {*space, *obs}}
        if isinstance(space, gym.spaces.Tuple):
            return tuple(_conform(*pair) for pair in zip(space, obs, strict=True))
        if isinstance(space, gym.spaces.OneOf):
            return obs[0], _conform(dict(enumerate(space.spaces))[obs[0]], obs[1])
        values, size = np.asarray(obs), math.prod(space.shape)
        if values.size != size:
            raise RunError(
                f"an observation has {values.size} numbers, but its space declares {size}: {space}"
            )
        cast = values.astype(space.dtype).reshape(space.shape)
        shapes = {values.squeeze().shape, cast.squeeze().shape} - {(size,)}  # flat is fine, transposed is not
        is_exact = space.dtype.kind == "f" or (cast.ravel() == values.ravel()).all()
        if len(shapes) < 2 and is_exact and (isinstance(space, gym.spaces.Box) or space.contains(cast)):
            return cast
    with np.printoptions(threshold=20):
        raise RunError(f"an observation does not fit its space, {space}: {obs!r}")


def _split_batch(space: Any, obs: Any) -> list[Any] | None:
    """A batch's observations, or None if this is one. A batch of a Dict is a dict of batches."""
    part: Any = space
    values = obs
    with suppress(TypeError, ValueError, LookupError):
        while isinstance(part, gym.spaces.Dict | gym.spaces.Tuple):
            key: Any = next(iter(part)) if isinstance(part, gym.spaces.Dict) else 0
            part, values = part[key], values[key]
        if np.ndim(values) == len(part.shape) + 1:
            return list(gym.vector.utils.iterate(gym.vector.utils.batch_space(space), obs))
    return None


class FlatEnv(gym.Wrapper):
    """Gives flat observations, plain rewards, and from `info` only the numbers that are to be logged."""

    def __init__(self, env: gym.Env, log_info: tuple[str, ...] = ()) -> None:
        super().__init__(env)
        self.space, self.size = env.observation_space, gym.spaces.flatdim(env.observation_space)
        self.observation_space, self.log_info = gym.spaces.flatten_space(self.space), log_info
        self._flatten: Callable = gym.spaces.flatten.dispatch(type(self.space))
        self._plain = (self.space.shape, self.space.dtype) if type(self.space) is gym.spaces.Box else None

    def flatten(self, obs: Any) -> np.ndarray:
        """A copy, since the env may reuse its array."""
        if type(obs) is np.ndarray and (obs.shape, obs.dtype) == self._plain:  # the usual case, sooner
            return obs.flatten()
        return self._flatten(self.space, _conform(self.space, obs))

    def reset(self, **options: Any) -> tuple[np.ndarray, dict]:
        return self.flatten(self.env.reset(**options)[0]), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        numbers = _pick_numbers(info, self.log_info) if self.log_info else {}
        reward = reward if isinstance(reward, float) else np.asarray(reward).item()
        return self.flatten(obs), float(reward), bool(terminated), bool(truncated), numbers


def _pick_numbers(info: dict[str, Any], keys: tuple[str, ...]) -> dict[str, float]:
    """NaN stands for a value that is missing, or is no number."""
    numbers = dict.fromkeys(keys, math.nan)
    for key in keys:
        with suppress(KeyError, TypeError, ValueError):
            numbers[key] = float(np.asarray(info[key]).item())
    return numbers


def make_flat_env(args: Args, learner_pid: int) -> gym.Env:
    if os.getpid() != learner_pid:  # an --async-envs worker leaves it to the learner to save and stop
        _on_stop_signals(signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return FlatEnv(make_env(args), args.log_info)


class SerialEnvs:
    """Steps envs in turn. Gymnasium's SyncVectorEnv would do, but takes longer than a small env itself."""

    def __init__(self, envs: list[gym.Env]) -> None:
        self.envs = envs

    def reset(self, seed: list[int]) -> tuple[np.ndarray, dict]:
        return np.array([env.reset(seed=own)[0] for env, own in zip(self.envs, seed, strict=True)]), {}

    def step(self, actions: np.ndarray) -> tuple:
        rows, final_obs, final_info = [], {}, {}
        for i, env in enumerate(self.envs):
            obs, reward, terminated, truncated, info = env.step(actions[i])
            if terminated or truncated:  # reset within the same step, so that no filler step is learnt from
                final_obs[i], final_info[i], obs = obs, info, env.reset()[0]
            rows.append((obs, reward, terminated, truncated))
        endings = {"final_obs": final_obs, "final_info": final_info} if final_obs else {}
        return *map(np.array, zip(*rows, strict=True)), endings

    def close(self) -> None:
        for env in self.envs:
            env.close()


class _ProcessEnvs:
    """SerialEnvs with a process for each env. Gymnasium's AsyncVectorEnv can hang when one fails."""

    def __init__(self, args: Args) -> None:
        self.pipes, self.processes = [], []
        spec = gym.registry.get(args.env_id)  # a worker that starts afresh has not seen it registered
        for seed in _hash_seeds([args.seed], args.num_envs, stream=3):
            pipe, other_end = multiprocessing.Pipe()
            # Pickled by value, since a worker that starts afresh cannot import a notebook's functions.
            serve: Any = partial(_serve_env, args, spec, seed, os.getpid())
            serve = gym.vector.utils.CloudpickleWrapper(serve)
            process = multiprocessing.Process(target=methodcaller("fn", other_end), args=[serve], daemon=True)
            with other_end:
                process.start()
            self.pipes.append(pipe)
            self.processes.append(process)

    def reset(self, seed: list[int]) -> tuple[np.ndarray, dict]:
        return np.concatenate([obs for obs, _ in self._ask("reset", seed)]), {}

    def step(self, actions: np.ndarray) -> tuple:
        *columns, ends = zip(*self._ask("step", actions), strict=True)
        endings = {key: {i: end[key][0] for i, end in enumerate(ends) if end} for key in max(ends, key=len)}
        return *map(np.concatenate, columns), endings

    def _ask(self, method: str, inputs: list[int] | np.ndarray) -> Iterator[tuple]:
        for i, pipe in enumerate(self.pipes):
            with suppress(OSError):  # its last words say more
                pipe.send((method, inputs[i : i + 1]))
        for i, (pipe, process) in enumerate(zip(self.pipes, self.processes, strict=True)):
            try:
                answer = pipe.recv() if pipe.poll(_WORKER_PATIENCE) else f"hung for {_WORKER_PATIENCE} s"
            except (EOFError, OSError):
                process.join(2)
                answer = f"died with exit status {process.exitcode}"
            if isinstance(answer, str):
                raise _WorkerError(f"the --async-envs worker of env {i} {answer}")
            yield answer

    def close(self) -> None:
        for pipe in self.pipes:
            with suppress(OSError), pipe:
                pipe.send(None)
        deadline = time.monotonic() + 2
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()


def _serve_env(args: Args, spec: EnvSpec | None, seed: int, learner_pid: int, pipe: Connection) -> None:
    def die_with_learner() -> None:
        learner.join()
        os._exit(1)

    learner: Any = multiprocessing.parent_process()
    threading.Thread(target=die_with_learner, daemon=True).start()
    multiprocessing.current_process().daemon = False  # so that the env may start processes of its own
    torch.set_num_threads(1)  # torch's thread pool does not survive a fork
    seed_everything(seed)  # or every worker would draw the same numbers from the global generators
    gym.registry.update({spec.id: spec} if spec else {})
    try:
        with closing(SerialEnvs([make_flat_env(args, learner_pid)])) as env:
            for method, inputs in iter(pipe.recv, None):
                if method == "reset":
                    seed_everything(inputs[0])
                pipe.send(getattr(env, method)(inputs))
    except Exception as error:
        with suppress(OSError):  # the learner has left, and needs no reason
            pipe.send(f"failed: {error}" if isinstance(error, RunError) else f"raised {error!r}")
            if not isinstance(error, RunError):
                traceback.print_exc()


class Envs:
    """N envs that take and give clean arrays, and keep the score of their episodes."""

    def __init__(self, args: Args) -> None:
        self.args = args
        self.translator = Translator(args)
        self.obs_size, self.action_size = self.translator.obs_size, self.translator.to_env_actions.size
        self.spaces = self.translator.spaces
        check_memory(args, bytes_per_step=8 * (self.obs_size + self.action_size) + 18)
        self.vector: SerialEnvs | _ProcessEnvs
        if args.async_envs:
            self.vector = _ProcessEnvs(args)
        else:
            self.vector = SerialEnvs([make_flat_env(args, os.getpid()) for _ in range(args.num_envs)])
        self.normalizers = {"obs": self.translator.moments, "return": RunningMoments()}
        self.finished: list[tuple[int, float, int]] = []  # step, return and length, until they are logged
        self.last_infos: dict[int, dict[str, float]] = {}  # of those episodes, by step

    def start(self, steps: int) -> None:
        """Begin new episodes, with `steps` already taken."""
        self.steps, size = steps, self.args.num_envs
        self.scores, self.lengths, self.discounted = np.zeros(size), np.zeros(size, int), np.zeros(size)
        seeds = _hash_seeds([self.args.seed, steps], size)
        self.obs = self._extremes = self.observe(self.vector.reset(seed=seeds)[0])

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Returns next_obs, rewards, terminated and truncated. Act on `self.obs`, which follows resets."""
        actions = self.translator.to_env_actions(actions)
        flat_obs, rewards, terminated, truncated, info = self.vector.step(actions)
        first_step = self.steps + 1
        self.steps += len(actions)
        check_finite(rewards, "reward", self.steps)
        self.scores += rewards
        self.lengths += 1
        if self.args.norm_reward:
            rewards = self.scale(rewards)
        next_obs = self.obs = self.observe(flat_obs)

        if "final_obs" in info:
            next_obs = next_obs.copy()
            for i, final_obs in info["final_obs"].items():
                check_finite(final_obs, "observation", self.steps)
                next_obs[i] = self.translator.to_inputs(final_obs)
                self.finished.append((first_step + i, float(self.scores[i]), int(self.lengths[i])))
                self.last_infos[first_step + i] = info["final_info"][i]
                self.scores[i] = self.lengths[i] = self.discounted[i] = 0
        return next_obs, rewards, terminated, truncated

    def observe(self, flat_obs: np.ndarray) -> np.ndarray:
        check_finite(flat_obs, "observation", self.steps)
        if self.args.norm_obs:
            self.normalizers["obs"].update(flat_obs.astype(np.float64))
        return self.translator.to_inputs(flat_obs)

    def scale(self, rewards: np.ndarray) -> np.ndarray:
        # Divide by the spread of the discounted return, so that values stay near 1. The
        # mean stays in: shifting every reward would change whether a long episode is worth having.
        self.discounted = self.args.gamma * self.discounted + rewards
        self.normalizers["return"].update(self.discounted)
        scaled = rewards / math.sqrt(self.normalizers["return"].var + 1e-8)
        return scaled.clip(-10, 10)  # so that one freak reward cannot swamp a batch

    def _advise(self, diagnostics: dict[str, float]) -> Iterator[str]:
        """Whatever would otherwise keep a run from learning without a word."""
        yield from self.translator.notices
        seen = np.vstack([self._extremes, self.obs])
        self._extremes = np.array([seen.min(0), seen.max(0)])
        if 0 < np.ptp(self._extremes, axis=0).max() < 1e-4 and not self.args.norm_obs:
            yield "the observations vary by less than 1e-4, too little to learn from; --norm-obs scales them"
        if diagnostics.get("value_loss", 0) > 1e7 and not self.args.norm_reward:
            yield "the returns are far too large for the critic to learn; --norm-reward scales them"

    def close(self) -> None:
        self.vector.close()


class Policy(nn.Module):
    """A trained agent with frozen statistics: `action = policy(raw_observation)`, or a batch of them."""

    def __init__(self, args: Args, checkpoint: dict[str, Any], with_env: bool = True) -> None:
        """`with_env` makes the env, and checks it. Otherwise the saved spaces serve."""
        super().__init__()
        self.translator = Translator(args, None if with_env else checkpoint["spaces"])
        self.agent, self.device = make_agent(self.translator, replace(args, ortho_init=False)), args.device
        restore(checkpoint, self.agent, {"obs": self.translator.moments})
        _check_spaces(checkpoint, self.translator.spaces, args)

    @torch.inference_mode()
    def forward(self, obs: Any, deterministic: bool = False) -> Any:
        space, device = self.translator.space, next(self.parameters()).device
        batch = _split_batch(space, obs)
        rows = np.array([gym.spaces.flatten(space, _conform(space, one)) for one in batch or [obs]])
        check_finite(rows, "the policy's input")
        noise = torch.zeros(1) if deterministic else self.agent.draw_noise(len(rows))
        actions = self.agent.act(
            torch.from_numpy(self.translator.to_inputs(rows)).to(device), noise.to(device)
        )
        env_actions = self.translator.to_env_actions(actions.cpu().numpy())
        return env_actions if batch else env_actions[0]

    def get_extra_state(self) -> Tensor:
        """This puts the normalizer in `state_dict()`, beside the weights."""
        return torch.tensor(np.array([self.translator.moments.mean, self.translator.moments.var]))

    def set_extra_state(self, state: Tensor) -> None:
        self.translator.moments.mean, self.translator.moments.var = state.cpu().numpy().copy()


def play_episodes(policy: Policy, seeds: list[int], args: Args, video: Path | None = None) -> list[float]:
    """The return of one evaluation episode per seed."""
    scores, cut = [0.0] * len(seeds), False
    env = make_env(args, render_mode="rgb_array") if video else make_env(args)
    space = env.observation_space
    with env, open_video(video, env.metadata.get("render_fps", 30)) as film:
        for episode, seed in enumerate(seeds):
            obs, _ = env.reset(seed=seed)
            for length in count(1):
                if film is not None:
                    film.append_data(env.render())
                action = policy(_conform(space, obs), args.deterministic)
                obs, reward, terminated, truncated, _ = env.step(action)
                scores[episode] += np.asarray(reward).item()
                if terminated or truncated or is_endless(env, length):
                    cut |= not (terminated or truncated)
                    break
    if cut:
        notify(CAP_NOTICE)
    return scores


def is_endless(env: gym.Env, length: int) -> bool:
    if length < EPISODE_CAP:
        return False
    while isinstance(env, gym.Wrapper) and not isinstance(env, gym.wrappers.TimeLimit):
        env = env.env
    return not isinstance(env, gym.wrappers.TimeLimit)


# ---- Compiling -----------------------------------------------------------------------------------
# For --compile. The functions above are traced as they stand, so your edits are what gets compiled.

_TRACEABLE_TORCH = "2.13."  # `_trace` needs private parts of torch, and is tested with this version


@cache  # wrapping anew for each update would cost a fifth of a small one's time
def compiled(function: Any) -> Any:
    with suppress(AttributeError):  # torch 2.10 does without
        torch._dynamo.config.trace_autograd_ops = True  # so that backward() joins the same graph
    options: Any = {"triton.cudagraphs": True, "fallback_random": True}
    return torch.compile(function, dynamic=False, options=options)


def _small_addmm(bias: Tensor, rows: Tensor, weight: Tensor, **scales: float) -> Any:
    """A linear layer on a few rows, as loops that fuse with their neighbours. BLAS takes longer to start."""
    if scales or len(rows) > 8 or weight.numel() > 20_000:
        return NotImplemented
    return bias + (rows[:, None] * weight.T).sum(2)


def _build_graph(function: Callable, examples: list[Tensor]) -> Callable[[list[Tensor]], list[Tensor]]:
    make_fx = import_module("torch.fx.experimental.proxy_tensor").make_fx
    inductor, kernels = import_module("torch._inductor.compile_fx"), []
    traced = make_fx(function, {torch.ops.aten.addmm.default: _small_addmm}, "fake")(*examples)
    signature = (len(examples), len(traced.graph.output_node().args[0]))

    def keep_kernel(module: Any, inputs: list, **named: Any) -> Any:
        is_plain = (len(inputs), len(module.graph.output_node().args[0])) == signature
        kernel = inductor.compile_fx_inner(module, inputs, **named)
        kernels.extend([kernel.current_callable] * is_plain)
        return kernel

    options = dict.fromkeys(("cpp_wrapper", "fallback_random", "cpp.use_decompose_tanh"), True)
    with torch._functorch.config.patch(enable_autograd_cache=False):  # or the kernel would not pass by us
        wrapped = inductor.compile_fx(traced, examples, keep_kernel, options | {"size_asserts": False})
    # torch's wrappers take longer than a small kernel, and only a graph that they have reshaped needs them.
    return kernels[0] if kernels else lambda tensors: wrapped(*tensors)


def _trace(function: Callable, agent: Agent, inputs: tuple) -> Callable[[list[Tensor]], Any]:
    """`function(agent, *inputs)` and any backward pass in it, as one C++ call on the inputs' tensors."""
    if not torch.__version__.startswith(_TRACEABLE_TORCH) or not next(agent.parameters()).is_cpu:
        raise RuntimeError(f"tracing is for the CPU and torch {_TRACEABLE_TORCH}x")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise RuntimeError("a graph cannot exchange gradients")
    weights: dict[str, Tensor] = dict(agent.named_parameters()) | dict(agent.named_buffers())
    leaves, layout = pytree.tree_flatten(inputs)
    learns, results, learners = torch.is_grad_enabled(), [], list[Tensor]()

    def on_tensors(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        own = {name: next(given).detach().requires_grad_(w.requires_grad) for name, w in weights.items()}
        rebuilt = layout.unflatten([leaf if isinstance(leaf, Args) else next(given) for leaf in leaves])
        with torch.nn.utils.stateless._reparametrize_module(agent, own, tie_weights=True):
            outputs, shape = pytree.tree_flatten(function(agent, *rebuilt))
        results.append(shape)
        gradients = {name: weight.grad for name, weight in own.items() if weight.grad is not None}
        learners.extend(weights[name] for name in gradients)
        return [tensor.clone() for tensor in (*gradients.values(), *outputs)]

    with torch.inference_mode(False), torch.set_grad_enabled(learns):
        state = [weight.detach() for weight in weights.values()]
        examples: Any = [*state, *(leaf.clone() for leaf in leaves if not isinstance(leaf, Args))]
        graph = _build_graph(on_tensors, examples)

    def run(tensors: list[Tensor]) -> Any:
        outputs = graph(state + tensors)
        for weight, gradient in zip(learners, outputs, strict=False):
            weight.grad = gradient if weight.grad is None else weight.grad + gradient
        return results[0].unflatten(outputs[len(learners) :])

    is_one_tensor = results[0].is_leaf() and not learners  # as an action is, where every call counts
    return (lambda tensors: graph(state + tensors)[0]) if is_one_tensor else run


def _tensors_in(inputs: Any) -> list[Tensor]:
    """The leaves that pytree would give, less the settings, in a fraction of its time."""
    tensors = []
    for part in inputs.values() if isinstance(inputs, dict) else inputs:
        if isinstance(part, Tensor):
            tensors.append(part.contiguous())
        elif isinstance(part, tuple | list | dict):
            tensors += _tensors_in(part)
        elif not isinstance(part, Args):
            raise TypeError(f"a graph cannot take a {type(part).__name__}")
    return tensors


class _Compiler:
    """Runs one agent's gradient and passes as traced graphs, or else the next best way."""

    def __init__(self, agent: Agent, args: Args) -> None:
        self.agent, self.args = agent, args
        self.is_tracing = self.sizes_vary = False
        self.graphs: dict[tuple, Callable] = {}
        self.passes: dict[Callable, tuple[list, Callable]] = {}
        self.fallback: Callable[[Callable], Callable] | None = None
        scopes = [globals(), vars(args), *map(vars, agent.modules())]
        self.numbers = [(s, key) for s in scopes for key in s if type(s[key]) in (int, float, bool, NoneType)]
        scopes = [scope for part in agent.modules() for scope in (part._parameters, part._buffers)]
        self.weights = [(scope, key) for scope in scopes for key in scope if scope[key] is not None]
        self.frozen = self.constants()

    def __deepcopy__(self, _memo: object) -> None:
        """A copy of the agent has weights of its own, so it gets none of these graphs."""

    def constants(self) -> list[object]:
        """What a graph holds fixed: Python's numbers, and where the weights lie."""
        return [scope[key] for scope, key in self.numbers] + [s[key].data_ptr() for s, key in self.weights]

    def learn(self, function: Callable, inputs: tuple) -> Any:
        # A float becomes a tensor, or each new value of an annealed one would be compiled anew.
        inputs = tuple(torch.tensor(x, device=self.args.device) if type(x) is float else x for x in inputs)
        if not self.fallback:
            try:
                tensors = _tensors_in(inputs)
                key = (function, *[(tensor.shape, tensor.dtype) for tensor in tensors])
                if key not in self.graphs and len(self.graphs) < 2:  # an uneven split gives two sizes
                    self.graphs[key] = self.trace(function, inputs)
                if self.constants() != self.frozen:
                    raise RuntimeError("a number or a weight that the graph holds fixed has changed")
            except Exception as error:  # whatever an edit does that cannot be traced
                self.fall_back(error)
            else:
                if key in self.graphs:
                    return self.graphs[key](tensors)
                if not self.sizes_vary:
                    notify("the minibatches keep changing size, so --compile cannot speed up the update")
                self.sizes_vary = True
                return function(self.agent, *inputs)
        assert self.fallback
        return cloned(self.fallback(function)(self.agent, *inputs))  # a CUDA graph reuses its outputs

    def infer(self, method: Callable, agent: Agent, *inputs: Any, **named: Any) -> Any:
        """A pass with no gradient. Only the first shapes that a method meets are worth a graph."""
        if agent is self.agent and not (self.fallback or named or self.is_tracing or torch.is_grad_enabled()):
            try:
                tensors = _tensors_in(inputs)
                shapes = [(tensor.shape, tensor.dtype) for tensor in tensors]
                if method not in self.passes:
                    self.passes[method] = shapes, self.trace(method, inputs)
            except Exception as error:
                self.fall_back(error)
            else:
                traced_shapes, graph = self.passes[method]
                if shapes == traced_shapes:
                    return graph(tensors)
        return method(agent, *inputs, **named)

    def trace(self, function: Callable, inputs: tuple) -> Callable:
        self.is_tracing = True
        try:
            return _trace(function, self.agent, pytree.tree_map_only(Tensor, Tensor.contiguous, inputs))
        finally:
            self.is_tracing = False

    def fall_back(self, error: Exception) -> None:
        try:
            torch.compile(lambda x: x + 1)(torch.zeros(1, device=self.args.device))
        except RuntimeError:
            self.fallback = lambda function: function
            notify("--compile needs a working C++ compiler, or Triton on a GPU; training without it")
        else:
            self.fallback, reason = compiled, str(error).strip().partition("\n")[0]
            notify(f"--compile is using torch.compile: {reason}")


def _hurry_adam(optimizer: Any) -> None:
    """Call Adam's kernel directly. On a small network, torch's checks around it take longer than it does."""
    full_step, one = optimizer.step, torch.tensor(1.0)

    def step(_self: object, closure: Callable | None = None) -> object:
        group, *others = optimizer.param_groups
        weights = group["params"]
        gradients, saved = [weight.grad for weight in weights], list(map(optimizer.state.get, weights))
        is_plain = group["fused"] and not (others or group["amsgrad"] or group["decoupled_weight_decay"])
        has_extras = closure or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        is_ready = all(saved) and weights[0].is_cpu and NoneType not in map(type, gradients)
        if has_extras or not (is_plain and is_ready):
            return full_step(closure)
        means, squares, steps = ([own[name] for own in saved] for name in ("exp_avg", "exp_avg_sq", "step"))
        settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
        settings["beta1"], settings["beta2"] = group["betas"]
        with torch.no_grad():
            torch._foreach_add_(steps, [one] * len(steps))
            return torch._fused_adam_(weights, gradients, means, squares, [], steps, **settings)

    def zero_grad(set_to_none: bool = True) -> None:
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            weight.grad = None if set_to_none or weight.grad is None else weight.grad.zero_()

    is_untouched = type(optimizer) is torch.optim.Adam and "step" not in vars(optimizer)  # by a scheduler
    if is_untouched and torch.__version__.startswith(_TRACEABLE_TORCH):
        optimizer.step, optimizer.zero_grad = MethodType(step, optimizer), zero_grad


def _compilable(function: Any) -> Any:
    """Leave `function(agent, ..., args)` as it is, unless --compile is given."""

    @wraps(function)
    def dispatch(agent: Any, *inputs: Any, **named: Any) -> Any:
        args = next((value for value in inputs if isinstance(value, Args)), None)
        if named or not (args and args.compile):
            return function(agent, *inputs, **named)
        if getattr(agent, "_compiler", None) is None or agent._compiler.args is not args:
            agent._compiler = _Compiler(agent, args)
            for name in ("act", "forward", "value"):
                method = getattr(type(agent), name)
                setattr(agent, name, MethodType(partial(agent._compiler.infer, method), agent))
        return agent._compiler.learn(function, inputs)

    return dispatch


_critic_gradient = _compilable(_critic_gradient)


# ---- Runs ----------------------------------------------------------------------------------------
# Folders, logs, checkpoints and the command line. Nothing below is part of the algorithm.

SCRIPT = "trpo"  # written into checkpoints, so that a renamed copy of this file still opens them
FORMAT_VERSION = 2
# These belong to one command, and never carry over from a saved run.
SOURCES = {"run_dir", "resume", "init_from", "eval", "config"}
# These do not affect what is learnt, so a resumed run may change them.
FREE_SETTINGS = {
    *("total_timesteps", "checkpoint_every", "eval_episodes", "deterministic", "capture_video"),
    *("eval_every", "stop_at_return", "log_info", "quiet"),
    *("device", "num_threads", "torch_deterministic", "async_envs", "compile"),
    *("track", "wandb_project_name", "wandb_entity", "wandb_group"),
}
_ENV_SETTINGS = {"env_id", "env_kwargs", "wrappers", "max_episode_frames"}
# Every other number need only be finite and not negative.
POSITIVE_SETTINGS = {
    *("total_timesteps", "num_steps", "num_threads", "adam_eps", "max_grad_norm"),
    *("num_envs", "num_minibatches", "update_epochs"),
    *("hidden_sizes", "max_kl", "cg_iters", "fisher_stride", "line_search_steps"),
}
_NON_NEGATIVE_SETTINGS = {
    *("seed", "learning_rate", "ent_coef", "vf_coef", "cg_damping", "penalty_coef"),
    *("eval_episodes", "eval_every", "checkpoint_every"),
}
_LOG_COLUMNS = {
    "episodes.csv": ["global_step", "return", "length"],
    "evaluations.csv": ["global_step", "mean_return", "std_return"],
}
_JSON_TYPES = (int, bool, float, str, dict, list, tuple, NoneType)
_Callback = Callable[[int, dict[str, float], Policy], object]


class RunError(Exception):
    """A fault that the user can put right. The command line prints it with no traceback."""


class _WorkerError(RunError, ConnectionError):
    """Another process failed, so the weights here are sound and worth saving."""


def notify(message: str) -> None:
    print(f"note: {message}", file=sys.stderr, flush=True)


def _say(text: str, end: str = "\n") -> None:
    """Print. If nobody reads any more, as after `| head`, save and stop as a signal would have us."""
    is_stopping = sys.exception() is not None
    try:
        print(text, end=end, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not is_stopping:
            raise SystemExit(141) from None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _format_return(score: float) -> str:
    return f"{score:.1f}" if abs(score) >= 10 else str(float(f"{score:.3g}"))


def check_finite(values: Any, what: str, step: int | None = None) -> None:
    # A NaN fails both tests. The first is the quicker, and nearly always settles it.
    if not (float(np.vdot(values, values)) < 1e38 or float(np.abs(values).max()) < 3.4e38):
        fault = "too large for float32" if np.isfinite(values).all() else "NaN or infinite"
        raise RunError(f"{what} is {fault}" + ("" if step is None else f" at step {step}"))


def check_learning(args: Args) -> None:
    batch_size = args.num_envs * args.num_steps
    batch = f"--num-envs {args.num_envs} x --num-steps {args.num_steps} = {batch_size} steps"
    if args.total_timesteps < batch_size:
        raise RunError(f"--total-timesteps {args.total_timesteps:.0f} is less than one batch: {batch}")
    if batch_size < max(args.num_minibatches, 2):  # a lone advantage would be standardized to 0
        raise RunError(f"{batch}, fewer than 2 or than --num-minibatches {args.num_minibatches}")


def check_ranges(args: Args) -> None:
    """Settings that you add are yours to check, unless you list them above."""
    sizes = POSITIVE_SETTINGS | _NON_NEGATIVE_SETTINGS
    for name, setting in plain(args).items():
        for value in setting if isinstance(setting, list) else [setting]:
            if not isinstance(value, int | float):
                continue
            for broken, rule in [
                (value != value or (name in sizes and not value < 2**63), "finite and under 2^63"),
                (name == "init_log_std" and not abs(value) < 40, "between -40 and 40"),
                (name in ("gamma", "gae_lambda") and not 0 <= value <= 1, "between 0 and 1"),
                (name in POSITIVE_SETTINGS and value <= 0, "positive"),
                (name in sizes and value < 0, "0 or more"),
            ]:
                if broken:
                    raise RunError(f"{flag(name)} must be {rule}, not {value}")


def check_memory(args: Args, bytes_per_step: int) -> None:
    # Allocating is no test: the system promises memory freely, then kills the run when it is used.
    num_envs, widths = vars(args).get("num_envs", 1), vars(args).get("hidden_sizes", ())
    envs = f"--num-envs {num_envs} x " if "num_envs" in vars(args) else ""
    # Rough sizes. A rollout passes through the network whole; each weight has a dozen copies, and a twin.
    per_env = args.num_steps * (bytes_per_step + 8 * max(widths, default=0)) + 100_000
    weights = sum(fan_in * fan_out for fan_in, fan_out in pairwise([bytes_per_step // 8, *widths]))
    needs = {
        f"a rollout of {envs}--num-steps {args.num_steps}": num_envs * per_env,
        f"--hidden-sizes {' '.join(map(str, widths))}": 100 * weights,
    }
    for what, size in sorted(needs.items(), key=lambda need: -need[1]):
        if sys.platform != "win32" and size > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
            raise RunError(f"{what} needs {size / 1e9:,.1f} GB, more than this machine's memory")


def device_works(device: str) -> bool:
    with suppress(RuntimeError, AssertionError, ImportError):
        return torch.zeros(1, device=device).item() == 0
    return False


def check_encoder() -> None:
    try:
        import_module("imageio")
        import_module("imageio_ffmpeg").get_ffmpeg_exe()
    except (ImportError, RuntimeError) as error:
        raise RunError("--capture-video needs an encoder: pip install imageio imageio-ffmpeg") from error


def open_video(path: Path | None, fps: float) -> AbstractContextManager:
    if path is None:
        return nullcontext()
    with writing_to(path):
        path.parent.mkdir(exist_ok=True)
    return import_module("imageio").get_writer(path.resolve(), fps=fps, macro_block_size=2)


def check_video(args: Args) -> None:
    """Draw one frame now, rather than find out after hours of training that it cannot be done."""
    check_encoder()
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
    try:
        with make_env(args, render_mode="rgb_array") as env:
            env.reset(seed=0)
            if np.asarray(env.render()).ndim != 3:
                raise ValueError("render() returns no image")
    except Exception as error:  # graphics drivers raise errors of every type
        hint = "classic envs need pygame-ce, and MuJoCo with no screen needs EGL or MUJOCO_GL=osmesa"
        raise RunError(f"--capture-video cannot film {args.env_id}: {error} ({hint})") from error


def _new_args(cls: type[Args], **given: object) -> Args:
    args = object.__new__(cls)
    object.__setattr__(args, "_given", frozenset(given))
    return args


def _set_setting(args: Any, name: str, value: object) -> None:
    if name in vars(args) and name != "_given":
        args._given |= {name}
    object.__setattr__(args, name, value)


# Args remember which settings were passed or assigned, since a saved run or a config supplies the rest.
Args.__new__, Args.__setattr__ = _new_args, _set_setting  # type: ignore[assignment, method-assign]


def plain(args: Args) -> dict[str, Any]:
    """The settings as JSON holds them, which is also what a checkpoint can load safely."""

    def simplify(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray | Tensor):
            return value.tolist()
        return value.value if isinstance(value, Enum) else os.fspath(value)

    settings = asdict(args)
    for name, value in settings.items():
        try:
            settings[name] = json.loads(json.dumps(value, default=simplify))
        except TypeError as error:
            raise RunError(f"settings must be plain numbers, text, lists or dicts: {name}={value}") from error
    return settings


def to_args(settings: dict[str, Any], kind: Any = Args) -> Args:
    """The inverse of `plain`. A setting newer than the saved run takes its default."""
    values, hints = {}, get_type_hints(kind)
    for setting in fields(kind):
        name, value = setting.name, settings.get(setting.name, setting.default)
        if setting.init and value is not setting.default:
            try:
                values[name] = value if value == setting.default else _as_type(value, hints[name])
            except (TypeError, ValueError, OverflowError) as error:
                expected = inspect.formatannotation(hints[name])
                raise RunError(f"{flag(name)} must be {expected}, not {value!r}") from error
    return kind(**values)


def _as_type(value: Any, hint: Any) -> Any:
    kind, options = get_origin(hint) or hint, get_args(hint)
    if kind in (UnionType, Union):
        for option in options:
            with suppress(TypeError, ValueError):
                return _as_type(value, option)
    elif is_dataclass(kind):
        return to_args(dict(value), kind)
    elif isinstance(kind, type) and issubclass(kind, Enum | Path):
        return kind(value)
    elif kind in (tuple, list) and isinstance(value, list | tuple):
        item = options[0] if len(set(options) - {...}) == 1 else Any
        return kind(_as_type(part, item) for part in value)
    elif kind in (int, bool) and kind(value) == value:
        return kind(value)
    elif kind is Literal:
        return options[options.index(value)]
    elif kind not in _JSON_TYPES or isinstance(value, int | float if kind is float else kind):
        return value
    raise ValueError(value)


def _override(base: dict[str, Any], args: Args, given: set[str], folder: Path | None) -> Args:
    """`base` with the given settings on top. If it is a run's, `folder` says whose."""
    asked = plain(args)
    settings = asked | base | {name: asked[name] for name in given}
    if "env_kwargs" in settings and settings["env_id"] != base.get("env_id", settings["env_id"]):
        settings["env_kwargs"] = asked["env_kwargs"]
    elif "env_kwargs" in settings:
        settings["env_kwargs"] = base.get("env_kwargs", {}) | asked["env_kwargs"]
    merged = to_args(settings, type(args))
    if folder:
        _check_saved_code(merged, set(base) - given, folder)
    return merged


def _find_config(name: str) -> Path:
    """A file, or else one of the presets that are installed with onefile-rl."""
    if Path(name).is_file() or not re.fullmatch(r"[\w-]+", name):
        return Path(name)
    package = find_spec("onefile_rl")
    if not (package and package.origin):
        raise RunError(f"--config {name}: no such file, and a preset needs onefile-rl installed, or its path")
    files = sorted(Path(package.origin).parent.glob(f"presets/{SCRIPT}/*.toml"))
    presets = {file.stem: file for file in files}
    if name.lower() not in presets:
        raise RunError(
            f"--config {name}: no such file or preset ({SCRIPT}.py has {', '.join(presets) or 'none'})"
        )
    return presets[name.lower()]


def _apply_config(args: Any) -> Args:
    """The settings of a TOML file or of a run's config.json, overridden by those that were given."""
    path, known = _find_config(args.config), plain(args)
    is_runs = path.suffix.lower() == ".json"
    try:
        written = dict((json.loads if is_runs else tomllib.loads)(path.read_text(encoding="utf-8-sig")))
        settings = {key.lower().replace("-", "_"): value for key, value in written.items()}
        if len(settings) < len(written):
            raise ValueError("it has one setting twice, in different spellings")
        for name, value in list(settings.items()):
            if is_runs and name in SOURCES | {"versions"}:
                del settings[name]
            elif name not in known:
                guesses = "".join(f"; did you mean {guess}?" for guess in get_close_matches(name, known, 1))
                raise ValueError(f"{SCRIPT}.py has no setting {name}{guesses}")
            elif value == "None" and not is_runs:  # TOML has no word for it
                settings[name] = None
        to_args(settings, type(args))
    except (OSError, TypeError, ValueError, RunError) as error:
        raise RunError(f"--config {path}: {getattr(error, 'strerror', error)}") from error
    merged = _override(settings, args, set(args._given), path.parent if is_runs else None)
    object.__setattr__(merged, "_given", args._given | set(settings))
    return merged


def merge_saved_settings(args: Args, folder: str) -> Args:
    """The saved run's settings, overridden by those that were given."""
    checkpoint = load_checkpoint(folder)
    saved, asked, defaults = checkpoint["args"], plain(args), plain(Args())
    if args.resume and "mean_return" in checkpoint:
        raise RunError(
            f"resuming {folder} would overwrite that best policy: use --init-from, or resume its run"
        )
    if args.resume and (foreign := sorted(set(saved) - set(asked))):
        unknown = ", ".join(map(flag, foreign))
        raise RunError(f"this script cannot restore {unknown}: resume {folder} with the copy that wrote it")
    old = plain(to_args(saved, type(args)))
    changed_defaults = {name for name in defaults if asked[name] != defaults[name]}
    given = set(attrgetter("_given")(args)) | SOURCES | changed_defaults
    if not args.resume:
        given |= FREE_SETTINGS - {"total_timesteps"}
    elif not device_works(old["device"]):
        given.add("device")
    merged = _override(old, args, given & set(asked), Path(folder))

    new = plain(merged)
    changed = {name for name in old if old[name] != new[name]} - SOURCES - FREE_SETTINGS
    for name in sorted(changed & {"norm_obs", "activation"}) if args.init_from else []:
        raise RunError(f"{flag(name)} cannot change: the weights in {folder} expect {old[name]}")
    refused = changed - ({"seed", *_ENV_SETTINGS} if args.eval else set())
    if refused and not args.init_from:
        changes = ", ".join(f"{flag(name)} from {old[name]} to {new[name]}" for name in sorted(refused))
        raise RunError(f"a saved run cannot change {changes}; use --init-from to start a new run from it")
    return merged


def _is_own_env(checkpoint: dict[str, Any], args: Args) -> bool:
    saved, asked = plain(to_args(checkpoint["args"], type(args))), plain(args)
    return all(saved[name] == asked[name] for name in _ENV_SETTINGS & set(asked))


def prepare(args: Args, training: bool = True) -> Args:
    """Complete and check the settings, then set up torch and the random streams."""
    if args.config is not None:
        args = _apply_config(args)
    if training and args.eval:
        raise RunError("train() does not take eval: call evaluate(folder) or load_policy(folder)")
    sources = [folder for folder in (args.resume, args.init_from, args.eval) if folder is not None]
    if len(sources) > 1 or "" in sources:
        raise RunError("give one folder to one of --resume, --init-from and --eval")
    same_folder = args.resume or args.eval
    if same_folder and args.run_dir and Path(args.run_dir).resolve() != Path(same_folder).resolve():
        raise RunError("--run-dir is for a new run: --resume and --eval write into the saved run's folder")
    if sources:
        args = merge_saved_settings(args, sources[0])
    check_ranges(args)
    # NumPy's numbers become Python's. A dict reaches its user as it was given, though it is saved as JSON.
    dicts: Any = {name: value for name, value in vars(args).items() if isinstance(value, dict)}
    args = replace(to_args(plain(args), type(args)), **dicts)
    if args.eval_episodes == 0 and (args.eval or args.capture_video or args.eval_every):
        raise RunError("--eval-episodes 0 leaves nothing for --eval, --eval-every or --capture-video to do")
    if args.stop_at_return is not None and not args.eval_every:
        raise RunError("--stop-at-return needs --eval-every, whose evaluations it watches")
    if not device_works(args.device):
        raise RunError(f"--device {args.device} is not available here; try --device cpu")
    check_learning(args)
    if args.capture_video:
        check_video(args)
    torch.set_num_threads(args.num_threads)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    seed_everything(args.seed)
    return replace(args, total_timesteps=int(args.total_timesteps))


@contextmanager
def _random_streams_to_ourselves() -> Iterator[None]:
    """Runs in threads take turns, since they would draw from the same global streams."""
    # The lock lives beside the stream that it guards, where other scripts and copies find it too.
    lock = vars(torch.random).setdefault("_onefile_rl_lock", threading.RLock())
    if not lock.acquire(blocking=False):
        notify("waiting for another thread's run to end; use processes to train side by side")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _prepared(args: Args, training: bool = True) -> Iterator[Args]:
    with _random_streams_to_ourselves():
        yield prepare(args, training)


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)  # for envs that draw from these two global streams
    np.random.seed(seed % 2**32)


def _hash_seeds(entropy: list[int], number: int, stream: int | None = None, bits: int = 31) -> list[int]:
    """Hashed, since seed + i would give runs 1 and 2 most streams in common. Envs in C take 31 bits."""
    sequence = np.random.SeedSequence(entropy, spawn_key=[] if stream is None else [stream])
    return [seed % 2**bits for seed in sequence.generate_state(number).tolist()]


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from error


def write_atomically(path: Path, content: bytes) -> None:
    """A reader, or a run after a crash, finds the old file or the new one and never a part."""
    draft = path.with_name(path.name + ".tmp")
    with writing_to(path):
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=2).encode() + b"\n")


def _write_checkpoint(folder: Path, checkpoint: dict[str, Any]) -> None:
    content = io.BytesIO()
    try:
        torch.save(checkpoint, content)
        _unpack(content.getvalue())
    except Exception as error:  # better no new checkpoint than one that cannot be loaded
        advice = "keep only tensors, numbers, text, lists and dicts in each state_dict()"
        raise RunError(f"the checkpoint could not be read back, so it was not saved: {advice}") from error
    write_atomically(folder / "checkpoint.pt", content.getvalue())


def _unpack(content: bytes) -> dict[str, Any]:
    # torch.load checks no CRC, and zipfile does. Repacking lets torch see only bytes that passed.
    checked = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as saved, zipfile.ZipFile(checked, "w") as repacked:
        for name in saved.namelist():
            repacked.writestr(name, saved.read(name))
    checked.seek(0)
    return torch.load(checked, map_location="cpu", weights_only=True)


def load_checkpoint(folder: str | Path) -> dict[str, Any]:
    path, content = Path(folder) / "checkpoint.pt", b""
    with suppress(OSError):
        content = path.read_bytes() or b"empty"
    if not content:
        raise RunError(f"{folder} is not a run folder, which would hold a readable checkpoint.pt")
    try:
        checkpoint = _unpack(content)
        version, script = int(checkpoint["format_version"]), checkpoint["script"]
    except Exception as error:  # damaged files raise errors of every type
        raise RunError(f"{path} is truncated, damaged or not a checkpoint of this project") from error
    if version > FORMAT_VERSION:
        raise RunError(f"{path} has format {version}, newer than this script's {FORMAT_VERSION}: upgrade it")
    if script != SCRIPT:
        raise RunError(f"{path} was written by {script}.py, and this is {SCRIPT}.py")
    needed = {"args", "global_step", "agent", "optimizer", "normalizers", "rng"}
    if missing := needed.union(["spaces", "extra_state"] if version > 1 else []) - set(checkpoint):
        raise RunError(f"{path} is damaged: it lacks {', '.join(sorted(missing))}")
    return checkpoint


def restore(checkpoint: dict[str, Any], agent: Agent, normalizers: dict[str, Any]) -> None:
    saved = {name: tuple(tensor.shape) for name, tensor in checkpoint["agent"].items()}
    needed = {name: tuple(tensor.shape) for name, tensor in agent.state_dict().items()}
    misfits = [name for name in saved | needed if saved.get(name) != needed.get(name)][:3]
    if misfits:
        shapes = "; ".join(f"{n} is {saved.get(n, 'absent')}, needs {needed.get(n, 'none')}" for n in misfits)
        raise RunError(f"the saved weights' shapes do not fit this env and network: {shapes}")
    agent.load_state_dict(checkpoint["agent"])
    for name, moments in normalizers.items():
        moments.load_state_dict(checkpoint["normalizers"][name])


def cloned(state: Any) -> Any:
    """Like deepcopy for nested tensors, but cheap enough for every update, and free of NumPy's numbers."""
    if isinstance(state, Tensor):
        return state.clone()
    if isinstance(state, dict):
        return {key: cloned(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(cloned, state))
    return state.item() if isinstance(state, np.generic) else state


def create_folder(args: Args) -> Path:
    """Claim a folder that no other run has, even one started in the same instant."""
    labels = [re.sub(r"[^\w.-]", "-", label, flags=re.ASCII)[:60] for label in (args.env_id, args.exp_name)]
    stem = "__".join([*labels, str(args.seed), time.strftime("%Y%m%d-%H%M%S")])
    for attempt in count(1):
        folder = Path(args.run_dir or Path("runs", stem if attempt == 1 else f"{stem}-{attempt}"))
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            files = [folder / name for name in ("config.json", "checkpoint.pt", "episodes.csv")]
            if not any(file.exists() and file.stat().st_size for file in files):
                with suppress(FileExistsError):  # an empty config is from a run that never saved
                    files[0].touch(exist_ok=bool(args.run_dir))
                    break
        if args.run_dir:
            raise RunError(f"{folder} already holds a run: continue it with --resume, or change --run-dir")
    return folder


def _lock(folder: Path, resources: ExitStack) -> None:
    """Keep a second writer out. The lock is on the folder, since an editor may replace any file in it."""
    if sys.platform != "win32":
        fcntl, descriptor = import_module("fcntl"), os.open(folder, os.O_RDONLY)
        resources.callback(os.close, descriptor)
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RunError(f"another process is still training in {folder}") from None


def _tidy_log(path: Path, step: float) -> bytes:
    """A log's rows up to `step` in our own form, however a spreadsheet or an editor has saved them."""
    columns, kept = _LOG_COLUMNS.get(path.name, _LOG_COLUMNS["episodes.csv"]), []
    try:
        text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
        lines = [line for line in text.splitlines() if re.search(r"\w", line)] or [",".join(columns)]
        top = next((i for i, line in enumerate(lines) if all(name in line.lower() for name in columns)), None)
        if top is None:
            raise ValueError(f"no line names the columns {', '.join(columns)}")
        delimiter = csv.Sniffer().sniff(lines[top], ",;\t|").delimiter
        table = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter)]
        names = [name.lower() for name in table[top]]
        order = [names.index(name) for name in columns]
        order += [i for i in range(len(names)) if i not in order]  # columns that someone added stay
        for i, row in enumerate(table):
            cells = [row[j] if j < len(row) else "" for j in order]
            with suppress(ValueError):
                whole = re.fullmatch(r"(\d+)(\.00?)?", cells[0])  # 2.000 could be two thousand
                if whole and not any(row[len(names) :]) and all(map(math.isfinite, map(float, cells[:3]))):
                    kept += [[int(whole[1]), *cells[1:]]] * (int(whole[1]) <= step)
                    continue
            is_half_written = i == len(table) - 1 and not text.endswith("\n") and not all(cells[:3])
            if i > top and not is_half_written:  # above the header it is a title
                raise ValueError(f"{delimiter.join(row)!r} is not a row of plain numbers, as in 1024,-7.5,9")
    except (ValueError, csv.Error) as error:
        raise RunError(f"cannot read {path}: {error}; repair it, and save it as UTF-8 CSV") from error
    tidy = io.StringIO()
    header = columns + [table[top][i] for i in order[3:]]
    csv.writer(tidy, lineterminator="\n").writerows([header, *sorted(kept, key=itemgetter(0))])
    return tidy.getvalue().encode()


def open_episode_log(path: Path, step: float) -> io.BufferedRandom:
    """Open a log for more rows, without those that came after `step`."""
    write_atomically(path, _tidy_log(path, step))
    return path.open("a+b")


class _Log:
    """A CSV file that grows, even if someone opens it and saves it again meanwhile."""

    def __init__(self, path: Path, step: int) -> None:
        self.path, self.file = path, open_episode_log(path, step)
        self.as_left = self._stamp()

    def _stamp(self) -> tuple:
        return attrgetter("st_ino", "st_size", "st_mtime_ns")(self.path.stat()) if self.path.exists() else ()

    def append(self, rows: Sequence[tuple]) -> None:
        if self._stamp() != self.as_left:
            self.file.close()
            try:
                self.file = open_episode_log(self.path, math.inf)
            except RunError as error:
                self.file = self.path.open("a+b")
                self.file.write(b"\n")
                notify(f"{error}; new rows go at its end")
        self.file.write("".join(",".join(map(str, row)) + "\n" for row in rows).encode())
        self.file.flush()
        self.as_left = self._stamp()

    def close(self) -> None:
        self.file.close()


class _EventFile(RecordWriter):
    """Writes charts at once. TensorBoard's own thread is slower, and could not report a full disk to us."""

    def add_event(self, event: Any) -> None:
        self.write(event.SerializeToString())

    def get_logdir(self) -> str:
        return os.path.dirname(self._writer.name)


def _open_charts(folder: Path, step: int) -> SummaryWriter:
    while any(folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
        time.sleep(0.05)  # TensorBoard orders its files by the second in their names
    older = set(folder.glob("events.*"))
    # purge_step hides whatever an interrupted run logged after its checkpoint.
    writer: Any = SummaryWriter(str(folder.resolve()), purge_step=step + 1)
    writer.file_writer.event_writer.close()
    (path,) = set(folder.glob("events.*")) - older
    writer.file_writer.event_writer = _EventFile(path.open("ab"))
    return writer


def start_wandb(args: Args) -> Any:
    try:
        wandb = import_module("wandb")
        wandb.init  # noqa: B018 (a folder of old logs named wandb imports too)
    except (ImportError, AttributeError) as error:
        raise RunError("--track needs Weights & Biases: pip install wandb") from error
    try:
        names = {"project": args.wandb_project_name, "entity": args.wandb_entity, "group": args.wandb_group}
        tracker = wandb.init(**names, config=plain(args))
    except wandb.Error as error:
        raise RunError(f"--track: {error}") from error
    tracker.define_metric("*", step_metric="global_step")
    return tracker


class Progress:
    """One line that rewrites itself on a terminal, or a new line every ten seconds in a log."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.live = sys.stdout.isatty()
        self.recent_returns: deque[float] = deque(maxlen=100)
        self.next_time = 0.0

    def show(self, step: int, speed: float, diagnostics: dict[str, float]) -> None:
        if time.monotonic() < self.next_time and step < self.budget:
            return
        self.next_time = time.monotonic() + (0.2 if self.live else 10)
        time_left = timedelta(seconds=round(max(self.budget - step, 0) / speed))
        score = _format_return(fmean(self.recent_returns)) if self.recent_returns else "-"
        line = (
            f"{min(step / self.budget, 1):4.0%}  {time_left} left  return {score}  {speed:.0f} steps/s  "
            f"approx-KL {diagnostics['approx_kl']:.2g}  clip {diagnostics['clipfrac']:.2f}"
        )
        width = shutil.get_terminal_size().columns - 1
        _say(f"\r{line:{width}.{width}}" if self.live else line, end="" if self.live else "\n")

    def close(self) -> None:
        if self.live and self.next_time:
            self.next_time = 0.0
            _say("")


class Run:
    """A run's folder. Entering restores any saved state; leaving, even by Ctrl-C, saves."""

    def __init__(
        self,
        args: Args,
        budget: int,
        agent: Agent,
        optimizer: torch.optim.Optimizer,
        envs: Envs,
        callback: _Callback | None = None,
        extra_state: dict[str, Any] | None = None,
    ) -> None:
        self.args, self.agent, self.optimizer, self.envs = args, agent, optimizer, envs
        self.callback, self.extra_state = callback, extra_state or {}
        self._restore()
        self._start(budget)

    def _restore(self) -> dict[str, Any]:
        """Take up what --resume or --init-from names, and return its checkpoint."""
        args, source = self.args, self.args.resume or self.args.init_from
        self.settings, self.first_step = plain(args), 0
        if not source:
            return {}
        checkpoint = load_checkpoint(source)
        restore(checkpoint, self.agent, self.envs.normalizers)
        _check_spaces(checkpoint, self.envs.spaces, args)
        saved = checkpoint.get("extra_state", {})
        if args.resume and (unmatched := ", ".join(sorted(saved.keys() ^ self.extra_state.keys()))):
            advice = "resume with the script that wrote it, or use --init-from"
            raise RunError(f"cannot restore {unmatched}, which only one of run and script has: {advice}")
        for name, part in self.extra_state.items():
            if name in saved and (args.resume or not isinstance(part, torch.optim.Optimizer)):
                part.load_state_dict(saved[name])
        if args.resume:
            self.first_step = checkpoint["global_step"]
            self.settings["init_from"] = checkpoint["args"].get("init_from")  # where the run came from
            if args.total_timesteps < min(self.first_step, checkpoint["args"]["total_timesteps"]):
                raise RunError(f"--total-timesteps is less than the {self.first_step} steps already taken")
            self.optimizer.load_state_dict(checkpoint["optimizer"])
            seed_everything(*_hash_seeds([args.seed, self.first_step], 1, stream=4))  # no stream is replayed
            torch.set_rng_state(checkpoint["rng"])
        return checkpoint

    def _start(self, budget: int) -> None:
        self.budget, self.progress, self.stopped = budget, Progress(budget), False
        self._noted: set[str] = set()
        self._unsaved_best: tuple[dict[str, Any], dict[str, Any]] | None = None
        if budget <= self.first_step:
            self._note("the run has used its budget; a larger --total-timesteps extends it")
        if self.args.eval_every > budget:
            self._note("--eval-every is more than the budget, so there will be no best/")
        if any(re.search("Dropout|BatchNorm", type(layer).__name__) for layer in self.agent.modules()):
            self._note("dropout and batch norm stay in eval mode, or the ratio would move with no update")
        if self.args.compile:
            _hurry_adam(self.optimizer)
        self.take_snapshot(self.first_step)
        self.envs.start(self.first_step)

    def _note(self, message: str) -> None:
        if message not in self._noted:
            self._noted.add(message)
            notify(message)

    def __enter__(self) -> Self:
        args, step = self.args, self.first_step
        with ExitStack() as stack:
            self.tracker: Any = start_wandb(args) if args.track else None
            if self.tracker:
                stack.push(lambda _, error, __: self.tracker.finish(exit_code=int(error is not None)))
            self.folder = Path(args.resume) if args.resume else create_folder(args)
            if self.tracker:
                self.tracker.name = self.folder.resolve().name
            with writing_to(self.folder):
                _lock(self.folder, stack)
                self._open_files(stack)
            if not args.quiet:
                _say(f"Training on {args.env_id} from step {step}, in {self.folder}")
            self.resources = stack.pop_all()
        self.start_time = time.perf_counter()
        return self

    def _open_files(self, stack: ExitStack) -> None:
        folder, step, best = self.folder, self.first_step, self.folder / "best"
        names = [name for name in _LOG_COLUMNS if name == "episodes.csv" or (folder / name).exists()]
        for name in names:  # whatever can be refused comes before whatever is changed
            _tidy_log(folder / name, step)
        has_best = self.args.resume and (best / "checkpoint.pt").exists()
        self.best_return = load_checkpoint(best).get("mean_return", -math.inf) if has_best else -math.inf
        try:
            _write_checkpoint(folder, self.snapshot)
        except RunError:
            if not self.args.resume:  # leave nothing that would be taken for a run
                (folder / "config.json").unlink()
                with suppress(OSError):
                    folder.rmdir()
            raise
        self.saved_step, self.saved_time = step, time.monotonic()
        _write_json(folder / "config.json", self.settings | {"versions": library_versions()})
        names = list(_LOG_COLUMNS) if self.args.eval_every else names
        self._logs = {name: stack.enter_context(closing(_Log(folder / name, step))) for name in names}
        self.writer = stack.enter_context(_open_charts(folder, step))

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        with suppress(OSError), ExitStack() as stack:  # a full disk has been reported already
            stack.callback(self._say_goodbye, error)
            stack.push(lambda _, late, __: self.resources.__exit__(None, late or error, None) and False)
            if type(error) is not RunError:  # on the way to a NaN, the latest weights are suspect
                self.save()

    def _say_goodbye(self, error: BaseException | None) -> None:
        self.progress.close()
        if not (self.folder / "checkpoint.pt").exists():
            return
        if not self.args.quiet:
            _say(f"The run is in {self.folder}, with a checkpoint of step {self.saved_step}")
        if error is not None and type(error) is not RunError:
            words = [sys.executable, globals().get("__file__", f"{SCRIPT}.py")]
            words += ["--resume", ("./" if str(self.folder).startswith("-") else "") + str(self.folder)]
            if ":" in self.args.env_id:  # code that only the user can vouch for
                words += ["--env-id", self.args.env_id]
            if wrappers := self.settings.get("wrappers"):
                words += ["--wrappers", *wrappers]
            command = (subprocess.list2cmdline if sys.platform == "win32" else shlex.join)(words)
            _say(f"To continue: {command}")

    def record(self, diagnostics: dict[str, float]) -> None:
        """Log one update and its episodes. Evaluate, call back and save, as each is due."""
        step, last_step = self.envs.steps, self.snapshot["global_step"]
        for name, value in diagnostics.items():
            check_finite(value, f"the update's {name}", step)
        weights = torch.stack([parameter.detach().sum() for parameter in self.agent.parameters()])
        check_finite(weights.tolist(), "the loss's gradient", step)
        for notice in self.envs._advise(diagnostics):
            self._note(notice)

        speed = (step - self.first_step) / (time.perf_counter() - self.start_time)
        metrics = {"charts/learning_rate": self.optimizer.param_groups[0]["lr"], "charts/SPS": speed}
        metrics |= {f"losses/{name}": value for name, value in diagnostics.items()}
        with writing_to(self.folder):
            episode_means = self._log_episodes()
            self.log(step, metrics)
            self.writer.flush()
        self.take_snapshot(step)
        if (every := self.args.eval_every) and step // every > last_step // every:
            metrics |= self._evaluate(step)
        if self._unsaved_best or time.monotonic() - self.saved_time >= self.args.checkpoint_every:
            self.save(must_succeed=False)
        if self.callback:
            with torch.random.fork_rng(devices=[]):  # so that trying the policy does not change the training
                policy = Policy(self.args, self.snapshot, with_env=False)
                self.stopped |= bool(self.callback(step, metrics | episode_means, policy))
        if not self.args.quiet:
            self.progress.show(step, speed, diagnostics)

    def _log_episodes(self) -> dict[str, float]:
        """Returns the mean of each chart over these episodes."""
        charts = defaultdict(list)
        self._logs["episodes.csv"].append(self.envs.finished)
        for end, score, length in self.envs.finished:
            scalars = {"charts/episodic_return": score, "charts/episodic_length": length}
            for key, value in self.envs.last_infos.pop(end, {}).items():
                if math.isfinite(value):
                    scalars[f"info/{key}"] = value
                else:
                    self._note(f"--log-info {key}: an episode's last info has no such number")
            self.log(end, scalars)
            self.progress.recent_returns.append(score)
            for tag, value in scalars.items():
                charts[tag].append(value)
        self.envs.finished.clear()
        return {tag: fmean(values) for tag, values in charts.items()}

    def _evaluate(self, step: int) -> dict[str, float]:
        with torch.random.fork_rng(devices=[]), ExitStack() as undo:  # training must not notice
            undo.callback(np.random.set_state, np.random.get_state())
            undo.callback(random.setstate, random.getstate())
            result = _measure(Policy(self.args, self.snapshot, with_env=False), self.snapshot, self.args)
        mean, goal = result["mean_return"], self.args.stop_at_return
        metrics = {"eval/mean_return": mean, "eval/std_return": result["std_return"]}
        with writing_to(self.folder):
            self._logs["evaluations.csv"].append([(step, *metrics.values())])
            self.log(step, metrics)
            self.writer.flush()
        if mean > self.best_return:
            self.best_return, self._unsaved_best = mean, (self.snapshot | {"mean_return": mean}, result)
        if goal is not None and mean >= goal:
            self.stopped = True
            if not self.args.quiet:
                self.progress.close()
                _say(f"Stopping at step {step}, where the evaluation's return is {_format_return(mean)}")
        return metrics

    def log(self, step: int, scalars: dict[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=float(value)) for tag, value in scalars.items()]
        self.writer.file_writer.add_summary(Summary(value=values), step)  # one record is cheaper than many
        if self.tracker:
            self.tracker.log(scalars | {"global_step": step})

    def take_snapshot(self, step: int) -> None:
        """Copy the state between updates, so that an interrupt at any moment has a whole one to save."""
        self.snapshot: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "script": SCRIPT,
            "args": self.settings,
            "spaces": self.envs.spaces,
            "global_step": step,
            "agent": cloned(self.agent.state_dict()),
            "optimizer": cloned(self.optimizer.state_dict()),
            "normalizers": {name: moments.state_dict() for name, moments in self.envs.normalizers.items()},
            "extra_state": {name: cloned(part.state_dict()) for name, part in self.extra_state.items()},
            "rng": torch.get_rng_state(),
        }

    def save(self, must_succeed: bool = True) -> None:
        """Windows cannot replace a file that another program has open. That passes, so try again later."""
        for attempts_left in reversed(range(20 if must_succeed else 1)):
            try:
                _write_checkpoint(self.folder, self.snapshot)
                self.saved_step, self.saved_time = self.snapshot["global_step"], time.monotonic()
                if self._unsaved_best:
                    self._save_best(*self._unsaved_best)
                return
            except RunError as error:
                if not isinstance(error.__cause__, PermissionError) or (must_succeed and not attempts_left):
                    raise
                self._note(f"{error}; trying again later")
                time.sleep(0.5 if attempts_left else 0)

    def _save_best(self, checkpoint: dict[str, Any], result: dict[str, Any]) -> None:
        best = self.folder / "best"
        with writing_to(best):
            best.mkdir(exist_ok=True)
        _write_checkpoint(best, checkpoint)
        _write_json(best / "config.json", self.settings | {"versions": library_versions()})
        _write_json(best / "eval.json", result)
        self._unsaved_best = None


def library_versions() -> dict[str, str]:
    versions = {"python": sys.version.split()[0]}
    for name in ("torch", "gymnasium", "numpy", "tensorboard", "tyro", "mujoco", "ale-py"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def load_policy(run_dir: str | Path, device: str = "cpu") -> Policy:
    """The policy saved in a run's folder. Only format 1 needs the env, to learn its spaces."""
    checkpoint = load_checkpoint(run_dir)
    args, needs_env = replace(to_args(checkpoint["args"]), device=device), not checkpoint.get("spaces")
    if needs_env:
        _check_saved_code(args, _ENV_SETTINGS, Path(run_dir))
    with torch.random.fork_rng(devices=[]):  # building a network must not disturb the caller's stream
        return Policy(args, checkpoint, with_env=needs_env)


def evaluate(run_dir: str | Path, **settings: Any) -> Policy:
    """What --eval does, as in `evaluate("runs/mine", eval_episodes=100)`. Returns the policy."""
    with _prepared(Args(eval=str(run_dir), **settings), training=False) as args:
        return score_run(run_dir, args)


@_random_streams_to_ourselves()
def score_run(run_dir: str | Path, args: Args) -> Policy:
    """Play episodes with the saved policy, write down the result, and return the policy."""
    checkpoint = load_checkpoint(run_dir)
    policy = Policy(args, checkpoint)
    if args.eval_episodes == 0:
        return policy
    video = Path(run_dir, "videos", f"eval-{checkpoint['global_step']}.mp4") if args.capture_video else None
    result = _measure(policy, checkpoint, args, video)
    # A score on another env must not pass for the run's own.
    _write_json(Path(run_dir, "eval.json" if _is_own_env(checkpoint, args) else "eval-other.json"), result)
    if not args.quiet:
        mean, std = (_format_return(result[name]) for name in ("mean_return", "std_return"))
        where = f"Video: {video}\n" if video else ""
        episodes = "1 episode" if args.eval_episodes == 1 else f"{args.eval_episodes} episodes"
        _say(f"{where}Evaluation: return {mean} +/- {std} over {episodes}")
    return policy


def _measure(
    policy: Policy, checkpoint: dict[str, Any], args: Args, video: Path | None = None
) -> dict[str, Any]:
    seed_everything(args.seed)
    bits = 32 if checkpoint["format_version"] == 1 else 31  # so that an old evaluation repeats
    seeds, step = _hash_seeds([args.seed], args.eval_episodes, stream=1, bits=bits), checkpoint["global_step"]
    returns = play_episodes(policy, [seeds.pop(0)], args, video) if video else []
    returns += play_episodes(policy, seeds, args) if seeds else []
    check_finite(returns, "an evaluation reward", step)
    result = {
        "mean_return": float(np.mean(returns)),
        "std_return": float(np.std(returns)),
        "returns": returns,
    }
    return result | {"global_step": step, "deterministic": args.deterministic, "settings": plain(args)}


def _parse_value(text: str) -> Any:
    """A value of --env-kwargs: a number, JSON, true, false or None in any case, or else text."""
    words = {"true": True, "false": False, "none": None, "null": None}
    if text.lower() in words and text != "none":  # many envs have a mode that is called none
        return words[text.lower()]
    for parse in (int, float, json.loads):
        with suppress(ValueError):
            return parse(text)
    if text.startswith(("[", "{")):
        notify(f"{text} is not JSON, so the env gets it as text")
    return text


def parse_args(words: list[str]) -> Args:
    short_forms = {"--cuda": "--device=cuda", "--no-cuda": "--device=cpu", "--no_cuda": "--device=cpu"}
    words = [short_forms.get(word, word) for word in words]
    flags = [re.split("[=.]", word)[0].replace("_", "-") for word in words]
    for name in ("--env-kwargs", "--wrappers", "--log-info"):
        if flags.count(name) > 1:  # tyro would keep only the last
            sys.exit(f"error: give {name} once, followed by all its values")
    value = tyro.constructors.PrimitiveConstructorSpec(
        1, "VALUE", lambda texts: _parse_value(texts[0]), lambda _: True, lambda value: [json.dumps(value)]
    )
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda annotation: value if annotation.type is Any else None)
    args, defaults = tyro.cli(Args, args=words, description=__doc__, registry=registry), vars(Args())
    given = {name for name, value in vars(args).items() if flag(name) in flags or value != defaults[name]}
    given |= {name for name, value in vars(args).items() if value is False and flag(f"no_{name}") in flags}
    object.__setattr__(args, "_given", frozenset(given))
    return args


def _on_stop_signals(handler: Any) -> None:
    """Ctrl-C, a scheduler's SIGTERM, and a closed terminal unless nohup said to ignore that."""
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, handler)


def stop(signal_number: int, _frame: object) -> NoReturn:
    _on_stop_signals(signal.SIG_IGN)  # a second signal must not cut the save short
    raise SystemExit(128 + signal_number)


def main() -> None:
    args = parse_args(sys.argv[1:])
    _on_stop_signals(stop)
    try:
        if args.eval is None:
            train(args)
        else:
            score_run(args.eval, prepare(args, training=False))
    except (RunError, MemoryError, torch.OutOfMemoryError) as error:
        sys.exit("error: " + " ".join(str(error).splitlines()))


if __name__ == "__main__":
    if "__file__" in globals():
        main()
    else:  # pasted into a notebook cell
        print("Ready. In the next cell, try: policy = train(Args())")
