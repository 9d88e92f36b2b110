"""--capture-video: filming the first episode of an evaluation."""

import os
import sys
from contextlib import closing
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from onefile_rl.console import CommandError
from onefile_rl.extras import atari
from onefile_rl.protocol import Script


def drawing_env(script: Script, args: Any) -> gym.Env:
    return script.make_env(replace(args, env_kwargs=args.env_kwargs | {"render_mode": "rgb_array"}))


def check_filming(script: Script, args: Any) -> None:
    """Draw one frame now, rather than find out after hours of training that it cannot be done."""
    try:
        import_module("imageio")
        import_module("imageio_ffmpeg").get_ffmpeg_exe()
    except (ImportError, RuntimeError) as error:
        raise CommandError("--capture-video needs an encoder: pip install imageio imageio-ffmpeg") from error
    if atari.is_atari(script):  # which needs no graphics driver
        return
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
    try:
        with closing(drawing_env(script, args)) as env:
            env.reset(seed=0)
            if np.asarray(env.render()).ndim != 3:
                raise ValueError("render() returns no image")
    except Exception as error:  # graphics drivers raise errors of every type
        hint = "classic envs need pygame-ce, and MuJoCo with no screen needs EGL or MUJOCO_GL=osmesa"
        raise CommandError(f"--capture-video cannot film {args.env_id}: {error} ({hint})") from error


def filmed_env(script: Script, args: Any, path: Path) -> Any:
    if not args.quiet:
        print(f"Video: {path}")
    if atari.is_atari(script):
        return atari.FirstGameFilmed(script, args, path)
    return FirstEpisodeFilmed(drawing_env(script, args), path)


class FirstEpisodeFilmed(gym.Wrapper):
    """Gymnasium's RecordVideo needs moviepy, and keeps every frame in memory."""

    def __init__(self, env: gym.Env, path: Path) -> None:
        super().__init__(env)
        path.parent.mkdir(exist_ok=True)
        fps, self.episodes = env.metadata.get("render_fps", 30), 0
        self.film = import_module("imageio").get_writer(path.resolve(), fps=fps, macro_block_size=2)

    def reset(self, **options: Any) -> tuple:
        self.episodes += 1
        return self.env.reset(**options)

    def step(self, action: Any) -> tuple:
        if self.episodes == 1:
            self.film.append_data(self.env.render())
        return self.env.step(action)

    def close(self) -> None:
        self.film.close()
        super().close()
