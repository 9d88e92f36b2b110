"""The scripts in minimal/ learn exactly what the full ones learn, and refuse what they cannot match."""

import ast
import dataclasses
import re
import runpy
import sys
from importlib import import_module
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import envs  # noqa: F401 (registers Noise-v0)
import ppo
import ppo_atari
import ppo_continuous
import ppo_general
import reinforce
import trpo
from helpers import checkpoint, contents, curves, each, episodes, flat, spy

SCRIPTS = (reinforce, ppo, ppo_continuous, ppo_atari, trpo, ppo_general)
DISCRETE, CONTINUOUS = (reinforce, ppo, ppo_general), (ppo_continuous, trpo)
LIMIT = 7


class Awkward(gym.Env):
    """Legal but unkind: it reuses one float64 array, pays in float32, and has rare huge values.

    Its episodes terminate, time out, or do both at once. Every bit of an action affects what follows.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2, 2), np.float64)

    def __init__(self, action_space, observation_space=None, reward=None):
        self.action_space, self.reward = action_space, reward
        self.observation_space = observation_space or self.observation_space
        self.state, self.total_steps = np.zeros((2, 2)), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = self.np_random.normal(size=(2, 2))
        self.steps_left = self.np_random.integers(LIMIT - 2, LIMIT + 3)
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action) and action.dtype == self.action_space.dtype
        self.total_steps += 1
        self.steps_left -= 1
        size = 1000 if self.total_steps == 110 else 1  # large and late enough to be clipped
        self.state[:] = size * np.sin(self.state + np.sum(action))
        return self.state, np.float32(self.reward or self.state[0, 0]), self.steps_left == 0, False, {}


def register(name, *spaces, **kwargs):
    gym.register(f"Minimal{name}-v0", lambda: Awkward(*spaces, **kwargs), max_episode_steps=LIMIT)


register("Discrete", spaces.Discrete(3))
register("Box", spaces.Box(np.float32([[100, -0.3]]), np.float32([[200, 0.1]])))
register("Box64", spaces.Box(-0.3, 0.7, (3,), np.float64))
register("NanDiscrete", spaces.Discrete(3), reward=np.nan)
register("NanBox", spaces.Box(-1, 1), reward=np.nan)
register("Offset", spaces.Discrete(3, start=-1))
register("Int32", spaces.Discrete(3, dtype=np.int32))
register("Multi", spaces.MultiDiscrete([2, 3]))
register("TextDiscrete", spaces.Discrete(3), spaces.Text(4))
register("TextBox", spaces.Box(-1, 1), spaces.Text(4))
register("Integers", spaces.Box(0, 4, (1,), np.int64))
register("HalfOpen", spaces.Box(0, np.inf))
register("Vast", spaces.Box(-1e38, 1e38))
for name, original in [("Cart", "CartPole-v1"), ("Lake", "FrozenLake-v1"), ("Cheetah", "HalfCheetah-v5")]:
    gym.register(f"Minimal{name}-v0", gym.spec(original).entry_point, max_episode_steps=2 * LIMIT)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:gymnasium")  # its checker frowns on Awkward

# No value here is any script's default.
UNUSUAL = {"seed": 5, "gamma": 0.9, "gae_lambda": 0.8, "learning_rate": 4e-3, "anneal_lr": False}
UNUSUAL |= {"clip_coef": 0.03, "ent_coef": 0.05, "vf_coef": 0.7, "max_grad_norm": 0.3}
UNUSUAL |= {"max_kl": 0.2, "cg_iters": 6, "cg_damping": 0.01, "lstm_size": 24}


def minimal(script):
    return import_module("minimal.ppo_lstm" if script is ppo_general else f"minimal.{script.__name__}")


def source(script):
    return Path(minimal(script).__file__).read_text()


def small(script, **overrides):
    """Three quick updates, with uneven minibatches and a budget that is not a whole number of batches."""
    settings = {"num_envs": 3, "num_steps": 37, "num_minibatches": 2, "update_epochs": 2}
    settings |= {"total_timesteps": 350, "run_dir": "run", "device": "cpu"}
    if script is reinforce:
        settings["num_steps"] = 120
    if script is ppo_atari:
        settings |= {"num_envs": 2, "num_steps": 21, "total_timesteps": 90, "update_epochs": 1}
    kept = {field.name for field in dataclasses.fields(minimal(script).Args)}
    return {name: value for name, value in (settings | overrides).items() if name in kept}


def train(script, **overrides):
    return minimal(script).train(minimal(script).Args(**small(script, **overrides)))


def refusal(script, **overrides):
    with pytest.raises(SystemExit) as stop:
        train(script, **overrides)
    (line,) = stop.value.code.splitlines()
    assert line.startswith("error: ")
    return line


def compare(script, monkeypatch, **overrides):
    """Train both scripts, and demand the same result. Returns what the minimal one's envs gave it."""
    settings = small(script, **overrides) | {"run_dir": "full", "eval_episodes": 0, "num_threads": 1}
    script.train(script.Args(**settings, **({"lstm": True} if script is ppo_general else {})))
    steps, first_weights, update = spy(monkeypatch, minimal(script).Envs, "step"), [], minimal(script).update

    def watched_update(agent, *rest):
        first_weights.append({name: tensor.clone() for name, tensor in agent.state_dict().items()})
        return update(agent, *rest)

    monkeypatch.setattr(minimal(script), "update", watched_update)
    weights = train(script, **overrides).state_dict()

    expected = {name.removeprefix("distribution."): w for name, w in checkpoint("full")["agent"].items()}
    torch.testing.assert_close(dict(weights), expected, rtol=0, atol=0)
    assert not any(torch.equal(weights[name], first) for name, first in first_weights[0].items())
    (played, _), _ = steps[0]
    assert played.finished == episodes("full") != []

    ours, theirs = curves("run"), curves("full")
    assert set(ours) == set(theirs)
    for tag in set(ours) - {"charts/SPS"}:  # averages are summed in another order
        np.testing.assert_allclose(ours[tag], theirs[tag], rtol=1e-4, atol=1e-5, err_msg=tag)
    return [result for _, result in steps]


