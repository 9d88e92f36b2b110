# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.10", "gymnasium[mujoco]>=1.3", "numpy>=2", "tensorboard>=2.20", "tyro>=1.0"]
# ///
"""REINFORCE, the plain policy gradient, for discrete and continuous actions.

Play whole episodes with one fixed policy. Make each action likelier in proportion to how much the
return that followed it beat the batch's average. Take one step, throw the episodes away, and repeat.

Williams, 1992, https://doi.org/10.1007/BF00992696. Read this script first, then trpo.py and ppo.py.
The algorithm ends with `train`.

    python reinforce.py
    python reinforce.py --env-id InvertedPendulum-v5 --run-dir runs/pole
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
    env_id: str = "CartPole-v1"  # a Gymnasium id, or module:Name-v0 or module:callable for your own env
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # as in: g 9.8 hard true goal "[1, 2]"
    total_timesteps: float = 500_000  # stop after the batch that reaches this many env steps; 1e6 works
    seed: int = 1  # the same seed repeats a CPU run exactly

    # Collecting
    num_steps: int = 1000  # a batch is whole episodes, played until it has at least this many steps
    norm_obs: bool = True  # standardize and clip observations
    rescale_actions: bool = True  # map [-1, 1] onto the env's bounds, instead of only clipping

    # The network
    hidden_sizes: tuple[int, ...] = (64, 64)  # widths of the hidden layers
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"  # follows each hidden layer
    ortho_init: bool = True  # start from orthogonal weights
    init_log_std: float = 0.0  # log of the first policy's standard deviation

    # Learning
    learning_rate: float = 2e-3  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0 over the budget
    adam_eps: float = 1e-5  # added to Adam's denominator
    gamma: float = 0.99  # discount per step
    norm_adv: bool = True  # standardize returns over the batch; without it they are used raw
    ent_coef: float = 0.0  # weight of the entropy bonus
    max_grad_norm: float = 0.5  # longest gradient that Adam is given

    # The run
    exp_name: str = "reinforce"  # a label, used in the default folder name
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
        if args.ortho_init:  # orthogonal weights keep the signal's scale through the layers
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)
        return layer

    sizes = [inputs, *args.hidden_sizes]  # two tanh layers of 64 suit small tasks
    activation = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}[args.activation]
    hidden = [[linear(fan_in, fan_out), activation()] for fan_in, fan_out in pairwise(sizes)]
    return nn.Sequential(*chain(*hidden), linear(sizes[-1], outputs, head_gain))


class Categorical(nn.Module):
    """Discrete actions, in independent parts. A row of `policies` holds every option's log-prob."""

    def __init__(self, choices: list[int]) -> None:
        super().__init__()
        self.choices, self.actor_outputs = choices, sum(choices)  # options in each part: [2] for CartPole

    def draw_noise(self, *shape: int) -> Tensor:
        """The argmax of logits plus Gumbel noise is Categorical(logits).sample(), but faster in bulk."""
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


class Gaussian(nn.Module):
    """Continuous actions, in independent dimensions. A row of `policies` holds means, then log stds."""

    def __init__(self, size: int, init_log_std: float) -> None:
        super().__init__()
        self.actor_outputs = size
        self.log_std = nn.Parameter(torch.full((size,), float(init_log_std)))  # the same in every state

    def draw_noise(self, *shape: int) -> Tensor:
        """A mean plus this noise is Normal(mean, std).sample(), but faster in bulk."""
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


class Agent(nn.Module):
    """An actor that sets the action distribution. There is no critic."""

    def __init__(self, obs_size: int, distribution: Categorical | Gaussian, args: Args) -> None:
        super().__init__()
        self.distribution = distribution
        # Any nn.Module can replace the actor. Its tiny gain starts it with no preferences.
        self.actor = make_mlp(obs_size, distribution.actor_outputs, 0.01, args)

    def draw_noise(self, *shape: int) -> Tensor:
        return self.distribution.draw_noise(*shape)

    def act(self, obs: Tensor, noise: Tensor) -> Tensor:
        """Sample actions, [B, parts]. Zero noise gives the likeliest ones."""
        return self.distribution.choose(self.actor(obs) + noise)

    def forward(self, obs: Tensor) -> Tensor:
        """The policy in each state: one row of the distribution's parameters."""
        return self.distribution(self.actor(obs))


