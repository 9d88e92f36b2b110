"""A study finds the better setting, prunes, continues, and can be shared."""

import json
import shutil
import signal
import tomllib
from pathlib import Path

import optuna
import pytest
from optuna.trial import TrialState

import ppo
from helpers import ALL, ROOT, TESTS, Command, checkpoint, each, wait_for
from onefile_rl import scripts
from onefile_rl.tune import command as tune
from onefile_rl.tune import configs, search_space, study

SMALL = ["--total-timesteps", 320, "--num-envs", 1, "--num-steps", 32, "--eval-episodes", 2]


@pytest.fixture(autouse=True)
def own_signals(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)


def words(*own, env="envs:Bandit-v0", script="ppo", then=()):
    return [str(word) for word in ("--script", script, "--env", env, *own, "--", *SMALL, *then)]


def trials(storage="runs/tune/study.log"):
    return study.open_study(storage, "onefile-rl", 1).trials


def test_a_study_prunes_writes_its_best_confirms_it_and_continues(capsys):
    shutil.copy(ppo.__file__, "my ppo.py")
    own = ["--space", "env-kwargs=prize 1,prize 7", "learning-rate=0.01..0.02:log", "--prune-after", 1]
    own += ["--seeds", 5, "--jobs", 1]
    command = {"script": "my ppo.py", "then": ["--deterministic", "--hidden-sizes", 8]}
    tune.main(words(*own, "--trials", 4, **command))
    found = trials()
    pruned = [trial for trial in found if trial.state == TrialState.PRUNED]
    assert len(found) == 4 and {trial.params["env-kwargs"] for trial in pruned} == {"prize 1"}
    assert checkpoint(pruned[0].user_attrs["folder"])["global_step"] < 320

    best = tomllib.loads(Path("runs/tune/best.toml").read_text())
    assert best.pop("learning_rate") in [t.params["learning-rate"] for t in found if t.value == 7]
    assert best == {
        **{"env_kwargs": {"prize": 7}, "env_id": "envs:Bandit-v0", "hidden_sizes": [8]},
        **{"total_timesteps": 320, "num_envs": 1, "num_steps": 32},
    }
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "| envs:" in line]
    assert [(row[1].split()[0], row[3]) for row in rows] == [("tuned", "7"), ("untuned", "1")]
    seeds = [json.loads(path.read_text())["seed"] for path in Path("runs/tune").glob("*/*/config.json")]
    assert sorted(seeds) == [5, 5, 10_000, 10_001, 10_002, 10_003]

    logs = {path: path.read_text() for path in Path("runs/tune").glob("*/*.log")}
    tune.main(words(*own, "--trials", 5, **command))
    assert len(trials()) == 5 and all(path.read_text() == text for path, text in logs.items())
    with pytest.raises(SystemExit, match=r"began with hidden_sizes \[8\], and this command has \[64, 64\]"):
        tune.main(words(*own, script="my ppo.py", then=["--deterministic"]))


def test_a_stopped_trial_resumes_and_a_second_process_shares_the_database():
    own = ["--storage", "sqlite:///shared.db", "--space", "gamma=0.5..0.9", "--seeds", "--jobs", 1]
    then = ["--total-timesteps", 3200, "--update-epochs", 1, "--num-minibatches", 1]
    first = Command(
        ROOT / "onefile_rl/__main__.py",
        "tune",
        *words(*own, "--trials", 1, then=then),
        setup=(f"import sys; sys.path.append({str(TESTS)!r})"),
    )
    wait_for(lambda: any("steps/s" in log.read_text() for log in Path().glob("runs/tune/trials/*.log")))
    first.send(signal.SIGINT)
    assert first.wait().status == 1 and first.stderr == "stopped; the same command continues the study\n"
    stopped, _ = trials("sqlite:///shared.db")
    step = checkpoint(stopped.user_attrs["folder"])["global_step"]
    assert 0 < step < 3200

    tune.main(words(*own, "--trials", 1, then=then))
    _, resumed = trials("sqlite:///shared.db")
    assert resumed.params == stopped.params and resumed.state == TrialState.COMPLETE
    assert f"from step {step}," in Path(stopped.user_attrs["folder"] + ".log").read_text()

    shutil.rmtree("runs")  # as on another machine
    tune.main(words(*own, "--trials", 1, "--output", "other", then=then))
    assert tomllib.loads(Path("other/best.toml").read_text())["gamma"] == stopped.params["gamma"]
    assert not Path("other/trials").exists()


