"""A policy as one graph of tensors, from raw observations to the actions that its env accepts."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from onefile_rl.console import notify
from onefile_rl.export.arrays import Array
from onefile_rl.export.examples import Inputs, assemble, draw_frames, draw_observations, parts_of


class Graph:
    """The policy of a script that flattens its observations. Axis 0 of each input and output is the batch."""

    def __init__(self, policy: Any) -> None:
        self.policy, self.space = policy, policy.obs_space

    def examples(self, is_wide: bool) -> Inputs:
        return draw_observations(self.space, self.policy.moments.mean, self.policy.moments.var, is_wide)

    def act(self, inputs: Inputs, noise: Tensor) -> list[Any]:
        """The part that is traced. All but the flattening is the script's own code."""
        return [self.policy.choose(self.flatten(inputs), noise)[0]]

    def reference(self, inputs: dict[str, np.ndarray], deterministic: bool) -> dict[str, np.ndarray]:
        """The outputs by name, from the call that users make."""
        return {"actions": self.policy(assemble(self.space, iter(inputs.values())), deterministic)}

    def flatten(self, inputs: Inputs) -> Any:
        columns: list[Any] = []
        for name, part in parts_of(self.space):
            rows = Array(inputs[name].reshape(inputs[name].shape[0], -1))
            is_choice = isinstance(part, spaces.Discrete | spaces.MultiDiscrete)
            columns.append(one_hot(part, rows) if is_choice else rows)
        return np.concatenate(columns, 1)


class AtariGraph(Graph):
    def __init__(self, policy: Any) -> None:
        self.policy, self.space = policy, spaces.Box(0, 255, (4, 84, 84), np.uint8)
        if policy.agent.bf16:
            policy.agent.bf16 = False
            notify("the run used --bf16, and is exported and checked in float32, so close choices may differ")

    def examples(self, is_wide: bool) -> Inputs:
        return draw_frames(is_wide)

    def act(self, inputs: Inputs, noise: Tensor) -> list[Any]:
        return [self.policy.agent.act(inputs["obs"], noise)[0]]


def one_hot(space: Any, rows: Array) -> Array:
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    values = [start + np.arange(size) for start, size in zip(np.ravel(space.start), sizes, strict=True)]
    repeated = rows.astype(np.int64).take(np.arange(len(sizes)).repeat(sizes), 1)
    return (repeated == np.concatenate(values)).astype(space.dtype)


def graph_of(script_name: str, policy: Any) -> Graph:
    return {"ppo_atari": AtariGraph}.get(script_name, Graph)(policy)
