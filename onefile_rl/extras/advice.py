"""Notes on whatever would otherwise keep a run from learning without a word. Each is given once."""

import re
from collections import deque
from collections.abc import Iterator

import numpy as np

from onefile_rl.console import notify
from onefile_rl.extras import general, workers
from onefile_rl.extras.inspection import Findings
from onefile_rl.protocol import Run

CHECK = "`onefile-rl check FILE` tests an edited script"
CHECK_ENV = "`onefile-rl check --env-id ID` tests the env"


class Adviser:
    def __init__(self, run: Run, findings: Findings) -> None:
        self.run, self.findings = run, findings
        # A trained policy may rightly stand still, or score the same every time.
        self.is_fresh = not (run.args.resume or run.args.init_from)
        self.noted: set[str] = set()
        self.kls: deque[float] = deque(maxlen=3)
        self.updates = self.episodes = 0
        self.returns: set[float] = set()  # the first two that differ

    def note(self, message: str, topic: str = "") -> None:
        if (topic or message) not in self.noted:
            self.noted.add(topic or message)
            notify(message)

    def consider(self, metrics: dict[str, float]) -> None:
        self.updates += 1
        if self.updates == 1:
            for message in [*self.findings.notes, *self.on_the_model(), *self.on_the_inputs()]:
                self.note(message)
        for topic, message in [*self.on_the_episodes(), *self.on_the_update(metrics)]:
            self.note(message, topic)

    def on_the_model(self) -> Iterator[str]:
        layers = [type(layer).__name__ for layer in self.run.policy.agent.modules() if not layer.training]
        if any(re.search("Dropout|BatchNorm", name) for name in layers):
            yield "dropout and batch norm stay in eval mode, or the ratio would move with no update"

    def on_the_update(self, metrics: dict[str, float]) -> Iterator[tuple[str, str]]:
        settings, clipped = vars(self.run.args), metrics.get("losses/clipfrac", 0)
        self.kls.append(kl := metrics.get("losses/approx_kl", np.nan))
        # PPO measures before each step, so a single step has nothing to show.
        is_one_step = settings.get("update_epochs") == settings.get("num_minibatches") == 1
        is_still = self.is_fresh and self.updates == 3 and all(abs(kl) < 1e-12 for kl in self.kls)
        if is_still and not is_one_step and self.returns != {0}:
            causes = (
                "the learning rate is 0, no gradient reaches the actor, or the old log-probs are recomputed"
            )
            yield "still", f"approx-KL is 0, so no update shows in the ratio: {causes}; {CHECK}"
        # One freak ratio can make a healthy update's estimate large, but it clips few samples.
        if (kl > 1 and clipped > 0.85) or (kl > 10 and clipped > 0.65):
            causes = "lower --learning-rate, or see that the stored log-probs are those of the stored actions"
            figures = f"approx-KL is {kl:.3g} and the clip fraction {clipped:.2f}"
            yield "wild", f"{figures}, so one update wrecks the policy: {causes}; {CHECK}"
        if metrics.get("losses/value_loss", 0) > 1e7 and settings.get("norm_reward") is False:
            yield "large", "the returns are far too large for the critic to learn; --norm-reward scales them"

    def on_the_episodes(self) -> Iterator[tuple[str, str]]:
        run, steps = self.run, self.run.envs.steps - self.run.first_step
        self.episodes += len(run.envs.finished)
        if len(self.returns) < 2:
            self.returns |= {episode[1] for episode in run.envs.finished}
        # A sparse reward takes a while to find, so this waits.
        has_waited = steps >= np.clip(run.budget / 2, 2000, 300_000)
        if self.is_fresh and has_waited and len(self.returns) == 1 and self.episodes >= 5:
            fact = f"all {self.episodes} episodes have returned {min(self.returns):g}"
            advice = f"shape the reward, or explore more with a larger --ent-coef; {CHECK_ENV}"
            yield "flat", f"the reward never varies: {fact}, so no action looks better than another; {advice}"
        length = steps // (vars(run.args).get("num_envs", 1) * workers.num_workers())
        is_long = length > (1000 if run.envs.steps >= run.budget else 5000)
        if self.is_fresh and is_long and not (self.episodes or self.findings.time_limit):
            advice = f"set a limit with --env-kwargs max_episode_steps N; {CHECK_ENV}"
            yield "endless", f"no episode has ended in {length} steps, so there is no return to log; {advice}"

    def on_the_inputs(self) -> Iterator[str]:
        yield from general.on_the_images(self.run)
        seen = list(getattr(self.run.envs, "recent_obs", ()))[1:]  # the first may be a placeholder
        is_raw = vars(self.run.args).get("norm_obs") is False
        spread = np.ptp(np.array(seen, float), axis=0).max() if seen and type(seen[0]) is np.ndarray else 0
        if is_raw and 0 < spread < 1e-4:
            yield "the observations vary by less than 1e-4, too little to learn from; --norm-obs scales them"
