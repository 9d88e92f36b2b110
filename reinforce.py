# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.13", "gymnasium[mujoco]>=1.4", "numpy>=2", "tensorboard>=2.22", "tyro>=1.0"]
# ///
"""REINFORCE, the plain policy gradient, for discrete and continuous actions.

Play whole episodes with one fixed policy. Make each action likelier in proportion to how much the
return that followed it beat the batch's average. Take one step, throw the episodes away, and repeat.

Williams, 1992, https://doi.org/10.1007/BF00992696. Read this script first, then trpo.py and ppo.py.

    python reinforce.py
    python reinforce.py --env-id InvertedPendulum-v5 --run-dir runs/pole
    python reinforce.py --eval runs/pole --deterministic
"""

import io
import json
import math
import os
import random
import re
import shlex
import shutil
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from importlib import import_module, metadata
from itertools import count, pairwise
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

# ---- Settings ------------------------------------------------------------------------------------


@dataclass(kw_only=True)
class Args:
    # The task
    env_id: str = "CartPole-v1"  # a Gymnasium id, or module:Name-v0 for an env of your own
    env_kwargs: dict[str, int | float | bool | str] = field(default_factory=dict)  # as in: g 9.8 hard true
    total_timesteps: float = 500_000  # stop after the batch that reaches this many env steps; 1e6 works
    seed: int = 1  # the same seed repeats a CPU run exactly

    # Collecting
    num_steps: int = 1000  # a batch is whole episodes, played until it has at least this many steps
    norm_obs: bool = True  # standardize and clip observations
    rescale_actions: bool = True  # map [-1, 1] onto the env's bounds, instead of only clipping

    # The network
    hidden_sizes: tuple[int, ...] = (64, 64)  # widths of the hidden layers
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
    resume: str | None = None  # continue the run in this folder
    init_from: str | None = None  # start a new run from this folder's weights, normalizers and settings
    eval: str | None = None  # only evaluate the run in this folder
    eval_episodes: int = 10  # episodes in an evaluation; 0 skips the one after training
    deterministic: bool = False  # evaluate the likeliest action instead of a sample
    capture_video: bool = False  # film the first episode of the evaluation
    checkpoint_every: float = 60.0  # seconds between checkpoints
    device: str = "cpu"  # a torch device; --cuda and --no-cuda are short for cuda and cpu
    num_threads: int = 1  # torch's CPU threads
    torch_deterministic: bool = True  # ask cuDNN for repeatable results
    track: bool = False  # mirror the logs to Weights & Biases
    wandb_project_name: str = "onefile-rl"  # the project for --track
    wandb_entity: str | None = None  # the team or user for --track

    def __new__(cls, **given: Any) -> Self:
        args = super().__new__(cls)
        vars(args)["given"] = set(given)  # a saved run supplies only the settings that were not given
        return args


# ---- Model ---------------------------------------------------------------------------------------


def make_mlp(inputs: int, outputs: int, head_gain: float, args: Args) -> nn.Sequential:
    def linear(fan_in: int, fan_out: int, gain: float) -> nn.Linear:
        layer = nn.Linear(fan_in, fan_out)
        if args.ortho_init:  # orthogonal weights keep the signal's scale through the layers
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)
        return layer

    sizes = [inputs, *args.hidden_sizes]
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(sizes):  # two tanh layers of 64 suit small tasks
        layers += [linear(fan_in, fan_out, math.sqrt(2)), nn.Tanh()]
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


class Agent(nn.Module):
    """An actor that sets the action distribution. There is no critic."""

    def __init__(self, obs_size: int, distribution: Categorical | Gaussian, args: Args) -> None:
        super().__init__()
        self.distribution = distribution
        # Any nn.Module can replace the actor. Its tiny gain starts it with no preferences.
        self.actor: nn.Module = make_mlp(obs_size, distribution.actor_outputs, 0.01, args)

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


@torch.no_grad()
def collect_rollout(agent: Agent, envs: "Envs", args: Args) -> RolloutBuffer:
    # Every episode is played to its end: keeping only those that finish first would favour short ones.
    all_obs, all_actions = [], []
    rewards: list[float] = []
    ended: list[bool] = []
    while len(rewards) < args.num_steps:
        obs, done = envs.reset(), False
        while not done:
            all_obs.append(torch.from_numpy(obs).to(args.device))
            all_actions.append(agent.act(all_obs[-1], agent.draw_noise(1).to(args.device)))
            obs, reward, done = envs.step(all_actions[-1].cpu().numpy())
            rewards.append(reward)
            ended.append(done)

    seen, actions = torch.cat(all_obs), torch.cat(all_actions)
    return RolloutBuffer(seen, actions, agent.distribution.log_prob(agent(seen), actions), rewards, ended)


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