# ---- Experience ----------------------------------------------------------------------------------
class RolloutBuffer(NamedTuple):
    """Whole episodes, end to end. Index t is transition t in every array."""

    obs: Tensor  # as the policy saw them
    actions: Tensor
    log_probs: Tensor  # under the policy that acted, kept only to measure how far the step moves it
    rewards: list[float]
    ended: list[bool]


def collect_rollout(agent: Agent, envs: "Envs", args: Args) -> RolloutBuffer:
    # Every episode is played to its end: keeping only those that finish first would favour short ones.
    all_obs, all_actions = [], []
    rewards: list[float] = []
    ended: list[bool] = []
    while len(rewards) < args.num_steps:
        obs, done = envs.reset(), False
        while not done:
            all_obs.append(torch.from_numpy(obs).to(args.device))
            with torch.no_grad():
                all_actions.append(agent.act(all_obs[-1], agent.draw_noise(1).to(args.device)))
            obs, reward, done = envs.step(all_actions[-1].cpu().numpy())
            rewards.append(reward)
            ended.append(done)

    seen, actions = torch.cat(all_obs), torch.cat(all_actions)
    log_probs = agent.distribution.log_prob(agent(seen), actions).detach()
    return RolloutBuffer(seen, actions, log_probs, rewards, ended)


# ---- Learning ------------------------------------------------------------------------------------
def returns_to_go(rewards: list[float], ended: list[bool], gamma: float) -> np.ndarray:
    """G_t = r_t + γ G_t+1 within each episode: an action gets credit only for what came after it."""
    returns, future = np.zeros(len(rewards)), 0.0
    for t in reversed(range(len(rewards))):
        # With no critic to value the state reached, a time limit ends the return like any other ending.
        returns[t] = future = rewards[t] + (0.0 if ended[t] else gamma * future)
    return returns


def reinforce_loss(agent: Agent, buffer: RolloutBuffer, args: Args) -> tuple[Tensor, dict[str, float]]:
    """A loss whose gradient is minus the policy gradient, divided by the batch's steps; and diagnostics."""
    # The textbook also multiplies step t by γᵗ. Like almost everyone we leave that out, since it would
    # all but ignore the later part of a long episode. γ then only trades bias for less noise.
    returns = returns_to_go(buffer.rewards, buffer.ended, args.gamma)
    if args.norm_adv:
        # A baseline cuts the noise. It comes from this whole batch: one episode alone would hide
        # whether that episode was good, and earlier batches describe other policies.
        returns = (returns - returns.mean()) / (returns.std() + 1e-8)
    weights = torch.as_tensor(returns, dtype=torch.float32).to(args.device)

    policies = agent(buffer.obs)
    policy_loss = -(agent.distribution.log_prob(policies, buffer.actions) * weights).mean()
    entropy = agent.distribution.entropy(policies).mean()
    loss = policy_loss - args.ent_coef * entropy  # it is minimized, so subtracting entropy rewards exploring
    return loss, {"policy_loss": policy_loss.item(), "entropy": entropy.item()}


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, buffer: RolloutBuffer, args: Args
) -> dict[str, float]:
    """Exactly one step. After it, these episodes no longer come from the policy that we hold."""
    loss, diagnostics = reinforce_loss(agent, buffer, args)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    optimizer.step()

    with torch.no_grad():
        log_probs = agent.distribution.log_prob(agent(buffer.obs), buffer.actions)
    return diagnostics | measure_movement(log_probs - buffer.log_probs)


