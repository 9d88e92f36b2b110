"""A copy of a script, edited as a researcher would, still works."""

import dataclasses
import json
import re

import numpy as np
import pytest
import torch
from pytest import approx

import ppo
import ppo_continuous
import reinforce
import trpo
from helpers import (
    ROOT,
    checkpoint,
    contents,
    each,
    edited,
    flags,
    flat,
    logged,
    read_json,
    rollout,
    run_with,
    saved_weights,
    small_args,
    small_settings,
    train,
)


def as_in_the_guide(script, heading):
    """Apply the diffs under a heading of docs/changing.md. Their context lines say where."""
    section = (ROOT / "docs/changing.md").read_text().split(f"\n## {heading}")[1].split("\n## ")[0]
    diffs = "@@\n".join(re.findall(r"```diff\n(.*?)```", section, re.DOTALL))
    hunks = [hunk.splitlines(keepends=True) for hunk in re.split(r"(?m)^@@.*\n", diffs) if hunk]
    sides = [["".join(line[1:] or "\n" for line in h if line[0] != sign) for sign in "+-"] for h in hunks]
    return edited(script, *sides)


def test_added_fields_are_parsed_saved_and_resumed():
    nested = "@dataclass\nclass Bonus:\n    scale: float = 1.0\n    sizes: tuple[int, ...] = (8,)\n\n\n"
    added = (
        "    no_bonus: bool = False\n    bonus: Bonus = field(default_factory=Bonus)\n    shift: float = 0\n"
    )
    script = edited(
        ppo,
        ("@dataclass(kw_only=True)\n", nested + "@dataclass(kw_only=True)\n"),
        ("    # Collecting\n", added),
        (
            "        batch_size = args.num_envs",
            "        SEEN.append(args)\n        batch_size = args.num_envs",
        ),
        ("EPISODE_CAP = 10_000", "SEEN = []\nEPISODE_CAP = 10_000"),
    )
    run_with(script, *flags(script), "--no-bonus", "--bonus.scale", 0.5, "--shift", -3)
    run_with(script, "--resume", "run", "--total-timesteps", 256)
    assert [(a.no_bonus, a.bonus, a.shift) for a in script.SEEN] == [(True, script.Bonus(0.5), -3)] * 2
    assert read_json("run/config.json")["bonus"] == {"scale": 0.5, "sizes": [8]}
    with pytest.raises(script.RunError, match="cannot change --bonus"):
        run_with(script, "--resume", "run", "--bonus.scale", 1)
    with pytest.raises(ppo.RunError, match="cannot restore --bonus, --no-bonus, --shift"):
        run_with(ppo, "--resume", "run")


def test_args_behave_as_a_plain_dataclass():
    args = ppo.parse_args(["--gamma", "0.9"])
    assert list(json.loads(json.dumps(vars(args)))) == [field.name for field in dataclasses.fields(args)]
    assert ppo.Args(**vars(args)) == args


def test_a_subclass_of_args_starts_from_a_saved_run():
    @dataclasses.dataclass(kw_only=True)
    class MyArgs(ppo.Args):
        bonus: float = 0.1

    train(ppo, run_dir="old", hidden_sizes=(8,))
    ppo.train(MyArgs(init_from="old", run_dir="run", bonus=0.5, eval_episodes=0))
    assert checkpoint()["args"]["bonus"] == 0.5 and checkpoint()["args"]["hidden_sizes"] == [8]


def test_a_default_that_was_assigned_counts_as_given():
    train(ppo, gamma=0.9)
    args = ppo.Args(resume="run")
    args.gamma = 0.99
    with pytest.raises(ppo.RunError, match="--gamma from 0.9 to 0.99"):
        ppo.train(args)


