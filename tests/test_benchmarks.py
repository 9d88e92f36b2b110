"""The tools that make the published figures. Nothing here depends on how fast anything runs."""

import csv
import json
import re
import sys
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import pytest

import effects
import ppo
import speed
import studies
from helpers import ROOT, Command, flags
from onefile_rl.report import tables
from onefile_rl.report.summaries import load
from onefile_rl.sweep import command as sweep


def test_a_study_adds_only_missing_runs_and_the_detach_mistake_hides_its_kl():
    args, saved = studies.Args(("details",), output=Path(), jobs=1), Path("saved.jsonl")
    detached = studies.with_detach_mistake(Path(ppo.__file__), args.output)
    mistake = studies.Experiment("a mistake", detached, "CartPole-v1", "total-timesteps=512", (1,))
    saved.touch()  # as after deleting every line
    for _ in range(2):
        assert studies.complete([mistake], saved, args) == []
    (run,) = load(saved, 100)
    assert run["logs"]["approx_kl"]["max"] == run["logs"]["clipfrac"]["max"] == 0
    assert run["logs"]["true_approx_kl"]["max"] > 0
    assert "| a mistake | 0 (at most 0) | 0 (at most 0) |" in tables.movement_table([run])


def test_every_study_gives_its_scripts_flags_that_they_have():
    for study in studies.STUDIES.values():
        for experiment in study(Path()):
            (job,) = sweep.plan(
                sweep.Args((experiment.script,), (experiment.env,), (1,), (experiment.flags,))
            )
            script = sys.modules[experiment.script.stem.removesuffix("_detached")]
            assert script.parse_args(job.words).env_id == experiment.env


def test_the_interval_of_an_effect_rarely_excludes_a_true_zero():
    samples = np.random.default_rng(0).normal(size=(600, 2, 5))
    misses = [np.prod(effects.difference_interval(*pair)) > 0 for pair in samples]
    assert 0.02 < np.mean(misses) < 0.08


def test_effects_are_changes_in_the_whole_curve_against_the_baseline():
    runs = [
        {"seed": seed, "settings": {"env_id": "Env", "exp_name": name}, "curve": [[1, start + seed], [2, 50]]}
        for name, start in {"base": 10, "10 same": 10, "9 slower": -30}.items()
        for seed in (0, 2, 4)
    ]
    Path("saved.jsonl").write_text("".join(json.dumps(run) + "\n" for run in runs))
    rows = Command(effects, "saved.jsonl", "--baseline", "base", "--plot", "e.png").succeeds().stdout
    assert rows.splitlines()[2:] == [
        "| Env | base |  |  |  | 30; 31; 32 |",
        "| Env | 9 slower | -20 | -21.7 to -18.3 | yes | 10; 11; 12 |",
        "| Env | 10 same | 0 | -1.67 to 1.67 | no | 30; 31; 32 |",
    ]
    assert imageio.imread("e.png").std() > 0
    Command(effects, "saved.jsonl", "--baseline", "other").is_refused("no runs labelled 'other'", "'base'")


def test_a_speed_ratio_is_the_median_over_paired_rounds():
    rounds = {
        name: [{"sps": sps, "startup": 3, "memory": 300} for sps in speeds]
        for name, speeds in {"ours": [200, 900, 400], "peer": [100, 300, 50]}.items()
    }
    result = {"env_id": "Env", "peers": ["peer"], "env_alone": [1600], "rounds": rounds}
    assert "| ours | 400 | 3 s | 300 MB | peer 3.00 (2.00–8.00) |" in speed.format_race(result)


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark is for Linux")
def test_the_speed_benchmark_measures_a_real_run():
    command = [sys.executable, ppo.__file__, *flags(ppo, total_timesteps=256)]
    measured = speed.measure(command, cores=1)
    assert set(measured) == {"sps", "startup", "memory"} and min(measured.values()) > 0


def figures(text):
    """The numbers in each row of a text's tables, but for its first column. The words are free to change."""
    rows = [line.split("|", 2)[2] for line in text.splitlines() if line.startswith("| ")]
    numbers = [re.findall(r"(?<![\w.-])-?\d[\d,]*(?:\.\d+)?(?:e[+-]\d+)?", row) for row in rows]
    return [tuple(float(number.replace(",", "")) for number in row) for row in numbers]


def assert_published(table, page):
    computed = figures(table)[2:]
    assert computed and all(computed)
    assert set(computed) <= set(figures((ROOT / f"docs/{page}.md").read_text()))


