"""What every probe shares: the settings that it runs a script with, and the form of its answer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from onefile_rl.check.probe_env import Log
from onefile_rl.check.script import Script
from onefile_rl.check.tasks import Task

# Small batches and bold steps, so that a few updates show which way a script is heading.
SETTINGS: dict[str, Any] = {
    "num-envs": 16,
    "num-steps": 32,
    "num-minibatches": 2,
    "update-epochs": 4,
    "learning-rate": 2e-3,
    "clip-coef": 0.5,
    "max-kl": 0.05,
    "penalty-target": 0.05,
    "ent-coef": 0.0,
    "gamma": 0.0,
    "gae-lambda": 0.0,
    "eval-episodes": 0,
    "eval-every": 0,
    "run-dir": "run",
    "device": "cpu",
    "track": False,
    "capture-video": False,
}


class Finding(NamedTuple):
    about: str  # the property that it bears on
    holds: bool
    sentence: str  # what was expected and what happened
    decisive: bool = True  # False if bad luck could explain a failure


Judge = Callable[[Log], list[Finding]]


def is_enough(judge: Judge, least: int, most: int, log: Log) -> bool:
    updates = len(log.states) - 1
    return updates >= most or updates >= least and all(finding.holds for finding in judge(log))


@dataclass
class Trial:
    """One attempt at a probe. A careful one is longer and gentler, and decides what a quick one doubted."""

    script: Script
    continuous: bool
    seed: int
    pace: float = 1  # multiplies the learning rate, for an optimizer that is slower than Adam
    careful: bool = False

    @property
    def single_step(self) -> bool:
        """Whether a batch buys only one gradient step, as in REINFORCE."""
        return not (self.script.takes("update-epochs") or self.script.takes("max-kl"))

    def stretch(self, updates: int) -> int:
        return round(updates * (2 if self.single_step else 1) * (1.5 if self.careful else 1))

    def settings(self, changes: dict[str, Any]) -> dict[str, Any]:
        settings = SETTINGS | {name.replace("_", "-"): value for name, value in changes.items()}
        settings["seed"] = self.seed + 1_000_000 * self.careful
        settings["learning-rate"] *= self.pace
        if self.single_step:
            settings["learning-rate"] *= 3
            settings["num-envs"] //= 2
        if self.careful:
            settings["learning-rate"] /= 2
            settings["update-epochs"] *= 2
            settings["num-envs"] *= 2
        return settings

    def play_to_the_end(self, make_task: Callable[[], Task], rollouts: int, **changes: Any) -> Log:
        return self.script.play(make_task, self.continuous, self.settings(changes), rollouts, None)

    def run(
        self, make_task: Callable[[], Task], judge: Judge, least: int, most: int, **changes: Any
    ) -> list[Finding]:
        """Train for `least` updates, then until every finding holds or there have been `most`.

        So a slow learner is given time, and a quick one costs little. The log has a rollout before each
        update and one after the last.
        """
        stop = partial(is_enough, judge, least, most)
        # The spare budget is never played. It keeps schedules near their start, and pays for the step that
        # some vector envs spend on each reset.
        return judge(self.script.play(make_task, self.continuous, self.settings(changes), 3 * most + 3, stop))