def train(args: Args) -> "Policy":
    args = prepare(args)
    budget = int(args.total_timesteps)

    with closing(Envs(args)) as envs:
        agent = make_agent(envs.translator, args)
        optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=args.adam_eps, fused=True)

        with Run(args, budget, agent, optimizer, envs) as run:
            while envs.steps < budget:
                if args.anneal_lr:  # ever smaller steps let the policy settle
                    optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - envs.steps / budget)
                buffer = collect_rollout(agent, envs, args)
                diagnostics = update(agent, optimizer, buffer, args)
                envs.update_statistics()  # only now, because the normalizer is part of the policy
                run.record(diagnostics)

    return score_run(run.folder, args)


# ---- Environments --------------------------------------------------------------------------------

EPISODE_CAP = 10_000  # where we stop waiting for an episode to end, in an env with no time limit
CAP_NOTICE = f"episodes are cut at {EPISODE_CAP} steps; set a limit with --env-kwargs max_episode_steps N"


def make_env(args: Args, **extra_kwargs: Any) -> gym.Env:
    """One env, for training or evaluation."""
    if not re.fullmatch(r"([^:.][^:]*:)?[^:]+", args.env_id):
        raise RunError(f"--env-id {args.env_id!r} is neither Name-v0 nor module:Name-v0")
    if ":" in args.env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    kwargs: dict[str, Any] = {"disable_env_checker": True} | args.env_kwargs | extra_kwargs
    try:
        env = gym.make(args.env_id, **kwargs)
    except (gym.error.Error, ModuleNotFoundError, TypeError, ValueError) as error:
        cause = str(error).split(" was raised from")[0]
        misuse = ["gymnasium.Env", "`max_episode_steps`", *(f"keyword argument {name!r}" for name in kwargs)]
        if isinstance(error, TypeError | ValueError) and not any(phrase in cause for phrase in misuse):
            raise  # a bug inside the env, whose author needs the traceback
        if isinstance(error, gym.error.NameNotFound | gym.error.NamespaceNotFound):
            cause += " (Name your own env as module:Name-v0. Atari games need ppo_atari.py.)"
        raise RunError(f"cannot make {args.env_id}: {cause}") from error
    # Add your wrappers here: env = MyWrapper(env)
    return env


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
            raise RunError(f"{args.env_id} has {type(space).__name__} actions: wrap it in make_env")
        self.size = math.prod(space.shape or ())

    def __call__(self, actions: np.ndarray) -> np.ndarray:
        actions = self.offset + self.scale * actions.reshape(-1, *self.space.shape)
        if not self.choices:  # only the env's copy is clipped: the stored log-prob is the unclipped sample's
            actions = actions if self.space.dtype.kind == "f" else actions.round()
            actions = actions.clip(self.space.low, self.space.high)
        return actions.astype(self.space.dtype)


def make_agent(translator: "Translator", args: Args) -> Agent:
    choices, size = translator.to_env_actions.choices, translator.to_env_actions.size
    distribution = Categorical(choices) if choices else Gaussian(size, args.init_log_std)
    return Agent(translator.obs_size, distribution, args).to(args.device)


class RunningMoments:
    """The mean and variance of every row seen so far, in float64."""

    def __init__(self, *shape: int) -> None:
        self.mean, self.var, self.count = np.zeros(shape), np.ones(shape), 1e-4

    def update(self, rows: np.ndarray) -> None:
        mean = rows.sum(0) / len(rows)
        self.merge(mean, np.square(rows - mean).sum(0) / len(rows), len(rows))

    def merge(self, mean: np.ndarray, var: np.ndarray, weight: float) -> None:
        self.count += weight
        share, shift = weight / self.count, mean - self.mean
        self.mean = self.mean + share * shift
        self.var = (1 - share) * (self.var + share * shift * shift) + share * var

    def state_dict(self) -> dict[str, Tensor]:
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in vars(self).items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.mean, self.var, self.count = state["mean"].numpy(), state["var"].numpy(), state["count"].item()


