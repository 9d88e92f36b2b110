# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.10", "gymnasium>=1.3", "numpy>=2", "tensorboard>=2.20", "tyro>=1.0"]
# ///
"""PPO with memory, action masks, images, mixed actions and batched envs: https://arxiv.org/abs/1707.06347

Read it as a diff against ppo.py. The loss and the update are the same. The agent is built from the
env's spaces: an encoder, then an LSTM if you ask for one, then a head for every part of the action.
Where none of that is needed, it learns the weights of ppo.py or ppo_continuous.py, bit for bit.

Read down to `train`. "Detail N" marks a choice from the authors' code, openai/baselines; those on
what goes into and out of an env follow it, under Environments.

    python variants/ppo_general.py --env-id Taxi-v4
    python variants/ppo_general.py --env-id Pendulum-v1 --lstm
    python variants/ppo_general.py --env-id minatar.gym:MinAtar/Breakout-v1
    python variants/ppo_general.py --batched --num-envs 64
"""

# A setting that is None has been decided before anything reads it.
# mypy: no-strict-optional

import inspect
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
Switch = tyro.conf.DisallowNone[bool | None]  # --flag, --no-flag or neither


@dataclass(kw_only=True)
class Args:
    """The env decides a setting that is None. "4, or 1" means 4, or 1 if an action has a Box part."""

    # The task
    env_id: str = "CartPole-v1"  # a Gymnasium id, or module:Name-v0 or module:callable for your own env
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # as in: g 9.8 hard true goal "[1, 2]"
    total_timesteps: float | None = None  # budget of env steps: 5e5, or 1e6
    seed: int = 1  # the same seed repeats a CPU run exactly

    # Collecting
    num_envs: int | None = None  # envs stepped side by side: 4, or 1; 4 if batched; 8 with --lstm
    num_steps: int | None = None  # steps of each env per rollout: 128, or 2048 (256 with --lstm)
    batched: Switch = None  # step all the envs in one call; None does so if the env can only do that
    norm_obs: Switch = None  # standardize and clip vectors: off, or on; on if their bounds lie far apart
    norm_reward: Switch = None  # scale and clip rewards: off, or on
    action_masks: Switch = None  # choose only actions that the env's mask allows; None looks for a mask
    rescale_actions: bool = True  # map [-1, 1] onto the env's bounds, instead of only clipping

    # The networks
    hidden_sizes: tuple[int, ...] = (64, 64)  # widths of the hidden layers
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"  # follows each hidden layer
    lstm: bool = False  # remember the episode so far
    lstm_size: int = 64  # width of that memory, with --lstm
    pixel_max: float | None = None  # images are divided by this; None takes their space's bound
    depth_maps: Switch = None  # take a 2-D Box from 0 to any one bound for an image: on in a new run
    ortho_init: bool = True  # start from orthogonal weights
    init_log_std: float = 0.0  # log of the first policy's standard deviation

    # Learning
    learning_rate: float | None = None  # Adam's step size: 2.5e-4, or 3e-4
    anneal_lr: bool = True  # lower the learning rate linearly to 0 over the budget
    adam_eps: float = 1e-5  # added to Adam's denominator
    gamma: float = 0.99  # discount per step
    gae_lambda: float = 0.95  # 0 trusts the critic, 1 trusts the observed rewards
    bootstrap_timeouts: bool = True  # at a time limit, count the value of the state reached
    recompute_advantages: bool = False  # before each epoch, which also re-centres the value clip
    update_epochs: int | None = None  # passes over each batch: 4, or 10
    num_minibatches: int | None = None  # gradient steps per pass: 4, or 32; 4 with --lstm
    norm_adv: bool = True  # standardize advantages in each minibatch
    clip_coef: float = 0.2  # epsilon: how far from 1 a probability ratio still earns credit
    anneal_clip: bool = False  # lower clip-coef linearly to 0 over the budget
    clip_vloss: bool = True  # clip the value loss too
    vf_clip_coef: float | None = None  # range of the value clip; None follows clip-coef
    ent_coef: float | None = None  # weight of the entropy bonus: 0.01, or 0
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # longest gradient that Adam is given
    target_kl: float | None = None  # end an update once a minibatch's approx-KL exceeds this

    # The run
    exp_name: str = "ppo_general"  # a label, used in the default folder name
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


class Image(NamedTuple):
    """How one part of an observation reaches its CNN."""

    columns: slice  # where it lies in the flat observation
    space: Any
    channels_last: bool
    shape: tuple[int, int, int]  # channels, height and width, with stacked frames as more channels
    scale: float


