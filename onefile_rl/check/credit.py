"""Probes of credit: how much a later reward counts, and where it stops counting.

Each question offers a lure, which is the better choice under the mistake that it looks for. So a mistake
does not merely slow the learning down: it reverses what is learnt.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from onefile_rl.check.probe_env import Log
from onefile_rl.check.tasks import (
    BAD,
    BEFORE_BAD,
    BEFORE_GOOD,
    FOG,
    GOOD,
    MIST,
    OVER,
    Loop,
    Move,
    Question,
    Quiz,
)
from onefile_rl.check.trial import Finding, Trial

CONVINCED = 0.7  # the share of right answers that passes. Chance gives 0.5, and a reversal under 0.1
REVERSED = 0.3  # a bold learner may get stuck in one of a question's two states, but seldom in both
PRIZE = 2.0  # what GOOD pays, and what BAD costs
WARM_UP = 4  # updates for a critic to learn that, even if its values are clipped


class Item(NamedTuple):
    about: str  # a property
    expected: str  # what the right route is, and why
    question: Question


def end(reward: float) -> Move:
    return Move(reward, OVER, terminated=True)


def grade(expectations: dict[int, tuple[str, str]], log: Log) -> list[Finding]:
    states, findings = log.states[-2:], []
    is_right = (log.actions[-2:, ..., 0] > 0) == states % 2
    for number, (about, expected) in expectations.items():
        asked = states // 2 == number
        share = is_right[asked].sum() / max(1, asked.sum())
        sentence = f"{expected}, but the policy chose it {share:.0%} of the time"
        findings.append(Finding(about, share >= CONVINCED, sentence, decisive=share < REVERSED))
    return findings


def quiz(
    trial: Trial, items: Sequence[Item], warm_up: int = 0, lead_in: float | None = None, **settings: Any
) -> list[Finding]:
    task = partial(Quiz, [item.question for item in items], trial.stretch(warm_up), lead_in)
    judge = partial(grade, {number: (item.about, item.expected) for number, item in enumerate(items)})
    return trial.run(task, judge, trial.stretch(warm_up + 3), trial.stretch(warm_up + 10), **settings)


def late(*rewards: float) -> list[Move]:
    """All such routes look alike, so no critic can help, and a reward k steps on counts exactly (γλ)^k."""
    return [*map(Move, rewards[:-1], (FOG, MIST)), end(rewards[-1])]


def half_as_much(about: str, given: str) -> list[Item]:
    return [
        Item(about, f"{given}, 4 a step later beats 1.3 now", Question(late(0, 2), late(1.3, -2))),
        Item(about, f"{given}, 2.8 now beats 4 a step later", Question(late(2.8, -2), late(0, 2))),
    ]


def discount(trial: Trial) -> list[Finding]:
    given = "With γ = 0.5 and λ = 1" if trial.script.takes("gae-lambda") else "With γ = 0.5"
    far = Question(late(0, 0, 3), late(0.5, 0, -3))
    items = [
        *half_as_much("discount", given),
        Item("discount", f"{given}, 6 two steps on beats 0.5 now", far),
    ]
    return quiz(trial, items, gamma=0.5, gae_lambda=1.0)


def trace(trial: Trial) -> list[Finding]:
    return quiz(trial, half_as_much("lambda", "With γ = 0.9 and λ = 0.55"), gamma=0.9, gae_lambda=0.55)


def leaks(trial: Trial) -> list[Finding]:
    """The next episode pays for this one's worse action, in a way that no critic can foresee.

    The steps on either side of the ending are not endings, so a flag that is one step off leaks too.
    """
    items = []
    for how, terminated in (("terminates", True), ("is truncated", False)):
        better, worse = (Move(reward, OVER, terminated, not terminated, FOG) for reward in (0.5, -0.5))
        question = Question([better, Move(-2, MIST), end(0)], [worse, Move(2, MIST), end(0)])
        expected = f"When an episode {how}, the action that pays more is better, whatever the next one pays"
        items.append(Item("endings", expected, question))
    return quiz(trial, items, lead_in=0, gamma=0.9, gae_lambda=1.0)


def survival(trial: Trial) -> list[Finding]:
    """An earlier step pays far more, so subtracting the mean reward would make a further step a loss."""
    expected = "Going on to earn 1 beats stopping, though the mean reward is above 1"
    item = Item("rewards", expected, Question(late(0, 1), [end(0)]))
    return quiz(trial, [item], lead_in=5, gamma=0.9, gae_lambda=1.0)


def critic(trial: Trial) -> list[Finding]:
    """With λ = 0, a later reward reaches a choice only through the critic."""

    def good(now: float) -> list[Move]:
        return [Move(now, GOOD), end(PRIZE)]

    def bad(now: float) -> list[Move]:
        return [Move(now, BAD), end(-PRIZE)]

    far = Question([Move(0, BEFORE_GOOD), *good(0)], [Move(0.3, BEFORE_BAD), *bad(0)])
    given = "With γ = 0.5 and λ = 0"
    items = [
        Item("critic", f"{given}, a state worth 4 more beats 1.3 now", Question(good(0), bad(1.3))),
        Item("critic", f"{given}, 2.9 now beats a state worth 4 more", Question(bad(2.9), good(0))),
        Item("critic", f"{given}, a state that leads to one worth 4 more beats 0.3 now", far),
        Item("critic", f"{given}, a state worth 2 beats ending with 0.5", Question(good(0), [end(0.5)])),
    ]
    # The lead-in lifts the mean value, which a critic whose targets are centred cannot learn.
    return quiz(trial, items, WARM_UP, lead_in=6, gamma=0.5)


def last_states(trial: Trial) -> list[Finding]:
    """Which state's value is counted when an episode ends: none, its last, or the next episode's first?"""

    def stop(reward: float, last: int, first: int, terminated: bool, truncated: bool) -> list[Move]:
        paid = PRIZE if first == GOOD else -PRIZE
        return [Move(reward, last, terminated, truncated, first), end(paid)]

    def finish(truncated: bool) -> Question:
        return Question(stop(0.8, BAD, BAD, True, truncated), stop(0, GOOD, GOOD, True, truncated))

    def time_out(lure: float) -> Question:
        return Question(stop(0, GOOD, BAD, False, True), stop(lure, BAD, GOOD, False, True))

    better = "the action that pays more is better, whatever state is shown next"
    cut = "At a time limit, with γ = 0.5,"
    items = [
        Item("endings", f"When an episode terminates, {better}", finish(False)),
        Item("time limits", f"{cut} reaching a state worth 4 more beats 1.1 now", time_out(1.1)),
        Item("time limits", f"{cut} 3 now beats a state worth 4 more", Question(*time_out(3)[::-1])),
        Item("time limits", f"When an episode terminates just at its time limit, {better}", finish(True)),
    ]
    return quiz(trial, items, WARM_UP, gamma=0.5, num_steps=48)


def rollout_end(trial: Trial) -> list[Finding]:
    task = partial(Loop, PRIZE, 0.8, trial.stretch(WARM_UP))
    expected = "On a rollout's last step, with γ = 0.5, reaching a state worth 4 more beats 0.8 now"
    judge = partial(grade, {1: ("rollout's end", expected)})
    least, most = trial.stretch(WARM_UP + 3), trial.stretch(WARM_UP + 12)
    sizes = {"num_envs": 48, "num_steps": 4}
    return trial.run(task, judge, least, most, gamma=0.5, gae_lambda=0.5, max_kl=0.015, **sizes)