class Translator:
    """Stands between an env's spaces and the agent's flat arrays, in training and afterwards."""

    def __init__(self, args: Args) -> None:
        with make_env(args) as env:
            self.space, action_space = env.observation_space, env.action_space
            self.to_env_actions = ActionMap(action_space, args)
            self.has_pixels = check_observation_space(self.space)
            check_step_api(env.unwrapped)
        self.obs_size = gym.spaces.flatdim(self.space)
        self.norm_obs = args.norm_obs
        self.moments = RunningMoments(self.obs_size)

    def to_inputs(self, flat_obs: np.ndarray) -> np.ndarray:
        if self.norm_obs:  # standardize, since networks learn best from inputs of one scale
            flat_obs = (flat_obs - self.moments.mean) / np.sqrt(self.moments.var + 1e-8)
            flat_obs = flat_obs.clip(-10, 10)  # so that an outlier cannot swamp the network
        return flat_obs.astype(np.float32)


def check_observation_space(space: gym.Space) -> bool:
    """Refuse what has no fixed size. Returns whether the space holds an image."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple | gym.spaces.OneOf):
        parts = space.values() if isinstance(space, gym.spaces.Dict) else space.spaces
        return sum(check_observation_space(part) for part in parts) > 0
    if space.shape is None:
        raise RunError(f"{type(space).__name__} observations are not supported: encode them in make_env")
    return len(space.shape) >= 2 and space.dtype == np.uint8 and math.prod(space.shape) >= 1024


def check_step_api(env: gym.Env) -> None:
    """Try one step, since an env written for the old Gym fails obscurely inside wrappers."""
    reset_rule = "old Gym API: the env's reset(seed=None, options=None) must return (obs, info)"
    try:
        first = env.reset(seed=0, options=None)
    except TypeError as error:
        if "reset() got an unexpected keyword" not in str(error):
            raise
        raise RunError(reset_rule) from error
    if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)):
        raise RunError(reset_rule)
    env.action_space.seed(0)
    outcome = env.step(env.action_space.sample())
    if len(outcome) != 5:
        raise RunError("old Gym API: the env's step must return (obs, reward, terminated, truncated, info)")
    if np.asarray(outcome[1]).size != 1 or outcome[1] is None:
        raise RunError(f"the env's reward must be one number, not {outcome[1]!r}")


class FlatEnv(gym.Wrapper):
    """Gives flat observations, plain rewards and no `info`, whose odd values a vector env cannot stack."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.space, self.size = env.observation_space, gym.spaces.flatdim(env.observation_space)
        self.observation_space = gym.spaces.flatten_space(self.space)

    def flatten(self, obs: Any) -> Any:
        flat_obs: Any = gym.spaces.flatten(self.space, obs)  # a copy, in case the env reuses one array
        if len(flat_obs) != self.size:
            raise RunError(f"an observation has {len(flat_obs)} numbers, but its space declares {self.size}")
        return flat_obs

    def reset(self, **options: Any) -> tuple[Any, dict]:
        return self.flatten(self.env.reset(**options)[0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        obs, reward, terminated, truncated, _ = self.env.step(action)
        return self.flatten(obs), float(np.asarray(reward).item()), bool(terminated), bool(truncated), {}


class Envs:
    """One env that takes and gives clean arrays, each of one row, and keeps the score of its episodes."""

    def __init__(self, args: Args) -> None:
        self.args = args
        self.translator = Translator(args)
        check_memory(args, bytes_per_step=16 * self.translator.obs_size + 1000)
        if self.translator.has_pixels:
            notify("pixels are being flattened into one vector; a CNN would suit them better")
        self.env: gym.Env = FlatEnv(make_env(args))
        self.normalizers = {"obs": self.translator.moments}
        self.unlearnt: list[np.ndarray] = []  # observations that the statistics have yet to take in
        self.finished: list[tuple[int, float, int]] = []  # step, return and length, until they are logged
        self.ever_cut = False

    def start(self, steps: int) -> None:
        """Seed the env, with `steps` already taken."""
        self.steps = steps
        self.env.reset(seed=int(np.random.SeedSequence([self.args.seed, steps]).generate_state(1)[0]) % 2**31)

    def reset(self) -> np.ndarray:
        self.score, self.length = 0.0, 0
        return self.observe(self.env.reset()[0])

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool]:
        """Returns the next observation, the reward, and whether the episode ended for any reason."""
        flat_obs, reward, terminated, truncated, _ = self.env.step(self.translator.to_env_actions(action)[0])
        self.steps += 1
        check_finite(reward, "reward", self.steps)
        self.score += float(reward)
        self.length += 1
        cut = not (terminated or truncated) and is_endless(self.env, self.length)
        if cut and not self.ever_cut:
            notify(CAP_NOTICE)
            self.ever_cut = True
        if ended := bool(terminated or truncated or cut):
            self.finished.append((self.steps, self.score, self.length))
        return self.observe(flat_obs), float(reward), ended

    def observe(self, flat_obs: np.ndarray) -> np.ndarray:
        check_finite(flat_obs, "observation", self.steps)
        self.unlearnt.append(flat_obs)
        return self.translator.to_inputs(flat_obs[None])

    def update_statistics(self) -> None:
        if self.args.norm_obs:
            self.normalizers["obs"].update(np.array(self.unlearnt, np.float64))
        self.unlearnt.clear()

    def close(self) -> None:
        self.env.close()


class Policy:
    """A trained agent with frozen statistics: `action = policy(raw_observation)`."""

    def __init__(self, args: Args, checkpoint: dict[str, Any]) -> None:
        self.translator, self.device = Translator(args), args.device
        self.agent = make_agent(self.translator, args).eval()
        restore(checkpoint, self.agent, {"obs": self.translator.moments})

    @torch.inference_mode()
    def __call__(self, obs: Any, deterministic: bool = False) -> Any:
        inputs = self.translator.to_inputs(np.asarray(gym.spaces.flatten(self.translator.space, obs))[None])
        noise = torch.zeros(1) if deterministic else self.agent.draw_noise(1)
        actions = self.agent.act(torch.from_numpy(inputs).to(self.device), noise.to(self.device))
        return self.translator.to_env_actions(actions.cpu().numpy())[0]


def play_episodes(policy: Policy, seeds: list[int], args: Args, video: Path | None = None) -> list[float]:
    """The return of one evaluation episode per seed."""
    scores, cut = [0.0] * len(seeds), False
    env = make_env(args, render_mode="rgb_array") if video else make_env(args)
    with env, open_video(video, env.metadata.get("render_fps", 30)) as film:
        for episode, seed in enumerate(seeds):
            obs, _ = env.reset(seed=seed)
            for length in count(1):
                if film is not None:
                    film.append_data(env.render())
                obs, reward, terminated, truncated, _ = env.step(policy(obs, args.deterministic))
                scores[episode] += np.asarray(reward).item()
                if terminated or truncated or is_endless(env, length):
                    cut |= not (terminated or truncated)
                    break
    if cut:
        notify(CAP_NOTICE)
    return scores


def is_endless(env: gym.Env, length: int) -> bool:
    return length >= EPISODE_CAP and not (env.spec and env.spec.max_episode_steps)


# ---- Runs ----------------------------------------------------------------------------------------
# Folders, logs, checkpoints and the command line. Nothing below is part of the algorithm.

SCRIPT = "reinforce"  # written into checkpoints, so that a renamed copy of this file still opens them
FORMAT_VERSION = 1
# These belong to one command, and never carry over from a saved run.
SOURCES = {"run_dir", "resume", "init_from", "eval"}
# These do not affect what is learnt, so a resumed run may change them.
FREE_SETTINGS = {
    *("total_timesteps", "checkpoint_every", "eval_episodes", "deterministic", "capture_video"),
    *("device", "num_threads", "torch_deterministic", "async_envs", "compile"),
    *("track", "wandb_project_name", "wandb_entity"),
}
# Every other number need only be finite and not negative.
POSITIVE_SETTINGS = {
    "total_timesteps",
    "num_steps",
    "num_threads",
    "adam_eps",
    "max_grad_norm",
    "hidden_sizes",
}


class RunError(Exception):
    """A fault that the user can put right. The command line prints it with no traceback."""


def notify(message: str) -> None:
    print(f"note: {message}", file=sys.stderr, flush=True)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_finite(values: Any, what: str, step: int) -> None:
    if not np.isfinite(values).all():
        raise RunError(f"{what} is NaN or infinite at step {step}")


def check_learning(args: Args) -> None:
    if args.total_timesteps < args.num_steps:
        budget = f"--total-timesteps {args.total_timesteps:.0f}"
        raise RunError(f"{budget} is less than one batch: --num-steps {args.num_steps}")
    if args.num_steps < 2 and args.norm_adv:
        raise RunError("--num-steps 1 allows a batch of 1 step, whose return would be standardized to 0")


def check_ranges(args: Args) -> None:
    for name, setting in asdict(args).items():
        for value in setting if isinstance(setting, tuple | list) else [setting]:
            if not isinstance(value, int | float):
                continue
            for broken, rule in [
                (not abs(value) < 2**63, "finite and under 2^63"),
                (name in ("gamma", "gae_lambda") and not 0 <= value <= 1, "between 0 and 1"),
                (name in POSITIVE_SETTINGS and value <= 0, "positive"),
                (name != "init_log_std" and value < 0, "0 or more"),
            ]:
                if broken:
                    raise RunError(f"{flag(name)} must be {rule}, not {value}")


def check_memory(args: Args, bytes_per_step: int) -> None:
    # Allocating is no test: the system promises memory freely, then kills the run when it is used.
    needed = args.num_steps * bytes_per_step
    if sys.platform != "win32" and needed > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        sizes = f"--num-steps {args.num_steps}"
        raise RunError(f"a buffer of {sizes} needs {needed / 1e9:,.1f} GB, more than this machine's memory")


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


def open_video(path: Path | None, fps: float) -> Any:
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


def plain(args: Args) -> dict[str, Any]:
    """The settings as JSON holds them, which is also what a checkpoint can load safely."""
    try:
        return json.loads(json.dumps(asdict(args), default=os.fspath))
    except TypeError as error:
        raise RunError(f"settings must be plain numbers, text, lists or dicts: {error}") from error


def to_args(settings: dict[str, Any]) -> Args:
    """The inverse of `plain`. A setting newer than the saved run takes its default."""
    known = {name: settings.get(name, default) for name, default in plain(Args()).items()}
    known.update({name: tuple(value) for name, value in known.items() if isinstance(value, list)})
    return Args(**known)


def merge_saved_settings(args: Args, folder: str) -> Args:
    """The saved run's settings, overridden by those that were given."""
    old, asked, defaults = plain(to_args(load_checkpoint(folder)["args"])), plain(args), plain(Args())
    given = vars(args)["given"] | SOURCES | {name for name in asked if asked[name] != defaults[name]}
    if not args.resume:
        given |= FREE_SETTINGS - {"total_timesteps"}
    elif not device_works(old["device"]):
        given.add("device")
    new = {name: asked[name] if name in given else old[name] for name in old}
    if "env_kwargs" in new:
        kept = old["env_kwargs"] if new["env_id"] == old["env_id"] else {}
        new["env_kwargs"] = kept | asked["env_kwargs"]

    changed = {name for name in old if old[name] != new[name]} - SOURCES - FREE_SETTINGS
    if args.init_from and "norm_obs" in changed:
        raise RunError(f"--norm-obs cannot change: the weights in {folder} expect {old['norm_obs']}")
    refused = changed - ({"seed", "env_id", "env_kwargs", "max_episode_frames"} if args.eval else set())
    if refused and not args.init_from:
        changes = ", ".join(f"{flag(name)} from {old[name]} to {new[name]}" for name in sorted(refused))
        raise RunError(f"a saved run cannot change {changes}; use --init-from to start a new run from it")
    return to_args(new)


def prepare(args: Args, training: bool = True) -> Args:
    """Complete and check the settings, then set up torch and the random streams."""
    if training and args.eval:
        raise RunError("train() does not take eval: call evaluate(folder) or load_policy(folder)")
    sources = [folder for folder in (args.resume, args.init_from, args.eval) if folder is not None]
    if len(sources) > 1 or "" in sources:
        raise RunError("give one folder to one of --resume, --init-from and --eval")
    same_folder = args.resume or args.eval
    if same_folder and args.run_dir and Path(args.run_dir).resolve() != Path(same_folder).resolve():
        raise RunError("--run-dir is for a new run: --resume and --eval write into the saved run's folder")
    if args.eval_episodes == 0 and (args.eval or args.capture_video):
        raise RunError("--eval-episodes 0 leaves nothing for --eval or --capture-video to do")
    if sources:
        args = merge_saved_settings(args, sources[0])
    check_ranges(args)
    if not device_works(args.device):
        raise RunError(f"--device {args.device} is not available here; try --device cpu")
    check_learning(args)
    if args.capture_video:
        check_video(args)
    torch.set_num_threads(args.num_threads)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    seed_everything(args.seed)
    return replace(args, total_timesteps=int(args.total_timesteps))


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)  # for envs that draw from these two global streams
    np.random.seed(seed % 2**32)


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