def test_numpy_numbers_train_resume_and_load():
    numbers = {"learning_rate": np.float64(3e-4), "seed": np.int64(1), "hidden_sizes": np.array([8, 8])}
    train(ppo, None, {"max_episode_steps": 9, "sutton_barto_reward": np.bool_(False)}, **numbers)
    ppo.train(ppo.Args(resume="run", total_timesteps=np.float32(256), **numbers))
    train(ppo, None, {"max_episode_steps": 9}, run_dir="plain", learning_rate=3e-4, hidden_sizes=(8, 8))
    assert ppo.load_policy("run")(np.zeros(4)) in (0, 1) and checkpoint()["global_step"] == 256
    assert logged("losses/entropy")[:2] == logged("losses/entropy", "plain")


def test_a_setting_or_a_state_that_could_not_be_loaded_is_never_saved():
    with pytest.raises(ppo.RunError, match="plain numbers, text, lists or dicts: env_kwargs"):
        train(ppo, None, {"thing": object()})
    odd = "type('Odd', (), {'state_dict': lambda _: {'when': timedelta(1)}})()"
    script = edited(ppo, ("dict[str, Any] = {}  # name any", f"dict[str, Any] = {{'odd': {odd}}}  #"))
    with pytest.raises(script.RunError, match="could not be read back"):
        train(script)
    train(ppo)


@each(ppo, trpo, reinforce)
def test_dropout_and_batch_norm_leave_the_ratio_at_one_and_actions_repeatable(script, capsys):
    script = edited(script, ("activation()]", "nn.BatchNorm1d(fan_out), nn.Dropout(0.5), activation()]"))
    frozen = {"max_kl": 1e-14} if script.SCRIPT == "trpo" else {}
    policy = train(script, env_id="Pendulum-v1" if frozen else "CartPole-v1", learning_rate=0, **frozen)
    assert max(logged("losses/approx_kl")) < 1e-10 and "stay in eval mode" in capsys.readouterr().err
    obs = np.random.default_rng(0).normal(size=(20, policy.translator.obs_size))
    assert np.array_equal(policy(obs, deterministic=True), policy(obs, deterministic=True))


def test_rpo_perturbs_the_update_and_not_the_stored_log_probs():
    script = as_in_the_guide(ppo_continuous, "RPO")
    ours, stock = rollout(script), rollout(ppo_continuous)
    assert torch.equal(ours.batch.old_log_probs, stock.batch.old_log_probs)
    # A shift that is uniform in ±α costs a unit Gaussian α²/6 of KL. Noise on both sides would double it.
    train(script, num_steps=1024, total_timesteps=2048, learning_rate=0, rpo_alpha=0.5)
    assert logged("losses/approx_kl") == approx([0.5**2 / 6], rel=0.15)


def test_rnd_pays_for_novelty_and_its_networks_survive_a_resume():
    script = as_in_the_guide(ppo, "RND")
    settings = small_settings(ppo, "FiveSteps", anneal_lr=False, num_steps=30, total_timesteps=240)
    script.train(script.Args(run_dir="straight", **settings))
    script.train(script.Args(run_dir="run", **settings | {"total_timesteps": 120}))
    halfway, before = checkpoint()["extra_state"], contents()
    with pytest.raises(ppo.RunError, match="cannot restore predictor, rnd_optimizer, target"):
        run_with(ppo, "--resume", "run")
    assert contents() == before

    run_with(script, "--resume", "run", "--total-timesteps", 240)
    final, straight = checkpoint()["extra_state"], checkpoint("straight")["extra_state"]
    assert torch.equal(flat(final["predictor"].values()), flat(straight["predictor"].values()))
    assert not torch.equal(flat(final["predictor"].values()), flat(halfway["predictor"].values()))
    assert torch.equal(saved_weights(), saved_weights("straight"))
    assert logged("losses/novelty") == sorted(logged("losses/novelty"), reverse=True)
    assert set(logged("charts/episodic_return")) == {5}  # scores stay the env's own
    ppo.train(small_args(ppo, "FiveSteps", init_from="run", run_dir="plain"))
