"""A sweep runs each combination once, and a rerun does only what is left."""

import os
import shutil
import signal
from pathlib import Path

import pytest

import ppo
import reinforce
from helpers import ROOT, Command, checkpoint, contents, train, wait_for
from onefile_rl.console import CommandError, cause_in
from onefile_rl.report import summaries as report
from onefile_rl.sweep import command as sweep
from onefile_rl.sweep.jobs import Job

ONEFILE_RL = ROOT / "onefile_rl" / "__main__.py"


def plan(*flags, scripts=("ppo",), **others):
    return sweep.plan(sweep.Args(tuple(map(Path, scripts)), ("CartPole-v1",), (1,), flags or ("",), **others))


def folders():
    return sorted(path for path in Path("runs/sweep").iterdir() if path.is_dir())


def test_a_sweep_runs_a_copy_beside_ours_then_skips_evaluates_and_names_failures():
    Path("my ppo.py").write_text(Path(ppo.__file__).read_text().replace("ratio * advantages, ", "ratio, "))
    small = "total-timesteps=512 eval-episodes=1 'hidden-sizes=4 4'"
    words = ["--envs", "CartPole-v1", "--seeds", 7, "--scripts", "ppo"]
    Command(ONEFILE_RL, "sweep", *words, "my ppo.py", "--flags", small).succeeds()
    copy, ours = folders()
    assert checkpoint(ours)["args"]["hidden_sizes"] == [4, 4] and checkpoint(ours)["args"]["seed"] == 7
    labels = [label for _, label in report.group(report.load(Path("runs"), 100))]
    assert labels == ["ppo", "ppo script=my-ppo"]

    finished, weights = contents(copy), (ours / "checkpoint.pt").read_bytes()
    (ours / "eval.json").unlink()
    Command(ONEFILE_RL, "sweep", *words, "my ppo.py", "--flags", small).succeeds()
    assert contents(copy) == finished
    assert (ours / "eval.json").exists() and (ours / "checkpoint.pt").read_bytes() == weights

    again = Command(ONEFILE_RL, "sweep", *words, "--jobs", 1, "--flags", small, "gama=1").wait()
    (misspelt,) = again.stderr.splitlines()
    assert again.status == 1 and "1 of 2 done, 1 failed" in again.stdout
    assert ".log: " in misspelt and "--gama" in misspelt


def test_a_stopped_sweep_resumes_a_fine_tuning_with_a_wrapper_that_needs_its_flag():
    Path("library").mkdir()
    Path("library/elsewhere.py").write_text("def same(env):\n    return env\n")
    train(ppo, run_dir="old run")
    words = ["--scripts", "ppo", "--envs", "CartPole-v1", "--seeds", 1, "--flags", "'init-from=old run'"]
    words += ["--", "--wrappers", "elsewhere:same", "--total-timesteps", 12_800, "--eval-episodes", 0]
    library = {"PYTHONPATH": os.path.abspath("library")}
    first = Command(ONEFILE_RL, "sweep", *words, **library)
    wait_for(lambda: any("steps/s" in log.read_text() for log in Path().glob("runs/sweep/*.log")))
    os.kill(first.process.pid, signal.SIGTERM)
    assert first.wait().status == 1 and "the same command continues" in first.stderr
    (folder,) = folders()
    step = checkpoint(folder)["global_step"]
    assert 0 < step < 12_800

    Command(ONEFILE_RL, "sweep", *words, **library).succeeds()
    assert f"from step {step}," in Path(f"{folder}.log").read_text()
    assert checkpoint(folder)["global_step"] == 12_800
    assert checkpoint(folder)["args"]["init_from"] == "old run"


def next_step(folder="run"):
    return Job(Path(), [], Path(folder)).next_step()


def test_a_run_is_finished_by_its_budget_or_its_goal_and_not_by_having_been_evaluated():
    assert next_step() == "run-dir"
    train(ppo, total_timesteps=150)
    train(reinforce, run_dir="whole episodes")
    train(ppo, run_dir="goal", total_timesteps=640, eval_episodes=1, eval_every=64, stop_at_return=1)
    assert next_step() is next_step("whole episodes") is next_step("goal") is None
    assert checkpoint("goal")["global_step"] == 64

    args = ppo.Args(resume="run", total_timesteps=640, eval_episodes=1, eval_every=64, stop_at_return=501)
    ppo.train(args, callback=lambda *_: True)
    assert Path("run/eval.json").exists() and next_step() == "resume"
    stale = Path("run/eval.json").read_text()
    ppo.train(ppo.Args(resume="run"))
    assert next_step() is None
    Path("run/eval.json").write_text(stale)
    assert next_step() == "eval"