def load_checkpoint(folder: str | Path) -> dict[str, Any]:
    path = Path(folder) / "checkpoint.pt"
    if not os.path.isfile(path):
        raise RunError(f"{folder} is not a run folder, which would hold a checkpoint.pt")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version, script = int(checkpoint["format_version"]), checkpoint["script"]
    except Exception as error:  # damaged files raise errors of every type
        raise RunError(f"{path} is truncated, damaged or not a checkpoint of this project") from error
    if version > FORMAT_VERSION:
        raise RunError(f"{path} has format {version}, newer than this script's {FORMAT_VERSION}: upgrade it")
    if script != SCRIPT:
        raise RunError(f"{path} was written by {script}.py, and this is {SCRIPT}.py")
    if missing := {"args", "global_step", "agent", "optimizer", "normalizers", "rng"} - set(checkpoint):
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
    """Like deepcopy for nested dicts of tensors, and cheap enough to call after every update."""
    if isinstance(state, dict):
        return {key: cloned(value) for key, value in state.items()}
    return state.clone() if isinstance(state, Tensor) else state


def create_folder(args: Args) -> Path:
    """Claim a folder that no other run has, even one started in the same instant."""
    labels = [re.sub(r"[^\w.-]", "-", label, flags=re.ASCII)[:60] for label in (args.env_id, args.exp_name)]
    stem = "__".join([*labels, str(args.seed), time.strftime("%Y%m%d-%H%M%S")])
    for attempt in count(1):
        folder = Path(args.run_dir or Path("runs", stem if attempt == 1 else f"{stem}-{attempt}"))
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            if not any((folder / name).exists() for name in ("checkpoint.pt", "episodes.csv")):
                with suppress(FileExistsError):
                    (folder / "config.json").touch(exist_ok=False)
                    break
        if args.run_dir:
            raise RunError(f"{folder} already holds a run: continue it with --resume, or change --run-dir")
    return folder


