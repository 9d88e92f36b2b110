"""Every call that a script makes to the package."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import gymnasium as gym

from onefile_rl.extras import (
    atari,
    evaluation,
    formats,
    general,
    making,
    processes,
    sameness,
    sessions,
    settings,
    snapshots,
    video,
    watching,
    workers,
)
from onefile_rl.extras.failures import as_run_errors
from onefile_rl.games import adapting
from onefile_rl.protocol import Run, Script


class Door:
    def __init__(self, names: dict[str, Any]) -> None:
        self.script = cast(Script, SimpleNamespace(**names))

    def note_given(self, args: Any, words: list[str]) -> Any:
        """Mark the settings that the command line gave."""
        with as_run_errors(self.script):
            return settings.note_given(args, words)

    @contextmanager
    def session(self, args: Any) -> Iterator[Any]:
        """Surrounds a training or an evaluation. Gives the completed settings, and explains failures."""
        with as_run_errors(self.script), sessions.begin(self.script, args) as session:
            yield session.args

    def attach(self, run: Run) -> Callable[[dict[str, float]], AbstractContextManager]:
        """Restore any saved run. The result surrounds the logging of each update."""
        return watching.Watcher(sessions.current(), run).watch

    def wrap(self, env: gym.Env, wrappers: tuple[str, ...]) -> gym.Env:
        with as_run_errors(self.script):
            return making.wrap(env, wrappers)

    def first_env(self, args: Any) -> Any:
        """For ppo_general.py: the script's `make_env`, looked over but not used up."""
        with as_run_errors(self.script):
            env, findings = general.first_env(self.script, args)
        if session := sessions.CURRENT.get(None):
            session.findings = findings
        return env

    def game(self, first: Any, make: Callable[[], Any], rows: int, limit: int | None) -> Any:
        """Copies of a PettingZoo env, as one batched env."""
        with as_run_errors(self.script):
            return adapting.adapt(first, make, rows, limit)

    def env_processes(self, args: Any) -> processes.Processes:
        return processes.start(self.script, args)

    def compiled(self, function: Callable, agent: Any) -> Callable:
        """A faster `function(agent, ..., args)`."""
        return sessions.current().compiled(function, agent)

    def quick_copy(self, state: dict[str, Any]) -> dict[str, Any]:
        return snapshots.copied(state)

    def filmed_env(self, args: Any, step: int) -> Any:
        return video.filmed_env(self.script, args, sessions.current().folder / "videos" / f"eval-{step}.mp4")

    def reopen(self, saved: dict[str, Any], run_dir: str | Path) -> Any:
        """Bring a checkpoint up to today's format, in memory. Returns its settings."""
        with as_run_errors(self.script):
            return formats.reopen(self.script, saved, Path(run_dir), sessions.vouched_for(run_dir))

    def vetted(self, policy: Any, saved: dict[str, Any], run_dir: str | Path) -> Any:
        """The policy, unless it samples otherwise than the run's."""
        with as_run_errors(self.script):
            sameness.check_noise(self.script, policy, saved, Path(run_dir))
        return policy

    def evaluate(self, args: Any) -> Any:
        with sessions.evaluating(), self.script.prepared(args) as args:
            return evaluation.evaluate(self.script, args)

    # For the scripts that run under torchrun.
    own_cores = staticmethod(workers.own_cores)
    join_workers = staticmethod(workers.join_workers)
    average_gradients = staticmethod(workers.average_gradients)

    def team(self, run: Run) -> workers.Team:
        """Stands for the run in every worker, and gives the first one the others' results."""
        return workers.Team(self.script, run)

    def follow(self, run: Run, resources: ExitStack) -> None:
        """What `attach` is to the first worker. The others have no folder, but they compile."""
        sessions.current().run, run.resources = run, resources

    def twin(self, args: Any, seeds: list[int]) -> atari.Twin:
        return atari.Twin(self.script, args, seeds)