def measure_movement(log_ratio: Tensor) -> dict[str, float]:
    """How far a step moved the policy, in PPO's terms, so that all the scripts share their charts."""
    return {
        "old_approx_kl": -log_ratio.mean().item(),
        "approx_kl": (log_ratio.expm1() - log_ratio).mean().item(),
        "clipfrac": (log_ratio.expm1().abs() > 0.2).float().mean().item(),
    }


# ---- Training ------------------------------------------------------------------------------------
def train(args: Args, callback: Callable | None = None) -> "Policy":
    """`callback(step, metrics, policy)` is called after each update, and may return True to stop."""
    with prepared(args) as args, closing(Envs(args)) as envs:
        budget = int(args.total_timesteps)
        policy = Policy(envs.obs_space, envs.action_space, args)  # an Agent, fitted to these spaces
        agent = policy.agent
        optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=args.adam_eps, fused=True)
        extra_state: dict[str, Any] = {}  # name any module or optimizer that you add, to have it saved

        with Run(args, budget, policy, optimizer, envs, extra_state, callback) as run:
            while envs.steps < budget and not run.stopped:
                if args.anneal_lr:  # ever smaller steps let the policy settle
                    optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - envs.steps / budget)
                buffer = collect_rollout(agent, envs, args)
                diagnostics = update(agent, optimizer, buffer, args)
                envs.update_statistics()  # only now, because the normalizer is part of the policy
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
    require(
        not env.has_wrapper_attr("return_rms"), "NormalizeReward cannot be saved: --norm-adv does its job"
    )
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
        distribution: Categorical | Gaussian
        if isinstance(space, spaces.Box):
            distribution = Gaussian(spaces.flatdim(space), args.init_log_std)
            # [-1, 1] maps onto finite bounds, or samples near 0 would never find [100, 200].
            mapped = (space.low > -1e30) & (space.high < 1e30) & args.rescale_actions  # 1e38 means "no bound"
            low, high = np.where(mapped, space.low, -1.0), np.where(mapped, space.high, 1.0)
            self.centre, self.radius = (high + low) / 2, (high - low) / 2
        else:
            is_discrete = isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
            kind = type(space).__name__
            require(is_discrete, f"{args.env_id} has {kind} actions: use variants/ppo_general.py")
            options = 2 if isinstance(space, spaces.MultiBinary) else space.nvec if space.shape else space.n
            distribution = Categorical(np.full(space.shape, options).flatten().tolist())
        self.obs_space, self.action_space, self.norm_obs = obs_space, space, args.norm_obs
        self.moments = RunningMoments(spaces.flatdim(obs_space))
        self.agent = Agent(spaces.flatdim(obs_space), distribution, args).to(args.device).eval()

    def to_inputs(self, flat_obs: np.ndarray) -> np.ndarray:
        if self.norm_obs:  # standardize, since networks learn best from inputs of one scale
            flat_obs = (flat_obs - self.moments.mean) / np.sqrt(self.moments.var + 1e-8)
            flat_obs = flat_obs.clip(-10.0, 10.0)  # so that an outlier cannot swamp the network
        return flat_obs.astype(np.float32)

    def to_env_actions(self, actions: np.ndarray) -> np.ndarray:
        space, actions = self.action_space, actions.reshape(-1, *self.action_space.shape)
        if not isinstance(space, spaces.Box):  # the agent's choices count from 0, and the env's may not
            return (actions + getattr(space, "start", 0)).astype(space.dtype)
        scaled = self.centre + self.radius * actions
        scaled = scaled if np.issubdtype(space.dtype, np.floating) else scaled.round()
        # Only the env's copy is clipped, since the stored log-prob is the unclipped sample's.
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
        log_probs = self.agent.distribution.log_prob(self.agent(inputs), actions)
        own = torch.column_stack([actions, log_probs]).numpy(force=True)
        return torch.tensor(np.column_stack([env_actions.reshape(len(own), -1), own]))

    def agrees_with(self, flat_obs: Tensor, noise: Tensor, answers: Tensor) -> bool:
        rounding = 2e-5 * (1 + answers.abs().amax(0))
        return bool(((self.answer(flat_obs, noise) - answers).abs() <= rounding).all())

    def get_extra_state(self) -> dict[str, Tensor]:  # puts the normalizer in `state_dict()`
        return self.moments.state_dict()

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self.moments.load_state_dict(state)


