"""Probes of choosing: how a policy samples, and whether it learns the best action. All are bandits."""

from dataclasses import replace
from functools import partial

import numpy as np

from onefile_rl.check.credit import grade
from onefile_rl.check.probe_env import Log
from onefile_rl.check.script import Crash
from onefile_rl.check.tasks import Bandit
from onefile_rl.check.trial import Finding, Trial

LOW, HIGH = (-2.0, -0.5, -1.0), (2.0, 0.5, 1.5)
SIGNS = np.array([[1, 1, -1], [-1, 1, 1], [1, -1, 1], [-1, -1, -1]])  # the best corner in each state
EPISODE_STEPS = 8
LEARNT = 0.65  # the share of a better action that luck cannot explain


def cube(dimensions: int) -> dict:
    return {"low": (-1.0,) * dimensions, "high": (1.0,) * dimensions}


def pay_second(task: Bandit, action: list[float]) -> float:
    """In all states but one, so that even a script which mixes up its observations can learn it."""
    return 1 if (action[0] > 0) == (task.state > 0) else -1


def second_shares(log: Log) -> np.ndarray:
    return (log.actions[..., 0] > 0).mean((1, 2), where=log.states > 0)


def agreement(first: np.ndarray, second: np.ndarray) -> float:
    """Of two series of yes and no: 1 if they always agree, 0 if only by chance (Cohen's kappa)."""
    chance = first.mean() * second.mean() + (1 - first.mean()) * (1 - second.mean())
    return float(((first == second).mean() - chance) / (1 - chance)) if chance < 1 else 0.0


def judge_sampling(log: Log) -> list[Finding]:
    actions, states = log.actions[0], log.states[0]
    # An input normalizer's drift can vary even a greedy action, but only slightly.
    spread = min(actions[states == state][:, 0].std() for state in np.unique(states))
    findings = [
        Finding("sampling", spread > 0.05, "A new policy should try several actions, but kept to one")
    ]
    draws = log.actions > np.minimum(np.median(log.actions, (1, 2), keepdims=True), 0.5)
    pairs = {"one step and the next": (draws[0, :, 1:], draws[0, :, :-1]), "two rollouts": tuple(draws[:2])}
    if len(actions) > 1:
        pairs["different envs"] = draws[0, 1:], draws[0, :-1]
    if actions.shape[-1] > 1:
        pairs["an action's dimensions"] = draws[0, ..., 0], draws[0, ..., 1]
    for name, (first, second) in pairs.items():
        sentence = f"The random draws of {name} should be independent, but "
        sentence += f"agreed {(first == second).mean():.0%} of the time"
        findings.append(Finding("sampling", agreement(first, second) < 0.6, sentence))
    return findings


def judge_direction(log: Log) -> list[Finding]:
    before, after = second_shares(log)[[0, -1]]
    moved = (
        f"An action that always pays more should become likelier, but went from {before:.0%} to {after:.0%}"
    )
    episodes, different = log.luck.size // EPISODE_STEPS, np.unique(log.luck).size
    seeded = f"Each episode should get new random numbers, but {episodes} had only {different} different ones"
    overdue = int(log.overdue.sum())
    return [
        *judge_sampling(log),
        Finding("direction", after >= max(before, LEARNT), moved),
        Finding(
            "resets", not overdue, f"An env that has ended should be reset, but got {overdue} more steps"
        ),
        Finding("seeds", overdue > 0 or different > 0.75 * episodes, seeded),
    ]


def first_steps(trial: Trial) -> Log:
    """The one run that a script finishes, so that a crash at its end is seen too."""
    task = partial(Bandit, pay_second, states=4, episode_steps=EPISODE_STEPS, **cube(2))
    return trial.play_to_the_end(task, trial.stretch(5), num_envs=8)


def direction(trial: Trial) -> list[Finding]:
    """Also sets the trial's pace: plain SGD needs a hundred times Adam's rate to get anywhere."""

    def early_move(log: Log) -> float:
        shares = second_shares(log)
        return shares[2:].mean() - shares[0]

    log = first_steps(trial)
    is_slow = abs(early_move(log)) < 0.15 or early_move(log) > 0 and second_shares(log)[-1] < LEARNT
    if is_slow and not trial.careful:
        for pace in (5, 25, 125):
            try:
                faster = first_steps(replace(trial, pace=pace))
            except Crash:  # at a rate that the script was never meant for
                break
            if early_move(faster) > 0.25:
                trial.pace, log = pace, faster
                break
    return judge_direction(log)