def open_episode_log(path: Path, step: int) -> io.BufferedRandom:
    """Lock the log against a second writer, and drop the rows that came after the checkpoint."""
    log = path.open("a+b")
    if sys.platform != "win32":
        fcntl = import_module("fcntl")
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.close()
                raise RunError(f"another process is still training in {path.parent}") from None
    log.seek(0)
    kept = 0
    for row in log:
        first = row.split(b",")[0]
        if not row.endswith(b"\n") or (first.isdigit() and int(first) > step):
            break
        kept += len(row)
    log.seek(kept)
    log.truncate()
    if kept == 0:
        log.write(b"global_step,return,length\n")
    return log


def start_wandb(args: Args) -> Any:
    try:
        wandb = import_module("wandb")
        wandb.init  # noqa: B018 (a folder of old logs named wandb imports too)
    except (ImportError, AttributeError) as error:
        raise RunError("--track needs Weights & Biases: pip install wandb") from error
    try:
        tracker = wandb.init(project=args.wandb_project_name, entity=args.wandb_entity, config=plain(args))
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
        score = f"{np.mean(self.recent_returns):.1f}" if self.recent_returns else "-"
        line = (
            f"{min(step / self.budget, 1):4.0%}  {time_left} left  return {score}  {speed:.0f} steps/s  "
            f"approx-KL {diagnostics['approx_kl']:.2g}  clip {diagnostics['clipfrac']:.2f}"
        )
        width = shutil.get_terminal_size().columns - 1
        print(f"\r{line:{width}.{width}}" if self.live else line, end="" if self.live else "\n", flush=True)

    def close(self) -> None:
        if self.live and self.next_time:
            print()


