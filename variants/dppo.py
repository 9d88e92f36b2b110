# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.13", "gymnasium[mujoco]>=1.4", "numpy>=2", "tensorboard>=2.22", "tyro>=1.0"]
# ///
"""Distributed PPO (DPPO), for continuous actions. Read it as a diff against ppo_continuous.py.

Every worker acts in its own envs and computes its own gradient. The workers average their gradients
before each step, so their weights never differ. By default the objective is not PPO's clipping but
a KL penalty, whose weight adapts to hold each update's KL near a target.

Heess et al., 2017, https://arxiv.org/abs/1707.02286; the penalty is section 4 of
https://arxiv.org/abs/1707.06347. "Detail N" marks a choice that comes from openai/baselines.

    python variants/dppo.py
    torchrun --standalone --nproc-per-node 2 variants/dppo.py --run-dir runs/cheetah
    torchrun --standalone --nproc-per-node 2 variants/dppo.py --objective clip
    torchrun --standalone --nproc-per-node 4 variants/dppo.py --resume runs/cheetah --total-timesteps 2e6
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
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from functools import partial
from importlib import import_module, metadata
from itertools import count, pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, Self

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
    env_id: str = "HalfCheetah-v5"  # a Gymnasium id, or module:Name-v0 for an env of your own
    env_kwargs: dict[str, int | float | bool | str] = field(default_factory=dict)  # as in: g 9.8 hard true
    total_timesteps: float = 1_000_000  # env steps of all workers, rounded down to whole batches; 1e6 works
    seed: int = 1  # the same seed repeats a CPU run exactly

    # Collecting
    num_envs: int = 1  # envs of each worker, stepped side by side (detail 1)
    num_steps: int = 2048  # steps of each env per rollout; a worker's batch is envs x steps (detail 1)
    async_envs: bool = False  # step each env in its own process, which pays only for slow envs
    norm_obs: bool = True  # standardize and clip observations (details 28, 29)
    norm_reward: bool = True  # scale and clip rewards (details 30, 31)
    rescale_actions: bool = True  # map [-1, 1] onto the env's bounds, instead of only clipping (detail 27)

    # The networks
    hidden_sizes: tuple[int, ...] = (64, 64)  # widths of the hidden layers (detail 13)
    ortho_init: bool = True  # start from orthogonal weights (detail 2)
    init_log_std: float = 0.0  # log of the first policy's standard deviation (detail 24)

    # Learning
    learning_rate: float = 3e-4  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0 over the budget (detail 4)
    adam_eps: float = 1e-5  # added to Adam's denominator (detail 3)
    gamma: float = 0.99  # discount per step
    gae_lambda: float = 0.95  # 0 trusts the critic, 1 trusts the observed rewards (detail 5)
    bootstrap_timeouts: bool = True  # at a time limit, count the value of the state reached
    recompute_advantages: bool = False  # before each epoch, with the critic as it then is
    update_epochs: int = 10  # passes over each batch (detail 6)
    num_minibatches: int = 32  # gradient steps per pass (detail 6)
    norm_adv: bool = True  # standardize advantages in each minibatch (detail 7)
    objective: Literal["kl-penalty", "clip"] = "kl-penalty"  # what keeps an update small
    penalty_coef: float = 1.0  # beta, the KL penalty's weight, at the start
    penalty_target: float | None = 0.01  # the KL per update that beta adapts to; None keeps beta fixed
    clip_coef: float = 0.2  # epsilon: how far from 1 a probability ratio still earns credit (detail 8)
    anneal_clip: bool = False  # lower clip-coef linearly to 0 over the budget
    clip_vloss: bool = True  # clip the value loss too (detail 9)
    vf_clip_coef: float | None = None  # range of the value clip; None follows clip-coef (detail 9)
    ent_coef: float = 0.0  # weight of the entropy bonus (detail 10)
    vf_coef: float = 0.5  # weight of the value loss (detail 10)
    max_grad_norm: float = 0.5  # longest gradient that Adam is given (detail 11)
    target_kl: float | None = None  # end an update once a minibatch's approx-KL exceeds this

    # The run
    exp_name: str = "dppo"  # a label, used in the default folder name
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
        if args.ortho_init:  # Detail 2: orthogonal weights keep the signal's scale through the layers
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)
        return layer

    sizes = [inputs, *args.hidden_sizes]
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(sizes):  # Detail 13: two tanh layers of 64 suit small tasks
        layers += [linear(fan_in, fan_out, math.sqrt(2)), nn.Tanh()]
    return nn.Sequential(*layers, linear(sizes[-1], outputs, head_gain))


class Agent(nn.Module):
    """An actor that proposes an action, and a critic that predicts the return."""

    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        # Detail 26: the networks share nothing, so neither task has to give way to the other.
        # Any nn.Module can replace either. The actor's tiny gain starts every mean near 0.
        self.actor: nn.Module = make_mlp(obs_size, action_size, 0.01, args)
        self.critic: nn.Module = make_mlp(obs_size, 1, 1.0, args)
        # Detail 24: the spread is learnt, the same in every state, and as a log so that it stays positive.
        self.log_std = nn.Parameter(torch.full((action_size,), float(args.init_log_std)))

    def draw_noise(self, *shape: int) -> Tensor:
        """Gaussian noise with the policy's spread: a mean plus this is a sample from the policy."""
        return torch.randn(*shape, len(self.log_std)) * self.log_std.exp().cpu()

    def act(self, obs: Tensor, noise: Tensor) -> Tensor:
        """Sample actions, [B, dimensions]. Zero noise gives the likeliest ones."""
        return self.actor(obs) + noise  # Detail 23: a plain Gaussian, whose log-prob needs no correction

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(obs).flatten()

    def forward(self, obs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The actions' log-probs, the policy's entropies and the values, each [B], and the means."""
        # Detail 25: the dimensions are independent, so their log-probs and entropies add.
        means = self.actor(obs)
        z = (actions - means) / self.log_std.exp()
        log_normalizer = (self.log_std + 0.5 * math.log(2 * math.pi)).sum()
        entropy = log_normalizer + 0.5 * len(self.log_std)
        return -0.5 * z.square().sum(1) - log_normalizer, entropy.expand(len(obs)), self.value(obs), means


def gaussian_kl(old_means: Tensor, old_log_stds: Tensor, means: Tensor, log_stds: Tensor) -> Tensor:
    """The exact KL(old || new) in each state, [B]."""
    z, log_shrink = (old_means - means) / log_stds.exp(), old_log_stds - log_stds
    return (0.5 * (z.square() + (2 * log_shrink).expm1()) - log_shrink).sum(1)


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
        self.means = np.zeros_like(self.actions)  # the exact KL needs the whole old distribution
        self.log_stds = np.zeros_like(self.actions)
        self.values = np.zeros(shape, np.float32)
        self.next_values = np.zeros(shape, np.float32)


def as_rows(array: np.ndarray | Tensor, device: str) -> Tensor:
    """[T, N, ...] becomes [T * N, ...], with no copy on the CPU."""
    return torch.as_tensor(array, device=device).flatten(0, 1)


@torch.inference_mode()
def collect_rollout(agent: Agent, envs: "Envs", buffer: RolloutBuffer, device: str) -> None:
    # Detail 1: N envs take T steps each, and unfinished episodes carry on in the next rollout.
    shape = buffer.rewards.shape
    for t, noise in enumerate(agent.draw_noise(*shape).to(device)):
        buffer.obs[t] = envs.obs
        buffer.actions[t] = actions = agent.act(torch.from_numpy(envs.obs).to(device), noise).cpu().numpy()
        buffer.next_obs[t], buffer.rewards[t], buffer.terminated[t], buffer.truncated[t] = envs.step(actions)

    # These are still the weights that acted, so one pass gives what a pass at each step would.
    log_probs, _, values, means = agent(as_rows(buffer.obs, device), as_rows(buffer.actions, device))
    buffer.log_probs[:] = log_probs.view(shape).cpu().numpy()
    buffer.means[:] = means.view(*shape, -1).cpu().numpy()
    buffer.log_stds[:] = agent.log_std.detach().cpu().numpy()
    buffer.values[:] = values.view(shape).cpu().numpy()
    buffer.next_values[:] = agent.value(as_rows(buffer.next_obs, device)).view(shape).cpu().numpy()


# ---- Learning ------------------------------------------------------------------------------------


class Batch(NamedTuple):
    """One row per transition."""

    obs: Tensor
    actions: Tensor
    old_log_probs: Tensor
    old_values: Tensor
    advantages: Tensor
    returns: Tensor
    old_means: Tensor
    old_log_stds: Tensor


def compute_gae(buffer: RolloutBuffer, args: Args) -> np.ndarray:
    """Advantages, [T, N]: A_t = δ_t + γλ A_t+1, where δ_t = r_t + γ V(s_t+1) - V(s_t)."""
    ended = buffer.terminated | buffer.truncated
    # Unlike baselines: a time limit stops the episode, but the state reached still has a future.
    no_future = buffer.terminated if args.bootstrap_timeouts else ended
    deltas = buffer.rewards + args.gamma * np.where(no_future, 0, buffer.next_values) - buffer.values
    # Detail 5: GAE blends the critic's bias with the rewards' noise, and never crosses an ending.
    decay = args.gamma * args.gae_lambda * ~ended
    advantages = deltas.copy()
    for t in reversed(range(len(deltas) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return advantages


def make_batch(buffer: RolloutBuffer, args: Args) -> Batch:
    advantages = compute_gae(buffer, args)
    returns = advantages + buffer.values  # an advantage is a return minus the value, so add it back
    columns = (buffer.obs, buffer.actions, buffer.log_probs, buffer.values, advantages, returns)
    return Batch(*(as_rows(column, args.device) for column in (*columns, buffer.means, buffer.log_stds)))


@torch.no_grad()
def remake_batch(agent: Agent, buffer: RolloutBuffer, args: Args) -> Batch:
    """For --recompute-advantages: the same transitions and stored log-probs, judged by today's critic."""
    buffer, shape = copy(buffer), buffer.rewards.shape
    # New arrays, since the first batch shares the old ones.
    buffer.values = agent.value(as_rows(buffer.obs, args.device)).view(shape).cpu().numpy()
    buffer.next_values = agent.value(as_rows(buffer.next_obs, args.device)).view(shape).cpu().numpy()
    return make_batch(buffer, args)


def ppo_loss(
    agent: Agent, batch: Batch, clip_coef: float, kl_coef: float, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of one minibatch, and its diagnostics."""
    log_probs, entropies, values, means = agent(batch.obs, batch.actions)
    advantages = batch.advantages
    if args.norm_adv:  # Detail 7: per minibatch, so that the step does not depend on the rewards' scale
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)

    # The ratio compares today's policy with the one that acted, whose log-probs we stored. It is 1
    # only on the first minibatch, and has a gradient even there, since the stored term is a constant.
    log_ratio = log_probs - batch.old_log_probs
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - clip_coef, 1 + clip_coef)
    if args.objective == "clip":
        # Detail 8: take the more pessimistic term, so that pushing a ratio beyond 1 ± ε earns nothing.
        policy_loss = -torch.min(ratio * advantages, clipped_ratio * advantages).mean()
    else:  # every move is allowed, at a price of β for each unit of KL
        kl = gaussian_kl(batch.old_means, batch.old_log_stds, means, agent.log_std)
        policy_loss = (kl_coef * kl - ratio * advantages).mean()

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


def minibatches(batch: Batch, args: Args, remake: Callable[[], Batch] | None = None) -> Iterator[Batch]:
    # Detail 6: each epoch shuffles, then uses every transition exactly once.
    for epoch in range(args.update_epochs):
        if remake and epoch > 0:
            batch = remake()
        for rows in torch.randperm(len(batch.obs)).to(args.device).tensor_split(args.num_minibatches):
            yield Batch(*(column.index_select(0, rows) for column in batch))


def average_gradients(parameters: list[nn.Parameter], approx_kl: Tensor) -> Tensor:
    """Give every worker the mean gradient. Returns the mean approx-KL, which rides in the same message."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    message = average(torch.cat([*(gradient.flatten() for gradient in gradients), approx_kl.view(1)]))
    *means, mean_kl = message.split_with_sizes([*(gradient.numel() for gradient in gradients), 1])
    for gradient, mean in zip(gradients, means, strict=True):
        gradient.copy_(mean.view_as(gradient))
    return mean_kl


def update(
    agent: Agent,
    optimizer: torch.optim.Optimizer,
    batch: Batch,
    clip_coef: float,
    kl_coef: float,
    args: Args,
    remake: Callable[[], Batch] | None = None,
) -> dict[str, float]:
    """Learn from one batch. Returns the diagnostics, averaged over the minibatches."""
    parameters = list(agent.parameters())
    history = []
    for minibatch in minibatches(batch, args, remake):
        loss, diagnostics = ppo_loss(agent, minibatch, clip_coef, kl_coef, args)
        history.append(torch.stack(list(diagnostics.values())))
        optimizer.zero_grad()
        loss.backward()
        # Average, then clip, then step: as one learner would, given everybody's rows and advantages.
        approx_kl = average_gradients(parameters, diagnostics["approx_kl"])
        if args.target_kl is not None and approx_kl > args.target_kl:
            break  # all see the same number, so none is left waiting for a gradient
        # Detail 11: one norm over all parameters caps the gradient's length and keeps its direction.
        nn.utils.clip_grad_norm_(parameters, args.max_grad_norm)
        optimizer.step()

    means = dict(zip(diagnostics, torch.stack(history).mean(0).tolist(), strict=True))
    return means | explained_variance(batch.old_values, batch.returns)


@torch.no_grad()
def measure_kl(agent: Agent, batch: Batch) -> float:
    """How far the update moved the policy, over all workers' batches."""
    kl = gaussian_kl(batch.old_means, batch.old_log_stds, agent.actor(batch.obs), agent.log_std)
    return average(kl.mean()).item()


def adapt_penalty(kl_coef: float, kl: float, target: float | None) -> float:
    """The next update's β: a lower price if this one moved too little, a higher one if too much."""
    if target is not None and kl < target / 1.5:
        return kl_coef / 2
    if target is not None and kl > target * 1.5:
        return kl_coef * 2
    return kl_coef


def explained_variance(values: Tensor, returns: Tensor) -> dict[str, float]:
    """1 for a perfect critic, 0 for one no better than a constant. Left out if all returns are equal."""
    total, unexplained = returns.var(correction=0).item(), (returns - values).var(correction=0).item()
    return {"explained_variance": 1 - unexplained / total} if total > 0 else {}


# ---- Training ------------------------------------------------------------------------------------


def train(args: Args, signals: Sequence[int] = ()) -> "Policy":
    """Every worker calls this. A signal number appended to any worker's `signals` stops them all."""
    with join_workers(), closing(Envs(args := prepare(args))) as envs:
        agent = make_agent(envs.translator, args)
        # Detail 3: baselines' epsilon, 1000 times torch's, damps steps where gradients are tiny.
        optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=args.adam_eps, fused=True)
        buffer = RolloutBuffer(args.num_steps, args.num_envs, envs.obs_size, envs.action_size)
        remake = partial(remake_batch, agent, buffer, args) if args.recompute_advantages else None

        with Run(args, agent, optimizer, envs) as run:
            while envs.steps < run.budget:
                remaining = 1 - envs.steps / run.budget
                if args.anneal_lr:  # Detail 4: ever smaller steps let the policy settle
                    optimizer.param_groups[0]["lr"] = args.learning_rate * remaining
                clip_coef = args.clip_coef * remaining if args.anneal_clip else args.clip_coef

                collect_rollout(agent, envs, buffer, args.device)
                for moments in envs.normalizers.values():
                    moments.share()
                batch = make_batch(buffer, args)
                diagnostics = update(agent, optimizer, batch, clip_coef, run.kl_coef, args, remake)
                diagnostics |= {"kl": measure_kl(agent, batch), "kl_coef": run.kl_coef}
                run.kl_coef = adapt_penalty(run.kl_coef, diagnostics["kl"], args.penalty_target)
                run.record(diagnostics, signals)

    return score_run(run.folder, args) if run.is_writer else Policy(args, run.snapshot)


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
            dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpu else "gloo")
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


