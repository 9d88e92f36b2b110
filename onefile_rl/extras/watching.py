"""What the package does around each update of a run."""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from statistics import fmean
from typing import Any

import numpy as np

from onefile_rl.extras import evaluation, resuming, teams
from onefile_rl.extras.advice import Adviser
from onefile_rl.extras.growing_logs import GrowingLogs
from onefile_rl.extras.sessions import Session
from onefile_rl.extras.tracking import Tracker
from onefile_rl.folders.runs import is_run
from onefile_rl.games import pool
from onefile_rl.protocol import Run


class Watcher:
    def __init__(self, session: Session, run: Run) -> None:
        self.session, self.run, session.run = session, run, run
        script, args = session.script, run.args
        pool.attach(run)
        if args.resume or args.init_from:
            resuming.restore(script, run)
        self.periodic = evaluation.PeriodicEvaluation(script, run) if args.eval_every else None
        self.logs = GrowingLogs(script, run.folder)
        self.tracker = None
        if args.resume or not is_run(run.folder):  # or else the script is about to refuse the folder
            self.tracker = Tracker(script, run) if args.track else None
            if args.resume:
                self.logs.rewind(run.first_step)
            else:
                teams.note_folder(run)
            if not args.quiet:
                print(f"Training on {args.env_id} from step {run.first_step}, in {run.folder}", flush=True)
        self.adviser = Adviser(run, session.findings)
        run.resources.push(self.leave)

    @contextmanager
    def watch(self, metrics: dict[str, float]) -> Iterator[None]:
        """Inside, the script logs the update and takes its snapshot. The callback sees what is added here."""
        run, compiler = self.run, self.session.compiler
        with compiler.paused() if compiler else nullcontext():
            with self.logs.appending("episodes.csv"):
                yield
            self.adviser.consider(metrics)
            if self.periodic and (scores := self.periodic.evaluate_if_due()):
                self.logs.append("evaluations.csv", [run.envs.steps, *scores.values()])
                self.chart(run.envs.steps, scores)
                metrics |= scores
        if self.periodic:
            with suppress(PermissionError):  # Windows cannot replace a file that is open: try again later
                self.periodic.save_best()
        means = self.log_episodes() if self.tracker or vars(run.args).get("log_info") else {}
        if self.tracker:
            self.tracker.log(run.envs.steps, metrics)
        metrics |= means

    def chart(self, step: int, scalars: dict[str, float]) -> None:
        for tag, value in scalars.items():
            self.run.writer.add_scalar(tag, value, step)

    def log_episodes(self) -> dict[str, float]:
        """Returns the mean of each --log-info chart over this update's episodes."""
        charts = defaultdict(list)
        for step, score, length, *info in self.run.envs.finished:  # Atari has an info only on request
            numbers = {}
            for key in vars(self.run.args).get("log_info", ()):
                if (number := number_in(info[0], key)) is None:
                    self.adviser.note(f"--log-info {key}: an episode's last info has no such number")
                else:
                    numbers[f"info/{key}"] = number
                    charts[f"info/{key}"].append(number)
            self.chart(step, numbers)
            if self.tracker:
                self.tracker.log(
                    step, {"charts/episodic_return": score, "charts/episodic_length": length} | numbers
                )
        return {tag: fmean(values) for tag, values in charts.items()}

    def leave(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        """After the script's last save, whose failure `error` is. True means that it has been put right."""
        draft = self.run.folder / "checkpoint.pt.tmp"
        if not hasattr(self.run, "writer"):  # it never began
            if self.run.args.resume:  # or else the folder may be another run's
                draft.unlink(missing_ok=True)
            return False
        try:
            is_locked_out = isinstance(error, PermissionError)
            for save in [self.run.save] * is_locked_out + (
                [self.periodic.save_best] if self.periodic else []
            ):
                self.insist(save)
        finally:
            draft.unlink(missing_ok=True)
        if self.run.args.eval_episodes and (is_locked_out or sys.exception() is None):
            evaluation.keep_earlier(self.session.script, self.run.folder / "eval.json")
        return is_locked_out

    def insist(self, save: Any) -> None:
        for _ in range(19):
            try:
                return save()
            except PermissionError as error:
                self.adviser.note(f"cannot write {error.filename2 or error.filename}; trying again")
                time.sleep(0.5)
        save()


def number_in(info: dict[str, Any], key: str) -> float | None:
    with suppress(KeyError, TypeError, ValueError):
        if math.isfinite(number := float(np.asarray(info[key]).item())):
            return number
    return None
