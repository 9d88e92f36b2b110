"""The report gives the right number for a run's folder, however it was saved, or says why it cannot."""

import dataclasses
import json
import os
import shutil
import signal
from pathlib import Path

import imageio.v3 as imageio
import markdown
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import ppo
from helpers import MLP, ROOT, TESTS, Command, each, episodes, spy, train
from onefile_rl.report import command, summaries, tables

REPORT = ROOT / "onefile_rl" / "__main__.py", "report"
ROWS = [(10, 95.0, 10), (20, -1.5, 10), (30, 2000.25, 10), (40, 7.0, 10), (50, 50.0, 10)]
HEADER = "global_step,return,length"


@pytest.fixture
def run_report(capsys, monkeypatch):
    """The command, in this process. Gives its rows as lists of cells, and what went to standard error."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*words):
        capsys.readouterr()
        command.main([str(word) for word in words])
        out, err = capsys.readouterr()
        return [line[2:-2].split(" | ") for line in out.splitlines()[2:]], err

    return run


def as_csv(rows=ROWS, header=HEADER, form="{},{},{}", end="\n"):
    return end.join([header, *(form.format(*row) for row in rows)]) + end


def write_run(folder="run", text=None, **settings):
    Path(folder).mkdir(parents=True)
    Path(folder, "config.json").write_text(json.dumps({"env_id": "E", "exp_name": "x", "seed": 1} | settings))
    text = text or as_csv()
    Path(folder, "episodes.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(folder)


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def test_a_report_groups_seeds_and_regenerates_from_its_saved_curves():
    for name, settings in {"a": {}, "b": {"seed": 2}, "c": {"gamma": 0.5}}.items():
        train(ppo, run_dir=f"runs/{name}", exp_name="x|$y_$", **settings)
    first = Command(*REPORT, "runs", "--last", 2, "--save", "saved.jsonl").succeeds().stdout
    scores = [np.mean([score for _, score, _ in episodes(f"runs/{name}")[-2:]]) for name in "ab"]
    row = f"| {np.mean(scores):.3g} | {min(scores):g} to {max(scores):g} | {scores[0]:g}; {scores[1]:g} |"
    assert len(first.splitlines()) == 4 and "x\\|$y_$ gamma=0.5" in first and "| 128 " + row in first

    shutil.rmtree("runs")
    assert Command(*REPORT, "saved.jsonl", "--plot", "curves.png").succeeds().stdout == first
    assert imageio.imread("curves.png").std() > 0
    Command(*REPORT, "runs").is_refused("cannot read runs")


RESAVED = {
    "sorted by return": as_csv(sorted(ROWS, key=lambda row: row[1])),
    "newest first": as_csv(ROWS[::-1]),
    "columns reordered": as_csv(header="length,return,global_step", form="{2},{1},{0}"),
    "columns added": as_csv(header=f",{HEADER},note", form='0,{},{},{},"a, b"'),
    "a remark in cp1252": as_csv(header=f"{HEADER},Größe").encode("cp1252"),
    "no final newline": as_csv()[:-1],
    "quoted": as_csv(header='"global_step","return","length"', form='"{}","{}","{}"'),
    "empty rows": as_csv(end="\n\n,,\n"),
    "BOM and CRLF": "\ufeff" + as_csv(end="\r\n"),
    "CR": as_csv(end="\r"),
    "semicolons": as_csv().replace(",", ";"),
    "tabs": as_csv().replace(",", "\t"),
    "spaces": as_csv().replace(",", " , "),
    "capitals": as_csv(header="Global Step,RETURN,Length"),
    "a title": "Return by global_step, run 3\n\n" + as_csv(),
    "steps as floats": as_csv(form="{}.0,{},{}"),
    "a row still being written": as_csv() + "60,12",
}


@pytest.mark.parametrize("form", RESAVED)
def test_a_resaved_log_gives_the_same_curve(form):
    summary = summaries.summarize(write_run(text=RESAVED[form]), last=2)
    assert summary["curve"] == [[10, 95], [20, 46.75], [30, 999.375], [40, 1003.625], [50, 28.5]]


AMBIGUOUS = {
    "line 2: return is '95,0'": as_csv().replace(",", ";").replace(".", ","),
    "line 2 has 4 cells": as_csv().replace(".", ","),
    "line 3 has 2 cells": as_csv().replace("-1.5,", ""),
    "line 3: return is 'nan'": as_csv().replace("-1.5", "nan"),
    "line 2: global_step is '10.000'": as_csv(form="{}.000,{},{}"),
    "line 7: global_step is 'Total'": as_csv() + "Total,2150.75,50\n",
    "one return column, and has 2": as_csv(header="global_step,return,Return"),
    "one return column, and has 0": as_csv(header="global_step,score,length"),
    "with its header": as_csv(header=""),
    "save it as UTF-8": as_csv().encode("utf-16"),
    "unexpected end of data": as_csv().replace("7.0,10", '7.0,"10'),
}


@pytest.mark.parametrize("cause", AMBIGUOUS)
def test_an_ambiguous_log_is_refused_by_file_and_cause(cause, run_report):
    write_run(text=AMBIGUOUS[cause])
    with pytest.raises(SystemExit, match=f"^error: cannot read run.episodes.csv: .*{cause}"):
        run_report("run")


def test_what_may_mislead_gets_a_note(run_report):
    write_run("runs/a")
    assert run_report("runs")[1] == ""
    write_run("runs/b", as_csv(ROWS + ROWS[:2]))
    write_run("runs/c", as_csv([]))
    Path("runs/a/checkpoint.pt").write_text("cut short")
    notes = run_report("runs")[1]
    for phrase in ("2 rows that repeat", "c has finished no episode", "runs with one seed", "damaged"):
        assert phrase in notes


def test_a_finished_run_shows_its_real_length_and_not_its_last_episodes(run_report):
    sizes = {"num_envs": 20, "num_steps": 1000, "total_timesteps": 20_000, "update_epochs": 1}
    train(ppo, "Probe", {"max_episode_steps": 950}, **sizes)
    assert episodes()[-1][0] == 19_000 and run_report("run")[0][0][2] == "20,000"


def test_a_checkpoint_gives_its_step_and_runs_none_of_its_code(run_report):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    saved = {"script": "ppo", "args": {}, "global_step": 64, "agent": MakesFolder()}
    torch.save(saved, write_run() / "checkpoint.pt")
    assert run_report("run")[0][0][2] == "64" and not Path("made").exists()


def test_small_returns_keep_their_digits(run_report):
    write_run(text=as_csv([(10, 0.000123, 10)]))
    assert run_report("run")[0][0][3] == "0.000123"


def test_only_an_evaluation_of_the_final_policy_on_its_own_env_is_a_test_return(run_report):
    train(ppo, run_dir="runs/a", eval_episodes=3)
    result = json.loads(Path("runs/a/eval.json").read_text())
    assert run_report("runs", "--test-return")[0][0][3] == tables.number(result["mean_return"])

    edit_json("runs/a/eval.json", settings=result["settings"] | {"env_kwargs": {"max_episode_steps": 5}})
    with pytest.raises(SystemExit, match="eval.json was measured with env_kwargs"):
        run_report("runs", "--test-return")

    edit_json("runs/a/eval.json", **result)
    ppo.train(ppo.Args(resume="runs/a", total_timesteps=256, eval_episodes=0))
    assert run_report("runs", "--save", "saved.jsonl")[0][0][2] == "256"
    for source in ("runs", "saved.jsonl"):
        with pytest.raises(SystemExit, match="eval.json is stale: it is of step 128, and the run is at 256"):
            run_report(source, "--test-return")
    Path("runs/a/checkpoint.pt").unlink()
    with pytest.raises(SystemExit, match="eval.json is stale"):
        run_report("runs", "--test-return")

    Path("runs/a/eval.json").unlink()
    with pytest.raises(SystemExit, match="a run of ppo on CartPole-v1 has none"):
        run_report("runs", "--test-return")


def test_evaluation_curves_are_reported_and_the_best_policy_is_no_run(run_report):
    train(ppo, run_dir="runs/a", eval_episodes=2, eval_every=64)
    points = np.loadtxt("runs/a/evaluations.csv", delimiter=",", skiprows=1)[:, :2]
    (row,), _ = run_report("runs", "--evaluations", "--save", "saved.jsonl", "--plot", "curves.png")
    assert Path("runs/a/best/config.json").exists() and row[5] == tables.number(points[-1, 1])
    assert json.loads(Path("saved.jsonl").read_text())["evaluations"] == points.tolist()
    assert run_report("saved.jsonl", "--evaluations")[0] == [row]
    train(ppo, run_dir="runs/b", seed=2)
    with pytest.raises(SystemExit, match="needs those of --eval-every"):
        run_report("runs", "--evaluations")


@each(*MLP)
def test_a_format_1_run_groups_with_a_new_one_that_has_the_defaults(script):
    old = shutil.copytree(TESTS / "format1" / script.__name__, "runs/old")
    config = json.loads(Path(old, "config.json").read_text())
    settings = {
        field.name: config[field.name] for field in dataclasses.fields(script.Args) if field.name in config
    }
    script.train(script.Args(**settings | {"seed": 2, "run_dir": "runs/new", "eval_episodes": 0}))
    groups = summaries.group(summaries.load(Path("runs"), 100))
    assert {label: len(runs) for (_, label), runs in groups.items()} == {script.__name__: 2}


def test_labels_name_only_what_differs(run_report):
    write_run("runs/a", gamma=1, env_kwargs={"a": 1, "b": 2})
    write_run("runs/b", gamma=1.0, env_kwargs={"b": 2, "a": 1}, seed=2, activation="tanh", quiet=True)
    write_run("runs/c", gamma=0.9, env_kwargs={"a": 1, "b": 2}, activation="relu")
    rows = {row[1]: row[5] for row in run_report("runs")[0]}
    assert rows == {"x gamma=0.9 activation=relu": "430", "x gamma=1.0 activation=tanh": "430; 430"}


def test_names_are_shown_as_typed(run_report, monkeypatch):
    names = ["_a", "<b>x", "*x*", "a|b", "`x`", "__x__", "[a](b)", "a\\*b", "ppo_atari"]
    for i, name in enumerate(names):
        write_run(f"runs/{i}", exp_name=name)
    saves = spy(monkeypatch, Figure, "savefig")
    run_report("runs", "--plot", "curves.png")
    legend = saves[0][0][0].axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == [f"{name} (1 seed)" for name in sorted(names)]

    table = tables.table(summaries.load(Path("runs"), 100))
    assert "| \\<b>x |" in table and "| ppo_atari |" in table  # this renderer predates the escape of <
    page = markdown.markdown(table, extensions=["tables"])
    assert [name for name in names if f"<td>{name}</td>" not in page] == ["<b>x"]


def test_a_report_can_be_limited_to_some_envs(run_report):
    scores = ROOT / "benchmarks/results/scores.jsonl"
    assert {row[0] for row in run_report(scores, "--envs", "Hopper-v5")[0] if "-v" in row[0]} == {"Hopper-v5"}
    with pytest.raises(SystemExit, match="no run is on Hoper-v5, only on .*Hopper"):
        run_report(scores, "--envs", "Hopper-v5", "Hoper-v5")


def test_a_report_counts_a_run_once_shows_unequal_lengths_and_spares_its_input(run_report):
    settings = {"env_id": "Env", "exp_name": "x"}
    runs = [{"seed": seed, "settings": settings, "curve": [[1000 * seed, seed]]} for seed in (1, 3)]
    Path("saved.jsonl").write_text("".join(json.dumps(run) + "\n\n" for run in runs))
    assert run_report("saved.jsonl", "saved.jsonl")[0] == [
        ["Env", "x", "1,000 to 3,000", "2", "1 to 3", "1; 3"]
    ]
    with pytest.raises(SystemExit, match="would overwrite"):
        run_report("saved.jsonl", "--save", "saved.jsonl")
    Path("other.jsonl").write_text(json.dumps(runs[0]) + "\n" + json.dumps(runs[1] | {"curve": []}))
    with pytest.raises(SystemExit, match="cannot read other.jsonl: line 2"):
        run_report("other.jsonl")


def test_grouping_looks_at_each_run_a_fixed_number_of_times(monkeypatch):
    looks = spy(monkeypatch, summaries, "frozen")
    counts = []
    for size in (10, 100):
        looks.clear()
        summaries.group(
            [{"seed": 1, "settings": {"env_id": "E", "exp_name": "x", "a": i}} for i in range(size)]
        )
        counts.append(len(looks))
    assert 0 < counts[1] == 10 * counts[0]


def test_the_interval_matches_the_normal_one_on_a_large_sample():
    values = np.random.default_rng(0).normal(size=(400, 5))
    expected = values.mean(0) + np.array([[-1.96], [1.96]]) * values.std(0) / 20
    assert summaries.interval(values) == pytest.approx(expected, abs=0.01)


def test_the_table_needs_no_extra_and_a_plot_names_its_own():
    without = "import sys; sys.modules.update(dict.fromkeys(['matplotlib', 'optuna', 'onnx', 'pandas']))"
    assert "| 512 |" in Command(*REPORT, TESTS / "format1", setup=without).succeeds().stdout
    Command(*REPORT, TESTS / "format1", "--plot", "a.png", setup=without).is_refused("pip install matplotlib")