def exchange(collective: Callable[..., Any], *tensors: Any) -> None:
    try:
        work = collective(*tensors, async_op=True)
        deadline = time.perf_counter() + 0.005
        while sys.platform == "linux" and not work.is_completed() and time.perf_counter() < deadline:
            os.sched_yield()  # waking from sleep takes longer than a small message does
        work.wait()
    except RuntimeError as error:
        cause = "another worker was killed, or stopped with the error in its own output"
        raise ConnectionError(f"worker {rank()} lost contact: {cause}") from error


def average(tensor: Tensor) -> Tensor:
    if num_workers() == 2:  # one swap, where an all-reduce would take several rounds
        both = [torch.empty_like(tensor), torch.empty_like(tensor)]
        exchange(dist.all_gather, both, tensor)
        return (both[0] + both[1]) / 2
    if num_workers() > 1:
        exchange(dist.all_reduce, tensor)
    return tensor / num_workers()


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
    """Turns the agent's unbounded samples into actions of the env's own space."""

    def __init__(self, space: gym.Space, args: Args) -> None:
        if not isinstance(space, gym.spaces.Box):
            discrete = (gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)
            advice = "use ppo.py" if isinstance(space, discrete) else "wrap it in make_env"
            raise RunError(f"{args.env_id} has {type(space).__name__} actions, not a Box: {advice}")
        self.space, self.size = space, math.prod(space.shape)
        # Unlike baselines: [-1, 1] maps onto finite bounds, or samples near 0 would never find [100, 200].
        # Some envs write the largest float for "no bound".
        mapped = (space.low > -1e30) & (space.high < 1e30) & args.rescale_actions
        low, high = np.where(mapped, space.low, -1.0), np.where(mapped, space.high, 1.0)
        self.centre, self.radius = (high + low) / 2, (high - low) / 2

    def __call__(self, actions: np.ndarray) -> np.ndarray:
        scaled = self.centre + self.radius * actions.reshape(-1, *self.space.shape)
        if self.space.dtype.kind != "f":
            scaled = scaled.round()
        # Detail 27: only the env's copy is clipped, since the stored log-prob is the unclipped sample's.
        return scaled.clip(self.space.low, self.space.high).astype(self.space.dtype)