def endings(results):
    """The (terminated, truncated) pairs that occurred."""
    terminated, truncated = (flat(result[i] for result in results).bool().tolist() for i in (2, 3))
    return set(zip(terminated, truncated, strict=True))


@pytest.mark.parametrize("flags", [{}, UNUSUAL], ids=["usual", "unusual"])
@pytest.mark.parametrize(
    ("script", "env"),
    [(script, env) for script in DISCRETE for env in ("Cart", "Lake", "Discrete")]
    + [(script, env) for script in CONTINUOUS for env in ("Cheetah", "Box", "Box64")],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_same_weights_episodes_and_charts(script, env, flags, monkeypatch):
    env_id = f"Minimal{env}-v0"
    results = compare(script, monkeypatch, env_id=env_id, **flags)
    assert gym.spec(env_id).max_episode_steps in [length for *_, length in episodes("full")]
    if script is not reinforce:
        assert (False, True) in endings(results)
        if env in ("Discrete", "Box", "Box64"):
            assert len(endings(results)) == 4


@pytest.mark.parametrize(
    ("env_id", "flags"),
    [("BreakoutNoFrameskip-v4", {}), ("ALE/Freeway-v5", UNUSUAL | {"update_epochs": 2})],
    ids=["lives_and_fire", "sticky_with_no_fire"],
)
def test_same_on_atari(env_id, flags, monkeypatch):
    results = compare(ppo_atari, monkeypatch, env_id=env_id, max_episode_frames=150, **flags)
    assert (False, True) in endings(results)
    assert ((True, False) in endings(results)) == ("Breakout" in env_id)


def test_same_where_atari_rewards_exceed_one(monkeypatch):
    sizes = {"max_episode_frames": 330, "num_envs": 1, "num_steps": 90}
    results = compare(ppo_atari, monkeypatch, env_id="ALE/Qbert-v5", **sizes)
    assert flat(result[1] for result in results).max() == 1 < episodes("full")[0][1]


@each(reinforce, ppo, ppo_continuous, trpo, ppo_general)
def test_same_at_the_default_sizes(script, monkeypatch):
    usual = dataclasses.asdict(minimal(script).Args())
    env_id = "Pendulum-v1" if script in CONTINUOUS else usual["env_id"]
    compare(script, monkeypatch, **usual | {"env_id": env_id, "total_timesteps": 2048, "run_dir": "run"})


def test_reinforce_cuts_an_endless_episode_where_the_full_script_does(monkeypatch):
    monkeypatch.setitem(
        gym.registry, "Endless-v0", dataclasses.replace(gym.spec("Noise-v0"), max_episode_steps=None)
    )
    compare(reinforce, monkeypatch, env_id="Endless-v0")
    assert [length for *_, length in episodes("full")] == [10_000]


def test_trpo_rejects_the_same_steps(monkeypatch):
    # Steps this wild are often rejected whole, so reaching that case does not hang on one CPU's rounding.
    compare(trpo, monkeypatch, env_id="MinimalBox-v0", max_kl=30.0, cg_damping=1e-3, total_timesteps=2000)
    backtracks = {count for _, count in curves()["losses/backtracks"]}
    assert 10 in backtracks and backtracks & set(range(1, 10))


@each(*SCRIPTS)
def test_flags_have_the_full_scripts_names_and_defaults(script):
    ours, theirs = dataclasses.asdict(minimal(script).Args()), dataclasses.asdict(script.Args())
    if script is ppo_general:
        theirs = dataclasses.asdict(script.prepare(script.Args(lstm=True)))
    assert ours.items() <= theirs.items()
    assert {"env_id", "total_timesteps", "seed", "run_dir", "num_steps", "learning_rate"} <= set(ours)


@each(*SCRIPTS)
def test_command_line_on_the_default_env(script, monkeypatch, capsys):
    settings = small(script, total_timesteps="1.2e2", run_dir=None)
    words = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items() if value]
    monkeypatch.setattr(sys, "argv", ["script.py", *words])
    runpy.run_path(minimal(script).__file__, run_name="__main__")
    (folder,) = Path("runs").iterdir()
    last_step, _ = curves(folder)["losses/approx_kl"][-1]
    assert capsys.readouterr().out.splitlines()[-1].startswith(f"step {last_step}  return ")


