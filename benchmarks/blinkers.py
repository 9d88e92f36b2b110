"""A wrapper that turns a control task into a memory task, for the configs beside it."""

import gymnasium as gym
import numpy as np


class Keep(gym.wrappers.TransformObservation):
    """Shows only the given entries of a Box observation."""

    def __init__(self, env: gym.Env, *entries: int) -> None:
        whole = env.observation_space
        assert isinstance(whole, gym.spaces.Box)
        kept = np.array(entries)
        super().__init__(env, lambda obs: obs[kept], gym.spaces.Box(whole.low[kept], whole.high[kept]))
