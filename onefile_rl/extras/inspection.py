"""Looking an env over before training, on a copy that is then thrown away."""

import inspect
import math
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from onefile_rl.console import CommandError
from onefile_rl.extras import atari, making
from onefile_rl.protocol import Script


@dataclass
class Findings:
    bytes_per_step: int = 0  # of the rollout buffer
    time_limit: int | None = None
    notes: list[str] = field(default_factory=list)


def inspect_env(script: Script, args: Any) -> Findings:
    if atari.is_atari(script):
        atari.check_game(script, args.env_id)
        atari.keep_freed_memory()
        return Findings(atari.BYTES_PER_STEP, args.max_episode_frames)
    with closing(making.make_env(script, args)) as env:
        parts = leaves(env.observation_space)
        check_fixed_size(env.observation_space)
        info = try_one_step(env.unwrapped)
        sizes = spaces.flatdim(env.observation_space) + math.prod(env.action_space.shape or ())
        findings = Findings(8 * sizes + 18, env.spec and env.spec.max_episode_steps)
        if any(
            len(part.shape) >= 2 and part.dtype == np.uint8 and spaces.flatdim(part) >= 1024 for part in parts
        ):
            advice = "a CNN would suit them better, and variants/ppo_general.py has one"
            findings.notes.append(f"pixels are being flattened into one vector; {advice}")
        if mask := mask_on_offer(env, info):
            advice = "so it will choose illegal actions; variants/ppo_general.py uses masks"
            findings.notes.append(f"the env offers {mask}, which this script ignores, {advice}")
        if (scale := action_scale(env.action_space, args)) >= 1e6:
            advice = 'if its bounds mean "unbounded", add --no-rescale-actions'
            findings.notes.append(f"actions are scaled by {scale:g} to fill their space; {advice}")
        return findings


def check_fixed_size(space: Any) -> None:
    for kind in (type(part).__name__ for part in leaves(space) if part.shape is None):
        raise CommandError(f"{kind} observations are not supported: encode them with --wrappers")


def leaves(space: Any) -> list[Any]:
    if not isinstance(space, spaces.Dict | spaces.Tuple | spaces.OneOf):
        return [space]
    parts = space.values() if isinstance(space, spaces.Dict) else space.spaces
    return [leaf for part in parts for leaf in leaves(part)]


def try_one_step(env: gym.Env) -> dict[str, Any]:
    """An env written for the old Gym fails obscurely inside wrappers. Returns the first info."""
    reset_rule = "old Gym API: the env's reset(seed=None, options=None) must return (obs, info)"
    try:
        inspect.signature(env.reset).bind(seed=0, options=None)
    except TypeError as error:
        raise CommandError(reset_rule) from error
    first = env.reset(seed=0, options=None)
    if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)):
        raise CommandError(reset_rule)
    env.action_space.seed(0)
    outcome = env.step(env.action_space.sample())
    if len(outcome) != 5:
        raise CommandError(
            "old Gym API: the env's step must return (obs, reward, terminated, truncated, info)"
        )
    if np.asarray(outcome[1]).size != 1 or outcome[1] is None:
        raise CommandError(f"the env's reward must be one number, not {outcome[1]!r}")
    if isinstance(outcome[1], bool | np.bool_) and isinstance(outcome[2], float | np.floating):
        raise CommandError("the env's step must return the reward before terminated, and seems to swap them")
    return first[1]


def mask_on_offer(env: gym.Env, info: dict[str, Any]) -> str | None:
    for space in (env.observation_space, env.unwrapped.observation_space):
        if isinstance(space, spaces.Dict) and "action_mask" in space.spaces:
            return 'obs["action_mask"]'
    if "action_mask" in info:
        return 'info["action_mask"]'
    return "action_masks()" if env.has_wrapper_attr("action_masks") else None


def action_scale(space: gym.Space, args: Any) -> float:
    if not (isinstance(space, spaces.Box) and vars(args).get("rescale_actions")):
        return 1
    is_bounded = (space.low > -1e30) & (space.high < 1e30)
    return float((space.high[is_bounded].astype(float) - space.low[is_bounded]).max(initial=0) / 2)
