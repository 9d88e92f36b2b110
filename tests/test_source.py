"""A run knows its code: it keeps the source, and opens only in code that computes the same policy."""

import json
from pathlib import Path

import pytest
import torch

import dppo
import ppo
import ppo_continuous
import ppo_general
import reinforce
import trpo
from helpers import (
    checkpoint,
    contents,
    each,
    edited,
    flat,
    read_json,
    run_with,
    saved_weights,
    small_args,
    train,
)

TANH = ("return self.actor(obs) + noise", "return self.actor(obs).tanh() + noise")
OTHER_POLICIES = {
    "mean": TANH,
    "activation": ('{"tanh": nn.Tanh,', '{"tanh": nn.Softsign,'),
    "spread": ("z = (actions - self.actor(obs)) / self.log_std.exp()", "z = actions - self.actor(obs)"),
    "normalizer": ("flat_obs.clip(-10.0, 10.0)", "flat_obs.clip(-1, 1)"),
    "action map": ("self.centre + self.radius * actions", "self.centre + 0.5 * self.radius * actions"),
    "noise": ("* self.log_std.exp().cpu()", "* self.log_std.exp().cpu() * 0.9"),
    "network": ("make_mlp(obs_size, 1, 1.0, args)", "nn.Linear(obs_size, 1)"),
}
USES = [
    lambda script: script.load_policy("run"),
    lambda script: script.evaluate("run", eval_episodes=1),
    lambda script: run_with(script, "--init-from", "run", "--run-dir", "new"),
    lambda script: run_with(script, "--resume", "run", "--total-timesteps", 256),
]


@pytest.mark.parametrize("edit", OTHER_POLICIES.values(), ids=OTHER_POLICIES)
def test_code_that_computes_another_policy_is_refused_and_told_which_copy_to_use(edit):
    copy = edited(ppo_continuous, edit)
    train(copy, learning_rate=0.01)
    before = contents()
    for use in USES:
        with pytest.raises(ppo_continuous.RunError, match="use run/source/copied.py"):
            use(ppo_continuous)
    assert contents() == before and not Path("new").exists()
    for use in USES:
        use(copy)


@each(ppo, trpo, reinforce, dppo, ppo_general)
def test_every_script_notices_another_activation(script):
    train(edited(script, ('"tanh": nn.Tanh,', '"tanh": nn.Softsign,')))
    with pytest.raises(script.RunError, match="use run/source/copied.py"):
        script.load_policy("run")


def test_a_renamed_copy_with_new_comments_opens_the_run_without_a_word(capsys):
    train(ppo_continuous)
    copy = edited(ppo_continuous, ("# ---- Model", "# Mine.\n\n# ---- Model"))
    for use in USES:
        use(copy)
    assert capsys.readouterr().err == "" and read_json("run/eval.json")["global_step"] == 128


def test_a_resume_with_another_loss_says_so_and_keeps_both_sources(capsys):
    train(ppo)
    copy = edited(ppo, ("args.vf_coef * value_loss", "2 * args.vf_coef * value_loss"))
    run_with(copy, "--resume", "run", "--total-timesteps", 256)
    assert "differs from run/source/ppo.py" in capsys.readouterr().err
    run_with(copy, "--resume", "run", "--total-timesteps", 384)
    sources = {name: text for name, text in contents().items() if name.startswith("source/")}
    assert sources == {
        "source/ppo.py": Path(ppo.__file__).read_bytes(),
        "source/from-step-128/copied.py": Path("copied.py").read_bytes(),
    }
    assert (
        read_json("run/config.json")["source"] == checkpoint()["source"] == "source/from-step-128/copied.py"
    )
    assert capsys.readouterr().err == ""


def test_the_source_is_the_one_that_ran_and_is_never_executed():
    copy = edited(ppo)
    Path("copied.py").write_text("raise SystemExit('edited since')")
    copy.train(small_args(copy, run_dir="run", eval_every=64, eval_episodes=1))
    for kept in (Path("run/source/copied.py"), Path("run/best/source/copied.py")):
        assert kept.read_bytes() == Path(ppo.__file__).read_bytes()
        kept.write_text("open('executed', 'w')\n" + kept.read_text())
    for use in USES:
        use(ppo)
    assert not Path("executed").exists()


def test_a_score_without_the_copys_wrapper_does_not_pass_for_the_runs_own(capsys):
    wrapper = ("# Add your wrappers here: env = MyWrapper(env)", "env = gym.wrappers.TimeLimit(env, 3)")
    train(edited(ppo, wrapper), eval_episodes=1)
    ppo.evaluate("run")
    assert (
        read_json("run/eval.json")["returns"] == [3] and read_json("run/eval-other.json")["mean_return"] > 3
    )
    assert "make_env differs" in capsys.readouterr().err


def with_reward_scale(scale):
    wrapper = "env = gym.wrappers.TransformReward(env, lambda reward: SCALE * reward)"
    constant = ("def make_env(", f"SCALE = {scale}\n\n\ndef make_env(")
    return edited(ppo, ("# Add your wrappers here: env = MyWrapper(env)", wrapper), constant)


def test_an_edit_to_what_make_env_uses_counts_too(capsys):
    train(with_reward_scale(1), "FiveSteps", eval_episodes=1, eval_every=64)
    copy = with_reward_scale(10)
    copy.evaluate("run")
    assert [read_json(f"run/{name}.json")["mean_return"] for name in ("eval", "eval-other")] == [5, 50]
    run_with(copy, "--init-from", "run", "--run-dir", "new")
    assert capsys.readouterr().err.count("make_env differs") == 2
    run_with(copy, "--resume", "run", "--total-timesteps", 256)
    assert checkpoint("run/best")["global_step"] == 64  # the later policies are no better, on either scale


def test_a_rewritten_sampler_that_draws_the_same_opens_the_run():
    train(ppo_continuous)
    copy = edited(ppo_continuous, ("* self.log_std.exp().cpu()", "* self.log_std.cpu().exp()"))
    assert torch.equal(flat(copy.load_policy("run").agent.state_dict().values()), saved_weights())


def test_every_evaluation_is_kept():
    train(ppo, eval_episodes=7)
    ppo.evaluate("run", eval_episodes=1)
    ppo.evaluate("run", eval_episodes=2, deterministic=True)
    for limit in (3, 4):
        ppo.evaluate("run", eval_episodes=limit, env_kwargs={"max_episode_steps": limit})
    run_with(ppo, "--resume", "run", "--total-timesteps", 256, "--eval-episodes", 5)
    earlier = [json.loads(line) for line in Path("run/earlier-evals.jsonl").read_text().splitlines()]
    latest = [read_json("run/eval.json"), read_json("run/eval-other.json")]
    assert [len(result["returns"]) for result in earlier + latest] == [7, 1, 3, 2, 5, 4]


def test_a_copy_that_samples_by_itself_opens_its_own_run():
    copy = edited(ppo_continuous, (TANH[0], "return torch.normal(self.actor(obs), self.log_std.exp())"))
    train(copy)
    assert torch.equal(flat(copy.load_policy("run").agent.state_dict().values()), saved_weights())
