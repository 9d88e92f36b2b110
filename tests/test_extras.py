"""The optional parts: video, Weights & Biases and --compile."""

import json
from pathlib import Path

import imageio
import numpy as np
import pytest
import torch

import ppo
import ppo_atari
import ppo_continuous
import reinforce
from helpers import Command, each, flags, logged, saved_weights, train


@each(ppo, ppo_continuous, reinforce, ppo_atari)
def test_video_shows_the_evaluation_in_colour_with_no_screen(script, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    kwargs = {"max_episode_steps": 20}
    Command(script, *flags(script, None, kwargs, eval_episodes=2, capture_video=True)).succeeds()
    filmed = json.loads(Path("run/eval.json").read_text())["returns"]
    (video,) = Path("run/videos").iterdir()
    frames = np.array(imageio.mimread(video, memtest=False), int)
    assert np.abs(frames[-1] - frames[0]).max() > 50, "nothing moves"
    assert np.ptp(frames[0], axis=2).max() > 50, "nothing has colour"
    assert len(frames) == {ppo_continuous: 20, ppo_atari: len(frames)}.get(script, filmed[0])
    script.evaluate("run", eval_episodes=2)
    assert json.loads(Path("run/eval.json").read_text())["returns"] == filmed


def test_track_mirrors_the_logs_to_wandb():
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(Path.cwd())}
    Command(ppo, *flags(ppo, track=True, wandb_project_name="my-project"), **offline).succeeds()
    (record,) = Path("wandb").glob("offline-run-*/*.wandb")
    content = record.read_bytes()
    assert all(word in content for word in (b"my-project", b"losses/approx_kl", b"charts/episodic_return"))
    assert str(logged("losses/entropy")[-1]).encode()[:7] in content


@each(ppo, ppo_continuous)
def test_compiling_changes_no_result_and_annealing_compiles_nothing_more(script):
    settings = {"anneal_clip": True, "total_timesteps": 256, "learning_rate": 0.003, "clip_coef": 0.02}
    train(script, run_dir="eager", **settings)
    torch._dynamo.reset()
    script.compiled.cache_clear()
    torch._dynamo.utils.counters.clear()
    train(script, compile=True, **settings)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2  # the compiler's check, and the update
    assert max(logged("losses/clipfrac")) > 0
    assert logged("losses/approx_kl") == pytest.approx(logged("losses/approx_kl", "eager"), rel=0.01)
    torch.testing.assert_close(saved_weights(), saved_weights("eager"), atol=1e-4, rtol=0)


def test_compile_says_when_there_is_no_compiler():
    no_compiler = "from torch._inductor import config; config.cpp.cxx = ('no-such-compiler',)"
    command = Command(
        ppo, "--compile", setup=no_compiler, TORCHINDUCTOR_CACHE_DIR=str(Path("cache").resolve())
    )
    command.is_refused("--compile needs a working C++ compiler")
    assert not Path("runs").exists()
