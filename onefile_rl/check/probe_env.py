"""The env that a script is given. It writes down what it was asked to do, which is all that a check sees.

It keeps to what Gymnasium 0.29 and 1.x have in common, and works in a vector env's worker processes too.
"""

import os
import random
import signal
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from onefile_rl.check.tasks import STATES, Task

# One observation for each state. They are orthogonal, so that what is learnt in one state hardly spills
# into another, and dense, so that a network given only some of the inputs can still tell them apart.
CODES = (2 * np.linalg.qr(np.random.default_rng(0).normal(size=(STATES, STATES)))[0]).astype(np.float32)


class Log(NamedTuple):
    """What the envs saw. Each array is [rollouts, envs, steps], and `actions` has one more axis."""

    states: np.ndarray
    luck: np.ndarray  # the first number that the env's own generator drew in this episode
    overdue: np.ndarray  # whether the episode had already ended
    actions: np.ndarray


@dataclass
class Plan:
    """What the envs of one run share."""

    make_task: Callable[[], Task]
    continuous: bool
    seed: int
    envs: int
    rollout_steps: int
    is_enough: Callable[[Log], bool] | None  # ends the run as soon as it says so
    folder: Path

    def __post_init__(self) -> None:
        self.action_size = len(self.make_task().low) if self.continuous else 1
        for name in ("rows", "started"):
            (self.folder / name).touch()

    def register(self, env_id: str) -> None:
        self.home, numbers = os.getpid(), count()

        def make(**ignored: Any) -> ProbeEnv:
            return ProbeEnv(self, 10_000 * abs(os.getpid() - self.home) + next(numbers))

        gym.register(env_id, make, disable_env_checker=True)

    def append(self, name: str, data: bytes) -> int:
        """Returns how many pieces of this size the file then has."""
        with open(self.folder / name, "ab", buffering=0) as file:
            file.write(data)
            return file.tell() // len(data)

    def record(self, rows: list[list[float]]) -> None:
        all_have_written = self.append("rows", np.array(rows, float).tobytes()) % self.envs == 0
        if all_have_written and self.is_enough and self.is_enough(self.read()):
            (self.folder / "enough").touch()
            os.kill(self.home, getattr(signal, "SIGKILL", signal.SIGTERM))

    def read(self) -> Log:
        """The rollouts that all the training envs have finished."""
        shape = self.rollout_steps, 4 + self.action_size
        numbers = np.fromfile(self.folder / "rows")
        pieces = numbers[: len(numbers) - len(numbers) % np.prod(shape)].reshape(-1, *shape)
        by_env = [pieces[pieces[:, 0, 0] == number] for number in np.unique(pieces[:, 0, 0])][: self.envs]
        rows = np.zeros((0, self.envs, *shape))
        if len(by_env) == self.envs:
            rows = np.stack([own[: min(map(len, by_env))] for own in by_env], 1)
        return Log(rows[..., 1].astype(int), rows[..., 2], rows[..., 3] > 0, rows[..., 4:])


class ProbeEnv(gym.Env):
    def __init__(self, plan: Plan, number: int) -> None:
        self.plan, self.number, self.task = plan, number, plan.make_task()
        self.task.rng = random.Random(f"{plan.seed} {number}")  # bad seeding must not spoil the other probes
        self.task.rollout_steps = plan.rollout_steps
        self.rows: list[list[float]] = []
        self.restart: int | None = None
        self.observation_space = gym.spaces.Box(-2, 2, (STATES,), np.float32)
        self.action_space = gym.spaces.Discrete(self.task.options)
        if plan.continuous:
            self.action_space = gym.spaces.Box(*np.array([self.task.low, self.task.high], np.float32))

    def observe(self) -> tuple[np.ndarray, dict]:
        # An edited script may read a key of its own env's info, and constrained ones read this one.
        return CODES[self.task.state].copy(), defaultdict(float, cost=0.0)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        if self.task.steps == 0:
            self.plan.append("started", b".")
        self.luck, self.ended = self.np_random.random(), False
        self.task.state = self.task.start() if self.restart is None else self.restart
        self.restart = None
        return self.observe()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        numbers = np.asarray(action, float).reshape(self.plan.action_size).tolist()
        self.rows.append([self.number, self.task.state, self.luck, self.ended, *numbers])
        reward, self.task.state, terminated, truncated, self.restart = self.task.step(numbers)
        self.task.steps += 1
        self.ended |= terminated or truncated
        if len(self.rows) == self.plan.rollout_steps:
            self.plan.record(self.rows)
            self.rows = []
        obs, info = self.observe()
        return obs, float(reward), terminated, truncated, info
