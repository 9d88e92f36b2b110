# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.10", "gymnasium>=1.3", "numpy>=2", "tensorboard>=2.20", "tyro>=1.0", "ale-py>=0.12.1",
# ]
# ///
"""Proximal Policy Optimization (PPO) for Atari games, from pixels.

Act for a while, and store how likely each action was. Estimate how much better than expected each
one turned out: its advantage. Then make the better ones likelier, over several epochs, with no
credit for moving a probability far from the stored one. Repeat.

Schulman et al., 2017, https://arxiv.org/abs/1707.06347. "Detail N" marks a choice that comes from
the authors' code, openai/baselines; docs/details.md in onefile-rl lists them all.

    python ppo_atari.py
    python ppo_atari.py --env-id ALE/Pong-v5 --run-dir runs/pong
    python ppo_atari.py --resume runs/pong
    python ppo_atari.py --eval runs/pong --capture-video
    torchrun --standalone --nproc-per-node 2 ppo_atari.py
"""

import csv
import ctypes
import hashlib
import inspect
import io
import json
import math
import os
import platform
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
from itertools import chain, count, pairwise
from operator import attrgetter, itemgetter
from pathlib import Path
from statistics import fmean
from types import MethodType, NoneType, UnionType
from typing import Any, Literal, NamedTuple, NoReturn, Self, Union, get_args, get_origin, get_type_hints

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
import tyro
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.tensorboard import SummaryWriter

# ---- Settings ------------------------------------------------------------------------------------


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(kw_only=True)
class Args:
    # The task
    env_id: str = "BreakoutNoFrameskip-v4"  # GameNoFrameskip-v4, or ALE/Game-v5 for sticky actions
    max_episode_frames: int = 108_000  # time limit of a game, at 60 frames a second
    total_timesteps: float = 10_000_000  # budget of env steps, rounded down to whole batches; 1e6 works
    seed: int = 1  # the same seed repeats a CPU run exactly

    # Collecting
    num_envs: int = 8  # envs stepped side by side (detail 1); torchrun's workers share them out
    num_steps: int = 128  # steps of each env per rollout; a batch is num-envs x num-steps (detail 1)

    # The networks
    activation: Literal["tanh", "relu", "elu", "silu"] = "relu"  # follows each hidden layer
    ortho_init: bool = True  # start from orthogonal weights (detail 2)
    bf16: bool = False  # run the trunk in bfloat16: faster with hardware for it, much slower without

    # Learning
    learning_rate: float = 2.5e-4  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0 over the budget (detail 4)
    adam_eps: float = 1e-5  # added to Adam's denominator (detail 3)
    gamma: float = 0.99  # discount per step
    gae_lambda: float = 0.95  # 0 trusts the critic, 1 trusts the observed rewards (detail 5)
    bootstrap_timeouts: bool = True  # at a time limit, count the value of the state reached
    update_epochs: int = 4  # passes over each batch (detail 6)
    num_minibatches: int = 4  # gradient steps per pass (detail 6)
    norm_adv: bool = True  # standardize advantages in each minibatch (detail 7)
    clip_coef: float = 0.1  # epsilon: how far from 1 a probability ratio still earns credit (detail 8)
    anneal_clip: bool = False  # lower clip-coef linearly to 0 over the budget
    clip_vloss: bool = True  # clip the value loss too (detail 9)
    vf_clip_coef: float | None = None  # range of the value clip; None follows clip-coef (detail 9)
    ent_coef: float = 0.01  # weight of the entropy bonus (detail 10)
    vf_coef: float = 0.5  # weight of the value loss (detail 10)
    max_grad_norm: float = 0.5  # longest gradient that Adam is given (detail 11)
    target_kl: float | None = None  # end an update once a minibatch's approx-KL exceeds this

    # The run
    exp_name: str = "ppo_atari"  # a label, used in the default folder name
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
    device: str = field(default_factory=default_device)  # a torch device; or say --cuda or --no-cuda
    num_threads: int = field(default_factory=torch.get_num_threads)  # CPU threads, for torch and the games
    compile: bool = False  # compile the networks and their gradient: a slow start, then faster
    torch_deterministic: bool = True  # ask cuDNN for repeatable results
    track: bool = False  # mirror the logs to Weights & Biases
    wandb_project_name: str = "onefile-rl"  # the project for --track
    wandb_entity: str | None = None  # the team or user for --track
    wandb_group: str | None = None  # the group for --track

    __slots__ = ("__dict__", "_given")  # which settings were passed, kept out of vars(args)


# ---- Model ---------------------------------------------------------------------------------------


