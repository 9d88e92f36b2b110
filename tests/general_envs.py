"""Probes for variants/ppo_general.py. Use them as `general_envs:name`."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from envs import Bandit, Probe, unit_box


class Gauntlet(gym.Env):
    """Its best return is 2, and it takes every feature to come near that.

    The first image alone shows a side. On the third step, the door on that side pays 1, and of the two
    such doors the mask forbids one, which nothing else reveals. A push towards the hint pays 1 more.
    """

    observation_space = spaces.Dict(hint=unit_box(1), view=spaces.Box(0, 255, (6, 6, 1), np.uint8))
    action_space = spaces.Dict(door=spaces.Discrete(4), push=unit_box(1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.side = 0, self.np_random.integers(2)
        return self.observe()

    def observe(self):
        view = np.zeros((6, 6, 1), np.uint8)
        view[:, 3 * self.side :][:, :3] = 255 * (self.t == 0)
        self.hint = self.np_random.choice(np.float32([-1, 1]), 1)
        self.mask = np.concatenate([self.np_random.permutation([True, False]) for _ in range(2)])
        return {"hint": self.hint, "view": view}, {"action_mask": self.mask.copy()}

    def step(self, action):
        assert self.action_space.contains(action) and self.mask[action["door"]], action
        self.t += 1
        reward = int(action["door"] // 2 == self.side) + int(action["push"][0] * self.hint[0] > 0)
        obs, info = self.observe()
        return obs, float(reward * (self.t == 3)), self.t == 3, False, info


class Masked(Bandit):
    """Allows two of four options in each of two parts, and pays for the higher. `where` holds the mask."""

    def __init__(self, where="info", fault=None):
        super().__init__()
        self.where, self.fault, self.action_space = where, fault, spaces.MultiDiscrete([4, 4])
        if where == "obs":
            self.observation_space = spaces.Dict(action_mask=spaces.MultiBinary(8), x=unit_box(1))
        if where == "method":
            self.action_masks = lambda: self.mask

    def show(self):
        faults = {"empty": self.mask * np.repeat([1, 0], 4), "short": self.mask[:7]}
        mask = faults.get(self.fault if self.total_steps == 5 else None, self.mask)
        obs = {"action_mask": mask, "x": self.observe()} if self.where == "obs" else self.observe()
        return obs, {"action_mask": mask} if self.where == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mask = np.concatenate([self.np_random.permutation(np.int8([1, 1, 0, 0])) for _ in range(2)])
        return self.show()

    def step(self, action):
        self.total_steps += 1
        allowed = [np.flatnonzero(part) for part in self.mask.reshape(2, 4)]
        assert all(chosen in options for chosen, options in zip(action, allowed, strict=True)), action
        reward = np.mean([chosen == options[-1] for chosen, options in zip(action, allowed, strict=True)])
        self.mask = np.zeros(8, np.int8)  # nothing is legal once it is over
        obs, info = self.show()
        return obs, reward, True, False, info


class Sided(Bandit):
    """Shows an image of any layout whose top or bottom half is bright, and pays for naming that half."""

    def __init__(self, shape, rows_axis, dtype="uint8"):
        super().__init__()
        self.high, self.rows_axis = 255 if dtype == "uint8" else 1, rows_axis
        self.observation_space = spaces.Box(0, self.high, tuple(shape), dtype)

    def observe(self):
        self.side, image = self.np_random.integers(2), np.zeros_like(self.observation_space.high)
        np.array_split(image, 2, self.rows_axis)[self.side][:] = self.high
        return image

    def pay(self, action):
        return float(action == self.side)


class Nested(Bandit):
    """Pays for each part of a nested action that is at, or on the side of, its target."""

    def __init__(self):
        super().__init__()
        inner = spaces.Dict([("z", spaces.MultiBinary(2)), ("a", spaces.Box(100, 200, (1, 2)))])
        parts = [unit_box(1), spaces.Discrete(3, start=-1), inner, spaces.MultiDiscrete([2, 3])]
        self.action_space = spaces.Tuple(parts)

    def pay(self, action):
        box, choice, inner, dials = action
        hits = [box[0] < -0.1, choice == 1, *(inner["z"] == [1, 0]), *(dials == [0, 2])]
        return float(sum(hits) + (inner["a"][0, 0] > 155) + (inner["a"][0, 1] < 145))


class Countdown(Probe):
    """Shows the steps that are left, out of 2 to 4, and pays that number. Even lengths end in a time-out."""

    observation_space = spaces.Box(0, 4, (1,))

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.t, self.length = 0, int(self.np_random.integers(2, 5))
        return self.observe(), {}

    def observe(self):
        return np.float32([self.length - self.t])

    def step(self, action):
        reward, self.t = float(self.length - self.t), self.t + 1
        over, is_odd = self.t == self.length, self.length % 2 == 1
        return self.observe(), reward, over and is_odd, over and not is_odd, {"length": self.length}


class InTensors(gym.vector.VectorWrapper):
    """Takes and gives torch tensors, and keeps its final observations where ManiSkill does."""

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return torch.from_numpy(obs), info

    def step(self, actions):
        assert isinstance(actions, torch.Tensor)
        *columns, info = self.env.step(actions.numpy())
        if "final_obs" in info:
            final = [np.full(1, np.nan) if obs is None else obs for obs in info.pop("final_obs")]
            info["final_observation"] = torch.tensor(np.array(final))
        return *map(torch.from_numpy, columns), info


def batched(num_envs, probe="Countdown", mode="NextStep", **kwargs):
    makers = [lambda: globals()[probe](**kwargs)] * num_envs
    envs = gym.vector.SyncVectorEnv(makers, autoreset_mode=mode.replace("Tensors", "SameStep"))
    return InTensors(envs) if mode == "Tensors" else envs


def three_countdowns():
    return batched(3)
