"""A run boiled down to its settings and a small curve, and such summaries grouped into experiments."""

import json
import sys
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np

from onefile_rl.console import CommandError, Progress, notify
from onefile_rl.folders import runs as folders
from onefile_rl.folders.logs import read_log

# Runs that differ only in these are repeats of one experiment.
INCIDENTAL = {
    *("seed", "run_dir", "resume", "eval", "versions", "checkpoint_every", "device", "num_threads"),
    *("async_envs", "compile", "torch_deterministic", "eval_episodes", "deterministic", "capture_video"),
    *("track", "wandb_project_name", "wandb_entity", "wandb_group"),
    *("config", "eval_every", "log_info", "quiet"),
}
# What a run did if it is older than the setting.
LATER_SETTINGS = {"recompute_advantages": False, "activation": "tanh", "wrappers": [], "stop_at_return": None}
Summary = dict[str, Any]


def summarize(folder: Path, last: int) -> Summary | None:
    """A run's settings, its length, its score at 50 points up to its last episode, and its evaluations."""
    config = folders.read_json(folder / "config.json", "seed", "env_id", "exp_name")
    steps, returns = read_log(folder / "episodes.csv", "return")
    if not len(steps):
        return None
    ends = np.unique(np.searchsorted(steps, np.linspace(0, steps[-1], 51)[1:], "left"))
    ends = np.searchsorted(steps, steps[ends], "right")  # episodes that end together count together
    curve = [[int(steps[end - 1]), tidy(returns[max(end - last, 0) : end].mean())] for end in ends]
    settings = {name: value for name, value in config.items() if name not in INCIDENTAL}
    if script := folders.copied_script(folder):  # an edited copy may save the very same settings
        settings["script"] = script
    summary = {"seed": config["seed"], "settings": settings, "curve": curve}

    saved_step = None
    if (folder / "checkpoint.pt").exists():
        try:
            saved_step = folders.read_checkpoint(folder)["global_step"]
            summary["steps"] = max(saved_step, int(steps[-1]))  # a live run is ahead of its checkpoint
        except CommandError as error:
            notify(f"{error}, so the run's length is taken from its episodes")
    if (folder / "evaluations.csv").exists():
        points = zip(*read_log(folder / "evaluations.csv", "mean_return"), strict=True)
        if evaluations := [[int(step), tidy(score)] for step, score in points]:
            summary["evaluations"] = evaluations
    if (folder / "eval.json").exists():
        try:
            result = folders.read_evaluation(folder, config, saved_step)
            if saved_step is None and result.get("global_step", steps[-1]) < steps[-1]:
                raise CommandError(f"{folder / 'eval.json'} is stale: the run has trained since")
            summary["test_return"] = tidy(result["mean_return"])
            summary["test_deterministic"] = result.get("deterministic", False)
        except CommandError as error:  # it matters only to a report that asks for it
            summary["test_fault"] = str(error)
    return summary


def tidy(score: float) -> float:
    """Few digits keep saved curves small. A task that pays in thousandths needs more decimals."""
    return round(float(score), 3) if abs(score) >= 1 else float(f"{score:.4g}")


def read_saved(path: Path) -> list[Summary]:
    summaries = []
    for number, line in enumerate(path.read_text("utf-8-sig", errors="replace").split("\n"), 1):
        if line.strip():
            try:
                run = json.loads(line)
                names = run["settings"]["env_id"], run["settings"]["exp_name"]
                _, _ = np.array(run["curve"], float).T
                if not (isinstance(run["seed"], int) and all(isinstance(name, str) for name in names)):
                    raise TypeError
            except (ValueError, LookupError, TypeError) as error:
                raise CommandError(f"cannot read {path}: line {number} is not a run from --save") from error
            summaries.append(run)
    return summaries


def load(path: Path, last: int) -> list[Summary]:
    if not path.exists():
        raise CommandError(f"cannot read {path}: no such file or folder")
    summaries, empty = read_saved(path) if path.is_file() else [], []
    logs, progress = sorted(path.rglob("episodes.csv")) if path.is_dir() else [], Progress(sys.stderr, 10)
    try:
        for done, log in enumerate(logs):
            progress.show(f"{done} of {len(logs)} runs read")
            if summary := summarize(log.parent, last):
                summaries.append(summary)
            else:
                empty.append(log.parent)
    finally:
        progress.clear()
    if not summaries:
        raise CommandError(f"cannot read {path}: it holds no run with a finished episode")
    for folder in empty:
        notify(f"{folder} has finished no episode, and is left out")
    return summaries


def frozen(value: Any) -> Hashable:
    """JSON's values in a form that hashes, and in which 1 is 1.0 and a dict has no order."""
    if isinstance(value, dict):
        return frozenset((key, frozen(part)) for key, part in value.items())
    return tuple(map(frozen, value)) if isinstance(value, list) else value


def distinct(runs: list[Summary]) -> list[Summary]:
    """Each run once, though paths may overlap and a folder may also be among saved curves."""
    first: dict[Hashable, Summary] = {}
    for run in runs:
        first.setdefault(frozen([run["seed"], LATER_SETTINGS | run["settings"], run["curve"]]), run)
    return list(first.values())


def group(runs: list[Summary]) -> dict[tuple[str, str], list[Summary]]:
    """By env and label. A label names the settings in which otherwise alike runs differ."""
    families = defaultdict(list)
    for run in sorted(runs, key=lambda run: run["seed"]):
        families[run["settings"]["env_id"], run["settings"]["exp_name"]].append(run)
    groups = defaultdict(list)
    for (env, exp_name), family in families.items():
        settings = [LATER_SETTINGS | run["settings"] for run in family]
        spellings = {  # of each value that a setting takes
            name: {frozen(own.get(name)): own.get(name) for own in settings}
            for name in dict.fromkeys(name for run in family for name in run["settings"])
        }
        varied = {name: values for name, values in spellings.items() if len(values) > 1}
        for run, own in zip(family, settings, strict=True):
            parts = [f"{name}={values[frozen(own[name])]}" for name, values in varied.items() if name in own]
            groups[env, " ".join([exp_name, *parts])].append(run)
    return dict(sorted(groups.items()))


def interval(values: np.ndarray) -> np.ndarray:
    """The 95% bootstrap interval of the mean over the first axis."""
    resamples = np.random.default_rng(0).integers(len(values), size=(2000, len(values)))
    # In pieces, since the curves of thousands of seeds would take gigabytes at once.
    means = [values[piece].mean(1) for piece in np.array_split(resamples, 1 + values.size // 1000)]
    return np.percentile(np.concatenate(means), [2.5, 97.5], axis=0)
