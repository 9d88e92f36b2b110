"""An exported file gives the policy's own actions for raw observations, or it is not written."""

import shutil
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import dppo
import ppo
import ppo_atari
import ppo_continuous
import ppo_general
import reinforce
import trpo
from envs import TARGETS, Bandit
from general_envs import Gauntlet
from helpers import TESTS, checkpoint, contents, train
from onefile_rl.export import command as export
from onefile_rl.export import graphs

NESTED = spaces.Dict(
    [
        ("z far", spaces.Box(1e6, 1e6 + 1, (2,), np.float64)),
        ("pair", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary([2, 2])])),
        ("dials", spaces.MultiDiscrete([[2, 3]], start=[[5, -1]])),
        ("grid", spaces.Box(0, 255, (2, 3), np.uint8)),
    ]
)


class ShowsKind(Bandit):
    def __init__(self, kind="offset", one_of=False):
        super().__init__()
        self.observation_space = spaces.OneOf([spaces.Discrete(2)] * 2) if one_of else NESTED
        self.observation_space.seed(1)
        self.action_space = TARGETS[kind][0]

    def observe(self):
        return self.observation_space.sample()


gym.register("ShowsKind-v0", ShowsKind)


@pytest.fixture(autouse=True)
def own_signals(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)


def train_lively(script, **settings):
    """With weights large enough that actions vary with the observation, and reach their bounds."""
    train(script, **settings, total_timesteps=64)
    saved = checkpoint()
    saved["agent"]["actor.4.weight"] *= 150
    torch.save(saved, "run/checkpoint.pt")
    return script.load_policy("run")


def run_onnx(inputs, path="run/policy.onnx"):
    return onnxruntime.InferenceSession(path).run(None, inputs)


