"""Probes of an update: how far it goes, and what else pulls on it besides the reward. All are bandits."""

from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np

from onefile_rl.check.choices import cube
from onefile_rl.check.probe_env import Log
from onefile_rl.check.tasks import Bandit
from onefile_rl.check.trial import Finding, Trial

# For each update of the clip's probe: how often the favoured action wins, and the furthest that it may move
# the policy, in standard deviations. A faint lead shows a ratio that overshoots and is not brought back. A
# clear one shows a clip with only one side.
LEADS = ((0.6, 0.6), (0.2, 1.5))
MAX_KL = 0.15
UNDAMPED: dict[str, Any] = {
    "norm_adv": False,
    "vf_coef": 0.0,
    "max_grad_norm": 1e6,
}  # rewards act as they are
BAND = 0.8  # a continuous action nearer to zero than this is a hit


def favoured_shares(log: Log) -> np.ndarray:
    """Two states favour opposite actions: from centred inputs, a shared liking is learnt far more slowly."""
    return ((log.actions.sum(-1) > 0) == log.states).mean((1, 2))


def pay_favoured(task: Bandit, action: list[float]) -> float:
    return 1 if (sum(action) > 0) == task.state else -1


def deviations(share: float) -> float:
    """How far above zero a unit Gaussian lies, if this share of it does."""
    return NormalDist().inv_cdf(min(max(share, 0.001), 0.999))


def pay_mostly(task: Bandit, action: list[float]) -> float:
    rate, favoured = LEADS[min(task.updates, len(LEADS) - 1)][0], pay_favoured(task, action) > 0
    return 1 if task.wins(favoured, rate if favoured else 1 - rate) else -1


def judge_clip(log: Log) -> list[Finding]:
    shares, findings = favoured_shares(log), []
    for before, after, (_, limit) in zip(shares, shares[1:], LEADS, strict=False):
        expected = "With ε = 0.2, one update should move an action's probability by about a fifth"
        holds = abs(deviations(after) - deviations(before)) < limit
        findings.append(Finding("clip", holds, f"{expected}, but it went from {before:.0%} to {after:.0%}"))
    return findings


def clip(trial: Trial) -> list[Finding]:
    """Many epochs on one batch, in which both actions win some and lose some.

    Past the clip only the samples that object still count, so a sound update comes back to the boundary
    whatever its momentum. A KL penalty stops about as near.
    """
    task = partial(Bandit, pay_mostly, episode_steps=None, **cube(16))
    settings = {"clip_coef": 0.2, "num_steps": 64, "num_minibatches": 1, "update_epochs": 40}
    updates = 1 if trial.continuous else len(LEADS)  # a clear lead can carry a Gaussian past a KL penalty
    return trial.run(task, judge_clip, updates, updates, max_grad_norm=1e6, **settings)


def judge_trust_region(log: Log) -> list[Finding]:
    before, after = favoured_shares(log)[:2].clip(0.001, 0.999)
    if log.actions.shape[-1] > 1:
        kl = (deviations(after) - deviations(before)) ** 2 / 2
    else:
        kl = before * np.log(before / after) + (1 - before) * np.log((1 - before) / (1 - after))
    sentence = f"With --max-kl {MAX_KL}, one update should keep to that KL, but reached about {kl:.2f}"
    return [Finding("trust region", kl < 1.3 * MAX_KL, sentence)]


def trust_region(trial: Trial) -> list[Finding]:
    task = partial(Bandit, pay_favoured, episode_steps=None, **cube(4))
    return trial.run(task, judge_trust_region, 1, 1, max_kl=MAX_KL, num_steps=256)


def pay_then_repent(task: Bandit, action: list[float]) -> float:
    return pay_favoured(task, action) * (-0.02 if task.updates else 1)


def judge_gradients(log: Log) -> list[Finding]:
    settled, last = favoured_shares(log)[[3, -1]]  # by the first of which an optimizer's momentum has passed
    expected = "An action that paid once, and has cost ever since, should stop becoming likelier"
    holds = deviations(last) - deviations(settled) < 0.25 and last < 0.995
    return [Finding("gradients", holds, f"{expected}, but it went on from {settled:.0%} to {last:.0%}")]


def gradients(trial: Trial) -> list[Finding]:
    """A large gradient, then small ones against it, which cannot outweigh it if it is never cleared."""
    task = partial(Bandit, pay_then_repent, episode_steps=None)
    settings = {"num_minibatches": 1, "update_epochs": 12, "learning_rate": 5e-4}
    return trial.run(task, judge_gradients, 7, 7, **UNDAMPED, **settings)


def pay_a_constant(task: Bandit, action: list[float]) -> float:
    """4 in one state and -4 in the other, with a little more for a hit."""
    return (4 if task.state else -4) + (0.6 if action[0] == task.state else -0.6)