def test_failed_trials_are_named_and_use_up_nothing(capsys):
    own = ["--space", "env-kwargs=fault kill,fault none", "--trials", 2, "--seeds", "--jobs", 1]
    with pytest.raises(SystemExit, match="^error: 5 trials failed, the last in .*log: cannot make Absent-v0"):
        tune.main(words(*own, env="Absent-v0"))
    tune.main(words(*own, env="envs:Faulty-v0"))
    assert ".log: stopped by signal 9" in capsys.readouterr().err
    complete = [trial.params for trial in trials() if trial.state == TrialState.COMPLETE]
    assert complete == [{"env-kwargs": "fault none"}] * 2


def test_a_file_that_is_no_study_is_left_alone():
    Path("notes.txt").write_text("mine\n")
    with pytest.raises(SystemExit, match="^error: cannot open the study in notes.txt: it is not Optuna's"):
        tune.main(words("--storage", "notes.txt"))
    assert Path("notes.txt").read_text() == "mine\n"


@each(*ALL)
def test_a_default_space_varies_settings_that_its_script_accepts(script):
    space = search_space.read_space((), script, ["--learning-rate", "1"])
    assert len(space) == len(scripts.KNOWN[script.SCRIPT]) - 1 and "learning-rate" not in space
    searching = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for _ in range(5):
        script.prepare(script.parse_args(search_space.suggest(searching.ask(), space)))


def test_a_range_is_whole_only_where_its_setting_is():
    space = search_space.read_space(["update_epochs=2..9", "vf-coef=0..1", "norm-adv=true,false"], ppo, [])
    trial = optuna.create_study().ask()
    args = ppo.parse_args(search_space.suggest(trial, space))
    assert args.update_epochs in range(2, 10) and 0 < args.vf_coef < 1
    assert args.norm_adv == (trial.params["norm-adv"] == "true")


def test_a_written_config_keeps_text_and_says_what_it_cannot_hold(capsys):
    settings = {"env_kwargs": {"a b": ['"\\é', {"c": 1}]}, "exp_name": "#x\n", "target_kl": None}
    configs.write_config(Path("a.toml"), settings, "A title")
    assert scripts.read_settings(ppo, ["--config", "a.toml"]).items() >= settings.items()
    configs.write_config(Path("a.toml"), {"env_kwargs": {"map_name": None}}, "A title")
    assert "give --env-kwargs beside" in capsys.readouterr().err
    assert tomllib.loads(Path("a.toml").read_text()) == {}


@pytest.mark.parametrize(
    "own, then, cause",
    [
        (["--space", "gama=1,2"], [], "--space gama: the script has no such setting"),
        (["--space", "gamma=0.5..2"], [], "--gamma must be between 0 and 1"),
        (["--space", "gamma=0..1:log"], [], "with :log from above 0"),
        (["--space", "update-epochs=1.5..3"], [], "update-epochs.*1.5"),
        (["--space", "num-steps=8,16"], [], "num-steps is set twice"),
        (["--seeds", 10_001], [], "trials use the others"),
        (["--storage", "nonsense://a"], [], "cannot open the study in --storage"),
        ([], ["--gama", 1], "--gama"),
        ([], ["--seed", 1], "tune sets seed itself"),
        ([], ["--config", "absent.toml"], "absent.toml"),
        ([], ["--eval-episodes", 0], "nothing to score"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(own, then, cause):
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{cause}[^\n]*$"):
        tune.main(words(*own, then=then))
    assert not Path("runs").exists()
