# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.10", "gymnasium>=1.3", "numpy>=2", "tensorboard>=2.20", "tyro>=1.0", "ale-py>=0.12.1",
# ]
# ///
"""Proximal Policy Optimization (PPO) for Atari games, from pixels: https://arxiv.org/abs/1707.06347

Act for a while, and store how likely each action was. Estimate how much better than expected each
one turned out: its advantage. Then make the better ones likelier, over several epochs, with no
credit for moving a probability far from the stored one. Repeat.

Read down to `train`. "Detail N" marks a choice from the authors' code, openai/baselines; those on
what goes into and out of an env follow it, under Environments.

    python ppo_atari.py
    python ppo_atari.py --env-id ALE/Pong-v5 --run-dir runs/pong
"""

import io
import json
import linecache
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
from functools import partial
from importlib import import_module, metadata
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter


# ---- Settings ------------------------------------------------------------------------------------
@dataclass(kw_only=True)
class Args:
    # The task
    env_id: str = "BreakoutNoFrameskip-v4"  # GameNoFrameskip-v4, or ALE/Game-v5 for sticky actions
    max_episode_frames: int = 108_000  # time limit of a game, at 60 frames a second
    total_timesteps: float = 10_000_000  # budget of env steps, rounded down to whole batches; 1e6 works
    seed: int = 1  # the same seed repeats a CPU run exactly

    # Collecting
    num_envs: int = 8  # games stepped side by side; torchrun's workers share them out
    num_steps: int = 128  # steps of each env per rollout; a batch is num-envs x num-steps

    # Learning
    activation: Literal["tanh", "relu", "elu", "silu"] = "relu"  # follows each hidden layer
    ortho_init: bool = True  # start from orthogonal weights
    bf16: bool = False  # run the trunk in bfloat16: faster with hardware for it, much slower without
    learning_rate: float = 2.5e-4  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0 over the budget
    adam_eps: float = 1e-5  # added to Adam's denominator
    gamma: float = 0.99  # discount per step
    gae_lambda: float = 0.95  # 0 trusts the critic, 1 trusts the observed rewards
    bootstrap_timeouts: bool = True  # at a time limit, count the value of the state reached
    update_epochs: int = 4  # passes over each batch
    num_minibatches: int = 4  # gradient steps per pass
    norm_adv: bool = True  # standardize advantages in each minibatch
    clip_coef: float = 0.1  # epsilon: how far from 1 a probability ratio still earns credit
    anneal_clip: bool = False  # lower clip-coef linearly to 0 over the budget
    clip_vloss: bool = True  # clip the value loss too
    vf_clip_coef: float | None = None  # range of the value clip; None follows clip-coef
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # longest gradient that Adam is given
    target_kl: float | None = None  # end an update once a minibatch's approx-KL exceeds this

    # The run
    exp_name: str = "ppo_atari"  # a label, used in the default folder name
    run_dir: str | None = None  # folder to write; None is runs/{env}__{exp}__{seed}__{time}
    checkpoint_every: float = 60.0  # seconds between checkpoints
    eval_episodes: int = 10  # episodes in an evaluation; 0 skips the one after training
    deterministic: bool = False  # evaluate the likeliest action instead of a sample
    quiet: bool = False  # print only notes and errors
    # A torch device; --cuda and --no-cuda are short for cuda and cpu
    device: str = field(default_factory=lambda: "cuda" if torch.cuda.is_available() else "cpu")
    num_threads: int = field(default_factory=torch.get_num_threads)  # CPU threads, for torch and the games
    torch_deterministic: bool = True  # ask cuDNN for repeatable results

    # These need the onefile-rl package. Leave them unset, and this file runs alone.
    config: str | None = None  # settings from TOML, a run's config.json or a preset; flags override them
    resume: str | None = None  # continue the run in this folder
    init_from: str | None = None  # start a new run from this folder's weights and settings
    eval: str | None = None  # only evaluate the run in this folder
    eval_every: float = 0  # also evaluate every this many steps, and keep the best policy in best/
    stop_at_return: float | None = None  # stop once such an evaluation's mean return reaches this
    log_info: tuple[str, ...] = ()  # chart these values from each episode's last info, as info/KEY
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
class Agent(nn.Module):
    def __init__(self, num_actions: int, args: Args) -> None:
        def init(layer: nn.Linear | nn.Conv2d, gain: float = 2**0.5) -> nn.Module:
            if args.ortho_init:  # Detail 2: orthogonal weights keep the signal's scale through the layers
                nn.init.orthogonal_(layer.weight, gain)
                nn.init.zeros_(layer.get_parameter("bias"))
            return layer

        super().__init__()
        self.num_actions, self.bf16 = num_actions, args.bf16
        relu = partial(nn.ReLU, inplace=True)
        activation: Any = {"tanh": nn.Tanh, "relu": relu, "elu": nn.ELU, "silu": nn.SiLU}[args.activation]
        # Detail 21: one CNN in place of detail 13's two networks, because seeing is most of the work.
        self.trunk = nn.Sequential(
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
        self.actor = init(nn.Linear(512, num_actions), 0.01)  # scores the actions, at first equally
        self.critic = init(nn.Linear(512, 1), 1.0)  # predicts the return

    def look(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Every action's log-prob, [B, actions], and the values, [B], from bytes [B, 4, 84, 84]."""
        frames = frames.contiguous(memory_format=torch.channels_last)  # same shape, faster convolutions
        pixels = frames.float().div_(255)  # Detail 22: scale only here, so that the buffer holds bytes
        with torch.autocast(frames.device.type, torch.bfloat16, enabled=self.bf16):
            features = self.trunk(pixels).float()  # the heads stay float32, or rounding would move ratios
        return self.actor(features).log_softmax(1), self.critic(features).flatten()

    def draw_noise(self, *shape: int) -> Tensor:
        """The argmax of logits plus Gumbel noise is Categorical(logits).sample(), but faster in bulk."""
        return -torch.empty(*shape, self.num_actions).exponential_().log()

    def act(self, frames: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Sample actions, and give their log-probs and the values too. Zero noise gives the likeliest."""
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
    """T steps of N games. Index [t, n] is the same transition in every array."""

    def __init__(self, num_steps: int, num_envs: int, device: str) -> None:
        shape = (num_steps, num_envs)
        self.obs = torch.zeros((*shape, 4, 84, 84), dtype=torch.uint8, device=device)  # the only copy
        self.actions = np.zeros(shape, np.int64)
        self.log_probs = np.zeros(shape, np.float32)  # stored, since the update overwrites what gave them
        self.values = np.zeros(shape, np.float32)
        self.next_values = np.zeros(shape, np.float32)  # of where the action led, even if the game then reset
        self.rewards = np.zeros(shape, np.float32)
        self.terminated = np.zeros(shape, bool)  # a life or the game ended
        self.truncated = np.zeros(shape, bool)  # time ran out


def as_rows(array: np.ndarray | Tensor, device: str) -> Tensor:
    return torch.as_tensor(array, device=device).flatten(0, 1)  # [T, N, ...] becomes [T * N, ...]


@torch.no_grad()
def collect_rollout(agent: Agent, envs: "Envs", buffer: RolloutBuffer, device: str) -> None:
    # Detail 1: N games take T steps each, so a batch is varied and waits for no episode to end.
    log_probs, values, last_frames = [], [], {}
    for t, noise in enumerate(agent.draw_noise(*buffer.rewards.shape).to(device)):
        buffer.obs[t] = torch.from_numpy(envs.obs)
        actions, log_prob, value = agent.act(buffer.obs[t], noise)
        log_probs.append(log_prob)  # these wait on the device, since each download stalls a GPU
        values.append(value)
        buffer.actions[t] = actions.cpu().numpy()
        timed_out, buffer.rewards[t], buffer.terminated[t], buffer.truncated[t] = envs.step(buffer.actions[t])
        if len(timed_out):
            last_frames[t] = timed_out

    values.append(agent.value(torch.from_numpy(envs.obs).to(device)))
    all_values = torch.stack(values).cpu().numpy()
    buffer.log_probs[:] = torch.stack(log_probs).cpu().numpy()
    buffer.values[:], buffer.next_values[:] = all_values[:-1], all_values[1:]
    for t, frames in last_frames.items():  # after a time limit, row t + 1 belongs to a new game
        buffer.next_values[t, buffer.truncated[t]] = agent.value(torch.from_numpy(frames).to(device)).cpu()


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


def make_batch(buffer: RolloutBuffer, args: Args) -> Batch:
    advantages = compute_gae(buffer, buffer.values, buffer.next_values, args)
    returns = advantages + buffer.values  # an advantage is a return minus the value, so add it back
    columns = (buffer.obs, buffer.actions, buffer.log_probs, buffer.values, advantages, returns)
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
    return diagnostics


def minibatches(size: int, args: Args) -> Iterator[Tensor]:
    for _ in range(args.update_epochs):  # Detail 6: shuffle and split, so that a pass uses each row once
        yield from torch.randperm(size).to(args.device).tensor_split(args.num_minibatches)


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, buffer: RolloutBuffer, clip_coef: float, args: Args
) -> dict[str, float]:
    gradient = extras().compiled(compute_gradient, agent) if args.compile else compute_gradient
    batch, history = make_batch(buffer, args), []
    for rows in minibatches(len(batch.obs), args):
        optimizer.zero_grad()
        history.append(gradient(agent, batch, rows, clip_coef, args))
        if num_workers() > 1:  # under torchrun each worker has its own games, and all take the mean gradient
            history[-1]["approx_kl"] = extras().average_gradients(agent, history[-1]["approx_kl"])
        if args.target_kl is not None and history[-1]["approx_kl"] > args.target_kl:
            break
        nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)  # Detail 11: tames freak minibatches
        optimizer.step()

    means = {name: fmean(float(entry[name]) for entry in history) for name in history[0]}
    if batch.returns.var() > 0:  # an advantage is the critic's error, so 1 is perfect and 0 is no skill
        means["explained_variance"] = 1 - (batch.advantages.var() / batch.returns.var()).item()
    return means


# ---- Training ------------------------------------------------------------------------------------
def train(args: Args, callback: Callable | None = None) -> "Policy":
    """`callback(step, metrics, policy)` is called after each update, and may return True to stop."""
    with join_workers(), prepared(args) as args, closing(Envs(args, rank(), num_workers())) as envs:
        budget = int(args.total_timesteps - args.total_timesteps % (args.num_envs * args.num_steps))
        policy = Policy(envs.num_actions, args)  # an Agent, for use outside training
        agent = policy.agent
        # Detail 3: baselines' epsilon, 1000 times torch's, damps steps where gradients are tiny.
        optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=args.adam_eps, fused=True)
        buffer = RolloutBuffer(args.num_steps, envs.size, args.device)
        extra_state: dict[str, Any] = {}  # name any module or optimizer that you add, to have it saved

        run = Run(args, budget, policy, optimizer, envs, extra_state, callback)
        with extras().team(run) if num_workers() > 1 else run as run:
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
def find_game(env_id: str) -> tuple[str, float]:
    """The ROM's name, and the chance that a frame repeats the last action instead of obeying."""
    try:
        import_module("ale_py")  # registers the games; a saved policy needs none
    except ImportError as error:
        raise RunError("Atari games need ale-py: pip install ale-py") from error
    is_game = env_id in gym.registry and re.fullmatch(r"ALE/\w+-v5|\w+NoFrameskip-v4", env_id)
    others = "other envs need ppo.py for discrete actions, or ppo_continuous.py"
    require(is_game, f"{env_id} is not a game like ALE/Pong-v5 or PongNoFrameskip-v4 ({others})")
    settings = gym.spec(env_id).kwargs
    return settings["game"], settings["repeat_action_probability"]


def make_env(args: Args, num_envs: int = 1, **overrides: Any) -> Any:
    """ale-py steps the games and prepares their frames in C++ threads."""
    game, sticky = find_game(args.env_id)
    settings = {
        "noop_max": 30,  # Detail 14: idle at the start, so that no opening can be learnt by heart
        "frameskip": 4,  # Detail 15: an action lasts 4 frames, for a quarter of the decisions,
        "maxpool": True,  # and the last two are merged, since some sprites show on alternate frames
        "life_loss_info": True,  # Detail 16: a lost life ends the return, so that dying hurts at once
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


class Envs:
    """N games. The learner sees lives and reward signs; the logs get whole games and true scores."""

    def __init__(self, args: Args, worker: int = 0, workers: int = 1, **overrides: Any) -> None:
        self.args, self.size = args, args.num_envs // workers
        self.first = worker * self.size  # this worker's place among all the games
        self.vector = make_env(args, self.size, **overrides)
        names = [action.name for action in self.vector.ale.get_action_set()]
        self.num_actions, self.spaces = len(names), {"action": names}
        self.fire = names.index("FIRE") if "FIRE" in names else None
        game, sticky = find_game(args.env_id)
        limit = f"at most {args.max_episode_frames} frames a game"
        self.protocol = f"{game}: 4 frames a step, sticky actions {sticky:g}, {limit}"
        self.twin: Any = None  # for --log-info
        self.finished: list[tuple] = []  # each game's last step, score and length

    def start(self, steps: int) -> None:
        if not self.args.quiet:
            print(self.protocol, flush=True)
        seeds = hash_seeds([self.args.seed, steps], self.first + self.size)[self.first :]
        self.twin = extras().twin(self.args, seeds) if self.args.log_info else None
        self.reset(seeds, steps)

    def reset(self, seeds: list[int], steps: int = 0) -> None:
        self.obs, info = self.vector.reset(seed=np.array(seeds) % 2**31)
        self.frame_numbers, self.new_life = info["episode_frame_number"], np.ones(self.size, bool)
        self.steps, self.scores, self.lengths = steps, np.zeros(self.size), np.zeros(self.size, int)

    def step(self, actions: np.ndarray) -> tuple:
        """Returns the last frames of the games that ran out of time, rewards, terminated and truncated."""
        if self.fire is not None:  # Detail 17: FIRE opens each life, or Breakout would wait for ever
            actions = np.where(self.new_life, self.fire, actions)
        self.obs, rewards, terminated, truncated, info = self.vector.step(actions)
        self.scores += rewards
        self.lengths += 1
        # `terminated` cannot tell a life from a game, but a new game's frame count starts again.
        game_over = truncated | (info["episode_frame_number"] <= self.frame_numbers)
        self.frame_numbers, self.new_life = info["episode_frame_number"], terminated | truncated
        last_infos = self.twin.step(actions, game_over) if self.twin else None
        for i in np.flatnonzero(game_over).tolist():
            game = (self.steps + self.first + i + 1, self.scores[i].item(), self.lengths[i].item())
            self.finished.append((*game, last_infos[i]) if last_infos else game)
            self.scores[i] = self.lengths[i] = 0
        self.steps += self.args.num_envs

        timed_out = info.get("final_obs", self.obs)[truncated]  # its other rows are uninitialized memory
        # Detail 19: only the sign, so that one learning rate suits games scored in ones or in thousands.
        return timed_out, np.sign(rewards), terminated, truncated

    def close(self) -> None:
        self.vector.close()


class Policy(nn.Module):
    """The agent, in a game's own terms: `action = policy(frames)`, for bytes [4, 84, 84] or a batch."""

    def __init__(self, num_actions: int, args: Args) -> None:
        super().__init__()
        self.agent = Agent(num_actions, args).to(args.device).eval()

    @torch.no_grad()
    def forward(self, obs: Any, deterministic: bool = False) -> Any:
        frames = torch.tensor(np.asarray(obs), device=next(self.parameters()).device)
        fits = frames.shape[-3:] == (4, 84, 84) and frames.ndim <= 4 and frames.dtype == torch.uint8
        require(fits, f"a policy takes uint8 frames, (4, 84, 84), not {frames.dtype} {tuple(frames.shape)}")
        batch = frames.view(-1, 4, 84, 84)
        noise = torch.zeros(1) if deterministic else self.agent.draw_noise(len(batch))
        actions = self.agent.act(batch, noise.to(frames.device))[0]
        return actions.cpu().numpy() if frames.ndim == 4 else int(actions)

    @torch.no_grad()
    def answer(self, frames: Tensor, noise: Tensor) -> Tensor:
        """Actions and log-probs. A checkpoint keeps some, to tell whether other code is the same policy."""
        agent = deepcopy(self.agent).cpu()
        agent.bf16 = False  # it rounds differently on each machine, as a GPU's convolutions do
        return torch.column_stack([*agent.act(frames, noise)[:2], agent.look(frames)[0]])

    def agrees_with(self, frames: Tensor, noise: Tensor, answers: Tensor) -> bool:
        rounding = 2e-5 * (1 + answers[:, 1:].abs().max())
        return bool(((self.answer(frames, noise) - answers).abs() <= rounding).all())


def join_workers() -> Any:
    is_one_of_several = int(os.environ.get("WORLD_SIZE", 1)) > 1
    return extras(needed_for="torchrun").join_workers() if is_one_of_several else nullcontext()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def num_workers() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


# ---- Runs: nothing below is part of the algorithm ------------------------------------------------
SCRIPT, FORMAT_VERSION = "ppo_atari", 3  # in checkpoints, so that a renamed copy still opens them
linecache.checkcache(FILE := train.__code__.co_filename)
SOURCE = "".join(linecache.getlines(FILE))  # read now, since the file may be edited while it runs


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
    check("eval_episodes", "between 0 and a million", lambda x: 0 <= x <= 1e6)
    check("seed learning_rate ent_coef vf_coef checkpoint_every", "0 or more", lambda x: x >= 0)
    check("total_timesteps num_envs num_steps num_threads adam_eps", "positive", lambda x: x > 0)
    check("max_episode_frames update_epochs num_minibatches max_grad_norm", "positive", lambda x: x > 0)
    check("clip_coef vf_clip_coef target_kl", "positive", lambda x: x > 0)
    size, budget = args.num_envs * args.num_steps, args.total_timesteps
    batch = f"one batch, --num-envs {args.num_envs} x --num-steps {args.num_steps} = {size} steps"
    require(budget >= size, f"--total-timesteps {budget:.0f} is less than {batch}")
    rows = size // num_workers() // args.num_minibatches  # a lone advantage would be standardized to 0
    require(rows > args.norm_adv, f"{batch}, is too few for --num-minibatches {args.num_minibatches}")
    require(args.num_envs % num_workers() == 0, f"{num_workers()} workers cannot share --num-envs evenly")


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
            self.envs.start(self.first_step)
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
            obs = torch.randint(256, (2, 4, 84, 84), dtype=torch.uint8)  # static tries every pixel
            noise = self.policy.agent.draw_noise(len(obs)).detach()
        record = {"format_version": FORMAT_VERSION, "script": SCRIPT, "source": self.source}
        record |= {"args": self.settings, "spaces": self.envs.spaces, "global_step": step}
        state = {"agent": self.policy.agent.state_dict(), "optimizer": self.optimizer.state_dict()}
        state["normalizers"] = {}  # bytes and signs need none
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
    """Play --eval-episodes whole games."""
    seed_everything(args.seed)
    alone = replace(args, num_envs=1)
    with closing(extras().filmed_env(alone, step) if args.capture_video else Envs(alone)) as envs:
        for played, seed in enumerate(seeds or hash_seeds([args.seed], args.eval_episodes, 1)):
            envs.reset([seed])
            while len(envs.finished) == played:
                envs.step(policy(envs.obs, args.deterministic))
    returns = [score for _, score, _ in envs.finished]
    mean, std = np.mean(returns).item(), np.std(returns).item()
    if not args.quiet:
        print(f"Evaluation: return {mean:.5g} +/- {std:.3g} over {len(returns)} episodes")
    result = {"mean_return": mean, "std_return": std, "returns": returns, "cut_episodes": 0}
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
        policy = Policy(len(saved["spaces"]["action"]), replace(args, ortho_init=False))  # which is slow
    with suppress(RuntimeError), torch.random.fork_rng(devices=[]):  # raised if the weights do not fit
        torch.set_rng_state(saved["rng"])  # as when the samples were answered, in case `act` draws
        policy.agent.load_state_dict(saved["agent"])
        if not saved["samples"] or policy.agrees_with(*saved["samples"]):  # older runs have none
            return package.vetted(policy, saved, run_dir) if package else policy
    original = Path(run_dir, saved["source"]) if saved["source"] else "the script that wrote it"
    raise RunError(f"this code computes another policy than the one saved in {run_dir}: use {original}")


def evaluate(run_dir: str | Path, **settings: Any) -> Policy:
    """What --eval does, as in `evaluate("runs/mine", eval_episodes=100)`. Returns the policy."""
    return extras(needed_for="--eval").evaluate(Args(eval=str(run_dir), **settings))


def parse_args(words: list[str]) -> Args:
    short_forms = {"--cuda": "--device=cuda", "--no-cuda": "--device=cpu", "--no_cuda": "--device=cpu"}
    words = [short_forms.get(word, word) for word in words]
    args = tyro.cli(Args, args=words, description=__doc__)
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
        if args.eval is None:
            train(args)
        elif os.environ.get("RANK", "0") == "0":  # under torchrun, one evaluation is enough
            extras(needed_for="--eval").evaluate(args)
    except (RunError, gym.error.Error, MemoryError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__" and "__file__" in globals():  # pasted into a notebook, it only defines things
    main()