def nested_batch():
    NESTED.seed(2)
    singles = [NESTED.sample() for _ in range(50)]
    rows = [(obs["z far"], *obs["pair"], obs["dials"], obs["grid"]) for obs in singles]
    names = ["obs.z far", "obs.pair.0", "obs.pair.1", "obs.dials", "obs.grid"]
    return singles, dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def assert_same_actions(actions, policy, observations):
    expected = np.array([policy(obs, deterministic=True) for obs in observations])
    assert len(np.unique(expected, axis=0)) > 1
    np.testing.assert_allclose(actions, expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("script, kind", [(ppo, "multi_discrete_grid"), (trpo, "far_bounds")])
def test_onnx_takes_each_part_of_a_nested_observation(script, kind, capsys):
    policy = train_lively(script, env_id="ShowsKind-v0", env_kwargs={"kind": kind}, norm_obs=True)
    export.main(["run"])
    singles, inputs = nested_batch()
    assert_same_actions(run_onnx(inputs)[0], policy, singles)
    assert "obs.grid: uint8 [batch, 2, 3]" in capsys.readouterr().out
    assert str(TESTS.parent).encode() not in Path("run/policy.onnx").read_bytes()


@pytest.mark.parametrize("kind", TARGETS)
def test_the_graph_maps_onto_every_action_space(kind):
    own = (ppo_continuous, dppo) if isinstance(TARGETS[kind][0], spaces.Box) else (ppo,)
    singles, inputs = nested_batch()
    for script in (*own, reinforce):
        policy = train_lively(script, env_id="ShowsKind-v0", env_kwargs={"kind": kind}, norm_obs=True)
        actions = graphs.graph_of(policy).module(*map(torch.from_numpy, inputs.values()))
        assert_same_actions(actions.detach().numpy(), policy, singles)
        shutil.rmtree("run")


def test_atari_takes_frames_as_bytes(capsys):
    policy = train(ppo_atari, num_steps=2, total_timesteps=4, ortho_init=False)
    frames = graphs.draw_frames()["obs"][:20].flip(1, 2)
    saved = checkpoint()
    saved["args"]["bf16"] = True
    # A new network gives every screen one action, unless its preferences are levelled.
    saved["agent"]["actor.bias"] -= policy.agent.look(frames)[0].detach().mean(0) + np.log(4)
    saved["agent"]["actor.bias"] *= 1000
    saved["agent"]["actor.weight"] *= 1000
    torch.save(saved, "run/checkpoint.pt")
    export.main(["run"])
    assert "checked in float32" in capsys.readouterr().err
    policy.agent.load_state_dict(saved["agent"])
    frames = frames.numpy()
    assert_same_actions(run_onnx({"obs": frames})[0], policy, frames)


def test_a_format_1_run_becomes_a_torch_program():
    shutil.copytree(TESTS / "format1/ppo_continuous", "run")
    export.main(["run", "--format", "pt2"])
    policy = ppo_continuous.load_policy("run")
    observations = torch.randn(5, policy.translator.obs_size)
    actions = torch.export.load("run/policy.pt2").module()(observations)
    assert_same_actions(actions.numpy(), policy, observations.numpy())


def write_copy(old, new):
    source = Path(ppo.__file__).read_text()
    assert source.count(old) == 1
    Path("my ppo.py").write_text(source.replace(old, new))


def test_the_general_policy_exports_with_its_state_and_mask():
    policy = train(ppo_general, env_id="general_envs:Gauntlet", lstm=True, ortho_init=False)
    export.main(["run", "--output", "out/a b.onnx"])
    env, state = Gauntlet(), np.zeros((1, 128), np.float32)
    obs, info = env.reset(seed=0)
    for _ in range(3):
        inputs = {f"obs.{key}": np.asarray(part)[None] for key, part in obs.items()}
        inputs |= {"state": state, "action_mask": info["action_mask"][None]}
        door, push, state = run_onnx(inputs, "out/a b.onnx")
        action = policy(obs, deterministic=True, action_mask=info["action_mask"])
        assert door[0] == action["door"] and push[0] == pytest.approx(action["push"], abs=1e-5)
        obs, *_, info = env.step(action)


def test_the_general_policy_exports_an_image_alone():
    policy = train(ppo_general, "Square", ortho_init=False)
    export.main(["run"])
    images = np.random.default_rng(0).integers(256, size=(4, 24, 32, 3), dtype=np.uint8)
    assert run_onnx({"obs": images})[0].tolist() == policy(images, deterministic=True).tolist()


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("flat_obs.clip(-10, 10)", "-flat_obs", "differ from the policy's by 1, .* nothing was written"),
        ("self.actor(obs) + noise", "self.actor(obs) + int(obs.sum() > 0)", "torch cannot export"),
    ],
)
def test_a_copy_that_the_graph_cannot_follow_leaves_the_old_file(old, new, cause):
    train_lively(ppo, norm_obs=True)
    write_copy(old, new)
    Path("run/policy.pt2").write_text("an earlier export")
    before = contents()
    with pytest.raises(SystemExit, match=f"^error: .*{cause}[^\n]*$"):
        export.main(["run", "--script", "my ppo.py", "--format", "pt2"])
    assert contents() == before


def test_bad_input_gets_one_line():
    train(ppo, env_id="ShowsKind-v0", env_kwargs={"one_of": True})
    swept = shutil.copytree("run", "mine__Env____1__abcdef/best")
    for name, change in {"named": {"script": "../mine"}, "added": {"args": {"beta": 1}}}.items():
        torch.save(checkpoint() | change, Path(shutil.copytree("run", name), "checkpoint.pt"))
    Path(shutil.copytree("run", "cut"), "checkpoint.pt").write_text("cut short")
    for words, cause in [
        (["absent"], "not a run folder"),
        (["cut"], "damaged"),
        (["run"], "cannot export OneOf"),
        (["run", "--output", "run/checkpoint.pt"], "must end in .onnx"),
        (["run", "--script", "trpo"], "written by ppo.py"),
        (["named"], "trained by ../mine.py: give that file with --script"),
        ([swept], "trained by mine.py"),
        (["added"], "has the setting beta"),
    ]:
        with pytest.raises(SystemExit, match=f"^error: .*{cause}"):
            export.main(words)
