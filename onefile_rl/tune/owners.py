"""Which command has which trial, so that a trial goes back in the queue however its command ends."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import optuna
from filelock import FileLock
from optuna.storages import BaseStorage
from optuna.trial import TrialState


@contextmanager
def ownership(storage: BaseStorage, study: optuna.Study, folder: Path) -> Iterator[str]:
    """Gives this command's name, for its trials' "owner". It holds a lock of that name while it lives."""
    for path in folder.glob(".owner-*"):
        if not path.is_symlink() and trials_of(study, path.name):
            with suppress(NotImplementedError, OSError), FileLock(path, timeout=0):  # a timeout: it lives
                release(storage, study, path.name)
    path = folder / f".owner-{uuid4().hex}"
    with ExitStack() as stack:
        stack.callback(path.unlink, missing_ok=True)
        with suppress(NotImplementedError, OSError):  # some network file systems have no locks
            stack.enter_context(FileLock(path))
        stack.callback(release, storage, study, path.name)
        yield path.name


def trials_of(study: optuna.Study, owner: str) -> list[int]:
    running = study.get_trials(False, (TrialState.RUNNING,))
    return [trial.number for trial in running if trial.user_attrs.get("owner") == owner]


def release(storage: BaseStorage, study: optuna.Study, owner: str) -> None:
    """Each keeps its number, settings and evaluations, so the study goes on as if it had never stopped."""
    study_id = storage.get_study_id_from_name(study.study_name)
    for number in trials_of(study, owner):
        trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, number)
        storage.set_trial_user_attr(trial_id, "owner", None)
        storage.set_trial_state_values(trial_id, TrialState.WAITING)