def make_agent(translator: "Translator", args: Args) -> Agent:
    return Agent(translator.obs_size, translator.to_env_actions.size, args).to(args.device)


class RunningMoments:
    """The mean and variance of every row seen so far, in float64."""

    def __init__(self, *shape: int) -> None:
        self.mean, self.var, self.count = np.zeros(shape), np.ones(shape), 1e-4
        self.agreed = (self.mean, self.var, self.count)  # what all workers held after they last shared
        self.unshared: list[np.ndarray] = []

    def update(self, rows: np.ndarray) -> None:
        self.unshared.append(rows.copy())
        mean = rows.sum(0) / len(rows)
        self.merge(mean, np.square(rows - mean).sum(0) / len(rows), len(rows))

    def merge(self, mean: np.ndarray, var: np.ndarray, weight: float) -> None:
        self.count += weight
        share, shift = weight / self.count, mean - self.mean
        self.mean = self.mean + share * shift
        self.var = (1 - share) * (self.var + share * shift * shift) + share * var

    def share(self) -> None:
        """Take in what each worker saw since the last call. Merging totals would count history twice."""
        if num_workers() > 1 and self.unshared:
            rows = np.concatenate(self.unshared)
            self.mean, self.var, self.count = self.agreed
            for mean, var, weight in gather([rows.mean(0).tolist(), rows.var(0).tolist(), len(rows)]):
                self.merge(np.array(mean), np.array(var), weight)
        self.agreed, self.unshared = (self.mean, self.var, self.count), []

    def state_dict(self) -> dict[str, Tensor]:
        return {
            name: torch.tensor(vars(self)[name], dtype=torch.float64) for name in ("mean", "var", "count")
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.mean, self.var, self.count = state["mean"].numpy(), state["var"].numpy(), state["count"].item()
        self.agreed = (self.mean, self.var, self.count)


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
        if self.norm_obs:  # Detail 28: standardize, since networks learn best from inputs of one scale
            flat_obs = (flat_obs - self.moments.mean) / np.sqrt(self.moments.var + 1e-8)
            flat_obs = flat_obs.clip(-10, 10)  # Detail 29: so that an outlier cannot swamp the network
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


def make_flat_env(args: Args, learner_pid: int) -> gym.Env:
    if os.getpid() != learner_pid:  # an --async-envs worker leaves it to the learner to save and stop
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return FlatEnv(make_env(args))


class SerialEnvs:
    """Steps envs in turn. Gymnasium's SyncVectorEnv would do, but takes longer than a small env itself."""

    def __init__(self, envs: list[gym.Env]) -> None:
        self.envs = envs

    def reset(self, seed: list[int]) -> tuple[np.ndarray, dict]:
        return np.array([env.reset(seed=own)[0] for env, own in zip(self.envs, seed, strict=True)]), {}

    def step(self, actions: np.ndarray) -> tuple:
        rows, final_obs = [], {}
        for i, env in enumerate(self.envs):
            obs, reward, terminated, truncated, _ = env.step(actions[i])
            if terminated or truncated:  # reset within the same step, so that no filler step is learnt from
                final_obs[i], obs = obs, env.reset()[0]
            rows.append((obs, reward, terminated, truncated))
        return *map(np.array, zip(*rows, strict=True)), {"final_obs": final_obs} if final_obs else {}

    def close(self) -> None:
        for env in self.envs:
            env.close()


class Envs:
    """N envs that take and give clean arrays, and keep the score of their episodes."""

    def __init__(self, args: Args) -> None:
        self.args = args
        self.translator = Translator(args)
        self.obs_size, self.action_size = self.translator.obs_size, self.translator.to_env_actions.size
        check_memory(args, bytes_per_step=8 * (self.obs_size + self.action_size) + 18)
        if self.translator.has_pixels and rank() == 0:
            notify("pixels are being flattened into one vector; a CNN would suit them better")
        make = partial(make_flat_env, args, os.getpid())
        if args.async_envs:
            mode = gym.vector.AutoresetMode.SAME_STEP
            self.vector: Any = gym.vector.AsyncVectorEnv([make] * args.num_envs, autoreset_mode=mode)
        else:
            self.vector = SerialEnvs([make() for _ in range(args.num_envs)])
        self.normalizers = {"obs": self.translator.moments, "return": RunningMoments()}
        self.finished: list[tuple[int, float, int]] = []  # step, return and length, until they are logged

    def start(self, steps: int) -> None:
        """Begin new episodes, with `steps` already taken."""
        self.steps, size = steps, self.args.num_envs
        self.scores, self.lengths, self.discounted = np.zeros(size), np.zeros(size, int), np.zeros(size)
        # Hashed, since seed + i would give runs 1 and 2 most of their env streams in common.
        seeds = np.random.SeedSequence([self.args.seed, steps]).generate_state(size * (rank() + 1)) % 2**31
        self.obs = self.observe(self.vector.reset(seed=seeds[-size:].tolist())[0])

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Returns next_obs, rewards, terminated and truncated. Act on `self.obs`, which follows resets."""
        actions = self.translator.to_env_actions(actions)
        flat_obs, rewards, terminated, truncated, info = self.vector.step(actions)
        self.steps += len(actions) * num_workers()  # the others take this step too
        check_finite(rewards, "reward", self.steps)
        self.scores += rewards
        self.lengths += 1
        if self.args.norm_reward:
            rewards = self.scale(rewards)
        next_obs = self.obs = self.observe(flat_obs)

        if "final_obs" in info:
            next_obs = next_obs.copy()
            for i in np.flatnonzero(terminated | truncated).tolist():
                check_finite(info["final_obs"][i], "observation", self.steps)
                next_obs[i] = self.translator.to_inputs(info["final_obs"][i])
                own_step = self.steps - len(actions) * (num_workers() - rank()) + i + 1
                self.finished.append((own_step, float(self.scores[i]), int(self.lengths[i])))
                self.scores[i] = self.lengths[i] = self.discounted[i] = 0
        return next_obs, rewards, terminated, truncated

    def observe(self, flat_obs: np.ndarray) -> np.ndarray:
        check_finite(flat_obs, "observation", self.steps)
        if self.args.norm_obs:
            self.normalizers["obs"].update(flat_obs.astype(np.float64))
        return self.translator.to_inputs(flat_obs)

    def scale(self, rewards: np.ndarray) -> np.ndarray:
        # Detail 30: divide by the spread of the discounted return, so that values stay near 1. The
        # mean stays in: shifting every reward would change whether a long episode is worth having.
        self.discounted = self.args.gamma * self.discounted + rewards
        self.normalizers["return"].update(self.discounted)
        scaled = rewards / math.sqrt(self.normalizers["return"].var + 1e-8)
        return scaled.clip(-10, 10)  # Detail 31: so that one freak reward cannot swamp a batch

    def close(self) -> None:
        if isinstance(self.vector, gym.vector.AsyncVectorEnv):
            # After an interrupt or a crash, a worker may be in mid-step or dead.
            with suppress(EOFError, OSError), warnings.catch_warnings(action="ignore"):
                self.vector.close(timeout=2)
            for worker in self.vector.processes:
                worker.kill()
                worker.join()
            self.vector.closed = True
        self.vector.close()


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

SCRIPT = "dppo"  # written into checkpoints, so that a renamed copy of this file still opens them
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
    *("total_timesteps", "num_steps", "num_threads", "adam_eps", "max_grad_norm"),
    *("num_envs", "num_minibatches", "update_epochs"),
    *("hidden_sizes", "clip_coef", "vf_clip_coef", "target_kl", "penalty_target"),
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
    batch_size = args.num_envs * args.num_steps
    batch = f"--num-envs {args.num_envs} x --num-steps {args.num_steps} = {batch_size} steps"
    if args.total_timesteps < batch_size * num_workers():
        whole = f"{batch} for each of {num_workers()} workers"
        raise RunError(f"--total-timesteps {args.total_timesteps:.0f} is less than one batch: {whole}")
    least = 2 if args.norm_adv else 1  # a lone advantage would be standardized to 0
    if batch_size < least * args.num_minibatches:
        raise RunError(f"{batch}, too few for --num-minibatches {args.num_minibatches} of {least} or more")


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
    needed = args.num_envs * args.num_steps * bytes_per_step
    if sys.platform != "win32" and needed > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        sizes = f"--num-envs {args.num_envs} x --num-steps {args.num_steps}"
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
    saved = load_checkpoint(folder, together=True)
    old, asked, defaults = plain(to_args(saved["args"])), plain(args), plain(Args())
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
    learning = sorted(set(asdict(args)) - SOURCES - FREE_SETTINGS | {"total_timesteps"})
    for theirs in gather(plain(args)):  # workers with different loops would wait for each other for ever
        if differing := [flag(name) for name in learning if theirs[name] != plain(args)[name]]:
            raise RunError(f"the workers were given different {', '.join(differing)}")
    if args.capture_video and rank() == 0:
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


def load_checkpoint(folder: str | Path, together: bool = False) -> dict[str, Any]:
    """With `together`, all workers call this and only the first needs the file."""
    path, content = Path(folder) / "checkpoint.pt", b""
    if rank() == 0 or not together:
        with suppress(OSError):
            content = path.read_bytes() or b"empty"
    content = from_first_worker(content) if together else content
    if not content:
        raise RunError(f"{folder} is not a run folder, which would hold a checkpoint.pt")
    try:
        checkpoint = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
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
    """A run's folder, written by the first worker. Entering restores any saved state; leaving saves."""

    def __init__(self, args: Args, agent: Agent, optimizer: torch.optim.Optimizer, envs: Envs) -> None:
        self.args, self.agent, self.optimizer, self.envs = args, agent, optimizer, envs
        self.settings, self.is_writer, self.first_step = plain(args), rank() == 0, 0
        self.kl_coef = args.penalty_coef if args.objective == "kl-penalty" else 0.0
        if source := args.resume or args.init_from:
            checkpoint = load_checkpoint(source, together=True)
            restore(checkpoint, agent, envs.normalizers)
        if args.resume:
            self.first_step, self.kl_coef = checkpoint["global_step"], checkpoint["kl_coef"]
            if args.total_timesteps < min(self.first_step, checkpoint["args"]["total_timesteps"]):
                raise RunError(f"--total-timesteps is less than the {self.first_step} steps already taken")
            if args.total_timesteps > checkpoint["args"]["total_timesteps"] and args.objective != "clip":
                # β fell with the annealed rate, and would be no restraint now that the rate rises again.
                self.kl_coef = max(self.kl_coef, args.penalty_coef)
            optimizer.load_state_dict(checkpoint["optimizer"])
            torch.set_rng_state(checkpoint["rng"])
        # Whole batches from here on, since the saved run may have had another number of workers.
        batch_size = args.num_envs * args.num_steps * num_workers()
        self.budget = int(args.total_timesteps - (args.total_timesteps - self.first_step) % batch_size)
        self.progress = Progress(self.budget)
        if self.budget <= self.first_step and self.is_writer:
            notify("the run has used its budget; a larger --total-timesteps extends it")
        if num_workers() > 1:  # the same seed can round differently on another machine
            for tensor in agent.state_dict().values():
                exchange(dist.broadcast, tensor, 0)
        if rank() > 0:  # the same weights, but each worker's own luck
            stream = np.random.SeedSequence([args.seed, self.first_step], spawn_key=[2, rank()])
            seed_everything(int(stream.generate_state(1)[0]))
        self.take_snapshot(self.first_step)
        envs.start(self.first_step)

    def __enter__(self) -> Self:
        args, step = self.args, self.first_step
        if not self.is_writer:
            return self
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
        print(f"Training {num_workers()} x {args.env_id} from step {step}, in {self.folder}", flush=True)
        self.start_time = time.perf_counter()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if not self.is_writer:
            return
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
            words = [script, "--resume", str(self.folder)]
            torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={num_workers()}"]
            command = shlex.join([sys.executable, *(torchrun if num_workers() > 1 else []), *words])
            if int(os.environ.get("LOCAL_WORLD_SIZE", num_workers())) < num_workers():
                command = f"repeat each machine's torchrun command, ending in {shlex.join(words)}"
            print(f"To continue: {command}", flush=True)

    def record(self, diagnostics: dict[str, float], signals: Sequence[int]) -> None:
        """Pool one update's results for the writer, and leave together if any worker got a signal."""
        reports = gather({"diagnostics": diagnostics, "episodes": self.envs.finished, "signals": signals})
        self.envs.finished = sorted(tuple(episode) for report in reports for episode in report["episodes"])
        rows = [report["diagnostics"] for report in reports]
        means = {name: float(np.mean([row[name] for row in rows if name in row])) for name in diagnostics}
        self.write(means)
        for number in (number for report in reports for number in report["signals"]):
            raise SystemExit(128 + number)

    def write(self, diagnostics: dict[str, float]) -> None:
        """Log one update and its episodes, and write a checkpoint if one is due."""
        step = self.envs.steps
        for name, value in diagnostics.items():
            check_finite(value, f"the update's {name}", step)
        weights = torch.stack([parameter.detach().sum() for parameter in self.agent.parameters()])
        check_finite(weights.tolist(), "the loss's gradient", step)
        if not self.is_writer:
            self.envs.finished.clear()
            return self.take_snapshot(step)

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
            "kl_coef": self.kl_coef,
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
    signals: list[int] = []  # only noted while workers meet, since one that left would strand the others
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda n, frame: signals.append(n) if num_workers() > 1 else stop(n, frame))
    # TensorBoard's thread would print a traceback for a full disk, which `record` reports in one line.
    report = threading.excepthook
    threading.excepthook = lambda crash: None if isinstance(crash.exc_value, OSError) else report(crash)
    try:
        if args.eval is None:
            train(args, signals)
        elif os.environ.get("RANK", "0") == "0":
            score_run(args.eval, prepare(args, training=False))
    except (RunError, ConnectionError, MemoryError, torch.OutOfMemoryError) as error:
        sys.exit("error: " + " ".join(str(error).splitlines()))


if __name__ == "__main__":
    if re.search("ipykernel|kernel_launcher", sys.argv[0]):  # pasted into a notebook cell
        print("Ready. In the next cell, try: policy = train(Args())")
    else:
        main()
