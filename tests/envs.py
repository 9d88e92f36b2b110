"""Probe envs, each small enough that the right answer is known. Use them as `envs:Name-v0`."""

import os
import random
import time

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces


def unit_box(*shape, dtype=np.float32):
    return spaces.Box(-1, 1, shape, dtype)


class Probe(gym.Env):
    """Pays 1 a step for ever. Every probe refuses an illegal action."""

    observation_space = unit_box(1)

    def __init__(self, continuous=False):
        self.action_space = unit_box(1) if continuous else spaces.Discrete(2)
        self.total_steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"illegal action {action!r}"
        self.t += 1
        self.total_steps += 1
        reward = self.pay(action)
        return self.observe(), reward, self.is_over(), False, {}

    def observe(self):
        return np.zeros(1, np.float32)

    def pay(self, action):
        return 1.0

    def is_over(self):
        return False


class Chain(Probe):
    """S pays 0 and leads to A, which pays 1 for ever."""

    observation_space = unit_box(2)

    def __init__(self, continuous=False, reuse_array=False):
        super().__init__(continuous)
        self.array = np.zeros(2, np.float32) if reuse_array else None

    def observe(self):
        obs = np.zeros(2, np.float32) if self.array is None else self.array
        obs[:] = [self.t == 0, self.t > 0]
        return obs

    def pay(self, action):
        return float(self.t > 1)


class FiveSteps(Probe):
    """Shows its step number, and terminates on the fifth."""

    observation_space = unit_box(6)

    def observe(self):
        return np.eye(6, dtype=np.float32)[self.t]

    def is_over(self):
        return self.t == 5


class Bandit(Probe):
    """Action 1, or any positive one, pays `prize`."""

    def __init__(self, continuous=False, terminates=True, prize=1.0):
        super().__init__(continuous)
        self.terminates, self.prize = terminates, prize

    def pay(self, action):
        return self.prize * float(np.sum(action) > 0)

    def is_over(self):
        return self.terminates


# Each action space, with the action that pays best in it.
TARGETS = {
    "offset": (spaces.Discrete(3, start=-1), -1),
    "multi_discrete": (spaces.MultiDiscrete([3, 5]), [2, 3]),
    "multi_discrete_grid": (spaces.MultiDiscrete([[2, 3]], start=[[5, -1]]), [[6, -1]]),
    "multi_binary": (spaces.MultiBinary(4), [1, 0, 0, 1]),
    "matrix": (unit_box(2, 3), [[0.5, -0.5, 0.5], [-0.5, -0.5, 0.5]]),
    "float64": (unit_box(1, dtype=np.float64), [0.5]),
    "far_bounds": (spaces.Box(100, 200, (1,)), [170]),
    "half_open": (spaces.Box(np.float32([0, -1]), np.float32([np.inf, 1])), [1.5, -0.5]),
    "integers": (spaces.Box(0, 4, (1,), np.int64), [3]),
}


def miss(kind, action):
    """The largest error, in units of half the range for far_bounds."""
    return np.abs(np.subtract(action, TARGETS[kind][1])).max() / (50 if kind == "far_bounds" else 1)


class Target(Bandit):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.action_space = kind, TARGETS[kind][0]

    def pay(self, action):
        assert np.asarray(action).dtype == self.action_space.dtype
        errors = np.subtract(action, TARGETS[self.kind][1]) / (50 if self.kind == "far_bounds" else 1)
        return -float(np.abs(errors).sum())


OBSERVATIONS = {
    "discrete": spaces.Discrete(5),
    "tuple": spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)]),
    "dict": spaces.Dict(grid=unit_box(2, 3), mode=spaces.Discrete(4)),
    "float64": unit_box(3, dtype=np.float64),
    "image": spaces.Box(0, 255, (64, 64, 3), np.uint8),
    "Text": spaces.Text(4),
    "Graph": spaces.Graph(unit_box(2), None),
    "Sequence": spaces.Dict(items=spaces.Sequence(spaces.Discrete(2))),
}


class Sees(Bandit):
    def __init__(self, kind, continuous=False):
        super().__init__(continuous)
        self.observation_space = OBSERVATIONS[kind]
        self.observation_space.seed(0)

    def observe(self):
        return self.observation_space.sample()


class Noise(Probe):
    """Observations near 5 and rewards near 3, from the env's own stream, whatever the action."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def observe(self):
        return self.np_random.normal(5, 2, 2).astype(np.float32)

    def pay(self, action):
        return self.np_random.normal(3)


class Replay(Probe):
    """Plays back one column of recorded arrays. Each instance takes the next column."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
    recording, columns = None, None

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.t, self.column = 0, next(self.columns)
        return self.recording["obs"][self.t, self.column], {}

    def step(self, action):
        reward, done = (self.recording[name][self.t, self.column] for name in ("rewards", "done"))
        self.t += 1
        # Which kind of ending it is must make no difference to the normalizers.
        return (
            self.recording["obs"][self.t, self.column],
            reward,
            done and self.t % 2,
            done and not self.t % 2,
            {},
        )


