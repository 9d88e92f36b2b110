"""--compile changes the speed and nothing else."""

from pathlib import Path

import pytest
import torch
from pytest import approx
from torch.utils import _pytree as pytree

import ppo
import ppo_continuous
import ppo_general
import trpo
from helpers import Command, edited, episodes, flags, logged, run_with, saved_weights, spy, train


def assert_like_eager():
    torch.testing.assert_close(saved_weights(), saved_weights("eager"), atol=2e-5, rtol=0)
    assert logged("losses/approx_kl") == approx(logged("losses/approx_kl", "eager"), rel=0.01)
    assert [length for *_, length in episodes()] == [length for *_, length in episodes("eager")]


def test_compiled_and_eager_agree_and_resume_each_other(monkeypatch, capsys):
    settings = {"num_envs": 3, "num_steps": 21, "total_timesteps": 189, "learning_rate": 0.003}
    settings |= {"anneal_clip": True, "clip_coef": 0.02, "target_kl": 2e-4, "update_epochs": 3}
    traces, losses = spy(monkeypatch, ppo, "_trace"), spy(monkeypatch, ppo, "ppo_loss")
    train(ppo, compile=True, **settings)
    assert len(traces) == 5 and len(losses) == 2  # two sizes of minibatch, act, forward and value
    train(ppo, run_dir="eager", **settings)
    assert len(losses) - 2 < 3 * 3 * 2 and max(logged("losses/clipfrac")) > 0
    run_with(ppo, "--resume", "run", "--total-timesteps", 315, "--no-compile")
    run_with(ppo, "--resume", "eager", "--total-timesteps", 315, "--compile")
    assert_like_eager()
    assert capsys.readouterr().err == ""


def test_edits_to_the_loss_and_the_network_are_what_gets_compiled(capsys):
    noise = "agent(batch.obs, batch.actions + 0.1 * torch.randn_like(batch.actions))"
    copy_and_scheduler = "__import__('copy').deepcopy(agent), torch.optim.lr_scheduler.StepLR(optimizer, 9)"
    indent = " " * 16
    script = edited(
        ppo_continuous,
        ("agent(batch.obs, batch.actions)", noise),
        ("activation()]", "nn.LayerNorm(fan_out), nn.Softsign()]"),
        ("                run.record(", f"{indent}{copy_and_scheduler}\n{indent}run.record("),
    )
    for folder in ("run", "eager"):
        train(
            script, "Noise", run_dir=folder, total_timesteps=192, compile=folder == "run", hidden_sizes=(8,)
        )
    assert_like_eager()
    assert min(logged("losses/approx_kl")) > 1e-3 and capsys.readouterr().err == ""


def test_trpo_compiles_its_critic_and_its_passes(monkeypatch):
    traces = spy(monkeypatch, trpo, "_trace")
    for folder in ("run", "eager"):
        train(trpo, run_dir=folder, compile=folder == "run", hidden_sizes=())
    torch.testing.assert_close(saved_weights(), saved_weights("eager"), atol=1e-3, rtol=0)
    assert len(traces) == 4 and episodes() == episodes("eager")


@pytest.mark.parametrize(
    "edit, reason",
    [
        (('_TRACEABLE_TORCH = "2.13."', '_TRACEABLE_TORCH = "0."'), "tracing is for the CPU and torch 0.x"),
        (
            (
                "                run.record(",
                "                args.ent_coef *= 30\n                run.record(",
            ),
            "changed",
        ),
    ],
    ids=["another torch", "a schedule of the user's"],
)
def test_what_cannot_be_traced_falls_back_on_torch_compile(edit, reason, capsys, monkeypatch):
    # torch.compile's own kernels take minutes to build, and are not what is being tested.
    monkeypatch.setattr(torch, "compile", lambda f, compile=torch.compile, **_: compile(f, backend="eager"))
    script = edited(ppo, edit)
    for folder in ("run", "eager"):
        train(script, run_dir=folder, compile=folder == "run", hidden_sizes=())
    assert_like_eager()
    (line,) = capsys.readouterr().err.splitlines()
    assert "using torch.compile" in line and reason in line


def test_minibatches_of_ever_new_sizes_are_not_each_compiled(capsys, monkeypatch):
    def uncompiled(function, agent, inputs):
        layout = pytree.tree_structure(inputs)
        settings = [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, ppo_general.Args)]
        traced.append(function.__name__)
        return lambda tensors: function(agent, *layout.unflatten(tensors + settings))

    traced = []
    monkeypatch.setattr(ppo_general, "_trace", uncompiled)
    for folder in ("run", "eager"):
        settings = {"batched": True, "num_envs": 8, "total_timesteps": 1500}  # filler steps are left out
        train(ppo_general, run_dir=folder, compile=folder == "run", **settings)
    assert_like_eager()
    assert traced.count("compute_gradient") == 2 and capsys.readouterr().err.count("changing size") == 1


def test_with_no_compiler_it_says_so_and_trains_eagerly():
    no_compiler = "from torch._inductor import config; config.cpp.cxx = ('no-such-compiler',)"
    cache = str(Path("cache").resolve())
    command = Command(ppo, *flags(ppo, compile=True), setup=no_compiler, TORCHINDUCTOR_CACHE_DIR=cache)
    (line,) = command.succeeds().stderr.splitlines()
    assert "needs a working C++ compiler" in line
    train(ppo, run_dir="eager")
    assert_like_eager()
