"""Putting a script through every probe that applies to it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from onefile_rl.check import choices, credit, steps
from onefile_rl.check.script import Crash, Script
from onefile_rl.check.trial import Finding, Trial

Status = Literal["FAILED", "crashed", "passed", "n/a"]
BASICS = ("sampling", "direction", "resets", "alignment")  # every later probe takes these for granted


class Result(NamedTuple):
    about: str  # a property
    status: Status
    sentence: str
    continuous: bool


class Probe(NamedTuple):
    run: Callable[[Trial], list[Finding]]
    about: str  # the property that is left unjudged if it does not run
    flags: tuple[str, ...] = ()  # that it needs
    continuous_only: bool = False


PROBES = (
    Probe(choices.alignment, "alignment"),
    Probe(steps.clip, "clip", ("clip-coef", "update-epochs")),
    Probe(steps.trust_region, "trust region", ("max-kl",)),
    Probe(steps.gradients, "gradients", ("clip-coef", "update-epochs")),
    Probe(steps.log_probs, "log-probs", ("update-epochs",)),
    Probe(steps.spread, "spread", continuous_only=True),
    Probe(steps.entropy, "entropy", ("ent-coef",)),
    Probe(choices.risk, "risk"),
    Probe(credit.leaks, "endings"),
    Probe(credit.discount, "discount"),
    Probe(credit.survival, "rewards"),
    Probe(credit.trace, "lambda", ("gae-lambda",)),
    Probe(credit.critic, "critic", ("gae-lambda",)),
    Probe(choices.baseline, "baseline", ("gae-lambda",)),
    Probe(credit.rollout_end, "rollout's end", ("gae-lambda", "num-envs")),
    Probe(credit.last_states, "time limits", ("gae-lambda",)),
)


def confirm(probe: Callable[[Trial], list[Finding]], trial: Trial, first: list[Finding]) -> list[Result]:
    """A finding fails only if it also fails in a careful trial, on another seed, and once decisively."""
    second = first if all(finding.holds for finding in first) else probe(replace(trial, careful=True))
    results = []
    for one, two in zip(first, second, strict=True):
        clearer = two if two.decisive else one
        failed = not one.holds and not two.holds and clearer.decisive
        results.append(
            Result(one.about, "FAILED" if failed else "passed", clearer.sentence, trial.continuous)
        )
    return results


def attempt(probe: Probe, trial: Trial) -> list[Result]:
    if missing := [flag for flag in probe.flags if not trial.script.takes(flag)]:
        return [Result(probe.about, "n/a", f"the script has no --{missing[0]}", trial.continuous)]
    if probe.continuous_only and not trial.continuous:
        return []
    try:
        try:
            first = probe.run(trial)
        except Crash:  # perhaps only because of the bold steps
            first = probe.run(replace(trial, careful=True, seed=trial.seed + 1))
        return confirm(probe.run, trial, first)
    except Crash as crash:
        return [Result(probe.about, "crashed", str(crash), trial.continuous)]


def is_refusal(crash: Crash) -> bool:
    """Whether the script just does not take this kind of action."""
    names_a_kind = re.search(r"(?i)(discrete|box|continuous)(?![\w-]*\.py)", str(crash))
    return not crash.started or (not crash.rollouts and bool(names_a_kind))


def examine(script: Script, seed: int) -> Iterator[Result]:
    """Yields results as they come. Raises Crash if the script cannot be checked at all."""
    refusals = []
    for continuous in (False, True):
        trial = Trial(script, continuous, seed)
        try:
            results = confirm(choices.direction, trial, choices.direction(trial))
        except Crash as crash:
            if is_refusal(crash):
                refusals.append(str(crash))
                continue
            results = [Result("direction", "crashed", str(crash), continuous)]
            if crash.rollouts < 2:  # it cannot make one update, so the other probes would only repeat that
                yield from results
                continue
        yield from results
        for probe in PROBES:
            if any(result.status == "FAILED" and result.about in BASICS for result in results):
                break
            results = attempt(probe, trial)
            yield from results
    if len(refusals) == 2:
        discrete, box = refusals
        raise Crash(box if box == discrete else f"with discrete actions: {discrete}; with continuous: {box}")