class Envs:
    """One env that takes and gives clean arrays, each of one row, and keeps the score of its episodes."""

    def __init__(self, args: Args) -> None:
        self.args, self.env, self.is_open = args, make_env(args), True
        self.obs_space, self.action_space = self.env.observation_space, self.env.action_space
        self.spaces = {"observation": describe(self.obs_space), "action": describe(self.action_space)}
        self.recent_obs = deque([np.zeros(spaces.flatdim(self.obs_space))], maxlen=32)  # for the checkpoint
        self.finished: list[tuple[int, float, int, dict]] = []  # episodes' last step, return, length and info
        self.unlearnt: list[np.ndarray] = []  # observations that the statistics have yet to take in
        self.cap = max(10_000, getattr(self.env.spec, "max_episode_steps", 0) or 0)  # an episode must end
        self.has_cut = False

    def start(self, policy: Policy, steps: int) -> None:
        self.policy, self.steps = policy, steps
        self.env.reset(seed=hash_seeds([self.args.seed, steps], 1)[0])

    def reset(self) -> np.ndarray:
        self.score, self.length = 0.0, 0
        return self.observe(self.env.reset()[0])

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool]:
        """Returns the next observation, the reward, and whether the episode ended for any reason."""
        obs, reward, terminated, truncated, info = self.env.step(self.policy.to_env_actions(action)[0])
        self.steps += 1
        reward = float(check_finite(np.asarray(reward, float), "reward", self.steps).item())
        self.score += reward
        self.length += 1
        is_cut = self.length >= self.cap and not (terminated or truncated)
        if is_cut and not self.has_cut:
            print(CUT_NOTE, file=sys.stderr)
            self.has_cut = True
        if ended := bool(terminated or truncated or is_cut):
            self.finished.append((self.steps, self.score, self.length, dict(info or {})))
        return self.observe(obs), reward, ended

    def observe(self, obs: Any) -> np.ndarray:
        flat_obs = check_finite(flatten(self.obs_space, obs), "observation", self.steps)
        self.unlearnt.append(flat_obs)
        self.recent_obs.append(flat_obs)
        return self.policy.to_inputs(flat_obs[None])

    def update_statistics(self) -> None:
        if self.args.norm_obs:
            self.policy.moments.update(np.array(self.unlearnt, np.float64))
        self.unlearnt.clear()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.env.close()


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
SCRIPT, FORMAT_VERSION = "reinforce", 3  # in checkpoints, so that a renamed copy still opens them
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

    check("gamma", "between 0 and 1", lambda x: 0 <= x <= 1)
    check("init_log_std", "between -40 and 40", lambda x: abs(x) < 40)
    check("eval_episodes", "between 0 and a million", lambda x: 0 <= x <= 1e6)
    check("seed learning_rate ent_coef checkpoint_every", "0 or more", lambda x: x >= 0)
    check("total_timesteps num_steps hidden_sizes num_threads adam_eps", "positive", lambda x: x > 0)
    check("max_grad_norm", "positive", lambda x: x > 0)
    batch = f"one batch, --num-steps {args.num_steps}"
    budget = args.total_timesteps
    require(budget >= args.num_steps, f"--total-timesteps {budget:.0f} is less than {batch}")
    require(args.num_steps > 1 or not args.norm_adv, f"{batch}, has a lone return, which standardizes to 0")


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
        normalizers = {"obs": self.policy.moments}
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
