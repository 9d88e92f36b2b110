"""The command that we would train an env with."""

import shlex
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

import gymnasium as gym
import numpy as np

from onefile_rl import scripts
from onefile_rl.check.random_play import Episode, Player

PRESETS = Path(scripts.__file__).parent / "presets"


def leaves(space: gym.Space) -> Iterator[gym.Space]:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for part in space.values() if isinstance(space, gym.spaces.Dict) else space:
            yield from leaves(part)
    else:
        yield space


def is_image(space: gym.Space) -> bool:
    if not isinstance(space, gym.spaces.Box) or sum(side >= 5 for side in space.shape) < 2:
        return False
    return len(space.shape) > 2 or space.low.min() == 0 and space.high.max() in (1, 255)


def choose_script(player: Player) -> str:
    env = player.env
    if type(env.unwrapped).__module__.startswith("ale_py"):
        return "ppo_atari"
    composite = isinstance(env.action_space, gym.spaces.Dict | gym.spaces.Tuple)
    if player.mask_source or composite or any(map(is_image, leaves(env.observation_space))):
        return "ppo_general"
    return "ppo_continuous" if isinstance(env.action_space, gym.spaces.Box) else "ppo"


def choose_preset(script: str, env: gym.Env, env_id: str) -> str | None:
    for path in sorted((PRESETS / script).glob("*.toml")):
        if tomllib.loads(path.read_text("utf-8")).get("env_id") == env_id:
            return path.stem
    is_mujoco = type(env.unwrapped).__module__.startswith("gymnasium.envs.mujoco")
    return "mujoco" if is_mujoco and script == "ppo_continuous" else None


def scaling_flags(env: gym.Env, episodes: Sequence[Episode]) -> Iterator[str]:
    """With discrete actions the normalizers are off unless asked for."""
    spaces = leaves(env.observation_space)
    if any(isinstance(space, gym.spaces.Box) and not is_image(space) for space in spaces):
        inputs = np.concatenate([episode.inputs for episode in episodes])
        ranges = np.ptp(inputs, axis=0)
        if np.abs(inputs).max() > 10 or ((ranges > 0) & (ranges < 0.1)).any():
            yield "--norm-obs"
    if max(abs(episode.rewards.sum()) for episode in episodes) > 10:
        yield "--norm-reward"


def training_command(player: Player, episodes: Sequence[Episode], env_id: str, words: list[str]) -> str:
    script, flags = choose_script(player), []
    if preset := choose_preset(script, player.env, env_id):
        flags = ["--config", preset]
    elif script != "ppo_atari" and not isinstance(player.env.action_space, gym.spaces.Box):
        flags = list(scaling_flags(player.env, episodes))
    path = scripts.ours(script)
    start = [script.replace("_", "-")]  # as it is installed
    if Path.cwd() in path.parents[:2]:
        start = ["python", path.relative_to(Path.cwd()).as_posix()]
    return shlex.join([*start, "--env-id", env_id, *words, *flags])