def test_figures_ignore_wording_but_not_a_changed_number():
    row = "| Hopper-v5 | ppo | 1,000 | -2.5 to 3e-05 |"
    assert figures(row) == figures("| Hopper | PPO, on v5 | 1000 | from -2.5 up to 3e-05 |")
    assert figures(row) == [(1000, -2.5, 3e-5)] != figures(row.replace("-2.5", "2.5"))


def test_the_published_tables_come_from_the_saved_results():
    results = ROOT / "benchmarks" / "results"
    assert_published(tables.table(load(results / "scores.jsonl", last=100)), "scores")
    races = json.loads((results / "speed.json").read_text())["races"]
    assert_published(speed.format_race(*races.values()), "speed")
    for name in ("cartpole", "halfcheetah", "trpo-one-env"):
        assert speed.compile_cost(races[name]) in (ROOT / "docs/speed.md").read_text()


def saved_study(name):
    return load(ROOT / f"benchmarks/results/{name}.jsonl", last=100)


def test_dppos_published_returns_come_from_the_saved_results():
    clipping, penalty = (row[-1] for row in figures(tables.table(saved_study("dppo")))[2:])
    page = " ".join((ROOT / "docs/parallel.md").read_text().split())
    assert f"{clipping:,.0f} with clipping and {penalty:,.0f} with the penalty" in page


def test_the_published_studies_come_from_the_saved_results():
    objectives, details = map(saved_study, ("objectives", "details"))
    mistake = [run for run in details if run["settings"]["exp_name"] in ("defaults", "the detach mistake")]
    for page, table in [
        ("scores", tables.table(saved_study("presets"), test_return=True)),
        ("general", tables.table(saved_study("general"), test_return=True)),
        ("effects", tables.table(objectives)),
        ("effects", tables.movement_table(objectives)),
        ("effects", effects.table(effects.measure(details, "defaults"), "defaults")),
        ("effects", tables.table(mistake)),
        ("effects", tables.movement_table(mistake)),
    ]:
        assert_published(table, page)


def preset_returns(script, preset, task):
    wanted = f"{script}, {preset}", f"{task}-v5"
    runs = saved_study("presets")
    return [
        run["test_return"]
        for run in runs
        if (run["settings"]["exp_name"], run["settings"]["env_id"]) == wanted
    ]


@pytest.mark.parametrize("page", ["README.md", "docs/scores.md"])
@pytest.mark.parametrize("script", ["ppo_continuous", "trpo"])
def test_our_rows_beside_the_peers_are_the_presets_means(script, page):
    tasks = [
        preset_returns(script, task.lower(), task) or preset_returns(script, "mujoco", task)
        for task in ("HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid", "Swimmer")
    ]
    means = tuple(round(np.mean(returns)) for returns in tasks)
    assert means in figures((ROOT / page).read_text())


def test_the_atari_scores_come_from_the_saved_runs():
    table = tables.table(load(ROOT / "benchmarks/results/atari", last=100))
    page = (ROOT / "docs/atari.md").read_text()
    for game, (steps, mean, _) in zip(("Breakout", "Pong"), figures(table)[2:], strict=True):
        assert f"{mean:g} on {game} at {steps / 1e6:g}M" in page


def test_every_further_seed_of_the_general_presets_is_listed():
    returns = {}
    for run in sorted(saved_study("mujoco"), key=lambda run: run["seed"]):
        group = run["settings"]["exp_name"], run["settings"]["env_id"]
        returns.setdefault(group, []).append(f"{run['test_return']:,.0f}")
    page = (ROOT / "docs/scores.md").read_text()
    assert returns and all("; ".join(seeds) in page for seeds in returns.values())


@pytest.mark.parametrize("algorithm", ["trpo", "ppo"])
def test_the_controls_table_lists_every_saved_seed(algorithm):
    rows = list(csv.DictReader((ROOT / "benchmarks/results/control.csv").read_text().splitlines()))
    rows.sort(key=lambda row: (row["env_id"], int(row["seed"])))
    returns = tuple(round(float(row["test_return"])) for row in rows if row["algorithm"] == algorithm)
    assert returns and returns in figures((ROOT / "docs/scores.md").read_text())


def test_the_gap_to_the_control_on_walker2d_comes_from_the_saved_seeds():
    rows = csv.DictReader((ROOT / "benchmarks/results/control.csv").read_text().splitlines())
    theirs = np.mean(
        [
            float(row["test_return"])
            for row in rows
            if (row["algorithm"], row["env_id"]) == ("trpo", "Walker2d-v5")
        ]
    )
    ours = np.mean(preset_returns("trpo", "mujoco", "Walker2d"))
    claim = f"{ours:,.0f} against the control's {theirs:,.0f}: lower by {theirs - ours:,.0f} "
    assert claim in (ROOT / "docs/scores.md").read_text()