def pay_match(task: Bandit, action: list[float]) -> float:
    if len(action) == 1:
        return 1 if action[0] == task.state else -1
    return sum(
        sign * min(max(a / top, -1), 1) for sign, a, top in zip(SIGNS[task.state], action, HIGH, strict=True)
    )


def judge_first_steps(log: Log) -> Finding:
    states, actions = log.states[-1, :, ::EPISODE_STEPS], log.actions[-1, :, ::EPISODE_STEPS]
    if actions.shape[-1] == 1:
        share, least = (actions[..., 0] == states).mean(), 0.55
    else:
        share, least = (np.sign(actions) == SIGNS[states]).mean((0, 1)).max(), 0.75
    expected = "An episode's first action should suit the observation that reset gave"
    return Finding("alignment", share > least, f"{expected}, but did so {share:.0%} of the time")


def judge_alignment(log: Log) -> list[Finding]:
    states, actions = log.states[-1].ravel(), log.actions[-1].reshape(log.states[-1].size, -1)
    expected = "Each of four states has its own best action, which the policy should learn"
    if actions.shape[1] == 1:
        worst = min((actions[states == state] == state).mean() for state in range(4))
        return [
            Finding("alignment", worst > 0.7, f"{expected}, but in one it took it {worst:.0%} of the time"),
            judge_first_steps(log),
        ]

    right = (np.sign(actions) == SIGNS[states]).mean(0)
    shares = ", ".join(f"{share:.0%}" for share in right)
    excess = np.maximum(LOW - log.actions, log.actions - HIGH).max()
    least, most = log.actions[..., 0].min(), log.actions[..., 0].max()
    reach = f"Paid for nearing -2 and 2, actions should do so, but kept between {least:.2f} and {most:.2f}"
    return [
        Finding(
            "alignment", right.max() > 0.75, f"{expected}, but had its sign {right.max():.0%} of the time"
        ),
        judge_first_steps(log),
        Finding(
            "dimensions", right.min() > 0.75, f"Each dimension should learn its sign, but they got {shares}"
        ),
        Finding(
            "bounds", excess < 1e-5, f"Actions should keep within the bounds, but went {excess:.2g} beyond"
        ),
        Finding("bounds", min(-least, most) > 1.2, reach),
    ]


def alignment(trial: Trial) -> list[Finding]:
    task = partial(Bandit, pay_match, states=4, options=4, low=LOW, high=HIGH, episode_steps=EPISODE_STEPS)
    return trial.run(task, judge_alignment, 2, trial.stretch(10), max_kl=0.2, num_envs=8)


def pay_a_gamble(task: Bandit, action: list[float]) -> float:
    """A gamble for ±3 is the wrong choice in states 0 and 1, and the right one in 2 and 3."""
    is_worth_it = task.state >= 2
    if task.is_right(action) != is_worth_it:
        return -0.4 if is_worth_it else 0.4
    return 3 if task.wins(True, 0.6 if is_worth_it else 0.4) else -3


def risk(trial: Trial) -> list[Finding]:
    expectations = {
        0: ("risk", "A sure 0.4 beats a gamble for ±3 that wins 40% of the time"),
        1: ("risk", "A gamble for ±3 that wins 60% of the time beats a sure -0.4"),
    }
    task = partial(Bandit, pay_a_gamble, states=4)
    return trial.run(task, partial(grade, expectations), trial.stretch(3), trial.stretch(12))


def pay_mostly_for_the_state(task: Bandit, action: list[float]) -> float:
    return (1 if task.state % 4 < 2 else -1) + (0.03 if task.is_right(action) else -0.03)


def judge_baseline(log: Log) -> list[Finding]:
    share = ((log.actions[-1, ..., 0] > 0) == log.states[-1] % 2).mean()
    expected = "A small gain should be learnt even where states differ by far more"
    return [Finding("baseline", share > 0.8, f"{expected}, but the policy took it {share:.0%} of the time")]


def baseline(trial: Trial) -> list[Finding]:
    """Without each state's own value subtracted, the luck of a few samples drowns the gain."""
    task = partial(Bandit, pay_mostly_for_the_state, states=16)
    return trial.run(
        task, judge_baseline, 3, trial.stretch(20), num_envs=8, num_steps=16 if trial.careful else 32
    )