def make_cnn(image: Image, args: Args) -> nn.Sequential:
    channels, *sides = image.shape
    if min(sides) >= 36:  # Detail 21: the Nature DQN's CNN, which a smaller image is too small for
        convolutions, width = [(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512
    elif min(sides) >= 16:
        convolutions, width = [(32, 4, 2), (32, 3, 1)], 256
    else:
        convolutions, width = [(16, 3, 1)], 128
    cnn = nn.Sequential()
    for filters, size, stride in convolutions:
        cnn.extend([nn.Conv2d(channels, filters, size, stride), nn.ReLU()])
        channels, sides = filters, [(side - size) // stride + 1 for side in sides]
    cnn.extend([nn.Flatten(), nn.Linear(channels * math.prod(sides), width), nn.ReLU()])
    for weights in cnn.parameters() if args.ortho_init else []:
        nn.init.orthogonal_(weights, math.sqrt(2)) if weights.ndim > 1 else nn.init.zeros_(weights)
    return cnn


def make_lstm(inputs: int, args: Args) -> nn.LSTM:
    lstm = nn.LSTM(inputs, args.lstm_size, batch_first=True)
    # Detail 33: orthogonal with gain 1, so that at first a memory neither fades fast nor explodes.
    for weights in lstm.parameters() if args.ortho_init else []:
        nn.init.orthogonal_(weights) if weights.ndim > 1 else nn.init.zeros_(weights)
    return lstm


# What the agent is shown, with a row for each transition: a "vector", each image by its name, the
# LSTM's "state" before the step, and the "mask" if there is one.
Inputs = dict[str, Tensor]


class Agent(nn.Module):
    """An actor and a critic, which share an encoder and a memory. An action is its choices, then its Box."""

    def __init__(
        self, vector_size: int, images: dict[str, Image], choices: list[int], box_size: int, args: Args
    ) -> None:
        super().__init__()
        self.images, self.choices, self.box_size = images, choices, box_size
        self.cnns = nn.ModuleDict({name: make_cnn(image, args) for name, image in images.items()})
        outputs = [self.cnns[name].eval()(torch.zeros(1, *image.shape)) for name, image in images.items()]
        width = vector_size + sum(output.shape[1] for output in outputs)
        self.lstm = make_lstm(width, args) if args.lstm else None
        width += args.lstm_size if args.lstm else 0
        self.actor = make_mlp(width, sum(choices) + box_size, 0.01, args)  # at first, it has no preferences
        self.critic = make_mlp(width, 1, 1.0, args)  # predicts the return
        if box_size:  # Detail 24: the spread is learnt, the same in every state, and as a log
            self.log_std = nn.Parameter(torch.full((box_size,), float(args.init_log_std)))

    def encode(self, obs: Inputs) -> Tensor:
        # Detail 22: scale to [0, 1] only here, so that the buffer holds bytes, a quarter of the memory.
        seen = [self.cnns[name](obs[name] / image.scale) for name, image in self.images.items()]
        return torch.cat([obs["vector"], *seen], 1) if seen else obs["vector"]

    def step(self, obs: Inputs) -> tuple[Tensor, Tensor]:
        """The present and the memory side by side, and the next state. Each row starts from its own."""
        features = self.encode(obs)
        if self.lstm is None:
            return features, obs["state"]
        hidden, cell = torch.lstm_cell(features, obs["state"].chunk(2, 1), *self.lstm.parameters())
        return torch.cat([features, hidden], 1), torch.cat([hidden, cell], 1)

    def replay(self, obs: Inputs) -> Tensor:
        """What `step` gives, for sequences laid end to end, with gradients that reach back through them."""
        features = self.encode(obs)
        if self.lstm is None:
            return features
        # Detail 37: only a sequence's first state is read from the buffer: the one saved at the rollout's
        # start, or zeros after an ending. Until the weights move, the others come out as they were.
        hidden, cell = (half[None].contiguous() for half in obs["state"][obs["first"]].chunk(2, 1))
        lengths = (obs["first"].cumsum(0) - 1).bincount()
        used = torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]
        padded = features.new_zeros(*used.shape, features.shape[1])  # [sequences, longest, features]
        padded[used] = features
        return torch.cat([features, self.lstm(padded, (hidden, cell))[0][used]], 1)

    def split(self, scores: Tensor, obs: Inputs) -> tuple[list[Tensor], Tensor]:
        """The logits of each discrete part, and the means of the rest."""
        logits, means = scores.split_with_sizes([sum(self.choices), self.box_size], 1)
        if "mask" in obs:  # not -inf, which would make the entropy 0 x inf
            logits = logits.masked_fill(~obs["mask"], -1e9)
        return [*logits.split_with_sizes(self.choices, 1)], means

    def draw_noise(self, *shape: int) -> Tensor:
        """Gumbel noise for the logits, whose argmax is then a sample, and Gaussian noise for the means."""
        noise = -torch.empty(*shape, sum(self.choices)).exponential_().log()
        if self.box_size:
            noise = torch.cat([noise, torch.randn(*shape, self.box_size) * self.log_std.exp().cpu()], -1)
        return noise

    def act(self, obs: Inputs, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Sampled actions and the next state. Zero noise gives the likeliest actions."""
        features, state = self.step(obs)
        parts, samples = self.split(self.actor(features) + noise, obs)
        return torch.cat([*(part.argmax(1, keepdim=True).float() for part in parts), samples], 1), state

    def value(self, obs: Inputs) -> Tensor:
        return self.critic(self.step(obs)[0]).flatten()

    def forward(self, obs: Inputs, actions: Tensor, replay: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """The actions' log-probs, the policy's entropies and the values, each [B]."""
        features = self.replay(obs) if replay else self.step(obs)[0]
        parts, means = self.split(self.actor(features), obs)
        # Details 25 and 32: the parts of an action are independent, so their log-probs and entropies add.
        log_probs = entropies = features.new_zeros(len(features))
        if parts:
            parts = [logits.log_softmax(1) for logits in parts]
            chosen = [part.gather(1, actions[:, i : i + 1].long()) for i, part in enumerate(parts)]
            log_p = torch.cat(parts, 1)
            log_probs, entropies = torch.cat(chosen, 1).sum(1), -(log_p.exp() * log_p).sum(1)
        if self.box_size:
            z = (actions[:, len(parts) :] - means) / self.log_std.exp()
            log_normalizer = (self.log_std + 0.5 * math.log(2 * math.pi)).sum()
            entropies = entropies + (log_normalizer + 0.5 * self.box_size)
            log_probs = log_probs + (-0.5 * z.square().sum(1) - log_normalizer)
        return log_probs, entropies, self.critic(features).flatten()


# ---- Experience ----------------------------------------------------------------------------------
class RolloutBuffer:
    """T steps of N envs. Index [t, n] is the same transition in every array."""

    def __init__(self, num_steps: int, num_envs: int, blank: dict[str, np.ndarray], action_size: int) -> None:
        shape = (num_steps, num_envs)
        self.obs = {name: np.zeros((*shape, *row.shape[1:]), row.dtype) for name, row in blank.items()}
        self.actions = np.zeros((*shape, action_size), np.float32)  # as sampled, before any clipping
        self.log_probs = np.zeros(shape, np.float32)  # stored, since the update overwrites what gave them
        self.values = np.zeros(shape, np.float32)  # they come with the log-probs, which spares a CNN's pass
        self.next_obs = deepcopy(self.obs)  # where the action led, even if the env then reset
        self.rewards = np.zeros(shape, np.float32)
        self.terminated = np.zeros(shape, bool)  # the task ended
        self.truncated = np.zeros(shape, bool)  # time ran out
        self.filler = np.zeros(shape, bool)  # spent between episodes, as by Gymnasium's NextStep autoreset


def as_rows(array: Any, device: str) -> Any:
    return nested(lambda part: torch.as_tensor(part, device=device).flatten(0, 1), array)  # [T * N, ...]


def collect_rollout(agent: Agent, envs: "Envs", buffer: RolloutBuffer, device: str) -> None:
    # Detail 34: the LSTM's hidden and cell states start at zero, and carry on into the next rollout.
    state, shape = buffer.next_obs["state"][-1], buffer.rewards.shape
    # Detail 1: N envs take T steps each, so a batch is varied and waits for no episode to end.
    for t, noise in enumerate(agent.draw_noise(*shape).detach().to(device)):
        # Detail 35: no episode remembers another, though the state at a time limit is valued with its own.
        obs = envs.obs | {"state": state * ~envs.starting[:, None]}
        with torch.inference_mode():
            inputs = {name: torch.from_numpy(rows).to(device) for name, rows in obs.items()}
            actions, state = (output.cpu().numpy() for output in agent.act(inputs, noise))
        buffer.actions[t], buffer.filler[t] = actions, envs.filler
        next_obs, buffer.rewards[t], buffer.terminated[t], buffer.truncated[t] = envs.step(actions)
        for name, rows in (next_obs | {"state": state}).items():
            buffer.obs[name][t], buffer.next_obs[name][t] = obs[name], rows

    with torch.no_grad():  # these are still the weights that acted, so one pass serves for every step
        log_probs, _, values = agent(*as_rows((buffer.obs, buffer.actions), device), replay=False)
    buffer.log_probs[:] = log_probs.view(shape).cpu().numpy()
    buffer.values[:] = values.view(shape).cpu().numpy()


# ---- Learning ------------------------------------------------------------------------------------
class Batch(NamedTuple):
    obs: Inputs  # one row per transition, with its "env", and whether it is the "first" of a sequence
    actions: Tensor
    old_log_probs: Tensor
    old_values: Tensor
    advantages: Tensor
    returns: Tensor  # the critic's targets


def select(batch: Batch, rows: Tensor) -> Batch:
    return Batch(*nested(lambda column: column.index_select(0, rows), batch))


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
    values = buffer.values
    if args.recompute_advantages:
        values = agent.value(as_rows(buffer.obs, args.device)).view(values.shape).cpu().numpy()
    next_values = agent.value(as_rows(buffer.next_obs, args.device)).view(values.shape).cpu().numpy()
    advantages = compute_gae(buffer, values, next_values, args)
    returns = advantages + values  # an advantage is a return minus the value, so add it back
    first = np.insert((buffer.terminated | buffer.truncated | buffer.filler)[:-1], 0, True, axis=0)
    obs = buffer.obs | {"first": first, "env": np.indices(first.shape)[1]}
    batch = Batch(*as_rows((obs, buffer.actions, buffer.log_probs, values, advantages, returns), args.device))
    # Filler follows an ending, so no advantage has passed through it, and it can simply go.
    real = as_rows(~buffer.filler, args.device)
    return batch if real.all() else select(batch, real.nonzero().flatten())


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
    loss, diagnostics = ppo_loss(agent, select(batch, rows), clip_coef, args)
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)  # Detail 11: tames freak minibatches
    return diagnostics


def minibatches(agent: Agent, buffer: RolloutBuffer, batch: Batch, args: Args) -> Iterator[tuple]:
    for epoch in range(args.update_epochs):  # Detail 6: shuffle and split, so that a pass uses each row once
        if args.recompute_advantages and epoch > 0:
            batch = make_batch(agent, buffer, args)
        if args.lstm:  # Detail 36: shuffle envs and not steps, since a memory needs its steps in order
            sequences = [(batch.obs["env"] == env).nonzero().flatten() for env in range(args.num_envs)]
            groups = torch.randperm(args.num_envs).tensor_split(args.num_minibatches)
            shares = tuple(torch.cat([sequences[env] for env in group]) for group in groups)
        else:
            shares = torch.randperm(len(batch.actions)).to(args.device).tensor_split(args.num_minibatches)
        yield from ((batch, rows) for rows in shares if len(rows))  # a share may have been all filler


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
        args = envs.args  # with all that was left to the env decided
        budget = int(args.total_timesteps - args.total_timesteps % (args.num_envs * args.num_steps))
        policy = Policy(envs.obs_space, envs.action_space, args)  # an Agent, fitted to these spaces
        agent = policy.agent
        # Detail 3: baselines' epsilon, 1000 times torch's, damps steps where gradients are tiny.
        optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=args.adam_eps, fused=True)
        buffer = RolloutBuffer(args.num_steps, args.num_envs, policy.blank, envs.action_size)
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
def make_env(args: Args) -> Any:
    """One env, or one batched env."""
    module, _, name = args.env_id.rpartition(":")
    if module and module not in sys.modules and not util.find_spec(module.split(".")[0]):
        sys.path.append(os.getcwd())  # your own env may be there
    factory = getattr(import_module(module), name, None) if module else None
    if module and not (factory or name in gym.registry) and hasattr(sys.modules[module], "register_envs"):
        sys.modules[module].register_envs()  # importing MinAtar is not enough
    matches = [spec for known, spec in gym.registry.items() if name in (known, known.split("-v")[0])]
    size = args.num_envs or (8 if args.lstm else 4)
    if factory and not matches:
        env = call_factory(factory, size, args)
    elif matches and matches[-1].vector_entry_point and (args.batched or not matches[-1].entry_point):
        env = gym.make_vec(args.env_id, size, "vector_entry_point", **args.env_kwargs)
    else:
        env = peel(gym.make(args.env_id, **{"disable_env_checker": True, **args.env_kwargs}))
    env = extras().wrap(env, args.wrappers) if args.wrappers else env
    # Add your wrappers here: env = MyWrapper(env)
    # Gymnasium's normalizers would start afresh in each evaluation, and so falsify the score.
    require(not has_inside(env, "obs_rms"), "NormalizeObservation cannot be saved: use --norm-obs")
    require(not has_inside(env, "return_rms"), "NormalizeReward cannot be saved: use --norm-reward")
    return env


def call_factory(factory: Callable, size: int, args: Args) -> Any:
    takes, kwargs = inspect.signature(factory).parameters, dict(args.env_kwargs)
    kwargs.pop("disable_env_checker", None)
    if "num_envs" in takes or is_envpool(factory):  # which can be seeded only as it is made
        step = load_checkpoint(args.resume)["global_step"] if args.resume else 0
        offers = {"num_envs": size, "seed": hash_seeds([args.seed, step], 1)[0] // 2}
        kwargs = {key: offers[key] for key in offers if key in takes or is_envpool(factory)} | kwargs
    elif "max_episode_steps" not in takes:
        kwargs.pop("max_episode_steps", None)
    env, limit = peel(factory(**kwargs)), args.env_kwargs.get("max_episode_steps")
    if isinstance(env, gym.Env) and not is_batched(env):
        spec = gym.envs.registration.EnvSpec("Factory-v0", lambda **_: env, disable_env_checker=True)
        return gym.make(spec, limit)
    if callable(getattr(env, "action_space", None)):  # a space for each agent
        return extras(needed_for="a PettingZoo env").game(env, lambda: factory(**kwargs), size, limit)
    needs = "num_envs, single_observation_space and single_action_space"
    require(is_batched(env), f"{args.env_id} gave neither a gymnasium.Env nor a batched env, with {needs}")
    require(not limit or "max_episode_steps" in kwargs, "a batched env must keep its own time limit")
    return env


def peel(env: Any) -> Any:
    """Isaac Lab's batches come from `gym.make`, whose own wrappers would hide what they are."""
    inner = env
    while type(inner) in (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker):
        inner = inner.env
    return inner if is_batched(inner) else env


def ask(env: Any, name: str) -> Any:
    """An attribute of the env or of one that it wraps, or else None."""
    while not hasattr(env, name) and getattr(env, "env", env) is not env:
        env = env.env
    return getattr(env, name, None)


def has_inside(env: Any, name: str) -> bool:
    """Also looks at each env in one of Gymnasium's batches."""
    base = getattr(env, "unwrapped", None)
    is_group = isinstance(base, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)
    return ask(env, name) is not None or (is_group and any(base.call("has_wrapper_attr", name)))


def is_batched(env: Any) -> bool:
    names = ("single_action_space", "single_observation_space", "num_envs")
    return all(hasattr(env, name) for name in names)


def is_envpool(function: Callable) -> bool:
    return str(getattr(function, "__module__", "")).partition(".")[0] == "envpool"


def spaces_of(env: Any) -> tuple[Any, Any]:
    prefix = "single_" if is_batched(env) else ""
    return getattr(env, f"{prefix}observation_space"), getattr(env, f"{prefix}action_space")


def time_limit(env: Any, args: Args) -> int:
    return getattr(ask(env, "spec"), "max_episode_steps", 0) or args.env_kwargs.get("max_episode_steps") or 0


def close_env(env: Any) -> None:
    if hasattr(env, "close"):
        env.close()


def decide(args: Args, env: Any) -> Args:
    """Settle what was left to the env: as ppo.py would, or ppo_continuous.py if an action has a Box part."""
    obs_space, action_space = spaces_of(env)
    describe(obs_space)  # which refuses what has no fixed size
    if args.depth_maps is None:  # a saved run that does not say has had none
        args = replace(args, depth_maps=not (args.resume or args.init_from or args.eval))
    has_box = any(isinstance(part, spaces.Box) for part in leaves(action_space))
    defaults: dict[str, Any] = {
        "total_timesteps": 1_000_000 if has_box else 500_000,
        "num_envs": int(env.num_envs) if is_batched(env) else 8 if args.lstm else 1 if has_box else 4,
        "num_steps": (256 if args.lstm else 2048) if has_box else 128,
        "batched": is_batched(env),
        "norm_obs": has_box or has_unlike_scales(obs_space, args),
        "norm_reward": has_box,
        "learning_rate": 3e-4 if has_box else 2.5e-4,
        "update_epochs": 10 if has_box else 4,
        "num_minibatches": 32 if has_box and not args.lstm else 4,
        "ent_coef": 0.0 if has_box else 0.01,
    }
    return replace(args, **{name: value for name, value in defaults.items() if getattr(args, name) is None})


def has_unlike_scales(space: Any, args: Args) -> bool:
    """Whether some inputs would drown others, going by their bounds. An image is scaled already."""
    scales, parts = [], leaves(space)
    for part in parts:
        is_raw = isinstance(part, spaces.Box) and not as_image(part, slice(0), args)
        bounds = np.abs(np.array([part.low, part.high], float)).max(0) if is_raw else np.ones(1)
        # No bound says nothing of a few numbers, but a whole map of them would outweigh the other parts.
        unbounded = 1e30 if bounds.ndim > 1 and len(parts) > 1 else 1
        scales += np.where(bounds < 1e30, bounds, unbounded)[bounds > 0].tolist()
    return max(scales, default=1) >= 100 * min(scales, default=1)


def open_env(args: Args) -> tuple[Any, Args]:
    """The first env and the settings that it decides. It is no trial: some simulators start only once."""
    env = package.first_env(args) if (package := extras()) else make_env(args)
    with ExitStack() as on_failure:
        on_failure.callback(close_env, env)
        args, has_mask = decide(args, env), False
        if choices_in(spaces_of(env)[1]):
            obs, info = reset_env(env, **seeded(env, *hash_seeds([args.seed], 1, 5)))
            has_mask = find_mask(env, obs, info) is not None
        kind = "batched" if is_batched(env) else "single, with no vector entry point or single_action_space"
        require(args.batched == is_batched(env), f"--batched is {args.batched}, but {args.env_id} is {kind}")
        if args.batched and not args.eval:
            sizes = f"{env.num_envs} envs, and --num-envs is {args.num_envs}"
            require(env.num_envs == args.num_envs, f"{args.env_id} makes {sizes}")
        check_settings(args)
        on_failure.pop_all()
    return env, replace(args, action_masks=has_mask) if args.action_masks is None else args


def reset_env(env: Any, **named: Any) -> tuple[Any, dict]:
    rule = "the env's reset(seed=None, options=None) must return (obs, info)"
    try:
        return unpack(env.reset(**named), 2, rule)
    except TypeError as error:
        require(not re.search("keyword argument '(seed|options)'", str(error)), f"old Gym API: {rule}")
        raise


def seeded(env: Any, seed: int) -> dict[str, int]:
    return {} if is_envpool(getattr(env, "unwrapped", env).reset) else {"seed": seed}


def step_env(env: Any, action: Any) -> tuple:
    rule = "the env's step must return (obs, reward, terminated, truncated, info)"
    return unpack(env.step(action), 5, rule)


def unpack(outcome: Any, length: int, rule: str) -> tuple:
    if not (isinstance(outcome, tuple | list) and len(outcome) == length):
        raise RunError(f"old Gym API: {rule}")
    if not isinstance(outcome[-1], dict | None):
        raise RunError(f"{rule}, where info is one dict, not a {type(outcome[-1]).__name__}")
    return *outcome[:-1], outcome[-1] or {}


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


class ActionMap:
    """Turns the agent's choices, which count from 0, or its unbounded samples into one part of an action."""

    def __init__(self, space: Any, args: Args) -> None:
        self.space, self.choices, self.size = space, choices_in(space), math.prod(space.shape)
        self.offset, self.scale = getattr(space, "start", 0), np.array(1)
        if isinstance(space, spaces.Box):
            # Unlike baselines: [-1, 1] maps onto finite bounds, or samples would never find [100, 200].
            mapped = (space.low > -1e30) & (space.high < 1e30) & args.rescale_actions  # 1e38 means "no bound"
            low, high = np.where(mapped, space.low, -1.0), np.where(mapped, space.high, 1.0)
            self.offset, self.scale = (high + low) / 2, (high - low) / 2

    def __call__(self, actions: np.ndarray) -> np.ndarray:
        actions = self.offset + self.scale * actions.reshape(-1, *self.space.shape)
        if not self.choices:  # Detail 27: only the env's copy is clipped, since the log-prob is the sample's
            actions = actions if self.space.dtype.kind == "f" else actions.round()
            actions = actions.clip(self.space.low, self.space.high)
        return actions.astype(self.space.dtype)


def choices_in(space: Any) -> list[int]:
    """The number of options in each discrete part of an action."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return [options for part in leaves(space) for options in choices_in(part)]
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        options = 2 if isinstance(space, spaces.MultiBinary) else vars(space)["nvec" if space.shape else "n"]
        return np.full(space.shape, options).flatten().tolist()
    require(isinstance(space, spaces.Box), f"{type(space).__name__} actions are not supported: recode them")
    return []


def find_mask(env: Any, obs: Any, info: dict[str, Any]) -> Any:
    for source in (info, obs):
        if isinstance(source, dict) and "action_mask" in source:
            return source["action_mask"]
    if (method := ask(env, "action_masks")) is not None:
        return method() if callable(method) else method
    return list(env.unwrapped.call("action_masks")) if has_inside(env, "action_masks") else None


def flatten_mask(space: Any, mask: Any) -> np.ndarray:
    """A flag for each option. It may come like that, or in the form that `space.sample(mask=)` takes."""
    size, parts = sum(choices_in(space)), parts_of(space)
    if mask is None or not size:
        return np.ones(size, bool)
    if parts and isinstance(mask, dict):
        require(mask.keys() & dict(parts).keys(), "an action mask has none of the action's keys")
        return np.concatenate([flatten_mask(part, mask.get(key)) for key, part in parts])
    if parts and isinstance(mask, tuple) and len(mask) == len(parts):
        return np.concatenate([flatten_mask(part, own) for (_, part), own in zip(parts, mask, strict=True)])
    flags = join(mask)
    require(flags.dtype.kind in "biuf" and (flags >= 0).all(), "an action mask is not flags, such as 1 and 0")
    is_per_bit = flags.shape[-len(space.shape or ()) :] == space.shape and flags.dtype != bool
    if isinstance(space, spaces.MultiBinary) and is_per_bit and flags.shape != (*space.shape, 2):
        bits = flags.reshape(-1, size // 2)[-1]  # 0 or 1 fixes a bit, and 2 leaves it free
        return np.stack([bits != 1, bits != 0], 1).flatten()
    flags = flags[-1] if flags.shape[1:] == (size,) else flags  # the latest of a stack of frames
    require(flags.size == size, f"an action mask has {flags.size} entries, for {size} options")
    return flags.astype(bool).flatten()


def join(mask: Any) -> np.ndarray:
    is_nested = isinstance(mask, tuple | list) and any(hasattr(part, "__len__") for part in mask)
    return np.hstack([join(part) for part in mask]) if is_nested else np.asarray(mask)


def add_masks(rows: np.ndarray, masks: Any, space: Any, acting: Any = True) -> np.ndarray:
    """Append its mask to each flat observation. An env that is not `acting` need not have one."""
    choices, acting = choices_in(space), np.full(len(rows), acting)
    flags = np.ones((len(rows), sum(choices)), bool)
    if isinstance(masks, np.ndarray) and masks.shape == flags.shape and masks.dtype.kind in "biu":
        flags[acting] = masks[acting]  # the usual batch, sooner
    else:
        is_by_env = isinstance(masks, tuple) and isinstance(space, spaces.Discrete | spaces.MultiBinary)
        for i in np.flatnonzero(acting).tolist():
            mask = None
            with suppress(LookupError, TypeError):
                mask = masks[i] if is_by_env else row_of(masks, i)
            require(mask is not None, "the env gave no action mask (--no-action-masks does without)")
            flags[i] = flatten_mask(space, mask)
    allows_some = np.logical_or.reduceat(flags, np.cumsum([0, *choices[:-1]]), axis=1)
    require(allows_some.all(), "an action mask allows no action")
    return np.hstack([rows, flags])


def as_image(space: Any, columns: slice, args: Args) -> Image | None:
    """None unless it is one: [H, W] with the range of pixels, or any stack of [H, W, C] or [C, H, W]."""
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or len(space.shape) < 2:
        return None
    lows, highs = getattr(space, "low", 0), getattr(space, "high", 1)
    low, high = float(np.min(lows)), float(np.max(highs))
    is_depth = args.depth_maps and np.all(lows == 0) and np.all(highs == high) and high < 1e6
    if len(space.shape) == 2 and not (
        space.dtype.itemsize == 1 or (low, high) in [(0, 1), (0, 255)] or is_depth
    ):
        return None
    layouts = {False: space.shape[-2:]} | ({True: space.shape[-3:-1]} if len(space.shape) > 2 else {})
    if not (possible := [last for last, sides in layouts.items() if min(sides) >= 5]):
        return None
    # Where both could be, the picture is the square one, or else the larger.
    last = max(possible, key=lambda last: (len(set(layouts[last])) == 1, math.prod(layouts[last]), last))
    height, width = layouts[last]
    scale = args.pixel_max or (max(high, -low) if 0 < max(high, -low) < 1e6 else 1.0)
    return Image(columns, space, last, (math.prod(space.shape) // (height * width), height, width), scale)


class Policy(nn.Module):
    """The agent, in an env's own terms: `action = policy(raw_observation)`. `reset` it for each episode."""

    def __init__(self, obs_space: Any, space: Any, args: Args) -> None:
        super().__init__()
        self.obs_space, self.action_space, self.norm_obs = obs_space, space, args.norm_obs
        self.needs_mask, self.obs_size, self.images = bool(args.action_masks), 0, dict[str, Image]()
        in_vector = np.ones(spaces.flatdim(obs_space), bool)
        for part in leaves(obs_space):
            columns = slice(self.obs_size, self.obs_size + spaces.flatdim(part))
            if image := as_image(part, columns, args):
                self.images[f"image{len(self.images)}"], in_vector[columns] = image, False
            self.obs_size = columns.stop
        self.vector = np.flatnonzero(in_vector)  # the columns of all that is no image
        self.moments = RunningMoments(len(self.vector))

        choices, self.maps = choices_in(space), [ActionMap(part, args) for part in leaves(space)]
        owners = [part for part in self.maps if part.choices] + [
            part for part in self.maps if not part.choices
        ]
        edges = np.cumsum([0, *(part.size for part in owners)]).tolist()
        self.columns = [
            slice(*edges[owners.index(part) :][:2]) for part in self.maps
        ]  # in the agent's action
        self.agent = Agent(len(self.vector), self.images, choices, edges[-1] - len(choices), args)
        self.agent.to(args.device).eval()
        if self.agent.lstm:
            self.agent.lstm.train()  # cuDNN has no backward pass in eval mode

        self.blank = self.to_inputs(np.zeros((1, self.obs_size + sum(choices) * self.needs_mask)))
        self.blank["state"] = np.zeros((1, 2 * args.lstm_size * args.lstm), np.float32)
        self.state: np.ndarray | None = None  # the LSTM's, with a row for each observation of a batch

    def to_inputs(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Each row is a flat observation, followed by its mask if it has one."""
        vector = rows.take(self.vector, 1)
        if self.norm_obs:  # Detail 28: standardize, since networks learn best from inputs of one scale
            vector = (vector - self.moments.mean) / np.sqrt(self.moments.var + 1e-8)
            vector = vector.clip(-10.0, 10.0)  # Detail 29: so that an outlier cannot swamp the network
        inputs = {"vector": vector.astype(np.float32)}
        for name, image in self.images.items():
            pixels = rows[:, image.columns].reshape(-1, *image.space.shape)
            pixels = np.moveaxis(pixels, -1, -3) if image.channels_last else pixels
            dtype = image.space.dtype if image.space.dtype.itemsize == 1 else np.float32
            inputs[name] = pixels.astype(dtype, order="C").reshape(-1, *image.shape)
        if rows.shape[1] > self.obs_size:
            inputs["mask"] = rows[:, self.obs_size :].astype(bool)
        return inputs

    def to_env_actions(self, actions: np.ndarray) -> Any:
        """One batch, as a batched env takes it: for a Dict, a dict of batches."""
        if self.maps[0].space is self.action_space:  # the usual case, sooner
            return self.maps[0](actions)
        parts = (part(actions[:, columns]) for part, columns in zip(self.maps, self.columns, strict=True))
        return assemble(self.action_space, parts)

    @torch.no_grad()
    def choose(self, rows: np.ndarray, state: np.ndarray, noise: Tensor) -> tuple[Inputs, Tensor, np.ndarray]:
        device = next(self.parameters()).device
        arrays = self.to_inputs(rows) | {"state": state}
        inputs = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
        actions, next_state = self.agent.act(inputs, noise.to(device))
        return inputs, actions, next_state.cpu().numpy()

    def pick(self, rows: np.ndarray, deterministic: bool) -> Any:
        if self.state is None or not self.state.size:
            self.state = self.blank["state"].repeat(len(rows), 0)
        require(
            len(self.state) == len(rows), f"the policy remembers {len(self.state)} episodes: call reset()"
        )
        noise = torch.zeros(1) if deterministic else self.agent.draw_noise(len(rows))
        _, actions, self.state = self.choose(check_finite(rows, "observation"), self.state, noise)
        return self.to_env_actions(actions.cpu().numpy())

    def forward(self, obs: Any, deterministic: bool = False, action_mask: Any = None) -> Any:
        size = count_batch(self.obs_space, obs)
        rows = flatten_batch(self.obs_space, obs, size) if size else flatten(self.obs_space, obs)[None]
        if action_mask is None and self.needs_mask:
            action_mask = find_mask(None, obs, {})
            require(action_mask is not None, "this policy was trained with masks: call it with action_mask=")
        if action_mask is not None:
            rows = add_masks(rows, action_mask if size else [action_mask], self.action_space)
        actions = self.pick(rows, deterministic)
        return actions if size else row_of(actions, 0)

    def reset(self, rows: Any = None) -> None:
        """Forget the episode so far: in every row of a batch, or in `rows`."""
        if rows is None or self.state is None:
            self.state = None
        else:
            self.state[rows] = 0

    def answer(self, flat_obs: Tensor, noise: Tensor) -> Tensor:
        """Actions and log-probs. A checkpoint keeps some, to tell whether other code is the same policy."""
        state = self.blank["state"].repeat(len(flat_obs), 0)
        for _ in range(2 if state.size else 1):  # the second step shows the memory
            inputs, actions, state = self.choose(flat_obs.numpy(), state, noise)
        own = torch.column_stack([actions, self.agent(inputs, actions, replay=False)[0]]).numpy(force=True)
        env_actions = self.to_env_actions(actions.cpu().numpy())
        return torch.tensor(np.hstack([flatten_batch(self.action_space, env_actions, len(own)), own]))

    def agrees_with(self, flat_obs: Tensor, noise: Tensor, answers: Tensor) -> bool:
        rounding = 2e-5 * (1 + answers.abs().amax(0))
        return bool(((self.answer(flat_obs, noise) - answers).abs() <= rounding).all())

    def get_extra_state(self) -> dict[str, Tensor]:  # puts the normalizer in `state_dict()`
        return self.moments.state_dict()

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self.moments.load_state_dict(state)


class SeparateEnvs:
    """Steps envs in turn, and resets each within its last step, so that there is no filler."""

    def __init__(self, envs: list[Any], args: Args, each: Callable = map, resets: bool = True) -> None:
        self.envs, self.args, self.map, self.resets = envs, args, each, resets
        self.obs_space, self.action_space = spaces_of(envs[0])
        self.filler = np.zeros(len(envs), bool)

    def show(self, env: Any, obs: Any, info: dict[str, Any], acting: bool = True) -> np.ndarray:
        row = flatten(self.obs_space, obs)
        if not self.args.action_masks:
            return row
        mask = find_mask(env, obs, info) if acting else None
        masks = mask[None] if isinstance(mask, np.ndarray) else [mask]
        return add_masks(row[None], masks, self.action_space, acting)[0]

    def reset(self, seeds: list[int]) -> np.ndarray:
        pairs = zip(self.envs, seeds, strict=True)
        return np.array([self.show(env, *reset_env(env, seed=seed)) for env, seed in pairs])

    def step(self, actions: Any) -> tuple:
        """Returns rows, rewards, terminated, truncated, and the last row and info of each env that ended."""
        if not isinstance(actions, np.ndarray):
            actions = [row_of(actions, i) for i in range(len(self.envs))]
        outcomes, steps, endings = self.map(step_env, self.envs, actions), [], {}
        for i, (obs, reward, terminated, truncated, info) in enumerate(outcomes):
            row = self.show(self.envs[i], obs, info, acting=not (terminated or truncated))
            if terminated or truncated:
                endings[i] = row, dict(info)
                row = self.show(self.envs[i], *reset_env(self.envs[i])) if self.resets else row
            reward = reward if isinstance(reward, float) else one_each(reward, 1, "reward").item()
            steps.append((row, float(reward), bool(terminated), bool(truncated)))
        return *map(np.array, zip(*steps, strict=True)), endings


class BatchedEnvs:
    """A Gymnasium VectorEnv, or anything like one, in the form of SeparateEnvs, but with filler steps."""

    def __init__(self, env: Any, args: Args) -> None:
        self.envs, self.args, self.size = [env], args, int(env.num_envs)
        self.obs_space, self.action_space = spaces_of(env)
        base = getattr(env, "unwrapped", env)
        self.is_gymnasiums = type(base).__module__.startswith("gymnasium.")  # so it keeps its word
        mode = ask(base, "autoreset_mode") or (ask(env, "metadata") or {}).get("autoreset_mode")
        mode = mode or ("NextStep" if is_envpool(base.reset) else "")
        self.mode = str(getattr(mode, "value", mode)).replace("_", "").replace("-", "").lower()

    def to_arrays(self, tree: Any) -> Any:
        if not self.device:
            return tree
        return nested(lambda x: x.numpy(force=True) if isinstance(x, Tensor) else x, tree)

    def to_tensors(self, tree: Any) -> Any:
        return nested(lambda x: torch.as_tensor(x, device=self.device), tree) if self.device else tree

    def show(self, obs: Any, info: dict[str, Any], acting: np.ndarray) -> np.ndarray:
        rows = flatten_batch(self.obs_space, self.to_arrays(obs), self.size)
        if not self.args.action_masks:
            return rows
        return add_masks(rows, self.to_arrays(find_mask(self.envs[0], obs, info)), self.action_space, acting)

    def reset(self, seeds: list[int]) -> np.ndarray:
        obs, info = reset_env(self.envs[0], **seeded(self.envs[0], seeds[0] // 2))  # it adds each env's index
        arrays: list[Any] = []
        nested(arrays.append, obs)
        self.device = next((array.device for array in arrays if isinstance(array, Tensor)), None)
        self.filler = np.array(info.get("next_is_filler", np.zeros(self.size)), bool)
        return self.show(obs, info, acting=~self.filler)

    def step(self, actions: Any) -> tuple:
        obs, *columns, info = step_env(self.envs[0], self.to_tensors(actions))
        named = zip(self.to_arrays(columns), ("reward", "terminated", "truncated"), strict=True)
        rewards, *flags = (one_each(column, self.size, name) for column, name in named)
        terminated, truncated = np.array(flags, bool)
        ended, final_obs = terminated | truncated, info.get("final_obs", info.get("final_observation"))
        # A wrong guess at when it resets would lose or invent a step in every episode.
        mode = "samestep" if final_obs is not None else self.mode
        is_known = mode in ("nextstep", "samestep", "disabled") or not ended.any()
        is_paid = rewards[self.filler].any() and not self.args.wrappers  # which may pay for anything
        is_idle = self.is_gymnasiums or not (is_paid or ended[self.filler].any())
        declare = 'declare metadata["autoreset_mode"] as "SameStep", "NextStep" or "Disabled"'
        require(is_known, f"the batched env does not say when it resets: {declare}")
        require(is_idle, f"the batched env paid or ended in a step that should only reset it: {declare}")
        is_lost = mode == "samestep" and final_obs is None and (truncated & ~terminated).any()
        lost = 'the env gave no info["final_obs"] (--no-bootstrap-timeouts does without)'
        require(not (is_lost and self.args.bootstrap_timeouts), lost)

        # A game's agent that has left says so for as long as it waits for the others.
        self.filler = np.array(info.get("next_is_filler", ended & (mode == "nextstep")), bool)
        rows = self.show(obs, info, acting=~ended if mode == "disabled" else ~self.filler)
        endings = {i: self.ending(i, rows[i], final_obs, info) for i in np.flatnonzero(ended).tolist()}
        if mode == "disabled" and ended.any():
            options = {"reset_mask": self.to_tensors(ended.copy())}
            fresh = self.show(*reset_env(self.envs[0], options=options), acting=ended)
            width = spaces.flatdim(self.obs_space)
            is_obeyed = self.is_gymnasiums or np.array_equal(fresh[~ended, :width], rows[~ended, :width])
            require(is_obeyed, 'the batched env must reset only the envs in options["reset_mask"]')
            rows[ended] = fresh[ended]
        return rows, rewards, terminated, truncated, endings

    def ending(self, i: int, row: np.ndarray, final_obs: Any, info: dict[str, Any]) -> tuple:
        row, last, numbers = row.copy(), info.get("final_info", info), {}
        if final_obs is not None:
            is_by_env = isinstance(final_obs, tuple) and not isinstance(self.obs_space, spaces.Tuple)
            final_obs = list(final_obs) if is_by_env else final_obs
            flat = flatten(self.obs_space, self.to_arrays(row_of(final_obs, i, self.size)))
            row[: len(flat)] = flat
        for key in self.args.log_info:
            with suppress(LookupError, TypeError, ValueError):  # Gymnasium's "_key" says which rows have it
                if not isinstance(last, dict):
                    numbers[key] = float(last[i][key])
                elif f"_{key}" not in last or last[f"_{key}"][i]:
                    numbers[key] = float(last[key][i])
        return row, numbers


class Envs:
    """N envs that take and give clean arrays, and keep the score of their episodes."""

    def __init__(self, args: Args) -> None:
        first, args = open_env(args)
        self.obs_space, self.action_space = spaces_of(first)
        self.spaces = {"observation": describe(self.obs_space), "action": describe(self.action_space)}
        self.group: SeparateEnvs | BatchedEnvs
        if args.batched:
            self.group = BatchedEnvs(first, args)
        elif args.async_envs:
            close_env(first)
            apart = extras().env_processes(args)
            self.group = SeparateEnvs(apart.envs, args, apart.map)
        else:
            self.group = SeparateEnvs([first, *(make_env(args) for _ in range(args.num_envs - 1))], args)
        self.lone = first if self.group.envs == [first] else None  # it serves for the evaluation too
        self.action_size = sum(math.prod(part.shape) for part in leaves(self.action_space))
        self.args, self.return_moments = args, RunningMoments()
        options = sum(choices_in(self.action_space)) * args.action_masks
        sample = np.r_[np.zeros(spaces.flatdim(self.obs_space), np.uint8), np.ones(options, np.uint8)]
        # Samples for the checkpoint, and few if they are images.
        self.recent_obs = deque([sample], maxlen=min(32, 2 + 4096 // len(sample)))
        self.finished: list[tuple[int, float, int, dict]] = []  # episodes' last step, return, length and info

    def start(self, policy: Policy, steps: int) -> None:
        self.policy, self.steps, size = policy, steps, self.args.num_envs
        self.scores, self.lengths, self.discounted = np.zeros(size), np.zeros(size, int), np.zeros(size)
        self.starting = np.ones(size, bool)  # whose next step has nothing before it to remember
        self.observe(self.group.reset(hash_seeds([self.args.seed, steps], size)))

    def step(self, actions: np.ndarray) -> tuple:
        """Returns next_obs, rewards, terminated and truncated. Act on `self.obs`, which follows resets."""
        real = ~self.filler
        own_steps = self.steps + real.cumsum()
        self.steps = int(own_steps[-1])
        try:
            rows, rewards, terminated, truncated, endings = self.group.step(
                self.policy.to_env_actions(actions)
            )
        except RunError as error:
            raise RunError(f"at step {self.steps}, {error}") from error
        rewards = check_finite(rewards, "reward", self.steps) * real
        self.scores += rewards
        self.lengths += real
        self.starting = terminated | truncated | ~real
        rewards = self.scale(rewards, real) if self.args.norm_reward else rewards
        next_obs = self.observe(rows)
        if endings:
            next_obs = nested(np.copy, next_obs)
            last_rows = check_finite([row for row, _ in endings.values()], "observation", self.steps)
            for name, array in self.policy.to_inputs(last_rows).items():
                next_obs[name][list(endings)] = array
        for i, (_, info) in endings.items():
            self.finished.append((int(own_steps[i]), float(self.scores[i]), int(self.lengths[i]), info))
            self.scores[i] = self.lengths[i] = self.discounted[i] = 0
        return next_obs, rewards, terminated, truncated

    def observe(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        self.filler = self.group.filler  # whose next step counts for nothing
        self.recent_obs.append(check_finite(rows, "observation", self.steps)[0].copy())
        if self.args.norm_obs and not self.filler.all():
            self.policy.moments.update(rows[~self.filler].take(self.policy.vector, 1).astype(np.float64))
        self.obs = self.policy.to_inputs(rows)
        return self.obs

    def scale(self, rewards: np.ndarray, real: np.ndarray) -> np.ndarray:
        # Detail 30: divide by the spread of the discounted return, so that values stay near 1. The
        # mean stays in: shifting every reward would change whether a long episode is worth having.
        self.discounted = self.args.gamma * self.discounted + rewards
        if real.any():
            self.return_moments.update(self.discounted[real])
        scaled = rewards / np.sqrt(self.return_moments.var + 1e-8)
        return scaled.clip(-10.0, 10.0)  # Detail 31: so that one freak reward cannot swamp a batch

    def close(self) -> None:
        self.lone = None
        while self.group.envs:
            close_env(self.group.envs.pop())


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


def flatten_batch(space: Any, obs: Any, size: int) -> np.ndarray:
    with suppress(TypeError, ValueError, LookupError):
        if not isinstance(space, spaces.Dict | spaces.Tuple):
            is_plain = isinstance(space, spaces.Box) and isinstance(obs, np.ndarray)
            if is_plain and obs.shape == (size, *space.shape) and obs.dtype == space.dtype:
                return obs.reshape(size, -1).copy()
            if len(obs) == size:
                return np.array([flatten(space, one) for one in obs])
        elif len(obs) == len(space):
            return np.hstack([flatten_batch(part, obs[key], size) for key, part in parts_of(space)])
    raise RunError(f"the observations are not a batch of {size} from {space}: {obs!r:.200}")


def one_each(values: Any, size: int, name: str) -> np.ndarray:
    with suppress(TypeError, ValueError):
        if np.asarray(values).dtype.kind in "biuf":
            return np.array(values, np.float64).reshape(size)
    raise RunError(f"the env's {name} must be one number for each env ({size}), not {values!r:.200}")


def row_of(batch: Any, i: int, size: int | None = None) -> Any:
    """One env's share. A batch of a Dict is a dict of batches, and so for a Tuple."""
    if isinstance(batch, dict):
        return {key: row_of(part, i, size) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(row_of(part, i, size) for part in batch)
    if size and not (hasattr(batch, "__len__") and len(batch) == size):
        raise RunError(f'info["final_obs"] must have a row for each of the {size} envs, ended or not')
    return None if batch is None else batch[i]


def nested(function: Callable, tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: nested(function, part) for key, part in tree.items()}
    if isinstance(tree, tuple | list):
        return (list if isinstance(tree, list) else tuple)(nested(function, part) for part in tree)
    return function(tree)


def parts_of(space: Any) -> list[tuple[Any, Any]]:
    return list(space.items() if isinstance(space, spaces.Dict) else enumerate(getattr(space, "spaces", ())))


def leaves(space: Any) -> list[Any]:
    is_nested = isinstance(space, spaces.Dict | spaces.Tuple)
    return [leaf for _, part in parts_of(space) for leaf in leaves(part)] if is_nested else [space]


def assemble(space: Any, values: Iterator[Any]) -> Any:
    """A value for each leaf, nested as the space is."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return next(values)
    parts = {key: assemble(part, values) for key, part in parts_of(space)}
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def count_batch(space: Any, obs: Any) -> int:
    """The size of a batch, or 0 for a single observation."""
    part, values = space, obs
    with suppress(TypeError, ValueError, LookupError):
        while parts := parts_of(part):  # a batch of a Dict is a dict of batches
            part, values = parts[0][1], values[parts[0][0]]
        if np.ndim(values) > 0 and np.shape(values)[1:] == part.shape:
            return len(values)
    return 0


def describe(space: Any) -> dict[str, Any]:
    """As plain data, so that a policy loads without its env."""
    kind = next(k for k in type(space).__mro__ if k.__module__.startswith("gymnasium.spaces")).__name__
    if parts := parts_of(space):
        return {"kind": kind, "parts": [(key, describe(part)) for key, part in parts]}
    require(kind in ("Box", "Discrete", "MultiDiscrete", "MultiBinary"), f"{kind} spaces are not supported")
    names = [name for name in ("low", "high", "nvec", "n", "start") if hasattr(space, name)]
    described = {"kind": kind} | {name: as_lists(np.asarray(getattr(space, name))) for name in names}
    return described if kind == "MultiBinary" else described | {"dtype": str(space.dtype)}


def as_lists(array: np.ndarray) -> Any:
    """Equal rows share one list, which is saved only once: an image has thousands of bounds."""
    is_uniform = array.ndim > 1 and array.size and (array == array[0]).all()
    return [as_lists(array[0])] * len(array) if is_uniform else array.tolist()


def build(kind: str, parts: Any = (), **fields: Any) -> gym.Space:
    if built := [(key, build(**part)) for key, part in parts]:
        return getattr(spaces, kind)(built if kind == "Dict" else [part for _, part in built])
    bounds = {end: np.array(fields[end], fields["dtype"]) for end in ("low", "high") if end in fields}
    return getattr(spaces, kind)(**fields | bounds)


# ---- Runs: nothing below is part of the algorithm ------------------------------------------------
SCRIPT, FORMAT_VERSION = "ppo_general", 3  # in checkpoints, so that a renamed copy still opens them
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
    check("eval_episodes", "between 0 and a million", lambda x: 0 <= x <= 1e6)
    check("seed learning_rate ent_coef vf_coef checkpoint_every", "0 or more", lambda x: x >= 0)
    check("total_timesteps num_envs num_steps hidden_sizes num_threads adam_eps", "positive", lambda x: x > 0)
    check("update_epochs num_minibatches max_grad_norm", "positive", lambda x: x > 0)
    check("clip_coef vf_clip_coef target_kl lstm_size pixel_max", "positive", lambda x: x > 0)
    check("init_log_std", "between -40 and 40", lambda x: abs(x) < 40)
    require(not (args.lstm and args.compile), "--compile cannot take --lstm, whose sequences vary in length")
    needs_separate = args.async_envs or args.capture_video
    require(not (args.batched and needs_separate), "--async-envs and --capture-video need separate envs")
    if None in (args.total_timesteps, args.num_envs, args.num_steps, args.num_minibatches):
        return  # the rest is checked once the env has decided these
    size, budget = args.num_envs * args.num_steps, args.total_timesteps
    batch = f"one batch, --num-envs {args.num_envs} x --num-steps {args.num_steps} = {size} steps"
    require(budget >= size, f"--total-timesteps {budget:.0f} is less than {batch}")
    rows = size // args.num_minibatches  # a lone advantage would be standardized to 0
    require(rows > args.norm_adv, f"{batch}, is too few for --num-minibatches {args.num_minibatches}")
    too_few = f"--num-envs {args.num_envs} is too few for --num-minibatches {args.num_minibatches}"
    require(not args.lstm or args.num_envs >= args.num_minibatches, f"an LSTM learns whole envs: {too_few}")
    require(not args.batched or args.num_steps > 1, "a batched env needs --num-steps 2 or more, for filler")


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
        if not self.envs.lone or self.args.capture_video:
            self.envs.close()  # first, since some simulators allow only one live instance
        if self.args.eval_episodes:
            result = measure(self.policy, self.args, self.envs.steps, env=self.envs.lone)
            write_atomically(self.folder / "eval.json", result)
        return self.policy


def play_round(policy: Policy, envs: SeparateEnvs | BatchedEnvs, seeds: list[int], args: Args) -> tuple:
    """Each env's first episode, since the first to finish would favour short ones. Also counts those cut."""
    rows = envs.reset(seeds[:1])
    scores, playing = np.zeros(len(rows)), np.arange(len(rows)) < len(seeds)
    policy.reset()
    for _ in range(max(10_000, time_limit(envs.envs[0], args))):
        real = playing & ~envs.filler
        rows, rewards, terminated, truncated, _ = envs.step(policy.pick(rows, args.deterministic))
        scores[real] += rewards[real]
        playing &= ~(terminated | truncated)
        if not playing.any():
            break
    policy.reset()
    return scores[: len(seeds)], int(playing.sum())


def measure(policy: Policy, args: Args, step: int, seeds: Any = None, env: Any = None) -> dict[str, Any]:
    """Play --eval-episodes episodes, in `env` or a new one. One with no time limit is cut at 10,000 steps."""
    seed_everything(args.seed)
    seeds, returns, cut = seeds or hash_seeds([args.seed], args.eval_episodes, 1), list[float](), 0
    with ExitStack() as stack:
        if env is None:
            env = extras().filmed_env(args, step) if args.capture_video else make_env(args)
            stack.callback(close_env, env)
        envs = BatchedEnvs(env, args) if args.batched else SeparateEnvs([env], args, resets=False)
        while len(returns) < len(seeds):
            scores, unfinished = play_round(policy, envs, seeds[len(returns) :], args)
            returns += check_finite(scores, "an evaluation's reward", step).tolist()
            cut += unfinished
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
