"""A policy as one graph of tensors, from raw observations to the actions that its env accepts."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from onefile_rl.console import notify
from onefile_rl.export.arrays import Array
from onefile_rl.export.examples import (
    EXAMPLES,
    Inputs,
    assemble,
    disassemble,
    draw_frames,
    draw_observations,
    parts_of,
)


class Graph:
    """The policy of a script that flattens its observations. Axis 0 of each input and output is the batch."""

    def __init__(self, policy: Any) -> None:
        self.policy, self.space = policy, policy.obs_space

    def examples(self, is_wide: bool) -> Inputs:
        mean, var = self.policy.moments.mean, self.policy.moments.var
        return draw_observations(self.space, mean if self.policy.norm_obs else mean * np.nan, var, is_wide)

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
        return [Array(self.policy.agent.act(inputs["obs"], noise)[0])]


class GeneralGraph(Graph):
    """ppo_general.py's policy may also take a state and a mask, and give several parts of an action."""

    def examples(self, is_wide: bool) -> Inputs:
        policy, random = self.policy, np.random.default_rng(0)
        mean, var = np.full(spaces.flatdim(self.space), np.nan), np.ones(spaces.flatdim(self.space))
        if policy.norm_obs:
            mean[policy.vector], var[policy.vector] = policy.moments.mean, policy.moments.var
        examples = draw_observations(self.space, mean, var, is_wide)
        if size := policy.blank["state"].shape[1]:
            examples["state"] = torch.tensor(random.uniform(-1, 1, (EXAMPLES, size))).float()
        if policy.needs_mask:  # each row allows the best-drawn option of every part, and some others
            draws = [torch.tensor(random.random((EXAMPLES, options))) for options in policy.agent.choices]
            examples["action_mask"] = torch.cat([draw >= draw.amax(1, keepdim=True) / 2 for draw in draws], 1)
        return examples

    def act(self, inputs: Inputs, noise: Tensor) -> list[Any]:
        rows = self.flatten(inputs)
        if "action_mask" in inputs:
            rows = np.concatenate([rows, Array(inputs["action_mask"])], 1)
        state = Array(inputs.get("state", torch.zeros(rows.shape[0], 0)))
        _, actions, state = self.policy.choose(rows, state, noise)
        parts = disassemble(self.policy.action_space, self.policy.to_env_actions(Array(actions)))
        return [*parts, state] if "state" in inputs else parts

    def reference(self, inputs: dict[str, np.ndarray], deterministic: bool) -> dict[str, np.ndarray]:
        policy, space = self.policy, self.policy.action_space
        policy.state = inputs.get("state")
        batch = assemble(self.space, iter(inputs.values()))
        parts = disassemble(space, policy(batch, deterministic, action_mask=inputs.get("action_mask")))
        outputs = {name: part for (name, _), part in zip(parts_of(space, "actions"), parts, strict=True)}
        return outputs | ({"next_state": policy.state} if "state" in inputs else {})


def one_hot(space: Any, rows: Array) -> Array:
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    values = [start + np.arange(size) for start, size in zip(np.ravel(space.start), sizes, strict=True)]
    repeated = rows.astype(np.int64).take(np.arange(len(sizes)).repeat(sizes), 1)
    return (repeated == np.concatenate(values)).astype(space.dtype)


def graph_of(script_name: str, policy: Any) -> Graph:
    kinds = {"ppo_atari": AtariGraph, "ppo_general": GeneralGraph}
    return kinds.get(script_name, Graph)(policy)
