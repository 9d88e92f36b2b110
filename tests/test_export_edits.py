"""The run of an edited script is exported as that script computes it, or refused with the reason."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import ppo_continuous
from helpers import contents, edited, train
from onefile_rl.export import command as export
from test_export import assert_same_actions, own_signals, run_onnx, run_pt2  # noqa: F401

MEAN = "return self.actor(obs) + noise"
CLIP = "flat_obs = flat_obs.clip(-10.0, 10.0)"
NOISE = "torch.randn(*shape, len(self.log_std))"
PICK = "        return self.choose(rows, "
WITH_COPY = ["run", "--script", "copied.py", "--format", "pt2"]
FAR_AND_NEAR = np.float32([[5.5, 4], [-20, 9], [35, 5], [1e3, -1e3]])  # training saw about 5 +/- 2


def train_copy(*edits):
    script = edited(ppo_continuous, *edits)
    train(script, "Noise", ortho_init=False)
    return script.load_policy("run")


@pytest.mark.parametrize(
    "edit, differs",
    [
        ((MEAN, "return self.actor(obs).tanh() + noise"), "Agent"),
        ((CLIP, "flat_obs = flat_obs.clip(-5, 5)"), "Policy"),  # no sample of the checkpoint's shows this one
        (
            ("def make_env(", "Agent.act = lambda self, obs, noise: noise - self.actor(obs)\ndef make_env("),
            "Agent",
        ),
    ],
)
def test_an_edited_policy_needs_its_copy_and_the_kept_one_runs_only_when_named(edit, differs):
    policy = train_copy(edit, ("# ---- Settings", "open('executed', 'w').close()\n#"))
    shutil.move("run", "a run")
    Path("executed").unlink()
    with pytest.raises(SystemExit, match=f"another {differs} than ppo_continuous.py's") as refusal:
        export.main(["a run"])
    advice = shlex.split(str(refusal.value).split("use ")[-1])
    assert advice == ["--script", "a run/source/copied.py"] and not Path("executed").exists()
    before = contents("a run")
    export.main(["a run", *advice, "--format", "pt2", "--output", "run/policy.pt2"])
    assert_same_actions(run_pt2(FAR_AND_NEAR), policy, FAR_AND_NEAR)
    assert contents("a run") == before


def test_a_copy_with_the_same_policy_needs_no_flag_and_its_wrappers_get_a_note(capsys):
    wrapper = (
        "# Add your wrappers here: env = MyWrapper(env)",
        "env = gym.wrappers.DelayObservation(env, 1)",
    )
    policy = train_copy(
        (MEAN, f"{MEAN}  # mine"), ("0.5 * value_errors.mean()", "value_errors.mean()"), wrapper
    )
    export.main(["run", "--format", "pt2"])
    assert_same_actions(run_pt2(FAR_AND_NEAR), policy, FAR_AND_NEAR)
    assert "make_env is not in the file" in capsys.readouterr().err


def test_an_edited_normalizer_action_mapping_and_noise_are_what_is_exported():
    symlog = "flat_obs = np.sign(flat_obs) * np.log1p(np.abs(flat_obs)); flat_obs[..., 0] *= 2"
    policy = train_copy(
        (CLIP, symlog),
        (
            "scaled.clip(space.low, space.high)",
            "np.where(scaled > 0, np.tanh(scaled), scaled / (1 - scaled))",
        ),
        (NOISE, "torch.empty(*shape, 1).uniform_(-1, 1)"),
    )
    export.main(["run", "--script", "copied.py"])
    assert_same_actions(run_onnx({"obs": FAR_AND_NEAR})[0], policy, FAR_AND_NEAR)
    sampled = run_onnx({"obs": FAR_AND_NEAR, "noise": np.full((4, 1), 0.6744898, np.float32)})[
        0
    ]  # a quartile
    expected = policy.choose(FAR_AND_NEAR, 0.5 * policy.agent.log_std.exp())[0]
    assert sampled == pytest.approx(expected, abs=1e-5)


def test_an_edit_that_the_graph_leaves_out_is_refused_and_the_old_file_stays():
    train_copy((PICK, "        rows = rows.clip(-15, 25)\n" + PICK))  # far from all of training
    Path("run/policy.pt2").write_text("an earlier export")
    before = contents()
    with pytest.raises(SystemExit, match="^error: the export's actions differ from the policy's"):
        export.main(WITH_COPY)
    assert contents() == before


@pytest.mark.parametrize(
    "old, new, kind",
    [
        (MEAN, "return self.actor(obs) + noise if obs.sum() < 1e9 else noise", "pt2"),
        (MEAN, "return self.actor(obs).view(len(obs), -1) + noise", "pt2"),
        (MEAN, "return self.actor(obs) + torch.distributions.Beta(1, 2).sample()", "pt2"),
        (CLIP, "flat_obs = np.sort(flat_obs)", "pt2"),
        (MEAN, "return (2 + self.actor(obs)).lgamma() + noise", "onnx"),  # which has no such operation
        (CLIP, "flat_obs = np.arcsinh(flat_obs)", "onnx"),  # onnxruntime has it for float32 alone
    ],
)
def test_a_failure_to_trace_names_the_users_line(old, new, kind):
    train(edited(ppo_continuous, (old, new)), "Noise")
    source = Path("copied.py").read_text()
    place = f"copied.py, line {source[: source.index(new)].count(chr(10)) + 1}: {new}"
    with pytest.raises(SystemExit, match=f"^error: torch cannot export[^\n]*{re.escape(place)}[^\n]*$"):
        export.main([*WITH_COPY[:-1], kind])


@pytest.mark.parametrize(
    "old, new, cause",
    [
        (NOISE, "torch.distributions.StudentT(3).sample((*shape, 1))", "StudentT"),
        (
            "self.agent.draw_noise(len(rows))",
            "self.agent.draw_noise(len(rows)) / 2",
            "sampled actions differ",
        ),
    ],
)
def test_sampling_that_the_graph_cannot_follow_leaves_a_deterministic_file_and_a_note(
    old, new, cause, capsys
):
    policy = train_copy((old, new))
    export.main(WITH_COPY)
    assert_same_actions(run_pt2(FAR_AND_NEAR), policy, FAR_AND_NEAR)
    assert re.search(f"cannot sample.*{cause}", capsys.readouterr().err)
    assert not hasattr(torch.export.load("run/policy.pt2").module(), "noise")