def judge_hits(log: Log) -> list[Finding]:
    findings = []
    for state, constant in enumerate((-4, 4)):
        best = (log.actions[..., 0] == state).mean((1, 2), where=log.states == state).max()
        expected = f"Adding {constant} to every reward should not hide the best of six actions"
        findings.append(Finding("log-probs", best > 0.7, f"{expected}, but it never passed {best:.0%}"))
    return findings


def pay_for_bands(task: Bandit, action: list[float]) -> float:
    """A constant, with a little more for a hit in one dimension, and a little less for one in the other."""
    return 4 + 2 * ((abs(action[0]) < BAND) - (abs(action[1]) < BAND))


def judge_bands(log: Log) -> list[Finding]:
    (up_from, up_to), (down_from, down_to) = (np.abs(log.actions[[0, -1]]) < BAND).mean((1, 2)).T
    given = "Adding 4 to every reward should change nothing, but actions that pay"
    rose = f"{given} less went from {down_from:.0%} to {down_to:.0%}"
    fell = f"{given} more went from {up_from:.0%} to {up_to:.0%}"
    first, last = (log.actions[i][log.states[i] == 0].std(0).mean() for i in (0, -1))
    shrank = f"A constant reward should change nothing, but the spread went from {first:.2g} to {last:.2g}"
    return [
        # A policy so narrow that it always hits is paid only the constant.
        Finding("log-probs", down_from < 0.95 or last > 0.8 * first, shrank),
        Finding("log-probs", up_to > min(up_from - 0.05, 0.9), fell),
        Finding("log-probs", down_to < down_from + 0.05, rose),
    ]


def log_probs(trial: Trial) -> list[Finding]:
    """Rewards are a large constant and a small difference, and every baseline is switched off.

    The constant cancels only if actions were drawn from the very distribution whose log-probs are used.
    """
    settings = UNDAMPED | {"num_steps": 64, "num_minibatches": 1}
    if trial.script.takes("max-kl"):
        settings |= {"learning_rate": 1e-9, "update_epochs": 1}  # these are the critic's
    if not trial.continuous:
        task = partial(Bandit, pay_a_constant, options=6, episode_steps=None)
        return trial.run(task, judge_hits, 2, trial.stretch(14), **{"update_epochs": 6} | settings)
    task = partial(Bandit, pay_for_bands, episode_steps=None, **cube(2))
    settings = {"learning_rate": 4e-3, "update_epochs": 20, "clip_coef": 0.3} | settings
    # At a standard deviation of 1, confusing it with the variance would make no difference.
    return trial.run(task, judge_bands, 4, 4, init_log_std=0.4, **settings)


def pay_narrow(task: Bandit, action: list[float]) -> float:
    return sum(0.5 - min(a * a, 1) for a in action) / (0.4 * len(action) ** 0.5)  # a spread of about 1


def narrowing(log: Log) -> float:
    """The last rollout's spread over the first's, by the middle 40% of actions, which no bound cuts."""
    actions = log.actions[[0, -1]]
    first, last = np.quantile(np.abs(actions - np.median(actions, (1, 2), keepdims=True)), 0.4, (1, 2, 3))
    return last / (first + 1e-9)


def judge_spread(log: Log) -> list[Finding]:
    ratio = narrowing(log)
    sentence = f"Paid for precision, the spread should shrink, but it ended at {ratio:.2f} times its start"
    return [Finding("spread", ratio < 0.8, sentence)]


def spread(trial: Trial) -> list[Finding]:
    task = partial(Bandit, pay_narrow, **cube(2))
    rate = 8e-3 if trial.single_step else 4e-3  # Adam moves a log std by at most this much in a step
    return trial.run(task, judge_spread, 2, trial.stretch(12), update_epochs=10, learning_rate=rate)


def judge_entropy(log: Log) -> list[Finding]:
    if log.actions.shape[-1] > 1:
        ratio = narrowing(log)
        expected = "A bonus that outweighs the pay for precision should widen the policy"
        return [
            Finding(
                "entropy", ratio > 0.97, f"{expected}, but its spread fell to {ratio:.2f} times its start"
            )
        ]
    share = favoured_shares(log)[-2:].mean()
    expected = "With --ent-coef 2, the better of two actions should settle near 75%"
    return [Finding("entropy", 0.57 < share < 0.92, f"{expected}, but it went to {share:.0%}")]


def entropy(trial: Trial) -> list[Finding]:
    """The reward asks for a narrow policy, and a large bonus for a wide one."""
    if trial.continuous:  # so many dimensions that a mean over them, in place of the sum, loses
        task, updates = partial(Bandit, pay_narrow, **cube(16)), trial.stretch(3)
        settings = {"ent_coef": 1.0, "update_epochs": 8, "learning_rate": 3e-3, "init_log_std": -0.5}
        return trial.run(task, judge_entropy, updates, updates, max_kl=0.2, **settings)
    task = partial(Bandit, pay_favoured)
    return trial.run(task, judge_entropy, trial.stretch(5), trial.stretch(8), ent_coef=2.0, num_envs=8)