class Run:
    """A run's folder. Entering restores any saved state; leaving, even by Ctrl-C, saves."""

    def __init__(
        self, args: Args, budget: int, agent: Agent, optimizer: torch.optim.Optimizer, envs: Envs
    ) -> None:
        self.args, self.agent, self.optimizer, self.envs = args, agent, optimizer, envs
        self.settings, self.progress, self.first_step = plain(args), Progress(budget), 0
        if source := args.resume or args.init_from:
            checkpoint = load_checkpoint(source)
            restore(checkpoint, agent, envs.normalizers)
        if args.resume:
            self.first_step = checkpoint["global_step"]
            if args.total_timesteps < min(self.first_step, checkpoint["args"]["total_timesteps"]):
                raise RunError(f"--total-timesteps is less than the {self.first_step} steps already taken")
            if budget <= self.first_step:
                notify("the run has used its budget; a larger --total-timesteps extends it")
            optimizer.load_state_dict(checkpoint["optimizer"])
            torch.set_rng_state(checkpoint["rng"])
        self.take_snapshot(self.first_step)
        envs.start(self.first_step)

    def __enter__(self) -> Self:
        args, step = self.args, self.first_step
        with ExitStack() as stack:
            self.tracker = stack.enter_context(start_wandb(args)) if args.track else None
            self.folder = Path(args.resume) if args.resume else create_folder(args)
            if self.tracker:
                self.tracker.name = self.folder.resolve().name
            with writing_to(self.folder):
                self.episode_log = stack.enter_context(open_episode_log(self.folder / "episodes.csv", step))
                self.save()
                config = json.dumps(self.settings | {"versions": library_versions()}, indent=2)
                write_atomically(self.folder / "config.json", config.encode() + b"\n")
                while any(self.folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
                    time.sleep(0.05)  # TensorBoard orders its files by the second in their names
                # purge_step hides whatever an interrupted run logged after its checkpoint.
                self.writer = SummaryWriter(str(self.folder.resolve()), purge_step=step + 1, flush_secs=5)
            stack.callback(self.writer.close)
            self.resources = stack.pop_all()
        print(f"Training on {args.env_id} from step {step}, in {self.folder}", flush=True)
        self.start_time = time.perf_counter()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.progress.close()
        try:
            if not isinstance(error, RunError):  # on the way to a NaN, the latest weights are suspect
                self.save()
        finally:
            with suppress(OSError):  # a full disk has been reported already
                self.resources.close()
        print(f"The run is in {self.folder}, with a checkpoint of step {self.saved_step}", flush=True)
        if error is not None and not isinstance(error, RunError):
            script = globals().get("__file__", f"{SCRIPT}.py")
            command = shlex.join([sys.executable, script, "--resume", str(self.folder)])
            print(f"To continue: {command}", flush=True)

    def record(self, diagnostics: dict[str, float]) -> None:
        """Log one update and its episodes, and write a checkpoint if one is due."""
        step = self.envs.steps
        for name, value in diagnostics.items():
            check_finite(value, f"the update's {name}", step)
        weights = torch.stack([parameter.detach().sum() for parameter in self.agent.parameters()])
        check_finite(weights.tolist(), "the loss's gradient", step)

        speed = (step - self.first_step) / (time.perf_counter() - self.start_time)
        with writing_to(self.folder):
            for end, score, length in self.envs.finished:
                self.episode_log.write(f"{end},{score},{length}\n".encode())
                self.log(end, {"charts/episodic_return": score, "charts/episodic_length": length})
                self.progress.recent_returns.append(score)
            self.envs.finished.clear()
            self.episode_log.flush()
            charts = {"charts/learning_rate": self.optimizer.param_groups[0]["lr"], "charts/SPS": speed}
            self.log(step, charts | {f"losses/{name}": value for name, value in diagnostics.items()})
            self.take_snapshot(step)
            if time.monotonic() - self.saved_time >= self.args.checkpoint_every:
                self.writer.flush()
                self.save()
        self.progress.show(step, speed, diagnostics)

    def log(self, step: int, scalars: dict[str, float]) -> None:
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, value, step)
        if self.tracker:
            self.tracker.log(scalars | {"global_step": step})

    def take_snapshot(self, step: int) -> None:
        """Copy the state between updates, so that an interrupt at any moment has a whole one to save."""
        self.snapshot = {
            "format_version": FORMAT_VERSION,
            "script": SCRIPT,
            "args": self.settings,
            "global_step": step,
            "agent": cloned(self.agent.state_dict()),
            "optimizer": cloned(self.optimizer.state_dict()),
            "normalizers": {name: moments.state_dict() for name, moments in self.envs.normalizers.items()},
            "rng": torch.get_rng_state(),
        }

    def save(self) -> None:
        content = io.BytesIO()
        torch.save(self.snapshot, content)
        write_atomically(self.folder / "checkpoint.pt", content.getvalue())
        self.saved_step, self.saved_time = self.snapshot["global_step"], time.monotonic()


