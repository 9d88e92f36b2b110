"""--eval, --eval-every and --stop-at-return. The script's own `measure` plays the episodes."""

import io
import json
import math
import random
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onefile_rl.console import notify
from onefile_rl.extras import atari, formats, general, making, resuming, sameness, settings
from onefile_rl.protocol import Run, Script


def evaluate(script: Script, args: Any) -> Any:
    folder = Path(args.eval)
    saved = script.load_checkpoint(folder)
    formats.reopen(script, saved, folder, args)
    policy, measure = script.load_policy(folder, args.device), script.measure
    with ExitStack() as stack:
        if general.is_general(script):
            args, sides, measure = stack.enter_context(general.env_to_evaluate(script, args))
            policy = fit_to_spaces(script, policy, saved, args, sides)
        else:
            policy = fit_to_env(script, policy, saved, args)
        result = measure(policy, args, saved["global_step"], formats.evaluation_seeds(saved, args))
    # A score on another env must not pass for the run's own.
    is_own = settings.is_own_env(saved, args) and makes_the_same_env(script, saved, folder)
    path = folder / ("eval.json" if is_own else "eval-other.json")
    keep_earlier(script, path)
    script.write_atomically(path, result)
    return policy


def fit_to_env(script: Script, policy: Any, saved: dict[str, Any], args: Any) -> Any:
    """The saved policy, within the bounds of the env that it is to play."""
    if atari.is_atari(script):
        return atari.fit_to_game(script, policy, saved, args)
    with closing(making.make_env(script, args)) as env:
        sides = {"observation": env.observation_space, "action": env.action_space}
    return fit_to_spaces(script, policy, saved, args, sides)


def fit_to_spaces(script: Script, policy: Any, saved: dict[str, Any], args: Any, sides: dict) -> Any:
    described = {side: script.describe(space) for side, space in sides.items()}
    if described == saved["spaces"]:
        return policy
    fitted = type(policy)(*sides.values(), args)
    resuming.check_shapes(saved["agent"], fitted.agent.state_dict())
    resuming.check_spaces(script, saved, described, args)
    fitted.load_state_dict(policy.state_dict())
    return fitted


def makes_the_same_env(script: Script, saved: dict[str, Any], folder: Path) -> bool:
    if kept := sameness.copy_with_other("make_env", script, saved, folder):
        notify(f"make_env differs from that of {kept}, so this score goes to eval-other.json")
        return False
    return True


def keep_earlier(script: Script, path: Path) -> None:
    """Add an evaluation that is about to be replaced to earlier-evals.jsonl."""
    if path.is_file():
        archive, text = path.with_name("earlier-evals.jsonl"), path.read_bytes()
        line = b" ".join(text.splitlines())  # even a damaged one is not lost
        with suppress(ValueError):
            is_other = path.name != "eval.json"
            line = json.dumps(dict(json.loads(text)) | ({"other_env": True} if is_other else {})).encode()
        lines = archive.read_bytes().splitlines() if archive.is_file() else []
        if line not in lines:
            script.write_atomically(archive, b"\n".join([*lines, line, b""]))


@contextmanager
def unnoticed() -> Iterator[None]:
    """Leave the random streams as they were, so that training is the same with this or without."""
    with torch.random.fork_rng(devices=[]), ExitStack() as undo:
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(random.setstate, random.getstate())
        yield


class PeriodicEvaluation:
    def __init__(self, script: Script, run: Run) -> None:
        self.script, self.run, self.last_step = script, run, run.first_step
        self.best_folder, self.best_return = run.folder / "best", -math.inf
        self.measure = (general.Interludes(script, run) if general.is_general(script) else script).measure
        self.rival: Any = None  # a best policy that was scored in another way, and must play again
        self.unsaved_best: dict[str, Any] = {}  # its files, by name
        if run.args.resume and (self.best_folder / "checkpoint.pt").exists():
            best = script.load_checkpoint(self.best_folder)
            self.best_return = best.get("mean_return", -math.inf)
            is_alike = all(
                best["args"][name] == run.settings[name] for name in ("eval_episodes", "deterministic")
            )
            if not is_alike or sameness.copy_with_other("make_env", script, best, self.best_folder):
                self.rival = script.load_policy(self.best_folder, run.args.device)
        if run.args.eval_every > run.budget:
            notify("--eval-every is more than the budget, so there will be no best/")

    def evaluate_if_due(self) -> dict[str, float]:
        run, args, step = self.run, self.run.args, self.run.envs.steps
        is_due, self.last_step = step // args.eval_every > self.last_step // args.eval_every, step
        if not is_due:
            return {}
        with unnoticed():
            unseen = replace(args, quiet=True, capture_video=False)
            if self.rival is not None:
                self.best_return, self.rival = self.measure(self.rival, unseen, step)["mean_return"], None
            result = self.measure(deepcopy(run.policy), unseen, step)
        result["settings"] = run.settings
        mean = result["mean_return"]
        if mean > self.best_return:
            self.best_return, self.unsaved_best = mean, self.files_of_best(result)
        if args.stop_at_return is not None and mean >= args.stop_at_return:
            run.stopped = True
            if not args.quiet:
                print(f"\nStopping at step {step}, where the evaluation's return is {mean:.5g}")
        return {"eval/mean_return": mean, "eval/std_return": result["std_return"]}

    def files_of_best(self, result: dict[str, Any]) -> dict[str, Any]:
        torch.save(self.run.snapshot | {"mean_return": result["mean_return"]}, content := io.BytesIO())
        config = self.run.settings | {"source": self.run.source}
        with suppress(OSError, ValueError, LookupError):  # the user may have edited it since
            config["versions"] = json.loads((self.run.folder / "config.json").read_bytes())["versions"]
        files = {self.run.source: self.script.SOURCE.encode(), "checkpoint.pt": content.getvalue()}
        return files | {"config.json": config, "eval.json": result}

    def save_best(self) -> None:
        if self.unsaved_best:
            self.run.save()  # first, so that best/ is never ahead of its run
            if (self.best_folder / "earlier-evals.jsonl").exists():  # the user has evaluated it too
                keep_earlier(self.script, self.best_folder / "eval.json")
            for name, content in self.unsaved_best.items():
                self.script.write_atomically(self.best_folder / name, content)
            self.unsaved_best = {}
