"""Saying what a check found: a line for each property, then the faults, with the first cause first."""

import textwrap
from collections.abc import Sequence

from onefile_rl.check.examine import Result
from onefile_rl.check.properties import PROPERTIES

SOUND, FAULTY, UNCHECKED = 0, 1, 2  # exit statuses
GRAVITY = ("FAILED", "crashed", "passed", "n/a")
KINDS = {False: "discrete", True: "continuous"}
WIDTH = 100


def paragraph(text: str, indent: int = 2) -> str:
    margin = " " * indent
    return textwrap.fill(
        text, WIDTH, subsequent_indent=margin, break_on_hyphens=False, break_long_words=False
    )


def print_row(status: str, name: str, words: str) -> None:
    print(paragraph(f"{status:8}{name:15}{words}", indent=23))


def gravest(results: Sequence[Result]) -> dict[str, Result]:
    """One result for each property, in their order."""
    blocked = any(result.status in ("FAILED", "crashed") for result in results)
    continuous = any(result.continuous for result in results)
    summary = {}
    for name, about in PROPERTIES.items():
        reason = "the script has no flag for it"
        if about.continuous_only and not continuous:
            reason = "the actions are discrete"
        elif blocked:
            reason = "not reached"
        own = [result for result in results if result.about == name] or [Result(name, "n/a", reason, False)]
        summary[name] = min(own, key=lambda result: GRAVITY.index(result.status))
    return summary


def explain(label: str, fault: Result, results: Sequence[Result]) -> str:
    kinds = {result.continuous for result in results}
    failing = {other.continuous for other in results if other[:2] == fault[:2]}
    only = "" if failing == kinds else f", with {KINDS[fault.continuous]} actions"
    causes = paragraph(f"  Usual causes: {PROPERTIES[fault.about].causes}.")
    return f"\n{paragraph(f'{label}: {fault.about}{only}. {fault.sentence}.')}\n{causes}"


def announce(results: Sequence[Result]) -> int:
    """Prints the verdict, and returns the exit status."""
    summary = gravest(results)
    for name, result in summary.items():
        words = result.sentence if result.status == "n/a" else PROPERTIES[name].claim
        print_row(result.status, name, words)

    faults = [result for result in summary.values() if result.status == "FAILED"]
    names = [fault.about for fault in faults]
    if {"clip", "log-probs"} <= set(names) and summary["log-probs"].continuous:
        # A Gaussian's wrong log-probs loosen the clip, but a dead clip leaves their probe alone.
        faults.insert(names.index("clip"), faults.pop(names.index("log-probs")))
    for number, fault in enumerate(faults):
        print(explain("Perhaps its echo" if number else "Fault", fault, results))
    if faults:
        return FAULTY
    if any(result.status == "crashed" for result in results):
        return UNCHECKED
    kinds = dict.fromkeys(KINDS[result.continuous] for result in results)
    print(f"\nNo fault found, with {' or '.join(kinds)} actions.")
    return SOUND
