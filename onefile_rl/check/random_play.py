"""Playing an env at random, and writing down what it gave."""

import time
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from itertools import count
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

LONGEST = 10_000  # steps, after which an episode is given up, as an evaluation gives it up
KEPT_INPUTS = 512  # of each observation, evenly spaced, so that images do not fill the memory


class Episode(NamedTuple):
    inputs: np.ndarray  # [steps + 1, inputs]
    digests: list[int]  # of each whole observation
    rewards: np.ndarray
    terminated: bool
    truncated: bool

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated

    def matches(self, other: "Episode") -> bool:
        """As far as both were played."""
        steps = min(len(self.rewards), len(other.rewards))
        if len(self.rewards) != len(other.rewards) and min(self, other, key=lambda e: len(e.rewards)).ended:
            return False
        same_rewards = np.array_equal(self.rewards[:steps], other.rewards[:steps], equal_nan=True)
        return same_rewards and self.digests[: steps + 1] == other.digests[: steps + 1]


def clock() -> float:
    """Mostly CPU time, so that a busy machine plays about as far, yet an env that only waits is timed too."""
    return 0.75 * time.process_time() + 0.25 * time.monotonic()


def find_mask(env: gym.Env, obs: Any, info: dict) -> tuple[str, Any] | None:
    """Where the env says which actions are allowed, and what it says."""
    for name, holder in (("info", info), ("obs", obs)):
        if isinstance(holder, Mapping) and "action_mask" in holder:
            return f'{name}["action_mask"]', holder["action_mask"]
    if env.has_wrapper_attr("action_masks"):
        return "env.action_masks()", env.get_wrapper_attr("action_masks")()
    return None


def draw(space: gym.Space, mask: Any) -> Any:
    if mask is None or not isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        return space.sample()
    if isinstance(space, gym.spaces.Discrete):
        return space.sample(np.asarray(mask, np.int8))
    parts = mask if isinstance(mask, tuple) else np.split(np.asarray(mask), space.nvec.cumsum()[:-1])
    return space.sample(tuple(np.asarray(part, np.int8) for part in parts))


class Player:
    def __init__(self, env: gym.Env) -> None:
        self.env, self.actions = env, deepcopy(env.action_space)  # a generator that the env cannot touch
        self.stride = -(-gym.spaces.flatdim(env.observation_space) // KEPT_INPUTS)
        self.mask_source = (find_mask(env, *env.reset(seed=0)) or [""])[0]

    def episode(self, seed: int, action_seed: int, steps: int, seconds: float, hold: int = 1) -> Episode:
        """`hold` repeats each action, which reaches places that jitter never does."""
        self.actions.seed(action_seed)
        deadline = clock() + seconds
        inputs, digests, rewards, terminated, truncated = [], [], [], False, False
        obs, info = self.env.reset(seed=seed)
        for step in count():
            flat = np.asarray(gym.spaces.flatten(self.env.observation_space, obs))
            inputs.append(flat[:: self.stride].astype(float))
            digests.append(hash(flat.tobytes()))
            if terminated or truncated or step == steps or step and clock() > deadline:
                break
            mask = find_mask(self.env, obs, info) if self.mask_source else None
            if mask or step % hold == 0:
                action = draw(self.actions, mask and mask[1])
            obs, reward, terminated, truncated, info = self.env.step(deepcopy(action))
            rewards.append(np.asarray(reward, float).item())
        return Episode(np.array(inputs), digests, np.array(rewards), bool(terminated), bool(truncated))

    def play(
        self, seed: int, steps: int, seconds: float, hold: Callable[[int], int] = lambda number: 1
    ) -> Iterator[Episode]:
        """Episodes until the steps or the seconds are spent. The last may be unfinished."""
        deadline = clock() + seconds
        for number in count():
            own_seed, action_seed = (np.random.SeedSequence([seed, number]).generate_state(2) // 2).tolist()
            episode = self.episode(own_seed, action_seed, LONGEST, deadline - clock(), hold(number))
            yield episode
            steps -= len(episode.rewards)
            if steps <= 0 or clock() > deadline:
                return