class Agent(nn.Module):
    """An actor that scores the actions and a critic that predicts the return, on one shared trunk."""

    def __init__(self, num_actions: int, args: Args) -> None:
        super().__init__()
        self.num_actions, self.bf16 = num_actions, args.bf16

        def init(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
            if args.ortho_init:  # Detail 2: orthogonal weights keep the signal's scale through the layers
                nn.init.orthogonal_(layer.weight, gain)
                nn.init.zeros_(layer.get_parameter("bias"))
            return layer

        relu = partial(nn.ReLU, inplace=True)
        activation: Any = {"tanh": nn.Tanh, "relu": relu, "elu": nn.ELU, "silu": nn.SiLU}[args.activation]
        # Detail 21: the Nature DQN's CNN, in place of detail 13's networks. Both heads read it, because
        # seeing is most of the work. Any nn.Module can replace any of the three.
        self.trunk: nn.Module = nn.Sequential(
            init(nn.Conv2d(4, 32, 8, stride=4)),  # [32, 20, 20]
            activation(),
            init(nn.Conv2d(32, 64, 4, stride=2)),  # [64, 9, 9]
            activation(),
            init(nn.Conv2d(64, 64, 3)),  # [64, 7, 7]
            activation(),
            nn.Flatten(),
            init(nn.Linear(64 * 7 * 7, 512)),
            activation(),
        )
        self.actor = init(nn.Linear(512, num_actions), 0.01)  # the first policy is near uniform
        self.critic = init(nn.Linear(512, 1), 1.0)

    def look(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Every action's log-prob, [B, actions], and the values, [B], from bytes [B, 4, 84, 84]."""
        # Detail 22: scale to [0, 1] only here, so that the buffer holds bytes, a quarter of the memory.
        # Convolutions are much faster with the channels last in memory; the shape does not change.
        pixels = frames.contiguous(memory_format=torch.channels_last).float().div_(255)
        with torch.autocast(frames.device.type, torch.bfloat16, enabled=self.bf16):
            features = self.trunk(pixels).float()  # the heads stay float32, or rounding would move ratios
        return self.actor(features).log_softmax(1), self.critic(features).flatten()

    def draw_noise(self, *shape: int) -> Tensor:
        """Gumbel noise: the argmax of logits plus this is an exact sample from their softmax."""
        return -torch.empty(*shape, self.num_actions).exponential_().log()

    def act(self, frames: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Sampled actions, their log-probs and the values, each [B]. Zero noise gives the likeliest."""
        log_p, values = self.look(frames)
        actions = (log_p + noise).argmax(1)
        return actions, log_p.gather(1, actions[:, None]).flatten(), values

    def value(self, frames: Tensor) -> Tensor:
        return self.look(frames)[1]

    def forward(self, frames: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The actions' log-probs, the policy's entropies and the values, each [B]."""
        log_p, values = self.look(frames)
        return log_p.gather(1, actions[:, None]).flatten(), -(log_p.exp() * log_p).sum(1), values


# ---- Experience ----------------------------------------------------------------------------------


class RolloutBuffer:
    """T steps of N envs. Index t is transition t in every array."""

    def __init__(self, num_steps: int, num_envs: int, device: str) -> None:
        shape = (num_steps, num_envs)
        self.obs = torch.zeros((*shape, 4, 84, 84), dtype=torch.uint8, device=device)  # the only copy
        self.actions = np.zeros(shape, np.int64)
        self.rewards = np.zeros(shape, np.float32)
        self.terminated = np.zeros(shape, bool)  # a life or the game ended
        self.truncated = np.zeros(shape, bool)  # time ran out
        # The update changes the weights, after which these could not be computed again.
        self.log_probs = np.zeros(shape, np.float32)
        self.values = np.zeros(shape, np.float32)
        self.next_values = np.zeros(shape, np.float32)  # of where the action led, even if the game then reset


def as_rows(array: np.ndarray | Tensor, device: str) -> Tensor:
    """[T, N, ...] becomes [T * N, ...], with no copy on the CPU."""
    return torch.as_tensor(array, device=device).flatten(0, 1)


@torch.no_grad()
def collect_rollout(agent: Agent, envs: "Envs", buffer: RolloutBuffer, device: str) -> None:
    # Detail 1: N envs take T steps each, and unfinished episodes carry on in the next rollout.
    log_probs, values, final_frames = [], [], {}
    for t, noise in enumerate(agent.draw_noise(*buffer.rewards.shape).to(device)):
        buffer.obs[t] = torch.from_numpy(envs.obs)
        actions, log_prob, value = agent.act(buffer.obs[t], noise)
        log_probs.append(log_prob)  # these wait on the device, since each download stalls a GPU
        values.append(value)
        buffer.actions[t] = actions.cpu().numpy()
        timed_out, buffer.rewards[t], buffer.terminated[t], buffer.truncated[t] = envs.step(buffer.actions[t])
        if len(timed_out):
            final_frames[t] = timed_out

    values.append(agent.value(torch.from_numpy(envs.obs).to(device)))
    all_values = torch.stack(values).cpu().numpy()
    buffer.log_probs[:] = torch.stack(log_probs).cpu().numpy()
    buffer.values[:], buffer.next_values[:] = all_values[:-1], all_values[1:]
    for t, frames in final_frames.items():  # after a time limit, row t + 1 belongs to a new game
        buffer.next_values[t, buffer.truncated[t]] = agent.value(torch.from_numpy(frames).to(device)).cpu()


# ---- Learning ------------------------------------------------------------------------------------


class Batch(NamedTuple):
    """One row per transition."""

    obs: Tensor
    actions: Tensor
    old_log_probs: Tensor
    old_values: Tensor
    advantages: Tensor
    returns: Tensor


def compute_gae(buffer: RolloutBuffer, args: Args) -> np.ndarray:
    """Advantages, [T, N]: A_t = δ_t + γλ A_t+1, where δ_t = r_t + γ V(s_t+1) - V(s_t)."""
    ended = buffer.terminated | buffer.truncated
    # Unlike baselines: a time limit stops the episode, but the state reached still has a future.
    no_future = buffer.terminated if args.bootstrap_timeouts else ended
    deltas = buffer.rewards + args.gamma * np.where(no_future, 0, buffer.next_values) - buffer.values
    # Detail 5: GAE trades the critic's bias against the rewards' noise, and never crosses an ending.
    decay = args.gamma * args.gae_lambda * ~ended
    advantages = deltas.copy()
    for t in reversed(range(len(deltas) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return advantages


def make_batch(buffer: RolloutBuffer, args: Args) -> Batch:
    advantages = compute_gae(buffer, args)
    returns = advantages + buffer.values  # an advantage is a return minus the value, so add it back
    columns = (buffer.obs, buffer.actions, buffer.log_probs, buffer.values, advantages, returns)
    return Batch(*(as_rows(column, args.device) for column in columns))


def ppo_loss(agent: Agent, batch: Batch, clip_coef: float, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of one minibatch, and its diagnostics."""
    log_probs, entropies, values = agent(batch.obs, batch.actions)
    advantages = batch.advantages
    if args.norm_adv:  # Detail 7: per minibatch, so that the step does not depend on the rewards' scale
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)

    # The ratio compares today's policy with the one that acted, whose log-probs we stored. It is 1
    # only on the first minibatch, and has a gradient even there, since the stored term is a constant.
    log_ratio = log_probs - batch.old_log_probs
    ratio = log_ratio.exp()
    # Detail 8: take the more pessimistic term, so that pushing a ratio beyond 1 ± ε earns nothing.
    clipped_ratio = ratio.clamp(1 - clip_coef, 1 + clip_coef)
    policy_loss = -torch.min(ratio * advantages, clipped_ratio * advantages).mean()

    value_errors = (values - batch.returns).square()
    if args.clip_vloss:  # Detail 9: the same pessimism keeps each value near its stored one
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


def minibatches(batch: Batch, args: Args) -> Iterator[Batch]:
    # Detail 6: each epoch shuffles, then uses every transition exactly once.
    for _ in range(args.update_epochs):
        for rows in torch.randperm(len(batch.obs)).to(args.device).tensor_split(args.num_minibatches):
            yield Batch(*(column.index_select(0, rows) for column in batch))


def compute_gradient(agent: Agent, minibatch: Batch, clip_coef: float, args: Args) -> dict[str, Tensor]:
    loss, diagnostics = ppo_loss(agent, minibatch, clip_coef, args)
    loss.backward()
    if num_workers() > 1:  # Workers: under torchrun each has its own games, and all take the mean gradient
        diagnostics["approx_kl"] = average_gradients([*agent.parameters()], diagnostics["approx_kl"])[0]
    # Detail 11: one norm over all parameters caps the gradient's length and keeps its direction.
    nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    return diagnostics


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, clip_coef: float, args: Args
) -> dict[str, float]:
    """Learn from one batch. Returns the diagnostics, averaged over the minibatches."""
    history = []
    for minibatch in minibatches(batch, args):
        optimizer.zero_grad()
        diagnostics = compute_gradient(agent, minibatch, clip_coef, args)
        history.append(torch.stack(list(diagnostics.values())))
        if args.target_kl is not None and diagnostics["approx_kl"] > args.target_kl:
            break
        optimizer.step()

    means = dict(zip(diagnostics, torch.stack(history).mean(0).tolist(), strict=True))
    return means | explained_variance(batch.old_values, batch.returns)


def explained_variance(values: Tensor, returns: Tensor) -> dict[str, float]:
    """1 for a perfect critic, 0 for one no better than a constant. Left out if all returns are equal."""
    total, unexplained = returns.var(correction=0).item(), (returns - values).var(correction=0).item()
    return {"explained_variance": 1 - unexplained / total} if total > 0 else {}


# ---- Training ------------------------------------------------------------------------------------


def train(args: Args, callback: "_Callback | None" = None) -> "Policy":
    """`callback(step, metrics, policy)` is called after each update, and may return True to stop."""
    with join_workers(), _prepared(args) as args, closing(Envs(args, num_workers())) as envs:
        batch_size = args.num_envs * args.num_steps
        budget = int(args.total_timesteps // batch_size) * batch_size
        agent = make_agent(envs.num_actions, args)
        # Detail 3: baselines' epsilon, 1000 times torch's, damps steps where gradients are tiny.
        optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=args.adam_eps, fused=True)
        buffer = RolloutBuffer(args.num_steps, envs.size, args.device)
        extra_state: dict[str, Any] = {}  # name any module or optimizer that you add, to have it saved

        with Run(args, budget, agent, optimizer, envs, callback, extra_state) as run:
            while envs.steps < budget and not run.stopped:
                remaining = 1 - envs.steps / budget
                if args.anneal_lr:  # Detail 4: ever smaller steps let the policy settle
                    optimizer.param_groups[0]["lr"] = args.learning_rate * remaining
                clip_coef = args.clip_coef * remaining if args.anneal_clip else args.clip_coef

                collect_rollout(agent, envs, buffer, args.device)
                diagnostics = update(agent, optimizer, make_batch(buffer, args), clip_coef, args)
                run.record(diagnostics)

    return score_run(run.folder, args) if run.is_writer else Policy(args, run.snapshot)


# ---- Environments --------------------------------------------------------------------------------


def find_game(env_id: str) -> tuple[str, float]:
    """The ROM's name, and the chance that a frame repeats the last action instead of obeying."""
    try:
        import_module("ale_py")  # registers the games
    except ImportError as error:
        raise RunError("Atari games need ale-py: pip install ale-py") from error
    games = [name for name in gym.registry if re.fullmatch(r"ALE/\w+-v5|\w+NoFrameskip-v4", name)]
    if env_id in games:
        settings = gym.spec(env_id).kwargs
        return settings["game"], settings["repeat_action_probability"]
    if env_id in gym.registry and "game" not in gym.spec(env_id).kwargs:
        raise RunError(f"{env_id} is no Atari game: use ppo.py for discrete actions, or ppo_continuous.py")
    title = re.sub(r"^ALE/|(NoFrameskip|Deterministic)?(-v\d+)?$", "", env_id).title()
    guess = get_close_matches(f"ALE/{title}-v5" if "NoFrameskip" not in env_id else env_id, games, 1, 0)[0]
    raise RunError(f"{env_id} is not an id like ALE/Pong-v5 or PongNoFrameskip-v4; did you mean {guess}?")


def describe_protocol(args: Args) -> str:
    game, sticky = find_game(args.env_id)
    return (
        f"{game}: 4 frames a step, sticky actions {sticky:g}, at most {args.max_episode_frames} frames a game"
    )


def make_games(args: Args, num_envs: int, **overrides: Any) -> Any:
    """ale-py steps the games and prepares their frames in C++ threads."""
    game, sticky = find_game(args.env_id)
    settings = {
        "noop_max": 30,  # Detail 14: idle at the start, so that no opening can be learnt by heart
        "frameskip": 4,  # Detail 15: an action lasts 4 frames, for a quarter of the decisions,
        "maxpool": True,  # and the last two are merged, since some sprites show on alternate frames
        # Detail 16: a lost life ends the return, so that dying hurts at once, but the game goes on.
        # The library's `episodic_life` would restart the whole game instead.
        "life_loss_info": True,
        "use_fire_reset": True,  # Detail 17: some games wait for FIRE; see also `Envs.step`
        "grayscale": True,  # Detail 18: small grey frames hold enough, in a fourteenth of the bytes
        "img_height": 84,
        "img_width": 84,
        "reward_clipping": False,  # it would hide the score, so `Envs.step` does detail 19
        "stack_num": 4,  # Detail 20: one frame shows where things are, and four show how they move
        "repeat_action_probability": sticky,
        "max_num_frames_per_episode": args.max_episode_frames,
        "autoreset_mode": gym.vector.AutoresetMode.SAME_STEP,  # the default adds a filler step per reset
        "num_threads": min(num_envs, args.num_threads),
    }
    return import_module("ale_py.vector_env").AtariVectorEnv(game, num_envs, **settings | overrides)


def make_agent(num_actions: int, args: Args) -> Agent:
    return Agent(num_actions, args).to(args.device).eval()


def _keep_freed_memory() -> None:
    """glibc would hand a minibatch's activations back to the system, and fault them in again for the next."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**30)


class Envs:
    """N games. The learner sees lives and reward signs; the logs get whole games and true scores."""

    def __init__(self, args: Args, workers: int = 1, **overrides: Any) -> None:
        self.args, self.size = args, args.num_envs // workers
        self._first = self.size * rank() if workers > 1 else 0  # this worker's place among all the games
        check_memory(replace(args, num_envs=self.size), bytes_per_step=4 * 84 * 84)
        _keep_freed_memory()
        self.vector = make_games(args, self.size, **overrides)
        names = [action.name for action in self.vector.ale.get_action_set()]
        self.num_actions, self.spaces = len(names), {"action": names}
        self.fire = names.index("FIRE") if "FIRE" in names else None
        self.normalizers: dict[str, Any] = {}
        self.finished: list[tuple[int, float, int]] = []  # step, score and length, until they are logged
        self.last_infos: dict[int, dict[str, float]] = {}  # of those games, by step

    def start(self, steps: int) -> None:
        """Begin new games, with `steps` already taken."""
        if rank() == 0 and not self.args.quiet:
            _say(describe_protocol(self.args))
        seeds = _hash_seeds([self.args.seed, steps], self.args.num_envs)
        self.reset(np.array(seeds[self._first : self._first + self.size]))
        self.steps = steps

    def reset(self, seeds: np.ndarray) -> None:
        self.obs, info = self.vector.reset(seed=seeds.astype(np.int64) % 2**31)
        self.frame_numbers, self._info = info["episode_frame_number"], info
        self.steps, self.scores, self.lengths = 0, np.zeros(len(seeds)), np.zeros(len(seeds), int)
        self.new_life = np.ones(len(seeds), bool)

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Returns the last frames of the truncated games, rewards, terminated and truncated."""
        if self.fire is not None:  # Detail 17: FIRE opens each life, or Breakout would wait for ever
            actions = np.where(self.new_life, self.fire, actions)
        self.obs, rewards, terminated, truncated, info = self.vector.step(actions)
        first_step = self.steps + self._first + 1
        self.steps += self.args.num_envs
        self.scores += rewards
        self.lengths += 1
        self.new_life = terminated | truncated

        # `terminated` cannot tell a life from a game, but a new game's frame count starts again.
        game_over = truncated | (info["episode_frame_number"] <= self.frame_numbers)
        self.frame_numbers = info["episode_frame_number"]
        for i in np.flatnonzero(game_over).tolist():
            self.finished.append((first_step + i, float(self.scores[i]), int(self.lengths[i])))
            last = {key: values[i] for key, values in self._info.items()}  # `info` is of the new game
            self.last_infos[first_step + i] = _pick_numbers(last, self.args.log_info)
            self.scores[i] = self.lengths[i] = 0
        self._info = info

        # The other rows of final_obs may be uninitialized memory.
        timed_out = info.get("final_obs", self.obs)[truncated]
        # Detail 19: only the sign, so that one learning rate suits games scored in ones or in thousands.
        return timed_out, np.sign(rewards), terminated, truncated

    def _advise(self, diagnostics: dict[str, float]) -> tuple[str, ...]:
        return ()  # bytes and signs have no scale to get wrong

    def close(self) -> None:
        self.vector.close()


def _pick_numbers(info: dict[str, Any], keys: tuple[str, ...]) -> dict[str, float]:
    """NaN stands for a value that is missing, or is no number."""
    numbers = dict.fromkeys(keys, math.nan)
    for key in keys:
        with suppress(KeyError, TypeError, ValueError):
            numbers[key] = float(np.asarray(info[key]).item())
    return numbers


def _check_spaces(checkpoint: dict[str, Any], spaces: dict[str, Any], args: Args) -> None:
    old, new = (", ".join(side["action"]) for side in (checkpoint.get("spaces", spaces), spaces))
    if old != new:
        notify(f"the run's actions were {old}, and those of {args.env_id} are {new}")


class Policy(nn.Module):
    """A trained agent: `action = policy(frames)`, for one stack of bytes, [4, 84, 84], or a batch."""

    def __init__(self, args: Args, checkpoint: dict[str, Any], with_env: bool = True) -> None:
        """`with_env` opens the game, and checks it. Otherwise the saved actions serve."""
        super().__init__()
        spaces = checkpoint.get("spaces", {})
        if with_env:
            with closing(Envs(replace(args, num_envs=1))) as envs:
                spaces = envs.spaces
        self.agent, self.device = (
            make_agent(len(spaces["action"]), replace(args, ortho_init=False)),
            args.device,
        )
        restore(checkpoint, self.agent, {})
        _check_spaces(checkpoint, spaces, args)
        if args.eval and not args.quiet:
            _say(describe_protocol(args))

    @torch.inference_mode()
    def forward(self, obs: Any, deterministic: bool = False) -> Any:
        frames = torch.tensor(np.asarray(obs), device=next(self.parameters()).device)
        if frames.shape[-3:] != (4, 84, 84) or frames.ndim > 4 or frames.dtype != torch.uint8:
            raise RunError(f"a policy takes uint8 frames, (4, 84, 84), not {frames.dtype} {np.shape(obs)}")
        batch = frames.view(-1, 4, 84, 84)
        noise = torch.zeros(1) if deterministic else self.agent.draw_noise(len(batch))
        actions = self.agent.act(batch, noise.to(frames.device))[0]
        return actions.cpu().numpy() if frames.ndim == 4 else int(actions)


def play_episodes(policy: Policy, seeds: list[int], args: Args, video: Path | None = None) -> list[float]:
    """The score of one whole game per seed."""
    args = replace(args, num_envs=1)
    envs = [Envs(args)]
    if video:  # the library cannot render, but a twin given the same seed and actions sees in colour
        envs.append(Envs(args, grayscale=False, img_height=210, img_width=160, stack_num=1))
    with open_video(video, fps=15) as film:
        for played, seed in enumerate(seeds):
            for env in envs:
                env.reset(np.array([seed]))
            while len(envs[0].finished) == played:
                if film is not None:
                    film.append_data(envs[1].obs[0, 0])
                action = policy(envs[0].obs[0], args.deterministic)
                for env in envs:
                    env.step(np.array([action]))
    return [score for _, score, _ in envs[0].finished]


# ---- Workers -------------------------------------------------------------------------------------


@contextmanager
def join_workers() -> Iterator[None]:
    """Meet the others that torchrun started. Without torchrun there is one worker, and no network."""
    with ExitStack() as stack:
        if "WORLD_SIZE" in os.environ and not dist.is_initialized():
            has_gpu = torch.cuda.is_available() and dist.is_nccl_available()
            if has_gpu:
                torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
            elif sys.platform == "linux":
                stack.enter_context(own_cores())
            store, own_rank, size = next(dist.rendezvous("env://"))
            # After a restart, torchrun's store still holds the dead workers' addresses.
            store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
            backend = "cpu:gloo,cuda:nccl" if has_gpu else "gloo"
            dist.init_process_group(backend, store=store, rank=own_rank, world_size=size)
            stack.callback(dist.destroy_process_group)
        yield


@contextmanager
def own_cores() -> Iterator[None]:
    """Keep Linux from delaying messages when no core is spare. gloo's threads inherit both settings."""
    cores, policy = sorted(os.sched_getaffinity(0)), os.sched_getscheduler(0)
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    with ExitStack() as undo:
        with suppress(OSError):
            # Under this policy a thread that wakes does not displace the one whose lock it needs.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            if policy == os.SCHED_OTHER:
                undo.callback(os.sched_setscheduler, 0, policy, os.sched_param(0))
            if 1 < neighbours <= len(cores):  # on its own cores, it never queues behind another worker
                os.sched_setaffinity(0, cores[int(os.environ["RANK"]) % neighbours :: neighbours])
                undo.callback(os.sched_setaffinity, 0, cores)
        yield


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def num_workers() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def exchange(collective: Callable[..., object], *tensors: object) -> None:
    try:
        collective(*tensors)
    except RuntimeError as error:
        cause = "another worker was killed, or stopped with the error in its own output"
        raise _WorkerError(f"worker {rank()} lost contact: {cause}") from error


def average(tensor: Tensor) -> Tensor:
    if num_workers() > 1:
        exchange(dist.all_reduce, tensor)
    return tensor / num_workers()


def average_gradients(parameters: list[nn.Parameter], approx_kl: Tensor) -> Tensor:
    """Give every worker the mean gradient. Returns the mean approx-KL, which rides in the same message."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    message = average(torch.cat([*(gradient.flatten() for gradient in gradients), approx_kl.view(1)]))
    *means, mean_kl = message.split_with_sizes([*(gradient.numel() for gradient in gradients), 1])
    for gradient, mean in zip(gradients, means, strict=True):
        gradient.copy_(mean.view_as(gradient))
    return mean_kl


def from_first_worker(content: bytes) -> bytes:
    if num_workers() == 1:
        return content
    size = torch.tensor([len(content)])
    exchange(dist.broadcast, size, 0)
    message = torch.tensor(np.frombuffer(content.ljust(int(size)), np.uint8)[: int(size)])
    exchange(dist.broadcast, message, 0)
    return message.numpy().tobytes()


def gather(value: Any) -> list[Any]:
    """Every worker's value, in order of rank. As JSON, since torch's own way unpickles what arrives."""
    if num_workers() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = torch.tensor([len(text)])
    exchange(dist.all_reduce, longest, dist.ReduceOp.MAX)
    mine = torch.tensor(np.frombuffer(text.ljust(int(longest)), np.uint8))
    messages = [torch.empty_like(mine) for _ in range(num_workers())]
    exchange(dist.all_gather, messages, mine)
    return [json.loads(message.numpy().tobytes()) for message in messages]


def _check_workers(args: Args) -> None:
    neighbours, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if args.device.startswith("cuda") and dist.is_initialized() and neighbours > gpus > 0:
        raise RunError(f"each worker needs a GPU of its own, and this machine has {gpus} for {neighbours}")
    ours = plain(args)
    learning = sorted(set(ours) - SOURCES - FREE_SETTINGS | {"total_timesteps"})
    for theirs in gather(ours):  # workers with different loops would wait for each other for ever
        if differing := [flag(name) for name in learning if theirs[name] != ours[name]]:
            raise RunError(f"the workers were given different {', '.join(differing)}")


def _start_together(agent: Agent, seed: int, step: int) -> None:
    """The same weights for all, and for each its own luck."""
    if num_workers() > 1:  # the same seed can round differently on another machine
        for tensor in agent.state_dict().values():
            exchange(dist.broadcast, tensor, 0)
    if rank() > 0:
        seed_everything(int(np.random.SeedSequence([seed, step], spawn_key=[2, rank()]).generate_state(1)[0]))


def _restart_note(args: Args) -> Path | None:
    """A file that names the run's folder. It lies among torchrun's logs, so only this launch finds it."""
    log = os.environ.get("TORCHELASTIC_ERROR_FILE")  # LAUNCH/attempt_N/RANK/error.json
    if not (log and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))):
        return None
    return Path(log).parents[2] / hashlib.sha256(repr(plain(args)).encode()).hexdigest()


def _resumed_if_restarted(args: Args) -> Args:
    """With --max-restarts, torchrun repeats the first command after a worker dies."""
    note = _restart_note(args)
    folder = from_first_worker(note.read_bytes() if note and note.exists() else b"")
    return replace(args, resume=os.fsdecode(folder), init_from=None) if folder else args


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


def _compilable(function: Any) -> Any:
    """Leave `function(agent, ..., args)` as it is, unless --compile is given."""

    @wraps(function)
    def dispatch(agent: Any, *inputs: Any, **named: Any) -> Any:
        args = next((value for value in inputs if isinstance(value, Args)), None)
        if named or not (args and args.compile):
            return function(agent, *inputs, **named)
        if getattr(agent, "_compiler", None) is None or agent._compiler.args is not args:
            agent._compiler = _Compiler(agent, args)
            for name in ("act",):
                method = getattr(type(agent), name)
                setattr(agent, name, MethodType(partial(agent._compiler.infer, method), agent))
        return agent._compiler.learn(function, inputs)

    return dispatch


compute_gradient = _compilable(compute_gradient)


# ---- Runs ----------------------------------------------------------------------------------------
# Folders, logs, checkpoints and the command line. Nothing below is part of the algorithm.

SCRIPT = "ppo_atari"  # written into checkpoints, so that a renamed copy of this file still opens them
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
    *("max_episode_frames", "clip_coef", "vf_clip_coef", "target_kl"),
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
    least = 2 if args.norm_adv else 1  # a lone advantage would be standardized to 0
    if batch_size // num_workers() < least * args.num_minibatches:
        raise RunError(f"{batch}, too few for --num-minibatches {args.num_minibatches} of {least} or more")
    if args.num_envs % num_workers():
        raise RunError(f"--num-envs {args.num_envs} cannot be shared evenly among {num_workers()} workers")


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
    check_encoder()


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
    checkpoint = load_checkpoint(folder, together=True)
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
    _check_workers(args)  # Workers: they must agree
    if not device_works(args.device):
        raise RunError(f"--device {args.device} is not available here; try --device cpu")
    check_learning(args)
    if args.capture_video and rank() == 0:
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
        yield _resumed_if_restarted(prepare(args, training))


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


def load_checkpoint(folder: str | Path, together: bool = False) -> dict[str, Any]:
    path, content = Path(folder) / "checkpoint.pt", b""
    with suppress(OSError):
        content = path.read_bytes() or b"empty"
    if together:  # Workers: all call this, and only the first needs the file
        content = from_first_worker(content)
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
        checkpoint = load_checkpoint(source, together=True)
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
        self.is_writer = rank() == 0  # Workers: the first logs, saves, evaluates and calls back for all
        _start_together(self.agent, self.args.seed, self.first_step)  # Workers: from the first one's weights
        self._noted: set[str] = set()
        self._unsaved_best: tuple[dict[str, Any], dict[str, Any]] | None = None
        if budget <= self.first_step:
            self._note("the run has used its budget; a larger --total-timesteps extends it")
        if self.args.eval_every > budget:
            self._note("--eval-every is more than the budget, so there will be no best/")
        if any(re.search("Dropout|BatchNorm", type(layer).__name__) for layer in self.agent.modules()):
            self._note("dropout and batch norm stay in eval mode, or the ratio would move with no update")
        self.take_snapshot(self.first_step)
        self.envs.start(self.first_step)

    def _note(self, message: str) -> None:
        if not self.is_writer:  # Workers: once is enough
            return
        if message not in self._noted:
            self._noted.add(message)
            notify(message)

    def __enter__(self) -> Self:
        if not self.is_writer:  # Workers: the others need no folder
            return self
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
                if note := _restart_note(args):  # Workers: from now on there is a run to resume
                    note.write_bytes(os.fsencode(self.folder))
            if not args.quiet:
                _say(f"Training {num_workers()} x {args.env_id} from step {step}, in {self.folder}")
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
        if not self.is_writer:  # Workers: the others have nothing to save
            return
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
            if num_workers() > 1:  # Workers: they are started by torchrun
                torchrun = ["torch.distributed.run", "--standalone", f"--nproc-per-node={num_workers()}"]
                words[1:1] = ["-m", *torchrun]
            command = (subprocess.list2cmdline if sys.platform == "win32" else shlex.join)(words)
            # Workers: other machines have commands of their own.
            if int(os.environ.get("LOCAL_WORLD_SIZE", num_workers())) < num_workers():
                command = f"repeat each machine's torchrun command, ending in {shlex.join(words[5:])}"
            _say(f"To continue: {command}")

    def record(self, diagnostics: dict[str, float], signals: Sequence[int] = ()) -> None:
        """Pool one update's results for the writer. If one worker is to stop, all do."""
        envs = self.envs
        episodes = [(episode, envs.last_infos.pop(episode[0], {})) for episode in envs.finished]
        rows, played, received = zip(*gather([diagnostics, episodes, signals]), strict=True)
        envs.finished = sorted(tuple(episode) for episode, _ in chain(*played))
        envs.last_infos = {episode[0]: info for episode, info in chain(*played)}
        self.write({name: fmean(row[name] for row in rows if name in row) for name in diagnostics})
        for number in chain(*received):
            raise SystemExit(128 + number)
        self.stopped = any(gather(self.stopped))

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

    def write(self, diagnostics: dict[str, float]) -> None:
        """Log one update and its episodes. Evaluate, call back and save, as each is due."""
        step, last_step = self.envs.steps, self.snapshot["global_step"]
        for name, value in diagnostics.items():
            check_finite(value, f"the update's {name}", step)
        weights = torch.stack([parameter.detach().sum() for parameter in self.agent.parameters()])
        check_finite(weights.tolist(), "the loss's gradient", step)
        if not self.is_writer:  # Workers: the rest is the writer's
            self.envs.finished.clear()
            return self.take_snapshot(step)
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
        elif os.environ.get("RANK", "0") == "0":
            score_run(args.eval, prepare(args, training=False))
    except (RunError, MemoryError, torch.OutOfMemoryError) as error:
        sys.exit("error: " + " ".join(str(error).splitlines()))


if __name__ == "__main__":
    if "__file__" in globals():
        main()
    else:  # pasted into a notebook cell
        print("Ready. In the next cell, try: policy = train(Args())")