def test_folders_keep_the_names_that_the_released_sweep_gave_them():
    flags = ("", "no-norm-adv gamma=0.9", "'exp-name=a b' 'hidden-sizes=4 4' 'env-kwargs=g 9.8'")
    for script in ("ppo", ppo.__file__):
        assert [job.folder.name for job in plan(*flags, scripts=[script])] == [
            "ppo__CartPole-v1____1__6ac78c",
            "ppo__CartPole-v1__no-norm-adv-gamma=0.9__1__39a85a",
            "ppo__CartPole-v1__-exp-name=a-b---hidden-sizes=4-4---env-kwargs=g-9.8-__1__a02500",
        ]


def test_a_grid_gives_every_combination_with_each_value_whole():
    stack = 'gymnasium.wrappers:FrameStackObservation(stack_size=2, padding_type="zero")'
    grid = ("norm-adv=true,false", "hidden_sizes=8,4 4", f"wrappers={stack}", 'env-kwargs=a {"b": [1, 2]}')
    jobs = plan("gamma=0.5", "gamma=0.9", grid=grid, script_words=("--exp-name", "$x; y"))
    runs = [ppo.parse_args(job.words) for job in jobs]
    assert len({(run.gamma, run.norm_adv, run.hidden_sizes) for run in runs}) == len(jobs) == 8
    assert (runs[-1].gamma, runs[-1].norm_adv, runs[-1].hidden_sizes) == (0.9, False, (4, 4))
    assert (runs[0].wrappers, runs[0].env_kwargs, runs[0].exp_name) == (
        (stack,),
        {"a": {"b": [1, 2]}},
        "$x; y",
    )


def test_a_changed_config_is_another_experiment_and_a_changed_comment_is_not():
    names = []
    for text in ("gamma = 0.9", "gamma = 0.9  # tuned", "gamma = 0.5"):
        Path("best.toml").write_text(text)
        names.append(plan("config=best.toml")[0].folder)
    assert names[0] == names[1] != names[2]


def test_a_name_means_our_script_even_beside_a_file_of_the_users():
    shutil.copy(ppo.__file__, "ppo.py")
    jobs = plan(scripts=["ppo", "ppo-continuous", "dppo"])
    assert [job.script for job in jobs] == [
        ROOT / "ppo.py",
        ROOT / "ppo_continuous.py",
        ROOT / "variants/dppo.py",
    ]


@pytest.mark.parametrize(
    "flags, others, cause",
    [
        ("'open", {}, "No closing quotation"),
        ("config=absent.toml", {}, "cannot read --config absent.toml"),
        ("", {"grid": ("gamma",)}, "not a name with its values"),
        ("", {"grid": ("seed=1,2",)}, "use --seeds"),
        ("no-norm-adv", {"grid": ("norm-adv=true,false",)}, "norm_adv is set twice"),
        ("gamma=0.5", {"script_words": ("--gamma", "1")}, "gamma is set twice"),
    ],
)
def test_a_plan_that_makes_no_sense_is_refused(flags, others, cause):
    with pytest.raises(CommandError, match=cause):
        plan(flags, **others)


def test_bad_input_gets_one_line_and_leaves_nothing():
    Command(ONEFILE_RL, "sweep", "--scripts", "pp0", "--envs", "CartPole-v1").is_refused(
        "no such script: pp0", "reinforce"
    )
    Command(ONEFILE_RL, "swep").is_refused("'swep' is not a command", "sweep")
    assert not Path("runs").exists()


def test_a_crash_is_named_by_its_last_line():
    assert cause_in('Traceback:\n  File "a.py"\nKeyError: 3\n\n') == "KeyError: 3"
    assert cause_in("error: the cause\nThe run is in runs/a\n") == "the cause"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU sets")
def test_the_default_width_is_the_cores_that_it_may_use():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert sweep.Args((), ()).jobs == 1
    finally:
        os.sched_setaffinity(0, cores)
    assert sweep.Args((), ()).jobs == len(cores)
