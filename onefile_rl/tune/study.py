"""An Optuna study whose trials are runs of a script. Any number of processes may work on one."""

import sys
import warnings
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import FrozenTrial, TrialState

from onefile_rl.console import CommandError, Progress
from onefile_rl.folders import runs
from onefile_rl.report.tables import number
from onefile_rl.sweep.jobs import Job
from onefile_rl.tune.search_space import Space, suggest
from onefile_rl.tune.workers import Pool, Worker

FIRST_SEED = 10_000  # each trial has its own seed, so that no setting wins by suiting one
EVALUATIONS = 10  # in a trial, unless --eval-every is given
JOURNAL_START = b'{"op_code":'
PATIENCE = 5  # failed trials, with none that worked, after which the fault is not in the settings


def open_study(storage: str, name: str, prune_after: int) -> optuna.Study:
    """`storage` is a database's URL, or the path of a journal file."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    pruner = optuna.pruners.MedianPruner(n_startup_trials=prune_after, n_warmup_steps=3)
    try:
        place: Any = storage
        if "://" not in storage:
            Path(storage).parent.mkdir(parents=True, exist_ok=True)
            with open(storage, "a+b") as file:  # Optuna would append to any short file before it read it
                file.seek(0)
                if not JOURNAL_START.startswith(file.read(len(JOURNAL_START))):
                    raise ValueError("it is not Optuna's journal; name a new file, or a database by its URL")
            place = optuna.storages.JournalStorage(JournalFileBackend(storage, JournalFileOpenLock(storage)))
        return optuna.create_study(
            storage=place, study_name=name, direction="maximize", pruner=pruner, load_if_exists=True
        )
    except Exception as error:  # each database's driver has types of its own
        where = "--storage" if "://" in storage else storage  # a URL may hold a password
        reason = str(error.__cause__ or error).partition("\n")[0]
        raise CommandError(f"cannot open the study in {where}: {reason}") from error


def claim(study: optuna.Study, task: dict[str, Any]) -> None:
    """Scores compare only if every trial of a study had the same task."""
    begun = study.user_attrs.get("task")
    if begun and study.get_trials(False, (TrialState.RUNNING, TrialState.COMPLETE, TrialState.PRUNED)):
        for name in (name for name in task if begun.get(name, task[name]) != task[name]):
            change = f"the study began with {name} {begun[name]}, and this command has {task[name]}"
            raise CommandError(f"{change}; start another with a new --output or --study")
    else:
        study.set_user_attr("task", task)


def finished(study: optuna.Study) -> list[FrozenTrial]:
    return study.get_trials(False, (TrialState.COMPLETE, TrialState.PRUNED))


def best_trial(study: optuna.Study) -> FrozenTrial | None:
    """Where several reach a task's top score, the one that learnt soonest."""
    return max(
        study.get_trials(False, (TrialState.COMPLETE,)),
        key=lambda trial: (trial.value, fmean(trial.intermediate_values.values() or [trial.values[0]])),
        default=None,
    )


def judge(trial: optuna.Trial, eval_every: float, step: int, score: float) -> bool:
    # By the evaluation's number, since trials with other batch sizes evaluate at slightly other steps.
    trial.report(score, int(step // eval_every))
    return trial.should_prune()


def conclude(study: optuna.Study, trial: optuna.Trial, worker: Worker) -> None:
    if worker.fault:
        trial.set_user_attr("fault", worker.fault)
        study.tell(trial, state=TrialState.FAIL)
    elif worker.was_stopped:
        study.tell(trial, state=TrialState.PRUNED)
    else:
        # In the study, so that a machine without this folder can write the best settings.
        trial.set_user_attr("settings", runs.read_json(worker.job.folder / "config.json"))
        study.tell(trial, runs.read_json(worker.job.folder / "eval.json", "mean_return")["mean_return"])


def status(study: optuna.Study, trials: int) -> str:
    done, best = finished(study), best_trial(study)
    pruned = sum(trial.state == TrialState.PRUNED for trial in done)
    score = number(best.values[0]) if best else "-"
    return f"{len(done)} of {trials} trials done, {pruned} pruned, best {score}"


def search(
    study: optuna.Study,
    space: Space,
    make_job: Callable[[int, list[str]], Job],
    eval_every: float,
    trials: int,
    width: int,
) -> None:
    """Run trials until the study has that many finished, whoever ran them."""
    begun: dict[Worker, optuna.Trial] = {}
    failures = 0
    with closing(Progress(sys.stdout)) as progress, closing(Pool()) as pool:
        try:
            while True:
                while len(begun) < min(width, trials - len(finished(study))):
                    trial = study.ask()
                    # Seeded by the trial, so that a lone process repeats itself, and several differ.
                    study.sampler = optuna.samplers.TPESampler(
                        seed=trial.number, multivariate=True, constant_liar=True
                    )
                    trial.set_user_attr("seed", trial.user_attrs.get("seed", FIRST_SEED + trial.number))
                    job = make_job(trial.user_attrs["seed"], suggest(trial, space))
                    trial.set_user_attr("folder", str(job.folder))
                    begun[pool.start(job, partial(judge, trial, eval_every))] = trial
                progress.show(f"{status(study, trials)}, running: {pool.shares()}")
                if not begun:
                    return
                for worker in pool.attend():
                    conclude(study, begun.pop(worker), worker)
                    if worker.fault:
                        failures += 1
                        progress.clear()
                        if failures >= PATIENCE + (trials if finished(study) else 0):
                            raise CommandError(f"{failures} trials failed, the last in {worker.fault}")
                        print(f"note: a trial failed in {worker.fault}", file=sys.stderr)
        finally:
            pool.close()
            for trial in begun.values():  # with the same seed and settings, it finds its checkpoint
                study.tell(trial, state=TrialState.FAIL)
                if finished(study) or not failures:
                    study.enqueue_trial(trial.params, {"seed": trial.user_attrs["seed"]})
