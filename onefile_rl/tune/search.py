"""Running a study's trials, each a run of the script. Any number of processes may work on one study."""

import sys
import warnings
from collections.abc import Callable
from contextlib import closing
from functools import partial

import optuna
from optuna.trial import FrozenTrial, TrialState

from onefile_rl.console import CommandError, Progress
from onefile_rl.folders import runs
from onefile_rl.folders.logs import read_log
from onefile_rl.report.tables import number
from onefile_rl.sweep.jobs import Job
from onefile_rl.sweep.pool import Pool, Worker
from onefile_rl.tune.search_space import Space, suggest

FIRST_SEED = 10_000  # each trial has its own seed, so that no setting wins by suiting one
EVALUATIONS = 10  # in a trial, unless --eval-every is given
PATIENCE = 5  # failed trials, with none that worked, after which the fault is not in the settings


def finished(study: optuna.Study) -> list[FrozenTrial]:
    return study.get_trials(False, (TrialState.COMPLETE, TrialState.PRUNED))


def best_trial(study: optuna.Study) -> FrozenTrial | None:
    """Where several reach a task's top score, the one that learnt soonest."""
    if not (complete := study.get_trials(False, (TrialState.COMPLETE,))):
        return None
    top = max(trial.values[0] for trial in complete)
    tied = [trial for trial in complete if trial.values[0] == top]
    # A trial that was stopped during an evaluation lacks that one, and must neither gain nor lose by it.
    shared = set.intersection(*(set(trial.intermediate_values) for trial in tied))
    return max(tied, key=lambda trial: sum(trial.intermediate_values[turn] for turn in sorted(shared)))


def judge(trial: optuna.Trial, eval_every: float, step: int, score: float) -> bool:
    # By the evaluation's number, since trials with other batch sizes evaluate at slightly other steps.
    trial.report(score, int(step // eval_every))
    return trial.should_prune()


def conclude(study: optuna.Study, trial: optuna.Trial, worker: Worker, eval_every: float) -> None:
    folder = worker.job.folder
    if worker.fault:
        trial.set_user_attr("fault", worker.fault)
        study.tell(trial, state=TrialState.FAIL)
    elif worker.was_stopped:
        study.tell(trial, state=TrialState.PRUNED)
    else:
        if (folder / "evaluations.csv").exists():  # it also has those that the study was not there to hear
            for step, score in zip(*read_log(folder / "evaluations.csv", "mean_return"), strict=True):
                trial.report(float(score), int(step // eval_every))
        study.tell(trial, runs.read_json(folder / "eval.json", "mean_return")["mean_return"])


def status(study: optuna.Study, trials: int) -> str:
    done, best = finished(study), best_trial(study)
    pruned = sum(trial.state == TrialState.PRUNED for trial in done)
    score = number(best.values[0]) if best else "-"
    return f"{len(done)} of {trials} trials done, {pruned} pruned, best {score}"


def search(
    study: optuna.Study,
    owner: str,
    space: Space,
    make_job: Callable[[int, list[str]], Job],
    eval_every: float,
    trials: int,
    width: int,
) -> None:
    """Run trials until the study has that many finished, whoever ran them."""
    warnings.filterwarnings("ignore", "The reported value is ignored")  # Optuna keeps the first of a step
    begun: dict[Worker, optuna.Trial] = {}
    failures = 0
    with closing(Progress(sys.stdout)) as progress, closing(Pool(preload=True)) as pool:
        while True:
            while len(begun) < min(width, trials - len(finished(study))):
                trial = study.ask()
                trial.set_user_attr("owner", owner)
                if trial.should_prune():  # it was interrupted on its way out
                    study.tell(trial, state=TrialState.PRUNED)
                    continue
                # Seeded by the trial, so that a lone process repeats itself, and several differ.
                study.sampler = optuna.samplers.TPESampler(
                    seed=trial.number, multivariate=True, constant_liar=True
                )
                trial.set_user_attr("seed", seed := FIRST_SEED + trial.number)
                job = make_job(seed, suggest(trial, space))
                trial.set_user_attr("folder", str(job.folder))
                begun[pool.start(job, partial(judge, trial, eval_every))] = trial
            progress.show(f"{status(study, trials)}, running: {pool.shares()}")
            if not begun:
                return
            for worker in pool.attend():
                conclude(study, begun.pop(worker), worker, eval_every)
                if worker.fault:
                    failures += 1
                    progress.clear()
                    if failures >= PATIENCE + (trials if finished(study) else 0):
                        raise CommandError(f"{failures} trials failed, the last in {worker.fault}")
                    print(f"note: a trial failed in {worker.fault}", file=sys.stderr)