@pytest.mark.parametrize(
    ("script", "env_id"),
    [(script, env_id) for script in SCRIPTS for env_id in ("Nowhere-v0", "nowhere:Env-v0", "MinimalMulti-v0")]
    + [(s, f"Minimal{env}-v0") for s in DISCRETE for env in ("Box", "Offset", "Int32", "TextDiscrete")]
    + [(s, f"Minimal{env}-v0") for s in CONTINUOUS for env in ("Cart", "Integers", "HalfOpen", "Vast")]
    + [(trpo, "MinimalTextBox-v0"), (ppo_continuous, "MinimalTextBox-v0"), (ppo_atari, "Breakout-v4")],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_an_unsuitable_env_is_sent_to_the_full_script(script, env_id):
    assert f"the full {script.__name__}.py" in refusal(script, env_id=env_id)
    assert not Path("run").exists()


@each(*SCRIPTS)
def test_senseless_sizes_are_refused(script):
    assert "--total-timesteps" in refusal(script, total_timesteps=40)
    assert "--num-steps" in refusal(script, num_steps=1)


@each(*DISCRETE, *CONTINUOUS)
def test_nan_stops_the_run(script):
    assert "NaN" in refusal(script, env_id=f"MinimalNan{'Discrete' if script in DISCRETE else 'Box'}-v0")


@each(*SCRIPTS)
def test_an_earlier_run_is_left_alone(script):
    train(ppo)
    before = contents()
    assert "--run-dir" in refusal(script)
    assert contents() == before


@pytest.mark.parametrize(
    ("script", "details"),
    [
        (ppo, {*range(1, 14)}),
        (ppo_atari, {*range(1, 23)} - {13}),
        (ppo_continuous, {*range(1, 14), *range(23, 32)}),
        (ppo_general, {*range(1, 14), *range(33, 38)}),
    ],
    ids=["ppo", "ppo_atari", "ppo_continuous", "ppo_lstm"],
)
def test_every_default_detail_is_marked(script, details):
    assert {int(number) for number in re.findall(r"# Detail (\d+): \w", source(script))} == details


@each(*SCRIPTS)
def test_stands_alone_with_the_full_scripts_sections(script):
    def banners(text):
        return re.findall(r"(?m)^# ---- (\w+)", text)

    full = [
        name for name in banners(Path(script.__file__).read_text()) if name not in ("Workers", "Compiling")
    ]
    assert banners(source(script)) == full
    nodes = list(ast.walk(ast.parse(source(script))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    libraries = {module.split(".")[0] for module in modules} - sys.stdlib_module_names
    assert libraries <= {"torch", "gymnasium", "numpy", "tyro", "ale_py"}