def library_versions() -> dict[str, str]:
    versions = {"python": sys.version.split()[0]}
    for name in ("torch", "gymnasium", "numpy", "tensorboard", "tyro", "mujoco", "ale-py"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def load_policy(run_dir: str | Path, device: str = "cpu") -> Policy:
    """The policy saved in a run's folder. Its env is made once, to learn the spaces."""
    checkpoint = load_checkpoint(run_dir)
    with torch.random.fork_rng(devices=[]):  # building a network must not disturb the caller's stream
        return Policy(replace(to_args(checkpoint["args"]), device=device), checkpoint)


def evaluate(run_dir: str | Path, **settings: Any) -> Policy:
    """What --eval does, as in `evaluate("runs/mine", eval_episodes=100)`. Returns the policy."""
    return score_run(run_dir, prepare(Args(eval=str(run_dir), **settings), training=False))


def score_run(run_dir: str | Path, args: Args) -> Policy:
    """Play episodes with the saved policy, write eval.json, and return the policy."""
    checkpoint = load_checkpoint(run_dir)
    policy, step = Policy(args, checkpoint), checkpoint["global_step"]
    if args.eval_episodes == 0:
        return policy

    seed_everything(args.seed)
    seeds = np.random.SeedSequence(args.seed, spawn_key=[1]).generate_state(args.eval_episodes).tolist()
    returns = []
    if args.capture_video:
        video = Path(run_dir, "videos", f"eval-{step}.mp4")
        returns += play_episodes(policy, [seeds.pop(0)], args, video)
        print(f"Video: {video}")
    returns += play_episodes(policy, seeds, args) if seeds else []
    check_finite(returns, "an evaluation reward", step)

    mean, std = float(np.mean(returns)), float(np.std(returns))
    print(f"Evaluation: return {mean:.1f} +/- {std:.1f} over {len(returns)} episodes", flush=True)
    result = {"mean_return": mean, "std_return": std, "returns": returns, "global_step": step}
    result |= {"deterministic": args.deterministic, "settings": plain(args)}
    write_atomically(Path(run_dir, "eval.json"), json.dumps(result, indent=2).encode() + b"\n")
    return policy


def parse_args(words: list[str]) -> Args:
    short_forms = {"--cuda": "--device=cuda", "--no-cuda": "--device=cpu", "--no_cuda": "--device=cpu"}
    words = [short_forms.get(word, word) for word in words]
    if words.count("--env-kwargs") + words.count("--env_kwargs") > 1:  # tyro would keep only the last
        sys.exit("error: give --env-kwargs once, followed by all the names and values")
    parsed = asdict(tyro.cli(Args, args=words, description=__doc__))
    for name, value in parsed.get("env_kwargs", {}).items():  # the text "false" would count as true
        parsed["env_kwargs"][name] = {"true": True, "false": False}.get(str(value).lower(), value)
    flags = {word.split("=")[0].replace("_", "-").replace("--no-", "--") for word in words}
    return Args(**{name: value for name, value in parsed.items() if flag(name) in flags})


def stop(signal_number: int, _frame: object) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # a second signal must not cut the save short
    raise SystemExit(128 + signal_number)


def main() -> None:
    args = parse_args(sys.argv[1:])
    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    # TensorBoard's thread would print a traceback for a full disk, which `record` reports in one line.
    report = threading.excepthook
    threading.excepthook = lambda crash: None if isinstance(crash.exc_value, OSError) else report(crash)
    try:
        if args.eval is None:
            train(args)
        else:
            score_run(args.eval, prepare(args, training=False))
    except (RunError, MemoryError, torch.OutOfMemoryError) as error:
        sys.exit("error: " + " ".join(str(error).splitlines()))


if __name__ == "__main__":
    if re.search("ipykernel|kernel_launcher", sys.argv[0]):  # pasted into a notebook cell
        print("Ready. In the next cell, try: policy = train(Args())")
    else:
        main()