class TwoSteps(Probe):
    """The first action picks the second state, and both actions are paid."""

    observation_space = spaces.Discrete(3)
    REWARDS = ((0.5, -1.0), (0.0, 2.0), (4.0, 1.0))  # by state, then action

    def observe(self):
        if self.t == 0:
            self.state = 0
        return self.state

    def pay(self, action):
        reward, self.state = self.REWARDS[self.state][action], 1 + int(action)
        return reward

    def is_over(self):
        return self.t == 2


class Faulty(Probe):
    """Goes wrong on its `at`-th step, unless $PROBE_HEALED is set or `rank` names another worker."""

    def __init__(self, fault, at=100, continuous=False, rank=None):
        super().__init__(continuous)
        spared = "PROBE_HEALED" in os.environ or (rank is not None and os.environ["RANK"] != str(rank))
        self.fault, self.at = None if spared else fault, at

    def step(self, action):
        obs, reward, *rest = super().step(action)
        fault = self.fault if self.total_steps == self.at else None
        if fault == "crash":
            raise ZeroDivisionError("a bug in the user's env")
        if fault == "kill" and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
            os.kill(os.getpid(), 9)
        if fault == "hang":
            print("hanging", flush=True)
            time.sleep(600)
        obs = obs + np.float32(np.inf if fault == "observation" else 0)
        return obs, {"reward": np.nan, "huge": 1e30, "vast": 1e300}.get(fault, reward), *rest


class OldApi(Probe):
    def __init__(self, method, continuous=False):
        super().__init__(continuous)
        self.method = method
        if method == "signature":

            def reset():
                return self.observe()

            self.reset = reset

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        return result[0] if self.method == "reset" else result

    def step(self, action):
        if self.method == "order":
            return self.observe(), False, 1.0, False, {}
        return self.observe(), 1.0, False, {}


class Sloppy(Bandit):
    """Has an `info` that cannot be stacked, and may return a wrong-sized observation or reward."""

    def __init__(self, obs_size=1, reward_size=1, continuous=False):
        super().__init__(continuous)
        self.obs_size, self.reward_size = obs_size, reward_size

    def observe(self):
        return np.zeros(self.obs_size, np.float32)

    def step(self, action):
        info = {"hit": [0, None, "wall", np.arange(3)][self.np_random.integers(4)]}
        return super().step(action)[0], np.ones(self.reward_size), True, False, info


class Square(Bandit):
    """Shows a square at a random place, and pays for naming the side that it is on."""

    observation_space = spaces.Box(0, 255, (24, 32, 3), np.uint8)

    def observe(self):
        self.side, row, column = self.np_random.integers([2, 12, 6])
        image = np.zeros((24, 32, 3), np.uint8)
        image[row : row + 8, column + 16 * self.side :][:, :8] = 255
        return image

    def pay(self, action):
        return float(action == self.side)


class Shows(Bandit):
    """Declares `space` and shows `value`, whether or not it fits."""

    space, value = unit_box(1), [0]

    def __init__(self):
        super().__init__()
        self.observation_space = self.space

    def observe(self):
        return self.value


class GlobalNoise(Probe):
    """Pays from the three global generators."""

    def pay(self, action):
        return np.random.rand() + random.random() + torch.rand(1).item()


class Learner(Probe):
    """Trains a weight of its own at each step, and pays its value."""

    def reset(self, **options):
        self.weight = torch.zeros(1, requires_grad=True)
        return super().reset(**options)

    def pay(self, action):
        (self.weight - 1).square().sum().backward()
        with torch.no_grad():
            self.weight -= 0.25 * self.weight.grad
        self.weight.grad = None
        return self.weight.item()


class Cue(Probe):
    """Shows a side at the start, and pays for naming it on the third step. Its info tells of success."""

    def observe(self):
        if self.t == 0:
            self.side = int(self.np_random.integers(2))
        return np.float32([(2 * self.side - 1) * (self.t == 0)])

    def step(self, action):
        obs = super().step(action)[0]
        success = self.t == 3 and (np.sum(action) > 0) == self.side
        return obs, float(success), self.t == 3, False, {"is_success": success, "t": self.t}


class Lonely(Bandit):
    """Allows one live instance, as a simulator with one licence does."""

    is_alive = False

    def __init__(self, continuous=False):
        assert not Lonely.is_alive, "another instance is open"
        super().__init__(continuous)
        Lonely.is_alive = True

    def close(self):
        Lonely.is_alive = False


def make_bandit(prize=1.0):
    return Bandit(prize=prize)


LIMITS = {Chain: 5, FiveSteps: 5, Bandit: 1, Noise: 8, Faulty: 10, OldApi: 10, GlobalNoise: 4, Learner: 2}
for probe in (Probe, Target, Sees, Replay, TwoSteps, Sloppy, Square, Shows, Cue, Lonely, *LIMITS):
    gym.register(f"{probe.__name__}-v0", probe, max_episode_steps=LIMITS.get(probe))
